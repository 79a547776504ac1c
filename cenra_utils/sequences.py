"""The summary of a task sequence: forward transfer, final success and forgetting, as in Continual World."""

import contextlib
import io
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from cenra_utils import evaluate, files
from cenra_utils.cli import format_cli_args
from cenra_utils.report.experiments import FinishedRun, read_run
from cenra_utils.report.tables import Table
from cenra_utils.run.pictures import save_figure

import numpy as np
lazy from matplotlib.figure import Figure

AGENT_EPISODES = 24  # behind each of the two success rates whose difference is the forgetting
COLUMNS = {
    "forward_transfer": "Forward transfer",
    "success": "Final success",
    "reference_success": "From scratch",
    "area": "Area",
    "reference_area": "Area from scratch",
    "agent_success": "Reward agent after the task",
    "final_agent_success": "Reward agent at the end",
    "forgetting": "Forgetting",
}


class Stage(NamedTuple):
    """One task of one seed's sequence: its run directory and that of its from-scratch reference."""

    run_dir: Path
    reference_dir: Path


def load_run(run_dir: Path) -> FinishedRun:
    return read_run(run_dir, files.read_json(run_dir / "config.json"))


def compute_forward_transfer(area: float | None, reference_area: float | None) -> float | None:
    """(AUC - AUC_ref) / (1 - AUC_ref), which is undefined if the reference leaves nothing to gain."""
    if area is None or reference_area is None or reference_area >= 1:
        return None
    return (area - reference_area) / (1 - reference_area)


def average_defined(values: Iterable[float | None]) -> float | None:
    defined = [value for value in values if value is not None and np.isfinite(value)]
    return statistics.fmean(defined) if defined else None


def evaluate_agent(run_dir: Path, agent_dir: Path, actor: str, options: list[str]) -> float | None:
    """Returns the success rate on the task of `run_dir` of the module `actor` in the reward agent of `agent_dir`."""
    agent_file = agent_dir / "reward_agent.pt"
    if not any(name.startswith(actor) for name in files.read_tensors(agent_file)["state"]):
        return None
    output_directory = run_dir / "evaluations" / f"agent-{files.digest(agent_file.read_bytes())}"
    if not (output_directory / "scores.json").exists():
        flags = {"actor": f"reward_agent.{actor}", "reward_agent_file": agent_file, "eval_episodes": AGENT_EPISODES}
        with contextlib.redirect_stdout(io.StringIO()):
            evaluate.main([str(run_dir), *format_cli_args(flags | {"out": output_directory}), *options])
    return files.read_json(output_directory / "scores.json")["mean_success"]


def measure_stage(stage: Stage, last_dir: Path, actor: str, options: list[str]) -> dict[str, float | None]:
    run, reference = map(load_run, stage)
    return {
        "success": run.result["mean_success"],
        "reference_success": reference.result["mean_success"],
        "area": run.area("success"),
        "reference_area": reference.area("success"),
        "agent_success": evaluate_agent(stage.run_dir, stage.run_dir, actor, options),
        "final_agent_success": evaluate_agent(stage.run_dir, last_dir, actor, options),
    }


def summarize_task(by_seed: list[dict[str, float | None]]) -> dict[str, Any]:
    """Areas are averaged over the seeds before their ratio is taken, since one reference's may be close to 1."""
    row = {name: average_defined(measures[name] for measures in by_seed) for name in by_seed[0]}
    before, after = row["agent_success"], row["final_agent_success"]
    row["forgetting"] = None if before is None or after is None else before - after
    return row | {"forward_transfer": compute_forward_transfer(row["area"], row["reference_area"])}


def plot_sequence(stages: dict[str, list[Stage]], path: Path) -> None:
    figure = Figure(figsize=(max(5.0, 1.3 * len(stages)), 3), layout="constrained")
    axes = figure.subplots()
    for index, by_seed in enumerate(stages.values()):
        for run_dirs, colour in zip(zip(*by_seed, strict=True), ("C0", "C7"), strict=True):
            curves = [load_run(run_dir).curve("success") for run_dir in run_dirs]
            if all(len(steps) for steps, _ in curves):
                steps = curves[0][0]
                mean = np.mean([np.interp(steps, *curve) for curve in curves], 0)
                axes.plot(index + steps / steps[-1], mean, color=colour, zorder=3 - (colour == "C7"))
        axes.axvline(index, color="0.85", linewidth=0.8)
    axes.plot([], [], "C0", label="with the carried reward agent")
    axes.plot([], [], "C7", label="from scratch")
    axes.set_xticks(np.arange(len(stages)) + 0.5, [*stages], fontsize="small", parse_math=False)
    axes.set(xlim=(0, len(stages)), ylim=(-0.03, 1.03), ylabel="success")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    save_figure(figure, path)


def write_summary(
    stages: dict[str, list[Stage]], seeds: list[int], output_directory: Path, actor: str, options: list[str]
) -> str:
    """Writes sequence.json and sequence.png, and returns a table. `stages` has each task's stage of each seed."""
    last_dirs = [stage.run_dir for stage in [*stages.values()][-1]]
    tasks = {
        task: summarize_task([measure_stage(*pair, actor, options) for pair in zip(by_seed, last_dirs, strict=True)])
        for task, by_seed in stages.items()
    }
    means = {name: average_defined(row[name] for row in tasks.values()) for name in COLUMNS}
    files.write_json(output_directory / "sequence.json", means | {"seeds": seeds, "tasks": tasks})
    plot_sequence(stages, output_directory / "sequence.png")
    rows = [
        [task, *("" if row[name] is None else f"{row[name]:.2f}" for name in COLUMNS)]
        for task, row in [*tasks.items(), ("Mean", means)]
    ]
    return Table("The sequence", [["Task", *COLUMNS.values()], *rows]).markdown()
