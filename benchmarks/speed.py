"""Times each script on each suite through its command line, beside the floor of each figure. Prints Markdown."""

import functools
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from cenra_utils import files
from cenra_utils.cli import command, parse
from cenra_utils.report.tables import Table
from cenra_utils.run import logs
from cenra_utils.run.device import available_cores, describe

import floors
import psutil
import torch

ROOT = Path(__file__).parents[1]


@dataclass
class Speed:
    only: list[str] = field(default_factory=list)
    """run the cases whose names hold all of these words"""
    gpu: bool = False
    """run only the three cases that say most about a GPU"""
    flags: str = ""
    """for every case, such as --flags=--no-bfloat16"""
    length: int = 1
    """a factor on every case's steps; on a GPU use 20, so that compiling is over before the timing"""


class Case(NamedTuple):
    script: str
    suite: str
    steps: int  # per task; the last two thirds are timed, when compiling is over
    flags: str = ""
    age: int = 0  # steps per task that the buffers already hold

    def __str__(self) -> str:
        return f"{self.script} {self.suite} {self.flags}".strip() + (f", {self.age:,} steps in" if self.age else "")


CASES = [
    *(
        Case(script, suite, steps)
        for script in ("cenra_sac", "relara_baseline", "sac_baseline")
        for suite, steps in [("Pendulum-v1", 2400), ("mujococar", 3000), ("ml10-sparse", 3200), ("ml50-sparse", 1600)]
    ),
    *(Case(f"baselines/{name}_sac", "ml10-sparse", 2400) for name in ("graph", "mcal", "paco", "picor", "softmodule")),
    Case("sac_baseline", "ml10-dense", 1600),
    Case("cenra_sac", "mt50-sparse", 1600),
    Case("cenra_sac", "FetchPush-v4,FetchPickAndPlace-v4", 3200),
    *(Case(f"baselines/{name}_dqn", "2dmaze", 4000) for name in ("graph", "mcal", "paco", "picor", "softmodule")),
    Case("cenra_dqn", "CartPole-v1", 3200),
    Case("cenra_dqn", "2dmaze", 4000),
    Case("cenra_dqn", "3dpickup", 1600),
    Case("cenra_sac", "ml10-sparse", 300, "--preset paper"),
    Case("sac_baseline", "Pendulum-v1", 1500, "--preset paper"),
    Case("cenra_sac", "ml10-sparse", 3200, age=300_000),
    Case("cenra_sac", "ml10-sparse", 3200, age=3_000_000),
    Case("cenra_sac", "ml50-sparse", 1600, age=300_000),
    Case("cenra_dqn", "3dpickup", 1600, age=60_000),
]
GPU_CASES = [
    Case("cenra_sac", "ml10-sparse", 3200),
    Case("cenra_sac", "ml10-sparse", 300, "--preset paper"),
    Case("cenra_dqn", "2dmaze", 4000),
]


def peak_memory(command: list[str]) -> int:
    """Runs a command. Memory that its processes share is counted once."""
    process, peak = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL), 0
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(each.memory_full_info().pss for each in [process, *process.children()]))
        time.sleep(1)
    if process.returncode:
        raise SystemExit(f"failed: {' '.join(command)}")
    return peak


def grow_old(folder: Path, steps: int) -> None:
    """Repeats the rows of a checkpoint's buffers until it is as large as one after so many steps."""
    saved, flags = files.read_tensors(folder / "checkpoint.pt"), files.read_json(folder / "config.json")["flags"]
    rows, modules = steps // (flags["num_envs"] * flags["action_repeat"]), saved["modules"]
    columns = modules["replay.storage._extra_state"]
    modules["replay.storage._extra_state"] = [column[torch.arange(rows) % len(column)] for column in columns]
    saved["iteration"], modules["replay.storage.written"] = rows, torch.tensor(rows)
    files.write_tensors(folder / "checkpoint.pt", saved)


@functools.cache
def floor(*words: str) -> float:
    return float(subprocess.check_output([sys.executable, floors.__file__, *words], stderr=subprocess.DEVNULL))


def learning_at_once(script: str) -> list[str]:
    return ["--learning-starts", "0", *["--reward-learning-starts", "0"] * script.startswith(("cenra", "relara"))]


def least_seconds(products: float, physics: float) -> float:
    """From the seconds that each takes on one core, or the products on a GPU."""
    cores = available_cores()
    return max(products, physics / cores) if torch.cuda.is_available() else (products + physics) / cores


def steps_a_second(folder: Path, start: float) -> float:
    """Of one task, from that step on."""
    first, *_, last = (line for line in logs.read_metrics(folder) if line["global_step"] > start)
    return (last["global_step"] - first["global_step"]) / (last["wall_seconds"] - first["wall_seconds"])


def measure(case: Case, length: int, folder: Path) -> list[str]:
    script, steps = str(ROOT / f"{case.script}.py"), case.steps * length
    flags = ["--env-id", case.suite, *case.flags.split(), *learning_at_once(case.script), "--eval-every", "0"]
    command = [sys.executable, script, *flags, "--compile", "always", "--eval-episodes", "1"]
    command += ["--run-dir", str(folder), "--total-timesteps"]
    if case.age:
        peak_memory([*command, "200"])
        grow_old(folder, case.age)
    memory = peak_memory([*command, str(case.age + steps)])

    result, args = files.read_json(folder / "result.json"), files.read_json(folder / "config.json")["flags"]
    stride, tasks, cores = args["num_envs"] * args["action_repeat"], len(result["tasks"]), available_cores()
    taken = stride / steps_a_second(folder, case.age + steps / 3)
    step, products = floor("physics", case.suite), floor("products", script, *flags)
    least = least_seconds(products, step * stride * tasks)
    seconds, size = result["seconds"], (folder / "checkpoint.pt").stat().st_size
    return [
        str(case),
        str(tasks),
        f"{stride * tasks / taken:,.0f} ({stride * tasks / least:,.0f})",
        f"{args['updates_per_step'] / taken:,.0f} ({args['updates_per_step'] / products:,.0f})",
        f"{taken / least:.1f}",
        f"{seconds['start_up']:.1f}",
        f"{seconds['evaluation']:.1f} ({step * result['mean_length'] * tasks / cores:.2f})",
        f"{seconds['checkpoints']:.2f} ({floors.write_seconds(size, folder):.2f})",
        f"{memory / 1e9:.1f} ({size / 1e9:.2f})",
    ]


@command
def main() -> None:
    speed = parse(Speed)
    head = [
        "Case",
        "Tasks",
        "Steps/s",
        "Updates/s",
        "Time / floor",
        "Start-up s",
        "Scoring s",
        "Checkpoint s",
        "Peak GB",
    ]
    rows = []
    for case in GPU_CASES if speed.gpu else CASES:
        if all(word in str(case) for word in speed.only):
            with tempfile.TemporaryDirectory() as folder:
                rows.append(
                    measure(case._replace(flags=f"{case.flags} {speed.flags}".strip()), speed.length, Path(folder))
                )
            print(*rows[-1], sep=" | ", file=sys.stderr)
    hardware = describe(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    print(Table(f"On {hardware}, floors in brackets", [head, *rows]).markdown())
    asking = [sys.executable, str(ROOT / "cenra_sac.py"), "--help"]
    helping = floors.seconds(lambda: subprocess.run(asking, stdout=subprocess.DEVNULL, check=True), repeats=3)
    print(f"--help takes {helping:.1f} s, and start-up follows it. Their floor is {floors.import_seconds():.1f} s.")


if __name__ == "__main__":
    main()
