"""CenRA with DQN policy agents, for discrete actions. `--reward-agent` also gives ReLara and plain DQN.

Equation numbers are those of "Centralized Reward Agent for Knowledge Sharing and Transfer in Multi-Task
Reinforcement Learning". The defaults are a variant of it, and `--preset paper` is the paper; see docs/algorithm.md.
"""

import copy
import itertools
import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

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

    # --- DQN flags
    env_id: str = "2dmaze"
    """a suite, or comma-separated Gymnasium ids with equal spaces"""
    learning_rate: Positive = 1e-3
    """the Q-networks' learning rate"""
    anneal_lr: bool = True
    """lower that rate to a twentieth over the run, so that the greedy policy comes to rest"""
    target_network_frequency: Count = 1
    """updates for each step of the target networks"""
    tau: Fraction = 0.02
    """the target networks' step towards the Q-networks"""
    double_q: bool = True
    """the Q-network chooses the next action and the target network values it"""
    action_gap: Fraction = 0.6
    """advantage learning: lowers each worse action by this share of its deficit, so the greedy policy dithers less"""
    start_e: Fraction = 1.0
    """the first chance of a random action"""
    end_e: Fraction = 0.02
    """the last chance of a random action"""
    exploration_fraction: Positive = 0.5
    """the share of the run over which that chance falls"""
    random_hold: Count = 1
    """the longest that a random action is held, in decisions; the length is log-uniform"""

    # --- Reward agent flags
    knowledge_weight: NonNegative = 0.5
    """lambda of Eq. 3"""
    reward_objective: Literal["value", "paper"] = "value"
    """the knowledge reward is the log chance of success, or comes from the actor of Eq. 2"""
    hindsight: bool = True
    """the value objective also learns from goals that were reached by chance, where the suite has goals"""
    guide_weight: NonNegative = 2.0
    """the value objective's fine for straying from what successful episodes did; 0 leaves the guide out"""
    guide_caution: Positive = 3.0
    """the guide's trust is the best mean success to this power; the higher, the longer it waits for the hardest task"""
    center_knowledge: bool = False
    """subtract each task's batch mean from the knowledge reward"""
    reward_gamma: Fraction = 0.95
    """the reward agent's discount"""
    reward_tau: Fraction = 0.01
    """the reward agent's target step"""
    reward_lr: Positive = 5e-4
    """the learning rate of the reward agent's critic"""
    reward_actor_lr: Positive = 3e-4
    """the learning rate of the reward agent's actor (paper objective)"""
    reward_learning_starts: Whole = 10_000
    """steps per task before the first reward agent update"""

    # --- Central agent flags
    reward_agent: Literal["central", "per-task", "none"] = "central"
    """one reward agent for all tasks, one for each (ReLara), or the backbone alone"""
    reward_agent_file: str | None = None
    """start from this reward_agent.pt (Section 5.3)"""
    freeze_reward_agent: bool = False
    """and do not train it"""
    reward_batch_size: Count = 512
    """rows over all tasks in an update of the central agent"""
    task_weights: Literal["both", "similarity", "performance", "uniform"] = "both"
    """which weights decide how often the central agent samples each task (Table 3)"""
    similarity_share: Fraction = 0.5
    """the paper's alpha: the similarity weight's share of both"""
    weight_window: Count = 1_000
    """the paper's K: the recent decisions per task that the weights look at"""
    performance_measure: Literal["success", "reward"] = "success"
    """R in softmax(1 / R) is 0.5 plus the recent success rate, or the recent mean reward"""


# --- Paper preset
# What `--preset paper` sets: Table 5, and nothing that the paper does not have.
PAPER: dict[str, Any] = {"num_envs": 1, "action_repeat": 1, "updates_per_step": 1, "learning_starts": 10_000}
PAPER |= {"features": False, "hidden_size": 256, "layer_norm": False, "buffer_size": 1_000_000}
PAPER |= {"gamma": 0.99, "reward_scale": 1.0, "novelty_coef": 0.0}
# --- Paper preset of DQN
PAPER |= {"batch_size": 128, "learning_rate": 2.5e-4, "target_network_frequency": 500, "tau": 1.0, "double_q": False}
PAPER |= {"start_e": 1.0, "end_e": 0.05, "exploration_fraction": 1.0, "random_hold": 1, "action_gap": 0.0}
PAPER |= {"anneal_lr": False}
# --- Paper preset of the reward agent
PAPER |= {"reward_objective": "paper", "knowledge_weight": 0.5, "hindsight": False, "center_knowledge": False}
PAPER |= {"guide_weight": 0.0}
PAPER |= {"reward_gamma": 0.99, "reward_tau": 0.005, "reward_lr": 1e-3, "reward_learning_starts": 5_000}
# --- Paper preset of the central agent
PAPER |= {"reward_batch_size": 256, "performance_measure": "reward"}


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


# --- DQN policy agents
class Encoder(nn.Module):
    """Passes vectors on. Images go through two convolutions whose windows tile them, which makes each a `Linear`."""

    def __init__(self, agents: int, shape: tuple[int, ...], args: Args) -> None:
        super().__init__()
        self.dtype, self.size = matmul_dtype(args), shape[0]
        self.layers = nn.ModuleList()
        if len(shape) == 3:
            rows, columns, channels = shape[0] // 8, shape[1] // 8, shape[2]
            self.layers.extend([Linear(agents, 4 * 4 * channels, 16), Linear(agents, 2 * 2 * 16, 32)])
            self.size = rows * columns * 32
            # The order in which every window of both layers is a run of memory, for an image read four bytes at a time.
            order = torch.arange(math.prod(shape) // 4).view(rows, 2, 4, columns, 2, channels).permute(0, 3, 1, 4, 2, 5)
            self.order = nn.Buffer(order.flatten(), persistent=False)

    def forward(self, obs: Tensor) -> Tensor:  # [agents, batch, size]
        if not self.layers:
            return obs
        words = obs.flatten(2).view(torch.int32)
        x = words.gather(2, self.order.expand_as(words)).view(torch.uint8)
        x = x.to(self.dtype if self.training else torch.float32).sub_(128).mul_(1 / 64)
        for layer, inputs in zip(self.layers, (4 * 4 * obs.shape[-1], 2 * 2 * 16), strict=True):
            x = F.relu(layer(x.view(len(obs), -1, inputs)), inplace=True)
        return x.view(*obs.shape[:2], self.size)


class QNetworks(nn.Module):
    def __init__(self, suite: Suite, args: Args) -> None:
        super().__init__()
        self.encoder = Encoder(len(suite.tasks), suite.feature_shape, args)
        self.net = MLP(len(suite.tasks), self.encoder.size, suite.action_size, args)

    def values(self, obs: Tensor) -> Tensor:  # [tasks, batch, actions]
        return self.net(self.encoder(obs))

    def forward(self, obs: Tensor) -> Tensor:
        """The greedy action, which is scored and exported."""
        return self.values(obs).argmax(-1)


class PolicyAgents(nn.Module):
    """One DQN agent for each task. The loss is summed over the tasks, so each agent gets the gradient of its own."""

    discrete = True

    def __init__(self, suite: Suite, args: Args) -> None:
        super().__init__()
        self.args, self.num_actions = args, suite.action_size
        self.actors = QNetworks(suite, args)
        self.targets = copy.deepcopy(self.actors)
        self.optimizer = torch.optim.Adam(self.actors.parameters(), args.learning_rate, fused=True)
        self.learning_rate = nn.Buffer(torch.tensor(args.learning_rate))
        self.held_action, self.held_for = (nn.Buffer(suite.blank_action(args.num_envs)) for _ in range(2))

    def schedule(self, progress: float, learning: bool) -> Tensor:
        """Sets the learning rate and returns epsilon, as tensors: a CUDA graph would keep a number's first value."""
        args, share = self.args, min(progress / self.args.exploration_fraction, 1.0)
        if args.anneal_lr:
            self.learning_rate.fill_(args.learning_rate * max(1 - progress, 0.05))
        return torch.tensor(args.start_e + share * (args.end_e - args.start_e) if learning else 1.0)

    def due(self, update: int) -> tuple[bool]:
        return (update % self.args.target_network_frequency == 0,)

    @torch.no_grad()
    def act(self, obs: Tensor, epsilon: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """An epsilon-greedy action, and the hidden features H of Eq. 5."""
        hidden = self.actors.net.hidden(self.actors.encoder(obs))
        greedy = self.actors.net.head(hidden).argmax(-1)
        if epsilon is None:
            return greedy, hidden
        chance, length = torch.rand(2, *greedy.shape, device=greedy.device)
        begin = (self.held_for == 0) & (chance < epsilon)
        self.held_action.copy_(torch.where(begin, torch.randint_like(greedy, self.num_actions), self.held_action))
        held_for = torch.where(begin, (length * math.log(self.args.random_hold + 1)).exp().long(), self.held_for)
        self.held_for.copy_((held_for - 1).clamp(min=0))
        return torch.where(held_for > 0, self.held_action, greedy), hidden

    @compiled_on_gpu
    def loss(self, batch: Batch, reward: Tensor) -> Tensor:
        with torch.no_grad():
            next_values = self.targets.values(batch.next_obs)
            best = self.actors(batch.next_obs) if self.args.double_q else next_values.argmax(-1)
            target = reward + self.args.gamma * (1 - batch.terminated) * next_values.gather(2, best[..., None])[..., 0]
        values = self.actors.values(batch.obs)
        q = values.gather(2, batch.action[..., None])[..., 0]
        target = target - self.args.action_gap * (values.amax(-1) - q).detach()
        return ((q - target) ** 2).mean(-1).sum()

    def update(self, batch: Batch, reward: Tensor, move_targets: bool) -> dict[str, Tensor]:
        loss = self.loss(batch, reward)
        self.optimizer.param_groups[0]["lr"] = self.learning_rate
        minimize(loss, self.optimizer)
        if move_targets:
            move_towards(self.targets, self.actors, self.args.tau)
        return {"losses/td_loss": loss.detach() / len(reward)}


# --- Reward network for discrete actions
class RewardNetwork(nn.Module):
    """A function of the reward agent's state (s, a). The tasks' rows go to one central network or to one each."""

    def __init__(self, agents: int, outputs: int, suite: Suite, args: Args) -> None:
        super().__init__()
        self.agents, self.outputs = agents, outputs
        self.encoder = Encoder(agents, suite.feature_shape, args)
        self.net = MLP(agents, self.encoder.size, suite.action_size * outputs, args, depth=3)

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:  # [tasks, batch, outputs]
        for_each_action = self.net(self.encoder(obs.view(self.agents, -1, *obs.shape[2:])))
        for_each_action = for_each_action.view(*action.shape, -1, self.outputs)
        return for_each_action.gather(2, action[..., None, None].expand(-1, -1, 1, self.outputs))[:, :, 0]


class GuideNetwork(nn.Module):
    """The chance of each action in each state."""

    def __init__(self, agents: int, suite: Suite, args: Args) -> None:
        super().__init__()
        self.agents, self.num_actions = agents, suite.action_size
        self.encoder = Encoder(agents, suite.feature_shape, args)
        self.net = MLP(agents, self.encoder.size, suite.action_size, args, depth=3)

    def forward(self, obs: Tensor) -> Tensor:  # [tasks, batch, actions]
        logits = self.net(self.encoder(obs.view(self.agents, -1, *obs.shape[2:])))
        return logits.softmax(-1).view(*obs.shape[:2], -1)

    def vector(self, action: Tensor) -> Tensor:
        return (action[..., None] == torch.arange(self.num_actions, device=action.device)).float()


# --- Reward agents
class Guide(nn.Module):
    """Imitates the successful episodes. V says which states are good, but little of the action that leads on."""

    def __init__(self, agents: int, suite: Suite, args: Args) -> None:
        super().__init__()
        self.net, self.caution = GuideNetwork(agents, suite, args), args.guide_caution
        self.optimizer = torch.optim.Adam(self.net.parameters(), args.reward_lr, fused=True)
        self.trust = nn.Buffer(torch.zeros(agents, 1))

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:  # [tasks, batch]
        return self.trust * ((self.net(obs) - self.net.vector(action)) ** 2).mean(-1)

    @compiled_on_gpu
    def loss(self, batch: Batch, exemplary: Tensor, source: "Guide | None") -> Tensor:
        target, weight = self.net.vector(batch.action), exemplary
        if source:  # a transferred guide keeps its advice where the new tasks have shown no success
            with torch.no_grad():
                target = where(exemplary > 0, target, source.net(batch.obs))
                weight = torch.maximum(exemplary, source.trust)
        return (weight * ((self.net(batch.obs) - target) ** 2).mean(-1)).mean(-1).sum()

    def update(self, batch: Batch, exemplary: Tensor, success: Tensor, source: "Guide | None") -> dict[str, Tensor]:
        loss = self.loss(batch, exemplary, source)
        minimize(loss, self.optimizer)
        # Advice from the first, easy tasks would only hinder the search in the hard ones.
        self.trust.clamp_(min=success.view(len(self.trust), -1).mean(1, keepdim=True) ** self.caution)
        return {"losses/guide_loss": loss.detach() / len(batch.obs), "knowledge/trust": self.trust.mean()}


class ValueRewardAgent(nn.Module):
    """The default. V(s, a) is the discounted chance of success, and the knowledge reward is its logarithm."""

    def __init__(self, agents: int, suite: Suite, args: Args) -> None:
        super().__init__()
        self.args = args
        self.critic = RewardNetwork(agents, 1, suite, args)  # the logit of V
        self.target = copy.deepcopy(self.critic)
        self.optimizer = torch.optim.Adam(self.critic.parameters(), args.reward_lr, fused=True)
        self.guide = Guide(agents, suite, args) if args.guide_weight else None

    @compiled_on_gpu
    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        reward = (F.logsigmoid(self.target(obs, action)[..., 0]) / 5).clamp(min=-1)
        return reward - self.args.guide_weight * self.guide(obs, action) if self.guide else reward

    @compiled_on_gpu
    def loss(self, batch: Batch) -> Tensor:
        with torch.no_grad():
            next_value = torch.sigmoid(self.target(batch.next_obs, batch.next_action)[..., 0])
            target = batch.hit + (1 - batch.hit) * (1 - batch.terminated) * self.args.reward_gamma * next_value  # Eq. 1
        logit = self.critic(batch.obs, batch.action)[..., 0]
        optimism = torch.where(target > torch.sigmoid(logit.detach()), 0.8, 0.2)  # V follows the better outcomes
        return (optimism * F.binary_cross_entropy_with_logits(logit, target, reduction="none")).mean(-1).sum()

    def update(self, batch: Batch, _train_actor: bool) -> dict[str, Tensor]:
        loss = self.loss(batch)
        minimize(loss, self.optimizer)
        move_towards(self.target, self.critic, self.args.reward_tau)
        return {"losses/reward_critic_loss": loss.detach() / len(batch.obs)}


class PaperRewardAgent(nn.Module):
    """Eq. 1 and 2 as written: a critic of the environment's reward, and an actor whose action is the reward."""

    def __init__(self, agents: int, suite: Suite, args: Args) -> None:
        super().__init__()
        self.args = args
        self.actor, self.critic = RewardNetwork(agents, 2, suite, args), RewardNetwork(agents, 1, suite, args)
        self.target = copy.deepcopy(self.critic)
        self.actor_optimizer = torch.optim.Adam(self.actor.parameters(), args.reward_actor_lr, fused=True)
        self.optimizer = torch.optim.Adam(self.critic.parameters(), args.reward_lr, fused=True)

    @compiled_on_gpu
    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        output = self.actor(obs, action)
        return (tanh_gaussian(output)[0] if self.training else torch.tanh(output))[..., 0]  # pictures show the mode

    @compiled_on_gpu
    def critic_loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        with torch.no_grad():
            next_value = (1 - batch.terminated) * self.target(batch.next_obs, batch.next_action)[..., 0]
        delta = batch.reward + self.args.reward_gamma * next_value - self.critic(batch.obs, batch.action)[..., 0]
        return (delta**2).mean(-1).sum(), delta.detach()  # Eq. 1

    @compiled_on_gpu
    def actor_loss(self, batch: Batch, delta: Tensor) -> Tensor:
        log_prob = tanh_gaussian(self.actor(batch.obs, batch.action), reparameterize=False)[1]
        return -(log_prob * delta).mean(-1).sum()  # Eq. 2, maximised

    def update(self, batch: Batch, train_actor: bool) -> dict[str, Tensor]:
        loss, delta = self.critic_loss(batch)
        minimize(loss, self.optimizer)
        move_towards(self.target, self.critic, self.args.reward_tau)
        if train_actor:
            minimize(self.actor_loss(batch, delta), self.actor_optimizer)
        return {"losses/reward_critic_loss": loss.detach() / len(batch.obs)}


REWARD_AGENTS: dict[str, Any] = {"value": ValueRewardAgent, "paper": PaperRewardAgent}


@torch.no_grad()
def knowledge_reward(reward_agent: nn.Module, batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """r_knw of Eq. 3, from the reward agent as it is now."""
    reward = reward_agent(batch.obs, batch.action)
    metrics = {"knowledge/mean": reward.mean(), "knowledge/std": reward.std(correction=0)}
    return reward - reward.mean(1, keepdim=True) if args.center_knowledge else reward, metrics


# --- The reward agent's sampling within a task
class Episodes(nn.Module):
    """An index of each task's latest 4,096 episodes in the buffers, [tasks, envs, slots], and sampling by episode."""

    def __init__(self, suite: Suite, args: Args) -> None:
        super().__init__()
        shape = len(suite.tasks), args.num_envs, math.ceil(4096 / args.num_envs)
        self.slot = nn.Buffer(torch.zeros(*shape[:2], 1, dtype=torch.int64))  # of each running episode
        self.start, self.end = (nn.Buffer(torch.zeros(shape, dtype=torch.int64)) for _ in range(2))
        self.travel, self.success = (nn.Buffer(torch.zeros(shape)) for _ in range(2))
        self.origin = nn.Buffer(suite.achieved(suite.blank_obs(args.num_envs)))
        self.cdf = nn.Buffer(torch.zeros(math.prod(shape), dtype=torch.float64))  # task i's runs from i to i + 1

    def add(self, new: Batch, step: Step, replay: Replay) -> None:
        """Notes the decision that the buffers have just stored."""
        first, now = step.first[..., None] > 0, replay.storage.written
        self.slot.copy_((self.slot + first) % self.start.shape[-1])
        self.origin.copy_(torch.where(first, new.achieved, self.origin))
        distance = (new.achieved - self.origin).norm(dim=-1, keepdim=True)
        self.travel.scatter_(2, self.slot, torch.maximum(distance, self.travel.gather(2, self.slot) * ~first))
        self.success.scatter_(2, self.slot, step.success[..., None])
        self.start.scatter_(2, self.slot, torch.where(first, now - 1, self.start.gather(2, self.slot)))
        self.end.scatter_(2, self.slot, now.expand_as(self.slot))
        self.start.clamp_(min=now - replay.capacity)  # the ring has overwritten what is older

        # Episodes count by how far the object moved, and up to a sixth of the draws go to the successful ones.
        stored = (self.end > self.start).flatten(1)
        moved, won = (0.01 + self.travel.clamp(max=0.2)).flatten(1) * stored, self.success.flatten(1) * stored
        cdf = (moved / moved.sum(1, keepdim=True) + 0.2 * won / (won.sum(1, keepdim=True) + 2)).double().cumsum(1)
        self.cdf.copy_((replay.tasks[:, :1] + cdf / cdf[:, -1:]).flatten())

    def success_rate(self) -> Tensor:  # [tasks], over each environment's last four episodes
        finished = (self.slot - 1 - torch.arange(4, device=self.slot.device)) % self.start.shape[-1]
        return self.success.gather(2, finished).mean((1, 2))

    def sample(self, task: Tensor, replay: Replay, suite: Suite, hindsight: bool) -> tuple[Batch, Tensor]:
        """A transition of each task in `task`, [agents, rows], and whether it is a step to its goal in a success."""
        which, when, how_much_later, kind = torch.rand(4, *task.shape, device=task.device)
        episode = torch.searchsorted(self.cdf, task + which.double(), right=True)
        start, end = self.start.flatten()[episode], self.end.flatten()[episode]
        env, time = episode // self.start.shape[-1] % replay.num_envs, start + (when * (end - start)).long()
        batch, won = replay.gather(replay.row(time, task, env)), self.success.flatten()[episode]
        if not (hindsight and suite.has_goals):
            return batch, won

        # Goals: 60% a position reached later in the episode, 20% another row's, 20% the real one.
        later = replay.row(time + (how_much_later * (end - time)).long(), task, env)
        goal = replay.ring.achieved.flatten(0, 2)[later]
        goal, relabel = where(kind < 0.6, goal, goal.roll(1, 1)), kind < 0.8
        batch = batch._replace(
            obs=where(relabel, suite.with_goal(batch.obs, goal), batch.obs),
            next_obs=where(relabel, suite.with_goal(batch.next_obs, goal), batch.next_obs),
            hit=torch.where(relabel, suite.reached(batch.achieved, goal).float(), batch.hit),
            terminated=batch.terminated * (1 - relabel * batch.hit),  # the real success ends nothing for another goal
        )
        return batch, won * (~relabel | (kind < 0.6) & (batch.hit == 0))


# --- Synchronization weights
def softmax_of_inverse(x: Tensor) -> Tensor:
    """softmax(1 / x), continued to its limit: where some x is 0 or less, those tasks share all the weight."""
    return torch.softmax(1 / x.clamp(min=1e-30), 0)


class TaskWeights(nn.Module):
    """Section 4.2: the central agent samples more from unusual tasks and from lagging ones."""

    def __init__(self, suite: Suite, args: Args) -> None:
        super().__init__()
        self.args = args
        tasks, window = len(suite.tasks), math.ceil(args.weight_window / args.num_envs)
        self.count = nn.Buffer(torch.zeros(1, dtype=torch.int64))
        self.hidden = nn.Buffer(torch.zeros(window, tasks, args.hidden_size))
        self.outcomes = nn.Buffer(torch.zeros(window, 3, tasks))
        self.similarity, self.performance, self.weights = (nn.Buffer(torch.ones(tasks) / tasks) for _ in range(3))

    def add(self, hidden: Tensor, step: Step) -> dict[str, Tensor]:
        slot = self.count % len(self.hidden)
        self.hidden[slot] = hidden.mean(1)[None]
        self.outcomes[slot] = torch.stack([step.reward, step.done, step.done * step.success]).mean(-1)[None]
        self.count.add_(1)
        seen = self.count.clamp(max=len(self.hidden))

        features = self.hidden.sum(0) / seen  # H_i, [tasks, D]
        self.similarity.copy_(softmax_of_inverse(features @ features.mean(0) / math.sqrt(features.shape[1])))  # Eq. 5
        reward, ended, won = self.outcomes.sum(0) / seen
        recent = reward if self.args.performance_measure == "reward" else 0.5 + won / ended.clamp(min=1e-9)
        self.performance.copy_(softmax_of_inverse(recent))
        share = {"both": self.args.similarity_share, "similarity": 1.0, "performance": 0.0}.get(self.args.task_weights)
        if share is not None:
            self.weights.copy_(share * self.similarity + (1 - share) * self.performance)
        return {"similarity_weight": self.similarity, "performance_weight": self.performance}

    def draw(self, rows: int) -> Tensor:  # tasks, [1, rows]
        cdf = self.weights.cumsum(0)
        return torch.searchsorted(cdf / cdf[-1], torch.rand(1, rows, device=cdf.device), right=True)


# --- Algorithm 1
def train(args: Args) -> None:
    with Run(args, PolicyAgents.discrete) as run:
        suite, envs = run.suite, run.envs
        replay, agents = Replay(suite, args, run.device), PolicyAgents(suite, args)
        central, shaping = args.reward_agent == "central", args.reward_agent != "none"
        reward_agent = REWARD_AGENTS[args.reward_objective](1 if central else len(suite.tasks), suite, args)
        run.load_reward_agent(reward_agent, args.reward_agent_file, args.freeze_reward_agent)
        guide = getattr(reward_agent, "guide", None)
        source = copy.deepcopy(guide).to(run.device) if guide and args.reward_agent_file else None
        episodes, weights = Episodes(suite, args), TaskWeights(suite, args)
        run.attach(replay=replay, agents=agents, reward_agent=reward_agent, episodes=episodes, weights=weights)

        @run.graphed
        def act(raw_obs: Tensor, exploration: Any) -> tuple[Tensor, Tensor, Tensor]:
            obs = suite.features(raw_obs)
            return obs, *agents.act(obs, exploration)

        @run.graphed
        def store(obs: Tensor, action: Tensor, hidden: Tensor, step: Step) -> dict[str, Tensor]:
            episodes.add(replay.add(obs, action, step, suite, agents), step, replay)
            return weights.add(hidden, step) if central else {}

        @run.graphed
        def update_policy_agents(*due: bool) -> dict[str, Tensor]:
            batch = replay.sample(replay.tasks)
            reward = args.reward_scale * batch.reward + args.novelty_coef * replay.novelty(batch)
            if not shaping:
                return agents.update(batch, reward, *due)
            knowledge, metrics = knowledge_reward(reward_agent, batch, args)
            return metrics | agents.update(batch, reward + args.knowledge_weight * knowledge, *due)  # Eq. 3

        @run.graphed
        def update_reward_agent(train_actor: bool) -> dict[str, Tensor]:
            task = weights.draw(args.reward_batch_size) if central else replay.tasks
            if args.reward_objective != "value":
                return reward_agent.update(replay.sample(task), train_actor)
            batch, exemplary = episodes.sample(task, replay, suite, args.hindsight)
            metrics = guide.update(batch, exemplary, episodes.success_rate(), source) if guide and train_actor else {}
            return metrics | reward_agent.update(batch, train_actor)

        distilling = shaping and not args.freeze_reward_agent  # the reward agent learns from the buffers
        for i in run.iterations():
            learning = i > 0 and run.global_step >= args.learning_starts
            obs, action, hidden = act(envs.obs, agents.schedule(run.progress, learning))
            envs.send(suite.to_env(action))  # the simulators work while the agents update
            for update in range(i * args.updates_per_step, (i + 1) * args.updates_per_step):
                if learning:
                    run.metrics |= update_policy_agents(*agents.due(update))
                if distilling and i > 0 and run.global_step >= args.reward_learning_starts:
                    run.metrics |= update_reward_agent(update % 2 == 0)
            run.metrics |= store(obs, action, hidden, envs.receive())
        run.finish(agents.actors, reward_agent if shaping else None)


# --- Command line
def main() -> None:
    train(parse_args(Args, PAPER))


if __name__ == "__main__":
    main()
