"""Fragments that serial loops walk over, row by row or column by column, stay in registers."""

import numpy as np
import pytest
from gpus import figures, remarks
from helpers import assert_same, noise, on_each_vendor, slow, whole

import tilewright as tw
import tilewright.language as T


def walking(steps, rows, columns):
    """`steps` works on the fragment `x`, and on `m`, which has its rows' maxima."""

    @T.prim_func
    def kernel(X: T.Tensor((2 * rows - 3, columns)), Y: T.Tensor((2 * rows - 3, columns))):
        with T.Kernel(2) as b:
            x, m = T.alloc_fragment((rows, columns), "float32"), T.alloc_fragment(rows, "float32")
            T.copy(X[b * rows, 0], x)
            T.reduce_max(x, m, dim=1)
            steps(x, m, T.min(rows, 2 * rows - 3 - b * rows))
            T.copy(x, Y[b * rows, 0])

    return kernel


@T.macro
def by_rows(x, m, count):
    for i in T.serial(x.shape[0]):
        shift = m[i] + 1
        for j in T.Parallel(x.shape[1]):
            x[i, j] -= shift


@T.macro
def by_columns(x, m, count):
    for j in T.serial(x.shape[1] - 1, -1, -1):
        for i in T.Parallel(x.shape[0]):
            x[i, j] -= m[i] + 1


@T.macro
def serial_inside(x, m, count):
    for i in T.Parallel(x.shape[0]):
        shift = m[i] + 1
        for j in T.serial(x.shape[1]):
            x[i, j] -= shift


@T.macro
def all_serial(x, m, count):
    for i, j in T.grid(*x.shape):
        x[i, j] -= m[i] + 1


@T.macro
def with_a_reduction_for_each_row(x, m, count):
    row, peak = T.alloc_fragment(x.shape[1], "float32"), T.alloc_fragment(1, "float32")
    for i in T.serial(count):
        T.copy(x[i, :], row)
        T.reduce_max(row, peak, dim=0)
        m[i] = peak[0]
        for j in T.Parallel(x.shape[1]):
            x[i, j] = row[j] - m[i] - 1


@T.macro
def triangular(x, m, count):
    for i in T.serial(1, x.shape[0]):
        if m[i] < 3:
            continue
        for j in T.Parallel(i):
            x[i, j] = 9


@T.macro
def summing_down(x, m, count):
    for i in T.serial(1, x.shape[0]):
        for j in T.Parallel(x.shape[1]):
            x[i, j] += x[i - 1, j] + m[i]


@T.macro
def summing_across(x, m, count):
    for i in T.Parallel(x.shape[0]):
        total = T.alloc_var("float32")
        for j in T.serial(x.shape[1]):
            total += x[i, j]
            x[i, j] = total


@T.macro
def written_out(x, m, count):
    for i in list(range(x.shape[0])):
        for j in T.Parallel(x.shape[1]):
            x[i, j] -= m[i] + 1


@T.macro
def until_a_break(x, m, count):
    for i in T.serial(x.shape[0]):
        if i >= count:
            break
        for j in T.Parallel(x.shape[1]):
            x[i, j] -= m[i] + 1


@T.macro
def keeping_the_last_row(x, m, count):
    row = T.alloc_fragment(x.shape[1], "float32")
    for i in T.serial(x.shape[0]):
        for j in T.Parallel(x.shape[1]):
            row[j] = x[i, j]
    for i, j in T.Parallel(*x.shape):
        x[i, j] -= row[j]


def shifted(x):
    return x - x.max(1, keepdims=True) - 1


def summed_down(x):
    return np.cumsum(x + x.max(1, keepdims=True), 0) - x[0].max()


def under_the_diagonal(x):
    return np.where(np.tri(*x.shape, -1, dtype=bool) & (x.max(1, keepdims=True) >= 3), 9, x)


@on_each_vendor
@pytest.mark.parametrize(
    ("steps", "shape", "reference"),
    [
        slow(by_rows, (16, 96), shifted),
        slow(by_columns, (20, 33), shifted),
        slow(serial_inside, (8, 256), shifted),
        slow(all_serial, (16, 32), shifted),
        (with_a_reduction_for_each_row, (12, 64), shifted),
        slow(triangular, (16, 16), under_the_diagonal),
        (summing_down, (8, 256), summed_down),
        slow(summing_across, (128, 16), lambda x: np.cumsum(x, 1)),
        slow(written_out, (4, 128), shifted),
        slow(until_a_break, (8, 128), shifted),
        slow(keeping_the_last_row, (8, 100), lambda x: x - x[-1]),
    ],
    ids=lambda value: getattr(value, "__name__", "").strip("<>"),
)
def test_a_walk_keeps_its_fragments_in_registers(target, steps, shape, reference):
    kernel, rows = tw.compile(walking(steps, *shape), -1, target=target), shape[0]
    x = whole((2 * rows - 3, shape[1]))
    blocks = np.pad(x, ((0, 3), (0, 0))).reshape(2, *shape)
    assert_same(kernel(x), np.concatenate([reference(block) for block in blocks])[:-3])
    assert not remarks(kernel, "layout") and figures(kernel)["spilled_bytes"] == 0


@pytest.mark.slow
@on_each_vendor
def test_a_softmax_by_rows_between_two_gemms_stays_in_the_accumulators_layout(target):
    @T.prim_func
    def kernel(Q: T.Tensor((64, 32), "float16"), V: T.Tensor((64, 32), "float16"), Out: T.Tensor((64, 32))):
        with T.Kernel(1, threads=256 if "gfx" in target else 128):
            q, v = T.alloc_shared((64, 32), "float16"), T.alloc_shared((64, 32), "float16")
            scores, p = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64, 64), "float16")
            out = T.alloc_fragment((64, 32), "float32")
            peak, total = T.alloc_fragment(64, "float32"), T.alloc_fragment(64, "float32")
            T.copy(Q, q)
            T.copy(V, v)
            T.gemm(q, v, scores, transpose_B=True, clear_accum=True)
            T.reduce_max(scores, peak, dim=1)
            for i in T.serial(64):
                for j in T.Parallel(64):
                    scores[i, j] = T.exp(scores[i, j] - peak[i])
                    p[i, j] = scores[i, j]
            T.reduce_sum(scores, total, dim=1)
            T.gemm(p, v, out, clear_accum=True)
            for j in T.serial(32):
                for i in T.Parallel(64):
                    Out[i, j] = out[i, j] / total[i]

    compiled, (q, v) = tw.compile(kernel, -1, target=target), noise((2, 64, 32), "float16") / 2
    weights = np.exp(q.astype(float) @ v.T)
    np.testing.assert_allclose(compiled(q, v), weights / weights.sum(1, keepdims=True) @ v, atol=2e-3)
    assert not remarks(compiled, "layout") and len(remarks(compiled, "interchanged")) == 2
