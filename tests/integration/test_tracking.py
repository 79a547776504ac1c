"""wandb, through real offline runs that are read back."""

from pathlib import Path

import cenra_dqn
import cenra_sac
from cenra_utils import dashboard

import pytest
import wandb
from helpers import metrics, result, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def test_seeds_share_a_group_and_the_dashboard_shows_only_what_is_logged(monkeypatch):
    groups, init = [], wandb.init
    monkeypatch.setattr(wandb, "init", lambda **options: groups.append((run := init(**options)).group) or run)
    for name, flags in {"a": {}, "b": {"seed": 2, "num_workers": 1}, "c": {"gamma": 0.5}}.items():
        train(cenra_sac, run_dir=name, track=True, **flags)
    wandb.teardown()
    assert groups[0] == groups[1] != groups[2]
    logged = {name for run in ("a", train(cenra_dqn, eval_every=100)) for line in metrics(run) for name in line}
    for metric in (metric for section in dashboard.SECTIONS.values() for metric in section):
        assert any(name.startswith(metric) for name in logged) if metric.endswith("/") else metric in logged


def test_a_wandb_run_that_the_caller_has_open_stays_open_and_gets_no_metrics():
    with wandb.init(project="theirs") as callers_run:
        train(cenra_sac, track=True)
        assert wandb.run is callers_run
        callers_run.log({"theirs": 1})
        assert "theirs" in dict(callers_run.summary) and "global_step" not in dict(callers_run.summary)
    wandb.teardown()
    assert len([*Path("run/wandb").glob("offline-run-*")]) == 1


def test_tensorboard_gets_every_logged_number():
    run = train(cenra_sac, tensorboard=True, eval_every=80)
    events = EventAccumulator(str(run)).Reload()
    lines = [line for line in metrics(run) if "losses/qf_loss" in line]
    assert [event.step for event in events.Scalars("losses/qf_loss")] == [line["global_step"] for line in lines]
    assert [x.value for x in events.Scalars("losses/qf_loss")] == pytest.approx([x["losses/qf_loss"] for x in lines])
    assert events.Scalars("eval/success")[-1].value == pytest.approx(result(run)["mean_success"])
