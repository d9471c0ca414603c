"""Float32 math as straight-line arithmetic, for any number of lanes. LLVM's own would call the C library per lane.

Each polynomial is a minimax fit on the interval beside it, lowest degree first, with an error far below one unit in
the last place; rounding in the evaluation accounts for the rest.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tilewright.ir.dtypes import FLOAT32, INT32
from tilewright.ir.operators import Op
from tilewright.targets.llvm.builder import Val

# (2^r - 1) / r for |r| <= 1/2
_EXP2 = (0.6931472, 0.24022648, 0.0555036, 0.009618506, 0.0013390806, 0.00015326461)
# (e^r - 1 - r) / r² for |r| <= ln(2)/2
_EXP = (0.49999994, 0.16666521, 0.04166828, 0.0083686905, 0.0013819513)
# (ln(1 + f) - f) / f² for √½ <= 1 + f <= √2
_LOG = (-0.49999988, 0.33333325, -0.2500161, 0.20002013, -0.1660843, 0.14180596, -0.132475, 0.12914729, -0.0762317)
# (tanh(x) / x - 1) / x², in x², for |x| <= 5/8
_TANH = (-0.33333284, 0.13331485, -0.053742997, 0.020649062, -0.005715443)
# erf(x) / x - 1, in x², for |x| <= 1
_ERF = (0.12837917, -0.3761263, 0.11283618, -0.026855126, 0.005190734, -0.00080307614, 7.920368e-05)
# log2(erfc(1 + t)) for 0 <= t <= 3
_ERFC = (-2.6684167, -3.8072214, -1.2164017, -0.059698768, 0.013946013, -0.0023766845, 0.00019546544)

_LN2_HIGH = 0.693145751953125  # Few enough bits that its product with any exponent is exact.
_LN2_LOW = math.log(2) - _LN2_HIGH
_LOG2_E = 1 / math.log(2)
# Adding it rounds to a whole number, and leaves that number plus twice the exponent's bias in the low bits.
_SHIFTER = 1.5 * 2**23 + 2 * 127


def _fma(a: Val, b: Val | float, c: Val | float) -> Val:
    return a.code.elementwise("fma", a, b, c)


def _polynomial(x: Val, coefficients: Sequence[float]) -> Val:
    total = _fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = _fma(total, x, coefficient)
    return total


def _exponential(x: Val, log2_base: float, mantissa: Callable[[Val, Val], Val]) -> Val:
    """base^x as 2^n × mantissa(x, n), for the whole number n nearest to x·log2(base)."""
    select = x.code.select
    # An underflowing multiplication is very slow on some processors, and a softmax's masked lanes would all take it.
    vanishes = x < -150.5 / log2_base
    x = select(vanishes, 0.0, select(x > 129 / log2_base, 129 / log2_base, x))
    shifted = _fma(x, log2_base, _SHIFTER)
    bits = shifted.bits_as(INT32)
    # Two factors, since 2^n alone need not be a normal number. The shifter's own bits fall off the top.
    half = bits >> 1
    first, second = ((part << 23).bits_as(FLOAT32) for part in (half, bits - half))
    return select(vanishes, 0.0, mantissa(x, shifted - _SHIFTER) * first * second)


def exp2(x: Val) -> Val:
    return _exponential(x, 1.0, lambda x, n: _polynomial(x - n, (1.0, *_EXP2)))


def exp(x: Val) -> Val:
    return _exponential(x, _LOG2_E, lambda x, n: _polynomial(_fma(n, -_LN2_LOW, _fma(n, -_LN2_HIGH, x)), (1, 1, *_EXP)))


def _logarithm(x: Val, combine: Callable[[Val, Val, Val], Val]) -> Val:
    """Split x into 2^e × (1 + f), and return combine(e, f, ln(1 + f) - f)."""
    select = x.code.select
    is_denormal = x < 2.0**-126
    bits = (x * select(is_denormal, x.code.const(2.0**23, FLOAT32), 1.0)).bits_as(INT32)
    exponent = (bits - 0x3F3504F3) >> 23  # The bits of √½.
    f = (bits - (exponent << 23)).bits_as(FLOAT32) - 1.0
    result = combine(select(is_denormal, exponent - 23, exponent).to(FLOAT32), f, f * f * _polynomial(f, _LOG))
    special = select(x.eq(0.0), -math.inf, select(x < 0.0, math.nan, x))
    return select((x > 0.0) & (x < math.inf), result, special)


def log(x: Val) -> Val:
    return _logarithm(x, lambda e, f, rest: _fma(e, _LN2_HIGH, f + _fma(e, _LN2_LOW, rest)))


def log2(x: Val) -> Val:
    return _logarithm(x, lambda e, f, rest: e + _fma(f, _LOG2_E, rest * _LOG2_E))


def _odd(x: Val, threshold: float, small: Callable[[Val, Val], Val], large: Callable[[Val], Val]) -> Val:
    size = x.code.elementwise("fabs", x)
    return x.code.elementwise("copysign", x.code.select(size > threshold, large(size), small(size, size * size)), x)


def tanh(x: Val) -> Val:
    return _odd(
        x, 0.625, lambda x, xx: _fma(x * xx, _polynomial(xx, _TANH), x), lambda x: 1 - 2 / (exp(x.min(20) * 2) + 1)
    )


def erf(x: Val) -> Val:
    return _odd(
        x, 1.0, lambda x, xx: _fma(x, _polynomial(xx, _ERF), x), lambda x: 1 - exp2(_polynomial(x.min(4) - 1, _ERFC))
    )


_FLOAT32 = {Op.EXP: exp, Op.EXP2: exp2, Op.LOG: log, Op.LOG2: log2, Op.TANH: tanh, Op.ERF: erf}


def approximate(op: Op, *args: Val) -> Val:
    """Float64, and the functions that have no polynomial here, go to the C library one lane at a time."""
    code, result = args[0].code, args[0]
    if result.dtype is FLOAT32 and op in _FLOAT32:
        return _FLOAT32[op](*args)
    name = f"{op}f" if result.dtype is FLOAT32 else str(op)
    for lane in range(result.lanes):
        result = result.with_lane(lane, code.call(name, [arg.lane(lane) for arg in args], result.dtype))
    return result
