"""Tensors are vectorised along the axis that is contiguous, transposes fold, and spelling does not matter."""

import itertools

import numpy as np
import pytest
from helpers import assert_same, noise, whole
from scheduled import check, said

import tilewright as tw
import tilewright.language as T
from tilewright.ir.statements import Copy
from tilewright.ir.traversal import walk


def stored_as(array, order):
    """The same values, with the axes lying in memory in that order."""
    return array.transpose(order).copy().transpose(np.argsort(order))


def like(array):
    return T.StridedTensor(array.shape, [stride // array.itemsize for stride in array.strides], array.dtype)


def warnings(func):
    return [warning["kind"] for warning in tw.compile(func, target="cpu").explain().to_dict()["warnings"]]


@pytest.mark.parametrize(
    "order", [(1, 0), *list(itertools.permutations(range(3)))[1:4], (2, 1, 0), (0, 2, 3, 1), (3, 1, 2, 0)], ids=str
)
def test_a_permuted_tensor_is_walked_along_its_contiguous_axis(order):
    x = stored_as(whole((19, 17, 18, 16)[: len(order)]), order)
    tile = (16, *x.shape[1:])

    @T.prim_func
    def kernel(X: like(x), Y: like(x)):
        with T.Kernel(2) as b:
            values, sums = T.alloc_fragment(tile, "float32"), T.alloc_fragment(tile[:-1], "float32")
            corner = (b * 16, *[0] * (x.ndim - 1))
            T.copy(X[corner], values)
            T.reduce_sum(values, sums)
            for at in T.Parallel(*tile):
                values[tuple(at)] = values[tuple(at)] * at[0] + sums[tuple(at[:-1])]
            T.copy(values, Y[corner])

    y, compiled = np.zeros_like(x), tw.compile(kernel, target="cpu")
    rows = (np.arange(19, dtype=np.float32) % 16).reshape(-1, *[1] * (x.ndim - 1))
    expected = x * rows + x.sum(-1, keepdims=True)
    assert_same(check(kernel, (x, y), native=False).results[0][1], expected)
    compiled(x, y)
    assert_same(y, expected)
    assert not compiled.explain().to_dict()["warnings"]
    assert ("contiguous along axis" in said(compiled.explain(), "layout")) == (order[-1] != x.ndim - 1)


def test_column_major_operands_and_results_of_a_product_with_run_time_sizes():
    m, n, k = T.dynamic("m n k")

    @T.prim_func
    def kernel(
        A: T.StridedTensor((m, k), (1, m)), B: T.StridedTensor((k, n), (1, k)), C: T.StridedTensor((m, n), (1, m))
    ):
        with T.Kernel(T.ceildiv(m, 16), T.ceildiv(n, 32)) as (y, x):
            a, b = T.alloc_shared((16, 8), "float32"), T.alloc_shared((8, 32), "float32")
            acc = T.alloc_fragment((16, 32), "float32")
            T.clear(acc)
            for step in T.Pipelined(T.ceildiv(k, 8), num_stages=2):
                T.copy(A[y * 16, step * 8], a)
                T.copy(B[step * 8, x * 32], b)
                T.gemm(a, b, acc)
            T.copy(acc, C[y * 16, x * 32])

    a, b, c = (np.asfortranarray(whole(shape)) for shape in ((21, 19), (19, 40), (21, 40)))
    assert_same(check(kernel, (a, b, c)).results[0][-1], a @ b)


def test_scans_atomics_and_threads_follow_a_turned_tile():
    x = np.asfortranarray(whole((8, 4)))

    @T.prim_func
    def kernel(X: like(x), Y: like(x)):
        with T.Kernel(1, threads=4):
            thread, tile = T.get_thread_binding(), T.alloc_shared((8, 4), "float32")
            T.copy(X, tile)
            T.cumsum(tile, dim=1)
            T.atomic_add(tile[7, thread], tile[thread, 1])
            for i, j in T.Parallel(8, 4):
                Y[i, j] = tile[i, j] + thread

    assert check(kernel, (x, np.zeros_like(x))).said("layout")


def through_tiles(body):
    @T.prim_func
    def kernel(X: T.Tensor((32, 32)), Y: T.Tensor((32, 32))):
        with T.Kernel(1):
            a, b, c = (T.alloc_shared((32, 32), "float32") for _ in range(3))
            body(X, Y, a, b, c)

    return kernel


def test_two_transposes_cancel():
    def body(X, Y, a, b, c):
        T.copy(X, a), T.transpose(a, b), T.transpose(b, c), T.copy(c, Y)

    x, kernel = whole((32, 32)), through_tiles(body)
    scheduled = check(kernel, (x, x * 0))
    copies = [stmt for stmt in walk(scheduled.function.body) if isinstance(stmt, Copy)]
    assert_same(scheduled.results[0][1], x)
    assert [copy.source.axes == copy.target.axes for copy in copies] == [True, True] and not warnings(kernel)


def test_a_transpose_folds_into_a_product():
    def body(X, Y, a, b, c):
        T.copy(X, a), T.transpose(a, b), T.gemm(a, b, c, clear_accum=True), T.copy(c, Y)

    x, kernel = whole((32, 32)), through_tiles(body)
    scheduled = check(kernel, (x, x * 0))
    assert_same(scheduled.results[0][1], x @ x.T)
    assert sum(isinstance(stmt, Copy) for stmt in walk(scheduled.function.body)) == 2 and not warnings(kernel)


def test_a_transpose_that_is_left_and_a_strided_access_get_warnings():
    @T.macro
    def strided(X, Y, a, b, c):
        for i in T.Parallel(32):
            Y[0, i] = X[i, 3]

    assert warnings(through_tiles(lambda X, Y, a, b, c: (T.transpose(X, a), T.copy(a, Y)))) == ["transpose"]
    report = tw.compile(through_tiles(strided), target="cpu").explain()
    assert "X is accessed an element at a time" in said(report, "strided") and "contiguous axis" in said(
        report, "strided"
    )


def spelled(formula):
    n = T.dynamic("n")

    @T.prim_func
    def kernel(X: T.Tensor((n, 64)), K: T.Tensor(64, "int32"), Y: T.Tensor((n, 64))):
        with T.Kernel(n) as b:
            for i in T.Parallel(64):
                Y[b, i] = formula(X, K, n, b, i)

    return tw.compile(kernel, -1, target="cpu")


@pytest.mark.parametrize(
    "formulas",
    [
        [
            lambda X, K, n, b, i: X[b, i] + 1,
            lambda X, K, n, b, i: X[b + 1 - 1, (i * 8 + 3) // 8] + 1,
            lambda X, K, n, b, i: X[(b * 64 + i) // 64, (b * 64 + i) % 64] + 1,
            lambda X, K, n, b, i: X[(i * n + b) % n, (i * n + b) // n] + 1,
            lambda X, K, n, b, i: X[b, i // 6 * 6 + i % 6] + 1,
            lambda X, K, n, b, i: X[b, (i >> 3 << 3) + (i & 7)] + 1,
        ],
        [
            lambda X, K, n, b, i: X[b, i] * X[b, i],
            lambda X, K, n, b, i: T.pow(X[b, i], 2),
            lambda X, K, n, b, i: X[b, i] ** 2.0,
        ],
        [lambda X, K, n, b, i: X[b, i] ** 3, lambda X, K, n, b, i: T.pow(X[b, i], T.float32(3))],
        [lambda X, K, n, b, i: X[b, i] * K[i], lambda X, K, n, b, i: X[b, i] * (K[i] + 1 - 1)],
    ],
    ids=["indices", "square", "cube", "data"],
)
def test_two_spellings_give_the_same_code(formulas):
    first, *others = map(spelled, formulas)
    for kernel in others:
        for stage in ("tile", "asm"):
            assert kernel.get_kernel_source(stage=stage) == first.get_kernel_source(stage=stage)


def test_a_whole_float_power_keeps_its_type_and_its_special_values():
    x = np.float32([*noise(58), 0, -0.0, np.inf, -np.inf, np.nan, -2]).reshape(1, 64)
    k = np.arange(64, dtype=np.int32) * 1000
    assert_same(spelled(lambda X, K, n, b, i: X[b, i] ** 3.0 + X[b, i] ** 0.0)(x, k), x * x * x + 1)
    assert_same(spelled(lambda X, K, n, b, i: K[i] ** 2.0)(x, k), k[None].astype(np.float32) ** 2)
