"""From `--env-id` and `--tasks` to a suite."""

import ast
import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from cenra_envs import car, maze, meta_world, pickup
from cenra_envs.errors import Stop
from cenra_envs.mini_world import go_headless
from cenra_envs.outside import GymSuite
from cenra_envs.suite import Suite

import gymnasium as gym
from gymnasium.envs.registration import find_highest_version, get_env_id

SUITES: dict[str, type[Suite]] = {
    "ml10-sparse": meta_world.ML10,
    "ml50-sparse": meta_world.ML50,
    "ml10-dense": meta_world.DenseML10,
    "ml50-dense": meta_world.DenseML50,
    "mt10-sparse": meta_world.MT10,
    "mt50-sparse": meta_world.MT50,
    "mt10-dense": meta_world.DenseMT10,
    "mt50-dense": meta_world.DenseMT50,
    "cw10-sparse": meta_world.CW10,
    "2dmaze": maze.Maze,
    "3dpickup": pickup.Pickup,
    "mujococar": car.Car,
    "mujococar-safety": car.SafetyCar,
}
SUITE_FLAGS = ("env_kwargs", "info_goal", "grid_features")  # the options of `configure_suite`
# Well-known packages that register their ids when they are imported, and how those ids begin.
PACKAGES = {
    "minigrid": "MiniGrid-|BabyAI-",
    "miniworld": "MiniWorld-",
    "gymnasium_robotics": "Fetch|Hand|AdroitHand|PointMaze|AntMaze|FrankaKitchen",
    "highway_env": "highway|merge|roundabout|parking|intersection|racetrack|two-way|u-turn|exit-",
    "ale_py": "ALE/",
    "panda_gym": "Panda",
}
META_WORLD_TASK = re.compile(rf"(?:cenra/)?({'|'.join(meta_world.ALL_TASKS)})(?:-v3|-(sparse|dense)(?:-v0)?)?", re.I)


def module_name(text: str) -> str:
    """Of `mine`, or of a file such as `./mine.py`. Its folder, and the current one, join the import path."""
    path = Path(text).expanduser()
    for folder in (os.getcwd(), *[str(path.parent.resolve())] * (path.suffix == ".py")):
        if folder not in sys.path:
            sys.path.append(folder)
    return path.stem if path.suffix == ".py" else text


def import_module(text: str) -> Any:
    """An error inside the module keeps its traceback."""
    go_headless()  # it may import MiniWorld
    name = module_name(text)
    if not all(name.split(".")):
        raise Stop(f"{text!r} in --env-id is neither a module nor a .py file")
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise Stop(f"cannot import {text!r} for --env-id: {error}") from error
    if text.endswith(".py") and Path(module.__file__ or "").resolve() != Path(text).expanduser().resolve():
        raise Stop(f"{text} has the name of another module, {module.__file__}; rename it")
    return module


def registered(name: str) -> str | None:
    """The id as Gymnasium's registry spells it, with its version."""
    found = [name] if name in gym.registry else [each for each in gym.registry if each.lower() == name.lower()]
    for spec in gym.registry.values():
        if get_env_id(spec.namespace, spec.name, None).lower() == name.lower():
            found.append(get_env_id(spec.namespace, spec.name, find_highest_version(spec.namespace, spec.name)))
    return next(iter(found), None)


def package_of(name: str) -> str | None:
    return next((package for package, start in PACKAGES.items() if re.match(start, name, re.I)), None)


def clean_id(text: str) -> str:
    """One spelling for each suite or task."""
    module, colon, name = (part.strip() for part in text.rpartition(":"))
    if not colon:
        if name.lower() in SUITES:
            return name.lower()
        if task := META_WORLD_TASK.fullmatch(name):
            return f"{task[1]}-{task[2] or 'sparse'}".lower()
        if (package := package_of(name)) and importlib.util.find_spec(package):
            import_module(package)
            module, colon = (package, ":") if registered(name) else ("", "")
    own = vars(import_module(module)) if colon else {}
    classes = [name] if name in own else [each for each in own if each.lower() == name.lower()]
    suites = [each for each in classes if isinstance(own[each], type) and issubclass(own[each], Suite)]
    return module + colon + (suites[0] if suites else registered(name) or name)


def clean_env_id(env_id: str) -> str:
    return ",".join(clean_id(text) for text in env_id.split(",") if text.strip())


def bare_task(task: str) -> str:
    """What is equal for one task under any of its names. It imports nothing, since the name may be a stranger's."""
    name = registered(task.rpartition(":")[2]) or task  # only an id has a module before its colon
    return found[1].lower() if (found := META_WORLD_TASK.fullmatch(name)) else name


def suite_class(env_id: str) -> type[Suite]:
    """Of a built-in suite, of the user's `module:Class`, or of a list of Meta-World's or Gymnasium's ids."""
    ids = tuple(env_id.split(","))
    module, colon, name = env_id.partition(":")
    own = getattr(import_module(module), name, None) if colon and len(ids) == 1 else None
    if env_id in SUITES or (isinstance(own, type) and issubclass(own, Suite)):
        return own or SUITES[env_id]
    for reward in ("sparse", "dense"):
        if {*ids} <= {f"{task}-{reward}" for task in meta_world.ALL_TASKS}:
            tasks = tuple(task.removesuffix(f"-{reward}") for task in ids)
            return type("ListedTasks", (SUITES[f"mt10-{reward}"],), {"train_tasks": tasks})
    for task in ids:
        if task in SUITES or (":" not in task and not registered(task) and META_WORLD_TASK.fullmatch(task)):
            raise Stop(f"{task} cannot be listed with tasks of another kind")
        if ":" not in task and not registered(task):
            hint = f"if a package registers it, install that and write {package_of(task) or 'package'}:{task}"
            raise Stop(f"{task!r} is neither a suite ({', '.join(SUITES)}) nor a registered Gymnasium id; {hint}")
    return type("ListedTasks", (GymSuite,), {"train_tasks": ids})


def clean_tasks(env_id: str, tasks: Sequence[str]) -> list[str]:
    """The suite's own names for these tasks."""
    known = suite_class(env_id).all_tasks()
    by_name = {bare_task(task).lower(): task for task in known}
    typed = [name.strip() for text in tasks for name in ([text] if text in known else text.split(",")) if name.strip()]
    if unknown := [name for name in typed if bare_task(name).lower() not in by_name]:
        raise Stop(f"{env_id} has no task {unknown[0]!r}; it has {', '.join(known)}")
    return [name if name in known else by_name[bare_task(name).lower()] for name in typed]


def parse_env_kwargs(words: Sequence[str]) -> dict[str, Any]:
    """Reads KEY=VALUE pairs. A value is a Python literal, true, false or none in any letter case, or else text."""
    kwargs: dict[str, Any] = {}
    for word in words:
        key, separator, text = (part.strip() for part in word.partition("="))
        if not (key.isidentifier() and separator):
            raise Stop(f"--env-kwargs takes KEY=VALUE, not {word!r}")
        kwargs[key] = text
        with suppress(ValueError, SyntaxError):
            kwargs[key] = ast.literal_eval(text.capitalize() if text.isalpha() else text)
    return kwargs


def configure_suite(
    env_id: str, env_kwargs: Sequence[str] = (), info_goal: bool = True, grid_features: bool = True
) -> type[Suite]:
    """Returns the suite's class with the flags that decide how its environments are made."""
    cls = suite_class(env_id)
    if env_kwargs and getattr(cls, "make_env", None) is not GymSuite.make_env:
        raise Stop(f"--env-kwargs needs Gymnasium ids, but {env_id} makes its environments itself")
    options = {"env_kwargs": cls.env_kwargs | parse_env_kwargs(env_kwargs), "uses_info_goal": info_goal}
    return type(cls.__name__, (cls,), options | {"uses_grid_features": grid_features})


def load_suite(
    env_id: str, split: str = "train", raw: bool = False, tasks: Sequence[str] = (), **options: Any
) -> Suite:
    """`options` are those of `configure_suite`."""
    cls = configure_suite(env_id, **options)
    chosen = tuple(tasks) or cls.tasks_of(split)
    if not chosen:
        raise Stop(f"{env_id} has no {split} tasks")
    if repeated := [task for task in chosen if chosen.count(task) > 1]:
        raise Stop(f"the task {repeated[0]} is listed twice")
    return cls.with_tasks(chosen)(split, raw)


for task in meta_world.ALL_TASKS:
    gym.register(f"cenra/{task}-sparse-v0", "cenra_envs.meta_world:MetaWorldEnv", kwargs={"task": task})
    gym.register(f"cenra/{task}-dense-v0", "cenra_envs.meta_world:DenseMetaWorldEnv", kwargs={"task": task})
for task in maze.LAYOUTS:
    gym.register(f"cenra/{task}-v0", "cenra_envs.maze:MazeEnv", kwargs={"task": task})
for task in pickup.PLACES:
    gym.register(f"cenra/pickup-{task}-v0", "cenra_envs.pickup:PickupEnv", kwargs={"task": task})
for task in car.ROUTES:
    gym.register(f"cenra/car-{task}-v0", "cenra_envs.car:CarEnv", kwargs={"task": task})
    gym.register(f"cenra/safety-car-{task}-v0", "cenra_envs.car:CarEnv", kwargs={"task": task, "original": True})
