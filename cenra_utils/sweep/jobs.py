"""One run of a sweep, and running many on this machine's cores and GPUs."""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cenra_envs import Stop
from cenra_envs.catalog import module_name
from cenra_envs.processes import STOP_SIGNALS
from cenra_utils import files
from cenra_utils.cli import format_flag
from cenra_utils.run import identity, reward_agents
from cenra_utils.run.device import available_cores

import numpy as np
import psutil
import torch


def find_flag_value(words: list[str], name: str) -> str | None:
    """Returns the last value that a script's command line gives for one of its string flags."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument(format_flag(name), f"--{name}", dest="value", nargs="?")
    return parser.parse_known_args(words)[0].value


@dataclass(frozen=True)
class Job:
    folder: Path
    script: Path
    flags: list[str]
    waits: bool = False  # for the other jobs, one of which trains the agent that it starts from

    def file(self, suffix: str) -> Path:
        files.make_folder(logs := self.folder.parent / "logs")
        return logs / f"{self.folder.name}.{suffix}"

    def start(self, **options: Any) -> subprocess.Popen:
        self.file("done").unlink(missing_ok=True)
        with self.file("log").open("a") as log:
            command = [sys.executable, str(self.script), *self.flags, "--run-dir", str(self.folder)]
            return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **options)

    def ended(self, status: int) -> None:
        if status == 0:
            self.file("done").write_text(shlex.join(self.flags))
        elif status < 0:
            with self.file("log").open("a") as log:
                log.write(f"\nkilled by {signal.Signals(-status).name}\n")

    def is_done(self) -> bool:
        finished = (self.folder / "result.json").exists() and self.file("done").exists()
        return finished and self.file("done").read_text() == shlex.join(self.flags)

    def is_current(self) -> bool:
        """Whether it is done, with today's flags, code and source agent. If not, its script says what follows."""
        if not self.is_done():
            return False
        config = files.read_json(self.folder / "config.json")
        if config["flags"].get("demonstrations"):  # only the script can read them
            return False
        for text in config["flags"]["env_id"].split(","):
            module_name(text.rpartition(":")[0])
        code, sources = config["environment_code"] or {}, config["source_files"] or {}
        agents = {
            name: reward_agents.locate(find_flag_value(self.flags, name) or config["flags"][name]) for name in sources
        }
        return (
            config["scripts"][-1]["digest"] == identity.script_digest([self.script.read_text()], self.script.parent)
            and code == identity.own_code(code, named=code)
            and sources == {name: path.is_file() and files.digest(path.read_bytes()) for name, path in agents.items()}
        )

    def last_words(self) -> str:
        lines = self.file("log").read_text(errors="replace").strip().splitlines() if self.file("log").exists() else []
        return lines[-1] if lines else "it never began"


def require_done(jobs: list[Job]) -> None:
    failed = [job for job in jobs if not job.is_done()]
    for job in failed:
        print(f"{job.folder.name} did not finish: {job.last_words()}", file=sys.stderr)
    if failed:
        raise Stop(
            f"{len(failed)} of {len(jobs)} runs did not finish; their logs are in {failed[0].file('log').parent}"
        )


def run_locally(jobs: list[Job], at_a_time: int | None) -> None:
    """Each place has its own cores and GPU. A signal lets the running jobs checkpoint, and starts no more."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = [visible.split(",")[i] if visible else str(i) for i in range(torch.cuda.device_count())]
    places = min(at_a_time or len(gpus) or max(1, available_cores() // 2), len(jobs))
    waiting = list(jobs)
    running: dict[int, tuple[Job, subprocess.Popen]] = {}
    signals: list[int] = []
    heard = [number for number in STOP_SIGNALS if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN]
    handlers = {number: signal.signal(number, lambda received, _: signals.append(received)) for number in heard}

    while waiting or running:
        for place in range(places):
            if waiting and place not in running:
                job, gpu = waiting.pop(0), {"CUDA_VISIBLE_DEVICES": gpus[place % len(gpus)]} if gpus else {}
                running[place] = job, job.start(env=os.environ | gpu, start_new_session=True)
                if psutil.LINUX and places <= available_cores():  # a run fits its workers to the cores that it has
                    cores = np.array_split(psutil.Process().cpu_affinity(), places)[place]
                    psutil.Process(running[place][1].pid).cpu_affinity(cores.tolist())
        time.sleep(0.1)
        if signals:
            waiting.clear()
            signals.clear()
            for _, process in running.values():
                process.terminate()
        for place, (job, process) in list(running.items()):
            if (status := process.poll()) is not None:
                job.ended(status)
                print(f"{job.folder.name}: {'finished' if status == 0 else 'not finished'}", flush=True)
                del running[place]
    for number, handler in handlers.items():
        signal.signal(number, handler)
