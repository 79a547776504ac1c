import os
from pathlib import Path

from cenra_utils.run import program_cache

import pytest

PACKAGE = bytes(range(256)) * 64


@pytest.mark.parametrize(
    "damage",
    [lambda x: x[:4096] + bytes(4096) + x[8192:], lambda x: x[:-1], lambda x: b"", lambda x: bytes(len(x))],
    ids=["zeroed-block", "truncated", "empty", "all-zeros"],
)
def test_damaged_entry_is_a_miss_until_it_is_rewritten(damage):
    path = Path("a.program")
    program_cache.write_entry(path, PACKAGE)
    path.write_bytes(damage(path.read_bytes()))
    assert program_cache.read_entry(path) is None
    program_cache.write_entry(path, PACKAGE)
    assert program_cache.read_entry(path) == PACKAGE


def test_unwritable_directory_raises_no_error():
    Path("file").touch()  # permissions would not stop root
    path = Path("file/cenra/a.program")
    with program_cache.lock_entry(path):
        program_cache.write_entry(path, PACKAGE)
    assert program_cache.read_entry(path) is None


def test_least_recently_used_entry_is_evicted(monkeypatch):
    monkeypatch.setattr(program_cache, "MAX_ENTRIES", 2)
    for modified_time, name in enumerate(["a.program", "b.program"]):
        program_cache.write_entry(Path(name), PACKAGE)
        os.utime(name, (modified_time, modified_time))
    program_cache.read_entry(Path("a.program"))
    program_cache.write_entry(Path("c.program"), PACKAGE)
    assert sorted(os.listdir()) == ["a.program", "c.program"]
