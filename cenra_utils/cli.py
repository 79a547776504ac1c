"""Commands: tyro reads the flags, pydantic validates them, and an invalid value is refused in one line."""

import ast
import copy
import dataclasses
import functools
import inspect
import itertools
import os
import re
import sys
import types
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import MISSING
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

from cenra_envs import Stop

import pydantic
import tyro
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

VALIDATION = pydantic.ConfigDict(allow_inf_nan=False, str_strip_whitespace=True, arbitrary_types_allowed=True)
BOOLEANS = (bool, bool | None)
SCALAR_RULES = ConstructorRegistry()


@SCALAR_RULES.primitive_rule
def get_scalar_spec(field: PrimitiveTypeInfo) -> PrimitiveConstructorSpec | None:
    """Reads numbers and choices as users write them (3e5, none, Paper), and leaves their validation to pydantic."""
    choices = {str(choice).lower(): choice for choice in get_args(field.type) if field.type_origin is Literal}

    def read_scalar(words: list[str]) -> Any:
        word = words[0].strip()
        with suppress(ValueError, SyntaxError):
            return choices.get(word.lower(), word) if choices else ast.literal_eval(word.capitalize())
        return word

    is_scalar = (
        choices or field.type in (int, float) or (field.type is bool and tyro.conf.FlagConversionOff in field.markers)
    )
    return PrimitiveConstructorSpec(1, "VALUE", read_scalar, lambda _: True, lambda x: [str(x)]) if is_scalar else None


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def format_cli_args(flags: dict[str, Any]) -> list[str]:
    """Returns the command-line words that give these fields their values."""
    words = []
    for name, value in flags.items():
        if isinstance(value, bool):
            words += [format_flag(name if value else f"no_{name}")]
        elif isinstance(value, list | tuple):
            words += [format_flag(name), *map(str, value)]
        elif isinstance(value, dict):  # a nested dataclass
            words += format_cli_args({f"{name}.{key}": inner for key, inner in value.items()})
        else:
            words += [f"{format_flag(name)}={value}"] if str(value).startswith("-") else [format_flag(name), str(value)]
    return words


def normalize_word(hints: dict[str, Any], word: str, next_word: str) -> list[str]:
    """Gives every boolean flag a value, so that --no-cuda, --cuda False and `wandb agent`'s --sizes=[1, 2] parse."""
    flag, _, value = word.partition("=")
    name = flag[2:].replace("-", "_") if flag.startswith("--") else ""
    field_name = name if name in hints else name.removeprefix("no_")
    if hints.get(field_name) in BOOLEANS and not value and next_word.strip().lower() not in ("true", "false", "none"):
        return [format_flag(field_name), str(name == field_name)]
    if get_origin(hints.get(name)) in (list, tuple) and value.startswith(("[", "(")):
        with suppress(ValueError, SyntaxError, TypeError):
            return [flag, *map(str, ast.literal_eval(value))]
    return [f" {word}" if " " in name else word]  # a quoted "--a b" is a value, from which pydantic strips the space


def read_flags(cls: Any, argv: Sequence[str]) -> dict[str, Any]:
    """Returns the fields that `argv` gives. tyro fills a plain copy of `cls`, which resolves no other defaults."""
    hints = get_type_hints(cls, include_extras=True)
    words = [new for pair in itertools.pairwise([*argv, ""]) for new in normalize_word(hints, *pair)]
    hints |= {name: Annotated[hint, tyro.conf.FlagConversionOff] for name, hint in hints.items() if hint in BOOLEANS}
    fields = [(field.name, hints[field.name], copy.copy(field)) for field in dataclasses.fields(cls) if field.init]
    plain_class: type[Any] = dataclasses.make_dataclass("Flags", fields)
    parsed, unknown = tyro.cli(plain_class, args=words, return_unknown_args=True, registry=SCALAR_RULES)
    if unknown:
        raise Stop(f"Unrecognized options: {' '.join(unknown)}")
    named = {found[1].replace("-", "_") for word in words if (found := re.match(r"--([\w-]+)", word))}
    return {name: value for name, value in vars(parsed).items() if name in named or get_default(cls, name) is MISSING}


def get_default(cls: Any, name: str) -> Any:
    """Returns a field's default, or `MISSING` if it is required."""
    field = cls.__dataclass_fields__[name]
    return field.default if field.default_factory is MISSING else field.default_factory()


@functools.cache
def get_validator(cls: type, name: str) -> pydantic.TypeAdapter:
    """Validates a tuple around the value, since pydantic takes no configuration for a bare dataclass."""
    wrapped: Any = types.GenericAlias(tuple, get_type_hints(cls, include_extras=True)[name])
    return pydantic.TypeAdapter(wrapped, config=VALIDATION)


def validate_flags(cls: Any, flags: dict[str, Any]) -> dict[str, Any]:
    """Converts the values to their fields' types, which JSON or a caller may have given more loosely."""
    result = dict(flags)
    for name, value in flags.items():
        try:
            if value is not cls.__dataclass_fields__[name].default:
                [valid] = get_validator(cls, name).validate_python(
                    [os.fspath(value) if isinstance(value, Path) else value]
                )
                result[name] = valid.expanduser() if isinstance(valid, Path) else valid
        except pydantic.ValidationError as error:
            cause = error.errors()[0]["msg"].removeprefix("Input ")
            raise Stop(f"{format_flag(name)} {cause}, not {value!r}") from None
    return result


def parse[T](cls: type[T], argv: Sequence[str] | None = None) -> T:
    """Returns a dataclass from the command line. `--help` shows the defaults that go with the other flags given."""
    words = list(sys.argv[1:] if argv is None else argv)
    if {"-h", "--help"} & {*words}:
        default: Any = tyro.MISSING_NONPROP
        if all(get_default(cls, x.name) is not MISSING for x in dataclasses.fields(cls) if x.init):  # type: ignore[arg-type]
            with suppress(Stop):
                default = parse(cls, [word for word in words if word not in ("-h", "--help")])
        summary = (inspect.getmodule(cls).__doc__ or "").split("\n\n")[0]
        tyro.cli(cls, args=["--help"], default=default, description=summary)
    return cls(**validate_flags(cls, read_flags(cls, words)))


def split_at_dashes(argv: Sequence[str] | None) -> tuple[list[str], list[str]]:
    """Returns a command's own words, and those after `--`, which it passes on."""
    words = list(sys.argv[1:] if argv is None else argv)
    index = words.index("--") if "--" in words else len(words)
    return words[:index], words[index + 1 :]


def command(main: Callable[..., Any]) -> Callable[..., None]:
    """Wraps a command's `main`. Any exception but `Stop` keeps its traceback."""

    @functools.wraps(main)
    def run(*args: Any) -> None:
        try:
            main(*args)
        except Stop as stop:
            raise SystemExit(f"error: {stop}") from None
        except KeyboardInterrupt as interrupt:
            print(str(interrupt) or "interrupted", file=sys.stderr)
            raise SystemExit(130) from None

    return run
