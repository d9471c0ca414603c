"""Functions of bits that the scalar and the vector unit share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.sim.elementwise import Function, Rule, moved_by
from tilewright.sim.program import Array

LOGIC: dict[str, Function] = {
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "andn2": lambda a, b: a & ~b,
    "orn2": lambda a, b: a | ~b,
    "nand": lambda a, b: ~(a & b),
    "nor": lambda a, b: ~(a | b),
    "xnor": lambda a, b: ~(a ^ b),
}

_REVERSED = np.packbits(np.unpackbits(np.arange(256, dtype=np.uint8)), bitorder="little")


def moving(function: Function, *controls: int) -> tuple[Function, Rule]:
    """A function that only moves bits, as the operands at the positions `controls` direct, and its rule."""
    return function, moved_by(function, controls)


def unchanged(a: Array) -> Array:
    return a


def shift_left(a: Array, count: Array) -> Any:
    return a << (count & 8 * a.itemsize - 1).astype(a.dtype, copy=False)


def shift_right(a: Array, count: Array) -> Any:
    return a >> (count & 8 * a.itemsize - 1).astype(a.dtype, copy=False)


def shifting(shift: Function, reverse: bool = False) -> tuple[Function, Rule]:
    """Only the low bits of the count matter, so the others may be undefined."""
    moved = moved_by(shift, (1,))

    def rule(values: Sequence[Array], poison: Sequence[Array]) -> Any:
        (a, count), (spoiled, unknown) = (each[::-1] if reverse else each for each in (values, poison))
        return moved((a, count), (spoiled, unknown & 8 * a.itemsize - 1))

    return (lambda count, a: shift(a, count)) if reverse else shift, rule


def extract(a: Array, offset: Array, width: Array) -> Array:
    """A field, extended as the type of `a` says."""
    bits = 8 * a.itemsize
    spare = (bits - np.minimum(width, bits)).astype(a.dtype)
    return np.where(width == 0, 0, shift_right(a, offset) << spare >> spare)


def field_mask(width: Array, offset: Array) -> Any:
    return shift_left(shift_left(np.ones_like(width), width) - 1, offset)


def reverse(a: Array) -> Array:
    return _REVERSED.take(np.ascontiguousarray(a).view(np.uint8)).view(a.dtype).byteswap()


def lowest_one(a: Array) -> Array:
    return np.where(a == 0, -1, np.bitwise_count((a & -a) - 1).astype(np.int32))


def leading_zeros(a: Array) -> Array:
    """For a signed number, this counts the leading bits that equal its sign. -1 if that is all of them."""
    if a.dtype.kind == "i":
        a = np.where(a < 0, ~a, a).view(f"u{a.itemsize}")
    return lowest_one(reverse(a))


def high_product(a: Array, b: Array) -> Any:
    return a.astype(f"{a.dtype.kind}8") * b >> 32


def add_with_carry(a: Array, b: Array, carry: Any = 0) -> tuple[Array, Array]:
    total = a.astype(np.int64) + b + carry
    return total, total >> 32 != 0


def subtract_with_borrow(a: Array, b: Array, borrow: Any = 0) -> tuple[Array, Array]:
    total = a.astype(np.int64) - b - borrow
    return total, total < 0


def equality(values: Sequence[Array], poison: Sequence[Array]) -> Any:
    """The rule for == and !=, which one defined bit that differs settles."""
    unknown = poison[0] | poison[1]
    return (unknown != 0) & ((values[0] ^ values[1]) & ~unknown == 0)
