"""The 8-bit floats, in integer and float32 arithmetic. No step makes a float32 denormal, which would be slow."""

from __future__ import annotations

import math

from tilewright.ir.dtypes import FLOAT8_E5M2, FLOAT32, INT32, UINT8, DType
from tilewright.targets.llvm.builder import Val


def rounded(value: Val, dtype: DType) -> Val:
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


def encode(value: Val, dtype: DType) -> Val:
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


def decode(raw: Val, dtype: DType) -> Val:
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
