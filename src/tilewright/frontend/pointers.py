"""Pointers. One is a buffer and a logical position, which holds in any layout, and is never a number."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn

from tilewright.analysis.simplify import simplify
from tilewright.errors import CompileError
from tilewright.frontend.buffers import Element, Slice, WholeBuffer
from tilewright.frontend.tracer import tracer
from tilewright.frontend.values import describe
from tilewright.ir import build
from tilewright.ir.expressions import Expr, static_value

_ACCESS_TYPES = ("r", "w", "rw", "wr", 1, 2, 3)


class Pointer:
    scalar_remedy = "Pass a pointer straight to the operation that takes it, and do arithmetic in its subscript."

    def __init__(self, whole: WholeBuffer, indices: Sequence[Expr]) -> None:
        self.whole, self.indices = whole, tracer().freeze(*indices)

    def __repr__(self) -> str:
        return f"a pointer into {self.whole.name}"

    def __add__(self, other: object) -> NoReturn:
        raise CompileError(f"{self!r} is not a number", self.scalar_remedy)

    __radd__ = __sub__ = __and__ = __mod__ = __add__

    def element(self, count: build.Index = 0, *, aligned_run: int = 1) -> Element:
        """The element that is `count` further on in row-major order. A position outside the buffer stays outside.

        `aligned_run` promises that both lie in one aligned run of that many elements, as in a wide access.
        """
        shape, count = self.whole.box.shape, build.index(count)
        if count is build.ZERO:
            return Element(self.whole, self.indices)
        if not shape:
            raise CompileError(f"`{self.whole.name}` is one scalar, and nothing follows it")
        row = static_value(shape[-1])
        if aligned_run > 1 and row is not None and row % aligned_run == 0:
            return Element(self.whole, (*self.indices[:-1], build.add(self.indices[-1], count)))
        return Element(self.whole, _carried(self.indices, shape, count))

    def advanced(self, count: build.Index) -> Pointer:
        return Pointer(self.whole, self.element(count).place().origin)


def _carried(indices: Sequence[Expr], shape: Sequence[Expr], count: Expr) -> tuple[Expr, ...]:
    """Add to the last index, and carry into the others."""
    facts, last, size = tracer().annotations.facts, indices[-1], shape[-1]
    total = build.add(last, count)
    if len(indices) == 1:
        return (total,)
    inside = simplify(build.all_of([build.at_most(0, last), build.less(last, size)]), facts)
    carry, rest = (simplify(divide(total, size), facts) for divide in (build.floordiv, build.floormod))
    return *_carried(indices[:-1], shape[:-1], carry), build.select(inside, rest, last)


def as_pointer(operation: str, operand: object) -> Pointer:
    """A pointer as it is, or one to the first element of a point, a slice or a buffer."""
    match operand:
        case Pointer():
            return operand
        case Element():
            return Pointer(operand.whole, operand.place().origin)
        case WholeBuffer() | Slice():
            return Pointer(operand.whole, operand.box.origin)
    raise CompileError(
        f"{operation} takes a place in a buffer, not {describe(operand)}",
        'Give `x[i, j]`, a slice, or `T.access_ptr(x[i, j], "r")`.',
    )


def check_access_type(operation: str, access_type: object) -> None:
    if not isinstance(access_type, str | int) or access_type not in _ACCESS_TYPES:
        raise CompileError(f'{operation}: the access is "r", "w" or "rw" (or 1, 2 or 3), not {describe(access_type)}')
