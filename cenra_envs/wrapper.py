"""A run's knowledge reward for people who train with another library."""

import json
from pathlib import Path
from typing import Any

from cenra_envs.errors import Stop
from cenra_envs.observations import flatten_observation, get_numeric_space

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F


class KnowledgeReward(gym.Wrapper):
    """Adds `weight` times the reward of a `reward.pt2`. `info` keeps both parts.

    If `weight` is None, the two rewards are in the proportion that they had in the run. `task` is one of the run's,
    and by default the one that the environment's id names. Loading the file can run code, so use one that you trust.
    """

    def __init__(self, env: gym.Env, file: str | Path, weight: float | None = None, task: str | None = None) -> None:
        super().__init__(env)
        path, notes = Path(file).expanduser(), {"cenra.json": ""}
        path = path / "reward.pt2" if path.is_dir() else path
        if not path.is_file():
            raise Stop(f"there is no {path}")
        self.program = torch.export.load(path, extra_files=notes).module()
        about = json.loads(notes["cenra.json"])
        self.weight = about["weight"] if weight is None else weight
        named = [name for name in about["tasks"] if env.spec and name.rpartition(":")[2] in env.spec.id]
        task = task or max(named, key=len, default=about["stands_for_new_tasks"])
        if task not in about["tasks"]:
            raise Stop(f"give as task= one of {', '.join(about['tasks'])}")
        self.row = about["tasks"].index(task)
        self.text_keys = about.get("text_keys", ())
        self.numeric_space = get_numeric_space(env.observation_space, self.text_keys)
        self.shape = about["observation_shape"]
        padded_indices = about.get("padded_indices")
        self.indices = torch.tensor(padded_indices[self.row]) if padded_indices else torch.arange(np.prod(self.shape))
        is_padded_box = padded_indices and env.action_space.shape
        self.action_padding = about["action_size"] - gym.spaces.flatdim(env.action_space) if is_padded_box else 0
        if gym.spaces.flatdim(self.numeric_space) != len(self.indices):
            shape = [len(self.indices)] if padded_indices else self.shape
            raise Stop(f"{path} takes observations of shape {shape}, not {env.observation_space}")

    def reset(self, **options: Any) -> tuple[Any, dict]:
        obs, info = self.env.reset(**options)
        self.remember(obs)
        return obs, info

    def remember(self, obs: Any) -> None:
        self.obs = torch.zeros(1, *self.shape)
        self.obs.view(-1)[self.indices] = torch.tensor(flatten_observation(obs, self.numeric_space, self.text_keys))

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        kind = torch.int64 if isinstance(self.action_space, gym.spaces.Discrete) else torch.float32
        padded = F.pad(torch.tensor(np.asarray(action)[None], dtype=kind), (0, self.action_padding))
        knowledge = self.program(self.obs, padded)[self.row].item()
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.remember(obs)
        info = info | {"env_reward": reward, "knowledge_reward": knowledge}
        return obs, float(reward) + self.weight * knowledge, terminated, truncated, info
