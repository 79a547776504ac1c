"""Any Gymnasium environments as a suite: scaled inputs, and novelty without domain knowledge."""

import functools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from cenra_envs import contracts
from cenra_envs.episodes import seed_global_generators, time_limit
from cenra_envs.errors import Stop
from cenra_envs.goals import Goals, is_goal_env
from cenra_envs.grid_worlds import GridFeatures, GridSuccess, has_grid_view
from cenra_envs.info_goal import InfoGoal, find_goal_space
from cenra_envs.mini_world import kept_apart
from cenra_envs.observations import (
    SharedSpaces,
    find_changing_text,
    get_numeric_space,
    get_padded_indices,
    is_numeric,
    iterate_leaves,
    merge_task_spaces,
)
from cenra_envs.processes import FORKING, call_in_child, find_user_thread, forking
from cenra_envs.robotics import repair_joint_types
from cenra_envs.suite import Suite

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import Tensor

IMAGE_SIDE = 32  # of an image that goes to a convolutional network
THUMBNAIL_SIDE = 12  # of an image that becomes part of a vector
MEASURING_STEPS = 512  # per task
RESETS = 16  # per task, to see whether the declared bounds can be believed
TEXT_RESETS = 32  # per task, to see whether a text changes
LEAST_USE = 0.05  # of its declared range; an entry that varies by less is scaled by what it really does
WIDEST_UNSEEN = 20  # the declared range that is believed of an entry in which all resets are alike
LONG_EPISODE = 200  # steps; with more, a goal may lie beyond the horizon that suits a robot arm
VIEWS, BINS = 4, 32


def is_image(space: Any) -> bool:
    shape = space.shape if isinstance(space, spaces.Box) and space.is_bounded() else ()
    return len(shape) in (2, 3, 4) and sorted(shape)[-2] >= 16 and (space.dtype == np.uint8 or len(shape) > 2)


def shrink(images: Tensor, space: spaces.Box, side: int) -> Tensor:
    """From [tasks, n, *space.shape] to [tasks, n, side, side, channels] in [0, 1].

    The channels may be first, last or absent. Stacked frames become more channels.
    """
    flat = images.flatten(0, 1)
    if flat.dim() == 3:
        flat = flat[..., None]
    elif space.shape[-3] < space.shape[-1]:
        flat = flat.movedim(-3, -1)
    if flat.dim() == 5:
        flat = flat.movedim(1, 3).flatten(3)
    # The batch goes among the channels, which is the axis that pooling is vectorized over.
    planes = flat.permute(1, 2, 0, 3).flatten(2).float()[None].permute(0, 3, 1, 2)
    small = F.adaptive_avg_pool2d(planes, side)[0].unflatten(0, (*images.shape[:2], -1)).permute(0, 1, 3, 4, 2)
    low, high = float(space.low.min()), float(space.high.max())
    return (small - low) / (high - low)


def describe(part: Any, padded: Any = None) -> np.ndarray:
    """Of a part's entries in the vector: the bounds, the weight in the novelty cells, and whether it is a measure."""
    if padded is not None:
        return np.pad(describe(part), [(0, 0), (0, spaces.flatdim(padded) - spaces.flatdim(part))])
    if is_image(part):
        size = shrink(torch.zeros(1, 1, *part.shape), part, THUMBNAIL_SIDE).numel()
        return np.tile([[0], [1], [2 / math.sqrt(size)], [0]], size)
    size = spaces.flatdim(part)
    if not isinstance(part, spaces.Box):
        return np.tile([[-1.0], [1.0], [2.0], [0]], size)  # one-hot entries are not shifted
    is_code = not np.issubdtype(part.low.dtype, np.floating)  # and may lie far below its bound, as in MiniGrid
    high = np.full(size, np.inf) if is_code else part.high.ravel()
    return np.array([part.low.ravel(), high, np.full(size, 1 / math.sqrt(size)), np.ones(size)], float)


class TaskInfo(NamedTuple):
    """What start-up finds in one task's environment."""

    observation_space: spaces.Space  # numeric, with its text encoded
    action_space: spaces.Space
    info_goal_space: spaces.Space | None
    text_keys: list[str]
    is_goal_env: bool
    is_grid_world: bool


class GymSuite(Suite):
    """Its tasks are Gymnasium ids. Subclass it to name a train and a test split, or to override what it guesses."""

    replayable = False
    num_cells, cell_weights = VIEWS * BINS**3, (1 / VIEWS,) * VIEWS
    task_infos: dict[str, TaskInfo] = {}  # noqa: RUF012
    center: Tensor
    scale: Tensor
    projection: Tensor
    place_values: Tensor
    view_offsets: Tensor

    def __init__(self, split: str = "train", raw: bool = False) -> None:
        task_infos, shares_state = self.call_in_worker(self.inspect_tasks, self.tasks_of(split))
        observation_spaces = {task: info.observation_space for task, info in task_infos.items()}
        action_spaces = {task: info.action_space for task, info in task_infos.items()}
        self.original_space = merge_task_spaces("observation", observation_spaces)
        self.action_space = merge_task_spaces("action", action_spaces)
        super().__init__(split, raw)
        self.task_infos = task_infos
        self.text_keys = task_infos[self.tasks[0]].text_keys
        if any(space != self.action_space for space in action_spaces.values()):
            self.use_task_action_spaces([*action_spaces.values()])
        self.has_task_scaling = any(space != self.original_space for space in observation_spaces.values())
        if self.has_task_scaling or self.task_action_spaces:
            self.padded_indices = [get_padded_indices(x, self.original_space) for x in observation_spaces.values()]
        self.needs_own_process |= shares_state
        if self.needs_own_process and not self.can_fork():
            cause = f"the thread {find_user_thread()} is running" if FORKING.get() else "--num-workers is 0"
            raise Stop(f"two environments in one process share their state, so each needs a worker, but {cause}")
        self.parts = list(iterate_leaves(self.original_space))
        self.is_one_image = is_image(self.original_space)
        flat_shape = (spaces.flatdim(self.original_space),)
        flat_space = spaces.Box(-np.inf, np.inf, flat_shape, np.float32)
        self.observation_space = self.parts[0] if self.is_one_image else flat_space
        self.goals: Any = None
        seen = self.fit_scaling()
        self.grid: Any = None
        if all(info.is_goal_env for info in task_infos.values()) and self.leaves_goals_to_us():
            self.find_goals(seen)
        elif all(info.is_grid_world for info in task_infos.values()) and not any(map(is_image, self.parts)):
            self.grid = GridFeatures(self.original_space, "mission" in self.text_keys)
        self.register_load_state_dict_pre_hook(GymSuite.match_saved_features)

    @classmethod
    def kinds_of(cls) -> tuple[str, ...]:
        """It takes an environment to tell. A subclass that sets itself up names its own kinds."""
        if cls.kinds != Suite.kinds or cls.__init__ is not GymSuite.__init__ or not cls.all_tasks():
            return cls.kinds
        suite = cls.__new__(cls)
        return (*cls.kinds, *suite.call_in_worker(suite.kinds_of_task, cls.all_tasks()[0]))

    def can_fork(self) -> bool:
        return FORKING.get() and not find_user_thread()

    def select_workers(self) -> AbstractContextManager:
        return forking(self.can_fork())

    def call_in_worker(self, function: Callable[..., Any], *args: Any) -> Any:
        with self.select_workers():
            return call_in_child(function, *args)

    def get_notes(self) -> list[str]:
        if self.needs_own_process:
            return ["Each environment has a process of its own, because two in one process share their state."]
        if FORKING.get() and (thread := find_user_thread()):
            return [f"The environments step in this process, because a forked worker would lack the thread {thread}."]
        return []

    def inspect_tasks(self, tasks: tuple[str, ...]) -> tuple[dict[str, TaskInfo], bool]:
        """Checks the contracts. Also returns whether two environments in one process interfere."""
        self.task_infos = {}
        shares_state = self.needs_own_process
        text_keys: set[str] = set()
        for task in tasks:
            with self.make_separate(task) as env:
                contracts.check_wrappers(env, task)
                contracts.check_return_values(env, task)
                shares_state = shares_state or contracts.shares_state(env, functools.partial(self.make_separate, task))
                info_goal_space = find_goal_space(env) if self.uses_info_goal else None
                env = env if info_goal_space is None else InfoGoal(env, info_goal_space)
                text_keys |= find_changing_text(env, TEXT_RESETS)
                is_grid_world = self.uses_grid_features and has_grid_view(env)
                env_spaces = env.observation_space, env.action_space
                self.task_infos[task] = TaskInfo(*env_spaces, info_goal_space, [], is_goal_env(env), is_grid_world)
        for task, info in self.task_infos.items():
            observations, actions = get_numeric_space(info.observation_space, text_keys), info.action_space
            if not is_numeric(observations) or not list(iterate_leaves(observations)):
                raise Stop(f"observations in {observations} are not numbers of a fixed size; wrap the environment")
            if not (isinstance(actions, spaces.Discrete) or (isinstance(actions, spaces.Box) and actions.is_bounded())):
                raise Stop(f"actions must be Discrete or a Box with finite bounds, not {actions}; wrap the environment")
            self.task_infos[task] = info._replace(observation_space=observations, text_keys=sorted(text_keys))
        return self.task_infos, shares_state

    def make_separate(self, task: str, render_mode: str | None = None) -> gym.Env:
        env = kept_apart(self.make_env(self.task_keys.get(task, task), render_mode))
        info = self.task_infos.get(task)
        env = GridSuccess(env) if info and info.is_grid_world else env
        return InfoGoal(env, info.info_goal_space) if info and info.info_goal_space is not None else env

    def kinds_of_task(self, task: str) -> list[str]:
        with self.make_env(self.task_keys.get(task, task)) as env:
            parts = iterate_leaves(get_numeric_space(env.observation_space))
            coded = all(np.issubdtype(part.dtype, np.integer) and not is_image(part) for part in parts)
            goals = is_goal_env(env) and self.leaves_goals_to_us()
            far = goals and (time_limit(env) or 0) > LONG_EPISODE
            is_grid_world = hasattr(env.unwrapped, "gen_obs_grid")
        return ["discrete-states"] * coded + ["grid-worlds"] * is_grid_world + ["goals"] * goals + ["far-goals"] * far

    @classmethod
    def leaves_goals_to_us(cls) -> bool:
        return cls.features is GymSuite.features and not cls.has_goals

    def make_env(self, task: str, render_mode: str | None = None) -> gym.Env:
        """The environment as its author wrote it."""
        name = task.rpartition(":")[2] if ".py:" in task else task  # a file has been imported already
        repair_joint_types()
        try:
            options: dict[str, Any] = self.env_kwargs | ({"render_mode": render_mode} if render_mode else {})
            return gym.make(name, disable_env_checker=True, **options)
        except TypeError as error:
            if not any(f"keyword argument {key!r}" in str(error) for key in self.env_kwargs):
                raise
            raise Stop(f"{task} does not take --env-kwargs {self.env_kwargs}: {error}") from error
        except (gym.error.Error, ImportError) as error:
            raise Stop(f"cannot make {task}: {error}") from error

    def make(self, task: str, render_mode: str | None = None) -> gym.Env:
        return self.adapt_env(self.make_separate(task, render_mode), task)

    def get_task_spaces(self, task: str) -> tuple[gym.Space, gym.Space]:
        return self.task_infos[task][:2]

    def adapt_env(self, env: gym.Env, task: str) -> gym.Env:
        own_space = self.task_infos[task].observation_space
        return env if self.is_one_image else SharedSpaces(env, task, self.text_keys, own_space, self.original_space)

    def load_input_scaling(self, state: dict[str, Tensor]) -> None:
        """A scale that belongs to one task, on either side, is not carried to another."""
        own = self.state_dict()
        is_per_task = self.has_task_scaling or state["center"].dim() > 1
        names = own.keys() & state.keys() & {"center", "scale", "goals.state_scale"} if is_per_task else ()
        self.load_state_dict(state | {name: own[name] for name in names})

    def fit_scaling(self) -> list[Tensor]:
        """Entries that use their bounds go to [-1, 1]. The others are standardized on a random walk in each task.

        Returns the observations that it saw: those of resets, and then those of the walk.
        """
        low, high, weights, is_measure = torch.from_numpy(np.hstack([describe(part) for part in self.parts]))
        if self.has_task_scaling:  # one entry means something else in each task
            own_parts = [
                zip(iterate_leaves(x.observation_space), self.parts, strict=True) for x in self.task_infos.values()
            ]
            bounds = [np.hstack([describe(own, padded)[:2] for own, padded in pairs]) for pairs in own_parts]
            low, high = torch.from_numpy(np.stack(bounds, 1)[:, :, None])
        center, scale, unbounded = (high + low) / 2, (high - low) / 2, ~(high - low < 1e6)
        looks: list[Tensor] = []

        def look(steps: int) -> tuple[Tensor, Tensor]:
            """What was seen, and the entries whose bounds say little of it."""
            looks.append(torch.from_numpy(self.call_in_worker(self.explore, steps)))
            seen = self.vector(looks[-1]).double()
            seen = seen.transpose(0, 1)[:, :, None] if self.has_task_scaling else seen.flatten(0, 1)
            span = seen.amax(0) - seen.amin(0)
            loose = torch.where(span > 0, span < LEAST_USE * (high - low), high - low > WIDEST_UNSEEN)
            return seen, unbounded | loose & (is_measure > 0)

        if not self.is_one_image and look(steps=0)[1].any():
            seen, loose = look(MEASURING_STEPS)
            center, scale = torch.where(loose, seen.mean(0), center), torch.where(loose, seen.std(0), scale)
            self.steps_spent = MEASURING_STEPS
        self.register_buffer("center", center.float())
        self.register_buffer("scale", torch.where(scale > 1e-8, scale, 1).float())
        directions = np.random.RandomState(0).randn(center.shape[-1], 3 * VIEWS)  # a stream that NumPy keeps for ever
        self.constant("projection", directions * weights.numpy()[:, None] / 0.15)
        self.constant("place_values", [BINS**2, BINS, 1], torch.int64)
        self.constant("view_offsets", np.arange(VIEWS) * BINS**3, torch.int64)
        return looks

    def explore(self, steps: int) -> np.ndarray:
        """Each task's observations on a random walk, or with no steps those of some resets."""
        seen = np.empty((len(self.tasks), steps or RESETS, *self.observation_space.shape), np.float32)
        for task, rows in zip(self.tasks, seen, strict=True):
            seed_global_generators(0)
            with self.make(task) as env:
                env.reset(seed=0)
                env.action_space.seed(0)
                for row in range(len(rows)):
                    rows[row], *outcome = env.step(env.action_space.sample()) if steps else env.reset()
                    if steps and any(outcome[1:3]):
                        env.reset()
            if not np.isfinite(rows).all():
                raise Stop(f"{task} gave an observation that is not finite")
        return seen

    def vector(self, obs: Tensor) -> Tensor:
        """The flat observation, with thumbnails in place of its images."""
        pieces = obs.flatten(2).split([spaces.flatdim(part) for part in self.parts], -1)
        return torch.cat(
            [
                shrink(piece.unflatten(2, part.shape), part, THUMBNAIL_SIDE).flatten(2) if is_image(part) else piece
                for piece, part in zip(pieces, self.parts, strict=True)
            ],
            -1,
        )

    def scaled(self, obs: Tensor) -> Tensor:
        return torch.asinh((self.vector(obs) - self.center) / self.scale)  # tames what the random walk never saw

    def features(self, obs: Tensor) -> Tensor:
        if self.is_one_image and self.discrete:
            return (shrink(obs, self.observation_space, IMAGE_SIDE) * 255).round().to(torch.uint8).contiguous()
        if self.grid and not self.raw:
            return self.grid(obs, self.scaled(obs))
        if self.goals:
            return self.goals.features(obs, self.vector(obs), self.center, self.raw)
        return self.vector(obs) if self.raw else self.scaled(obs)

    def cells(self, obs: Tensor) -> Tensor:
        """The state's place on four grids, each over three fixed random directions."""
        places = self.goals.places(obs) if self.goals else self.scaled(obs) @ self.projection
        cells = (places.floor().long().unflatten(-1, (VIEWS, 3)) % BINS * self.place_values).sum(-1)
        if self.goals:  # HER samples each cell of the first grid equally often, so all outliers share one
            is_outlier = self.goals.is_out_of_range(obs)[..., None] & (self.view_offsets == 0)
            cells = cells.masked_fill(is_outlier, BINS**3 // 2)
        return cells + self.view_offsets

    # The rest is for goal environments.
    def find_goals(self, seen: list[Tensor]) -> None:
        makers = {task: functools.partial(self.make_env, self.task_keys.get(task, task)) for task in self.tasks}
        self.goals = Goals(self.original_space, seen, self.vector, self.scale, 3 * VIEWS, makers)
        self.has_goals = self.exact_goals = True

    def match_saved_features(self, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        """An agent that was trained with --no-goal-keys or --no-grid-features reads its inputs that way."""
        if f"{prefix}grid.offsets" not in state:
            self.grid = None
        if f"{prefix}goals.scale" not in state:
            self.forget_goals()

    def forget_goals(self) -> None:
        if self.goals:
            self.goals, self.has_goals, self.exact_goals = None, False, False

    def check_goals(self) -> None:
        if self.goals:
            self.call_in_worker(self.check_goal_rewards)

    def check_goal_rewards(self) -> None:
        for task in self.tasks:
            with self.make_separate(task) as env:
                contracts.check_goal_reward(env, task)

    def close(self) -> None:
        if self.goals:
            self.goals.close()

    def after_forking(self) -> None:
        if self.goals:
            self.goals.connect()

    def achieved(self, obs: Tensor) -> Tensor:
        return self.goals.achieved(obs) if self.goals else super().achieved(obs)

    def desired(self, obs: Tensor) -> Tensor:
        return self.goals.desired(obs)

    def with_goal(self, features: Tensor, goal: Tensor) -> Tensor:
        return self.goals.with_goal(features, goal, self.raw)

    def goal_reward(self, achieved: Tensor, goal: Tensor, task: Tensor) -> tuple[Tensor, Tensor]:
        return self.goals.reward(achieved, goal, task)

    def reached(self, achieved: Tensor, goal: Tensor) -> Tensor:
        """By the first task's rule, since a reward agent is not told the task."""
        return self.goals.reward(achieved, goal, torch.zeros_like(goal[..., 0], dtype=torch.int64))[1]
