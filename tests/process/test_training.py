"""Whole runs of every script."""

import shutil
from pathlib import Path

import cenra_dqn

import pytest
from helpers import (
    SCRIPTS,
    argv,
    complete,
    default_sizes,
    each_backbone,
    result,
    train,
)

SMALL_TASK = {"total_timesteps": 3_000, "learning_starts": 500, "hidden_size": 32}


@pytest.mark.parametrize("script", SCRIPTS[2:4], ids=lambda script: script.__name__)
@pytest.mark.slow
def test_a_small_sparse_task_is_learned(script):
    """For the other two scripts, the test of a renamed copy shows it."""
    run = train(script, **default_sizes() | SMALL_TASK | {"eval_episodes": 20})
    assert result(run)["mean_success"] == 1  # random actions score under 0.5


@each_backbone
def test_a_renamed_copy_runs_and_its_policy_plays_with_torch_alone(script):
    shutil.copy(script.__file__, "my ablation.py")
    sizes = default_sizes() | SMALL_TASK | {"run_dir": None, "eval_episodes": 20}
    done = complete("my ablation.py", *argv(script, **sizes))
    assert done.returncode == 0, done.stderr
    assert "success" in done.stderr and "left" in done.stderr and "\nmean " in done.stdout
    [run] = Path("runs").glob("toys-Line*__my-ablation__1__*")
    assert result(run)["mean_success"] == 1
    play = f"""
import sys, torch
left, right = torch.export.load("{run}/policy.pt2").module()(torch.zeros(2, 1)).flatten().tolist()
assert not any(name.startswith("cenra") for name in sys.modules)
print(left - {0 if script is cenra_dqn else 10} < 0 < right - {0 if script is cenra_dqn else 10})
"""
    assert complete("-c", play).stdout == "True\n"
