"""Steps a second at equal work, against an earlier checkout and against SBX. The two sides take turns. Prints Markdown.

SBX comes with `pip install -e ".[benchmarks]"`.
"""

import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from cenra_envs.meta_world import ML10
from cenra_envs.processes import call_in_child
from cenra_utils import files
from cenra_utils.cli import command, parse
from cenra_utils.report.tables import Table

import gymnasium as gym
from speed import ROOT, steps_a_second
lazy from sbx import SAC

EARLIER_CASES = {
    "ml10-sparse": ("cenra_sac.py", 4_800),
    "Pendulum-v1": ("cenra_sac.py", 3_200),
    "3dpickup": ("cenra_dqn.py", 1_600),
    "CartPole-v1": ("cenra_dqn.py", 3_200),
    "2dmaze": ("cenra_dqn.py", 4_000),
}
# SBX's SAC: two layers of 256, batches of 256, and one update of the critics and of the actor for each step.
AS_SBX = "--preset paper --policy-frequency 1 --actor-updates 1 --learning-starts 100 --eval-every 0"
Side = Callable[[], float]


@dataclass
class Peers:
    earlier: Path | None = None
    """a checkout of an earlier release, whose default runs are repeated with --like"""
    sbx: bool = True
    """compare with SBX"""
    only: list[str] = field(default_factory=list)
    """run the cases whose names hold any of these words"""
    rounds: int = 2
    """of each side; the one that went second goes first in the next"""


def timed(root: Path, script: str, folder: Path, flags: str) -> float:
    words = [sys.executable, root / script, *flags.split(), "--run-dir", tempfile.mkdtemp(dir=folder)]
    subprocess.run(words, env=os.environ | {"PYTHONPATH": str(root)}, capture_output=True, check=True)  # type: ignore[arg-type]
    result = files.read_json(Path(words[-1]) / "result.json")  # type: ignore[arg-type]
    return steps_a_second(Path(words[-1]), result["steps_per_task"] / 3) * len(result["tasks"])  # type: ignore[arg-type]


def sbx_in_turn(ids: list[str], steps: int) -> float:
    seconds = 0.0
    for env_id in ids:
        agent = SAC("MlpPolicy", gym.make(env_id), learning_starts=100, seed=1).learn(120)  # this compiles
        began = time.perf_counter()
        agent.learn(steps, reset_num_timesteps=False)
        seconds += time.perf_counter() - began
    return steps * len(ids) / seconds


def cases(peers: Peers, folder: Path) -> Iterator[tuple[str, Side, Side]]:
    def ours(script: str, flags: str) -> Side:
        return functools.partial(timed, ROOT, script, folder, f"{flags} --compile always")

    for env_id, (script, steps) in EARLIER_CASES.items() if peers.earlier else ():
        (own := folder / env_id).mkdir()
        flags = f"--env-id {env_id} --total-timesteps {steps} --learning-starts 0 --reward-learning-starts 0"
        theirs = functools.partial(
            timed, Path(peers.earlier or "").resolve(), script, own, f"{flags} --eval-episodes 1"
        )
        yield f"{env_id}, the earlier release", theirs, lambda s=script, f=own: ours(s, f"--like {next(f.iterdir())}")()  # type: ignore[misc]
    ten = [f"cenra/{task}-sparse-v0" for task in ML10.train_tasks]
    for env_id, ids, steps in [("Pendulum-v1", ["Pendulum-v1"], 1_500), ("ml10-sparse", ten, 450)] * peers.sbx:
        theirs = functools.partial(call_in_child, sbx_in_turn, ids, 1_000 // len(ids))
        for precision in ("--bfloat16", "--no-bfloat16"):
            flags = f"--env-id {env_id} {AS_SBX} {precision} --total-timesteps {steps} --eval-episodes 1"
            yield f"{env_id} {precision}, SBX", theirs, ours("sac_baseline.py", flags)


@command
def main() -> None:
    peers, rows = parse(Peers), [["Case and peer", "Its steps/s", "Ours", "Ratio of the medians"]]
    with tempfile.TemporaryDirectory() as folder:
        for name, *sides in cases(peers, Path(folder)):
            if not peers.only or any(word in name for word in peers.only):
                rates: list[list[float]] = [[], []]
                for turn in range(2 * peers.rounds):
                    rates[side := (turn + 1) // 2 % 2].append(sides[side]())
                ratio = statistics.median(rates[1]) / statistics.median(rates[0])
                rows.append([name, *(", ".join(f"{x:,.0f}" for x in each) for each in rates), f"{ratio:.1f}"])
                print(*rows[-1], sep=" | ", file=sys.stderr)
    print(Table("Steps a second, over all tasks", rows).markdown())


if __name__ == "__main__":
    main()
