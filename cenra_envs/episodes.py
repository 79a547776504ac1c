"""Playing episodes in one environment. This is all that runs in a worker process."""

import random
import traceback
from pathlib import Path
from typing import Any, NamedTuple

from cenra_envs.datasets import insert_recorder
from cenra_envs.errors import Stop
from cenra_envs.suite import Suite
from cenra_envs.video import write_video

import gymnasium as gym
import numpy as np
import torch

# How an episode's success is read, by the last flag that its environment gave. With no flag there is no success.
SUCCESS_RULES = (None, "success at any step", "is_success at the last step")
NO_FLAG, ANY_STEP, LAST_STEP = range(3)
TRAINING, FINAL_SCORING = 0, 1  # streams of episode seeds; a scoring in mid-run has a higher one
SOURCE_SELECTION = 2**62  # the stream on which a source's policies are compared


class Arrays(NamedTuple):
    """Memory that the learner and the workers share, with a row for each environment."""

    action: np.ndarray
    obs: np.ndarray  # where the next decision is made: after an episode's end, the start of the next one
    next_obs: np.ndarray  # where the last decision led
    outcome: np.ndarray  # an `Outcome` a row
    substep_obs: np.ndarray  # after each repeat of the last action; empty unless the suite has exact goals


class Outcome(NamedTuple):
    """Of one decision, and of its episode so far."""

    reward: float
    is_success: bool
    terminated: bool
    done: bool
    is_first: bool
    episode_success: bool  # for the learner: some step has succeeded
    rule: int  # an index into SUCCESS_RULES
    passed: bool  # for the scores: a success by that rule
    episode_return: float
    episode_length: int
    step_count: int  # simulator steps in this agent step


class Plan(NamedTuple):
    """How a set of environments is played."""

    seed: int
    num_envs: int
    action_repeat: int
    episode_steps: int | None  # cuts episodes short
    stream: int = TRAINING
    seed_bits: int = 31  # so that an episode's seed fits a signed 32-bit integer


def time_limit(env: gym.Env) -> int | None:
    if isinstance(env, gym.wrappers.TimeLimit):
        return env._max_episode_steps
    return time_limit(env.env) if isinstance(env, gym.Wrapper) else None


def seed_global_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


class Player:
    """An environment that is reset as soon as its episode ends. Each episode has a seed of its own."""

    def __init__(self, suite: Suite, env: gym.Env, plan: Plan, task: int, slot: int, episode: int = 0) -> None:
        self.suite, self.env, self.plan, self.task, self.slot, self.episode = suite, env, plan, task, slot, episode
        self.leap = getattr(env, "leap", None)
        self.steps_per_call = plan.action_repeat if self.leap and plan.stream != FINAL_SCORING else 1
        self.limit = min(plan.episode_steps or np.inf, np.inf if time_limit(env) else suite.step_limit)
        self.rule = NO_FLAG
        self.history: list[list[Any]] = []  # in an evaluation, the actions of each finished episode
        self.reset()

    def reset(self) -> None:
        number = self.episode * self.plan.num_envs + self.slot
        seeds = np.random.SeedSequence([self.plan.seed, self.plan.stream, self.task, number])
        self.seed = int(seeds.generate_state(1)[0]) % 2**self.plan.seed_bits
        if not self.suite.own_randomness:
            seed_global_generators(self.seed)
        self.obs = self.env.reset(seed=self.seed)[0]
        self.require_finite("a reset")
        self.actions: list[Any] = []
        self.total, self.length, self.success, self.passed = 0.0, 0, False, False

    def require_finite(self, event: str, reward: float = 0.0) -> None:
        if not (abs(reward) < np.inf and np.isfinite(self.obs).all()):
            what = "an observation" if abs(reward) < np.inf else "a reward"
            raise Stop(f"{event} in {self.suite.tasks[self.task]} gave {what} that is not finite")

    def is_hit(self, reward: float, info: dict[str, Any]) -> bool:
        """Reads the flags. For the learner alone, a positive reward stands in for them until one has been seen."""
        flag = info.get("success", info.get("is_success"))
        if flag is not None:
            self.success &= self.rule != NO_FLAG
            self.rule = ANY_STEP if "success" in info else LAST_STEP
        self.passed = bool(flag) or (self.passed and self.rule == ANY_STEP)
        return reward > 0 if self.rule == NO_FLAG else bool(flag)

    def decide(self, action: Any) -> Outcome:
        """Holds an action for `action_repeat` steps, or until the episode ends."""
        if not self.suite.own_randomness:  # or else the environments of one worker would draw from one stream
            seed_global_generators(self.seed + 1 + self.length)
        repeat, reward, hit = self.plan.action_repeat, 0.0, False
        stride = int(min(self.steps_per_call, self.limit - self.length))
        length_before = self.length
        self.substep_obs: list[np.ndarray] = []
        for _ in range(repeat // self.steps_per_call):
            step = self.leap(action, stride) if self.leap else self.env.step(action)
            self.obs, step_reward, terminated, truncated, info = step
            if self.suite.exact_goals:
                self.substep_obs.append(np.copy(self.obs))  # an environment may reuse its array
            hit |= self.is_hit(float(step_reward), info)
            reward, self.length = reward + float(step_reward), self.length + stride
            done = terminated or truncated or self.length >= self.limit
            if done:
                break
        self.require_finite("a step", reward)
        self.actions.append(action)
        self.total, self.success, first = self.total + reward, self.success or hit, len(self.actions) == 1
        return Outcome(
            *(reward, hit, terminated, done, first, self.success),
            *(self.rule, self.passed, self.total, self.length, self.length - length_before),
        )

    def next_episode(self) -> None:
        if self.plan.stream != TRAINING:
            self.history.append(self.actions)
        self.episode += 1
        self.reset()


class Team:
    """A worker's share of the environments, by their rows in the arrays."""

    def __init__(self, suite: Suite, arrays: Arrays, rows: range) -> None:
        self.suite, self.arrays, self.rows = suite, arrays, rows
        self.players: dict[int, Player] = {}
        self.envs: dict[int, tuple[int, gym.Env]] = {}  # each row's task and environment

    def start(self, plan: Plan, block: range, progress: list[tuple[int, np.ndarray]] | None) -> None:
        """Begins to play in a block of rows. With `progress`, each goes on from where `progress()` found it."""
        for row in filter(block.__contains__, self.rows):
            task, slot = divmod(row - block.start, plan.num_envs)
            episode, actions = progress[row] if progress else (0, np.empty(0))
            if len(actions) and not self.suite.replayable:
                episode, actions = episode + 1, actions[:0]
            player = self.players[row] = Player(self.suite, self.env_for(row, task), plan, task, slot, episode)
            for action in actions:
                player.decide(action)
            self.arrays.obs[row] = player.obs

    def env_for(self, row: int, task: int) -> gym.Env:
        """The row's environment from the last scoring, if it was of this task."""
        if row in self.envs and self.envs[row][0] != task:
            self.envs.pop(row)[1].close()
        if row not in self.envs:
            seed_global_generators(task)
            self.envs[row] = task, self.suite.make(self.suite.tasks[task])
        return self.envs[row][1]

    def close(self) -> None:
        while self.envs:
            try:
                self.envs.popitem()[1][1].close()
            except Exception:  # the others are still to be closed
                traceback.print_exc()

    def step(self, rows: range | set[int]) -> None:
        arrays, actions = self.arrays, self.arrays.action.copy()
        for row, player in self.players.items():
            if row in rows:
                arrays.outcome[row] = outcome = player.decide(actions[row].copy())
                arrays.next_obs[row] = player.obs
                if arrays.substep_obs.size:
                    arrays.substep_obs[row] = player.obs
                    arrays.substep_obs[row, : len(player.substep_obs)] = player.substep_obs
                if outcome.done:
                    player.next_episode()
                arrays.obs[row] = player.obs

    def progress(self, block: range) -> dict[int, tuple[int, np.ndarray]]:
        """Each environment's episode number and actions so far, from which the episode can be played again."""
        return {row: (each.episode, np.array(each.actions)) for row, each in self.players.items() if row in block}

    def film(self, block: range, paths: list[Path]) -> None:
        """Writes a video of a first episode for each task that falls to this worker."""
        for player in (each for row, each in self.players.items() if row in block):
            plan = player.plan
            if player.slot == player.task % plan.num_envs:
                with self.suite.make(self.suite.tasks[player.task], "rgb_array") as env:
                    again = Player(self.suite, env, plan, player.task, player.slot)
                    write_video(paths[player.task], env, map(again.decide, player.history[0]), plan.action_repeat)

    def get_played_episodes(self, block: range) -> list[tuple[int, int, int, list[Any]]]:
        """Returns the task, episode number, slot and actions of each episode that an evaluation has finished."""
        players = [player for row, player in self.players.items() if row in block]
        return [(x.task, episode, x.slot, actions) for x in players for episode, actions in enumerate(x.history)]

    def save_episodes(self, plan: Plan, episodes: list[list[Any]], directories: list[Path]) -> None:
        """Plays the episodes again, step by step, for each task that falls to this worker."""
        for task in range(self.rows.start, len(directories), self.rows.step):
            env, recorder = insert_recorder(self.suite.make(self.suite.tasks[task]))
            with env:
                for episode, slot, actions in episodes[task]:
                    player = Player(self.suite, env, plan, task, slot, episode)
                    for action in actions:
                        if player.decide(action).done:
                            break
                    recorder.end_episode()
                recorder.save(directories[task])
