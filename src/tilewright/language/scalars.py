"""Functions of scalars. Those of integers give a Python integer for Python integers, so host code can use them."""

from __future__ import annotations

import builtins
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from operator import index
from typing import Any, SupportsIndex

from tilewright.errors import ArgumentError, CompileError
from tilewright.frontend import values
from tilewright.frontend.dtypes import dtype as Dtype
from tilewright.frontend.dtypes import element_type, is_dtype
from tilewright.frontend.values import StaticInt, Value, as_boolean, as_value, binary, convert, is_scalar
from tilewright.frontend.vectors import lanes_of, reinterpreted
from tilewright.ir import build
from tilewright.ir.dtypes import FLOAT8_E8M0FNU, INT32, UINT32
from tilewright.ir.expressions import Const
from tilewright.ir.operators import Op
from tilewright.language.rounding import converted


def _on_integers(op: Op, in_python: Callable[[int, int], int], doc: str) -> Callable[..., Any]:
    def function(a: Any, b: Any, span: object = None) -> Any:
        if isinstance(span, Value | Real):
            raise CompileError(f"T.{op} takes two operands, not three", "Nest the calls.")
        in_host = isinstance(a, Integral) and isinstance(b, Integral) and (b != 0 or op in (Op.MIN, Op.MAX))
        return StaticInt(in_python(int(a), int(b))) if in_host else binary(op, a, b)

    function.__doc__ = doc
    return function


def _truncated(a: int, b: int) -> int:
    return a // b if (a < 0) == (b < 0) else -(-a // b)


max = _on_integers(Op.MAX, builtins.max, "The greater of two values. A NaN loses to a number, and -0 to +0.")
min = _on_integers(Op.MIN, builtins.min, "The lesser of two values. A NaN loses to a number, and +0 to -0.")
floordiv = _on_integers(Op.FLOORDIV, operator.floordiv, "The quotient, rounded towards minus infinity.")
floormod = _on_integers(Op.FLOORMOD, operator.mod, "The remainder, with the divisor's sign.")
truncdiv = _on_integers(Op.TRUNCDIV, _truncated, "The quotient, rounded towards zero.")
truncmod = _on_integers(Op.TRUNCMOD, lambda a, b: a - b * _truncated(a, b), "The remainder, with the dividend's sign.")


def ceildiv(lhs: Any, rhs: Any, span: object = None) -> Any:
    """The quotient, rounded towards plus infinity, whatever the signs."""
    if not isinstance(lhs, Value) and not isinstance(rhs, Value):
        if not (isinstance(lhs, Integral) and isinstance(rhs, Integral)) or rhs == 0:
            raise CompileError(f"T.ceildiv takes integers and a divisor that is not zero; got {lhs!r} and {rhs!r}")
        return StaticInt(-(-int(lhs) // int(rhs)))
    dividend, divisor = as_value(lhs), as_value(rhs)
    if dividend.is_index and divisor.is_index and isinstance(divisor.wide, Const) and divisor.wide.value > 0:
        return (dividend + (divisor - 1)) // divisor
    quotient = floordiv(lhs, rhs)
    return quotient + if_then_else(floormod(lhs, rhs) != 0, quotient.dtype(1), quotient.dtype(0))


def align_up(x: Any, y: Any) -> Any:
    """The least multiple of y that is not below x."""
    return ceildiv(x, y) * y


def clamp(dst: object, min_val: object, max_val: object) -> Any:
    """`min(max(dst, min_val), max_val)`."""
    return min(max(dst, min_val), max_val)


def clamp_symmetric(x: object, limit: object) -> Any:
    """`T.clamp(x, -limit, limit)`."""
    return clamp(x, -as_value(limit), limit)


def if_then_else(cond: object, t: object, f: object, span: object = None) -> Value:
    """`t` where the boolean `cond` holds and `f` elsewhere, in their common type."""
    return values.select(as_boolean(cond, "T.if_then_else's condition"), t, f)


def infinity(dtype: object, span: object = None) -> Value:
    """Plus infinity. Of the 8-bit floats, only float8_e5m2 has one."""
    if not element_type(dtype).has_infinity:
        raise CompileError(f"{dtype} has no infinity", "Use T.max_value.")
    return convert(math.inf, element_type(dtype))


_FOUR_BIT_LIMITS = {"int4": (-8, 7), "uint4": (0, 15), "float4_e2m1fn": (-6, 6)}


def _finite_limit(dtype: object, end: int) -> Value:
    if limits := _FOUR_BIT_LIMITS.get(Dtype(dtype)):
        return as_value(Dtype(dtype)(limits[end]))
    kind = element_type(dtype)
    return convert((-kind.format.largest, kind.format.largest)[end] if kind.format else kind.limits[end], kind)


def max_value(dtype: object, span: object = None) -> Value:
    """The highest finite value of a type."""
    return _finite_limit(dtype, 1)


def min_value(dtype: object, span: object = None) -> Value:
    """The lowest finite value of a type."""
    return convert(0, FLOAT8_E8M0FNU) if Dtype(dtype) == "float8_e8m0fnu" else _finite_limit(dtype, 0)


def cast(
    value: object, dtype: object, round: str = "", sat: bool = True, rbits: object = None, span: object = None
) -> Any:
    """Convert by value. A float narrows to the nearest even; to an integer it truncates and saturates.

    `round` may choose another way: "rn", "rz", "ru" or "rd".
    """
    kind = Dtype(dtype)
    if round == "rs" or rbits is not None:
        raise CompileError("T.cast does not support stochastic rounding, whose bits differ between GPUs")
    if not sat and kind.startswith(("float8", "float4")):
        raise CompileError(f"T.cast to {kind} always saturates, so `sat` cannot be false")
    if round == "":
        return kind(value)
    lanes = [converted(lane, kind.with_lanes(1), round) for lane in lanes_of(value, kind.lanes)]
    return kind(*lanes)


def Cast(dtype: object, value: object, annotations: Mapping[str, Any] | None = None, span: object = None) -> Any:
    """`T.cast` with the dtype first."""
    return cast(value, dtype, **(annotations or {}))


def reinterpret(value: object, dtype: object, span: object = None) -> Any:
    """The same bits as another type of the same width. The arguments may come in either order."""
    if is_dtype(value) or is_scalar(dtype):
        value, dtype = dtype, value
    return reinterpreted(value, Dtype(dtype))


def Select(condition: object, true_value: object, false_value: object, span: object = None) -> Value:
    """`if_then_else`, which may evaluate both sides."""
    return if_then_else(condition, true_value, false_value)


def _logical(op: Op) -> Callable[..., Value]:
    def function(a: object, b: object, span: object = None) -> Value:
        """The connective of two booleans. Both are evaluated."""
        return Value(build.apply(op, *(as_boolean(side, f"an operand of {op}") for side in (a, b))))

    return function


def _bitwise(op: Op) -> Callable[..., Value]:
    def function(x: object, y: object, span: object = None) -> Value:
        """As Python's operator on integers. A Python integer takes the other operand's type."""
        return binary(op, x, y)

    return function


And, Or = _logical(Op.AND), _logical(Op.OR)
bitwise_and, bitwise_or, bitwise_xor, shift_left, shift_right = map(_bitwise, (Op.AND, Op.OR, Op.XOR, Op.SHL, Op.SHR))


def Not(a: object, span: object = None) -> Value:
    """`not a`, for a boolean."""
    return Value(build.negate(as_boolean(a, "the operand of T.Not")))


def bitwise_not(x: object, span: object = None) -> Value:
    """`~x`."""
    return ~as_value(x)


def _counting_bits(op: Op, x: object) -> Value:
    value = as_value(x)
    if not value.expr.dtype.is_integer:
        raise CompileError(f"T.{op} takes an integer, not {value.dtype}")
    return Value(build.apply(op, value.expr))


def popcount(x: object) -> Value:
    """The number of bits that are set."""
    return _counting_bits(Op.POPCOUNT, x)


def clz(x: object) -> Value:
    """The number of leading zero bits, as an int32."""
    return convert(_counting_bits(Op.CLZ, x), INT32)


def first_set(value: object) -> Any:
    """The place of the lowest bit that is set, counted from 1, or 0 where none is."""
    x = as_value(value)
    return x.dtype.bits - clz(x & -x)


def nth_set(mask: object, base: object, offset: object) -> Value:
    """The place of a set bit of a uint32: the `offset`-th from `base` upwards, or downwards if that is negative.

    The bit at `base` counts, and an `offset` of 0 asks for it alone. Where there is no such bit, all bits are set.
    """
    bits, start, steps = convert(mask, UINT32), convert(base, UINT32), convert(offset, INT32)
    upwards, downwards = bits >> start << start, bits & (convert(2, UINT32) << start) - convert(1, UINT32)
    candidates = if_then_else(steps > 0, upwards, if_then_else(steps < 0, downwards, upwards & downwards))
    rank = if_then_else(steps < 0, convert(popcount(candidates), INT32) + steps, max(steps - 1, 0))  # From the lowest.
    place = convert(0, UINT32)
    for size in (16, 8, 4, 2, 1):  # The highest place that has at most `rank` candidates below it.
        further = place | size
        place = if_then_else(popcount(candidates & ~(convert(-1, UINT32) << further)) <= rank, further, place)
    return if_then_else((rank >= 0) & (rank < popcount(candidates)), place, convert(-1, UINT32))


def index_to_coordinates(index: Any, shape: Sequence[Any]) -> list[Any]:
    """A flat index split row-major."""
    if not isinstance(shape, Sequence):
        raise CompileError(f"T.index_to_coordinates takes a list of extents, not {values.describe(shape)}")
    coordinates = []
    for extent in reversed(shape):
        coordinates.append(floormod(index, extent))
        index = floordiv(index, extent)
    return coordinates[::-1]


def cdiv(a: Any, b: Any) -> Any:
    """`T.ceildiv`, which host code may also give arrays, tensors and floats. For those the divisor must be positive."""
    return ceildiv(a, b) if all(isinstance(side, Value | Integral) for side in (a, b)) else (a + (b - 1)) // b


def next_power_of_2(x: SupportsIndex) -> int:
    """The smallest power of two that is at least `x`."""
    try:
        return 1 << builtins.max(index(x) - 1, 0).bit_length()
    except TypeError:
        raise ArgumentError(f"next_power_of_2: expected an integer, got {x!r}") from None
