"""GEMMs with a packed right operand, as loops around micro-kernels.

The rows are the outer loop, so the left operand is read from memory once, and the right one streams from cache.
"""

from __future__ import annotations

import operator

from tilewright.analysis.divisibility import divisor
from tilewright.analysis.facts import Facts
from tilewright.ir import build
from tilewright.ir.dtypes import INT32
from tilewright.ir.expressions import Buffer
from tilewright.ir.statements import Gemm
from tilewright.targets.cpu import layout, memory
from tilewright.targets.cpu.dots import Multiplier, plain
from tilewright.targets.cpu.isa import InstructionSet
from tilewright.targets.cpu.lanes import Scope
from tilewright.targets.cpu.microkernel import (
    UNROLL,
    MicroKernel,
    Operands,
    column_runs,
    load_as,
    panel_vectors,
    prefetched_rows,
    row_groups,
)
from tilewright.targets.llvm.values import Val


def emit_gemm(gemm: Gemm, scope: Scope) -> None:
    """The operands are as `pack_operands` leaves them."""
    code, dtype, packed = scope.code, gemm.c.buffer.dtype, gemm.b.buffer
    rows, columns = (scope.facts.interval(extent)[1] for extent in gemm.c.shape)
    if isinstance(packed, layout.PackedTile):
        panel, unit, depth = packed.panel, packed.multiplier, packed.shape[-2]
    elif has_panel(gemm, scope.facts, scope.isa):
        panel, unit, depth = columns, plain(dtype), gemm.b.shape[0]
    else:
        return (_ThinGemm.by_sweeps if sweeps(gemm) else _ThinGemm.by_dots)(_ThinGemm(gemm, scope))
    assert panel is not None
    live_rows, live_columns = map(scope, gemm.live or gemm.c.shape)
    a, b, c = (scope.address(side.buffer, side.origin) for side in (gemm.a, gemm.b, gemm.c))
    a_stride, c_stride = (scope(layout.strides(side.buffer)[side.axes[0]]) for side in (gemm.a, gemm.c))
    k_size, packed_k = (scope(build.floordiv(size, unit.group)) for size in (gemm.a.shape[1], depth))
    clear, word = scope(gemm.clear), unit.word
    is_even = divisor(gemm.a.shape[1]) % (UNROLL * unit.group) == 0
    panels = -(-columns // panel)
    groups = row_groups(rows, panel // scope.isa.lanes_of(dtype), scope.isa)
    # Kept tiles lie in the order of their use, so the next GEMM's right operand follows this one's.
    b_pace = -(-panel // sum(count for _, count in groups)) if _is_far(packed) else 0
    starts = _bias_corrections(b, k_size, packed_k, panel, panels, unit, scope) if unit.left_bias else b

    first_row = 0
    for height, count in groups:
        a_share = prefetched_rows(height, columns, panel) if _is_far(gemm.a.buffer) else 0
        with code.count(live_rows.min(first_row + height * count), first_row, height) as row:
            # After the last rows comes, most likely, the next stretch of the first ones.
            ahead = code.select(row + height < live_rows, (row + height) * a_stride, k_size * unit.group)
            for start, stop in column_runs(columns, panel):
                kernel = MicroKernel(
                    unit, dtype, height, min(panel, stop - start), is_even, panel, None, a_share, b_pace
                )
                with code.count(live_columns.min(stop), start, panel) as column:
                    left, right = a.offset(row * a_stride, unit.storage), b.offset(column * packed_k, word)
                    share = (column // panel * a_share).min(height - a_share) * a_stride
                    next_left = a.offset(ahead + share, unit.storage)
                    next_right = right.offset(packed_k * panel * (row + panels * rows) // rows, word)
                    result, first = c.offset(row * c_stride + column, dtype), starts.offset(column, word)
                    operands = (
                        left,
                        a_stride,
                        right,
                        k_size,
                        result,
                        c_stride,
                        k_size,
                        clear,
                        next_left,
                        next_right,
                        first,
                    )
                    kernel.call(Operands(*operands), scope.isa)
        first_row += height * count
    return None


def has_panel(gemm: Gemm, facts: Facts, isa: InstructionSet) -> bool:
    """Whether the right operand lies in its tensor just as one panel would, so that it needs no copy."""
    b, dtype = gemm.b, gemm.c.buffer.dtype
    is_dense = layout.contiguous_axis(b) == 1 and layout.strides(b.buffer)[b.axes[0]] is b.shape[1]
    if not (is_dense and b.buffer.space == "global" and b.buffer.dtype is gemm.dtype is dtype and dtype.is_float):
        return False
    rows, columns = (facts.interval(extent)[1] for extent in gemm.c.shape)
    return b.shape[1] is build.index(panel_vectors(rows, columns, dtype, isa) * isa.lanes_of(dtype))


def _is_far(buffer: Buffer) -> bool:
    """Whether an operand may be outside the core's caches: a tensor, or one of several kept tiles."""
    return buffer.space == "global" or (len(buffer.shape) > 2 and buffer.shape[0] is not build.ONE)


def _bias_corrections(
    b: Val, k_size: Val, packed_k: Val, panel: int, panels: int, unit: Multiplier, scope: Scope
) -> Val:
    """For each column, minus what the multiplier gives for a left row of zeros."""
    code, word, lanes = scope.code, unit.word, scope.isa.lanes
    found, bias = code.stack(panels * panel * word.bytes), code.const(unit.left_bias, word, lanes)
    with code.count(panels * panel, step=panel) as column:
        sums = {start: code.variable(code.const(0, word, lanes)) for start in range(0, panel, lanes)}
        with code.count(k_size) as k:
            row = b.offset(column * packed_k + k * panel, word)
            for start, accumulator in sums.items():
                accumulator.set(unit.step(bias, code.load(row.offset(start, word), word, lanes), accumulator.get()))
        for start, accumulator in sums.items():
            code.store(-accumulator.get(), found.offset(column + start, word))
    return found


# GEMMs of a few rows, whose time goes into reading the right operand. That is read once, where it lies.
#
# If its rows are contiguous, a few of them at a time are swept from end to end, which the memory system follows best.
# If its columns are, each element of the result is a dot product along them.


_SWEPT_ROWS = 8


def sweeps(gemm: Gemm) -> bool:
    """Whether its result is updated many times, once for each few rows of the right operand."""
    return not isinstance(gemm.b.buffer, layout.PackedTile) and layout.contiguous_axis(gemm.b) == 1


class _ThinGemm:
    def __init__(self, gemm: Gemm, scope: Scope) -> None:
        self.code, self.isa, self.dtype, self.b_type = scope.code, scope.isa, gemm.c.buffer.dtype, gemm.b.buffer.dtype
        self.rows, self.columns = (scope.facts.interval(extent)[1] for extent in gemm.c.shape)
        self.live_rows, self.k_size, self.clear = (
            scope((gemm.live or gemm.c.shape)[0]),
            scope(gemm.a.shape[1]),
            scope(gemm.clear),
        )
        self.a, self.b, self.c = (scope.address(side.buffer, side.origin) for side in (gemm.a, gemm.b, gemm.c))
        self.a_stride, self.c_stride = (scope(layout.strides(side.buffer)[side.axes[0]]) for side in (gemm.a, gemm.c))
        self.b_stride = scope(layout.strides(gemm.b.buffer)[gemm.b.axes[layout.contiguous_axis(gemm.b) == 0]])
        self.k_divisor, self.lanes = divisor(gemm.a.shape[1]), scope.isa.lanes_of(self.dtype)
        assert isinstance(gemm.a.buffer, layout.PackedTile)
        self.unit = gemm.a.buffer.multiplier
        self.prefetches = self.rows > 2  # With less arithmetic between the loads, the hardware keeps ahead by itself.

    def by_sweeps(self) -> None:
        code, dtype, b_type = self.code, self.dtype, self.b_type
        vectors = panel_vectors(self.rows, self.columns, dtype, self.isa)
        width, is_even = vectors * self.lanes, self.k_divisor % UNROLL == 0
        # A GEMM with K = 0 may still have to clear the result.
        with code.count(self.k_size.max(1), step=_SWEPT_ROWS) as k:
            k_size, clear = (self.k_size - k).min(_SWEPT_ROWS), self.clear & k.eq(0)
            for start, stop in column_runs(self.columns, width):
                with code.count(stop, start, width) as column:
                    right, first_row = self.b.offset(k * self.b_stride + column, b_type), 0
                    later = right.offset(self.b_stride * _SWEPT_ROWS, b_type)
                    for height, count in row_groups(self.rows, vectors, self.isa):
                        size = min(width, stop - start)
                        kernel = MicroKernel(
                            self.unit,
                            dtype,
                            height,
                            size,
                            is_even,
                            tensor=b_type,
                            b_pace=size * self.prefetches,
                        )
                        with code.count(self.live_rows.min(first_row + height * count), first_row, height) as row:
                            left, result = self.a.offset(row * self.a_stride + k, dtype), self._result(row, column)
                            operands = left, self.a_stride, right, self.b_stride, result, self.c_stride, k_size, clear
                            kernel.call(Operands(*operands, left, later, left), self.isa)
                        first_row += height * count

    def _result(self, row: Val, column: Val) -> Val:
        return self.c.offset(row * self.c_stride + column, self.dtype)

    def by_dots(self) -> None:
        sums = self.isa.registers // 2
        height = max(size for size in (1, 2, 4) if self.rows % size == 0 and size * 4 <= sums)
        width, start = min(sums // height, self.lanes, 8), 0
        while start < self.columns:
            stop = self.columns - (self.columns - start) % width
            if start < stop:
                with self.code.count(stop, start, width) as column, self.code.count(self.live_rows, step=height) as row:
                    self._dots(row, column, height, width)
            start, width = stop, 1

    def _dots(self, row: Val, column: Val, height: int, width: int) -> None:
        code, isa, dtype, b_type, lanes = self.code, self.isa, self.dtype, self.b_type, self.lanes
        unit = self.unit
        read_as, k_size = b_type if unit.group == 1 else unit.word, self.k_size // unit.group
        lefts = [self.a.offset((row + n) * self.a_stride, unit.storage) for n in range(height)]
        rights = [self.b.offset((column + n) * self.b_stride, b_type) for n in range(width)]
        accumulators = [[code.variable(code.const(0, dtype, lanes)) for _ in rights] for _ in lefts]
        # Between them, the groups of rows fetch the next columns.
        share = -(-width * height // self.rows) * self.prefetches
        first_ahead = column + width + (row // height * share).min(width - share)
        aheads = [self.b.offset((first_ahead + n) * self.b_stride, b_type) for n in range(share)]

        def step(k: Val, mask: Val | None) -> None:
            vectors = [load_as(isa, right.offset(k, read_as), read_as, unit.word, lanes, mask) for right in rights]
            for left, running in zip(lefts, accumulators, strict=True):
                vector = memory.load(isa, left.offset(k, unit.word), unit.word, lanes, mask)
                for other, accumulator in zip(vectors, running, strict=True):
                    accumulator.set(unit.step(vector, other, accumulator.get()))

        whole = k_size & -lanes
        with code.count(whole, step=lanes) as k:
            for ahead in aheads:
                ahead.offset(k, read_as).prefetch()
            step(k, None)
        if self.k_divisor % (lanes * unit.group):
            with code.when(whole < k_size):
                step(whole, code.vector(range(lanes), INT32) < (k_size - whole).to(INT32))
        for n, running in enumerate(accumulators):
            place, sums = self._result(row + n, column), _lane_sums([accumulator.get() for accumulator in running])
            code.store(code.select(self.clear, sums, sums + code.load(place, dtype, width)), place)


def _lane_sums(vectors: list[Val]) -> Val:
    """The sum of each of these vectors, whose number is a power of two. Each round halves every sum's lanes."""
    if len(vectors) == 1:
        return vectors[0].fold(operator.add)
    span = vectors[0].lanes
    while span > 1:
        span //= 2
        pairs = zip(vectors[::2], vectors[1::2], strict=True) if len(vectors) > 1 else [(vectors[0], None)]
        low = [lane for lane in range(vectors[0].lanes * min(len(vectors), 2)) if not lane & span]
        vectors = [
            first.shuffle(low, second) + first.shuffle([lane + span for lane in low], second) for first, second in pairs
        ]
    return vectors[0]
