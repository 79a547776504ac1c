"""MiniWorld without a display, and with many of its environments in one process."""

import os
import sys
from typing import Any, ClassVar

import gymnasium as gym


def go_headless() -> None:
    """pyglet reads these when it is imported. Its hidden first window would be a context that forks inherit."""
    if sys.platform == "linux":
        os.environ.setdefault("PYGLET_HEADLESS", "true")
    os.environ.setdefault("PYGLET_SHADOW_WINDOW", "false")
    os.environ.setdefault("PYGLET_DEBUG_GL", "false")
    os.environ.setdefault("LP_NUM_THREADS", "0")  # software rendering: the workers fill the cores already


class OwnRooms(gym.Wrapper):
    """MiniWorld keeps the rooms of all environments in one OpenGL display list, so each must put its own there."""

    drawn: ClassVar[object] = None

    def enter(self, redraw: bool = True) -> None:
        world: Any = self.unwrapped
        world.shadow_window.switch_to()
        if redraw and OwnRooms.drawn is not self:
            world._render_static()
        OwnRooms.drawn = self

    def reset(self, **options: Any) -> Any:
        self.enter(redraw=False)
        return super().reset(**options)

    def step(self, action: Any) -> Any:
        self.enter()
        return super().step(action)

    def render(self) -> Any:
        self.enter()
        return super().render()


def kept_apart(env: gym.Env) -> gym.Env:
    if not hasattr(env.unwrapped, "_render_static"):
        return env
    OwnRooms.drawn = None  # making it has drawn its rooms
    return OwnRooms(env)
