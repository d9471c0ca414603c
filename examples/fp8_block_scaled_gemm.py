"""A float8 matrix product with one scale for each 1×128 strip of A and each 128×128 block of B."""

import ml_dtypes
import numpy as np

import tilewright as tw
import tilewright.language as T

GROUP = 128


@tw.jit
def block_scaled_matmul(A, B, ScaleA, ScaleB, block_M=64):
    M, N, K = T.const("M, N, K")
    A: T.Tensor((M, K), T.float8_e4m3fn)
    B: T.Tensor((N, K), T.float8_e4m3fn)
    ScaleA: T.Tensor((M, T.ceildiv(K, GROUP)), T.float32)
    ScaleB: T.Tensor((T.ceildiv(N, GROUP), T.ceildiv(K, GROUP)), T.float32)
    C = T.empty((M, N), T.float32)

    with T.Kernel(T.ceildiv(N, GROUP), T.ceildiv(M, block_M), threads=128) as (bx, by):
        a = T.alloc_shared((block_M, GROUP), T.float8_e4m3fn)
        b = T.alloc_shared((GROUP, GROUP), T.float8_e4m3fn)
        scale = T.alloc_shared(block_M, T.float32)
        product = T.alloc_fragment((block_M, GROUP), T.float32)
        acc = T.alloc_fragment((block_M, GROUP), T.float32)

        T.use_swizzle(panel_size=8)
        T.clear(acc)
        for k in T.Pipelined(T.ceildiv(K, GROUP), num_stages=4):
            T.copy(A[by * block_M, k * GROUP], a)
            T.copy(B[bx * GROUP, k * GROUP], b)
            for i in T.Parallel(block_M):
                scale[i] = ScaleA[by * block_M + i, k] * ScaleB[bx, k]
            # The scales change with k, so each step's product is scaled before it joins the sum.
            T.gemm(a, b, product, transpose_B=True, clear_accum=True)
            for i, j in T.Parallel(block_M, GROUP):
                acc[i, j] += product[i, j] * scale[i]
        T.copy(acc, C[by * block_M, bx * GROUP])

    return C


def random_operand(rng, rows, columns, rows_per_scale):
    """Values in float8, their scales, and the matrix that they stand for."""
    values = rng.uniform(-448, 448, (rows, columns)).astype(ml_dtypes.float8_e4m3fn)
    scales = rng.uniform(1e-3, 4e-3, (tw.cdiv(rows, rows_per_scale), tw.cdiv(columns, GROUP))).astype(np.float32)
    spread = scales.repeat(rows_per_scale, axis=0).repeat(GROUP, axis=1)[:rows, :columns]
    return values, scales, values.astype(np.float64) * spread


def main():
    M, N, K = 100, 200, 448
    rng = np.random.default_rng(0)
    a, scale_a, exact_a = random_operand(rng, M, K, 1)
    b, scale_b, exact_b = random_operand(rng, N, K, GROUP)
    np.testing.assert_allclose(block_scaled_matmul(a, b, scale_a, scale_b), exact_a @ exact_b.T, rtol=1e-5, atol=2e-5)
    print(f"The {M}×{N}×{K} block-scaled float8 product matches NumPy's.")


if __name__ == "__main__":
    main()
