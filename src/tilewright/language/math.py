"""Math functions. Each gives its argument's dtype; one that needs a float takes an integer as float32."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable
from functools import reduce

from tilewright.errors import CompileError
from tilewright.frontend import values
from tilewright.frontend.packed import from_code, to_code, unsigned
from tilewright.frontend.values import Value, as_value, binary, convert, converted_exactly
from tilewright.ir import build
from tilewright.ir.dtypes import FLOAT32, INT32, INT64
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
asin = _of_floats(Op.ASIN, "The inverse sine.")
acos = _of_floats(Op.ACOS, "The inverse cosine.")
sinh = _of_floats(Op.SINH, "The hyperbolic sine.")
cosh = _of_floats(Op.COSH, "The hyperbolic cosine.")
asinh = _of_floats(Op.ASINH, "The inverse hyperbolic sine.")
acosh = _of_floats(Op.ACOSH, "The inverse hyperbolic cosine.")
atanh = _of_floats(Op.ATANH, "The inverse hyperbolic tangent.")


def _composed(formula: Callable[[Value], Value], doc: str) -> Callable[[object], Value]:
    def function(x: object) -> Value:
        dtype = _as_float(x).expr.dtype
        return convert(formula(convert(x, dtype.working)), dtype)

    function.__doc__ = doc
    return function


exp10 = _composed(lambda x: values.power(x.dtype(10), x), "10 to the power x.")
sigmoid = _composed(lambda x: 1 / (1 + exp(-x)), "1 / (1 + exp(-x)).")
atan = _composed(lambda x: applied(Op.ATAN2, x, 1), "The inverse tangent.")
fast_rcp = _composed(lambda x: 1 / x, "1 / x, which fast math may approximate.")


def _rounding(op: Op, doc: str) -> Callable[..., Value]:
    def function(x: object, span: object = None) -> Value:
        value = as_value(x)
        return Value(build.apply(op, value.expr)) if value.expr.dtype.is_float else value

    function.__doc__ = doc
    return function


floor = _rounding(Op.FLOOR, "Round towards minus infinity, keeping the dtype.")
ceil = _rounding(Op.CEIL, "Round towards plus infinity, keeping the dtype.")
trunc = _rounding(Op.TRUNC, "Round towards zero, keeping the dtype.")
nearbyint = _rounding(Op.RINT, "Round to the nearest whole number, ties to even, keeping the dtype.")


def abs(x: object, span: object = None) -> Value:
    """The magnitude."""
    return builtins.abs(as_value(x))


def pow(x: object, y: object, span: object = None) -> Value:
    """x to the power y; by repeated multiplication where y is a Python integer from 0 up, or a whole float up to 4."""
    return values.power(x, y)


def as_floats(*operands: object) -> list[Value]:
    """The operands in their common type, or in float32 if none is a float."""
    model = reduce(lambda a, b: convert(0, values.common_type(a, b)), operands)
    return [converted_exactly(operand, _as_float(model).expr.dtype) for operand in operands]


def applied(op: Op, *operands: object) -> Value:
    return Value(build.apply(op, *(operand.expr for operand in as_floats(*operands))))


def fmod(x: object, y: object) -> Value:
    """The remainder, with the dividend's sign."""
    return applied(Op.FMOD, x, y)


def _of_two_floats(op: Op, doc: str) -> Callable[[object, object], Value]:
    def function(x1: object, x2: object) -> Value:
        return applied(op, x1, x2)

    function.__doc__ = doc
    return function


copysign = _of_two_floats(Op.COPYSIGN, "The magnitude of x1 with the sign of x2.")
atan2 = _of_two_floats(Op.ATAN2, "The angle of the point (x2, x1), from -π to π.")
hypot = _of_two_floats(Op.HYPOT, "sqrt(x1² + x2²), with no overflow on the way.")


def fma(x: object, y: object, z: object) -> Value:
    """x * y + z, with no rounding of the product."""
    return applied(Op.FMA, x, y, z)


def ldexp(x1: object, x2: object) -> Value:
    """x1 times 2 to the whole power x2, rounded once."""
    dtype = _as_float(x1).expr.dtype
    scaled, working = convert(x1, dtype.working), dtype.working
    assert working.format
    bias, fraction_bits = working.format.bias, working.format.fraction_bits

    def power_of_two(exponent: Value) -> Value:
        return from_code(convert(exponent + bias, unsigned(working.bits)) << fraction_bits, scaled.dtype)

    def within(exponent: Value, lowest: int, highest: int) -> Value:
        return convert(binary(Op.MIN, binary(Op.MAX, exponent, lowest), highest), INT32)

    # Of three factors, only the last can round. A step down stops short of the denormals unless the result is zero.
    rest = within(convert(x2, INT64), -3 * bias, 3 * bias)
    for _ in range(2):
        step = values.select((rest < 1 - bias).expr, fraction_bits + 2 - bias, (rest > bias) * bias)
        scaled, rest = scaled * power_of_two(step), rest - step
    return convert(scaled * power_of_two(within(rest, 1 - bias, bias)), dtype)


def nextafter(x1: object, x2: object) -> Value:
    """The next value of x1's type after it, in the direction of x2."""
    start = _as_float(x1)
    x2 = x2 if isinstance(x2, float) else as_value(x2)
    if start.expr.dtype.is_float8:
        raise CompileError(f"T.nextafter takes floats of 16 bits or more, not {start.dtype}")
    code, is_rising = to_code(start, start.dtype), start < x2
    moved = code + values.select((is_rising == (start > 0)).expr, code.dtype(1), ~code.dtype(0))
    least = from_code(code.dtype(1), start.dtype)
    result = values.select(
        (start == 0).expr, values.select(is_rising.expr, least, -least), from_code(moved, start.dtype)
    )
    return values.select(
        (is_rising | (start > x2)).expr, result, values.select(isnan(start).expr, start, start.dtype(x2))
    )


def round(x: object, rounding_mode: str = "ties-to-even", span: object = None) -> Value:
    """Round to the nearest whole number, keeping the dtype."""
    if rounding_mode not in ("ties-to-even", "ties-away-from-zero"):
        raise CompileError(f'`rounding_mode` is "ties-to-even" or "ties-away-from-zero", not {rounding_mode!r}')
    value, whole = as_value(x), trunc(x)
    if rounding_mode == "ties-to-even" or not value.expr.dtype.is_float:
        return nearbyint(value)
    return values.select((abs(value - whole) >= 0.5).expr, whole + copysign(value.dtype(1), value), whole)


def isnan(x: object, span: object = None) -> Value:
    """Whether x is a NaN."""
    return binary(Op.NE, x, x)


def isinf(x: object, span: object = None) -> Value:
    """Whether x is an infinity."""
    return binary(Op.EQ, abs(_as_float(x)), math.inf)


def isfinite(x: object, span: object = None) -> Value:
    """Whether x is neither an infinity nor a NaN."""
    return binary(Op.LT, abs(_as_float(x)), math.inf)
