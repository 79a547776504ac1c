"""PaCo with discrete actions: each task's Q-network is its own mixture of a few shared parameter sets.

After "Parameter-Compositional Multi-Task RL" (Sun et al., NeurIPS 2022). This discrete form is our adaptation.
The backbone is dqn_backbone.py. docs/baselines.md says where this departs from the authors' code.
"""

import functools
from dataclasses import dataclass

from cenra_baselines import dqn_backbone
from cenra_baselines.dqn_backbone import Encoder, QNetworks, Transitions, minimize, soft_update
from cenra_baselines.paco_sac import Composed, PacoArgs, get_stable_mask, normalize_mixtures
from cenra_utils.run import command, parse

import torch
from torch import Tensor, nn


@dataclass
class Args(PacoArgs, dqn_backbone.Args):
    """DQN's flags and PaCo's."""


class PolicyAgents(dqn_backbone.PolicyAgents):
    """The mixed layers follow one image encoder, which all tasks share."""

    def build_networks(self, tasks: int, feature_shape: tuple[int, ...], actions: int) -> QNetworks:
        encoder = Encoder(1, feature_shape, self.args, self.args.widening)
        w = nn.Parameter(normalize_mixtures(torch.rand(tasks, self.args.parameter_sets)))
        return QNetworks(encoder, Composed(w, encoder.size, actions, self.args))

    def update(self, batch: Transitions, update_targets: bool) -> dict[str, Tensor]:
        loss, _ = self.loss(batch)
        is_stable = get_stable_mask(loss, self.args.loss_limit)
        minimize((is_stable * loss).sum(), self.optimizer)
        if update_targets:
            soft_update(self.targets, self.actors, self.args.tau)
        self.actors.net.reset_unstable(is_stable)
        return {"losses/td_loss": loss.detach().mean(), "losses/unstable_share": 1 - is_stable.float().mean()}


train = functools.partial(dqn_backbone.train, agents_class=PolicyAgents)


@command
def main() -> None:
    train(parse(Args))


if __name__ == "__main__":
    main()
