"""Environments with processes, threads or global state of their own, and those that break Gymnasium's contracts."""

import multiprocessing
import os
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import sac_baseline
from cenra_envs import Stop

import gymnasium as gym
import numpy as np
import psutil
import pytest
from helpers import assert_same_run, checkpoint, config, result, train, wait_for
from toys import Goal, Point

FLAGS = {"num_workers": 2, "num_envs": 2, "total_timesteps": 100, "eval_episodes": 2}


@pytest.fixture
def train_on(monkeypatch):
    def run(make_env, **flags):
        spec = gym.envs.registration.EnvSpec("Own-v0", lambda: make_env(), max_episode_steps=10)
        monkeypatch.setitem(gym.registry, "Own-v0", spec)
        return train(sac_baseline, env_id="Own-v0", **FLAGS | flags)

    return run


class Plain(Point):
    def __init__(self):
        super().__init__(side=0.3)


def echo(connection):
    while True:
        connection.send(connection.recv())


class Subprocesses(Plain):
    """Sends each action through a forked child, and stops that and a program with SIGTERM. It leaks a third process."""

    def __init__(self):
        super().__init__()
        context = multiprocessing.get_context("fork")
        self.connection, other_end = context.Pipe()
        self.child = context.Process(target=echo, args=(other_end,))
        self.child.start()
        self.program = subprocess.Popen(["sleep", "600"])
        Path(f"open-{self.program.pid}").touch()
        Path(f"leaked-{subprocess.Popen(['sleep', '600']).pid}").touch()

    def step(self, action):
        if Path("fail-in-training").exists() and Path("run").exists():
            raise ZeroDivisionError
        self.connection.send(action)
        return super().step(self.connection.recv())

    def close(self):
        self.child.terminate()
        self.child.join()
        self.program.terminate()
        self.program.wait()
        Path(f"open-{self.program.pid}").unlink()


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("fails", [False, True])
def test_environments_start_and_signal_processes_are_closed_and_leave_none_behind(train_on, fails):
    if fails:
        Path("fail-in-training").touch()
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            train_on(Subprocesses, num_envs=1, eval_episodes=1)
    else:
        train_on(Subprocesses, num_envs=1, eval_episodes=1)
    leaked = [int(path.name.removeprefix("leaked-")) for path in Path().glob("leaked-*")]
    assert leaked and not [*Path().glob("open-*")]
    wait_for(lambda: not any(map(is_running, leaked)), 10)


def test_environments_are_closed_without_workers_too(train_on):
    open_envs = set()

    class Counted(Goal):
        def __init__(self):
            super().__init__()
            open_envs.add(self)

        def close(self):
            open_envs.remove(self)

    train_on(Counted, num_workers=0)
    assert not open_envs


def test_an_environment_uses_a_thread_that_was_started_before_the_run(train_on, capsys):
    with ThreadPoolExecutor(1, thread_name_prefix="simulator") as executor:
        executor.submit(int).result()

        class Threaded(Plain):
            def step(self, action):
                return executor.submit(super().step, action).result(timeout=10)

        run = train_on(Threaded)
    assert "would lack the thread simulator_0" in capsys.readouterr().out
    assert_same_run(run, train_on(Plain, run_dir="plain"))
    assert "would lack" not in capsys.readouterr().out


class OneWorld(Plain):
    positions = {}  # noqa: RUF012
    x = property(lambda self: self.positions["x"], lambda self, x: self.positions.update(x=x))


class OneInstance(Plain):
    owners = set()  # noqa: RUF012

    def __init__(self):
        if os.getpid() in self.owners:
            raise RuntimeError("only one instance is allowed")
        super().__init__()
        self.owners.add(os.getpid())

    def close(self):
        self.owners.remove(os.getpid())


@pytest.mark.parametrize("env_class", [OneWorld, OneInstance])
def test_a_simulator_with_one_world_per_process_gives_the_run_of_independent_environments(train_on, env_class):
    assert_same_run(train_on(env_class), train_on(Plain, run_dir="plain", num_workers=0))
    with pytest.raises(Stop, match=r"share their state.*--num-workers is 0"):
        train_on(env_class, num_workers=0, run_dir="refused")


def test_seeds_fit_a_signed_32_bit_integer(train_on):
    seeds = []

    class Packing(Plain):
        def reset(self, *, seed=None, options=None):
            seeds.append(struct.unpack("<i", struct.pack("<i", seed or 0))[0])
            return super().reset(seed=seed)

    train_on(Packing, num_workers=0)
    assert max(seeds) > 2**30


class BatchedGoal(Goal):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(axis=1) - 1.0

    def step(self, action):
        self.state[action.argmax()] ^= 1
        [reward] = self.compute_reward(self.state[None], self.goal[None], {})
        return self.observe(), reward, reward == 0, False, {"is_success": reward == 0}


def test_a_compute_reward_for_batches_only_gives_the_same_run(train_on):
    assert_same_run(train_on(BatchedGoal, num_workers=0), train_on(Goal, num_workers=0, run_dir="plain"))


class Reach(gym.Env):
    """A goal on a line of half-length 100, with a dense reward, or a sparse one within a distance of 5."""

    action_space = gym.spaces.Box(-1, 1, (1,))
    observation_space = gym.spaces.Dict(
        dict.fromkeys(("achieved_goal", "desired_goal"), gym.spaces.Box(-110, 110, (1,)))
    )

    def __init__(self, is_dense):
        self.is_dense = is_dense

    def compute_reward(self, achieved_goal, desired_goal, info):
        distance = np.abs(achieved_goal - desired_goal)[..., 0]
        return -distance if self.is_dense else -1.0 * (distance > 5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.goal = self.np_random.uniform((-100, 50), (0, 100)).astype(np.float32)[:, None]
        return {"achieved_goal": self.position, "desired_goal": self.goal}, {}

    def step(self, action):
        self.position = self.position + action
        reward = self.compute_reward(self.position, self.goal, {}) - 0.1 * action[0] ** 2
        return {"achieved_goal": self.position, "desired_goal": self.goal}, reward, False, False, {}


def rescale_goals(env):
    rescale = lambda obs: {key: value / 100 for key, value in obs.items()}  # noqa: E731
    return gym.wrappers.TransformObservation(env, rescale, env.observation_space)


def replace_method(name, transform):
    return type(
        "Broken", (Plain,), {name: lambda self, *args, **kwargs: transform(getattr(Plain, name)(self, *args, **kwargs))}
    )


@pytest.mark.parametrize(
    ("make_env", "message"),
    [
        (replace_method("reset", lambda result: result[0]), r"reset of Own-v0 must return .*, not an array of shape"),
        (replace_method("step", lambda result: (*result[:3], result[4])), r"step of Own-v0 must return .*not a tuple"),
        (replace_method("step", lambda result: (result[0], np.ones(1), *result[2:])), "a scalar as reward"),
        (lambda: gym.wrappers.NormalizeObservation(Plain()), "NormalizeObservation in Own-v0 keeps running statistics"),
        (lambda: gym.wrappers.NormalizeReward(Plain()), "NormalizeReward in Own-v0 keeps running statistics"),
        (lambda: rescale_goals(Reach(is_dense=False)), "disagrees with the reward of step: it counts every goal"),
        (lambda: rescale_goals(Reach(is_dense=True)), "disagrees with the reward of step: their difference"),
    ],
)
def test_a_broken_contract_is_refused_with_its_cause_before_anything_is_written(train_on, make_env, message):
    with pytest.raises(Stop, match=message):
        train_on(make_env, num_workers=0, total_timesteps=600)
    assert not [*Path().iterdir()]


@pytest.mark.parametrize("is_dense", [False, True])
def test_a_reward_term_that_does_not_depend_on_the_goal_is_accepted(train_on, is_dense):
    run = train_on(lambda: Reach(is_dense), num_workers=0, total_timesteps=600, updates_per_step=1)
    assert config(run)["flags"]["gamma"] == sac_baseline.Args.suites["goals"]["gamma"]


class HiddenGoal(Plain):
    def reset(self, *, seed=None, options=None):
        observation, _ = super().reset(seed=seed)
        self.side = self.np_random.choice([-0.3, 0.3])
        return observation, {"goal": self.side}


def test_a_goal_in_the_info_of_reset_joins_the_observation(train_on):
    flags = {"num_workers": 0, "features": False, "total_timesteps": 700}
    stored = sac_baseline.Batch(*checkpoint(train_on(HiddenGoal, **flags))["modules"]["replay.storage._extra_state"])
    goal, position = stored.next_obs.unbind(-1)
    assert goal.unique().tolist() == pytest.approx([-0.3, 0.3]) and stored.is_success.any()
    assert ((goal - position).abs() < 0.1).float().equal(stored.is_success)
    without = checkpoint(train_on(HiddenGoal, **flags, info_goal=False, run_dir="without"))
    assert without["modules"]["replay.storage._extra_state"][0].shape[-1] == 1


def test_env_kwargs_reach_the_environment_and_are_part_of_the_runs_identity():
    flags = {"env_id": "toys:Three-v0", "env_kwargs": ["pay=2.5", " terminate = FALSE", "max_episode_steps=2"]}
    run = train(sac_baseline, **flags)
    assert result(run)["mean_return"] == 2.5 * (1 + 2)
    train(sac_baseline, **flags | {"env_kwargs": flags["env_kwargs"][::-1]})
    for changes, message in [
        ({"env_kwargs": ["pay=1"]}, "--env-kwargs was"),
        ({"env_kwargs": ["pay"]}, "takes KEY=VALUE"),
        ({"env_kwargs": ["wage=1"]}, "does not take --env-kwargs"),
        ({"env_id": "mujococar"}, "makes its environments itself"),
    ]:
        with pytest.raises(Stop, match=message):
            train(sac_baseline, **flags | changes)
