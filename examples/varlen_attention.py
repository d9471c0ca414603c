"""Attention over sequences of different lengths, packed end to end. One compiled kernel serves every batch."""

import itertools
import math

import numpy as np

import tilewright as tw
import tilewright.language as T


@tw.jit(out_idx=-1)
def varlen_attention(heads, dim, block_M=64, block_N=64):
    tokens, batch = T.dynamic("tokens, batch")
    shape = (tokens, heads, dim)
    scale = math.log2(math.e) / math.sqrt(dim)

    @T.prim_func
    def kernel(
        Q: T.Tensor(shape, T.float16),
        K: T.Tensor(shape, T.float16),
        V: T.Tensor(shape, T.float16),
        Offsets: T.Tensor(batch + 1, T.int32),
        longest: T.int32,
        Out: T.Tensor(shape, T.float16),
    ):
        with T.Kernel(T.ceildiv(longest, block_M), heads, batch, threads=128) as (bx, h, b):
            q = T.alloc_shared((block_M, dim), T.float16)
            k = T.alloc_shared((block_N, dim), T.float16)
            v = T.alloc_shared((block_N, dim), T.float16)
            scores = T.alloc_fragment((block_M, block_N), T.float32)
            weights = T.alloc_fragment((block_M, block_N), T.float16)
            out = T.alloc_fragment((block_M, dim), T.float32)
            row_max, old_max, row_sum = [T.alloc_fragment(block_M, T.float32) for _ in range(3)]

            start, end = Offsets[b], Offsets[b + 1]
            first = start + bx * block_M
            if first < end:
                T.copy(Q[first : first + block_M, h, :], q)
                T.clear(out)
                T.clear(row_sum)
                T.fill(row_max, -T.infinity(T.float32))

                for n in T.Pipelined(T.ceildiv(end - start, block_N), num_stages=2):
                    key = start + n * block_N
                    T.copy(K[key : key + block_N, h, :], k)
                    T.copy(V[key : key + block_N, h, :], v)
                    T.gemm(q, k, scores, transpose_B=True, clear_accum=True)
                    # The last tile runs on into the next sequence.
                    for i, j in T.Parallel(block_M, block_N):
                        scores[i, j] = T.if_then_else(key + j < end, scores[i, j] * scale, -T.infinity(T.float32))

                    T.copy(row_max, old_max)
                    T.reduce_max(scores, row_max, dim=1, clear=False)
                    for i in T.Parallel(block_M):
                        row_sum[i] *= T.exp2(old_max[i] - row_max[i])
                    for i, d in T.Parallel(block_M, dim):
                        out[i, d] *= T.exp2(old_max[i] - row_max[i])
                    for i, j in T.Parallel(block_M, block_N):
                        scores[i, j] = T.exp2(scores[i, j] - row_max[i])
                    T.reduce_sum(scores, row_sum, dim=1, clear=False)
                    T.copy(scores, weights)
                    T.gemm(weights, v, out)

                # A T.copy would write the whole tile, over the next sequence's rows.
                for i, d in T.Parallel(block_M, dim):
                    if first + i < end:
                        Out[first + i, h, d] = out[i, d] / row_sum[i]

    return kernel


def reference(q, k, v):
    q, k, v = (x.astype(np.float64).swapaxes(0, 1) for x in (q, k, v))
    weights = np.exp(q @ k.mT / math.sqrt(q.shape[-1]))
    return (weights @ v / weights.sum(-1, keepdims=True)).swapaxes(0, 1)


def main():
    heads, dim = 2, 64
    kernel = varlen_attention(heads, dim)
    for lengths in ([70, 1, 0, 33], [5, 128]):
        offsets = np.cumsum([0, *lengths], dtype=np.int32)
        q, k, v = np.random.default_rng(0).standard_normal((3, sum(lengths), heads, dim)).astype(np.float16)
        expected = np.concatenate([reference(q[a:b], k[a:b], v[a:b]) for a, b in itertools.pairwise(offsets)])
        np.testing.assert_allclose(kernel(q, k, v, offsets, max(lengths)), expected, rtol=1e-3, atol=1e-3)
    print("Attention over two packed batches matches NumPy's.")


if __name__ == "__main__":
    main()
