"""Finding run folders and sorting them into experiments: runs that differ in nothing but their seed."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cenra_envs import Stop
from cenra_utils import files
from cenra_utils.cli import format_cli_args
from cenra_utils.files import digest
from cenra_utils.run import budgets, logs
from cenra_utils.run.identity import experiment_of
from cenra_utils.run.settings import FILE_FLAGS

import numpy as np

UNSHOWN = {"env_id", "split", "tasks", "seed", "exp_name", "demonstrations", *FILE_FLAGS}
RECORDS, UNPACKED = ".records.jsonl", ".like"  # the end of a file of records, and the folder of a sweep's copies
CURVES = re.compile(r"global_step|wall_seconds|(charts|eval)/(success|episodic_return)|(eval/)?(success|return)/.*")


@dataclass
class FinishedRun:
    folder: Path
    config: dict[str, Any]
    result: dict[str, Any]
    curves: dict[str, np.ndarray]

    def __post_init__(self) -> None:
        if not np.isfinite(self.result["mean_return"]):
            raise Stop("its return is not finite")
        blank = np.full(len(self.curves["global_step"]), np.nan)
        self.curves = defaultdict(lambda: blank, {name: np.array(x, float) for name, x in self.curves.items()})

    @property
    def scored(self) -> bool:
        """Whether its policy was scored in mid-run. If not, its curves are those of the training episodes."""
        return bool(np.isfinite(self.curves["eval/episodic_return"]).any())

    def curve(self, metric: str, across: str = "global_step", task: str | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Of "success" or "episodic_return", over all tasks or of one."""
        of_task = f"{'eval/' * self.scored}{metric.removeprefix('episodic_')}/{task}"
        values = self.curves[of_task if task else f"{'eval' if self.scored else 'charts'}/{metric}"]
        return self.curves[across][np.isfinite(values)], values[np.isfinite(values)]

    def steps_to(self, metric: str, threshold: float) -> float | None:
        steps, values = self.curve(metric)
        return next(iter(steps[values >= threshold]), None)

    def area(self, metric: str) -> float:
        """Under the curve, over the run's steps: each value stands for the steps since the one before."""
        steps, values = self.curve(metric)
        return float(np.diff(steps, prepend=0) @ values / steps[-1]) if len(steps) else np.nan


@dataclass
class Experiment:
    label: str
    settings: dict[str, Any]
    runs: dict[int, FinishedRun] = field(default_factory=dict)  # by seed
    begun: set[int] = field(default_factory=set)

    @property
    def suite(self) -> tuple[str, str]:
        """Its environment, and its split or the tasks that it chose."""
        return self.settings["env_id"], " ".join(self.settings.get("tasks", ())) or self.settings["split"]

    @property
    def tasks(self) -> list[str]:
        return self.settings["task_order"]

    @property
    def metric(self) -> str:
        """What its curves and thresholds go by. Tasks that set no flag have no success."""
        flagged = any(run.result["mean_success"] is not None for run in self.runs.values())
        return "success" if flagged else "episodic_return"

    def __str__(self) -> str:
        return f"{self.label} on {self.suite[0]} ({self.suite[1]})"


def is_transfer(config: dict[str, Any]) -> bool:
    """Whether the run started from an agent that is known to have seen none of its tasks."""
    return bool(config.get("source")) and config.get("is_held_out", config["flags"]["split"] == "test")


def label_of(config: dict[str, Any]) -> str:
    """The experiment's name and every flag that is not at its default."""
    shown = sorted({*config["changed"]} - UNSHOWN, key=lambda name: (name != "preset", name))
    name = config["flags"]["exp_name"]
    if config.get("source"):
        name += " (transferred)" if is_transfer(config) else " (from an agent that may have seen its tasks)"
    if config["flags"].get("demonstrations"):
        name += " (with demonstrations)"
    flags = config["flags"] | config.get("removed_flags", {})
    return " ".join([name, *format_cli_args({flag: flags[flag] for flag in shown if flag in flags})])


def tell_apart(namesakes: list[Experiment]) -> None:
    """Adds to equal labels what differs behind them, such as the script's text."""
    names = sorted({name for experiment in namesakes for name in experiment.settings})
    varying = [name for name in names if len({digest(each.settings.get(name)) for each in namesakes}) > 1]
    for experiment in namesakes if varying else ():
        values = [experiment.settings.get(name) for name in varying]
        short = [digest(value) if isinstance(value, dict | list) else value for value in values]
        experiment.label += f" ({', '.join(f'{name} {value}' for name, value in zip(varying, short, strict=True))})"


def find(roots: Sequence[Path]) -> tuple[list[Path], list[str]]:
    """The run folders and files of records under the roots, and the runs that a sweep planned but never began."""
    folders, problems, seen = [], [], set()
    for root in roots:
        if root.is_file() and root.name.endswith(RECORDS):
            folders.append(root)
            continue
        if not root.is_dir():
            raise Stop(f"there is no folder {root}")
        walk = os.walk(root, followlinks=True, onerror=lambda error: problems.append(f"unreadable: {error.filename}"))
        for place, inner, names in walk:
            if (real := Path(place).resolve()) in seen:
                inner.clear()
                continue
            seen.add(real)
            inner[:] = sorted(name for name in inner if "config.json" not in names or name not in budgets.STAYING)
            inner[:] = [name for name in inner if name != UNPACKED]
            folders += [Path(place)] * ("config.json" in names) + [Path(place, x) for x in names if x.endswith(RECORDS)]
            links = [Path(place, name) for name in names if Path(place, name).is_symlink()]
            problems.extend(f"missing: {link} is a link to nothing" for link in links if not link.exists())
            if "sweep.json" in names:
                planned = [Path(place, name) for name in files.read_json(Path(place, "sweep.json"))["runs"]]
                problems.extend(f"missing: {run} never began" for run in planned if not (run / "config.json").exists())
    return sorted(folders), problems


def read_run(folder: Path, config: dict[str, Any]) -> FinishedRun:
    lines = logs.read_metrics(folder)
    if not lines:
        raise Stop("its metrics.jsonl is empty")
    names = filter(CURVES.fullmatch, dict.fromkeys(name for line in lines for name in line))
    curves: Any = {name: [line.get(name) for line in lines] for name in names}
    return FinishedRun(folder, config, files.read_json(folder / "result.json"), curves)


def read_records(path: Path) -> list[dict[str, Any]]:
    try:
        return [files.checked(json.loads(line), path) for line in path.read_bytes().splitlines() if line.strip()]
    except (OSError, ValueError) as error:
        raise Stop(f"cannot read {path}: {error}") from error


def each_run(paths: list[Path], problems: list[str]) -> Iterator[tuple[Path, dict[str, Any] | None]]:
    """Folders, and records with the folder that each stands for."""
    for path in paths:
        try:
            records = read_records(path) if path.is_file() else [None]
            yield from [(path.parent / record["name"] if record else path, record) for record in records]
        except (Stop, KeyError) as error:
            problems.append(f"unreadable: {path} ({error})")


def collect(
    roots: Sequence[Path], seeds: Sequence[int] = (), by_label: bool = False, equal_seeds: bool = True
) -> tuple[list[Experiment], list[str]]:
    """The experiments that have a finished run, and a line for each run that is left out or absent."""
    folders, problems = find(roots)
    found: dict[str, Experiment] = {}
    for folder, record in each_run(folders, problems):
        try:
            config = record["config"] if record else files.read_json(folder / "config.json")
            settings = experiment_of(config)
            key = settings | {"script": None} if by_label else settings
            experiment = found.setdefault(digest(key), Experiment(label_of(config), settings))
            experiment.begun.add(seed := config["flags"]["seed"])
            if not record and not (folder / "result.json").exists():
                problems.append(f"unfinished: {folder} (seed {seed})")
            elif seed in experiment.runs:  # the first by name counts, never the better one
                problems.append(f"duplicate: {folder} repeats seed {seed} of {experiment.runs[seed].folder}")
            elif record:
                experiment.runs[seed] = FinishedRun(folder, config, record["result"], record["curves"])
            else:
                experiment.runs[seed] = read_run(folder, config)
        except (Stop, OSError, ValueError, KeyError) as error:
            problems.append(f"unreadable: {folder} ({error if isinstance(error, Stop) else repr(error)})")

    namesakes = defaultdict(list)
    seeds_of_suite: dict[tuple[str, str], set[int]] = defaultdict(set)
    for experiment in found.values():
        namesakes[experiment.label, experiment.suite].append(experiment)
        seeds_of_suite[experiment.suite] |= experiment.begun
    for group in namesakes.values():
        tell_apart(group)
    for experiment in found.values():
        if absent := set(seeds or (seeds_of_suite[experiment.suite] if equal_seeds else ())) - experiment.begun:
            problems.append(f"missing: {experiment} has no seed {', '.join(map(str, sorted(absent)))}")
    return sorted((each for each in found.values() if each.runs), key=lambda each: (each.suite, each.label)), problems
