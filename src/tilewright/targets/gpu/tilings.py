"""Matrix instructions, and how a block's warps repeat one to cover a GEMM."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TypeVar

from tilewright.caching import cached_property
from tilewright.ir.dtypes import DType
from tilewright.ir.layouts import Digit, Layout, divisors

FMA = "fma"


@dataclass(frozen=True)
class MatrixInstruction:
    """`c += a @ b` by one warp, or a few. The layouts' axes are (m, k), (k, n) and (m, n), in operand order."""

    name: str
    a_type: DType
    b_type: DType
    c_type: DType
    a: Layout
    b: Layout
    c: Layout
    can_overwrite: bool = field(default=False, kw_only=True)
    """Whether a predicate makes it ignore what its accumulators hold."""

    def __str__(self) -> str:
        return self.name

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.c.span[0], self.c.span[1], self.a.span[1]


Instruction = TypeVar("Instruction", bound=MatrixInstruction)


def interleaved(single: Instruction) -> Instruction:
    """Four side by side, whose columns alternate, so that a thread can load its part of a row of `b` at once.

    That is for a `b` that is contiguous along its rows, where no instruction can transpose it as it loads.
    """

    def widened(layout: Layout) -> Layout:
        registers, threads = (
            tuple(replace(digit, stride=4 * digit.stride) if digit.axis == 1 else digit for digit in digits)
            for digits in (layout.registers, layout.threads)
        )
        return Layout(2, (*registers, Digit(4, 1, 1)), threads)

    return replace(single, b=widened(single.b), c=widened(single.c))


def fma_instruction(dtype: DType, shape: tuple[int, int, int], lanes: int, warps: int) -> MatrixInstruction:
    """Plain multiply-adds in the guise of an instruction: a warp's outer product, with operands 16 bytes at a time."""
    rows, columns, k_size = shape
    vector = max(1, min(16 // dtype.bytes, 4))
    steps = max(size for size in (1, 2, 4) if size <= vector and k_size % size == 0)
    width = max(size for size in (1, 2, 4) if size <= vector and columns % size == 0)
    width = width if rows * columns >= width * lanes * warps else 1

    def cost(across: int) -> tuple[int, int]:
        down = lanes // across
        return -(-rows // down) * -(-columns // (across * width)), abs(across - 8)

    across = min(divisors(lanes), key=cost)
    c = Layout(2, (Digit(width, 1, 1),), (Digit(across, 1, width), Digit(lanes // across, 0, 1)))
    a, b = c.project((0, None)).extended([Digit(steps, 1, 1)]), c.project((None, 1)).extended([Digit(steps, 0, 1)])
    return MatrixInstruction(FMA, dtype, dtype, dtype, a, b, c)


@dataclass(frozen=True)
class Tiling:
    """Each warp, or warpgroup, of `warp_grid` repeats the instruction over its own block of the result.

    Any threads left over repeat the others' work, `copies` times in all.
    """

    instruction: MatrixInstruction
    warp_grid: tuple[int, int]
    repeats: tuple[int, int]
    copies: int

    @staticmethod
    def choose(instruction: MatrixInstruction, rows: int, columns: int, threads: int, whole_rows: bool) -> Tiling:
        """The least work for a warp, then the fewest operands. `whole_rows` prefers to keep each row in one warp."""
        (m, n, _), count = instruction.shape, threads // instruction.c.thread_count

        def tiling(down: int, across: int) -> Tiling:
            repeats = -(-rows // (m * down)), -(-columns // (n * across))
            return Tiling(instruction, (down, across), repeats, count // (down * across))

        def cost(option: Tiling) -> tuple[int, ...]:
            down, across = option.repeats
            return (
                down * across,
                option.warp_grid[1] * whole_rows,
                down * m + across * n,
                -option.copies,
                option.warp_grid[1],
            )

        return min((tiling(down, across) for down in divisors(count) for across in divisors(count // down)), key=cost)

    @cached_property
    def _over_warps(self) -> Layout:
        (m, n, _), (down, across) = self.instruction.shape, self.repeats
        warp_grid = Digit(self.warp_grid[0], 0, down * m), Digit(self.warp_grid[1], 1, across * n), Digit(self.copies)
        return Layout(2, (Digit(across, 1, n), Digit(down, 0, m)), warp_grid)

    @cached_property
    def c(self) -> Layout:
        return self.instruction.c.extended(self._over_warps.registers, self._over_warps.threads)

    def a(self, steps: int = 1) -> Layout:
        """The left operand of so many steps along K."""
        rows = self._over_warps.project((0, None))
        return self.instruction.a.extended([*rows.registers, Digit(steps, 1, self.instruction.shape[2])], rows.threads)

    def b(self, steps: int = 1) -> Layout:
        columns, k_size = self._over_warps.project((None, 1)), Digit(steps, 0, self.instruction.shape[2])
        return self.instruction.b.extended([*columns.registers, k_size], columns.threads)

    def steps(self, k_size: int) -> int:
        return -(-k_size // self.instruction.shape[2])
