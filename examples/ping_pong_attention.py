"""Ping-pong attention: two warpgroups take turns on the tensor cores, so one's softmax hides behind the other's GEMMs.

A third warpgroup loads the keys and values that both of them use.
"""

import math

import numpy as np

import tilewright as tw
import tilewright.language as T


@tw.jit(out_idx=-1)
def ping_pong_attention(batch, heads, length, dim, block_M=64, block_N=64, stages=2):
    shape, steps = (batch, length, heads, dim), T.ceildiv(length, block_N)
    scale = math.log2(math.e) / math.sqrt(dim)  # exp(x / sqrt(dim)) is exp2(x * scale).

    @T.macro
    def attend(group, Q, Out, k, v, full, free, b, h, first):
        """One warpgroup's queries. It waits for its turn at barrier `group`, and hands that on at the other."""
        T.inc_max_nreg(232)
        q = T.alloc_shared((block_M, dim), T.float16)
        scores = T.alloc_fragment((block_M, block_N), T.float32)
        weights = T.alloc_fragment((block_M, block_N), T.float16)
        out = T.alloc_fragment((block_M, dim), T.float32)
        row_max, old_max, row_sum, tile_sum = (T.alloc_fragment(block_M, T.float32) for _ in range(4))

        T.copy(Q[b, first : first + block_M, h, :], q)
        T.clear(out)
        T.clear(row_sum)
        T.fill(row_max, -T.infinity(T.float32))
        if group == 1:
            T.named_barrier_arrive(0, 256)  # The first group goes first.

        for n in T.serial(steps):
            slot = n % stages
            T.barrier_wait(full[slot], n // stages % 2)
            T.sync_threads(group, 256)
            T.wgmma_gemm(q, k[slot, :, :], scores, transpose_B=True, clear_accum=True)
            T.named_barrier_arrive(1 - group, 256)
            T.wait_wgmma(0)  # This also ends the last step's GEMM with the values, which frees its slot.
            if n > 0:
                T.barrier_arrive(free[(n - 1) % stages])

            for i, j in T.Parallel(block_M, block_N):
                scores[i, j] = T.if_then_else(n * block_N + j < length, scores[i, j] * scale, -T.infinity(T.float32))
            T.copy(row_max, old_max)
            T.reduce_max(scores, row_max, dim=1, clear=False)
            for i, j in T.Parallel(block_M, block_N):
                scores[i, j] = T.exp2(scores[i, j] - row_max[i])
            T.reduce_sum(scores, tile_sum, dim=1)
            for i in T.Parallel(block_M):
                row_sum[i] = row_sum[i] * T.exp2(old_max[i] - row_max[i]) + tile_sum[i]
            for i, d in T.Parallel(block_M, dim):
                out[i, d] *= T.exp2(old_max[i] - row_max[i])
            T.copy(scores, weights)
            T.wgmma_gemm(weights, v[slot, :, :], out)

        T.wait_wgmma(0)
        for i, d in T.Parallel(block_M, dim):
            Out[b, first + i, h, d] = out[i, d] / row_sum[i]

    @T.prim_func
    def kernel(
        Q: T.Tensor(shape, T.float16),
        K: T.Tensor(shape, T.float16),
        V: T.Tensor(shape, T.float16),
        Out: T.Tensor(shape, T.float16),
    ):
        with T.Kernel(T.ceildiv(length, 2 * block_M), heads, batch, threads=384) as (bx, h, b):
            k, v = (T.alloc_shared((stages, block_N, dim), T.float16) for _ in range(2))
            full, free = T.alloc_barrier([128] * stages), T.alloc_barrier([256] * stages)
            thread = T.get_thread_binding()

            if thread < 128:
                T.dec_max_nreg(40)
                for n in T.serial(steps):
                    slot, keys = n % stages, slice(n * block_N, (n + 1) * block_N)
                    T.barrier_wait(free[slot], (n // stages + 1) % 2)
                    T.tma_copy(K[b, keys, h, :], k[slot, :, :], barrier=full[slot])
                    T.tma_copy(V[b, keys, h, :], v[slot, :, :], barrier=full[slot])
                    T.barrier_arrive(full[slot])
            elif thread < 256:
                attend(0, Q, Out, k, v, full, free, b, h, 2 * bx * block_M)
            else:
                attend(1, Q, Out, k, v, full, free, b, h, (2 * bx + 1) * block_M)

    return kernel


def reference(q, k, v):
    q, k, v = (x.astype(np.float64).swapaxes(1, 2) for x in (q, k, v))
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights @ v / weights.sum(-1, keepdims=True)).swapaxes(1, 2)


def main():
    batch, heads, length, dim = 1, 2, 200, 64
    q, k, v = np.random.default_rng(0).standard_normal((3, batch, length, heads, dim)).astype(np.float16)
    out = ping_pong_attention(batch, heads, length, dim)(q, k, v)
    np.testing.assert_allclose(out, reference(q, k, v), rtol=1e-3, atol=1e-3)
    print(f"Ping-pong attention over {length} tokens matches NumPy's.")


if __name__ == "__main__":
    main()
