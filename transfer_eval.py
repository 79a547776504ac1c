"""Trains new policy agents on held-out tasks with a finished run's reward agent: the paper's Table 2 and Figure 6.

With --sequence it learns the tasks one after another instead, and carries the reward agent on (Section 4.3).
It trains nothing itself. It calls a training script once for each run, with the flags after `--`.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

os.environ.setdefault("GOMP_SPINCOUNT", "10000")  # before torch loads; its idle threads would starve the simulators

from cenra_envs import Stop, Suite
from cenra_envs.catalog import SUITE_FLAGS, clean_env_id, clean_tasks, load_suite, suite_class
from cenra_utils import files, foreign, provenance, sequences
from cenra_utils.cli import command, format_cli_args, parse, split_at_dashes
from cenra_utils.flag_types import Seed
from cenra_utils.report import command as report
from cenra_utils.run import reward_agents
from cenra_utils.sweep.jobs import Job, require_done, run_locally

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

Condition = Literal["frozen", "learning", "reward-only", "guidance-only", "policy", "scratch", "relara", "backbone"]
Flags = dict[str, Any]
FORWARDED_FLAGS = ("total_timesteps", "learning_starts", "novelty_coef", "eval_every", "eval_episodes", "track")
GUIDE = "guide.net"  # the part of a reward agent whose success rate shows what it has forgotten
NO_TRANSFER: Flags = {
    "reward_agent_file": None,
    "input_scaling_file": None,
    "freeze_reward_agent": False,
    "source_policy": False,
    "demonstrations": None,
}


@dataclass
class Args:
    source_run: Path | None = None
    """a finished run of cenra_sac.py or cenra_dqn.py, or of your copy of one; a sequence may start without"""
    sequence: bool = False
    """learn the tasks one after another, each with a new policy agent, and carry the reward agent on"""
    script: Path | None = None
    """the training script, if that is not one of ours"""
    run_dir: Path | None = None
    """holds a directory for each run, and is resumed if it exists; if None, {source_run}__transfer__{seed}"""
    env_id: str | None = None
    """a suite whose held-out tasks to learn, or Gymnasium ids; if None, the source's suite"""
    tasks: list[str] = field(default_factory=list)
    """these of the suite's tasks, in place of its held-out ones"""
    conditions: list[Condition] = field(default_factory=lambda: list(get_args(Condition)))
    """what the new agents get from the source: see docs/transfer.md"""
    seeds: list[Seed] = field(default_factory=list)
    """in place of --seed: each gets a directory seed-{seed} of its own, and the table averages them"""
    seed: Seed | None = None
    """if None, this and the flags below are the source's"""
    total_timesteps: PositiveInt | None = None
    """simulator steps per task"""
    learning_starts: NonNegativeInt | None = None
    """steps per task before the first update, of the reward agents too if theirs would come later"""
    novelty_coef: NonNegativeFloat | None = None
    """the factor on the count-based exploration bonus in all runs; 0 turns it off"""
    eval_every: NonNegativeInt | None = None
    """steps per task between evaluations"""
    eval_episodes: PositiveInt | None = None
    """episodes per task in the final evaluation"""
    track: bool = False
    """log to Weights & Biases"""


@dataclass
class Experiment:
    """What all runs have in common."""

    script: Path
    flags: Flags
    extra_words: list[str]  # from after `--`
    tasks: tuple[str, ...]
    seeds: list[int]
    agent_file: Path | None
    output_directory: Path
    has_seed_directories: bool

    def create_job(self, seed: int, name: str, flags: Flags) -> Job:
        values = self.flags | {"seed": seed, "exp_name": name} | flags
        values["env_id"] = values.pop("env_id")  # last, so that no stored word can replace it
        directory = self.output_directory / (f"seed-{seed}" if self.has_seed_directories else "") / name
        return Job(directory, self.script, [*format_cli_args(values), *self.extra_words])


def read_source(source: Path) -> dict[str, Any]:
    config = files.read_json(source / "config.json")
    if not (source / "result.json").exists():
        raise Stop(f"{source} has not finished")
    if config["flags"].get("reward_agent") != "central":
        raise Stop(f"{source} has no central reward agent to transfer")
    return config


def load_new_tasks(args: Args, source_flags: Flags) -> tuple[Flags, Suite]:
    """Returns the flags that select the new tasks, and their suite."""
    env_id = clean_env_id(args.env_id or source_flags["env_id"])
    cls = suite_class(env_id)
    if not (args.tasks or cls.test_tasks or args.env_id):
        raise Stop(f"{env_id} has no held-out tasks; name new ones with --env-id or --tasks")
    is_held_out_split = bool(source_flags and cls.test_tasks)
    tasks = clean_tasks(env_id, args.tasks or (() if is_held_out_split else cls.tasks_of("train")))
    options = {name: source_flags[name] for name in SUITE_FLAGS if name in source_flags}
    suite = load_suite(env_id, "test", not source_flags.get("features", True), tasks, **options)
    return {"env_id": env_id, "split": "test", "tasks": tasks}, suite


def plan_experiment(args: Args, extra_words: list[str]) -> Experiment:
    if not (args.source_run or (args.sequence and args.env_id)):
        raise Stop("give --source-run, or --sequence with --env-id")
    if (args.seeds and args.seed is not None) or len({*args.seeds}) < len(args.seeds) or not args.conditions:
        raise Stop("give either --seed or --seeds, each seed once, and at least one condition")
    source = args.source_run.resolve() if args.source_run else None
    config = read_source(source) if source else {"flags": {}}
    stored = config["flags"]
    if source and not args.sequence and "policy" in args.conditions and not (source / "checkpoint.pt").exists():
        raise Stop(f"the condition policy needs {source / 'checkpoint.pt'}; choose the others with --conditions")
    if source and not args.env_id:
        foreign.require_own_modules(source, stored["env_id"])
    script = provenance.script_for(source or Path(), config, args.script) if source or args.script else None
    flags, suite = load_new_tasks(args, stored)
    flags |= NO_TRANSFER | {name: getattr(args, name) for name in FORWARDED_FLAGS if getattr(args, name) is not None}
    if source:
        reward_agents.read(source / "reward_agent.pt", suite, held_out=True)
        kept = ("cuda", "num_threads", "wandb_project_name", "wandb_entity")
        flags |= {"like": source} | {name: stored[name] for name in kept}
        if stored["reward_learning_starts"] is not None:
            learning_starts = (stored | flags)["learning_starts"]
            flags["reward_learning_starts"] = min(stored["reward_learning_starts"], learning_starts)
    seeds = args.seeds or [stored.get("seed", 1) if args.seed is None else args.seed]
    stem = source or Path("runs", files.file_name(flags["env_id"]))
    default_directory = f"{stem}__{'sequence' if args.sequence else 'transfer'}{'' if args.seeds else f'__{seeds[0]}'}"
    return Experiment(
        script=script or provenance.shipped_scripts()["cenra_dqn.py" if suite.discrete else "cenra_sac.py"],
        flags=flags,
        extra_words=extra_words,
        tasks=suite.tasks,
        seeds=seeds,
        agent_file=source / "reward_agent.pt" if source else None,
        output_directory=Path(args.run_dir or default_directory).resolve(),
        has_seed_directories=bool(args.seeds),
    )


def run_jobs(jobs: list[Job]) -> None:
    run_locally([job for job in jobs if not job.is_current()], at_a_time=None)
    require_done(jobs)


def compare_conditions(experiment: Experiment, names: list[Condition]) -> None:
    frozen = {"reward_agent_file": experiment.agent_file, "freeze_reward_agent": True}
    scaled = {"input_scaling_file": experiment.agent_file}  # so all conditions see their inputs on the source's scale
    conditions: dict[Condition, Flags] = {
        "frozen": frozen,
        "learning": {"reward_agent_file": experiment.agent_file},
        "reward-only": frozen | {"advice": False},
        "guidance-only": frozen | {"knowledge_weight": 0.0},
        "policy": scaled | {"reward_agent": "none", "source_policy": True},
        "scratch": scaled,
        "relara": scaled | {"reward_agent": "per-task"},
        "backbone": scaled | {"reward_agent": "none"},
    }
    jobs = [experiment.create_job(x, name, conditions[name]) for x in experiment.seeds for name in dict.fromkeys(names)]
    run_jobs(jobs)
    report.main([*(str(job.folder) for job in jobs), "--out", str(experiment.output_directory / "report")])


def learn_sequence(experiment: Experiment, evaluate_options: list[str]) -> None:
    """Each task's reference is the same script with a new reward agent, on the first agent's input scale."""
    agent_files = dict.fromkeys(experiment.seeds, experiment.agent_file)
    scaling_files = dict(agent_files)
    stages: dict[str, list[sequences.Stage]] = {task: [] for task in experiment.tasks}
    for number, task in enumerate(experiment.tasks, 1):
        name = f"{number:02}-{files.file_name(task)}"
        jobs = []
        for seed in experiment.seeds:
            flags = {"tasks": [task], "exp_name": "sequence", "reward_agent_file": agent_files[seed]}
            pair = [experiment.create_job(seed, name, flags)]
            if agent_files[seed]:  # otherwise the run is its own reference
                flags = {"tasks": [task], "exp_name": "scratch", "input_scaling_file": scaling_files[seed]}
                pair.append(experiment.create_job(seed, f"{name}__scratch", flags))
            jobs += pair
            stages[task].append(sequences.Stage(pair[0].folder, pair[-1].folder))
            agent_files[seed] = pair[0].folder / "reward_agent.pt"
            scaling_files[seed] = scaling_files[seed] or agent_files[seed]
        run_jobs(jobs)
    print(sequences.write_summary(stages, experiment.seeds, experiment.output_directory, GUIDE, evaluate_options))
    print(f"Saved in {experiment.output_directory / 'sequence.json'}")


def main(argv: Sequence[str] | None = None) -> None:
    own_words, extra_words = split_at_dashes(argv)
    args = parse(Args, own_words)
    experiment = plan_experiment(args, extra_words)
    runs = "in sequence" if args.sequence else ", ".join(args.conditions)
    tasks = ", ".join(experiment.tasks)
    print(f"Running {experiment.script} on {tasks}: {runs}. Logs are in {experiment.output_directory}", flush=True)
    if args.sequence:
        learn_sequence(experiment, ["--script", str(experiment.script), "--env-id", experiment.flags["env_id"]])
    else:
        compare_conditions(experiment, args.conditions)


run = command(main)

if __name__ == "__main__":
    run()
