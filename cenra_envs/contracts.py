"""Start-up checks of a user's environment, from a few steps. A violation is refused in one line with its cause."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

from cenra_envs.episodes import seed_global_generators
from cenra_envs.errors import Stop
from cenra_envs.goals import KEYS, get_reward_function

import gymnasium as gym
import numpy as np
from gymnasium.utils.env_checker import data_equivalence

PROBE_STEPS = 3  # in each episode that a check plays
GOAL_PROBE_EPISODES = 8
is_equal = functools.partial(data_equivalence, exact=True)


def iterate_layers(env: gym.Env) -> Iterator[gym.Env]:
    """Yields the wrappers from the outside in, and then the environment."""
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env
    yield env


def check_wrappers(env: gym.Env, task: str) -> None:
    """Running statistics would differ between the environments, in evaluation and after resuming."""
    for layer in iterate_layers(env):
        attributes = vars(layer).values() if isinstance(layer, gym.Wrapper) else ()
        has_statistics = any({"mean", "var", "update"} <= {*dir(value)} for value in attributes)
        if has_statistics and getattr(layer, "update_running_mean", True):
            raise Stop(
                f"{type(layer).__name__} in {task} keeps running statistics, which evaluation and a resumed run would "
                "not have; remove it, since the scripts scale their inputs, or give it fixed statistics"
            )


def check_return_values(env: gym.Env, task: str) -> None:
    """Gymnasium's passive checker only warns of these, and its own wrappers fail on them with other errors."""
    env = next(
        x for x in iterate_layers(env) if not isinstance(x, gym.wrappers.TimeLimit | gym.wrappers.OrderEnforcing)
    )
    seed_global_generators(0)
    result: Any = env.reset(seed=0)
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise Stop(f"reset of {task} must return (observation, info), not {describe_value(result)}")
    env.action_space.seed(0)
    result = env.step(env.action_space.sample())
    if not (isinstance(result, tuple) and len(result) == 5 and isinstance(result[4], dict)):
        expected = "(observation, reward, terminated, truncated, info)"
        raise Stop(f"step of {task} must return {expected}, not {describe_value(result)}")
    for name, value in zip(("reward", "terminated", "truncated"), result[1:4], strict=True):
        if value is None or np.ndim(value):
            raise Stop(f"step of {task} must return a scalar as {name}, not {describe_value(value)}")


def describe_value(value: Any) -> str:
    if isinstance(value, tuple):
        return f"a tuple ({', '.join(type(item).__name__ for item in value)})"
    return f"an array of shape {value.shape}" if isinstance(value, np.ndarray) else f"a {type(value).__name__}"


def play_episode(env: gym.Env, seed: int) -> Iterator[tuple]:
    """Yields the result of a seeded reset, and then those of up to PROBE_STEPS seeded random actions."""
    action_space = copy.deepcopy(env.action_space)
    action_space.seed(seed)
    seed_global_generators(seed)
    yield copy.deepcopy(env.reset(seed=seed))
    for step in range(PROBE_STEPS):
        seed_global_generators(seed + step)
        observation, *outcome, info = env.step(action_space.sample())
        yield copy.deepcopy(observation), *outcome, info
        if any(outcome[1:]):
            return


def shares_state(env: gym.Env, make_other: Callable[[], gym.Env]) -> bool:
    """Whether a second environment in the process changes the episodes of `env`. False if they are not repeatable."""
    expected = [result[0] for result in play_episode(env, seed=0)]
    try:
        other = make_other()
    except Exception:  # the simulator allows one instance in a process
        return True
    with other:
        other_episode = play_episode(other, seed=1)
        interleaved = []
        for result in play_episode(env, seed=0):
            interleaved.append(result[0])
            next(other_episode, None)
        repeated = [result[0] for result in play_episode(env, seed=0)] if not is_equal(expected, interleaved) else None
    return repeated is not None and is_equal(expected, repeated)


def check_goal_reward(env: gym.Env, task: str) -> None:
    """The reward of `step` must be that of `compute_reward`, plus a term that does not depend on the goal."""
    steps = [step for seed in range(GOAL_PROBE_EPISODES) for step in list(play_episode(env, seed))[1:]]
    achieved, desired = (np.array([np.ravel(step[0][key]) for step in steps]) for key in KEYS)
    pairs = np.concatenate([achieved, desired]), np.concatenate([desired, desired])
    goal_reward, best_reward = np.split(get_reward_function(env, task, *pairs)(*pairs).astype(float).ravel(), 2)
    reward = np.array([float(step[1]) for step in steps])
    flags = [step[4].get("success", step[4].get("is_success")) for step in steps]
    other_reward = reward - goal_reward
    is_dense = len(np.unique(goal_reward)) > 3 and np.ptp(other_reward) > 1e-4 * np.ptp(goal_reward)
    is_always_best = np.allclose(goal_reward, best_reward) and not np.allclose(achieved, desired)
    cause = ""
    if is_always_best and not any(flags) and not np.allclose(other_reward, 0):
        cause = "it counts every goal as reached"
    elif is_dense and abs(np.corrcoef(goal_reward, other_reward)[0, 1]) > 0.999:
        cause = "their difference is proportional to it"
    if cause:
        raise Stop(
            f"compute_reward of {task} disagrees with the reward of step: {cause}, as when a wrapper rescales the "
            "goals or the reward; give that wrapper a compute_reward, or train with --no-goal-keys"
        )
