"""A script's defaults. Later wins: its fields, the suite's, the preset's, a stored run's, and the flags given."""

import dataclasses
import inspect
import json
import linecache
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from cenra_envs import Stop
from cenra_envs.catalog import clean_env_id, clean_tasks, configure_suite
from cenra_envs.processes import forking
from cenra_utils import files, foreign
from cenra_utils.cli import format_cli_args, format_flag, get_default, validate_flags

import tyro

# These say where and how a run is executed, not what it computes. They may change when it is resumed.
RUNTIME_FLAGS = frozenset(
    {"run_dir", "like", "cuda", "num_workers", "num_threads", "compile", "checkpoint_seconds"}
    | {"tensorboard", "track", "wandb_project_name", "wandb_entity", "capture_video"}
)
# These name saved files, whose content and not whose path is part of a run's identity.
FILE_FLAGS = ("reward_agent_file", "input_scaling_file")
Flags = dict[str, Any]


class Origin(NamedTuple):
    """How the values of one `Args` were resolved."""

    defaults: Flags  # the values that were not given
    changed: set[str]  # from the defaults of this suite and preset: these label a run in reports
    notes: list[str]  # what each layer of defaults changed
    stored_config: dict[str, Any] | None  # of the run whose settings it follows


def to_json_values(flags: Flags) -> Flags:
    return json.loads(json.dumps(flags, default=lambda x: vars(x) if dataclasses.is_dataclass(x) else str(x)))


def get_flags(args: Any) -> Flags:
    return {
        each.name: getattr(args, each.name) for each in dataclasses.fields(args) if each.init and each.name != "origin"
    }


def get_choice[T](table: dict[str, T], args: Any, name: str) -> T:
    """Returns the entry of a script's table that the flag `name` selects."""
    entries = {key.lower(): entry for key, entry in table.items()}
    if getattr(args, name) not in entries:
        raise Stop(f"{format_flag(name)} should be one of {', '.join(table)}, not {getattr(args, name)!r}")
    return entries[getattr(args, name)]


def read_stored_run(defaults: Flags, given: Flags) -> tuple[dict[str, Any] | None, Flags]:
    """Returns the configuration and settings of the `like` run, or of an earlier release's in `run_dir`."""
    like, run_dir = ((defaults | given)[name] for name in ("like", "run_dir"))
    path = Path(like or run_dir or "").expanduser() / "config.json"
    config = files.read_json(path) if like or (run_dir and path.exists()) else {}
    if not like and not config.get("from_earlier_release"):
        return None, {}
    stored = {name: value for name, value in config.get("implied_flags", {}).items() if name in defaults}
    stored |= {name: value for name, value in config["flags"].items() if name not in RUNTIME_FLAGS}
    if unknown := sorted(stored.keys() - defaults.keys()):
        raise Stop(f"{path.parent} has {format_flag(unknown[0])}, which this script does not take")
    if like and (missing := sorted(defaults.keys() - RUNTIME_FLAGS.union(stored, given))):
        raise Stop(f"{like} is older than {format_flag(missing[0])}; give the value under which it was run")
    if "env_id" in given and foreign.foreign_modules(path.parent, stored["env_id"]):
        return config, stored | {"env_id": clean_env_id(given["env_id"])}
    foreign.require_own_modules(path.parent, stored["env_id"])
    return config, stored


def clean_names(flags: Flags, stored_env_id: str | None, script_name: str) -> Flags:
    """Returns the canonical suite, task and experiment names. A stored run keeps its spelling of an equal suite."""
    env_id = clean_env_id(flags["env_id"])
    if stored_env_id and clean_env_id(stored_env_id) == env_id:
        env_id = stored_env_id
    exp_name = flags["exp_name"] or Path(script_name).stem
    sorted_kwargs = {"env_kwargs": sorted(flags["env_kwargs"], key=lambda word: word.partition("=")[0])}
    return {"env_id": env_id, "tasks": clean_tasks(env_id, flags["tasks"]), "exp_name": exp_name} | sorted_kwargs


def get_default_layers(cls: type[Settings], flags: Flags) -> dict[str, Flags]:
    suite = configure_suite(flags["env_id"], flags["env_kwargs"])
    with forking(flags["num_workers"] != 0):
        of_kinds = {name: x for kind in suite.kinds_of() for name, x in cls.suites.get(kind, {}).items()}
    return {"The suite": of_kinds | suite.defaults, f"--preset {flags['preset']}": cls.presets.get(flags["preset"], {})}


@dataclass
class Settings:
    """The base of a script's `Args`. It adds no flag and no default."""

    suites: ClassVar[dict[str, Flags]] = {}
    """the defaults that differ for each of a suite's `kinds`"""
    presets: ClassVar[dict[str, Flags]] = {}
    """the defaults that differ for each value of --preset"""
    sources: ClassVar[dict[str, str]] = {}
    """the text of each file or notebook cell that defines this class or a base of it"""

    origin: tyro.conf.Suppress[Any] = field(default=None, kw_only=True, repr=False, compare=False)

    def __init_subclass__(cls) -> None:
        name = inspect.stack(0)[1].filename  # read now, since the file may be edited before a run begins
        text = Path(name).read_text() if Path(name).is_file() else "".join(linecache.getlines(name))
        cls.sources = cls.sources | {name: text}
        if post_init := vars(cls).get("__post_init__"):  # it must see the resolved values, with or without super()

            def resolve_first(self: Settings) -> None:
                self.resolve_defaults()
                post_init(self)

            cls.__post_init__ = resolve_first  # type: ignore[method-assign]

    def __new__(cls, **given: Any) -> Self:
        self = super().__new__(cls)
        vars(self)["constructor_names"] = set(given)
        return self

    def __post_init__(self) -> None:
        self.resolve_defaults()

    def resolve_defaults(self) -> None:
        """Fills in the fields that were not given. A field that has been assigned to since counts as given."""
        cls = type(self)
        flags = get_flags(self)
        filled = self.origin.defaults if self.origin else {x: flags[x] for x in flags.keys() - self.constructor_names}
        given = validate_flags(cls, {name: x for name, x in flags.items() if name not in filled or filled[name] != x})
        defaults = {name: get_default(cls, name) for name in flags}
        config, stored = read_stored_run(defaults, given)
        overrides = validate_flags(cls, stored) | given
        overrides |= clean_names(defaults | overrides, stored.get("env_id"), cls.get_script()[0])

        notes = []
        for source, layer in get_default_layers(cls, defaults | overrides).items():
            if ignored := sorted(layer.keys() - defaults.keys()):
                notes.append(f"{source} has {', '.join(map(format_flag, ignored))}, which this script does not take")
            layer = validate_flags(cls, {name: x for name, x in layer.items() if name in defaults})
            if new := {name: x for name, x in layer.items() if x != defaults[name] and name not in overrides}:
                notes.append(f"{source} sets {' '.join(format_cli_args(new))}")
            defaults |= layer
        changed = {name for name, x in overrides.items() if x != defaults[name]} - RUNTIME_FLAGS - {"exp_name"}
        if new := {name: x for name, x in stored.items() if name in changed - given.keys()}:
            notes.append(f"The stored run sets {' '.join(format_cli_args(new))}")
        if removed := (config or {}).get("removed_flags"):
            notes.append(f"The stored run had {' '.join(format_cli_args(removed))}, which this release does not take")

        vars(self).update(defaults | overrides)
        self.origin = Origin({name: vars(self)[name] for name in flags.keys() - given}, changed, notes, config)

    @classmethod
    def get_script(cls) -> tuple[str, str]:
        """Returns the name and text of the script that a run keeps. For a subclass in a notebook, it is the base's."""
        saved = [(Path(name).name, text) for name, text in cls.sources.items() if Path(name).is_file()]
        return saved[-1] if saved else ("notebook.py", "\n\n".join(cls.sources.values()))

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """A script defines the flags that a run reads."""
