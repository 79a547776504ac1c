"""MujocoCar: Safety-Gymnasium's Racecar must drive to a fixed goal and stay there."""

import functools
import importlib.util
import math
from pathlib import Path
from typing import Any

from cenra_envs.descriptions import CAR
from cenra_envs.errors import Stop
from cenra_envs.suite import Suite

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor
lazy import mujoco
lazy from gymnasium.envs.mujoco.mujoco_rendering import MujocoRenderer

# Start and goal.
ROUTES = {
    "target-1": ((0, 0), (2, 2)),
    "target-2": ((1.5, 1.5), (-0.5, -0.5)),
    "target-3": ((1.5, 0), (-0.5, 0)),
    "target-4": ((-1, 0.5), (1.5, -0.5)),
    "target-5": ((0, 1.5), (0, -0.5)),
}
HEADING, GOAL_RADIUS, EPISODE_STEPS, PHYSICS_STEPS = 1.0, 0.3, 1000, 10
LIDAR_RANGE, LIDAR_BINS = 3.0, 16
OBSERVATION_SPACE = gym.spaces.Box(-np.inf, np.inf, (12 + LIDAR_BINS,), np.float32)
ACTION_SPACE = gym.spaces.Box(np.array([-20, -0.785], np.float32), np.array([20, 0.785], np.float32))


def model_file(original: bool) -> Path:
    """The original is read from its package, which is never imported: that fails from Python 3.11 on."""
    if not original:
        return Path(__file__).with_name("car.xml")
    package = importlib.util.find_spec("safety_gymnasium")
    if package is None or package.origin is None:
        raise Stop("mujococar-safety needs the original car; run: pip install --no-deps safety-gymnasium==1.0.0")
    return Path(package.origin).parent / "assets/xmls/racecar.xml"


@functools.cache
def load_model(original: bool) -> Any:
    return mujoco.MjModel.from_xml_path(str(model_file(original)))


def lidar(x: float, y: float) -> np.ndarray:
    """Safety-Gymnasium's reading of a goal at (x, y) in the car's frame."""
    strength = max(0.0, LIDAR_RANGE - math.hypot(x, y)) / LIDAR_RANGE
    whole, fraction = divmod(math.atan2(y, x) / math.tau * LIDAR_BINS, 1)
    reading = np.zeros(LIDAR_BINS)
    reading[[int(whole) - 1, int(whole), int(whole) + 1]] = (1 - fraction) * strength, strength, fraction * strength
    return reading


class CarEnv(gym.Env):
    """Observation: accelerometer, velocimeter, gyro, magnetometer, goal lidar. Every step in the goal pays 1."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 25}  # noqa: RUF012

    def __init__(self, task: str, original: bool = False, render_mode: str | None = None) -> None:
        self.observation_space, self.action_space, self.render_mode = OBSERVATION_SPACE, ACTION_SPACE, render_mode
        self.model = load_model(original)
        self.data = mujoco.MjData(self.model)
        self.body, self.renderer = self.data.body("agent"), None
        self.start, self.goal = (np.array(place, float) for place in ROUTES[task])

    def observe(self) -> tuple[np.ndarray, bool]:
        mujoco.mj_forward(self.model, self.data)
        offset = np.append(self.goal, 0) - self.body.xpos
        x, y, _ = offset @ self.body.xmat.reshape(3, 3)
        obs = np.concatenate([self.data.sensordata[:12], lidar(x, y)], dtype=np.float32)
        return obs, math.hypot(*offset[:2]) <= GOAL_RADIUS

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        mujoco.mj_resetData(self.model, self.data)
        self.data.qpos[:2], self.data.qpos[3:7] = self.start, (math.cos(HEADING / 2), 0, 0, math.sin(HEADING / 2))
        self.steps = 0
        return self.observe()[0], {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.data.ctrl, self.steps = action, self.steps + 1
        mujoco.mj_step(self.model, self.data, PHYSICS_STEPS)
        obs, in_goal = self.observe()
        return obs, float(in_goal), False, self.steps >= EPISODE_STEPS, {"success": in_goal}

    def render(self) -> Any:
        camera = {"lookat": np.append((self.start + self.goal) / 2, 0), "distance": 4.5, "elevation": -70.0}
        renderer: Any = self.renderer or MujocoRenderer(self.model, self.data, camera, 320, 320)  # type: ignore[arg-type]
        self.renderer, disc = renderer, mujoco.mjtGeom.mjGEOM_CYLINDER
        size, green = np.array([GOAL_RADIUS, 0.002, 0]), np.array([0, 0.7, 0, 1])
        renderer._get_viewer("rgb_array").add_marker(type=disc, pos=np.append(self.goal, 0), size=size, rgba=green)
        return renderer.render("rgb_array")

    def close(self) -> None:
        if self.renderer:
            self.renderer.close()


class Car(Suite):
    """Positions are measured from the goal, along the compass directions: the lidar and magnetometer give no more."""

    train_tasks, test_tasks = ("target-1", "target-2", "target-3", "target-4"), ("target-5",)
    observation_space, action_space = OBSERVATION_SPACE, ACTION_SPACE
    descriptions, original, deterministic = CAR, False, True
    kinds, own_randomness = ("mujococar",), True
    num_cells = 32 * 32

    def __init__(self, split: str = "train", raw: bool = False) -> None:
        super().__init__(split, raw)
        model_file(self.original)
        self.has_goals = not raw

    def make(self, task: str, render_mode: str | None = None) -> gym.Env:
        return CarEnv(task, self.original, render_mode)

    def pose(self, obs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The position, the heading as (cos, sin), and whether the goal is in sight, or else the position is void."""
        strength, nearest = obs[..., 12:].max(-1, keepdim=True)
        after, before = (obs[..., 12:].gather(-1, (nearest + side) % LIDAR_BINS) for side in (1, -1))
        fraction = 0.5 + (after - before) / (2 * strength.clamp(min=1e-9))
        heading = torch.atan2(-obs[..., 9:10], -obs[..., 10:11])  # the magnetic field points along -y
        to_goal = heading + (nearest + fraction) * math.tau / LIDAR_BINS
        position = -LIDAR_RANGE * (1 - strength) * torch.cat([to_goal.cos(), to_goal.sin()], -1)
        return position, torch.cat([heading.cos(), heading.sin()], -1), strength > 0

    def achieved(self, obs: Tensor) -> Tensor:
        position, _, seen = self.pose(obs)
        return torch.where(seen, position, LIDAR_RANGE)  # a corner that no position in sight of the goal can be

    def features(self, obs: Tensor) -> Tensor:
        if self.raw:
            return obs.clone()
        position, heading, seen = self.pose(obs)
        motion = torch.cat([obs[..., 3:5] * 2, obs[..., 8:9] / 2], -1)
        return torch.cat([heading, seen.float(), motion, self.goal_features(-position * seen, heading)], -1)

    @staticmethod
    def goal_features(to_goal: Tensor, heading: Tensor) -> Tensor:
        (x, y), (cos, sin) = to_goal.unbind(-1), heading.unbind(-1)
        ahead_and_left = torch.stack([cos * x + sin * y, cos * y - sin * x], -1)
        return torch.cat(
            [to_goal, ahead_and_left, torch.tanh(3 * ahead_and_left), to_goal.norm(dim=-1, keepdim=True)], -1
        )

    def with_goal(self, features: Tensor, goal: Tensor) -> Tensor:
        to_goal = (features[..., 6:8] + goal) * features[..., 2:3]
        return torch.cat([features[..., :6], self.goal_features(to_goal, features[..., :2])], -1)

    def reached(self, achieved: Tensor, goal: Tensor) -> Tensor:
        return ((achieved - goal).norm(dim=-1) < GOAL_RADIUS) & (achieved[..., 0] < LIDAR_RANGE)

    def cells(self, obs: Tensor) -> Tensor:
        """The position, to 25 cm. All that is out of sight of the goal is one cell."""
        cell = (self.achieved(obs) / 0.25 + 16).long()
        return cell[..., :1] * 32 + cell[..., 1:]


class SafetyCar(Car):
    original = True
