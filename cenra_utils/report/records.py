"""Finished runs cut down to what a report reads, in files that can be committed: one for each suite, a run a line."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from cenra_envs import Stop
from cenra_utils import files
from cenra_utils.files import digest, file_name
from cenra_utils.report.experiments import RECORDS, Experiment, FinishedRun, read_records
from cenra_utils.run.reward_agents import source_among
from cenra_utils.run.settings import FILE_FLAGS, RUNTIME_FLAGS

import numpy as np


def record_of(name: str, named: dict[Path, tuple[str, FinishedRun]], run: FinishedRun) -> dict[str, Any]:
    """No path of this machine is kept. A transferred agent is named by its source's record, if that is among them."""
    flags = {flag: value for flag, value in run.config["flags"].items() if flag not in RUNTIME_FLAGS}
    for flag in (flag for flag in FILE_FLAGS if flags.get(flag) and not flags[flag].startswith("pretrained:")):
        source = source_among(named, run.folder, run.config, flag)
        flags[flag] = f"../{named[source][0] if source else 'unrecorded'}/reward_agent.pt"
    if flags.get("demonstrations"):
        flags["demonstrations"] = Path(flags["demonstrations"]).name
    shown = np.isfinite(run.curves["eval/episodic_return"]) | (not run.scored)
    curves = {
        key: [None if np.isnan(value) else float(f"{value:.9g}") for value in values[shown]]
        for key, values in run.curves.items()
        if np.isfinite(values).any() and not (run.scored and key.startswith(("charts/", "success/", "return/")))
    }
    config = run.config | {"flags": flags}
    return {"format": files.FORMAT, "name": name, "config": config, "result": run.result, "curves": curves}


def write_records(experiments: list[Experiment], out: Path) -> None:
    """Runs that a file holds already stay in it, unless one of these has their name or their id."""
    named: dict[Path, tuple[str, FinishedRun]] = {}
    for each in experiments:
        words = [*each.suite, each.settings["exp_name"], digest(each.settings)[:6]]
        stem = "__".join(map(file_name, words))
        named |= {run.folder.resolve(): (f"{stem}__{seed}", run) for seed, run in each.runs.items()}
    by_file: dict[Path, dict[str, Any]] = defaultdict(dict)
    for name, run in named.values():
        by_file[out / (file_name(run.config["flags"]["env_id"]) + RECORDS)][name] = record_of(name, named, run)
    files.make_folder(out)
    for path, new in by_file.items():
        new_ids = {record["config"]["id"] for record in new.values()}
        earlier = read_records(path) if path.exists() else ()
        records = {record["name"]: record for record in earlier if record["config"]["id"] not in new_ids} | new
        lines = (json.dumps(records[name], separators=(",", ":")) + "\n" for name in sorted(records))
        files.write_bytes(path, "".join(lines).encode())


def unpack(path: Path, out: Path) -> list[Path]:
    """A folder with the config.json of each record, which is all that `--like` reads."""
    folders = {out / record["name"]: record["config"] for record in read_records(path)}
    for folder, config in folders.items():
        if folder.parent != out or (folder / "checkpoint.pt").exists():
            raise Stop(f"{path} names a run {folder.name}, which cannot be written to {out}")
        files.make_folder(folder)
        files.write_json(folder / "config.json", config)
    return [*folders]
