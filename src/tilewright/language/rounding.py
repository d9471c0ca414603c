"""Arithmetic and conversions with a rounding mode: "rn" (to nearest even), "rz" (to zero), "ru" (up) or "rd" (down).

Fast math leaves these exact. A directed one rounds to nearest, finds on which side the exact result lies, and steps to
the neighbouring float if that was the wrong way.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewright.errors import CompileError
from tilewright.frontend.dtypes import dtype
from tilewright.frontend.packed import from_code, to_code
from tilewright.frontend.values import Value, as_value, convert, select
from tilewright.ir.dtypes import FLOAT64
from tilewright.ir.operators import Op
from tilewright.language import math
from tilewright.language.math import applied, as_floats, fma

TO_WHOLE = {"rn": math.nearbyint, "rz": math.trunc, "ru": math.ceil, "rd": math.floor}


def _check_mode(mode: object, kind: dtype) -> None:
    if mode not in list(TO_WHOLE):
        raise CompileError(f"a rounding mode is one of {', '.join(TO_WHOLE)}, not {mode!r}")
    if mode != "rn" and kind.startswith(("float8", "float4")):
        raise CompileError(f"{kind} rounds only to nearest even, not with {mode!r}")


def _has_sign_bit(x: Value) -> Any:
    return to_code(x, x.dtype) >> x.dtype.bits - 1 != 0


def _stepped(nearest: Value, is_above: Value, is_below: Value, mode: str) -> Value:
    """`is_above` and `is_below` compare `nearest` with the exact result. Neighbouring floats have consecutive bits."""
    is_negative, code = _has_sign_bit(nearest), to_code(nearest, nearest.dtype)
    is_further, is_nearer = select(is_negative.expr, is_below, is_above), select(is_negative.expr, is_above, is_below)
    rounds_outwards = {"rz": is_negative & False, "rd": is_negative, "ru": ~is_negative}[mode]
    code = code + code.dtype(is_nearer & rounds_outwards) - code.dtype(is_further & ~rounds_outwards)
    return from_code(code, nearest.dtype)


def converted(value: object, kind: dtype, mode: str) -> Any:
    """A scalar in another type."""
    _check_mode(mode, kind)
    if not kind.startswith(("float", "bfloat", "tfloat")):
        return kind(TO_WHOLE[mode](value))
    nearest, exact = kind(value), convert(value, FLOAT64) if isinstance(value, float) else as_value(value)
    if mode == "rn" or (exact.expr.dtype.is_float and kind.storage.holds(exact.expr.dtype)):
        return nearest
    back = exact.dtype(nearest)
    is_above, is_below = back > exact, back < exact
    if exact.expr.dtype.is_integer:  # Converting back saturates at these limits.
        (lowest, highest), wide = exact.expr.dtype.limits, convert(nearest, kind.storage.working)
        is_above, is_below = is_above | (wide >= float(highest + 1)), is_below | (wide < float(lowest))
    return _stepped(nearest, is_above, is_below, mode)


def _sides(x: Value, y: Value, z: Value) -> tuple[Any, Any]:
    """Whether x * y is above z, and whether it is below. A difference that underflows still has its sign."""
    differences = fma(-x, y, z), fma(x, y, -z)
    is_above, is_below = (_has_sign_bit(difference) & ~math.isnan(difference) for difference in differences)
    return is_above, is_below


def _sum(x: Value, y: Value, mode: str) -> Value:
    if mode == "rd":  # Here alone, an exact zero from opposite terms is negative.
        return -_sum(-x, -y, "ru")
    nearest = fma(x, 1, y)
    if mode == "rn":
        return nearest
    is_ordered = (abs(x) > abs(y)).expr
    added, smaller = fma(select(is_ordered, x, y), -1, nearest), select(is_ordered, y, x)  # The first is exact.
    return _stepped(nearest, added > smaller, added < smaller, mode)


def _product(x: Value, y: Value, mode: str) -> Value:
    nearest = fma(x, y, x.dtype(-0.0))
    return nearest if mode == "rn" else _stepped(nearest, *_sides(x, y, nearest)[::-1], mode)


def _quotient(x: Value, y: Value, mode: str) -> Value:
    nearest = applied(Op.IEEE_DIV, x, y)
    return nearest if mode == "rn" else _stepped(nearest, *_sides(nearest, abs(y), select((y < 0).expr, -x, x)), mode)


def _root(x: Value, mode: str) -> Value:
    nearest = applied(Op.IEEE_SQRT, x)
    return nearest if mode == "rn" else _stepped(nearest, *_sides(abs(nearest), abs(nearest), abs(x)), mode)


def _fused(x: Value, y: Value, z: Value, mode: str) -> Any:
    if mode == "rn":
        return fma(x, y, z)
    if x.expr.dtype is FLOAT64:
        raise CompileError(f"T.ieee_fmaf of float64 rounds only to nearest even, not with {mode!r}")
    product = _product(convert(x, FLOAT64), convert(y, FLOAT64), "rn")  # This is exact.
    return converted(_sum(product, convert(z, FLOAT64), mode), x.dtype, mode)


def _rounded(operation: Callable[..., Value], mode: str, *operands: object) -> Any:
    """A narrow float is computed in float32. Rounding twice in one direction is the same as rounding once."""
    floats = as_floats(*operands)
    kind = floats[0].dtype
    _check_mode(mode, kind)
    return converted(operation(*(convert(x, kind.storage.working) for x in floats), mode), kind, mode)


def _of_two(operation: Callable[[Value, Value, str], Value]) -> Callable[..., Any]:
    def function(x: object, y: object, rounding_mode: str = "rn") -> Any:
        """One operation, rounded once and never fused with another."""
        return _rounded(operation, rounding_mode, x, y)

    return function


ieee_add, ieee_sub = _of_two(_sum), _of_two(lambda x, y, mode: _sum(x, -y, mode))
ieee_mul, ieee_fdiv = _of_two(_product), _of_two(_quotient)


def fmul(x: object, y: object) -> Any:
    """x * y, never fused with a sum."""
    return ieee_mul(x, y)


def ieee_fmaf(x: object, y: object, z: object, rounding_mode: str = "rn") -> Any:
    """x * y + z, with no rounding of the product."""
    return _rounded(_fused, rounding_mode, x, y, z)


def ieee_frcp(x: object, rounding_mode: str = "rn") -> Any:
    """1 / x, rounded once."""
    return ieee_fdiv(1, x, rounding_mode)


def ieee_fsqrt(x: object, rounding_mode: str = "rn") -> Any:
    """The square root, rounded once."""
    return _rounded(_root, rounding_mode, x)


def ieee_frsqrt(x: object) -> Any:
    """1 / sqrt(x), computed in float64 and rounded to nearest."""
    return as_floats(x)[0].dtype(ieee_frcp(ieee_fsqrt(convert(x, FLOAT64))))
