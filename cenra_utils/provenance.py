"""Which script may run for a stored run. A folder can come from anyone, so its own copy runs only if it is named."""

from pathlib import Path
from typing import Any

from cenra_envs import Stop
from cenra_utils.run.identity import script_digest

ROOT = Path(__file__).parents[1]  # the checkout, or the folder into which the package was installed
FOLDERS = (ROOT, ROOT / "baselines", ROOT / "cenra_baselines")


def shipped_scripts() -> dict[str, Path]:
    patterns = ("*_sac.py", "*_dqn.py", "*_baseline.py", "*_backbone.py", "mtsac.py")
    return {path.name: path for folder in FOLDERS for pattern in patterns for path in folder.glob(pattern)}


def script_for(run: Path, config: dict[str, Any], named: Path | None) -> Path:
    """The script that the user names, or else ours if the run was made by it."""
    if named:
        if not named.expanduser().is_file():
            raise Stop(f"there is no script {named}")
        return named.expanduser().resolve()
    last, shipped = config["scripts"][-1], shipped_scripts()
    ours = {script_digest([path.read_text()]): name for name, path in shipped.items()}
    name = last.get("released_as") or ours.get(last["digest"])
    if name not in shipped:
        raise Stop(
            f"{run} was made by a script that is not one of ours as they stand. Name it with --script; if you trust "
            f"the folder, that may be its own copy: --script {run / Path(last['file']).name}"
        )
    return shipped[name]
