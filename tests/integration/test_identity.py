"""A run knows what it is: no other run is resumed, averaged or presented in its place, and no result is lost."""

import json
import shutil
import sys
from pathlib import Path

import cenra_sac
import sac_baseline
from cenra_baselines import dqn_backbone, paco_dqn, paco_sac
from cenra_envs import Stop
from cenra_utils import evaluate
from cenra_utils.report import command as report
from cenra_utils.report.experiments import collect
from cenra_utils.run import Run
from cenra_utils.run.identity import script_digest

import pytest
from helpers import assert_same_run, checkpoint, contents, copy_of, interrupt, result, train


def test_a_run_keeps_the_code_that_ran_and_not_a_later_edit():
    mine, text = copy_of(sac_baseline, "mine.py"), Path("mine.py").read_text()
    Path("mine.py").write_text("edited since it was imported")
    assert (train(mine) / "mine.py").read_text() == text


def test_a_baselines_identity_and_stored_code_cover_its_backbone(monkeypatch):
    run = train(paco_dqn)
    [stored] = run.glob("imports/*")
    for module in (dqn_backbone, paco_sac, sac_baseline):
        assert (stored / f"{module.__name__}.py").read_text() == Path(module.__file__).read_text()
    evaluate.main([str(run)])

    text = Path(paco_sac.__file__).read_text()
    digests = [script_digest([text], Path.cwd())]
    monkeypatch.delitem(sys.modules, "sac_baseline")
    for value in ("2  # a comment is no edit", "3"):
        edited = Path(sac_baseline.__file__).read_text().replace("PSEUDOCOUNT = 2", f"PSEUDOCOUNT = {value}")
        Path("sac_baseline.py").write_text(edited)
        sys.path_importer_cache.clear()
        digests.append(script_digest([text], Path.cwd()))
    assert digests[0] == digests[1] != digests[2]


def test_a_run_is_not_repeated_with_todays_value_of_a_flag_that_it_lacked():
    train(sac_baseline)
    mine = copy_of(sac_baseline, "mine.py", ("    layer_norm:", "    bonus: float = 1.0\n    layer_norm:"))
    with pytest.raises(Stop, match="older than --bonus"):
        mine.Args(like="run")
    assert mine.Args(like="run", bonus=0).hidden_size == 16


def test_a_finished_run_without_its_checkpoint_is_not_extended():
    (train(cenra_sac) / "checkpoint.pt").unlink()
    before = contents()
    with pytest.raises(Stop, match=r"its checkpoint\.pt is gone"):
        train(cenra_sac, total_timesteps=480)
    assert contents() == before


@pytest.mark.whole
def test_an_extension_keeps_the_earlier_run_and_can_be_taken_back_and_taken_up_again(monkeypatch):
    first = contents(train(cenra_sac))
    interrupt(cenra_sac, 40, monkeypatch, total_timesteps=480)
    assert first.items() <= contents(train(cenra_sac)).items()
    assert_same_run(
        train(cenra_sac, total_timesteps=480), train(cenra_sac, like="run", total_timesteps=480, run_dir="x")
    )
    assert first.items() <= contents("run/budgets/240").items() | {("lock", b"")}
    assert first["reward_agent.pt"] != contents()["reward_agent.pt"]
    report.main(["run"])
    assert [each.settings["total_timesteps"] for each in collect([Path("run")])[0]] == [480]


def test_taking_back_that_is_cut_off_is_finished_by_the_next_call(monkeypatch):
    first = contents(train(cenra_sac))
    longer = result(train(cenra_sac, total_timesteps=480))
    Path("run/metrics.jsonl.tmp").symlink_to("/dev/full")
    with pytest.raises(Stop, match="No space left"):
        train(cenra_sac)
    assert first.items() <= contents(train(cenra_sac)).items()
    assert result(train(cenra_sac, total_timesteps=480)) == longer


def test_a_live_run_follows_its_folder_and_leaves_a_new_run_under_the_old_name_alone(monkeypatch):
    other, iterations = contents(train(cenra_sac, run_dir="other", seed=2)), Run.iterations

    def moving(run):
        for i in iterations(run):
            if i == 9:
                shutil.move("run", "moved") if run.args.seed == 1 else shutil.rmtree("run")
                shutil.copytree("other", "run")
            yield i

    with monkeypatch.context() as patch:
        patch.setattr(Run, "iterations", moving)
        train(cenra_sac)
        assert contents() == other
        shutil.rmtree("run")
        with pytest.raises(Stop, match="was deleted"):
            train(cenra_sac, seed=3)
        assert contents() == other
    assert_same_run("moved", train(cenra_sac, run_dir="whole"))


def test_evaluate_repeats_a_result_or_scores_other_seeds_and_changes_nothing():
    run = train(cenra_sac, env_id="Pendulum-v1", eval_episodes=2)
    before = contents()
    (run / "cenra_sac.py").write_text("open('executed', 'w')")
    for words in ([], ["--seed", "9", "--eval-episodes", "3"]):
        evaluate.main([str(run), *words])
    same, other = (json.loads(path.read_text()) for path in sorted(run.glob("evaluations/*/scores.json")))
    assert same["tasks"] == result(run)["tasks"] != other["tasks"] and (other["seed"], other["episodes"]) == (9, 3)
    assert {name for name, data in contents().items() if data != before[name]} == {"cenra_sac.py"}
    assert not Path("executed").exists() and checkpoint(run)
