"""The multiply-add of a GEMM or a dot product: an FMA, or a sum of several narrow products in each lane."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from operator import add
from typing import NamedTuple

from tilewright.ir.dtypes import BFLOAT16, FLOAT32, INT8, INT16, INT32, UINT8, UINT16, DType
from tilewright.targets.cpu.isa import InstructionSet
from tilewright.targets.llvm.values import Val, concatenated


@dataclass(frozen=True)
class Multiplier:
    """Operands are held as `storage`. A lane is one `word`, with `group` neighbours along K in it."""

    name: str
    storage: DType
    word: DType
    step: Callable[[Val, Val, Val], Val]
    """Adds the products of the left and right words to an accumulator."""
    left_bias: int = 0
    """Bits to flip in each left word, where the instruction wants it unsigned. That adds 128 to every element."""

    @property
    def group(self) -> int:
        return self.word.bits // self.storage.bits


@cache
def plain(accumulator: DType) -> Multiplier:
    def step(a: Val, b: Val, running: Val) -> Val:
        return a.code.elementwise("fma", a, b, running) if accumulator.is_float else a * b + running

    return Multiplier(accumulator.name, accumulator, accumulator, step)


def multiplier(operands: DType, accumulator: DType, isa: InstructionSet) -> Multiplier:
    """The fastest that this CPU has."""
    fitting = (
        unit for name, takes, unit in _FASTEST_FIRST if name in isa.extensions and (operands, accumulator) in takes
    )
    return next(fitting, plain(accumulator))


def native_dtypes(isa: InstructionSet) -> tuple[str, ...]:
    """The narrow types that this CPU multiplies without widening them."""
    units = (multiplier(INT8, INT32, isa), multiplier(BFLOAT16, FLOAT32, isa))
    return tuple(unit.storage.name for unit in units if unit.storage in (INT8, BFLOAT16))


def _accumulating(intrinsic: str, element: DType) -> Callable[[Val, Val, Val], Val]:
    """An intrinsic that takes the accumulator first. Its name may have a place for the vector's bits."""

    def step(a: Val, b: Val, accumulator: Val) -> Val:
        operands = [accumulator, a.regrouped(element), b.regrouped(element)]
        return a.code.intrinsic(
            intrinsic.format(32 * accumulator.lanes), operands, accumulator.dtype, accumulator.lanes
        )

    return step


def _short_pairs(a: Val, b: Val, accumulator: Val) -> Val:
    name = "x86.avx512.pmaddw.d.512" if accumulator.lanes == 16 else "x86.avx2.pmadd.wd"
    return accumulator + a.code.intrinsic(name, [a.regrouped(INT16), b.regrouped(INT16)], INT32, accumulator.lanes)


def _byte_pairs(unsigned: Val, signed: Val) -> Val:
    """Sums of two products in 16 bits, which saturate."""
    name = "x86.avx512.pmaddubs.w.512" if signed.lanes == 16 else "x86.avx2.pmadd.ub.sw"
    return signed.code.intrinsic(name, [unsigned.regrouped(INT8), signed.regrouped(INT8)], INT16, 2 * signed.lanes)


def _dot(name: str, element: DType, intrinsic: str, left_bias: int = 0) -> Multiplier:
    return Multiplier(name, element, INT32, _accumulating(intrinsic, element), left_bias)


_VNNI = _dot("VNNI", INT8, "x86.avx512.vpdpbusd.{}", INT32.wrap(0x80808080))
_SDOT = _dot("SDOT", INT8, "aarch64.neon.sdot.v4i32.v16i8")
_FASTEST_FIRST = (
    ("avx512bf16", [(BFLOAT16, FLOAT32)], _dot("AVX512-BF16", BFLOAT16, "x86.avx512bf16.dpbf16ps.{}")),
    ("vnni", [(INT8, INT32)], _VNNI),
    ("sdot", [(INT8, INT32)], _SDOT),
    ("pmaddwd", [(kind, INT32) for kind in (INT8, UINT8, INT16)], Multiplier("PMADDWD", INT16, INT32, _short_pairs)),
    ("bfdot", [(BFLOAT16, FLOAT32)], _dot("BFDOT", BFLOAT16, "aarch64.neon.bfdot.v4f32.v8bf16")),
)


class ByteWords(NamedTuple):
    """Four integers in each lane, all from `lowest` to `highest`, which is within a signed or an unsigned byte."""

    value: Val
    lowest: int
    highest: int

    @property
    def reach(self) -> int:
        return max(-self.lowest, self.highest)

    def flipped(self) -> ByteWords:
        """Each less 128, if unsigned; or plus 128."""
        shift = -128 if self.lowest >= 0 else 128
        return ByteWords(self.value ^ _VNNI.left_bias, self.lowest + shift, self.highest + shift)


def sum_byte_products(pairs: Sequence[tuple[ByteWords, ByteWords]], lanes: int, isa: InstructionSet) -> Val:
    """In each lane. The instructions take one vector of the machine's at a time."""

    def piece(words: ByteWords, start: int) -> ByteWords:
        value = (
            words.value.splat(isa.lanes)
            if words.value.lanes == 1
            else words.value.shuffle(range(start, start + isa.lanes))
        )
        return words._replace(value=value)

    # x86 takes the unsigned side first. If neither is, the one that is the same in all lanes is the cheaper to correct.
    pairs = [(b, a) if (b.lowest >= 0, b.value.lanes) > (a.lowest >= 0, a.value.lanes) else (a, b) for a, b in pairs]
    way = _by_fours if "int8" in native_dtypes(isa) else _by_twos
    sums = [way([(piece(a, at), piece(b, at)) for a, b in pairs], isa) for at in range(0, lanes, isa.lanes)]
    return concatenated(sums)


def _by_fours(pairs: Sequence[tuple[ByteWords, ByteWords]], isa: InstructionSet) -> Val:
    """A side of the wrong signedness is moved by 128, and that many times the sum of the other side corrects it."""
    unit, zero = _VNNI if "vnni" in isa.extensions else _SDOT, pairs[0][0].value.code.const(0, INT32, isa.lanes)
    total, moved, ones = zero, zero, zero + 0x01010101
    for a, b in pairs:
        if b.highest > 127:
            moved += _by_fours([(a, ByteWords(ones, 1, 1))], isa)
            b = b.flipped()
        if a.lowest < 0 if unit is _VNNI else a.highest > 127:
            moved += unit.step(ones, b.value, zero) * (-1 if a.lowest < 0 else 1)
            a = a.flipped()
        total = unit.step(a.value, b.value, total)
    return total + moved * 128


def _by_twos(pairs: Sequence[tuple[ByteWords, ByteWords]], isa: InstructionSet) -> Val:
    """Small products are summed in 16 bits for as long as they must fit. The others are widened first."""
    total, shorts, room = pairs[0][0].value.code.const(0, INT32, isa.lanes), list[list[Val]](), 0
    for a, b in pairs:
        most = 2 * a.reach * b.reach
        if a.lowest >= 0 and b.highest < 128 and most <= INT16.limits[1]:
            if most > room or not shorts:
                shorts.append([])
                room = INT16.limits[1]
            shorts[-1].append(_byte_pairs(a.value, b.value))
            room -= most
        else:
            left, right = (words.value.regrouped(INT16 if words.lowest < 0 else UINT16) for words in (a, b))
            total = _short_pairs(left >> 8, right >> 8, _short_pairs(left << 8 >> 8, right << 8 >> 8, total))
    for group in shorts:
        total = _short_pairs(reduce(add, group), total.code.const(1, INT16, 2 * isa.lanes), total)
    return total
