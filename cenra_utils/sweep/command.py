"""Runs scripts x suites x variants x seeds, here or on Slurm. Flags after `--` go to every run.

Running a sweep again finishes what is missing.
"""

import itertools
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from cenra_envs import Stop
from cenra_utils import files
from cenra_utils.cli import command, parse, split_at_dashes
from cenra_utils.files import file_name
from cenra_utils.flag_types import Seed
from cenra_utils.sweep.jobs import Job, require_done, run_locally
from cenra_utils.sweep.repeats import jobs_like
lazy from cenra_utils.sweep.slurm import run_on_slurm

from pydantic import Field, NonNegativeInt, PositiveInt

OWN_FLAGS = ("--env-id", "--seed", "--run-dir")


@dataclass
class Sweep:
    scripts: list[Path] = field(default_factory=list)
    """training scripts, ours or your copies"""
    env_ids: list[str] = field(default_factory=list)
    """suites, or comma-separated Gymnasium ids"""
    seeds: list[Seed] = field(default_factory=list)
    """one run of everything for each"""
    variants: list[str] = field(default_factory=lambda: ["default"])
    """each a name, or a name with flags, such as raw="--no-features" """
    like: list[Path] = field(default_factory=list)
    """in place of the four flags above: repeat the runs, or the records of runs, in these folders"""
    out: Path = Path("runs/sweep")
    """the folder for the run folders and their logs"""
    jobs: PositiveInt | None = None
    """runs at a time; if None, one for each GPU or else for each two cores, and on Slurm all"""
    slurm: bool = False
    """submit to Slurm; a job that is preempted or out of time is requeued and resumes"""
    partition: str | None = None
    """Slurm's partition"""
    minutes: Annotated[int, Field(ge=2)] = 60
    """Slurm's time limit for a job before it is requeued; it is told to stop 90 s earlier"""
    cpus: PositiveInt = 8
    """cores for each Slurm job"""
    gpus: NonNegativeInt = 1
    """GPUs for each Slurm job"""
    sbatch: list[str] = field(default_factory=list)
    """more sbatch options, such as mem=16G account=lab; they override the flags above"""


def plan(sweep: Sweep, common: Sequence[str]) -> list[Job]:
    if sweep.like and not (sweep.scripts or sweep.env_ids or sweep.seeds or sweep.variants != ["default"]):
        return jobs_like(sweep.like, sweep.out.resolve(), list(common))
    if sweep.like or not (sweep.scripts and sweep.env_ids and sweep.seeds):
        raise Stop("give either --scripts, --env-ids and --seeds, or --like")
    jobs: dict[str, Job] = {}
    for script, env_id, variant, seed in itertools.product(sweep.scripts, sweep.env_ids, sweep.variants, sweep.seeds):
        if not script.is_file():
            raise Stop(f"there is no script {script}")
        label, _, text = variant.partition("=")
        try:
            flags = [*common, *shlex.split(text)]
        except ValueError as error:
            raise Stop(f"cannot read the variant {variant!r}: {error}") from error
        if not label or " " in label.strip() or label.startswith("-"):
            raise Stop(f'a variant needs a name, as in raw="--no-features", not {variant!r}')
        if any(word.replace("_", "-").partition("=")[0] in OWN_FLAGS for word in flags):
            raise Stop(f"the sweep itself sets {', '.join(OWN_FLAGS)}")
        name = "__".join(file_name(part.strip()) for part in (env_id.lower(), script.stem, label, str(seed)))
        if name in jobs:
            raise Stop(f"two runs would share the folder {name}; list each script name, suite, variant and seed once")
        jobs[name] = Job(
            sweep.out.resolve() / name, script.resolve(), ["--env-id", env_id, "--seed", str(seed), *flags]
        )
    return list(jobs.values())


def run_jobs(jobs: list[Job], sweep: Sweep) -> None:
    if not sweep.slurm:
        return run_locally(jobs, sweep.jobs)
    options = {"partition": sweep.partition, "time": sweep.minutes, "cpus_per_task": sweep.cpus}
    options |= {"gpus_per_node": sweep.gpus or None, "array_parallelism": sweep.jobs}
    pairs = (option.partition("=") for option in sweep.sbatch)
    sbatch = {key.lstrip("-").replace("-", "_"): value or True for key, _, value in pairs}  # as submitit names them
    overrides = {name: sbatch.pop(name) for name in options.keys() & sbatch.keys()}
    run_on_slurm(jobs, options | overrides, sbatch)


def main(argv: Sequence[str] | None = None) -> None:
    own, common = split_at_dashes(argv)
    sweep = parse(Sweep, own)
    jobs = plan(sweep, common)

    # The report reads this list, to name the runs that never began.
    files.make_folder(sweep.out)
    manifest = sweep.out / "sweep.json"
    earlier = files.read_json(manifest)["runs"] if manifest.exists() else []
    files.write_json(manifest, {"runs": sorted({*earlier, *(job.folder.name for job in jobs)})})

    missing = [job for job in jobs if not job.is_current()]
    print(f"{len(jobs)} runs in {sweep.out}: {len(jobs) - len(missing)} finished, {len(missing)} to do", flush=True)
    for transfers in (False, True):  # where the sweep itself trains the agents to transfer, those runs come first
        wave = [job for job in missing if job.waits == transfers]
        if wave:
            run_jobs(wave, sweep)
        if not all(job.is_done() for job in wave):
            break
    require_done(jobs)
    print(f"All {len(jobs)} runs have finished. Next: python -m cenra_utils.report {shlex.quote(str(sweep.out))}")


run = command(main)
