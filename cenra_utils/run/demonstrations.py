"""--demonstrations: from a directory of Minari datasets to the agent steps that a script stores before training."""

import hashlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from cenra_envs import Step, Stop, Suite
from cenra_envs.catalog import bare_task
from cenra_envs.datasets import RecordedEnv, read_episodes
from cenra_envs.episodes import Outcome, Plan, Player
from cenra_envs.observations import get_numeric_space, get_shapes
from cenra_envs.vector import build_step
from cenra_utils.files import file_name

import numpy as np
import torch
from torch import Tensor


class AgentStep(NamedTuple):
    obs: np.ndarray
    action: np.ndarray
    next_obs: np.ndarray
    outcome: np.ndarray
    substep_obs: np.ndarray


def get_dataset_name(task: str) -> str:
    return file_name(bare_task(task))


def find_datasets(directory: Path, suite: Suite, known_tasks: tuple[str, ...]) -> dict[str, Path]:
    """Returns each task's subdirectory. Letter case does not count, and nor does a version that Minari has added."""
    if not directory.is_dir():
        raise Stop(f"--demonstrations: there is no directory {directory}")
    tasks_by_name = {get_dataset_name(task).lower(): task for task in (*known_tasks, *suite.tasks)}
    found: dict[str, Path] = {}
    for path in sorted(path for path in directory.iterdir() if path.is_dir() and not path.name.startswith(".")):
        names = [get_dataset_name(name).lower() for name in (path.name.strip(), re.sub(r"-v\d+$", "", path.name))]
        task = next((tasks_by_name[name] for name in names if name in tasks_by_name), None)
        if task is None or task in found:
            expected = ", ".join(map(get_dataset_name, suite.tasks))
            raise Stop(f"{path} is not the one dataset of a task; name each after its task: {expected}")
        found[task] = path
    if not found.keys() & {*suite.tasks}:
        raise Stop(f"{directory} has no dataset for any of {', '.join(map(get_dataset_name, suite.tasks))}")
    return {task: found[task] for task in suite.tasks if task in found}


def check_episode(env: RecordedEnv, path: Path, suite: Suite, task: str, action_repeat: int) -> None:
    """Refuses data that cannot be converted exactly."""
    observation_space, action_space = suite.get_task_spaces(task)
    recorded_space = get_numeric_space(env.observation_space, suite.text_keys)
    if get_shapes(recorded_space) != get_shapes(observation_space):
        raise Stop(f"{path} has observations in {recorded_space}, but {task} has {observation_space}")
    if env.action_space != action_space:
        raise Stop(f"{path} has actions in {env.action_space}, but {task} has {action_space}")
    actions = np.asarray(env.episode["actions"])
    if not np.isfinite(actions).all():
        raise Stop(f"{path} has an action that is not finite")
    if not np.array_equal(actions, actions[::action_repeat].repeat(action_repeat, 0)[: len(actions)]):
        raise Stop(
            f"the actions in {path} change more often than every {action_repeat} steps; record them with each "
            f"action repeated {action_repeat} times, or train with the --action-repeat of the recording"
        )
    if suite.approximate_goals and not np.array_equal(env.episode["rewards"], env.episode["terminations"]):
        raise Stop(f"the rewards in {path} are not those of {task}, in which the first success pays 1 and terminates")


def convert_episode(recorded: RecordedEnv, suite: Suite, task: str, action_repeat: int) -> list[AgentStep]:
    plan = Plan(seed=0, num_envs=1, action_repeat=action_repeat, episode_steps=None)
    player = Player(suite, suite.adapt_env(recorded, task), plan, suite.tasks.index(task), slot=0)
    player.limit = np.inf
    steps = []
    for action in recorded.episode["actions"][::action_repeat]:
        obs = player.obs
        outcome = player.decide(action)._replace(done=False)  # no success rate counts a demonstration
        substep_obs = [*player.substep_obs, *[player.obs] * action_repeat][: action_repeat * suite.exact_goals]
        padded = np.pad(action, (0, suite.action_size - len(action))) if np.ndim(action) == 1 else action
        steps.append(AgentStep(obs, padded, player.obs, np.array(outcome, float), np.array(substep_obs)))
    return steps


class Demonstrations:
    """The episodes, laid end to end in each task's `num_envs` sequences. Shorter sequences begin with padding."""

    def __init__(self, directory: Path, suite: Suite, known_tasks: tuple[str, ...], args: Any) -> None:
        self.suite = suite
        self.action_repeat = args.action_repeat
        self.sequences: list[list[list[AgentStep]]] = [[[] for _ in range(args.num_envs)] for _ in suite.tasks]
        content = hashlib.sha256()
        for task, path in find_datasets(directory, suite, known_tasks).items():
            content.update(task.encode())
            for recorded in read_episodes(path):
                check_episode(recorded, path, suite, task, args.action_repeat)
                steps = convert_episode(recorded, suite, task, args.action_repeat)
                min(self.sequences[suite.tasks.index(task)], key=len).extend(steps)
                content.update(b"".join(np.asarray(field).tobytes() for step in steps for field in step))
        self.digest = content.hexdigest()[:8]
        self.length = max(len(sequence) for of_task in self.sequences for sequence in of_task)
        if not self.length:
            raise Stop(f"the datasets in {directory} have no episode")

    def iterate_steps(self) -> Iterator[tuple[Tensor, Tensor, Step, Tensor]]:
        """Yields the raw observation, the script's action, the `Step` and whether that is padding, [tasks, envs]."""
        suite = self.suite
        example = next(sequence[0] for of_task in self.sequences for sequence in of_task if sequence)
        padding = AgentStep(*map(np.zeros_like, example))
        padding.outcome[Outcome._fields.index("is_first")] = 1
        for time in range(-self.length, 0):
            steps = [[x[time] if len(x) >= -time else padding for x in of_task] for of_task in self.sequences]
            obs, action, next_obs, outcome, substep_obs = (
                np.array([[step[field] for step in of_task] for of_task in steps]) for field in range(len(padding))
            )
            obs, next_obs, substep_obs = (x.astype(suite.observation_space.dtype) for x in (obs, next_obs, substep_obs))
            step = build_step(next_obs, Outcome(*outcome.transpose(2, 0, 1)), substep_obs)
            is_padding = torch.tensor([[step is padding for step in of_task] for of_task in steps])
            action_tensor = torch.as_tensor(action, dtype=torch.int64 if suite.discrete else torch.float32)
            yield torch.from_numpy(obs), action_tensor, step, is_padding
