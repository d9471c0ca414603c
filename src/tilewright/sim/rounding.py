"""Arithmetic that is rounded only once, in any format and mode.

For a narrow format the result is first rounded *to odd* in float64: an inexact result takes the neighbour whose last
bit is set. That keeps all that a second rounding needs to know. For float64, rational numbers settle the hard cases.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from tilewright.sim.formats import FLOAT64, Format, Rounding
from tilewright.sim.program import Array
from tilewright.sim.reductions import some


def fused_multiply_add(a: Array, b: Array, c: Array, format: Format, rounding: Rounding) -> Array:
    """The bits of a·b + c."""
    if format is FLOAT64:
        result = _fma64(a, b, c, rounding)
    else:
        result = _to_odd(*_two_sum(a.astype(np.float64) * b, c.astype(np.float64)))
    if rounding is Rounding.DOWN:  # the one mode in which x - x is -0
        cancels = (result == 0) & (a.astype(np.float64) * b == -c) & (np.signbit(a) ^ np.signbit(b) ^ np.signbit(c))
        result = np.where(cancels, -0.0, result)
    return format.encode(result, rounding)


def divide(a: Array, b: Array, format: Format, rounding: Rounding) -> Array:
    result = a.astype(np.float64) / b
    if format is FLOAT64 and rounding is not Rounding.NEAREST_EVEN:
        ordinary = np.isfinite(a) & np.isfinite(b) & (b != 0)
        result = _exactly(lambda x, y: x / y, (a, b), rounding, ordinary, result)
    return format.encode(result, rounding)


def square_root(a: Array, format: Format, rounding: Rounding) -> Array:
    result = np.sqrt(a.astype(np.float64))
    if format is FLOAT64 and rounding is not Rounding.NEAREST_EVEN:
        result = _exactly(_rational_root, (a,), rounding, np.isfinite(a) & (a > 0), result)
    return format.encode(result, rounding)


def from_integer(x: Array, format: Format, rounding: Rounding) -> Array:
    if x.itemsize < 8:
        return format.encode(x.astype(np.float64), rounding)
    nearest, error = _two_sum((x >> 32).astype(np.float64) * 2.0**32, (x & 0xFFFFFFFF).astype(np.float64))
    if format is not FLOAT64:
        return format.encode(_to_odd(nearest, error), rounding)
    if rounding is not Rounding.NEAREST_EVEN:
        nearest = _exactly(lambda value: value, (x,), rounding, error != 0, nearest)
    return format.encode(nearest)


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum, and exactly what it lost."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def _to_odd(nearest: Array, error: Array) -> Array:
    if not some(error):
        return nearest
    moves = (np.abs(error) > 0) & (nearest.view(np.int64) & 1 == 0)
    return np.where(moves, np.nextafter(nearest, np.copysign(np.inf, error)), nearest)


def _halves(x: Array) -> tuple[Array, Array]:
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def _fma64(a: Array, b: Array, c: Array, rounding: Rounding) -> Array:
    """Boldo and Melquiond's emulation, which holds when rounding to nearest far from the ends of the range."""
    product = a * b
    (a1, a0), (b1, b0) = _halves(a), _halves(b)
    product_error = ((a1 * b1 - product) + a1 * b0 + a0 * b1) + a0 * b0
    total, total_error = _two_sum(product, c)
    rest = _to_odd(*_two_sum(total_error, product_error))
    result = np.where(rest == 0, total, total + rest)
    finite_factors = np.isfinite(a) & np.isfinite(b)
    ordinary = finite_factors & np.isfinite(c) & (a != 0) & (b != 0)
    easy = ordinary & np.isfinite(result) & (np.abs(product) > 1e-250) & (rounding is Rounding.NEAREST_EVEN)
    result = np.where(easy, result, np.where(finite_factors & np.isinf(c), c, total))
    return _exactly(lambda x, y, z: x * y + z, (a, b, c), rounding, ordinary & ~easy, result)


def _rational_root(x: Fraction) -> Fraction:
    """The square root, or a number too close to it for any rounding to tell them apart."""
    scaled = int(x * 4**1200)
    root = math.isqrt(scaled)
    return Fraction(2 * root + (root * root != scaled), 2**1201)


def _exactly(
    function: Callable[..., Any], operands: tuple[Array, ...], rounding: Rounding, where: Array, otherwise: Array
) -> Array:
    result = otherwise.copy()
    for i in np.flatnonzero(where):
        if exact := function(*(Fraction(operand[i].item()) for operand in operands)):
            result[i] = _round_rational(exact, rounding)
    return result


def _round_rational(exact: Fraction, rounding: Rounding) -> float:
    try:
        nearest = float(exact)
    except OverflowError:
        nearest = math.inf if exact > 0 else -math.inf
    if rounding is Rounding.NEAREST_EVEN or nearest == exact:
        return nearest
    upwards = rounding is Rounding.UP or (rounding is Rounding.ZERO and exact < 0)
    return math.nextafter(nearest, math.inf if upwards else -math.inf) if (nearest < exact) == upwards else nearest
