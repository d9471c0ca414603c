"""Products with a packed right operand, as loops around micro-kernels.

The rows are the outer loop, so the left operand is read from memory once, and the right one streams from cache.
"""

from __future__ import annotations

from tilewright.ir import build
from tilewright.ir.affine import Affine
from tilewright.ir.expressions import Buffer
from tilewright.ir.statements import Gemm
from tilewright.targets.cpu import layout
from tilewright.targets.cpu.dots import Multiplier
from tilewright.targets.cpu.lanes import Scope
from tilewright.targets.cpu.microkernel import UNROLL, MicroKernel, Operands
from tilewright.targets.cpu.microtile import column_runs, prefetched_rows, row_groups
from tilewright.targets.cpu.thin_gemm import emit_thin_gemm
from tilewright.targets.llvm.builder import Val


def emit_gemm(gemm: Gemm, scope: Scope) -> None:
    """The operands are as `pack_operands` leaves them."""
    packed = gemm.b.buffer
    if not isinstance(packed, layout.PackedTile):
        return emit_thin_gemm(gemm, scope)
    code, dtype, panel, unit = scope.code, gemm.c.buffer.dtype, packed.panel, packed.multiplier
    assert panel is not None
    rows, columns = (scope.facts.interval(extent)[1] for extent in gemm.c.shape)
    live_rows, live_columns = map(scope, gemm.live or gemm.c.shape)
    a, b, c = (scope.address(side.buffer, side.origin) for side in (gemm.a, gemm.b, gemm.c))
    a_stride, c_stride = (scope(layout.strides(side.buffer)[side.axes[0]]) for side in (gemm.a, gemm.c))
    depth, packed_depth = (scope(build.floordiv(size, unit.group)) for size in (gemm.a.shape[1], packed.shape[-2]))
    clear, word = scope(gemm.clear), unit.word
    is_even = Affine.of(gemm.a.shape[1]).divisor % (UNROLL * unit.group) == 0
    panels = -(-columns // panel)
    groups = row_groups(rows, panel // scope.isa.lanes_of(dtype), scope.isa)
    # Kept tiles lie in the order of their use, so the next product's right operand follows this one's.
    b_pace = -(-panel // sum(count for _, count in groups)) if _is_far(packed) else 0
    starts = _bias_corrections(b, depth, packed_depth, panel, panels, unit, scope) if unit.left_bias else b

    first_row = 0
    for height, count in groups:
        a_share = prefetched_rows(height, columns, panel) if _is_far(gemm.a.buffer) else 0
        with code.count(live_rows.min(first_row + height * count), first_row, height) as row:
            # After the last rows comes, most likely, the next stretch of the first ones.
            ahead = code.select(row + height < live_rows, (row + height) * a_stride, depth * unit.group)
            for start, stop in column_runs(columns, panel):
                kernel = MicroKernel(
                    unit, dtype, height, min(panel, stop - start), is_even, panel, None, a_share, b_pace
                )
                with code.count(live_columns.min(stop), start, panel) as column:
                    left, right = a.offset(row * a_stride, unit.storage), b.offset(column * packed_depth, word)
                    share = (column // panel * a_share).min(height - a_share) * a_stride
                    next_left = a.offset(ahead + share, unit.storage)
                    next_right = right.offset(packed_depth * panel * (row + panels * rows) // rows, word)
                    result, first = c.offset(row * c_stride + column, dtype), starts.offset(column, word)
                    operands = (
                        left,
                        a_stride,
                        right,
                        depth,
                        result,
                        c_stride,
                        depth,
                        clear,
                        next_left,
                        next_right,
                        first,
                    )
                    kernel.call(Operands(*operands), scope.isa)
        first_row += height * count
    return None


def _is_far(buffer: Buffer) -> bool:
    """Whether an operand may be outside the core's caches: a tensor, or one of several kept tiles."""
    return buffer.space == "global" or (len(buffer.shape) > 2 and buffer.shape[0] is not build.ONE)


def _bias_corrections(
    b: Val, depth: Val, packed_depth: Val, panel: int, panels: int, unit: Multiplier, scope: Scope
) -> Val:
    """For each column, minus what the multiplier gives for a left row of zeros."""
    code, word, lanes = scope.code, unit.word, scope.isa.lanes
    found, bias = code.stack(panels * panel * word.bytes), code.const(unit.left_bias, word, lanes)
    with code.count(panels * panel, step=panel) as column:
        sums = {start: code.variable(code.const(0, word, lanes)) for start in range(0, panel, lanes)}
        with code.count(depth) as k:
            row = b.offset(column * packed_depth + k * panel, word)
            for start, total in sums.items():
                total.set(unit.step(bias, code.load(row.offset(start, word), word, lanes), total.get()))
        for start, total in sums.items():
            code.store(-total.get(), found.offset(column + start, word))
    return found
