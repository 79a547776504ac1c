"""The real Gymnasium-Robotics package, on the required MuJoCo."""

import re

import cenra_sac
from cenra_envs.catalog import clean_env_id, suite_class

import numpy as np
import pytest
from helpers import ROOT, checkpoint, mark_slow_except, result, train

ENV_IDS = "FetchSlide-v4", "HandManipulateBlock-v1", "FrankaKitchen-v1", "AdroitHandDoorSparse-v1"


@pytest.mark.parametrize("env_id", mark_slow_except(ENV_IDS, "FetchSlide-v4"))
def test_each_family_resets_and_steps(env_id):
    task = clean_env_id(env_id)
    cls = suite_class(task)
    with cls.__new__(cls).make_env(task) as env:
        first, _ = env.reset(seed=0)
        second, reward, *_ = env.step(np.ones(env.action_space.shape, np.float32))
    first, second = (obs["observation"] if isinstance(obs, dict) else obs for obs in (first, second))
    assert np.isfinite(reward) and not np.allclose(first, second)


@pytest.mark.slow
def test_the_fetch_command_of_the_docs_trains_with_goals():
    env_id = re.search(r"--env-id (Fetch\S+)", (ROOT / "docs/own-tasks.md").read_text())[1]
    run = train(cenra_sac, env_id=env_id, total_timesteps=600, num_envs=1, eval_episodes=1)
    assert len(result(run)["tasks"]) == 2 and "suite.goals.scale" in checkpoint(run)["modules"]
