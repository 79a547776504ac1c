"""Our Meta-World environments against the stock package."""

import warnings

from cenra_envs import load_suite, reward_field
from cenra_envs.episodes import Plan, Player
from cenra_envs.meta_world import ML45_TEST, ML45_TRAIN, DenseMetaWorldEnv, MetaWorldEnv, QuickRotation

import gymnasium as gym
import mujoco
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from helpers import mark_slow_except
from hypothesis import given
from hypothesis import strategies as st
from metaworld import env_dict
from metaworld.policies import ENV_POLICY_MAP
from scipy.spatial.transform import Rotation

TASKS = mark_slow_except(ML45_TRAIN + ML45_TEST, "reach", "pick-place", "door-open", "stick-push", "box-close")


def expert(task):
    policy = ENV_POLICY_MAP[f"{task}-v3"]()

    def act(obs):
        with warnings.catch_warnings(action="ignore"):
            return policy.get_action(obs.astype(float)).clip(-1, 1)

    return act


def stock_env(task):
    env = env_dict.ALL_V3_ENVIRONMENTS[f"{task}-v3"]()
    env._set_task_called, env._partially_observable = True, False
    del env.sawyer_observation_space
    return env


@pytest.mark.parametrize(("name", "official"), [("ml10-sparse", env_dict.ML10_V3), ("ml50-sparse", env_dict.ML45_V3)])
@pytest.mark.parametrize("split", ["train", "test"])
def test_splits_are_the_official_ones(name, official, split):
    assert [f"{task}-v3" for task in load_suite(name, split).tasks] == list(official[split])


@pytest.mark.parametrize("task", TASKS)
def test_task_equals_the_stock_one_and_its_expert_succeeds(task):
    ours, leaper, stock, act = MetaWorldEnv(task), MetaWorldEnv(task), stock_env(task), expert(task)
    successes = 0
    for seed in range(6):
        obs, _ = ours.reset(seed=seed)
        leaper.reset(seed=seed + 100)  # it shares our model, and must not disturb us
        stock._last_rand_vec = ours.sim._last_rand_vec
        stock.reset()
        mujoco.mj_forward(stock.model, stock.data)  # its own observation lags: by 20 cm in window-close
        stock._get_obs()
        space = stock.sawyer_observation_space
        np.testing.assert_allclose(obs, stock._get_obs().clip(space.low, space.high), atol=1e-5)
        assert obs[36:].any()
        for step in range(500):
            action, before = act(obs), obs
            obs, reward, terminated, truncated, info = ours.step(action)
            if step == 0:
                assert np.abs(obs[4:7] - before[4:7]).max() < 0.03, "the reset reported the object elsewhere"
            if step < 20:  # later, contacts magnify rounding errors
                np.testing.assert_allclose(obs, stock.step(action)[0], atol=2e-3)
            assert reward == terminated == info["success"]
            assert truncated == (step == 499)
            if terminated:
                break
        if not terminated:  # the experts miss some starts, and then they must miss them in the stock task too
            obs = stock.reset()[0]
            for _ in range(500):
                obs, *_, info = stock.step(act(obs))
                assert not info["success"]
        if (successes := successes + terminated) == 3:
            break
    assert successes == 3


@pytest.mark.parametrize("task", TASKS)
def test_the_dense_reward_is_the_stock_one(task):
    ours, stock, act = DenseMetaWorldEnv(task), stock_env(task), expert(task)
    obs, _ = ours.reset(seed=0)
    stock._last_rand_vec = ours.sim._last_rand_vec
    stock.reset()
    for decision in range(60):
        for field in ("qpos", "qvel", "qacc_warmstart"):
            getattr(stock.data, field)[:] = getattr(ours.sim.data, field)
        action, repeat = act(obs), 3 if decision % 2 else 1
        _, rewards, _, _, infos = zip(*(stock.step(action) for _ in range(repeat)), strict=True)
        obs, reward, terminated, _, info = ours.leap(action, repeat) if repeat > 1 else ours.step(action)
        assert reward == pytest.approx(sum(rewards), rel=1e-3, abs=1e-3)
        assert info["success"] == any(each["success"] for each in infos) and not terminated


def test_a_dense_episode_ends_after_500_steps_whatever_the_repeat():
    env = load_suite("ml10-dense").make("reach")
    env.reset(seed=0)
    assert [env.leap(np.zeros(4, np.float32), 150)[3] for _ in range(4)] == [False, False, False, True]
    assert env.sim.curr_path_length == 500


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("repeat", [1, 2])
def test_leap_equals_stock_steps(task, repeat):
    """From one state, along the expert's path to success."""
    slow, fast, act = MetaWorldEnv(task), MetaWorldEnv(task), expert(task)
    for seed in range(8):
        obs, _ = slow.reset(seed=seed)
        fast.reset(seed=seed)
        for _ in range(480 // repeat):
            action = act(obs)
            for field in ("qpos", "qvel", "qacc_warmstart"):
                getattr(fast.sim.data, field)[:] = getattr(slow.sim.data, field)
            for _ in range(repeat):
                obs, *outcome = slow.step(action)
            leapt, *leapt_outcome = fast.leap(action, repeat)
            np.testing.assert_allclose(leapt, obs, atol=1e-4)
            assert leapt_outcome == outcome
            if outcome[1]:
                return
    pytest.fail("no success was compared")


@pytest.mark.parametrize("task", TASKS)
def test_an_episode_depends_on_its_seed_alone(task):
    def play(env, seed):
        frames = [env.reset(seed=seed)[0]]
        return np.array(frames + [env.leap(np.float32([0.3, 1, -1, 1]), 4)[0] for _ in range(8)])

    used = MetaWorldEnv(task)
    starts = {play(used, seed)[0].tobytes() for seed in range(20)}
    assert len(starts) == 20
    np.testing.assert_array_equal(play(used, 7), play(MetaWorldEnv(task), 7))


@pytest.mark.filterwarnings("ignore:.*infinity")
@pytest.mark.parametrize("task", TASKS)
def test_registered_environment(task):
    check_env(gym.make(f"cenra/{task}-sparse-v0").unwrapped, skip_render_check=True)


@given(st.integers(0, 2**32))
def test_quick_rotation_equals_scipys(seed):
    matrix = Rotation.random(rng=seed).as_matrix()
    np.testing.assert_allclose(QuickRotation(matrix).as_quat(), Rotation.from_matrix(matrix).as_quat(), atol=1e-12)


@pytest.mark.parametrize("raw", [False, True])
def test_relabelling_equals_observing_another_goal(raw):
    suite = load_suite("ml50-sparse", raw=raw)
    obs = torch.tensor(np.array([[MetaWorldEnv(task).reset(seed=0)[0]] for task in suite.tasks]))
    goal = obs[..., 36:] + torch.tensor([0.05, -0.1, 0.02])
    observed = suite.features(torch.cat([obs[..., :36], goal], -1))
    torch.testing.assert_close(suite.with_goal(suite.features(obs), goal), observed)
    assert not torch.equal(observed, suite.features(obs))


def test_features_and_cells_by_hand():
    suite, obs = load_suite("ml10-sparse"), torch.zeros(10, 1, 39)
    obs[..., :7] = obs[..., 18:25] = torch.tensor([0.01, 0.66, 0.16, 1.0, 0.11, 0.66, 0.16])
    obs[..., 36:] = torch.tensor([0.11, 0.86, 0.16])
    reach, push = suite.features(obs)[:2, 0]
    torch.testing.assert_close(push[6:9], torch.tensor([0.8, 0, 0]))  # object minus hand
    torch.testing.assert_close(push[30:33], torch.tensor([0, 1.6, 0]))  # goal minus object
    torch.testing.assert_close(reach[30:33], torch.tensor([0.8, 1.6, 0]))  # the hand is the object
    assert suite.cells(obs)[0, 0].tolist() == [16 * 1024 + 16 * 32 + 10, 32768 + (8 * 256 + 8 * 16 + 8) * 2 + 1]
    assert suite.cells(obs)[1, 0, 0] == 18 * 1024 + 16 * 32 + 10
    far = suite.cells(torch.randn(10, 500, 39) * 10)
    assert far.min() >= 0 and far.max() < suite.num_cells


@pytest.mark.parametrize("env_id", ["ml10-sparse", "ml10-dense"])
@pytest.mark.parametrize(("episode_steps", "expected"), [(None, 500), (200, 200)])
def test_an_action_repeat_never_carries_an_episode_past_its_limit(env_id, episode_steps, expected):
    suite = load_suite(env_id, tasks=["push"])
    player = Player(suite, suite.make("push"), Plan(0, 1, 150, episode_steps), task=0, slot=0)
    while not (outcome := player.decide(np.zeros(4, np.float32))).done:
        pass
    assert outcome.episode_length == player.env.sim.curr_path_length == expected


def test_the_arrows_point_where_the_reward_is_highest():
    def reward_approach(features, action):  # the object minus the hand is at 6:9
        return (features[..., 6:9] * action[..., :3]).sum(-1) + action[..., 3]

    obs = reward_field.build_observations(torch.tensor([[0, 0.5, 0.02], [0, 0.6, 0.3]]), is_held=False)
    best = reward_field.find_best_actions(load_suite("ml10-sparse"), reward_approach, obs)
    torch.testing.assert_close(best, torch.tensor([[0.0, 1, 0, 1], [0, 0, -1, 1]]))
