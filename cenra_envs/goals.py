"""Goal environments: dictionaries with `achieved_goal` and `desired_goal`, and a `compute_reward` between the two."""

import functools
import math
from collections.abc import Callable, Mapping
from contextlib import suppress

from cenra_envs.errors import Stop

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

KEYS = ("achieved_goal", "desired_goal")
LARGEST_GOAL = 256  # entries; a larger one is an image, and no position
NEARLY = 0.1  # a goal is hit where its reward falls short of the best by this share of a typical shortfall
EXAMPLES = 16  # of each task's resets, and of its random walk
STILL = 0.05  # an entry that varies by less than this share of a scale has not shown its own
CELL = 0.5  # the width of a novelty cell, in the goals' spread
GOAL_MARGIN = 2  # spreads beyond the goals and starts seen, from where a position is no useful HER goal
SHARPNESS = 4  # of the features that tell a near miss from a hit
Rewards = Callable[[np.ndarray, np.ndarray], np.ndarray]
REWARDS: dict[str, list[Rewards]] = {}  # for each suite in this process, its tasks' `compute_reward`
OPEN_ENVS: dict[str, list[gym.Env]] = {}  # and the environments behind those


def is_goal_env(env: gym.Env) -> bool:
    space = env.observation_space
    if not (isinstance(space, spaces.Dict) and {*KEYS} <= space.keys() and env.has_wrapper_attr("compute_reward")):
        return False
    achieved, desired = (space[key] for key in KEYS)
    vectors = all(isinstance(part, spaces.Box | spaces.MultiBinary) for part in (achieved, desired))
    return vectors and achieved.shape == desired.shape and spaces.flatdim(achieved) <= LARGEST_GOAL


def get_reward_function(env: gym.Env, task: str, achieved: np.ndarray, desired: np.ndarray) -> Rewards:
    """`compute_reward` on rows of flat goals: in one call, if on these rows that equals a call for each."""
    compute, space = env.get_wrapper_attr("compute_reward"), env.observation_space[KEYS[0]]  # type: ignore[index]

    def shaped(rows: np.ndarray) -> np.ndarray:
        return rows[:, : spaces.flatdim(space)].astype(space.dtype).reshape(len(rows), *space.shape)

    def one_by_one(achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        return np.array([compute(*pair, {}) for pair in zip(shaped(achieved), shaped(desired), strict=True)]).ravel()

    def at_once(achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        return np.asarray(compute(shaped(achieved), shaped(desired), {}))

    def in_batches_of_one(achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        return np.ravel([at_once(*pair) for pair in zip(achieved[:, None], desired[:, None], strict=True)])

    reference = one_by_one
    try:
        try:
            expected = one_by_one(achieved, desired)
        except IndexError, ValueError:  # it was written for batches
            reference = in_batches_of_one
            expected = reference(achieved, desired)
    except KeyError as error:
        raise Stop(
            f"compute_reward of {task} needs more than the two goals ({error!r}); --no-goal-keys trains without it"
        ) from error
    with suppress(Exception):  # it was written for one row
        np.testing.assert_allclose(at_once(achieved, desired).reshape(expected.shape), expected, rtol=1e-5)
        return at_once
    return reference


@functools.cache
def goal_reward_operator() -> Callable[..., Tensor]:
    """As one of torch's operators, the environments' own code can be called from inside a compiled update."""

    @torch.library.custom_op("cenra::goal_reward", mutates_args=())
    def goal_reward(achieved: Tensor, goal: Tensor, task: Tensor, suite: str) -> Tensor:
        rows, goals, tasks = (x.detach().cpu().numpy() for x in (achieved, goal, task))
        reward = np.empty(tasks.shape, np.float32)
        for number, compute in enumerate(REWARDS[suite]):
            if (own := tasks == number).any():
                reward[own] = compute(rows[own], goals[own]).ravel()
        return torch.from_numpy(reward).to(task.device)

    goal_reward.register_fake(lambda achieved, _goal, task, _suite: achieved.new_empty(task.shape))
    return torch.ops.cenra.goal_reward.default


class Goals(nn.Module):
    """Where the two goals lie in the flat observations, and what follows from them.

    `looks` are observations [tasks, n, entries]. `vector` gives the entries that networks see, and `scale` their scale.
    """

    def __init__(
        self,
        space: spaces.Dict,
        looks: list[Tensor],
        vector: Callable[[Tensor], Tensor],
        scale: Tensor,
        directions: int,
        tasks: Mapping[str, Callable[[], gym.Env]],
    ) -> None:
        super().__init__()
        ends = dict(zip(space, np.cumsum([spaces.flatdim(part) for part in space.values()]).tolist(), strict=True))
        self.size, self.name, self.tasks = spaces.flatdim(space[KEYS[0]]), ",".join(tasks), tasks
        self.spans = [slice(ends[key] - self.size, ends[key]) for key in KEYS]
        seen = torch.cat([each[:, :: max(1, each.shape[1] // EXAMPLES)] for each in looks], 1)
        both, desired = torch.cat([self.achieved(seen), self.desired(seen)], 1), self.desired(seen).repeat(1, 2, 1)
        self.examples, spread = (both.numpy(), desired.numpy()), both.std((0, 1))
        self.center = nn.Buffer(both.mean((0, 1)))
        self.scale = nn.Buffer(torch.where(spread > STILL * spread.max(), spread, spread.max() if spread.any() else 1))
        self.low = nn.Buffer(both.amin((0, 1)) - GOAL_MARGIN * self.scale, persistent=False)
        self.high = nn.Buffer(both.amax((0, 1)) + GOAL_MARGIN * self.scale, persistent=False)
        self.least_hit = nn.Buffer(torch.zeros(len(tasks)), persistent=False)

        marked = torch.zeros_like(seen[:1, :1])
        self.desired(marked).fill_(torch.nan)
        self.kept = nn.Buffer((~vector(marked)[0, 0].isnan()).nonzero()[:, 0], persistent=False)  # all but the goal
        # A random walk seldom touches an object, so it says nothing of its scale. The goal's is the better guess.
        walk = vector(looks[-1])
        deviation = (walk - walk.median(1, keepdim=True).values).abs().median(1).values
        still = (deviation[:, None] if scale.dim() > 1 else deviation.amax(0)) < STILL * scale
        still |= scale < STILL**2 * self.scale.min()
        self.state_scale = nn.Buffer(torch.where(still, scale.maximum(self.scale.mean()), scale))
        drawn = np.random.RandomState(1).randn(self.size, directions) / math.sqrt(self.size) / CELL
        self.projection = nn.Buffer(torch.from_numpy(drawn).float(), persistent=False)

    def connect(self) -> None:
        """Builds an environment of each task in this process, which must fork no worker after that."""
        REWARDS[self.name] = []
        for number, ((task, make), *pairs) in enumerate(zip(self.tasks.items(), *self.examples, strict=True)):
            env = make()
            OPEN_ENVS.setdefault(self.name, []).append(env)
            env.reset(seed=0)
            REWARDS[self.name].append(compute := get_reward_function(env, task, *pairs))
            typical, best = (half.mean() for half in np.split(compute(*pairs).astype(float).ravel(), 2))
            self.least_hit[number] = best - NEARLY * (best - typical)
        goal_reward_operator()

    def close(self) -> None:
        for env in OPEN_ENVS.pop(self.name, []):
            env.close()

    def achieved(self, obs: Tensor) -> Tensor:
        return obs[..., self.spans[0]]

    def desired(self, obs: Tensor) -> Tensor:
        return obs[..., self.spans[1]]

    def scaled(self, goal: Tensor) -> Tensor:
        return (goal - self.center) / self.scale

    def features(self, obs: Tensor, vector: Tensor, center: Tensor, raw: bool) -> Tensor:
        state = (vector if raw else torch.asinh((vector - center) / self.state_scale)).index_select(-1, self.kept)
        goal = self.desired(obs)
        return torch.cat([state, goal if raw else self.between(self.scaled(self.achieved(obs)), goal)], -1)

    def between(self, here: Tensor, goal: Tensor) -> Tensor:
        """Both goals, and the way from one to the other, plain and magnified."""
        way = self.scaled(goal) - here
        return torch.cat([here, here + way, way, torch.tanh(SHARPNESS * way)], -1)

    def with_goal(self, features: Tensor, goal: Tensor, raw: bool) -> Tensor:
        state, rest = features.tensor_split([len(self.kept)], -1)
        return torch.cat([state, goal if raw else self.between(rest[..., : self.size], goal)], -1)

    def places(self, obs: Tensor) -> Tensor:
        """On the novelty grids, which are over the achieved goal alone, and coarser where no goal lies."""
        return torch.asinh(self.scaled(self.achieved(obs)) / 2) * 2 @ self.projection

    def is_out_of_range(self, obs: Tensor) -> Tensor:
        """Whether the achieved goal is far from any goal, as when an object has fallen off the table."""
        return ((self.achieved(obs) < self.low) | (self.achieved(obs) > self.high)).any(-1)

    def reward(self, achieved: Tensor, goal: Tensor, task: Tensor) -> tuple[Tensor, Tensor]:
        reward = goal_reward_operator()(achieved, goal, task, self.name)
        return reward, reward >= self.least_hit.take(task)
