"""MCAL: one SAC actor for all tasks, and twin critics for each.

After "Multi-Critic Actor Learning: Teaching RL Policies to Act with Style" (Mysore et al., ICLR 2022).
The backbone is sac_baseline.py. docs/baselines.md says where this departs from the authors' code.
"""

import functools
from dataclasses import dataclass

import sac_baseline
from cenra_baselines.shared_networks import SharedNetworkArgs, TaskConditionedMLP
from cenra_utils.run import command, parse
from sac_baseline import (
    MLP,
    Actors,
    Critics,
)


@dataclass
class Args(SharedNetworkArgs, sac_baseline.Args):
    """MCAL adds no flag of its own."""


class PolicyAgents(sac_baseline.PolicyAgents):
    """A task's batch trains only its own critics. The actor maximizes each task's critics on that task's batch."""

    def build_networks(self, tasks: int, features: int, actions: int) -> tuple[Actors, Critics]:
        actors = Actors(TaskConditionedMLP(tasks, features, 2 * actions, self.args))
        critics = Critics(MLP(tasks, features + actions, 1, self.args, twins=2))
        return actors, critics


train = functools.partial(sac_baseline.train, agents_class=PolicyAgents)


@command
def main() -> None:
    train(parse(Args))


if __name__ == "__main__":
    main()
