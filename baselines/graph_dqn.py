"""Graph-convolution DQN: tasks are nodes, linked by how alike a language model finds their descriptions.

After "Multi-Task RL using Graph CNNs" (the Graph-with-CARE project). This discrete form is our adaptation.
The backbone is dqn_backbone.py. docs/baselines.md says where this departs from the authors' code.
"""

from dataclasses import dataclass
from typing import Any

from cenra_baselines import dqn_backbone
from cenra_baselines.dqn_backbone import Encoder, QNetworks
from cenra_baselines.graph_sac import GraphArgs, GraphNetwork, embed_tasks
from cenra_envs import Suite
from cenra_utils.run import Run, command, parse

from torch import Tensor


@dataclass
class Args(GraphArgs, dqn_backbone.Args):
    """DQN's flags and the graph method's."""


class PolicyAgents(dqn_backbone.PolicyAgents):
    """The Q-network is a graph network. The descriptions' embeddings stay frozen."""

    def __init__(self, suite: Suite, args: Args, embeddings: Tensor) -> None:
        self.embeddings = embeddings
        super().__init__(suite, args)

    def build_networks(self, tasks: int, feature_shape: tuple[int, ...], actions: int) -> QNetworks:
        encoder = Encoder(1, feature_shape, self.args, self.args.widening)
        return QNetworks(encoder, GraphNetwork(self.embeddings, encoder.size, 0, actions, self.args, twins=1))


def train(args: Args, run_class: type[Run] = Run) -> dict[str, Any]:
    with run_class(args, PolicyAgents.discrete) as run:
        return run.result or dqn_backbone.train_agents(run, args, PolicyAgents(run.suite, args, embed_tasks(run, args)))


@command
def main() -> None:
    train(parse(Args))


if __name__ == "__main__":
    main()
