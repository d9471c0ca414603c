"""|x| is reduced to n·π/2 + r with |r| near or below π/4, and n picks among ±sin(r) and ±cos(r)."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache

from tilewright.ir.dtypes import FLOAT32, FLOAT64, INT32, DType
from tilewright.targets.llvm.math import arithmetic
from tilewright.targets.llvm.math.arithmetic import (
    Pair,
    bits_of,
    call_shared,
    fields,
    flipped,
    fma,
    iterate,
    magnitude,
    polynomial,
    sign_bit,
    unless,
)
from tilewright.targets.llvm.math.coefficients import COS, HALF_PI, SIN, TWO_OVER_PI
from tilewright.targets.llvm.values import Val

_HUGE = {FLOAT32: 2.0**18, FLOAT64: 2.0**40}  # Beyond this, three terms of π/2 are too few.


def sin(x: Val) -> Val:
    return flipped(_periodic("sin", _sine, x), sign_bit(x))


def cos(x: Val) -> Val:
    return _periodic("cos", lambda n, r: _sine(n + 1, r), x)


def tan(x: Val) -> Val:
    return flipped(_periodic("tan", _tangent, x), sign_bit(x))


def _sine(n: Val, r: Pair) -> Val:
    sine, cosine = _sine_and_cosine(r)
    return flipped(n.code.select((n & 1).eq(0), sine, cosine), (n & 2) << n.dtype.bits - 2)


def _tangent(n: Val, r: Pair) -> Val:
    (sine, cosine), is_even = _sine_and_cosine(r), (n & 1).eq(0)
    return n.code.select(is_even, sine, -cosine) / n.code.select(is_even, cosine, sine)


def _sine_and_cosine(r: Pair) -> tuple[Val, Val]:
    high, low = r
    square = high * high
    sine = high + fma(high * square, polynomial(square, SIN[high.dtype]), low)
    return sine, fma(fma(high, high, (high + high) * low), polynomial(square, COS[high.dtype]), 1)


def _periodic(name: str, of_reduced: Callable[[Val, Pair], Val], x: Val) -> Val:
    code, size = x.code, magnitude(x)
    usual, limit = of_reduced(*_reduce(size)), _HUGE[x.dtype]

    def exactly(huge: Val) -> Val:
        return call_shared(f"huge_{name}", lambda given: of_reduced(*_reduce_huge(given)), huge, is_cold=True)

    def mend_lane(lane: Val, results: Val) -> tuple[list[Val], Val]:
        mended = code.select(size.lane(lane) > limit, exactly(size.lane(lane)), results.lane(lane))
        return [lane + 1, results.with_lane(lane, mended)], lane < x.lanes - 1

    def mend() -> Sequence[Val]:
        return [exactly(size)] if x.lanes == 1 else iterate([code.const(0, INT32), usual], mend_lane)[1:]

    return unless(size > limit, [usual], mend)[0]


def _reduce(size: Val) -> tuple[Val, Pair]:
    """Cody and Waite's method: subtract n·π/2 a term at a time. The first difference is exact."""
    first, second, third = HALF_PI[size.dtype]
    n, low_bits = arithmetic.nearest_whole(size, 2 / math.pi)
    rough = fma(n, -first, size)
    high = rough - n * second  # Not fused, so that rough - high is exact.
    return low_bits, (high, fma(n, -third, fma(n, -second, rough - high)))


def _reduce_huge(size: Val) -> tuple[Val, Pair]:
    """Payne and Hanek's method, for a scalar: multiply in integers, by just those bits of 2/π that matter."""
    dtype, bits, (fraction_bits, bias) = size.dtype, bits_of(size), fields(size.dtype)
    width, digits = 3 * dtype.bits, fraction_bits + 1

    # The exponent picks a window on 2/π. A shift by halves, unlike a table, needs no memory.
    distance, point = 2 * bias - (bits >> fraction_bits), bias - fraction_bits + width - 2
    window = size.code.const(TWO_OVER_PI >> TWO_OVER_PI.bit_length() - point, _integer(width + bias))
    for step in (1 << place for place in reversed(range(bias.bit_length()))):
        narrower = _integer(width + step - 1)
        window = size.code.select((distance & step).ne(0), (window >> step).to(narrower), window.to(narrower))

    # Quarter turns, with two bits before the point. Whole turns overflow.
    turns = (bits & (1 << fraction_bits) - 1 | 1 << fraction_bits).to(window.dtype) * window
    n, fraction = (turns >> width - 3).to(bits.dtype) + 1 >> 1, turns << 2
    first, second, third = (
        (piece if place == 1 else piece & (1 << digits) - 1).to(dtype) * 2.0 ** (-place * digits)
        for place in (1, 2, 3)
        for piece in [(fraction >> width - place * digits).to(_integer(dtype.bits))]
    )
    high, low = arithmetic.exact_sum(first, second)
    nan_if_infinite = size - size
    return n, arithmetic.pair_product((high + nan_if_infinite, low + third), HALF_PI[dtype])


@cache
def _integer(bits: int) -> DType:
    return DType(f"int{bits}", "int", bits)
