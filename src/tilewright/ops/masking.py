"""Attention's keywords that hide keys or change scores: how a call checks them, and how a kernel applies them.

`causal`, `window` and `key_lengths` bound a block's loop, and only the tiles at its edges compare positions. A `mask`
is summarised by a launch of its own, so that a block skips the tiles that it hides and reads only those it changes.
"""

from __future__ import annotations

from collections.abc import Callable
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

import tilewright.language as T
from tilewright.ops import tiles
from tilewright.ops.dispatch import FLOATS, Call
from tilewright.ops.operands import Operand, Parameter, show
from tilewright.ops.score_mod import Formula, traced
from tilewright.ops.scores import HeadTile, inner_products

_TENSORS = ("mask", "query_offset", "key_lengths", "page_table")
_ABSENT = Parameter((0,), "int32")
_MASK_AXES = ("mask_batch", "mask_heads", "mask_queries", "mask_keys")
_MAX_WINDOW = (1 << 31) - 1

_SHOWS, _CHANGES = 1, 2
"""The bits of a tile's summary: the mask leaves some score visible; it hides some score, or adds to one."""

Steps = tuple[Any, Any]
"""The start and stop of a loop over tiles."""
Place = Callable[[Any, Any], tuple[Any, Any, Any]]
"""From a row and a column of a tile of scores to their head, query and key."""


def split_keywords(
    mask: Any, query_offset: Any, key_lengths: Any, window: Any, page_table: Any, score_mod: Any
) -> tuple[tuple[Any, ...], tuple[Any, ...], tuple[Any, ...]]:
    """Into the tensors, options and scalars of a call. The options are those that `plan_masking` ends with."""
    is_number = type(query_offset) is int or isinstance(query_offset, np.integer)
    tensors = mask, None if is_number else query_offset, key_lengths, page_table
    scalars = (int(query_offset),) if is_number else ()
    if score_mod is None:
        return tensors, (window, is_number, None), scalars
    mod = traced(score_mod)
    return (*tensors, *mod.tables), (window, is_number, mod.formula), (*scalars, *mod.numbers)


def keyword_names(formula: Formula | None) -> list[str]:
    """Those of the tensors that `split_keywords` gives."""
    return [*_TENSORS, *(table.name for table in (formula.tables if formula else ()))]


class Masking(NamedTuple):
    """What a kernel is compiled for. `tensors` and `scalars` are its parameters for the keywords, by name."""

    causal: bool
    tensors: tuple[tuple[str, Parameter | None], ...]
    scalars: tuple[tuple[str, str], ...]
    formula: Formula | None

    @property
    def tensor_types(self) -> dict[str, Any]:
        return {name: (parameter or _ABSENT).type for name, parameter in self.tensors}

    @property
    def scalar_types(self) -> dict[str, Any]:
        return dict(self.scalars)


def plan_masking(
    call: Call,
    q: Operand,
    k: Operand,
    given: list[Any],
    causal: object,
    window: object,
    has_number_offset: bool,
    formula: Formula | None,
) -> tuple[Masking, list[Operand | None], tuple[int, ...]]:
    """Also gives the views of the `given` tensors, and the kernel's constants."""
    (mask, offsets, lengths, page_table, *tables), (batch, heads, queries, _) = given, q.shape
    keys = key_count(k, page_table)
    call.require_flag("causal", causal)
    if window is not None and (not isinstance(window, Integral) or isinstance(window, bool) or int(window) < 1):
        raise call.error(f"`window`: expected None or an integer of at least 1, got {window!r}")
    is_causal = bool(causal) or window is not None
    if is_causal and 0 < queries < keys and not (offsets or has_number_offset):
        raise call.error(
            f"`{'causal' if causal else 'window'}` needs `query_offset` where there are fewer queries than keys",
            f"Pass query_offset={keys - queries} if the {queries} queries are the last of the {keys} positions, as "
            "with a cache, or query_offset=0 if they are the first, as in PyTorch.",
        )
    for operand in (offsets, lengths, page_table):
        call.require_dtype(operand, "int32")
    for operand in (offsets, lengths):
        call.require(operand, (batch,), "one entry for each batch entry")
    if mask:
        call.require_dtype(mask, "bool", *FLOATS)
        shape, scores = (1,) * (4 - len(mask.shape)) + mask.shape, (batch, heads, queries, keys)
        if len(shape) > 4 or any(size not in (1, wanted) for size, wanted in zip(shape, scores, strict=True)):
            raise call.error(f"`mask` is {show(mask.shape)}, which does not broadcast to the scores' {show(scores)}")
        mask = mask if mask.shape == shape else mask.reshaped(*shape)

    declared = [
        mask and mask.declared_strided(_MASK_AXES if mask.shape[3] == keys else _MASK_AXES[:3]),
        *(operand and operand.declared_strided(["batch"], packed_axes=0) for operand in (offsets, lengths)),
        page_table and page_table.declared_strided(["batch", "table_pages"]),
        *(x.declared_strided([f"{x.name}_size{axis}" for axis in range(len(x.shape))]) for x in tables),
    ]
    windows = () if window is None else (min(int(window), _MAX_WINDOW),)
    scalars = (
        *(("window", "int32") for _ in windows),
        *([("offset", "int32")] if has_number_offset else []),
        *((var.name, var.dtype.name) for var in (formula.numbers if formula else ())),
    )
    masking = Masking(is_causal, tuple(zip(keyword_names(formula), declared, strict=True)), scalars, formula)
    return masking, [mask, offsets, lengths, page_table, *tables], windows


def key_count(k: Any, page_table: Any) -> Any:
    """Of operands, or of a kernel's tensors."""
    return k.shape[2] if page_table is None else k.shape[2] * page_table.shape[1]


class Rows(NamedTuple):
    """A block's queries. Each has a row for each of `group` heads, and `head` counts such groups."""

    batch: Any
    head: Any
    first: Any
    size: int
    group: int = 1

    def head_of(self, row: Any) -> Any:
        return self.head if self.group == 1 else self.head * self.group + (self.first + row) % self.group

    def query_of(self, row: Any) -> Any:
        return (self.first + row) // self.group

    def locate(self, batch: Any, head: Any, row: Any) -> tuple[Any, ...]:
        """Where any block's row is among the queries."""
        return batch, head * self.group + row % self.group, row // self.group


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
        self.heads, self.queries, self.keys = Q.shape[1], Q.shape[2], key_count(K, self.page_table)
        self.page_size = K.shape[2]
        self.scales_early = bool(self.formula) or (self.mask is not None and self.mask.dtype != "bool")
        """Whether the scores are scaled as they are made. Otherwise the scale folds into the softmax's exponent."""
        self.softmax_scale = 1.0 if self.scales_early else scale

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
        leading = _broadcast(self.mask, batch, head, query)
        entry = self.mask[(*leading, 0 if isinstance(self.mask.shape[3], int) else key)]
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
        """In a paged cache. A negative key has no page, and so reads as zero."""
        page = T.if_then_else(key >= 0, self.page_table[batch, key // self.page_size], -1)
        return page, head, key % self.page_size


def _broadcast(tensor: Any, *indices: Any) -> list[Any]:
    """The leading indices, for a tensor of which any axis may turn out to have one element."""
    return [T.min(index, size - 1) for index, size in zip(indices, tensor.shape, strict=False)]


@T.macro
def _entry(tensor: Any, index: Any) -> Any:
    """Loaded under a name of its own, so that the compiler knows the range of what is computed from it."""
    return tensor[index]


class Positions:
    """Which keys the queries of one batch entry see by position. From `end` on, anything may lie there."""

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
        place = lambda i, j: (rows.head_of(i), rows.query_of(i), first_key + j)  # noqa: E731
        scoring.modify(scores, rows.batch, place, self._summary(step), slopes)
        if self._is_at_edge(step):
            for i, j in T.Parallel(*scores.shape):
                is_visible = self._is_visible(step, rows.query_of(i), first_key + j)
                scores[i, j] = T.if_then_else(is_visible, scores[i, j], -T.infinity("float32"))
        return scores

    def _is_at_edge(self, step: Any) -> Any:
        rows, positions, start = self.rows, self.positions, step * self.columns
        is_at_edge = start + self.columns > positions.key_stop(rows.query_of(0))
        if positions.window is not None:
            is_at_edge |= start < positions.key_start(rows.query_of(rows.size - 1))
        return is_at_edge

    def _is_visible(self, step: Any, query: Any, key: Any) -> Any:
        is_visible = key < self.positions.key_stop(query)
        if self._moves:
            is_visible &= key >= step * self.columns
        if self.positions.window is not None:
            is_visible &= key >= self.positions.key_start(query)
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
        scoring.modify(
            scores, self.batch, lambda i, j: (head, query + j, self.first + i), self._summary(head, step), slopes
        )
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
