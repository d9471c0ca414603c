"""The launches of a program that sums GEMMs into tiles of a result, as a matmul or a convolution does.

Where the tiles are too few to fill the machine, several blocks share each along K. They leave their sums in scratch,
and a second launch adds those in a fixed order, so a result repeats from run to run.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import tilewright.language as T
from tilewright.ops.functions import ACTIVATIONS
from tilewright.ops.splits import Split
from tilewright.ops.tiles import Tile

_SUMMED = 256
"""How many results a block of the second launch takes."""


@T.macro
def launch_gemm(
    shape: tuple[Any, Any, Any],
    steps: Sequence[Any],
    tile: Tile,
    split: Split | None,
    accumulator: str,
    multiply: Callable[..., None],
    store: Callable[..., None],
    *,
    is_short: bool = False,
) -> None:
    """`shape` is the result's (batch, rows, columns), and `steps` has the extents of the loops along K.

    `multiply(acc, entry, row, column, *step)` adds one step to the tile that starts there. `store(acc, entry, row,
    column)` gets the whole sum, in a fragment that may be smaller than `tile`. With `is_short`, one tile spans all the
    rows, and the compiler knows that no block shares the right operand with another.
    """
    batch, m, n = shape
    grid = T.ceildiv(n, tile.columns), 1 if is_short else T.ceildiv(m, tile.rows), batch
    if split is None:
        with T.Kernel(*grid, threads=tile.threads) as (bx, by, entry):
            acc, origin = T.alloc_fragment(tile[:2], accumulator), (entry, by * tile.rows, bx * tile.columns)
            T.clear(acc)
            _each_step(steps, tile.stages, partial(multiply, acc, *origin))
            store(acc, *origin)
        return

    total = math.prod(steps)
    each = split.steps_each(math.prod(grid), total)
    parts = T.ceildiv(total, each)
    Partial = T.alloc_global((parts, batch, m, T.ceildiv(n, 4) * 4), accumulator)  # Rows of whole 16 bytes.
    with T.Kernel(*grid[:2], parts * batch, threads=tile.threads) as (bx, by, bz):
        part, entry = bz // batch, bz % batch
        acc, origin = T.alloc_fragment(tile[:2], accumulator), (entry, by * tile.rows, bx * tile.columns)
        T.clear(acc)
        for step in T.Pipelined(T.min(each, total - part * each), num_stages=tile.stages):
            multiply(acc, *origin, *T.index_to_coordinates(part * each + step, steps))
        T.copy(acc, Partial[(part, *origin)])

    columns = min(tile.columns, _SUMMED)
    rows = min(tile.rows, _SUMMED // columns)
    with T.Kernel(T.ceildiv(n, columns), T.ceildiv(m, rows), batch) as (bx, by, entry):
        acc = T.alloc_fragment((rows, columns), accumulator)
        T.clear(acc)
        for part in T.serial(parts):
            for i, j in T.Parallel(rows, columns):
                acc[i, j] += Partial[part, entry, by * rows + i, bx * columns + j]
        store(acc, entry, by * rows, bx * columns)


@T.macro
def _each_step(extents: Sequence[Any], stages: int, body: Callable[..., None]) -> None:
    """A nest of loops, of which the innermost is pipelined."""
    if len(extents) == 1:
        for step in T.Pipelined(extents[0], num_stages=stages):
            body(step)
    else:
        for step in T.serial(extents[0]):
            _each_step(extents[1:], stages, partial(body, step))


@T.macro
def activate(acc: Any, Bias: Any, column: Any, activation: str | None) -> None:
    """`activation(acc + bias)` in place, for a tile that starts at this entry of `Bias`, which may be None."""
    if Bias is not None or activation:
        for i, j in T.Parallel(*acc.shape):
            acc[i, j] = ACTIVATIONS[activation](acc[i, j] if Bias is None else acc[i, j] + Bias[column + j])
