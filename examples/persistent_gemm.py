"""A persistent matrix product: a fixed number of blocks, each of which works through many tiles of the output."""

import ml_dtypes
import numpy as np

import tilewright as tw
import tilewright.language as T


def persistent_matmul(M, N, K, workers, block_M=128, block_N=128, block_K=64, dtype=T.bfloat16):
    @T.prim_func
    def kernel(A: T.Tensor((M, K), dtype), B: T.Tensor((N, K), dtype), C: T.Tensor((M, N), dtype)):
        with T.Kernel(workers, threads=256) as worker:
            a = T.alloc_shared((block_M, block_K), dtype)
            b = T.alloc_shared((block_N, block_K), dtype)
            c = T.alloc_shared((block_M, block_N), dtype)
            acc = T.alloc_fragment((block_M, block_N), T.float32)

            for m, n in T.Persistent([T.ceildiv(M, block_M), T.ceildiv(N, block_N)], workers, worker, group_size=2):
                T.clear(acc)
                for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=3):
                    T.copy(A[m * block_M, k * block_K], a)
                    T.copy(B[n * block_N, k * block_K], b)
                    T.gemm(a, b, acc, transpose_B=True)
                # On a GPU, passing through shared memory makes the stores contiguous.
                T.copy(acc, c)
                T.copy(c, C[m * block_M, n * block_N])

    return kernel


def main():
    M, N, K, workers = 300, 400, 200, 5
    kernel = tw.compile(persistent_matmul(M, N, K, workers), out_idx=[2])

    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal((rows, K)).astype(ml_dtypes.bfloat16) for rows in (M, N))
    expected = a.astype(np.float64) @ b.astype(np.float64).T
    # Rounding to bfloat16 costs up to one part in 256.
    np.testing.assert_allclose(kernel(a, b).astype(np.float64), expected, rtol=2**-8, atol=1e-4)
    print(f"The {M}×{N}×{K} product on {workers} persistent blocks matches NumPy's.")


if __name__ == "__main__":
    main()
