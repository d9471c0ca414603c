"""The gradients of attention. Scores are made again tile by tile. No sum uses atomics, so results repeat."""

from typing import Any

import tilewright.language as T
from tilewright.ops import tiles
from tilewright.ops._attention import KEY_AXES, QUERY_AXES, attend, check, key_steps, load_queries, mask
from tilewright.ops.dispatch import Call, Plan, dispatch
from tilewright.ops.exponentials import LOG2_E, approximate_for
from tilewright.ops.operands import Declaration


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


@T.macro
def _score_gradients(
    operands: tuple[Any, ...], statistics: tuple[Any, Any], where: tuple[Any, Any, Any], scale: Any, causal: bool
) -> tuple[Any, Any]:
    """A tile of the softmax, and of the gradient of the scores before their scale."""
    (q_tile, k_tile, v_tile, dout_tile), (log_total, delta) = operands, statistics
    shape = q_tile.shape[0], k_tile.shape[0]
    weights, gradients = T.alloc_fragment(shape, "float32"), T.alloc_fragment(shape, "float32")
    T.gemm(q_tile, k_tile, weights, transpose_B=True, clear_accum=True)
    T.gemm(dout_tile, v_tile, gradients, transpose_B=True, clear_accum=True)
    mask(weights, *where, causal)
    for i, j in T.Parallel(*shape):
        weights[i, j] = T.exp2(weights[i, j] * (scale * LOG2_E) - log_total[i])
        gradients[i, j] = weights[i, j] * (gradients[i, j] - delta[i]) * scale
    return weights, gradients


def program(
    dout: Declaration,
    q: Declaration,
    k: Declaration,
    v: Declaration,
    dq: Declaration,
    dk: Declaration,
    dv: Declaration,
    causal: bool,
    sign: int,
    tile: tiles.Tile,
) -> Any:
    rows, columns = tile.rows, tile.columns

    @T.prim_func
    def attention_backward(
        DOut: dout.type, Q: q.type, K: k.type, V: v.type, DQ: dq.type, DK: dk.type, DV: dv.type, scale: T.float32
    ):
        (batches, heads, queries, dim), (_, key_heads, keys, value_dim) = Q.shape, V.shape
        approximate_for(q.dtype)
        LogTotal, Delta = (T.alloc_global((batches, heads, queries), "float32") for _ in range(2))

        def operand_tiles() -> list[Any]:
            shapes = (rows, dim), (columns, dim), (columns, value_dim), (rows, value_dim)
            return [T.alloc_shared(shape, q.dtype) for shape in shapes]

        # Each tile of queries: the forward pass again, and then its own gradient.
        with T.Kernel(T.ceildiv(queries, rows), heads, batches, threads=tile.threads) as (bx, head, batch):
            q_tile, k_tile, v_tile, dout_tile = operands = operand_tiles()
            first, key_head = bx * rows, head // (heads // key_heads)
            load_queries(Q, (batch, head, first, 0), q_tile, sign)
            T.copy(DOut[batch, head, first, 0], dout_tile)
            result, log_total = attend(q_tile, K, V, (batch, key_head, first), scale * LOG2_E, causal, tile)
            for i, j in T.Parallel(rows, value_dim):
                result[i, j] *= dout_tile[i, j]
            delta = T.alloc_fragment(rows, "float32")
            T.reduce_sum(result, delta, dim=1)
            T.copy(log_total, LogTotal[batch, head, first])
            T.copy(delta, Delta[batch, head, first])

            narrow, dq_tile = T.alloc_fragment((rows, columns), q.dtype), T.alloc_fragment((rows, dim), "float32")
            T.clear(dq_tile)
            for step in T.Pipelined(key_steps(first, keys, causal, tile), num_stages=tile.stages):
                T.copy(K[batch, key_head, step * columns, 0], k_tile)
                T.copy(V[batch, key_head, step * columns, 0], v_tile)
                _, gradients = _score_gradients(
                    operands, (log_total, delta), (first, step * columns, keys), scale, causal
                )
                T.copy(gradients, narrow)
                T.gemm(narrow, k_tile, dq_tile)
            for i, j in T.Parallel(rows, dim):
                DQ[batch, head, first + i, j] = dq_tile[i, j] * sign

        # Each tile of keys, over every query that sees it. A query past the end has no gradient, so it adds nothing.
        with T.Kernel(T.ceildiv(keys, columns), key_heads, batches, threads=tile.threads) as (bx, key_head, batch):
            q_tile, k_tile, v_tile, dout_tile = operands = operand_tiles()
            log_total, delta = T.alloc_shared(rows, "float32"), T.alloc_shared(rows, "float32")
            narrow_weights, narrow = (T.alloc_shared((rows, columns), q.dtype) for _ in range(2))
            dk_tile, dv_tile = (T.alloc_fragment((columns, size), "float32") for size in (dim, value_dim))
            first, group = bx * columns, heads // key_heads
            T.copy(K[batch, key_head, first, 0], k_tile)
            T.copy(V[batch, key_head, first, 0], v_tile)
            T.clear(dk_tile)
            T.clear(dv_tile)
            for head in T.serial(key_head * group, (key_head + 1) * group):
                for step in T.Pipelined(
                    first // rows if causal else 0, T.ceildiv(queries, rows), num_stages=tile.stages
                ):
                    load_queries(Q, (batch, head, step * rows, 0), q_tile, sign)
                    T.copy(DOut[batch, head, step * rows, 0], dout_tile)
                    T.copy(LogTotal[batch, head, step * rows], log_total)
                    T.copy(Delta[batch, head, step * rows], delta)
                    weights, gradients = _score_gradients(
                        operands, (log_total, delta), (step * rows, first, keys), scale, causal
                    )
                    T.copy(weights, narrow_weights)
                    T.copy(gradients, narrow)
                    T.gemm(narrow_weights, dout_tile, dv_tile, transpose_A=True)
                    T.gemm(narrow, q_tile, dk_tile, transpose_A=True)
            T.copy(dk_tile, DK[batch, key_head, first, 0])
            T.copy(dv_tile, DV[batch, key_head, first, 0])

    return attention_backward


def _plan(call: Call, causal: bool, scale: float | None) -> Plan:
    dout, q, k, v = call.inputs("dout q k v")
    sign, factor = check(call, q, k, v, causal, scale)
    call.require(dout, (*q.shape[:3], v.shape[3]), "the shape of attention's result")
    results = call.outputs(q.dtype, dq=q.shape, dk=k.shape, dv=v.shape)
    views = [x.contiguous_along(-1) for x in (dout, q, k, v, *results)]
    axes = QUERY_AXES, QUERY_AXES, KEY_AXES, KEY_AXES, QUERY_AXES, KEY_AXES, KEY_AXES
    declared = [view.declared(names) for view, names in zip(views, axes, strict=True)]
    dim = max(q.shape[3], v.shape[3])
    tile = tiles.attention_backward(call.on_gpu, dim, q.element_bytes)
    kernel = call.kernel(
        program,
        *declared,
        bool(causal),
        sign,
        tiles.attention_for_amd(tile, dim, q.element_bytes, is_backward=True) if call.on_amd else tile,
    )
    return call.plan(kernel, views, factor)
