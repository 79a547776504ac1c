"""Objects that live in forked processes, where simulators run beside the learner."""

import ctypes
import functools
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from cenra_envs.errors import Stop

import numpy as np
import torch

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
FORKING = ContextVar("forking", default=True)
CLOSE_TIMEOUT_SECONDS = 10  # after which a worker that is closing its environments is killed
# Libraries whose background threads no environment depends on.
UNRELATED_THREAD_OWNERS = ("tqdm", "wandb", "torch", "ipykernel", "IPython", "debugpy", "_pydev", "pydevd")


@contextmanager
def forking(allowed: bool) -> Iterator[None]:
    """Where it is not allowed, workers are plain objects in this process, so that a debugger can stop in them."""
    token = FORKING.set(allowed)
    try:
        yield
    finally:
        FORKING.reset(token)


def find_user_thread() -> str | None:
    """Returns the name of a running thread that an environment may depend on, and that a forked worker would lack."""
    for thread in threading.enumerate():
        owner = getattr(getattr(thread, "_target", None), "__module__", None) or type(thread).__module__
        is_caller = thread in (threading.main_thread(), threading.current_thread()) or thread.name.startswith("Dummy")
        if not is_caller and not owner.startswith(UNRELATED_THREAD_OWNERS):
            return thread.name
    return None


def close_object(served: object) -> None:
    getattr(served, "close", lambda: None)()


class Workers:
    """Calls a method of every object, in this process."""

    waiting_since: float | None = None

    def __init__(self, objects: Sequence[object]) -> None:
        self.objects = objects

    def send(self, method: str, *args: Any) -> None:
        """Starts a method of every object."""
        self.pending = [functools.partial(getattr(each, method), *args) for each in self.objects]

    def results(self) -> list[Any]:
        states = random.getstate(), np.random.get_state(), torch.get_rng_state()  # environments seed these anew
        try:
            return [call() for call in self.pending]
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
            torch.set_rng_state(states[2])

    def receive(self) -> list[Any]:
        """Waits for what `send` started."""
        self.waiting_since = time.monotonic()
        try:
            return self.results()
        finally:
            self.waiting_since = None

    def call(self, method: str, *args: Any) -> list[Any]:
        self.send(method, *args)
        return self.receive()

    def close(self) -> None:
        for served in self.objects:
            close_object(served)
        self.objects = ()


def wait_for_exit(process: Any, deadline: float) -> None:
    """`join` with a timeout would also wait for the children that the process has forked."""
    while process.is_alive() and time.monotonic() < deadline:
        time.sleep(0.001)


class ForkedWorkers(Workers):
    """One process for each object. Fork before OpenGL is in use, which does not survive it."""

    def __init__(self, objects: Sequence[object]) -> None:
        context = multiprocessing.get_context("fork")
        self.pipes: list[Connection] = []
        self.processes: list[Any] = []
        for served in objects:
            ours, theirs = context.Pipe()
            self.pipes.append(ours)
            self.processes.append(context.Process(target=serve, args=(served, theirs, self.pipes), daemon=True))
            self.processes[-1].start()
            theirs.close()

    def send(self, method: str, *args: Any) -> None:
        for index, pipe in enumerate(self.pipes):
            try:
                pipe.send((method, args))
            except ConnectionError:
                raise self.died(index) from None

    def results(self) -> list[Any]:
        results = []
        for index, pipe in enumerate(self.pipes):
            try:
                error, result = pipe.recv()
            except EOFError, ConnectionError:
                raise self.died(index) from None
            if error:
                raise error
            results.append(result)
        return results

    def died(self, index: int) -> Stop:
        deadline = time.monotonic() + 5
        wait_for_exit(self.processes[index], deadline)
        return Stop(f"simulator worker {index} died with exit code {self.processes[index].exitcode}")

    def close(self) -> None:
        """Interrupts each worker, which closes its object. Whatever is left in its process group is then killed."""
        for process in self.processes:
            if process.is_alive():
                os.kill(process.pid, signal.SIGUSR1)
        deadline = time.monotonic() + CLOSE_TIMEOUT_SECONDS
        for process, pipe in zip(self.processes, self.pipes, strict=True):
            wait_for_exit(process, deadline)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()
            pipe.close()
        self.processes = []
        self.pipes = []


def start_workers(objects: Sequence[object]) -> Workers:
    return (ForkedWorkers if FORKING.get() else Workers)(objects)


def call_in_child(function: Callable[..., Any], *args: Any) -> Any:
    """Runs a function in a process of its own, so that no simulator is ever built in the one that forks."""
    workers = start_workers([functools.partial(function, *args)])
    try:
        return workers.call("__call__")[0]
    finally:
        workers.close()


def isolate_worker() -> None:
    """Lets a worker's environments start and signal processes of their own."""
    multiprocessing.current_process().daemon = False
    os.setpgid(0, 0)
    if sys.platform == "linux":  # die with the parent, even inside a step that hangs
        set_parent_death_signal = 1
        ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)
    # When this worker dies, even by SIGKILL, the shell's input ends and it kills the process group.
    script = "trap '' INT TERM HUP; read line; kill -KILL 0"
    reaper = subprocess.Popen(["/bin/sh", "-c", script], stdin=subprocess.PIPE)
    # A scheduler signals every process of a job, but the checkpoint that follows needs the workers. Unlike SIG_IGN,
    # a handler is not inherited by the programs that an environment starts.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)

    def restore_in_child() -> None:
        for number in (*STOP_SIGNALS, signal.SIGUSR1):
            signal.signal(number, signal.SIG_DFL)
        if reaper.stdin:
            reaper.stdin.close()
        unblock_signals()

    # Blocked during a fork, or a signal to the new child could reach the handler above and be lost.
    block_signals = functools.partial(signal.pthread_sigmask, signal.SIG_BLOCK, STOP_SIGNALS)
    unblock_signals = functools.partial(signal.pthread_sigmask, signal.SIG_UNBLOCK, STOP_SIGNALS)
    os.register_at_fork(before=block_signals, after_in_parent=unblock_signals, after_in_child=restore_in_child)


class CloseRequest(BaseException):
    """Interrupts a worker, also inside a step."""


def raise_close_request(*_: Any) -> NoReturn:
    raise CloseRequest


def retry_close_request(unraisable: Any) -> None:
    """Python discards an exception that is raised inside a finalizer or a weak reference's callback."""
    if unraisable.exc_type is CloseRequest:
        threading.Timer(0.01, os.kill, (os.getpid(), signal.SIGUSR1)).start()
    else:
        sys.__unraisablehook__(unraisable)


def serve(served: object, pipe: Connection, parents_pipes: list[Connection]) -> None:
    for other in parents_pipes:
        other.close()  # so that the parent's death ends `recv`
    isolate_worker()
    os.register_at_fork(after_in_child=pipe.close)  # or an environment's child would hide this worker's death
    torch.set_num_threads(1)  # the parent's thread pool did not survive the fork, and would be waited on for ever
    sys.unraisablehook = retry_close_request
    try:
        with suppress(EOFError, ConnectionError, CloseRequest):
            signal.signal(signal.SIGUSR1, raise_close_request)
            while True:
                method, args = pipe.recv()
                pipe.send(attempt(getattr(served, method), args))
    finally:
        signal.signal(signal.SIGUSR1, lambda *_: None)
        close_object(served)
    sys.stdout.flush()
    os._exit(0)  # without waiting for the threads and processes that an environment has left


def attempt(function: Callable[..., Any], args: tuple) -> tuple[Exception | None, Any]:
    try:
        return None, function(*args)
    except Stop as stop:
        return stop, None
    except Exception:
        text = traceback.format_exc().rstrip()
        return RuntimeError(f"in a worker process (--num-workers 0 lets a debugger in):\n{text}"), None
