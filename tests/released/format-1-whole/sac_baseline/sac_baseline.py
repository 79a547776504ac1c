"""Independent SAC agents, one for each task: the backbone of CenRA without a reward agent.

Equation numbers are those of "Centralized Reward Agent for Knowledge Sharing and Transfer in Multi-Task
Reinforcement Learning". The defaults are a variant of it, and `--preset paper` is the paper; see docs/algorithm.md.
"""

import copy
import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cenra_envs import Step, Suite
from cenra_utils import Run, RunArgs, Storage, compiled_on_gpu, matmul_dtype, parse_args
from cenra_utils.limits import Count, Fraction, NonNegative, Positive, Whole


@dataclass
class Args(RunArgs):
    # --- Replay and network flags
    buffer_size: Count = 1_000_000
    """decisions kept per task"""
    batch_size: Count = 128
    """rows per task in a policy update"""
    learning_starts: Whole = 10_000
    """steps per task of random actions before the first policy update"""
    updates_per_step: Count = 4
    """updates after each decision of all environments"""
    hidden_size: Count = 128
    """units in each hidden layer"""
    layer_norm: bool = True
    """normalize the hidden layers"""
    gamma: Fraction = 0.97
    """the policy agents' discount"""
    reward_scale: Positive = 50.0
    """the factor on the environment's reward in the policy reward"""
    novelty_coef: NonNegative = 1.0
    """the factor on the novelty bonus; 0 turns it off"""

    # --- SAC flags
    policy_lr: Positive = 5e-4
    """the actors' learning rate"""
    q_lr: Positive = 5e-4
    """the critics' learning rate"""
    policy_frequency: Count = 2
    """critic updates for each actor update"""
    target_network_frequency: Count = 1
    """critic updates for each step of the target critics"""
    tau: Fraction = 0.01
    """the target critics' step towards the critics"""
    alpha: Positive = 0.02
    """the temperature, or its first value with autotune"""
    autotune: bool = True
    """tune each task's temperature"""
    alpha_lr: Positive = 5e-4
    """the temperature's learning rate"""
    target_entropy: float = 0.25
    """per action dimension"""
    standard_sac: bool = False
    """entropy in the backup, a squared error and the actor on the smaller critic, not: none, Huber and their mean"""


# --- Paper preset
# What `--preset paper` sets: Table 5, and nothing that the paper does not have.
PAPER: dict[str, Any] = {"num_envs": 1, "action_repeat": 1, "updates_per_step": 1, "learning_starts": 10_000}
PAPER |= {"features": False, "hidden_size": 256, "layer_norm": False, "buffer_size": 1_000_000}
PAPER |= {"gamma": 0.99, "reward_scale": 1.0, "novelty_coef": 0.0}
# --- Paper preset of SAC
PAPER |= {"batch_size": 256, "policy_lr": 3e-4, "q_lr": 1e-3, "policy_frequency": 2, "tau": 0.005}
PAPER |= {"alpha": 1.0, "alpha_lr": 1e-4, "target_entropy": -1.0, "standard_sac": True}


# --- Stacked networks
class Linear(nn.Module):
    """The same layer of many networks. All agents start from equal weights, so that Eq. 5 can compare them."""

    def __init__(self, agents: int, inputs: int, outputs: int, twins: int = 1) -> None:
        super().__init__()
        weight = torch.empty(twins, inputs, outputs).uniform_(-1, 1) / math.sqrt(inputs)
        self.weight = nn.Parameter(weight.repeat_interleave(agents, 0))
        self.bias = nn.Parameter(torch.zeros(twins * agents, 1, outputs))

    def forward(self, x: Tensor) -> Tensor:  # [agents, batch, inputs] -> [agents, batch, outputs]
        return torch.baddbmm(self.bias.to(x.dtype), x, self.weight.to(x.dtype))


class Head(Linear):
    """A float32 output layer. A CPU multiplies by so few columns many times faster if each is a run of memory."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x, self.weight.mT.clone(memory_format=torch.contiguous_format).mT)


class MLP(nn.Module):
    """Many separate networks that run as one."""

    def __init__(self, agents: int, inputs: int, outputs: int, args: Args, depth: int = 2, twins: int = 1) -> None:
        super().__init__()
        sizes = [inputs] + [args.hidden_size] * depth
        self.layers = nn.ModuleList(Linear(agents, a, b, twins) for a, b in itertools.pairwise(sizes))
        self.head = Head(agents, args.hidden_size, outputs, twins)
        self.layer_norm, self.dtype = args.layer_norm, matmul_dtype(args)

    def hidden(self, x: Tensor) -> Tensor:
        x = x.to(self.dtype if self.training else torch.float32)
        for layer in self.layers:
            x = layer(x)
            x = F.relu(F.layer_norm(x, x.shape[-1:]) if self.layer_norm else x, inplace=True)
        return x.float()

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.hidden(x))


def minimize(loss: Tensor, optimizer: torch.optim.Optimizer) -> None:
    optimizer.zero_grad()
    loss.backward(inputs=optimizer.param_groups[0]["params"])
    optimizer.step()


@torch.no_grad()
def move_towards(target: nn.Module, online: nn.Module, tau: float) -> None:
    torch._foreach_lerp_(list(target.parameters()), list(online.parameters()), tau)


# --- Tanh-Gaussian
def gaussian(output: Tensor) -> tuple[Tensor, Tensor]:
    """A network's means, and its log deviations in [-5, 2]."""
    mean, log_std = output.chunk(2, -1)
    return mean, -5 + 3.5 * (torch.tanh(log_std) + 1)


def tanh_gaussian(output: Tensor, reparameterize: bool = True) -> tuple[Tensor, Tensor]:
    """A sample in [-1, 1] and its log density."""
    mean, log_std = gaussian(output)
    noise = torch.randn_like(mean)
    u = mean + log_std.exp() * noise
    if not reparameterize:  # the density's gradient at a fixed sample
        u = u.detach()
        noise = (u - mean) / log_std.exp()
    log_slope = 2 * (math.log(2) - u - F.softplus(-2 * u))  # log(1 - tanh(u)^2), without its underflow
    return torch.tanh(u), (-0.5 * noise**2 - log_std - 0.5 * math.log(2 * math.pi) - log_slope).sum(-1)


# --- Replay buffers
class Batch(NamedTuple):
    """Transitions, [agents, rows, ...]. Observations are stored as the suite's features."""

    obs: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor
    next_action: Tensor
    terminated: Tensor
    hit: Tensor
    cells: Tensor  # the next state's, for the novelty bonus
    achieved: Tensor  # the next state's, for hindsight


class Replay(nn.Module):
    """Every task's replay buffer D_i, as one ring of [time, tasks, envs], and its counts of visited cells."""

    def __init__(self, suite: Suite, args: Args, device: torch.device) -> None:
        super().__init__()
        self.num_tasks, self.num_envs = len(suite.tasks), args.num_envs
        decisions = min(args.buffer_size, math.ceil(args.total_timesteps / args.action_repeat))
        self.capacity = math.ceil(decisions / args.num_envs)
        blank = suite.blank_obs(args.num_envs)
        obs, action, flag = suite.features(blank), suite.blank_action(args.num_envs), torch.zeros(blank.shape[:2])
        example = Batch(obs, action, flag, obs, action, flag, flag, suite.cells(blank), suite.achieved(blank))
        self.storage = Storage(example, self.capacity, device)
        self.ring = Batch(*self.storage.columns)
        self.tasks = nn.Buffer(torch.arange(self.num_tasks)[:, None].repeat(1, args.batch_size))  # each agent's own
        self.visits = nn.Buffer(torch.zeros(self.num_tasks, suite.num_cells, dtype=torch.int64))
        self.cell_weights = nn.Buffer(torch.tensor(suite.cell_weights))

    def add(self, obs: Tensor, action: Tensor, step: Step, suite: Suite, agents: "PolicyAgents") -> Batch:
        """Stores one decision of every environment, with the action that the policy would take next."""
        next_obs, cells, achieved = (read(step.next_obs) for read in (suite.features, suite.cells, suite.achieved))
        next_action = agents.act(next_obs)[0]
        new = Batch(obs, action, step.reward, next_obs, next_action, step.terminated, step.hit, cells, achieved)
        now = self.storage.written[None]
        before = (now - 1) % self.capacity  # unless its episode ended, its real next action is known by now
        self.ring.next_action[before] = where(step.first > 0, self.ring.next_action[before][0], action)[None]
        for column, value in zip(self.ring, new, strict=True):
            column[now % self.capacity] = value[None]
        self.visits.scatter_add_(1, cells.flatten(1), torch.ones_like(cells.flatten(1)))
        self.storage.written.add_(1)
        return new

    def row(self, time: Tensor, task: Tensor, env: Tensor) -> Tensor:
        return (time % self.capacity * self.num_tasks + task) * self.num_envs + env

    def gather(self, row: Tensor) -> Batch:
        columns = (column.flatten(0, 2).index_select(0, row.flatten()) for column in self.ring)
        return Batch(*(column.unflatten(0, row.shape) for column in columns))

    def sample(self, task: Tensor) -> Batch:
        """A uniformly drawn transition of each task in `task`, [agents, rows]."""
        draw = torch.randint_like(task, 2**62) % (self.storage.written.clamp(max=self.capacity) * self.num_envs)
        return self.gather(self.row(draw // self.num_envs, task, draw % self.num_envs))

    def novelty(self, batch: Batch, task: Tensor | None = None) -> Tensor:
        """Of a batch from all tasks in their order, or else from those in `task`."""
        counts = self.visits if task is None else self.visits[task]
        visits = counts.gather(1, batch.cells.flatten(1)).view_as(batch.cells)
        return ((visits + 1.0).rsqrt() * self.cell_weights).sum(-1)


def where(rows: Tensor, yes: Tensor, no: Tensor) -> Tensor:
    """torch.where with one condition for each row, whatever a row's shape."""
    return torch.where(rows.view(*rows.shape, *[1] * (yes.dim() - rows.dim())), yes, no)


# --- Actors and critics
class Actors(nn.Module):
    def __init__(self, net: Any) -> None:
        super().__init__()
        self.net = net

    def forward(self, obs: Tensor) -> Tensor:
        """The deterministic action, which is scored and exported."""
        return torch.tanh(self.net(obs).chunk(2, -1)[0])


class Critics(nn.Module):
    def __init__(self, net: Any) -> None:
        super().__init__()
        self.net = net

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:  # [2, tasks, batch]
        return self.net(torch.cat([obs, action], -1).repeat(2, 1, 1)).view(2, *obs.shape[:2])


# --- SAC policy agents
class PolicyAgents(nn.Module):
    """One SAC agent for each task. Losses are summed over the tasks, so each agent gets the gradient of its own."""

    discrete = False

    def __init__(self, suite: Suite, args: Args) -> None:
        super().__init__()
        tasks, features, actions = len(suite.tasks), suite.feature_shape[0], suite.action_size
        self.actors = Actors(MLP(tasks, features, 2 * actions, args))
        self.critics = Critics(MLP(tasks, features + actions, 1, args, twins=2))
        # --- SAC's optimizers and losses
        self.args, self.targets = args, copy.deepcopy(self.critics)
        self.log_alpha = nn.Parameter(torch.full((len(suite.tasks), 1), math.log(args.alpha)))
        self.actor_optimizer = torch.optim.Adam(self.actors.parameters(), args.policy_lr, fused=True)
        self.critic_optimizer = torch.optim.Adam(self.critics.parameters(), args.q_lr, fused=True)
        self.alpha_optimizer = torch.optim.Adam([self.log_alpha], args.alpha_lr, fused=True)

    def schedule(self, _progress: float, learning: bool) -> bool:
        """Whether to act at random. Nothing else changes over a run."""
        return not learning

    def due(self, update: int) -> tuple[bool, bool]:
        """The last arguments of `update`."""
        return update % self.args.policy_frequency == 0, update % self.args.target_network_frequency == 0

    @compiled_on_gpu
    def critic_loss(self, batch: Batch, reward: Tensor, alpha: Tensor) -> Tensor:  # [tasks]
        with torch.no_grad():
            next_action, log_prob = tanh_gaussian(self.actors.net(batch.next_obs))
            next_value = self.targets(batch.next_obs, next_action).amin(0)
            if self.args.standard_sac:
                next_value = next_value - alpha * log_prob
            target = (reward + self.args.gamma * (1 - batch.terminated) * next_value).expand(2, -1, -1)
        q = self.critics(batch.obs, batch.action)
        error = (q - target) ** 2 if self.args.standard_sac else F.huber_loss(q, target, reduction="none", delta=5.0)
        return error.mean(-1).sum(0)

    @compiled_on_gpu
    def actor_loss(self, obs: Tensor, alpha: Tensor) -> tuple[Tensor, Tensor]:  # [tasks], and the entropy [tasks, 1]
        action, log_prob = tanh_gaussian(self.actors.net(obs))
        q = self.critics(obs, action)
        value = q.amin(0) if self.args.standard_sac else q.mean(0)
        return (alpha * log_prob - value).mean(-1), -log_prob.detach().mean(-1, keepdim=True) / action.shape[-1]

    # --- SAC's update
    def update(self, batch: Batch, reward: Tensor, train_actors: bool, move_targets: bool) -> dict[str, Tensor]:
        alpha = self.log_alpha.detach().exp()
        critic_loss = self.critic_loss(batch, reward, alpha)
        minimize(critic_loss.sum(), self.critic_optimizer)
        if move_targets:
            move_towards(self.targets, self.critics, self.args.tau)
        metrics = {"losses/qf_loss": critic_loss.detach().mean() / 2}
        if train_actors:
            actor_loss, entropy = self.actor_loss(batch.obs, alpha)
            minimize(actor_loss.sum(), self.actor_optimizer)
            if self.args.autotune:
                minimize((self.log_alpha * (entropy - self.args.target_entropy)).sum(), self.alpha_optimizer)
            metrics |= {"losses/actor_loss": actor_loss.detach().mean(), "losses/alpha": alpha.mean()}
        return metrics

    # --- SAC's exploration
    @torch.no_grad()
    def act(self, obs: Tensor, at_random: bool = False) -> tuple[Tensor, Tensor]:
        """An action to explore with, and the hidden features H of Eq. 5."""
        hidden = self.actors.net.hidden(obs)
        action = tanh_gaussian(self.actors.net.head(hidden))[0]
        return action.uniform_(-1, 1) if at_random else action, hidden


# --- The backbone's setup
def train(args: Args) -> None:
    with Run(args, PolicyAgents.discrete) as run:
        suite, envs = run.suite, run.envs
        replay, agents = Replay(suite, args, run.device), PolicyAgents(suite, args)
        run.attach(replay=replay, agents=agents)

        # --- The backbone's loop
        @run.graphed
        def act(raw_obs: Tensor, exploration: Any) -> tuple[Tensor, Tensor]:
            obs = suite.features(raw_obs)
            return obs, agents.act(obs, exploration)[0]

        @run.graphed
        def store(obs: Tensor, action: Tensor, step: Step) -> None:
            replay.add(obs, action, step, suite, agents)

        @run.graphed
        def update_policy_agents(*due: bool) -> dict[str, Tensor]:
            batch = replay.sample(replay.tasks)
            reward = args.reward_scale * batch.reward + args.novelty_coef * replay.novelty(batch)
            return agents.update(batch, reward, *due)

        for i in run.iterations():
            learning = i > 0 and run.global_step >= args.learning_starts
            obs, action = act(envs.obs, agents.schedule(run.progress, learning))
            envs.send(suite.to_env(action))  # the simulators work while the agents update
            for update in range(i * args.updates_per_step, (i + 1) * args.updates_per_step):
                if learning:
                    run.metrics |= update_policy_agents(*agents.due(update))
            store(obs, action, envs.receive())
        run.finish(agents.actors)


# --- Command line
def main() -> None:
    train(parse_args(Args, PAPER))


if __name__ == "__main__":
    main()
