"""Kernels with the tiles that their authors choose for a GPU with 227 KiB of shared memory.

Each function gives a program, its inputs and the expected outputs. `steps` is the length of the main loop.
"""

import numpy as np
from helpers import noise, whole
from specialized import ring_gemm

import tilewright.language as T

HALF, WIDE = "float16", "float32"


def _softmax(scores):
    weights = np.exp2(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def _small(shape, seed):
    return (noise(shape, seed=seed) / 3).astype(HALF)


def gemm(tile=(256, 128, 128), threads=256, stages=3, epilogue=None, steps=2):
    """The result may go out through a shared tile of the type `epilogue`."""
    (m, n, depth), k = tile, steps * tile[2] - 8

    @T.prim_func
    def gemm(A: T.Tensor((m, k), HALF), B: T.Tensor((k, n), HALF), C: T.Tensor((m, n), epilogue or WIDE)):
        with T.Kernel(1, threads=threads):
            a, b = T.alloc_shared((m, depth), HALF), T.alloc_shared((depth, n), HALF)
            acc, out = T.alloc_fragment((m, n), WIDE), T.alloc_shared((m, n), epilogue or WIDE)
            T.clear(acc)
            for step in T.Pipelined(steps, num_stages=stages):
                T.copy(A[0, step * depth], a)
                T.copy(B[step * depth, 0], b)
                T.gemm(a, b, acc)
            if epilogue:
                T.copy(acc, out)
            T.copy(out if epilogue else acc, C)

    a, b = whole((m, k), HALF), whole((k, n), HALF, 1)
    return gemm, [a, b], [(a.astype(WIDE) @ b.astype(WIDE)).astype(epilogue or WIDE)]


@T.macro
def _update_softmax(scores, acc, peak, total):
    (rows, keys), dim = scores.shape, acc.shape[1]
    old, added = T.alloc_fragment(rows, WIDE), T.alloc_fragment(rows, WIDE)
    T.copy(peak, old)
    T.reduce_max(scores, peak, dim=1, clear=False)
    for i, j in T.Parallel(rows, keys):
        scores[i, j] = T.exp2(scores[i, j] - peak[i])
    T.reduce_sum(scores, added, dim=1)
    for i in T.Parallel(rows):
        old[i] = T.exp2(old[i] - peak[i])
        total[i] = total[i] * old[i] + added[i]
    for i, j in T.Parallel(rows, dim):
        acc[i, j] *= old[i]


def attention(dim=128, tile=(128, 128), threads=256, steps=2):
    rows, keys = tile
    queries, values = T.Tensor((rows, dim), HALF), T.Tensor((steps * keys, dim), HALF)

    @T.prim_func
    def attention(Q: queries, K: values, V: values, Out: queries):
        with T.Kernel(1, threads=threads):
            q, k, v, out = (T.alloc_shared((size, dim), HALF) for size in (rows, keys, keys, rows))
            scores, weights = T.alloc_fragment(tile, WIDE), T.alloc_fragment(tile, HALF)
            acc, peak, total = (T.alloc_fragment(shape, WIDE) for shape in ((rows, dim), rows, rows))
            T.copy(Q, q)
            T.clear(acc)
            T.clear(total)
            T.fill(peak, -T.infinity(WIDE))
            for step in T.Pipelined(steps, num_stages=2):
                T.copy(K[step * keys, 0], k)
                T.gemm(q, k, scores, transpose_B=True, clear_accum=True)
                _update_softmax(scores, acc, peak, total)
                T.copy(scores, weights)
                T.copy(V[step * keys, 0], v)
                T.gemm(weights, v, acc)
            for i, j in T.Parallel(rows, dim):
                acc[i, j] /= total[i]
            T.copy(acc, out)
            T.copy(out, Out)

    q, k, v = _small((rows, dim), 0), _small((steps * keys, dim), 1), _small((steps * keys, dim), 2)
    return attention, [q, k, v], [_softmax(q.astype(WIDE) @ k.astype(WIDE).T) @ v.astype(WIDE)]


def latent_decode(heads=64, keys=64, dim=512, rotary=64, steps=2):
    """Multi-head latent attention: one tile holds both keys and values. The result reuses the queries' tile."""
    shapes = [(heads, dim), (heads, rotary), (steps * keys, dim), (steps * keys, rotary)]
    kinds = [T.Tensor(shape, HALF) for shape in shapes]

    @T.prim_func
    def latent_decode(Q: kinds[0], QRotary: kinds[1], KV: kinds[2], KRotary: kinds[3], Out: kinds[0]):
        with T.Kernel(1, threads=256):
            q, q_rotary = T.alloc_shared((heads, dim), HALF), T.alloc_shared((heads, rotary), HALF)
            kv, k_rotary = T.alloc_shared((keys, dim), HALF), T.alloc_shared((keys, rotary), HALF)
            scores, weights = T.alloc_fragment((heads, keys), WIDE), T.alloc_shared((heads, keys), HALF)
            acc, peak, total = (T.alloc_fragment(shape, WIDE) for shape in ((heads, dim), heads, heads))
            T.copy(Q, q)
            T.copy(QRotary, q_rotary)
            T.clear(acc)
            T.clear(total)
            T.fill(peak, -T.infinity(WIDE))
            for step in T.Pipelined(steps, num_stages=2):
                T.copy(KV[step * keys, 0], kv)
                T.copy(KRotary[step * keys, 0], k_rotary)
                T.gemm(q, kv, scores, transpose_B=True, clear_accum=True)
                T.gemm(q_rotary, k_rotary, scores, transpose_B=True)
                _update_softmax(scores, acc, peak, total)
                T.copy(scores, weights)
                T.gemm(weights, kv, acc)
            for i, j in T.Parallel(heads, dim):
                acc[i, j] /= total[i]
            T.copy(acc, q)
            T.copy(q, Out)

    inputs = [_small(shape, seed) for seed, shape in enumerate(shapes)]
    q, q_rotary, kv, k_rotary = (x.astype(WIDE) for x in inputs)
    return latent_decode, inputs, [_softmax(q @ kv.T + q_rotary @ k_rotary.T) @ kv]


def attention_backward(dim=128, keys=128, rows=64, steps=2):
    """The five GEMMs for one block of keys, with weights that are not normalised."""
    by_key, by_query = (keys, dim), (steps * rows, dim)

    @T.prim_func
    def attention_backward(
        Q: T.Tensor(by_query, HALF),
        K: T.Tensor(by_key, HALF),
        V: T.Tensor(by_key, HALF),
        DOut: T.Tensor(by_query, HALF),
        DQ: T.Tensor(by_query, WIDE),
        DK: T.Tensor(by_key, HALF),
        DV: T.Tensor(by_key, HALF),
    ):
        with T.Kernel(1, threads=256):
            k, v, dk_out, dv_out = (T.alloc_shared(by_key, HALF) for _ in range(4))
            q, d_out = T.alloc_shared((rows, dim), HALF), T.alloc_shared((rows, dim), HALF)
            p, ds = (T.alloc_fragment((keys, rows), WIDE) for _ in range(2))
            p_half, ds_half = (T.alloc_fragment((keys, rows), HALF) for _ in range(2))
            dk, dv, dq = (T.alloc_fragment((size, dim), WIDE) for size in (keys, keys, rows))
            ds_shared = T.alloc_shared((keys, rows), HALF)
            T.copy(K, k)
            T.copy(V, v)
            T.clear(dk)
            T.clear(dv)
            for step in T.Pipelined(steps, num_stages=2):
                T.copy(Q[step * rows, 0], q)
                T.gemm(k, q, p, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(keys, rows):
                    p[i, j] = T.exp2(p[i, j] - 6)
                T.copy(DOut[step * rows, 0], d_out)
                T.gemm(v, d_out, ds, transpose_B=True, clear_accum=True)
                T.copy(p, p_half)
                T.gemm(p_half, d_out, dv)
                for i, j in T.Parallel(keys, rows):
                    ds_half[i, j] = p[i, j] * ds[i, j]
                T.gemm(ds_half, q, dk)
                T.copy(ds_half, ds_shared)
                T.gemm(ds_shared, k, dq, transpose_A=True, clear_accum=True)
                T.atomic_add(DQ[step * rows : (step + 1) * rows, :], dq)
            T.copy(dk, dk_out)
            T.copy(dv, dv_out)
            T.copy(dk_out, DK)
            T.copy(dv_out, DV)

    inputs = [_small(shape, seed) for seed, shape in enumerate((by_query, by_key, by_key, by_query))]
    q, k, v, d_out = (x.astype(WIDE) for x in inputs)
    p = np.exp2(k @ q.T - 6)
    ds = p * (v @ d_out.T)
    return attention_backward, inputs, [ds.T @ k, ds @ q, p @ d_out]


def linear_attention(chunk=64, key_dim=256, dim=128, steps=2):
    """The state is an operand by way of shared memory. The queries are scaled as they are loaded."""
    keys, values = T.Tensor((steps * chunk, key_dim), HALF), T.Tensor((steps * chunk, dim), HALF)

    @T.prim_func
    def linear_attention(Q: keys, K: keys, V: values, Out: values):
        with T.Kernel(1, threads=256):
            q, k, v = (T.alloc_shared((chunk, size), HALF) for size in (key_dim, key_dim, dim))
            state, state_shared = T.alloc_fragment((key_dim, dim), WIDE), T.alloc_shared((key_dim, dim), HALF)
            scores, masked = T.alloc_fragment((chunk, chunk), WIDE), T.alloc_shared((chunk, chunk), HALF)
            out = T.alloc_fragment((chunk, dim), WIDE)
            T.clear(state)
            for step in T.Pipelined(steps, num_stages=2):
                for i, j in T.Parallel(chunk, key_dim):
                    q[i, j] = Q[step * chunk + i, j] / 16
                T.copy(K[step * chunk, 0], k)
                T.copy(V[step * chunk, 0], v)
                T.gemm(q, k, scores, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(chunk, chunk):
                    masked[i, j] = T.if_then_else(j <= i, scores[i, j], 0)
                T.gemm(masked, v, out, clear_accum=True)
                T.copy(state, state_shared)
                T.gemm(k, v, state, transpose_A=True)
                T.gemm(q, state_shared, out)
                T.copy(out, Out[step * chunk, 0])

    inputs = [_small((steps * chunk, size), seed) for seed, size in enumerate((key_dim, key_dim, dim))]
    q, k, v = (x.astype(WIDE) for x in inputs)
    return linear_attention, inputs, [np.tril(q @ k.T / 16) @ v]


def ring(stages=7, steps=9):
    """A producer and two consumers, with 224 KiB of slots."""
    a, b = whole((128, 64 * steps), HALF), whole((64 * steps, 128), HALF, 1)
    return ring_gemm(128, 128, 64 * steps, (128, 128, 64), stages, 2), [a, b], [a.astype(WIDE) @ b.astype(WIDE)]
