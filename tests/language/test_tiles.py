"""T.copy, T.fill, T.gemm, reductions, and elements out of range."""

import numpy as np
import pytest
import torch
from helpers import assert_same, noise, refused, whole
from programs import attention, matmul

import tilewright as tw
import tilewright.language as T


@pytest.mark.parametrize("dtype", ["float16", "float32", "int8"])
def test_a_copy_pads_with_the_safe_value_and_skips_what_is_outside(target, dtype):
    @T.prim_func
    def kernel(
        A: T.Tensor((60, 60), dtype), row: T.int32, column: T.int64, Tile: T.Tensor((64, 64)), B: T.Tensor((60, 60))
    ):
        with T.Kernel(1):
            T.annotate_safe_value({A: -99})
            tile = T.alloc_shared((64, 64), "float32")
            T.copy(A[row, column], tile)
            T.copy(tile, Tile)
            T.copy(tile, B[column, row])

    compiled, a = tw.compile(kernel, target=target), whole((60, 60), dtype)
    for row, column in ((0, 0), (-3, 5), (59, -63), (7, 2**63 - 1), (-(2**31), 0), (0, -(2**63))):
        tile, b, expected = np.zeros((64, 64), "f"), np.ones((60, 60), "f"), np.ones((60, 60), "f")
        compiled(a, row, column, tile, b)
        for i, j in np.ndindex(64, 64):
            assert tile[i, j] == (a[row + i, column + j] if 0 <= row + i < 60 and 0 <= column + j < 60 else -99)
            if 0 <= column + i < 60 and 0 <= row + j < 60:
                expected[column + i, row + j] = tile[i, j]
        assert_same(b, expected)


def test_an_origin_spans_the_last_axes_and_unit_axes_are_dropped(run):
    @T.prim_func
    def kernel(X: T.Tensor((2, 9, 7, 5)), Out: T.Tensor((3, 4, 5))):
        with T.Kernel(1):
            tile, deep = T.alloc_shared((4, 5), "float32"), T.alloc_fragment((1, 4, 1, 5), "float32")
            T.copy(X[1, 2, 3, 0], tile)
            T.copy(tile, Out[0, 0, 0])
            named = X[1, 2:6, 3, :]
            T.copy(named, tile)
            T.copy(tile, Out[1, :, :])
            T.copy(X[0, 2, 3, 0], deep)
            T.copy(deep[0, :, 0, :], Out[-1, :, :])
            T.copy(X[1, 1, 1, 1], Out[2, 3, 4])

    x = noise((2, 9, 7, 5))
    expected = np.stack([x[1, 2, 3:7], x[1, 2:6, 3], x[0, 2:6, 3]])
    expected[2, 3, 4] = x[1, 1, 1, 1]
    assert_same(run(kernel, x), expected)


def test_the_private_side_sets_the_extent_and_the_source_wins_a_tie(run):
    @T.prim_func
    def kernel(X: T.Tensor(20), stop: T.int32, Out: T.Tensor((2, 20))):
        with T.Kernel(1):
            tile = T.alloc_shared(8, "float32")
            T.fill(Out, -1)
            T.copy(X[2:stop], tile)
            T.copy(tile, Out[0, 2:stop])
            T.copy(X[2:stop], Out[1, 0:9])

    x, expected = noise(20), np.full((2, 20), -1, "f")
    expected[0, 2:10], expected[1, :3] = x[2:10], x[2:5]
    assert_same(run(kernel, x, 5), expected)


def test_a_copy_reads_everything_before_it_writes(target):
    @T.prim_func
    def kernel(X: T.Tensor((2, 100)), n: T.int32):
        with T.Kernel(1):
            T.copy(X[0, 0:90], X[0, 3:93])
            T.copy(X[1, 0:n], X[1, 1 : n + 1])

    x = noise((2, 100))
    expected = x.copy()
    expected[0, 3:93], expected[1, 1:] = x[0, :90], x[1, :99]
    tw.compile(kernel, target=target)(x, 5000)
    assert_same(x, expected)


@pytest.mark.parametrize("shape", [(5, 3), (16, 32), (37, 70)])
@pytest.mark.parametrize("dtypes", [("float32", "bfloat16"), ("int8", "int8"), ("float16", "float64")])
def test_transposing(run, shape, dtypes):
    @T.prim_func
    def kernel(X: T.Tensor((50, 75), dtypes[0]), Out: T.Tensor((75, 50), dtypes[1])):
        with T.Kernel(T.ceildiv(50, shape[0]), T.ceildiv(75, shape[1])) as (by, bx):
            tile = T.alloc_shared(shape, dtypes[0])
            T.copy(X[by * shape[0], bx * shape[1]], tile)
            for i, j in T.Parallel(*shape):
                Out[bx * shape[1] + j, by * shape[0] + i] = tile[i, j]

    x = (noise((50, 75)) * 20).astype(dtypes[0])
    assert_same(run(kernel, x), x.T.astype(dtypes[1]))


def test_each_axis_is_checked_on_its_own_and_only_a_written_minus_counts_from_the_end(run):
    @T.prim_func
    def kernel(X: T.Tensor((4, 5)), where: T.Tensor(9, "int64"), Out: T.Tensor((4, 9))):
        with T.Kernel(1):
            T.clear(Out)
            for i in T.Parallel(9):
                Out[0, i] = X[1, i - 2]
                Out[1, i] = X[where[i], -1]
                Out[2, where[i]] = X[0, 0]
                Out[3, 8 - i] = X[i // 5, i % 5] + X[7, 0]

    x, where = noise((4, 5)), np.array([0, 3, 4, -1, 2**32, -(2**63), 2**63 - 1, 2, 9])
    expected = np.zeros((4, 9), "f")
    expected[0, 2:7], expected[1, [0, 1, 7]], expected[2, [0, 3, 4, 2]] = x[1], x[[0, 3, 2], -1], x[0, 0]
    expected[3] = x.ravel()[8::-1]
    assert_same(run(kernel, x, where), expected)


@pytest.mark.parametrize(
    ("sizes", "tile", "dtype", "accumulator", "flips"),
    [
        ((64, 64, 64), (32, 32, 16), "float32", "float32", (False, False)),
        ((70, 45, 601), (32, 24, 16), "float32", "float32", (False, True)),
        ((33, 104, 50), (16, 104, 24), "float16", "float32", (True, False)),
        ((130, 140, 300), (128, 128, 32), "bfloat16", "float32", (True, True)),
        ((5, 7, 9), (1, 3, 1), "float32", "float32", (False, False)),
        ((3, 1, 40), (2, 1, 7), "float16", "float16", (False, False)),
        ((20, 37, 70), (7, 19, 32), "int8", "int32", (False, True)),
        ((20, 37, 70), (9, 21, 5), "float64", "float64", (False, False)),
        ((4, 6, 0), (8, 8, 8), "float32", "float32", (False, False)),
    ],
)
def test_products(run, sizes, tile, dtype, accumulator, flips):
    m, n, k = sizes
    a, b = whole((m, k), dtype), whole((k, n), dtype, seed=1)
    given = (x.T.copy() if flip else x for x, flip in zip((a, b), flips, strict=True))
    found = run(matmul(m, n, k, tile, dtype, accumulator, *flips), *given)
    assert_same(found, (a.astype(np.float64) @ b.astype(np.float64)).astype(accumulator))


def test_one_binary_serves_every_size_and_trip_count(target):
    kernel = tw.compile(matmul(*T.dynamic("m, n, k"), stages=4), -1, target=target)
    for m, n, k in ((1, 1, 1), (33, 65, 0), (40, 70, 16), (64, 32, 32), (0, 5, 3), (100, 90, 530)):
        a, b = whole((m, k)), whole((k, n), seed=1)
        assert_same(kernel(a, b), a @ b)


@pytest.mark.parametrize("clear", [True, False])
def test_products_of_slices_with_a_run_time_clear(run, clear):
    @T.prim_func
    def kernel(X: T.Tensor((2, 12, 20)), clear: T.bool, Out: T.Tensor((12, 20))):
        with T.Kernel(1):
            x, acc = T.alloc_shared((2, 12, 20), "float32"), T.alloc_shared((12, 20), "float32")
            T.copy(X, x)
            T.fill(acc, 1)
            T.gemm(x[0, 1:8, 2:7], x[1, 3:8, 0:11], acc[2:9, 3:14], clear_accum=clear)
            T.gemm(acc[0:12, 0:12], acc, acc, policy=T.GemmWarpPolicy.FullRow)
            T.copy(acc, Out)

    x, expected = whole((2, 12, 20)), np.ones((12, 20), "f")
    expected[2:9, 3:14] = x[0, 1:8, 2:7] @ x[1, 3:8, :11] + (not clear)
    assert_same(run(kernel, x, clear), expected + expected[:, :12] @ expected)


@pytest.mark.parametrize("causal", [True, False])
def test_attention(run, causal):
    q, k, v = noise((3, 2, 45, 24))
    scores = np.exp(q.astype(np.float64) @ k.mT) * (np.tri(45) if causal else 1)
    found = run(attention(2, 45, 24, causal=causal), q, k, v)
    np.testing.assert_allclose(found, scores / scores.sum(-1, keepdims=True) @ v, atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "dim"), [((48,), 0), ((3, 192), 1), ((5, 300), -1), ((7, 19), 0), ((3, 4, 5), 1), ((6, 1), 1)]
)
def test_reductions(run, shape, dim):
    x = whole(shape, "float16")
    kept = x.sum(dim, keepdims=len(shape) != 2).shape

    @T.prim_func
    def kernel(X: T.Tensor(shape, "float16"), Sum: T.Tensor(kept), Max: T.Tensor(kept, "int32"), Min: T.Tensor(kept)):
        with T.Kernel(1):
            tile, total = T.alloc_shared(shape, "float16"), T.alloc_shared(kept, "float32")
            most, least = T.alloc_fragment(kept, "int32"), T.alloc_fragment(kept, "float16")
            T.copy(X, tile)
            T.fill(total, 1000)
            T.reduce_sum(tile, total, dim, clear=False)
            T.reduce_max(tile, most, dim)
            T.reduce_min(tile, least, dim)
            for result, out in ((total, Sum), (most, Max), (least, Min)):
                T.copy(result, out)

    for found, expected in zip(run(kernel, x), (x.sum(dim) + 1000, x.max(dim), x.min(dim)), strict=True):
        assert_same(found, np.reshape(expected, kept).astype(found.dtype))


@pytest.mark.parametrize("propagate", [True, False])
@pytest.mark.parametrize("dim", [0, 1])
def test_nan_wins_a_maximum_only_on_request(run, propagate, dim):
    @T.prim_func
    def kernel(X: T.Tensor((21, 21)), Old: T.Tensor(21), Out: T.Tensor(21)):
        with T.Kernel(1):
            tile, most = T.alloc_fragment((21, 21), "float32"), T.alloc_fragment(21, "float32")
            T.copy(X, tile)
            T.copy(Old, most)
            T.reduce_max(tile, most, dim, clear=False, nan_propagate=propagate)
            T.copy(most, Out)

    x, old = noise((21, 21)), noise(21, seed=1)
    x[3, 4] = x[20, 0] = old[7] = np.nan
    combine = np.maximum if propagate else np.fmax
    assert_same(run(kernel, x, old), combine(old, combine.reduce(x, dim)))


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (lambda X, a, b, h: T.gemm(a, a, b), "inner sizes differ: a is 8×4, a is 8×4"),
        (lambda X, a, b, h: T.gemm(a, a, a, transpose_B=True), "but a is 8×4"),
        (lambda X, a, b, h: T.gemm(b, h, b), "b is float32 and h is float16"),
        (lambda X, a, b, h: T.gemm(X, b, b), "X is not one"),
        (lambda X, a, b, h: T.copy(a, b), "shapes differ: 8×4 from a, 8×8 to b"),
        (lambda X, a, b, h: T.copy(X[0:4, :], a), "shapes differ"),
        (lambda X, a, b, h: T.copy(X[0, :], a), "shapes differ"),
        (lambda X, a, b, h: T.copy(3, a), "takes buffers"),
        (lambda X, a, b, h: T.copy(X[0], a), "has 2 axes"),
        (lambda X, a, b, h: T.copy(X[::0, :], a), "step cannot be zero"),
        (lambda X, a, b, h: T.copy(b[:, :: T.int32(X[0, 0])], a), "step must be known while compiling"),
        (lambda X, a, b, h: T.copy(b[:, ::3], a), "shapes differ: 8×3 from b"),
        (lambda X, a, b, h: T.gemm(a, b[::2, :], b), "T.gemm cannot take a slice with a step"),
        (lambda X, a, b, h: T.reduce_sum(b[:, ::2], a[:, 0]), "cannot take a slice with a step"),
        (lambda X, a, b, h: T.cumsum(b[::-1, :]), "cannot take a slice with a step"),
        (lambda X, a, b, h: T.atomic_addx2(X[0, ::2], a[0, 0]), "cannot take a slice with a step"),
        (lambda X, a, b, h: T.reduce_sum(a, b), "a is 8×4, but b is 8×8"),
        (lambda X, a, b, h: T.reduce_sum(a, b[0, :], dim=2), "cannot be 2"),
        (lambda X, a, b, h: T.fill(a, a[8, 0]), "outside axis 0"),
        (lambda X, a, b, h: T.fill(a, b), "expected a scalar"),
        (lambda X, a, b, h: T.alloc_shared((T.dynamic("n"), 4), "float32"), "known while compiling"),
        (lambda X, a, b, h: T.alloc_shared((2**20, 2**20), "float32"), "limit is 256 MiB"),
        (lambda X, a, b, h: T.alloc_shared((1,) * 70, "float32"), "more than 32 axes"),
        (lambda X, a, b, h: T.gemm(a[5:9, :], b[0:4, :], b[0:4, :]), "reaches outside"),
        (lambda X, a, b, h: T.copy(a), "missing 1 required"),
    ],
)
def test_bad_operands_are_refused(operation, message):
    with pytest.raises(tw.CompileError, match=message):

        @T.prim_func
        def kernel(X: T.Tensor((8, 8))):
            with T.Kernel(1):
                a, b = T.alloc_shared((8, 4), "float32"), T.alloc_shared((8, 8), "float32")
                h = T.alloc_shared((8, 8), "float16")
                operation(X, a, b, h)


def test_a_tile_operation_cannot_be_inside_parallel():
    with refused("cannot be inside T.Parallel"):

        @T.prim_func
        def kernel(X: T.Tensor((8, 8))):
            with T.Kernel(1):
                for i in T.Parallel(8):
                    T.clear(X[i, :])  # here


def test_float8_products_may_mix_formats_and_take_pytorch_tensors(run):
    @T.prim_func
    def kernel(
        A: T.Tensor((9, 20), T.float8_e4m3), B: T.Tensor((7, 20), T.float8_e5m2), C: T.Tensor((9, 7), T.tfloat32)
    ):
        with T.Kernel(1):
            a, b = T.alloc_shared((9, 20), A.dtype), T.alloc_shared((7, 20), B.dtype)
            acc = T.alloc_fragment((9, 7), "float32")
            T.copy(A, a)
            T.async_copy(B, b)
            T.ptx_commit_group()
            T.ptx_wait_group(0)
            T.gemm_v1(a, b, acc, transpose_B=True, clear_accum=True)
            T.copy(acc, C)

    a, b = torch.tensor(whole((9, 20))), torch.tensor(whole((7, 20)))
    assert torch.equal(run(kernel, a.to(torch.float8_e4m3fn), b.to(torch.float8_e5m2)), a @ b.T)


@pytest.mark.parametrize("channels", [8, 3])
def test_im2col_makes_a_convolution(run, channels):
    x, w = whole((2, 9, 8, channels)), whole((3, 3, channels, 5), seed=1)
    reference = torch.conv2d(torch.tensor(x).permute(0, 3, 1, 2), torch.tensor(w).permute(3, 2, 0, 1), None, 2, 1, 2)
    expected = reference.permute(0, 2, 3, 1).numpy()

    @T.prim_func
    def kernel(X: T.Tensor(x.shape), W: T.Tensor(w.shape), Out: T.Tensor(expected.shape)):
        with T.Kernel(T.ceildiv(expected.size // 5, 16)) as b:
            patch, weights = T.alloc_shared((16, 4), "float32"), T.alloc_shared((4, 5), "float32")
            acc = T.alloc_fragment((16, 5), "float32")
            T.clear(acc)
            for k in T.Pipelined(T.ceildiv(9 * channels, 4)):
                T.c2d_im2col(X, patch, b, k, 3, 2, 2, 1)
                T.copy(T.reshape(W, (9 * channels, 5))[k * 4, 0], weights)
                T.gemm(patch, weights, acc)
            T.copy(acc, T.reshape(Out, (expected.size // 5, 5))[b * 16, 0])

    assert_same(run(kernel, x, w), expected)


def test_slices_with_a_step(run):
    @T.prim_func
    def kernel(X: T.Tensor((8, 30)), Out: T.Tensor((6, 8, 30))):
        with T.Kernel(1, threads=32):
            tile, odd = T.alloc_shared((8, 30), "float32"), T.alloc_fragment((8, 15), "float32")
            T.clear(Out)
            T.sync_threads()
            T.copy(X, tile)
            T.copy(tile[:, 1::2], odd)
            T.copy(odd, Out[0, :, ::2])
            T.copy(X[::-1, 28:2:-4], Out[1, 0, 0])
            T.transpose(tile[::2, ::10], Out[2, 1:7:2, :4])
            T.fill(Out[3, 1::3, 2:-1:5], 7)
            T.atomic_add(Out[4, ::2, 5], tile[3, 0:12:3])
            T.copy(tile[:, ::-1], tile)
            tile[0, 0:6:2] = tile[0, 2:5]
            T.copy(tile, Out[5, :, :])

    x, expected = noise((8, 30)), np.zeros((6, 8, 30), np.float32)
    expected[0, :, ::2], expected[1, :, :7], expected[2, 1:7:2, :4] = x[:, 1::2], x[::-1, 28:2:-4], x[::2, ::10].T
    expected[3, 1::3, 2:-1:5], expected[4, ::2, 5], expected[5] = 7, x[3, 0:12:3], x[:, ::-1]
    expected[5, 0, 0:6:2] = x[0, ::-1][2:5]
    assert_same(run(kernel, x), expected)


def test_a_step_along_a_run_time_size(run):
    n = T.dynamic("n")

    @T.prim_func
    def kernel(X: T.Tensor((n,)), Out: T.Tensor((2, (n + 2) // 3))):
        with T.Kernel(1):
            T.copy(X[::3], Out[0, :])
            T.copy(X[::-3], Out[1, :])

    assert_same(run(kernel, x := noise(50)), [x[::3], x[::-3]])


@pytest.mark.parametrize(("read", "written"), [(0, 2), (2, 0)])
def test_copies_of_run_time_length_may_overlap_themselves(target, read, written):
    @T.prim_func
    def kernel(Rows: T.Tensor((32, 12)), Steps: T.Tensor((24,)), Nibbles: T.Tensor((24,), "uint4"), n: T.int32):
        with T.Kernel(1, threads=32):
            t = T.get_thread_binding()
            T.copy(Rows[t, read : read + n], Rows[t, written : written + n])
            T.copy(Steps[read : read + 2 * n : 2], Steps[written : written + 2 * n : 2])
            T.copy(Nibbles[read : read + n], Nibbles[written : written + n])

    rows, steps, nibbles = noise((32, 12)), noise(24), np.arange(24, dtype=np.uint8) % 16
    arguments = rows.copy(), steps.copy(), nibbles[::2] | nibbles[1::2] << 4
    tw.compile(kernel, target=target)(*arguments, 9)
    rows[:, written : written + 9], nibbles[written : written + 9] = rows[:, read : read + 9], nibbles[read : read + 9]
    steps[written : written + 18 : 2] = steps[read : read + 18 : 2].copy()
    for actual, expected in zip(arguments, (rows, steps, nibbles[::2] | nibbles[1::2] << 4), strict=True):
        assert_same(actual, expected)


def test_no_order_is_safe_for_a_reversal_of_run_time_length():
    with pytest.raises(tw.CompileError, match="may overwrite the part of X that it reads"):

        @T.prim_func
        def kernel(X: T.Tensor((T.dynamic("n"),))):
            with T.Kernel(1):
                T.copy(X[::-1], X)


def test_a_stepped_copy_between_arguments_that_are_one_array(target):
    @T.prim_func
    def kernel(X: T.Tensor((200,)), Y: T.Tensor((200,))):
        with T.Kernel(1, threads=32):
            T.copy(X[::-1], Y)

    x = noise(200)
    tw.compile(kernel, target=target)(y := x.copy(), y)
    assert_same(y, x[::-1])


def test_each_thread_copies_its_own_stepped_slice(run):
    @T.prim_func
    def kernel(X: T.Tensor((32, 6)), Out: T.Tensor((32, 9))):
        with T.Kernel(1, threads=32):
            t, tile = T.get_thread_binding(), T.alloc_shared((32, 6), "float32")
            T.copy(X, tile)
            T.copy(tile[t, ::-1], tile[t, :])
            T.copy(tile, Out[:, :6])
            T.copy(X[t, ::2], Out[t, 6:])

    assert_same(run(kernel, x := noise((32, 6))), np.hstack([x[:, ::-1], x[:, ::2]]))


def test_an_element_is_still_an_origin_under_a_name(run):
    @T.macro
    def add(source, tile, target):
        T.copy(source, tile)
        T.atomic_add(target, tile)

    @T.prim_func
    def kernel(X: T.Tensor((8, 8), "int32"), Out: T.Tensor((4, 8), "int32")):
        with T.Kernel(1):
            tile, corner = T.alloc_shared((4, 8), "int32"), Out[0, 0]
            T.copy(X[0, 0], tile)
            T.copy(tile, corner)
            add(X[4, 0], tile, Out[0, 0])

    x = whole((8, 8), "int32")
    assert_same(run(kernel, x), x[:4] + x[4:])
