"""The gradients of attention. Scores are made again tile by tile. No sum uses atomics, so results repeat."""

from typing import Any, NamedTuple

import tilewright.language as T
from tilewright.ops import tiles
from tilewright.ops._attention import KEY_AXES, QUERY_AXES, check, fit_to_shared_memory
from tilewright.ops.dispatch import Call, Plan, dispatch
from tilewright.ops.functions import LOG2_E, approximate_for
from tilewright.ops.operands import Parameter
from tilewright.ops.scores import HeadTile, OnlineSoftmax, inner_products, key_steps, masked_scores, slice_count


def attention_backward(
    dout: Any,
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = False,
    scale: float | None = None,
    out: Any = None,
    target: str | None = None,
) -> Any:
    """`(dq, dk, dv)` for `attention(q, k, v, causal=causal, scale=scale)`, given the gradient of its result."""
    return dispatch("attention_backward", _plan, (dout, q, k, v), (causal, scale), out, target)


class _Statistics(NamedTuple):
    """For each query: its greatest score, the base-2 logarithm of its weights' total, and their gradients' mean.

    The first two stay apart, since a large score would round the logarithm away.
    """

    peak: Any
    log_total: Any
    delta: Any


@T.macro
def _score_gradients(
    operands: tuple[HeadTile, ...], statistics: _Statistics, gain: Any, scale: Any, causal: bool
) -> tuple[Any, Any]:
    """A tile of the softmax, and of the scaled scores' gradient times each row's `gain(i)`."""
    (q, k, v, dout), (peak, log_total, delta) = operands, statistics
    weights, gradients = masked_scores(q, k, causal), inner_products(dout, v)
    for i, j in T.Parallel(*weights.shape):
        weights[i, j] = T.exp2((weights[i, j] - peak[i]) * (scale * LOG2_E) - log_total[i])
        gradients[i, j] = weights[i, j] * (gradients[i, j] - delta[i]) * gain(i)
    return weights, gradients


def _gain(spread: Any) -> Any:
    """The factor that brings gradients of at most twice `spread` to the top of float16's range."""
    return 2**14 / T.max(spread, 1e-30)


@T.macro
def _greatest(Spread: Any, batch: Any, first_head: Any, heads: Any, size: int) -> Any:
    """Over all the queries of some heads."""
    piece, greatest = T.alloc_fragment(size, "float32"), T.alloc_fragment(1, "float32")
    T.clear(greatest)
    for head, step in T.grid(heads, T.ceildiv(Spread.shape[2], size)):
        T.copy(Spread[batch, first_head + head, step * size], piece)
        T.reduce_max(piece, greatest, dim=0, clear=False)
    return greatest[0]


def program(
    dout: Parameter,
    q: Parameter,
    k: Parameter,
    v: Parameter,
    dq: Parameter,
    dk: Parameter,
    dv: Parameter,
    causal: bool,
    sign: int,
    tile: tiles.Tile,
) -> Any:
    """The scores' gradients are rounded to the inputs' dtype for a GEMM, and float16 needs a gain to hold them.

    It comes from each query's spread: the mean size of its weights' gradients.
    """
    rows, columns, has_gain = tile.rows, tile.columns, q.dtype == "float16"

    @T.prim_func
    def attention_backward(
        DOut: dout.type, Q: q.type, K: k.type, V: v.type, DQ: dq.type, DK: dk.type, DV: dv.type, scale: T.float32
    ):
        (batches, heads, queries, _), (_, key_heads, keys, _) = Q.shape, K.shape
        approximate_for(q.dtype)
        Saved = [T.alloc_global((batches, heads, queries), "float32") for _ in range(3)]
        Spread = T.alloc_global((batches, heads, queries), "float32") if has_gain else None

        def operand_tiles() -> list[HeadTile]:
            kinds = (Q, rows, sign), (K, columns, 1), (V, columns, 1), (DOut, rows, 1)
            return [HeadTile.allocate(tensor, count, tile, factor) for tensor, count, factor in kinds]

        # Each tile of queries: its statistics, and then its own gradient.
        with T.Kernel(T.ceildiv(queries, rows), heads, batches, threads=tile.threads) as (bx, head, batch):
            q_tile, k_tile, v_tile, dout_tile = operand_tiles()
            first, key_head = bx * rows, head // (heads // key_heads)
            q_rows, dout_rows = q_tile.at(batch, head, first), dout_tile.at(batch, head, first)
            softmax = OnlineSoftmax(rows, scale * LOG2_E)
            delta, spread, gains = (T.alloc_fragment(rows, "float32") for _ in range(3))
            T.clear(delta)
            T.clear(spread)
            for step in T.Pipelined(key_steps(first, keys, causal, tile), num_stages=tile.stages):
                k_rows, v_rows = k_tile.at(batch, key_head, step * columns), v_tile.at(batch, key_head, step * columns)
                weights = masked_scores(q_rows, k_rows, causal)
                softmax.weigh(weights)
                # The mean comes from the very values that it is later taken from, so a lone weight cancels exactly.
                terms = inner_products(dout_rows, v_rows)
                for i, j in T.Parallel(rows, columns):
                    terms[i, j] *= weights[i, j]
                softmax.accumulate(T.reduce_sum, terms, delta)
                if has_gain:
                    softmax.accumulate(T.reduce_abssum, terms, spread)
            for i in T.Parallel(rows):
                delta[i] /= softmax.total[i]
                spread[i] /= softmax.total[i]
                gains[i] = _gain(spread[i]) if has_gain else 1
                softmax.total[i] = T.log2(softmax.total[i])
            statistics = _Statistics(softmax.peak, softmax.total, delta)
            for values, Tensor in zip(statistics, Saved, strict=True):
                T.copy(values, Tensor[batch, head, first])
            if Spread is not None:
                T.copy(spread, Spread[batch, head, first])

            narrow = T.alloc_fragment((rows, columns), q.dtype)
            dq_tile = T.alloc_fragment((rows, q_tile.width), "float32")
            for part in T.serial(q_tile.slices):
                T.clear(dq_tile)
                for step in T.Pipelined(key_steps(first, keys, causal, tile), num_stages=tile.stages):
                    k_rows, v_rows = (x.at(batch, key_head, step * columns) for x in (k_tile, v_tile))
                    operands = q_rows, k_rows, v_rows, dout_rows
                    _, gradients = _score_gradients(
                        operands, statistics, lambda i: gains[i] if has_gain else 1, scale, causal
                    )
                    T.copy(gradients, narrow)
                    T.gemm(narrow, k_rows.slice(part), dq_tile)
                for i, j in T.Parallel(*dq_tile.shape):
                    DQ[batch, head, first + i, part * q_tile.width + j] = dq_tile[i, j] / gains[i] * (scale * sign)

        # Each tile of keys, over every query that sees it. A query past the end has no gradient, so it adds nothing.
        slices, group = max(slice_count(K, tile), slice_count(V, tile)), heads // T.max(key_heads, 1)
        grid = T.ceildiv(keys, columns) * slices, key_heads, batches
        with T.Kernel(*grid, threads=tile.threads) as (bx, key_head, batch):
            q_tile, k_tile, v_tile, dout_tile = operand_tiles()
            statistics = _Statistics(*(T.alloc_shared(rows, "float32") for _ in Saved))
            narrow_weights, narrow = (T.alloc_shared((rows, columns), q.dtype) for _ in range(2))
            dk_tile, dv_tile = (T.alloc_fragment((columns, x.width), "float32") for x in (k_tile, v_tile))
            first, part = bx // slices * columns, bx % slices
            gain = _gain(_greatest(Spread, batch, key_head * group, group, 8 * tile.threads)) if has_gain else 1
            k_rows, v_rows = k_tile.at(batch, key_head, first), v_tile.at(batch, key_head, first)
            T.clear(dk_tile)
            T.clear(dv_tile)
            for head in T.serial(key_head * group, (key_head + 1) * group):
                for step in T.Pipelined(
                    first // rows if causal else 0, T.ceildiv(queries, rows), num_stages=tile.stages
                ):
                    q_rows, dout_rows = q_tile.at(batch, head, step * rows), dout_tile.at(batch, head, step * rows)
                    for Tensor, values in zip(Saved, statistics, strict=True):
                        T.copy(Tensor[batch, head, step * rows], values)
                    operands = q_rows, k_rows, v_rows, dout_rows
                    weights, gradients = _score_gradients(operands, statistics, lambda _: gain, scale, causal)
                    T.copy(weights, narrow_weights)
                    T.copy(gradients, narrow)
                    T.gemm(narrow_weights, dout_rows.slice(part), dv_tile, transpose_A=True)
                    T.gemm(narrow, q_rows.slice(part), dk_tile, transpose_A=True)
            for i, j in T.Parallel(*dk_tile.shape):
                dk_tile[i, j] = dk_tile[i, j] / gain * scale
            T.copy(dk_tile, DK[batch, key_head, first, part * k_tile.width])
            T.copy(dv_tile, DV[batch, key_head, first, part * v_tile.width])

    return attention_backward


def _plan(call: Call, causal: bool, scale: float | None) -> Plan:
    dout, q, k, v = call.inputs("dout q k v")
    sign, factor = check(call, q, k, v, causal, scale)
    call.require(dout, (*q.shape[:3], v.shape[3]), "the shape of attention's result")
    results = call.outputs(q.dtype, dq=q.shape, dk=k.shape, dv=v.shape)
    views = [x.contiguous_along(-1) for x in (dout, q, k, v, *results)]
    axes = QUERY_AXES, QUERY_AXES, KEY_AXES, KEY_AXES, QUERY_AXES, KEY_AXES, KEY_AXES
    declared = [view.declared(names) for view, names in zip(views, axes, strict=True)]
    tile = tiles.attention_backward(call.on_gpu, max(q.shape[3], v.shape[3]), q.element_bytes)
    kernel = call.kernel(
        program, *declared, bool(causal), sign, fit_to_shared_memory(call, tile, q, v, is_backward=True)
    )
    return call.plan(kernel, views, factor)
