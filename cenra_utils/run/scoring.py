"""Scoring the deterministic policy, in mid-run and at the end."""

import itertools
import math
import statistics
from collections.abc import Callable
from typing import Any

from cenra_envs import VectorEnvs
from cenra_envs.episodes import SUCCESS_RULES, Plan
from cenra_envs.vector import SCORING_ENVS
from cenra_utils.run.exports import Policy

import numpy as np

Scores = dict[str, Any]


def for_scoring(envs: VectorEnvs, seed: int, stream: int, episodes: int, action_repeat: int) -> VectorEnvs:
    """Environments with full-length episodes and seeds that training never draws."""
    slots = 1 if envs.suite.deterministic else min(episodes, SCORING_ENVS)
    return envs.for_scoring(Plan(seed, slots, action_repeat, None, stream))


def score(policy: Policy, envs: VectorEnvs, episodes: int, going_on: Callable[[], bool] = lambda: True) -> Scores:
    """The part of a result that holds the scores, or nothing if it was told not to go on.

    Every environment owes a fixed number of episodes. Taking the first to finish would favour the short ones.
    """
    episodes, slots, tasks = 1 if envs.suite.deterministic else episodes, envs.plan.num_envs, envs.suite.tasks
    owed = np.tile([math.ceil((episodes - slot) / slots) for slot in range(slots)], (len(tasks), 1))
    totals = np.zeros((3, len(tasks)))
    while owed.any():
        if not going_on():
            return {}
        envs.send(policy.suite.to_env(policy.act(envs.obs)), active=owed > 0)
        outcome = envs.wait()
        ended = (outcome.done > 0) & (owed > 0)
        totals += np.where(ended, [outcome.episode_return, outcome.passed, outcome.episode_length], 0).sum(-1)
        owed -= ended
    returns, successes, lengths = (totals / episodes).tolist()
    rules = [SUCCESS_RULES[rule] for rule in envs.rules]
    return {
        "mean_return": statistics.fmean(returns),
        "mean_success": statistics.fmean(itertools.compress(successes, rules)) if any(rules) else None,
        "mean_length": statistics.fmean(lengths),
        "tasks": {
            task: {"return": value, "success": success if rule else None}
            for task, value, success, rule in zip(tasks, returns, successes, rules, strict=True)
        },
        "success_rules": dict(zip(tasks, rules, strict=True)),
    }


def as_metrics(scores: Scores) -> dict[str, float]:
    line = {"eval/episodic_return": scores["mean_return"], "eval/success": scores["mean_success"]}
    line |= {f"eval/{name}/{task}": x for task, own in scores["tasks"].items() for name, x in own.items()}
    return {name: value for name, value in line.items() if value is not None}
