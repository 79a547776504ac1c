"""What a released version stored still opens. tests/released holds tiny runs of each format, which are never remade."""

import json
import re
import shutil
from pathlib import Path

import cenra_dqn
import cenra_sac
import relara_baseline
from cenra_envs import Stop
from cenra_utils import evaluate
from cenra_utils.report import command as report
from cenra_utils.report.experiments import collect

import helpers
import pytest
import torch
from helpers import (
    ROOT,
    STORED,
    checkpoint,
    config,
    contents,
    copy_stored_run,
    differences,
    mark_slow_except,
    result,
    train,
)

SCRIPTS = {script.__name__.rpartition(".")[2] + ".py": script for script in helpers.SCRIPTS}
NAMES = [f"{path.parent.name}/{path.name}" for path in sorted(STORED.glob("format-*/*"))]
QUICK_NAMES = "format-1-whole/cenra_dqn", "format-1-whole/transferred", "format-2/goals", "format-2/meta_world"
RENAMED_FLAGS = {"cpu_compile": "compile", "guide_feats": "hindsight_bc", "actor_critic": "actor_q_reduction"}
REMOVED_FLAGS = {"standard_sac", "guide_power", "guide_inputs", "goal_cells", "advice_arc"}


def get_script(run):
    return SCRIPTS[config(run)["scripts"][0]["file"]]


@pytest.mark.parametrize("name", mark_slow_except(NAMES, *QUICK_NAMES))
def test_a_released_run_is_reported_scored_and_extended(name):
    run = copy_stored_run(name)
    script, before, old = get_script(run), contents(run), checkpoint(STORED / name)
    report.main([str(run)])
    evaluate.main([str(run), "--out", "scored"])
    scores = json.loads(Path("scored/scores.json").read_text())
    assert scores["mean_return"] == pytest.approx(result(run)["mean_return"], rel=1e-3)
    assert (
        script.train(script.Args(run_dir=run))["tasks"] == result(run)["tasks"]
        and before.items() <= contents(run).items()
    )

    for steps in (80, 100):  # the second time, its files are of today's format
        assert script.train(script.Args(run_dir=run, total_timesteps=steps))["steps_per_task"] >= steps
    new, flags = checkpoint(run), config(run)["flags"]
    assert new["iteration"] > old["iteration"] > 0
    stored = {RENAMED_FLAGS.get(key, key): x for key, x in config(STORED / name)["flags"].items()}
    stored |= {"total_timesteps": 100, "cuda": True, "num_threads": None}
    assert {key: x for key, x in stored.items() if key not in REMOVED_FLAGS}.items() <= flags.items()
    assert config(run)["format"] == new["format"] == 3
    if "format-1" in name:
        assert (flags["n_step"], flags["success_share"], flags.get("advice", False)) == (1, 0, False)
    old_columns, new_columns = (each["modules"]["replay.storage._extra_state"] for each in (old, new))
    for was, now in zip(old_columns[:10], new_columns, strict=False):
        assert torch.equal(was[:-1], now[: len(was) - 1])
    task = cenra_sac.Batch(*new_columns).task
    assert torch.equal(task, torch.arange(task.shape[1])[:, None].expand_as(task))
    assert before.items() <= contents(run / "budgets/60").items() | {("lock", b"")}


@pytest.mark.parametrize("name", [name for name in NAMES if "/cenra_" in name])
def test_a_released_agent_is_transferred_whole(name):
    stored, script = STORED / name, get_script(STORED / name)
    flags = {"env_id": result(stored)["env_id"], "split": "test", "hidden_size": 4, "eval_episodes": 1}
    moved = train(script, **flags, reward_agent_file=stored, freeze_reward_agent=True)
    before, after = (torch.load(run / "reward_agent.pt")["state"] for run in (stored, moved))
    names = {"guide.trust": "guide.penalty_scale", "guide.net.inputs": "guide.net.input_mask"}
    torch.testing.assert_close({key: after[names.get(key, key)] for key in before}, before, atol=0, rtol=0)
    if script is cenra_sac and "guide.trust" in before and "format-1" in name:
        assert after["guide.net.input_mask"].all()


def test_a_released_run_on_a_goal_environment_goes_on_without_its_keys():
    shutil.copytree(ROOT / "tests/released/goal-environment", "run")
    flags = {"run_dir": "run", "env_id": "toys:Goal-v0", "total_timesteps": 100}
    assert cenra_sac.train(cenra_sac.Args(**flags))["steps_per_task"] >= 100
    assert [config()["flags"][name] for name in ("goal_keys", "tau", "action_repeat")] == [False, 0.01, 1]


def test_the_released_method_repeats_a_released_run_bit_for_bit():
    """Up to the first update: from there the bits depend on the processor."""
    stored = STORED / "format-1-whole/cenra_dqn"
    cenra_dqn.train(cenra_dqn.Args(like=stored, run_dir="run"))
    cenra_dqn.train(cenra_dqn.Args(like="run", run_dir="again"))
    old, new = (checkpoint(run)["modules"]["replay.storage._extra_state"] for run in (stored, "run"))
    assert all(torch.equal(was[:10], now[:10]) for was, now in zip(old[:4], new, strict=False))
    assert not differences("run", "again")


@pytest.mark.parametrize("name", NAMES)
def test_like_finds_a_stored_value_for_every_flag(name):
    args = get_script(STORED / name).Args(like=STORED / name, env_id=config(STORED / name)["flags"]["env_id"])
    assert args.hidden_size == 4 and args.total_timesteps == 60


def test_released_records_are_reported_with_renamed_and_removed_flags_and_are_not_duplicated():
    shutil.copytree(STORED / "records-2", "records")
    report.main([*(str(STORED / "format-2" / name) for name in ("cenra_sac", "transferred")), "--records", "records"])
    experiments, problems = collect([Path("records")])
    assert not problems and len(experiments) == 3
    [label] = [each.label for each in experiments if each.label.startswith("relara")]
    for words in ("--actor-q-reduction min", "--no-hindsight-bc", "--guide-power 2.0", "--guide-inputs all"):
        assert words in label


def test_a_run_that_had_a_removed_flag_says_so(capsys):
    relara_baseline.train(relara_baseline.Args(like=STORED / "format-2/relara_baseline", run_dir="run"))
    assert re.search("had .*--guide-power 2.0 .*which this release does not take", capsys.readouterr().out)


def test_a_run_older_than_a_flag_takes_no_other_value_for_it():
    run = copy_stored_run("format-1/cenra_sac")
    with pytest.raises(Stop, match=r"--guide-weight was 0\.0, is 1\.0"):
        cenra_sac.train(cenra_sac.Args(run_dir=run, total_timesteps=80, guide_weight=1))
