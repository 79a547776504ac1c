"""PiCor: SAC on one task at a time, then a correction that weighs what those turns did to all tasks.

After "PiCor: Multi-Task Deep Reinforcement Learning with Policy Correction" (Bai et al., AAAI 2023).
The backbone is sac_baseline.py. docs/baselines.md says where this departs from the authors' code.
"""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import sac_baseline
from cenra_baselines.shared_networks import SharedNetworkArgs
from cenra_envs import Step, Suite
from cenra_utils.flag_types import Fraction
from cenra_utils.run import Run, command, compiled_on_gpu, parse
from sac_baseline import (
    MLP,
    Actors,
    Batch,
    Critics,
    ReplayBuffer,
    Transitions,
    get_mean_and_log_std,
    minimize,
    soft_update,
)

import torch
import torch.nn.functional as F
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn


@dataclass
class PicorArgs(SharedNetworkArgs):
    round_decisions: PositiveInt = 50
    """agent steps between two corrections, each of which learns from them"""
    correction_steps: NonNegativeInt = 10
    """actor steps in a correction"""
    correction_lr: PositiveFloat = 1e-4
    """the actor's learning rate in a correction"""
    clip_coef: PositiveFloat = 0.2
    """the clipping range of the correction's probability ratio"""
    gae_lambda: Fraction = 0.95
    """lambda of the generalized advantage estimate"""


@dataclass
class Args(PicorArgs, sac_baseline.Args):
    """SAC's flags and PiCor's."""


def prepend_codes(obs: Tensor, codes: Tensor | None = None) -> Tensor:
    """Prepends a one-hot task code to each observation. Without `codes`, obs[i] is task i's."""
    codes = torch.eye(len(obs), device=obs.device) if codes is None else codes
    return torch.cat([codes[:, None].expand(*obs.shape[:2], -1), obs], -1)


class MultiHead(nn.Module):
    """A shared trunk with a head for each task. An input begins with its task's code, which selects the head."""

    def __init__(self, tasks: int, inputs: int, outputs: int, args: Any, twins: int = 1) -> None:
        super().__init__()
        self.tasks = tasks
        self.twins = twins
        self.net = MLP(1, tasks + inputs, tasks * outputs, args, twins=twins, widening=args.widening)

    def forward(self, x: Tensor) -> Tensor:  # [twins * groups, batch, outputs]
        heads = self.net(x.view(self.twins, -1, x.shape[-1])).view(*x.shape[:2], self.tasks, -1)
        return (heads * x[..., : self.tasks, None]).sum(2)

    def get_head_masks(self, code: Tensor) -> dict[Tensor, Tensor]:
        """Returns the heads' parameters, each with a mask of the entries that belong to the task with `code`."""
        return {part: code.repeat_interleave(part.shape[-1] // self.tasks) > 0 for part in self.net.head.parameters()}


def minimize_masked(loss: Tensor, optimizer: torch.optim.Optimizer, masks: dict[Tensor, Tensor]) -> None:
    """A step that restores the entries outside `masks` and their moments, which Adam's momentum would move."""
    saved = [
        (tensor.detach(), mask, tensor.detach().clone())
        for parameter, mask in masks.items()
        for tensor in (parameter, *(value for name, value in optimizer.state[parameter].items() if name != "step"))
    ]
    minimize(loss, optimizer)
    for tensor, mask, before in saved:
        tensor.copy_(torch.where(mask, tensor, before))


class CodedActors(Actors):
    def forward(self, obs: Tensor) -> Tensor:
        return super().forward(prepend_codes(obs))


class Values(MultiHead):
    def forward(self, obs: Tensor) -> Tensor:
        return super().forward(prepend_codes(obs))


class PolicyAgents(sac_baseline.PolicyAgents):
    """Policy optimization: the tasks update the shared networks in turn."""

    def build_networks(self, tasks: int, features: int, actions: int) -> tuple[Actors, Critics]:
        actors = CodedActors(MultiHead(tasks, features, 2 * actions, self.args))
        critics = Critics(MultiHead(tasks, features + actions, 1, self.args, twins=2))
        return actors, critics

    @torch.no_grad()
    def act(self, obs: Tensor) -> Tensor:
        return super().act(prepend_codes(obs))

    def update_task(self, task: Tensor, batch: Transitions, update_actors: bool, update_targets: bool) -> dict:
        """Updates on the batch of one task, [1, batch]."""
        code = torch.eye(len(self.log_alpha), device=task.device)[task]
        batch = batch._replace(obs=prepend_codes(batch.obs, code), next_obs=prepend_codes(batch.next_obs, code))
        log_alpha = self.log_alpha[task]
        critic_loss = self.critic_loss(batch, log_alpha.detach().exp())
        minimize_masked(critic_loss.sum(), self.critic_optimizer, self.critics.net.get_head_masks(code))
        if update_targets:
            soft_update(self.targets, self.critics, self.args.tau)
        metrics = {"losses/qf_loss": critic_loss.detach().mean() / 2}
        for _ in range(self.args.actor_updates if update_actors else 0):
            actor_loss, entropy = self.actor_loss(batch, log_alpha.detach().exp())
            minimize_masked(actor_loss.sum(), self.actor_optimizer, self.actors.net.get_head_masks(code))
            if self.args.autotune:
                alpha_loss = (log_alpha * (entropy - self.args.target_entropy)).sum()
                minimize_masked(alpha_loss, self.alpha_optimizer, {self.log_alpha: code.T > 0})
            metrics["losses/actor_loss"] = actor_loss.detach().mean()
            metrics["losses/alpha"] = self.log_alpha.detach().exp().mean()
        return metrics

    def compute_log_density(self, batch: Batch) -> Tensor:
        """Of the stored actions, without the terms that cancel in a ratio."""
        mean, log_std = get_mean_and_log_std(self.actors.net(prepend_codes(batch.obs)))
        unsquashed = batch.action.clamp(-1 + 1e-6, 1 - 1e-6).atanh()
        return (-0.5 * ((unsquashed - mean) / log_std.exp()) ** 2 - log_std).sum(-1)

    def get_correction_weights(self) -> Tensor:
        return torch.softmax(self.log_alpha.detach().exp()[:, 0], 0)


class Correction(nn.Module):
    """Clipped policy-gradient steps on every task's latest round. Tensors are [tasks, agent steps * envs]."""

    def __init__(self, suite: Suite, args: Any, agents: PolicyAgents, replay: ReplayBuffer) -> None:
        super().__init__()
        self.args = args
        self.round_length = min(args.round_decisions, replay.capacity)
        self.done = nn.Buffer(torch.zeros(len(suite.tasks), self.round_length, args.num_envs))  # the newest last
        self.actor_optimizer = torch.optim.Adam(agents.actors.parameters(), args.correction_lr, fused=True)
        self.value, value_lr = self.build_value_network(suite)
        self.value_optimizer = torch.optim.Adam(self.value.parameters(), value_lr, fused=True)

    def build_value_network(self, suite: Suite) -> tuple[nn.Module, float]:
        """Returns the state-value network and its learning rate."""
        return Values(len(suite.tasks), suite.feature_shape[0], 1, self.args), self.args.q_lr

    def update_schedules(self, agents: Any) -> None:
        """SAC's learning rates are constant."""

    def add(self, step: Step) -> None:
        self.done.copy_(torch.cat([self.done[:, 1:], step.done[:, None]], 1))

    def get_latest_round(self, replay: ReplayBuffer) -> tuple[Batch, Tensor]:
        """Returns the round's transitions and their policy reward."""
        task, time, env = (torch.arange(size, device=self.done.device) for size in self.done.shape)
        time = time + replay.storage.written - self.round_length
        index = replay.get_index(time[:, None], task[:, None, None], env).flatten(1)
        batch = replay.get_batch(index)
        return batch, replay.get_policy_reward(index, batch.reward)

    @torch.no_grad()
    def compute_advantages(self, batch: Batch, reward: Tensor) -> tuple[Tensor, Tensor]:
        """Returns generalized advantage estimates, standardized in each task, and the returns of the raw ones."""
        value = self.value(batch.obs)[..., 0]
        advantage = reward + self.args.gamma * (1 - batch.terminated) * self.value(batch.next_obs)[..., 0] - value
        by_time = advantage.view_as(self.done)
        decay = self.args.gamma * self.args.gae_lambda * (1 - self.done)
        for time in reversed(range(self.round_length - 1)):
            by_time[:, time] += decay[:, time] * by_time[:, time + 1]
        return F.layer_norm(advantage, advantage.shape[1:]), value + advantage

    @compiled_on_gpu
    def loss(self, agents: PolicyAgents, batch: Batch, old_log_density: Tensor, advantage: Tensor) -> Tensor:
        ratio = (agents.compute_log_density(batch) - old_log_density).clamp(max=10).exp()
        clipped = ratio.clamp(1 - self.args.clip_coef, 1 + self.args.clip_coef)
        task_loss = -torch.minimum(ratio * advantage, clipped * advantage).mean(-1)
        return (agents.get_correction_weights() * task_loss).sum()

    def update(self, agents: PolicyAgents, batch: Batch, reward: Tensor) -> dict[str, Tensor]:
        with torch.no_grad():
            old_log_density = agents.compute_log_density(batch)
        advantage, returns = self.compute_advantages(batch, reward)
        metrics = {}
        for _ in range(self.args.correction_steps):
            actor_loss = self.loss(agents, batch, old_log_density, advantage)
            minimize(actor_loss, self.actor_optimizer)
            value_loss = F.mse_loss(self.value(batch.obs)[..., 0], returns)
            minimize(value_loss, self.value_optimizer)
            metrics = {"losses/correction_loss": actor_loss.detach(), "losses/value_loss": value_loss.detach()}
        return metrics


def train(
    args: Args,
    run_class: type[Run] = Run,
    backbone: ModuleType = sac_baseline,
    agents_class: type[PolicyAgents] = PolicyAgents,
    correction_class: type[Correction] = Correction,
) -> dict[str, Any]:
    with run_class(args, agents_class.discrete) as run:
        if run.result:  # the run directory holds this run, finished
            return run.result
        run.require_start("learning_starts")
        suite = run.suite
        replay = backbone.ReplayBuffer(suite, args, run.device)
        episodes = backbone.EpisodeIndex(suite, args)
        agents = agents_class(suite, args)
        correction = correction_class(suite, args, agents, replay)
        run.attach(agents.actors, replay=replay, episodes=episodes, agents=agents, correction=correction)
        backbone.add_demonstrations(run, replay, episodes, agents)

        @run.graphed
        def act(raw_obs: Tensor, epsilon: Tensor) -> tuple[Tensor, Tensor]:
            obs = suite.features(raw_obs)
            return obs, agents.exploration(agents.act(obs), epsilon)

        @run.graphed
        def store(obs: Tensor, action: Tensor, step: Step) -> None:
            replay.add(obs, action, step, suite, agents)
            episodes.add(step, replay)
            agents.exploration.reset(step.done)
            agents.success.add(step.done, step.episode_success)
            correction.add(step)

        @run.graphed
        def update_task(task: Tensor, *update_flags: bool) -> dict[str, Tensor]:
            batch, _ = episodes.sample_policy_batch(replay.tasks[task], replay, agents.success.rate)
            return agents.update_task(task, batch, *update_flags)

        @run.graphed
        def correct_policy() -> dict[str, Tensor]:
            return correction.update(agents, *correction.get_latest_round(replay))

        for i in run.iterations():
            is_learning = i > 0 and run.global_step >= args.learning_starts
            obs, action = act(run.envs.obs, agents.update_schedules(run.progress, is_learning))
            run.envs.send(suite.to_env(action))  # the simulators step while the agents update
            for task in torch.arange(len(suite.tasks))[:, None] if is_learning else ():
                for update in range(i * args.updates_per_step, (i + 1) * args.updates_per_step):
                    run.metrics |= update_task(task, *agents.get_update_flags(update))
            store(obs, action, run.envs.receive())
            if is_learning and (i + 1) % args.round_decisions == 0:
                correction.update_schedules(agents)
                run.metrics |= correct_policy()
        return run.finish()


@command
def main() -> None:
    train(parse(Args))


if __name__ == "__main__":
    main()
