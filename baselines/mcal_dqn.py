"""MCAL with discrete actions: one actor for all tasks, and a Q-network for each.

After "Multi-Critic Actor Learning" (Mysore et al., ICLR 2022). This discrete form is our adaptation.
The backbone is dqn_backbone.py. docs/baselines.md says where this departs from the authors' code.
"""

import functools
from dataclasses import dataclass

from cenra_baselines import dqn_backbone
from cenra_baselines.dqn_backbone import MLP, Encoder, QNetworks, Transitions, minimize, soft_update
from cenra_baselines.shared_networks import SharedNetworkArgs, TaskConditionedMLP
from cenra_utils.run import command, compiled_on_gpu, parse

from torch import Tensor, nn


@dataclass
class Args(SharedNetworkArgs, dqn_backbone.Args):
    """MCAL adds no flag of its own."""


class ActorCritics(QNetworks):
    """The shared actor chooses every action that is executed. It distills each task's own Q-network."""

    def __init__(self, tasks: int, feature_shape: tuple[int, ...], actions: int, args: Args) -> None:
        encoder = Encoder(tasks, feature_shape, args)
        super().__init__(encoder, MLP(tasks, encoder.size, actions, args))
        shared_encoder = Encoder(1, feature_shape, args, args.widening)
        self.logits = nn.Sequential(shared_encoder, TaskConditionedMLP(tasks, shared_encoder.size, actions, args))

    def forward(self, obs: Tensor) -> Tensor:
        return self.logits(obs).argmax(-1)


class PolicyAgents(dqn_backbone.PolicyAgents):
    """TD targets use the Q-network's own next action, because the actor's lags behind it."""

    def build_networks(self, tasks: int, feature_shape: tuple[int, ...], actions: int) -> QNetworks:
        return ActorCritics(tasks, feature_shape, actions, self.args)

    @compiled_on_gpu
    def actor_loss(self, obs: Tensor, greedy_action: Tensor) -> Tensor:  # [tasks]
        return -self.actors.logits(obs).log_softmax(-1).gather(2, greedy_action).mean((1, 2))

    def update(self, batch: Transitions, update_targets: bool) -> dict[str, Tensor]:
        loss, values = self.loss(batch)
        actor_loss = self.actor_loss(batch.obs, values.argmax(-1, keepdim=True))
        minimize((loss + actor_loss).sum(), self.optimizer)
        if update_targets:
            soft_update(self.targets, self.actors, self.args.tau)
        return {"losses/td_loss": loss.detach().mean(), "losses/actor_loss": actor_loss.detach().mean()}


train = functools.partial(dqn_backbone.train, agents_class=PolicyAgents)


@command
def main() -> None:
    train(parse(Args))


if __name__ == "__main__":
    main()
