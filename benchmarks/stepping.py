"""Steps ML10 at repeat 4, in episodes of 60 steps with their resets, beside envpool (pip install envpool)."""

from contextlib import closing

from cenra_envs import VectorEnvs, load_suite
from cenra_envs.episodes import Plan
from cenra_utils.run.device import available_cores

import numpy as np
import torch
from floors import seconds
lazy import envpool
lazy from envpool.mujoco.metaworld.registration import metaworld_task_id

ENVS, REPEAT, DECISIONS = 8, 4, 15
SUITE = load_suite("ml10-sparse")
ACTIONS = np.random.default_rng(0).uniform(-1, 1, (DECISIONS, len(SUITE.tasks), ENVS, 4))
STEPS = DECISIONS * REPEAT * len(SUITE.tasks) * ENVS


def our_rate(workers: int) -> float:
    with closing(VectorEnvs(SUITE, ENVS, workers)) as envs:
        envs.start(Plan(0, ENVS, REPEAT, DECISIONS * REPEAT))

        def episode() -> None:
            for action in torch.from_numpy(ACTIONS):
                envs.send(action)
                envs.receive()

        return STEPS / seconds(episode, repeats=9)


def envpool_rate(threads: int) -> float:
    options = {"num_envs": ENVS, "num_threads": threads, "partially_observable": False}
    pools = [envpool.make_gymnasium(metaworld_task_id(f"{task}-v3"), **options) for task in SUITE.tasks]

    def episode() -> None:  # all pools are sent their work before any is waited for
        for pool in pools:
            pool.async_reset()
        for actions in ACTIONS.repeat(REPEAT, axis=0):
            for pool, action in zip(pools, actions, strict=True):
                pool.send(action, pool.recv()[-1]["env_id"])
        for pool in pools:
            pool.recv()

    return STEPS / seconds(episode, repeats=5)


if __name__ == "__main__":
    cores = available_cores()
    one, ours = our_rate(1), our_rate(cores)
    print(f"ours: {one:,.0f} steps a second on 1 core, {ours:,.0f} on {cores} ({ours / one / cores:.0%} efficiency)")
    theirs = max(envpool_rate(threads) for threads in {1, min(cores, ENVS)})
    print(f"envpool: {theirs:,.0f} on {cores}; ours is {ours / theirs:.2f} times as fast")
