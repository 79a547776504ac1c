"""Every shipped step is replayed, and replaying changes no bit."""

import signal
import sys

import cenra_dqn
import cenra_sac
import sac_baseline
from cenra_utils.run import execution, programs, recordings

import pytest
from helpers import (
    assert_same_run,
    checkpoint,
    differences,
    each_backbone,
    each_method,
    interrupt,
    mark_slow_except,
    toy,
    train,
)
from replaying import each_device, replay_without_compiling

SUITES = [(cenra_sac, "ml10-sparse"), (cenra_sac, "mujococar"), (cenra_dqn, "2dmaze"), (cenra_dqn, "3dpickup")]


@pytest.fixture
def replay_counts(monkeypatch):
    return replay_without_compiling(monkeypatch)


def assert_replay_equals_eager(script, replay_counts, **flags):
    assert not differences(train(script, run_dir="eager", **flags), train(script, compile="always", **flags))
    assert execution.EAGER_ONLY not in checkpoint("run")["calls"].values()
    assert {"act", "store"} < replay_counts.keys()


@each_device
@each_method
def test_replayed_steps_equal_eager_ones(script, preset, cuda, replay_counts, monkeypatch):
    monkeypatch.setattr(execution, "MAX_GUARD_RENEWALS", execution.MAX_GUARD_RENEWALS // 2)  # a margin
    flags = {"preset": preset, "num_envs": 8, "buffer_size": 100, "eval_every": 120, "curve_episodes": 1}
    assert_replay_equals_eager(script, replay_counts, cuda=cuda, **flags)


@pytest.mark.slow
@each_backbone
def test_transferred_guide_is_replayed(script, replay_counts):
    flags = {"env_id": toy(script, "Shown-image"), "guide_weight": 1, "total_timesteps": 640}
    source = train(script, **flags, run_dir="source") / "reward_agent.pt"
    assert_replay_equals_eager(script, replay_counts, **flags, reward_agent_file=source)


@pytest.mark.parametrize(
    ("script", "env_id"),
    mark_slow_except(SUITES, SUITES[0]),
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_suite_is_replayed(script, env_id, replay_counts):
    flags = {"env_id": env_id, "split": "test", "num_envs": 2, "eval_episodes": 1}
    if env_id == "ml10-sparse":  # whose tasks share their tensor code, and take a second each to build
        flags |= {"tasks": ["drawer-open"], "total_timesteps": 120}
    assert_replay_equals_eager(script, replay_counts, **flags)


@each_device
@each_backbone
def test_goal_environment_is_replayed_with_its_compute_reward(script, cuda, replay_counts):
    assert_replay_equals_eager(script, replay_counts, env_id=toy(script, "Goal"), cuda=cuda)


def test_resumed_run_replays_from_its_first_call(replay_counts, monkeypatch):
    monkeypatch.setattr(programs, "EAGER_CALLS", 10)
    uninterrupted = train(sac_baseline, run_dir="uninterrupted", compile="always")
    expected_counts = replay_counts.copy()
    replay_counts.clear()
    for iteration in (1, 7, 18):  # among the eager calls, and after them
        interrupt(sac_baseline, iteration, monkeypatch, compile="always")
    assert_same_run(uninterrupted, train(sac_baseline, compile="always"))
    assert replay_counts == expected_counts


def test_signal_during_a_dry_run_stops_the_run_and_keeps_the_step_replayable(replay_counts, monkeypatch):
    check_frame = recordings.CallMonitor.check_frame

    def check_and_signal(monitor, frame, event, argument):
        check_frame(monitor, frame, event, argument)
        if event == "call" and frame.f_code.co_name == "critic_loss":
            sys.call_tracing(signal.raise_signal, (signal.SIGTERM,))

    monkeypatch.setattr(recordings.CallMonitor, "check_frame", check_and_signal)
    with pytest.raises(SystemExit, match=str(128 + signal.SIGTERM)):
        train(sac_baseline, compile="always")
    assert execution.EAGER_ONLY not in checkpoint("run")["calls"].values()


@pytest.mark.parametrize(
    ("compile_flag", "min_iterations", "mode"),
    [
        ("auto", 31, "eager, because compiling pays only from 31 iterations"),
        ("auto", 30, "compiled programs"),
        ("always", 31, "compiled programs"),
        ("never", 30, "eager, because of --compile never"),
    ],
)
def test_compile_flag_selects_the_mode(compile_flag, min_iterations, mode, replay_counts, monkeypatch, capsys):
    monkeypatch.setattr(execution, "MIN_COMPILED_ITERATIONS", min_iterations)
    train(sac_baseline, compile=compile_flag)
    assert capsys.readouterr().out.count(f"\nExecution: {mode}") == 1
    assert bool(replay_counts) == mode.startswith("compiled")


def test_run_without_a_compiler_is_eager(monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert not differences(train(sac_baseline, run_dir="eager"), train(sac_baseline, compile="always"))
    assert capsys.readouterr().out.count("Execution: eager, because there is no no-such-compiler.") == 1
