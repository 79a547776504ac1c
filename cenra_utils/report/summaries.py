"""An experiment's statistics over its seeds, as numbers and as the text of a cell."""

from collections.abc import Sequence
from typing import Any

from cenra_utils.report.experiments import Experiment

import numpy as np
from scipy import stats

Row = dict[str, Any]
NEARLY_ALL = 0.9
MIN_INTERVAL_SEEDS = 10  # with fewer, no interval of the IQM keeps its coverage when some seeds fail


def mean_and_error(name: str, values: Sequence[float]) -> Row:
    return {name: float(np.mean(values)), f"{name}_se": float(stats.sem(values)) if len(values) > 1 else None}


def interquartile_mean(returns: np.ndarray) -> Row:
    """Over the runs and tasks of `returns`, as in Agarwal et al. (2021), with a 95% jackknife interval over the runs.

    Trimming discards half of the runs, and so half of the degrees of freedom.
    """
    run_count = len(returns)
    iqm = float(stats.trim_mean(returns, 0.25, axis=None))
    if run_count < MIN_INTERVAL_SEEDS:
        return {"iqm": iqm, "iqm_low": None, "iqm_high": None}
    left_out = [stats.trim_mean(np.delete(returns, run, 0), 0.25, axis=None) for run in range(run_count)]
    radius = float(stats.t.ppf(0.975, run_count // 2 - 1) * np.std(left_out) * np.sqrt(run_count - 1))
    return {"iqm": iqm, "iqm_low": iqm - radius, "iqm_high": iqm + radius}


def get_returns(experiment: Experiment, tasks: Sequence[str]) -> np.ndarray:  # [runs, tasks]
    return np.array([[run.result["tasks"][x]["return"] for x in tasks] for _, run in sorted(experiment.runs.items())])


def threshold_for(experiment: Experiment, others: Sequence[Experiment], given: float | None) -> float:
    """By default a success of 0.9, or with none a return nine tenths of the way up the curves on its suite."""
    if given is not None or experiment.metric == "success":
        return NEARLY_ALL if given is None else given
    runs = [run for each in others if each.suite == experiment.suite for run in each.runs.values()]
    returns = [x for run in runs for x in (*run.curve("episodic_return")[1], run.result["mean_return"])]
    return float(min(returns) + NEARLY_ALL * (max(returns) - min(returns)))


def summarize(experiment: Experiment, threshold: float) -> tuple[Row, list[Row]]:
    """The numbers of an experiment, and of each of its tasks."""
    runs = [run for _, run in sorted(experiment.runs.items())]
    results, chosen = [run.result for run in runs], " ".join(experiment.settings.get("tasks", ()))
    env_id = experiment.settings["env_id"] + (f" ({chosen})" if chosen else "")
    name: Row = {"experiment": experiment.label, "env_id": env_id, "split": experiment.settings["split"]}
    name["seeds"] = len(runs)
    tasks = [
        name | {"task": task} | mean_and_error("return", [result["tasks"][task]["return"] for result in results])
        for task in results[0]["tasks"]
    ]
    returns = [result["mean_return"] for result in results]
    row = name | mean_and_error("return", returns) | interquartile_mean(get_returns(experiment, experiment.tasks))
    successes = [result["mean_success"] or 0 for result in results]  # a seed that never saw the flag never won
    row |= mean_and_error("success", successes) if experiment.metric == "success" else {"success": None}
    row |= {"task_variance": float(np.var([task["return"] for task in tasks], ddof=1)) if len(tasks) > 1 else None}
    steps = [crossing for run in runs if (crossing := run.steps_to(experiment.metric, threshold))]
    # A mean over only the seeds that got there would flatter an unreliable method.
    row |= mean_and_error("steps_to_threshold", steps) if len(steps) == len(runs) else {"steps_to_threshold": None}
    row |= {"seeds_at_threshold": len(steps), "steps_per_task": results[0]["steps_per_task"]}
    row |= {"threshold": threshold, "threshold_of": f"{'eval' if runs[0].scored else 'charts'}/{experiment.metric}"}
    row |= {"wall_seconds": float(np.mean([result["wall_seconds"] for result in results]))}
    row |= mean_and_error("area", [run.area(experiment.metric) for run in runs])
    return row | {"parameters": results[0].get("parameters")}, tasks


def compute_improvement(ours: np.ndarray, theirs: np.ndarray) -> tuple[float, float, float]:
    """Returns the probability that a run of `ours` has the higher return on a task, and its 95% interval.

    Both are [runs, tasks], and ties count half, as in Agarwal et al. (2021). The estimate varies no more than a
    proportion of as many trials as the smaller experiment has runs, so Clopper and Pearson's interval is conservative.
    """
    probability = float(np.mean([(np.sign(run - theirs).mean() + 1) / 2 for run in ours]))
    trial_count = min(len(ours), len(theirs))
    wins, losses = trial_count * probability, trial_count * (1 - probability)
    low = stats.beta.ppf(0.025, wins, losses + 1) if wins else 0.0
    high = stats.beta.ppf(0.975, wins + 1, losses) if losses else 1.0
    return probability, float(low), float(high)


def with_error(row: Row, name: str, style: str = ".3f") -> str:
    if row[name] is None:
        return "none reported"
    return f"{row[name]:{style}}" + ("" if row[f"{name}_se"] is None else f" ± {row[f'{name}_se']:{style}}")


def with_interval(row: Row) -> str:
    return f"{row['iqm']:.3f}" + (
        f" ({row['iqm_low']:.3f} to {row['iqm_high']:.3f})" if row["iqm_low"] is not None else ""
    )


def steps_cell(row: Row) -> str:
    goal = f"({row['threshold_of']} of {row['threshold']:g})"
    if row["steps_to_threshold"] is None:
        return f"reached in {row['seeds_at_threshold']} of {row['seeds']} seeds {goal}"
    return f"{with_error(row, 'steps_to_threshold', ',.0f')} {goal}"
