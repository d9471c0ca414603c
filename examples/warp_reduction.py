"""RMS normalisation written thread by thread, with the sum of squares reduced by warp shuffles."""

import numpy as np

import tilewright as tw
import tilewright.language as T

WARP = 32


@T.macro
def warp_sum(value: T.Ref):
    """Leave the warp's total in every lane."""
    for step in T.unroll(5):
        value += T.shfl_xor(value, 1 << step)


@tw.jit
def rms_norm(X, Weight, epsilon: T.float32, threads=128):
    M, N = T.const("M, N")
    X: T.Tensor((M, N), T.float32)
    Weight: T.Tensor((N,), T.float32)
    Y = T.empty((M, N), T.float32)

    warps = threads // WARP
    with T.Kernel(M, threads=threads) as row:
        thread = T.get_thread_binding()
        lane, warp = thread % WARP, thread // WARP
        warp_totals = T.alloc_shared(warps, T.float32)
        total = T.alloc_var(T.float32, init=0)

        for j in T.serial(thread, N, threads):
            total += X[row, j] * X[row, j]
        warp_sum(total)
        if lane == 0:
            warp_totals[warp] = total
        T.sync_threads()

        # Every warp adds up the warps' totals, which saves a second barrier.
        total = warp_totals[lane] if lane < warps else 0.0
        warp_sum(total)

        factor = T.rsqrt(total / N + epsilon)
        for j in T.serial(thread, N, threads):
            Y[row, j] = X[row, j] * factor * Weight[j]

    return Y


def main():
    M, N, epsilon = 12, 1000, 1e-5
    rng = np.random.default_rng(0)
    x, weight = rng.standard_normal((M, N), np.float32), rng.standard_normal(N, np.float32)
    expected = x / np.sqrt(np.mean(x.astype(np.float64) ** 2, axis=1, keepdims=True) + epsilon) * weight
    np.testing.assert_allclose(rms_norm(x, weight, epsilon), expected, rtol=2e-6)
    print(f"RMS normalisation of {M} rows of {N} matches NumPy's.")


if __name__ == "__main__":
    main()
