"""What a run is. Resuming, sweeps, transfer and reports all go by this one definition."""

import ast
import functools
import importlib.machinery
import importlib.util
import sys
import sysconfig
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from cenra_envs.catalog import module_name
from cenra_utils.cli import format_flag
from cenra_utils.files import digest
from cenra_utils.run.settings import FILE_FLAGS, RUNTIME_FLAGS

import gymnasium as gym

PACKAGES = ("cenra", "torch", "numpy", "gymnasium", "metaworld", "mujoco", "minigrid", "miniworld")
LIBRARIES = ("cenra_envs", "cenra_utils", *PACKAGES, "tyro", "wandb")  # never the user's own code, wherever they lie
BACKBONES = ("cenra_sac", "cenra_dqn", "relara_baseline", "sac_baseline", "cenra_baselines")  # count even if installed
WORDING = {
    "demonstrations": "the content of the demonstrations",
    "task_order": "the list of tasks",
    "environment_code": "the code of the environments",
    "source": "the experiment behind the source agent",
    "source_files": "the content of the source agent",
}


def settings_of(flags: dict[str, Any]) -> dict[str, Any]:
    """The flags that two seeds of one experiment have in common."""
    return {name: value for name, value in flags.items() if name not in {*RUNTIME_FLAGS, *FILE_FLAGS, "seed"}}


def experiment_of(config: dict[str, Any]) -> dict[str, Any]:
    """Equal for runs that may be averaged. Each seed may have a source agent of its own, from one experiment."""
    facts = {name: config[name] for name in ("schedule_steps", "environment_code", "source")}
    script = "+".join(version["digest"] for version in config["scripts"])
    settings = settings_of(config["flags"] | config.get("removed_flags", {}))
    if settings.get("demonstrations"):  # their content counts, and not their path
        facts["demonstrations"] = config["demonstrations"]["digest"]
    if config["flags"].get("input_scaling_file"):
        facts["scaling_source"] = config.get("scaling_source", "unrecorded")
    return settings | facts | {"task_order": config["tasks"], "script": script}


def identity_of(config: dict[str, Any]) -> dict[str, Any]:
    own = {"seed": config["flags"]["seed"], "source_files": config["source_files"]}
    return experiment_of(config) | own | {"scaling_source": None}  # which the file's content decides


def differences(stored: dict[str, Any], wanted: dict[str, Any]) -> dict[str, str]:
    """Between two identities. What the stored run did not record is no difference."""
    unknown = {name for name in ("environment_code", "source_files") if stored[name] is None}
    return {
        name: f"{WORDING.get(name) or format_flag(name)} was {old}, is {wanted.get(name)}"
        for name, old in stored.items()
        if name not in unknown and wanted.get(name) != old
    }


@functools.cache
def code_digest(text: str) -> str:
    """Comments and layout do not count."""
    try:
        return digest(ast.unparse(ast.parse(text)))
    except SyntaxError, RecursionError:  # a notebook's cell with a magic command, or a file in the middle of an edit
        return digest(text)


def module_file(name: str) -> Path | None:
    """Where a module's source is. Nothing is imported."""
    folders, spec = None, None
    with suppress(ImportError, ValueError):
        for part in name.split("."):
            finder = importlib.machinery.PathFinder
            spec = finder.find_spec(part, folders) if spec else importlib.util.find_spec(part)
            if spec is None:
                return None
            folders = list(spec.submodule_search_locations or ())
    return Path(spec.origin) if spec and spec.origin and spec.origin.endswith(".py") else None


def is_installed(path: Path) -> bool:
    """In the standard library, or in any folder that packages have been installed into."""
    in_packages = any(folder.name in ("site-packages", "dist-packages") for folder in path.parents)
    return in_packages or path.is_relative_to(sysconfig.get_path("stdlib"))


@functools.cache
def imports(text: str, package: str = "") -> tuple[str, ...]:
    names: list[str] = []
    with suppress(SyntaxError, ImportError):
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import):
                names += (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                names += (base, *(f"{base}.{alias.name}" for alias in node.names))
    return tuple(names)


def read_own_modules(modules: Iterable[str], named: Iterable[str] = ()) -> dict[str, str]:
    """Returns the source of each module that is the user's own, a backbone or `named`, and of those that it imports."""
    sources: dict[str, str] = {}
    pending, named = [*modules], {*named}
    while pending:
        name = pending.pop()
        package = name.partition(".")[0]
        path = None if name in sources or package in (*LIBRARIES, "__main__") else module_file(name)
        if path and (name in named or package in BACKBONES or not is_installed(path)):
            sources[name] = importlib.util.decode_source(path.read_bytes())
            pending += imports(sources[name], name if path.stem == "__init__" else name.rpartition(".")[0])
    return dict(sorted(sources.items()))


def own_code(modules: Iterable[str], named: Iterable[str] = ()) -> dict[str, str]:
    return {name: code_digest(text) for name, text in read_own_modules(modules, named).items()}


def read_imported_modules(texts: Iterable[str], directory: Path | None = None) -> dict[str, str]:
    """Returns the sources of the backbones and the user's modules that a script in `directory` imports."""
    sys.path.insert(0, str(directory or ""))
    try:
        return read_own_modules(name for text in texts for name in imports(text))
    finally:
        del sys.path[0]


def script_digest(texts: Collection[str], directory: Path | None = None) -> str:
    """Of a script together with the modules that it imports."""
    parts = sorted({code_digest(text) for text in (*texts, *read_imported_modules(texts, directory).values())})
    return parts[0] if len(parts) == 1 else digest(parts)


def environment_code(env_id: str, tasks: Iterable[str]) -> dict[str, str]:
    """Of the modules that the ids name, and of those in which their environments are defined."""
    ids = [text.rpartition(":") for text in (*env_id.split(","), *tasks)]
    named = [module_name(module) for module, _, _ in ids if module]
    points = [gym.registry[name].entry_point for _, _, name in ids if name in gym.registry]
    defining = [
        point.partition(":")[0] if isinstance(point, str) else getattr(point, "__module__", "") for point in points
    ]
    return own_code([*named, *defining], named)
