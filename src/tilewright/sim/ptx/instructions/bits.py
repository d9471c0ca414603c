"""Logic, shifts and bit fields. NumPy, like PTX, lets a shift go past the width."""

from __future__ import annotations

import numpy as np

from tilewright.sim.elementwise import Function, bitwise, elementwise, moved_by
from tilewright.sim.program import Array, Step
from tilewright.sim.ptx.decoder import Decoder, instruction
from tilewright.sim.ptx.types import B32, BITS, INTEGERS, Type

LOGIC: dict[str, Function] = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}

# For each value of the selector's low two bits, the selector that does the same in the default mode.
_PERMUTATIONS = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}
_REVERSED_BYTES = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint8)


@instruction(*LOGIC, "not")
def logic(d: Decoder) -> Step:
    type, function = d.type("pred", *BITS), LOGIC.get(d.name, np.invert)
    return elementwise(function, *d.plain(type, *[type] * (1 if d.name == "not" else 2)), bitwise(function))


@instruction("cnot")
def logical_not(d: Decoder) -> Step:
    type = d.type(*BITS)
    return elementwise(lambda a: (a == 0).astype(type.raw), *d.plain(type, type))


@instruction("lop3")
def lookup_table(d: Decoder) -> Step:
    d.type("b32")
    target, *sources, table = d.operands(5)
    rows = [row for row in range(8) if d.integer(table, range(256)) >> row & 1]

    def function(a: Array, b: Array, c: Array) -> Array:
        result = np.zeros_like(a)
        for row in rows:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return elementwise(function, d.target(target, B32), [d.source(each, B32) for each in sources], bitwise(function))


@instruction("shl", "shr")
def shift(d: Decoder) -> Step:
    type = d.type(*BITS, *INTEGERS * (d.name == "shr"))
    operator, element = np.left_shift if d.name == "shl" else np.right_shift, type.element

    def general(a: Array, count: Array) -> Array:
        shifted: Array = operator(a.view(element), np.minimum(count, type.bits).astype(element))
        return shifted.view(type.raw)

    function = general if type.signed or type.bits < 32 else operator
    return elementwise(function, *d.plain(type, type, B32), moved_by(function, [1]))


@instruction("shf")
def funnel_shift(d: Decoder) -> Step:
    left, clamps = d.choice("l", "r") == "l", d.choice("clamp", "wrap") == "clamp"

    def function(low: Array, high: Array, count: Array) -> Array:
        both, count = high.astype(np.uint64) << 32 | low, np.minimum(count, 32) if clamps else count & 31
        return np.asarray(both << count >> 32 if left else both >> count).astype(np.uint32)

    return elementwise(function, *d.plain(d.type("b32"), B32, B32, B32), moved_by(function, [2]))


def _low_bits(count: Array, type: Type) -> Array:
    return np.asarray((type.raw.type(1) << count.astype(type.raw)) - 1)


def _extract(a: Array, position: Array, length: Array, type: Type) -> Array:
    position, length = position & 0xFF, length & 0xFF
    if not type.signed:
        return np.asarray(a >> position & _low_bits(length, type))
    field: Array = (a.view(type.element) >> position.astype(type.element)).view(type.raw)
    negative = (length > 0) & (field >> np.minimum(length - 1, type.bits - 1) & 1 != 0)
    return np.where(negative, field | ~_low_bits(length, type), field & _low_bits(length, type))


@instruction("bfe")
def extract_field(d: Decoder) -> Step:
    type = d.type("u32", "u64", "s32", "s64")

    def function(a: Array, position: Array, length: Array) -> Array:
        return _extract(a, position, length, type)

    return elementwise(function, *d.plain(type, type, B32, B32), moved_by(function, [1, 2]))


@instruction("szext")
def extend(d: Decoder) -> Step:
    clamps, type = d.choice("clamp", "wrap") == "clamp", d.type("u32", "s32")

    def function(a: Array, length: Array) -> Array:
        return _extract(a, np.zeros_like(a), np.minimum(length, 32) if clamps else length & 31, type)

    return elementwise(function, *d.plain(type, type, B32), moved_by(function, [1]))


@instruction("bfi")
def insert_field(d: Decoder) -> Step:
    type = d.type("b32", "b64")

    def function(field: Array, into: Array, position: Array, length: Array) -> Array:
        mask = _low_bits(length & 0xFF, type) << (position & 0xFF)
        return np.asarray(into & ~mask | field << (position & 0xFF) & mask)

    return elementwise(function, *d.plain(type, type, type, B32, B32), moved_by(function, [2, 3]))


@instruction("bmsk")
def bit_mask(d: Decoder) -> Step:
    limit: Function = (lambda x: np.minimum(x, 32)) if d.choice("clamp", "wrap") == "clamp" else (lambda x: x & 31)
    return elementwise(lambda a, b: _low_bits(limit(b), B32) << limit(a), *d.plain(d.type("b32"), B32, B32))


@instruction("prmt")
def permute_bytes(d: Decoder) -> Step:
    mode = d.option(*_PERMUTATIONS)
    table, places = np.array(_PERMUTATIONS[mode] if mode else (), np.uint32), np.arange(0, 16, 4, dtype=np.uint32)

    def function(a: Array, b: Array, selector: Array) -> Array:
        digits = (table[selector & 3] if mode else selector)[:, None] >> places
        chosen = ((b.astype(np.uint64) << 32 | a)[:, None] >> (digits & 7) * 8).astype(np.int8)
        return np.asarray(np.where(digits & 8, chosen >> 7, chosen)).view(np.uint32).ravel()

    return elementwise(function, *d.plain(d.type("b32"), B32, B32, B32), moved_by(function, [2]))


@instruction("brev")
def reverse(d: Decoder) -> Step:
    type = d.type("b32", "b64")

    def function(a: Array) -> Array:
        return _REVERSED_BYTES[a.byteswap().view(np.uint8)].view(type.raw)

    return elementwise(function, *d.plain(type, type), moved_by(function))


def _bit_length(a: Array) -> Array:
    for distance in (1, 2, 4, 8, 16, 32):
        a = a | a >> distance
    return np.bitwise_count(a).astype(np.uint32)


@instruction("popc", "clz")
def count(d: Decoder) -> Step:
    type = d.type("b32", "b64")
    if d.name == "popc":
        return elementwise(lambda a: np.bitwise_count(a).astype(np.uint32), *d.plain(B32, type))
    return elementwise(lambda a: type.bits - _bit_length(a), *d.plain(B32, type))


@instruction("bfind")
def find_highest(d: Decoder) -> Step:
    as_shift, type = d.flag("shiftamt"), d.type("u32", "u64", "s32", "s64")

    def function(a: Array) -> Array:
        length = _bit_length(np.where(a.view(type.element) < 0, ~a, a))
        return np.where(as_shift & (length > 0), type.bits - length, length - 1)

    return elementwise(function, *d.plain(B32, type))


@instruction("fns")
def find_nth_set(d: Decoder) -> Step:
    def one(mask: int, base: int, offset: int) -> int:
        places = range(base, base + 1) if offset == 0 else range(base, 32) if offset > 0 else range(base, -1, -1)
        found, skipped = [place for place in places if mask >> place & 1], max(abs(offset) - 1, 0)
        return found[skipped] if skipped < len(found) else 0xFFFFFFFF

    def function(mask: Array, base: Array, offset: Array) -> Array:
        return np.array(list(map(one, mask.tolist(), (base & 31).tolist(), offset.view(np.int32).tolist())), np.uint32)

    return elementwise(function, *d.plain(d.type("b32"), B32, B32, B32))
