"""A point's angle and distance. The inverse sine and cosine are the angles of points on the unit circle."""

from __future__ import annotations

import math

from tilewright.targets.llvm.math.arithmetic import fields, fma, magnitude, polynomial, sign_bit, sqrt, with_sign_of
from tilewright.targets.llvm.math.coefficients import ATAN, HALF_PI
from tilewright.targets.llvm.values import Val


def atan2(y: Val, x: Val) -> Val:
    """The point is reflected into the first octant, and its angle there is taken from or added to quarter turns."""
    select, across, up = x.code.select, magnitude(x), magnitude(y)
    is_steep, is_behind, one = up > across, sign_bit(x).ne(0), x.code.const(1, x.dtype)
    slope = select(is_steep, across, up) / select(is_steep, up, across)
    slope = select(up.eq(across), select(up.eq(0), up, one), slope)  # Two zeros or two infinities divide to NaN.
    slope = select(is_steep ^ is_behind, -slope, slope)
    square = slope * slope
    quarters, (high, low, _) = select(is_steep, one, select(is_behind, one + one, 0.0)), HALF_PI[x.dtype]
    angle = fma(slope * square, polynomial(square, ATAN[x.dtype]), fma(quarters, low, slope))
    return with_sign_of(y, fma(quarters, high, angle))


def asin(x: Val) -> Val:
    return atan2(x, sqrt(fma(-x, x, 1)))


def acos(x: Val) -> Val:
    return atan2(sqrt(fma(-x, x, 1)), x)


def hypot(x: Val, y: Val) -> Val:
    """Both are scaled by a power of two where the larger one's square could overflow or lose bits."""
    select, (_, bias), a, b = x.code.select, fields(x.dtype), magnitude(x), magnitude(y)
    large, small = select(a < b, b, a), select(a < b, a, b)
    limit, factor = 2.0 ** (bias // 3), 2.0 ** (bias * 3 // 4)

    def scaled(value: Val, if_huge: float) -> Val:
        return value * select(large > limit, if_huge, select(large < 1 / limit, 1 / if_huge, x.code.const(1, x.dtype)))

    first, second = scaled(large, 1 / factor), scaled(small, 1 / factor)
    return select(a.eq(math.inf) | b.eq(math.inf), math.inf, scaled(sqrt(fma(first, first, second * second)), factor))
