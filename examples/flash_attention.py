"""Flash attention, forward: one block for each tile of queries, with an online softmax over the tiles of keys."""

import math

import numpy as np

import tilewright as tw
import tilewright.language as T


@tw.jit(out_idx=-1)
def flash_attention(batch, heads, length, dim, causal, block_M=64, block_N=64):
    shape = (batch, length, heads, dim)
    scale = math.log2(math.e) / math.sqrt(dim)  # exp(x / sqrt(dim)) is exp2(x * scale).

    @T.macro
    def update_softmax(scores, row_max, row_sum, out):
        """Turn scores into weights, and bring the running sums to the new row maximum."""
        old_max = T.alloc_fragment(block_M, T.float32)
        decay = T.alloc_fragment(block_M, T.float32)
        tile_sum = T.alloc_fragment(block_M, T.float32)

        T.copy(row_max, old_max)
        T.reduce_max(scores, row_max, dim=1, clear=False)
        for i in T.Parallel(block_M):
            decay[i] = T.exp2((old_max[i] - row_max[i]) * scale)
        for i, j in T.Parallel(block_M, block_N):
            scores[i, j] = T.exp2((scores[i, j] - row_max[i]) * scale)
        T.reduce_sum(scores, tile_sum, dim=1)
        for i in T.Parallel(block_M):
            row_sum[i] = row_sum[i] * decay[i] + tile_sum[i]
        for i, d in T.Parallel(block_M, dim):
            out[i, d] *= decay[i]

    @T.prim_func
    def kernel(
        Q: T.Tensor(shape, T.float16),
        K: T.Tensor(shape, T.float16),
        V: T.Tensor(shape, T.float16),
        Out: T.Tensor(shape, T.float16),
    ):
        with T.Kernel(T.ceildiv(length, block_M), heads, batch, threads=128) as (bx, h, b):
            q = T.alloc_shared((block_M, dim), T.float16)
            k = T.alloc_shared((block_N, dim), T.float16)
            v = T.alloc_shared((block_N, dim), T.float16)
            scores = T.alloc_fragment((block_M, block_N), T.float32)
            weights = T.alloc_fragment((block_M, block_N), T.float16)
            out = T.alloc_fragment((block_M, dim), T.float32)
            row_max = T.alloc_fragment(block_M, T.float32)
            row_sum = T.alloc_fragment(block_M, T.float32)

            first = bx * block_M
            T.copy(Q[b, first : first + block_M, h, :], q)
            T.clear(out)
            T.clear(row_sum)
            T.fill(row_max, -T.infinity(T.float32))

            keys = T.min(first + block_M, length) if causal else length
            for n in T.Pipelined(T.ceildiv(keys, block_N), num_stages=2):
                T.copy(K[b, n * block_N : (n + 1) * block_N, h, :], k)
                # The mask is the value that the product is added to.
                for i, j in T.Parallel(block_M, block_N):
                    last_key = first + i if causal else length - 1
                    scores[i, j] = T.if_then_else(n * block_N + j <= last_key, 0, -T.infinity(T.float32))
                T.gemm(q, k, scores, transpose_B=True, policy=T.GemmWarpPolicy.FullRow)

                update_softmax(scores, row_max, row_sum, out)
                T.copy(scores, weights)
                T.copy(V[b, n * block_N : (n + 1) * block_N, h, :], v)
                T.gemm(weights, v, out, policy=T.GemmWarpPolicy.FullRow)

            for i, d in T.Parallel(block_M, dim):
                out[i, d] /= row_sum[i]
            T.copy(out, Out[b, first : first + block_M, h, :])

    return kernel


def reference(q, k, v, causal):
    q, k, v = (x.astype(np.float64).swapaxes(1, 2) for x in (q, k, v))
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    if causal:
        scores = np.where(np.tri(q.shape[2], dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights @ v / weights.sum(-1, keepdims=True)).swapaxes(1, 2)


def main():
    batch, heads, length, dim = 2, 2, 100, 64
    q, k, v = np.random.default_rng(0).standard_normal((3, batch, length, heads, dim)).astype(np.float16)
    for causal in (False, True):
        out = flash_attention(batch, heads, length, dim, causal)(q, k, v)
        np.testing.assert_allclose(out, reference(q, k, v, causal), rtol=1e-3, atol=1e-3)
    print(f"Attention over {length} tokens matches NumPy's, with and without the causal mask.")


if __name__ == "__main__":
    main()
