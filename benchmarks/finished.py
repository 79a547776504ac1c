"""Sets the speed of finished runs beside their floors. Run it on the cores that they had. Prints Markdown."""

import statistics
from dataclasses import dataclass
from pathlib import Path

from cenra_utils import files, provenance
from cenra_utils.cli import command, parse
from cenra_utils.report.experiments import label_of
from cenra_utils.report.tables import Table
from cenra_utils.run import logs

import tyro
from speed import floor, learning_at_once, least_seconds


@dataclass
class Finished:
    folders: tyro.conf.Positional[list[Path]]
    """runs of our scripts"""


def measure(folder: Path) -> list[str]:
    config = files.read_json(folder / "config.json")
    flags, script = config["flags"], provenance.script_for(folder, config, None)
    steps = flags["num_envs"] * flags["action_repeat"] * len(config["tasks"])  # in an iteration
    products = floor("products", str(script), "--like", str(folder), *learning_at_once(script.name))
    physics = floor("physics", flags["env_id"]) * steps
    rate = statistics.median(line["charts/SPS"] for line in logs.read_metrics(folder))
    best = steps / least_seconds(products, physics)
    cells = f"{rate:,.0f}", f"{best:,.0f}", f"{physics / (products + physics):.0%}", f"{best / rate:.1f}"
    return [label_of(config), flags["env_id"], *cells]


@command
def main() -> None:
    head = ["Script", "Tasks", "Steps/s", "At the floor", "Simulator's share of it", "Time / floor"]
    print(Table("The median speed of whole runs", [head, *map(measure, parse(Finished).folders)]).markdown())


if __name__ == "__main__":
    main()
