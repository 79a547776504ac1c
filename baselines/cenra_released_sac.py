"""CenRA with the reward agent of the authors' released code: SAC, whose action is the knowledge reward.

That code (github.com/mahaozhe/CenRA) does not follow the paper's Eq. 1 and 2. The rest is cenra_sac.py, and
`--preset paper` gives the authors' settings. docs/baselines.md says where this departs from their code.
"""

import copy
import math
from dataclasses import dataclass
from typing import Any, ClassVar

import cenra_sac
from cenra_envs import Suite
from cenra_sac import MLP, Batch, Experience, minimize, sample_tanh_gaussian, soft_update
from cenra_utils.flag_types import TableKey
from cenra_utils.run import command, parse

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

EMBEDDING_SIZE = 16  # of (s, a) in a critic, where the knowledge reward joins it
TARGET_ENTROPY = -1.0


@dataclass
class ReleasedArgs:
    reward_objective: TableKey = "released"
    """a key of REWARD_AGENTS"""
    reward_alpha_lr: PositiveFloat = 1e-4
    """the learning rate of the reward agent's temperature, which starts at 1"""


def get_presets(backbone_args: Any) -> dict[str, dict[str, Any]]:
    return {"paper": backbone_args.presets["paper"] | {"reward_objective": "released", "weight_window": 100}}


@dataclass
class Args(ReleasedArgs, cenra_sac.Args):
    presets: ClassVar[dict[str, dict[str, Any]]] = get_presets(cenra_sac.Args)


class Critic(nn.Module):
    """Q(s, a, knowledge reward), [agents, batch]."""

    def __init__(self, embedding: nn.Module, agents: int, args: Any) -> None:
        super().__init__()
        self.embedding = embedding
        self.net = MLP(agents, EMBEDDING_SIZE + 1, 1, args, depth=1)

    def forward(self, obs: Tensor, action: Tensor, knowledge: Tensor) -> Tensor:
        return self.net(torch.cat([self.embedding(obs, action), knowledge], -1))[..., 0]


class ReleasedRewardAgent(cenra_sac.RewardAgent):
    """Its twin critics learn from the environment's reward alone, at the knowledge reward that was stored."""

    network_class: Any = cenra_sac.RewardNetwork

    def __init__(self, agents: int, suite: Suite, args: Any) -> None:
        super().__init__(agents, suite, args, guided=False)
        self.actor = self.network_class(agents, 2, suite, args)
        embeddings = [self.network_class(agents, EMBEDDING_SIZE, suite, args) for _ in range(2)]
        self.critics = nn.ModuleList(Critic(embedding, agents, args) for embedding in embeddings)
        self.targets = copy.deepcopy(self.critics)
        self.log_alpha = nn.Parameter(torch.zeros(agents, 1))
        self.actor_optimizer = torch.optim.Adam(self.actor.parameters(), args.reward_actor_lr, fused=True)
        self.optimizer = torch.optim.Adam(self.critics.parameters(), args.reward_lr, fused=True)
        self.alpha_optimizer = torch.optim.Adam([self.log_alpha], args.reward_alpha_lr, fused=True)
        # One for each index of the replay buffer. Those of the warm-up stay random, as the authors' are.
        transition_count = min(args.buffer_size, math.ceil(args.total_timesteps / args.action_repeat))
        size = len(suite.tasks) * (transition_count + args.num_envs * (1 + suite.demonstration_length))
        self.stored_knowledge = nn.Buffer(torch.rand(size) * 2 - 1)
        self.register_load_state_dict_pre_hook(ReleasedRewardAgent.resize_saved_knowledge)

    def resize_saved_knowledge(self, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        """An extended or transferred run has another buffer size."""
        name, own = f"{prefix}stored_knowledge", self.stored_knowledge
        if name in state:
            state[name] = torch.cat([state[name][: len(own)].to(own.device), own[len(state[name]) :]])

    def reward(self, obs: Tensor, action: Tensor) -> Tensor:
        output = self.actor(obs, action)
        return (sample_tanh_gaussian(output)[0] if self.training else torch.tanh(output))[..., 0]

    @torch.no_grad()
    def store_latest_knowledge(self, replay: Any) -> None:
        env = torch.arange(self.args.num_envs, device=replay.tasks.device)
        index = replay.get_index(replay.storage.written - 1, replay.tasks[:, :1], env)
        latest = replay.get_batch(index)
        self.stored_knowledge[index] = self.reward(latest.obs, latest.action)

    def critic_loss(self, batch: Batch, knowledge: Tensor, alpha: Tensor) -> Tensor:
        with torch.no_grad():
            next_knowledge, log_prob = sample_tanh_gaussian(self.actor(batch.next_obs, batch.next_action))
            next_value = torch.minimum(*(q(batch.next_obs, batch.next_action, next_knowledge) for q in self.targets))
            target = batch.reward + self.args.reward_gamma * (1 - batch.terminated) * (next_value - alpha * log_prob)
        errors = torch.stack([q(batch.obs, batch.action, knowledge[..., None]) - target for q in self.critics])
        return (errors**2).mean(-1).sum()

    def update(self, task: Tensor, experience: Experience, train_actor: bool, source: Any) -> dict[str, Any]:
        self.store_latest_knowledge(experience.replay)
        index = experience.replay.sample_indices(task)
        batch = experience.replay.get_batch(index)
        alpha = self.log_alpha.detach().exp()
        loss = self.critic_loss(batch, self.stored_knowledge.take(index), alpha)
        minimize(loss, self.optimizer)
        soft_update(self.targets, self.critics, self.args.reward_tau)
        for _ in range(self.args.reward_policy_frequency if train_actor else 0):
            knowledge, log_prob = sample_tanh_gaussian(self.actor(batch.obs, batch.action))
            value = torch.minimum(*(q(batch.obs, batch.action, knowledge) for q in self.critics))
            minimize((alpha * log_prob - value).mean(-1).sum(), self.actor_optimizer)
            entropy = -log_prob.detach().mean(-1, keepdim=True)
            minimize((self.log_alpha * (entropy - TARGET_ENTROPY)).sum(), self.alpha_optimizer)
        return {"losses/reward_critic_loss": loss.detach() / len(task), "losses/reward_alpha": alpha.mean()}


cenra_sac.REWARD_AGENTS["released"] = ReleasedRewardAgent
train = cenra_sac.train


@command
def main() -> None:
    train(parse(Args))


if __name__ == "__main__":
    main()
