"""The manifest: a digest of each shipped function that a step may call. `python tools/manifest.py` regenerates it."""

import ast
import functools
import linecache
from collections.abc import Iterator
from pathlib import Path
from types import CodeType

from cenra_utils.run.identity import code_digest

MANIFEST_PATH = Path(__file__).with_name("manifest.txt")
# Code objects compare by value. They stay here, so that editing a file does not affect a run that has started.
SHIPPED_CODE: set[CodeType] = set()


@functools.cache
def read_manifest() -> frozenset[str]:
    return frozenset(line.split()[0] for line in MANIFEST_PATH.read_text().splitlines() if not line.startswith("#"))


def digest_functions(source: str) -> Iterator[tuple[str, int, str]]:
    """Yields each function's name, first line and digest. Comments, docstrings and layout do not count."""
    nodes = list(ast.walk(ast.parse(source)))
    for node in nodes:
        if isinstance(node, ast.FunctionDef) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
    for node in nodes:
        if isinstance(node, ast.FunctionDef):
            first_line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            yield node.name, first_line, code_digest(ast.unparse(node))
        elif isinstance(node, ast.Lambda | ast.GeneratorExp):
            yield type(node).__name__, node.lineno, code_digest(ast.unparse(node))


def walk_code(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from walk_code(constant)


@functools.cache
def find_shipped_code(source: str) -> list[CodeType]:
    """Compiles `source`, without running it, and returns the code of its functions that are in the manifest."""
    try:
        module_code = compile(source, "<source>", "exec", dont_inherit=True)
    except SyntaxError:  # a notebook's magic command, or a file in the middle of an edit
        return []
    shipped_lines: set[int] = set()
    edited_lines: set[int] = set()
    for _, first_line, digest in digest_functions(source):
        (shipped_lines if digest in read_manifest() else edited_lines).add(first_line)
    shipped_lines -= edited_lines
    return [code for code in walk_code(module_code) if code.co_firstlineno in shipped_lines]


def is_shipped(code: CodeType) -> bool:
    """Whether the live `code` equals what a function in the manifest compiles to, in whichever file it is defined."""
    if code not in SHIPPED_CODE:
        linecache.checkcache(code.co_filename)
        SHIPPED_CODE.update(find_shipped_code("".join(linecache.getlines(code.co_filename))))
    return code in SHIPPED_CODE
