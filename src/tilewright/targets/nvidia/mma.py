"""The warp-wide matrix instructions, `mma.sync`. All make a 16×8 result from 32 bytes of K."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilewright.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8, INT32, UINT8, DType
from tilewright.ir.layouts import Digit, Layout
from tilewright.targets.gpu.tilings import MatrixInstruction
from tilewright.targets.llvm.values import Val
from tilewright.targets.nvidia.assembly import Assembly, braced
from tilewright.targets.nvidia.numbers import FLOAT8_GENERATION, FLOAT8_NAMES

TYPE_NAMES = {FLOAT16: "f16", BFLOAT16: "bf16", FLOAT32: "tf32", INT8: "s8", UINT8: "u8", **FLOAT8_NAMES}
ACCUMULATOR_NAMES = {FLOAT32: "f32", INT32: "s32"}

ACCUMULATOR = Layout(2, (Digit(2, 1, 1), Digit(2, 0, 8)), (Digit(4, 1, 2), Digit(8, 0, 1)))


def type_choices(generation: int, allows_tf32: bool) -> Iterator[tuple[DType, DType, DType]]:
    """The types of the two operands and the accumulator, fastest first."""
    if generation >= FLOAT8_GENERATION:
        yield from ((a, b, FLOAT32) for a in FLOAT8_NAMES for b in FLOAT8_NAMES)
    yield from ((dtype, dtype, INT32) for dtype in (INT8, UINT8))
    yield from ((dtype, dtype, FLOAT32) for dtype in (FLOAT16, BFLOAT16, *([FLOAT32] if allows_tf32 else [])))


def mma(a: DType, b: DType, accumulator: DType) -> MatrixInstruction:
    word = 4 // a.bytes
    left = Layout(2, (Digit(word, 1, 1), Digit(2, 0, 8), Digit(2, 1, 4 * word)), (Digit(4, 1, word), Digit(8, 0, 1)))
    right = Layout(2, (Digit(word, 0, 1), Digit(2, 0, 4 * word)), (Digit(4, 0, word), Digit(8, 1, 1)))
    types = ".".join([ACCUMULATOR_NAMES[accumulator], TYPE_NAMES[a], TYPE_NAMES[b], ACCUMULATOR_NAMES[accumulator]])
    return MatrixInstruction(
        f"mma.sync.aligned.m16n8k{8 * word}.row.col.{types}", a, b, accumulator, left, right, ACCUMULATOR
    )


def with_paired_rows(layout: Layout) -> Layout:
    """A thread's two rows of an MMA become neighbours. Done to both the left operand and the result, it is free."""
    strides = {8: 1, 1: 2}
    registers, threads = (
        tuple(replace(d, stride=strides.get(d.stride, d.stride)) if d.axis == 0 else d for d in digits)
        for digits in (layout.registers, layout.threads)
    )
    return Layout(2, registers, threads)


TRANSPOSED_BYTES = with_paired_rows(mma(INT8, INT8, INT32).a)
"""A warp's 16×32 bytes, as it can load them from a tile in which the 16 are contiguous."""


def emit_mma(instruction: MatrixInstruction, a: list[Val], b: list[Val], c: list[Val]) -> list[Val]:
    results: list[Val] = []
    for part in range(len(c) // 4):
        asm = Assembly(c[0].code)
        accumulators = braced(map(asm.update, c[4 * part : 4 * part + 4]))
        left, right = braced(map(asm.input, a)), braced(map(asm.input, b[2 * part : 2 * part + 2]))
        results += asm.emit(f"{instruction.name} {accumulators}, {left}, {right}, {accumulators};", is_collective=True)
    return results
