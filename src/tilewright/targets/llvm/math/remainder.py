"""The exact remainder, by long division. One step is enough unless the quotient has more bits than a float."""

from __future__ import annotations

from tilewright.targets.llvm.math.arithmetic import fields, fma, iterate, magnitude, with_sign_of
from tilewright.targets.llvm.values import Val


def fmod(x: Val, y: Val) -> Val:
    code, divisor, huge = x.code, magnitude(y), 2.0 ** (fields(x.dtype)[1] - 1)

    def subtract_multiple(rest: Val) -> tuple[list[Val], Val]:
        size, multiple = magnitude(rest), divisor
        for _ in range(2):  # So that the quotient cannot overflow.
            multiple = code.select(size > multiple * huge, multiple * huge, multiple)
        # What a rounded quotient leaves is always a float, though it may be negative.
        rest = code.select(size < divisor, rest, fma(-code.elementwise("trunc", rest / multiple), multiple, rest))
        return [rest], (magnitude(rest) >= divisor).any()

    (rest,) = iterate([magnitude(x)], subtract_multiple)
    return with_sign_of(x, code.select(rest < 0, rest + divisor, rest))
