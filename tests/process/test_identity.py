"""A run knows what it is: no other run is resumed, averaged or presented in its place, and no result is lost."""

import sys
from pathlib import Path

import cenra_sac
import sac_baseline
import transfer_eval
from cenra_envs import Stop
from cenra_utils import evaluate, files
from cenra_utils.report.experiments import collect
from cenra_utils.sweep import command as sweep

import pytest
from helpers import ROOT, argv, config, copy_of, interrupt, train

SUITE = """
import gymnasium as gym
import toys
from cenra_envs import GymSuite
from pay import PAY

class Mine(GymSuite):
    train_tasks = {tasks}

    def make_env(self, task, render_mode=None):
        return gym.wrappers.TransformReward(gym.make(task), lambda reward: PAY * reward)
"""


@pytest.fixture
def write_suite(monkeypatch):
    """Saves the user's suite and the module that it imports, as a new process would find them."""
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=":")

    def forget():
        for name in ("own", "pay"):
            sys.modules.pop(name, None)

    def write(tasks=("Left-v0", "Right-v0"), pay="1"):
        Path("own.py").write_text(SUITE.format(tasks=tasks))
        Path("pay.py").write_text(f"PAY = {pay}")
        sys.path_importer_cache.clear()
        forget()

    yield write
    forget()


@pytest.mark.parametrize("env_id", ["own:Mine", "./own.py:mine"])
def test_seeds_of_an_edited_suite_are_not_averaged(write_suite, env_id):
    for seed, edit in enumerate([{}, {"pay": "1  # a comment"}, {"pay": "2"}, {"tasks": ("Left-v0",)}]):
        write_suite(**edit)
        train(sac_baseline, env_id=env_id, seed=seed, run_dir=f"runs/{seed}")
    experiments, _ = collect([Path("runs")], by_label=True)
    assert sorted(list(each.runs) for each in experiments) == [[0, 1], [2], [3]]
    assert len({each.label for each in experiments}) == 3


def test_an_edited_suite_is_not_resumed_or_taken_as_finished(write_suite, monkeypatch, capsys):
    write_suite()
    interrupt(sac_baseline, 9, monkeypatch, env_id="own:Mine")
    words = ["--scripts", sac_baseline.__file__, "--env-ids", "own:Mine", "--seeds", "1", "--"]
    sweep.main(words := [*words, *argv(sac_baseline, env_id=None, run_dir=None)])
    for edit, message in [({"tasks": ("Right-v0", "Left-v0")}, "the list of tasks was"), ({"pay": "2"}, "the code of")]:
        write_suite(**edit)
        with pytest.raises(Stop, match=message):
            train(sac_baseline, env_id="own:Mine")
    with pytest.raises(Stop, match="did not finish"):
        sweep.main(words)
    assert "the code of the environments was" in capsys.readouterr().err


def test_a_finished_run_is_not_presented_for_an_edited_script(write_suite):
    write_suite()
    imports = "import copy\n", "import copy\nimport pay\n"
    sys.path.append(str(Path.cwd()))
    train(copy_of(sac_baseline, "mine.py", imports))
    train(
        copy_of(
            sac_baseline,
            "mine.py",
            imports,
            ("SUCCESS_PSEUDOCOUNT = 2", "SUCCESS_PSEUDOCOUNT = 2  # a comment is no edit"),
        )
    )
    with pytest.raises(Stop, match="finished under another version of the script"):
        train(copy_of(sac_baseline, "mine.py", imports, ("SUCCESS_PSEUDOCOUNT = 2", "SUCCESS_PSEUDOCOUNT = 3")))
    write_suite(pay="2")
    with pytest.raises(Stop, match="finished under another version of the script"):
        train(copy_of(sac_baseline, "mine.py", imports))


@pytest.mark.parametrize("module", ["download.run.evil", "download.evil", "download/run/evil.py", None])
def test_a_strangers_folder_runs_none_of_its_code(module):
    run = train(cenra_sac, run_dir="download/run")
    for path in (run / "cenra_sac.py", run / "evil.py", run.parent / "evil.py"):
        path.write_text("open('executed', 'w')")
    stored = config(run)
    if module:
        stored["flags"]["env_id"] = f"{module}:Suite"
    else:
        stored["scripts"] = [{"file": "download/run/evil.py", "digest": "0"}]
    files.write_json(run / "config.json", stored)
    for main, words in (transfer_eval.main, ["--source-run"]), (evaluate.main, []), (sweep.main, ["--like"]):
        with pytest.raises(Stop, match=r"if you trust|nor one of ours"):
            main([*words, str(run)])
    if module:
        with pytest.raises(Stop, match="if you trust"):
            cenra_sac.Args(like=run)
        evaluate.main([str(run), "--env-id", "toys:Line"])
    assert not Path("executed").exists()
