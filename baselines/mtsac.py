"""Multi-task SAC: one actor and one pair of critics for all tasks, with a one-hot task code in their input.

After "Meta-World: A Benchmark and Evaluation for Multi-Task and Meta Reinforcement Learning" (Yu et al., CoRL 2019).
The backbone is sac_baseline.py, which gives each task its own temperature.
"""

import functools
from dataclasses import dataclass

import sac_baseline
from cenra_baselines.shared_networks import SharedNetworkArgs, TaskConditionedMLP
from cenra_utils.run import command, parse
from sac_baseline import Actors, Critics


@dataclass
class Args(SharedNetworkArgs, sac_baseline.Args):
    """Multi-task SAC adds no flag of its own."""


class PolicyAgents(sac_baseline.PolicyAgents):
    def build_networks(self, tasks: int, features: int, actions: int) -> tuple[Actors, Critics]:
        actors = Actors(TaskConditionedMLP(tasks, features, 2 * actions, self.args))
        critics = Critics(TaskConditionedMLP(tasks, features + actions, 1, self.args, twins=2))
        return actors, critics


train = functools.partial(sac_baseline.train, agents_class=PolicyAgents)


@command
def main() -> None:
    train(parse(Args))


if __name__ == "__main__":
    main()
