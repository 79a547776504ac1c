"""3DPickup: walk to an object in a MiniWorld room, from first-person pixels."""

import contextlib
import functools
import io
from typing import Any

from cenra_envs.descriptions import PICKUP
from cenra_envs.errors import Stop
from cenra_envs.mini_world import go_headless
from cenra_envs.outside import GymSuite

import gymnasium as gym
import numpy as np
lazy from miniworld.entity import Ball, Box, Key, MeshEnt
lazy from miniworld.miniworld import MiniWorldEnv

# The object's place on the floor of an 8 x 8 room.
PLACES = {"red-ball": (6, 6), "green-cube": (3, 6), "blue-key": (6, 4), "health-kit": (1, 5), "yellow-cube": (5, 3)}
REACH, EPISODE_STEPS = 1.5, 400
GL_PACKAGES = "libegl1 libgl1 libgl1-mesa-dri libglu1-mesa libfontconfig1"


def world_class() -> type:
    go_headless()  # before the first use of MiniWorld imports it

    class World(MiniWorldEnv):
        def __init__(self, task: str) -> None:
            self.task = task
            super().__init__(max_episode_steps=EPISODE_STEPS, window_width=320, window_height=240)

        def _gen_world(self) -> None:
            self.add_rect_room(0, 8, 0, 8, wall_tex="brick_wall", floor_tex="asphalt", no_ceiling=True)
            colour, kind = self.task.split("-")
            things = {
                "ball": lambda: Ball(colour, size=1.0),
                "cube": lambda: Box(colour, size=1.0),
                "key": lambda: Key(colour),
                "kit": lambda: MeshEnt("medkit", height=0.4, static=False),
            }
            self.place_entity(things[kind](), pos=np.insert(np.array(PLACES[self.task], float), 1, 0))
            self.place_agent(dir=5.5, min_x=1, max_x=1, min_z=1, max_z=1)  # MiniWorld adds a jitter of 0.4

    return World


@functools.cache
def shared_world(task: str) -> Any:
    """A world owns an OpenGL context and its frame buffers, so a process has one for each task."""
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # MiniWorld reports on multisampling
            return world_class()(task)
    except Exception as error:  # pyglet raises many kinds, some of them from inside its imports
        raise Stop(
            f"3dpickup cannot start OpenGL ({type(error).__name__}: {error}); "
            f"on Debian or Ubuntu, run: apt-get install {GL_PACKAGES}"
        ) from error


class PickupEnv(gym.Env):
    """Actions: turn left, turn right, forward, back. Coming within reach of the object pays 1 and ends the episode."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 15}  # noqa: RUF012

    def __init__(self, task: str, render_mode: str | None = None) -> None:
        self.world, self.render_mode = shared_world(task), render_mode
        self.observation_space, self.action_space = self.world.observation_space, gym.spaces.Discrete(4)

    def enter(self) -> Any:
        """Puts this environment's agent and object into the shared world."""
        self.world.entities, self.world.agent, self.world.step_count = self.entities, self.entities[1], self.steps
        return self.world

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.world.shadow_window.switch_to()  # a reset compiles the room into the current context
        obs, _ = self.world.reset(seed=int(self.np_random.integers(2**63)))
        self.entities, self.steps = self.world.entities, 0
        return obs, {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        obs, _, _, truncated, _ = self.enter().step(int(action))
        self.steps += 1
        success = bool(np.linalg.norm(self.entities[0].pos - self.entities[1].pos) < REACH)
        return obs, float(success), success, truncated, {"success": success}

    def render(self) -> Any:
        return self.enter().render_obs(self.world.vis_fb)


class Pickup(GymSuite):
    """Pixels leave a suite nothing to know: the features and novelty cells are those of any image task."""

    train_tasks, test_tasks = ("red-ball", "green-cube", "blue-key", "health-kit"), ("yellow-cube",)
    descriptions = PICKUP
    kinds, replayable, own_randomness = ("3dpickup",), True, True

    def make_env(self, task: str, render_mode: str | None = None) -> gym.Env:
        return PickupEnv(task, render_mode)
