"""A table of text as Markdown or LaTeX, and rows of numbers as CSV. Whatever a cell holds stays text."""

import csv
import io
import re
from typing import Any, NamedTuple

LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"}
LATEX |= {character: f"\\{character}" for character in "&%$#_{}"}
LATEX_PACKAGES = "% Needs \\usepackage{booktabs,graphicx}\n"


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", " ".join(text.split()))


def latex_text(text: str) -> str:
    return " ".join(text.split()).translate(str.maketrans(LATEX)).replace("--", "-{}-")  # type: ignore[arg-type]


class Table(NamedTuple):
    title: str
    rows: list[list[str]]  # the first is the header

    def markdown(self) -> str:
        head, *body = (f"| {' | '.join(map(markdown_text, row))} |" for row in self.rows)
        return "\n".join([f"## {markdown_text(self.title)}", "", head, "|---" * len(self.rows[0]) + "|", *body, ""])

    def latex(self) -> str:
        head, *body = (" & ".join(map(latex_text, row)) + r" \\" for row in self.rows)
        opening = [r"\begin{table}", r"\centering", rf"\caption{{{latex_text(self.title)}}}"]
        opening.append(r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%")
        tabular = [rf"\begin{{tabular}}{{l{'c' * (len(self.rows[0]) - 1)}}}", r"\toprule", head, r"\midrule", *body]
        return "\n".join([*opening, *tabular, r"\bottomrule", r"\end{tabular}}", r"\end{table}", ""])


def csv_text(rows: list[dict[str, Any]]) -> str:
    def inert(value: Any) -> Any:  # a spreadsheet would run such text as a formula
        return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value

    writer = csv.DictWriter(text := io.StringIO(), list(dict.fromkeys(name for row in rows for name in row)))
    writer.writeheader()
    writer.writerows({name: inert(value) for name, value in row.items()} for row in rows)
    return text.getvalue()
