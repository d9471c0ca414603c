"""The innermost loop of a GEMM.

A micro-kernel keeps a few rows of one panel of the result in registers. For each step of K it loads one row of
the right operand's panel, and multiplies that by one broadcast word from each of its rows of the left operand.
"""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.ir.dtypes import BOOL, INDEX, INT32, DType
from tilewright.targets.cpu import layout, memory
from tilewright.targets.cpu.dots import Multiplier
from tilewright.targets.cpu.isa import InstructionSet
from tilewright.targets.llvm import conversions
from tilewright.targets.llvm.builder import Code, Module
from tilewright.targets.llvm.values import POINTER, Val

UNROLL = 4


@dataclass(frozen=True)
class Operands:
    """A call's arguments. Strides are in elements, and K in words. A biased multiplier's sums begin at `start`."""

    a: Val
    a_stride: Val
    b: Val
    b_stride: Val
    c: Val
    c_stride: Val
    k_size: Val
    clear: Val
    next_a: Val
    next_b: Val
    start: Val


_PARAMETERS = [POINTER, INDEX, POINTER, INDEX, POINTER, INDEX, INDEX, BOOL, POINTER, POINTER, POINTER]


@dataclass(frozen=True)
class MicroKernel:
    """The right operand is a panel of this width or, with a `tensor` type, rows of a tensor that are converted as read.

    Each call prefetches its share of what later calls read: `a_share` rows, and `b_pace` words a step.
    """

    multiplier: Multiplier
    accumulator: DType
    rows: int
    columns: int
    has_even_k: bool
    panel: int | None = None
    tensor: DType | None = None
    a_share: int = 0
    b_pace: int = 0

    def call(self, operands: Operands, isa: InstructionSet) -> None:
        code = operands.a.code
        code.call(self._define(code.module, isa), list(vars(operands).values()))

    def _define(self, module: Module, isa: InstructionSet) -> str:
        name = f"product_{self.rows}x{self.columns}_{self.multiplier.storage}"
        name += f".{self.panel or self.tensor}.{self.has_even_k:d}.{self.a_share}.{self.b_pace}"
        if name in module.globals:
            return name
        code = Code(module, name, _PARAMETERS, None)
        code.add_attributes("noinline")
        given, unit, word, lanes = (
            Operands(*code.args),
            self.multiplier,
            self.multiplier.word,
            isa.lanes_of(self.accumulator),
        )
        starts = range(0, self.columns, lanes)
        masks = {start: lane_mask(code, self.columns - start, lanes) for start in starts}
        firsts = {
            start: code.load(given.start.offset(start, word), word, lanes)
            if unit.left_bias
            else code.const(0, self.accumulator, lanes)
            for start in starts
        }
        accumulators = {(row, start): code.variable(firsts[start]) for row in range(self.rows) for start in starts}
        a_rows = [given.a.offset(given.a_stride * row, unit.storage) for row in range(self.rows)]
        b_type, b_stride = self.tensor or word, self.panel or given.b_stride

        # If LLVM knew its value, it would apply it before the broadcast, which could then no longer come from memory.
        bias = code.const(unit.left_bias, word, lanes).opaque() if unit.left_bias else None

        def right(row: Val, start: int) -> Val:
            if self.tensor:
                return load_as(isa, row.offset(start, b_type), b_type, word, lanes, masks[start])
            return code.load(row.offset(start, word), word, lanes)

        def steps(k: Val, count: int) -> None:
            sums = {cell: accumulator.get() for cell, accumulator in accumulators.items()}
            lefts, rights = [row.offset(k, word) for row in a_rows], given.b.offset(k * b_stride, b_type)
            at_once = min(count, lanes) if isa.multiplies_by_lane else 1
            loaded: dict[int, Val] = {}
            for step in range(count):
                vectors = [right(rights.offset(step * b_stride, b_type), start) for start in starts]
                if self.tensor:
                    _prefetch(given.next_b.offset((k + step) * b_stride, b_type), self.b_pace * b_type.bytes)
                for row in range(self.rows):
                    if step % at_once == 0:
                        loaded[row] = code.load(lefts[row].offset(step, word), word, at_once)
                    left = loaded[row].lane(step % at_once).splat(lanes)
                    left = left if bias is None else left ^ bias
                    for start, vector in zip(starts, vectors, strict=True):
                        sums[row, start] = unit.step(left, vector, sums[row, start])
            for cell, accumulator in accumulators.items():
                accumulator.set(sums[cell])

        unrolled = given.k_size & -UNROLL
        with code.count(unrolled, step=UNROLL) as k:
            for row in range(self.a_share):
                given.next_a.offset(given.a_stride * row + k * unit.group, unit.storage).prefetch()
            if not self.tensor:
                _prefetch(given.next_b.offset(k * self.b_pace, word), self.b_pace * UNROLL * word.bytes)
            steps(k, UNROLL)
        if not self.has_even_k:
            with code.count(given.k_size, unrolled) as k:
                steps(k, 1)

        places = {
            (row, start): given.c.offset(given.c_stride * row + start, self.accumulator) for row, start in accumulators
        }
        with code.when(~given.clear):
            for cell, accumulator in accumulators.items():
                accumulator.set(
                    accumulator.get() + memory.load(isa, places[cell], self.accumulator, lanes, masks[cell[1]])
                )
        for cell, accumulator in accumulators.items():
            memory.store(isa, places[cell], accumulator.get(), masks[cell[1]])
        return code.finish()


def _prefetch(address: Val, size: int) -> None:
    for line in range(0, size, layout.CACHE_LINE):
        address.offset(line).prefetch()


def lane_mask(code: Code, count: int, lanes: int) -> Val | None:
    """The first `count` lanes, or None if that is all of them."""
    return None if count >= lanes else code.vector([lane < count for lane in range(lanes)], BOOL)


def load_as(isa: InstructionSet, address: Val, stored: DType, wanted: DType, lanes: int, mask: Val | None) -> Val:
    raw = memory.load(isa, address, conversions.stored_type(stored), lanes, mask)
    return conversions.convert(conversions.from_stored(raw, stored), stored, wanted)


# Chooses the block of a GEMM's result that stays in registers.


_MAX_ROWS = 8  # Each row of the left operand takes an address register.
_UNITS, _LATENCY = 2, 4  # Multiply-add pipes and load ports, and a multiply-add's cycles, on a typical core.


def compute_type(accumulator: DType) -> DType:
    return accumulator.working if accumulator.is_float or accumulator.bits >= 32 else INT32


def row_groups(rows: int, vectors: int, isa: InstructionSet) -> list[tuple[int, int]]:
    """Rows dealt into as few groups as the registers allow, evenly, as (height, count) pairs: 128 is 18×6 + 4×5."""
    # Beside the sums: a row of the right operand, and either one broadcast or a vector from each left row.
    spare = isa.registers - vectors
    tallest = min(_MAX_ROWS, (spare - 2) // (vectors + 1) if isa.multiplies_by_lane else (spare - 1) // vectors)
    groups = -(-rows // tallest)
    height, taller = divmod(rows, groups)
    return [(size, count) for size, count in ((height + 1, taller), (height, groups - taller)) if count]


def prefetched_rows(height: int, columns: int, panel: int) -> int:
    """How many of the next group's rows each micro-kernel call fetches, so that the group's calls fetch them all."""
    return -(-height // -(-columns // panel))


def panel_vectors(rows: int, columns: int, dtype: DType, isa: InstructionSet) -> int:
    """The width in vectors that takes the fewest cycles a step, by a simple model; loads break ties."""
    accumulator = -(-columns // isa.lanes_of(dtype))

    def cycles(vectors: int) -> float:
        widths = ((vectors, accumulator // vectors), (accumulator % vectors, accumulator % vectors > 0))
        return sum(
            across
            * down
            * (max(height * width / _UNITS, (height + width) / _UNITS, _LATENCY) + (height + 2 * width) / 8)
            for width, across in widths
            for height, down in row_groups(rows, vectors, isa)
        )

    # The packing loops write `isa.lanes` elements at a time, and must not straddle two panels.
    unit = isa.lanes // isa.lanes_of(dtype)
    return min(range(unit, max(unit, min(accumulator, isa.registers // 4)) + 1, unit), key=cycles)


def column_runs(columns: int, panel: int) -> list[tuple[int, int]]:
    """The whole panels, and then what is left."""
    whole = columns - columns % panel
    return [(start, stop) for start, stop in ((0, whole), (whole, columns)) if start < stop]
