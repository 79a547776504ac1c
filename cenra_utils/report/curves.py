"""Learning curves of experiments: the mean over seeds, with a band of one standard error."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cenra_utils.report.experiments import Experiment
from cenra_utils.run.pictures import save_figure

import numpy as np
from scipy import stats
lazy import matplotlib
lazy from matplotlib.figure import Figure
lazy from matplotlib.ticker import EngFormatter, MaxNLocator

SPLITS = {"train": "training tasks", "test": "held-out tasks"}
PANEL_INCHES, LETTER_INCHES = (3.5, 2.6), 0.075


class Panel(NamedTuple):
    title: str
    experiments: list[Experiment]
    task: str | None = None


def suite_panels(experiments: Sequence[Experiment]) -> list[Panel]:
    """One for each set of tasks."""
    groups: dict[tuple, list[Experiment]] = {}
    for each in experiments:
        groups.setdefault((*each.suite, each.metric), []).append(each)
    return [Panel(f"{env_id[:50]}, {SPLITS.get(split, split)}", group) for (env_id, split, _), group in groups.items()]


def task_panels(group: list[Experiment]) -> list[Panel]:
    tasks = dict.fromkeys(task for each in group for run in each.runs.values() for task in run.result["tasks"])
    return [Panel(task, group, task) for task in tasks]


def draw_panel(axes: Any, panel: Panel, across: str, labels: list[str]) -> dict[str, Any]:
    lines, metric = {}, panel.experiments[0].metric
    for each in panel.experiments:
        curves, index = [run.curve(metric, across, panel.task) for run in each.runs.values()], labels.index(each.label)
        if all(len(x) for x, _ in curves):
            x = np.linspace(max(x[0] for x, _ in curves), min(x[-1] for x, _ in curves), 200)
            y = np.array([np.interp(x, *curve) for curve in curves])
            style, colour = ("-", "--", ":", "-.")[index // 10 % 4], f"C{index % 10}"
            [lines[each.label]] = axes.plot(x, y.mean(0), style, color=colour, zorder=3 - index / len(labels))
            if len(y) > 1:
                axes.fill_between(x, y.mean(0) - stats.sem(y), y.mean(0) + stats.sem(y), color=colour, alpha=0.15, lw=0)
    scored = all(run.scored for each in panel.experiments for run in each.runs.values())
    axes.set_title(textwrap.fill(panel.title, 42), parse_math=False, fontsize="medium")
    axes.set_xlabel("steps per task" if across == "global_step" else "seconds")
    axes.set_ylabel(metric.removeprefix("episodic_") + ("" if scored else " in training"))
    axes.set(xlim=(0, None), ylim=(-0.03, 1.03) if metric == "success" else None)
    axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.spines[["top", "right"]].set_visible(False)
    return lines


def draw_curves(panels: list[Panel], across: str, stem: Path, labels: list[str], pdf: bool = True) -> None:
    """Writes `stem` as PNG and PDF. An experiment's colour follows from its place in `labels`."""
    columns = len(panels) if len(panels) < 4 else 2 if len(panels) == 4 else 3 if len(panels) < 10 else 5
    rows, width = math.ceil(len(panels) / columns), max(5.0, PANEL_INCHES[0] * columns)
    figure, lines = Figure(layout="constrained"), dict[str, Any]()
    for number, panel in enumerate(panels, 1):
        lines |= draw_panel(figure.add_subplot(rows, columns, number), panel, across, labels)
    parts = {label: label.split(" --") for label in labels if label in lines}
    common = set.intersection(*({*each[1:]} for each in parts.values())) if parts else set()  # flags that all have
    short = {label: " --".join(part for part in each if part not in common) for label, each in parts.items()}
    texts = {label: textwrap.fill(text, int(width / LETTER_INCHES) - 10) for label, text in short.items()}
    beside = max(1, int(width / (0.8 + LETTER_INCHES * max(map(len, texts.values()), default=0))))
    height = math.ceil(sum(text.count("\n") + 1 for text in texts.values()) / beside)
    figure.set_size_inches(width, PANEL_INCHES[1] * rows + 0.22 * height + 0.1)
    handles = [lines[label] for label in texts]
    legend = figure.legend(handles, texts.values(), loc="outside lower center", ncols=beside, frameon=False)
    for text in legend.get_texts():
        text.set(parse_math=False, fontsize="small")
    save_formats(figure, stem, pdf)


def draw_heatmaps(experiments: list[Experiment], stem: Path) -> None:
    """Draws each experiment's mean curve of each task as one row of an image."""
    figure = Figure(figsize=(PANEL_INCHES[0] * len(experiments) + 1, 6), layout="constrained")
    for axes, each in zip(figure.subplots(1, len(experiments), squeeze=False)[0], experiments, strict=True):
        steps = np.linspace(0, each.settings["total_timesteps"], 100)
        rows = []
        for task in each.tasks:
            curves = [run.curve(each.metric, task=task) for run in each.runs.values()]
            rows.append(np.mean([np.interp(steps, x, y) if len(x) else steps * np.nan for x, y in curves], 0))
        image = axes.imshow(rows, aspect="auto", interpolation="nearest", extent=(0, steps[-1], len(rows), 0))
        axes.set_title(textwrap.fill(each.label, 42), parse_math=False, fontsize="medium")
        axes.set(xlabel="steps per task", ylabel="task, in the order of tasks.csv")
        figure.colorbar(image, label=each.metric.removeprefix("episodic_"))
    save_formats(figure, stem, pdf=True)


def save_formats(figure: Any, stem: Path, pdf: bool) -> None:
    with matplotlib.rc_context({"pdf.fonttype": 42}):  # publishers refuse the default, Type 3
        for suffix in (".png", ".pdf")[: 1 + pdf]:
            save_figure(figure, stem.with_name(stem.name + suffix))
