"""Convolutions whose groups would leave GEMMs mostly padding, as a depthwise one's do. Filters go side by side."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import tilewright.language as T
from tilewright.ops.tiles import Tile
from tilewright.ops.windows import Window

_MOST_UNROLLED_TAPS = 8
_MOST_PAIRS, _MOST_GATHERED_PAIRS = 64, 16
"""Of a channel and a filter, in one group. Beyond these a CPU's GEMMs are faster. No GPU has been measured."""


def is_narrow(groups: int, channels: int, filters: int) -> bool:
    """The counts are one group's. Unless its filters are a power of two, a CPU's lanes must gather their channels."""
    return groups > 1 and 0 < channels * filters <= (_MOST_PAIRS if filters.bit_count() == 1 else _MOST_GATHERED_PAIRS)


def first_channel(filter: Any, X: Any, filter_shape: Sequence[int]) -> Any:
    """The first that a filter reads. The shape is (height, width, channels / groups, filters)."""
    *_, depth, filters = filter_shape
    groups = X.shape[-1] // depth
    return filter // (filters // groups) * depth


@dataclass(frozen=True)
class NarrowConvolution:
    down: Window
    across: Window
    tile: Tile
    spacing: tuple[int, int] = (1, 1)
    """The windows move over an image whose pixels lie so far apart, as in a transposed convolution."""

    def launch(self, X: Any, W: Any, shape: Sequence[Any], store: Callable[..., None]) -> None:
        """`store(total, image, row, column, filter)` gets each sum, and those past the last column or filter."""
        (images, rows, columns, filters), tile = shape, self.tile
        grid = T.ceildiv(filters, tile.columns), T.ceildiv(columns, tile.rows), images * rows
        run = math.gcd(tile.rows, tile.depth)
        with T.Kernel(*grid, threads=tile.threads) as (bx, by, bz):
            image, row, left, first = bz // rows, bz % rows, by * tile.rows, bx * tile.columns
            acc = T.alloc_fragment((tile.rows // run, run, tile.columns), "float32")
            with T.Parallel(tile.rows // run, tile.columns) as (i, j):
                for n, total in enumerate(self._sums(X, W, (image, row, left + i * run, first + j), run)):
                    acc[i, n, j] = total
            with T.Parallel(*acc.shape) as (i, n, j):
                store(acc[i, n, j], image, row, left + i * run + n, first + j)

    def _sums(self, X: Any, W: Any, at: Sequence[Any], run: int) -> list[Any]:
        """For a run of columns, which share their loads, and whose sums do not wait for each other."""
        (image, row, left, filter), (height, width, depth, _) = at, W.shape
        channel = first_channel(filter, X, W.shape)
        unrolled = width if width <= _MOST_UNROLLED_TAPS else 1
        readers = defaultdict(list)
        for n, s in itertools.product(range(run), range(unrolled)):
            readers[n * self.across.stride + s * self.across.dilation].append((n, s))
        totals = [T.alloc_var("float32", 0) for _ in range(run)]
        with (
            T.serial(height) as r,
            _pixel(self.down.position(row, r), self.spacing[0]) as y,
            T.grid(depth, width // unrolled) as (k, step),
        ):
            weights = [T.float32(W[r, step * unrolled + s, k, filter]) for s in range(unrolled)]
            for distance in sorted(readers):
                with _pixel(self.across.position(left, step * unrolled) + distance, self.spacing[1]) as x:
                    element = T.float32(X[image, y, x, channel + k])
                    for n, s in readers[distance]:
                        totals[n].store(T.fma(element, weights[s], totals[n]))
        return totals


@contextmanager
def _pixel(position: Any, spacing: int) -> Iterator[Any]:
    """A block that runs if there is a pixel at this position, with its index."""
    with T.If(position % spacing == 0), T.Then():
        yield position // spacing
