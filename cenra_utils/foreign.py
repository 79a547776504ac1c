"""Modules that a stored run names, and that may have come with its folder."""

import importlib.machinery
import sys
from pathlib import Path

from cenra_envs import Stop


def is_foreign(module: str, run: Path) -> bool:
    """Whether it lies in the run's folder, in a package around that, or is a file outside the current folder."""
    run = run.expanduser().resolve()
    if module.endswith(".py"):
        folder = Path(module).expanduser().resolve().parent
        return folder != Path.cwd() or folder.is_relative_to(run)
    spec = importlib.machinery.PathFinder.find_spec(module.partition(".")[0], [*sys.path, str(Path.cwd())])
    places = [Path(each).resolve() for each in spec.submodule_search_locations or [spec.origin or ""]] if spec else []
    return any(place.is_relative_to(run) or run.is_relative_to(place) for place in places)


def foreign_modules(run: Path, env_id: str) -> list[str]:
    modules = [text.rpartition(":")[0].strip() for text in env_id.split(",")]
    return [module for module in modules if module and is_foreign(module, run)]


def require_own_modules(run: Path, env_id: str) -> None:
    """For a stored --env-id that the user has not typed."""
    for module in foreign_modules(run, env_id):
        raise Stop(f"{run} names the code {module}, which may have come with it; if you trust it, give --env-id")
