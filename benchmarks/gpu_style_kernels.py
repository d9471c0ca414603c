"""Quantised, thread-level, strided and atomic kernels, as a GPU programmer writes them."""

import tilewright as tw
import tilewright.language as T

GROUP = 128


@tw.jit
def int4_gemm(X, W, S, bm, as_bytes, bn=32):
    M, N, K = T.const("M, N, K")
    X: T.Tensor((M, K), T.float32)
    W: T.Tensor((N, K // 2), T.uint8) if as_bytes else T.Tensor((N, K), T.uint4)
    S: T.Tensor((N, K // GROUP), T.float32)
    Y = T.empty((M, N), T.float32)
    with T.Kernel(T.ceildiv(N, bn), T.ceildiv(M, bm)) as (bx, by):
        x, w = T.alloc_shared((bm, GROUP), T.float32), T.alloc_shared((bn, GROUP), T.float32)
        packed = T.alloc_shared((bn, GROUP // 2), T.uint8)
        acc = T.alloc_fragment((bm, bn), T.float32)
        T.clear(acc)
        for k in T.Pipelined(K // GROUP, num_stages=2):
            T.copy(X[by * bm, k * GROUP], x)
            if as_bytes:
                T.copy(W[bx * bn, k * GROUP // 2], packed)
            for i, j in T.Parallel(bn, GROUP):
                code = (packed[i, j // 2] >> (j % 2 * 4)) & 15 if as_bytes else W[bx * bn + i, k * GROUP + j]
                w[i, j] = (T.int32(code) - 8) * S[bx * bn + i, k]
            T.gemm(x, w, acc, transpose_B=True)
        T.copy(acc, Y[by * bm, bx * bn])
    return Y


@tw.jit
def int8_gemm(X, W, S, bm, bn=32, bk=256):
    M, N, K = T.const("M, N, K")
    X: T.Tensor((M, K), T.float32)
    W: T.Tensor((N, K), T.int8)
    S: T.Tensor((N,), T.float32)
    Y = T.empty((M, N), T.float32)
    with T.Kernel(T.ceildiv(N, bn), T.ceildiv(M, bm)) as (bx, by):
        x, w = T.alloc_shared((bm, bk), T.float32), T.alloc_shared((bn, bk), T.float32)
        acc = T.alloc_fragment((bm, bn), T.float32)
        T.clear(acc)
        for k in T.Pipelined(T.ceildiv(K, bk), num_stages=2):
            T.copy(X[by * bm, k * bk], x)
            T.copy(W[bx * bn, k * bk], w)
            T.gemm(x, w, acc, transpose_B=True)
        for i, j in T.Parallel(bm, bn):
            Y[by * bm + i, bx * bn + j] = acc[i, j] * S[bx * bn + j]
    return Y


@tw.jit
def int8_reducer_gemv(X, W, S, bn=4, bk=256):
    N, K = T.const("N, K")
    X: T.Tensor((1, K), T.float32)
    W: T.Tensor((N, K), T.int8)
    S: T.Tensor((N,), T.float32)
    Y = T.empty((1, N), T.float32)
    with T.Kernel(T.ceildiv(N, bn)) as bx:
        total = T.alloc_reducer(bn, T.float32, replication="all")
        T.clear(total)
        for k in T.serial(T.ceildiv(K, bk)):
            for i, j in T.Parallel(bn, bk):
                total[i] += T.float32(W[bx * bn + i, k * bk + j]) * X[0, k * bk + j]
        T.finalize_reducer(total)
        for i in T.Parallel(bn):
            Y[0, bx * bn + i] = total[i] * S[bx * bn + i]
    return Y


@tw.jit
def dp4a_gemv(X, W, rows=4):
    N, K = T.const("N, K")
    X: T.Tensor((1, K), T.int8)
    W: T.Tensor((N, K), T.int8)
    Y = T.empty((1, N), T.int32)
    with T.Kernel(T.ceildiv(N, rows), threads=(32, rows)) as bx:
        lane, row = T.get_thread_binding(0), bx * rows + T.get_thread_binding(1)
        partial = T.alloc_local(1, T.int32)
        partial[0] = 0
        for step in T.serial(T.ceildiv(K, 128)):
            k = (step * 32 + lane) * 4
            T.dp4a(X[0, k], W[row, k], partial[0])
        total = T.warp_reduce_sum(partial[0])
        if lane == 0:
            Y[0, row] = total
    return Y


@tw.jit
def row_sums(X, style):
    M, N = T.const("M, N")
    X: T.Tensor((M, N), T.float32)
    Y = T.empty((M,), T.float32)
    with T.Kernel(M, threads=256) as row:
        t = T.get_thread_binding()
        sums, total = T.alloc_shared(256, T.float32), T.alloc_var(T.float32, init=0)
        if style == "four at a time":
            for k in T.serial(N // 1024):
                for v in T.vectorized(4):
                    total += X[row, (k * 256 + t) * 4 + v]
        else:
            for j in T.serial(t, N, 256):
                total += X[row, j]
        if style == "a shared tree":
            sums[t] = total
            T.sync_threads()
            for step in (128, 64, 32, 16, 8, 4, 2, 1):
                if t < step:
                    sums[t] += sums[t + step]
                T.sync_threads()
        else:
            for step in (16, 8, 4, 2, 1):
                total += T.shfl_down(total, step)
            if t % 32 == 0:
                sums[t // 32] = total
            T.sync_threads()
        if t == 0:
            Y[row] = sums[0] if style == "a shared tree" else sum(sums[warp] for warp in range(8))
    return Y


@tw.jit
def index_add(Out, Index, Rows):
    n, (V, D) = T.dynamic("n"), T.const("V, D")
    Out: T.Tensor((V, D), T.float32)
    Index: T.Tensor((n,), T.int64)
    Rows: T.Tensor((n, D), T.float32)
    with T.Kernel(n) as row:
        for d in T.Parallel(D):
            T.atomic_add(Out[Index[row], d], Rows[row, d])


@tw.jit
def histogram(Out, X, block, is_shared=False):
    n, bins = T.dynamic("n"), T.const("bins")
    Out: T.Tensor((bins,), T.int32)
    X: T.Tensor((n,), T.int32)
    with T.Kernel(T.ceildiv(n, block)) as bx:
        counts = T.alloc_shared(bins, T.int32)
        T.clear(counts)
        for i in T.Parallel(block):
            if bx * block + i < n:
                T.atomic_add((counts if is_shared else Out)[X[bx * block + i]], 1)
        if is_shared:
            for i in T.Parallel(bins):
                T.atomic_add(Out[i], counts[i])


@tw.jit
def complex_multiply(A, B, C, block=1024):
    n = T.dynamic("n")
    A: T.Tensor((n, 2), T.float32)
    B: T.Tensor((n, 2), T.float32)
    C: T.Tensor((n, 2), T.float32)
    with T.Kernel(T.ceildiv(n, block)) as bx:
        for i in T.Parallel(block):
            at = bx * block + i
            C[at, 0] = A[at, 0] * B[at, 0] - A[at, 1] * B[at, 1]
            C[at, 1] = A[at, 0] * B[at, 1] + A[at, 1] * B[at, 0]


@tw.jit
def strided_stencil(X, W, rows=8):
    """A depthwise 3×3 convolution at stride 2, with the channels first and a border of zeros."""
    C, H, L = T.const("C, H, L")
    X: T.Tensor((C, H, L), T.float32)
    W: T.Tensor((C, 3, 3), T.float32)
    Y = T.empty((C, H // 2, L // 2), T.float32)
    with T.Kernel(T.ceildiv(H // 2, rows), C) as (by, c):
        for i, x in T.Parallel(rows, L // 2):
            y = by * rows + i
            Y[c, y, x] = sum(X[c, 2 * y + r - 1, 2 * x + s - 1] * W[c, r, s] for r in range(3) for s in range(3))
    return Y


@tw.jit
def top_k(X, k):
    M, N = T.const("M, N")
    X: T.Tensor((M, N), T.float32)
    Values, Indices = T.empty((M, k), T.float32), T.empty((M, k), T.int32)
    with T.Kernel(M) as row:
        x, values, indices = T.alloc_shared(N, T.float32), T.alloc_shared(k, T.float32), T.alloc_shared(k, T.int32)
        T.copy(X[row, 0], x)
        T.topk(x, values, indices)
        T.copy(values, Values[row, 0])
        T.copy(indices, Indices[row, 0])
    return Values, Indices
