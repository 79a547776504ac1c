"""Makes tables and learning curves from run folders. Its exit status is 1 if a run is left out or absent.

All statistics are over seeds.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cenra_envs import Stop
from cenra_utils import files
from cenra_utils.cli import command, parse
from cenra_utils.flag_types import Seed
from cenra_utils.report.curves import SPLITS, Panel, draw_curves, draw_heatmaps, suite_panels, task_panels
from cenra_utils.report.experiments import Experiment, collect
from cenra_utils.report.paper import is_variant, paper_label, paper_order, tables_beside_the_paper
from cenra_utils.report.records import write_records
from cenra_utils.report.summaries import (
    Row,
    compute_improvement,
    get_returns,
    steps_cell,
    summarize,
    threshold_for,
    with_error,
    with_interval,
)
from cenra_utils.report.tables import LATEX_PACKAGES, Table, csv_text, markdown_text

import tyro

MAX_TASK_PANELS = 60  # more tasks become the rows of a heatmap
WIDEST_TABLE = 8  # columns; a table by task with more is turned on its side
PAPER_KEY = """Made by `python -m cenra_utils.report --paper`. A cell of ours is the final policy's mean return ± its
standard error over seeds, then (seeds x steps per task). A row without `--preset paper` is our variant of the method,
with features and a novelty bonus, so the paper's figures come from another protocol; it gives no step budget. The
area under the curve and the steps to 0.9 are read from the success, as scored in mid-run. Minutes are wall time,
whatever else the machine was doing. What is not measured is left out, or is an empty cell.
"""


@dataclass
class Report:
    folders: tyro.conf.Positional[list[Path]]
    """searched for run folders at any depth"""
    out: Path = Path("report")
    """where to write"""
    threshold: float | None = None
    """the success to which steps are counted, 0.9 if None; for tasks that have no success, the return"""
    seeds: list[Seed] = field(default_factory=list)
    """the seeds that each experiment should have; if none, those of any experiment on its suite"""
    labels: list[str] = field(default_factory=list)
    """these experiments come first, each as label or label=new label; a unique first word will do"""
    by_label: bool = False
    """average runs whose settings are equal even if their script was edited"""
    paper: bool = False
    """write one page in the paper's layout, with its figures beside these; experiments may differ in their seeds"""
    records: Path | None = None
    """also write there what the report is made from, in one small file for each suite"""


def pivot(title: str, rows: list[Row], across: str, cell: Callable[[Row], str]) -> Table:
    cells = {(row["experiment"], row[across]): cell(row) for row in rows}
    labels, columns = (list(dict.fromkeys(key[axis] for key in cells)) for axis in (0, 1))
    body = [[label, *(cells.get((label, column), "not measured") for column in columns)] for label in labels]
    return Table(title, [["Experiment", *columns], *body])


def make_tables(summaries: list[tuple[Row, list[Row]]]) -> list[Table]:
    """For each split, the paper's Table 1 or 2 and its companions; then Table 3, by task, for each suite."""
    kinds: dict[str, Callable[[Row], str]] = {
        "Return, mean ± standard error": lambda row: with_error(row, "return"),
        "Return, interquartile mean over runs and tasks (95% interval, from 10 seeds)": with_interval,
        "Success, mean ± standard error": lambda row: with_error(row, "success"),
        "Steps per task to a threshold": steps_cell,
        "Area under the curve, over the steps": lambda row: with_error(row, "area"),
        "Seeds, steps per task and mean wall time": lambda row: (
            f"{row['seeds']}; {row['steps_per_task']:,}; {row['wall_seconds']:,.0f} s"
        ),
    }
    tables = []
    for split, words in SPLITS.items():
        if rows := [row for row, _ in summaries if row["split"] == split]:
            tables += [pivot(f"{title}: {words}", rows, "env_id", cell) for title, cell in kinds.items()]
    for env_id, split in dict.fromkeys((row["env_id"], row["split"]) for row, _ in summaries):
        ours = [(row, tasks) for row, tasks in summaries if (row["env_id"], row["split"]) == (env_id, split)]
        cells = [task | {"text": with_error(task, "return")} for _, tasks in ours for task in tasks]
        cells += [row | {"task": "Variance", "text": f"{row['task_variance']:.3g}"} for row, tasks in ours if tasks[1:]]
        title, rows_of = pivot(f"Return by task: {env_id}, {SPLITS[split]}", cells, "task", lambda cell: cell["text"])
        long = len(rows_of[0]) > WIDEST_TABLE
        tables.append(Table(title, [list(column) for column in zip(*rows_of, strict=True)] if long else rows_of))
    return tables


def improvement_table(panel: Panel) -> Table:
    def cell(one: Experiment, other: Experiment) -> str:
        tasks = [task for task in one.tasks if task in other.tasks]
        if not tasks:
            return "no task in common"
        chance, low, high = compute_improvement(get_returns(one, tasks), get_returns(other, tasks))
        return f"{chance:.2f}" + (f" ({low:.2f} to {high:.2f})" if min(len(one.runs), len(other.runs)) > 1 else "")

    group = panel.experiments
    rows = [[one.label, *("" if one is other else cell(one, other) for other in group)] for one in group]
    title = f"Probability that the row improves on the column (95% interval): {panel.title}"
    return Table(title, [["Experiment", *(each.label for each in group)], *rows])


def draw_tasks(panel: Panel, out: Path, labels: list[str], used_stems: set[str]) -> str:
    """Returns the page's line for the picture."""
    suite = panel.experiments[0].suite
    stem = "curves_by_task_" + "_".join(map(files.file_name, suite))
    if stem in used_stems or len(stem) > 80:  # file names are shortened and simplified
        stem = f"{stem[:80]}_{files.digest([*suite, panel.experiments[0].metric])}"
    used_stems.add(stem)
    panels = task_panels(panel.experiments)
    if len(panels) > MAX_TASK_PANELS:
        draw_heatmaps(panel.experiments, out / stem)
    else:
        draw_curves(panels, "global_step", out / stem, labels)
    return f"![Each task of {markdown_text(panel.title)}]({stem}.png)\n"


def write_report(experiments: list[Experiment], notes: list[str], report: Report) -> Table:
    summaries = [summarize(each, threshold_for(each, experiments, report.threshold)) for each in experiments]
    panels, labels = suite_panels(experiments), [*dict.fromkeys(each.label for each in experiments)]
    tables = make_tables(summaries) + [improvement_table(panel) for panel in panels if panel.experiments[1:]]
    pictures = ["## Learning curves\n", "![By steps](curves_by_steps.png)\n", "![By wall time](curves_by_time.png)\n"]
    draw_curves(panels, "global_step", report.out / "curves_by_steps", labels)
    draw_curves(panels, "wall_seconds", report.out / "curves_by_time", labels)
    stems: set[str] = set()
    pictures += [draw_tasks(panel, report.out, labels, stems) for panel in panels if task_panels(panel.experiments)[1:]]
    texts = {
        "report.md": "\n".join(["# Results\n", *notes, *(table.markdown() for table in tables), *pictures]),
        "tables.tex": "\n".join([LATEX_PACKAGES, *(table.latex() for table in tables)]),
        "experiments.csv": csv_text([row for row, _ in summaries]),
        "tasks.csv": csv_text([task for _, tasks in summaries for task in tasks]),
    }
    for name, text in texts.items():
        files.write_bytes(report.out / name, text.encode())
    return tables[0]


def write_paper_page(experiments: list[Experiment], notes: list[str], report: Report) -> Table:
    tables, pictures = tables_beside_the_paper(experiments), ["## Learning curves\n"]
    for split, words in SPLITS.items():
        if shown := [each for each in experiments if each.settings["split"] == split and not is_variant(each)]:
            labels = [*dict.fromkeys(each.label for each in shown)]
            draw_curves(suite_panels(shown), "global_step", report.out / f"curves_{split}", labels, pdf=False)
            pictures.append(f"![The {words}](curves_{split}.png)\n")
    page = ["# Results\n", PAPER_KEY, *notes, *(table.markdown() for table in tables), *pictures]
    files.write_bytes(report.out / "report.md", "\n".join(page).encode())
    return tables[0]


def relabel(experiments: list[Experiment], entries: list[str]) -> None:
    """Renames the experiments that the entries name, and puts them first, in that order."""
    known, names = {" ".join(each.label.lower().split()): each.label for each in experiments}, {}
    first_words = [key.split()[0] for key in known]
    known = {key.split()[0]: label for key, label in known.items() if first_words.count(key.split()[0]) == 1} | known
    for entry in entries:
        splits = [(entry[:at], entry[at + 1 :]) for at, letter in enumerate(entry + "=") if letter == "="]
        fits = [(known[key], new) for old, new in splits if (key := " ".join(old.lower().split())) in known]
        if not fits:
            raise Stop(f"--labels {entry!r} names no experiment; there are: {'; '.join(dict.fromkeys(known.values()))}")
        names[fits[-1][0]] = fits[-1][1].strip() or fits[-1][0]
    experiments.sort(key=lambda each: [*names, each.label].index(each.label))
    for each in experiments:
        each.label = names.get(each.label, each.label)
    if len({(each.label, each.suite) for each in experiments}) < len(experiments) and names:
        raise Stop("--labels gives two experiments on one suite the same name")


def main(argv: Sequence[str] | None = None) -> None:
    report = parse(Report, argv)
    if not report.folders:
        raise Stop("name a folder of runs")
    experiments, problems = collect(report.folders, report.seeds, report.by_label, equal_seeds=not report.paper)
    print(*problems, sep="\n", end="\n" if problems else "", file=sys.stderr)
    if not experiments:
        raise Stop(f"there is no finished run in {', '.join(map(str, report.folders))}")
    for experiment in experiments if report.paper else ():
        experiment.label = paper_label(experiment)
    experiments.sort(key=paper_order if report.paper else lambda each: (each.label, each.suite))
    relabel(experiments, report.labels)
    files.make_folder(report.out)
    if report.records:
        write_records(experiments, report.records)
    notes = ["## Left out or absent\n", *(f"- {markdown_text(problem)}" for problem in problems), ""] * bool(problems)
    first_table = (write_paper_page if report.paper else write_report)(experiments, notes, report)
    print(f"{first_table.markdown()}\nThe whole report is {report.out / 'report.md'}")
    if problems:
        raise SystemExit(1)


run = command(main)
