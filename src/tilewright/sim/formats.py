"""Floating-point formats: from bits to numbers, and from numbers to bits in every rounding mode."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

import numpy as np

from tilewright.caching import cached_property
from tilewright.sim.program import Array


class Rounding(Enum):
    NEAREST_EVEN = "nearest even"
    NEAREST_AWAY = "nearest away"
    ZERO = "zero"
    DOWN = "down"
    UP = "up"

    def to_integer(self, x: Array) -> Array:
        if self is Rounding.NEAREST_AWAY:
            whole = np.trunc(x)
            return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)
        result: Array = _TO_INTEGER[self](x)
        return result

    def shrinks(self, negative: Array) -> Array:
        """Where this mode moves towards zero, so that it overflows to the largest finite number."""
        if self in (Rounding.DOWN, Rounding.UP):
            return negative if self is Rounding.UP else ~negative
        return np.full(negative.shape, self is Rounding.ZERO)


_TO_INTEGER = {Rounding.NEAREST_EVEN: np.rint, Rounding.ZERO: np.trunc, Rounding.DOWN: np.floor, Rounding.UP: np.ceil}


@dataclass(frozen=True)
class Format:
    exponent_bits: int
    mantissa_bits: int
    bias: int
    largest: int  # the encoding of the largest finite number
    infinity: int | None
    nan: int  # the encoding of the NaN that arithmetic gives. If it is the sign bit alone, there is no negative zero
    native: type[np.floating] | None = None

    @cached_property
    def sign(self) -> int:
        return 1 << self.exponent_bits + self.mantissa_bits

    @cached_property
    def storage(self) -> np.dtype:
        return np.min_scalar_type(self.sign)

    def decode(self, bits: Array) -> Array:
        """The numbers, as float32 where that holds them all."""
        if self.storage.itemsize <= 2:
            return self._table.take(bits)
        return bits.view(self.native) if self.native else (bits << 23 - self.mantissa_bits).view(np.float32)

    def encode(self, x: Array, rounding: Rounding = Rounding.NEAREST_EVEN, saturate: bool = False) -> Array:
        """Round once. `saturate` turns what would be infinite into the largest finite number."""
        if self.native and not saturate and (rounding is Rounding.NEAREST_EVEN or x.dtype == self.native):
            return x.astype(self.native, copy=False).view(self.storage)
        x = x.astype(np.float64, copy=False)
        finite, negative = np.isfinite(x), np.signbit(x)
        lowest = 1 - self.bias
        exponent = np.where(x == 0, lowest, np.maximum(np.frexp(x)[1] - 1, lowest))
        steps = np.abs(rounding.to_integer(np.ldexp(np.where(finite, x, 0), self.mantissa_bits - exponent)))
        # The leading one of a normal number, and any carry out of the mantissa, add to the exponent field.
        code = ((exponent - lowest).astype(np.int64) << self.mantissa_bits) + steps.astype(np.int64)
        overflows = (code > self.largest) | ~finite
        if overflows.any():
            stays_finite = saturate | finite & rounding.shrinks(negative)
            code = np.where(overflows, np.where(stays_finite, self.largest, self.infinity or self.nan), code)
        if self.nan == self.sign:
            negative = negative & (code != 0)
        return np.where(np.isnan(x), self.nan, code | negative * self.sign).astype(self.storage)

    def flush(self, bits: Array) -> Array:
        """Subnormal numbers become zeros of the same sign."""
        return np.where(bits & self.sign - (1 << self.mantissa_bits), bits, bits & self.sign)

    @cached_property
    def _table(self) -> Array:
        codes = np.arange(2 * self.sign)
        magnitude = codes % self.sign
        exponent, mantissa = np.divmod(magnitude, 1 << self.mantissa_bits)
        significand = np.where(exponent, mantissa + (1 << self.mantissa_bits), mantissa)
        values = np.ldexp(significand.astype(np.float64), np.maximum(exponent, 1) - self.bias - self.mantissa_bits)
        values[(magnitude > self.largest) | (codes == self.nan)] = np.nan
        values[magnitude == self.infinity] = np.inf
        return np.asarray(np.where(codes >= self.sign, -values, values), np.float32)


def _ieee(exponent_bits: int, mantissa_bits: int, native: type[np.floating] | None = None) -> Format:
    infinity = (1 << exponent_bits) - 1 << mantissa_bits
    nan = infinity + (1 << mantissa_bits) - 1
    return Format(exponent_bits, mantissa_bits, (1 << exponent_bits - 1) - 1, infinity - 1, infinity, nan, native)


FLOAT64 = _ieee(11, 52, np.float64)
FLOAT32 = _ieee(8, 23, np.float32)
TFLOAT32 = _ieee(8, 10)
FLOAT16 = _ieee(5, 10, np.float16)
BFLOAT16 = _ieee(8, 7)
E5M2 = _ieee(5, 2)
E4M3 = Format(4, 3, bias=7, largest=0x7E, infinity=None, nan=0x7F)
