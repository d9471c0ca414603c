"""A matrix product with a small output and a long inner axis, which is split among blocks that add with atomics."""

import numpy as np

import tilewright as tw
import tilewright.language as T


@tw.jit
def split_k_matmul(A, B, C, splits=4, block_M=64, block_N=64, block_K=32):
    """Add A @ B to C."""
    M, N, K = T.const("M, N, K")
    A: T.Tensor((M, K), T.float16)
    B: T.Tensor((K, N), T.float16)
    C: T.Tensor((M, N), T.float32)

    steps = T.ceildiv(K, splits * block_K)
    with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), splits, threads=128) as (bx, by, split):
        a = T.alloc_shared((block_M, block_K), T.float16)
        b = T.alloc_shared((block_K, block_N), T.float16)
        acc = T.alloc_fragment((block_M, block_N), T.float32)

        T.clear(acc)
        for step in T.Pipelined(steps, num_stages=3):
            k = (split * steps + step) * block_K
            T.copy(A[by * block_M, k], a)
            T.copy(B[k, bx * block_N], b)
            T.gemm(a, b, acc)

        # An atomic outside the tensor is dropped, like a store.
        for i, j in T.Parallel(block_M, block_N):
            T.atomic_add(C[by * block_M + i, bx * block_N + j], acc[i, j])


def main():
    M, N, K = 100, 72, 2000
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((M, K)).astype(np.float16), rng.standard_normal((K, N)).astype(np.float16)
    c = np.zeros((M, N), np.float32)
    split_k_matmul(a, b, c)
    np.testing.assert_allclose(c, a.astype(np.float64) @ b.astype(np.float64), rtol=1e-5, atol=2e-4)
    print(f"The {M}×{N}×{K} product, split along K, matches NumPy's.")


if __name__ == "__main__":
    main()
