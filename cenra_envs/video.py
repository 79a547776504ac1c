"""Filming an episode by playing its actions again in an environment that renders."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from cenra_envs.errors import Stop
from cenra_envs.suite import Suite

import gymnasium as gym
import numpy as np
lazy import imageio


def render_without_a_display() -> None:
    """MuJoCo's first choice is GLFW, which needs one. Call this before the workers are forked."""
    if sys.platform == "linux":
        os.environ.setdefault("MUJOCO_GL", "egl")


def check_rendering(suite: Suite) -> None:
    try:
        with suite.make(suite.tasks[0], "rgb_array") as env:
            env.reset(seed=0)
            if not isinstance(env.render(), np.ndarray):
                raise TypeError("render() returned no image")
    except Exception as error:
        raise Stop(
            f"--capture-video cannot render {suite.tasks[0]} ({type(error).__name__}: {error}); MuJoCo without a "
            "display needs EGL (on Debian or Ubuntu: apt-get install libegl1 libgl1-mesa-dri)"
        ) from error


def write_video(path: Path, env: gym.Env, decisions: Iterable[Any], action_repeat: int) -> None:
    """A frame now, and one each time that `decisions` has moved the environment."""
    fps = max(1, env.metadata.get("render_fps", 30) / action_repeat)
    with imageio.get_writer(path, fps=fps, macro_block_size=2, ffmpeg_log_level="error") as writer:
        writer.append_data(np.asarray(env.render()))
        for _ in decisions:
            writer.append_data(np.asarray(env.render()))
