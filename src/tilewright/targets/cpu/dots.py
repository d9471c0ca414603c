"""The multiply-add at the heart of a product: an FMA, or a sum of several narrow products in each lane."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from tilewright.ir.dtypes import BFLOAT16, FLOAT32, INT8, INT16, INT32, UINT8, DType
from tilewright.targets.cpu.isa import InstructionSet
from tilewright.targets.llvm.builder import Val


@dataclass(frozen=True)
class Multiplier:
    """Operands are held as `storage`. A lane is one `word`, with `group` neighbours along the depth in it."""

    name: str
    storage: DType
    word: DType
    step: Callable[[Val, Val, Val], Val]
    """Adds the products of the left and right words to a total."""
    left_bias: int = 0
    """Bits to flip in each left word, where the instruction wants it unsigned. That adds 128 to every element."""

    @property
    def group(self) -> int:
        return self.word.bits // self.storage.bits


@cache
def plain(total: DType) -> Multiplier:
    def step(a: Val, b: Val, running: Val) -> Val:
        return a.code.elementwise("fma", a, b, running) if total.is_float else a * b + running

    return Multiplier(total.name, total, total, step)


def multiplier(operands: DType, total: DType, isa: InstructionSet) -> Multiplier:
    """The fastest that this processor has."""
    if (operands, total) == (BFLOAT16, FLOAT32) and "avx512bf16" in isa.extensions:
        return _BFLOAT16_PAIRS
    if (operands, total) == (INT8, INT32) and "vnni" in isa.extensions:
        return _BYTE_QUADS
    if operands in (INT8, UINT8, INT16) and total is INT32 and "pmaddwd" in isa.extensions:
        return _SHORT_PAIRS
    return plain(total)


def _bfloat16_pairs(a: Val, b: Val, total: Val) -> Val:
    operands = [total, a.regrouped(BFLOAT16), b.regrouped(BFLOAT16)]
    return a.code.intrinsic("x86.avx512bf16.dpbf16ps.512", operands, FLOAT32, total.lanes)


def _byte_quads(a: Val, b: Val, total: Val) -> Val:
    operands = [total, a.regrouped(INT8), b.regrouped(INT8)]
    return a.code.intrinsic(f"x86.avx512.vpdpbusd.{32 * total.lanes}", operands, INT32, total.lanes)


def _short_pairs(a: Val, b: Val, total: Val) -> Val:
    name = "x86.avx512.pmaddw.d.512" if total.lanes == 16 else "x86.avx2.pmadd.wd"
    return total + a.code.intrinsic(name, [a.regrouped(INT16), b.regrouped(INT16)], INT32, total.lanes)


_BFLOAT16_PAIRS = Multiplier("bfloat16 dot-product", BFLOAT16, INT32, _bfloat16_pairs)
_BYTE_QUADS = Multiplier("VNNI", INT8, INT32, _byte_quads, left_bias=INT32.wrap(0x80808080))
_SHORT_PAIRS = Multiplier("int16 dot-product", INT16, INT32, _short_pairs)
