"""Stream-K: a matrix product in which every block gets an equal run of all the tiles' steps along K.

A tile that several blocks share has a lock, which counts the steps that are already in its partial sum. The blocks
take it from the last to the first, so the result is the same in every run.
"""

import numpy as np

import tilewright as tw
import tilewright.language as T


def stream_k_matmul(M, N, K, workers, block_M=64, block_N=64, block_K=32):
    """Blocks wait for later ones, so on a GPU all must fit at once: one for each multiprocessor always does."""
    across, steps = T.ceildiv(N, block_N), T.ceildiv(K, block_K)
    tiles = T.ceildiv(M, block_M) * across
    share = T.ceildiv(tiles * steps, workers)

    @T.prim_func
    def kernel(
        A: T.Tensor((M, K), T.float16),
        B: T.Tensor((K, N), T.float16),
        Locks: T.Tensor((tiles,), T.int32),
        C: T.Tensor((M, N), T.float32),
    ):
        with T.Kernel(workers, threads=128) as worker:
            a = T.alloc_shared((block_M, block_K), T.float16)
            b = T.alloc_shared((block_K, block_N), T.float16)
            acc = T.alloc_fragment((block_M, block_N), T.float32)
            start, stop = worker * share, T.min((worker + 1) * share, tiles * steps)

            for tile in T.serial(start // steps, T.ceildiv(stop, steps)):
                row, column = tile // across * block_M, tile % across * block_N
                first, last = T.max(start - tile * steps, 0), T.min(stop - tile * steps, steps)
                T.clear(acc)
                for k in T.Pipelined(first, last, num_stages=3):
                    T.copy(A[row, k * block_K], a)
                    T.copy(B[k * block_K, column], b)
                    T.gemm(a, b, acc)

                if last < steps:
                    if T.get_thread_binding() == 0:
                        while T.atomic_load(Locks[tile], memory_order="acquire") != steps - last:
                            pass
                    T.sync_threads()
                    for i, j in T.Parallel(block_M, block_N):
                        acc[i, j] += C[row + i, column + j]
                T.copy(acc, C[row, column])
                T.sync_threads()
                if T.get_thread_binding() == 0:
                    # The block that finishes a tile leaves its lock at zero for the next call.
                    T.atomic_store(Locks[tile], (steps - first) % steps, memory_order="release")

    return kernel, tiles


def main():
    M, N, K, workers = 100, 150, 330, 14
    program, tiles = stream_k_matmul(M, N, K, workers)
    kernel, locks = tw.compile(program, out_idx=[3]), np.zeros(tiles, np.int32)

    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((M, K)).astype(np.float16), rng.standard_normal((K, N)).astype(np.float16)
    c = kernel(a, b, locks)
    np.testing.assert_allclose(c, a.astype(np.float64) @ b.astype(np.float64), rtol=1e-4, atol=1e-4)
    np.testing.assert_array_equal(kernel(a, b, locks), c)
    print(f"The {M}×{N}×{K} product, its {tiles} tiles shared among {workers} blocks, matches NumPy's.")


if __name__ == "__main__":
    main()
