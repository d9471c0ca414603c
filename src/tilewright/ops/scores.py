"""What attention and its gradients share: tiles of scores, for heads of any width, and their online softmax."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tilewright.language as T
from tilewright.ops import tiles

Locate = Callable[[Any, Any, Any], tuple[Any, ...]]
"""From a batch entry, a head and a row to that row's indices in a tensor."""


class HeadTile(NamedTuple):
    """Some rows of one head in shared memory. A head that is wider than the tile goes through it a slice at a time.

    The scale's sign goes into the queries, so that the greatest score is still the greatest once it is scaled.
    With `locate`, the rows are gathered one by one.
    """

    tensor: Any
    shared: Any
    sign: int
    locate: Locate | None
    origin: tuple[Any, ...] = ()

    @staticmethod
    def allocate(tensor: Any, rows: int, tile: tiles.Tile, sign: int = 1, locate: Locate | None = None) -> "HeadTile":
        return HeadTile(tensor, T.alloc_shared((rows, slice_width(tensor, tile)), tensor.dtype), sign, locate)

    @property
    def width(self) -> int:
        return int(self.shared.shape[1])

    @property
    def slices(self) -> Any:
        return T.ceildiv(self.tensor.shape[3], self.width)

    def at(self, batch: Any, head: Any, first_row: Any) -> "HeadTile":
        """The tile of these rows. They are loaded now if they fit whole."""
        moved = self._replace(origin=(batch, head, first_row))
        if self.slices == 1:
            moved._load(0)
        return moved

    def slice(self, number: Any) -> Any:
        """The shared tile, holding that slice of the rows."""
        if self.slices > 1:
            self._load(number)
        return self.shared

    @T.macro
    def _load(self, number: Any) -> None:
        batch, head, first = self.origin
        if self.locate:
            for i, j in T.Parallel(*self.shared.shape):
                self.shared[i, j] = self.tensor[(*self.locate(batch, head, first + i), number * self.width + j)]
        else:
            T.copy(self.tensor[batch, head, first, number * self.width], self.shared)
        if self.sign != 1:
            for i, j in T.Parallel(*self.shared.shape):
                self.shared[i, j] *= self.sign


def slice_width(tensor: Any, tile: tiles.Tile) -> int:
    return tiles.even_split(tensor.shape[3], tile.depth, 16)


def slice_count(tensor: Any, tile: tiles.Tile) -> Any:
    return T.ceildiv(tensor.shape[3], slice_width(tensor, tile))


@T.macro
def inner_products(left: HeadTile, right: HeadTile) -> Any:
    """`left @ rightᵀ`. Every pass makes its scores here, from tiles of one shape, so they agree to the last bit."""
    result = T.alloc_fragment((left.shared.shape[0], right.shared.shape[0]), "float32")
    if left.slices == 1:
        T.gemm(left.shared, right.shared, result, transpose_B=True, clear_accum=True)
    else:
        T.clear(result)
        for number in T.serial(left.slices):
            T.gemm(left.slice(number), right.slice(number), result, transpose_B=True)
    return result


class OnlineSoftmax:
    """Each row's greatest score so far, and the total of its weights relative to that. `scale` is for base 2."""

    def __init__(self, rows: int, scale: Any) -> None:
        self.scale = scale
        self.peak, self.decay, self.total = (T.alloc_fragment(rows, "float32") for _ in range(3))
        T.clear(self.total)
        T.fill(self.peak, T.min_value("float32"))

    @T.macro
    def weigh(self, scores: Any) -> None:
        """Turn the next scores into weights. Sums over the earlier weights must then be multiplied by `decay`."""
        T.copy(self.peak, self.decay)
        T.reduce_max(scores, self.peak, dim=1, clear=False)
        for i, j in T.Parallel(*scores.shape):
            scores[i, j] = T.exp2((scores[i, j] - self.peak[i]) * self.scale)
        for i in T.Parallel(scores.shape[0]):
            self.decay[i] = T.exp2((self.decay[i] - self.peak[i]) * self.scale)
        self.accumulate(T.reduce_sum, scores, self.total)

    @T.macro
    def accumulate(self, reduce: Any, terms: Any, sums: Any) -> None:
        """Add a reduction of the latest tile's weighted terms to each row's sum."""
        latest = T.alloc_fragment(terms.shape[0], "float32")
        reduce(terms, latest, dim=1)
        for i in T.Parallel(terms.shape[0]):
            sums[i] = sums[i] * self.decay[i] + latest[i]
