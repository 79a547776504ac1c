"""`cenra_sac.py --preset paper` on ML10 against a plain loop over separate agents with the same networks.

The loop is spared the simulators, the buffers and the weights, which our figure includes.
"""

import copy
import itertools
import tempfile
from pathlib import Path

from cenra_sac import minimize, sample_tanh_gaussian, soft_update

import torch
from floors import seconds
from speed import Case, measure
from torch import Tensor, nn

TASKS, OBS, ACTIONS, BATCH = 10, 39, 4, 256
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def mlp(inputs: int, outputs: int, depth: int = 2) -> nn.Module:
    hidden = [(nn.Linear(a, b), nn.ReLU()) for a, b in itertools.pairwise([inputs] + [256] * depth)]
    return nn.Sequential(*itertools.chain(*hidden), nn.Linear(256, outputs)).to(DEVICE)


def adam(module: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.Adam(module.parameters(), fused=True)


def rows(width: int) -> Tensor:
    return torch.rand(BATCH, width, device=DEVICE)


class Agent:
    def __init__(self) -> None:
        self.actor, self.critics = mlp(OBS, 2 * ACTIONS), nn.ModuleList(mlp(OBS + ACTIONS, 1) for _ in range(2))
        self.targets = copy.deepcopy(self.critics)
        self.actor_adam, self.critic_adam = adam(self.actor), adam(self.critics)

    def value(self, critics: nn.ModuleList, obs: Tensor) -> Tensor:
        action, log_prob = sample_tanh_gaussian(self.actor(obs))
        return torch.minimum(*(critic(torch.cat([obs, action], -1)) for critic in critics)) - log_prob[:, None]

    def update(self, reward_actor: nn.Module, train_actor: bool) -> None:
        pair = rows(OBS + ACTIONS)
        with torch.no_grad():
            target = 0.5 * sample_tanh_gaussian(reward_actor(pair))[0] + 0.99 * self.value(self.targets, rows(OBS))
        minimize(
            torch.stack([(critic(pair) - target).square().mean() for critic in self.critics]).sum(), self.critic_adam
        )
        soft_update(self.targets, self.critics, 0.005)
        for _ in range(2 * train_actor):
            minimize(-self.value(self.critics, pair[:, :OBS]).mean(), self.actor_adam)


def loop_rate() -> float:
    agents, actor, critic = [Agent() for _ in range(TASKS)], mlp(OBS + ACTIONS, 2, 3), mlp(OBS + ACTIONS, 1, 3)
    target, actor_adam, critic_adam = copy.deepcopy(critic).requires_grad_(False), adam(actor), adam(critic)

    def two_iterations() -> None:
        for train_actors in (True, False):
            for agent in agents:
                agent.update(actor, train_actors)
            pair = rows(OBS + ACTIONS)
            delta = 0.99 * target(rows(OBS + ACTIONS)) - critic(pair)
            minimize(delta.square().mean(), critic_adam)
            soft_update(target, critic, 0.005)
            if train_actors:
                minimize(-(sample_tanh_gaussian(actor(pair), False)[1] * delta.detach()[:, 0]).mean(), actor_adam)
        delta.sum().item()

    return 2 / seconds(two_iterations, repeats=40)


if __name__ == "__main__":
    plain = loop_rate()
    print(f"plain loop in float32: {plain:.1f} iterations a second")
    for flags in ("--preset paper", "--preset paper --bfloat16"):
        with tempfile.TemporaryDirectory() as folder:
            row = measure(Case("cenra_sac", "ml10-sparse", 400, flags), 20 if DEVICE == "cuda" else 1, Path(folder))
        ours = float(row[2].split()[0].replace(",", "")) / TASKS
        print(f"{flags}: {ours:.1f} iterations a second, {ours / plain:.2f} times the loop")
