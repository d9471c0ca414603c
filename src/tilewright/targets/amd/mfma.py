"""The matrix instructions. All make a 16×16 result, with four groups of 16 lanes side by side along K.

The operands change places, so that a lane gets four neighbours in a row of the result. That is a wide store, and also
the left operand of a following GEMM. Any order along K gives the same sum, so a lane takes as much as one
LDS read brings, and feeds it to several instructions.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.ir import dtypes as types
from tilewright.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT8, INT16, INT32, INT64, DType
from tilewright.ir.layouts import Digit, Layout
from tilewright.targets.amd.code import KernelCode, parts_of
from tilewright.targets.gpu.tilings import MatrixInstruction
from tilewright.targets.llvm.values import Val

FLOAT8_NAMES = {
    "gfx942": {types.FLOAT8_E4M3FNUZ: "fp8", types.FLOAT8_E5M2FNUZ: "bf8"},
    "gfx950": {types.FLOAT8_E4M3FN: "fp8", types.FLOAT8_E5M2: "bf8"},
}
SIDE, GROUPS = 16, 4


@dataclass(frozen=True)
class _Native:
    """A lane gives it `count` elements of each operand, as a vector of `carrier`."""

    a: DType
    b: DType
    accumulator: DType
    count: int
    types: str
    intrinsic: str
    carrier: DType
    options: tuple[int, ...] = (0, 0, 0)


@dataclass(frozen=True)
class Mfma(MatrixInstruction):
    native: _Native


def _natives(architecture: str, allows_tf32: bool) -> Iterator[_Native]:
    """Fastest first."""
    float8, is_wide = FLOAT8_NAMES[architecture], architecture == "gfx950"
    for a, left in float8.items():
        for b, right in float8.items():
            if is_wide:
                formats = int(right == "bf8"), int(left == "bf8"), 0, 0, 0, 0
                yield _Native(a, b, FLOAT32, 32, "f8f6f4", "scale.f32.16x16x128.f8f6f4.v8i32.v8i32", INT32, formats)
            yield _Native(a, b, FLOAT32, 8, f"{right}_{left}", f"f32.16x16x32.{right}.{left}", INT64)
    if is_wide:
        yield _Native(INT8, INT8, INT32, 16, "i8", "i32.16x16x64.i8", INT32)
    yield _Native(INT8, INT8, INT32, 8, "i8", "i32.16x16x32.i8", INT64)
    for dtype, name, older, carrier in ((FLOAT16, "f16", "f16", FLOAT16), (BFLOAT16, "bf16", "bf16.1k", INT16)):
        if is_wide:
            yield _Native(dtype, dtype, FLOAT32, 8, name, f"f32.16x16x32.{name}", dtype)
        yield _Native(dtype, dtype, FLOAT32, 4, name, f"f32.16x16x16{older}", carrier)
    if allows_tf32 and not is_wide:
        yield _Native(FLOAT32, FLOAT32, FLOAT32, 2, "xf32", "f32.16x16x8.xf32", FLOAT32)
    yield _Native(FLOAT32, FLOAT32, FLOAT32, 1, "f32", "f32.16x16x4f32", FLOAT32)
    yield _Native(FLOAT64, FLOAT64, FLOAT64, 1, "f64", "f64.16x16x4f64", FLOAT64)


def candidates(architecture: str, k_size: int, allows_tf32: bool, is_chained: bool) -> Iterator[Mfma]:
    """With `is_chained`, the left operand has the layout of a result."""
    natives = list(_natives(architecture, allows_tf32))
    for native in natives:
        has_shorter = any((n.a, n.b) == (native.a, native.b) and n.count < native.count for n in natives)
        if has_shorter and k_size % (GROUPS * native.count):
            continue
        count, longest = native.count, 16 // native.a.bytes
        while count < longest and k_size % (2 * GROUPS * count) == 0:
            count *= 2
        yield _instruction(native, count, min(count, longest, _result_run(native) if is_chained else count))


def _result_run(native: _Native) -> int:
    return 1 if native.accumulator is FLOAT64 else 4


def _instruction(native: _Native, count: int, run: int) -> Mfma:
    def rows(count: int, run: int) -> Layout:
        registers = Digit(run, 1, 1), Digit(count // run, 1, GROUPS * run)
        return Layout(2, registers, (Digit(SIDE, 0, 1), Digit(GROUPS, 1, run)))

    accumulator = "i32" if native.accumulator is INT32 else f"f{native.accumulator.bits}"
    name, a = f"v_mfma_{accumulator}_16x16x{GROUPS * native.count}_{native.types}", rows(count, run)
    return Mfma(
        name, native.a, native.b, native.accumulator, a, a.project((1, 0)), rows(4, _result_run(native)), native
    )


def emit_mfma(instruction: Mfma, a: list[Val], b: list[Val], c: list[Val], code: KernelCode) -> list[Val]:
    native, results = instruction.native, []
    each = native.count * native.a.bytes // 4
    for part in range(len(c) // 4):  # An interleaved one has several.
        accumulators, column = code.joined(c[4 * part : 4 * part + 4]), b[len(a) * part :]
        for start in range(0, len(a), each):
            right, left = (code.joined(words[start : start + each]).regrouped(native.carrier) for words in (column, a))
            accumulators = code.amdgcn(
                f"mfma.{native.intrinsic}", [right, left, accumulators, *native.options], native.accumulator, 4
            )
        results += parts_of(accumulators)
    return results
