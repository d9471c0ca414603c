"""The globals and closure values that a kernel is made from, so that rebinding one compiles it again.

Changes inside an object, such as to a list's items or a module's attributes, are not seen.
"""

from __future__ import annotations

import dis
import sysconfig
from collections.abc import Callable, Iterator
from functools import partial
from operator import call, is_not
from types import CellType, CodeType, FunctionType

from tilewright.frontend.functions import Macro

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


class Captures:
    def __init__(self, function: FunctionType) -> None:
        self._readers: list[Callable[[], object]] = []
        self._values: list[object] = []
        pending = [function]
        for current in pending:
            for read in _readers(current):
                self._readers.append(read)
                self._values.append(value := read())
                helper = getattr(value, "__wrapped__", None) if isinstance(value, Macro) else value
                if isinstance(helper, FunctionType) and helper not in pending and not _is_library_code(helper):
                    pending.append(helper)

    def have_changed(self) -> bool:
        return any(map(is_not, map(call, self._readers), self._values))


def _is_library_code(function: FunctionType) -> bool:
    return function.__code__.co_filename.startswith(_LIBRARIES) or str(function.__module__).startswith("tilewright.")


def _readers(function: FunctionType) -> Iterator[Callable[[], object]]:
    """Names that the function itself assigns are its state, not its inputs."""
    code, uses = function.__code__, dict.fromkeys(_uses(function.__code__))
    for operation, name in uses:
        if operation == "LOAD_GLOBAL" and ("STORE_GLOBAL", name) not in uses:
            yield partial(function.__globals__.get, name)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        if ("STORE_DEREF", name) not in uses:
            yield partial(_contents, cell)


def _uses(code: CodeType) -> Iterator[tuple[str, str]]:
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "STORE_GLOBAL", "STORE_DEREF"):
            yield instruction.opname, instruction.argval
        elif isinstance(instruction.argval, CodeType):
            yield from _uses(instruction.argval)


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return None
