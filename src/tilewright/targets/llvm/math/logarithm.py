"""x is split into 2^e × (1 + f) with 1 + f near 1, so that ln(x) is e·ln(2) + f + a small remainder.

Each function takes the way to split, since some processors have instructions for that.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from tilewright.ir.dtypes import FLOAT32, FLOAT64, INT32, INT64
from tilewright.targets.llvm.builder import Val
from tilewright.targets.llvm.math import arithmetic
from tilewright.targets.llvm.math.arithmetic import Pair, bits_of, exact_sum, fields, fma, pair_product, polynomial
from tilewright.targets.llvm.math.coefficients import ATANH, ATANH_TAIL, LN_2, LOG, LOG2_E, LOG10_2, LOG10_E
from tilewright.targets.llvm.math.control import unless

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
    (e, f), (high, low) = split(x), LOG2_E[x.dtype]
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
