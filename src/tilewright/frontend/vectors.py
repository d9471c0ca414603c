"""Vector values, such as a `float16x2`. The IR has none: each operation is spelled out lane by lane.

A vector of up to 64 bits is one integer, with its first lane lowest, so it can be stored, chosen and shuffled as one.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from tilewright.errors import CompileError
from tilewright.frontend.buffers import Slice
from tilewright.frontend.dtypes import LANE_COUNTS, WORD_BITS, dtype
from tilewright.frontend.dtypes import dtype as _dtype
from tilewright.frontend.packed import cast, from_code, to_code, unsigned
from tilewright.frontend.values import PackedVector, Value, as_value, convert, describe, is_scalar
from tilewright.ir import build


def _operator(function: Callable[[Any, Any], Any], *, reflected: bool = False) -> Callable[[WideVector, Any], Any]:
    return lambda self, other: on_each_lane(function, *((other, self) if reflected else (self, other)))


class WideVector:
    """A vector that no integer holds."""

    __array_ufunc__ = None
    scalar_remedy = "Take one lane with T.extract_lane, or assign the vector to a slice."

    def __init__(self, lanes: Sequence[Value], kind: dtype) -> None:
        self.lanes, self.dtype = lanes, kind

    def __repr__(self) -> str:
        return f"a {self.dtype}"

    def __getitem__(self, lane: int) -> Value:
        return self.lanes[lane]

    def astype(self, dtype: object, span: object = None) -> Any:
        return _dtype(dtype)(self)

    __add__, __radd__ = _operator(operator.add), _operator(operator.add, reflected=True)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, reflected=True)
    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul, reflected=True)
    __truediv__, __rtruediv__ = _operator(operator.truediv), _operator(operator.truediv, reflected=True)

    def __eq__(self, other: object) -> bool:
        raise CompileError(f"{self!r} is {len(self.lanes)} values, and one is needed here", self.scalar_remedy)

    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        return self != 0


Vector = PackedVector | WideVector


def vector_type(thing: object) -> dtype | None:
    """The type of a vector, or of a slice that can stand for one."""
    if isinstance(thing, Slice):
        count = thing.vector_length
        return thing.dtype.with_lanes(count) if count in LANE_COUNTS and not thing.dtype.is_vector else None
    return thing.dtype if isinstance(thing, WideVector) or (isinstance(thing, Value) and thing.is_vector) else None


def lanes_of(thing: object, count: int) -> Sequence[object]:
    """The lanes of a vector or the elements of a slice. A scalar stands for each."""
    if (kind := vector_type(thing)) is None:
        return [thing if is_scalar(thing) else as_value(thing)] * count
    if kind.lanes != count:
        raise CompileError(f"{count} values are needed here, and {describe(thing)} has {kind.lanes}")
    if isinstance(thing, Value):
        return _split(Value(thing.expr), kind.with_lanes(1), count)
    assert isinstance(thing, Slice | WideVector)
    return thing.elements() if isinstance(thing, Slice) else thing.lanes


def _split(word: Value, lane: dtype, count: int) -> list[Value]:
    return [from_code(word >> lane.bits * n if n else word, lane) for n in range(count)]


def _joined(lanes: Sequence[object], lane: dtype) -> Value:
    codes = (convert(to_code(value, lane), unsigned(lane.bits * len(lanes))) for value in lanes)
    return reduce(operator.or_, (Value((code << lane.bits * n).expr) if n else code for n, code in enumerate(codes)))


def vector(lanes: Sequence[object], lane: dtype) -> Vector:
    """A vector of these scalars, converted to one type."""
    kind = lane.with_lanes(len(lanes))
    if kind.width > WORD_BITS:
        return WideVector([Value(cast(value, lane).expr) for value in lanes], kind)
    return PackedVector(_joined(lanes, lane).expr, kind)


def on_each_lane(function: Callable[..., Any], *operands: object) -> Vector:
    """The result has the type of the first vector among the operands."""
    kind = next(filter(None, map(vector_type, operands)), None)
    if kind is None:
        raise CompileError("this takes vectors, such as a float16x2", "Make one as in T.float16x2(a, b).")
    columns = zip(*(lanes_of(operand, kind.lanes) for operand in operands), strict=True)
    return vector([function(*column) for column in columns], kind.with_lanes(1))


def construct(kind: dtype, values: Sequence[object]) -> Value | WideVector:
    """What calling a dtype gives."""
    if len(values) not in (1, kind.lanes):
        alternative = f" or {kind.lanes}" * kind.is_vector
        raise CompileError(f"T.{kind} takes 1 value{alternative}, not {len(values)}", "T.dynamic makes a size.")
    if not kind.is_vector:
        return cast(values[0], kind)
    if isinstance(given := values[0], Value) and given.dtype == kind and len(values) == 1:
        return PackedVector(given.expr, kind)
    return vector(lanes_of(given, kind.lanes) if len(values) == 1 else values, kind.with_lanes(1))


def reinterpreted(value: object, kind: dtype) -> Value | WideVector:
    """The same bits as another type."""
    own = vector_type(value) or as_value(value).dtype
    if own.width != kind.width or ((own == "bool") != (kind == "bool")):
        raise CompileError(f"T.reinterpret needs numeric types of one width, not {own} and {kind}")
    if kind.width <= WORD_BITS:
        word = (
            _joined(lanes_of(value, own.lanes), own.with_lanes(1)) if isinstance(value, Slice | WideVector) else value
        )
        bits = build.reinterpret((word if isinstance(word, Value) else as_value(word)).expr, kind.storage)
        return PackedVector(bits, kind) if kind.is_vector else Value(bits)
    lanes, old, new = lanes_of(value, own.lanes), own.with_lanes(1), kind.with_lanes(1)
    each = max(old.bits, new.bits) // old.bits
    words = (_joined(lanes[first : first + each], old) for first in range(0, own.lanes, each))
    return WideVector([part for word in words for part in _split(word, new, each * old.bits // new.bits)], kind)
