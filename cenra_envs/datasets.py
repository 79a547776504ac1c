"""Episodes as Minari datasets, which have one entry for each simulator step, in the task's own spaces."""

import copy
import importlib.util
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from cenra_envs.errors import Stop
from cenra_envs.observations import SharedSpaces, get_numeric_space

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array
lazy import minari
lazy from minari.data_collector import EpisodeBuffer
lazy from minari.dataset.minari_storage import MinariStorage

SUCCESS_KEYS = ("success", "is_success")


def require_minari() -> None:
    if not all(map(importlib.util.find_spec, ("minari", "pyarrow"))):
        raise Stop('datasets need Minari: pip install -e ".[demonstrations]"')


class EpisodeRecorder(gym.Wrapper):
    """Keeps every finished episode of `env`, for `save`."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.episodes: list[Any] = []

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(seed=seed, options=options)
        self.seed = seed
        self.observations = [copy.deepcopy(obs)]
        self.steps: list[tuple] = []
        return obs, info

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.observations.append(copy.deepcopy(obs))
        flags = {key: bool(info[key]) for key in SUCCESS_KEYS if key in info}
        self.steps.append((np.array(action), float(reward), bool(terminated), bool(truncated), flags))
        if terminated or truncated:
            self.end_episode()
        return obs, reward, terminated, truncated, info

    def get_stored_space(self) -> spaces.Space:
        """Minari cannot store MiniGrid's mission space, so strings are stored as `Text`."""
        space: Any = get_numeric_space(self.observation_space)
        if not isinstance(space, spaces.Dict):
            return space
        texts = {key: spaces.Text(2**16) for key, value in self.observations[0].items() if isinstance(value, str)}
        return spaces.Dict({**space.spaces, **texts})

    def end_episode(self) -> None:
        """Keeps the running episode, if it has any step, as truncated unless it has terminated."""
        if not self.steps:
            return
        actions, rewards, terminations, truncations, flags = map(list, zip(*self.steps, strict=True))
        truncations[-1] |= not terminations[-1]
        space = self.get_stored_space()
        empty: Any = create_empty_array(space, len(self.observations))
        infos = {
            key: [False, *(x.get(key, False) for x in flags)] for key in SUCCESS_KEYS if any(key in x for x in flags)
        }
        observations: Any = concatenate(space, self.observations, empty)
        fields = observations, np.array(actions), rewards, terminations, truncations, infos
        self.episodes.append(EpisodeBuffer(None, self.seed, None, *fields))
        self.steps = []

    def save(self, directory: str | Path) -> None:
        """Writes the episodes as a new dataset, in Minari's Arrow format and without lossy compression."""
        require_minari()
        path = Path(directory, "data").resolve()  # Minari fails on a relative path
        if path.exists():
            raise Stop(f"{directory} holds a dataset already")
        path.mkdir(parents=True)
        storage = MinariStorage.new(
            path, self.get_stored_space(), self.action_space, None, "arrow", jpeg_encoding=False
        )
        storage.update_metadata({"dataset_id": "cenra/episodes-v0", "minari_version": minari.__version__})
        storage.update_episodes(self.episodes)


def insert_recorder(env: gym.Env) -> tuple[gym.Env, EpisodeRecorder]:
    """Returns a suite's environment with a recorder at the layer that has the task's own spaces."""
    if not isinstance(env, SharedSpaces):
        return (recorder := EpisodeRecorder(env)), recorder
    env.env = recorder = EpisodeRecorder(env.env)
    return env, recorder


def get_entry(values: Any, index: int) -> Any:
    if isinstance(values, dict):
        return {key: get_entry(value, index) for key, value in values.items()}
    return tuple(get_entry(value, index) for value in values) if isinstance(values, tuple) else values[index]


class RecordedEnv(gym.Env):
    """Plays one stored episode, whatever the actions."""

    def __init__(self, episode: dict[str, Any], observation_space: spaces.Space, action_space: spaces.Space) -> None:
        self.episode = episode
        self.observation_space = observation_space
        self.action_space = action_space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self.time = 0
        return get_entry(self.episode["observations"], 0), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        episode = self.episode
        from_end = self.time - len(episode["rewards"])  # infos may or may not begin with that of the reset
        self.time += 1
        info = {key: values[from_end] for key, values in (episode["infos"] or {}).items() if key in SUCCESS_KEYS}
        obs = get_entry(episode["observations"], self.time)
        return obs, episode["rewards"][from_end], bool(episode["terminations"][from_end]), from_end == -1, info


def read_episodes(directory: Path) -> Iterator[RecordedEnv]:
    require_minari()
    path = directory / "data"
    try:
        if not {"observation_space", "action_space"} <= MinariStorage.read_raw_metadata(path).keys():
            raise ValueError("it does not store its spaces")  # Minari would run the code that its env_spec names
        storage = MinariStorage.read(path)
        episodes: Iterable[dict[str, Any]] = list(storage.get_episodes(range(storage.total_episodes)))
    except (OSError, ValueError, LookupError, ImportError) as error:
        raise Stop(f"cannot read the Minari dataset {directory}: {error}") from error
    return (RecordedEnv(episode, storage.observation_space, storage.action_space) for episode in episodes)
