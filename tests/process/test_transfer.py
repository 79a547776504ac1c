"""Carrying a reward agent to new tasks."""

import json
import shutil
from pathlib import Path

import cenra_dqn
import cenra_sac
import sac_baseline
import transfer_eval
from cenra_envs import Stop

import pytest
import torch
from helpers import ROOT, checkpoint, complete, config, contents, copy_of, copy_stored_run, metrics, result, toy, train


def saved_agent(run):
    return torch.load(Path(run, "reward_agent.pt"), weights_only=True)


@pytest.mark.slow
def test_the_conditions_from_an_edited_script():
    mine = copy_of(cenra_dqn, "mine.py", ("    double_q:", "    my_depths: tuple[int, ...] = (1, 2)\n    double_q:"))
    train(mine, env_id="2dmaze", run_dir="source", gamma=0.9, my_depths=["3", "4"])
    Path("mine.py").unlink()
    words = "--source-run", "source", "--run-dir", "out", "--seed", 7, "--total-timesteps", 160, "--novelty-coef", 0
    words += "--learning-starts", 16
    with pytest.raises(Stop, match=r"not one of ours.*--script \S*source/mine\.py"):
        transfer_eval.main([*map(str, words)])
    words += "--script", "source/mine.py"
    done = complete(transfer_eval.__file__, *words)
    assert done.returncode == 0, done.stderr
    assert "source/mine.py on maze-5" in done.stdout.splitlines()[0] and "held-out tasks" in done.stdout
    assert Path("out/report/curves_by_steps.png").exists()

    for name, kind in (
        dict.fromkeys(("frozen", "learning", "scratch"), "central") | {"relara": "per-task", "backbone": "none"}
    ).items():
        used = json.loads(Path("out", name, "config.json").read_text())["flags"]
        given = {
            "reward_agent": kind,
            "seed": 7,
            "novelty_coef": 0,
            "learning_starts": 16,
            "reward_learning_starts": 16,
        }
        assert (given | {"gamma": 0.9, "my_depths": [3, 4]}).items() <= used.items()
        assert list(result(f"out/{name}")["tasks"]) == ["maze-5"] and f"| {name} " in done.stdout
    source, frozen, learning = map(saved_agent, ("source", "out/frozen", "out/learning"))
    torch.testing.assert_close(frozen["state"], source["state"], atol=0, rtol=0)
    assert (
        0 < (learning["state"]["critic.net.head.weight"] - source["state"]["critic.net.head.weight"]).abs().max() < 0.02
    )
    assert "maze-5" in learning["trained_on"] and frozen["trained_on"] == source["trained_on"]

    assert saved_agent("out/scratch")["trained_on"] == ["maze-5"]

    log = Path("out/logs/frozen.log").read_text()
    assert complete(transfer_eval.__file__, *words).returncode == 0 and Path("out/logs/frozen.log").read_text() == log
    with pytest.raises(Stop, match="trained on maze-5"):
        transfer_eval.main(["--source-run", "out/learning", "--script", "source/mine.py"])


def test_a_frozen_agent_keeps_its_input_scaling():
    train(cenra_dqn, env_id="CartPole-v1", total_timesteps=600, run_dir="source")
    scaling = saved_agent("source")
    scaling["input_scaling"]["center"] += 1  # no longer what the new task's own random walk would give
    torch.save(scaling, "source/reward_agent.pt")
    run = train(
        cenra_dqn,
        env_id="CartPole-v0",
        total_timesteps=600,
        reward_agent_file="source/reward_agent.pt",
        freeze_reward_agent=True,
    )
    assert torch.equal(checkpoint(run)["modules"]["suite.center"], scaling["input_scaling"]["center"])
    torch.testing.assert_close(saved_agent(run)["state"], scaling["state"], atol=0, rtol=0)
    plain = train(cenra_dqn, env_id="CartPole-v0", total_timesteps=600, input_scaling_file="source", run_dir="plain")
    assert torch.equal(checkpoint(plain)["modules"]["suite.center"], scaling["input_scaling"]["center"])
    assert not config(plain)["source"]
    with pytest.raises(Stop, match="trained on CartPole-v1"):
        transfer_eval.main(["--source-run", "source", "--env-id", "cartpole"])


def test_sources_that_cannot_be_used():
    train(sac_baseline, run_dir="plain")
    train(cenra_sac, run_dir="listed", env_id=toy(cenra_sac, "Left"))
    for words, message in [
        (["plain"], "no central reward agent"),
        (["listed"], "no held-out tasks"),
        (["listed", "--env-id", "toys:Right-v0,Left-v0"], "trained on Left-v0"),
        (["listed", "--env-id", "mujococar"], "does not fit"),
        (["absent"], "cannot read"),
    ]:
        with pytest.raises(Stop, match=message):
            transfer_eval.main(["--source-run", *words])


@pytest.mark.slow
def test_seeds_on_gymnasium_ids_with_a_source_that_moves_and_is_extended(monkeypatch, capsys):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=":")
    train(cenra_sac, run_dir="source", env_id="toys:Left-v0")
    words = ["--run-dir", "out", "--env-id", "toys:Right-v0", "--conditions", "frozen", "--seeds", "4", "5"]
    transfer_eval.main(["--source-run", "source", *words, "--", "--no-advice"])
    assert [config(f"out/seed-{seed}/frozen")["flags"]["seed"] for seed in (4, 5)] == [4, 5]
    assert "--no-advice" in capsys.readouterr().out and ",test,2," in Path("out/report/experiments.csv").read_text()

    words = [*words[:-1], "--total-timesteps", "320", "--", "--no-advice"]
    shutil.move("source", "moved")
    transfer_eval.main(["--source-run", "moved", *words])
    assert result("out/seed-4/frozen")["steps_per_task"] == 320

    train(cenra_sac, run_dir="moved", env_id="toys:Left-v0", total_timesteps=320)
    with pytest.raises(Stop, match="1 of 1 runs did not finish"):
        transfer_eval.main(["--source-run", "moved", *words])
    assert "the content of the source agent was" in capsys.readouterr().err


@pytest.mark.slow
def test_a_sequence_carries_the_agent_resumes_and_reports(monkeypatch, capfd):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=":")
    words = ["--sequence", "--env-id", toy(cenra_dqn, "Right", "Left"), "--run-dir", "out", "--eval-episodes", "4"]
    words += ["--total-timesteps", "800", "--learning-starts", "200", "--", "--hidden-size", "32"]
    transfer_eval.main(words)
    first, second = "out/01-toys-RightDiscrete-v0", "out/02-toys-LeftDiscrete-v0"
    assert len(saved_agent(second)["trained_on"]) == 2 and len(saved_agent(f"{second}__scratch")["trained_on"]) == 1
    summary = json.loads(Path("out/sequence.json").read_text())
    areas = []
    for run in second, f"{second}__scratch":
        areas.append(sum(line.get("eval/success", 0) for line in metrics(run)) / 10)
    rows = [*summary["tasks"].values()]
    assert rows[1]["forward_transfer"] == pytest.approx((areas[0] - areas[1]) / (1 - areas[1]))
    assert rows[0]["forward_transfer"] == (None if rows[0]["area"] == 1 else 0)
    defined = [row["forward_transfer"] for row in rows if row["forward_transfer"] is not None]
    assert summary["forward_transfer"] == pytest.approx(sum(defined) / len(defined))
    assert summary["success"] == (result(first)["mean_success"] + result(second)["mean_success"]) / 2
    assert rows[0]["forgetting"] == rows[0]["agent_success"] - rows[0]["final_agent_success"]
    output, errors = capfd.readouterr()
    assert Path("out/sequence.png").exists() and "Forward transfer" in output and "Traceback" not in errors

    logs = contents("out/logs")
    transfer_eval.main(words)
    assert contents("out/logs") == logs


@pytest.mark.slow
def test_all_conditions_have_the_settings_of_a_source_of_format_1():
    source = copy_stored_run("format-1-whole/cenra_dqn")
    transfer_eval.main(["--source-run", str(source), "--run-dir", "out", "--conditions", "frozen", "scratch", "policy"])
    for name in ("frozen", "scratch", "policy"):
        assert {"advice": False, "n_step": 1, "success_share": 0}.items() <= config(f"out/{name}")["flags"].items()
