"""Gated linear attention as a chunked scan.

For each token, state = exp(gate) * state + outer(k, v) and out = q @ state. Within a chunk this is masked attention
with no softmax, so only the state passes from one chunk to the next.
"""

import numpy as np

import tilewright as tw
import tilewright.language as T


@tw.jit(out_idx=[-2, -1])
def linear_attention(batch, heads, length, dim, chunk=64, block_V=32):
    shape = (batch, length, heads, dim)

    @T.prim_func
    def kernel(
        Q: T.Tensor(shape, T.float16),
        K: T.Tensor(shape, T.float16),
        V: T.Tensor(shape, T.float16),
        Gate: T.Tensor((batch, length, heads), T.float32),
        Out: T.Tensor(shape, T.float16),
        State: T.Tensor((batch, heads, dim, dim), T.float32),
    ):
        with T.Kernel(T.ceildiv(dim, block_V), heads, batch, threads=128) as (bx, h, b):
            q = T.alloc_shared((chunk, dim), T.float16)
            k = T.alloc_shared((chunk, dim), T.float16)
            v = T.alloc_shared((chunk, block_V), T.float16)
            gate = T.alloc_shared(chunk, T.float32)
            weights = T.alloc_shared((chunk, chunk), T.float16)
            state_half = T.alloc_shared((dim, block_V), T.float16)
            scores = T.alloc_fragment((chunk, chunk), T.float32)
            out = T.alloc_fragment((chunk, block_V), T.float32)
            state = T.alloc_fragment((dim, block_V), T.float32)

            column = bx * block_V
            T.clear(state)
            for c in T.Pipelined(T.ceildiv(length, chunk), num_stages=2):
                # Tokens past the end are read as zeros, which leave the state as it is.
                t = c * chunk
                T.copy(Q[b, t : t + chunk, h, :], q)
                T.copy(K[b, t : t + chunk, h, :], k)
                T.copy(V[b, t : t + chunk, h, column : column + block_V], v)
                T.copy(Gate[b, t : t + chunk, h], gate)
                T.cumsum(gate, dim=0)

                # What earlier chunks contribute.
                T.copy(state, state_half)
                T.gemm(q, state_half, out, clear_accum=True)
                for i, d in T.Parallel(chunk, block_V):
                    out[i, d] *= T.exp(gate[i])

                # What this chunk contributes.
                T.gemm(q, k, scores, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(chunk, chunk):
                    weights[i, j] = T.if_then_else(j <= i, scores[i, j] * T.exp(gate[i] - gate[j]), 0)
                T.gemm(weights, v, out)
                T.copy(out, Out[b, t : t + chunk, h, column : column + block_V])

                # Advance the state to the chunk's end.
                for i, d in T.Parallel(dim, block_V):
                    state[i, d] *= T.exp(gate[chunk - 1])
                for i, d in T.Parallel(chunk, block_V):
                    v[i, d] *= T.exp(gate[chunk - 1] - gate[i])
                T.gemm(k, v, state, transpose_A=True)

            T.copy(state, State[b, h, 0, column])

    return kernel


def reference(q, k, v, gate):
    q, k, v, gate = (x.astype(np.float64) for x in (q, k, v, gate))
    out, state = np.empty_like(v), 0
    for t in range(q.shape[1]):
        state = np.exp(gate[:, t, :, None, None]) * state + k[:, t, :, :, None] * v[:, t, :, None, :]
        out[:, t] = np.einsum("bhk,bhkv->bhv", q[:, t], state)
    return out, state


def main():
    batch, heads, length, dim = 2, 2, 150, 64
    rng = np.random.default_rng(0)
    q, k, v = rng.normal(0, 0.25, (3, batch, length, heads, dim)).astype(np.float16)
    gate = rng.uniform(-0.05, 0, (batch, length, heads)).astype(np.float32)

    results = linear_attention(batch, heads, length, dim)(q, k, v, gate)
    for result, expected in zip(results, reference(q, k, v, gate), strict=True):
        np.testing.assert_allclose(result, expected, rtol=1e-3, atol=1e-3)
    print(f"The chunked scan over {length} tokens matches the token-by-token recurrence.")


if __name__ == "__main__":
    main()
