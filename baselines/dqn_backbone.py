"""Independent DQN agents, one for each task: the backbone that the *_dqn.py files here import.

Each task trains Double DQN with n-step returns, a count-based exploration bonus and oversampling of successful
episodes, and in a goal environment with hindsight experience replay (HER). Equation numbers are those of
the CenRA paper: docs/algorithm.md.
"""

import copy
import itertools
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple

os.environ.setdefault("GOMP_SPINCOUNT", "10000")  # before torch loads; its idle threads would starve the simulators

from cenra_envs import Step, Suite
from cenra_utils.flag_types import Fraction, Seed
from cenra_utils.run import Run, Settings, Storage, command, compiled_on_gpu, matmul_dtype, memory, parse

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn


# --- Run flags
@dataclass
class RunArgs(Settings):
    exp_name: str = ""
    """the name of this experiment; the script's if empty"""
    seed: Seed = 1
    """the seed of the networks, the sampling and the environments"""
    split: Literal["train", "test"] = "train"
    """the suite's training tasks, or its held-out ones"""
    tasks: list[str] = field(default_factory=list)
    """only these of the suite's tasks, from either split"""
    env_kwargs: list[str] = field(default_factory=list)
    """KEY=VALUE pairs for gymnasium.make"""
    preset: Literal["default", "paper"] = "default"
    """the set of defaults"""
    like: str | None = None
    """a run directory, from which to take every setting that you do not give"""
    run_dir: str | None = None
    """where to write or resume; if None, runs/{env_id}__{exp_name}__{seed}__{time}"""
    checkpoint_seconds: PositiveFloat = 300.0
    """time between checkpoints"""
    eval_episodes: PositiveInt = 100
    """episodes per task in the final evaluation"""
    eval_every: NonNegativeInt | None = None
    """steps per task between evaluations; 0 turns them off; if None, a tenth of the run"""
    curve_episodes: PositiveInt = 8
    """episodes per task in each evaluation before the final one"""
    features: bool = True
    """networks see the suite's features, not the raw observation"""
    goal_keys: bool = True
    """use a goal environment's achieved_goal, desired_goal and compute_reward"""
    info_goal: bool = True
    """add info["goal"] of reset to the observation, where an environment gives it"""
    grid_features: bool = True
    """networks see MiniGrid's view as the offsets of its objects, and completing its mission counts as a success"""
    demonstrations: str | None = None
    """a directory with a Minari dataset for each of some tasks, which fill the buffers before training"""
    input_scaling_file: str | None = None
    """scale the inputs as this reward_agent.pt does, to compare with a run that starts from it"""
    source_policy: bool = False
    """each policy agent starts from the best policy agent of the run that saved that file"""
    cuda: bool = True
    """use a GPU if there is one"""
    bfloat16: bool = True
    """train hidden layers in bfloat16 where the hardware has it"""
    num_workers: NonNegativeInt | None = None
    """simulator processes; 0 steps the environments in this one; if None, fitted to the cores"""
    num_threads: PositiveInt | None = None
    """torch's CPU threads; if None, fitted to the cores"""
    compile: Literal["auto", "always", "never"] = "auto"
    """compile the updates; auto does so on a GPU, and on a CPU from 2,000 iterations"""
    capture_video: bool = False
    """record a video of one evaluation episode of each task"""
    tensorboard: bool = False
    """write TensorBoard events in the run directory"""
    track: bool = False
    """log to Weights & Biases"""
    wandb_project_name: str = "cenra"
    """the wandb project"""
    wandb_entity: str | None = None
    """the wandb team or user"""


# --- DQN flags
@dataclass
class BackboneArgs(RunArgs):
    env_id: str = "2dmaze"
    """a suite, or comma-separated Gymnasium ids"""
    total_timesteps: PositiveInt = 15_000
    """simulator steps per task, repeats counted, evaluation excluded"""
    num_envs: PositiveInt = 8
    """environments per task"""
    action_repeat: PositiveInt = 1
    """simulator steps per agent step; discounts are per agent step"""
    episode_steps: PositiveInt | None = None
    """truncates training episodes; evaluation uses the full length"""
    buffer_size: PositiveInt = 1_000_000
    """transitions kept per task"""
    batch_size: PositiveInt = 128
    """transitions per task in a policy update"""
    success_share: Fraction = 0.2
    """the share of that batch which is sampled from successful episodes"""
    relabel_share: Fraction = 0.8
    """in a goal environment, the share of that batch which HER relabels with a future goal"""
    approximate_relabel_share: Fraction = 0.5
    """that share where reaching a goal only approximates success; it falls as the task is solved"""
    n_step: PositiveInt = 3
    """agent steps whose rewards a TD target sums"""
    n_step_waits: bool = False
    """use one-step targets until a task's first success, since random actions bias longer ones"""
    learning_starts: NonNegativeInt = 500
    """steps per task of random actions before the first policy update"""
    updates_per_step: PositiveInt = 2
    """updates after each agent step of all environments"""
    hidden_size: PositiveInt = 128
    """units in each hidden layer"""
    layer_norm: bool = True
    """normalize the hidden layers"""
    gamma: Fraction = 0.97
    """the policy agents' discount"""
    reward_scale: PositiveFloat = 3.0
    """the factor on the environment's reward; success must outweigh the bonus that termination forfeits"""
    novelty_coef: NonNegativeFloat = 0.06
    """the factor on the count-based exploration bonus; 0 turns it off"""
    random_hold: PositiveInt = 4
    """the most agent steps for which a random action is repeated; the duration is log-uniform"""
    start_e: Fraction = 1.0
    """the initial epsilon, the probability of starting a random action"""
    end_e: Fraction = 0.02
    """the final epsilon"""
    exploration_fraction: PositiveFloat = 0.5
    """the share of the run over which epsilon decays"""
    learning_rate: PositiveFloat = 1e-3
    """the Q-networks' learning rate"""
    anneal_lr: bool = True
    """decay that rate linearly to a twentieth, so that the greedy policy converges"""
    target_network_frequency: PositiveInt = 1
    """updates between target network updates"""
    tau: Fraction = 0.02
    """the target smoothing coefficient"""
    double_q: bool = True
    """Double DQN: the Q-network chooses the next action and the target network evaluates it"""
    action_gap: Fraction = 0.6
    """advantage learning: the TD target loses this share of the action's gap to the greedy one"""


# --- Defaults of DQN
@dataclass
class Args(BackboneArgs):
    """The fields are 2DMaze's defaults. `suites` and `presets` override them, and a flag that you give wins."""

    # fmt: off
    suites: ClassVar[dict[str, dict[str, Any]]] = {
        "3dpickup": {
            "total_timesteps": 40_000, "buffer_size": 60_000, "updates_per_step": 1, "batch_size": 64,
            "random_hold": 16, "curve_episodes": 2,
            "reward_scale": 10.0,  # success must outweigh the knowledge reward near another task's goal
        },
        "outside": {
            "total_timesteps": 100_000, "buffer_size": 100_000, "learning_starts": 2_000, "updates_per_step": 4,
            "gamma": 0.99, "reward_scale": 1.0, "novelty_coef": 0.02,
            "random_hold": 16, "exploration_fraction": 0.1, "end_e": 0.005,  # low, since random actions repeat
        },
        # Many actions leave such a state unchanged, and a greedy policy would repeat one for ever.
        "discrete-states": {"gamma": 0.97, "end_e": 0.05, "random_hold": 4},
        "grid-worlds": {"gamma": 0.95, "reward_scale": 10.0, "novelty_coef": 0.06},
        "goals": {
            "gamma": 0.95, "success_share": 0.0, "n_step": 1, "novelty_coef": 1.0, "random_hold": 4, "end_e": 0.05,
        },
    }
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "paper": {  # Table 5, with our additions turned off
            "num_envs": 1, "action_repeat": 1, "episode_steps": None, "features": False, "goal_keys": False,
            "hidden_size": 256, "layer_norm": False, "bfloat16": False, "gamma": 0.99, "n_step": 1,
            "buffer_size": 1_000_000, "batch_size": 128, "learning_starts": 10_000, "updates_per_step": 1,
            "reward_scale": 1.0, "novelty_coef": 0.0, "success_share": 0.0, "random_hold": 1,
            "approximate_relabel_share": 0.0,
            "learning_rate": 2.5e-4, "anneal_lr": False, "target_network_frequency": 500, "tau": 1.0,
            "double_q": False, "action_gap": 0.0, "start_e": 1.0, "end_e": 0.05, "exploration_fraction": 1.0,
        },
    }
    # fmt: on


# --- Ensemble networks
class EnsembleLinear(nn.Module):
    """The same layer of many networks. All agents start from equal weights, so that Eq. 5 can compare them."""

    def __init__(self, agents: int, inputs: int, outputs: int, twins: int = 1) -> None:
        super().__init__()
        memory.check_layer(twins * agents * inputs * outputs, "--hidden-size")
        weight = torch.empty(twins, inputs, outputs).uniform_(-1, 1) / math.sqrt(inputs)
        self.weight = nn.Parameter(weight.repeat_interleave(agents, 0))
        self.bias = nn.Parameter(torch.zeros(twins * agents, 1, outputs))

    def forward(self, x: Tensor) -> Tensor:  # [twins * agents, batch, inputs] -> [..., outputs]
        return torch.baddbmm(self.bias.to(x.dtype), x, self.weight.to(x.dtype))


class EnsembleHead(EnsembleLinear):
    """A float32 output layer. With so few outputs, a CPU is many times faster on column-major weights."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x, self.weight.mT.clone(memory_format=torch.contiguous_format).mT)


class MLP(nn.Module):
    """Independent networks, evaluated in one batched matrix product per layer."""

    def __init__(
        self, agents: int, inputs: int, outputs: int, args: Settings, depth: int = 2, twins: int = 1, widening: int = 1
    ) -> None:
        super().__init__()
        sizes = [inputs] + [args.hidden_size * widening] * depth
        self.layers = nn.ModuleList(EnsembleLinear(agents, *pair, twins) for pair in itertools.pairwise(sizes))
        self.head = EnsembleHead(agents, sizes[-1], outputs, twins)
        self.layer_norm = args.layer_norm
        self.dtype = matmul_dtype(args)

    def get_hidden(self, x: Tensor) -> Tensor:
        x = x.to(self.dtype if self.training else torch.float32)
        for layer in self.layers:
            x = layer(x)
            x = F.relu(F.layer_norm(x, x.shape[-1:]) if self.layer_norm else x, inplace=True)
        return x.float()

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.get_hidden(x))


def minimize(loss: Tensor, optimizer: torch.optim.Optimizer) -> None:
    optimizer.zero_grad()
    loss.backward(inputs=optimizer.param_groups[0]["params"])
    optimizer.step()


def soft_update(target: nn.Module, online: nn.Module, tau: float) -> None:
    get_ema_multi_avg_fn(decay=1 - tau)(list(target.parameters()), list(online.parameters()), None)


# --- Q-networks
class Encoder(nn.Module):
    """The identity on vectors. On images, two convolutions with non-overlapping windows, as linear layers."""

    def __init__(self, agents: int, shape: tuple[int, ...], args: Settings, widening: int = 1) -> None:
        super().__init__()
        self.dtype = matmul_dtype(args)
        self.size = shape[0]
        self.layers = nn.ModuleList()
        if len(shape) == 3:
            height, width, channels = shape
            self.layers.append(EnsembleLinear(agents, 4 * 4 * channels, 16 * widening))
            self.layers.append(EnsembleLinear(agents, 2 * 2 * 16 * widening, 32 * widening))
            self.size = height // 8 * (width // 8) * 32 * widening
            # A permutation of the image's 4-byte words that makes every window of both layers contiguous.
            order = torch.arange(math.prod(shape) // 4).view(height // 8, 2, 4, width // 8, 2, channels)
            self.order = nn.Buffer(order.permute(0, 3, 1, 4, 2, 5).flatten(), persistent=False)

    def forward(self, obs: Tensor) -> Tensor:  # [groups, batch, size]
        if not self.layers:
            return obs
        words = obs.flatten(2).view(torch.int32)
        x = words.gather(2, self.order.expand_as(words)).view(torch.uint8)
        x = x.to(self.dtype if self.training else torch.float32).sub_(128).mul_(1 / 64)
        for layer in self.layers:
            agents, inputs, _ = layer.get_parameter("weight").shape
            x = F.relu(layer(x.view(agents, -1, inputs)), inplace=True)
        return x.view(*obs.shape[:2], self.size)


class QNetworks(nn.Module):
    def __init__(self, encoder: Encoder, net: Any) -> None:
        super().__init__()
        self.encoder = encoder
        self.net = net

    def get_values(self, obs: Tensor) -> Tensor:  # [tasks, batch, actions]
        return self.net(self.encoder(obs))

    def forward(self, obs: Tensor) -> Tensor:
        """Returns the greedy action, which is evaluated and exported."""
        return self.get_values(obs).argmax(-1)

    def get_hidden(self, obs: Tensor) -> Tensor:
        return self.net.get_hidden(self.encoder(obs))


# --- Replay buffer
class Batch(NamedTuple):
    """Stored transitions, [agents, batch, ...]. Observations are stored as the suite's features."""

    obs: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor
    next_action: Tensor
    terminated: Tensor
    is_success: Tensor
    cells: Tensor  # the discretized next state
    achieved: Tensor  # the next state's achieved goal
    is_first: Tensor  # the transition began an episode
    substeps: Tensor  # in a goal environment, what HER needs of each repeat of the action
    task: Tensor  # the task's index


class Transitions(NamedTuple):
    """n-step transitions, [tasks, batch, ...]. The TD target is reward + discount * the value of next_obs."""

    obs: Tensor
    action: Tensor
    reward: Tensor
    discount: Tensor
    next_obs: Tensor
    from_success: Tensor  # sampled from a successful episode, and not relabelled


def gather_rows(column: Tensor, index: Tensor) -> Tensor:
    return column.index_select(0, index.flatten()).unflatten(0, index.shape)


def where_rows(condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    """torch.where, with `condition` broadcast over the trailing dimensions."""
    return torch.where(condition.view(*condition.shape, *[1] * (if_true.dim() - condition.dim())), if_true, if_false)


class ReplayBuffer(nn.Module):
    """Every task's buffer D_i, as one ring of [time, tasks, envs], and its state visit counts."""

    def __init__(self, suite: Suite, args: Args, device: torch.device) -> None:
        super().__init__()
        self.args = args
        self.with_goal = suite.with_goal
        self.relabel_reward = suite.relabel_reward
        self.num_tasks = len(suite.tasks)
        memory.check_batch(self.num_tasks * args.batch_size, args.hidden_size, args, "--batch-size")
        transition_count = min(args.buffer_size, math.ceil(args.total_timesteps / args.action_repeat))
        self.capacity = math.ceil(transition_count / args.num_envs) + suite.demonstration_length
        raw_obs = suite.blank_obs(args.num_envs)
        obs = suite.features(raw_obs)
        action = suite.blank_action(args.num_envs)
        scalar = torch.zeros(raw_obs.shape[:2])
        derived = suite.cells(raw_obs), suite.achieved(raw_obs)
        substeps = suite.blank_substeps(args.num_envs, args.action_repeat)
        example = Batch(obs, action, scalar, obs, action, scalar, scalar, *derived, scalar, substeps, scalar.long())
        self.storage = Storage(example, self.capacity, device)
        self.ring = Batch(*self.storage.columns)
        self.flat = Batch(*(column.flatten(0, 2) for column in self.ring))  # views, addressed by `get_index`
        self.tasks = nn.Buffer(torch.arange(self.num_tasks)[:, None].repeat(1, args.batch_size))
        self.visits = nn.Buffer(torch.zeros(self.num_tasks, suite.num_cells, dtype=torch.int64))
        self.cell_weights = nn.Buffer(torch.tensor(suite.cell_weights))
        self.is_one_step = nn.Buffer(torch.full([self.num_tasks], args.n_step_waits))
        self.success_terminates = nn.Buffer(torch.full([self.num_tasks], suite.approximate_goals))
        self.oldest_time = nn.Buffer(torch.zeros(scalar.shape, dtype=torch.int64))  # of each environment's data

    def add(self, obs: Tensor, action: Tensor, step: Step, suite: Suite, agents: PolicyAgents) -> None:
        """Stores one transition of every environment, with the action that the policy would take next."""
        next_obs = suite.features(step.next_obs)
        task = self.tasks[:, :1].expand_as(step.reward)
        new = Batch(
            obs=obs,
            action=action,
            reward=step.reward,
            next_obs=next_obs,
            next_action=agents.act(next_obs),
            terminated=step.terminated,
            is_success=step.is_success,
            cells=suite.cells(step.next_obs),
            achieved=suite.achieved(step.next_obs),
            is_first=step.is_first,
            substeps=suite.encode_substeps(step, task),
            task=task,
        )
        time = self.storage.written[None]
        previous = (time - 1) % self.capacity  # unless its episode ended, `action` is its real next action
        self.ring.next_action[previous] = where_rows(step.is_first > 0, self.ring.next_action[previous][0], action)
        for column, value in zip(self.ring, new, strict=True):
            column[time % self.capacity] = value[None]
        self.visits.scatter_add_(1, new.cells.flatten(1), torch.ones_like(new.cells.flatten(1)))
        self.is_one_step.logical_and_(~step.is_success.any(1))
        self.success_terminates.logical_or_((step.is_success * step.terminated).any(1))
        self.storage.written.add_(1)
        self.oldest_time.clamp_(min=self.storage.written - self.capacity)

    def get_index(self, time: Tensor, task: Tensor, env: Tensor) -> Tensor:
        return (time % self.capacity * self.num_tasks + task) * self.args.num_envs + env

    def sample_indices(self, task: Tensor) -> Tensor:
        """Samples a transition uniformly for each entry of `task`."""
        sample = torch.randint_like(task, 2**62)
        env = sample % self.args.num_envs
        oldest_time = self.oldest_time[task, env]
        time = oldest_time + sample // self.args.num_envs % (self.storage.written - oldest_time)
        return self.get_index(time, task, env)

    def get_batch(self, index: Tensor) -> Batch:
        return Batch(*(gather_rows(column, index) for column in self.flat))

    def get_visits(self, index: Tensor) -> Tensor:
        task = self.flat.task.take(index)
        return self.visits.take(task[..., None] * self.visits.shape[1] + gather_rows(self.flat.cells, index))

    def get_bonus(self, index: Tensor) -> Tensor:
        """Returns the count-based bonus, from the current counts."""
        return ((self.get_visits(index) + 1.0).rsqrt() * self.cell_weights).sum(-1)

    def get_policy_reward(self, index: Tensor, env_reward: Tensor) -> Tensor:
        return self.args.reward_scale * env_reward + self.args.novelty_coef * self.get_bonus(index)

    def get_transitions(
        self, index: Tensor, from_success: Tensor, goal: Any, relabel: Any
    ) -> tuple[Transitions, Tensor]:
        """Returns the n-step transitions from `index`, under `goal` where `relabel`, and their sums of gamma^k."""
        args = self.args
        flat = self.flat
        stride = self.num_tasks * args.num_envs
        k = torch.arange(args.n_step, device=index.device)
        path = (index[..., None] + k * stride) % len(flat.task)  # [tasks, batch, n_step]
        task = flat.task.take(index)[..., None].expand_as(path)
        is_boundary = (flat.is_first.take(path) > 0) | (path // stride == self.storage.written % self.capacity)
        mask = ((is_boundary | self.is_one_step.take(task)) & (k > 0)).cumsum(-1) == 0
        path = torch.where(mask, path, index[..., None])
        reward = flat.reward.take(path)
        terminated = flat.terminated.take(path)
        if goal is not None:
            success_terminates = self.success_terminates.take(task)
            stored = reward, gather_rows(flat.achieved, path), gather_rows(flat.substeps, path)
            her_reward, is_success = self.relabel_reward(*stored, goal[:, :, None], task, success_terminates)
            her_terminated = (terminated * (1 - flat.is_success.take(path))).maximum(is_success & success_terminates)
            reward = where_rows(relabel, her_reward, reward)
            terminated = where_rows(relabel, her_terminated, terminated)
            mask = mask & (terminated.cumsum(-1) == terminated)
        length = mask.sum(-1, keepdim=True)
        weights = mask * args.gamma**k
        discount = (args.gamma**length * (1 - terminated.gather(2, length - 1)))[..., 0]
        obs = gather_rows(flat.obs, index)
        next_obs = gather_rows(flat.next_obs, path.gather(2, length - 1)[..., 0])
        if goal is not None:
            obs = where_rows(relabel, self.with_goal(obs, goal), obs)
            next_obs = where_rows(relabel, self.with_goal(next_obs, goal), next_obs)
        reward = (weights * self.get_policy_reward(path, reward)).sum(-1)
        action = gather_rows(flat.action, index)
        return Transitions(obs, action, reward, discount, next_obs, from_success), weights.sum(-1)


# --- Episode sampling
INDEXED_EPISODES = 4096  # per task; transitions of older episodes are only sampled uniformly
SUCCESS_PSEUDOCOUNT = 2  # n successes get n / (n + 2) of their share of a batch, so that one is not overfitted
GOAL_CANDIDATES = 1024  # stored states per task, from which an update samples its HER goals


def to_cdf(weights: Tensor) -> Tensor:
    """Returns the tasks' cumulative distributions as one vector, in which task i's rises from i to i + 1."""
    total = weights.flatten(1).double().cumsum(1)
    return (torch.arange(len(total), device=total.device)[:, None] + total / total[:, -1:]).flatten()


def sample_cdf(cdf: Tensor, task: Tensor) -> Tensor:
    return torch.searchsorted(cdf, task + torch.rand(task.shape, device=task.device).double(), right=True)


def sample_range(start: Tensor, end: Tensor) -> Tensor:
    return start + (torch.rand(start.shape, device=start.device) * (end - start)).long()


class EpisodeIndex(nn.Module):
    """The time span and success of the latest episodes, [tasks, envs, slots]."""

    def __init__(self, suite: Suite, args: Args) -> None:
        super().__init__()
        self.args = args
        self.relabel_share = args.relabel_share * suite.exact_goals
        self.approximate_relabel_share = args.approximate_relabel_share * suite.approximate_goals
        shape = len(suite.tasks), args.num_envs, math.ceil(INDEXED_EPISODES / args.num_envs)
        self.slot = nn.Buffer(torch.zeros(*shape[:2], 1, dtype=torch.int64))  # of each running episode
        self.start = nn.Buffer(torch.zeros(shape, dtype=torch.int64))
        self.end = nn.Buffer(torch.zeros(shape, dtype=torch.int64))  # exclusive
        self.success = nn.Buffer(torch.zeros(shape))
        self.success_cdf = nn.Buffer(torch.zeros(math.prod(shape), dtype=torch.float64))
        self.length_cdf = nn.Buffer(torch.zeros(math.prod(shape), dtype=torch.float64))
        self.success_sampling_scale = nn.Buffer(torch.zeros(shape[0]))

    def add(self, step: Step, replay: ReplayBuffer) -> None:
        """Indexes the transitions that `replay` has just stored."""
        is_first = step.is_first[..., None] > 0
        time = replay.storage.written
        self.slot.copy_((self.slot + is_first) % self.start.shape[-1])
        self.start.scatter_(2, self.slot, torch.where(is_first, time - 1, self.start.gather(2, self.slot)))
        self.start.clamp_(min=replay.oldest_time[..., None])
        self.end.scatter_(2, self.slot, time.expand_as(self.slot))
        length = (self.end - self.start).relu()
        self.length_cdf.copy_(to_cdf(length))

        self.success.scatter_(2, self.slot, step.episode_success[..., None])
        self.success.mul_(length > 0)
        success_count = self.success.sum((1, 2))
        self.success_sampling_scale.copy_(success_count / (success_count + SUCCESS_PSEUDOCOUNT))
        self.success_cdf.copy_(to_cdf(where_rows(success_count > 0, self.success, (length > 0).float())))

    def sample_episodes(self, task: Tensor, cdf: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns, for each entry of `task`, an episode's environment and start, and a uniform time within it."""
        episode = sample_cdf(cdf, task)
        start = self.start.take(episode)
        return episode // self.start.shape[2] % self.args.num_envs, start, sample_range(start, self.end.take(episode))

    def sample_indices(self, task: Tensor, replay: ReplayBuffer, success_share: float) -> tuple[Tensor, Tensor]:
        """Samples uniformly, but `success_share` from the successful episodes. Also returns which those are."""
        env, _, time = self.sample_episodes(task, self.success_cdf)
        share = success_share * self.success_sampling_scale.take(task)
        from_success = torch.rand(task.shape, device=task.device) < share
        return torch.where(from_success, replay.get_index(time, task, env), replay.sample_indices(task)), from_success

    def sample_with_future_goal(self, task: Tensor, replay: ReplayBuffer) -> tuple[Tensor, Tensor]:
        """Samples a goal in proportion to 1 / visits, as in Skew-Fit, and the index of a transition that led to it."""
        candidate_task = replay.tasks[:, :1].expand(-1, GOAL_CANDIDATES)
        env, start, time = self.sample_episodes(candidate_task, self.length_cdf)
        future = replay.get_index(time, candidate_task, env)
        choice = sample_cdf(to_cdf(1 / replay.get_visits(future)[..., 0].clamp(min=1)), task)
        index = replay.get_index(sample_range(start.take(choice), time.take(choice) + 1), task, env.take(choice))
        return index, gather_rows(replay.flat.achieved, future.take(choice))

    def sample_policy_batch(self, task: Tensor, replay: ReplayBuffer, success: Tensor) -> tuple[Transitions, Tensor]:
        """Returns what `get_transitions` does. `success` is each task's success rate."""
        index, from_success = self.sample_indices(task, replay, self.args.success_share)
        if not (self.relabel_share or self.approximate_relabel_share):
            return replay.get_transitions(index, from_success, None, None)
        share = self.relabel_share + self.approximate_relabel_share * (1 - success.take(task))
        relabel = ~from_success & (torch.rand(task.shape, device=task.device) < share)
        her_index, goal = self.sample_with_future_goal(task, replay)
        return replay.get_transitions(torch.where(relabel, her_index, index), from_success, goal, relabel)


def add_demonstrations(run: Run, replay: ReplayBuffer, episodes: EpisodeIndex, agents: PolicyAgents) -> None:
    for obs, action, step, is_padding in run.iterate_demonstrations():
        replay.oldest_time.add_(is_padding)
        replay.add(obs, action, step, run.suite, agents)
        episodes.add(step, replay)
        replay.visits.zero_()  # only the agent's own visits count


# --- Exploration
SUCCESS_RATE_DECAY = 0.88  # per episode, so that the average spans about one episode of each environment


class SuccessRate(nn.Module):
    """Each task's exponential moving average over its episodes, [tasks, 1]."""

    def __init__(self, suite: Suite, initial: float) -> None:
        super().__init__()
        self.rate = nn.Buffer(torch.full((len(suite.tasks), 1), initial))

    def add(self, done: Tensor, success: Tensor) -> None:  # both [tasks, envs]
        count = done.sum(1, keepdim=True)
        self.rate.lerp_((done * success).sum(1, keepdim=True) / count.clamp(min=1), 1 - SUCCESS_RATE_DECAY**count)


class ExplorationState(nn.Module):
    """Temporally extended epsilon-greedy: a random action is repeated, since independent ones cancel out."""

    def __init__(self, suite: Suite, args: Args) -> None:
        super().__init__()
        self.args = args
        self.num_actions = suite.action_size if suite.discrete else None
        self.action = nn.Buffer(suite.blank_action(args.num_envs))
        self.steps_remaining = nn.Buffer(torch.zeros(len(suite.tasks), args.num_envs, dtype=torch.int64))

    def forward(self, action: Tensor, epsilon: Tensor) -> Tensor:
        start_sample, duration_sample = torch.rand(2, *self.steps_remaining.shape, device=action.device)
        starts = (self.steps_remaining == 0) & (start_sample < epsilon)
        random = torch.randint_like(action, self.num_actions) if self.num_actions else torch.rand_like(action) * 2 - 1
        self.action.copy_(where_rows(starts, random, self.action))
        duration = (duration_sample * math.log(self.args.random_hold + 1)).exp().long()
        steps_remaining = torch.where(starts, duration, self.steps_remaining)
        self.steps_remaining.copy_((steps_remaining - 1).clamp(min=0))
        return where_rows(steps_remaining > 0, self.action, action)

    def reset(self, done: Tensor) -> None:
        self.steps_remaining.masked_fill_(done > 0, 0)


# --- DQN policy agents
MIN_LEARNING_RATE_FACTOR = 0.05  # not 0, so that an extended run still learns


class PolicyAgents(nn.Module):
    """One DQN agent for each task (Eq. 4). The loss is summed over the tasks, so each agent gets its own gradient."""

    discrete = True

    def __init__(self, suite: Suite, args: Args) -> None:
        super().__init__()
        self.args = args
        self.success = SuccessRate(suite, initial=0.0)
        self.exploration = ExplorationState(suite, args)
        self.actors = self.build_networks(len(suite.tasks), suite.feature_shape, suite.action_size)
        self.targets = copy.deepcopy(self.actors)
        self.optimizer = torch.optim.Adam(self.actors.parameters(), args.learning_rate, fused=True)
        self.learning_rate = nn.Buffer(torch.tensor(args.learning_rate))

    def build_networks(self, tasks: int, feature_shape: tuple[int, ...], actions: int) -> QNetworks:
        encoder = Encoder(tasks, feature_shape, self.args)
        return QNetworks(encoder, MLP(tasks, encoder.size, actions, self.args))

    def update_schedules(self, progress: float, is_learning: bool) -> Tensor:
        """Sets the learning rate and returns epsilon. Both are tensors, so that a change needs no compilation."""
        args = self.args
        self.optimizer.param_groups[0]["lr"] = self.learning_rate
        if args.anneal_lr:
            self.learning_rate.fill_(args.learning_rate * max(1 - progress, MIN_LEARNING_RATE_FACTOR))
        decay = min(progress / args.exploration_fraction, 1.0)
        return torch.tensor(args.start_e + decay * (args.end_e - args.start_e) if is_learning else 1.0)

    def get_update_flags(self, update: int) -> tuple[bool]:
        return (update % self.args.target_network_frequency == 0,)

    @torch.no_grad()
    def act(self, obs: Tensor) -> Tensor:
        return self.actors(obs)

    @compiled_on_gpu
    def loss(self, batch: Transitions) -> tuple[Tensor, Tensor]:  # [tasks], and the Q-values [tasks, batch, actions]
        with torch.no_grad():
            next_values = self.targets.get_values(batch.next_obs)
            next_action = (self.actors.get_values(batch.next_obs) if self.args.double_q else next_values).argmax(-1)
            target = batch.reward + batch.discount * next_values.gather(2, next_action[..., None])[..., 0]
        values = self.actors.get_values(batch.obs)
        q = values.gather(2, batch.action[..., None])[..., 0]
        target = target - self.args.action_gap * (values.amax(-1) - q).detach()
        return ((q - target) ** 2).mean(-1), values.detach()

    def update(self, batch: Transitions, update_targets: bool) -> dict[str, Tensor]:
        loss, _ = self.loss(batch)
        minimize(loss.sum(), self.optimizer)
        if update_targets:
            soft_update(self.targets, self.actors, self.args.tau)
        return {"losses/td_loss": loss.detach().mean()}


# --- Training loop without a reward agent
def train(args: Args, run_class: type[Run] = Run, agents_class: Callable[..., Any] = PolicyAgents) -> dict[str, Any]:
    with run_class(args, PolicyAgents.discrete) as run:
        return run.result or train_agents(run, args, agents_class(run.suite, args))


def train_agents(run: Run, args: Args, agents: PolicyAgents) -> dict[str, Any]:
    run.require_start("learning_starts")
    suite = run.suite
    replay = ReplayBuffer(suite, args, run.device)
    episodes = EpisodeIndex(suite, args)
    run.attach(agents.actors, replay=replay, episodes=episodes, agents=agents)
    add_demonstrations(run, replay, episodes, agents)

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

    @run.graphed
    def update_policy_agents(*update_flags: bool) -> dict[str, Tensor]:
        batch, _ = episodes.sample_policy_batch(replay.tasks, replay, agents.success.rate)
        return agents.update(batch, *update_flags)

    for i in run.iterations():
        is_learning = i > 0 and run.global_step >= args.learning_starts
        obs, action = act(run.envs.obs, agents.update_schedules(run.progress, is_learning))
        run.envs.send(suite.to_env(action))  # the simulators step while the agents update
        for update in range(i * args.updates_per_step, (i + 1) * args.updates_per_step):
            if is_learning:
                run.metrics |= update_policy_agents(*agents.get_update_flags(update))
        store(obs, action, run.envs.receive())
    return run.finish()


# --- Command line
@command
def main() -> None:
    train(parse(Args))


if __name__ == "__main__":
    main()
