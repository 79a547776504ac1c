"""MiniGrid and BabyAI: object features of the egocentric view, and a success flag."""

from typing import Any

from cenra_envs.text import get_token_bits

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import Tensor, nn

# MiniGrid's codes. A cell is (type, colour, state).
TYPES = ("unseen", "empty", "wall", "floor", "door", "key", "ball", "box", "goal", "lava", "agent")
COLOURS = ("red", "green", "blue", "purple", "yellow", "grey")
UNSEEN, EMPTY, WALL, FLOOR, DOOR, KEY, BALL, BOX, GOAL, LAVA, AGENT = range(len(TYPES))
OPEN, CLOSED, LOCKED = range(3)
MISSION_FEATURES = 64


def has_grid_view(env: gym.Env) -> bool:
    """Whether the observation is a dictionary with MiniGrid's own partial view as its `image`."""
    world: Any = env.unwrapped
    space = env.observation_space
    if not (hasattr(world, "gen_obs_grid") and isinstance(space, spaces.Dict) and "image" in space.spaces):
        return False
    return np.array_equal(env.reset(seed=0)[0]["image"], world.gen_obs()["image"])


class GridSuccess(gym.Wrapper):
    """MiniGrid pays only for completing its mission, and sets no flag."""

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        flag = {} if "is_success" in info else {"success": bool(terminated and float(reward) > 0)}
        return obs, reward, terminated, truncated, flag | info


class GridFeatures(nn.Module):
    """Replaces the view's integer codes, which have no order, by where each class of object is."""

    def __init__(self, space: spaces.Dict, has_mission: bool) -> None:
        super().__init__()
        self.sizes = {key: spaces.flatdim(part) for key, part in space.items()}
        self.has_mission = has_mission
        side = (space["image"].shape or (0,))[0]
        self.carried_cell = side // 2 * side + side - 1  # the agent's own cell shows what it carries
        offsets = torch.tensor([(x - side // 2, side - 1 - y) for x in range(side) for y in range(side)]).float()
        adjacent_cells = self.carried_cell + torch.tensor([0, -1, -side, side])
        # A mission names an object as "red ball", "a ball" or "the ball".
        bits = [
            [[get_token_bits(f"{word} {name}") for word in (colour, "a", "the")] for colour in COLOURS]
            for name in TYPES
        ]
        self.offsets = nn.Buffer(offsets)  # to the right and ahead
        self.adjacent_cells = nn.Buffer(adjacent_cells, persistent=False)
        self.phrase_bits = nn.Buffer(torch.tensor(bits).flatten(), persistent=False)

    def find_mentioned(self, mission: Tensor, kind: Tensor, colour: Tensor) -> Tensor:
        """Returns for each cell whether the mission names its object."""
        phrases = mission.index_select(-1, self.phrase_bits).unflatten(-1, (len(TYPES) * len(COLOURS), 3, -1))
        return phrases.amin(-1).amax(-1).gather(-1, kind * len(COLOURS) + colour) > 0

    def describe_nearest(self, classes: Tensor) -> Tensor:
        """From masks [..., classes, cells] to the presence and offset of each class's nearest cell."""
        distance = self.offsets.abs().sum(-1)
        closeness, nearest = (classes * (distance > 0) / distance.clamp(min=1)).max(-1)
        is_present = (closeness > 0).float()[..., None]
        offset = F.embedding(nearest, self.offsets) * is_present
        return torch.cat([is_present, closeness[..., None], offset / 3, offset.clamp(-1, 1)], -1).flatten(-2)

    def forward(self, obs: Tensor, scaled: Tensor) -> Tensor:
        """`scaled` is `obs` as any other environment's would be seen, of which the other entries are kept."""
        entries = dict(zip(self.sizes, obs.split([*self.sizes.values()], -1), strict=True))
        others = dict(zip(self.sizes, scaled.split([*self.sizes.values()], -1), strict=True))
        kind, colour, state = entries["image"].unflatten(-1, (-1, 3)).long().unbind(-1)
        del others["image"]
        is_mentioned = torch.zeros_like(kind, dtype=torch.bool)
        if self.has_mission:
            is_mentioned = self.find_mentioned(entries["mission"], kind, colour)
            others["mission"] = entries["mission"].unflatten(-1, (-1, MISSION_FEATURES)).sum(-2)
        carried = slice(self.carried_cell, self.carried_cell + 1)
        is_unlockable = (kind[..., carried] == KEY) & (colour == colour[..., carried]) & (state == LOCKED)
        doors = [(kind == DOOR) & (state == value) for value in (OPEN, CLOSED, LOCKED)]
        objects = [kind == value for value in (KEY, BALL, BOX, GOAL, LAVA, WALL)]
        classes = torch.stack([is_mentioned, is_unlockable, *doors, *objects], -2).float()
        is_free = (kind == EMPTY) | (kind == FLOOR) | (kind == GOAL) | doors[0]
        front_colour = colour[..., self.carried_cell - 1, None] == torch.arange(len(COLOURS), device=obs.device)
        adjacent = classes.index_select(-1, self.adjacent_cells).flatten(-2)
        return torch.cat([self.describe_nearest(classes), adjacent, is_free, front_colour, *others.values()], -1)
