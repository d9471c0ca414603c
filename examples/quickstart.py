"""A matrix product with a ReLU, written in tiles as for a GPU, and run on whatever holds its inputs."""

import numpy as np

import tilewright as tw
import tilewright.language as T


@tw.jit(out_idx=-1)  # The last parameter, C, is allocated by the call and returned.
def matmul_relu(M, N, K, block_M=128, block_N=128, block_K=32, dtype=T.float16, threads=128):
    @T.prim_func
    def kernel(A: T.Tensor((M, K), dtype), B: T.Tensor((K, N), dtype), C: T.Tensor((M, N), dtype)):
        # One block for each tile of C.
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (bx, by):
            a_tile = T.alloc_shared((block_M, block_K), dtype)
            b_tile = T.alloc_shared((block_K, block_N), dtype)
            acc = T.alloc_fragment((block_M, block_N), T.float32)

            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=3):
                # Each copy starts at the element named and fills its tile, with zeros past the matrix's edge.
                T.copy(A[by * block_M, k * block_K], a_tile)
                T.copy(B[k * block_K, bx * block_N], b_tile)
                T.gemm(a_tile, b_tile, acc)

            for i, j in T.Parallel(block_M, block_N):
                acc[i, j] = T.max(acc[i, j], 0)
            T.copy(acc, C[by * block_M, bx * block_N])

    return kernel


def main():
    # 1. Make the kernel for these sizes. It names no target: the tensors at the call decide.
    size = 1024
    kernel = matmul_relu(size, size, size)

    # 2. Call it, which compiles it the first time. PyTorch tensors would do as well, with no copy.
    a, b = np.random.default_rng(0).standard_normal((2, size, size)).astype(np.float16)
    c = kernel(a, b)

    # 3. Check every element against NumPy in float32.
    a32, b32 = a.astype(np.float32), b.astype(np.float32)
    np.testing.assert_allclose(c, np.maximum(a32 @ b32, 0), rtol=1e-3, atol=1e-3)
    print("The result matches NumPy's.\n")

    # 4. Look at the start of the generated assembly.
    print(*kernel.get_kernel_source().splitlines()[:12], "\t...\n", sep="\n")

    # 5. Time it. NumPy has no fast float16 product, so it is given the same values in float32.
    profiler = kernel.get_profiler(tensor_supply_type=tw.TensorSupplyType.Normal)
    timing = {"warmup": 300, "rep": 500, "return_mode": "median"}  # Long enough for the other's idle threads to sleep.
    ours = profiler.do_bench(**timing)
    numpys = profiler.do_bench(lambda a, b: np.maximum(a @ b, 0), input_tensors=[a32, b32], **timing)
    for name, milliseconds in (("Tilewright, float16", ours), ("NumPy, float32", numpys)):
        print(f"{name:20} {milliseconds:6.2f} ms  {2 * size**3 / milliseconds / 1e6:5.0f} GFLOP/s")


if __name__ == "__main__":
    main()
