"""What a training script may know about a domain."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, Self

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

RewardFunction = Callable[[Tensor, Tensor], Tensor]


def round_towards(bound: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The nearest float32 that is not beyond the bound."""
    near = bound.astype(np.float32)
    return np.where((near - bound) * (other - bound) < 0, np.nextafter(near, other.astype(np.float32)), near)


def get_action_bounds(space: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the lowest action, the highest, and whether each entry is an integer."""
    if isinstance(space, gym.spaces.Discrete):
        return np.array(space.start), np.array(space.start + space.n - 1), np.array(True)
    is_integer = np.full(space.shape, np.issubdtype(space.dtype, np.integer))
    return round_towards(space.low, space.high), round_towards(space.high, space.low), is_integer


class Suite(nn.Module):
    """Tasks with one (padded) space. It is a module so that its constants follow a run to the GPU and to disk.

    Tensor arguments have the shape [tasks, n, ...], and every method works from observations alone.
    """

    train_tasks: tuple[str, ...] = ()
    test_tasks: tuple[str, ...] = ()
    observation_space: gym.spaces.Box
    action_space: gym.spaces.Box | gym.spaces.Discrete

    action_low: Tensor
    action_high: Tensor
    is_integer: Tensor

    kinds: ClassVar[tuple[str, ...]] = ("outside",)
    """the rows of a script's `Args.suites` that apply"""
    defaults: ClassVar[dict[str, Any]] = {}
    """a user's suite may bring flag defaults of its own, which win over those rows"""
    task_keys: ClassVar[dict[str, Any]] = {}
    """each task by its name, as the user listed it: a task may be a number"""
    env_kwargs: ClassVar[dict[str, Any]] = {}
    """from --env-kwargs, for `gymnasium.make`"""
    uses_info_goal = True
    """whether a goal in the `info` of `reset` joins the observation"""
    uses_grid_features = True
    """whether MiniGrid's view becomes object features"""
    text_keys: Sequence[str] = ()
    """the entries of a task's own observation that are encoded text"""
    padded_indices: Sequence[Sequence[int]] = ()
    """if the tasks' own spaces differ, where each one's flat observation lies in `observation_space`"""
    task_action_spaces: Sequence[Any] = ()
    """each task's own action space, if those differ"""
    descriptions: ClassVar[dict[str, str]] = {}
    """a line for each task, which the graph method reads; a task that has none is described by its name"""
    deterministic = False
    """whether all episodes start alike and nothing is random, so that one scoring episode stands for all"""
    has_goals = False
    """whether `achieved`, `with_goal` and `reached` mean something, which hindsight needs"""
    exact_goals = False
    """whether `desired` and `goal_reward` do too, so that the policy agents can learn from other goals"""
    approximate_goals = False
    """whether instead `desired` is defined, and `reached` approximates a success that pays 1 and ends the episode"""
    replayable = True
    """whether a seed and the actions decide an episode, so that a resumed run can go on in mid-episode"""
    own_randomness = False
    """whether the environments keep away from the global generators, which then need no seed for each decision"""
    needs_own_process = False
    """whether the simulator has one world per process, so that each environment needs a worker of its own"""
    step_limit = 10_000
    """ends the episodes of an environment that has no `TimeLimit`, in which a policy could loop for ever"""
    steps_spent = 0
    """simulator steps per task that setting the suite up took"""
    demonstration_length = 0
    """agent steps of each environment's buffer that demonstrations fill before training"""
    num_cells = 1
    """`cells` returns numbers below this"""
    cell_weights: tuple[float, ...] = (1.0,)
    """the share in the novelty bonus of each of a state's cells"""

    def __init__(self, split: str = "train", raw: bool = False) -> None:
        super().__init__()
        self.tasks, self.raw = self.tasks_of(split), raw
        self.set_action_bounds(*get_action_bounds(self.action_space))

    def set_action_bounds(self, low: np.ndarray, high: np.ndarray, is_integer: np.ndarray) -> None:
        dtype = torch.int64 if self.discrete else torch.float32
        self.constant("action_low", low, dtype)
        self.constant("action_high", high, dtype)
        self.constant("is_integer", is_integer, torch.bool)

    def use_task_action_spaces(self, action_spaces: Sequence[Any]) -> None:
        """Gives each task its own bounds. `action_space` is then only the size and dtype of the padded action."""
        self.task_action_spaces = action_spaces
        bounds = [np.array(get_action_bounds(space)) for space in action_spaces]
        if not self.discrete:
            bounds = [np.pad(x, [(0, 0), (0, self.action_size - x.shape[1])]) for x in bounds]
        self.set_action_bounds(*np.stack(bounds, 1)[:, :, None])

    @classmethod
    def kinds_of(cls) -> tuple[str, ...]:
        return cls.kinds

    @classmethod
    def tasks_of(cls, split: str) -> tuple[str, ...]:
        return tuple(map(str, cls.train_tasks if split == "train" else cls.test_tasks))

    @classmethod
    def all_tasks(cls) -> tuple[str, ...]:
        """Those that `--tasks` can choose from."""
        return (*cls.tasks_of("train"), *cls.tasks_of("test"))

    @classmethod
    def with_tasks(cls, tasks: tuple[str, ...]) -> type[Self]:
        """This suite, with only these tasks in either split."""
        keys = {str(task): task for task in (*cls.train_tasks, *cls.test_tasks)}
        return type(cls.__name__, (cls,), {"train_tasks": tasks, "test_tasks": tasks, "task_keys": keys})

    def make(self, task: str, render_mode: str | None = None) -> gym.Env:
        """One environment. Its `info["success"]` or `info["is_success"]` says whether a step is a hit."""
        raise NotImplementedError

    def get_task_spaces(self, task: str) -> tuple[gym.Space, gym.Space]:
        """Returns the task's own numeric observation space and action space."""
        return self.observation_space, self.action_space

    def adapt_env(self, env: gym.Env, task: str) -> gym.Env:
        """Wraps an environment that has the task's own spaces, as `make` does."""
        return env

    def load_input_scaling(self, state: dict[str, Tensor]) -> None:
        """Takes over the `state_dict` of the suite that a transferred agent was trained on."""
        self.load_state_dict(state)

    def features(self, obs: Tensor) -> Tensor:
        """The input of all networks: float32 vectors, or uint8 images with the channels last."""
        raise NotImplementedError

    def cells(self, obs: Tensor) -> Tensor:
        """The cells whose visits the novelty bonus counts: int64 [tasks, n, len(cell_weights)].

        HER samples its goals in inverse proportion to the visits of the first.
        """
        raise NotImplementedError

    def portable_features(self) -> Tensor:
        """1 for each feature by which one task's behaviour carries over to another, and 0 for the rest."""
        return torch.ones(self.feature_shape)

    def achieved(self, obs: Tensor) -> Tensor:
        """The position that a goal is compared with."""
        return obs.new_zeros(*obs.shape[:2], 1, dtype=torch.float32)

    def desired(self, obs: Tensor) -> Tensor:
        raise NotImplementedError

    def goal_reward(self, achieved: Tensor, goal: Tensor, task: Tensor) -> tuple[Tensor, Tensor]:
        """The environment's own reward of one step under a goal, and whether that is a hit."""
        raise NotImplementedError

    def blank_substeps(self, n: int, action_repeat: int) -> Tensor:
        """Returns zeros in the shape of `encode_substeps`, or a scalar per transition without exact goals."""
        goal_size = self.achieved(self.blank_obs()).shape[-1]
        return torch.zeros(len(self.tasks), n, *([action_repeat, goal_size + 2] if self.exact_goals else []))

    def encode_substeps(self, step: Any, task: Tensor) -> Tensor:
        """Returns the achieved goal, the real goal's reward and a validity mask of each repeat in a `Step`."""
        if not self.exact_goals:
            return step.reward
        mask = torch.arange(step.substep_obs.shape[2], device=task.device) < step.step_count[..., None]
        obs = step.substep_obs.flatten(1, 2)
        goal_reward, _ = self.goal_reward(self.achieved(obs), self.desired(obs), task[:, :1].expand(obs.shape[:2]))
        columns = self.achieved(obs), goal_reward[..., None], mask.flatten(1)[..., None]
        return torch.cat(columns, -1).unflatten(1, mask.shape[1:])

    def relabel_reward(
        self, reward: Tensor, achieved: Tensor, substeps: Tensor, goal: Tensor, task: Tensor, success_terminates: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns an agent step's reward under `goal`, summed over its repeats, and whether any of them succeeds.

        The part of `reward` that does not depend on the goal is kept, in proportion to the repeats executed.
        """
        if self.approximate_goals:
            is_reached = self.reached(achieved, goal)
            return is_reached.float(), is_reached
        achieved, real_reward, mask = substeps[..., :-2], substeps[..., -2], substeps[..., -1]
        goals = goal[..., None, :].expand_as(achieved)
        goal_reward, is_success = self.goal_reward(achieved, goals, task[..., None].expand_as(mask))
        is_success = is_success & (mask > 0)
        terminates = is_success & success_terminates[..., None]
        executed = mask * (terminates.cumsum(-1) == terminates)
        other_reward = (reward - (mask * real_reward).sum(-1)) * executed.sum(-1) / mask.sum(-1)
        return (executed * goal_reward).sum(-1) + other_reward, is_success.any(-1)

    def forget_goals(self) -> None:
        """Treats a goal environment as any other."""

    def check_goals(self) -> None:
        """Refuses a goal environment whose `compute_reward` would mislead hindsight relabelling."""

    def get_notes(self) -> list[str]:
        """Returns the lines that a run prints about how its environments are hosted."""
        return []

    def after_forking(self) -> None:
        """Sets up what the learner's process needs and a worker must not inherit."""

    def close(self) -> None:
        """Releases what `after_forking` has set up."""

    def select_workers(self) -> AbstractContextManager:
        """Returns the context in which this suite's workers are started."""
        return nullcontext()

    def with_goal(self, features: Tensor, goal: Tensor) -> Tensor:
        """The features of the same states under another goal."""
        raise NotImplementedError

    def reached(self, achieved: Tensor, goal: Tensor) -> Tensor:
        """Whether a relabelled goal counts as hit."""
        raise NotImplementedError

    def plain_task(self) -> str:
        """A task whose features are those that a new task would have."""
        return self.tasks[0]

    def inspect(self, knowledge_reward: RewardFunction) -> tuple[dict[str, Any], dict[str, float]]:
        """Matplotlib figures and scores, by name, that show what a reward agent has learned."""
        return {}, {}

    def to_env(self, action: Tensor) -> Tensor:
        """From the scripts' actions, which lie in [-1, 1] or count from 0, to the environment's."""
        low, high = self.action_low, self.action_high
        if self.discrete:  # the extra actions of a task that has fewer repeat its first ones
            return low + action % (high - low + 1)
        action = action.reshape(*action.shape[:2], *self.action_space.shape or ())
        scaled = (high + low) / 2 + action * (high - low + self.is_integer) / 2  # each integer gets an equal share
        return torch.where(self.is_integer, scaled.round(), scaled).clamp(low, high)  # rounding may overshoot

    def from_env(self, action: Tensor) -> Tensor:
        """The inverse of `to_env`."""
        low, high = self.action_low, self.action_high
        if self.discrete:
            return (action - low) % (high - low + 1)
        scaled = (2 * action - high - low) / (high - low + self.is_integer).clamp(min=1e-30)
        return scaled.clamp(-1, 1).reshape(*action.shape[:2], -1)

    def constant(self, name: str, value: Any, dtype: torch.dtype = torch.float32) -> None:
        """Keeps a tensor that follows from the suite's definition, and so is not saved."""
        self.register_buffer(name, torch.as_tensor(value, dtype=dtype), persistent=False)

    def blank_obs(self, n: int = 1) -> Tensor:
        """Observations of zeros, from which to read shapes."""
        space = self.observation_space
        return torch.from_numpy(np.zeros((len(self.tasks), n, *space.shape), space.dtype))

    def blank_action(self, n: int = 1) -> Tensor:
        shape = len(self.tasks), n
        return torch.zeros(shape, dtype=torch.int64) if self.discrete else torch.zeros(*shape, self.action_size)

    @property
    def discrete(self) -> bool:
        return isinstance(self.action_space, gym.spaces.Discrete)

    @property
    def feature_shape(self) -> tuple[int, ...]:
        return tuple(self.features(self.blank_obs()).shape[2:])

    @property
    def action_size(self) -> int:
        """The number of continuous dimensions, or of discrete choices."""
        return gym.spaces.flatdim(self.action_space)
