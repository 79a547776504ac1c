"""Replay on a GPU: each recording runs as one CUDA graph, with its losses compiled by torch.compile."""

import functools
import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, cast

from cenra_utils.run.device import first_line
from cenra_utils.run.recordings import Recording
from cenra_utils.run.tracing import find_leaves, map_leaves

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WARMUP_CALLS = 3  # before a capture; they compile the losses and tune their kernels
USE_COMPILED_METHODS = ContextVar("use_compiled_methods", default=False)


class GraphMode(NamedTuple):
    is_compiled: bool
    is_captured: bool

    def __str__(self) -> str:
        return f"{'compiled' if self.is_compiled else 'uncompiled'} {'CUDA graphs' if self.is_captured else 'losses'}"


FALLBACK_ORDER = (GraphMode(is_compiled=True, is_captured=True), GraphMode(is_compiled=False, is_captured=True))


@functools.cache
def compile_method(method: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(method, dynamic=False, options={"fallback_random": True})  # the eager random stream


def compiled_on_gpu[Function: Callable[..., Any]](method: Function) -> Function:
    """Compiles `method` where a replayed step calls it on a GPU. Anywhere else it is plain Python."""

    @functools.wraps(method)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and USE_COMPILED_METHODS.get():
            return compile_method(method)(*args, **kwargs)
        return method(*args, **kwargs)

    return cast(Function, dispatch)


@contextmanager
def use_compiled_methods(is_enabled: bool) -> Iterator[None]:
    token = USE_COMPILED_METHODS.set(is_enabled)
    try:
        yield
    finally:
        USE_COMPILED_METHODS.reset(token)


@contextmanager
def ignore_performance_hints() -> Iterator[None]:
    """A user cannot act on them: float32 is meant to be exact, and any optimizer may be captured later."""
    hints = "TensorFloat32 tensor cores|Online softmax is disabled|This instance was constructed with capturable"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", rf"\s*({hints})", UserWarning)
        yield


class Graph:
    """Replays a function as a CUDA graph. It holds no reference cycle, so it is freed when its run ends."""

    def __init__(self, mode: GraphMode, recording: Recording) -> None:
        self.recording = recording
        self.is_compiled = mode.is_compiled
        calls_python = any(not name.startswith("aten.") for name, *_ in recording.trace.operations)
        self.is_captured = mode.is_captured and not calls_python  # as a goal environment's compute_reward does
        self.call_count = 0
        self.inputs: tuple = ()
        self.results: list[Tensor] = []

    def prepare(self, call_count: int) -> None:
        """A graph is captured by each process, whatever the checkpoint's `call_count`."""

    def run_function(self) -> list[Tensor]:
        with use_compiled_methods(self.is_compiled):
            outputs = self.recording.function(*self.inputs)
        return find_leaves(Tensor, (outputs, [parameter.grad for parameter in self.recording.gradient_parameters]))

    def __call__(self, args: tuple) -> Any:
        if self.call_count == 0:
            self.inputs = map_leaves(
                Tensor, lambda tensor: torch.empty_like(tensor, device=self.recording.device), args
            )
        for static_input, argument in zip(find_leaves(Tensor, self.inputs), find_leaves(Tensor, args), strict=True):
            static_input.copy_(argument)
        self.call_count += 1
        if not self.is_captured:
            self.results = self.run_function()
        elif self.call_count <= WARMUP_CALLS:  # these are real calls, so warming up adds no update
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                self.results = self.run_function()
            torch.cuda.synchronize()
        else:
            if self.call_count == WARMUP_CALLS + 1:
                gc.collect()  # freeing an earlier run's graph during a capture would invalidate it
                self.graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(self.graph):
                    self.results = self.run_function()
            self.graph.replay()
        return self.recording.unpack_results([tensor.clone() for tensor in self.results])  # a replay overwrites them


@compiled_on_gpu
def compute_trial_loss(x: Tensor, weight: Tensor) -> Tensor:
    return (F.layer_norm(torch.bmm(x, weight), [16]).relu() - x).square().mean() + 0 * torch.randn_like(x).sum()


def run_trial(mode: GraphMode | None, device: torch.device) -> Tensor:
    """Returns the losses of a few updates of a small ensemble under `mode`, or eagerly if that is None."""
    data = torch.linspace(-1, 1, 2 * 16 * 16, device=device).view(2, 16, 16)
    weight = nn.Parameter(data.cos() / 4)
    optimizer = torch.optim.Adam([weight], 0.01, fused=True, capturable=device.type == "cuda")

    def update(x: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = compute_trial_loss(x, weight)
        loss.backward()
        optimizer.step()
        return loss.detach()

    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        update(data)
        graph = Graph(mode, Recording(update, (data,), [weight], device)) if mode else None
        batches = [(data * (index + 1)).sin() for index in range(WARMUP_CALLS + 3)]
        return torch.stack([graph((batch,)) if graph else update(batch) for batch in batches])


@functools.cache
def select_mode(device: torch.device, modes: tuple[GraphMode, ...] = FALLBACK_ORDER) -> tuple[GraphMode | None, str]:
    """Returns the first of `modes` whose trial agrees with the eager one, if any, and why those before it failed."""
    expected = run_trial(None, device)
    failures = []
    for mode in modes:
        try:
            torch.testing.assert_close(run_trial(mode, device), expected, rtol=0.01, atol=0)
        except Exception as error:  # no compiler, no headers, no Triton for this GPU, or a capture that fails
            failures.append(f"{mode} failed a trial ({first_line(error)})")
        else:
            return mode, " and ".join(failures)
    return None, " and ".join(failures)
