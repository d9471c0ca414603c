"""The scalar operators, each beside its meaning in NumPy.

Constant folding and the interpreter both evaluate through this file, so they cannot disagree. Every operator is total:
integers wrap, division by zero gives zero, and a shift past the width gives zero or the sign.
A float narrower than 32 bits is held as the float32 of the same value.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from enum import StrEnum, auto
from fractions import Fraction
from typing import Any

import numpy as np

from tilewright.ir.dtypes import BFLOAT16, BOOL, FLOAT8_E8M0FNU, FLOAT64, DType

Array = Any
"""A NumPy array or scalar."""


class Op(StrEnum):
    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()
    FLOORDIV = auto()
    FLOORMOD = auto()
    TRUNCDIV = auto()
    TRUNCMOD = auto()
    MIN = auto()
    MAX = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    SHL = auto()
    SHR = auto()
    LT = auto()
    LE = auto()
    EQ = auto()
    NE = auto()
    NEG = auto()
    NOT = auto()
    ABS = auto()
    FLOOR = auto()
    CEIL = auto()
    TRUNC = auto()
    RINT = auto()
    SQRT = auto()
    RSQRT = auto()
    EXP = auto()
    EXP2 = auto()
    LOG = auto()
    LOG2 = auto()
    TANH = auto()
    ERF = auto()
    POW = auto()
    LOG10 = auto()
    LOG1P = auto()
    SIN = auto()
    COS = auto()
    TAN = auto()
    FMOD = auto()
    COPYSIGN = auto()
    POPCOUNT = auto()
    CLZ = auto()
    FMA = auto()
    IEEE_DIV = auto()
    IEEE_SQRT = auto()
    ATAN2 = auto()
    ASIN = auto()
    ACOS = auto()
    SINH = auto()
    COSH = auto()
    ASINH = auto()
    ACOSH = auto()
    ATANH = auto()
    HYPOT = auto()


COMPARISONS = frozenset({Op.LT, Op.LE, Op.EQ, Op.NE})
_SELECTING = frozenset({Op.MIN, Op.MAX, Op.NEG, Op.ABS, Op.FLOOR, Op.CEIL, Op.TRUNC, Op.RINT})

_EXACT: dict[Op, Callable[..., Array]] = {
    Op.ADD: np.add,
    Op.SUB: np.subtract,
    Op.MUL: np.multiply,
    Op.DIV: np.divide,
    Op.FLOORDIV: np.floor_divide,
    Op.FLOORMOD: np.remainder,
    Op.TRUNCDIV: lambda a, b: (a - np.fmod(a, b)) // b,
    Op.TRUNCMOD: np.fmod,
    # A NaN loses to a number, and -0 is less than +0.
    Op.MIN: lambda a, b: np.where((a < b) | (b != b) | (a == b) & np.signbit(a), a, b),
    Op.MAX: lambda a, b: np.where((a > b) | (b != b) | (a == b) & np.signbit(b), a, b),
    Op.AND: np.bitwise_and,
    Op.OR: np.bitwise_or,
    Op.XOR: np.bitwise_xor,
    Op.SHL: np.left_shift,
    Op.SHR: np.right_shift,
    Op.LT: np.less,
    Op.LE: np.less_equal,
    Op.EQ: np.equal,
    Op.NE: np.not_equal,
    Op.NEG: np.negative,
    Op.NOT: np.invert,
    Op.ABS: np.abs,
    Op.FLOOR: np.floor,
    Op.CEIL: np.ceil,
    Op.TRUNC: np.trunc,
    Op.RINT: np.rint,
    Op.SQRT: np.sqrt,
    Op.COPYSIGN: np.copysign,
    # Fast math neither approximates these, nor fuses them with another.
    Op.FMA: lambda a, b, c: _fma(a, b, c),
    Op.IEEE_DIV: np.divide,
    Op.IEEE_SQRT: np.sqrt,
    Op.POPCOUNT: lambda a: np.bitwise_count(a.view(f"u{a.itemsize}")),
    Op.CLZ: lambda a: sum((a.view(f"u{a.itemsize}") >> shift == 0).astype(int) for shift in range(8 * a.itemsize)),
}

APPROXIMATE: dict[Op, Callable[..., Array]] = {
    Op.RSQRT: lambda a: 1 / np.sqrt(a),
    Op.EXP: np.exp,
    Op.EXP2: np.exp2,
    Op.LOG: np.log,
    Op.LOG2: np.log2,
    Op.TANH: np.tanh,
    Op.ERF: np.vectorize(math.erf, otypes=[np.float64]),
    Op.POW: np.float_power,  # `np.power` takes a lone 0.5 for a square root, which differs at -∞ and -0.
    Op.LOG10: np.log10,
    Op.LOG1P: np.log1p,
    Op.SIN: np.sin,
    Op.COS: np.cos,
    Op.TAN: np.tan,
    Op.FMOD: np.fmod,
    Op.ATAN2: np.arctan2,
    Op.ASIN: np.arcsin,
    Op.ACOS: np.arccos,
    Op.SINH: np.sinh,
    Op.COSH: np.cosh,
    Op.ASINH: np.arcsinh,
    Op.ACOSH: np.arccosh,
    Op.ATANH: np.arctanh,
    Op.HYPOT: np.hypot,
}
"""Operators that a target may get wrong in the last bits. Their meaning is the float64 result, rounded."""


def result_type(op: Op, operand: DType) -> DType:
    return BOOL if op in COMPARISONS else operand


def rounds(op: Op, dtype: DType) -> bool:
    """Whether a result must be fitted to its type. An exact one is left alone, so that an 8-bit infinity stays one."""
    lacks_minus_zero = dtype is FLOAT8_E8M0FNU or (dtype.format is not None and dtype.format.nan_is_minus_zero)
    return op not in COMPARISONS and (op not in _SELECTING or lacks_minus_zero)


def evaluate(op: Op, dtype: DType, *operands: Array) -> Array:
    """Apply `op` to operands of type `dtype`. Call it with NumPy's floating-point warnings off."""
    meaning, working = (APPROXIMATE[op], FLOAT64) if op in APPROXIMATE else (_EXACT[op], dtype.working)
    result = meaning(*(np.asarray(operand, working.numpy) for operand in operands))
    return convert(result, working, dtype) if rounds(op, dtype) else result


def convert(value: Array, source: DType, target: DType) -> Array:
    """Floats round to nearest even, and saturate if of 8 bits. To an integer they truncate and saturate; NaN is 0."""
    value = np.asarray(value, source.working.numpy)
    if source is target:
        return value
    if target is BOOL:
        return value != 0
    if source.is_float and target.is_integer:
        lowest, highest = (target.numpy.type(limit) for limit in target.limits)
        value = value.astype(np.float64)
        inside = np.where((value > lowest) & (value < highest), value, 0).astype(target.numpy)
        return np.where(value <= lowest, lowest, np.where(value >= highest, highest, inside))
    if target.working is not target and not target.working.holds(source):
        value = _round_to_odd_float32((value if source.is_float else _with_53_bits(value)).astype(np.float64))
    value = value.astype(target.working.numpy)
    if target is FLOAT8_E8M0FNU:  # As in CUDA, the magnitude rounds up, so that what it scales stays in range.
        fraction, exponent = np.frexp(np.clip(np.abs(value), 2.0**-127, 2.0**127))
        return np.ldexp(np.ceil(2 * fraction), exponent - 1)
    if target.format and target.is_float8:
        value = np.clip(value, -target.format.largest, target.format.largest)
    if target is BFLOAT16:
        bits = value.view(np.uint32)
        nearest_even = np.asarray((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)
        return np.where(np.isnan(value), np.float32("nan"), nearest_even)
    return value.astype(target.numpy).astype(target.working.numpy)


def reinterpret(value: Array, source: DType, target: DType) -> Array:
    return np.asarray(value).astype(source.numpy).view(target.numpy).astype(target.working.numpy)


def _fma(a: Array, b: Array, c: Array) -> Array:
    """A float32 product is exact in float64. The sum is rounded to odd there, so that narrowing it rounds only once."""
    if a.dtype == np.float64:
        return np.vectorize(_fma_float64, otypes=[np.float64])(a, b, c)
    product = a.astype(np.float64) * b
    total = np.asarray(product + c)
    from_c = total - product
    error = (product - (total - from_c)) + (c - from_c)
    moves = (total.view(np.uint64) % 2 == 0) & (abs(error) > 0)
    return np.where(moves, np.nextafter(total, error * np.inf), total).astype(np.float32)


def _fma_float64(a: float, b: float, c: float) -> float:
    if not (a and b and math.isfinite(a) and math.isfinite(b)):
        return a * b + c
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    return float(exact) if abs(exact) < 2**1024 - 2**970 else math.inf if exact > 0 else -math.inf


def _with_53_bits(value: Array) -> Array:
    """An integer that float64 holds, and that rounds to a narrow float as `value` does."""
    if value.itemsize < 8:
        return value
    low = value.dtype.type(0x7FF)
    return np.where(np.abs(value.astype(np.float64)) < 2**53, value, (value | (value & low) + low) & ~low)


def _round_to_odd_float32(value: Array) -> Array:
    """Keep inexactness in the last bit, so that rounding on to a narrower type is as good as rounding once."""
    nearest = value.astype(np.float32)
    truncated = nearest.view(np.uint32) - (np.abs(nearest) > np.abs(value))
    return np.asarray(truncated | (nearest != value)).view(np.float32)
