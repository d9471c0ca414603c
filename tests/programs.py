"""Kernels that several test files use."""

import tilewright.language as T


def add(n, dtype="float32", block=64):
    vector = T.Tensor((n,), dtype)

    @T.prim_func
    def add(A: vector, B: vector, C: vector):
        with T.Kernel(T.ceildiv(n, block)) as b:
            for i in T.Parallel(block):
                C[b * block + i] = A[b * block + i] + B[b * block + i]

    return add


def matmul(m, n, k, tile=(32, 32, 16), dtype="float32", accumulator="float32", flip_a=False, flip_b=False, stages=3):
    rows, columns, depth = tile

    @T.prim_func
    def matmul(
        A: T.Tensor((k, m) if flip_a else (m, k), dtype),
        B: T.Tensor((n, k) if flip_b else (k, n), dtype),
        C: T.Tensor((m, n), accumulator),
    ):
        with T.Kernel(T.ceildiv(n, columns), T.ceildiv(m, rows), threads=384) as (bx, by):
            a = T.alloc_shared((depth, rows) if flip_a else (rows, depth), dtype)
            b = T.alloc_shared((columns, depth) if flip_b else (depth, columns), dtype)
            acc = T.alloc_fragment((rows, columns), accumulator)
            T.clear(acc)
            for step in T.Pipelined(T.ceildiv(k, depth), num_stages=stages):
                row, column, inner = by * rows, bx * columns, step * depth
                T.copy(A[inner, row] if flip_a else A[row, inner], a)
                T.copy(B[column, inner] if flip_b else B[inner, column], b)
                T.gemm(a, b, acc, flip_a, flip_b)
            T.copy(acc, C[by * rows, bx * columns])

    return matmul


def attention(heads, length, dim, block=16, causal=True, dtype="float32"):
    tensor = T.Tensor((heads, length, dim), dtype)

    @T.prim_func
    def attention(Q: tensor, K: tensor, V: tensor, Out: tensor):
        with T.Kernel(T.ceildiv(length, block), heads) as (bx, head):
            q, k, v = (T.alloc_shared((block, dim), dtype) for _ in range(3))
            scores, weights = T.alloc_fragment((block, block), "float32"), T.alloc_fragment((block, block), dtype)
            acc = T.alloc_fragment((block, dim), "float32")
            peak, old_peak, total, row_total = (T.alloc_fragment(block, "float32") for _ in range(4))
            T.copy(Q[head, bx * block : (bx + 1) * block, :], q)
            T.clear(acc)
            T.clear(total)
            T.fill(peak, -T.infinity("float32"))
            for step in T.Pipelined(bx + 1 if causal else T.ceildiv(length, block), num_stages=2):
                T.copy(K[head, step * block : (step + 1) * block, :], k)
                for i, j in T.Parallel(block, block):
                    limit = bx * block + i if causal else length - 1
                    scores[i, j] = T.if_then_else(step * block + j <= limit, 0, -T.infinity("float32"))
                T.gemm(q, k, scores, transpose_B=True)
                T.copy(peak, old_peak)
                T.reduce_max(scores, peak, dim=1, clear=False)
                for i, j in T.Parallel(block, block):
                    scores[i, j] = T.exp2((scores[i, j] - peak[i]) * 1.4426950408889634)
                T.reduce_sum(scores, row_total, dim=1)
                for i in T.Parallel(block):
                    old_peak[i] = T.exp(old_peak[i] - peak[i])
                    total[i] = total[i] * old_peak[i] + row_total[i]
                for i, j in T.Parallel(block, dim):
                    acc[i, j] *= old_peak[i]
                T.copy(scores, weights)
                T.copy(V[head, step * block : (step + 1) * block, :], v)
                T.gemm(weights, v, acc)
            for i, j in T.Parallel(block, dim):
                acc[i, j] /= total[i]
            T.copy(acc, Out[head, bx * block : (bx + 1) * block, :])

    return attention
