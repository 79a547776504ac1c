"""What a researcher does with a script: edit a copy, log something, debug it, call it from Python."""

import json
import linecache
import re
import sys
import types
from pathlib import Path

import cenra_sac

import pytest
import torch
from helpers import (
    ROOT,
    assert_same_run,
    build,
    checkpoint,
    config,
    copy_of,
    each_backbone,
    interrupt,
    metrics,
    toy,
    train,
)
from toys import Point

RECIPES = re.findall(r"```diff\n(.*?)```", (ROOT / "docs/editing.md").read_text(), re.DOTALL)


def edit_of(recipe):
    lines = [line or " " for line in recipe.splitlines()]
    return tuple("".join(line[1:] + "\n" for line in lines if line[0] != dropped) for dropped in "+-")


@each_backbone
def test_the_recipe_for_a_reward_objective_keeps_hindsight_and_the_guide(script):
    mine = copy_of(script, "mine.py", edit_of(RECIPES[0]))
    batches, learn = [], mine.SuccessClassifier.learn
    mine.SuccessClassifier.learn = lambda self, batch, due: batches.append(batch) or learn(self, batch, due)
    run = train(mine, env_id=toy(script, "Clocks"), reward_objective="Classifier")
    assert {"losses/classifier_loss", "losses/guide_loss", "advice/share"} <= metrics(run)[-1].keys()
    assert (batches[-1].obs[..., 3] >= 0).any(), "no goal was relabelled"


@each_backbone
def test_the_recipe_for_a_task_weighting(script):
    mine = copy_of(script, "mine.py", edit_of(RECIPES[1]))
    last = metrics(train(mine, env_id=toy(script, "Flags", "Unflagged"), task_weights="worst"))[-1]
    assert [value for name, value in last.items() if name.startswith("task_weight/")] == [0, 1]


@each_backbone
def test_the_recipe_for_a_network(script):
    mine = copy_of(script, "mine.py", edit_of(RECIPES[2]))
    first, second = (metrics(run)[-1]["knowledge/mean"] for run in (train(mine), train(script, run_dir="plain")))
    assert abs(first - second) > 1e-4


@each_backbone
def test_the_recipe_for_a_task_conditioned_agent_tells_apart_tasks_with_equal_observations(script):
    mine = copy_of(script, "mine.py", edit_of(RECIPES[3]))
    flags = {"env_id": toy(script, "Unflagged", "Flags"), "reward_objective": "task-heads", "reward_lr": 0.02}
    run = train(mine, **flags, updates_per_step=8, reward_frequency=1, reward_batch_size=64, task_weights="uniform")
    suite, args = build(mine, **flags)
    agent = mine.TaskHeads(1, suite, args)
    agent.load_state_dict(torch.load(run / "reward_agent.pt")["state"])
    obs = suite.features(torch.tensor([[50_000.0, 1, 4], [50_000, 3, 4]]).expand(2, 2, 3))
    probability = agent.reward(obs, suite.blank_action(2)) + 1  # only the second task succeeds, at t = 1 and 2
    assert probability.round().tolist() == [[0, 0], [1, 0]]


def test_floats_histograms_and_nans_are_logged_and_survive_a_resume(monkeypatch):
    line = "        for i in run.iterations():\n"
    logging = """            import numpy as np, wandb
            run.metrics |= {"float": i / 2, "count": np.int64(i), "losses/odd": torch.tensor(math.nan)}
            run.metrics |= {"spread": torch.tensor([[0, 1, math.nan], [1, 4, 4]]), "theirs": wandb.Histogram([1, 2])}
            run.metrics |= {"each": [math.inf, 3], "live": agents.log_alpha.sum()}
"""
    mine = copy_of(cenra_sac, "mine.py", (line, line + logging))
    interrupt(mine, 9, monkeypatch)
    assert_same_run(train(mine), train(mine, run_dir="whole"))
    last = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1], parse_constant=pytest.fail)
    assert [last[name] for name in ("float", "count", "losses/odd", "each/Left-v0", "each/Right-v0")] == [
        14.5,
        29,
        None,
        None,
        3,
    ]
    counts, edges = last["spread"].values()
    assert (counts[0], counts[8], counts[-1], sum(counts), edges[0], edges[-1]) == (1, 2, 2, 5, 0, 4)
    assert sum(last["theirs"]["counts"]) == 2


def test_an_exception_in_the_users_code_keeps_its_traceback(monkeypatch):
    mine = copy_of(
        cenra_sac,
        "mine.py",
        ("            run.envs.send(", "            open('absent.txt')\n            run.envs.send("),
    )
    with pytest.raises(FileNotFoundError) as raised:
        train(mine)
    assert raised.traceback[-1].path.name == "mine.py"
    Path("needy.py").write_text("import absent_package")
    with pytest.raises(ModuleNotFoundError, match="absent_package"):
        train(cenra_sac, env_id="needy:Task-v0")
    monkeypatch.setattr(Point, "step", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(cenra_sac, num_workers=0, run_dir="here")


def test_a_script_pasted_into_a_notebook(monkeypatch):
    text, name = Path(cenra_sac.__file__).read_text(), "/absent/ipykernel_1/2.py"
    monkeypatch.setitem(
        linecache.cache, name, (len(text), None, text.splitlines(True), name)
    )  # as IPython keeps a cell
    monkeypatch.setitem(sys.modules, "cell", cell := types.ModuleType("cell"))
    exec(compile(text, name, "exec"), vars(cell))
    assert checkpoint(train(cell))["iteration"] == 30
    assert Path("run/notebook.py").read_text() == text and config()["flags"]["exp_name"] == "notebook"
