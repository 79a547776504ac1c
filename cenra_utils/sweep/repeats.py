"""From stored runs, or their records, to jobs that make them again."""

from pathlib import Path

from cenra_envs import Stop
from cenra_utils import files, foreign, provenance
from cenra_utils.cli import format_flag
from cenra_utils.report.experiments import UNPACKED, find
from cenra_utils.report.records import unpack
from cenra_utils.run.reward_agents import SOURCE_COPY, places_of, source_among
from cenra_utils.run.settings import FILE_FLAGS
from cenra_utils.sweep.jobs import Job, find_flag_value


def script_named(name: str, record: Path) -> Path:
    """From the current folder, or else ours. The copy in a run's folder is never run unasked."""
    here = Path.cwd() / Path(name).name
    script = here if here.is_file() and not here.is_relative_to(record) else provenance.shipped_scripts().get(here.name)
    if script is None:
        raise Stop(f"{record} was made by {name}, which is neither in the current folder nor one of ours")
    return script


def jobs_like(roots: list[Path], out: Path, common: list[str]) -> list[Job]:
    """Each run again, under its name, with all of its settings. One that starts from another's agent waits for it."""
    folders = [each for path in find(roots)[0] for each in (unpack(path, out / UNPACKED) if path.is_file() else [path])]
    names = {record.resolve(): record.name or record.resolve().name for record in folders}
    if not names:
        raise Stop(f"there is no run in {', '.join(map(str, roots))}")
    if twice := [name for name in names.values() if [*names.values()].count(name) > 1]:
        raise Stop(f"two runs would share the folder {twice[0]}")
    jobs = []
    for record, name in names.items():
        config, words, waits = files.read_json(record / "config.json"), ["--like", str(record)], False
        if not find_flag_value(common, "env_id"):
            foreign.require_own_modules(record, config["flags"]["env_id"])
        for each in FILE_FLAGS:
            if (agent := config["flags"].get(each)) and not agent.startswith("pretrained:"):
                if source := source_among(names, record, config, each):
                    file, waits = out / names[source] / "reward_agent.pt", True
                else:
                    file = next(filter(Path.exists, (record / SOURCE_COPY, *places_of(record, agent))), Path(agent))
                words += [format_flag(each), str(file)]
        jobs.append(Job(out / name, script_named(config["scripts"][0]["file"], record), [*words, *common], waits))
    return jobs
