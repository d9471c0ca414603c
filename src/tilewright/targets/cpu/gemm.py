"""Products, as loops around generated micro-kernels.

A micro-kernel keeps a few rows of one panel of the result in registers. For each step of the depth it loads one row of
the right operand's panel, and multiplies that by one broadcast element from each of its rows of the left operand. The
rows are the outer loop, so the left operand is read from memory once, and the packed right one streams from cache.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tilewright.ir import build
from tilewright.ir.affine import Affine
from tilewright.ir.dtypes import BOOL, INDEX, DType
from tilewright.ir.expressions import Buffer
from tilewright.ir.statements import Gemm
from tilewright.targets.cpu import layout, masked
from tilewright.targets.cpu.isa import InstructionSet
from tilewright.targets.cpu.lanes import Scope
from tilewright.targets.cpu.microtile import prefetched_rows, row_groups
from tilewright.targets.llvm.builder import POINTER, Code, Val

_UNROLL = 4


def emit_gemm(gemm: Gemm, scope: Scope) -> None:
    """The operands are as `pack_operands` leaves them."""
    code, dtype, panel = scope.code, gemm.c.buffer.dtype, layout.panel_width(gemm.b.buffer)
    assert panel is not None
    rows, columns = (scope.facts.interval(extent)[1] for extent in gemm.c.shape)
    live_rows, live_columns = map(scope, gemm.live or gemm.c.shape)
    a, b, c = (scope.address(side.buffer, side.origin) for side in (gemm.a, gemm.b, gemm.c))
    a_stride, c_stride = (scope(layout.strides(side.buffer)[side.axes[0]]) for side in (gemm.a, gemm.c))
    depth, clear, packed_depth = scope(gemm.a.shape[1]), scope(gemm.clear), scope(gemm.b.buffer.shape[-2])
    is_even = Affine.of(gemm.a.shape[1]).divisor % _UNROLL == 0
    whole, panels = columns - columns % panel, -(-columns // panel)
    column_runs = [(start, stop) for start, stop in ((0, whole), (whole, columns)) if start < stop]
    groups = row_groups(rows, panel // scope.isa.lanes_of(dtype), scope.isa)
    # Kept tiles lie in the order of their use, so the next product's right operand follows this one's.
    b_pace = -(-panel // sum(count for _, count in groups)) if _is_far(gemm.b.buffer) else 0

    first_row = 0
    for height, count in groups:
        a_share = prefetched_rows(height, columns, panel) if _is_far(gemm.a.buffer) else 0
        with code.count(live_rows.min(first_row + height * count), first_row, height) as row:
            # After the last rows comes, most likely, the next stretch of the first ones.
            next_rows = a.offset(code.select(row + height < live_rows, (row + height) * a_stride, depth), dtype)
            for start, stop in column_runs:
                kernel = MicroKernel(dtype, height, min(panel, stop - start), panel, is_even, a_share, b_pace)
                with code.count(live_columns.min(stop), start, panel) as column:
                    left, right = a.offset(row * a_stride, dtype), b.offset(column * packed_depth, dtype)
                    next_left = next_rows.offset((column // panel * a_share).min(height - a_share) * a_stride, dtype)
                    next_right = right.offset(packed_depth * panel * (row + panels * rows) // rows, dtype)
                    result = c.offset(row * c_stride + column, dtype)
                    arguments = [left, a_stride, right, result, c_stride, depth, clear, next_left, next_right]
                    code.call(kernel.define(code.module, scope.isa), arguments)
        first_row += height * count


def _is_far(buffer: Buffer) -> bool:
    """Whether an operand may be outside the core's caches: a tensor, or one of several kept tiles."""
    return buffer.space == "global" or (len(buffer.shape) > 2 and buffer.shape[0] is not build.ONE)


@dataclass(frozen=True)
class MicroKernel:
    """Each call prefetches its share of what later calls read: `a_share` rows, and `b_pace` elements a step."""

    dtype: DType
    rows: int
    columns: int
    panel: int
    has_even_depth: bool
    a_share: int
    b_pace: int

    def define(self, module: Any, isa: InstructionSet) -> str:
        name = f"product_{self.rows}x{self.columns}_{self.dtype}"
        name += f".{self.panel}.{self.has_even_depth:d}.{self.a_share}.{self.b_pace}"
        if name in module.globals:
            return name
        code = Code(module, name, [POINTER, INDEX, POINTER, POINTER, INDEX, INDEX, BOOL, POINTER, POINTER], None)
        code.function.attributes.add("noinline")
        a, a_stride, b, c, c_stride, depth, clear, next_a, next_b = code.args
        dtype, lanes = self.dtype, isa.lanes_of(self.dtype)
        starts = range(0, self.columns, lanes)
        cells = [(row, start) for row in range(self.rows) for start in starts]
        totals = {cell: code.variable(code.const(0, dtype, lanes)) for cell in cells}
        a_rows = [a.offset(a_stride * row, dtype) for row in range(self.rows)]

        def steps(k: Val, count: int) -> None:
            sums = {cell: total.get() for cell, total in totals.items()}
            lefts, rights = [row.offset(k, dtype) for row in a_rows], b.offset(k * self.panel, dtype)
            at_once = min(count, lanes) if isa.multiplies_by_lane else 1
            loaded: dict[int, Val] = {}
            for step in range(count):
                right = [code.load(rights.offset(step * self.panel + start, dtype), dtype, lanes) for start in starts]
                for row in range(self.rows):
                    if step % at_once == 0:
                        loaded[row] = code.load(lefts[row].offset(step, dtype), dtype, at_once)
                    left = loaded[row].lane(step % at_once).splat(lanes)
                    for start, vector in zip(starts, right, strict=True):
                        sums[row, start] = _multiply_add(left, vector, sums[row, start])
            for cell, total in totals.items():
                total.set(sums[cell])

        unrolled = depth & -_UNROLL
        with code.count(unrolled, step=_UNROLL) as k:
            for row in range(self.a_share):
                next_a.offset(a_stride * row + k, dtype).prefetch()
            for line in range(0, self.b_pace * _UNROLL * dtype.bytes, layout.CACHE_LINE):
                next_b.offset(k * self.b_pace, dtype).offset(line).prefetch()
            steps(k, _UNROLL)
        if not self.has_even_depth:
            with code.count(depth, unrolled) as k:
                steps(k, 1)

        def place(row: int, start: int) -> tuple[Val, Val | None]:
            inside = [start + lane < self.columns for lane in range(lanes)]
            return c.offset(c_stride * row + start, dtype), None if all(inside) else code.vector(inside, BOOL)

        with code.when(~clear):
            for cell, total in totals.items():
                address, mask = place(*cell)
                total.set(total.get() + masked.load(isa, address, dtype, lanes, mask))
        for cell, total in totals.items():
            address, mask = place(*cell)
            masked.store(isa, address, total.get(), mask)
        return code.finish()


def _multiply_add(a: Val, b: Val, total: Val) -> Val:
    return a.code.elementwise("fma", a, b, total) if a.dtype.is_float else a * b + total
