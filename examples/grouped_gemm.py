"""A grouped matrix product, as in a mixture of experts: each run of rows is multiplied by its own weights."""

import numpy as np

import tilewright as tw
import tilewright.language as T


@tw.jit
def grouped_matmul(X, W, Sizes, block_M=64, block_N=64, block_K=32):
    rows = T.dynamic("rows")
    groups, N, K = T.const("groups, N, K")
    X: T.Tensor((rows, K), T.float16)
    W: T.Tensor((groups, K, N), T.float16)
    Sizes: T.Tensor((groups,), T.int32)
    Y = T.empty((rows, N), T.float16)

    # Each group may end in a partial tile, so this many tiles are enough for any sizes.
    with T.Kernel(rows // block_M + groups, T.ceildiv(N, block_N), threads=128) as (bx, by):
        x = T.alloc_shared((block_M, block_K), T.float16)
        w = T.alloc_shared((block_K, block_N), T.float16)
        acc = T.alloc_fragment((block_M, block_N), T.float32)

        # Skip whole groups until reaching the one that holds this block's tile.
        group = T.alloc_var(T.int32, init=0)
        start = T.alloc_var(T.int32, init=0)
        tile = T.alloc_var(T.int32, init=bx)
        while group < groups and tile * block_M >= Sizes[group]:
            tile -= T.ceildiv(Sizes[group], block_M)
            start += Sizes[group]
            group += 1

        if group < groups:
            first = start + tile * block_M
            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=2):
                T.copy(X[first, k * block_K], x)
                T.copy(W[group, k * block_K, by * block_N], w)
                T.gemm(x, w, acc)
            for i, j in T.Parallel(block_M, block_N):
                if first + i < start + Sizes[group]:
                    Y[first + i, by * block_N + j] = acc[i, j]

    return Y


def main():
    sizes, N, K = np.array([100, 0, 64, 3, 150], np.int32), 96, 200
    rng = np.random.default_rng(0)
    x = rng.standard_normal((sizes.sum(), K)).astype(np.float16)
    w = rng.standard_normal((len(sizes), K, N)).astype(np.float16)

    parts = np.split(x.astype(np.float64), sizes.cumsum()[:-1])
    expected = np.concatenate([part @ weights for part, weights in zip(parts, w, strict=True)])
    np.testing.assert_allclose(grouped_matmul(x, w, sizes), expected, rtol=2**-11, atol=1e-4)
    print(f"The products for groups of {sizes.tolist()} rows match NumPy's.")


if __name__ == "__main__":
    main()
