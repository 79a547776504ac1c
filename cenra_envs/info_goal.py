"""Environments that give their goal only as `info["goal"]` of `reset`, as OGBench does."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


def find_goal_space(env: gym.Env) -> spaces.Space | None:
    """Returns the space of a numeric `info["goal"]`, unless the observation has a goal already."""
    space = env.observation_space
    if isinstance(space, spaces.Dict) and {"goal", "desired_goal"} & space.keys():
        return None
    result: Any = env.reset(seed=0)
    info = result[-1] if isinstance(result, tuple) else None
    goal = np.asarray(info.get("goal")) if isinstance(info, dict) else np.asarray(None)
    if not np.issubdtype(goal.dtype, np.number):
        return None
    is_image = goal.ndim > 1 and goal.shape == space.shape
    return space if is_image else spaces.Box(-np.inf, np.inf, goal.shape or (1,), np.float32)


class InfoGoal(gym.ObservationWrapper):
    """Observes {"goal": the goal of the last reset, "observation": the environment's own}."""

    def __init__(self, env: gym.Env, goal_space: spaces.Space) -> None:
        super().__init__(env)
        self.goal_space = goal_space
        self.observation_space = spaces.Dict({"goal": goal_space, "observation": env.observation_space})

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self.goal = np.array(info["goal"], self.goal_space.dtype).reshape(self.goal_space.shape or ())
        return self.observation(observation), info

    def observation(self, observation: Any) -> dict[str, Any]:
        return {"goal": self.goal, "observation": observation}
