"""Attention by online softmax: one tile of scores at a time, so that memory grows only with the sequence."""

from numbers import Integral, Real
from typing import Any

import numpy as np

import tilewright.language as T
from tilewright.ops import tiles
from tilewright.ops.dispatch import Call, Plan, dispatch
from tilewright.ops.exponentials import LOG2_E, approximate_for
from tilewright.ops.operands import Declaration, Operand, show

QUERY_AXES, KEY_AXES = ("batch", "heads", "queries"), ("batch", "key_heads", "keys")


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = False,
    scale: float | None = None,
    out: Any = None,
    target: str | None = None,
) -> Any:
    """`softmax(q @ kᵀ * scale) @ v`, on tensors of (batch, head, sequence, dim). `scale` is 1/√dim by default.

    Each head of `k` and `v` serves an equal run of the heads of `q`. With `causal`, query i sees the keys up to i.
    """
    return dispatch("attention", _plan, (q, k, v), (causal, scale), out, target)


@T.macro
def mask(scores: Any, first_query: Any, first_key: Any, keys: Any, causal: bool) -> None:
    """Hide the keys that come after a query, or after the end. Most tiles have none."""
    rows, columns = scores.shape
    if first_key + columns > (T.min(keys, first_query + 1) if causal else keys):
        for i, j in T.Parallel(rows, columns):
            visible = T.min(keys, first_query + i + 1) if causal else keys
            scores[i, j] = T.if_then_else(first_key + j < visible, scores[i, j], -T.infinity("float32"))


def key_steps(first_query: Any, keys: Any, causal: bool, tile: tiles.Tile) -> Any:
    return T.ceildiv(T.min(keys, first_query + tile.rows) if causal else keys, tile.columns)


@T.macro
def attend(
    q_tile: Any, K: Any, V: Any, where: tuple[Any, Any, Any], scale: Any, causal: bool, tile: tiles.Tile
) -> tuple[Any, Any]:
    """A tile of the result, and for each of its rows the base-2 logarithm of the softmax's denominator."""
    (batch, key_head, first), keys, dtype = where, K.shape[2], q_tile.dtype
    k_tile = T.alloc_shared((tile.columns, K.shape[3]), dtype)
    v_tile = T.alloc_shared((tile.columns, V.shape[3]), dtype)
    scores = T.alloc_fragment((tile.rows, tile.columns), "float32")
    weights = T.alloc_fragment((tile.rows, tile.columns), dtype)
    acc = T.alloc_fragment((tile.rows, V.shape[3]), "float32")
    peak, decay, total, row_total = (T.alloc_fragment(tile.rows, "float32") for _ in range(4))

    T.clear(acc)
    T.clear(total)
    T.fill(peak, T.min_value("float32"))
    for step in T.Pipelined(key_steps(first, keys, causal, tile), num_stages=tile.stages):
        T.copy(K[batch, key_head, step * tile.columns, 0], k_tile)
        T.copy(V[batch, key_head, step * tile.columns, 0], v_tile)
        T.gemm(q_tile, k_tile, scores, transpose_B=True, clear_accum=True, policy=T.GemmWarpPolicy.FullRow)
        mask(scores, first, step * tile.columns, keys, causal)
        T.copy(peak, decay)
        T.reduce_max(scores, peak, dim=1, clear=False)
        for i, j in T.Parallel(tile.rows, tile.columns):
            scores[i, j] = T.exp2((scores[i, j] - peak[i]) * scale)
        T.reduce_sum(scores, row_total, dim=1)
        for i in T.Parallel(tile.rows):
            decay[i] = T.exp2((decay[i] - peak[i]) * scale)
            total[i] = total[i] * decay[i] + row_total[i]
        for i, j in T.Parallel(tile.rows, V.shape[3]):
            acc[i, j] *= decay[i]
        T.copy(scores, weights)
        T.gemm(weights, v_tile, acc, policy=T.GemmWarpPolicy.FullRow)

    for i in T.Parallel(tile.rows):
        peak[i] = peak[i] * scale + T.log2(total[i])
        total[i] = T.if_then_else(keys > 0, 1 / total[i], 0)
    for i, j in T.Parallel(tile.rows, V.shape[3]):
        acc[i, j] *= total[i]
    return acc, peak


def program(
    q: Declaration,
    k: Declaration,
    v: Declaration,
    out: Declaration,
    causal: bool,
    sign: int,
    tile: tiles.Tile,
    is_short: bool,
) -> Any:
    """With `is_short`, one tile spans all the queries."""

    @T.prim_func
    def attention(Q: q.type, K: k.type, V: v.type, Out: out.type, scale: T.float32):
        batches, heads, queries, dim = Q.shape
        approximate_for(q.dtype)
        query_blocks = 1 if is_short else T.ceildiv(queries, tile.rows)
        with T.Kernel(query_blocks, heads, batches, threads=tile.threads) as (bx, head, batch):
            q_tile, first = T.alloc_shared((tile.rows, dim), q.dtype), bx * tile.rows
            load_queries(Q, (batch, head, first, 0), q_tile, sign)
            acc, _ = attend(q_tile, K, V, (batch, head // (heads // K.shape[1]), first), scale, causal, tile)
            T.copy(acc, Out[batch, head, first, 0])

    return attention


@T.macro
def load_queries(Q: Any, origin: tuple[Any, ...], q_tile: Any, sign: int) -> None:
    """The scale's sign goes into the queries, so that the greatest score is still the greatest once it is scaled."""
    T.copy(Q[origin], q_tile)
    if sign != 1:
        for i, j in T.Parallel(*q_tile.shape):
            q_tile[i, j] *= sign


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
    if not isinstance(causal, Integral | np.bool_) or causal not in (True, False):
        raise call.error(f"`causal`: expected True or False, got {causal!r}")
    if scale is not None and not (isinstance(scale, Real) and (scale == 0 or 1e-37 < abs(float(scale)) < 1e38)):
        raise call.error(f"`scale`: expected None or a number within float32's range, got {scale!r}")
    factor = q.shape[3] ** -0.5 if scale is None else float(scale)
    return (factor > 0) - (factor < 0), abs(factor) or 1.0


def _plan(call: Call, causal: bool, scale: float | None) -> Plan:
    q, k, v = call.inputs("q k v")
    sign, factor = check(call, q, k, v, causal, scale)
    (out,) = call.outputs(q.dtype, out=(*q.shape[:3], v.shape[3]))
    views = q, k, v, out = [x.contiguous_along(-1) for x in (q, k, v, out)]
    dim = max(q.shape[3], v.shape[3])
    tile = tiles.attention(call.on_gpu, q.shape[2], k.shape[2], dim, q.element_bytes)
    tile = tiles.attention_for_amd(tile, dim, q.element_bytes, is_backward=False) if call.on_amd else tile
    tile = call.tile(tile, "rows columns")
    declared = q.declared(QUERY_AXES), k.declared(KEY_AXES), v.declared(KEY_AXES), out.declared(QUERY_AXES)
    return call.plan(
        call.kernel(program, *declared, bool(causal), sign, tile, q.shape[2] <= tile.rows), views, factor * LOG2_E
    )
