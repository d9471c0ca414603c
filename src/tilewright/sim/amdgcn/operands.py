"""How an ALU instruction's operands come out of registers and go back, with their modifiers.

Picking and placing only move bits, so they serve for a register's poison just as for its value.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from tilewright.sim.amdgcn import slots
from tilewright.sim.amdgcn.decoder import Decoder
from tilewright.sim.formats import FLOAT16, FLOAT32, FLOAT64, Format
from tilewright.sim.lanes import Lanes
from tilewright.sim.program import Array, Fault

File = Any  # arrays by slot: the values, or their poison
Pick = Callable[[File], Array]

# The high words of the flat addresses that lead to the LDS and to scratch memory.
SHARED_APERTURE, PRIVATE_APERTURE = 0x10000, 0x20000
_APERTURES = {"src_shared_base": SHARED_APERTURE << 32, "src_private_base": PRIVATE_APERTURE << 32}
_APERTURES |= {name.replace("base", "limit"): base + 2**32 - 1 for name, base in _APERTURES.items()}

_REAL = re.compile(r"-?\d+\.\d+(e[+-]?\d+)?", re.ASCII)
_INLINE = range(-16, 65)


class Type(NamedTuple):
    """`f32`, `i16` and so on, with `b16` for the bits of a bfloat16; `2f16` for a packed pair, which is an array of two
    rows; `bool`; or `mask`, a bit for each lane."""

    name: str
    bits: int
    packed: bool
    dtype: np.dtype
    raw: np.dtype
    format: Format | None

    def bits_of(self, numbers: Array) -> Array:
        numbers = numbers if numbers.dtype is self.dtype else numbers.astype(self.dtype)
        return numbers if self.dtype is self.raw else numbers.view(self.raw)


@cache
def type_of(name: str) -> Type:
    if name in ("mask", "bool"):
        return Type(name, 64 if name == "mask" else 32, False, np.dtype(bool), np.dtype(bool), None)
    kind, bits = name.removeprefix("2")[0], int(name.removeprefix("2")[1:])
    format = {16: FLOAT16, 32: FLOAT32, 64: FLOAT64}[bits] if kind == "f" else None
    return Type(
        name, bits, name[0] == "2", np.dtype(f"{kind.replace('b', 'u')}{bits // 8}"), np.dtype(f"u{bits // 8}"), format
    )


class Field(NamedTuple):
    shift: int
    bits: int


SELECTS = {f"BYTE_{i}": Field(8 * i, 8) for i in range(4)}
SELECTS |= {"WORD_0": Field(0, 16), "WORD_1": Field(16, 16), "DWORD": Field(0, 32)}


class Source(NamedTuple):
    slots: Sequence[int]
    pick: Pick  # the bits, as an integer of the operand's width
    value: Pick


class Target(NamedTuple):
    slots: Sequence[int]
    place: Callable[[Array, File, Lanes], Sequence[Array]]  # from a result's bits to those of its registers
    merges: bool = False  # whether part of the register stays


def _then(first: Pick, second: Callable[[Array], Array]) -> Pick:
    return lambda file: second(first(file))


def source_slots(d: Decoder, text: str, type: Type, files: str = "sva") -> Sequence[int]:
    words = max(type.bits * (1 + type.packed) // 32, 1)
    if slots.named(text):
        return d.registers(text, words, files)
    if text in _APERTURES:
        value = _APERTURES[text] >> 32 * (words == 1)
    elif _REAL.fullmatch(text):
        size = type.bits // 8 if type.format or type.bits == 64 else 4
        with np.errstate(over="ignore"):
            value = int(np.array(float(text), f"f{size}").view(f"u{size}"))
        value >>= 16 * type.name.endswith("b16")
    else:
        value = d.integer(text, range(-(2**63), 2**64) if words == 2 else range(-(2**31), 2**32))
        if type.name == "f64" and value not in _INLINE and value < 2**32:
            value <<= 32  # a literal gives the high half
        elif type.name == "i64" and 2**31 <= value < 2**32:
            value -= 2**32
    return [d.kernel.constant(value >> 32 * i) for i in range(words)]


def _picker(held: Sequence[int], type: Type, field: Field | None, extends: bool, halves: Sequence[int]) -> Pick:
    low, high = held[0], held[-1]
    if type.name == "mask":
        return lambda file: np.unpackbits(slots.mask_bytes(file[low], file[high]), bitorder="little").view(bool)
    if type.name == "bool":
        return lambda file: file[low] != 0
    if type.packed and type.bits == 32:
        return lambda file: np.array([file[held[half]] for half in halves])
    if type.packed:
        shifts = np.array(halves, np.uint32)[:, None] * 16
        return lambda file: (file[low] >> shifts).astype(np.uint16)
    if type.bits == 64:
        return lambda file: file[high].astype(np.uint64) << 32 | file[low]
    if field and field.bits < 32:
        narrow, shift = np.dtype(f"{'i' if extends else 'u'}{field.bits // 8}"), field.shift
        return lambda file: (file[low] >> shift).astype(narrow).astype(type.raw, copy=False)
    return (lambda file: file[low]) if type.bits == 32 else lambda file: file[low].astype(type.raw)


def source(
    d: Decoder,
    text: str,
    type: Type,
    field: Field | None = None,
    halves: Sequence[int] = (0, 1),
    negated: Sequence[int] = (0, 0),
    instead: int | None = None,
) -> Source:
    """`halves` and `negated` are for the rows of a packed operand. `instead` is a slot to read in place of its own."""
    wrappers = set()
    while match := re.fullmatch(r"(-)([|a-z].*)|(\|)(.+)\||(neg|abs|sext)\((.+)\)", text):
        wrapper, text = (group for group in match.groups() if group)
        wrappers.add({"-": "neg", "|": "abs"}.get(wrapper, wrapper))
    held = source_slots(d, text, type, "s" if type.name == "mask" or d.name[0] == "s" else "sva")
    held = held if instead is None else [instead]
    value = pick = _picker(held, type, field, "sext" in wrappers, halves)
    if type.raw.kind == "b":
        return Source(held, pick, pick)
    sign = type.raw.type(1 << type.bits - 1)
    if "abs" in wrappers:
        value = _then(value, lambda bits: bits & ~sign)
    if "neg" in wrappers:
        value = _then(value, lambda bits: bits ^ sign)
    if any(negated):
        signs = np.array(negated, type.raw)[:, None] * sign
        value = _then(value, lambda bits: bits ^ signs)
    if type.format and not denormal_mode(d, type) & 1:
        value = _then(value, type.format.flush)
    if type.dtype != type.raw:
        value = _then(value, lambda bits: bits.view(type.dtype))
    return Source(held, _then(pick, lambda bits: bits.view(type.dtype)) if type.dtype.kind == "i" else pick, value)


def denormal_mode(d: Decoder, type: Type) -> int:
    """The low bit allows subnormal operands, and the high one subnormal results."""
    return d.mode(4 if type.bits == 32 else 6, 2)


def target(d: Decoder, text: str, type: Type, files: str, field: Field | None = None, unused: str = "PAD") -> Target:
    """`unused` says what becomes of the bits outside `field`: PAD, SEXT or PRESERVE."""
    held = d.registers(text, max(type.bits * (1 + type.packed) // 32, 1), "s" if type.name == "mask" else files)
    if type.name == "mask":
        return Target(held, lambda bits, file, lanes: slots.mask_words(bits & lanes.mask))
    if type.packed and type.bits == 32:
        return Target(held, lambda bits, file, lanes: (bits[0], bits[1]))
    if type.packed:
        return Target(held, lambda bits, file, lanes: (bits[1].astype(np.uint32) << 16 | bits[0],))
    if type.bits == 64:
        return Target(held, lambda bits, file, lanes: (bits.astype(np.uint32), (bits >> 32).astype(np.uint32)))
    if not field or field.bits == 32:
        return Target(held, lambda bits, file, lanes: (bits.astype(np.uint32, copy=False),))
    if unused not in ("PAD", "SEXT", "PRESERVE"):
        raise Fault(f"there is no dst_unused:UNUSED_{unused}")
    narrow = np.dtype(f"{'i' if unused == 'SEXT' else 'u'}{field.bits // 8}")
    others = np.uint32(~((1 << field.bits) - 1 << field.shift) % 2**32)

    def place(bits: Array, file: File, lanes: Lanes) -> Sequence[Array]:
        placed = bits.astype(narrow).astype(np.uint32) << field.shift
        return (placed | file[held[0]] & others if unused == "PRESERVE" else placed,)

    return Target(held, place, unused == "PRESERVE")
