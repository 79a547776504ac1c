"""Many environments for each task, stepped by worker processes while the learner updates."""

import copy
import math
import mmap
from collections import deque
from pathlib import Path
from typing import Any, NamedTuple, Self

from cenra_envs.episodes import Arrays, Outcome, Plan, Team
from cenra_envs.errors import Stop
from cenra_envs.processes import start_workers
from cenra_envs.suite import Suite

import numpy as np
import torch
from torch import Tensor

SCORING_ENVS = 8  # per task
RECENT_EPISODES = 50  # per task, behind the training curves


class Step(NamedTuple):
    """What one decision in every environment led to, [tasks, envs, ...]. Flags are 0.0 or 1.0."""

    next_obs: Tensor  # at an episode's end its last observation, not the next episode's first
    reward: Tensor  # the environment's, summed over the repeats
    is_success: Tensor  # this agent step succeeded; in an environment with no success flag, its reward was positive
    terminated: Tensor  # nothing follows, as opposed to a time limit
    done: Tensor  # terminated or truncated
    is_first: Tensor  # this agent step began an episode
    episode_success: Tensor  # some agent step of this episode has succeeded
    substep_obs: Tensor | None = None  # with exact goals, after each repeat of the action: [tasks, envs, repeat, ...]
    step_count: Tensor | None = None  # and how many of those repeats were executed


def build_step(next_obs: np.ndarray, outcome: Any, substep_obs: np.ndarray) -> Step:
    """From an `Outcome` of [tasks, envs] arrays. The arrays are copied."""
    fields = np.array([getattr(outcome, name) for name in Step._fields[1:-2]], np.float32)
    step = Step(torch.from_numpy(next_obs.copy()), *torch.from_numpy(fields))
    if not substep_obs.size:
        return step
    return step._replace(substep_obs=torch.from_numpy(substep_obs.copy()), step_count=torch.tensor(outcome.step_count))


def shared_array(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    memory = mmap.mmap(-1, max(1, math.prod(shape) * np.dtype(dtype).itemsize))
    return np.frombuffer(memory, dtype, math.prod(shape)).reshape(shape)


class VectorEnvs:
    """The outcome depends on the seed and the actions, never on the number of workers."""

    def __init__(self, suite: Suite, num_envs: int, num_workers: int, action_repeat: int = 1) -> None:
        self.suite, self.num_tasks, self.first_row = suite, len(suite.tasks), 0
        rows, obs, action = self.num_tasks * (num_envs + SCORING_ENVS), suite.observation_space, suite.action_space
        self.arrays = Arrays(
            action=shared_array((rows, *(action.shape or ())), action.dtype),
            obs=shared_array((rows, *obs.shape), obs.dtype),
            next_obs=shared_array((rows, *obs.shape), obs.dtype),
            outcome=shared_array((rows, len(Outcome._fields)), np.float64),
            substep_obs=shared_array((rows, action_repeat if suite.exact_goals else 0, *obs.shape), obs.dtype),
        )
        count = rows if suite.needs_own_process else min(num_workers, self.num_tasks * num_envs)
        # Dealt out in turn, so that every worker has its share of the slow tasks.
        teams = [Team(suite, self.arrays, range(first, rows, count)) for first in range(count)]
        with suite.select_workers():
            self.workers = start_workers(teams)
        self.seed_bits = 32 if suite.own_randomness else 31  # the built-in simulators take any seed
        self.recent: list[deque[tuple[float, ...]]] = [deque(maxlen=RECENT_EPISODES) for _ in suite.tasks]
        self.rules = np.zeros(self.num_tasks, int)  # each task's index into SUCCESS_RULES

    def start(self, plan: Plan, state: dict[str, Any] | None = None) -> None:
        """Builds the environments, or takes them to where `state_dict` found them."""
        if state:
            self.restore_protocol(state)
        plan = plan._replace(seed_bits=self.seed_bits)
        self.plan, progress = plan, None
        self.block = range(self.first_row, self.first_row + self.num_tasks * plan.num_envs)
        self.in_first_episode = np.ones((self.num_tasks, plan.num_envs), bool)
        if state:
            self.recent = [deque(episodes, RECENT_EPISODES) for episodes in state["recent"]]
            progress = [(episode, actions.numpy()) for episode, actions in state["progress"]]
            self.in_first_episode.flat[:] = [episode == 0 for episode, _ in progress]
        self.workers.call("start", plan, self.block, progress)

    def restore_protocol(self, state: dict[str, Any]) -> None:
        """Restores how episodes are seeded and how their success is read."""
        self.rules[:] = state["rules"]
        self.seed_bits = state["seed_bits"]

    def for_scoring(self, plan: Plan) -> Self:
        """Other environments in the same workers. These stay where they are."""
        others = copy.copy(self)
        others.first_row = len(self.arrays.obs) - self.num_tasks * SCORING_ENVS
        others.start(plan)
        return others

    def state_dict(self) -> dict[str, Any]:
        progress = {row: where for team in self.workers.call("progress", self.block) for row, where in team.items()}
        return {
            "recent": [list(episodes) for episodes in self.recent],
            "rules": self.rules.tolist(),
            "seed_bits": self.seed_bits,
            "progress": [(progress[row][0], torch.from_numpy(progress[row][1])) for row in sorted(progress)],
        }

    def by_task(self, array: np.ndarray) -> np.ndarray:
        return array[self.block.start : self.block.stop].reshape(self.num_tasks, self.plan.num_envs, *array.shape[1:])

    @property
    def obs(self) -> Tensor:
        """Where the next decisions are made, [tasks, envs, ...]."""
        return torch.from_numpy(self.by_task(self.arrays.obs).copy())

    def send(self, action: Tensor, active: np.ndarray | None = None) -> None:
        """Starts a decision in every environment (or in the active ones) and returns at once."""
        actions = action.cpu().numpy()
        if not np.isfinite(actions).all():
            raise Stop("the policy's actions are not finite, so training has diverged")
        self.by_task(self.arrays.action)[:] = actions
        self.workers.send("step", self.block if active is None else {self.block[i] for i in np.flatnonzero(active)})

    def wait(self) -> Any:
        """The `Outcome` of what `send` started, with a [tasks, envs] array in each field."""
        self.workers.receive()
        outcome: Any = Outcome(*self.by_task(self.arrays.outcome).transpose(2, 0, 1))
        self.rules[:] = np.maximum(self.rules, outcome.rule.max(1))
        return outcome

    def receive(self) -> Step:
        """Waits for a training decision, and notes the episodes that it ended."""
        outcome = self.wait()
        for task, slot in zip(*outcome.done.nonzero(), strict=True):
            self.in_first_episode[task, slot] = False
            scores = outcome.episode_return, outcome.passed, outcome.episode_length
            self.recent[task].append(tuple(float(score[task, slot]) for score in scores))
        return build_step(self.by_task(self.arrays.next_obs), outcome, self.by_task(self.arrays.substep_obs))

    def save_episodes(self, directories: list[Path], episode_count: int) -> None:
        """Writes each task's first `episode_count` episodes as a dataset."""
        played = [entry for team in self.workers.call("get_played_episodes", self.block) for entry in team]
        episodes = [sorted(x[1:] for x in played if x[0] == task)[:episode_count] for task in range(self.num_tasks)]
        self.workers.call("save_episodes", self.plan, episodes, directories)

    def film(self, paths: list[Path]) -> None:
        """Writes each task's first episode to its path."""
        self.workers.call("film", self.block, paths)

    def close(self) -> None:
        self.workers.close()
