"""PaCo: each task's SAC networks are its own mixture of a few shared parameter sets.

After "PaCo: Parameter-Compositional Multi-Task Reinforcement Learning" (Sun et al., NeurIPS 2022).
The backbone is sac_baseline.py. docs/baselines.md says where this departs from the authors' code.
"""

import functools
from dataclasses import dataclass
from typing import Any, ClassVar

import sac_baseline
from cenra_baselines.shared_networks import SharedNetworkArgs
from cenra_utils.run import command, parse
from sac_baseline import (
    MLP,
    Actors,
    Critics,
    Transitions,
    minimize,
    soft_update,
    where_rows,
)

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn


@dataclass
class PacoArgs(SharedNetworkArgs):
    parameter_sets: PositiveInt = 5
    """K: the shared sets of weights that the tasks mix"""
    loss_limit: PositiveFloat = 3000.0
    """a task whose loss exceeds this is masked out of the update, and gets a new mixture"""


@dataclass
class Args(PacoArgs, sac_baseline.Args):
    suites: ClassVar[dict[str, dict[str, Any]]] = sac_baseline.Args.suites | {"many-tasks": {"parameter_sets": 20}}


def normalize_mixtures(weights: Tensor) -> Tensor:
    return weights / weights.sum(-1, keepdim=True).clamp(min=1e-12)


def get_stable_mask(loss: Tensor, loss_limit: float) -> Tensor:
    """Returns the tasks that train the shared sets: those within `loss_limit`, or all if there is none."""
    is_stable = loss <= loss_limit
    return is_stable | ~is_stable.any()


class Composed(nn.Module):
    """Task i runs an MLP whose every parameter is the sum over k of w[i, k] times set k. The sets start equal."""

    def __init__(self, w: nn.Parameter, inputs: int, outputs: int, args: Any, twins: int = 1) -> None:
        super().__init__()
        self.w = w
        self.twins = twins
        self.sets = MLP(args.parameter_sets, inputs, outputs, args, twins=twins, widening=args.widening)

    def forward(self, x: Tensor) -> Tensor:  # [twins * tasks, batch, outputs]
        w = self.w.expand(self.twins, -1, -1)
        composed = {
            name: torch.bmm(w, sets.view(self.twins, w.shape[-1], -1)).view(-1, *sets.shape[1:])
            for name, sets in self.sets.named_parameters()
        }
        return torch.func.functional_call(self.sets, composed, x)

    @torch.no_grad()
    def reset_unstable(self, is_stable: Tensor) -> None:
        """Gives each unstable task a random convex mixture of the stable tasks' vectors."""
        shares = normalize_mixtures(torch.rand(len(self.w), len(self.w), device=self.w.device) * is_stable)
        self.w.copy_(where_rows(is_stable, self.w, shares @ self.w))


class PolicyAgents(sac_baseline.PolicyAgents):
    """The actor and the critics share the compositional vectors w, and both train them."""

    args: Args

    def build_networks(self, tasks: int, features: int, actions: int) -> tuple[Actors, Critics]:
        w = nn.Parameter(normalize_mixtures(torch.rand(tasks, self.args.parameter_sets)))
        actors = Actors(Composed(w, features, 2 * actions, self.args))
        critics = Critics(Composed(w, features + actions, 1, self.args, twins=2))
        return actors, critics

    def update(self, batch: Transitions, update_actors: bool, update_targets: bool) -> dict[str, Tensor]:
        alpha = self.log_alpha.detach().exp()
        critic_loss = self.critic_loss(batch, alpha)
        is_stable = get_stable_mask(critic_loss, self.args.loss_limit)
        minimize((is_stable * critic_loss).sum(), self.critic_optimizer)
        if update_targets:
            soft_update(self.targets, self.critics, self.args.tau)
        metrics = {"losses/qf_loss": critic_loss.detach().mean() / 2}
        for _ in range(self.args.actor_updates if update_actors else 0):
            actor_loss, entropy = self.actor_loss(batch, alpha)
            alpha_loss = (self.log_alpha * (entropy - self.args.target_entropy))[:, 0]
            is_stable = get_stable_mask(critic_loss + actor_loss + alpha_loss, self.args.loss_limit)
            minimize((is_stable * actor_loss).sum(), self.actor_optimizer)
            if self.args.autotune:
                minimize((is_stable * alpha_loss).sum(), self.alpha_optimizer)
                self.log_alpha.detach().clamp_(-10, 0)
            metrics |= {"losses/actor_loss": actor_loss.detach().mean(), "losses/alpha": alpha.mean()}
        self.actors.net.reset_unstable(is_stable)
        return metrics | {"losses/unstable_share": 1 - is_stable.float().mean()}


train = functools.partial(sac_baseline.train, agents_class=PolicyAgents)


@command
def main() -> None:
    train(parse(Args))


if __name__ == "__main__":
    main()
