"""Operations on whole tiles."""

from __future__ import annotations

from dataclasses import replace
from enum import IntEnum

from tilewright.errors import CompileError
from tilewright.frontend.buffers import Element, Slice, WholeBuffer
from tilewright.frontend.operands import matrix, paired, region, squeezed, tile_region
from tilewright.frontend.tracer import tracer
from tilewright.frontend.values import as_condition, as_static_int, convert
from tilewright.ir.dtypes import BOOL
from tilewright.ir.operators import Op
from tilewright.ir.printer import format_shape
from tilewright.ir.statements import Copy, Fill, Gemm, Reduce

Operand = WholeBuffer | Slice | Element


def copy(
    src: Operand,
    dst: Operand,
    *,
    coalesced_width: object = None,
    disable_tma: bool = False,
    eviction_policy: object = None,
    prefer_instruction: object = None,
    annotations: object = None,
    loop_layout: object = None,
) -> None:
    """Copy between buffers, slices or origins (`x[i, j]`), converting the elements. The keywords are hints.

    What lies outside the source's buffer reads as zero, and what lies outside the destination's is skipped.
    """
    if isinstance(src, Element) and isinstance(dst, Element):
        dst.store(src)
    else:
        tracer().emit(Copy(*paired("T.copy", src, dst)))


def fill(buffer: Operand, value: object) -> None:
    """Set every element of a buffer or slice."""
    target = squeezed(region("T.fill", buffer))
    (frozen,) = tracer().freeze(convert(value, target.buffer.dtype).expr)
    tracer().emit(Fill(target, frozen))


def clear(buffer: Operand) -> None:
    """Set every element of a buffer or slice to zero."""
    fill(buffer, 0)


class GemmWarpPolicy(IntEnum):
    """A hint at how a GPU's warps should share a product."""

    Square = 0
    FullRow = 1
    FullCol = 2


def gemm(
    A: Operand,
    B: Operand,
    C: Operand,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = GemmWarpPolicy.Square,
    clear_accum: object = False,
    k_pack: int = 1,
    mbar: object = None,
    annotations: object = None,
) -> None:
    """Add the product of two tiles to `C`, or replace `C` by it where `clear_accum` holds."""
    if mbar is not None:
        raise CompileError("T.gemm's `mbar` is vendor-specific, and not supported")
    a, b, c = matrix("T.gemm", A, transpose_A), matrix("T.gemm", B, transpose_B), matrix("T.gemm", C, False)
    first, second = (
        f"{side.buffer.name}{' transposed' * bool(flag)} is {format_shape(side.shape)}"
        for side, flag in ((a, transpose_A), (b, transpose_B))
    )
    if a.shape[1] is not b.shape[0]:
        raise CompileError(f"T.gemm: the inner sizes differ: {first}, {second}", "Give both tiles the same K.")
    if c.shape != (result := (a.shape[0], b.shape[1])):
        raise CompileError(
            f"T.gemm: {first} and {second}, but {c.buffer.name} is {format_shape(c.shape)}",
            f"Make the accumulator {format_shape(result)}.",
        )
    dtype, accumulator = a.buffer.dtype, c.buffer.dtype
    if b.buffer.dtype is not dtype:
        raise CompileError(
            f"T.gemm: {a.buffer.name} is {dtype} and {b.buffer.name} is {b.buffer.dtype}",
            "T.copy one of them into a tile of the other's dtype.",
        )
    if BOOL in (dtype, accumulator) or (dtype.is_float and not accumulator.is_float):
        raise CompileError(f"T.gemm: products of {dtype} cannot accumulate in {accumulator}")
    (clear,) = tracer().freeze(as_condition(clear_accum))
    tracer().emit(Gemm(a, b, c, dtype, clear))


def _reduce(name: str, op: Op, buffer: Operand, out: Operand, dim: int, clear: bool, nan_propagate: bool) -> None:
    source, target = tile_region(name, buffer), tile_region(name, out)
    rank, axis = len(source.shape), as_static_int(dim, f"{name}'s `dim`")
    if not -rank <= axis < rank:
        raise CompileError(f"{name}: {source.buffer.name} has {rank} axes, so `dim` cannot be {axis}")
    if target.buffer.dtype is BOOL:
        raise CompileError(f"{name}: {target.buffer.name} cannot be bool", "Reduce into an integer tile.")
    kept = [other for other in range(rank) if other != axis % rank]
    rows = squeezed(source.permuted(kept))
    if rows.shape != squeezed(target).shape:
        raise CompileError(
            f"{name}: {source.buffer.name} is {format_shape(source.shape)}, "
            f"but {target.buffer.name} is {format_shape(target.shape)}",
            f"Give the result the input's shape with axis {axis % rank} removed or set to 1.",
        )
    source = replace(source, axes=(*rows.axes, source.axes[axis]), shape=(*rows.shape, source.shape[axis]))
    tracer().emit(Reduce(op, source, squeezed(target), bool(clear), bool(nan_propagate)))


def reduce_sum(
    buffer: Operand, out: Operand, dim: int = -1, clear: bool = True, batch: int = 1, annotations: object = None
) -> None:
    """Sum along an axis into `out`, or onto its old value if `clear` is false."""
    _reduce("T.reduce_sum", Op.ADD, buffer, out, dim, clear, False)


def reduce_max(
    buffer: Operand,
    out: Operand,
    dim: int = -1,
    clear: bool = True,
    batch: int = 1,
    nan_propagate: bool = False,
    annotations: object = None,
) -> None:
    """The maximum along an axis. A NaN is passed over unless `nan_propagate` is set."""
    _reduce("T.reduce_max", Op.MAX, buffer, out, dim, clear, nan_propagate)


def reduce_min(
    buffer: Operand,
    out: Operand,
    dim: int = -1,
    clear: bool = True,
    batch: int = 1,
    nan_propagate: bool = False,
    annotations: object = None,
) -> None:
    """The minimum along an axis. A NaN is passed over unless `nan_propagate` is set."""
    _reduce("T.reduce_min", Op.MIN, buffer, out, dim, clear, nan_propagate)
