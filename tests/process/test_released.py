"""What a released version stored still opens. tests/released holds tiny runs of each format, which are never remade."""

import transfer_eval
from cenra_utils.sweep import command as sweep

import pytest
from helpers import (
    config,
    copy_stored_run,
    result,
)


def test_a_released_maze_run_is_a_source():
    copy_stored_run("format-2/cenra_dqn")
    transfer_eval.main(["--source-run", "cenra_dqn", "--run-dir", "out", "--conditions", "learning"])
    assert list(result("out/learning")["tasks"]) == ["maze-5"]


@pytest.mark.parametrize(
    ("directory", "expected"), [("format-1-whole", (False, 1, None, "both")), ("format-2", (True, 3, 5, "performance"))]
)
@pytest.mark.slow
def test_a_released_run_is_a_source_and_is_repeated_with_its_stored_settings(directory, expected):
    copy_stored_run(f"{directory}/cenra_sac")
    transfer_eval.main(["--source-run", "cenra_sac", "--run-dir", "out", "--conditions", "learning"])
    assert list(result("out/learning")["tasks"]) == ["target-5"]
    sweep.main(["--like", "cenra_sac", "transferred", "--out", "again"])
    flags = config("again/cenra_sac")["flags"]
    assert (flags["advice"], flags["n_step"], flags["huber_delta"], flags["task_weights"]) == expected
    assert config("again/transferred")["flags"]["reward_agent_file"].endswith("again/cenra_sac/reward_agent.pt")
