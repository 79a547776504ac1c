"""CenRA with SAC policy agents: one central reward agent gives N task policies a dense knowledge reward, and advice.

Equation numbers are those of "Centralized Reward Agent for Knowledge Sharing and Transfer in Multi-Task
Reinforcement Learning". The defaults are a variant of it, and `--preset paper` is the paper; see docs/algorithm.md.
"""

import copy
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple

from cenra_envs import Step, Stop, Suite
from cenra_utils.limits import Count, Fraction, Name, NonNegative, Positive, Whole
from cenra_utils.run import Run, Settings, Storage, choose, command, compiled_on_gpu, matmul_dtype, parse

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn


@dataclass
class Args(Settings):
    """The defaults are ML10's. The tables below them change some for other suites, and a flag that you give wins."""

    # --- Flags of the run
    exp_name: str = ""
    """the name of this experiment; the script's if empty"""
    seed: Whole = 1
    """the seed of the networks, the sampling and the environments"""
    split: Literal["train", "test"] = "train"
    """the suite's training tasks, or its held-out ones"""
    tasks: list[str] = field(default_factory=list)
    """only these of the suite's tasks, from either split"""
    preset: Literal["default", "paper"] = "default"
    """the set of defaults"""
    like: str | None = None
    """a run folder, from which to take every setting that you do not give"""
    run_dir: str | None = None
    """where to write; an unfinished run there is resumed; if None, runs/{env_id}__{exp_name}__{seed}__{time}"""
    checkpoint_seconds: Positive = 300.0
    """time between checkpoints"""
    eval_episodes: Count = 100
    """episodes per task behind the final score"""
    eval_every: Whole | None = None
    """steps per task between scorings in mid-run; 0 turns them off; if None, a tenth of the run"""
    curve_episodes: Count = 8
    """episodes per task behind each of those"""
    features: bool = True
    """networks see the suite's features, not the raw observation"""
    goal_keys: bool = True
    """use a goal environment's achieved_goal, desired_goal and compute_reward"""
    input_scaling_file: str | None = None
    """scale the inputs as this reward_agent.pt does, to compare with a run that starts from it"""
    cuda: bool = True
    """use a GPU if there is one"""
    bfloat16: bool = True
    """train hidden layers in bfloat16 where the hardware has it"""
    num_workers: Whole | None = None
    """simulator processes; 0 steps the environments in this one, for pdb; if None, fitted to the cores"""
    num_threads: Count | None = None
    """torch's CPU threads; if None, fitted to the cores"""
    cpu_compile: Literal["auto", "always", "never"] = "auto"
    """compile the updates on a CPU, which takes a minute the first time; auto does so from 2,000 iterations"""
    capture_video: bool = False
    """film one scoring episode of each task"""
    track: bool = False
    """log to Weights & Biases"""
    wandb_project_name: str = "cenra"
    """the wandb project"""
    wandb_entity: str | None = None
    """the wandb team or user"""

    # --- Flags of the tasks, buffers and networks
    env_id: str = "ml10-sparse"
    """a suite, or comma-separated Gymnasium ids with equal spaces"""
    total_timesteps: Count = 150_000
    """simulator steps per task, repeats counted, scoring excluded"""
    num_envs: Count = 8
    """environments per task"""
    action_repeat: Count = 4
    """simulator steps per decision; discounts are per decision"""
    episode_steps: Count | None = 200
    """cuts training episodes short; scoring uses the full length"""
    buffer_size: Count = 1_000_000
    """decisions kept per task"""
    batch_size: Count = 128
    """rows per task in a policy update"""
    success_share: Fraction = 0.2
    """the share of those rows that comes from successful episodes, which are rare at first"""
    relabel_share: Fraction = 0.8
    """in a goal environment, the share of those rows whose goal is one that their episode went on to reach"""
    n_step: Count = 3
    """decisions whose rewards a target sums; more carry a success back sooner"""
    n_step_waits: bool = False
    """targets have one step until a task's first success, since random actions spoil longer ones of a dense reward"""
    learning_starts: Whole = 2_000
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
    """the factor on the environment's reward; success must outweigh the bonus that ending an episode gives up"""
    novelty_coef: NonNegative = 1.0
    """the factor on the novelty bonus; 0 turns it off"""
    goal_cells: bool = True
    """the bonus counts visits in cells that grow with the distance from the goal, where the suite has such cells"""
    random_hold: Count = 8
    """the longest that a random action is held, in decisions; the length is log-uniform"""

    # --- SAC flags
    policy_lr: Positive = 5e-4
    """the actors' learning rate"""
    q_lr: Positive = 5e-4
    """the critics' learning rate"""
    policy_frequency: Count = 2
    """critic updates between the actor's turns"""
    actor_updates: Count = 1
    """actor updates each time, all on one batch"""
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
    random_chance: Fraction = 0.03
    """the chance that a decision begins a random action, in a task that never succeeds"""
    backup_entropy: bool = False
    """add the entropy to the critics' targets, which pays for never finishing"""
    huber_delta: Positive | None = 5.0
    """the critics' error from which the loss is linear, since a rare reward is a large error; if None, it is squared"""
    actor_critic: Literal["mean", "min"] = "mean"
    """the actor climbs the mean of the two critics, or the more cautious smaller one"""
    standard_sac: bool = False
    """short for --backup-entropy --huber-delta None --actor-critic min"""

    # --- Reward agent flags
    knowledge_weight: NonNegative = 0.5
    """lambda of Eq. 3"""
    reward_objective: Name = "value"
    """a key of REWARD_AGENTS: the log chance of success (value), or the actor of Eq. 2 (paper)"""
    center_knowledge: bool = False
    """subtract each task's batch mean from the knowledge reward"""
    hindsight: bool = True
    """the reward agent also learns from goals that were reached by chance, where the suite has goals"""
    reward_batch_size: Count = 512
    """rows over all tasks in a reward agent update; a private agent has its share, or --batch-size if that is more"""
    reward_gamma: Fraction = 0.95
    """the reward agent's discount"""
    reward_tau: Fraction = 0.01
    """the reward agent's target step"""
    reward_lr: Positive = 5e-4
    """the learning rate of the reward agent's critic and guide"""
    reward_actor_lr: Positive = 3e-4
    """the learning rate of the reward agent's actor (paper objective)"""
    reward_learning_starts: Whole | None = None
    """steps per task before the first reward agent update; if None, --learning-starts"""
    reward_frequency: Count = 2
    """policy updates for each update of the reward agent's critic"""
    reward_policy_frequency: Count = 1
    """those updates for each of the reward agent's guide or actor"""
    guide_weight: NonNegative = 2.0
    """the penalty in the knowledge reward for straying from the guide's action"""
    guide_caution: Positive = 3.0
    """that penalty is scaled by the best mean success to this power, or easy tasks would hinder the hard ones"""
    guide_feats: bool = True
    """the guide also imitates failed episodes on their way to a hindsight goal, so one task's lifting teaches all"""
    advice: bool = True
    """a task that lags explores on the guide's actions; without it, the reward agent gives only a reward"""
    advice_share: Fraction = 0.75
    """the share of a task's episodes that begin on advice, if the advice succeeds there and the policy does not"""
    advice_arc: NonNegative = 1.1
    """half of them aim above the goal, by up to this times the way left, to clear what the guide cannot see"""

    # --- Flags of the guide for continuous actions
    advice_noise: NonNegative = 0.3
    """the deviation of the noise on an advised action"""
    guide_power: Positive = 1.0
    """of the guide's error; 1 fits the median action, which is more decided than the mean"""
    guide_inputs: Literal["portable", "all"] = "portable"
    """the features that mean the same in every task, or all, by which it would tell the tasks apart"""

    # --- Central agent flags
    reward_agent: Literal["central", "per-task", "none"] = "central"
    """one reward agent for all tasks, one for each (ReLara), or the backbone alone"""
    reward_agent_file: str | None = None
    """start from this reward_agent.pt (Section 5.3), or from pretrained:ml10, pretrained:ml45 or pretrained:maze"""
    freeze_reward_agent: bool = False
    """and do not train it"""
    task_weights: Name = "performance"
    """a key of TASK_WEIGHTS, by which the central agent samples tasks: both, similarity, performance or uniform"""
    similarity_share: Fraction = 0.5
    """the paper's alpha: the similarity weight's share of both"""
    standardize_similarity: bool = True
    """over the tasks, before the softmax; otherwise that weight is almost constant"""
    weight_window: Count = 1_000
    """the paper's K: the recent decisions per task behind the similarity and the mean reward"""
    performance_measure: Literal["success", "reward"] = "success"
    """R in softmax(1 / R) is the success rate plus an offset, or the recent mean reward"""
    performance_offset: Positive = 0.3
    """the smaller it is, the more a lagging task is sampled"""

    # --- SAC's suites and presets
    suites: ClassVar[dict[str, dict[str, Any]]] = {
        "many-tasks": {},
        "dense": {"reward_scale": 0.1},  # Meta-World pays up to 10 a step
        "mujococar": {"total_timesteps": 100_000, "action_repeat": 5, "episode_steps": 300, "reward_scale": 0.3},
        "outside": {"total_timesteps": 100_000, "action_repeat": 1, "episode_steps": None, "buffer_size": 100_000},
    }
    suites["outside"] |= {"gamma": 0.99, "reward_scale": 1.0, "novelty_coef": 0.02, "random_hold": 64}
    suites["outside"] |= {"alpha_lr": 2e-3, "target_entropy": -1.0, "n_step_waits": True}
    suites |= {"goals": {"action_repeat": 2, "gamma": 0.95, "reward_scale": 0.5, "novelty_coef": 2.5}}
    suites["goals"] |= {"updates_per_step": 12, "tau": 0.05, "q_lr": 1e-3, "policy_lr": 1e-3, "success_share": 0.0}
    suites["goals"] |= {"random_hold": 4, "random_chance": 0.1, "n_step": 1, "batch_size": 256}
    suites |= {"far-goals": {"gamma": 0.98, "novelty_coef": 1.0}}  # a longer horizon, with the same total bonus

    paper: ClassVar[dict[str, Any]] = {"batch_size": 256, "policy_lr": 3e-4, "q_lr": 1e-3, "policy_frequency": 2}
    paper |= {"tau": 0.005, "alpha": 1.0, "alpha_lr": 1e-4, "target_entropy": -1.0}
    paper |= {"standard_sac": True, "random_chance": 0.0, "actor_updates": 2}
    presets: ClassVar[dict[tuple[str, Any], dict[str, Any]]] = {
        ("preset", "paper"): paper,
        ("standard_sac", True): {"backup_entropy": True, "huber_delta": None, "actor_critic": "min"},
    }
    format_1: ClassVar[dict[str, Any]] = {"random_hold": 1, "random_chance": 0.0, "actor_updates": 1}

    # --- The paper's Table 5, and the settings of runs that were stored in format 1
    paper |= {"num_envs": 1, "action_repeat": 1, "updates_per_step": 1, "learning_starts": 10_000, "gamma": 0.99}
    paper |= {"features": False, "hidden_size": 256, "layer_norm": False, "buffer_size": 1_000_000, "n_step": 1}
    paper |= {"reward_scale": 1.0, "novelty_coef": 0.0, "success_share": 0.0, "random_hold": 1}
    paper |= {"episode_steps": None, "bfloat16": False, "goal_keys": False}
    format_1 |= {"tasks": [], "eval_every": 0, "curve_episodes": 8, "input_scaling_file": None}
    format_1 |= {"success_share": 0.0, "n_step": 1, "n_step_waits": False, "goal_cells": False}
    format_1 |= {"goal_keys": False, "relabel_share": 0.0}

    # --- The reward agent's presets
    paper |= {"reward_objective": "paper", "knowledge_weight": 0.5, "hindsight": False, "center_knowledge": False}
    paper |= {"reward_gamma": 0.99, "reward_tau": 0.005, "reward_lr": 1e-3, "reward_learning_starts": 5_000}
    paper |= {"reward_frequency": 1, "reward_policy_frequency": 2, "guide_weight": 0.0, "advice": False}
    paper |= {"reward_batch_size": 256}
    format_1 |= {"reward_frequency": 1, "reward_policy_frequency": 2, "guide_weight": 0.0, "guide_caution": 3.0}
    format_1 |= {"guide_feats": False, "advice": False, "advice_share": 0.0, "advice_arc": 0.0, "reward_batch_size": 1}

    # --- The reward agent's suites for continuous actions
    suites["many-tasks"] |= {"reward_batch_size": 1024}
    suites["mujococar"] |= {"guide_weight": 0.0}
    suites["outside"] |= {"knowledge_weight": 0.05, "center_knowledge": True, "guide_weight": 0.0}
    suites["goals"] |= {"reward_frequency": 4}
    format_1 |= {"advice_noise": 0.0, "guide_power": 2.0, "guide_inputs": "all"}

    # --- The central agent's presets
    paper |= {"task_weights": "both", "performance_measure": "reward", "standardize_similarity": False}
    format_1 |= {"standardize_similarity": False, "performance_offset": 0.5}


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

    def __init__(
        self, agents: int, inputs: int, outputs: int, args: Args, depth: int = 2, twins: int = 1, widening: int = 1
    ) -> None:
        super().__init__()
        sizes = [inputs] + [args.hidden_size * widening] * depth
        self.layers = nn.ModuleList(Linear(agents, a, b, twins) for a, b in itertools.pairwise(sizes))
        self.head = Head(agents, sizes[-1], outputs, twins)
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


def move_towards(target: nn.Module, online: nn.Module, tau: float) -> None:
    get_ema_multi_avg_fn(decay=1 - tau)(list(target.parameters()), list(online.parameters()), None)


# --- Tanh-Gaussian
LOG_STD_MIN, LOG_STD_MAX = -5, 2  # from all but deterministic to all but two-valued


def gaussian(output: Tensor) -> tuple[Tensor, Tensor]:
    """A network's means, and its log deviations."""
    mean, log_std = output.chunk(2, -1)
    return mean, LOG_STD_MIN + (LOG_STD_MAX - LOG_STD_MIN) / 2 * (torch.tanh(log_std) + 1)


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
    """Stored decisions, [agents, rows, ...]. Observations are stored as the suite's features."""

    obs: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor
    next_action: Tensor
    terminated: Tensor
    hit: Tensor  # this decision succeeded
    cells: Tensor  # the next state's, for the novelty bonus
    achieved: Tensor  # the next state's, for hindsight
    first: Tensor  # of its episode
    goal_reward: Tensor  # in a goal environment, what `compute_reward` gives for the real goal


class Transitions(NamedTuple):
    """What a policy agent learns from, [agents, rows, ...]: the target is reward + discount * the next value."""

    obs: Tensor
    action: Tensor
    reward: Tensor
    discount: Tensor
    next_obs: Tensor


class Replay(nn.Module):
    """Every task's replay buffer D_i, as one ring of [time, tasks, envs], and its counts of visited cells."""

    def __init__(self, suite: Suite, args: Args, device: torch.device) -> None:
        super().__init__()
        self.args, self.num_tasks, self.num_envs = args, len(suite.tasks), args.num_envs
        self.with_goal, self.goal_reward = suite.with_goal, suite.goal_reward
        decisions = min(args.buffer_size, math.ceil(args.total_timesteps / args.action_repeat))
        self.capacity = math.ceil(decisions / args.num_envs)
        blank, action = suite.blank_obs(args.num_envs), suite.blank_action(args.num_envs)
        obs, cells, flag = suite.features(blank), suite.cells(blank), torch.zeros(blank.shape[:2])
        example = Batch(obs, action, flag, obs, action, flag, flag, cells, suite.achieved(blank), flag, flag)
        self.storage = Storage(example, self.capacity, device)
        self.ring = Batch(*self.storage.columns)
        self.rows = Batch(*(column.flatten(0, 2) for column in self.ring))  # the same memory, by `row`
        self.tasks = nn.Buffer(torch.arange(self.num_tasks)[:, None].repeat(1, args.batch_size))  # each agent's own
        self.visits = nn.Buffer(torch.zeros(self.num_tasks, suite.num_cells, dtype=torch.int64))
        self.cell_weights = nn.Buffer(torch.tensor(suite.cell_weights))
        self.waiting = nn.Buffer(torch.full([self.num_tasks], args.n_step_waits))  # for each task's first success
        self.hits_end = nn.Buffer(torch.zeros(self.num_tasks, dtype=torch.bool))  # a success has ended an episode

    def add(self, obs: Tensor, action: Tensor, step: Step, suite: Suite, agents: "PolicyAgents") -> Batch:
        """Stores one decision of every environment, with the action that the policy would take next."""
        next_obs, achieved = suite.features(step.next_obs), suite.achieved(step.next_obs)
        cells = (suite.goal_cells if self.args.goal_cells else suite.cells)(step.next_obs)
        paid, task = step.reward, self.tasks[:, :1].expand_as(step.hit)
        if suite.exact_goals:
            paid = suite.goal_reward(achieved, suite.desired(step.next_obs), task)[0]
        outcome = step.terminated, step.hit, cells, achieved, step.first, paid
        new = Batch(obs, action, step.reward, next_obs, agents.act(next_obs)[0], *outcome)
        now = self.storage.written[None]
        before = (now - 1) % self.capacity  # unless its episode ended, its real next action is known by now
        self.ring.next_action[before] = where(step.first > 0, self.ring.next_action[before][0], action)[None]
        for column, value in zip(self.ring, new, strict=True):
            column[now % self.capacity] = value[None]
        self.visits.scatter_add_(1, cells.flatten(1), torch.ones_like(cells.flatten(1)))
        self.waiting.logical_and_(~step.hit.any(1))
        self.hits_end.logical_or_((step.hit * step.terminated).any(1))
        self.storage.written.add_(1)
        return new

    def row(self, time: Tensor, task: Tensor, env: Tensor) -> Tensor:
        return (time % self.capacity * self.num_tasks + task) * self.num_envs + env

    def draw(self, task: Tensor) -> Tensor:
        """A uniformly drawn row of each task in `task`, [agents, rows]."""
        draw = torch.randint_like(task, 2**62) % (self.storage.written.clamp(max=self.capacity) * self.num_envs)
        return self.row(draw // self.num_envs, task, draw % self.num_envs)

    def gather(self, row: Tensor) -> Batch:
        return Batch(*(take(column, row) for column in self.rows))

    def novelty(self, row: Tensor) -> Tensor:
        """1 / sqrt(visits + 1), by the counts as they are now."""
        task = row // self.num_envs % self.num_tasks
        visits = self.visits.take(task[..., None] * self.visits.shape[1] + take(self.rows.cells, row))
        return ((visits + 1.0).rsqrt() * self.cell_weights).sum(-1)

    def policy_reward(self, row: Tensor) -> Tensor:
        return self.args.reward_scale * take(self.rows.reward, row) + self.args.novelty_coef * self.novelty(row)

    def transitions(self, row: Tensor, goal: Tensor | None = None) -> tuple[Transitions, Tensor]:
        """From each row, `n_step` decisions or as many as its episode has left; and the sum of their discounts.

        With a `goal` for each row, they are what they would have been under that goal.
        """
        args, rows, per_time = self.args, self.rows, self.num_tasks * self.num_envs
        ahead = torch.arange(args.n_step, device=row.device)
        path = (row[..., None] + ahead * per_time) % len(rows.first)  # [agents, rows, n]
        task = path // self.num_envs % self.num_tasks
        beyond = (take(rows.first, path) > 0) | (path // per_time == self.storage.written % self.capacity)
        inside = ((beyond | self.waiting.take(task)) & (ahead > 0)).cumsum(-1) == 0
        path = torch.where(inside, path, row[..., None])
        reward, ended = self.policy_reward(path), take(rows.terminated, path)
        if goal is not None:
            paid, hit = self.goal_reward(take(rows.achieved, path), goal[:, :, None].expand(*path.shape, -1), task)
            reward = reward + args.reward_scale * args.action_repeat * (paid - take(rows.goal_reward, path))
            ended = (ended * (1 - take(rows.hit, path))).maximum(hit & self.hits_end.take(task))
            inside = inside & (ended.cumsum(-1) == ended)
        length, weights = inside.sum(-1, keepdim=True), inside * args.gamma**ahead
        discount = (args.gamma**length * (1 - ended.gather(2, length - 1)))[..., 0]
        states = take(rows.obs, row), take(rows.next_obs, path.gather(2, length - 1)[..., 0])
        obs, next_obs = states if goal is None else (self.with_goal(each, goal) for each in states)
        return Transitions(obs, take(rows.action, row), (weights * reward).sum(-1), discount, next_obs), weights.sum(-1)


def take(column: Tensor, row: Tensor) -> Tensor:
    return column.index_select(0, row.flatten()).unflatten(0, row.shape)


def where(rows: Tensor, yes: Tensor, no: Tensor) -> Tensor:
    """torch.where with one condition for each row, whatever a row's shape."""
    return torch.where(rows.view(*rows.shape, *[1] * (yes.dim() - rows.dim())), yes, no)


INDEXED_EPISODES = 4096  # per task; older ones are drawn only as uniform rows
DOUBT = 2  # n successes get n / (n + DOUBT) of their share of the rows, so that a single one is not overfitted
LEAST_TRAVEL, MOST_TRAVEL = 0.01, 0.2  # an episode is drawn by how far its object moved, since most move nothing
SUCCESS_DRAWS = 0.2  # further draws of a successful episode, for each of those
CANDIDATES, IDLE = 8, 0.2  # for a relabelled row; a rare goal is preferred, and one already held weighs this much


class Episodes(nn.Module):
    """Where each task's latest episodes lie in the buffers, and how far each moved its object from where that began.

    Each environment has a ring of slots for them.
    """

    def __init__(self, suite: Suite, args: Args, by_length: bool = True) -> None:
        super().__init__()
        self.distance, self.by_length = suite.distance, by_length
        self.relabel_share = args.relabel_share if suite.exact_goals else 0
        self.args, shape = args, (len(suite.tasks), args.num_envs, math.ceil(INDEXED_EPISODES / args.num_envs))
        self.slot = nn.Buffer(torch.zeros(*shape[:2], 1, dtype=torch.int64))  # of each running episode
        self.start = nn.Buffer(torch.zeros(shape, dtype=torch.int64))  # the time of its first decision
        self.end = nn.Buffer(torch.zeros(shape, dtype=torch.int64))  # and the time after its last
        self.origin = nn.Buffer(suite.achieved(suite.blank_obs(args.num_envs)).clone())
        self.success, self.travel = nn.Buffer(torch.zeros(shape)), nn.Buffer(torch.zeros(shape))
        self.success_cdf, self.cdf = (nn.Buffer(torch.zeros(math.prod(shape), dtype=torch.float64)) for _ in range(2))
        self.belief = nn.Buffer(torch.zeros(shape[0]))  # n / (n + DOUBT)

    def add(self, new: Batch, step: Step, replay: Replay) -> None:
        """Notes the decision that the buffers have just stored."""
        first, now = step.first[..., None] > 0, replay.storage.written
        self.slot.copy_((self.slot + first) % self.start.shape[-1])
        self.start.scatter_(2, self.slot, torch.where(first, now - 1, self.start.gather(2, self.slot)))
        self.start.clamp_(min=now - replay.capacity)  # the ring has overwritten what is older
        self.end.scatter_(2, self.slot, now.expand_as(self.slot))
        self.success.scatter_(2, self.slot, step.success[..., None])
        self.success.mul_(self.end > self.start)
        count = self.success.sum((1, 2))
        self.belief.copy_(count / (count + DOUBT))
        self.success_cdf.copy_(self.as_cdf(where(count > 0, self.success, (self.end > self.start).float())))

        self.origin.copy_(torch.where(first, new.achieved, self.origin))
        distance = self.distance(new.achieved, self.origin)[..., None]
        self.travel.scatter_(2, self.slot, torch.maximum(distance, self.travel.gather(2, self.slot) * ~first))
        length = (self.end - self.start).relu()  # feats lie in long failures, which short successes would crowd out
        moved = (LEAST_TRAVEL + self.travel.clamp(max=MOST_TRAVEL)) * (length if self.by_length else length > 0)
        won = SUCCESS_DRAWS * self.success / (count[:, None, None] + DOUBT)
        self.cdf.copy_(self.as_cdf(moved / moved.sum((1, 2), keepdim=True) + won))

    @staticmethod
    def as_cdf(weights: Tensor) -> Tensor:
        """All tasks' in one vector, in which task i's rises from i to i + 1."""
        total = weights.flatten(1).double().cumsum(1)
        return (torch.arange(len(total), device=total.device)[:, None] + total / total[:, -1:]).flatten()

    def draw(self, task: Tensor, cdf: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For each task in `task`: an episode, its environment, and a time within it."""
        which, when = torch.rand(2, *task.shape, device=task.device)
        episode = torch.searchsorted(cdf, task + which.double(), right=True)
        start, end = self.start.take(episode), self.end.take(episode)
        return episode, episode // self.start.shape[2] % self.start.shape[1], start + (when * (end - start)).long()

    def draw_two(self, task: Tensor, replay: Replay) -> tuple[Tensor, Tensor, Tensor]:
        """A row of an episode that is drawn by its travel, a later row of it, and its success."""
        episode, env, time = self.draw(task, self.cdf)
        later = time + (torch.rand(task.shape, device=task.device) * (self.end.take(episode) - time)).long()
        return replay.row(time, task, env), replay.row(later, task, env), self.success.take(episode)

    def policy_batch(self, task: Tensor, replay: Replay) -> tuple[Transitions, Tensor]:
        """As `Replay.transitions` gives. In a goal environment, a share of the rows has a goal in hindsight."""
        relabelled = round(self.relabel_share * task.shape[1])
        real, steps = replay.transitions(self.policy_rows(task[:, relabelled:], replay))
        if not relabelled:
            return real, steps
        row, later, _ = self.draw_two(task[:, :relabelled, None].expand(-1, -1, CANDIDATES), replay)
        moved = self.distance(take(replay.rows.achieved, row), take(replay.rows.achieved, later)) > LEAST_TRAVEL
        rarity = replay.novelty(later) * (moved + IDLE)
        best = (rarity / torch.empty_like(rarity).exponential_()).argmax(-1, keepdim=True)  # a draw by that weight
        row, later = row.gather(2, best)[..., 0], later.gather(2, best)[..., 0]
        other, other_steps = replay.transitions(row, take(replay.rows.achieved, later))
        batch = Transitions(*(torch.cat(pair, 1) for pair in zip(real, other, strict=True)))
        return batch, torch.cat([steps, other_steps], 1)

    def policy_rows(self, task: Tensor, replay: Replay) -> Tensor:
        """Uniformly drawn rows, but for a share from the successful episodes."""
        if not self.args.success_share:
            return replay.draw(task)
        _, env, time = self.draw(task, self.success_cdf)
        chosen = torch.rand(task.shape, device=task.device) < self.args.success_share * self.belief.take(task)
        return torch.where(chosen, replay.row(time, task, env), replay.draw(task))


# --- Exploration
SUCCESS_MEMORY = 0.88  # of a success rate, at each episode; it looks back about one episode of each environment


class SuccessRate(nn.Module):
    """Each task's moving average over its episodes, [tasks, 1]."""

    def __init__(self, suite: Suite, first: float) -> None:
        super().__init__()
        self.rate = nn.Buffer(torch.full((len(suite.tasks), 1), first))

    def add(self, ended: Tensor, success: Tensor) -> None:  # both [tasks, envs]
        count = ended.sum(1, keepdim=True)
        self.rate.lerp_((ended * success).sum(1, keepdim=True) / count.clamp(min=1), 1 - SUCCESS_MEMORY**count)


class Explorers(nn.Module):
    """What policy agents have in any method: their success rates, and random actions that are held."""

    discrete: bool

    def __init__(self, suite: Suite, args: Args) -> None:
        super().__init__()
        self.args, self.num_actions, self.success = args, suite.action_size, SuccessRate(suite, first=0.0)
        self.held_action = nn.Buffer(suite.blank_action(args.num_envs))
        self.held_for = nn.Buffer(torch.zeros(len(suite.tasks), args.num_envs, dtype=torch.int64))

    def explore(self, action: Tensor, chance: Tensor) -> Tensor:
        """Begins a random action by this chance, and holds it: single ones cancel out and go nowhere."""
        luck, length = torch.rand(2, *self.held_for.shape, device=action.device)
        begin = (self.held_for == 0) & (luck < chance)
        drawn = torch.randint_like(action, self.num_actions) if self.discrete else torch.rand_like(action) * 2 - 1
        self.held_action.copy_(where(begin, drawn, self.held_action))
        held_for = torch.where(begin, (length * math.log(self.args.random_hold + 1)).exp().long(), self.held_for)
        self.held_for.copy_((held_for - 1).clamp(min=0))
        return where(held_for > 0, self.held_action, action)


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
class PolicyAgents(Explorers):
    """One SAC agent for each task. Losses are summed over the tasks, so each agent gets the gradient of its own."""

    discrete = False

    def __init__(self, suite: Suite, args: Args) -> None:
        super().__init__(suite, args)
        tasks, features, actions = len(suite.tasks), suite.feature_shape[0], suite.action_size
        self.actors = Actors(MLP(tasks, features, 2 * actions, args))
        self.critics = Critics(MLP(tasks, features + actions, 1, args, twins=2))
        # --- SAC's optimizers and losses
        self.targets = copy.deepcopy(self.critics)
        self.log_alpha = nn.Parameter(torch.full((len(suite.tasks), 1), math.log(args.alpha)))
        self.actor_optimizer = torch.optim.Adam(self.actors.parameters(), args.policy_lr, fused=True)
        self.critic_optimizer = torch.optim.Adam(self.critics.parameters(), args.q_lr, fused=True)
        self.alpha_optimizer = torch.optim.Adam([self.log_alpha], args.alpha_lr, fused=True)

    def schedule(self, _progress: float, learning: bool) -> Tensor:
        """Each task's chance of a random action. Nothing else changes over a run."""
        return self.args.random_chance * (1 - self.success.rate) if learning else torch.ones_like(self.success.rate)

    def due(self, update: int) -> tuple[bool, bool]:
        """The last arguments of `update`."""
        return update % self.args.policy_frequency == 0, update % self.args.target_network_frequency == 0

    @compiled_on_gpu
    def critic_loss(self, batch: Transitions, alpha: Tensor) -> Tensor:  # [tasks]
        with torch.no_grad():
            next_action, log_prob = tanh_gaussian(self.actors.net(batch.next_obs))
            next_value = self.targets(batch.next_obs, next_action).amin(0)
            if self.args.backup_entropy:
                next_value = next_value - alpha * log_prob
            target = (batch.reward + batch.discount * next_value).expand(2, -1, -1)
        q, delta = self.critics(batch.obs, batch.action), self.args.huber_delta
        error = F.huber_loss(q, target, reduction="none", delta=delta) if delta else (q - target) ** 2
        return error.mean(-1).sum(0)

    @compiled_on_gpu
    def actor_loss(self, obs: Tensor, alpha: Tensor) -> tuple[Tensor, Tensor]:  # [tasks], and the entropy [tasks, 1]
        action, log_prob = tanh_gaussian(self.actors.net(obs))
        q = self.critics(obs, action)
        value = q.amin(0) if self.args.actor_critic == "min" else q.mean(0)
        return (alpha * log_prob - value).mean(-1), -log_prob.detach().mean(-1, keepdim=True) / action.shape[-1]

    # --- SAC's update
    def update(self, batch: Transitions, train_actors: bool, move_targets: bool) -> dict[str, Tensor]:
        alpha = self.log_alpha.detach().exp()
        critic_loss = self.critic_loss(batch, alpha)
        minimize(critic_loss.sum(), self.critic_optimizer)
        if move_targets:
            move_towards(self.targets, self.critics, self.args.tau)
        metrics = {"losses/qf_loss": critic_loss.detach().mean() / 2}
        for _ in range(self.args.actor_updates * train_actors):
            actor_loss, entropy = self.actor_loss(batch.obs, alpha)
            minimize(actor_loss.sum(), self.actor_optimizer)
            if self.args.autotune:
                minimize((self.log_alpha * (entropy - self.args.target_entropy)).sum(), self.alpha_optimizer)
            metrics |= {"losses/actor_loss": actor_loss.detach().mean(), "losses/alpha": alpha.mean()}
        return metrics

    # --- SAC's exploration
    @torch.no_grad()
    def act(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """The policy's draw, and the hidden features H of Eq. 5."""
        hidden = self.actors.net.hidden(obs)
        return tanh_gaussian(self.actors.net.head(hidden))[0], hidden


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
        self.args, self.agents = args, agents
        self.net = MLP(agents, suite.feature_shape[0], suite.action_size, args, depth=3)
        portable = suite.portable_features()  # 1 or 0 for each
        self.inputs = nn.Buffer(portable if args.guide_inputs == "portable" else torch.ones_like(portable))
        self.register_load_state_dict_pre_hook(GuideNetwork.from_format_1)

    def from_format_1(self, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        state.setdefault(f"{prefix}inputs", torch.ones_like(self.inputs))

    def forward(self, obs: Tensor) -> Tensor:  # [tasks, batch, action size]
        x = (obs * self.inputs).view(self.agents, -1, obs.shape[-1])
        return torch.tanh(self.net(x)).reshape(*obs.shape[:2], -1)

    def vector(self, action: Tensor) -> Tensor:
        return action

    def error(self, output: Tensor, target: Tensor) -> Tensor:
        return ((output - target).abs() ** self.args.guide_power).mean(-1)

    def advise(self, obs: Tensor) -> Tensor:
        action = self(obs)
        return (action + self.args.advice_noise * torch.randn_like(action)).clamp(-1, 1)


# --- What a reward agent learns from
LATER_GOALS, OTHER_GOALS = 0.6, 0.2  # hindsight: reached later in the episode, or another row's; the rest are real


class Experience(NamedTuple):
    """The union D of the buffers, with all that a reward agent may ask of it."""

    suite: Suite
    replay: Replay
    episodes: Episodes
    success: SuccessRate


def own_rows(replay: Replay, args: Args) -> Tensor:
    """The tasks of the private agents' rows, [tasks, rows]: no fewer than the central agent has of each."""
    return replay.tasks[:, :1].repeat(1, max(args.batch_size, math.ceil(args.reward_batch_size / replay.num_tasks)))


# --- Reward agents
class Guide(nn.Module):
    """Imitates the ways to a goal. A critic says which states are good, but little of the action that leads on."""

    def __init__(self, agents: int, suite: Suite, args: Args) -> None:
        super().__init__()
        self.net, self.caution = GuideNetwork(agents, suite, args), args.guide_caution
        self.optimizer = torch.optim.Adam(self.net.parameters(), args.reward_lr, fused=True)
        self.trust = nn.Buffer(torch.zeros(agents, 1))  # the weight of its penalty, from 0 to 1

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:  # the penalty, [tasks, batch]
        return self.trust * ((self.net(obs) - self.net.vector(action)) ** 2).mean(-1)

    @compiled_on_gpu
    def loss(self, batch: Batch, weight: Tensor, source: "Guide | None") -> Tensor:
        target = self.net.vector(batch.action)
        if source:  # a transferred guide keeps its advice where the new tasks have shown nothing to imitate
            with torch.no_grad():
                target = where(weight > 0, target, source.net(batch.obs))
                weight = torch.where(weight > 0, weight, source.trust)
        return (weight * self.net.error(self.net(batch.obs), target)).mean(-1).sum()

    def update(self, batch: Batch, weight: Tensor, success: Tensor, source: "Guide | None") -> dict[str, Tensor]:
        loss = self.loss(batch, weight, source)
        minimize(loss, self.optimizer)
        self.trust.clamp_(min=success.view(len(self.trust), -1).mean(1, keepdim=True) ** self.caution)
        return {"losses/guide_loss": loss.detach() / len(batch.obs), "knowledge/trust": self.trust.mean()}


class RewardAgent(nn.Module):
    """How a reward agent samples, and its guide. An objective is a subclass with `reward` and `learn`."""

    def __init__(self, agents: int, suite: Suite, args: Args, guided: bool = True) -> None:
        super().__init__()
        self.args = args
        self.guide = Guide(agents, suite, args) if guided and (args.guide_weight or args.advice) else None

    def reward(self, obs: Tensor, action: Tensor) -> Tensor:  # [tasks, batch]
        raise NotImplementedError

    def learn(self, batch: Batch, train_actor: bool) -> dict[str, Tensor]:
        raise NotImplementedError

    @compiled_on_gpu
    def forward(self, obs: Tensor, action: Tensor, heed: Tensor | float = 1.0) -> Tensor:
        """r_knw of Eq. 3. `heed` says for each task how far the guide counts there."""
        reward, weight = self.reward(obs, action), self.args.guide_weight
        return reward - weight * heed * self.guide(obs, action) if self.guide and weight else reward

    def sample(self, task: Tensor, experience: Experience) -> tuple[Batch, Tensor]:
        """A decision of each task in `task`, [agents, rows], and how much the guide should imitate it."""
        suite, replay, episodes, _ = experience
        row, later, won = episodes.draw_two(task, replay)
        batch = replay.gather(row)
        if not (self.args.hindsight and suite.has_goals):
            return batch, won

        kind = torch.rand(task.shape, device=task.device)
        own, relabel = kind < LATER_GOALS, kind < LATER_GOALS + OTHER_GOALS
        goal = take(replay.rows.achieved, later)
        goal = where(own, goal, goal.roll(1, 1))
        batch = batch._replace(
            obs=where(relabel, suite.with_goal(batch.obs, goal), batch.obs),
            next_obs=where(relabel, suite.with_goal(batch.next_obs, goal), batch.next_obs),
            hit=torch.where(relabel, suite.reached(batch.achieved, goal).float(), batch.hit),
            terminated=batch.terminated * (1 - relabel * batch.hit),  # the real success ends nothing for another goal
        )
        weight = won * (~relabel | own & (batch.hit == 0))
        return batch, weight.maximum(own * suite.feat(batch.achieved, goal)) if self.args.guide_feats else weight

    def update(
        self, task: Tensor, experience: Experience, train_actor: bool, source: Guide | None
    ) -> dict[str, Tensor]:
        batch, weight = self.sample(task, experience)
        if self.guide and train_actor:
            return self.guide.update(batch, weight, experience.success.rate, source) | self.learn(batch, train_actor)
        return self.learn(batch, train_actor)


LOWEST_LOG_VALUE = -5  # below it V says nothing; it maps to a reward of -1
EXPECTILE = 0.8  # above 0.5, V follows the better outcomes and not those of the exploring policy


class ValueRewardAgent(RewardAgent):
    """The default. V(s, a) is the discounted chance of success, and the knowledge reward is its logarithm."""

    def __init__(self, agents: int, suite: Suite, args: Args) -> None:
        super().__init__(agents, suite, args)
        self.critic = RewardNetwork(agents, 1, suite, args)  # the logit of V
        self.target = copy.deepcopy(self.critic)
        self.optimizer = torch.optim.Adam(self.critic.parameters(), args.reward_lr, fused=True)

    def reward(self, obs: Tensor, action: Tensor) -> Tensor:
        return (F.logsigmoid(self.target(obs, action)[..., 0]) / -LOWEST_LOG_VALUE).clamp(min=-1)

    @compiled_on_gpu
    def loss(self, batch: Batch) -> Tensor:
        with torch.no_grad():
            next_value = torch.sigmoid(self.target(batch.next_obs, batch.next_action)[..., 0])
            target = batch.hit + (1 - batch.hit) * (1 - batch.terminated) * self.args.reward_gamma * next_value  # Eq. 1
        logit = self.critic(batch.obs, batch.action)[..., 0]
        weight = torch.where(target > torch.sigmoid(logit.detach()), EXPECTILE, 1 - EXPECTILE)
        return (weight * F.binary_cross_entropy_with_logits(logit, target, reduction="none")).mean(-1).sum()

    def learn(self, batch: Batch, train_actor: bool) -> dict[str, Tensor]:
        loss = self.loss(batch)
        minimize(loss, self.optimizer)
        move_towards(self.target, self.critic, self.args.reward_tau)
        return {"losses/reward_critic_loss": loss.detach() / len(batch.obs)}


class PaperRewardAgent(RewardAgent):
    """Eq. 1 and 2 as written: a critic of the environment's reward, and an actor whose action is the reward."""

    def __init__(self, agents: int, suite: Suite, args: Args) -> None:
        super().__init__(agents, suite, args, guided=False)
        self.actor, self.critic = RewardNetwork(agents, 2, suite, args), RewardNetwork(agents, 1, suite, args)
        self.target = copy.deepcopy(self.critic)
        self.actor_optimizer = torch.optim.Adam(self.actor.parameters(), args.reward_actor_lr, fused=True)
        self.optimizer = torch.optim.Adam(self.critic.parameters(), args.reward_lr, fused=True)

    def sample(self, task: Tensor, experience: Experience) -> tuple[Batch, Tensor]:
        return experience.replay.gather(experience.replay.draw(task)), torch.zeros_like(task)

    def reward(self, obs: Tensor, action: Tensor) -> Tensor:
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

    def learn(self, batch: Batch, train_actor: bool) -> dict[str, Tensor]:
        loss, delta = self.critic_loss(batch)
        minimize(loss, self.optimizer)
        move_towards(self.target, self.critic, self.args.reward_tau)
        if train_actor:
            minimize(self.actor_loss(batch, delta), self.actor_optimizer)
        return {"losses/reward_critic_loss": loss.detach() / len(batch.obs)}


REWARD_AGENTS: dict[str, Callable[..., RewardAgent]] = {"value": ValueRewardAgent, "paper": PaperRewardAgent}


@torch.no_grad()
def add_knowledge(batch: Transitions, steps: Tensor, knowledge: Tensor, args: Args) -> Transitions:
    """Eq. 3. The knowledge reward of a transition's first decision stands for that of each of its `steps`."""
    knowledge = knowledge - knowledge.mean(1, keepdim=True) if args.center_knowledge else knowledge
    return batch._replace(reward=batch.reward + args.knowledge_weight * steps * knowledge)


# --- Advice
WORKING_ADVICE = 0.5  # the success rate from which advice is heeded in full
LEAST_HEED = 1 / 3  # advice that fails is still tried, because the guide may learn, and a failure may get halfway
HANDOVERS = 0.5  # the share of advised episodes that the policy takes over, to explore from where the guide got
EARLIEST_HANDOVER, LATEST_HANDOVER, NEVER = 5, 25, 1e9  # in decisions


class Advice(nn.Module):
    """Which episodes begin on the guide's actions: many where the advice works and the task's own policy does not."""

    def __init__(self, suite: Suite, args: Args) -> None:
        super().__init__()
        self.args, self.success, shape = args, SuccessRate(suite, first=1.0), (len(suite.tasks), args.num_envs)
        self.starting = nn.Buffer(torch.ones(shape, dtype=torch.bool))
        self.advised = nn.Buffer(torch.zeros(shape, dtype=torch.bool))
        self.left = nn.Buffer(torch.zeros(shape))  # decisions until the policy takes over
        self.arc, self.over_the_goal = nn.Buffer(torch.zeros(shape)), suite.over_the_goal
        self.needs_success = not (suite.has_feats and args.guide_feats)  # before the guide has anything to imitate

    def heed(self) -> Tensor:  # [tasks, 1]
        return (self.success.rate / WORKING_ADVICE).clamp(max=1)

    @torch.no_grad()
    def forward(self, obs: Tensor, action: Tensor, guide: Guide, own: SuccessRate, ready: Tensor) -> Tensor:
        chosen, handed_over, when, height = torch.rand(4, *self.left.shape, device=obs.device)
        share = ready * self.args.advice_share * (1 - own.rate) * self.heed().clamp(min=LEAST_HEED)
        share = share * (guide.trust > 0) if self.needs_success else share
        self.advised.copy_(torch.where(self.starting, chosen < share, self.advised))
        handover = EARLIEST_HANDOVER + when * (LATEST_HANDOVER - EARLIEST_HANDOVER)
        self.left.copy_(torch.where(self.starting, handover.where(handed_over < HANDOVERS, NEVER), self.left - 1))
        self.arc.copy_(torch.where(self.starting, self.args.advice_arc * height * (height > 0.5), self.arc))
        return where(self.advised & (self.left > 0), guide.net.advise(self.over_the_goal(obs, self.arc)), action)

    def add(self, step: Step, own: SuccessRate) -> dict[str, Tensor]:
        """An episode that ends counts for the advice or for the policy."""
        self.success.add(step.done * self.advised, step.success)
        own.add(step.done * ~self.advised, step.success)
        self.starting.copy_(step.done > 0)
        return {"advice/share": self.advised.float().mean(), "advice_success": self.success.rate}


# --- Synchronization weights
def softmax_of_inverse(x: Tensor) -> Tensor:
    """softmax(1 / x), continued to its limit: where some x is 0 or less, those tasks share all the weight."""
    return torch.softmax(1 / x.clamp(min=1e-30), 0)


TASK_WEIGHTS: dict[str, Callable[[Any], Tensor]] = {  # Table 3: from a `TaskWeights` to [tasks], in any scale
    "both": lambda w: torch.lerp(w.performance, w.similarity, w.args.similarity_share),
    "similarity": lambda w: w.similarity,
    "performance": lambda w: w.performance,
    "uniform": lambda w: torch.ones_like(w.weights),
}


class TaskWeights(nn.Module):
    """Section 4.2: the central agent samples more from unusual tasks and from lagging ones."""

    def __init__(self, suite: Suite, args: Args) -> None:
        super().__init__()
        self.args, self.mix = args, choose(TASK_WEIGHTS, args, "task_weights")
        tasks, window = len(suite.tasks), math.ceil(args.weight_window / args.num_envs)
        self.count = nn.Buffer(torch.zeros(1, dtype=torch.int64))
        self.hidden = nn.Buffer(torch.zeros(window, tasks, args.hidden_size))
        self.rewards = nn.Buffer(torch.zeros(window, tasks))
        self.similarity, self.performance, self.weights = (nn.Buffer(torch.ones(tasks) / tasks) for _ in range(3))
        self.register_load_state_dict_pre_hook(TaskWeights.from_format_1)

    def from_format_1(self, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        if f"{prefix}outcomes" in state:
            state[f"{prefix}rewards"] = state.pop(f"{prefix}outcomes")[:, 0]

    def add(self, hidden: Tensor, step: Step, success: SuccessRate) -> dict[str, Tensor]:
        slot, args = self.count % len(self.hidden), self.args
        self.hidden[slot], self.rewards[slot] = hidden.mean(1)[None], step.reward.mean(1)[None]
        seen = self.count.add_(1).clamp(max=len(self.hidden))

        features = self.hidden.sum(0) / seen  # H_i, [tasks, D]
        likeness = features @ features.mean(0) / math.sqrt(features.shape[1])  # Eq. 5
        standardized = torch.softmax(-F.layer_norm(likeness, likeness.shape), 0)
        self.similarity.copy_(standardized if args.standardize_similarity else softmax_of_inverse(likeness))
        by_success = args.performance_offset + success.rate[:, 0]
        recent = by_success if args.performance_measure == "success" else self.rewards.sum(0) / seen
        self.performance.copy_(softmax_of_inverse(recent))
        self.weights.copy_(F.normalize(self.mix(self), p=1, dim=0))
        return {
            "similarity_weight": self.similarity,
            "performance_weight": self.performance,
            "task_weight": self.weights,
        }

    def draw(self, rows: int) -> Tensor:  # tasks, [1, rows]
        cdf = self.weights.cumsum(0)
        return torch.searchsorted(cdf / cdf[-1], torch.rand(1, rows, device=cdf.device), right=True)


# --- Algorithm 1
def train(args: Args) -> dict[str, Any]:
    with Run(args, PolicyAgents.discrete) as run:
        if run.result:  # its folder holds it, finished
            return run.result
        central, shaping = args.reward_agent == "central", args.reward_agent != "none"
        distilling = shaping and not args.freeze_reward_agent  # the reward agent learns from the buffers
        run.require_start("learning_starts", *["reward_learning_starts"] * distilling)
        suite, envs = run.suite, run.envs
        replay, agents = Replay(suite, args, run.device), PolicyAgents(suite, args)
        episodes = Episodes(suite, args, by_length=args.guide_feats)
        weights, advice = TaskWeights(suite, args), Advice(suite, args)
        experience = Experience(suite, replay, episodes, agents.success)
        reward_agent = choose(REWARD_AGENTS, args, "reward_objective")(1 if central else len(suite.tasks), suite, args)
        guide, source = reward_agent.guide, None
        if args.reward_agent_file:  # Section 5.3
            run.load_reward_agent(reward_agent, args.freeze_reward_agent, optional=["guide"])
            source = copy.deepcopy(guide).to(run.device) if guide and guide.trust.any() else None
        elif args.freeze_reward_agent:
            raise Stop("--freeze-reward-agent needs --reward-agent-file")
        advising = bool(args.advice and shaping and guide and (source or distilling))
        parts = {"replay": replay, "episodes": episodes, "agents": agents, "reward_agent": reward_agent}
        run.attach(agents.actors, **parts, weights=weights, advice=advice)

        @run.graphed
        def act(raw_obs: Tensor, random_chance: Tensor, guide_ready: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            obs = suite.features(raw_obs)
            action, hidden = agents.act(obs)
            action = agents.explore(action, random_chance)
            return obs, advice(obs, action, guide, agents.success, guide_ready) if advising else action, hidden

        @run.graphed
        def store(obs: Tensor, action: Tensor, hidden: Tensor, step: Step) -> dict[str, Tensor]:
            episodes.add(replay.add(obs, action, step, suite, agents), step, replay)
            metrics = advice.add(step, agents.success)
            return (metrics if advising else {}) | (weights.add(hidden, step, agents.success) if central else {})

        @run.graphed
        def update_policy_agents(*due: bool) -> dict[str, Tensor]:
            batch, steps = episodes.policy_batch(replay.tasks, replay)
            if not shaping:
                return agents.update(batch, *due)
            with torch.no_grad():
                knowledge = reward_agent(batch.obs, batch.action, advice.heed())
            metrics = {"knowledge/mean": knowledge.mean(), "knowledge/std": knowledge.std(correction=0)}
            return metrics | agents.update(add_knowledge(batch, steps, knowledge, args), *due)

        @run.graphed
        def update_reward_agent(train_actor: bool) -> dict[str, Tensor]:
            task = weights.draw(args.reward_batch_size) if central else own_rows(replay, args)
            return reward_agent.update(task, experience, train_actor, source)

        reward_starts = args.learning_starts if args.reward_learning_starts is None else args.reward_learning_starts
        for i in run.iterations():
            learning = i > 0 and run.global_step >= args.learning_starts
            teaching = i > 0 and run.global_step >= reward_starts and distilling
            chance = agents.schedule(run.progress, learning)
            obs, action, hidden = act(envs.obs, chance, torch.tensor(bool(source or teaching)))
            envs.send(suite.to_env(action))  # the simulators work while the agents update
            for update in range(i * args.updates_per_step, (i + 1) * args.updates_per_step):
                if learning:
                    run.metrics |= update_policy_agents(*agents.due(update))
                if teaching and update % args.reward_frequency == 0:
                    train_actor = update // args.reward_frequency % args.reward_policy_frequency == 0
                    run.metrics |= update_reward_agent(train_actor)
            run.metrics |= store(obs, action, hidden, envs.receive())
        return run.finish(reward_agent if shaping else None, args.knowledge_weight / args.reward_scale, shared=central)


# --- Command line
@command
def main() -> None:
    train(parse(Args))


if __name__ == "__main__":
    main()
