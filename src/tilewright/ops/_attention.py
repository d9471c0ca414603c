"""Attention by online softmax: one tile of scores at a time, so that memory grows only with the sequence.

A few queries, as in decoding, get a program of their own. It packs the heads that share keys into the rows of one tile,
and splits the keys among enough blocks to fill the machine. A second launch combines their parts in a fixed order.
"""

from numbers import Real
from typing import Any

import tilewright.language as T
from tilewright.ops import tiles
from tilewright.ops.attention_keywords import Masking, inputs_with_keywords, key_count, plan_masking, split_keywords
from tilewright.ops.dispatch import Call, Plan, dispatch
from tilewright.ops.functions import LOG2_E, approximate_for
from tilewright.ops.masking import QueryScores, Rows, Scoring, Steps
from tilewright.ops.operands import Operand, Parameter, show
from tilewright.ops.score_mod import Formula, ScoreMod
from tilewright.ops.scores import HeadTile, OnlineSoftmax, slice_count, slice_width
from tilewright.ops.splits import parts_in_waves

QUERY_AXES, KEY_AXES = ("batch", "heads", "queries"), ("batch", "key_heads", "keys")
_PAGE_AXES = ("pages", "key_heads")


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = False,
    scale: float | None = None,
    mask: Any = None,
    query_offset: Any = None,
    key_lengths: Any = None,
    window: int | None = None,
    page_table: Any = None,
    score_mod: ScoreMod | None = None,
    return_lse: bool = False,
    out: Any = None,
    target: str | None = None,
) -> Any:
    """`softmax(q @ kᵀ * scale) @ v`, on tensors of (batch, head, sequence, dim). `scale` is 1/√dim by default.

    Each head of `k` and `v` serves an equal run of the heads of `q`. A query that sees no key gives zeros.

    - `query_offset`, an int or an array of one for each batch entry, puts query i at key `query_offset + i`.
    - With `causal`, a query sees the keys up to its own; with `window`, only the last so many of those. Either needs
      `query_offset` if there are fewer queries than keys.
    - `key_lengths` has an integer for each batch entry. What lies beyond has no effect.
    - `mask` broadcasts to (batch, head, query, key). It is true where a key is seen, or else is added to the scores.
    - `page_table` is (batch, pages) of integers. `k` and `v` are then (page, head, page size, dim).
    - `score_mod(score, batch, head, query, key)` replaces each scaled score, before any is masked. It is traced into
      the kernel, and `query` includes the offset.
    - `return_lse` adds a second result: the log-sum-exp of each query's final scores, in float32.
    """
    tensors, options, scalars = split_keywords(mask, query_offset, key_lengths, window, page_table, score_mod)
    options = causal, scale, return_lse, *options
    return dispatch("attention", _plan, (q, k, v, *tensors), options, out, target, scalars)


def approximate_unless_modified(dtype: str, masking: Masking) -> None:
    """A `score_mod` keeps the language's precision: a soft cap would multiply the error of a fast tanh."""
    if not masking.formula:
        approximate_for(dtype)


@T.macro
def _attend(
    tensors: tuple[Any, ...], scores: QueryScores, key_head: Any, part: Any, steps: Steps, sign: int, tile: tiles.Tile
) -> tuple[Any, OnlineSoftmax]:
    """The weighted sum of one slice of the values over some steps, and the softmax that it is to be divided by."""
    (Q, K, V), rows, scoring = tensors, scores.rows, scores.scoring
    locate_query = rows.locate if rows.group > 1 else None
    locate_key = None if scoring.page_table is None else scoring.locate_key
    q_rows = HeadTile.allocate(Q, tile.rows, tile, sign, locate_query).at(rows.batch, rows.head, rows.first)
    k_tile, v_tile = (HeadTile.allocate(tensor, tile.columns, tile, locate=locate_key) for tensor in (K, V))
    narrow, acc = T.alloc_fragment(tile[:2], Q.dtype), T.alloc_fragment((tile.rows, v_tile.width), "float32")

    T.clear(acc)
    softmax = OnlineSoftmax(tile.rows, scoring.softmax_scale * LOG2_E)
    for step in T.Pipelined(*steps, num_stages=tile.stages):
        if scores.shows_some(step):
            k_rows = k_tile.at(rows.batch, key_head, scores.first_key(step))
            values = v_tile.at(rows.batch, key_head, scores.first_key(step)).slice(part)
            weights = scores.at(step, q_rows, k_rows)
            softmax.weigh(weights)
            for i, j in T.Parallel(*acc.shape):
                acc[i, j] *= softmax.decay[i]
            T.copy(weights, narrow)
            T.gemm(narrow, values, acc)
    return acc, softmax


def _reciprocal(total: Any) -> Any:
    """A query that sees nothing has no weights."""
    return T.if_then_else(total == 0, 0, 1 / total)


def program(
    q: Parameter,
    k: Parameter,
    v: Parameter,
    out: Parameter,
    lse: Parameter | None,
    masking: Masking,
    sign: int,
    tile: tiles.Tile,
    short_tile: tiles.Tile | None,
) -> Any:
    """`short_tile` divides `tile`, and serves the calls that would leave much of that empty."""

    @T.macro
    def launch(Q: Any, K: Any, V: Any, Out: Any, Lse: Any, scoring: Scoring, tile: tiles.Tile) -> None:
        """Each slice of the values has a block of its own."""
        (batches, heads, queries, _), key_heads, slices = Q.shape, K.shape[1], slice_count(V, tile)
        grid = T.ceildiv(queries, tile.rows) * slices, heads, batches
        with T.Kernel(*grid, threads=tile.threads) as (bx, head, batch):
            first, part, key_head = bx // slices * tile.rows, bx % slices, head // (heads // key_heads)
            scores = QueryScores(scoring, Rows(batch, head, first, tile.rows), tile.columns)
            acc, softmax = _attend((Q, K, V), scores, key_head, part, scores.steps, sign, tile)
            if lse and part == 0:
                for i in T.Parallel(tile.rows):
                    Lse[batch, head, first + i] = softmax.peak[i] * scoring.softmax_scale + T.log(softmax.total[i])
            for i in T.Parallel(tile.rows):
                softmax.total[i] = _reciprocal(softmax.total[i])
            for i, j in T.Parallel(*acc.shape):
                acc[i, j] *= softmax.total[i]
            T.copy(acc, Out[batch, head, first, part * acc.shape[1]])

    @T.prim_func
    def attention(
        Q: q.type,
        K: k.type,
        V: v.type,
        tensors: masking.tensor_types,
        Out: out.type,
        Lse: (lse or out).type,
        scale: T.float32,
        scalars: masking.scalar_types,
    ):
        approximate_unless_modified(q.dtype, masking)
        T.annotate_unaligned(Lse)
        scoring = Scoring(masking, Q, K, scale, tensors, scalars)
        scoring.summarize_mask(tile)
        if short_tile and tiles.is_short_attention(scoring.queries, scoring.most_keys, masking.causal):
            launch(Q, K, V, Out, Lse, scoring, short_tile)
        else:
            launch(Q, K, V, Out, Lse, scoring, tile)

    return attention


def decode_program(
    q: Parameter,
    k: Parameter,
    v: Parameter,
    out: Parameter,
    lse: Parameter | None,
    masking: Masking,
    sign: int,
    tile: tiles.Tile,
    group: int,
) -> Any:
    """Each head of the keys serves `group` heads of the queries. `splits` blocks share the keys that a tile sees."""

    @T.prim_func
    def decode_attention(
        Q: q.type,
        K: k.type,
        V: v.type,
        tensors: masking.tensor_types,
        Out: out.type,
        Lse: (lse or out).type,
        scale: T.float32,
        splits: T.int32,
        scalars: masking.scalar_types,
    ):
        (batches, heads, queries, _), key_heads = Q.shape, K.shape[1]
        slices, width, count = slice_count(V, tile), slice_width(V, tile), T.max(T.int64(splits), 1)
        approximate_unless_modified(q.dtype, masking)
        T.annotate_unaligned(Lse)
        scoring = Scoring(masking, Q, K, scale, tensors, scalars)
        # A split's row has its weighted sums, and then its peak and its total, padded to whole vectors.
        peak_at, total_at, length = slices * width, slices * width + 1, T.ceildiv(slices * width + 2, 8) * 8
        Parts = T.alloc_global((batches, key_heads, count, queries * group, length), "float32")
        scoring.summarize_mask(tile, group)

        grid = T.ceildiv(queries * group, tile.rows) * count * slices, key_heads, batches
        with T.Kernel(*grid, threads=tile.threads) as (bx, key_head, batch):
            first, split, part = bx // slices // count * tile.rows, bx // slices % count, bx % slices
            scores = QueryScores(
                scoring, Rows(batch, key_head, first, tile.rows, group), tile.columns, always_moves=True
            )
            start, stop = scores.steps
            seen = T.max(stop - start, 0)
            steps = start + seen * split // count, start + seen * (split + 1) // count
            acc, softmax = _attend((Q, K, V), scores, key_head, part, steps, sign, tile)
            T.copy(acc, Parts[batch, key_head, split, first, part * width])
            if part == 0:
                for i in T.Parallel(tile.rows):
                    Parts[batch, key_head, split, first + i, peak_at] = softmax.peak[i]
                    Parts[batch, key_head, split, first + i, total_at] = softmax.total[i]

        with T.Kernel(queries * slices, heads, batches, threads=tile.threads) as (bx, head, batch):
            query, part = bx // slices, bx % slices
            key_head, row = head // group, query * group + head % group
            peak, total = T.alloc_var("float32", T.min_value("float32")), T.alloc_var("float32", 0)
            sums = T.alloc_fragment(width, "float32")
            T.clear(sums)
            for split in T.serial(count):
                peak = T.max(peak, Parts[batch, key_head, split, row, peak_at])
            for split in T.serial(count):
                decay = T.exp2((Parts[batch, key_head, split, row, peak_at] - peak) * (scoring.softmax_scale * LOG2_E))
                total += Parts[batch, key_head, split, row, total_at] * decay
                for j in T.Parallel(width):
                    sums[j] += Parts[batch, key_head, split, row, part * width + j] * decay
            if lse and part == 0:
                Lse[batch, head, query] = peak * scoring.softmax_scale + T.log(total)
            for j in T.Parallel(width):
                Out[batch, head, query, part * width + j] = sums[j] * _reciprocal(total)

    return decode_attention


def check_shapes(call: Call, q: Operand, k: Operand, v: Operand, page_table: Operand | None = None) -> None:
    shapes = f"`q` is {show(q.shape)}, `k` is {show(k.shape)} and `v` is {show(v.shape)}"
    if any(len(x.shape) != 4 or not x.shape[-1] for x in (q, k, v)):
        raise call.error(shapes, "Each is (batch, head, sequence, dim), and dim is at least 1.")
    if k.shape[:3] != v.shape[:3] or q.shape[3] != k.shape[3]:
        raise call.error(shapes, "`q` and `k` need one dim, and `k` and `v` may differ only in theirs.")
    if not page_table and q.shape[0] != k.shape[0]:
        raise call.error(shapes, "All need one batch size.")
    if page_table and (len(page_table.shape) != 2 or page_table.shape[0] != q.shape[0] or not k.shape[2]):
        remedy = "The table is (batch, pages), and `k` and `v` are (page, head, page size, dim)."
        raise call.error(f"`page_table` is {show(page_table.shape)}, {shapes}", remedy)
    if q.shape[1] % max(k.shape[1], 1) or (q.shape[1] and not k.shape[1]):
        raise call.error(f"the {q.shape[1]} heads of `q` are not a multiple of the {k.shape[1]} heads of `k` and `v`")


def split_scale(call: Call, q: Operand, scale: object) -> tuple[int, float]:
    """Into a sign and a positive factor."""
    if scale is not None and not (isinstance(scale, Real) and (scale == 0 or 1e-37 < abs(float(scale)) < 1e38)):
        raise call.error(f"`scale`: expected None or a number within float32's range, got {scale!r}")
    factor = q.shape[3] ** -0.5 if scale is None else float(scale)
    return (factor > 0) - (factor < 0), abs(factor) or 1.0


def heads_per_key_head(q: Operand, k: Operand) -> int:
    return max(q.shape[1] // max(k.shape[1], 1), 1)


def fit_to_shared_memory(call: Call, tile: tiles.Tile, q: Operand, v: Operand, *, is_backward: bool) -> tiles.Tile:
    dims = q.shape[3], v.shape[3]
    return tiles.attention_within(call.gpu, tile, dims, q.element_bytes, is_backward=is_backward) if call.gpu else tile


def _plan(
    call: Call,
    causal: bool,
    scale: float | None,
    return_lse: bool = False,
    window: int | None = None,
    has_number_offset: bool = False,
    formula: Formula | None = None,
) -> Plan:
    q, k, v, *given = inputs_with_keywords(call, "q k v", formula)
    _, _, _, page_table, *_ = given
    check_shapes(call, q, k, v, page_table)
    sign, factor = split_scale(call, q, scale)
    masking, given, constants = plan_masking(call, q, k, given, causal, window, has_number_offset, formula)
    call.require_flag("return_lse", return_lse)
    shapes = {"out": (*q.shape[:3], v.shape[3])} | ({"lse": q.shape[:3]} if return_lse else {})
    q, k, v, out, *lse = [x.contiguous_along(-1) for x in (q, k, v, *call.outputs(q.dtype, "lse", **shapes))]

    (batch, heads, queries, dim), keys, group = q.shape, key_count(k, page_table), heads_per_key_head(q, k)
    is_decode, sizes = tiles.is_decode(call.gpu, batch * heads, queries, keys), (max(dim, v.shape[3]), q.element_bytes)
    tile = tiles.decode(call.gpu, group, *sizes) if is_decode else tiles.attention(call.gpu, *sizes)
    tile = call.tile(fit_to_shared_memory(call, tile, q, v, is_backward=False), "rows columns")
    # One row does not show how rows lie, so decoding assumes nothing of that.
    key_axes, packed_axes = _PAGE_AXES if page_table else KEY_AXES, 1 if is_decode else 2
    axes = QUERY_AXES, key_axes, key_axes, QUERY_AXES
    declared = [x.declared_strided(names, packed_axes) for x, names in zip((q, k, v, out), axes, strict=True)]
    parameters = *declared, lse[0].declared_strided(QUERY_AXES, packed_axes - 1) if lse else None, masking, sign, tile
    if is_decode:
        blocks = batch * k.shape[1] * -(-queries * group // tile.rows)
        constants = parts_in_waves(call.gpu, blocks, -(-keys // tile.columns)), *constants
        kernel = call.kernel(decode_program, *parameters, group)
    else:
        kernel = call.kernel(program, *parameters, tiles.short_attention(tile))
    return call.plan(kernel, [q, k, v, *given, out, *lse], *([] if lse else [None]), factor, *constants)
