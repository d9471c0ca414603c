"""Operations on whole tiles."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from enum import IntEnum
from typing import Any

from tilewright.analysis.accesses import may_overlap
from tilewright.errors import CompileError
from tilewright.frontend.buffers import Element, Slice, WholeBuffer, as_place, indices_in, steps_of
from tilewright.frontend.caching import caching
from tilewright.frontend.dtypes import dtype as Dtype
from tilewright.frontend.loops import each_element
from tilewright.frontend.operands import (
    Operand,
    goes_by_elements,
    is_per_thread,
    matrix,
    paired,
    region,
    squeezed,
)
from tilewright.frontend.tracer import tracer
from tilewright.frontend.values import Value, as_condition, as_index, describe, select
from tilewright.ir import build
from tilewright.ir.affine import Affine
from tilewright.ir.dtypes import BOOL, FLOAT8_E8M0FNU, FLOAT32
from tilewright.ir.elementwise import in_safe_order
from tilewright.ir.expressions import Expr, Var, static_shape, static_value
from tilewright.ir.printer import format_shape
from tilewright.ir.statements import Copy, Fill, Gemm, Region
from tilewright.language.mbarriers import arrive_once
from tilewright.language.memory import alloc_fragment, alloc_local, alloc_shared

_MAX_STAGED = 4096  # Elements.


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
    cache: str | None = None,
) -> None:
    """Copy between buffers, slices or origins (`x[i, j]`), converting the elements. The keywords are hints.

    A slice may have a step. What lies outside a tensor reads as zero, and is skipped when written.
    `cache` is the policy for the tensors that it touches: "ca" (keep), "cg" (bypass L1), "cs" (stream) or "auto".
    """
    value, src, dst = src, as_place(src), as_place(dst)
    with caching("T.copy", cache, eviction_policy, src, dst):
        if isinstance(src, Element) and isinstance(dst, Element):
            dst.store(value)
        else:
            move(src, dst, *paired("T.copy", src, dst))


def move(src: Operand, dst: Operand, source: Region, target: Region) -> None:
    """Copy between regions of one shape."""
    if not goes_by_elements(src, dst):
        return tracer().emit(Copy(source, target))
    if src.whole.dtype == dst.whole.dtype and (reads := _bytes(src, source)) and (writes := _bytes(dst, target)):
        return tracer().emit(Copy(reads, writes))
    per_thread = is_per_thread(src, dst)
    shape, overlaps = static_shape(source.shape), _overwrites_its_source(src, dst, source, target)
    if overlaps and shape is None:
        return _shift(src, dst, source, target)
    # Two tensors may turn out to be one array. The passes allow for that in a `Copy`, but not in a loop.
    between_tensors = source.buffer.space == target.buffer.space == "global" and not tracer().inside("parallel")
    if overlaps or (between_tensors and shape is not None and 0 < math.prod(shape) <= _MAX_STAGED):
        allocate = alloc_local if per_thread else alloc_fragment
        staged = allocate(tuple(map(Value, source.shape)), _unpacked_type(src.whole.dtype))
        move(src, staged, source, staged.box)
        src, source = staged, staged.box
    elif between_tensors and source.buffer.memory is not target.buffer.memory:
        alike = [(box.origin, box.axes, box.buffer.dtype, box.buffer.base) for box in (source, target)]
        keeps_index = alike[0] == alike[1] and steps_of(src) == steps_of(dst)
        tracer().unstaged_copies.append((source.buffer.memory, target.buffer.memory, keeps_index))
    with each_element(target.shape, serial=per_thread, copies=True) as position:
        return _move_element(src, dst, source, target, position)


def _bytes(operand: Operand, box: Region) -> Region | None:
    """The bytes of a 4-bit region, if its rows are known to fill them."""
    is_plain = not (operand.whole.is_indirect or is_per_thread(operand) or steps_of(operand))
    if operand.whole.dtype.width != 4 or not is_plain or box.axes[-1:] != (len(box.origin) - 1,):
        return None
    (start, odd_start), (length, odd_length) = (Affine.of(ends[-1]).split(2) for ends in (box.origin, box.shape))
    if odd_start.expr is not build.ZERO or odd_length.expr is not build.ZERO:
        return None
    return replace(box, origin=(*box.origin[:-1], start.expr), shape=(*box.shape[:-1], length.expr))


def _move_element(src: Operand, dst: Operand, source: Region, target: Region, position: Sequence[Expr]) -> None:
    dst.whole.store(indices_in(dst, target, position), Element(src.whole, indices_in(src, source, position)))


def _overwrites_its_source(src: Operand, dst: Operand, source: Region, target: Region) -> bool:
    if source.buffer.memory is not target.buffer.memory or (source, steps_of(src)) == (target, steps_of(dst)):
        return False
    position = [Var("at") for _ in source.shape]
    facts = tracer().annotations.facts.counting(zip(position, source.shape, strict=True))
    reads, writes = (
        Region(box.buffer, indices_in(side, box, position)) for side, box in ((src, source), (dst, target))
    )
    return may_overlap(reads, writes, facts, position)


def _shift(src: Operand, dst: Operand, source: Region, target: Region) -> None:
    """A copy of run-time length, in an order that reads each element before it is overwritten."""
    position = in_safe_order(source, target, steps_of(src), steps_of(dst))
    together = nullcontext() if is_per_thread(src, dst) else each_element((), serial=False, copies=True)
    with together, each_element(target.shape, serial=True) as counts:
        _move_element(src, dst, source, target, position(counts))


def transpose(src: Operand, dst: Operand, annotations: object = None) -> None:
    """Copy, exchanging the last two axes."""
    source, target = (region("T.transpose", side, takes_steps=True) for side in (src, dst))
    rank = len(source.shape)
    if rank < 2 or (source := source.permuted([*range(rank - 2), rank - 1, rank - 2])).shape != target.shape:
        raise CompileError(f"T.transpose: {describe(dst)} is not {describe(src)} with its last two axes exchanged")
    move(src, dst, source, target)


def fill(buffer: Operand, value: object, annotations: object = None) -> None:
    """Set every element of a buffer or slice."""
    buffer = as_place(buffer)
    target = squeezed(region("T.fill", buffer, takes_steps=True))
    tracer().settle()
    if not goes_by_elements(buffer):
        tracer().emit(Fill(target, *tracer().freeze(buffer.whole.dtype(value).expr)))
        return
    with each_element(target.shape, serial=is_per_thread(buffer), copies=True) as position:
        buffer.whole.store(indices_in(buffer, target, position), value)


def clear(buffer: Operand, annotations: object = None) -> None:
    """Set every element of a buffer or slice to zero."""
    fill(buffer, 0)


class GemmWarpPolicy(IntEnum):
    """A hint at how a GPU's warps should share a GEMM."""

    Square = 0
    FullRow = 1
    FullCol = 2

    def is_square(self) -> bool:
        return self is GemmWarpPolicy.Square

    def is_full_row(self) -> bool:
        return self is GemmWarpPolicy.FullRow

    def is_full_col(self) -> bool:
        return self is GemmWarpPolicy.FullCol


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
    *,
    wg_wait: int = 0,
) -> None:
    """Add the product of two tiles to `C`, or replace `C` by it where `clear_accum` holds.

    Afterwards the role makes one arrival on `mbar`, if that is given.
    """
    A, B = _unpacked(A), _unpacked(B)
    a, b, c = matrix("T.gemm", A, transpose_A), matrix("T.gemm", B, transpose_B), matrix("T.gemm", C, False)
    first, second = (
        f"{side.buffer.name}{' transposed' if flag else ''} is {format_shape(side.shape)}"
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
    if dtype.is_float8 and b.buffer.dtype.is_float8:
        dtype = FLOAT32  # It holds both, whichever they are.
    elif b.buffer.dtype is not dtype:
        raise CompileError(
            f"T.gemm: {a.buffer.name} is {dtype} and {b.buffer.name} is {b.buffer.dtype}",
            "T.copy one of them into a tile of the other's dtype.",
        )
    is_packed = any(operand.whole.dtype.is_packed for operand in (A, B, C))
    lacks_zero = FLOAT8_E8M0FNU in (a.buffer.dtype, b.buffer.dtype, accumulator)
    if is_packed or lacks_zero or BOOL in (dtype, accumulator) or (dtype.is_float and not accumulator.is_float):
        raise CompileError(f"T.gemm: products of {A.whole.dtype} cannot accumulate in {C.whole.dtype}")
    (clear,) = tracer().freeze(as_condition(clear_accum))
    allows_tf32 = "tfloat32" in (A.whole.dtype, B.whole.dtype)
    tracer().emit(Gemm(a, b, c, dtype, static_value(a.shape[1]) or 0, clear, allows_tf32=allows_tf32))
    if mbar is not None:
        arrive_once("role", mbar)


def _unpacked_type(kind: Dtype) -> str:
    return kind if kind.width > 4 else "float16" if kind == "float4_e2m1fn" else "int8"


def _unpacked(operand: Operand) -> Operand:
    """A 4-bit tile's values in a tile of whole bytes."""
    if not isinstance(operand, WholeBuffer | Slice) or operand.dtype.width > 4:
        return operand
    wide = alloc_shared(operand.shape, _unpacked_type(operand.dtype))
    copy(operand, wide)
    return wide


def im2col(
    img: WholeBuffer,
    col: WholeBuffer,
    nhw_step: Any,
    c_step: Any,
    kernel: Any,
    stride: Any,
    dilation: Any,
    pad: Any,
    eviction_policy: object = None,
    annotations: object = None,
) -> None:
    """Fill a tile of a convolution's patch matrix from an NHWC image. The steps count tiles."""
    if [len(operand.shape) for operand in (img, col) if isinstance(operand, WholeBuffer)] != [4, 2]:
        raise CompileError(f"T.im2col takes an NHWC tensor and a matrix tile, not {describe(img)} and {describe(col)}")
    steps = {"kernel": kernel, "stride": stride, "dilation": dilation}
    for name, value in {**steps, "nhw_step": nhw_step, "c_step": c_step, "pad": pad}.items():
        known = static_value(as_index(value, f"T.im2col's `{name}`"))
        if name in steps and known is not None and known < 1:
            raise CompileError(f"T.im2col's `{name}` must be positive, not {known}")
    sizes: Sequence[Any] = (*img.shape, *col.shape)
    _, height, width, channels, rows, columns = sizes
    down, across = ((size + 2 * pad - dilation * (kernel - 1) - 1) // stride + 1 for size in (height, width))
    tracer().settle()
    with caching("T.im2col", None, eviction_policy, img), each_element(col.box.shape, serial=False) as position:
        p, q = map(Value.index, position)
        pixel, column = nhw_step * rows + p, c_step * columns + q
        tap, channel = column // channels, column % channels
        y = pixel // across % down * stride + tap // kernel * dilation - pad
        x = pixel % across * stride + tap % kernel * dilation - pad
        patch = img[pixel // (down * across), y, x, channel]
        col.store(position, select((tap < kernel * kernel).expr, patch, img.dtype(0)))
