"""The gradients of attention. Scores are made again tile by tile. No sum uses atomics, so results repeat.

One launch gives each block a tile of queries and makes their gradient. Another gives each a tile of keys, and holds its
scores transposed, so that they stay in registers as the left operand of each GEMM. Both need each query's statistics.

The forward pass's result and log-sum-exp give the statistics cheaply, but both were rounded, which ruins the gradients
of very large scores or of a very sharp softmax. So a block checks them as it goes, and only one that finds them wanting
makes its own from another pass over the keys.

A CPU needs few blocks, so each can sum the keys' gradients too, in scratch, from the scores that its queries have. The
keys' blocks then only add those sums up, unless the saved statistics failed somewhere in their head.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import tilewright.language as T
from tilewright.ops import tiles
from tilewright.ops._attention import (
    KEY_AXES,
    QUERY_AXES,
    approximate_unless_modified,
    check_shapes,
    fit_to_shared_memory,
    heads_per_key_head,
    split_scale,
)
from tilewright.ops.attention_keywords import Masking, inputs_with_keywords, plan_masking, split_keywords
from tilewright.ops.dispatch import Call, Plan, dispatch
from tilewright.ops.functions import LOG2_E
from tilewright.ops.masking import KeyScores, QueryScores, Rows, Scoring
from tilewright.ops.operands import Parameter
from tilewright.ops.score_mod import Formula, ScoreMod
from tilewright.ops.scores import HeadTile, OnlineSoftmax, inner_products, slice_count
from tilewright.ops.splits import parts_in_waves

_TOLERANCES = {"float32": 2.0**-18, "float16": 2.0**-10, "bfloat16": 2.0**-7}
"""The relative error that the saved statistics may cause. For 16 bits it is that of rounding a gradient."""
_TINY = 1e-30
_STATISTICS_ROWS = 8
"""Three are used. TMA loads no fewer than eight."""
_MOST_KEY_SUMS = 4
"""Each block that shares a head of keys would hold a copy of its gradients. Beyond these, none does."""


def attention_backward(
    dout: Any,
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
    score_mod: ScoreMod | None = None,
    result: Any = None,
    lse: Any = None,
    out: Any = None,
    target: str | None = None,
) -> Any:
    """`(dq, dk, dv)` for `attention` with the same keywords, given the gradient of its result.

    `result` and `lse`, as `return_lse` gives them, save a pass over the scores.
    """
    tensors, options, scalars = split_keywords(mask, query_offset, key_lengths, window, None, score_mod)
    tensors, options = (dout, q, k, v, result, lse, *tensors), (causal, scale, *options)
    return dispatch("attention_backward", _plan, tensors, options, out, target, scalars)


class _Statistics(NamedTuple):
    """For each query: an offset to its scores, the base-2 logarithm of its weights' total, and their gradients' mean.

    The first two stay apart, since a large score would round the logarithm away.
    """

    offset: Any
    log_total: Any
    delta: Any


class _KeySums(NamedTuple):
    """The gradients of the keys and of the values in float32, as (batch, head, part, key, dim). A block has a part.

    There may be no parts.
    """

    DK: Any
    DV: Any
    batch: Any
    head: Any
    part: Any = 0

    @property
    def at(self) -> tuple[Any, ...]:
        return self.batch, self.head, self.part

    @property
    def parts(self) -> Any:
        return self.DK.shape[2]

    @T.macro
    def clear(self) -> None:
        for Sums in (self.DK, self.DV):
            for i, j in T.Parallel(*Sums.shape[3:]):
                Sums[(*self.at, i, j)] = 0

    @T.macro
    def add(self, Sums: Any, first_key: Any, factors: Any, rows: HeadTile) -> None:
        """`factorsᵀ @ rows`, where `factors` has a column for each key from the first."""
        terms = T.alloc_fragment((factors.shape[1], rows.width), "float32")
        T.gemm(factors, rows.shared, terms, transpose_A=True, clear_accum=True)
        for i, j in T.Parallel(*terms.shape):
            Sums[(*self.at, first_key + i, j)] += terms[i, j]

    @T.macro
    def add_up(self, first_key: Any, dk: Any, dv: Any) -> None:
        """All the parts of its head."""
        for part in T.serial(self.parts):
            for Sums, total in ((self.DK, dk), (self.DV, dv)):
                for i, j in T.Parallel(*total.shape):
                    total[i, j] += Sums[self.batch, self.head, part, first_key + i, j]


class _QueryBlock:
    """The work of a block that has a tile of queries. The longest causal ones come first.

    The scores' gradients are rounded to the inputs' dtype for a GEMM, and float16 needs a gain to hold them. It comes
    from each query's spread: the total size of those gradients.
    """

    def __init__(
        self,
        tensors: tuple[Any, ...],
        at: tuple[Any, ...],
        scoring: Scoring,
        sign: int,
        tile: tiles.Tile,
        key_sums: _KeySums | None = None,
    ) -> None:
        (DOut, Q, K, V), self.key_sums = tensors, key_sums
        self.batch, self.head, self.number = at
        self.scoring, self.tile, self.first = scoring, tile, self.number * tile.rows
        self.scores = QueryScores(scoring, Rows(self.batch, self.head, self.first, tile.rows), tile.columns)
        self.q = HeadTile.allocate(Q, tile.rows, tile, sign).at(self.batch, self.head, self.first)
        self.dout = HeadTile.allocate(DOut, tile.rows, tile).at(self.batch, self.head, self.first)
        self.k, self.v = (HeadTile.allocate(tensor, tile.columns, tile) for tensor in (K, V))
        self.key_head, self.has_gain = self.head // (Q.shape[1] // K.shape[1]), Q.dtype == "float16"
        self.delta, self.spread, self.gain = self.zeros(3)

    def zeros(self, count: int) -> list[Any]:
        fragments = [T.alloc_fragment(self.tile.rows, "float32") for _ in range(count)]
        for fragment in fragments:
            T.clear(fragment)
        return fragments

    def keys_and_values(self, step: Any) -> list[HeadTile]:
        return [x.at(self.batch, self.key_head, self.scores.first_key(step)) for x in (self.k, self.v)]

    @T.macro
    def from_own_statistics(self, DQ: Any) -> _Statistics:
        softmax = OnlineSoftmax(self.tile.rows, self.scoring.softmax_scale * LOG2_E)
        slopes = self.scoring.allocate_slopes(self.tile) if self.has_gain else None
        mean_slope = None if slopes is None else self.zeros(1)[0]
        for step in T.Pipelined(*self.scores.steps, num_stages=self.tile.stages):
            if self.scores.shows_some(step):
                k, v = self.keys_and_values(step)
                weights = self.scores.at(step, self.q, k, slopes)
                softmax.weigh(weights)
                # The mean comes from the very values that it is later taken from, so a lone weight cancels exactly.
                terms = inner_products(self.dout, v)
                for i, j in T.Parallel(*terms.shape):
                    terms[i, j] *= weights[i, j]
                softmax.accumulate(T.reduce_sum, terms, self.delta)
                if slopes is not None:
                    for i, j in T.Parallel(*terms.shape):
                        terms[i, j] = _times_slope(terms[i, j], weights[i, j], slopes[i, j])
                        slopes[i, j] = _times_slope(weights[i, j], weights[i, j], slopes[i, j])
                    softmax.accumulate(T.reduce_abssum, slopes, mean_slope)
                if self.has_gain:
                    softmax.accumulate(T.reduce_abssum, terms, self.spread)
        for i in T.Parallel(self.tile.rows):
            softmax.total[i] = T.if_then_else(softmax.total[i] == 0, 1, softmax.total[i])  # It sees nothing.
            self.delta[i] /= softmax.total[i]
            if mean_slope is not None:
                self.spread[i] += abs(self.delta[i]) * mean_slope[i]
            self.spread[i] /= softmax.total[i]
            self.gain[i] = _gain(self.spread[i])
            softmax.total[i] = T.log2(softmax.total[i])
        self._write_gradient(DQ, lambda score, i: score - softmax.peak[i], softmax.total)
        return _Statistics(softmax.peak, softmax.total, self.delta)

    @T.macro
    def from_saved_statistics(self, DQ: Any, Result: Any, Lse: Any) -> tuple[_Statistics, Any]:
        """Also gives whether they were good enough: the weights must sum to one, and their gradients to zero."""
        rows, width, tolerance = self.tile.rows, self.dout.width, _TOLERANCES[DQ.dtype]
        offset, log_total, size, total, residue, error = self.zeros(6)
        products = T.alloc_fragment((rows, width), "float32")
        for part in T.serial(self.dout.slices):
            dout = self.dout.slice(part)
            for i, j in T.Parallel(rows, width):
                products[i, j] = T.float32(dout[i, j]) * Result[self.batch, self.head, self.first + i, part * width + j]
            T.reduce_sum(products, self.delta, dim=1, clear=False)
            if self.has_gain:
                T.reduce(products, size, "abssum", dim=1, clear=False)
        for i in T.Parallel(rows):
            # With -∞ for a query that sees nothing, its hidden scores would give NaN.
            lse = Lse[self.batch, self.head, self.first + i]
            log_total[i] = T.if_then_else(lse == -T.infinity("float32"), T.min_value("float32"), lse * LOG2_E)
            self.gain[i] = _gain(size[i] * 2**7)  # The spread is not known yet. This guess leaves room on both sides.

        self._write_gradient(DQ, lambda score, _: score, log_total, (total, residue))

        for i in T.Parallel(rows):
            underflow = tolerance / self.gain[i] if self.has_gain else 0
            fits = self.spread[i] * self.gain[i] <= 2**15 if self.has_gain else True
            expected = T.if_then_else(log_total[i] == T.min_value("float32"), 0, 1)
            is_sound = fits & (abs(total[i] - expected) <= tolerance) & T.isfinite(residue[i]) | (
                self.first + i >= DQ.shape[2]
            )
            error[i] = T.if_then_else(is_sound, abs(residue[i]) + underflow, T.infinity("float32"))
            self.delta[i] += residue[i]
        excess = _greatest(error) - tolerance * _greatest(self.spread)
        return _Statistics(offset, log_total, self.delta), excess <= _TINY

    @T.macro
    def _write_gradient(
        self, DQ: Any, shifted: Callable[..., Any], log_total: Any, sums: tuple[Any, Any] | None = None
    ) -> None:
        """`sums` receive the totals of the weights and of the scores' gradients, and the spread is then found too."""
        rows, width, scoring = self.tile.rows, self.q.width, self.scoring
        narrow, dq = T.alloc_fragment((rows, self.tile.columns), DQ.dtype), T.alloc_fragment((rows, width), "float32")
        slopes = scoring.allocate_slopes(self.tile)
        for part in T.serial(self.q.slices):
            for cleared in (dq, *((*sums, self.spread) if sums else ())):
                T.clear(cleared)
            for step in T.Pipelined(*self.scores.steps, num_stages=self.tile.stages):
                if self.scores.shows_some(step):
                    k, v = self.keys_and_values(step)
                    weights, gradients = self.scores.at(step, self.q, k, slopes), inner_products(self.dout, v)
                    for i, j in T.Parallel(*weights.shape):
                        exponent = shifted(weights[i, j], i) * (scoring.softmax_scale * LOG2_E) - log_total[i]
                        weights[i, j] = T.exp2(exponent)
                        gradients[i, j] = weights[i, j] * (gradients[i, j] - self.delta[i])
                        gradient = gradients[i, j]
                        if slopes is not None:
                            gradient = _times_slope(gradient, weights[i, j], slopes[i, j])
                        narrow[i, j] = gradient * self.gain[i] if self.has_gain else gradient
                    if sums:
                        T.reduce_sum(weights, sums[0], dim=1, clear=False)
                        T.reduce_sum(gradients, sums[1], dim=1, clear=False)
                        T.reduce(gradients, self.spread, "abssum", dim=1, clear=False)
                    T.gemm(narrow, k.slice(part), dq)
                    if self.key_sums is not None and self.key_sums.parts > 0:
                        self._add_to_keys(self.key_sums, self.scores.first_key(step), weights, narrow)
            for i, j in T.Parallel(rows, width):
                dq[i, j] = (dq[i, j] / self.gain[i] if self.has_gain else dq[i, j]) * (scoring.scale * self.q.sign)
            T.copy(dq, DQ[self.batch, self.head, self.first, part * width])

    @T.macro
    def _add_to_keys(self, sums: _KeySums, first_key: Any, weights: Any, gradients: Any) -> None:
        narrow_weights = T.alloc_fragment(weights.shape, gradients.dtype)
        T.copy(weights, narrow_weights)
        for Sums, factors, rows in ((sums.DK, gradients, self.q), (sums.DV, narrow_weights, self.dout)):
            if self.scoring.scales_early and self.first + self.tile.rows > self.scoring.queries:
                for i, j in T.Parallel(*factors.shape):
                    factors[i, j] = T.if_then_else(self.first + i < self.scoring.queries, factors[i, j], 0)
            sums.add(Sums, first_key, factors, rows)

    @T.macro
    def save(self, statistics: _Statistics, Statistics: Any, Spread: Any) -> None:
        for kind, values in enumerate(statistics):
            if self.scoring.scales_early:  # Nothing keeps the scores of a query past the end finite.
                for i in T.Parallel(self.tile.rows):
                    values[i] = T.if_then_else(self.first + i < self.scoring.queries, values[i], 0)
            T.copy(values, Statistics[self.batch, self.head, self.number, kind, 0])
        if self.has_gain:
            Spread[self.batch, self.head, self.number] = _greatest(self.spread)


def _times_slope(value: Any, weight: Any, slope: Any) -> Any:
    """A hidden score has no gradient, even where `score_mod` has no derivative."""
    return T.if_then_else(weight == 0, 0, value * slope)


def _gain(spread: Any) -> Any:
    """The factor that brings gradients of at most twice `spread` to the top of float16's range."""
    return 2**14 / T.max(spread, _TINY)


@T.macro
def _greatest(values: Any) -> Any:
    greatest = T.alloc_fragment(1, "float32")
    T.reduce_max(values, greatest, dim=0)
    return greatest[0]


@T.macro
def _greatest_spread(Spread: Any, batch: Any, first_head: Any, heads: Any, size: int) -> Any:
    """Over all the queries of some heads."""
    spreads = T.alloc_fragment(size, "float32")
    T.clear(spreads)
    for head, step in T.grid(heads, T.ceildiv(Spread.shape[2], size)):
        for i in T.Parallel(size):
            spreads[i] = T.max(spreads[i], Spread[batch, first_head + head, step * size + i])
    return _greatest(spreads)


@T.macro
def _are_all_done(IsDone: Any, batch: Any, first_head: Any, heads: Any) -> Any:
    are_done = T.alloc_var("bool", True)
    for head, number in T.grid(heads, IsDone.shape[2]):
        are_done &= IsDone[batch, first_head + head, number] != 0
    return are_done


def program(
    dout: Parameter,
    q: Parameter,
    k: Parameter,
    v: Parameter,
    result: Parameter | None,
    lse: Parameter | None,
    dq: Parameter,
    dk: Parameter,
    dv: Parameter,
    masking: Masking,
    sign: int,
    group: int,
    tile: tiles.Tile,
    sums_keys: bool,
) -> Any:
    """A block keeps a tile's rows, of queries or of keys, and takes the others a tile's columns at a time.

    The columns divide the rows. Each head of the keys serves `group` heads of the queries. With `sums_keys`, the
    tiles of those queries are dealt among `parts` blocks.
    """
    rows, columns, has_gain = tile.rows, tile.columns, q.dtype == "float16"
    # The saved statistics give no guess at the gain that a `score_mod`'s slopes call for.
    uses_saved = lse and not (has_gain and masking.formula and masking.formula.has_slopes)

    @T.prim_func
    def attention_backward(
        DOut: dout.type,
        Q: q.type,
        K: k.type,
        V: v.type,
        Result: (result or dout).type,
        Lse: (lse or dout).type,
        tensors: masking.tensor_types,
        DQ: dq.type,
        DK: dk.type,
        DV: dv.type,
        scale: T.float32,
        parts: T.int32,
        scalars: masking.scalar_types,
    ):
        (batches, heads, queries, _), (_, key_heads, keys, _) = Q.shape, K.shape
        approximate_unless_modified(q.dtype, masking)
        scoring, blocks = Scoring(masking, Q, K, scale, tensors, scalars), T.ceildiv(queries, rows)
        Statistics = T.alloc_global((batches, heads, blocks, _STATISTICS_ROWS, rows), "float32")
        Spread = T.alloc_global((batches, heads, blocks), "float32") if has_gain else None
        IsDone: Any = T.alloc_global((batches, heads, blocks), "int32") if uses_saved else None
        T.annotate_unaligned(*(tensor for tensor in (Lse, Spread, IsDone) if tensor is not None))
        scoring.summarize_mask(tile._replace(columns=rows))

        def try_saved_statistics(at: tuple[Any, ...], key_sums: _KeySums | None = None) -> None:
            block = _QueryBlock((DOut, Q, K, V), at, scoring, sign, tile, key_sums)
            statistics, IsDone[at] = block.from_saved_statistics(DQ, Result, Lse)
            block.save(statistics, Statistics, Spread)

        if sums_keys:
            copies = T.if_then_else(parts <= _MOST_KEY_SUMS, parts, 0)
            OfK, OfV = (T.alloc_global((batches, key_heads, copies, keys, x.shape[3]), "float32") for x in (K, V))
            with T.Kernel(parts, key_heads, batches, threads=tile.threads) as (part, key_head, batch):
                key_sums = _KeySums(OfK, OfV, batch, key_head, part)
                if copies > 0:
                    key_sums.clear()
                for turn in T.serial(T.ceildiv(blocks * group - part, parts)):
                    number = turn * parts + part
                    try_saved_statistics((batch, key_head * group + number % group, number // group), key_sums)
        elif uses_saved:
            with T.Kernel(blocks, heads, batches, threads=tile.threads) as (bx, head, batch):
                try_saved_statistics((batch, head, blocks - 1 - bx))

        with T.Kernel(blocks, heads, batches, threads=tile.threads) as (bx, head, batch):
            at = batch, head, blocks - 1 - bx
            if IsDone is None or IsDone[at] == 0:
                block = _QueryBlock((DOut, Q, K, V), at, scoring, sign, tile)
                block.save(block.from_own_statistics(DQ), Statistics, Spread)

        slices = max(slice_count(K, tile), slice_count(V, tile))
        grid = T.ceildiv(keys, rows) * slices, key_heads, batches
        with T.Kernel(*grid, threads=tile.threads) as (bx, key_head, batch):
            first, part = bx // slices * rows, bx % slices
            gain = _gain(_greatest_spread(Spread, batch, key_head * group, group, tile.threads)) if has_gain else 1
            k_rows, v_rows = (HeadTile.allocate(tensor, rows, tile).at(batch, key_head, first) for tensor in (K, V))
            q_tile, dout_tile = HeadTile.allocate(Q, columns, tile, sign), HeadTile.allocate(DOut, columns, tile)
            saved, (offset, log_total, delta) = T.alloc_shared((_STATISTICS_ROWS, columns), "float32"), range(3)
            narrow_weights, narrow = (T.alloc_fragment((rows, columns), q.dtype) for _ in range(2))
            dk_tile, dv_tile = (T.alloc_fragment((rows, x.width), "float32") for x in (k_rows, v_rows))
            T.clear(dk_tile)
            T.clear(dv_tile)
            scores, slopes = KeyScores(scoring, batch, first, tile), scoring.allocate_slopes(tile)
            is_summed = sums_keys and (copies > 0) & _are_all_done(IsDone, batch, key_head * group, group)
            if is_summed:
                _KeySums(OfK, OfV, batch, key_head).add_up(first, dk_tile, dv_tile)
            for head in T.serial(key_head * group, (key_head + T.if_then_else(is_summed, 0, 1)) * group):
                for step in T.Pipelined(*scores.steps, num_stages=tile.stages):
                    if scores.shows_some(head, step):
                        query = step * columns
                        q_rows, dout_rows = q_tile.at(batch, head, query), dout_tile.at(batch, head, query)
                        T.copy(Statistics[batch, head, query // rows, 0, query % rows], saved)
                        weights = scores.at(head, step, k_rows, q_rows, slopes)
                        for i, j in T.Parallel(rows, columns):
                            shifted = weights[i, j] - saved[offset, j]
                            weights[i, j] = T.exp2(shifted * (scoring.softmax_scale * LOG2_E) - saved[log_total, j])
                        T.copy(weights, narrow_weights)
                        T.gemm(narrow_weights, dout_rows.slice(part), dv_tile)
                        gradients = inner_products(v_rows, dout_rows)
                        for i, j in T.Parallel(rows, columns):
                            gradient = weights[i, j] * (gradients[i, j] - saved[delta, j])
                            if slopes is not None:
                                gradient = _times_slope(gradient, weights[i, j], slopes[i, j])
                            narrow[i, j] = gradient * gain
                        T.gemm(narrow, q_rows.slice(part), dk_tile)
            for i, j in T.Parallel(*dk_tile.shape):
                dk_tile[i, j] = dk_tile[i, j] / gain * scale
            for gradient_tile in (dk_tile, dv_tile) if scores.positions.may_end_early else ():
                for i, j in T.Parallel(*gradient_tile.shape):
                    gradient_tile[i, j] = T.if_then_else(first + i < scores.positions.end, gradient_tile[i, j], 0)
            T.copy(dk_tile, DK[batch, key_head, first, part * k_rows.width])
            T.copy(dv_tile, DV[batch, key_head, first, part * v_rows.width])

    return attention_backward


def _plan(
    call: Call,
    causal: bool,
    scale: float | None,
    window: int | None = None,
    has_number_offset: bool = False,
    formula: Formula | None = None,
) -> Plan:
    dout, q, k, v, result, lse, *given = inputs_with_keywords(call, "dout q k v result? lse?", formula, "lse")
    check_shapes(call, q, k, v)
    sign, factor = split_scale(call, q, scale)
    masking, given, constants = plan_masking(call, q, k, given, causal, window, has_number_offset, formula)
    for operand in (dout, result):
        call.require(operand, (*q.shape[:3], v.shape[3]), "the shape of attention's result")
    call.require(lse, q.shape[:3], "one entry for each query")
    if (result is None) != (lse is None):
        raise call.error("`result` and `lse` go together", "Pass both results of `attention(..., return_lse=True)`.")
    if lse and lse.dtype != "float32":
        raise call.error(f"`lse` is {lse.dtype}, and should be float32")
    gradients = call.outputs(q.dtype, dq=q.shape, dk=k.shape, dv=v.shape)
    views = [x and x.contiguous_along(-1) for x in (dout, q, k, v, result, lse, *gradients)]
    axes = [QUERY_AXES] * 2 + [KEY_AXES] * 2 + [QUERY_AXES] * 3 + [KEY_AXES] * 2
    # The last axis is packed, and so are the rows of a tensor that has them.
    declared = [x and x.declared_strided(names, len(x.shape) - 2) for x, names in zip(views, axes, strict=True)]
    tile = tiles.attention_backward(call.gpu, max(q.shape[3], v.shape[3]), q.element_bytes)
    tile = fit_to_shared_memory(call, tile, q, v, is_backward=True)
    group, is_whole = heads_per_key_head(q, k), max(q.shape[3], v.shape[3]) <= tile.depth
    sums_keys = bool(lse) and not call.on_gpu and is_whole and q.dtype != "float16"  # Its gains differ by query.
    parts = parts_in_waves(call.gpu, k.shape[0] * k.shape[1], group * -(-q.shape[2] // tile.rows))
    kernel = call.kernel(program, *declared, masking, sign, group, tile, sums_keys)
    return call.plan(kernel, [*views[:6], *given, *views[6:]], factor, parts, *constants)
