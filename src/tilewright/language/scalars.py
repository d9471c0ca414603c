"""Functions of scalars. Those of integers give a Python integer for Python integers, so host code can use them."""

from __future__ import annotations

import builtins
import math
import operator
from collections.abc import Callable
from numbers import Integral
from typing import Any

from tilewright.errors import CompileError
from tilewright.frontend import values
from tilewright.frontend.dtypes import element_type
from tilewright.frontend.values import Value, as_boolean, as_value, binary, convert, is_scalar
from tilewright.ir import build
from tilewright.ir.dtypes import BOOL, FLOAT32
from tilewright.ir.expressions import Const
from tilewright.ir.operators import Op


def _on_integers(op: Op, in_python: Callable[[int, int], int], doc: str) -> Callable[[Any, Any], Any]:
    def function(a: Any, b: Any) -> Any:
        return in_python(int(a), int(b)) if isinstance(a, Integral) and isinstance(b, Integral) else binary(op, a, b)

    function.__doc__ = doc
    return function


def _truncated(a: int, b: int) -> int:
    return a // b if (a < 0) == (b < 0) else -(-a // b)


max = _on_integers(Op.MAX, builtins.max, "The greater of two values. A NaN loses to a number.")
min = _on_integers(Op.MIN, builtins.min, "The lesser of two values. A NaN loses to a number.")
floordiv = _on_integers(Op.FLOORDIV, operator.floordiv, "The quotient, rounded towards minus infinity.")
floormod = _on_integers(Op.FLOORMOD, operator.mod, "The remainder, with the divisor's sign.")
truncdiv = _on_integers(Op.TRUNCDIV, _truncated, "The quotient, rounded towards zero.")
truncmod = _on_integers(Op.TRUNCMOD, lambda a, b: a - b * _truncated(a, b), "The remainder, with the dividend's sign.")


def ceildiv(a: Any, b: Any) -> Any:
    """The quotient, rounded towards plus infinity, whatever the signs."""
    if not isinstance(a, Value) and not isinstance(b, Value):
        if not (isinstance(a, Integral) and isinstance(b, Integral)) or b == 0:
            raise CompileError(f"T.ceildiv takes integers and a divisor that is not zero; got {a!r} and {b!r}")
        return -(-int(a) // int(b))
    dividend, divisor = as_value(a), as_value(b)
    if dividend.is_index and divisor.is_index and isinstance(divisor.expr, Const) and divisor.expr.value > 0:
        return (dividend + (divisor.expr.value - 1)) // divisor
    quotient = floordiv(a, b)
    return quotient + if_then_else(floormod(a, b) != 0, quotient.dtype(1), quotient.dtype(0))


def _of_floats(op: Op, doc: str) -> Callable[[object], Value]:
    def function(x: object) -> Value:
        return Value(build.apply(op, _as_float(x).expr))

    function.__doc__ = doc
    return function


def _as_float(x: object) -> Value:
    value = as_value(x)
    return value if value.expr.dtype.is_float else convert(value, FLOAT32)


exp = _of_floats(Op.EXP, "e to the power x.")
exp2 = _of_floats(Op.EXP2, "2 to the power x.")
log = _of_floats(Op.LOG, "The natural logarithm.")
log2 = _of_floats(Op.LOG2, "The logarithm to base 2.")
sqrt = _of_floats(Op.SQRT, "The square root, correctly rounded.")
tanh = _of_floats(Op.TANH, "The hyperbolic tangent.")
erf = _of_floats(Op.ERF, "The error function.")


def _composed(formula: Callable[[Value], Value], doc: str) -> Callable[[object], Value]:
    def function(x: object) -> Value:
        dtype = _as_float(x).expr.dtype
        return convert(formula(convert(x, dtype.working)), dtype)

    function.__doc__ = doc
    return function


rsqrt = _composed(lambda x: 1 / sqrt(x), "1 / sqrt(x).")
sigmoid = _composed(lambda x: 1 / (1 + exp(-x)), "1 / (1 + exp(-x)).")


def _rounding(op: Op, doc: str) -> Callable[[object], Value]:
    def function(x: object) -> Value:
        value = as_value(x)
        return Value(build.apply(op, value.expr)) if value.expr.dtype.is_float else value

    function.__doc__ = doc
    return function


floor = _rounding(Op.FLOOR, "Round towards minus infinity, keeping the dtype.")
ceil = _rounding(Op.CEIL, "Round towards plus infinity, keeping the dtype.")
trunc = _rounding(Op.TRUNC, "Round towards zero, keeping the dtype.")
nearbyint = _rounding(Op.RINT, "Round to the nearest whole number, ties to even, keeping the dtype.")


def abs(x: object) -> Value:
    """The magnitude."""
    return builtins.abs(as_value(x))


def pow(x: object, y: object) -> Value:
    """x to the power y; by repeated multiplication where y is a Python integer that is not negative."""
    return values.power(x, y)


def clamp(x: object, lo: object, hi: object) -> Any:
    """`min(max(x, lo), hi)`."""
    return min(max(x, lo), hi)


def if_then_else(cond: object, t: object, f: object) -> Value:
    """`t` where the boolean `cond` holds and `f` elsewhere, in their common type."""
    return values.select(as_boolean(cond, "T.if_then_else's condition"), t, f)


def infinity(dtype: object) -> Value:
    """Plus infinity in a float type."""
    if not element_type(dtype).is_float:
        raise CompileError(f"{dtype} has no infinity", "Use T.max_value.")
    return convert(math.inf, element_type(dtype))


def max_value(dtype: object) -> Value:
    """The highest finite value of a type."""
    kind = element_type(dtype)
    return convert(kind.largest_float if kind.is_float else kind.limits[1], kind)


def min_value(dtype: object) -> Value:
    """The lowest finite value of a type."""
    kind = element_type(dtype)
    return -max_value(dtype) if kind.is_float else convert(kind.limits[0], kind)


def cast(value: object, dtype: object, round: str = "", sat: bool = True, rbits: object = None) -> Value:
    """Convert by value. A float narrows to the nearest even; to an integer it truncates and saturates."""
    if round not in ("", "rn") or rbits is not None:
        raise CompileError(f"T.cast supports only rounding to nearest even, not round={round!r}")
    return convert(value, element_type(dtype))


def Cast(dtype: object, value: object) -> Value:
    """`T.cast` with the dtype first."""
    return cast(value, dtype)


def reinterpret(value: object, dtype: object) -> Value:
    """The same bits as another type of the same width. The arguments may come in either order."""
    if not is_scalar(value):
        value, dtype = dtype, value
    source, target = as_value(value).expr, element_type(dtype)
    if source.dtype.bits != target.bits or (BOOL in (source.dtype, target) and source.dtype is not target):
        raise CompileError(f"T.reinterpret needs numeric types of one width, not {source.dtype} and {target}")
    return Value(build.reinterpret(source, target))
