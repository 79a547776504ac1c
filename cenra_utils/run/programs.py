"""Replay on a CPU: each recording runs as one compiled program, which is cached for later runs."""

import hashlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from cenra_utils.run import compiler, program_cache
from cenra_utils.run.device import available_cores
from cenra_utils.run.identity import code_digest
from cenra_utils.run.recordings import Recording
from cenra_utils.run.tracing import NotReplayableError, Trace, find_leaves

import torch
from torch import Tensor
from tqdm import tqdm
lazy from torch._inductor import aoti_load_package

EAGER_CALLS = 10  # of each step, while it compiles: enough for all steps of an iteration to have been submitted
POLL_SECONDS = 0.05


def get_cxx_name() -> str:
    return os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")


def get_cxx_version() -> str | None:
    """Returns None if the C++ compiler does not run."""
    try:
        return subprocess.run([get_cxx_name(), "--version"], capture_output=True, text=True, check=True).stdout
    except OSError, subprocess.CalledProcessError:
        return None


class CompileJob:
    """A compiler subprocess. It has its own session, so that Ctrl-C reaches only the run."""

    def __init__(self, trace: Trace, cache_path: Path, package_path: Path) -> None:
        self.log_path = package_path.with_suffix(".log")
        environment = {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "TORCHINDUCTOR_CACHE_DIR": str(package_path.parent / "inductor"),  # its shared cache has no checksums
            "TMPDIR": str(package_path.parent),  # which holds its precompiled headers
        }
        with tempfile.TemporaryFile() as request, self.log_path.open("wb") as log:
            pickle.dump((trace, torch.get_num_threads(), cache_path, package_path), request)
            request.seek(0)
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", compiler.__name__],
                stdin=request,
                stdout=log,
                stderr=log,
                env=os.environ | environment,
                start_new_session=True,
            )

    def read_error(self) -> str:
        lines = self.log_path.read_text(errors="replace").splitlines()
        default = f"exit status {self.process.returncode}"
        return next((line[:200] for line in reversed(lines) if "Error: " in line), default)

    def kill(self) -> None:
        if self.process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


class ProgramBuilder:
    """Takes a run's programs from the cache, or compiles them in the background, one on each core."""

    def __init__(self, cxx_version: str, check_signals: Callable[[], None]) -> None:
        self.check_signals = check_signals
        self.toolchain = (
            torch.__version__,
            sorted(torch.cpu.get_capabilities().items()),
            torch.backends.cpu.get_cpu_capability(),
            cxx_version,
            code_digest(Path(compiler.__file__).read_text()),
        )
        self.directory = tempfile.TemporaryDirectory(prefix="cenra-", ignore_cleanup_errors=True)
        self.queue: dict[Path, tuple[Trace, Path]] = {}  # by package path, as are the jobs
        self.jobs: dict[Path, CompileJob] = {}
        self.wait_seconds = 0.0

    def submit(self, trace: Trace) -> Path:
        """Returns the path at which the program's package will be, for `load`."""
        key = hashlib.sha256(repr((trace, torch.get_num_threads(), self.toolchain)).encode()).hexdigest()[:32]
        package_path = Path(self.directory.name, f"{key}.pt2")
        cache_path = program_cache.get_cache_directory() / f"{key}.program"
        if package_path in self.jobs or package_path.exists():
            return package_path
        if package := program_cache.read_entry(cache_path):
            package_path.write_bytes(package)
            return package_path
        if not self.queue and not self.jobs:
            tqdm.write(f"Compiling the steps. Later runs reuse the programs in {cache_path.parent}.", file=sys.stderr)
        self.queue[package_path] = (trace, cache_path)
        self.start_jobs()
        return package_path

    def start_jobs(self) -> None:
        running_count = sum(job.process.poll() is None for job in self.jobs.values())
        for package_path in list(self.queue)[: max(0, available_cores() - running_count)]:
            self.jobs[package_path] = CompileJob(*self.queue.pop(package_path), package_path)

    def load(self, package_path: Path) -> Callable[[list[Tensor]], list[Tensor]]:
        """Waits for the program, and returns it as a function from the trace's inputs to its outputs."""
        while package_path in self.queue or (package_path in self.jobs and self.is_running(package_path)):
            start_time = time.monotonic()
            self.check_signals()
            time.sleep(POLL_SECONDS)
            self.start_jobs()
            self.wait_seconds += time.monotonic() - start_time
        if package_path in self.jobs and self.jobs[package_path].process.returncode:
            raise NotReplayableError(f"compilation failed ({self.jobs[package_path].read_error()})")
        # From an archive, torch would first probe the C++ compiler for seconds. `__call__` parses JSON in each call.
        directory = tempfile.mkdtemp(dir=self.directory.name)
        with zipfile.ZipFile(package_path) as archive:
            archive.extractall(directory)
        return aoti_load_package(directory, run_single_threaded=True).loader.boxed_run

    def is_running(self, package_path: Path) -> bool:
        return self.jobs[package_path].process.poll() is None

    def close(self) -> None:
        for job in self.jobs.values():
            job.kill()
        self.directory.cleanup()


class Program:
    """Runs a step eagerly for its first `EAGER_CALLS` calls, and then waits for its program.

    The count is in the checkpoint, so that neither the cache nor an interruption changes a run's rounding.
    """

    def __init__(self, builder: ProgramBuilder, recording: Recording) -> None:
        self.builder = builder
        self.recording = recording
        self.package_path = builder.submit(recording.trace)
        self.run_program: Callable[[list[Tensor]], list[Tensor]] | None = None

    def prepare(self, call_count: int) -> None:
        if call_count >= EAGER_CALLS and not self.run_program:
            self.run_program = self.builder.load(self.package_path)

    def __call__(self, args: tuple) -> Any:
        if not self.run_program:
            return self.recording.function(*args)
        inputs = [tensor.contiguous() for tensor in find_leaves(Tensor, args)]
        return self.recording.unpack_results(self.run_program([*inputs, *self.recording.state.values()]))
