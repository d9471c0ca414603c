"""The three instructions that make Newton's iteration into IEEE division.

v_div_scale moves the operands away from the ends of the range, v_div_fmas takes the last step and scales the quotient
back, and v_div_fixup settles the special cases. The manual's pseudocode for the first two disagrees with itself about
the factors; these are the ones with which the sequence divides correctly.
"""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any

import numpy as np

from tilewright.sim.amdgcn.alu import define
from tilewright.sim.amdgcn.instructions.floats import fma
from tilewright.sim.program import Array

# By size: the power of two to scale by, and the difference of exponents from which a quotient counts as huge.
_STEP, _HUGE = {4: 64, 8: 128}, {4: 96, 8: 768}


def _exponent(x: Array) -> Any:
    return (np.abs(x).view(f"i{x.itemsize}") >> np.finfo(x.dtype).nmant).astype(np.int32)


def _scale(x: Array, denominator: Array, numerator: Array) -> tuple[Array, Array]:
    info, step = np.finfo(x.dtype), _STEP[x.itemsize]
    huge = _exponent(numerator) - _exponent(denominator) >= _HUGE[x.itemsize]
    tiny, tiny_reciprocal = np.abs(numerator / denominator) < info.tiny, np.abs(1 / denominator) < info.tiny
    cases = [  # the condition, the power for this operand, and whether the quotient changes
        (huge, step * (x == denominator), True),
        (np.abs(denominator) < info.tiny, step, False),
        (tiny_reciprocal & tiny, -step * (x == denominator), True),
        (tiny_reciprocal, -step, False),
        (tiny, step * (x == numerator), True),
        (_exponent(numerator) <= info.nmant + 1, step, False),
    ]
    conditions, powers, changes = zip(*cases, strict=True)
    zero = (numerator == 0) | (denominator == 0)
    scaled = np.ldexp(x, np.select(conditions, powers, 0).astype(np.int32))
    return np.where(zero, np.nan, scaled), np.select(conditions, changes, False) & ~zero


def _last_step(a: Array, b: Array, quotient: Array, scaled: Array) -> Array:
    step, result = _STEP[a.itemsize], fma(a, b, quotient)
    shrinks = scaled & (np.abs(quotient) < 1) & np.isfinite(result)
    result = np.where(scaled & ~shrinks, np.ldexp(result, step), result)
    unit = Fraction(float(np.finfo(a.dtype).smallest_subnormal))
    for i in np.flatnonzero(shrinks):  # a subnormal quotient must be rounded only once
        exact = (Fraction(float(a[i])) * Fraction(float(b[i])) + Fraction(float(quotient[i]))) / 2**step
        result[i] = math.copysign(round(exact / unit) * unit, result[i])
    return result


def _fix_up(quotient: Array, denominator: Array, numerator: Array) -> Array:
    plain = numerator / denominator
    special = ~np.isfinite(numerator) | ~np.isfinite(denominator) | (numerator == 0) | (denominator == 0)
    info = np.finfo(quotient.dtype)
    underflows = _exponent(numerator) - _exponent(denominator) < info.minexp - info.nmant - 1
    magnitude = np.where(underflows, 0, np.where(np.isfinite(quotient), quotient, np.inf))
    return np.where(special, plain, np.copysign(magnitude, plain))


for _t in ("f32", "f64"):
    define(f"v_div_scale_{_t}", f"{_t} mask = {_t} {_t} {_t}", _scale)
    define(f"v_div_fmas_{_t}", f"{_t} = {_t} {_t} {_t} mask@vcc", _last_step)
    define(f"v_div_fixup_{_t}", f"{_t} = {_t} {_t} {_t}", _fix_up)
define("v_div_fixup_f16", "f16 = f16 f16 f16", _fix_up, keeps_half=True)
define("v_div_fixup_legacy_f16", "f16 = f16 f16 f16", _fix_up)
