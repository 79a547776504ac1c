"""CenRA with SAC policy agents: one central reward agent gives N task policies a dense knowledge reward.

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
# --- Paper preset of SAC
PAPER |= {"batch_size": 256, "policy_lr": 3e-4, "q_lr": 1e-3, "policy_frequency": 2, "tau": 0.005}
PAPER |= {"alpha": 1.0, "alpha_lr": 1e-4, "target_entropy": -1.0, "standard_sac": True}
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


# --- Reward network for continuous actions
class RewardNetwork(nn.Module):
    """A function of the reward agent's state (s, a). The tasks' rows go to one central network or to one each."""

    def __init__(self, agents: int, outputs: int, suite: Suite, args: Args) -> None:
        super().__init__()
        self.agents = agents
        self.net = MLP(agents, suite.feature_shape[0] + suite.action_size, outputs, args, depth=3)

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:  # [tasks, batch, outputs]
        x = torch.cat([obs, action], -1)
        return self.net(x.view(self.agents, -1, x.shape[-1])).reshape(*obs.shape[:2], -1)


class GuideNetwork(nn.Module):
    """An action for each state."""

    def __init__(self, agents: int, suite: Suite, args: Args) -> None:
        super().__init__()
        self.agents, self.net = agents, MLP(agents, suite.feature_shape[0], suite.action_size, args, depth=3)

    def forward(self, obs: Tensor) -> Tensor:  # [tasks, batch, action size]
        return torch.tanh(self.net(obs.view(self.agents, -1, obs.shape[-1]))).reshape(*obs.shape[:2], -1)

    def vector(self, action: Tensor) -> Tensor:
        return action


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
