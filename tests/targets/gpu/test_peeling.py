"""Rows that start anywhere in memory move in wide accesses, but for their ends."""

import numpy as np
import pytest
from gpus import executed, remarks, simulate
from helpers import assert_same, noise, on_each_vendor, slow, whole

import tilewright as tw
import tilewright.language as T
from tilewright import ops

ROWS, PIECE = 8, 2048


def over_rows(steps, length, dtype):
    @T.prim_func
    def kernel(X: T.Tensor((ROWS, length), dtype), W: T.Tensor((length,), dtype), Y: T.Tensor((ROWS, length), dtype)):
        with T.Kernel(ROWS // 2, threads=64) as b:
            steps(X, W, Y, 2 * b)

    return kernel


@T.macro
def whole_rows(X, W, Y, first):
    for i, j in T.Parallel(2, X.shape[1]):
        Y[first + i, j] = X[first + i, j] + W[j]


@T.macro
def guarded(X, W, Y, first):
    for row, piece in T.grid(2, T.ceildiv(X.shape[1], PIECE)):
        for j in T.Parallel(PIECE):
            if piece * PIECE + j < X.shape[1]:
                Y[first + row, piece * PIECE + j] = X[first + row, piece * PIECE + j] + W[piece * PIECE + j]


def through(allocate):
    @T.macro
    def steps(X, W, Y, first):
        tile = allocate((2, PIECE), X.dtype)
        for piece in T.Pipelined(T.ceildiv(X.shape[1], PIECE), num_stages=2):
            T.copy(X[first, piece * PIECE], tile)
            for i, j in T.Parallel(2, PIECE):
                Y[first + i, piece * PIECE + j] = tile[i, j] + W[piece * PIECE + j]

    return steps


@T.macro
def in_a_fragment_of_odd_length(X, W, Y, first):
    row = T.alloc_fragment(X.shape[1], X.dtype)
    for i in T.serial(2):
        T.copy(X[first + i, :], row)
        for j in T.Parallel(X.shape[1]):
            row[j] += W[j]
        T.copy(row, Y[first + i, :])


def wide_share(statistics):
    """Of the bytes that the warps' instructions could move."""
    wide = executed(statistics, r"(ld|st)\.global.*v4|(buffer|global)_.*x4")
    return 8 * wide / (7 * wide + executed(statistics, r"(ld|st)\.global|buffer_|global_"))


@on_each_vendor
@pytest.mark.parametrize(
    ("steps", "length", "is_dynamic", "dtype"),
    [
        slow(whole_rows, 4093, True, "float16"),
        slow(whole_rows, 8187, False, "int8"),
        slow(guarded, 4090, True, "float16"),
        slow(through(T.alloc_fragment), 4095, False, "float32"),
        slow(through(T.alloc_shared), 4093, True, "float16"),
        (in_a_fragment_of_odd_length, 2043, False, "float16"),
    ],
)
def test_the_bulk_of_each_row_moves_in_wide_accesses(target, steps, length, is_dynamic, dtype):
    kernel = tw.compile(over_rows(steps, T.dynamic("n") if is_dynamic else length, dtype), -1, target=target)
    x, w = whole((ROWS, length), dtype), whole(length, dtype, 1)
    y, statistics = simulate(kernel, x, w)
    assert_same(y, x + w)
    assert wide_share(statistics) > 0.6


@pytest.mark.slow
@on_each_vendor
def test_rows_shorter_than_a_vector(target):
    kernel = tw.compile(over_rows(whole_rows, T.dynamic("n"), "float16"), -1, target=target)
    for length in (1, 3, 9, 17):
        x, w = whole((ROWS, length), "float16"), whole(length, "float16", 1)
        assert_same(kernel(x, w), x + w)


@pytest.mark.slow
def test_a_fragment_that_sums_rows_of_different_alignments_is_left_alone():
    @T.prim_func
    def kernel(X: T.Tensor((3, 1023), "float16"), Y: T.Tensor((3, 1023), "float16")):
        with T.Kernel(1):
            total = T.alloc_fragment(1024, "float16")
            T.clear(total)
            for i in T.serial(3):
                for j in T.Parallel(1024):
                    total[j] += X[i, j]
                    Y[i, j] = total[j]

    compiled, x = tw.compile(kernel, -1, target="sim:sm_80"), whole((3, 1023), "float16")
    assert_same(compiled(x), np.cumsum(x, 0))
    assert not remarks(compiled, "peeled")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["softmax", "rms_norm", "layer_norm", "add"])
@on_each_vendor
def test_the_operators_peel_their_rows(target, name):
    x, w = noise((3, 16387), "float16"), noise(16387, "float16", 1)
    arguments = {"softmax": [x], "layer_norm": [x, w, w]}.get(name, [x, w])
    wide = x.astype(float)
    expected = {
        "softmax": np.exp(wide) / np.exp(wide).sum(1, keepdims=True),
        "rms_norm": wide / np.sqrt(np.mean(wide**2, 1, keepdims=True) + 1e-5) * w,
        "layer_norm": (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + 1e-5) * w + w,
        "add": wide + w,
    }[name]
    found, statistics = simulate(lambda: getattr(ops, name)(*arguments, target=target))
    np.testing.assert_allclose(found, expected, rtol=2e-3, atol=1e-6)
    assert wide_share(statistics) > 0.7


@pytest.mark.slow
def test_a_roles_fragment_that_outlasts_a_row_is_left_alone():
    @T.prim_func
    def kernel(X: T.Tensor((3, 1023), "float16"), Y: T.Tensor((3, 1023), "float16")):
        with T.Kernel(1, threads=64):
            total, tx = T.alloc_fragment(1024, "float16"), T.get_thread_binding()
            for i in T.serial(3):
                if tx < 32:
                    for j in T.Parallel(1024):
                        total[j] = X[i, j] + (total[j] if i > 0 else 0)
                        Y[i, j] = total[j]
                    T.named_barrier_arrive(1, 64)
                else:
                    T.sync_threads(1, 64)
                T.sync_threads()

    x = whole((3, 1023), "float16")
    assert_same(tw.compile(kernel, -1, target="sim:sm_80")(x), np.cumsum(x, 0))
