"""Attention by online softmax: one tile of scores at a time, so that memory grows only with the sequence."""

from numbers import Real
from typing import Any

import tilewright.language as T
from tilewright.ops import tiles
from tilewright.ops.dispatch import Call, Plan, dispatch
from tilewright.ops.functions import LOG2_E, approximate_for
from tilewright.ops.operands import Operand, Parameter, show
from tilewright.ops.scores import HeadTile, OnlineSoftmax, key_steps, masked_scores, slice_count

QUERY_AXES, KEY_AXES = ("batch", "heads", "queries"), ("batch", "key_heads", "keys")


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = False,
    scale: float | None = None,
    return_lse: bool = False,
    out: Any = None,
    target: str | None = None,
) -> Any:
    """`softmax(q @ kᵀ * scale) @ v`, on tensors of (batch, head, sequence, dim). `scale` is 1/√dim by default.

    Each head of `k` and `v` serves an equal run of the heads of `q`. With `causal`, query i sees the keys up to i.
    `return_lse` adds a second result: the log-sum-exp of each query's scaled scores, in float32.
    """
    return dispatch("attention", _plan, (q, k, v), (causal, scale, return_lse), out, target)


def program(
    q: Parameter,
    k: Parameter,
    v: Parameter,
    out: Parameter,
    lse: Parameter | None,
    causal: bool,
    sign: int,
    tile: tiles.Tile,
    is_short: bool,
) -> Any:
    """With `is_short`, one tile spans all the queries. Each slice of the values has a block of its own."""
    rows, columns = tile.rows, tile.columns

    @T.prim_func
    def attention(Q: q.type, K: k.type, V: v.type, Out: out.type, Lse: (lse or out).type, scale: T.float32):
        (batches, heads, queries, _), (_, key_heads, keys, _) = Q.shape, K.shape
        approximate_for(q.dtype)
        query_blocks, slices = 1 if is_short else T.ceildiv(queries, rows), slice_count(V, tile)
        with T.Kernel(query_blocks * slices, heads, batches, threads=tile.threads) as (bx, head, batch):
            first, part, key_head = bx // slices * rows, bx % slices, head // (heads // key_heads)
            q_rows = HeadTile.allocate(Q, rows, tile, sign).at(batch, head, first)
            k_tile, v_tile = HeadTile.allocate(K, columns, tile), HeadTile.allocate(V, columns, tile)
            weights, acc = T.alloc_fragment((rows, columns), q.dtype), T.alloc_fragment((rows, v_tile.width), "float32")

            T.clear(acc)
            softmax = OnlineSoftmax(rows, scale)
            for step in T.Pipelined(key_steps(first, keys, causal, tile), num_stages=tile.stages):
                k_rows = k_tile.at(batch, key_head, step * columns)
                values = v_tile.at(batch, key_head, step * columns).slice(part)
                scores = masked_scores(q_rows, k_rows, causal)
                softmax.weigh(scores)
                for i, j in T.Parallel(*acc.shape):
                    acc[i, j] *= softmax.decay[i]
                T.copy(scores, weights)
                T.gemm(weights, values, acc)

            if lse and part == 0:
                for i in T.Parallel(rows):
                    Lse[batch, head, first + i] = softmax.peak[i] * (scale / LOG2_E) + T.log(softmax.total[i])
            for i in T.Parallel(rows):
                softmax.total[i] = T.if_then_else(keys > 0, 1 / softmax.total[i], 0)
            for i, j in T.Parallel(*acc.shape):
                acc[i, j] *= softmax.total[i]
            T.copy(acc, Out[batch, head, first, part * v_tile.width])

    return attention


def check(call: Call, q: Operand, k: Operand, v: Operand, causal: object, scale: object) -> tuple[int, float]:
    """Gives the scale as a sign and a positive factor."""
    shapes = f"`q` is {show(q.shape)}, `k` is {show(k.shape)} and `v` is {show(v.shape)}"
    if any(len(x.shape) != 4 or not x.shape[-1] for x in (q, k, v)):
        raise call.error(shapes, "Each is (batch, head, sequence, dim), and dim is at least 1.")
    if k.shape[:3] != v.shape[:3] or q.shape[0] != k.shape[0] or q.shape[3] != k.shape[3]:
        raise call.error(
            shapes, "All need one batch size, `q` and `k` one dim, and `k` and `v` the same heads and length."
        )
    if q.shape[1] % max(k.shape[1], 1) or (q.shape[1] and not k.shape[1]):
        raise call.error(f"the {q.shape[1]} heads of `q` are not a multiple of the {k.shape[1]} heads of `k` and `v`")
    call.require_flag("causal", causal)
    if scale is not None and not (isinstance(scale, Real) and (scale == 0 or 1e-37 < abs(float(scale)) < 1e38)):
        raise call.error(f"`scale`: expected None or a number within float32's range, got {scale!r}")
    factor = q.shape[3] ** -0.5 if scale is None else float(scale)
    return (factor > 0) - (factor < 0), abs(factor) or 1.0


def fit_to_shared_memory(call: Call, tile: tiles.Tile, q: Operand, v: Operand, *, is_backward: bool) -> tiles.Tile:
    dims = q.shape[3], v.shape[3]
    return tiles.attention_within(call.gpu, tile, dims, q.element_bytes, is_backward=is_backward) if call.gpu else tile


def _plan(call: Call, causal: bool, scale: float | None, return_lse: bool = False) -> Plan:
    q, k, v = call.inputs("q k v")
    sign, factor = check(call, q, k, v, causal, scale)
    call.require_flag("return_lse", return_lse)
    shapes = {"out": (*q.shape[:3], v.shape[3])} | ({"lse": q.shape[:3]} if return_lse else {})
    views = q, k, v, out, *lse = [x.contiguous_along(-1) for x in (q, k, v, *call.outputs(q.dtype, "lse", **shapes))]
    tile = tiles.attention(
        call.gpu, q.shape[0] * q.shape[1], q.shape[2], k.shape[2], max(q.shape[3], v.shape[3]), q.element_bytes
    )
    tile = call.tile(fit_to_shared_memory(call, tile, q, v, is_backward=False), "rows columns")
    declared = q.declared(QUERY_AXES), k.declared(KEY_AXES), v.declared(KEY_AXES), out.declared(QUERY_AXES)
    saved = lse[0].declared(QUERY_AXES) if lse else None
    kernel = call.kernel(program, *declared, saved, bool(causal), sign, tile, q.shape[2] <= tile.rows)
    return call.plan(kernel, views, *([] if lse else [None]), factor * LOG2_E)
