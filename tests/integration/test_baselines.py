"""The mechanism that defines each of the five methods in baselines/, against plain loops and values worked by hand."""

import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from cenra_baselines import (
    cenra_released_dqn,
    cenra_released_sac,
    graph_sac,
    paco_dqn,
    paco_sac,
    picor_dqn,
    picor_sac,
)
from cenra_envs import Stop, load_suite
from cenra_utils.run import descriptions
from cenra_utils.run.descriptions import embed

import pytest
import torch
from helpers import assert_same_run, checkpoint, interrupt, metrics, toy, train


@pytest.mark.parametrize(("anneal", "expected"), [(True, [1.5e-4, 1e-4, 5e-5, 1e-5, 1e-5]), (False, [2e-4] * 5)])
def test_discrete_picors_correction_slows_down_with_dqn_also_in_an_extended_run(anneal, expected, monkeypatch):
    rates = []

    def update(correction, *_):
        rates.append(float(correction.actor_optimizer.param_groups[0]["lr"]))
        return {}

    monkeypatch.setattr(picor_dqn.Correction, "update", update)
    flags = {"round_decisions": 1, "learning_starts": 8, "correction_lr": 2e-4, "anneal_lr": anneal}
    for steps in (32, 48):  # eight environments: the first run corrects at a quarter, a half and three quarters
        train(picor_dqn, **flags, total_timesteps=steps)
    assert rates == pytest.approx(expected)


@pytest.mark.parametrize("script", [paco_sac, paco_dqn], ids=["sac", "dqn"])
def test_pacos_reset_fires_in_a_run_in_which_one_tasks_values_explode(script):
    flags = {"env_id": toy(script, "OtherThree", "Flags"), "reward_scale": 1}
    share = lambda **more: max(x.get("losses/unstable_share", 0) for x in metrics(train(script, **flags | more)))  # noqa: E731
    assert share(run_dir="calm") == 0 and share(reward_scale=1000) == 0.5


def test_picor_gives_each_task_a_turn_on_its_own_rows_and_then_corrects(monkeypatch):
    events = []

    def update(_, task, batch, train_actors, _move_targets):
        events.append((task.item(), batch.next_obs[..., 2].unique().item(), train_actors))  # the task's length
        return {}

    monkeypatch.setattr(picor_sac.PolicyAgents, "update_task", update)
    monkeypatch.setattr(picor_sac.Correction, "update", lambda *_: events.append("correction") or {})
    flags = {"updates_per_step": 2, "round_decisions": 2, "learning_starts": 16, "total_timesteps": 32}
    train(picor_sac, env_id=toy(picor_sac, "Clocks"), **flags)
    assert events == [(0, 3, True), (0, 3, False), (1, 5, True), (1, 5, False)] * 2 + ["correction"]


class Hub(BaseHTTPRequestHandler):
    requests = []  # noqa: RUF012

    def do_GET(self):
        self.requests.append(self.path)
        self.send_error(404)

    do_HEAD = do_GET


@pytest.mark.slow
def test_the_real_language_model_links_related_tasks_and_a_resumed_run_needs_no_model(monkeypatch):
    monkeypatch.setattr(descriptions, "embed", embed)
    flags = {"env_id": "ml10-sparse", "num_envs": 1, "eval_episodes": 1}
    run = train(graph_sac, **flags, total_timesteps=60)
    kept, tasks = torch.load(run / "embeddings.pt"), load_suite("ml10-sparse").tasks
    assert kept["embeddings"].shape == (10, 384) and (run / "adjacency.png").stat().st_size > 10_000
    edges = kept["adjacency"] - torch.eye(10)
    for task, nearest in ("push", "pick-place"), ("door-open", "window-open"), ("drawer-close", "window-open"):
        assert tasks[edges[tasks.index(task)].argmax()] == nearest
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:  # now that the model is cached, nothing asks the hub
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.delenv("HF_HUB_ETAG_TIMEOUT", raising=False)  # a mirror's setting, too long for a new connection
        train(graph_sac, run_dir="cached")
        assert not Hub.requests
        with pytest.raises(Stop, match="cannot load the language model 'nobody/nothing'"):
            train(graph_sac, run_dir="absent", language_model="nobody/nothing")
        assert Hub.requests and not Path("absent").exists()
        hub.shutdown()
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    assert checkpoint(train(graph_sac, **flags, total_timesteps=80))["iteration"] == 20
    with pytest.raises(Stop, match="pip install sentence-transformers"):
        train(graph_sac, run_dir="new")


def test_users_give_their_own_descriptions():
    run = train(graph_sac, descriptions=["Go left", " Go $right$ "])
    assert torch.load(run / "embeddings.pt")["descriptions"] == ["Go left", "Go $right$"]
    named = train(graph_sac, run_dir="named")
    assert not torch.equal(*(checkpoint(each)["modules"]["agents.actors.net.embeddings"] for each in (run, named)))
    assert torch.load("named/embeddings.pt")["descriptions"] == ["Left-v0", "Right-v0"]
    with pytest.raises(Stop, match="a text for each of Left-v0, Right-v0"):
        train(graph_sac, descriptions=["Go left"], run_dir="short")


@pytest.mark.parametrize(("script", "preset"), [(cenra_released_sac, "default"), (cenra_released_dqn, "paper")])
def test_the_released_reward_agent_stores_its_rewards_and_is_extended_exactly(script, preset, monkeypatch):
    flags = {"preset": preset, "total_timesteps": 80, "reward_frequency": 1}
    whole = train(script, **flags, run_dir="whole")
    interrupt(script, 7, monkeypatch, **flags)
    assert_same_run(whole, train(script, **flags))
    before = checkpoint("run")["modules"]["reward_agent.stored_knowledge"]
    after = checkpoint(train(script, **flags | {"total_timesteps": 160}))["modules"]["reward_agent.stored_knowledge"]
    assert torch.equal(before[:140], after[:140]) and not torch.equal(before[160:176], after[160:176])
