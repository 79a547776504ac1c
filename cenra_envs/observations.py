"""From the tasks' own observations and actions to those of one flat space that all of them share."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from cenra_envs.errors import Stop
from cenra_envs.text import TEXT_SIZE, encode_text

import gymnasium as gym
import numpy as np
from gymnasium import spaces


def iterate_leaves(space: spaces.Space) -> Iterator[Any]:
    """Yields the parts of a space, in the order in which Gymnasium flattens them."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for part in space.values() if isinstance(space, spaces.Dict) else space:
            yield from iterate_leaves(part)
    else:
        yield space


def get_shapes(space: Any) -> Any:
    """Returns the structure of a space, without its bounds and dtypes."""
    if isinstance(space, spaces.Dict):
        return {key: get_shapes(part) for key, part in space.items()}
    return [*map(get_shapes, space)] if isinstance(space, spaces.Tuple) else (space.shape, spaces.flatdim(space))


def is_numeric(space: spaces.Space) -> bool:
    kinds = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
    return all(isinstance(leaf, kinds) for leaf in iterate_leaves(space))


def get_numeric_space(space: spaces.Space, text_keys: Collection[str] = ()) -> spaces.Space:
    """Returns the space with the entries in `text_keys` encoded, and without the other entries that are not numbers."""
    if not isinstance(space, spaces.Dict):
        return space
    parts = {
        key: spaces.MultiBinary(TEXT_SIZE) if key in text_keys else get_numeric_space(x) for key, x in space.items()
    }
    return spaces.Dict([(key, part) for key, part in parts.items() if is_numeric(part)])


def flatten_observation(obs: Any, numeric_space: spaces.Space, text_keys: Collection[str]) -> np.ndarray:
    if text_keys:
        obs = {**obs, **{key: encode_text(obs[key]) for key in text_keys}}
    return np.asarray(spaces.flatten(numeric_space, obs), np.float32)


def get_dropped_entries(obs: Any, numeric_space: spaces.Space) -> dict[str, str]:
    if not isinstance(numeric_space, spaces.Dict):
        return {}
    dropped = {key: repr(value) for key, value in obs.items() if key not in numeric_space.spaces}
    for key, part in numeric_space.items():
        dropped |= {f"{key}.{name}": text for name, text in get_dropped_entries(obs[key], part).items()}
    return dropped


def find_changing_text(env: gym.Env, reset_count: int) -> set[str]:
    """Returns the keys of the strings that differ between resets."""
    space = env.observation_space
    if not isinstance(space, spaces.Dict) or is_numeric(space):
        return set()
    seen = [dict(env.reset(seed=seed)[0]) for seed in range(reset_count)]
    return {key for key, x in seen[0].items() if isinstance(x, str) and any(obs[key] != x for obs in seen)}


def merge_spaces(one: Any, other: Any) -> spaces.Space | None:
    """Returns the smallest space that holds both after padding with zeros, or None if there is none."""
    if one == other:
        return one
    if type(one) is not type(other):
        return None
    if isinstance(one, spaces.Dict) and list(one) == list(other):
        entries: list[Any] = [(key, merge_spaces(one[key], other[key])) for key in one]
        return spaces.Dict(entries) if all(part is not None for _, part in entries) else None
    if isinstance(one, spaces.Tuple) and len(one) == len(other):
        parts: list[Any] = [merge_spaces(*pair) for pair in zip(one, other, strict=True)]
        return spaces.Tuple(parts) if all(part is not None for part in parts) else None
    if isinstance(one, spaces.Discrete):
        return spaces.Discrete(int(max(one.n, other.n)))
    if isinstance(one, spaces.Box) and len(one.shape) == len(other.shape) == 1:
        size = max(*one.shape, *other.shape)
        low, high = np.array([[np.pad(x, (0, size - len(x))) for x in (y.low, y.high)] for y in (one, other)]).swapaxes(
            0, 1
        )
        return spaces.Box(low.min(0), high.max(0), dtype=low.dtype)
    return None


def merge_task_spaces(kind: str, task_spaces: Mapping[str, spaces.Space]) -> Any:
    (first_task, first_space), *others = task_spaces.items()
    merged: Any = first_space
    for task, space in others:
        merged = merge_spaces(merged, space)
        if merged is None:
            raise Stop(
                f"the tasks' {kind} spaces differ in more than the sizes of vectors: {first_task} has {first_space} "
                f"and {task} has {space}; train them in separate runs, or wrap them to one space"
            )
    return merged


def get_padded_indices(own_space: spaces.Space, merged_space: spaces.Space) -> list[int]:
    """Returns the index in the merged flat observation of each entry of the task's own."""
    indices: list[int] = []
    offset = 0
    for own, merged in zip(iterate_leaves(own_space), iterate_leaves(merged_space), strict=True):
        indices += range(offset, offset + spaces.flatdim(own))
        offset += spaces.flatdim(merged)
    return indices


class SharedSpaces(gym.ObservationWrapper):
    """Gives the observation as one padded vector, and ignores the padding of an action."""

    def __init__(
        self,
        env: gym.Env,
        task: str,
        text_keys: Collection[str],
        numeric_space: spaces.Space,
        merged_space: spaces.Space,
    ) -> None:
        super().__init__(env)
        self.task = task
        self.text_keys = text_keys
        self.numeric_space = numeric_space
        self.indices = np.array(get_padded_indices(self.numeric_space, merged_space))
        self.flat_size = spaces.flatdim(merged_space)
        self.observation_space = spaces.Box(-np.inf, np.inf, (self.flat_size,), np.float32)
        self.action_shape = env.action_space.shape or ()
        self.constants: dict[str, str] = {}

    def step(self, action: Any) -> Any:
        return super().step(action[: self.action_shape[0]] if self.action_shape else action)

    def observation(self, obs: Any) -> np.ndarray:
        for key, text in get_dropped_entries(obs, self.numeric_space).items():
            if self.constants.setdefault(key, text) != text:
                raise Stop(
                    f"the entry {key!r} of {self.task} changes, but is neither numbers of a fixed size nor text that "
                    "differs between resets; encode it in a wrapper, or drop it with FilterObservation"
                )
        padded = np.zeros(self.flat_size, np.float32)
        padded[self.indices] = flatten_observation(obs, self.numeric_space, self.text_keys)
        return padded
