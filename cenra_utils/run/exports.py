"""policy.pt2 and reward.pt2: programs that take the environment's own observations and need only torch."""

import copy
import io
import json
from pathlib import Path
from typing import Any

from cenra_envs import Suite
from cenra_utils import files

import torch
from torch import Tensor, nn


class Exported(nn.Module):
    """A float32 copy for the CPU of a network and its suite."""

    def __init__(self, suite: Suite, network: nn.Module) -> None:
        super().__init__()
        self.suite, self.network = copy.deepcopy(suite), copy.deepcopy(network)
        self.cpu().eval().requires_grad_(False)

    def write(self, path: Path, example: tuple, notes: Any, **options: Any) -> None:
        program, memory = torch.export.export(self, example, **options), io.BytesIO()
        torch.export.save(program, memory, extra_files={"cenra.json": json.dumps(notes)})
        files.write_bytes(path, memory.getvalue())  # on a full disk, torch's own writer aborts the process


class Policy(Exported):
    """Of an actor, which maps features [tasks, n, ...] to deterministic actions."""

    def act(self, obs: Tensor) -> Tensor:
        return self.network(self.suite.features(obs))

    def forward(self, obs: Tensor | list[Tensor]) -> Tensor | list[Tensor]:
        """From one observation of each task to one action of each: stacked, or in lists if their spaces differ."""
        suite = self.suite
        if isinstance(obs, Tensor):
            return suite.to_env(self.act(obs[:, None]))[:, 0]
        zeros = torch.zeros(suite.observation_space.shape)
        padded = [zeros.index_put([torch.tensor(at)], x) for x, at in zip(obs, suite.padded_indices, strict=True)]
        actions = suite.to_env(self.act(torch.stack(padded)[:, None]))[:, 0].unbind()
        if suite.discrete or not suite.task_action_spaces:
            return list(actions)
        return [action[: space.shape[0]] for action, space in zip(actions, suite.task_action_spaces, strict=True)]

    def export(self, path: Path) -> None:
        sizes = [len(indices) for indices in self.suite.padded_indices]
        example = [torch.zeros(size) for size in sizes] or self.suite.blank_obs()[:, 0].float()
        self.write(path, (example,), {"tasks": self.suite.tasks, "observation_sizes": sizes})


class Reward(Exported):
    """Of a reward agent, which maps features and actions [tasks, n, ...] to rewards."""

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        """From n observations and actions of an environment to their reward in each task, [tasks, n]."""
        obs, action = (x.expand(len(self.suite.tasks), *x.shape).contiguous() for x in (obs, action))
        return self.network(self.suite.features(obs), self.suite.from_env(action))

    def export(self, path: Path, weight: float, shared: bool) -> None:
        """`shared` says that one agent serves all tasks, so that it can serve a new one."""
        suite, rows = self.suite, {0: torch.export.Dim.DYNAMIC}
        example = suite.blank_obs(3)[0].float(), suite.to_env(suite.blank_action(3))[0]
        notes: dict[str, Any] = {
            "tasks": suite.tasks,
            "weight": weight,
            "observation_shape": suite.observation_space.shape,
        }
        notes |= {
            "text_keys": suite.text_keys,
            "padded_indices": suite.padded_indices,
            "action_size": suite.action_size,
        }
        serves_new_tasks = (shared or len(suite.tasks) == 1) and not suite.padded_indices
        notes["stands_for_new_tasks"] = suite.plain_task() if serves_new_tasks else None
        self.write(path, example, notes, dynamic_shapes=(rows, rows))
