"""The source files of the user's functions as they were imported, whatever has been saved over them since."""

from __future__ import annotations
import __future__

import linecache
import os
import weakref
from collections.abc import Iterator
from types import CodeType, FrameType

from tilewright.config import IMPORTED_AT

_LINES: dict[int, list[str] | None] = {}
"""By a code object's identity, its file's lines. They are None if the file had changed before it was first read."""


def keep_importer(frame: FrameType) -> None:
    """A module that imports the language may define kernels much later, in functions that nothing has decorated."""
    if frame.f_code.co_name == "<module>" and id(frame.f_code) not in _LINES:
        remember(frame.f_code, _read(frame.f_code))


def lines_of(code: CodeType) -> list[str] | None:
    if id(code) not in _LINES:
        lines = _read(code)
        remember(code, None if _changed_since_import(code.co_filename) and not _compiles_to(lines, code) else lines)
    return _LINES[id(code)]


def remember(code: CodeType, lines: list[str] | None) -> None:
    """Keep a file's lines for a function, and for the functions that are nested in it."""
    for inner in _nested(code):
        if id(inner) not in _LINES:
            _LINES[id(inner)] = lines
            weakref.finalize(inner, _LINES.pop, id(inner), None)


def _read(code: CodeType) -> list[str]:
    linecache.checkcache(code.co_filename)
    return linecache.getlines(code.co_filename)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _changed_since_import(file: str) -> bool:
    """A notebook's cell has no file, and never changes."""
    return os.path.isfile(file) and os.stat(file).st_ctime_ns >= IMPORTED_AT


def _compiles_to(lines: list[str], code: CodeType) -> bool:
    flags = code.co_flags & __future__.annotations.compiler_flag
    try:
        return code in _nested(compile("".join(lines), code.co_filename, "exec", flags, dont_inherit=True))
    except (SyntaxError, ValueError):
        return False
