"""Math functions. Each gives its argument's dtype; one that needs a float takes an integer as float32."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable

from tilewright.errors import CompileError
from tilewright.frontend import values
from tilewright.frontend.values import Value, as_value, binary, convert
from tilewright.ir import build
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.operators import Op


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
rsqrt = _of_floats(Op.RSQRT, "1 / sqrt(x).")
tanh = _of_floats(Op.TANH, "The hyperbolic tangent.")
log10 = _of_floats(Op.LOG10, "The logarithm to base 10.")
log1p = _of_floats(Op.LOG1P, "log(1 + x), accurate near zero.")
sin = _of_floats(Op.SIN, "The sine.")
cos = _of_floats(Op.COS, "The cosine.")
tan = _of_floats(Op.TAN, "The tangent.")
erf = _of_floats(Op.ERF, "The error function.")


def _composed(formula: Callable[[Value], Value], doc: str) -> Callable[[object], Value]:
    def function(x: object) -> Value:
        dtype = _as_float(x).expr.dtype
        return convert(formula(convert(x, dtype.working)), dtype)

    function.__doc__ = doc
    return function


exp10 = _composed(lambda x: values.power(x.dtype(10), x), "10 to the power x.")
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
    """x to the power y; by repeated multiplication where y is a Python integer from 0 up, or a whole float up to 4."""
    return values.power(x, y)


def _of_two_floats(op: Op, doc: str) -> Callable[[object, object], Value]:
    def function(x: object, y: object) -> Value:
        return binary(op, x if values.common_type(x, y).is_float else _as_float(x), y)

    function.__doc__ = doc
    return function


fmod = _of_two_floats(Op.FMOD, "The remainder, with the dividend's sign.")
copysign = _of_two_floats(Op.COPYSIGN, "The magnitude of x with the sign of y.")


def round(x: object, rounding_mode: str = "ties-to-even") -> Value:
    """Round to the nearest whole number, keeping the dtype."""
    if rounding_mode not in ("ties-to-even", "ties-away-from-zero"):
        raise CompileError(f'`rounding_mode` is "ties-to-even" or "ties-away-from-zero", not {rounding_mode!r}')
    value, whole = as_value(x), trunc(x)
    if rounding_mode == "ties-to-even" or not value.expr.dtype.is_float:
        return nearbyint(value)
    return values.select((abs(value - whole) >= 0.5).expr, whole + copysign(value.dtype(1), value), whole)


def isnan(x: object) -> Value:
    """Whether x is a NaN."""
    return binary(Op.NE, x, x)


def isinf(x: object) -> Value:
    """Whether x is an infinity."""
    return binary(Op.EQ, abs(_as_float(x)), math.inf)


def isfinite(x: object) -> Value:
    """Whether x is neither an infinity nor a NaN."""
    return binary(Op.LT, abs(_as_float(x)), math.inf)


def _ieee(op: Op) -> Callable[..., Value]:
    def function(x: object, y: object, rounding_mode: str = "rn") -> Value:
        """One operation, rounded once and never fused with another."""
        if rounding_mode != "rn":
            raise CompileError(f"only rounding to nearest even is supported, not {rounding_mode!r}")
        return binary(op, x, y)

    return function


ieee_add, ieee_sub, ieee_mul, ieee_fdiv = _ieee(Op.ADD), _ieee(Op.SUB), _ieee(Op.MUL), _ieee(Op.DIV)
