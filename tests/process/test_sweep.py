"""Sweeps on this machine, and on a real one-node Slurm."""

import getpass
import os
import shutil
import socket
import subprocess
from pathlib import Path

import cenra_sac
import sac_baseline
from cenra_envs import Stop
from cenra_utils.report import command as report
from cenra_utils.sweep import command as sweep
from cenra_utils.sweep import slurm as on_slurm

import pytest
import submitit
from helpers import argv, checkpoint, complete, config, differences, launch, metrics, result, train, wait_for


def command(*words, script=sac_baseline, **flags):
    common = argv(script, **{"env_id": None, "run_dir": None} | flags)
    return "-m", "cenra_utils.sweep", "--env-ids", "toys:Line", *words, "--", *common


@pytest.mark.slow
def test_a_sweep_names_its_failures_and_a_second_one_does_only_what_is_missing():
    Path("my copy.py").write_text("raise SystemExit('not written yet')")
    words = "--scripts", sac_baseline.__file__, "my copy.py", "--seeds", 1, "--jobs", 2
    words += "--variants", "default", "plain=--novelty-coef 0 --exp-name 'a; b'"
    first = complete(*command(*words))
    assert first.returncode == 1 and "2 of 4 runs did not finish" in first.stderr
    assert "toys-line__my-copy__plain__1 did not finish: not written yet" in first.stderr
    log = Path("runs/sweep/logs/toys-line__sac_baseline__default__1.log").read_text()

    shutil.copy(sac_baseline.__file__, "my copy.py")
    second = complete(*command(*words))
    assert second.returncode == 0 and "2 finished, 2 to do" in second.stdout, second.stderr
    assert Path("runs/sweep/logs/toys-line__sac_baseline__default__1.log").read_text() == log
    assert '"exp_name": "a; b"' in Path("runs/sweep/toys-line__my-copy__plain__1/config.json").read_text()

    changed = complete(*command("--scripts", "my copy.py", "--seeds", 1, gamma=0.5))
    assert changed.returncode == 1 and "--gamma was 0.99, is 0.5" in changed.stderr

    Path("my copy.py").write_text(
        Path("my copy.py").read_text().replace("SUCCESS_PSEUDOCOUNT = 2", "SUCCESS_PSEUDOCOUNT = 3")
    )
    edited = complete(*command(*words))
    assert edited.returncode == 1 and edited.stderr.count("finished under another version of the script") == 2


@pytest.mark.slow
def test_records_give_the_same_report_and_a_sweep_repeats_them_transfers_included():
    shutil.copy(cenra_sac.__file__, ".")
    source = train(cenra_sac, run_dir="private/source", seed=4, gamma=0.5)
    train(cenra_sac, run_dir=source, seed=4, gamma=0.5, total_timesteps=320)
    train(cenra_sac, run_dir="private/a", split="test", reward_agent_file=source / "reward_agent.pt")
    report.main(["private", "--records", "records", "--out", "whole"])
    report.main(["records", "--out", "small"])
    assert Path("whole/report.md").read_text() == Path("small/report.md").read_text()
    assert not any("private" in path.read_text() for path in Path("records").iterdir())

    done = complete("-m", "cenra_utils.sweep", "--like", "records", "--", "--no-cuda", "--num-threads", 1)
    assert done.returncode == 0, done.stderr
    again = sorted(Path("runs/sweep").glob("toys-*"))
    assert [differences(*pair) for pair in zip(again, ["private/a", source], strict=True)] == [[], []]
    assert config(again[1])["schedule_steps"] == 240
    with pytest.raises(Stop, match=r"either --scripts.*or --like"):
        sweep.main(["--like", "records", "--seeds", "1"])


def test_a_stopped_sweep_checkpoints_and_starts_no_more():
    process = launch(*command("--scripts", sac_baseline.__file__, "--seeds", 1, 2, "--jobs", 1, total_timesteps=10**7))
    log = Path("runs/sweep/logs/toys-line__sac_baseline__default__1.log")
    wait_for(lambda: log.exists() and "Starting" in log.read_text())
    process.terminate()
    errors = process.communicate(timeout=60)[1]
    assert process.returncode == 1 and "__1 did not finish: Stopped at step" in errors and "it never began" in errors
    assert checkpoint("runs/sweep/toys-line__sac_baseline__default__1")["iteration"] > 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--scripts", "absent.py"], "no script absent.py"),
        (["--seeds", "1", "1"], "share the folder"),
        (["--variants", "--novelty-coef 0"], "needs a name"),
        (["--variants", "a=--exp-name 'open"], "cannot read the variant"),
        (["--", "--run_dir=x"], "the sweep itself sets"),
        (["--slurm", "--minutes", "1"], "--minutes should be greater than or equal to 2"),
        (["--out", cenra_sac.__file__], "is a file"),
    ],
)
def test_a_bad_sweep_is_refused_before_it_begins(words, message):
    with pytest.raises(Stop, match=message):
        sweep.main(["--scripts", cenra_sac.__file__, "--env-ids", "ml10-sparse", "--seeds", "1", *words])
    assert not list(Path().iterdir())


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    """A controller and a node on loopback. Jobs in the partition `urgent` preempt those in `main`."""
    if not (shutil.which("slurmctld") and os.geteuid() == 0) and not os.environ.get("CI"):
        pytest.skip("needs root and Debian's slurm-wlm and munge")
    home, host = tmp_path / "slurm", socket.gethostname().partition(".")[0]
    home.mkdir()
    (home / "key").write_bytes(os.urandom(128))
    (home / "key").chmod(0o600)
    (home / "slurm.conf").write_text(f"""
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={free_port()}
SlurmdPort={free_port()}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={getpass.getuser()}
AuthInfo=socket={home}/munge,cred_expire=5
StateSaveLocation={home}
SlurmdSpoolDir={home}
SlurmctldPidFile={home}/controller.pid
SlurmdPidFile={home}/node.pid
ProctrackType=proctrack/linuxproc
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=4
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=main Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
""")
    monkeypatch.setenv("SLURM_CONF", str(home / "slurm.conf"))
    munge = [f"--{option}={home / name}" for option, name in [("socket", "munge"), ("key-file", "key")]]
    munge += [f"--pid-file={home}/munge.pid", f"--seed-file={home}/seed"]
    with (home / "log").open("w") as log:
        daemons = [subprocess.Popen(["munged", "--foreground", "--force", *munge], stderr=log)]
        try:
            wait_for((home / "munge").exists)
            daemons += [subprocess.Popen([name, "-D"], stdout=log, stderr=log) for name in ("slurmctld", "slurmd")]
            wait_for(lambda: "idle" in subprocess.getoutput("sinfo --noheader"), 40)
            yield
            subprocess.run(["scancel", "--me"], check=True)
        finally:
            for daemon in reversed(daemons):
                daemon.terminate()
                daemon.wait(30)


@pytest.mark.slow
def test_a_slurm_job_survives_preemption_and_its_time_limit(slurm):
    words = "--scripts", sac_baseline.__file__, "--seeds", 1, "--slurm", "--gpus", 0, "--cpus", 2
    process = launch(*command(*words, "--out", "runs/%j", total_timesteps=10_000))
    run, log = (Path(f"runs/%j/{x}toys-line__sac_baseline__default__1") for x in ("", "logs/"))
    said = lambda text: log.with_suffix(".log").read_text().count(text) if log.with_suffix(".log").exists() else 0  # noqa: E731

    wait_for(lambda: said("Starting"))
    job = log.with_suffix(".slurm").read_text()
    assert " CPUs=2 " in subprocess.getoutput(f"scontrol --oneliner show step {job}.0")  # the step's, not the job's
    subprocess.run(
        ["sbatch", "--partition=urgent", "--cpus-per-task=2", "--output=/dev/null", "--wrap=true"], check=True
    )
    wait_for(lambda: said("Resuming") == 1)
    subprocess.run(["scancel", "--signal=USR2", job], check=True)  # time is up
    output, errors = process.communicate(timeout=300)
    assert process.returncode == 0, output + errors
    assert said("Stopped at step") == said("Resuming") == 2

    whole = train(sac_baseline, total_timesteps=10_000)
    assert not differences(run, whole) and metrics(run, True) == metrics(whole, True)
    assert result(run)["tasks"] == result(whole)["tasks"]
    refused = complete(*command(*words, "--partition", "absent", "--out", "other"))
    assert refused.returncode == 1 and "Slurm refused" in refused.stderr


@pytest.mark.slow
def test_an_array_is_not_held_to_256_jobs(monkeypatch):
    def refuse(executor, turns):
        raise submitit.core.utils.FailedJobError(executor.parameters["array_parallelism"])

    monkeypatch.setattr(on_slurm, "queued", set)
    monkeypatch.setattr(shutil, "which", str)
    monkeypatch.setattr(submitit.SlurmExecutor, "submit_array", refuse)
    with pytest.raises(Stop, match="refused the jobs: 300"):
        sweep.main(
            ["--slurm", "--scripts", cenra_sac.__file__, "--env-ids", "mujococar", "--seeds", *map(str, range(300))]
        )


def test_an_sbatch_option_replaces_the_flag_of_the_same_meaning_for_srun_too(tmp_path, monkeypatch):
    for name, body in {"sbatch": 'cp "$1" submitted.sh; exit 1', "squeue": "", "srun": ""}.items():
        Path(name).write_text(f"#!/bin/sh\n{body}\n")
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    words = "--scripts", cenra_sac.__file__, "--env-ids", "mujococar", "--seeds", "1", "--slurm"
    with pytest.raises(Stop, match="Slurm refused"):
        sweep.main([*words, "--sbatch", "cpus-per-task=32", "mem-per-cpu=2G"])
    options = Path("submitted.sh").read_text().split()
    assert [word for word in options if "-per-task" in word or "-per-cpu" in word] == [
        "--cpus-per-task=32",
        "--mem-per-cpu=2G",
        "--cpus-per-task=32",
    ]
