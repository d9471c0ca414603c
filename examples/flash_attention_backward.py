"""Causal flash attention, backward: each block owns a tile of dK and dV, and adds its share of dQ with atomics."""

import math

import numpy as np

import tilewright as tw
import tilewright.language as T


@tw.jit(out_idx=[-2, -1])
def attention_backward(batch, heads, length, dim, block=64):
    shape, rows = (batch, length, heads, dim), (batch, heads, length)
    scale = 1 / math.sqrt(dim)

    @T.prim_func
    def kernel(
        Q: T.Tensor(shape, T.float16),
        K: T.Tensor(shape, T.float16),
        V: T.Tensor(shape, T.float16),
        Out: T.Tensor(shape, T.float16),
        LogSumExp: T.Tensor(rows, T.float32),
        dOut: T.Tensor(shape, T.float16),
        dQ: T.Tensor(shape, T.float32),  # Zero on entry.
        dK: T.Tensor(shape, T.float16),
        dV: T.Tensor(shape, T.float16),
    ):
        # The first launch finds the term that the softmax's derivative subtracts from each row.
        Delta = T.alloc_global(rows, T.float32)
        with T.Kernel(T.ceildiv(length, block), heads, batch, threads=128) as (bx, h, b):
            products = T.alloc_fragment((block, dim), T.float32)
            sums = T.alloc_fragment(block, T.float32)
            for i, d in T.Parallel(block, dim):
                products[i, d] = T.float32(Out[b, bx * block + i, h, d]) * dOut[b, bx * block + i, h, d]
            T.reduce_sum(products, sums, dim=1)
            T.copy(sums, Delta[b, h, bx * block])

        with T.Kernel(T.ceildiv(length, block), heads, batch, threads=128) as (bx, h, b):
            q, k, v, dout = [T.alloc_shared((block, dim), T.float16) for _ in range(4)]
            lse, delta = [T.alloc_shared(block, T.float32) for _ in range(2)]
            dq, dk, dv = [T.alloc_fragment((block, dim), T.float32) for _ in range(3)]
            # These have a row for each key and a column for each query.
            p, dp = [T.alloc_fragment((block, block), T.float32) for _ in range(2)]
            p_half = T.alloc_fragment((block, block), T.float16)
            ds = T.alloc_shared((block, block), T.float16)

            key = bx * block
            T.copy(K[b, key : key + block, h, :], k)
            T.copy(V[b, key : key + block, h, :], v)
            T.clear(dk)
            T.clear(dv)
            for m in T.Pipelined(bx, T.ceildiv(length, block), num_stages=2):
                query = m * block
                T.copy(Q[b, query : query + block, h, :], q)
                T.copy(dOut[b, query : query + block, h, :], dout)
                T.copy(LogSumExp[b, h, query], lse)
                T.copy(Delta[b, h, query], delta)

                T.gemm(k, q, p, transpose_B=True, clear_accum=True)
                for j, i in T.Parallel(block, block):
                    p[j, i] = T.if_then_else(key + j <= query + i, T.exp(p[j, i] * scale - lse[i]), 0)
                T.copy(p, p_half)
                T.gemm(p_half, dout, dv)

                T.gemm(v, dout, dp, transpose_B=True, clear_accum=True)
                for j, i in T.Parallel(block, block):
                    ds[j, i] = p[j, i] * (dp[j, i] - delta[i]) * scale
                T.gemm(ds, q, dk)
                T.gemm(ds, k, dq, transpose_A=True, clear_accum=True)
                T.atomic_add(dQ[b, query : query + block, h, :], dq)

            T.copy(dk, dK[b, key : key + block, h, :])
            T.copy(dv, dV[b, key : key + block, h, :])

    return kernel


def reference(q, k, v, dout):
    """The forward pass's two results, then the three gradients."""
    q, k, v, dout = (x.astype(np.float64).swapaxes(1, 2) for x in (q, k, v, dout))
    scale = 1 / math.sqrt(q.shape[-1])
    scores = np.where(np.tri(q.shape[2], dtype=bool), q @ k.mT * scale, -np.inf)
    lse = np.logaddexp.reduce(scores, axis=-1)
    p = np.exp(scores - lse[..., None])
    dp = dout @ v.mT
    ds = p * (dp - (p * dp).sum(-1, keepdims=True)) * scale
    out, *gradients = (x.swapaxes(1, 2) for x in (p @ v, ds @ k, ds.mT @ q, p.mT @ dout))
    return out.astype(np.float16, order="C"), lse.astype(np.float32, order="C"), gradients


def main():
    batch, heads, length, dim = 2, 2, 100, 64
    q, k, v, dout = np.random.default_rng(0).standard_normal((4, batch, length, heads, dim)).astype(np.float16)
    out, lse, expected = reference(q, k, v, dout)

    dq = np.zeros(q.shape, np.float32)
    dk, dv = attention_backward(batch, heads, length, dim)(q, k, v, out, lse, dout, dq)
    for gradient, wanted in zip((dq, dk, dv), expected, strict=True):
        np.testing.assert_allclose(gradient, wanted, rtol=2e-3, atol=2e-3)
    print(f"dQ, dK and dV over {length} tokens match NumPy's.")


if __name__ == "__main__":
    main()
