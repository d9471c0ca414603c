"""A warp-specialised GEMM: one warpgroup loads tiles into a ring by TMA, while two others multiply them."""

import numpy as np

import tilewright as tw
import tilewright.language as T


def warp_specialized_matmul(M, N, K, block_M=128, block_N=128, block_K=32, stages=3, dtype=T.float16):
    steps, rows = T.ceildiv(K, block_K), block_M // 2

    @T.macro
    def consume(half, a, b, full, free, C, top, left):
        """Multiply half of each tile of A. A slot is released a step late, so that one GEMM is always running."""
        T.inc_max_nreg(232)
        acc = T.alloc_fragment((rows, block_N), T.float32)
        T.clear(acc)
        for k in T.serial(steps):
            slot = k % stages
            T.barrier_wait(full[slot], k // stages % 2)
            T.wgmma_gemm(a[slot, half * rows : (half + 1) * rows, :], b[slot, :, :], acc)
            T.wait_wgmma(1)
            if k > 0:
                T.barrier_arrive(free[(k - 1) % stages])
        T.wait_wgmma(0)
        T.copy(acc, C[top + half * rows, left])

    @T.prim_func
    def kernel(A: T.Tensor((M, K), dtype), B: T.Tensor((K, N), dtype), C: T.Tensor((M, N), dtype)):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=384) as (bx, by):
            a = T.alloc_shared((stages, block_M, block_K), dtype)
            b = T.alloc_shared((stages, block_K, block_N), dtype)
            # A barrier's count is of the threads that arrive on it.
            full, free = T.alloc_barrier([128] * stages), T.alloc_barrier([256] * stages)
            top, left, thread = by * block_M, bx * block_N, T.get_thread_binding()

            if thread < 128:
                T.dec_max_nreg(40)
                for k in T.serial(steps):
                    slot = k % stages
                    # The first round's wait, on parity 1 of a fresh barrier, returns at once.
                    T.barrier_wait(free[slot], (k // stages + 1) % 2)
                    T.tma_copy(A[top, k * block_K], a[slot, :, :], barrier=full[slot])
                    T.tma_copy(B[k * block_K, left], b[slot, :, :], barrier=full[slot])
                    T.barrier_arrive(full[slot])
            elif thread < 256:
                consume(0, a, b, full, free, C, top, left)
            else:
                consume(1, a, b, full, free, C, top, left)

    return kernel


def main():
    M, N, K = 200, 136, 168
    kernel = tw.compile(warp_specialized_matmul(M, N, K), out_idx=[2])

    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(shape).astype(np.float16) for shape in ((M, K), (K, N)))
    np.testing.assert_allclose(kernel(a, b), a.astype(np.float64) @ b, rtol=1e-3, atol=1e-3)
    print(f"The warp-specialised {M}×{N}×{K} GEMM matches NumPy's.")


if __name__ == "__main__":
    main()
