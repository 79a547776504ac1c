"""A page that sets finished experiments beside the CenRA paper's Tables 1 to 3, which stand in paper.toml."""

import tomllib
from pathlib import Path
from typing import Any

from cenra_envs.catalog import SUITES
from cenra_utils.cli import format_flag
from cenra_utils.report.curves import Panel, suite_panels
from cenra_utils.report.experiments import Experiment, is_transfer, label_of
from cenra_utils.report.summaries import summarize, threshold_for, with_error
from cenra_utils.report.tables import Table

PAPER = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
ABLATED = format_flag(PAPER["ablated_flag"])


def paper_label(experiment: Experiment) -> str:
    """The paper's name for the method, and the flags beyond that. An experiment of another script keeps its label."""
    config = next(iter(experiment.runs.values())).config
    for method in PAPER["methods"]:
        flags = method.get("flags", {})
        fits = is_transfer(config) if method.get("transferred") else not config.get("source")
        if fits and config["scripts"][0]["file"] in method["scripts"] and flags.items() <= config["flags"].items():
            rest = {*config["changed"]} - {*flags, "total_timesteps", *PAPER["scoring_flags"]}
            given = config["flags"]
            rest -= {name for name, other in PAPER["follows"].items() if given.get(name) == given.get(other)}
            named = {"flags": config["flags"] | {"exp_name": method["name"]}, "changed": rest, "source": None}
            return label_of(config | named) + experiment.label.removeprefix(label_of(config))  # what tells it apart
    return experiment.label


def thousands(steps: float) -> str:
    return f"{steps / 1000:.3g}k" if steps < 999_500 else f"{steps / 1e6:.3g}M"


def budget(experiment: Experiment) -> str:
    return f"({len(experiment.runs)} x {thousands(experiment.settings['total_timesteps'])})"


def method_of(experiment: Experiment) -> str:
    return experiment.label.partition(" --")[0]


def is_variant(experiment: Experiment) -> bool:
    return experiment.label != method_of(experiment)


def paper_order(experiment: Experiment) -> tuple:
    """The methods and suites as the paper lists them, and then the others."""
    methods = [*PAPER["returns"][experiment.settings["split"]], method := method_of(experiment)]
    suites = [*PAPER["suites"], experiment.suite[0]]
    return methods.index(method), experiment.label, suites.index(experiment.suite[0]), experiment.suite[::-1]


def returns_table(title: str, figures: dict[str, list[str]], experiments: list[Experiment]) -> Table:
    """Table 1 or 2: each method's row, and under it the paper's figures."""
    found = [each for each in experiments if not is_variant(each) and not each.settings.get("tasks")]
    measured = [each.suite[0] for each in found]
    columns = [suite for suite in dict.fromkeys([*PAPER["suites"], *measured]) if suite in measured]
    rows = [["Method", *columns]]
    for label in dict.fromkeys(each.label for each in found):
        own = [[each for each in found if (each.label, each.suite[0]) == (label, suite)] for suite in columns]
        cells = ["; ".join(f"{with_error(summarize(each, 1)[0], 'return')} {budget(each)}" for each in x) for x in own]
        rows.append([label, *cells])
        if label in figures:
            theirs = dict(zip(PAPER["suites"], figures[label], strict=True))
            rows.append([f"{label} in the paper", *(theirs.get(suite, "") for suite in columns)])
    return Table(title, rows)


def ablation_table(env_id: str, experiments: list[Experiment]) -> Table | None:
    """Table 3, if more than one of its settings was run on the suite."""
    rows, measured = [[ABLATED, *SUITES[env_id].train_tasks, "Variance"]], 0
    for value, figures in PAPER["ablation"][env_id].items():
        for each in (each for each in experiments if each.label in ("CenRA", f"CenRA {ABLATED} {value}")):
            if (each.suite[0], *each.tasks) == (env_id, *SUITES[env_id].train_tasks) and each.settings[
                PAPER["ablated_flag"]
            ] == value:
                (row, by_task), measured = summarize(each, 1), measured + 1
                cells = [with_error(task, "return") for task in by_task]
                rows.append([f"{value} {budget(each)}", *cells, f"{row['task_variance']:.3g}"])
        rows.append([f"{value} in the paper", *figures])
    return Table(f"Table 3: return by task on {env_id}", rows) if measured > 1 else None


def get_worst_success(result: dict[str, Any]) -> float:
    return min((task["success"] for task in result["tasks"].values() if task["success"] is not None), default=0)


def runs_table(panel: Panel) -> Table:
    """All experiments on one set of tasks, seed by seed. This is where equal final scores come apart."""
    head = ["Method", "Return", "Success", "Worst task's", "Steps to 0.9", "Area", "Parameters", "Minutes"]
    rows = [[*head, "Hardware"]]
    for each in panel.experiments:
        own = [run for _, run in sorted(each.runs.items())]
        flagged, threshold = own if each.metric == "success" else (), threshold_for(each, panel.experiments, None)
        row = summarize(each, threshold)[0]
        cells = [
            [with_error(row, "return")],
            [f"{run.result['mean_success'] or 0:.2f}" for run in flagged],
            [f"{get_worst_success(run.result):.2f}" for run in flagged],
            [thousands(steps) if (steps := run.steps_to(each.metric, threshold)) else "never" for run in own],
            [with_error(row, "area", ".2f")],
            [thousands(row["parameters"])] if row["parameters"] else [],
            [f"{row['wall_seconds'] / 60:.1f}"],
            ["; ".join(sorted({run.config["hardware"] for run in own}))],
        ]
        rows.append([f"{each.label} {budget(each)}", *(", ".join(cell) for cell in cells)])
    seeds = ", ".join(map(str, sorted({seed for each in panel.experiments for seed in each.runs})))
    facts = f"seed{'s' * (',' in seeds)} {seeds}"
    if len({row[-1] for row in rows[1:]}) == 1:  # only on the same hardware can minutes be compared
        facts, rows = f"{facts}; {rows[1][-1]}", [row[:-1] for row in rows]
    return Table(f"{panel.title} ({facts})", rows)


def apart(panel: Panel) -> list[Panel]:
    """The methods, and then the ablations: each experiment with other flags, under its method."""
    plain = [each for each in panel.experiments if not is_variant(each)]
    varied = {method_of(each) for each in panel.experiments if is_variant(each)}
    if not plain or not varied:
        return [panel]
    ablations = [each for each in panel.experiments if method_of(each) in varied]
    return [Panel(panel.title, plain), Panel(f"{panel.title}, with other flags", ablations)]


def tables_beside_the_paper(experiments: list[Experiment]) -> list[Table]:
    """For experiments that carry their `paper_label`."""
    train, test = ([each for each in experiments if each.settings["split"] == split] for split in ("train", "test"))
    tables = [
        returns_table("Table 1: return on the training tasks", PAPER["returns"]["train"], train),
        returns_table("Table 2: return on the held-out tasks", PAPER["returns"]["test"], test),
        *filter(None, (ablation_table(env_id, train) for env_id in PAPER["ablation"])),
        *(runs_table(part) for panel in suite_panels(train) + suite_panels(test) for part in apart(panel)),
    ]
    return [table for table in tables if table.rows[1:]]
