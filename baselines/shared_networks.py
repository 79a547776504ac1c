"""What the methods with a shared network have in common: a flag, and a task-conditioned MLP."""

from dataclasses import dataclass
from typing import Any

from sac_baseline import MLP

import torch
from pydantic import PositiveInt
from torch import Tensor, nn


@dataclass
class SharedNetworkArgs:
    widening: PositiveInt = 2
    """a network that all tasks share is this many times as wide as one that serves a single task"""


class TaskConditionedMLP(nn.Module):
    """One network for each twin, which reads the task's one-hot code beside its input."""

    def __init__(self, tasks: int, inputs: int, outputs: int, args: Any, twins: int = 1) -> None:
        super().__init__()
        self.twins = twins
        self.net = MLP(1, inputs + tasks, outputs, args, twins=twins, widening=args.widening)
        self.codes = nn.Buffer(torch.eye(tasks).repeat(twins, 1)[:, None], persistent=False)

    def forward(self, x: Tensor) -> Tensor:  # [twins * tasks, batch, outputs]
        coded = torch.cat([x, self.codes.expand(-1, x.shape[1], -1)], -1)
        return self.net(coded.view(self.twins, -1, coded.shape[-1])).view(*x.shape[:2], -1)
