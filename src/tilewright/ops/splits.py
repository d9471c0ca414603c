"""How work with too few results to fill the machine is split: along K, along a row, or over attention's keys."""

from __future__ import annotations

from itertools import count
from typing import Any, NamedTuple

import tilewright.language as T
from tilewright.ops.tiles import LONGEST_WHOLE_ROW, ROW_PIECE, GpuTraits, Tile, block_count, machine_width


class Split(NamedTuple):
    """How blocks share the steps of each result, where there should be `width` blocks. None gets under `least`."""

    width: int
    least: int = 1

    def parts(self, results: Any) -> Any:
        """The most for each result. A kernel's sizes may be given, here and below."""
        return T.max(self.width // T.max(results, 1), 1)

    def steps_each(self, results: Any, steps: Any) -> Any:
        parts = self.parts(results)
        return T.max((steps + parts - 1) // parts, self.least)


def _in_one_wave(gpu: GpuTraits | None, results: int, steps: int, cost: int) -> Split | None:
    """None unless it spares a block `cost` steps, which is what adding up the parts is taken to cost."""
    split = Split(machine_width(gpu), 2 if gpu else 1)
    return split if steps - split.steps_each(results, steps) >= cost else None


def split_k(gpu: GpuTraits | None, tile: Tile, shape: tuple[int, int, int], steps: int) -> Split | None:
    """For a GEMM whose result is (batch, rows, columns). The costs are estimates, and have not been fitted."""
    cost = -(-1024 // tile.depth) if gpu else -(-(1 << 16) // (tile.depth * tile.columns))
    return _in_one_wave(gpu, block_count(tile, *shape), steps, cost)


def split_rows(gpu: GpuTraits | None, own: Tile, length: int, rows: int) -> tuple[Tile, Split | None]:
    """`own`, or for a few long rows, the pieces in which blocks share them."""
    split = _in_one_wave(gpu, rows, -(-length // ROW_PIECE.columns), 4) if length > LONGEST_WHOLE_ROW else None
    return ROW_PIECE if split else own, split


def split_reduction(gpu: GpuTraits | None, tile: Tile, blocks: int, steps: int) -> Split | None:
    """For `blocks` that each reduce so many tiles."""
    return _in_one_wave(gpu, blocks, steps, -(-4 * ROW_PIECE.columns // (tile.rows * tile.columns)))


def parts_in_waves(gpu: GpuTraits | None, results: int, steps: int) -> int:
    """For each result. Attention adds them up anyway, so it takes more waves until at most an eighth is idle.

    A multiprocessor takes two blocks, to have enough loads in flight.
    """
    width, results = machine_width(gpu) * (2 if gpu else 1), max(results, 1)
    options = (int(Split(waves * width).parts(results)) for waves in count(1))
    parts = next(n for n in options if 8 * results * n >= 7 * width * -(-results * n // width))
    return max(min(parts, steps), 1)
