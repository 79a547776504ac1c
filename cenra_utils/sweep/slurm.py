"""Running a sweep's jobs on Slurm, which may stop any of them at any time."""

import shutil
import signal
import subprocess
import time
from pathlib import Path
from typing import Any

from cenra_envs import Stop
from cenra_utils import files
from cenra_utils.sweep.jobs import Job

import psutil
import submitit

POLL_SECONDS = 5
MOST_TIMEOUTS = 100


class Turn:
    """What runs inside a Slurm job. Each turn resumes the run from its folder."""

    def __init__(self, job: Job) -> None:
        self.job, self.evicted = job, False

    def __call__(self) -> None:
        # The warning before the time limit is for submitit, which then calls `checkpoint`. It must not kill the run.
        process = self.job.start(preexec_fn=lambda: signal.signal(signal.SIGUSR2, signal.SIG_IGN))
        self.process = psutil.Process(process.pid)
        signal.signal(signal.SIGTERM, self.evict)
        status = process.wait()
        self.job.ended(status)
        while status != 0 and self.evicted:  # Slurm requeues a preempted job only if it does not end by itself
            signal.pause()

    def evict(self, *_: Any) -> None:
        self.evicted = True
        if self.process.is_running():
            self.process.terminate()

    def checkpoint(self) -> submitit.helpers.DelayedSubmission:
        self.evict()
        self.process.wait()
        return submitit.helpers.DelayedSubmission(Turn(self.job))


def queued() -> set[str] | None:
    """Our jobs that are waiting or running, or None if Slurm does not answer. Unlike sacct, squeue is always there."""
    answer = subprocess.run(["squeue", "--me", "--noheader", "--array", "--format=%i"], capture_output=True, text=True)
    return set(answer.stdout.split()) if answer.returncode == 0 else None


def submitit_folder(out: Path) -> Path:
    """Slurm and submitit read a % in a path as a pattern, so their own files go above any such folder."""
    plain = next(folder for folder in (out, *out.parents) if "%" not in str(folder))
    return out / "logs" / "slurm" if plain == out else plain / f"slurm-{files.digest(str(out))}"


def run_on_slurm(jobs: list[Job], options: dict[str, Any], sbatch: dict[str, Any]) -> None:
    """Submits the jobs that are not in the queue already, and waits until none is."""
    if not shutil.which("sbatch") or (live := queued()) is None:
        raise Stop("--slurm needs sbatch and a Slurm controller that answers squeue")
    ids = {job.folder: job.file("slurm").read_text() for job in jobs if job.file("slurm").exists()}
    new = [job for job in jobs if ids.get(job.folder) not in live]
    if new:
        executor = submitit.SlurmExecutor(submitit_folder(new[0].folder.parent), max_num_timeout=MOST_TIMEOUTS)
        given = {name: value for name, value in options.items() if value is not None}
        given.setdefault("array_parallelism", len(new))  # submitit's own limit is 256
        given["srun_args"] = [f"--cpus-per-task={options['cpus_per_task']}"]  # Slurm 22.05 does not hand this down
        for job in new:
            job.file("done").unlink(missing_ok=True)
        executor.update_parameters(job_name="cenra", additional_parameters={"requeue": True} | sbatch, **given)
        try:
            submitted = executor.submit_array([Turn(job) for job in new])
        except submitit.core.utils.FailedJobError as error:
            raise Stop(f"Slurm refused the jobs: {error}") from error
        for job, handle in zip(new, submitted, strict=True):
            ids[job.folder] = handle.job_id
            job.file("slurm").write_text(handle.job_id)
    print(f"Submitted {len(new)}. Ctrl-C stops the waiting, not the jobs.", flush=True)
    try:
        while (live := queued()) is None or live & set(ids.values()):
            time.sleep(POLL_SECONDS)
    except KeyboardInterrupt:
        raise Stop("the jobs go on; the same command waits for them again") from None
