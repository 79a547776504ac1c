"""Compiled programs on disk, shared by all runs. An entry that cannot be read, verified or written is a miss."""

import fcntl
import hashlib
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import platformdirs

MAX_ENTRIES = 256  # the most recently used, of about 4 MB each
CHECKSUM_SIZE = hashlib.sha256().digest_size


def get_cache_directory() -> Path:
    return platformdirs.user_cache_path("cenra")


def read_entry(path: Path) -> bytes | None:
    try:
        content = path.read_bytes()
    except OSError:
        return None
    with suppress(OSError):
        os.utime(path)
    package = content[CHECKSUM_SIZE:]
    return package if hashlib.sha256(package).digest() == content[:CHECKSUM_SIZE] else None


def write_entry(path: Path, package: bytes) -> None:
    """The write need not be atomic, since a partial entry fails its checksum."""
    with suppress(OSError):
        path.unlink(missing_ok=True)
        path.write_bytes(hashlib.sha256(package).digest() + package)
        for old_path in sorted(path.parent.glob(f"*{path.suffix}"), key=os.path.getmtime)[:-MAX_ENTRIES]:
            old_path.unlink()
            old_path.with_suffix(".lock").unlink(missing_ok=True)


@contextmanager
def lock_entry(path: Path) -> Iterator[None]:
    """Lets one of a sweep's runs compile a program while the others wait for it, if the directory is writable."""
    with ExitStack() as stack:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            fcntl.lockf(stack.enter_context(path.with_suffix(".lock").open("w")), fcntl.LOCK_EX)
        yield
