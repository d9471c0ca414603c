"""Says where in the user's source a trace has got to, from Python's own frames."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from types import CodeType, FrameType, TracebackType

import numpy as np

from tilewright.errors import Location

_PACKAGE = Path(__file__).parent.parent
_INTERNAL = (
    *(str(_PACKAGE / part) for part in ("frontend", "language", "ir", "ops/score_mod.py", "ops/stand_ins.py")),
    str(Path(np.__file__).parent) + os.sep,
    "<string>",
    "<frozen ",
)
_STANDARD_LIBRARY = str(Path(os.__file__).parent) + os.sep

_Positions = list[tuple[int | None, int | None, int | None, int | None]]


class Locator:
    """Only the calls made from `root` count."""

    def __init__(self, root: FrameType) -> None:
        self._root = root
        self._known: dict[int, tuple[CodeType, _Positions]] = {}
        """By identity: to hash a function's code, or to ask a frame for its line, takes as long as the function is."""

    def here(self) -> Location | None:
        sites: list[tuple[CodeType, int]] = []
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame is not self._root:
            sites.append((frame.f_code, frame.f_lasti))
            frame = frame.f_back
        return self._chain(reversed(sites))

    def raised_at(self, traceback: TracebackType | None) -> Location | None:
        sites = []
        while traceback is not None:
            sites.append((traceback.tb_frame.f_code, traceback.tb_lasti))
            traceback = traceback.tb_next
        return self._chain({(id(code), offset): (code, offset) for code, offset in sites}.values())  # Recursion: once.

    def _chain(self, sites: Iterable[tuple[CodeType, int]]) -> Location | None:
        """The calls through the user's code, given each frame's code and instruction, outermost first."""
        location = None
        for code, offset in sites:
            if id(code) not in self._known:
                self._known[id(code)] = code, list(code.co_positions()) if _is_the_users(code.co_filename) else []
            if not (positions := self._known[id(code)][1]):
                continue
            line, last_line, start, end = positions[offset // 2]
            name = code.co_name
            if location and name.startswith("<") and location.file == code.co_filename and location.line == line:
                name, location = location.function, location.caller
            end = end if last_line == line else None
            location = Location(code.co_filename, line or code.co_firstlineno, name, start, end, location)
        return location


def _is_the_users(file: str) -> bool:
    return not file.startswith(_INTERNAL) and (not file.startswith(_STANDARD_LIBRARY) or "-packages" in file)
