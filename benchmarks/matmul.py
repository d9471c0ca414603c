"""The quickstart's program, and variations on it, against OpenBLAS's sgemm on the same cores.

    python benchmarks/matmul.py [words that a case's name must contain]

Both sides write into an existing array. OpenBLAS does only the float32 products, never the work after them.
"""

import sys
from pathlib import Path

from timing import in_rounds  # isort: skip

import ml_dtypes
import numpy as np
from threadpoolctl import threadpool_info

import tilewright as tw
import tilewright.language as T

sys.path.append(str(Path(__file__).parent.parent / "examples"))
from quickstart import matmul_relu

RANDOM = np.random.default_rng(0)


def matrices(dtype, *shapes):
    return [RANDOM.uniform(-1, 1, shape).astype(dtype) for shape in shapes]


def widened(arrays):
    return [array.astype(np.float32) for array in arrays]


def quickstart(m, n, k, tile=(128, 128, 32), dtype=np.float32, dynamic=False):
    sizes = T.dynamic("m n k") if dynamic else (m, n, k)
    inputs = matrices(dtype, (m, k), (k, n))
    a, b = widened(inputs)
    return matmul_relu.get_tir(*sizes, *tile, dtype), inputs, [(a, b)], np.maximum(a @ b, 0)


def transposed(n, flip_a, flip_b, dtype=np.float32):
    @T.prim_func
    def kernel(A: T.Tensor((n, n), dtype), B: T.Tensor((n, n), dtype), C: T.Tensor((n, n), dtype)):
        with T.Kernel(T.ceildiv(n, 128), T.ceildiv(n, 128)) as (bx, by):
            a_tile = T.alloc_shared((32, 128) if flip_a else (128, 32), dtype)
            b_tile = T.alloc_shared((128, 32) if flip_b else (32, 128), dtype)
            acc = T.alloc_fragment((128, 128), T.float32)
            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(n, 32), num_stages=3):
                T.copy(A[k * 32, by * 128] if flip_a else A[by * 128, k * 32], a_tile)
                T.copy(B[bx * 128, k * 32] if flip_b else B[k * 32, bx * 128], b_tile)
                T.gemm(a_tile, b_tile, acc, transpose_A=flip_a, transpose_B=flip_b)
            T.copy(acc, C[by * 128, bx * 128])

    inputs = matrices(dtype, (n, n), (n, n))
    a, b = (array.T if flip else array for array, flip in zip(widened(inputs), (flip_a, flip_b), strict=True))
    return kernel, inputs, [(a, b)], a @ b


def gated(n, dtype=np.float32):
    """silu(x @ gate) * (x @ up): two products in one loop that share an operand."""
    square = T.Tensor((n, n), dtype)

    @T.prim_func
    def kernel(X: square, Gate: square, Up: square, Y: square):
        with T.Kernel(T.ceildiv(n, 128), T.ceildiv(n, 128)) as (bx, by):
            x_tile = T.alloc_shared((128, 32), dtype)
            gate_tile, up_tile = T.alloc_shared((32, 128), dtype), T.alloc_shared((32, 128), dtype)
            gate, up = T.alloc_fragment((128, 128), T.float32), T.alloc_fragment((128, 128), T.float32)
            T.clear(gate)
            T.clear(up)
            for k in T.Pipelined(T.ceildiv(n, 32), num_stages=2):
                T.copy(X[by * 128, k * 32], x_tile)
                T.copy(Gate[k * 32, bx * 128], gate_tile)
                T.copy(Up[k * 32, bx * 128], up_tile)
                T.gemm(x_tile, gate_tile, gate)
                T.gemm(x_tile, up_tile, up)
            for i, j in T.Parallel(128, 128):
                up[i, j] *= gate[i, j] * T.sigmoid(gate[i, j])
            T.copy(up, Y[by * 128, bx * 128])

    inputs = matrices(dtype, *[(n, n)] * 3)
    x, gate, up = widened(inputs)
    return kernel, inputs, [(x, gate), (x, up)], (x @ gate) * (1 + np.tanh(x @ gate / 2)) / 2 * (x @ up)


def summed(n):
    """a @ b + c @ d: two products in one loop that share an accumulator, and their tiles."""
    square = T.Tensor((n, n), T.float32)

    @T.prim_func
    def kernel(A: square, B: square, C: square, D: square, Y: square):
        with T.Kernel(T.ceildiv(n, 128), T.ceildiv(n, 128)) as (by, bx):
            left, right = T.alloc_shared((128, 32), T.float32), T.alloc_shared((32, 128), T.float32)
            acc = T.alloc_fragment((128, 128), T.float32)
            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(n, 32)):
                for first, second in ((A, B), (C, D)):
                    T.copy(first[by * 128, k * 32], left)
                    T.copy(second[k * 32, bx * 128], right)
                    T.gemm(left, right, acc)
            T.copy(acc, Y[by * 128, bx * 128])

    a, b, c, d = inputs = matrices(np.float32, *[(n, n)] * 4)
    return kernel, inputs, [(a, b), (c, d)], a @ b + c @ d


def linear_gelu(n, dtype=np.float32):
    """A bias and a GELU after the product, whose tiles are loaded by hand, on a grid of one axis."""
    square, blocks = T.Tensor((n, n), dtype), T.ceildiv(n, 128)

    @T.prim_func
    def kernel(X: square, W: square, bias: T.Tensor((n,), dtype), Y: square):
        with T.Kernel(blocks * blocks) as block:
            row, column = block // blocks * 128, block % blocks * 128
            x_tile, w_tile = T.alloc_shared((128, 32), dtype), T.alloc_shared((32, 128), dtype)
            acc = T.alloc_fragment((128, 128), T.float32)
            for step in range(T.ceildiv(n, 32)):
                T.copy(X[row : row + 128, step * 32 : (step + 1) * 32], x_tile)
                for k, j in T.Parallel(32, 128):
                    w_tile[k, j] = W[step * 32 + k, column + j]
                T.gemm(x_tile, w_tile, acc, clear_accum=step == 0)
            for i, j in T.Parallel(128, 128):
                x = acc[i, j] + bias[column + j]
                Y[row + i, column + j] = 0.5 * x * (1 + T.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))

    inputs = matrices(dtype, (n, n), (n, n), n)
    x, w, bias = widened(inputs)
    y = x @ w + bias
    return kernel, inputs, [(x, w)], 0.5 * y * (1 + np.tanh(0.7978845608 * (y + 0.044715 * y * y * y)))


def cases():
    """Name, the least ratio wanted, and how to make the case."""
    for dtype, goal in ((np.float32, 0.9), (np.float16, 0.85)):
        for n in (1024, 2048, 4096):
            yield f"{dtype.__name__} {n}³", goal, lambda n=n, dtype=dtype: quickstart(n, n, n, dtype=dtype)
    for sizes in ((1000, 1000, 1000), (1025, 1025, 1025), (1537, 777, 2001), (3000, 3000, 3000)):
        yield "ragged {}×{}×{}".format(*sizes), 0.8, lambda sizes=sizes: quickstart(*sizes)
    yield "ragged 1025³, float16", 0.8, lambda: quickstart(1025, 1025, 1025, dtype=np.float16)
    yield "ragged 1500³, dynamic sizes", 0.8, lambda: quickstart(1500, 1500, 1500, dynamic=True)
    yield "bfloat16 2048³", 0.8, lambda: quickstart(2048, 2048, 2048, dtype=ml_dtypes.bfloat16)
    for tile in ((32, 32, 32), (64, 64, 32), (64, 256, 64), (256, 128, 16), (96, 80, 24)):
        yield "tile {}×{}×{}, 2048³".format(*tile), 0.8, lambda tile=tile: quickstart(2048, 2048, 2048, tile)
    yield "tile 64×64×64, 2048³, float16", 0.8, lambda: quickstart(2048, 2048, 2048, (64, 64, 64), np.float16)
    for n in (1024, 2048):
        yield f"transposed A, {n}³", 0.8, lambda n=n: transposed(n, True, False)
        yield f"transposed B, {n}³", 0.8, lambda n=n: transposed(n, False, True)
        yield f"two products, gated, {n}³", 0.8, lambda n=n: gated(n)
        yield f"two products, summed, {n}³", 0.8, lambda n=n: summed(n)
        yield f"bias and GELU, {n}³", 0.8, lambda n=n: linear_gelu(n)
    yield "transposed both, 1100³, float16", 0.8, lambda: transposed(1100, True, True, np.float16)


def measure(func, inputs, products, expected):
    """GFLOP/s for Tilewright and for OpenBLAS."""
    kernel, ours, theirs = tw.compile(func), np.zeros(expected.shape, inputs[0].dtype), np.zeros_like(expected)
    kernel(*inputs, ours)
    rounding = float(ml_dtypes.finfo(ours.dtype).eps)
    np.testing.assert_allclose(ours.astype(np.float32), expected, rtol=rounding, atol=1e-5 * abs(expected).max())
    times = in_rounds(
        [lambda: kernel(*inputs, ours), lambda: [np.matmul(a, b, out=theirs) for a, b in products]],
        rounds=5,
        slice_seconds=0.08,
    )
    return [sum(2 * a.size * b.shape[1] for a, b in products) / seconds / 1e9 for seconds in times]


def main():
    for pool in threadpool_info():
        print("Peer: {internal_api} {version}, {architecture}, {num_threads} threads\n".format_map(pool))
    print("| Case | Tilewright, GFLOP/s | OpenBLAS, GFLOP/s | Ratio | Goal |\n|---|---|---|---|---|")
    for name, goal, make in cases():
        if all(word in name for word in sys.argv[1:]):
            ours, theirs = measure(*make())
            verdict = "" if ours / theirs >= goal else ", missed"
            print(f"| {name} | {ours:.0f} | {theirs:.0f} | {ours / theirs:.2f} | {goal}{verdict} |", flush=True)


if __name__ == "__main__":
    main()
