"""Evaluates a finished run's policy again, on other seeds or more episodes, or records videos, without changing it."""

import functools
import json
import runpy
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cenra_envs import Stop
from cenra_envs.datasets import require_minari
from cenra_envs.episodes import FINAL_SCORING
from cenra_utils import files, provenance
from cenra_utils.cli import command, parse
from cenra_utils.flag_types import Seed
from cenra_utils.run import Run, Settings, identity, logs, reward_agents
from cenra_utils.run.checkpoints import Learner
from cenra_utils.run.demonstrations import get_dataset_name

import torch
import tyro
from pydantic import PositiveInt
from torch import Tensor, nn


@dataclass
class Evaluate:
    run_dir: tyro.conf.Positional[Path]
    """a finished run, with its checkpoint.pt"""
    seed: Seed | None = None
    """of the episodes; if None the run's, which repeats its result"""
    eval_episodes: PositiveInt | None = None
    """episodes per task; if None, as many as in the run"""
    capture_video: bool = False
    """record a video of one episode of each task"""
    save_datasets: Path | None = None
    """write the episodes into this directory, as a Minari dataset for each task"""
    actor: str | None = None
    """the path of a module in the checkpoint, which acts in place of the policy agents"""
    reward_agent_file: str | None = None
    """replaces the run's reward agent, for an --actor that is part of it"""
    out: Path | None = None
    """where to write; if None, {run_dir}/evaluations/seed-{seed}__episodes-{eval_episodes}"""
    script: Path | None = None
    """the run's script, if that is not one of ours"""
    env_id: str | None = None
    """the run's --env-id, if that names code which came with the directory or has moved"""


class GreedyActor(nn.Module):
    """Of a network that gives continuous actions, or a score for each discrete one."""

    def __init__(self, network: nn.Module, discrete: bool) -> None:
        super().__init__()
        self.network = network
        self.discrete = discrete

    def forward(self, obs: Tensor) -> Tensor:
        output = self.network(obs)
        return output.argmax(-1) if self.discrete and output.dim() == 3 else output


class EvaluationRun(Run):
    """Loads the checkpoint into the modules that a script's `train` builds, runs no iteration, and evaluates them."""

    def __init__(self, args: Settings, discrete: bool, options: Evaluate) -> None:
        super().__init__(args, discrete)
        self.options = options

    @property
    def path(self) -> Path:
        return self.options.run_dir

    def open_directory(self) -> None:
        self.config = files.read_json(self.path / "config.json")
        self.suite.demonstration_length = self.config.get("demonstrations", {"length": 0})["length"]
        code = identity.environment_code(self.args.env_id, self.suite.tasks)
        if [*self.suite.tasks] != self.config["tasks"] or self.config["environment_code"] not in (None, code):
            print("The tasks or their code have changed since the run.", file=sys.stderr)

    @property
    def schedule_steps(self) -> int:
        return self.config["schedule_steps"]

    def require_start(self, *names: str) -> None:
        """Nothing is trained."""

    def load_reward_agent(self, *_: Any, **__: Any) -> None:
        """The checkpoint holds it."""

    def attach(self, actor: nn.Module, **parts: nn.Module) -> None:
        saved = files.read_tensors(self.path / "checkpoint.pt")
        learner = Learner({"suite": self.suite, **parts}, self.device)
        learner.load_state_dict(saved)
        modules = dict(learner.modules.named_modules())
        if self.options.actor and self.options.actor not in modules:
            raise Stop(f"--actor: {self.path} has no module {self.options.actor}")
        if self.options.reward_agent_file:
            if not (self.options.actor and "reward_agent" in parts):
                raise Stop("--reward-agent-file needs --actor, and a run with a reward agent")
            other = reward_agents.read(reward_agents.locate(self.options.reward_agent_file), self.suite, held_out=False)
            reward_agents.load(other["state"], parts["reward_agent"], optional=())
        self.actor = GreedyActor(modules[self.options.actor], self.discrete) if self.options.actor else actor
        self.envs.restore_protocol(saved["envs"])

    def graphed[Function: Callable[..., Any]](self, function: Function) -> Function:
        return function

    def iterations(self) -> Iterator[int]:
        return iter(())

    def finish(self, *_: Any, **__: Any) -> dict[str, Any]:
        seed = self.args.seed if self.options.seed is None else self.options.seed
        episodes = self.options.eval_episodes or self.args.eval_episodes
        name = f"seed-{seed}__episodes-{episodes}"
        if self.options.actor:
            name += f"__actor-{files.digest([self.options.actor, self.options.reward_agent_file])}"
        output_directory = self.options.out or self.path / "evaluations" / name
        root = self.options.save_datasets
        datasets = [root / get_dataset_name(task) for task in self.suite.tasks] if root else []
        if existing := [str(path) for path in datasets if path.exists()]:
            raise Stop(f"--save-datasets would overwrite {', '.join(existing)}")
        files.make_folder(output_directory)
        scores = {"seed": seed, "episodes": episodes} | self.evaluate_policy(seed, FINAL_SCORING, episodes)
        files.write_json(output_directory / "scores.json", scores)
        logs.print_scores(scores)
        if datasets:
            self.scoring_envs.save_episodes(datasets, episodes)
        if self.args.capture_video:
            self.record_videos(output_directory / "videos")
        print(f"Saved in {output_directory}")
        return scores


def load_policy(run_dir: str | Path, task: str) -> Callable[[Tensor], Tensor]:
    """From a batch of one task's observations to its actions. Loading policy.pt2 can run code: trust the folder."""
    tasks = list(files.read_json(Path(run_dir, "result.json"))["tasks"])
    if task not in tasks:
        raise Stop(f"{run_dir} has no task {task!r}; it has {', '.join(tasks)}")
    notes = {"cenra.json": ""}
    policy = torch.export.load(Path(run_dir, "policy.pt2"), extra_files=notes).module()
    sizes = json.loads(notes["cenra.json"] or "{}").get("observation_sizes")
    task_index = tasks.index(task)

    def get_action(obs: Tensor) -> Tensor:
        if sizes:
            return policy([obs if i == task_index else torch.zeros(x) for i, x in enumerate(sizes)])[task_index]
        return policy(obs.expand(len(tasks), *obs.shape).contiguous())[task_index]

    return lambda obs: torch.stack([get_action(row) for row in torch.as_tensor(obs, dtype=torch.float32)])


def main(argv: Sequence[str] | None = None) -> None:
    options = parse(Evaluate, argv)
    config = files.read_json(options.run_dir / "config.json")
    if not (options.run_dir / "result.json").exists():
        raise Stop(f"{options.run_dir} has not finished")
    if options.save_datasets:
        require_minari()
    path = provenance.script_for(options.run_dir, config, options.script)
    if options.script:
        sys.path.append(str(path.parent))
    script = runpy.run_path(str(path))
    given = {"like": options.run_dir, "cuda": False, "compile": "never", "capture_video": options.capture_video}
    args = script["Args"](**given, **{"env_id": options.env_id} if options.env_id else {})
    script["train"](args, functools.partial(EvaluationRun, options=options))


run = command(main)

if __name__ == "__main__":
    run()
