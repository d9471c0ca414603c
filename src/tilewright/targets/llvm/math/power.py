"""x^y is exp(y·ln|x|). The exponential magnifies the product's error, so that is found in more than x's precision."""

from __future__ import annotations

import math

from tilewright.ir.dtypes import FLOAT32, FLOAT64
from tilewright.targets.llvm.builder import Val
from tilewright.targets.llvm.math.arithmetic import clamped, exact_product, fma, magnitude, polynomial, with_sign_of
from tilewright.targets.llvm.math.coefficients import WIDE_EXP2, WIDE_LOG2
from tilewright.targets.llvm.math.exponential import exp2_factors, exp_of_pair
from tilewright.targets.llvm.math.logarithm import Split, log_as_pair, split_bits


def rsqrt(x: Val) -> Val:
    return 1 / x.code.elementwise("sqrt", x)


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
