"""How attention's kernels hide keys and change scores.

`causal`, `window` and `key_lengths` bound a block's loop, and only the tiles at its edges compare positions. A `mask`
is summarised by a launch of its own, so that a block skips the tiles that it hides and reads only those it changes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import tilewright.language as T
from tilewright.ops import tiles
from tilewright.ops.attention_keywords import Masking, key_count
from tilewright.ops.scores import HeadTile, inner_products

_SHOWS, _CHANGES = 1, 2
"""The bits of a tile's summary: the mask leaves some score visible; it hides some score, or adds to one."""
_FAR = 1 << 40
"""An offset or a length beyond this acts as this does, and sums of it cannot overflow."""

Steps = tuple[Any, Any]
"""The start and stop of a loop over tiles."""
Place = Callable[[Any, Any], tuple[Any, Any, Any]]
"""From a row and a column of a tile of scores to their head, query and key."""


class Rows(NamedTuple):
    """A block's queries. Each has a row for each of `group` heads, and `head` counts such groups."""

    batch: Any
    head: Any
    first: Any
    size: int
    group: int = 1

    def locate(self, batch: Any, head: Any, row: Any) -> tuple[Any, ...]:
        """The indices among the queries of any block's row."""
        return batch, head * self.group + row % self.group, row // self.group

    def head_of(self, i: Any) -> Any:
        return self.locate(self.batch, self.head, self.first + i)[1]

    def query_of(self, i: Any) -> Any:
        return self.locate(self.batch, self.head, self.first + i)[2]


class Scoring:
    """The keywords in a kernel, for all of its launches. `scale` is positive, as its sign is in the queries."""

    def __init__(
        self, masking: Masking, Q: Any, K: Any, scale: Any, tensors: dict[str, Any], scalars: dict[str, Any]
    ) -> None:
        self.causal, self.formula, self.scale = masking.causal, masking.formula, scale
        self.given = {name: tensors[name] for name, parameter in masking.tensors if parameter} | scalars
        T.annotate_unaligned(*tensors.values())
        self.mask: Any = self.given.get("mask")
        self.page_table: Any = self.given.get("page_table")
        self.queries, self.keys, self._page_size = Q.shape[2], key_count(K, self.page_table), K.shape[2]
        self.scales_early = bool(self.formula) or (self.mask is not None and self.mask.dtype != "bool")
        """Whether the scores are scaled as they are made. Otherwise the scale folds into the softmax's exponent."""
        self.softmax_scale = 1.0 if self.scales_early else scale

    @property
    def most_keys(self) -> Any:
        """How many a query may see, as far as the host knows. A cache may have room for many more."""
        if self.causal and "query_offset" not in self.given:
            return T.min(self.keys, self.offset(0) + self.queries)
        return self.keys

    def allocate_slopes(self, tile: tiles.Tile) -> Any:
        """A tile for the derivative of `score_mod`, unless that is 1."""
        return T.alloc_fragment(tile[:2], "float32") if self.formula and self.formula.has_slopes else None

    def summarize_mask(self, tile: tiles.Tile, group: int = 1) -> None:
        """Launches the blocks that summarise each tile of the mask, if there is one."""
        if self.mask is not None:
            self._summary_tile, self._summaries = tile, self._summarize(tile, group)

    @T.macro
    def _summarize(self, tile: tiles.Tile, group: int) -> Any:
        batches, heads = self.mask.shape[0], T.ceildiv(self.mask.shape[1], group)
        blocks, steps = T.ceildiv(self.queries * group, tile.rows), T.ceildiv(self.keys, tile.columns)
        Summaries = T.alloc_global((batches, heads, blocks, steps), "int32")
        T.annotate_unaligned(Summaries)
        with T.Kernel(steps, blocks, batches * heads, threads=tile.threads) as (step, block, bz):
            rows = Rows(bz // heads, bz % heads, block * tile.rows, tile.rows, group)
            bits, of_rows, of_tile = (T.alloc_fragment(shape, "int32") for shape in (tile[:2], tile.rows, 1))
            for i, j in T.Parallel(tile.rows, tile.columns):
                key = step * tile.columns + j
                bias = self._bias(rows.batch, rows.head_of(i), rows.query_of(i), key)
                found = T.int32(bias != -T.infinity("float32")) * _SHOWS | T.int32(bias != 0) * _CHANGES
                bits[i, j] = T.if_then_else(key < self.keys, found, 0)
            T.reduce_bitor(bits, of_rows, dim=1)
            T.reduce_bitor(of_rows, of_tile, dim=0)
            Summaries[rows.batch, rows.head, block, step] = of_tile[0]
        return Summaries

    def _bias(self, batch: Any, head: Any, query: Any, key: Any) -> Any:
        """What the mask adds to a score."""
        is_same_for_all_keys = isinstance(self.mask.shape[3], int)
        entry = self.mask[(*_broadcast(self.mask, batch, head, query), 0 if is_same_for_all_keys else key)]
        return T.if_then_else(entry, 0.0, -T.infinity("float32")) if self.mask.dtype == "bool" else T.float32(entry)

    def summary(self, batch: Any, head: Any, first_row: Any, first_key: Any) -> Any:
        """Of the mask's tile that has this row and key."""
        if self.mask is None:
            return _SHOWS
        tile, leading = self._summary_tile, _broadcast(self._summaries, batch, head)
        return self._summaries[(*leading, first_row // tile.rows, first_key // tile.columns)]

    @staticmethod
    def shows_some(summary: Any) -> Any:
        return summary & _SHOWS != 0

    @T.macro
    def modify(self, scores: Any, batch: Any, place: Place, summary: Any, slopes: Any = None) -> None:
        """Apply `score_mod` and the mask to a tile of inner products. `slopes` receives the former's derivative."""
        if self.scales_early:
            offset = self.offset(batch)
            for i, j in T.Parallel(*scores.shape):
                (head, query, key), score = place(i, j), scores[i, j] * self.scale
                arguments = self.given, score, batch, head, query + offset, key
                if slopes is not None and self.formula:
                    slopes[i, j] = self.formula.slope.at(*arguments)
                scores[i, j] = self.formula.at(*arguments) if self.formula else score
        if self.mask is not None and summary & _CHANGES != 0:
            for i, j in T.Parallel(*scores.shape):
                bias = self._bias(batch, *place(i, j))
                biased = scores[i, j] + bias if self.mask.dtype != "bool" else scores[i, j]
                scores[i, j] = T.if_then_else(bias == -T.infinity("float32"), bias, biased)

    def offset(self, batch: Any) -> Any:
        """The position of the first query among the keys."""
        if "query_offset" in self.given:
            return T.int64(_entry(self.given["query_offset"], batch))
        return T.int64(self.given["offset"]) if "offset" in self.given else 0

    def locate_key(self, batch: Any, head: Any, key: Any) -> tuple[Any, ...]:
        """In a paged cache. A key outside the table has no page, and so reads as zero."""
        page = T.if_then_else((key >= 0) & (key < self.keys), self.page_table[batch, key // self._page_size], -1)
        return page, head, key % self._page_size


def _broadcast(tensor: Any, *indices: Any) -> list[Any]:
    """The leading indices, for a tensor of which any axis may turn out to have one element."""
    return [T.min(index, size - 1) for index, size in zip(indices, tensor.shape, strict=False)]


@T.macro
def _entry(tensor: Any, index: Any) -> Any:
    """Loaded under a name of its own, so that the compiler knows the range of what is computed from it."""
    entry = tensor[index]
    return T.clamp(entry, -_FAR, _FAR) if tensor.dtype == "int64" else entry


class Positions:
    """Which keys the queries of one batch entry see by position. The cache may hold anything from `end` on."""

    def __init__(self, scoring: Scoring, batch: Any) -> None:
        given, self.causal = scoring.given, scoring.causal
        self.offset, self.end = scoring.offset(batch), scoring.keys
        self.window = T.int64(given["window"]) if "window" in given else None
        if "key_lengths" in given:
            self.end = T.min(self.end, T.int64(_entry(given["key_lengths"], batch)))
        if self.causal and ("offset" in given or "query_offset" in given):
            self.end = T.min(self.end, self.offset + scoring.queries)
        self.may_end_early = self.end is not scoring.keys

    def key_start(self, query: Any) -> Any:
        """With a window. It may be negative."""
        return query + self.offset + 1 - self.window

    def key_stop(self, query: Any) -> Any:
        return T.min(self.end, query + self.offset + 1) if self.causal else self.end


class QueryScores:
    """The scores of a block's queries, a tile of keys at each step.

    A weight of zero would not cancel a NaN among the values. So the last tile is moved back until it ends with the last
    key, and what it repeats is hidden. `always_moves` asks for that even where only zeros lie beyond, so that no tile
    needs padding.
    """

    def __init__(self, scoring: Scoring, rows: Rows, columns: int, *, always_moves: bool = False) -> None:
        self.scoring, self.rows, self.columns = scoring, rows, columns
        self.positions = Positions(scoring, rows.batch)
        self._moves = always_moves or self.positions.may_end_early

    @property
    def steps(self) -> Steps:
        rows, positions = self.rows, self.positions
        start = 0 if positions.window is None else T.max(positions.key_start(rows.query_of(0)), 0) // self.columns
        return start, T.ceildiv(positions.key_stop(rows.query_of(rows.size - 1)), self.columns)

    def first_key(self, step: Any) -> Any:
        return T.min(step * self.columns, self.positions.end - self.columns) if self._moves else step * self.columns

    def _summary(self, step: Any) -> Any:
        return self.scoring.summary(self.rows.batch, self.rows.head, self.rows.first, step * self.columns)

    def shows_some(self, step: Any) -> Any:
        return self.scoring.shows_some(self._summary(step))

    @T.macro
    def at(self, step: Any, q: HeadTile, k: HeadTile, slopes: Any = None) -> Any:
        """Hidden keys score -∞. Most tiles have none."""
        scoring, rows, first_key = self.scoring, self.rows, self.first_key(step)
        scores = inner_products(q, k)

        def place(i: Any, j: Any) -> tuple[Any, Any, Any]:
            return rows.head_of(i), rows.query_of(i), first_key + j

        scoring.modify(scores, rows.batch, place, self._summary(step), slopes)
        if self._is_at_edge(step):
            for i, j in T.Parallel(*scores.shape):
                is_visible = self._is_visible(step, rows.query_of(i), j)
                scores[i, j] = T.if_then_else(is_visible, scores[i, j], -T.infinity("float32"))
        return scores

    def _is_at_edge(self, step: Any) -> Any:
        rows, positions, start = self.rows, self.positions, step * self.columns
        is_at_edge = start + self.columns > positions.key_stop(rows.query_of(0))
        if positions.window is not None:
            is_at_edge |= start < positions.key_start(rows.query_of(rows.size - 1))
        return is_at_edge

    def _is_visible(self, step: Any, query: Any, j: Any) -> Any:
        """The bounds are a row's, so that each score takes only 32-bit comparisons."""

        def column(key: Any) -> Any:
            return T.int32(T.clamp(key - self.first_key(step), 0, self.columns))

        start, has_window = step * self.columns, self.positions.window is not None
        is_visible = T.int32(j) < column(self.positions.key_stop(query))
        if has_window or self._moves:
            is_visible &= T.int32(j) >= column(T.max(start, self.positions.key_start(query)) if has_window else start)
        return is_visible


class KeyScores:
    """The transposed scores of a block's keys, a tile of queries at each step.

    A key past the end spoils only its own row, so it is not hidden. Nor is a query past the end, which has no gradient,
    unless its scores may be infinite.
    """

    def __init__(self, scoring: Scoring, batch: Any, first: Any, tile: tiles.Tile) -> None:
        self.scoring, self.batch, self.first, self.rows, self.columns = scoring, batch, first, tile.rows, tile.columns
        self.positions = Positions(scoring, batch)

    @property
    def steps(self) -> Steps:
        positions, stop = self.positions, self.scoring.queries
        start = T.max(self.first - positions.offset, 0) // self.columns if positions.causal else 0
        if positions.window is not None:
            stop = T.min(stop, self.first + self.rows - 1 - positions.offset + positions.window)
        if positions.may_end_early:
            stop = T.if_then_else(self.first < positions.end, stop, 0)
        return start, T.ceildiv(stop, self.columns)

    def _summary(self, head: Any, step: Any) -> Any:
        return self.scoring.summary(self.batch, head, step * self.columns, self.first)

    def shows_some(self, head: Any, step: Any) -> Any:
        return self.scoring.shows_some(self._summary(head, step))

    @T.macro
    def at(self, head: Any, step: Any, k: HeadTile, q: HeadTile, slopes: Any) -> Any:
        scoring, positions, query, hidden = self.scoring, self.positions, step * self.columns, -T.infinity("float32")
        scores = inner_products(k, q)

        def place(i: Any, j: Any) -> tuple[Any, Any, Any]:
            return head, query + j, self.first + i

        scoring.modify(scores, self.batch, place, self._summary(head, step), slopes)
        # Under either condition, the steps keep the distance that is compared within 32 bits.
        if positions.causal and query + positions.offset < self.first + self.rows - 1:
            for i, j in T.Parallel(*scores.shape):
                is_visible = T.int32(self.first + i - query - positions.offset) <= T.int32(j)
                scores[i, j] = T.if_then_else(is_visible, scores[i, j], hidden)
        if positions.window is not None and self.first < positions.key_start(query + self.columns - 1):
            for i, j in T.Parallel(*scores.shape):
                is_visible = T.int32(j) <= T.int32(self.first + i - positions.key_start(query))
                scores[i, j] = T.if_then_else(is_visible, scores[i, j], hidden)
        if scoring.scales_early and query + self.columns > scoring.queries:
            for i, j in T.Parallel(*scores.shape):
                scores[i, j] = T.if_then_else(query + j < scoring.queries, scores[i, j], hidden)
        return scores
