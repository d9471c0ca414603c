"""What coalescing, tile orientation, streaming stores and prefetches are worth on the CPU.

python benchmarks/scheduling.py [coalescing] [layouts] [streaming] [prefetch]
"""

import sys
from functools import partial

import timing  # isort: skip

import numpy as np

import tilewright as tw
import tilewright.language as T

RANDOM = np.random.default_rng(0)
in_rounds = partial(timing.in_rounds, rounds=31, slice_seconds=0.01, pause=False)


def noise(*shape):
    return RANDOM.random(shape, np.float32)


def direct_convolution(size, channels, pixels=56, filters=64, depth=32):
    @T.prim_func
    def kernel(
        X: T.Tensor((size, size, channels)),
        W: T.Tensor((3, 3, channels, channels)),
        Y: T.Tensor((size, size, channels)),
    ):
        with T.Kernel(T.ceildiv(size, pixels), size, T.ceildiv(channels, filters)) as (bx, y, bf):
            patch, weights = T.alloc_shared((pixels, depth), T.float32), T.alloc_shared((depth, filters), T.float32)
            acc = T.alloc_fragment((pixels, filters), T.float32)
            T.clear(acc)
            for r, s in T.grid(3, 3):
                for c in T.Pipelined(T.ceildiv(channels, depth), num_stages=3):
                    T.copy(X[y + r - 1, bx * pixels + s - 1, c * depth], patch)
                    T.copy(W[r, s, c * depth, bf * filters], weights)
                    T.gemm(patch, weights, acc)
            T.copy(acc, Y[y, bx * pixels, bf * filters])

    return kernel


def coalescing():
    for size, channels in ((56, 64), (56, 128), (56, 384)):
        arrays = noise(size, size, channels), noise(3, 3, channels, channels), noise(size, size, channels)
        kernels = [
            tw.compile(direct_convolution(size, channels), schedule=tw.Schedule(coalesce=on)) for on in (True, False)
        ]
        on, off = in_rounds([partial(kernel, *arrays) for kernel in kernels])
        print(
            f"3×3 convolution, {size}×{size}×{channels}: coalesced, {on * 1e6:.0f} µs; "
            f"not, {off * 1e6:.0f} µs; {on / off - 1:+.1%} (goal: at most +3%)"
        )


def layer_norm(count, length, column_major, rows=4):
    def pair(row, column):
        return (column, row) if column_major else (row, column)

    matrix = T.StridedTensor(pair(count, length), pair(length, 1))

    @T.prim_func
    def kernel(X: matrix, gain: T.Tensor((length,)), Y: matrix):
        with T.Kernel(count // rows) as b:
            x, squares = (T.alloc_fragment(pair(rows, length), T.float32) for _ in range(2))
            total, spread = (T.alloc_fragment(rows, T.float32) for _ in range(2))
            T.copy(X[pair(b * rows, 0)], x)
            T.reduce_sum(x, total, dim=int(not column_major))
            for i, j in T.Parallel(*x.shape):
                x[i, j] -= total[pair(i, j)[0]] * (1 / length)
                squares[i, j] = x[i, j] * x[i, j]
            T.reduce_sum(squares, spread, dim=int(not column_major))
            for i, j in T.Parallel(*x.shape):
                row, column = pair(i, j)
                x[i, j] *= T.rsqrt(spread[row] * (1 / length) + 1e-5) * gain[column]
            T.copy(x, Y[pair(b * rows, 0)])

    return tw.compile(kernel)


def layouts():
    for count, length in ((1024, 1024), (4096, 4096)):
        x, gain, y, z = noise(count, length), noise(length), noise(count, length), noise(count, length)
        by_rows, by_columns = layer_norm(count, length, False), layer_norm(count, length, True)
        rows, columns = in_rounds([partial(by_rows, x, gain, y), partial(by_columns, x.T, gain, z.T)])
        np.testing.assert_array_equal(y, z)
        print(
            f"layer norm, {count}×{length}: row-major {rows * 1e6:.0f} µs, column-major {columns * 1e6:.0f} µs; "
            f"{columns / rows - 1:+.1%} (goal: at most +10%)"
        )


def streaming():
    n = T.dynamic("n")

    @T.prim_func
    def scale(X: T.Tensor((n,)), Y: T.Tensor((n,))):
        with T.Kernel(T.ceildiv(n, 4096)) as b:
            for i in T.Parallel(4096):
                Y[b * 4096 + i] = X[b * 4096 + i] * 2

    kernels = [tw.compile(scale, schedule=tw.Schedule(store_cache=policy)) for policy in ("cs", "ca", "auto")]
    for name, size in (("256 MB", 1 << 26), ("256 kB", 1 << 16)):
        x, y = noise(size), noise(size)
        on, off, auto = in_rounds([partial(kernel, x, y) for kernel in kernels])
        print(
            f"scaling {name}: streaming {2 * x.nbytes / on / 1e9:.0f} GB/s, not {2 * x.nbytes / off / 1e9:.0f}, auto "
            f"{2 * x.nbytes / auto / 1e9:.0f}; {auto / min(on, off) - 1:+.1%} over the better time (goal: at most +5%)"
        )


def embedding_bags(table, bags, width, each=64):
    @T.prim_func
    def kernel(Table: T.Tensor((table, width)), Rows: T.Tensor((bags, each), T.int32), Sums: T.Tensor((bags, width))):
        with T.Kernel(bags) as b:
            row, total = T.alloc_shared(width, T.float32), T.alloc_fragment(width, T.float32)
            T.clear(total)
            for k in T.Pipelined(each, num_stages=4):
                T.copy(Table[Rows[b, k], :], row)
                for j in T.Parallel(width):
                    total[j] += row[j]
            T.copy(total, Sums[b, :])

    return kernel


def prefetch():
    for width in (128, 256, 1024):
        table, bags = (1 << 26) // width, (1 << 19) // width
        arrays = noise(table, width), RANDOM.integers(0, table, (bags, 64), np.int32), noise(bags, width)
        kernels = [
            tw.compile(embedding_bags(table, bags, width), schedule=tw.Schedule(num_stages=n)) for n in (None, 0)
        ]
        on, off = in_rounds([partial(kernel, *arrays) for kernel in kernels])
        print(f"summing random rows of {4 * width} B: prefetched {on * 1e3:.2f} ms, not {off * 1e3:.2f} ms")


if __name__ == "__main__":
    for benchmark in (coalescing, layouts, streaming, prefetch):
        if benchmark.__name__ in sys.argv[1:] or not sys.argv[1:]:
            benchmark()
