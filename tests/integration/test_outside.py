"""Environments shaped like those that users bring."""

import random
from pathlib import Path

import cenra_dqn
import sac_baseline
from cenra_envs import GymSuite, Stop, VectorEnvs, load_suite
from cenra_envs.catalog import clean_env_id
from cenra_envs.episodes import Plan

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import checkpoint, differences, metrics, result, train


class Scripted(gym.Env):
    """Three steps, of which each observation, reward and info is what a function makes of the step's number."""

    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, space=None, observe=lambda t: [t / 4], reward=lambda t: 0.1, info=lambda t: {}):
        self.observation_space, self.observe, self.reward, self.info = (
            space or spaces.Box(-1, 1, (1,)),
            observe,
            reward,
            info,
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(0), {}

    def step(self, action):
        self.t += 1
        return self.observe(self.t), self.reward(self.t), False, self.t == 3, self.info(self.t)


@pytest.fixture
def register(monkeypatch):
    def add(entry_point=Scripted, **options):
        monkeypatch.setitem(
            gym.registry, "Own-v0", gym.envs.registration.EnvSpec("Own-v0", lambda: entry_point(**options))
        )
        return "Own-v0"

    return add


@pytest.mark.parametrize(
    ("info", "success", "rule"),
    [
        (lambda t: {}, None, None),
        (lambda t: {"success": t == 2}, 1, "success at any step"),
        (lambda t: {"success": False} if t == 3 else {}, 0, "success at any step"),
        (lambda t: {"is_success": t == 2}, 0, "is_success at the last step"),
        (lambda t: {"is_success": np.float32(t == 3)}, 1, "is_success at the last step"),
    ],
)
def test_success_is_read_from_a_flag_and_never_from_the_reward(register, info, success, rule):
    run = train(sac_baseline, env_id=register(info=info), eval_every=240)
    assert result(run)["mean_success"] == metrics(run)[-1].get("charts/success") == success
    assert metrics(run)[-1].get("eval/success") == success and result(run)["success_rules"] == {"Own-v0": rule}


@pytest.mark.parametrize(("low", "high", "size"), [(0, 1000, 1), (-1, 1, 1e-3), (-1e5, 1e5, 1)])
def test_loose_bounds_do_not_squeeze_the_inputs(register, low, high, size):
    suite = load_suite(register(space=spaces.Box(low, high, (1,)), observe=lambda t: [size * random.random()]))
    assert suite.features(torch.tensor([[[0.0], [size]]])).flatten().tolist() == pytest.approx([-1.3, 1.3], abs=0.2)


def test_global_generators_follow_the_seed_whatever_the_workers(register):
    def observe(_):
        return [random.uniform(-1, 1), np.random.uniform(-1, 1), torch.rand(1).item()]

    flags = {"env_id": register(space=spaces.Box(-1, 1, (3,)), observe=observe)}
    runs = [train(sac_baseline, **flags, num_workers=count, run_dir=f"w{count}") for count in (0, 1, 3)]
    assert not differences(runs[0], runs[1]) and not differences(runs[0], runs[2])
    seen = checkpoint(runs[0])["modules"]["replay.storage._extra_state"][0]
    assert seen.unique().numel() > 0.99 * seen.numel()


@pytest.mark.parametrize(
    ("options", "flags", "words"),
    [
        ({"observe": lambda t: [np.nan if t == 0 else 0]}, {}, "Own-v0 gave an observation that is not finite"),
        ({"observe": lambda t: [np.inf if t == 0 and random.random() < 0.02 else t / 4]}, {}, "a reset in Own-v0"),
        ({"reward": lambda t: np.nan if t == 3 else 0}, {"episode_steps": 2}, "a step in Own-v0 gave a reward that"),
    ],
    ids=["first reset", "later reset", "scoring"],
)
def test_a_nan_stops_the_run_names_the_task_and_enters_no_file(register, options, flags, words):
    with pytest.raises(Stop, match=words):
        train(sac_baseline, env_id=register(**options), **flags, total_timesteps=800, checkpoint_seconds=1e-9)
    assert not Path("run/result.json").exists()
    for path in Path().glob("run/checkpoint*.pt"):
        assert all(column.isfinite().all() for column in torch.load(path)["modules"]["replay.storage._extra_state"])


def test_a_long_vector_starts_after_torch_has_used_its_threads(register):
    torch.set_num_threads(2)
    try:
        torch.ones(10**6).sin()
        env_id = register(
            space=spaces.Box(-1, 1, (5000,)), observe=lambda t: torch.full([10**5], t / 4).sin()[:5000].numpy()
        )
        assert result(train(sac_baseline, env_id=env_id, total_timesteps=64, num_threads=2))["mean_length"] == 3
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize("shape", [(4, 84, 84, 3), (4, 3, 84, 84)])
def test_stacked_frames_become_channels(register, shape):
    class Frames(Scripted):
        action_space = spaces.Discrete(2)

    env_id = register(Frames, space=spaces.Box(0, 255, shape, np.uint8), observe=lambda t: np.zeros(shape, np.uint8))
    levels = torch.arange(12, dtype=torch.uint8).view(4, *([1, 1, 3] if shape[-1] == 3 else [3, 1, 1]))
    features = load_suite(env_id).features(levels.expand(1, 1, *shape))
    assert features.shape == (1, 1, 32, 32, 12) and features[0, 0, 5, 9].tolist() == [*range(12)]
    train(cenra_dqn, env_id=env_id, total_timesteps=64)


def test_an_entry_that_changes_and_is_not_numbers_is_refused(register):
    space = spaces.Dict(x=spaces.Box(-1, 1, (1,)), seen=spaces.Sequence(spaces.Discrete(4)))
    with pytest.raises(Stop, match="the entry 'seen' of Own-v0 changes"):
        train(sac_baseline, env_id=register(space=space, observe=lambda t: {"x": [0], "seen": (1,) * t}))


class Odd(GymSuite):
    train_tasks, step_limit = ("bid_$5_$10", 9.8), 7

    def make_env(self, task, render_mode=None):
        env = Scripted(reward=lambda t: task if task == 9.8 else 1)
        env.step = lambda action, step=env.step: (*step(action)[:2], False, False, {})
        return env


@pytest.mark.whole
def test_odd_names_and_endless_episodes():
    run = train(sac_baseline, env_id=f"{__name__}:Odd")
    assert {task: score["return"] for task, score in result(run)["tasks"].items()} == pytest.approx(
        {"bid_$5_$10": 7, "9.8": 68.6}
    )
    assert (run / "curves.png").exists()


@pytest.mark.slow
def test_stock_miniworld_environments_that_share_a_worker_see_their_own_rooms():
    def frames(env_id, num_envs):
        envs = VectorEnvs(load_suite(clean_env_id(env_id)), num_envs, num_workers=1)
        try:
            envs.start(Plan(seed=3, num_envs=num_envs, action_repeat=1, episode_steps=None))
            for action in (0, 2, 2):
                envs.send(torch.full((envs.num_tasks, num_envs), action))
                yield envs.receive().next_obs[0, 0]
        finally:
            envs.close()

    alone = list(frames("MiniWorld-FourRooms-v0", 1))
    together = list(frames("MiniWorld-FourRooms-v0,MiniWorld-Hallway-v0", 2))
    assert all(map(torch.equal, alone, together, strict=True))
    assert not torch.equal(alone[0], alone[2])
