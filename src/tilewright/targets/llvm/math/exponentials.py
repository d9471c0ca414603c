"""The exponentials and logarithms, and the functions that are made of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tilewright.ir.dtypes import FLOAT32, FLOAT64, INT32, INT64
from tilewright.targets.llvm.math import arithmetic, coefficients
from tilewright.targets.llvm.math.arithmetic import (
    Pair,
    at_most,
    bits_of,
    clamped,
    exact_product,
    exact_sum,
    fields,
    fma,
    magnitude,
    nearest_whole,
    pair_product,
    polynomial,
    power_of_two,
    unless,
    with_sign_of,
)
from tilewright.targets.llvm.math.coefficients import (
    ATANH,
    ATANH_TAIL,
    ERF,
    ERFC,
    EXP,
    EXP2,
    LN_2,
    LOG,
    LOG10_2,
    LOG10_E,
    SHORT_EXP2,
    TANH,
    WIDE_EXP2,
    WIDE_LOG2,
)
from tilewright.targets.llvm.values import Val

# base^x is 2^n times a polynomial in what is left of x, for the whole number n nearest to x·log2(base).


LOG2_E = math.log2(math.e)


def exp2(x: Val) -> Val:
    return _exponential(x, 1.0, lambda x, n: exp2_near_zero(x - n))


def exp(x: Val) -> Val:
    return _exponential(x, LOG2_E, exp_over_power_of_two)


def exp_from_exp2(x: Val, exp2: Callable[[Val], Val], saturate: Callable[[Val], Val]) -> Val:
    """For float32, from an instruction that may flush denormals. `saturate` clamps to [0, 1], which is free on a GPU.

    Only n is clamped, to the exponents of normal numbers. So infinities and NaN pass through what is left of x, and the
    last product makes the denormals.
    """
    (high, low), least, span = coefficients.LOG2_E[FLOAT32], -126, 253
    n, exponent = nearest_whole(saturate(fma(x, high / span, -least / span)), span, fields(FLOAT32)[1], addend=least)
    return exp2(fma(x, low, fma(x, high, -n))) * power_of_two(exponent, FLOAT32)


def half_exp(x: Val) -> Val:
    """e^x / 2, which is finite a little beyond where e^x is."""
    return _exponential(x, LOG2_E, lambda x, n: exp_over_power_of_two(x, n) * 0.5)


def exp_of_pair(pair: Pair) -> Val:
    high, low = LN_2[pair[0].dtype]
    return _exponential(pair[0], LOG2_E, lambda x, n: _exp_near_zero(fma(n, -high, x) + fma(n, -low, pair[1])))


def exp2_near_zero(r: Val) -> Val:
    return polynomial(r, (1, *EXP2[r.dtype]))


def exp_over_power_of_two(x: Val, n: Val) -> Val:
    """e^x / 2^n."""
    high, low = LN_2[x.dtype]
    return _exp_near_zero(fma(n, -low, fma(n, -high, x)))


def exp2_factors(x: Val, factor: float, coefficients: Sequence[float]) -> tuple[Val, Val]:
    """Two numbers whose product is 2^(x·factor). The shortest way, for a result that is known to be normal."""
    n, exponent = nearest_whole(x, factor, fields(x.dtype)[1])
    rest = x - n if factor == 1 else fma(x, factor, -n)
    return polynomial(rest, (1, *coefficients)), power_of_two(exponent, x.dtype)


def _exp_near_zero(r: Val) -> Val:
    return polynomial(r, (1, 1, *EXP[r.dtype]))


def _exponential(x: Val, log2_base: float, mantissa: Callable[[Val, Val], Val]) -> Val:
    """2^n is applied in two factors, since it need not be a normal number.

    At the lower limit both are zero, so a softmax's masked lanes do not underflow, which some CPUs do slowly.
    """
    _, bias = fields(x.dtype)
    x = clamped(x, -2 * bias / log2_base, (bias + 3) / log2_base)
    n, exponents = nearest_whole(x, log2_base, 2 * bias)
    half = exponents >> 1
    return mantissa(x, n) * power_of_two(half, x.dtype) * power_of_two(exponents - half, x.dtype)


# x is split into 2^e × (1 + f) with 1 + f near 1, so that ln(x) is e·ln(2) + f + a small remainder.
#
# Each function takes the way to split, since some CPUs have instructions for that.


Split = Callable[[Val], tuple[Val, Val]]
"""Gives e and f. Where the logarithm is infinite, e is that and f is finite; where it is NaN, so is one of them."""

_LEAST_MANTISSA = {FLOAT32: 0.75, FLOAT64: math.sqrt(0.5)}


def split_bits(x: Val) -> tuple[Val, Val]:
    code, (fraction_bits, bias) = x.code, fields(x.dtype)

    def general() -> tuple[Val, Val]:
        is_denormal = x < 2.0 ** (1 - bias)
        e, f = _split_normal(code.select(is_denormal, x * 2.0**fraction_bits, x))
        special = code.select(x.eq(0), -math.inf, code.select(x < 0, math.nan, x))
        return code.select((x > 0) & (x < math.inf), code.select(is_denormal, e - fraction_bits, e), special), f

    is_not_normal = bits_of(x) - (1 << fraction_bits) >= 2 * bias << fraction_bits
    e, f = unless(is_not_normal, _split_normal(x), general)
    return e, f


def _split_normal(x: Val) -> tuple[Val, Val]:
    fraction_bits, bias = fields(x.dtype)
    least = (bias - 2 << fraction_bits) + int(_LEAST_MANTISSA[x.dtype] * 2 ** (fraction_bits + 1))  # Its bits.
    above = x.bits_as(INT32 if x.dtype is FLOAT32 else INT64) - least
    mantissa = ((above & (1 << fraction_bits) - 1) + least).bits_as(x.dtype)
    return (above >> fraction_bits).to(INT32).to(x.dtype), mantissa - 1


def log(x: Val, split: Split = split_bits) -> Val:
    e, f = split(x)
    if x.dtype is FLOAT32:  # In which ln(2) happens to round so well that it needs no second term.
        return fma(e, math.log(2), fma(*_remainder(f), f))
    return _natural(e, f, e * LN_2[x.dtype][1])


def log1p(x: Val, split: Split = split_bits) -> Val:
    total = 1 + x
    e, f = split(total)
    lost = (x - (total - 1)) / total
    lost = x.code.select(lost.eq(lost), lost, 0.0)
    return arithmetic.with_sign_of(x, _natural(e, f, fma(e, LN_2[x.dtype][1], lost)))


def log2(x: Val, split: Split = split_bits) -> Val:
    (e, f), (high, low) = split(x), coefficients.LOG2_E[x.dtype]
    if x.dtype is FLOAT32:
        return fma(fma(*_remainder(f), f), high, e)
    return e + _scaled(f, high, f * low)


def log10(x: Val, split: Split = split_bits) -> Val:
    (e, f), (two, two_low), (high, low) = split(x), LOG10_2[x.dtype], LOG10_E[x.dtype]
    return fma(e, two, _scaled(f, high, fma(e, two_low, f * low)))


def log_as_pair(e: Val, f: Val) -> Pair:
    """The logarithm of a split float64, to 64 bits: ln(1 + f) is 2 atanh(s) = 2s + s³(2/3 + ...)."""
    divisor, divisor_low = exact_sum(f.code.const(2, f.dtype), f)
    reciprocal = 1 / divisor
    s = f * reciprocal
    s_low = fma(-s, divisor_low, fma(-s, divisor, f)) * reciprocal
    square = pair_product((s, s_low), (s, s_low))
    factor, factor_low = exact_sum(f.code.const(2 / 3, f.dtype), square[0] * polynomial(square[0], ATANH_TAIL[f.dtype]))
    # The float64 nearest to 2/3 falls short by 2^-53 / 3.
    cubic, cubic_low = pair_product(pair_product(square, (s, s_low)), (factor, factor_low + 2**-53 / 3))
    series, series_low = exact_sum(s + s, cubic)
    whole, whole_low = arithmetic.exact_product(e, LN_2[f.dtype][0])
    total, total_low = exact_sum(whole, series)
    return exact_sum(total, total_low + fma(e, LN_2[f.dtype][1], whole_low) + (series_low + fma(s_low, 2, cubic_low)))


def _remainder(f: Val) -> tuple[Val, Val]:
    """Two factors of ln(1 + f) - f. For float64, a division saves two thirds of the polynomial."""
    if f.dtype is FLOAT32:
        return f * f, polynomial(f, LOG[FLOAT32])
    s = f / (2 + f)
    square = s * s
    return s, fma(square, polynomial(square, ATANH[f.dtype]), -f)


def _natural(e: Val, f: Val, small: Val) -> Val:
    """e × the first term of ln(2), + ln(1 + f) + small."""
    return fma(e, LN_2[f.dtype][0], f + fma(*_remainder(f), small))


def _scaled(f: Val, factor: float, small: Val) -> Val:
    """factor × ln(1 + f) + small."""
    first, second = _remainder(f)
    return fma(f, factor, fma(first * second, factor, small))


# x^y is exp(y·ln|x|). The exponential magnifies the product's error, so that is found in more than x's precision.


def rsqrt(x: Val) -> Val:
    return 1 / arithmetic.sqrt(x)


def power(x: Val, y: Val, split: Split = split_bits) -> Val:
    select, size = x.code.select, magnitude(x)
    result = (_in_float64 if x.dtype is FLOAT32 else _in_pairs)(*split(size), y)
    result = select(size.eq(1) | y.eq(0), 1.0, result)
    is_whole = _is_whole(y)
    result = select(is_whole & ~_is_whole(y * 0.5), with_sign_of(x, result), result)
    return select((x < 0) & (x > -math.inf) & ~is_whole, math.nan, result)


def _is_whole(y: Val) -> Val:
    return y.code.elementwise("trunc", y).eq(y)


def _in_float64(e: Val, f: Val, y: Val) -> Val:
    e, f, y = (value.to(FLOAT64) for value in (e, f, y))
    s = f / (2 + f)
    exponent = y * fma(s, polynomial(s * s, WIDE_LOG2[FLOAT64]), e)
    mantissa, scale = exp2_factors(clamped(exponent, -200, 200), 1, WIDE_EXP2[FLOAT64])
    return (mantissa * scale).to(FLOAT32)


def _in_pairs(e: Val, f: Val, y: Val) -> Val:
    logarithm, logarithm_low = log_as_pair(e, f)
    high, low = exact_product(y, logarithm)
    # Pairs turn infinities into NaN. Far out of range, a rough product with the right sign serves.
    is_near, select = magnitude(high) < 1000, y.code.select
    return exp_of_pair((select(is_near, high, y * (e + f)), select(is_near, fma(y, logarithm_low, low), 0.0)))


# tanh and erf: an odd polynomial near zero, and beyond it 1 less an exponential tail.


_ERF_IS_ONE = {FLOAT32: 4, FLOAT64: 6}


def tanh(x: Val) -> Val:
    size, square = magnitude(x), x * x
    near = fma(size * square, polynomial(square, TANH[x.dtype]), size)
    mantissa, scale = exp2_factors(size.min(20), 2 * LOG2_E, SHORT_EXP2[x.dtype])
    return with_sign_of(x, x.code.select(size > 0.625, 1 - 2 / fma(mantissa, scale, 1), near))


def erf(x: Val) -> Val:
    size = at_most(magnitude(x), _ERF_IS_ONE[x.dtype])
    near = fma(size, polynomial(size * size, ERF[x.dtype]), size)
    mantissa, scale = exp2_factors(polynomial(size - 1, ERFC[x.dtype]), 1, SHORT_EXP2[x.dtype])
    return with_sign_of(x, x.code.select(size > 1, fma(-mantissa, scale, 1), near))
