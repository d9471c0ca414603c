"""Conversions, and the way between a type's form in memory and its form in a register.

A float narrower than 32 bits lives in a register as the float32 of the same value, and in memory as an integer.
"""

from __future__ import annotations

import math

from tilewright.ir.dtypes import (
    BFLOAT16,
    BOOL,
    FLOAT8_E5M2,
    FLOAT8_E8M0FNU,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    UINT8,
    UINT16,
    UINT32,
    DType,
)
from tilewright.targets.llvm.values import Val


def stored_type(dtype: DType) -> DType:
    if dtype is BOOL or dtype.is_float8:
        return UINT8
    return dtype if dtype.working is dtype else UINT16


def from_stored(raw: Val, dtype: DType) -> Val:
    if dtype is FLOAT16:
        return raw.bits_as(FLOAT16).to(FLOAT32)
    if dtype is BFLOAT16:
        return (raw.to(UINT32) << 16).bits_as(FLOAT32)
    if dtype is FLOAT8_E8M0FNU:
        return raw.code.select(raw.eq(0xFF), math.nan, _power_of_two(raw.to(INT32)))
    if dtype.is_float8:
        return _decode_float8(raw, dtype)
    return raw.ne(0) if dtype is BOOL else raw


def to_stored(value: Val, dtype: DType) -> Val:
    """`value` is one that `dtype` holds exactly."""
    if dtype is FLOAT16:
        return value.to(FLOAT16).bits_as(UINT16)
    if dtype is BFLOAT16:
        return (value.bits_as(UINT32) >> 16).to(UINT16)
    if dtype is FLOAT8_E8M0FNU:
        return (value.bits_as(UINT32) >> 23).to(UINT8)
    return _encode_float8(value, dtype) if dtype.is_float8 else value.to(stored_type(dtype))


def rounded(value: Val, dtype: DType) -> Val:
    """Round the result of arithmetic in `dtype.working` to `dtype`."""
    if dtype is FLOAT16:
        return value.to(FLOAT16).to(FLOAT32)
    if dtype is BFLOAT16:
        bits = value.bits_as(UINT32)
        nearest_even = bits + 0x7FFF + ((bits >> 16) & 1)
        # The carry would turn some NaNs into infinity or zero.
        return (value.code.select(value.ne(value), bits | 0x400000, nearest_even) & 0xFFFF0000).bits_as(FLOAT32)
    if dtype is FLOAT8_E8M0FNU:
        return _round_up_to_power_of_two(value)
    return _round_to_float8(value, dtype) if dtype.is_float8 else value


def convert(value: Val, source: DType, target: DType) -> Val:
    """The meaning is `ir.operators.convert`'s."""
    if source is target:
        return value
    if target is BOOL:
        return value.ne(0)
    if source.is_float and target.is_integer:
        return _saturated(value, target)
    if target.holds(source):
        return value.to(target.working)
    if target.working is not target and not target.working.holds(source):
        # The other narrow floats overflow long before float64 loses a bit of an integer.
        rounds_early = target is BFLOAT16 and source.is_integer and source.bits == 64
        value = _round_to_odd_float32((_round_to_odd_53_bits(value) if rounds_early else value).to(FLOAT64))
    return rounded(value.to(target.working), target)


def widest(value: Val) -> Val:
    return value.to(FLOAT64 if value.dtype.is_float else INT64)


def _saturated(value: Val, target: DType) -> Val:
    select, (lowest, highest) = value.code.select, target.limits
    # Both ends are zero or a power of two, so every float type holds them.
    is_low, is_high = value <= float(lowest), value >= float(highest + 1)
    inside = select(is_low | is_high | value.ne(value), 0.0, value)
    whole = inside.to(INT32 if target.bits < 32 else target).to(target)
    return select(is_low, lowest, select(is_high, highest, whole))


def _round_to_odd_53_bits(integer: Val) -> Val:
    is_large = integer >= 1 << 53
    if integer.dtype.kind == "int":
        is_large |= integer <= -(1 << 53)
    return integer.code.select(is_large, (integer | (integer & 0x7FF) + 0x7FF) >> 11 << 11, integer)


def _round_to_odd_float32(value: Val) -> Val:
    code, nearest = value.code, value.to(FLOAT32)
    back = nearest.to(FLOAT64)
    overshot = code.elementwise("fabs", back) > code.elementwise("fabs", value)
    return ((nearest.bits_as(UINT32) - overshot.to(UINT32)) | back.ne(value).to(UINT32)).bits_as(FLOAT32)


# float8_e8m0fnu is a float32's exponent field, except that 0 means 2⁻¹²⁷.

_LEAST_SCALE = 0x400000


def _power_of_two(exponent: Val) -> Val:
    return (exponent << 23).max(_LEAST_SCALE).bits_as(FLOAT32)


def _round_up_to_power_of_two(value: Val) -> Val:
    select, size = value.code.select, value.bits_as(INT32) & 0x7FFFFFFF
    exponent = select(size <= _LEAST_SCALE, 0, (size.min(254 << 23) + 0x7FFFFF) >> 23)
    return select(value.ne(value), math.nan, _power_of_two(exponent))


# The other 8-bit floats, in integer and float32 arithmetic. No step makes a float32 denormal, which would be slow.


def _round_to_float8(value: Val, dtype: DType) -> Val:
    """To the nearest even value of `dtype`, saturating."""
    code, form = value.code, dtype.format
    assert form
    size = code.elementwise("fabs", value)
    size = code.select(size > form.largest, form.largest, size)
    # Adding a number whose last place is the last place wanted makes the hardware round there.
    exponent = (size.bits_as(INT32) >> 23).max(127 + 1 - form.bias).min(200)
    shifter = ((exponent + 23 - form.fraction_bits) << 23).bits_as(FLOAT32)
    result = code.elementwise("copysign", size + shifter - shifter, value)
    return result + 0.0 if form.nan_is_minus_zero else result


def _encode_float8(value: Val, dtype: DType) -> Val:
    code, form = value.code, dtype.format
    assert form
    size, smallest_normal = code.elementwise("fabs", value), 2.0 ** (1 - form.bias)
    normal = (size.bits_as(INT32) >> 23 - form.fraction_bits) - (127 - form.bias << form.fraction_bits)
    denormal = (size.min(smallest_normal) * (2.0**form.fraction_bits / smallest_normal)).to(INT32)
    magnitude = code.select(size < smallest_normal, denormal, normal.min(0x7C if dtype is FLOAT8_E5M2 else 0x7F))
    sign = (value.bits_as(INT32) >> 24) & 0x80
    if form.nan_is_minus_zero:
        return code.select(value.ne(value), 0x80, code.select(magnitude.eq(0), 0, sign | magnitude)).to(UINT8)
    return (sign | code.select(value.ne(value), 0x7F, magnitude)).to(UINT8)


def _decode_float8(raw: Val, dtype: DType) -> Val:
    code, form, bits = raw.code, dtype.format, raw.to(INT32)
    assert form
    magnitude = bits & 0x7F
    normal = ((magnitude + (127 - form.bias << form.fraction_bits)) << 23 - form.fraction_bits).bits_as(FLOAT32)
    denormal = magnitude.to(FLOAT32) * 2.0 ** (1 - form.bias - form.fraction_bits)
    size = code.select(magnitude < 1 << form.fraction_bits, denormal, normal)
    size = code.select(bits.eq(0x80) if form.nan_is_minus_zero else size > form.largest, math.nan, size)
    if dtype is FLOAT8_E5M2:
        size = code.select(magnitude.eq(0x7C), math.inf, size)
    return (size.bits_as(INT32) | (bits & 0x80) << 24).bits_as(FLOAT32)
