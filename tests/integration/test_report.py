"""Reports from run folders whose numbers are known."""

import csv
import json
import shutil
from pathlib import Path

import cenra_sac
from cenra_envs import Stop
from cenra_utils.report import command as report
from cenra_utils.report.experiments import collect

import imageio.v3 as iio
import pytest
from helpers import ROOT, train


def write_run(name, seed, score, reach_at=20, finished=True, script="aaaa", file="cenra_sac.py", **changed):
    folder = Path("runs", f"{name}-{seed}")
    folder.mkdir(parents=True)
    flags = {"env_id": "suite", "split": "train", "exp_name": "cenra_sac", "seed": seed, "run_dir": str(folder)}
    usual = {"gamma": 0.97, "preset": "default", "total_timesteps": 30, "task_weights": "both"}
    config = {"flags": flags | usual | changed, "changed": list(changed), "hardware": "an abacus", "tasks": ["a", "b"]}
    config |= {"format": 1, "id": folder.name, "scripts": [{"file": file, "digest": script}], "schedule_steps": 30}
    (folder / "config.json").write_text(json.dumps(config))
    lines = [{"global_step": t, "wall_seconds": t / 10, "charts/success": float(t >= reach_at)} for t in (10, 20, 30)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\r\n" for line in lines))
    tasks = {"a": {"return": score - 1, "success": 0}, "b": {"return": score + 1, "success": 1}}
    result = {"format": 1, "mean_return": score, "mean_success": 0.5, "tasks": tasks, "steps_per_task": 30}
    if finished:
        (folder / "result.json").write_text(json.dumps(result | {"wall_seconds": 3}))


def rows(name="experiments"):
    with open(f"report/{name}.csv", newline="") as file:
        return list(csv.DictReader(file))


def test_statistics_by_hand():
    for seed, (score, reach_at) in enumerate([(1, 10), (2, 20), (4, 20), (13, 30)]):
        write_run("ours", seed, score, reach_at)
        write_run("paper", seed, 0, 30 + seed, preset="paper")
    write_run("new", 0, 7, split="test")
    report.main(["runs"])
    new, ours, paper = rows()
    numbers = {name: float(value) for name, value in list(ours.items())[3:] if value and name != "threshold_of"}
    assert (numbers["return"], numbers["iqm"], numbers["task_variance"], numbers["steps_to_threshold"]) == (
        5,
        3.25,
        2,
        20,
    )
    assert numbers["return_se"] == pytest.approx((30 / 4) ** 0.5)
    assert ours["iqm_low"] == ours["iqm_high"] == "", "four seeds are too few for an interval"
    assert (paper["steps_to_threshold"], paper["seeds_at_threshold"], new["return_se"]) == ("", "1", "")
    text = Path("report/report.md").read_text()
    assert "| cenra\\_sac | 5.000 ± 2.739 |\n| cenra\\_sac --preset paper | 0.000 ± 0.000 |" in text
    assert "| cenra\\_sac | 4.000 ± 2.739 | 6.000 ± 2.739 | 2 |" in text
    assert numbers["area"] == pytest.approx((1 + 2 / 3 + 2 / 3 + 1 / 3) / 4)
    assert "reached in 1 of 4 seeds" in text and "held-out tasks" in text
    assert r"cenra\_sac & 5.000 $\pm$ 2.739 \\" in Path("report/tables.tex").read_text()
    assert all(Path(f"report/curves_by_{axis}.png").stat().st_size > 10_000 for axis in ("steps", "time"))


def test_runs_whose_settings_or_scripts_differ_are_never_averaged():
    write_run("plain", 1, 1)
    write_run("gamma", 1, 2, gamma=0.5)
    write_run("edited", 1, 3, script="bbbb")
    write_run("elsewhere", 1, 4, env_id="other")
    report.main(["runs"])
    assert {row["experiment"]: row["return"] for row in rows()} == {
        "cenra_sac (script aaaa)": "1.0",
        "cenra_sac --gamma 0.5": "2.0",
        "cenra_sac (script bbbb)": "3.0",
        "cenra_sac": "4.0",
    }
    assert "not measured" in Path("report/report.md").read_text()


def test_what_is_left_out_is_named(capsys):
    write_run("a", 1, 1)
    write_run("b", 1, 100)
    write_run("a", 2, 100, finished=False)
    write_run("gamma", 3, 0, gamma=0.5)
    write_run("broken", 4, 100)
    Path("runs/broken-4/config.json").write_text("{")
    Path("runs/sweep.json").write_text('{"format": 1, "runs": ["a-1", "planned-5"]}')
    with pytest.raises(SystemExit) as stopped:
        report.main(["runs", "runs/a-1"])
    assert stopped.value.code == 1 and rows()[0]["return"] == "1.0"
    assert [line.partition(" (")[0] for line in capsys.readouterr().err.splitlines()] == [
        "missing: runs/planned-5 never began",
        "unfinished: runs/a-2",
        "duplicate: runs/b-1 repeats seed 1 of runs/a-1",
        "unreadable: runs/broken-4",
        "missing: cenra_sac on suite",
        "missing: cenra_sac --gamma 0.5 on suite",
    ]
    assert "has no seed 1, 2" in Path("report/report.md").read_text()


def test_nothing_to_report():
    for folder, words in ("absent", "no folder absent"), (".", "no finished run"):
        with pytest.raises(Stop, match=words):
            report.main([folder])


def test_names_stay_text():
    write_run("odd", 1, 1, exp_name="=cmd|$\\bad{_}$ <b>&")
    report.main(["runs"])
    assert rows()[0]["experiment"].startswith("'=cmd")
    assert r"=cmd\|\$\\bad{\_}\$ \<b\>\&" in Path("report/report.md").read_text()
    assert r"=cmd\textbar{}\$\textbackslash{}bad\{\_\}\$ \textless{}b" in Path("report/tables.tex").read_text()


def test_real_runs_are_grouped_by_seed_alone():
    train(cenra_sac, run_dir="runs/a", seed=1, num_workers=1)
    train(cenra_sac, run_dir="runs/b", seed=2, num_workers=2)
    shutil.move("runs", "moved")
    report.main(["moved"])
    [row] = rows()
    assert row["seeds"] == "2" and row["experiment"].startswith("cenra_sac --batch-size 8 ")


def test_by_label_averages_over_edits_of_a_script_but_not_over_flags():
    write_run("plain", 1, 1)
    write_run("edited", 2, 3, script="bbbb")
    for seed in (1, 2):
        write_run("gamma", seed, 7, gamma=0.5)
    report.main(["runs", "--by-label"])
    assert [(row["experiment"], row["return"]) for row in rows()] == [
        ("cenra_sac", "2.0"),
        ("cenra_sac --gamma 0.5", "7.0"),
    ]


def test_the_paper_page_sets_each_method_above_the_papers_row():
    write_run("ours", 1, 1, env_id="ml10-sparse")
    write_run("ours", 2, 3, reach_at=99, env_id="ml10-sparse")
    write_run("maze", 1, 5, file="cenra_dqn.py", env_id="2dmaze", reward_agent="per-task")
    write_run("bare", 1, 6, env_id="ml10-sparse", novelty_coef=0, total_timesteps=1500)
    write_run("paco", 1, 7, file="paco_sac.py", exp_name="paco_sac", env_id="ml10-sparse")
    write_run("copy", 1, 8, file="mine.py", env_id="ml10-sparse", exp_name="mine", gamma=0.5)
    write_run("new", 1, 9, file="sac_baseline.py", env_id="mujococar", split="test")
    report.main(["runs", "--paper"])
    text = Path("report/report.md").read_text()
    for row in (
        "| Method | ml10-sparse | 2dmaze |\n|---|---|---|\n| CenRA | 2.000 ± 1.000 (2 x 0.03k) |  |",
        "|  |\n| CenRA in the paper | 0.875 ± 0.121 | 0.913 ± 0.023 |\n| ReLara |  | 5.000 (1 x 0.03k) |",
        "| PaCo | 7.000 (1 x 0.03k) |  |",
        "| DQN/SAC | 9.000 (1 x 0.03k) |\n| DQN/SAC in the paper | 129.055 ± 0.296 |",
        "(seeds 1, 2; an abacus)",
        "| CenRA (2 x 0.03k) | 2.000 ± 1.000 | 0.50, 0.50 | 0.00, 0.00 | 0.02k, never | 0.33 ± 0.33 |",
        "| CenRA --novelty-coef 0 (1 x 1.5k) | 6.000 |",
        "| mine --gamma 0.5 (1 x 0.03k) | 8.000 |",
    ):
        assert row in text
    sections = [[row.split(" (")[0] for row in part.splitlines()] for part in text.split("## ml10-sparse, ")[1:]]
    assert [(rows[0], rows[4 : rows.index("", 4)]) for rows in sections] == [
        ("training tasks", ["| CenRA", "| PaCo"]),
        ("training tasks, with other flags", ["| CenRA", "| CenRA --novelty-coef 0", "| mine --gamma 0.5"]),
    ]
    assert not any(absent in text for absent in ("| mine |", "PiCor", "Table 3", "ml50", "not measured |"))
    assert len(list(Path("report").glob("*.png"))) == text.count("![") == 2


def test_the_paper_page_names_each_rows_hardware_where_it_differs():
    write_run("ours", 1, 1, env_id="ml10-sparse")
    write_run("paco", 1, 7, file="paco_sac.py", exp_name="paco_sac", env_id="ml10-sparse")
    config = Path("runs/paco-1/config.json")
    config.write_text(config.read_text().replace("an abacus", "a slide rule"))
    report.main(["runs", "--paper"])
    table = Path("report/report.md").read_text().partition("training tasks (seed 1)\n\n")[2].splitlines()
    assert [row.split(" | ")[-1] for row in (table[0], *table[2:4])] == ["Hardware |", "an abacus |", "a slide rule |"]


def test_labels_rename_and_order_and_improvement_is_counted_by_hand():
    for seed, (ours, theirs) in enumerate([(1, 2), (2, 2), (5, 0)]):
        write_run("ours", seed, ours)
        write_run("theirs", seed, theirs, gamma=0.5)
    report.main(["runs", "--labels", "CenRA_sac  --gamma 0.5=Short, γ = 1/2", "cenra_sac"])  # noqa: RUF001
    assert [row["experiment"] for row in rows()] == ["Short, γ = 1/2", "cenra_sac"]  # noqa: RUF001
    assert (
        "| cenra\\_sac | 0.67 (" in Path("report/report.md").read_text()
    )  # 1 + 2 + 3 of 9 pairs, with two ties as one
    assert Path("report/curves_by_task_suite_train.pdf").read_bytes().startswith(b"%PDF")
    for labels, words in (["sac=SAC"], "names no experiment; there are"), (["cenra_sac --gamma 0.5=cenra_sac"], "same"):
        with pytest.raises(Stop, match=words):
            report.main(["runs", "--labels", *labels])


def test_new_records_join_the_old_and_a_damaged_file_is_named(capsys):
    for seed in (1, 2):
        write_run("a", seed, seed)
        report.main([f"runs/a-{seed}", "--records", "records"])
    report.main(["records/suite.records.jsonl"])
    assert rows()[0]["return"] == "1.5" and len([*Path("records").iterdir()]) == 1
    Path("records/other.records.jsonl").write_text("{")
    with pytest.raises(SystemExit):
        report.main(["records"])
    assert "unreadable: records/other.records.jsonl" in capsys.readouterr().err


def test_the_committed_page_is_the_report_of_the_committed_records():
    report.main([str(ROOT / "results/records"), "--paper"])
    assert Path("report/report.md").read_text() == (ROOT / "results/report.md").read_text()


def test_table_3_stands_where_its_settings_were_run():
    write_run("default", 1, 1, env_id="2dmaze")
    write_run("uniform", 1, 2, env_id="2dmaze", task_weights="uniform")
    for run in ("default-1", "uniform-1"):
        set_tasks(run, {"maze-1": 1, "maze-2": 3, "maze-3": 1, "maze-4": 3})
    report.main(["runs", "--paper"])
    assert (
        "| uniform (1 x 0.03k) | 1.000 | 3.000 | 1.000 | 3.000 | 1.33 |\n| uniform in the paper | 0.63 ± 0.05 |"
        in Path("report/report.md").read_text()
    )


def test_by_label_averages_nothing_but_equal_settings():
    """Both runs had their day's default, so their labels are alike."""
    for seed, gamma in (1, 0.97), (2, 0.5):
        write_run("old", seed, seed)
        path = Path(f"runs/old-{seed}/config.json")
        path.write_text(path.read_text().replace("0.97", str(gamma)))
    with pytest.raises(SystemExit):
        report.main(["runs", "--by-label"])
    assert {row["experiment"]: row["return"] for row in rows()} == {
        "cenra_sac (gamma 0.97)": "1.0",
        "cenra_sac (gamma 0.5)": "2.0",
    }


def test_linked_and_nested_runs_count_and_a_broken_link_is_named(capsys):
    for seed in (1, 2, 3):
        write_run("a", seed, seed)
    shutil.move("runs/a-2", "elsewhere")
    Path("runs/a-2").symlink_to("../elsewhere")
    Path("runs/loop").symlink_to(".")
    shutil.move("runs/a-3", "runs/a-1/inner")
    report.main(["runs"])
    assert (rows()[0]["seeds"], rows()[0]["return"]) == ("3", "2.0")
    shutil.rmtree("elsewhere")
    with pytest.raises(SystemExit):
        report.main(["runs"])
    assert "missing: runs/a-2 is a link to nothing" in capsys.readouterr().err


def test_an_empty_log_and_a_file_for_out_get_one_line(capsys):
    write_run("a", 1, 1)
    with Path("runs/a-1/metrics.jsonl").open("a") as log:
        log.write('{"global_st')
    Path("taken").touch()
    for flag in ("--out", "--records"):
        with pytest.raises(Stop, match="taken is a file"):
            report.main(["runs", flag, "taken"])
    Path("runs/a-1/metrics.jsonl").write_text("")
    with pytest.raises(Stop, match="no finished run"):
        report.main(["runs"])
    assert "runs/a-1 (its metrics.jsonl is empty)" in capsys.readouterr().err


def test_thresholds_go_by_the_mid_run_scores_and_without_success_by_the_return():
    write_run("a", 1, 100, reach_at=10)
    lines = [
        {
            "global_step": t,
            "wall_seconds": t,
            "charts/success": 1,
            "eval/episodic_return": score,
            "eval/success": score / 100,
        }
        for t, score in [(10, 0), (20, 85), (30, 100)]
    ]
    Path("runs/a-1/metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    report.main(["runs"])
    assert rows()[0]["steps_to_threshold"] == "30.0"
    path = Path("runs/a-1/result.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"mean_success": None}))
    for words, threshold, steps in ([], "90.0", "30.0"), (["--threshold", "80"], "80.0", "20.0"):
        report.main(["runs", *words])
        assert (rows()[0]["success"], rows()[0]["threshold"], rows()[0]["steps_to_threshold"]) == ("", threshold, steps)


def edit_json(path, **entries):
    content = json.loads(Path(path).read_text())
    Path(path).write_text(json.dumps(content | entries))
    return content


def set_tasks(run, returns, **flags):
    edit_json(f"runs/{run}/result.json", tasks={task: {"return": x, "success": 1} for task, x in returns.items()})
    config = edit_json(f"runs/{run}/config.json")
    edit_json(f"runs/{run}/config.json", tasks=[*returns], flags=config["flags"] | flags)


def test_a_stored_task_without_a_flag_is_no_part_of_the_mean_success():
    write_run("mixed", 1, 1)
    edit_json("runs/mixed-1/result.json", tasks={"a": {"return": 0, "success": None}, "b": {"return": 2, "success": 1}})
    report.main(["runs"])
    assert rows()[0]["success"] == "1.0"


@pytest.mark.parametrize("tasks", [["maze-4", "maze-3"], ["maze-2"]])
def test_chosen_tasks_do_not_enter_the_papers_table_by_task(tasks):
    for name, changed in ("both", {}), ("uniform", {"task_weights": "uniform"}):
        write_run(name, 1, 1, **changed)
        set_tasks(f"{name}-1", dict.fromkeys(tasks, 1), env_id="2dmaze", tasks=tasks)
    report.main(["runs", "--paper"])
    assert "maze-1" not in Path("report/report.md").read_text()


def test_runs_with_and_without_an_input_scaling_file_are_two_experiments():
    write_run("plain", 1, 1, input_scaling_file=None)
    write_run("scaled", 2, 3, input_scaling_file="agent.pt")
    report.main(["runs", "--paper"])
    assert [len(each.runs) for each in collect([Path("runs")])[0]] == [1, 1]


def test_a_suite_whose_tasks_changed_is_compared_on_the_common_ones():
    for name, returns in ("old", {"a": 1, "b": 5}), ("new", {"a": 2, "c": 0}), ("unrelated", {"d": 1, "e": 1}):
        write_run(name, 1, 1, exp_name=name)
        set_tasks(f"{name}-1", returns)
    report.main(["runs"])
    assert "| new |  | 1.00 | no task in common |" in Path("report/report.md").read_text()


def test_long_task_lists_get_figures_of_their_own():
    for name in "xy":
        write_run(name, 1, 1, env_id="long" * 30 + name)
    report.main(["runs"])
    assert len(list(Path("report").glob("curves_by_task_*.png"))) == 2


def test_many_tasks_are_drawn_as_a_heatmap():
    write_run("many", 1, 1)
    set_tasks("many-1", {f"task-{number}": number for number in range(500)})
    report.main(["runs"])
    [figure] = Path("report").glob("curves_by_task_*.png")
    assert len(rows("tasks")) == 500 and max(iio.improps(figure).shape) < 3000


def test_a_default_threshold_is_not_rounded():
    write_run("far", 1, -1006)
    edit_json("runs/far-1/result.json", mean_success=None)
    returns = {10: -1012, 20: -1008, 30: -1006}
    lines = [{"global_step": t, "wall_seconds": t, "charts/episodic_return": x} for t, x in returns.items()]
    Path("runs/far-1/metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    report.main(["runs"])
    assert (float(rows()[0]["threshold"]), rows()[0]["steps_to_threshold"]) == (pytest.approx(-1006.6), "30.0")
