"""A run directory: which run may resume in it, who may write to it, and where its checkpoints are."""

import fcntl
import functools
import importlib.metadata
import os
import platform
import time
import uuid
from pathlib import Path
from typing import IO, Any

from cenra_envs import Stop
from cenra_utils import files
from cenra_utils.run import budgets, identity
from cenra_utils.run.settings import Settings, get_flags, to_json_values

import psutil


@functools.cache
def get_versions() -> dict[str, str]:
    found = {
        name: package.version for name in identity.PACKAGES for package in importlib.metadata.distributions(name=name)
    }
    return {"python": platform.python_version(), **found}


def get_run_path(args: Settings) -> Path:
    name = "__".join(map(files.file_name, (args.env_id, args.exp_name, str(args.seed), str(time.time_ns() // 1000))))
    return Path(args.run_dir or f"runs/{name}").expanduser()


class RunDirectory:
    """Opening one checks that the run may resume there. Nothing is written before `acquire_lock`.

    `metadata` holds the parts of the run's identity beside its flags and its script.
    """

    def __init__(self, path: Path, args: Settings, metadata: dict[str, Any]) -> None:
        self.known_path = path
        self.origin = args.origin
        self.script, self.source = args.get_script()
        script_directory = Path([*args.sources][-1]).parent
        self.imported = identity.read_imported_modules(args.sources.values(), script_directory)
        self.version = identity.script_digest(args.sources.values(), script_directory)
        self.requested = {"flags": to_json_values(get_flags(args)), "changed": sorted(args.origin.changed), **metadata}
        self.total = args.total_timesteps
        self.lock: IO | None = None
        self.config = self.check_config()

    @property
    def path(self) -> Path:
        """Once locked, it follows the directory when that is moved, so that a new run under the old name is safe."""
        if self.lock and not self.holds_lock(self.known_path / "lock"):
            moved = [Path(file.path) for file in psutil.Process().open_files() if self.holds_lock(Path(file.path))]
            if not moved:
                raise Stop(f"{self.known_path} was deleted, or moved to another disk, while this run was writing to it")
            self.known_path = moved[0].parent
        return self.known_path

    def holds_lock(self, path: Path) -> bool:
        return bool(self.lock and path.exists() and os.path.samestat(path.stat(), os.fstat(self.lock.fileno())))

    def check_config(self) -> dict[str, Any]:
        """Returns the stored configuration, or a new one. Refuses a directory that belongs to something else."""
        path = self.path
        if not (path / "config.json").exists():
            if {entry.name for entry in path.glob("*")} - {"lock", "config.json.tmp"} or path.is_file():
                raise Stop(f"{path} exists and is not a run folder; choose another --run-dir")
            like = self.origin.stored_config
            schedule = like["schedule_steps"] if like and like["flags"]["total_timesteps"] == self.total else self.total
            return {"id": uuid.uuid4().hex[:12], "schedule_steps": schedule, "scripts": [], **self.requested}

        config = files.read_json(path / "config.json")
        before = config["flags"]["total_timesteps"]
        implied = {name: x for name, x in config.get("implied_flags", {}).items() if name in self.requested["flags"]}
        stored = config | {"flags": implied | config["flags"]}
        changes = identity.differences(identity.identity_of(stored), identity.identity_of(config | self.requested))
        if self.total > before or budgets.shelf(path, self.total).exists():
            changes.pop("total_timesteps", None)
        if changes:
            raise Stop(f"{path} holds another run ({'; '.join(changes.values())}); choose another --run-dir")
        done = budgets.shelf(path, self.total) if self.total != before else path
        if (done / "result.json").exists():
            made_by = files.read_json(done / "config.json")
            if not made_by.get("is_migrated") and made_by["scripts"][-1]["digest"] != self.version:
                raise Stop(f"{path} finished under another version of the script; choose another --run-dir")
        elif any(path.glob("result*.json")) and not any(path.glob("checkpoint*.pt")):
            raise Stop(f"{path} cannot be extended, because its checkpoint.pt is gone; choose another --run-dir")
        return config

    @property
    def finished(self) -> bool:
        same_budget = self.config["flags"]["total_timesteps"] == self.total
        return same_budget and (self.path / "result.json").exists() and not budgets.half_restored(self.path)

    @property
    def experiment(self) -> str:
        """Equal for runs that differ in nothing but their seed."""
        return files.digest(identity.experiment_of(self.config))

    def acquire_lock(self) -> None:
        """Keeps other processes out until `release_lock`, or until this one dies."""
        if self.lock:
            return
        files.make_folder(self.path)
        with files.writing(self.path):
            lock = (self.path / "lock").open("a")
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError, PermissionError:
            lock.close()
            raise Stop(f"another process is running in {self.path}") from None
        self.lock = lock
        self.config = self.check_config()  # another process may have come and gone in the meantime

    def release_lock(self) -> None:
        if self.lock:
            self.lock.close()
            self.lock = None

    def return_to_budget(self) -> None:
        """If the run has had this budget before, it becomes again what it was then."""
        other_budget = self.config["flags"]["total_timesteps"] != self.total
        if budgets.half_restored(self.path) or (other_budget and budgets.shelf(self.path, self.total).exists()):
            self.acquire_lock()
            budgets.restore(self.path, self.total)
            self.config = self.check_config()

    def write_config(self, **metadata: Any) -> None:
        """Writes the configuration, and a copy of this version of the script and of the modules that it imports."""
        path, scripts = self.path, self.config["scripts"]
        if self.config["flags"]["total_timesteps"] != self.total:
            budgets.keep(path)
        if not scripts or scripts[-1]["digest"] != self.version:
            name = f"{Path(self.script).stem}.{len(scripts) + 1}.py" if scripts else self.script
            if scripts:
                print(f"The script has changed since this run began. The new version is kept as {name}.")
            scripts.append({"file": name, "digest": self.version})
        self.config |= self.requested | {"versions": get_versions(), **metadata}
        self.config.pop("is_migrated", None)
        if (path / "result.json").exists():
            (path / "result.json").replace(
                path / f"result.{files.read_json(path / 'result.json')['steps_per_task']}.json"
            )
        files.write_json(path / "config.json", self.config)
        files.write_bytes(path / Path(scripts[-1]["file"]).name, self.source.encode())
        for module, text in self.imported.items():
            copy = path / "imports" / self.version / f"{module}.py"
            files.make_folder(copy.parent)
            files.write_bytes(copy, text.encode())

    def read_checkpoint(self) -> dict[str, Any]:
        latest, previous = self.path / "checkpoint.pt", self.path / "checkpoint.previous.pt"
        for path in filter(Path.exists, (latest, previous)):
            older = path == latest and previous.exists()
            advice = f"; delete it to {f'go on from {previous.name}' if older else 'start the run again'}"
            return files.read_tensors(path, advice)
        return {}

    def write_checkpoint(self, content: dict[str, Any]) -> None:
        files.write_tensors(self.path / "checkpoint.pt", content, keep_as=self.path / "checkpoint.previous.pt")
