"""Whole runs of every script."""

import importlib.metadata
import json
from contextlib import closing
from pathlib import Path

import cenra_dqn
import cenra_sac
import relara_baseline
import sac_baseline
from cenra_baselines import dqn_backbone
from cenra_envs import VectorEnvs, contracts, load_suite
from cenra_envs.episodes import Plan
from cenra_utils.run.metrics import episode_metrics

import pytest
import torch
from helpers import (
    DISCRETE,
    SHARING,
    checkpoint,
    default_sizes,
    differences,
    each_backbone,
    each_loop,
    each_method,
    each_preset,
    metrics,
    result,
    toy,
    train,
    train_as_typed,
)
from toys import Clocks


@pytest.mark.parametrize("script", [*SHARING, *DISCRETE], ids=lambda script: script.__name__)
@pytest.mark.slow
def test_a_shared_network_learns_two_tasks_that_want_opposite_actions(script):
    flags = {"total_timesteps": 800, "updates_per_step": 4, "batch_size": 32, "hidden_size": 32}
    run = train(script, env_id=toy(script, "Shown-discrete", "Contrary"), **flags, eval_episodes=10)
    assert result(run)["mean_return"] > 4  # of 5; a policy that cannot tell the tasks apart scores 0


@pytest.mark.slow
def test_the_mazes_are_learned_and_the_arrows_point_the_way():
    run = train(cenra_dqn, **default_sizes(), env_id="2dmaze", total_timesteps=10_000)
    assert result(run)["mean_return"] > 0.95
    assert result(run)["findings"]["arrows_on_shortest_path"] > 0.85  # chance is under a half
    assert (run / "arrows.png").stat().st_size > 10_000


@each_method
def test_a_seed_decides_the_run_whatever_the_workers_and_evaluation(script, preset):
    common = {"preset": preset, "total_timesteps": 120}
    one = train(script, **common, run_dir="one", num_workers=1, eval_episodes=1)
    same = train(script, **common, run_dir="same", num_workers=3 * (preset == "paper"), eval_episodes=9)
    assert not differences(one, same)
    assert metrics(one, timeless=True) == metrics(same, timeless=True)
    assert metrics(one, timeless=True) != metrics(train(script, **common, run_dir="other", seed=2), timeless=True)


@each_preset
def test_relara_is_cenra_with_a_reward_agent_for_each_task(preset):
    alone = checkpoint(train(relara_baseline, preset=preset, guide_weight=1, run_dir="a"))["modules"]
    as_flag = checkpoint(train(cenra_sac, preset=preset, guide_weight=1, run_dir="b", reward_agent="per-task"))
    as_flag = as_flag["modules"]
    torch.testing.assert_close(alone, {name: as_flag[name] for name in alone}, atol=0, rtol=0)


@each_preset
@pytest.mark.parametrize(
    ("script", "backbone"), [(cenra_sac, sac_baseline), (cenra_dqn, dqn_backbone)], ids=["sac", "dqn"]
)
def test_the_backbone_is_cenra_with_no_reward_agent(script, backbone, preset):
    alone = checkpoint(train(backbone, preset=preset, run_dir="a"))["modules"]
    as_flag = checkpoint(train(script, preset=preset, run_dir="b", reward_agent="none"))["modules"]
    torch.testing.assert_close(alone, {name: as_flag[name] for name in alone}, atol=0, rtol=0)
    assert not any(name.startswith("reward_agent") for name in as_flag)


@each_backbone
def test_each_term_of_the_policy_reward_reaches_the_agents(script, monkeypatch):
    seen = []
    monkeypatch.setattr(script.PolicyAgents, "update", lambda _, batch, *due: seen.append(batch) or {})
    monkeypatch.setattr(script.ValueRewardAgent, "reward", lambda _, obs, action: obs[..., 2])
    monkeypatch.setattr(Clocks, "cells", lambda _, obs: torch.zeros(*obs.shape[:2], 4, dtype=torch.int64))
    terms = {"env_id": toy(script, "Clocks"), "reward_scale": 7, "novelty_coef": 25, "center_knowledge": False}
    terms |= {"n_step": 2, "n_step_waits": False, "gamma": 0.5}
    for kind, weight in ("central", 3), ("per-task", 3), ("none", 0):
        train(script, **terms, knowledge_weight=3, reward_agent=kind, run_dir=kind)
        _, t, length = seen[-1].obs[..., :3].unbind(-1)
        pay, novelty = torch.where(length == 3, 1, -2), (29 * 8 * 4 + 1) ** -0.5  # after 29 decisions of 8 environments
        first, second = (7 * pay * (t + k) + 25 * novelty + weight * length for k in (1, 2))
        two = seen[-1].next_obs[..., 1] == t + 2  # not at an episode's end, nor at the newest row
        torch.testing.assert_close(seen[-1].reward, first + 0.5 * second * two)
        assert two.any()
        assert Path(kind, "reward_agent.pt").exists() == (kind != "none")


@each_loop
def test_reported_returns_are_the_environments(script):
    shaping = {"knowledge_weight": 100} if hasattr(script.Args, "knowledge_weight") else {}
    tasks = toy(script, "Three", "OtherThree", "Five", "Flags", "Unflagged")
    run = train(script, env_id=tasks, novelty_coef=5, reward_scale=9, **shaping)
    returns, successes = [6, 60, -30, 0, 10], [None, None, None, 1, 0]
    assert list(result(run)["tasks"].items()) == [
        (task, {"return": r, "success": s}) for task, r, s in zip(tasks.split(","), returns, successes, strict=True)
    ]
    last = metrics(run)[-1]
    assert [last[f"return/{task}"] for task in tasks.split(",")] == returns
    assert (last["charts/episodic_return"], last["charts/episodic_length"], last["charts/success"]) == (9.2, 3.8, 0.5)


def test_success_rate_counts_unfinished_episodes():
    with closing(VectorEnvs(load_suite("toys:RightDiscrete-v0"), 4, 1)) as envs:
        envs.start(Plan(0, 4, 1, None))
        rates = []
        for step in range(30):  # the first environment walks to the goal once; the others stand until the time limit
            envs.send(torch.tensor([[int(step < 8), 0, 0, 0]]))
            envs.receive()
            rates.append(episode_metrics(envs)["charts/success"])
    assert sorted(set(rates)) == [0, 0.25] and rates[-1] == 0.25


@each_loop
@pytest.mark.parametrize(("total", "repeat", "made"), [(96, 1, 96), (96, 2, 96), (90, 2, 96)])
def test_total_timesteps_counts_simulator_steps_per_task(script, total, repeat, made, monkeypatch):
    monkeypatch.setenv("COUNT_STEPS_IN", "steps")
    tasks = toy(script, "Flags", "Unflagged")
    run = train(script, env_id=tasks, total_timesteps=total, action_repeat=repeat, num_envs=4, eval_episodes=5)
    assert result(run)["steps_per_task"] == metrics(run)[-1]["global_step"] == made
    start_up_steps = 1 + 3 * contracts.PROBE_STEPS  # the return values; an episode alone, and two interleaved
    assert len(Path("steps").read_text()) == 2 * (made + 5 * 4 + start_up_steps)


@pytest.mark.whole
@each_preset
def test_the_run_folder_of_the_main_job(preset):
    flags = {"env_id": " ML10-Sparse ", "split": "TEST", "num_envs": 1, "eval_episodes": 1, "preset": preset}
    run = train_as_typed(cenra_sac, **flags, total_timesteps=200)
    names = {
        "config.json",
        "cenra_sac.py",
        "checkpoint.pt",
        "reward_agent.pt",
        "policy.pt2",
        "reward.pt2",
        "curves.png",
    }
    assert {path.name for path in run.iterdir()} == names | {"arrows.png", "metrics.jsonl", "result.json", "lock"}
    assert (run / "cenra_sac.py").read_text() == Path(cenra_sac.__file__).read_text()
    assert json.loads((run / "config.json").read_text())["versions"]["torch"] == importlib.metadata.version("torch")
    lines = metrics(run)
    assert len(lines) >= 50
    for name in (
        "losses/qf_loss",
        "losses/actor_loss",
        "losses/alpha",
        "knowledge/std",
        "similarity_weight/lever-pull",
        "task_weight/lever-pull",
    ):
        assert name in lines[-1]
    assert (result(run)["env_id"], result(run)["action_repeat"]) == ("ml10-sparse", 1 if preset == "paper" else 4)
    assert torch.export.load(run / "policy.pt2").module()(torch.rand(5, 39)).shape == (5, 4)


@each_backbone
def test_scoring_in_mid_run_is_logged_and_changes_no_training(script):
    plain = train(script, run_dir="plain")
    scored = train(script, eval_every=100, curve_episodes=3)
    assert not differences(plain, scored) and result(plain)["tasks"] == result(scored)["tasks"]
    assert [line["global_step"] for line in metrics(scored) if "eval/success" in line] == [104, 200]
    assert sum("eval/episodic_return" in line for line in metrics(train(script, eval_every=None, run_dir="ten"))) == 10


def test_a_mid_run_score_is_the_deterministic_policys_over_whole_episodes():
    run = train(cenra_sac, env_id=toy(cenra_sac, "Five", "Flags"), episode_steps=1, eval_every=240)
    last = metrics(run)[-1]
    assert (last["charts/episodic_return"], last["charts/success"]) == (-1, 0)
    assert (last["eval/episodic_return"], last["eval/success"], last["eval/success/toys:Flags-v0"]) == (-15, 1, 1)


@each_loop
def test_a_repeated_random_action_ends_with_its_episode(script):
    flags = {"random_hold": 10**6, "learning_starts": 232, "num_envs": 2}
    flags |= {"advice": False} if hasattr(script.Args, "advice") else {}
    run = train(script, env_id=toy(script, "Three"), **flags)
    stored = cenra_sac.Batch(*checkpoint(run)["modules"]["replay.storage._extra_state"])
    is_repeated = (stored.action[1:110] == stored.action[:109]).view(109, 2, -1).all(-1).float()
    is_first = stored.is_first[1:110, 0] > 0
    assert is_repeated[~is_first].mean() > 0.85 and is_repeated[is_first].mean() < 0.5  # a third by chance, if discrete
