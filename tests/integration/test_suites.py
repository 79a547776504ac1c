"""The maze, pickup and car suites against their simulators, and the user's own tasks."""

import cenra_dqn
import cenra_sac
from benchmarks import cross_car
from cenra_envs import load_suite
from cenra_envs.processes import call_in_child

import numpy as np
import pytest
import torch
from helpers import (
    checkpoint,
    default_sizes,
    each_backbone,
    make_args,
    metrics,
    result,
    toy,
    train,
)
from toys import Shown


def seen_on_a_walk(suite):
    env, actions = suite.make(suite.tasks[0]), np.random.default_rng(0).integers(4, size=20).repeat(3)
    env.reset(seed=0)
    return np.array([env.step(action)[0] for action in actions])[:, None]


@pytest.mark.whole
@pytest.mark.parametrize(("env_id", "shape"), [("3dpickup", (60, 80, 3)), ("2dmaze", (12, 12, 3))])
@pytest.mark.slow
def test_the_exported_policy_takes_the_environments_images(env_id, shape):
    run = train(cenra_dqn, env_id=env_id, split="test", eval_episodes=1, action_repeat=4)
    suite = load_suite(env_id, "test")
    network, prefix = cenra_dqn.PolicyAgents(suite, make_args(cenra_dqn)).actors.eval(), "agents.actors."
    network.load_state_dict({k.removeprefix(prefix): v for k, v in checkpoint(run)["modules"].items() if prefix in k})
    policy = torch.export.load(run / "policy.pt2").module()
    images = torch.from_numpy(call_in_child(seen_on_a_walk, suite))
    assert images.shape[2:] == shape
    with torch.no_grad():  # after so short a run one action wins everywhere, which would hide any fault
        network.net.head.bias -= network.get_values(suite.features(images.transpose(0, 1))).mean(1, keepdim=True)
        policy.get_parameter("network.net.head.bias").copy_(network.net.head.bias)
    expected = [network(suite.features(image[None])).item() for image in images]
    assert [policy(image.float()).item() for image in images] == expected and len(set(expected)) > 2


@pytest.mark.whole
@pytest.mark.slow
def test_an_exported_policy_drives_the_original_car(monkeypatch):
    def drive(_, obs):
        ahead, left = obs[..., 8], obs[..., 9]
        return torch.stack(
            [ahead.sign() * ahead.hypot(left).clamp(max=0.6), left.atan2(ahead.abs()).clamp(-0.9, 0.9)], -1
        )

    monkeypatch.setattr(cenra_sac.Actors, "forward", drive)  # so short a run would never reach the goal
    run = train(cenra_sac, env_id="mujococar-safety", split="test", total_timesteps=400)
    assert cross_car.mean_return(run, original=True) == result(run)["mean_return"] > 700


@each_backbone
@pytest.mark.parametrize("kind", Shown.SPACES)
@pytest.mark.slow
def test_any_kind_of_observation_is_learned_with_the_defaults(script, kind):
    flags = {"env_id": toy(script, f"Shown-{kind}"), "total_timesteps": 1_600, "eval_episodes": 30, "batch_size": 32}
    run = train(script, **default_sizes() | flags | {"reward_batch_size": 16, "learning_starts": 600})
    assert result(run)["mean_return"] > 3.5  # ignoring the observation scores 0


def test_a_minigrid_id_with_its_mission_text_trains():
    run = train(cenra_dqn, env_id="minigrid:MiniGrid-Empty-5x5-v0", total_timesteps=1600, learning_starts=1400)
    assert metrics(run)[-1]["global_step"] == 1600 and metrics(run)[-1]["charts/episodic_return"] > 0
