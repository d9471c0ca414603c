"""The multiply-add at the heart of a GEMM: an FMA, or a sum of several narrow products in each lane."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from tilewright.ir.dtypes import BFLOAT16, FLOAT32, INT8, INT16, INT32, UINT8, DType
from tilewright.targets.cpu.isa import InstructionSet
from tilewright.targets.llvm.values import Val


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


def _dot(name: str, element: DType, intrinsic: str, left_bias: int = 0) -> Multiplier:
    return Multiplier(name, element, INT32, _accumulating(intrinsic, element), left_bias)


_FASTEST_FIRST = (
    ("avx512bf16", [(BFLOAT16, FLOAT32)], _dot("AVX512-BF16", BFLOAT16, "x86.avx512bf16.dpbf16ps.{}")),
    ("vnni", [(INT8, INT32)], _dot("VNNI", INT8, "x86.avx512.vpdpbusd.{}", INT32.wrap(0x80808080))),
    ("pmaddwd", [(kind, INT32) for kind in (INT8, UINT8, INT16)], Multiplier("PMADDWD", INT16, INT32, _short_pairs)),
    ("bfdot", [(BFLOAT16, FLOAT32)], _dot("BFDOT", BFLOAT16, "aarch64.neon.bfdot.v4f32.v8bf16")),
    ("sdot", [(INT8, INT32)], _dot("SDOT", INT8, "aarch64.neon.sdot.v4i32.v16i8")),
)
