"""PiCor with discrete actions: DQN on one task at a time, then a correction that weighs all tasks.

After "PiCor" (Bai et al., AAAI 2023). This discrete form is our adaptation.
The backbone is that of cenra_dqn.py. docs/baselines.md says where this departs from the authors' code.
"""

import copy
import itertools
import math
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple

from cenra_envs import Step, Suite
from cenra_utils.limits import Count, Fraction, NonNegative, Positive, Whole
from cenra_utils.run import Run, Settings, Storage, command, compiled_on_gpu, matmul_dtype, parse

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn


@dataclass
class Args(Settings):
    """The defaults are 2DMaze's. The tables below them change some for other suites, and a flag that you give wins."""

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

    # --- Flags of the tasks, buffers and networks for discrete actions
    env_id: str = "2dmaze"
    """a suite, or comma-separated Gymnasium ids with equal spaces"""
    total_timesteps: Count = 15_000
    """simulator steps per task, repeats counted, scoring excluded"""
    num_envs: Count = 8
    """environments per task"""
    action_repeat: Count = 1
    """simulator steps per decision; discounts are per decision"""
    episode_steps: Count | None = None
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
    learning_starts: Whole = 500
    """steps per task of random actions before the first policy update"""
    updates_per_step: Count = 2
    """updates after each decision of all environments"""
    hidden_size: Count = 128
    """units in each hidden layer"""
    layer_norm: bool = True
    """normalize the hidden layers"""
    gamma: Fraction = 0.97
    """the policy agents' discount"""
    reward_scale: Positive = 3.0
    """the factor on the environment's reward; success must outweigh the bonus that ending an episode gives up"""
    novelty_coef: NonNegative = 0.06
    """the factor on the novelty bonus; 0 turns it off"""
    goal_cells: bool = True
    """the bonus counts visits in cells that grow with the distance from the goal, where the suite has such cells"""
    random_hold: Count = 4
    """the longest that a random action is held, in decisions; the length is log-uniform"""

    # --- DQN flags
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

    # --- PiCor flags
    round_decisions: Count = 50
    """decisions between two corrections, each of which learns from them"""
    correction_steps: Whole = 10
    """actor steps in a correction"""
    correction_lr: Positive = 1e-4
    """the actor's learning rate in a correction"""
    clip_coef: Positive = 0.2
    """how far from 1 a correction is rewarded for moving an action's probability ratio"""
    gae_lambda: Fraction = 0.95
    """lambda of the advantage estimate"""

    # --- PiCor flags for discrete actions
    temperature: Positive = 0.1
    """the correction's policy is the softmax of the Q-values over this"""

    # --- Flags of shared networks
    widening: Count = 2
    """a network that all tasks share is this many times as wide as one that serves a single task"""

    # --- DQN's suites and presets
    suites: ClassVar[dict[str, dict[str, Any]]] = {
        "3dpickup": {"total_timesteps": 40_000, "updates_per_step": 1, "batch_size": 64},
        "outside": {"total_timesteps": 100_000, "buffer_size": 100_000, "gamma": 0.99, "reward_scale": 1.0},
    }
    # A view with no object in it may be next to another task's goal. Success must outweigh that knowledge reward.
    suites["3dpickup"] |= {"reward_scale": 10.0, "buffer_size": 60_000, "random_hold": 16, "curve_episodes": 2}
    suites["outside"] |= {"novelty_coef": 0.02, "learning_starts": 2_000, "updates_per_step": 4, "random_hold": 16}
    suites["outside"] |= {"exploration_fraction": 0.1, "end_e": 0.005}  # each random action is held, so few are many
    # Many actions change nothing in such states. A greedy policy sticks on one unless it is tried and time is dear.
    suites |= {"discrete-states": {"gamma": 0.97, "end_e": 0.05, "random_hold": 4}}
    suites |= {"goals": {"gamma": 0.95, "random_hold": 4, "success_share": 0.0, "n_step": 1, "novelty_coef": 1.0}}
    suites["goals"] |= {"end_e": 0.05}

    paper: ClassVar[dict[str, Any]] = {"batch_size": 128, "learning_rate": 2.5e-4, "anneal_lr": False}
    paper |= {"target_network_frequency": 500, "tau": 1.0, "double_q": False, "action_gap": 0.0}
    paper |= {"start_e": 1.0, "end_e": 0.05, "exploration_fraction": 1.0}
    presets: ClassVar[dict[tuple[str, Any], dict[str, Any]]] = {("preset", "paper"): paper}
    format_1: ClassVar[dict[str, Any]] = {}

    # --- The paper's Table 5, and the settings of runs that were stored in format 1
    paper |= {"num_envs": 1, "action_repeat": 1, "updates_per_step": 1, "learning_starts": 10_000, "gamma": 0.99}
    paper |= {"features": False, "hidden_size": 256, "layer_norm": False, "buffer_size": 1_000_000, "n_step": 1}
    paper |= {"reward_scale": 1.0, "novelty_coef": 0.0, "success_share": 0.0, "random_hold": 1}
    paper |= {"episode_steps": None, "bfloat16": False, "goal_keys": False}
    format_1 |= {"tasks": [], "eval_every": 0, "curve_episodes": 8, "input_scaling_file": None}
    format_1 |= {"success_share": 0.0, "n_step": 1, "n_step_waits": False, "goal_cells": False}
    format_1 |= {"goal_keys": False, "relabel_share": 0.0}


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


# --- The image encoder
class Encoder(nn.Module):
    """Passes vectors on. Images go through two convolutions whose windows tile them, which makes each a `Linear`."""

    def __init__(self, agents: int, shape: tuple[int, ...], args: Args, widening: int = 1) -> None:
        super().__init__()
        self.dtype, self.size = matmul_dtype(args), shape[0]
        self.layers = nn.ModuleList()
        if len(shape) == 3:
            rows, columns, channels = shape[0] // 8, shape[1] // 8, shape[2]
            first, second = 16 * widening, 32 * widening
            self.layers.extend([Linear(agents, 4 * 4 * channels, first), Linear(agents, 2 * 2 * first, second)])
            self.size = rows * columns * second
            # The order in which every window of both layers is a run of memory, for an image read four bytes at a time.
            order = torch.arange(math.prod(shape) // 4).view(rows, 2, 4, columns, 2, channels).permute(0, 3, 1, 4, 2, 5)
            self.order = nn.Buffer(order.flatten(), persistent=False)

    def forward(self, obs: Tensor) -> Tensor:  # [agents, batch, size]
        if not self.layers:
            return obs
        words = obs.flatten(2).view(torch.int32)
        x = words.gather(2, self.order.expand_as(words)).view(torch.uint8)
        x = x.to(self.dtype if self.training else torch.float32).sub_(128).mul_(1 / 64)
        for layer in self.layers:
            agents, inputs, _ = layer.get_parameter("weight").shape
            x = F.relu(layer(x.view(agents, -1, inputs)), inplace=True)
        return x.view(*obs.shape[:2], self.size)


# --- Q-networks
LAST_LEARNING_RATE = 0.05  # as a share of the first; not 0, so that an extended run still learns


class QNetworks(nn.Module):
    def __init__(self, encoder: Encoder, net: Any) -> None:
        super().__init__()
        self.encoder, self.net = encoder, net

    def values(self, obs: Tensor) -> Tensor:  # [tasks, batch, actions]
        return self.net(self.encoder(obs))

    def forward(self, obs: Tensor) -> Tensor:
        """The greedy action, which is scored and exported."""
        return self.values(obs).argmax(-1)


# --- PiCor's networks
class MultiHead(nn.Module):
    """A shared trunk with a head for each task. A row begins with its task's one-hot code, which picks the head."""

    def __init__(self, tasks: int, inputs: int, outputs: int, args: Args, twins: int = 1) -> None:
        super().__init__()
        self.tasks, self.twins = tasks, twins
        self.net = MLP(1, tasks + inputs, tasks * outputs, args, twins=twins, widening=args.widening)

    def forward(self, x: Tensor) -> Tensor:  # [twins * groups, batch, outputs]
        heads = self.net(x.view(self.twins, -1, x.shape[-1])).view(*x.shape[:2], self.tasks, -1)
        return (heads * x[..., : self.tasks, None]).sum(2)

    def heads(self, code: Tensor) -> dict[Tensor, Tensor]:
        """The heads' parameters, each with a mask of the entries that belong to the task with this code."""
        return {part: code.repeat_interleave(part.shape[-1] // self.tasks) > 0 for part in self.net.head.parameters()}


def take_turn(loss: Tensor, optimizer: torch.optim.Optimizer, own: dict[Tensor, Tensor]) -> None:
    """A step that leaves alone what lies outside the masks. Adam's momentum would move the other tasks' parts too."""
    kept = [
        (tensor.detach(), mask, tensor.detach().clone())
        for part, mask in own.items()
        for tensor in (part, *(value for name, value in optimizer.state[part].items() if name != "step"))
    ]
    minimize(loss, optimizer)
    for tensor, mask, before in kept:
        tensor.copy_(torch.where(mask, tensor, before))


def coded(obs: Tensor, codes: Tensor | None = None) -> Tensor:
    """Puts a task's code before each of its rows. Without `codes`, obs has the rows of all tasks, in their order."""
    codes = torch.eye(len(obs), device=obs.device) if codes is None else codes
    return torch.cat([codes[:, None].expand(*obs.shape[:2], -1), obs], -1)


# --- PiCor with DQN
class Turns(MultiHead):
    """Reads the rows of all tasks in their order, or those of the one task whose code is `turn`."""

    def __init__(self, tasks: int, inputs: int, outputs: int, args: Args) -> None:
        super().__init__(tasks, inputs, outputs, args)
        self.turn = nn.Buffer(torch.zeros(1, tasks), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(coded(x, None if len(x) == self.tasks else self.turn))


class Values(nn.Sequential):
    def __init__(self, suite: Suite, args: Args) -> None:
        encoder = Encoder(1, suite.feature_shape, args, args.widening)
        super().__init__(encoder, Turns(len(suite.tasks), encoder.size, 1, args))
        self.learning_rate = args.learning_rate


class PolicyAgents(Explorers):
    """Policy optimization: the tasks take turns at the shared network."""

    discrete = True

    def __init__(self, suite: Suite, args: Args) -> None:
        super().__init__(suite, args)
        encoder = Encoder(1, suite.feature_shape, args, args.widening)
        self.actors = QNetworks(encoder, Turns(len(suite.tasks), encoder.size, suite.action_size, args))
        # --- DQN's optimizer
        self.targets = copy.deepcopy(self.actors)
        self.optimizer = torch.optim.Adam(self.actors.parameters(), args.learning_rate, fused=True)
        self.learning_rate = nn.Buffer(torch.tensor(args.learning_rate))

    def schedule(self, progress: float, learning: bool) -> Tensor:
        """Sets the learning rate and returns epsilon, as tensors: a CUDA graph would keep a number's first value."""
        args, share = self.args, min(progress / self.args.exploration_fraction, 1.0)
        self.optimizer.param_groups[0]["lr"] = self.learning_rate
        if args.anneal_lr:
            self.learning_rate.fill_(args.learning_rate * max(1 - progress, LAST_LEARNING_RATE))
        return torch.tensor(args.start_e + share * (args.end_e - args.start_e) if learning else 1.0)

    def due(self, update: int) -> tuple[bool]:
        return (update % self.args.target_network_frequency == 0,)

    # --- DQN's loss
    @compiled_on_gpu
    def loss(self, batch: Transitions) -> Tensor:  # [tasks]
        with torch.no_grad():
            next_values = self.targets.values(batch.next_obs)
            best = self.actors(batch.next_obs) if self.args.double_q else next_values.argmax(-1)
            target = batch.reward + batch.discount * next_values.gather(2, best[..., None])[..., 0]
        values = self.actors.values(batch.obs)
        q = values.gather(2, batch.action[..., None])[..., 0]
        target = target - self.args.action_gap * (values.amax(-1) - q).detach()
        return ((q - target) ** 2).mean(-1)

    # --- PiCor's turns with DQN
    def update(self, task: Tensor, batch: Transitions, move_targets: bool) -> dict[str, Tensor]:
        """On the rows of one task, [1, batch]."""
        code = torch.eye(self.actors.net.tasks, device=task.device)[task]
        for network in (self.actors, self.targets):
            network.net.turn.copy_(code)
        take_turn((loss := self.loss(batch)).sum(), self.optimizer, self.actors.net.heads(code))
        if move_targets:
            move_towards(self.targets, self.actors, self.args.tau)
        return {"losses/td_loss": loss.detach().mean()}

    def log_density(self, batch: Batch) -> Tensor:
        log_chances = (self.actors.values(batch.obs) / self.args.temperature).log_softmax(-1)
        return log_chances.gather(2, batch.action[..., None])[..., 0]

    def correction_weights(self) -> Tensor | float:
        """DQN has no temperatures by which to weigh the tasks."""
        return 1 / self.actors.net.tasks

    # --- A shared Q-network's exploration
    @torch.no_grad()
    def act(self, obs: Tensor) -> tuple[Tensor]:
        return (self.actors(obs),)


# --- Policy correction
class Correction(nn.Module):
    """Clipped policy-gradient steps on every task's latest round. Tensors are [tasks, decisions * envs]."""

    def __init__(self, suite: Suite, args: Args, agents: PolicyAgents, replay: Replay) -> None:
        super().__init__()
        self.args, self.decisions = args, min(args.round_decisions, replay.capacity)
        self.value = Values(suite, args)
        self.done = nn.Buffer(torch.zeros(len(suite.tasks), self.decisions, args.num_envs))  # the newest last
        self.actor_optimizer = torch.optim.Adam(agents.actors.parameters(), args.correction_lr, fused=True)
        self.value_optimizer = torch.optim.Adam(self.value.parameters(), self.value.learning_rate, fused=True)

    def add(self, step: Step) -> None:
        self.done.copy_(torch.cat([self.done[:, 1:], step.done[:, None]], 1))

    def latest(self, replay: Replay) -> tuple[Batch, Tensor]:
        """The round's decisions, and their policy reward."""
        task, time, env = (torch.arange(size, device=self.done.device) for size in self.done.shape)
        time = time + replay.storage.written - self.decisions
        row = replay.row(time[:, None], task[:, None, None], env).flatten(1)
        return replay.gather(row), replay.policy_reward(row)

    @torch.no_grad()
    def advantages(self, batch: Batch, reward: Tensor) -> tuple[Tensor, Tensor]:
        """Generalized advantage estimates, standardized in each task, and the returns that the raw ones imply."""
        value, next_value = self.value(batch.obs)[..., 0], self.value(batch.next_obs)[..., 0]
        advantage = reward + self.args.gamma * (1 - batch.terminated) * next_value - value
        by_time, carry = advantage.view_as(self.done), self.args.gamma * self.args.gae_lambda * (1 - self.done)
        for time in reversed(range(self.decisions - 1)):
            by_time[:, time] += carry[:, time] * by_time[:, time + 1]
        return F.layer_norm(advantage, advantage.shape[1:]), value + advantage

    @compiled_on_gpu
    def loss(self, agents: PolicyAgents, batch: Batch, before: Tensor, advantage: Tensor) -> Tensor:
        ratio = (agents.log_density(batch) - before).clamp(max=10).exp()
        clipped = ratio.clamp(1 - self.args.clip_coef, 1 + self.args.clip_coef)
        by_task = -torch.minimum(ratio * advantage, clipped * advantage).mean(-1)
        return (agents.correction_weights() * by_task).sum()

    def update(self, agents: PolicyAgents, batch: Batch, reward: Tensor) -> dict[str, Tensor]:
        with torch.no_grad():
            before = agents.log_density(batch)
        advantage, returns = self.advantages(batch, reward)
        metrics = {}
        for _ in range(self.args.correction_steps):
            minimize(actor_loss := self.loss(agents, batch, before, advantage), self.actor_optimizer)
            minimize(value_loss := F.mse_loss(self.value(batch.obs)[..., 0], returns), self.value_optimizer)
            metrics = {"losses/correction_loss": actor_loss.detach(), "losses/value_loss": value_loss.detach()}
        return metrics


# --- PiCor's loop
def train(args: Args) -> dict[str, Any]:
    with Run(args, PolicyAgents.discrete) as run:
        if run.result:  # its folder holds it, finished
            return run.result
        run.require_start("learning_starts")
        suite, envs = run.suite, run.envs
        replay, agents = Replay(suite, args, run.device), PolicyAgents(suite, args)
        episodes, correction = Episodes(suite, args), Correction(suite, args, agents, replay)
        run.attach(agents.actors, replay=replay, episodes=episodes, agents=agents, correction=correction)

        @run.graphed
        def act(raw_obs: Tensor, random_chance: Tensor) -> tuple[Tensor, Tensor]:
            obs = suite.features(raw_obs)
            return obs, agents.explore(agents.act(obs)[0], random_chance)

        @run.graphed
        def store(obs: Tensor, action: Tensor, step: Step) -> None:
            episodes.add(replay.add(obs, action, step, suite, agents), step, replay)
            agents.success.add(step.done, step.success)
            correction.add(step)

        @run.graphed
        def optimize_one_task(task: Tensor, *due: bool) -> dict[str, Tensor]:
            return agents.update(task, episodes.policy_batch(replay.tasks[task], replay)[0], *due)

        # --- PiCor's correction with DQN
        rate = correction.actor_optimizer.param_groups[0]["lr"] = agents.learning_rate.clone()

        @run.graphed
        def correct() -> dict[str, Tensor]:
            """Its learning rate falls with DQN's, which late in a run could not repair what a correction spoils."""
            rate.copy_(agents.learning_rate * (args.correction_lr / args.learning_rate))
            return correction.update(agents, *correction.latest(replay))

        # --- PiCor's rounds
        for i in run.iterations():
            learning = i > 0 and run.global_step >= args.learning_starts
            obs, action = act(envs.obs, agents.schedule(run.progress, learning))
            envs.send(suite.to_env(action))  # the simulators work while the agents update
            for task in torch.arange(len(suite.tasks))[:, None] if learning else ():  # each task has its turn
                for update in range(i * args.updates_per_step, (i + 1) * args.updates_per_step):
                    run.metrics |= optimize_one_task(task, *agents.due(update))
            store(obs, action, envs.receive())
            if learning and (i + 1) % args.round_decisions == 0:
                run.metrics |= correct()
        return run.finish()


# --- Command line
@command
def main() -> None:
    train(parse(Args))


if __name__ == "__main__":
    main()
