"""Runs that are interrupted, killed, damaged or short of disk. The faults are real ones."""

import json
import os
import shutil
import signal
import time
from pathlib import Path

import cenra_dqn
import cenra_sac
from cenra_envs import Stop, episodes
from cenra_utils.run import Run

import pytest
import torch
from helpers import (
    assert_same_run,
    checkpoint,
    contents,
    copy_of,
    differences,
    each_loop,
    each_method,
    interrupt,
    make_args,
    mark_slow_except,
    metrics,
    result,
    toy,
    train,
)


@each_method
def test_a_resumed_run_equals_an_uninterrupted_one(script, preset, monkeypatch):
    flags = {"preset": preset, "num_envs": 4, "buffer_size": 60}  # the buffers wrap
    flags |= {"eval_every": 148, "curve_episodes": 1}  # and the second signal cuts a scoring short
    interrupt(script, 2, monkeypatch, signal.SIGINT, **flags)
    interrupt(script, 36, monkeypatch, **flags, num_workers=2)
    assert_same_run(train(script, **flags, num_workers=1), train(script, **flags, run_dir="whole"))


@pytest.mark.parametrize(
    ("script", "env_id"),
    mark_slow_except(
        [(cenra_sac, "ml50-sparse"), (cenra_sac, "mujococar"), (cenra_dqn, "2dmaze"), (cenra_dqn, "3dpickup")],
        (cenra_sac, "ml50-sparse"),
        (cenra_dqn, "2dmaze"),
    ),
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_suite_resumes_in_mid_episode(script, env_id, monkeypatch):
    flags = {"env_id": env_id, "split": "test", "num_envs": 2, "episode_steps": 20, "eval_episodes": 1}
    interrupt(script, 17 if script is cenra_sac else 70, monkeypatch, **flags)
    assert_same_run(train(script, **flags), train(script, **flags, run_dir="whole"))


@each_loop
def test_outside_environments_start_new_episodes(script, monkeypatch):
    flags = {"env_id": toy(script, "Clocks"), "num_envs": 1, "total_timesteps": 60}
    interrupt(script, 46, monkeypatch, **flags)
    obs, _, _, next_obs, *_ = checkpoint(train(script, **flags))["modules"]["replay.storage._extra_state"]
    assert obs[45:49, 1, 0, 1].tolist() == [0, 1, 0, 1]
    assert torch.equal(obs[..., 0], next_obs[..., 0]) and torch.equal(obs[..., 1] + 1, next_obs[..., 1])


@each_loop
def test_a_larger_budget_extends_a_finished_run_with_its_schedule(script, capsys, monkeypatch):
    first = result(train(script))
    before = contents()
    assert script.train(make_args(script)) == first | {"run_dir": "run"}
    assert "has finished" in capsys.readouterr().out and contents() == before
    train(script, total_timesteps=480)
    assert json.loads(Path("run/result.240.json").read_text()) == first
    assert [line["global_step"] for line in metrics("run")] == list(range(8, 481, 8))
    monkeypatch.setattr(Run, "progress", property(lambda run: run.global_step / 240))
    assert not differences("run", train(script, total_timesteps=480, run_dir="long"))


def test_other_flags_and_other_folders_are_refused(monkeypatch):
    interrupt(cenra_sac, 9, monkeypatch)
    before = contents()
    with pytest.raises(Stop, match=r"--gamma was 0\.99, is 0\.5; --seed was 1, is 2"):
        train(cenra_sac, gamma=0.5, seed=2)
    with pytest.raises(Stop, match="--total-timesteps was 240, is 100"):
        train(cenra_sac, total_timesteps=100)
    assert contents() == before
    Path("notes.txt").write_text("mine")
    for folder in (".", "notes.txt"):
        with pytest.raises(Stop, match="is not a run folder"):
            train(cenra_sac, run_dir=folder)


def test_an_edited_script_is_kept_beside_the_first(monkeypatch, capsys):
    interrupt(cenra_sac, 9, monkeypatch)
    original = Path(cenra_sac.__file__).read_text()
    train(copy_of(cenra_sac, "cenra_sac.py", ("EXPECTILE = 0.8", "EXPECTILE = 0.7")))
    edited = Path("cenra_sac.py").read_text()
    assert "has changed" in capsys.readouterr().out
    assert (Path("run/cenra_sac.py").read_text(), Path("run/cenra_sac.2.py").read_text()) == (original, edited)


class Payload:
    def __reduce__(self):
        return os.mkdir, ("executed",)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[data.index(checkpoint("run")["modules"]["agents.actors.net.head.weight"].numpy().tobytes())] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "is damaged.*go on from checkpoint.previous.pt"),
        (lambda path: path.write_bytes(b""), "is damaged"),
        (flip_a_bit, "checksum is wrong"),
        (lambda path: torch.save({"format": 1, "iteration": Payload()}, path), "more than tensors"),
        (lambda path: torch.save({"format": 99}, path), "format 99.*upgrade"),
    ],
)
def test_a_bad_checkpoint_is_named_and_the_one_before_goes_on(damage, words, monkeypatch):
    interrupt(cenra_sac, 9, monkeypatch)
    interrupt(cenra_sac, 19, monkeypatch)
    damage(Path("run/checkpoint.pt"))
    before = contents()
    with pytest.raises(Stop, match=words):
        train(cenra_sac)
    assert contents() == before and not Path("executed").exists()
    Path("run/checkpoint.pt").unlink()
    assert_same_run(train(cenra_sac), train(cenra_sac, run_dir="whole"))


@each_loop
def test_a_loss_that_overflows_stops_the_run_and_spoils_no_checkpoint(script):
    with pytest.raises(Stop, match="not finite"):
        train(script, env_id=toy(script, "Five"), reward_scale=1e38, checkpoint_seconds=1e-9)
    assert all(value.isfinite().all() for name, value in checkpoint("run")["modules"].items() if "weight" in name)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux's always-full device")
@pytest.mark.whole
@pytest.mark.parametrize("name", ["checkpoint.pt", "config.json", "policy.pt2", "result.json"])
def test_a_full_disk_is_named_and_loses_nothing(name, monkeypatch):
    interrupt(cenra_sac, 9, monkeypatch)
    Path(f"run/{name}.tmp").symlink_to("/dev/full")
    with pytest.raises(Stop, match=f"cannot write run/{name}: No space left on device"):
        train(cenra_sac)
    assert not Path("run/result.json").exists()
    assert_same_run(train(cenra_sac), train(cenra_sac, run_dir="whole"))


def test_a_signal_or_a_fault_during_the_videos_costs_no_result(monkeypatch, capsys):
    flags = {"env_id": "2dmaze", "split": "test", "capture_video": True}
    monkeypatch.setattr(episodes, "write_video", lambda *_: os.kill(os.getppid(), signal.SIGTERM) or time.sleep(600))
    with pytest.raises(SystemExit):
        train(cenra_dqn, **flags, run_dir="signal")
    monkeypatch.setattr(episodes, "write_video", lambda *_: 1 / 0)
    assert result(train(cenra_dqn, **flags))["tasks"] == result("signal")["tasks"]
    assert "goes on without its pictures or videos" in capsys.readouterr().err


@pytest.mark.whole
def test_a_cut_log_line_and_a_picture_that_cannot_be_written_cost_no_result(monkeypatch, capsys):
    interrupt(cenra_sac, 9, monkeypatch)
    os.truncate("run/metrics.jsonl", Path("run/metrics.jsonl").stat().st_size - 20)
    Path("run/curves.png.tmp").symlink_to("/dev/full")
    assert [line["global_step"] // 8 for line in metrics(train(cenra_sac))] == [*range(1, 10), *range(11, 31)]
    assert result("run") and "without its curves: cannot write run/curves.png" in capsys.readouterr().err


def test_a_moved_folder_resumes(monkeypatch):
    interrupt(cenra_sac, 9, monkeypatch)
    shutil.move("run", "else where")
    assert_same_run(train(cenra_sac, run_dir="else where"), train(cenra_sac, run_dir="whole"))
