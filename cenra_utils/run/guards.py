"""Detects a change in the Python state that a traced step has read."""

import enum
import functools
import gc
import operator
import types
from collections.abc import Callable, Collection, Iterable
from typing import Any

from cenra_utils.run.manifest import is_shipped
from cenra_utils.run.monitor import CalledFunction, is_library
from cenra_utils.run.tracing import NotReplayableError

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

CONSTANT_TYPES = (
    *(types.NoneType, types.EllipsisType, int, float, str, bytes, slice, range, enum.Enum, np.generic, gym.Space),
    *(torch.dtype, torch.device, torch.memory_format),
)
WRAPPER_TYPES = (types.CellType, types.MethodType, functools.partial, property, staticmethod, classmethod)
IMMUTABLE_TYPE_FLAG = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE


def get_names(functions: Iterable[CalledFunction]) -> set[str]:
    """Every name under which `functions` can have read an attribute or a global."""
    names: set[str] = set()
    for function in functions:
        names.update(function.code.co_names)
        names.update(constant for constant in function.code.co_consts if isinstance(constant, str))
    return names


def is_python_instance(value: Any) -> bool:
    """Whether `value` has its state in `__dict__`, and none in a base class that is written in C."""
    constructors = [vars(cls).get("__new__") for cls in type(value).__mro__[:-1]]
    return hasattr(value, "__dict__") and not any(isinstance(new, types.BuiltinFunctionType) for new in constructors)


def is_stateless(value: Any) -> bool:
    if isinstance(value, types.BuiltinFunctionType):
        return (value.__module__ or "").partition(".")[0] in ("math", "torch")
    return hasattr(value, "cache_info") and is_shipped(value.__wrapped__.__code__)


class Guard:
    """A snapshot of all that `step` reaches through the names in the code of `functions`, which it has called.

    It fails closed: for an object whose whole state it cannot see, it raises NotReplayableError.
    """

    def __init__(self, step: Callable[..., Any], functions: Collection[CalledFunction]) -> None:
        self.called_code = {function.code for function in functions}
        self.names = get_names(functions)
        self.shipped_names = get_names(function for function in functions if function.is_shipped)
        self.visited: dict[int, Any] = {}
        self.tensors: list[Tensor] = []
        self.containers: list[Any] = []  # all of whose references are compared
        self.instances: list[Any] = []  # whose class and number of attributes are compared
        self.entries: dict[tuple[int, str], dict[str, Any]] = {}  # a namespace, by its id and a name to compare in it
        self.visit(step, "the step")
        for function in functions:
            if function.is_shipped:
                self.visit_entries(self.watch_entries(function.globals, function.code.co_names))
            elif function.globals["__name__"].startswith(("torch.nn.", "torch.optim.")):  # for their global hooks
                entries = self.watch_entries(function.globals, function.code.co_names)
                self.containers += [value for value in entries.values() if isinstance(value, dict)]
        self.namespaces = list(self.entries.values())
        self.keys = [name for _, name in self.entries]
        self.snapshot = self.take_snapshot()

    def take_snapshot(self) -> list[Any]:
        """Runs in each call of the step, so it loops only in C."""
        return [
            *map(dict.get, self.namespaces, self.keys),  # noqa: B912
            *map(type, self.instances),
            *map(len, map(vars, self.instances)),  # small integers are singletons
            *gc.get_referents(*self.containers),
        ]

    def is_unchanged(self) -> bool:
        snapshot = self.take_snapshot()
        return len(snapshot) == len(self.snapshot) and all(map(operator.is_, snapshot, self.snapshot))  # noqa: B912

    def watch_entries(self, namespace: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
        entries = {name: namespace[name] for name in namespace.keys() & names}
        for name in entries:
            self.entries[id(namespace), name] = namespace
        return entries

    def visit_entries(self, entries: dict[str, Any]) -> None:
        for name in sorted(entries):
            self.visit(entries[name], name)

    def visit(self, value: Any, name: str) -> None:
        if isinstance(value, CONSTANT_TYPES) or id(value) in self.visited:
            return
        self.visited[id(value)] = value
        children: Iterable[Any] = ()
        match value:
            case Tensor():
                self.tensors.append(value)
                children = [type(value)]
            case dict() | list() | tuple() | set() | frozenset():
                self.containers.append(value)
                children = [type(value), *(value.values() if isinstance(value, dict) else value)]
            case _ if isinstance(value, WRAPPER_TYPES):
                self.containers.append(value)
                children = gc.get_referents(value)
            case types.FunctionType():
                if value.__code__ in self.called_code:
                    self.containers.append(value)
                    self.visit_entries(dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)))
                    children = [value.__defaults__, value.__kwdefaults__]
            case types.ModuleType():
                entries = self.watch_entries(vars(value), self.shipped_names)
                if is_library(vars(value)):
                    entries = {key: entry for key, entry in entries.items() if isinstance(entry, types.ModuleType)}
                self.visit_entries(entries)
            case type():
                self.visit_class(value)
            case _ if is_python_instance(value):
                self.instances.append(value)
                self.visit_entries(self.watch_entries(vars(value), self.names))
                children = [type(value)]
            case _ if not is_stateless(value):
                raise NotReplayableError(f"changes in {name} (of type {type(value).__name__}) cannot be detected")
        for child in children:
            self.visit(child, name)

    def visit_class(self, cls: type) -> None:
        if not cls.__flags__ & IMMUTABLE_TYPE_FLAG:
            self.containers += gc.get_referents(vars(cls))  # the dictionary behind the read-only view
            if not cls.__module__.startswith("torch.") and not issubclass(cls, (Tensor, tuple)):
                names = {name for name in self.names if not name.startswith("__")}
                self.visit_entries({name: vars(cls)[name] for name in vars(cls).keys() & names})
            self.visit(cls.__bases__, cls.__name__)
