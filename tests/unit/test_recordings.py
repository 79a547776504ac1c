"""Dry runs of small functions. This module counts as a library here, so that the later checks are reached."""

import random

from cenra_utils.run import compiler, monitor
from cenra_utils.run.recordings import Recording
from cenra_utils.run.tracing import NotReplayableError

import pytest
import torch
from torch import nn

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _trust_this_module(monkeypatch):
    monkeypatch.setattr(monitor, "LIBRARY_MODULES", (*monitor.LIBRARY_MODULES, __name__))


def test_dry_run_changes_no_tensor_gradient_or_random_stream():
    layer = nn.Linear(3, 2)
    optimizer = torch.optim.Adam(layer.parameters(), fused=True)

    def update(x):
        optimizer.zero_grad()
        (layer(x) * torch.randn(4, 2)).sum().backward()
        optimizer.step()

    def get_state():
        return [layer.weight, layer.weight.grad, *optimizer.state[layer.weight].values(), torch.get_rng_state()]

    x = torch.randn(4, 3)
    update(x)
    expected = [tensor.clone() for tensor in get_state()]
    recording = Recording(update, (x,), layer.parameters(), CPU)
    assert len(recording.state) == 8  # two parameters, each with a step and two moments
    assert all(map(torch.equal, expected, get_state(), strict=True))


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda x, layer, kept: x * x.sum().item(), "_local_scalar_dense"),
        (lambda x, layer, kept: x[x > 0], "aten.index"),
        (lambda x, layer, kept: x + torch.tensor([1.0]), "lift_fresh"),
        (lambda x, layer, kept: x * x.tolist()[0], r"tolist\(\)"),
        (lambda x, layer, kept: torch.batch_norm(x[:, None], None, None, None, None, True, 0, 1, False), "batch_norm"),
        (lambda x, layer, kept: x * random.random(), "a Python value that it reads has changed"),
        (lambda x, layer, kept: kept.append(None), "a Python value that it reads has changed"),
        (lambda x, layer, kept: kept.append(x + 1), "keeps a new tensor"),
        (lambda x, layer, kept: x.add_(1), "writes to an argument"),
        (lambda x, layer, kept: kept[0].add_(kept[1].sum()), "another view"),
        (lambda x, layer, kept: layer(x), "requires a gradient"),
        (lambda x, layer, kept: layer(x).sum().backward(), "gradients of an earlier call"),
    ],
)
def test_step_that_a_replay_would_get_wrong_is_refused(step, reason):
    layer = nn.Linear(3, 2)
    layer(torch.ones(3)).sum().backward()
    buffer = torch.zeros(4)
    kept = [buffer, buffer[:2]]
    args = (torch.ones(3),)
    with pytest.raises(NotReplayableError, match=reason):
        Recording(lambda x: step(x, layer, kept), args, layer.parameters(), CPU).verify_trace(args, layer.parameters())


def test_dry_run_stops_before_a_tensor_hook():
    layer = nn.Linear(3, 2)
    gradients = []
    layer.weight.register_hook(gradients.append)
    with pytest.raises(NotReplayableError, match="has a hook"):
        Recording(lambda x: layer(x).sum().backward(), (torch.ones(3),), layer.parameters(), CPU)
    assert not gradients


def test_changed_shapes_or_settings_are_refused():
    args = (torch.ones(3),)
    recording = Recording(lambda x: x + 1, args, [], CPU)
    recording.check_conditions(args)
    with pytest.raises(NotReplayableError, match="shapes"):
        recording.check_conditions((torch.ones(4),))
    with torch.autocast("cpu"), pytest.raises(NotReplayableError, match="settings"):
        recording.check_conditions(args)


@pytest.mark.parametrize("options", [{}, {"weight_decay": 0.1}, {"maximize": True}, {"betas": (0.5, 0.9), "eps": 0.1}])
@torch.no_grad()
def test_decomposed_adam_equals_the_fused_kernel(options):
    actual = nn.Parameter(torch.linspace(-1, 1, 6))
    expected = nn.Parameter(torch.linspace(-1, 1, 6))
    optimizers = [torch.optim.Adam([parameter], 0.05, fused=True, **options) for parameter in (actual, expected)]
    for step in range(5):
        actual.grad = expected.grad = torch.randn(6)
        optimizers[1].step()
        if step == 0:
            optimizers[0].step()
        else:
            recording = Recording(optimizers[0].step, (), [], CPU)
            compiler.TraceInterpreter(recording.trace, compiler.DECOMPOSITIONS)(*recording.state.values())
        torch.testing.assert_close(actual, expected)
