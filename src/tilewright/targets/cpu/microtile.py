"""Chooses the block of a product's result that stays in registers."""

from __future__ import annotations

from tilewright.ir.dtypes import INT32, DType
from tilewright.targets.cpu.isa import InstructionSet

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
    total = -(-columns // isa.lanes_of(dtype))

    def cycles(vectors: int) -> float:
        widths = ((vectors, total // vectors), (total % vectors, total % vectors > 0))
        return sum(
            across
            * down
            * (max(height * width / _UNITS, (height + width) / _UNITS, _LATENCY) + (height + 2 * width) / 8)
            for width, across in widths
            for height, down in row_groups(rows, vectors, isa)
        )

    # The packing loops write `isa.lanes` elements at a time, and must not straddle two panels.
    unit = isa.lanes // isa.lanes_of(dtype)
    return min(range(unit, max(unit, min(total, isa.registers // 4)) + 1, unit), key=cycles)


def column_runs(columns: int, panel: int) -> list[tuple[int, int]]:
    """The whole panels, and then what is left."""
    whole = columns - columns % panel
    return [(start, stop) for start, stop in ((0, whole), (whole, columns)) if start < stop]
