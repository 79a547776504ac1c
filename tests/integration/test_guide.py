"""The reward agent's guide: its penalty, its advice, what it learns from, and what it keeps on new tasks."""

import statistics

import cenra_sac

import pytest
import torch
from helpers import checkpoint, differences, each_backbone, metrics, result, toy, train
from torch.testing import assert_close


@each_backbone
@pytest.mark.slow
def test_a_guide_learns_and_its_advice_makes_a_new_task_succeed_before_any_update(script):
    flags = {"env_id": toy(script, "Right"), "guide_weight": 1, "hidden_size": 32, "updates_per_step": 4}
    source = train(script, **flags, batch_size=64, reward_batch_size=64, total_timesteps=2_400, run_dir="source")
    assert result(source)["mean_success"] == 1 and metrics(source)[-1]["knowledge/trust"] > 0.5
    flags |= {"env_id": toy(script, "FarRight"), "total_timesteps": 808, "learning_starts": 800, "random_hold": 1}
    flags |= {"reward_agent_file": source, "freeze_reward_agent": True}
    # One seed's rate has a standard deviation of about 0.08.
    advised = [metrics(train(script, **flags, seed=seed, run_dir=f"on-{seed}"))[-1] for seed in range(1, 13)]
    alone = metrics(train(script, **flags, advice=False, run_dir="off"))[-1]
    assert statistics.fmean(line["charts/success"] for line in advised) > 0.7 > 0.2 > alone["charts/success"]
    assert "advice/share" not in alone


@each_backbone
def test_a_transferred_guide_is_frozen_resumed_or_left_out(script):
    flags = {"env_id": toy(script, "Three"), "guide_weight": 1, "advice": False}
    guided, plain = (train(script, **flags | {"guide_weight": g}, run_dir=f"g{g}") / "reward_agent.pt" for g in (1, 0))
    state = lambda file: torch.load(file)["state"]  # noqa: E731
    assert state(guided)["guide.penalty_scale"] > 0.99 and "guide.penalty_scale" not in state(plain)

    def frozen(file, weight):
        given = {"guide_weight": weight, "reward_agent_file": file, "freeze_reward_agent": True}
        return train(script, **flags | given, run_dir=f"{file.parent}-{weight}")

    assert_close(state(frozen(guided, 1) / "reward_agent.pt"), state(guided), atol=0, rtol=0)
    assert state(frozen(guided, 0) / "reward_agent.pt").keys() == state(plain).keys()
    untaught = state(frozen(plain, 1) / "reward_agent.pt")
    assert untaught["guide.penalty_scale"] == 0 and all(torch.equal(untaught[k], v) for k, v in state(plain).items())

    moved = {"guide_weight": 1, "reward_agent_file": train(script, guide_weight=1, run_dir="line") / "reward_agent.pt"}
    if script.PolicyAgents.discrete:  # schedules depend on the length that a run begins with
        moved |= {"anneal_lr": False, "end_e": 1}
    whole = train(script, **moved, run_dir="whole")
    train(script, **moved, total_timesteps=120)
    assert not differences(whole, train(script, **moved))
    assert (
        "losses/guide_loss" in metrics(whole)[-1] and "reward_agent.guide.optimizer" in checkpoint(whole)["optimizers"]
    )


def test_hindsight_bc_does_not_change_the_critic():
    flags = {"env_id": toy(cenra_sac, "Clocks"), "advice": False, "guide_weight": 1, "knowledge_weight": 0}
    one, other = (checkpoint(train(cenra_sac, **flags, hindsight_bc=on, run_dir=f"bc-{on}")) for on in (True, False))
    critic, guide = "reward_agent.critic.net.head.weight", "reward_agent.guide.net.net.head.weight"
    assert torch.equal(one["modules"][critic], other["modules"][critic])
    assert not torch.equal(one["modules"][guide], other["modules"][guide])
