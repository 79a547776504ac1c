"""Ways to replay steps without waiting for a compiler."""

import collections

from cenra_utils.run import compiler, graphs, programs, recordings

import pytest
import torch

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
each_device = pytest.mark.parametrize(
    "cuda", [pytest.param(False, id="cpu"), pytest.param(True, id="gpu", marks=[pytest.mark.gpu, needs_gpu])]
)


def count_replays(monkeypatch):
    """Returns the number of replayed calls of each step, by name. Also checks that the guard reaches all its state."""
    counts = collections.Counter()
    unpack_results = recordings.Recording.unpack_results

    def count_and_unpack(recording, tensors):
        if recording.device.type == "cpu":
            assert all(id(tensor) in recording.guard.visited for tensor in recording.state.values())
        counts[recording.function.__name__] += 1
        return unpack_results(recording, tensors)

    monkeypatch.setattr(recordings.Recording, "unpack_results", count_and_unpack)
    return counts


def replay_without_compiling(monkeypatch):
    """Interprets traces on a CPU, and captures uncompiled graphs on a GPU. Returns the replay counts.

    Both freeze every Python value, as compiled code does, and both round as an eager run does.
    """

    def load(_builder, trace):
        interpreter = compiler.TraceInterpreter(trace, decompositions={})
        return torch.no_grad()(lambda inputs: interpreter(*inputs))

    monkeypatch.setattr(programs, "EAGER_CALLS", 2)
    monkeypatch.setattr(programs, "get_cxx_version", lambda: "")
    monkeypatch.setattr(programs.ProgramBuilder, "submit", lambda _builder, trace: trace)
    monkeypatch.setattr(programs.ProgramBuilder, "load", load)
    monkeypatch.setattr(graphs, "select_mode", lambda _device: (graphs.FALLBACK_ORDER[-1], ""))
    return count_replays(monkeypatch)
