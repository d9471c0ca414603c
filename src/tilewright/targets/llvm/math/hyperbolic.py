"""The hyperbolic sine and cosine, from one exponential, and the inverse functions, from one `log1p`."""

from __future__ import annotations

import math

from tilewright.targets.llvm.math.arithmetic import fields, fma, magnitude, polynomial, sqrt, with_sign_of
from tilewright.targets.llvm.math.coefficients import SINH
from tilewright.targets.llvm.math.exponentials import half_exp, log1p
from tilewright.targets.llvm.values import Val


def sinh(x: Val) -> Val:
    size, square = magnitude(x), x * x
    near, half = fma(size * square, polynomial(square, SINH[x.dtype]), size), half_exp(size)
    return with_sign_of(x, x.code.select(size > 1.5, half - 0.25 / half, near))


def cosh(x: Val) -> Val:
    half = half_exp(magnitude(x))
    return half + 0.25 / half


def asinh(x: Val) -> Val:
    size = magnitude(x)
    return with_sign_of(x, _logarithm(size, fma(size, size / (1 + sqrt(fma(x, x, 1))), size)))


def acosh(x: Val) -> Val:
    above = x - 1
    return x.code.select(x < 1, math.nan, _logarithm(x, above + sqrt(fma(above, above, above + above))))


def atanh(x: Val) -> Val:
    size = magnitude(x)
    twice = size + size
    return with_sign_of(x, x.code.select(size > 1, math.nan, 0.5 * log1p(fma(twice, size / (1 - size), twice))))


def _logarithm(size: Val, excess: Val) -> Val:
    """ln(1 + excess). For a huge argument that is ln(2·size), and the square in `excess` may have overflowed."""
    select, is_huge = size.code.select, size > 2.0 ** (fields(size.dtype)[0] + 2)
    return log1p(select(is_huge, size, excess)) + select(is_huge, size.code.const(math.log(2), size.dtype), 0.0)
