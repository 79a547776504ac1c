"""What the work would take if nothing but its bare matrix products, physics or bytes were left."""

import cProfile
import os
import pstats
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any

from cenra_envs import load_suite
from cenra_envs.catalog import clean_env_id
from cenra_utils.run import Run

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

# Where a simulator spends its own time: MuJoCo's physics, MiniWorld's rendering, or else all of `step`.
KERNELS = ("<built-in method mujoco._functions.mj_step>", "resolve", "step")


def seconds(work: Callable[[], Any], repeats: int = 5) -> float:
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return float(np.median(times))


class Products(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.factors: list[list[torch.Tensor]] = []

    def __torch_dispatch__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.ops.aten.bmm.default, torch.ops.aten.baddbmm.default):
            self.factors.append([factor.detach() for factor in args[-2:]])
        return function(*args, **(kwargs or {}))


def product_seconds(script: Path, flags: list[str], iterations: int = 2) -> float:
    """The time of one iteration's matrix products alone: on one core, or on the GPU if there is one."""
    products, every_iteration = Products(), Run.iterations

    def recorded(run: Run) -> Iterator[int]:
        for i in every_iteration(run):
            if i == 0:
                yield i
            elif i <= iterations:
                with products:
                    yield i
            else:
                raise SystemExit

    Run.iterations = recorded  # type: ignore[method-assign, assignment]
    with tempfile.TemporaryDirectory() as folder, open(os.devnull, "w") as quiet:
        sys.argv = [
            str(script),
            *flags,
            "--no-cuda",
            "--num-threads",
            "1",
            "--compile",
            "never",
            "--run-dir",
            folder,
        ]
        with suppress(SystemExit), redirect_stdout(quiet), redirect_stderr(quiet):
            runpy.run_path(str(script), run_name="__main__")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    pairs = [[factor.to(device) for factor in pair] for pair in products.factors]
    return seconds(lambda: [torch.bmm(*pair) for pair in pairs][-1][0, 0, 0].item()) / iterations


def physics_seconds(env_id: str, steps: int = 2000) -> float:
    """The time on one core of one simulator step, under random actions that are held for four."""
    suite, profile = load_suite(clean_env_id(env_id)), cProfile.Profile()
    per_task = steps // len(suite.tasks) // 4
    for task in suite.tasks:
        with closing(suite.make(task)) as env:
            env.reset(seed=0)
            env.action_space.seed(0)
            for action in np.repeat([env.action_space.sample() for _ in range(per_task)], 4, axis=0):
                if any(profile.runcall(env.step, action)[2:4]):
                    env.reset()
    calls = pstats.Stats(profile).stats  # type: ignore[attr-defined]
    times = ([row[3] for (_, _, name), row in calls.items() if name == kernel] for kernel in KERNELS)
    return max(next(filter(None, times))) / (4 * per_task * len(suite.tasks))


def write_seconds(size: int, folder: Path) -> float:
    data = os.urandom(2**20)

    def write() -> None:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.writelines([data] * (size // len(data) + 1))
            os.fsync(file.fileno())

    return seconds(write, repeats=1)


def import_seconds() -> float:
    """Python, torch, and the modules that torch loads for its first optimizer."""
    code = "import os, torch; torch.optim.Adam([torch.zeros(1)]); os._exit(0)"
    return seconds(lambda: subprocess.run([sys.executable, "-c", code], check=True), repeats=3)


if __name__ == "__main__":  # one measurement in a process of its own
    kind, first, *rest = sys.argv[1:]
    print(product_seconds(Path(first), rest) if kind == "products" else physics_seconds(first))
