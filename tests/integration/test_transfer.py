"""Carrying a reward agent to new tasks."""

import shutil
from pathlib import Path

import cenra_dqn
import cenra_sac
from cenra_envs import Stop
from cenra_envs.catalog import bare_task
from cenra_utils.report.experiments import collect
from cenra_utils.report.paper import paper_label

import pytest
import torch
from helpers import checkpoint, config, differences, each_backbone, metrics, result, toy, train


@each_backbone
def test_an_agent_that_does_not_fit_is_refused(script):
    file = str(train(script, run_dir="source") / "reward_agent.pt")
    for flags, words in [
        ({"env_id": toy(script, "Three")}, r"its observation shape is \[1\] and theirs is \[3\]"),
        ({"features": False}, "its features"),
        ({"hidden_size": 8}, "another network"),
        ({"reward_objective": "paper"}, "another network"),
        ({"reward_agent_file": "source/checkpoint.pt"}, "not a reward agent"),
        ({"reward_agent_file": "absent.pt"}, "there is no absent.pt"),
        ({"reward_agent_file": "pretrained:ml11"}, "the pretrained agents are maze, ml10, ml45"),
        ({"reward_agent": "none"}, "needs a run with a reward agent"),
        ({"reward_agent_file": None, "freeze_reward_agent": True}, "needs --reward-agent-file"),
    ]:
        with pytest.raises(Stop, match=words):
            train(script, **{"reward_agent_file": file} | flags)
    assert not Path("run").exists()


def test_a_transfer_run_goes_on_when_its_source_is_gone():
    flags = {"split": "test", "reward_agent_file": train(cenra_sac, run_dir="source") / "reward_agent.pt"}
    whole = train(cenra_sac, **flags, run_dir="whole")
    train(cenra_sac, **flags, total_timesteps=120)
    shutil.rmtree("source")
    assert not differences(whole, train(cenra_sac, **flags))


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        (cenra_sac, {"env_id": "ml10-sparse", "tasks": ["sweep-into"], "reward_agent_file": "pretrained:ml10"}),
        (cenra_sac, {"env_id": "ml50-sparse", "tasks": ["hand-insert"], "reward_agent_file": "Pretrained: ML45"}),
        (cenra_dqn, {"env_id": "2dmaze", "episode_steps": 100, "reward_agent_file": "pretrained:maze"}),
    ],
    ids=["ml10", "ml45", "maze"],
)
@pytest.mark.slow
def test_a_pretrained_agents_advice_succeeds_on_a_held_out_task(script, flags):
    untrained = {"total_timesteps": 4_100, "learning_starts": 4_000, "hidden_size": None, "eval_episodes": 1}
    flags = flags | untrained | {"split": "test", "freeze_reward_agent": True}
    advised, alone = (train(script, **flags, advice=on, run_dir=f"advice-{on}") for on in (True, False))
    assert metrics(advised)[-1]["charts/success"] > 2 * metrics(alone)[-1]["charts/success"] + 0.1


def test_only_a_run_on_unseen_tasks_is_labelled_as_transfer():
    source = train(cenra_sac, run_dir="source", total_timesteps=64)
    for name, task in ("seen", "Left-v0"), ("unseen", "FarRight-v0"):
        train(cenra_sac, tasks=[task], reward_agent_file=source, run_dir=name, total_timesteps=64)
        [experiment] = collect([Path(name)])[0]
        assert ("(transferred)" in experiment.label) == (name == "unseen")
        assert paper_label(experiment).startswith("CenRA, learning") == (name == "unseen")


def test_a_colon_in_a_tasks_name_is_part_of_it():
    assert bare_task("level:1") != bare_task("other:1") and bare_task("a:push") != bare_task("b:push")
    assert bare_task("toys:Right-v0") == bare_task("right") and bare_task("cenra/push-sparse-v0") == "push"


def test_an_agent_keeps_states_of_every_task_that_it_has_learned():
    flags = {"features": False, "total_timesteps": 64}
    first = train(cenra_sac, env_id="toys:Three-v0", run_dir="first", **flags)
    flags |= {"env_id": "toys:Five-v0", "reward_agent_file": first}
    learning, frozen = (train(cenra_sac, **flags, freeze_reward_agent=x, run_dir=str(x)) for x in (False, True))
    assert torch.load(learning / "reward_agent.pt")["states"][:, 2].tolist() == [3] * 256 + [5] * 256
    assert torch.load(frozen / "reward_agent.pt")["states"][:, 2].tolist() == [3] * 256


@each_backbone
def test_each_new_task_starts_from_the_source_policy_that_does_best_on_it(script):
    source = train(script, run_dir="source")
    saved = checkpoint(source)
    weight, bias = (saved["modules"][f"agents.actors.net.head.{name}"] for name in ("weight", "bias"))
    weight.zero_()  # the first policy goes left, and the second right
    bias[:, 0] = torch.eye(3)[[0, 2]] if script.PolicyAgents.discrete else torch.tensor([[-3, 0], [3, 0]])
    torch.save(saved, source / "checkpoint.pt")
    flags = {"env_id": toy(script, "FarRight", "Left"), "reward_agent": "none", "total_timesteps": 56}
    run = train(script, **flags, input_scaling_file=source, source_policy=True)
    assert [name[0] for name in config(run)["source_policies"].values()] == ["R", "L"]
    assert result(run)["mean_success"] == 1
    with pytest.raises(Stop, match="--source-policy needs"):
        train(script, **flags, source_policy=True, run_dir="other")
