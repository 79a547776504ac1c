"""Scores `mujococar` policies on our car and on the original: python benchmarks/cross_car.py RUN_DIR..."""

import sys
from pathlib import Path

from cenra_envs.car import EPISODE_STEPS, CarEnv
from cenra_utils.files import read_json

import numpy as np
import torch


def mean_return(run: Path, original: bool) -> float:
    result, policy = read_json(run / "result.json"), torch.export.load(run / "policy.pt2").module()
    cars = [CarEnv(task, original) for task in result["tasks"]]
    obs, total = np.array([car.reset()[0] for car in cars]), 0.0
    for step in range(EPISODE_STEPS):
        if step % result["action_repeat"] == 0:
            actions = policy(torch.from_numpy(obs)).numpy()
        for task, car in enumerate(cars):
            obs[task], reward, *_ = car.step(actions[task])
            total += reward
    return total / len(cars)


if __name__ == "__main__":
    for run in map(Path, sys.argv[1:]):
        print(f"{run}: {mean_return(run, False):.1f} on ours, {mean_return(run, True):.1f} on the original")
