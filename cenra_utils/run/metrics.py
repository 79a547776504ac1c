"""From what a script and the environments have measured to one line of metrics.jsonl."""

import math
from collections.abc import Sequence
from typing import Any

from cenra_envs import VectorEnvs

import numpy as np
import torch

HISTOGRAM_BINS = 32


def number(value: Any) -> float | None:
    """JSON has no NaN."""
    return float(value) if math.isfinite(value) else None


def as_array(value: Any) -> np.ndarray:
    return value.detach().cpu().double().numpy() if isinstance(value, torch.Tensor) else np.asarray(value, float)


def script_metrics(metrics: dict[str, Any], tasks: Sequence[str]) -> dict[str, Any]:
    """One number stays one, a vector with one for each task gets their names, and any more become a histogram."""
    line: dict[str, Any] = {}
    for name, value in metrics.items():
        if value is None or isinstance(value, dict | str):  # from a checkpoint, or a note
            line[name] = value
        elif hasattr(value, "bins"):  # wandb.Histogram
            line[name] = {"counts": list(value.histogram), "edges": list(value.bins)}
        elif (values := as_array(value)).shape[:1] == (len(tasks),) == (values.size,):
            line |= {f"{name}/{task}": number(x) for task, x in zip(tasks, values.flat, strict=True)}
        elif values.size == 1:
            line[name] = number(values.item())
        else:
            counts, edges = np.histogram(values[np.isfinite(values)], HISTOGRAM_BINS)
            line[name] = {"counts": counts.tolist(), "edges": edges.tolist()}
    return line


def overflowed(metrics: dict[str, Any]) -> list[str]:
    """The losses that are infinite. One that is NaN and is minimized shows in the parameters."""
    losses = {name: x for name, x in metrics.items() if name.startswith("losses/") and isinstance(x, torch.Tensor)}
    return [name for name, value in losses.items() if value.isinf().any()]


def episode_metrics(envs: VectorEnvs) -> dict[str, float]:
    """Means over each task's recent episodes. A task has no return before it ends one, and no success without a flag.

    An environment that is still in its first episode counts as no success. Successes end early, so otherwise one lucky
    episode would show as a success rate of 1 until the first time limit.
    """
    metrics, successes, means = {}, [], []
    pending = envs.in_first_episode.sum(1).tolist()
    for task, episodes, waiting, rule in zip(envs.suite.tasks, envs.recent, pending, envs.rules, strict=True):
        if rule:
            successes.append(sum(success for _, success, _ in episodes) / max(1, len(episodes) + waiting))
            metrics[f"success/{task}"] = successes[-1]
        if episodes:
            means.append(np.mean(episodes, 0).tolist())
            metrics[f"return/{task}"] = means[-1][0]
    if len(means) == envs.num_tasks:
        metrics["charts/episodic_return"], _, metrics["charts/episodic_length"] = np.mean(means, 0).tolist()
    return ({"charts/success": sum(successes) / len(successes)} if envs.rules.any() else {}) | metrics
