"""A matrix-vector product with 4-bit weights, which each thread unpacks and scales in its own registers."""

import numpy as np

import tilewright as tw
import tilewright.language as T


def unpack(byte, position):
    """The low or high half of a byte, less its offset of 8."""
    return ((byte >> (position * 4)) & 15).astype(T.int32) - 8


@tw.jit(out_idx=-1)
def int4_gemv(N, K, group_size, rows=4):
    lanes, width = 32, 8  # A warp shares a row, and each lane takes 8 weights at a time.
    assert K % group_size == 0 and group_size % width == 0

    @T.prim_func
    def kernel(
        X: T.Tensor((K,), T.float16),
        W: T.Tensor((N, K // 2), T.uint8),
        Scales: T.Tensor((N, K // group_size), T.float16),
        Y: T.Tensor((N,), T.float16),
    ):
        with T.Kernel(T.ceildiv(N, rows), threads=(lanes, rows)) as bx:
            lane = T.get_thread_binding(0)
            row = bx * rows + T.get_thread_binding(1)
            x = T.alloc_local(width, T.float16)
            packed = T.alloc_local(width // 2, T.uint8)
            partial = T.alloc_var(T.float32, init=0)

            for step in T.serial(T.ceildiv(K, lanes * width)):
                k = (step * lanes + lane) * width
                for i in T.vectorized(width):
                    x[i] = X[k + i]
                for i in T.vectorized(width // 2):
                    packed[i] = W[row, k // 2 + i]
                scale = T.float32(Scales[row, k // group_size])
                for i in T.unroll(width):
                    partial += unpack(packed[i // 2], i % 2) * scale * x[i]

            total = T.warp_reduce_sum(partial)
            if lane == 0:
                Y[row] = total

    return kernel


def main():
    N, K, group_size = 50, 640, 128
    rng = np.random.default_rng(0)
    x = rng.standard_normal(K).astype(np.float16)
    codes = rng.integers(0, 16, (N, K), dtype=np.uint8)
    scales = rng.uniform(0.01, 0.1, (N, K // group_size)).astype(np.float16)

    y = int4_gemv(N, K, group_size)(x, codes[:, 0::2] | codes[:, 1::2] << 4, scales)
    weights = (codes.astype(np.float64) - 8) * scales.repeat(group_size, axis=1)
    np.testing.assert_allclose(y, weights @ x, rtol=2**-11, atol=1e-5)
    print(f"The product with a {N}×{K} matrix of 4-bit weights matches NumPy's.")


if __name__ == "__main__":
    main()
