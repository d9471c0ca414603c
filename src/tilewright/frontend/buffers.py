"""Buffers as the user holds them, and what subscripting them gives: elements and slices."""

from __future__ import annotations

from numbers import Integral
from typing import NoReturn

from tilewright.errors import CompileError
from tilewright.frontend.dtypes import dtype
from tilewright.frontend.tracer import tracer
from tilewright.frontend.values import Value, as_index, convert, describe
from tilewright.ir import build
from tilewright.ir.affine import Affine
from tilewright.ir.dtypes import INT32, INT64
from tilewright.ir.expressions import Buffer, Const, Expr, Load, static_value
from tilewright.ir.printer import format_shape
from tilewright.ir.statements import Copy, Region, Store

_MAX_VECTOR_MOVE = 256


class Element(Value):
    """`buffer[i, j]`: a value, and also a place, for `T.copy` and `T.Ref`."""

    def __init__(self, buffer: Buffer, indices: tuple[Expr, ...]) -> None:
        super().__init__(Load(buffer, indices))
        self.buffer, self.indices = buffer, indices

    def store(self, value: object) -> None:
        tracer().emit(Store(self.buffer, self.indices, convert(value, self.buffer.dtype).expr))


class Variable(Element):
    """An element that assignment to its name stores to: a `T.alloc_var`, or a macro's `T.Ref` parameter."""

    is_named = False


class _Array:
    """What whole buffers and slices share: a region, and no arithmetic."""

    __array_ufunc__ = None
    scalar_remedy = "There is no array arithmetic: work on elements, inside `for i, j in T.Parallel(...)`."

    def __init__(self, region: Region) -> None:
        self.region = region

    @property
    def name(self) -> str:
        return self.region.buffer.name

    @property
    def dtype(self) -> dtype:
        return dtype(self.region.buffer.dtype)

    @property
    def shape(self) -> tuple[int | Value, ...]:
        return tuple(map(size_value, self.region.extents))

    def _refuse_arithmetic(self, *_: object) -> NoReturn:
        raise CompileError(f"{self!r} is not a scalar", self.scalar_remedy)

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse_arithmetic
    __neg__ = __lt__ = __gt__ = __le__ = __ge__ = __matmul__ = __iter__ = _refuse_arithmetic


class Slice(_Array):
    """`buffer[i, a:b]`: an operand for tile operations."""

    def __repr__(self) -> str:
        return f"a {format_shape(self.region.shape)} slice of {self.name}"

    def assign(self, source: object) -> None:
        if not isinstance(source, Slice):
            raise CompileError(f"cannot assign {describe(source)} to a slice", "Use T.fill for a scalar, or T.copy.")
        reads, writes = source.region, self.region
        if len(writes.shape) != 1 or reads.shape != writes.shape:
            raise CompileError(f"cannot assign {source!r} to {self!r}", "Use equal slices of one axis, or T.copy.")
        if not tracer().inside("parallel"):
            return tracer().emit(Copy(reads, writes))
        length = static_value(writes.shape[0])
        if length is None or length > _MAX_VECTOR_MOVE:
            raise CompileError(f"inside T.Parallel a moved slice needs a constant length of at most {_MAX_VECTOR_MOVE}")
        positions = [(build.index(position),) for position in range(length)]
        values = tracer().freeze(*(Load(reads.buffer, reads.indices(position)) for position in positions))
        for position, value in zip(positions, values, strict=True):
            Element(writes.buffer, writes.indices(position)).store(Value(value))
        return None


class WholeBuffer(_Array):
    """A tensor parameter or a tile."""

    def __init__(self, buffer: Buffer) -> None:
        super().__init__(Region.whole(buffer))
        self.buffer = buffer

    def __repr__(self) -> str:
        return f"the {format_shape(self.buffer.shape)} {'tile' if self.buffer.is_tile else 'tensor'} {self.name}"

    def __getitem__(self, subscript: object) -> Element | Slice:
        parts = subscript if isinstance(subscript, tuple | list) else (subscript,)
        if len(parts) != len(self.buffer.shape) or any(part is Ellipsis for part in parts):
            raise CompileError(
                f"{self.name} has {len(self.buffer.shape)} axes, and the subscript does not name each of them",
                "Give one index or slice per axis.",
            )
        axes = tuple(axis for axis, part in enumerate(parts) if isinstance(part, slice))
        if not axes:
            return Element(self.buffer, tuple(self._element_index(part, axis) for axis, part in enumerate(parts)))
        starts = [part.start if isinstance(part, slice) else part for part in parts]
        origin = [self._position(0 if start is None else start, axis) for axis, start in enumerate(starts)]
        shape = [self._extent(parts[axis], origin[axis], axis) for axis in axes]
        frozen = tracer().freeze(*origin, *shape)
        return Slice(Region(self.buffer, frozen[: len(origin)], axes, frozen[len(origin) :]))

    def __setitem__(self, subscript: object, value: object) -> None:
        place = self[subscript]
        if isinstance(place, Element):
            place.store(value)
        else:
            place.assign(value)

    def _position(self, part: object, axis: int) -> Expr:
        position = as_index(part, f"an index into {self.name}")
        from_end = isinstance(part, Integral) and int(part) < 0
        return build.add(self.buffer.shape[axis], position) if from_end else position

    def _element_index(self, part: object, axis: int) -> Expr:
        position, size = self._position(part, axis), self.buffer.shape[axis]
        if self.buffer.is_tile and isinstance(position, Const) and isinstance(size, Const):
            if not 0 <= position.value < size.value:
                raise CompileError(f"index {part} is outside axis {axis} of {self!r}")
        return position

    def _extent(self, part: slice, start: Expr, axis: int) -> Expr:
        if part.step is not None:
            raise CompileError("a slice cannot have a step", "Index the elements inside T.Parallel.")
        stop = self.buffer.shape[axis] if part.stop is None else self._position(part.stop, axis)
        extent = (Affine.of(stop) - Affine.of(start)).expr
        if isinstance(extent, Const) and extent.value < 0:
            raise CompileError(f"this slice of {self.name} ends before it starts")
        return extent


def size_value(size: Expr) -> int | Value:
    """A buffer's extent as the user sees it."""
    if isinstance(size, Const):
        return int(size.value)
    narrow = all(var.limits and var.limits[1] <= INT32.limits[1] for var in size.variables)
    return Value.index(size, INT32 if narrow else INT64)
