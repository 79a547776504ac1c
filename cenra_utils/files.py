"""Files that are either whole or absent, that carry a format version, and that load without executing code."""

import hashlib
import json
import os
import pickle
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from cenra_envs import Stop
from cenra_utils.migrations import FORMAT, migrate

import torch


def file_name(text: str) -> str:
    return re.sub(r"[^\w.+-]+", "-", text)[:80]


def digest(content: Any) -> str:
    """Of bytes, or of anything that JSON can hold."""
    data = content if isinstance(content, bytes) else json.dumps(content, sort_keys=True).encode()
    return hashlib.sha256(data).hexdigest()[:8]


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Names the file or folder that a full disk, or the like, kept from being written."""
    try:
        yield
    except (OSError, RuntimeError) as error:  # torch.save wraps a failed write in a RuntimeError
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise Stop(f"cannot write {path}: {cause.strerror or cause}") from error


def make_folder(path: Path) -> None:
    if path.is_file():
        raise Stop(f"{path} is a file, not a folder")
    with writing(path):
        path.mkdir(parents=True, exist_ok=True)


@contextmanager
def replacing(path: Path, keep_as: Path | None = None) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is wholly on disk. What stood there moves to `keep_as`."""
    draft = path.with_name(f"{path.name}.tmp")
    try:
        with writing(path):
            with draft.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if keep_as and path.exists():
                path.replace(keep_as)
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


def checked(content: Any, path: Path) -> dict[str, Any]:
    """Returns the content of a CenRA file in today's format."""
    if not isinstance(content, dict) or not isinstance(content.get("format"), int):
        raise Stop(f"{path} is not a CenRA file")
    if content["format"] > FORMAT:
        raise Stop(f"{path} has format {content['format']}, but this release reads up to {FORMAT}; upgrade CenRA")
    try:
        return migrate(content)
    except (LookupError, TypeError, AttributeError) as error:
        raise Stop(f"{path} is not a valid file of format {content['format']} ({error!r})") from error


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_bytes(path, json.dumps({"format": FORMAT, **content}, indent=2, default=str).encode() + b"\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        return checked(json.loads(path.read_bytes()), path)
    except (OSError, ValueError) as error:
        raise Stop(f"cannot read {path}: {error}") from error


def write_tensors(path: Path, content: dict[str, Any], keep_as: Path | None = None) -> None:
    with replacing(path, keep_as) as file:
        torch.save({"format": FORMAT, **content}, file)


def read_tensors(path: Path, advice: str = "") -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load ignores the checksums that torch.save writes
            if archive.testzip():
                raise zipfile.BadZipFile("a checksum is wrong")
        return checked(torch.load(path, map_location="cpu", weights_only=True, mmap=True), path)
    except pickle.UnpicklingError as error:
        raise Stop(f"{path} holds more than tensors and plain data, and was not loaded{advice}") from error
    except FileNotFoundError as error:
        raise Stop(f"there is no {path}") from error
    except (OSError, zipfile.BadZipFile, RuntimeError, ValueError, EOFError) as error:
        raise Stop(f"{path} is damaged ({error}){advice}") from error
