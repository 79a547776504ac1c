"""Replay on a GPU. What it requires of the scripts is also checked on a CPU, here and in test_step_replay.py."""

import functools
import gc
import itertools
import weakref

import cenra_dqn
import cenra_sac
from cenra_utils.run import execution, graphs, monitor, programs
from cenra_utils.run.recordings import Recording

import pytest
import torch
from helpers import DISCRETE, SHARING, assert_same_run, checkpoint, each_backbone, each_script, result, toy, train
from replaying import count_replays, needs_gpu

CPU = torch.device("cpu")
GPU = torch.device("cuda")
COMPILED_LOSSES = graphs.GraphMode(is_compiled=True, is_captured=False)
UNCOMPILED_LOSSES = graphs.GraphMode(is_compiled=False, is_captured=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "preset"),
    [
        *itertools.product([cenra_sac, cenra_dqn], ["default", "paper"]),
        *itertools.product(SHARING + DISCRETE[1::2], ["default"]),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_compiled_methods_have_no_graph_break(script, preset, monkeypatch):
    flags = {"preset": preset, "total_timesteps": 64, "env_id": toy(script, "Shown-image"), "bfloat16": False}
    has_reward_agent = script in (cenra_sac, cenra_dqn)
    if preset == "default" and has_reward_agent:  # with a guide, and its source
        flags |= {"guide_weight": 1}
        flags |= {"reward_agent_file": train(script, **flags, run_dir="source") / "reward_agent.pt"}
    eager = train(script, **flags, run_dir="eager")
    compile_method = functools.cache(functools.partial(torch.compile, backend="aot_eager", fullgraph=True))
    monkeypatch.setattr(graphs, "compile_method", compile_method)
    torch.compiler.reset()
    with graphs.use_compiled_methods(True):
        compiled = train(script, **flags)
    assert compile_method.cache_info().currsize >= (3 if has_reward_agent else 1)
    torch.testing.assert_close(checkpoint(compiled)["metrics"], checkpoint(eager)["metrics"], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("factor", "expected"), [(1.001, COMPILED_LOSSES), (1.1, UNCOMPILED_LOSSES)])
def test_mode_whose_trial_is_wrong_is_skipped(factor, expected, monkeypatch):
    """A real trial on the CPU, with a compiler that scales each loss by `factor`."""
    monkeypatch.setattr(graphs, "compile_method", lambda method: lambda *args: factor * method(*args))
    mode, failures = graphs.select_mode.__wrapped__(CPU, (COMPILED_LOSSES, UNCOMPILED_LOSSES))
    assert mode == expected
    assert failures.startswith("compiled losses failed a trial (") == (expected == UNCOMPILED_LOSSES)


def test_graph_without_a_capture_passes_arguments_results_and_gradients(monkeypatch):
    """All of a GPU's path but the capture, on the CPU."""
    monkeypatch.setattr(programs, "get_cxx_version", lambda: "")
    monkeypatch.setattr(programs, "Program", lambda _builder, recording: graphs.Graph(UNCOMPILED_LOSSES, recording))
    replay_counts = count_replays(monkeypatch)
    assert_same_run(train(cenra_sac, run_dir="eager"), train(cenra_sac, compile="always"))
    assert len(replay_counts) == 4


def test_graph_is_freed_without_the_garbage_collector():
    args = (torch.ones(1),)
    graph = graphs.Graph(UNCOMPILED_LOSSES, Recording(torch.neg, args, [], CPU))
    assert graph(args).item() == -1
    reference = weakref.ref(graph)
    gc.disable()
    try:
        del graph
        assert reference() is None
    finally:
        gc.enable()


@pytest.mark.gpu
@needs_gpu
def test_graph_draws_new_noise_reads_new_inputs_and_keeps_earlier_outputs(monkeypatch):
    monkeypatch.setattr(monitor, "LIBRARY_MODULES", (*monitor.LIBRARY_MODULES, __name__))
    total = torch.zeros((), device=GPU)
    recording = Recording(lambda x: (total.add_(x) * 1, torch.rand_like(x)), (torch.zeros(()),), [], GPU)
    graph = graphs.Graph(graphs.FALLBACK_ORDER[-1], recording)
    outputs = [graph((torch.tensor(float(index)),)) for index in range(20)]
    assert [output[0].item() for output in outputs] == list(itertools.accumulate(range(20)))
    assert len({output[1].item() for output in outputs}) == 20


@pytest.mark.gpu
@needs_gpu
def test_fastest_mode_works_on_this_gpu():
    assert graphs.select_mode(GPU) == (graphs.FALLBACK_ORDER[0], "")


@pytest.mark.gpu
@needs_gpu
@each_backbone
def test_compiled_graphs_agree_with_an_eager_run(script, monkeypatch):
    replay_counts = count_replays(monkeypatch)
    flags = {"cuda": True, "bfloat16": False}
    eager = checkpoint(train(script, run_dir="eager", **flags))
    compiled = checkpoint(train(script, compile="auto", **flags))
    assert replay_counts["update_policy_agents"] > 20
    assert execution.EAGER_ONLY not in compiled["calls"].values()
    for part in ("modules", "cuda_rng"):
        torch.testing.assert_close(compiled[part], eager[part], atol=1e-3, rtol=1e-3)


@pytest.mark.gpu
@needs_gpu
@each_script
def test_gpu_run_learns_after_resuming(script):
    flags = {"cuda": True, "compile": "auto", "hidden_size": 32, "batch_size": 128, "updates_per_step": 4}
    train(script, **flags, learning_starts=2_000, total_timesteps=2_200)
    assert result(train(script, **flags, learning_starts=2_000, total_timesteps=5_000))["mean_success"] == 1
    assert execution.EAGER_ONLY not in checkpoint("run")["calls"].values()
