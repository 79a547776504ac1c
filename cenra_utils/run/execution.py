"""Executes a run's steps: replayed while they run shipped code on unchanged Python state, and otherwise eagerly."""

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, cast

from cenra_utils.run import device, graphs, programs
from cenra_utils.run.recordings import Recording
from cenra_utils.run.settings import Settings
from cenra_utils.run.tracing import NotReplayableError, find_leaves, map_leaves

import torch
from torch import Tensor, nn
from tqdm import tqdm

MIN_COMPILED_ITERATIONS = 2_000  # on a CPU, under --compile auto
MAX_GUARD_RENEWALS = 8  # of a step, each of which costs a dry run; shipped steps need a few while the run starts
EAGER_ONLY = -1  # in `call_counts`, under a step's name
type Replayer = programs.Program | graphs.Graph


class Executor:
    """Configures torch for one run and wraps its step functions. `cleanup` restores what it changes."""

    def __init__(
        self, args: Settings, iteration_count: int, check_signals: Callable[[], None], cleanup: ExitStack
    ) -> None:
        self.device = device.device_of(args)
        if self.device.type == "cpu":
            cleanup.enter_context(device.hide_gpu())
        else:
            cleanup.enter_context(graphs.ignore_performance_hints())
        cleanup.callback(torch.set_num_threads, torch.get_num_threads())
        # The simulators get half the cores, unless they take a single step for each update.
        core_count = device.available_cores()
        learner_cores = core_count if args.num_envs * args.action_repeat == 1 else max(1, core_count // 2)
        torch.set_num_threads(args.num_threads or min(8, learner_cores))
        device.keep_freed_memory()

        self.call_counts: dict[str, int] = {}
        self.builder: programs.ProgramBuilder | None = None
        self.create_replayer: Callable[[Recording], Replayer] | None = None
        if args.compile == "never":
            self.mode = "eager, because of --compile never"
        elif self.device.type == "cuda":
            self.mode = self.set_up_graphs()
        elif args.compile == "auto" and iteration_count < MIN_COMPILED_ITERATIONS:
            self.mode = f"eager, because compiling pays only from {MIN_COMPILED_ITERATIONS:,} iterations"
        else:
            self.mode = self.set_up_programs(check_signals, cleanup)
        self.is_mode_printed = False

    def set_up_graphs(self) -> str:
        mode, failures = graphs.select_mode(self.device)
        if mode is None:
            return f"eager, because {failures}"
        self.create_replayer = functools.partial(graphs.Graph, mode)
        return f"{mode} for the steps that run only unedited code" + (f", because {failures}" if failures else "")

    def set_up_programs(self, check_signals: Callable[[], None], cleanup: ExitStack) -> str:
        cxx_version = programs.get_cxx_version()
        if cxx_version is None:
            return f"eager, because there is no {programs.get_cxx_name()}"
        self.builder = programs.ProgramBuilder(cxx_version, check_signals)
        cleanup.callback(self.builder.close)
        self.create_replayer = functools.partial(programs.Program, self.builder)
        return "compiled programs for the steps that run only unedited code"

    def attach(self, modules: nn.Module, call_counts: dict[str, int]) -> None:
        """Called before any `wrap`, with the run's modules and the checkpoint's `call_counts`."""
        self.modules = modules
        self.call_counts = call_counts

    @property
    def compile_seconds(self) -> float:
        return self.builder.wait_seconds if self.builder else 0.0

    def wrap[Function: Callable[..., Any]](self, function: Function) -> Function:
        if not self.is_mode_printed:
            tqdm.write(f"Execution: {self.mode}.")
            self.is_mode_printed = True
        return cast(Function, functools.wraps(function)(Step(self, function)))


class Step:
    """A function under `@run.graphed`. It has one recording for each combination of its boolean arguments."""

    def __init__(self, executor: Executor, function: Callable[..., Any]) -> None:
        self.executor = executor
        self.function = function
        self.name = getattr(function, "__name__", type(function).__name__)
        self.replayers: dict[str, Replayer] = {}
        self.renewal_counts: dict[str, int] = {}
        if executor.create_replayer and executor.call_counts.get(self.name) == EAGER_ONLY:
            self.fall_back("it did so before the checkpoint")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.executor.create_replayer and self.executor.call_counts.get(self.name) != EAGER_ONLY:
            try:
                replayer = self.prepare_replayer(self.executor.create_replayer, args, kwargs)
            except Exception as error:  # an error of the function's own is raised again by the eager call
                is_expected = isinstance(error, NotReplayableError)
                self.fall_back(str(error) if is_expected else f"recording it failed ({device.first_line(error)})")
            else:
                if replayer:
                    return replayer(args)
        if self.executor.device.type == "cuda":
            args = tuple(self.move_to_device(value) for value in args)
            kwargs = {name: self.move_to_device(value) for name, value in kwargs.items()}
        return self.function(*args, **kwargs)

    def move_to_device(self, value: Any) -> Any:
        """A container with nothing to move keeps its identity, since the function may write to it."""
        if all(tensor.is_cuda for tensor in find_leaves(Tensor, value)):
            return value
        return map_leaves(Tensor, lambda tensor: tensor.to(self.executor.device), value)

    def fall_back(self, reason: str) -> None:
        tqdm.write(f"{self.name} runs eagerly, because {reason}.", file=sys.stderr)
        self.executor.call_counts[self.name] = EAGER_ONLY
        self.replayers.clear()

    def prepare_replayer(
        self, create_replayer: Callable[[Recording], Replayer], args: tuple, kwargs: dict[str, Any]
    ) -> Replayer | None:
        """Returns None for the first call, which is eager because it creates the optimizers' state."""
        constants = [leaf for leaf in find_leaves(object, args) if not isinstance(leaf, Tensor)]
        if kwargs or not all(constant is None or isinstance(constant, bool) for constant in constants):
            raise NotReplayableError("it takes an argument that is not a positional tensor, bool or None")
        key = f"{self.name}{constants}"
        call_count = self.executor.call_counts.get(key, 0)
        self.executor.call_counts[key] = min(call_count + 1, programs.EAGER_CALLS)
        if call_count <= 0:
            return None
        modules = self.executor.modules
        if key not in self.replayers:
            recording = Recording(self.function, args, modules.parameters(), self.executor.device)
            recording.verify_trace(args, modules.parameters())  # a value may have changed before the first snapshot
            self.replayers[key] = create_replayer(recording)
        replayer = self.replayers[key]
        replayer.prepare(call_count)
        replayer.recording.check_conditions(args)
        if not replayer.recording.guard.is_unchanged():
            self.renewal_counts[key] = self.renewal_counts.get(key, 0) + 1
            if self.renewal_counts[key] > MAX_GUARD_RENEWALS:
                raise NotReplayableError("the Python values that it reads keep changing")
            replayer.recording.verify_trace(args, modules.parameters())
        return replayer
