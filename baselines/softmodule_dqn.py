"""Soft Modularization with discrete actions: one Q-network of modules, routed by the task and the state.

After "Multi-Task RL with Soft Modularization" (Yang et al., NeurIPS 2020). This discrete form is our adaptation.
The backbone is dqn_backbone.py. docs/baselines.md says where this departs from the authors' code.
"""

import functools
from dataclasses import dataclass

from cenra_baselines import dqn_backbone
from cenra_baselines.dqn_backbone import Encoder, QNetworks
from cenra_baselines.softmodule_sac import SoftModular, SoftModuleArgs
from cenra_utils.run import command, parse


@dataclass
class Args(SoftModuleArgs, dqn_backbone.Args):
    """DQN's flags and Soft Modularization's."""


class PolicyAgents(dqn_backbone.PolicyAgents):
    """DQN has no temperatures by which to weigh the tasks' losses, so their weights are equal."""

    def build_networks(self, tasks: int, feature_shape: tuple[int, ...], actions: int) -> QNetworks:
        encoder = Encoder(1, feature_shape, self.args, self.args.widening)
        return QNetworks(encoder, SoftModular(tasks, encoder.size, actions, self.args))


train = functools.partial(dqn_backbone.train, agents_class=PolicyAgents)


@command
def main() -> None:
    train(parse(Args))


if __name__ == "__main__":
    main()
