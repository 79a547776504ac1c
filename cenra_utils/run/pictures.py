"""A run's curves."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cenra_utils import files
from cenra_utils.run.logs import read_metrics

lazy from matplotlib.figure import Figure
lazy from matplotlib.ticker import EngFormatter


def save_figure(figure: Any, path: Path) -> Path:
    with files.replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:], dpi=120)
    return path


def draw_curves(folder: Path, tasks: Sequence[str]) -> None:
    """Each task's success, or else its return: in training, and as scored in mid-run."""
    lines = read_metrics(folder)
    name, mean = ("success",) * 2 if "charts/success" in lines[-1] else ("return", "episodic_return")
    panels = {"Training episodes": ("", "charts/")}
    if any("eval/episodic_return" in line for line in lines):
        panels["The deterministic policy"] = ("eval/", "eval/")

    def curve(key: str) -> tuple[list[int], list[float]]:
        return [line["global_step"] for line in lines if key in line], [line[key] for line in lines if key in line]

    figure = Figure(figsize=(11, 4))
    figure.subplots_adjust(left=0.07, right=0.8, bottom=0.13, wspace=0.06)
    columns = figure.subplots(1, len(panels), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (title, (of_task, of_all)) in zip(columns, panels.items(), strict=True):
        drawn = [axes.plot(*curve(f"{of_task}{name}/{task}"), linewidth=0.8)[0] for task in tasks]
        drawn += axes.plot(*curve(of_all + mean), "k", linewidth=2)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.set(title=title, xlabel="steps per task")
    columns[0].set_ylabel(name)
    if len(tasks) <= 10:  # more would share colours
        legend = columns[-1].legend(drawn, [*tasks, "mean"], loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        for text in legend.get_texts():
            text.set_parse_math(False)
    save_figure(figure, folder / "curves.png")
