"""Small environments whose right answers are known. Scripts reach them as `--env-id toys:Name-v0`."""

import os
import signal
import time

from cenra_envs import GymSuite

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces


def actions(discrete):
    return spaces.Discrete(3) if discrete else spaces.Box(-1, 1, (2,))


class Clock(gym.Env):
    """Observes (episode, t, length). Its episodes end by truncation or termination, and step t pays `pay * t`."""

    def __init__(self, length, discrete=False, terminate=False, pay=0.0, flags=None):
        self.observation_space, self.action_space = spaces.Box(0, np.float32([1e5, 5, 5])), actions(discrete)
        self.length, self.terminate, self.pay, self.flags = length, terminate, pay, flags

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.t = self.np_random.integers(100_000), 0
        return np.float32([self.episode, 0, self.length]), {}

    def step(self, action):
        assert self.action_space.contains(action) and self.t < self.length
        self.t += 1
        if path := os.environ.get("COUNT_STEPS_IN"):
            with open(path, "a") as file:
                file.write(".")
        over, info = self.t == self.length, {"success": self.flags[self.t - 1]} if self.flags else {}
        obs = np.float32([self.episode, self.t, self.length])
        return obs, self.pay * self.t, over and self.terminate, over and not self.terminate, info


class Faulty(Clock):
    """Goes wrong, in the way that the file `fault` names, once that file exists."""

    def step(self, action):
        obs, reward, *rest = super().step(action)
        if os.path.exists("fault"):
            with open("fault") as file:
                fault = file.read()
            if fault == "die":
                os.kill(os.getpid(), signal.SIGKILL)
            if fault == "hang":
                os.rename("fault", "hanging")
                time.sleep(600)
            if fault == "raise":
                raise ZeroDivisionError("the simulator broke")
            reward = float("nan") if fault == "nan" else reward
        return obs, reward, *rest


class Point(gym.Env):
    """A point on a line must reach `side`. The first success pays 1 and ends the episode."""

    def __init__(self, side, discrete=False):
        self.observation_space = spaces.Box(-1.5, 1.5, (1,))
        self.action_space = spaces.Discrete(3, start=-1) if discrete else spaces.Box(9, 11, (1, 1))
        self.side, self.discrete = side, discrete

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-0.1, 0.1)
        return np.float32([self.x]), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.x = np.clip(self.x + 0.1 * (action if self.discrete else action.item() - 10), -1.5, 1.5)
        success = bool(abs(self.x - self.side) < 0.1)
        return np.float32([self.x]), float(success), success, False, {"success": success}


class Goal(gym.Env):
    """Four switches must be set as the goal shows. A step pays -1, or 0 at the goal, less `fee`, and flips one.

    `compute_reward` takes rows only if `rows` is true.
    """

    def __init__(self, discrete=False, size=4, terminate=True, fee=0.0, rows=True):
        switches = spaces.MultiBinary(size)
        self.observation_space = spaces.Dict(observation=switches, achieved_goal=switches, desired_goal=switches)
        self.action_space = spaces.Discrete(size) if discrete else spaces.Box(-1, 1, (size,))
        self.discrete, self.terminate, self.fee, self.rows = discrete, terminate, fee, rows

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1 if self.rows else None) - 1.0

    def observe(self):
        return {"observation": self.state.copy(), "achieved_goal": self.state.copy(), "desired_goal": self.goal}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.integers(2, size=(2, *self.observation_space["observation"].shape))
        return self.observe(), {}

    def step(self, action):
        self.state[action if self.discrete else action.argmax()] ^= 1
        reward = self.compute_reward(self.state, self.goal, {})
        return self.observe(), reward - self.fee, self.terminate and reward == 0, False, {"is_success": reward == 0}


class Shown(gym.Env):
    """Shows one of two signs in the given kind of space. One step; the matching action pays 5, any other -5."""

    SPACES = {  # noqa: RUF012
        "image": spaces.Box(0, 255, (40, 48, 3), np.uint8),
        "channels-first": spaces.Box(0, 1, (3, 20, 20)),
        "grey": spaces.Box(0, 255, (20, 20), np.uint8),
        "discrete": spaces.Discrete(2, start=5),
        "far-off": spaces.Box(-np.inf, np.inf, (2,), np.float64),
        "dict": spaces.Dict(
            camera=spaces.Box(0, 255, (20, 20, 3), np.uint8), lamp=spaces.Discrete(3), note=spaces.Text(5)
        ),
    }

    def __init__(self, kind, discrete, contrary=False):
        self.contrary = contrary
        self.kind, self.observation_space = kind, self.SPACES[kind]
        self.action_space = spaces.Discrete(2) if discrete else spaces.Box(0, 1, (1,))

    def observe(self):
        space = self.observation_space
        if self.kind == "dict":
            return {"camera": np.full((20, 20, 3), 200 * self.sign, np.uint8), "lamp": 1, "note": "hello"}
        if self.kind == "discrete":
            return 5 + self.sign
        if self.kind == "far-off":
            return np.array([5000 + 0.5 * self.sign, 1e4 * self.np_random.normal()])
        return (space.high * (0.2 + 0.5 * self.sign)).astype(space.dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign = int(self.np_random.integers(2))
        return self.observe(), {}

    def step(self, action):
        reward = 5 - 10 * abs(np.asarray(action).item() - (self.sign ^ self.contrary))
        return self.observe(), reward, True, False, {}


class Unbounded(Clock):
    def __init__(self):
        super().__init__(3)
        self.action_space = spaces.Box(-np.inf, np.inf, (2,))


for suffix, discrete in (("", False), ("Discrete", True)):
    for name, cls, kwargs in [
        ("Three", Clock, {"length": 3, "pay": 1.0}),
        ("Five", Clock, {"length": 5, "pay": -2.0, "terminate": True}),
        ("OtherThree", Clock, {"length": 3, "pay": 10.0, "terminate": True}),
        ("Flags", Clock, {"length": 4, "flags": [0, 1, 1, 0]}),
        ("Unflagged", Clock, {"length": 4, "pay": 1.0, "flags": [False] * 4}),
        ("Faulty", Faulty, {"length": 5}),
    ]:
        gym.register(f"{name}{suffix}-v0", cls, kwargs=kwargs | {"discrete": discrete})
    for name, side in (("Left", -0.7), ("Right", 0.7), ("FarRight", 0.9)):
        gym.register(f"{name}{suffix}-v0", Point, max_episode_steps=30, kwargs={"side": side, "discrete": discrete})
    gym.register(f"Goal{suffix}-v0", Goal, max_episode_steps=6, kwargs={"discrete": discrete})
    for kind in Shown.SPACES:
        gym.register(f"Shown-{kind}{suffix}-v0", Shown, kwargs={"kind": kind, "discrete": discrete})
    gym.register(f"Contrary{suffix}-v0", Shown, kwargs={"kind": "discrete", "discrete": discrete, "contrary": True})
gym.register("Unbounded-v0", Unbounded)


class Line(GymSuite):
    train_tasks, test_tasks, replayable = ("Left-v0", "Right-v0"), ("FarRight-v0",), True


class LineDiscrete(Line):
    train_tasks, test_tasks = ("LeftDiscrete-v0", "RightDiscrete-v0"), ("FarRightDiscrete-v0",)


class Switches(GymSuite):
    train_tasks, replayable = ("GoalDiscrete-v0",), True


class Clocks(GymSuite):
    """Features are (episode, t, length, the goal's episode, the goal's t), and a state achieves its (episode, t)."""

    train_tasks, has_goals = ("Three-v0", "Five-v0"), True

    def features(self, obs):
        return torch.cat([obs, torch.full_like(obs[..., :2], -1)], -1)

    def achieved(self, obs):
        return obs[..., :2].clone()

    def with_goal(self, features, goal):
        return torch.cat([features[..., :3], goal], -1)

    def reached(self, achieved, goal):
        return (achieved == goal).all(-1)


class ClocksDiscrete(Clocks):
    train_tasks = ("ThreeDiscrete-v0", "FiveDiscrete-v0")
