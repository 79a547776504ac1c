"""--source-policy: the control of a transfer experiment, in which the policy and not a reward agent is carried over."""

from pathlib import Path

from cenra_envs import Stop, VectorEnvs
from cenra_envs.episodes import SOURCE_SELECTION
from cenra_envs.vector import SCORING_ENVS
from cenra_utils import files
from cenra_utils.run.exports import Policy

import numpy as np
import torch
from torch import Tensor, nn

NETWORK_PREFIXES = ("actors.", "critics.", "targets.")


def read_networks(run_dir: Path) -> tuple[dict[str, Tensor], list[str]]:
    """Returns the policy agents' networks in a run's checkpoint, and the run's tasks."""
    modules = files.read_tensors(run_dir / "checkpoint.pt")["modules"]
    state = {name.removeprefix("agents."): x for name, x in modules.items() if name.startswith("agents.")}
    networks = {name: x for name, x in state.items() if name.startswith(NETWORK_PREFIXES)}
    return networks, files.read_json(run_dir / "config.json")["tasks"]


def load_networks(agents: nn.Module, networks: dict[str, Tensor], source_count: int, choice: Tensor) -> None:
    """Gives task i the networks of source task `choice[i]`. The first axis of a parameter is twins * tasks."""
    try:
        state = {name: x.unflatten(0, (-1, source_count))[:, choice].flatten(0, 1) for name, x in networks.items()}
        agents.load_state_dict(agents.state_dict() | state)
    except RuntimeError as error:
        raise Stop("--source-policy needs a source with the same networks, one for each task") from error


@torch.no_grad()
def rank_policy(policy: Policy, envs: VectorEnvs) -> np.ndarray:
    """Plays one episode in each environment. Returns [tasks, 3]: success, return and closeness to the goal."""
    suite = policy.suite
    is_running = np.ones((len(suite.tasks), envs.plan.num_envs), bool)
    totals = np.zeros((2, *is_running.shape))
    distance = np.full(is_running.shape, np.inf if suite.approximate_goals else 0.0)
    while is_running.any():
        obs = envs.obs
        if suite.approximate_goals:
            current = (suite.achieved(obs) - suite.desired(obs)).norm(dim=-1).numpy()
            distance = np.where(is_running, np.minimum(distance, current), distance)
        envs.send(suite.to_env(policy.act(obs)), active=is_running)
        outcome = envs.wait()
        totals = np.where(is_running, [outcome.passed, outcome.episode_return], totals)
        is_running &= outcome.done == 0
    return np.stack([*totals, -distance], -1).mean(1)


def start_from_best_policy(agents: nn.Module, run_dir: Path, envs: VectorEnvs) -> dict[str, str]:
    """Tries every source policy on every task, outside the budget. Returns the source task that each task took."""
    networks, source_tasks = read_networks(run_dir)
    task_count = len(envs.suite.tasks)
    plan = envs.plan._replace(num_envs=SCORING_ENVS, stream=SOURCE_SELECTION)
    ranks = []
    for source in range(len(source_tasks)):
        load_networks(agents, networks, len(source_tasks), torch.full([task_count], source))
        policy = Policy(envs.suite, agents.get_submodule("actors"))
        ranks.append(rank_policy(policy, envs.for_scoring(plan)).tolist())
    choice = [of_task.index(max(of_task)) for of_task in zip(*ranks, strict=True)]
    load_networks(agents, networks, len(source_tasks), torch.tensor(choice))
    return {task: source_tasks[source] for task, source in zip(envs.suite.tasks, choice, strict=True)}
