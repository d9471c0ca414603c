"""base^x is 2^n times a polynomial in what is left of x, for the whole number n nearest to x·log2(base)."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tilewright.targets.llvm.builder import Val
from tilewright.targets.llvm.math.arithmetic import Pair, clamped, fields, fma, nearest_whole, polynomial, power_of_two
from tilewright.targets.llvm.math.coefficients import EXP, EXP2, LN_2

LOG2_E = math.log2(math.e)


def exp2(x: Val) -> Val:
    return _exponential(x, 1.0, lambda x, n: exp2_near_zero(x - n))


def exp(x: Val) -> Val:
    return _exponential(x, LOG2_E, exp_over_power_of_two)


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

    At the lower limit both are zero, so a softmax's masked lanes do not underflow, which some processors do slowly.
    """
    _, bias = fields(x.dtype)
    x = clamped(x, -2 * bias / log2_base, (bias + 2) / log2_base)
    n, exponents = nearest_whole(x, log2_base, 2 * bias)
    half = exponents >> 1
    return mantissa(x, n) * power_of_two(half, x.dtype) * power_of_two(exponents - half, x.dtype)
