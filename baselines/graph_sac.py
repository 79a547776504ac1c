"""Graph-convolution SAC: tasks are nodes, linked by how alike a language model finds their descriptions.

After "Multi-Task Reinforcement Learning using Graph CNNs" (the Graph-with-CARE project).
The backbone is sac_baseline.py. docs/baselines.md says where this departs from the authors' code.
"""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

import sac_baseline
from cenra_baselines.shared_networks import SharedNetworkArgs
from cenra_envs import Suite
from cenra_utils.flag_types import Fraction
from cenra_utils.run import Run, command, parse
from cenra_utils.run.descriptions import Descriptions
from sac_baseline import MLP, Actors, Critics, EnsembleLinear

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

CONTEXT_SIZE = 50  # of an encoded description


@dataclass
class GraphArgs(SharedNetworkArgs):
    language_model: str = "sentence-transformers/all-MiniLM-L6-v2"
    """embeds the descriptions: a name on the Hugging Face hub, or a directory"""
    descriptions: list[str] = field(default_factory=list)
    """one for each task, in their order; if none, the suite's"""
    adjacency: Literal["soft", "hard", "identity"] = "soft"
    """edges are the descriptions' cosine similarity, are 0 or 1, or are absent"""
    adjacency_threshold: Fraction = 0.5
    """the similarity from which a hard edge exists"""
    encoding_size: PositiveInt = 128
    """units that encode the state, before the widening"""
    graph_layers: PositiveInt = 1
    """relation kernels; each one more also updates the other tasks' nodes, at several times the cost"""
    attention_heads: PositiveInt = 4
    """in each relation kernel, before the widening"""
    head_size: PositiveInt = 8
    """units in each attention head; a node is as wide as all heads"""


@dataclass
class Args(GraphArgs, sac_baseline.Args):
    encode_action: bool = True
    """the critics encode the action with the state; otherwise it is a few among hundreds of the readout's inputs"""


def center_embeddings(embeddings: Tensor) -> Tensor:
    """Returns unit vectors from the tasks' mean. Uncentered, all descriptions are almost parallel."""
    return F.normalize(embeddings - embeddings.mean(0), dim=-1, eps=1e-4)


def compute_adjacency(embeddings: Tensor, args: Any) -> Tensor:  # [tasks, tasks]
    similarity = (center_embeddings(embeddings) @ center_embeddings(embeddings).T).clamp(0, 1)
    edges = {"soft": similarity, "hard": (similarity >= args.adjacency_threshold).float(), "identity": 0 * similarity}
    return edges[args.adjacency].fill_diagonal_(1)


class Embedder(nn.Module):
    """Two layers, normalized like the backbone's, so that their output has the scale of a critic's action."""

    def __init__(self, inputs: int, width: int, args: Any, twins: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList([EnsembleLinear(1, inputs, width, twins), EnsembleLinear(1, width, width, twins)])
        self.layer_norm = args.layer_norm

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x)
            x = F.relu(F.layer_norm(x, x.shape[-1:]) if self.layer_norm else x)
        return x


def project_nodes(layer: EnsembleLinear, nodes: Tensor) -> Tensor:
    """Applies a layer to nodes [twins, n, width, rows]."""
    weight, bias = (part.to(nodes.dtype).mT.repeat_interleave(nodes.shape[1], 0) for part in (layer.weight, layer.bias))
    return torch.baddbmm(bias, weight, nodes.flatten(0, 1)).view_as(nodes)


class RelationKernel(nn.Module):
    """Multi-head attention along the graph's edges, within each row. Nodes are [twins, nodes, width, rows].

    With the rows last, each sum is vectorized over them. torch's attention would loop over the rows.
    """

    def __init__(self, args: Any, twins: int) -> None:
        super().__init__()
        self.heads = args.attention_heads * args.widening
        self.head_size = args.head_size
        width = self.heads * self.head_size
        self.query, self.key, self.value, self.merge = (EnsembleLinear(1, width, width, twins) for _ in range(4))

    def forward(self, query_nodes: Tensor, nodes: Tensor, log_adjacency: Tensor) -> Tensor:
        """The m query nodes attend to all n nodes, along edges [m, n, rows]."""
        heads = self.heads, self.head_size
        query = project_nodes(self.query, query_nodes).unflatten(2, heads)[:, :, None] / math.sqrt(self.head_size)
        key = project_nodes(self.key, nodes).unflatten(2, heads)[:, None]
        value = project_nodes(self.value, nodes).unflatten(2, heads)[:, None]
        attention = ((query * key).sum(4) + log_adjacency[:, :, None]).softmax(2)  # [twins, m, n, heads, rows]
        return F.relu(project_nodes(self.merge, (attention[..., None, :] * value).sum(2).flatten(2, 3)))


class GraphNetwork(nn.Module):
    """Node j of a row is that row's state under task j's description. The output is read at the row's own task."""

    def __init__(self, embeddings: Tensor, features: int, actions: int, outputs: int, args: Any, twins: int) -> None:
        super().__init__()
        self.twins = twins
        self.features = features
        self.encoded_size = features + actions if actions and args.encode_action else features
        width = args.attention_heads * args.widening * args.head_size
        encoding = args.encoding_size * args.widening
        self.embeddings = nn.Buffer(center_embeddings(embeddings) * math.sqrt(embeddings.shape[1]))
        self.log_adjacency = nn.Buffer(compute_adjacency(embeddings, args).log())
        self.observation_encoder = Embedder(self.encoded_size, encoding, args, twins)
        self.context_encoder = Embedder(embeddings.shape[1], CONTEXT_SIZE, args, twins)
        self.from_state = EnsembleLinear(1, encoding, width, twins)
        self.from_context = EnsembleLinear(1, CONTEXT_SIZE, width, twins)
        self.kernels = nn.ModuleList(RelationKernel(args, twins) for _ in range(args.graph_layers))
        readout_size = encoding + CONTEXT_SIZE + actions + args.graph_layers * width
        self.readout = MLP(1, readout_size, outputs, args, twins=twins, widening=args.widening)

    def forward(self, x: Tensor) -> Tensor:  # [twins * tasks, batch, outputs]; a critic's x ends with the action
        batch_size = x.shape[1]
        rows = x.reshape(self.twins, -1, x.shape[-1]).to(self.readout.dtype if self.training else torch.float32)
        state = self.observation_encoder(rows[..., : self.encoded_size])
        action = rows[..., self.features :]
        contexts = self.context_encoder(self.embeddings.to(rows.dtype).expand(self.twins, -1, -1))
        edges = self.log_adjacency.to(rows.dtype)
        node_state = self.from_state(state).mT.contiguous()[:, None]
        nodes = F.relu(node_state + self.from_context(contexts)[..., None])  # [twins, tasks, width, rows]
        own_node = F.relu(node_state + self.from_context(contexts).mT.repeat_interleave(batch_size, 2)[:, None])
        readout_inputs = [state, contexts.repeat_interleave(batch_size, 1), action]
        for layer, kernel in enumerate(self.kernels, 1):
            own_node = kernel(own_node, nodes, edges.T.repeat_interleave(batch_size, 1)[None])
            readout_inputs.append(own_node[:, 0].mT)
            if layer < len(self.kernels):  # after the last layer, nothing reads the other nodes
                nodes = kernel(nodes, nodes, edges[..., None])
        return self.readout(torch.cat(readout_inputs, -1)).view(*x.shape[:2], -1)


class PolicyAgents(sac_baseline.PolicyAgents):
    """The actor and each critic are a graph network of their own. The descriptions' embeddings stay frozen."""

    def __init__(self, suite: Suite, args: Args, embeddings: Tensor) -> None:
        self.embeddings = embeddings
        super().__init__(suite, args)

    def build_networks(self, tasks: int, features: int, actions: int) -> tuple[Actors, Critics]:
        actors = Actors(GraphNetwork(self.embeddings, features, 0, 2 * actions, self.args, twins=1))
        critics = Critics(GraphNetwork(self.embeddings, features, actions, 1, self.args, twins=2))
        return actors, critics


def embed_tasks(run: Run, args: Any) -> Tensor:
    """Returns the descriptions' embeddings, which the run directory keeps together with their graph."""
    descriptions = Descriptions(run, args.descriptions, args.language_model)
    run.start_callbacks.append(lambda: descriptions.save(compute_adjacency(descriptions.embeddings, args)))
    return descriptions.embeddings


def train(args: Args, run_class: type[Run] = Run) -> dict[str, Any]:
    with run_class(args, PolicyAgents.discrete) as run:
        return run.result or sac_baseline.train_agents(run, args, PolicyAgents(run.suite, args, embed_tasks(run, args)))


@command
def main() -> None:
    train(parse(Args))


if __name__ == "__main__":
    main()
