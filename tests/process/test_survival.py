"""Runs that are interrupted, killed, damaged or short of disk. The faults are real ones."""

import multiprocessing
import os
import random
import resource
import signal
import time
from pathlib import Path

import cenra_dqn
import cenra_sac
from cenra_envs import Stop
from cenra_utils.run import Run

import psutil
import pytest
from helpers import (
    argv,
    assert_same_run,
    checkpoint,
    complete,
    interrupt,
    launch,
    toy,
    train,
    wait_for,
)

FORK = multiprocessing.get_context("fork")


def leftovers(process):
    def in_its_session(other):
        try:
            return os.getsid(other.pid) == process.pid and other.status() != psutil.STATUS_ZOMBIE
        except ProcessLookupError, psutil.NoSuchProcess:
            return False

    return list(filter(in_its_session, psutil.process_iter()))


def start_endless(script=cenra_sac, **flags):
    flags = {"env_id": toy(script, "Faulty"), "total_timesteps": 10**7, "checkpoint_seconds": 0.2} | flags
    process = launch(script.__file__, *argv(script, **flags))
    wait_for(lambda: Path("run/checkpoint.previous.pt").exists() or process.poll() is not None)
    return process, flags


@pytest.mark.parametrize(
    ("script", "fault", "words"),
    [
        (cenra_sac, "die", "simulator worker 0 died with exit code -9"),
        (cenra_sac, "raise", "ZeroDivisionError: the simulator broke"),
        (cenra_sac, "nan", "a step in toys:Faulty-v0 gave a reward that is not finite"),
    ],
)
def test_a_fault_is_named_and_leaves_a_good_checkpoint(script, fault, words):
    process, _ = start_endless(script, num_workers=1)
    Path("draft").write_text(fault)
    Path("draft").rename("fault")
    errors = process.communicate(timeout=60)[1]
    assert process.returncode == 1 and words in errors.splitlines()[-1]
    assert ("Traceback" in errors) == ('toys.py", line' in errors) == (fault == "raise")
    assert not leftovers(process)
    saved = checkpoint("run")["modules"]
    tensors = [*saved.pop("replay.storage._extra_state"), *saved.values()]
    assert all(tensor.isfinite().all() for tensor in tensors)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_live_folder_is_refused_and_a_signal_to_all_processes_checkpoints(number):
    process, flags = start_endless()
    with pytest.raises(Stop, match="another process is running"):
        train(cenra_sac, **flags)
    for each in leftovers(process):  # as a scheduler does
        each.send_signal(number)
    errors = process.communicate(timeout=60)[1]
    assert process.returncode == 128 + number and "Traceback" not in errors and not leftovers(process)
    assert f"Stopped at step {checkpoint('run')['iteration'] * 8:,}." in errors


def test_a_write_that_fails_halfway_keeps_the_last_checkpoint(monkeypatch):
    interrupt(cenra_sac, 9, monkeypatch)
    before = Path("run/checkpoint.pt").read_bytes()
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2,) * 2)  # noqa: E731
    done = complete(cenra_sac.__file__, *argv(cenra_sac), preexec_fn=limit)
    assert done.returncode == 1 and "cannot write run/checkpoint.pt: File too large" in done.stderr
    assert Path("run/checkpoint.pt").read_bytes() == before and not list(Path("run").glob("*.tmp"))


@pytest.mark.slow
def test_kills_at_twenty_random_moments_change_nothing():
    """Checkpoints are so frequent that many of the kills land in one."""
    flags, moments = {"env_id": "2dmaze", "total_timesteps": 8_000, "eval_every": 2_000}, random.Random(0)
    train(cenra_dqn, **flags, run_dir="whole")

    def work(started):
        os.setsid()
        iterations = Run.iterations
        Run.iterations = lambda run: started.set() or iterations(run)
        train(cenra_dqn, **flags, checkpoint_seconds=0.01)

    for _ in range(20):
        process = FORK.Process(target=work, args=[started := FORK.Event()])
        process.start()
        if moments.random() < 0.2:
            wait_for(psutil.Process(process.pid).children)  # while it builds, loads or records
        else:
            assert started.wait(60)
        time.sleep(moments.uniform(0, 0.15))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        wait_for(lambda: not leftovers(process))  # noqa: B023
    assert list(Path("run").glob("checkpoint*.pt"))
    assert_same_run(train(cenra_dqn, **flags), "whole")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_an_environment_that_hangs_outlives_no_signal(number):
    process, _ = start_endless(num_workers=1)
    Path("draft").write_text("hang")
    Path("draft").rename("fault")
    wait_for(Path("hanging").exists)
    process.send_signal(number)
    errors = process.communicate(timeout=30)[1]
    assert number == signal.SIGKILL or (process.returncode == 143 and "does not answer" in errors)
    wait_for(lambda: not leftovers(process), 10)


def test_ctrl_c_during_the_imports_is_one_line():
    process = launch(cenra_sac.__file__, *argv(cenra_sac))
    wait_for(lambda: any("libtorch" in each.path for each in psutil.Process(process.pid).memory_maps()))
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=60) == ("", "interrupted\n") and process.returncode
