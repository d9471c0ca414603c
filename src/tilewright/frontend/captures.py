"""The globals and closure values that a kernel is made from, so that rebinding one compiles it again.

Changes inside an object, such as to a list's items or a module's attributes, are not seen.
"""

from __future__ import annotations

import ast
import dis
import sysconfig
from collections.abc import Callable, Iterator
from functools import partial
from operator import call, is_not
from types import CellType, CodeType, FunctionType

from tilewright.errors import CompileError
from tilewright.frontend.functions import Macro
from tilewright.frontend.rewriter import stored_names
from tilewright.frontend.source import parse, postpones_annotations

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


class Captures:
    def __init__(self, function: FunctionType) -> None:
        self._readers: list[Callable[[], object]] = []
        self._values: list[object] = []
        pending = [function]
        for current in pending:
            for read in _readers(current, is_decorated=current is function):
                self._readers.append(read)
                self._values.append(value := read())
                helper = getattr(value, "__wrapped__", None) if isinstance(value, Macro) else value
                if isinstance(helper, FunctionType) and helper not in pending and not _is_library_code(helper):
                    pending.append(helper)

    def have_changed(self) -> bool:
        return any(map(is_not, map(call, self._readers), self._values))


def _is_library_code(function: FunctionType) -> bool:
    return function.__code__.co_filename.startswith(_LIBRARIES) or str(function.__module__).startswith("tilewright.")


def _readers(function: FunctionType, *, is_decorated: bool) -> Iterator[Callable[[], object]]:
    """Names that the function itself assigns are its state, not its inputs."""
    code, uses = function.__code__, dict.fromkeys(_uses(function.__code__))
    if postpones_annotations(code) or (is_decorated and "prim_func" not in code.co_names):
        uses |= {("LOAD_GLOBAL", name): None for name in _in_annotations(code) if name in function.__globals__}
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


def _in_annotations(code: CodeType) -> list[str]:
    """The outside names in a body's declarations and postponed annotations, which Python leaves out of its code."""
    try:
        definition = parse(code)
    except CompileError:
        return []
    nodes = [node for stmt in definition.body for node in ast.walk(stmt)]
    own = {*code.co_varnames, *code.co_cellvars, *code.co_freevars, *stored_names(definition)}
    annotations = (node.annotation for node in nodes if isinstance(node, ast.AnnAssign | ast.arg) and node.annotation)
    names = (node.id for annotation in annotations for node in ast.walk(annotation) if isinstance(node, ast.Name))
    return [name for name in names if name not in own]


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return None
