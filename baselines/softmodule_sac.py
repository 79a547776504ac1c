"""Soft Modularization: one network of modules for all tasks, routed by the task and the state.

After "Multi-Task Reinforcement Learning with Soft Modularization" (Yang et al., NeurIPS 2020).
The backbone is sac_baseline.py. docs/baselines.md says where this departs from the authors' code.
"""

import functools
from dataclasses import dataclass
from typing import Any

import sac_baseline
from cenra_baselines.shared_networks import SharedNetworkArgs
from cenra_utils.run import command, matmul_dtype, parse
from sac_baseline import (
    Actors,
    Critics,
    EnsembleHead,
    EnsembleLinear,
    Transitions,
    minimize,
    soft_update,
)

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn


@dataclass
class SoftModuleArgs(SharedNetworkArgs):
    module_layers: PositiveInt = 2
    """L: layers of modules; the authors' deep network has 4"""
    num_modules: PositiveInt = 2
    """n: modules in each layer; the deep network has 4"""
    module_size: PositiveInt = 64
    """units in each module and in the router, before the widening"""


@dataclass
class Args(SoftModuleArgs, sac_baseline.Args):
    """SAC's flags and Soft Modularization's."""


class SoftModular(nn.Module):
    """Layers of linear modules. Each module reads a mixture of the layer below, with weights from a router."""

    def __init__(self, tasks: int, inputs: int, outputs: int, args: Any, twins: int = 1) -> None:
        super().__init__()
        hidden = args.hidden_size * args.widening
        width = args.module_size * args.widening
        layers = args.module_layers
        self.n = n = args.num_modules
        self.twins = twins
        self.layer_norm = args.layer_norm
        self.dtype = matmul_dtype(args)
        linear = functools.partial(EnsembleLinear, 1, twins=twins)
        self.encoder = nn.ModuleList([linear(inputs, hidden), linear(hidden, hidden)])
        self.task_embedding = nn.Parameter(1 + torch.randn(twins, tasks, 1, hidden) / 2)
        self.router = nn.ModuleList([linear(hidden, width), linear(width, width)])
        self.recall = nn.ModuleList(linear(layer * n * n, width) for layer in range(1, layers))
        self.logits = nn.ModuleList(linear(width, n * n if layer < layers - 1 else n) for layer in range(layers))
        self.first_modules = linear(hidden, n * width)
        self.later_modules = nn.ModuleList(EnsembleLinear(1, width, width, twins * n) for _ in range(1, layers))
        self.head = EnsembleHead(1, width, outputs, twins)

    def activate(self, x: Tensor) -> Tensor:
        return F.relu(F.layer_norm(x, x.shape[-1:]) if self.layer_norm else x)

    def compute_routes(self, f: Tensor) -> list[Tensor]:
        """Returns each layer's routing probabilities, [twins, modules above, modules, tasks * batch]."""
        h = self.task_embedding.to(f.dtype)
        x = F.relu(f.view(*h.shape[:2], -1, f.shape[-1]) * h).flatten(1, 2)
        e = self.router[1](F.relu(self.router[0](x)))
        routes: list[Tensor] = []
        for layer, logits in enumerate(self.logits):
            x = self.recall[layer - 1](torch.cat(routes, 1).flatten(1, 2).mT) * e if routes else e
            routes.append(logits(F.relu(x)).mT.unflatten(1, (-1, self.n)).softmax(2))
        return routes

    def forward(self, x: Tensor) -> Tensor:  # [twins * tasks, batch, outputs]
        rows = x.reshape(self.twins, -1, x.shape[-1]).to(self.dtype if self.training else torch.float32)
        f = self.encoder[1](self.activate(self.encoder[0](rows)))
        outputs = self.first_modules(self.activate(f)).unflatten(2, (self.n, -1)).transpose(1, 2)
        for layer, route in enumerate(self.compute_routes(f)):  # outputs: [twins, modules, rows, width]
            mixed = self.activate((route[..., None] * outputs[:, None]).sum(2)).flatten(0, 1)
            if layer < len(self.later_modules):
                outputs = self.later_modules[layer](mixed).unflatten(0, (self.twins, self.n))
        return self.head(mixed.float()).view(*x.shape[:2], -1)


class PolicyAgents(sac_baseline.PolicyAgents):
    """The actor and each critic are a network of their own, with a router of their own."""

    def build_networks(self, tasks: int, features: int, actions: int) -> tuple[Actors, Critics]:
        actors = Actors(SoftModular(tasks, features, 2 * actions, self.args))
        critics = Critics(SoftModular(tasks, features + actions, 1, self.args, twins=2))
        return actors, critics

    def update(self, batch: Transitions, update_actors: bool, update_targets: bool) -> dict[str, Tensor]:
        alpha = self.log_alpha.detach().exp()
        weights = len(alpha) * torch.softmax(-self.log_alpha.detach()[:, 0], 0)  # in proportion to 1 / alpha
        critic_loss = self.critic_loss(batch, alpha)
        minimize((weights * critic_loss).sum(), self.critic_optimizer)
        if update_targets:
            soft_update(self.targets, self.critics, self.args.tau)
        metrics = {"losses/qf_loss": critic_loss.detach().mean() / 2, "loss_weight": weights}
        for _ in range(self.args.actor_updates if update_actors else 0):
            actor_loss, entropy = self.actor_loss(batch, alpha)
            minimize((weights * actor_loss).sum(), self.actor_optimizer)
            if self.args.autotune:
                minimize((self.log_alpha * (entropy - self.args.target_entropy)).sum(), self.alpha_optimizer)
            metrics |= {"losses/actor_loss": actor_loss.detach().mean(), "losses/alpha": alpha.mean()}
        return metrics


train = functools.partial(sac_baseline.train, agents_class=PolicyAgents)


@command
def main() -> None:
    train(parse(Args))


if __name__ == "__main__":
    main()
