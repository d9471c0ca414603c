"""Operands that a loop walks against the grain are transposed in registers, up to any edge."""

import numpy as np
import pytest
from guard_pages import against_a_guard_page
from helpers import assert_same, slow, whole

import tilewright as tw
import tilewright.language as T

m, n = T.dynamic("m"), T.dynamic("n")
SIZES = [(64, 32), (37, 83), (3, 20), (70, 1)]


def compiled(program, target):
    """With the kinds of its warnings."""
    kernel = tw.compile(program, target=target)
    return kernel, {warning["kind"] for warning in kernel.explain().to_dict()["warnings"]}


@pytest.mark.parametrize("dtype", ["float32", slow("float16"), slow("int8"), slow("int64")])
def test_a_transposed_load_and_store_among_others(native, dtype):
    @T.prim_func
    def kernel(
        X: T.Tensor((n, m), dtype), Y: T.Tensor((m, n), dtype), Z: T.Tensor((m, n), dtype), W: T.Tensor((n, m), dtype)
    ):
        with T.Kernel(T.ceildiv(m, 32), T.ceildiv(n, 48)) as (by, bx):
            for i, j in T.Parallel(32, 48):
                row, column = by * 32 + i, bx * 48 + j
                W[column, row] = Y[row, column] + 1
                Z[row, column] = X[column, row] - Y[row, column]

    found, warnings = compiled(kernel, native)
    for size in SIZES:
        x, y = (against_a_guard_page(whole(shape).astype(dtype), at_end=True) for shape in (size[::-1], size))
        z, w = (against_a_guard_page(np.zeros_like(like), at_end=True) for like in (y, x))
        found(x, y, z, w)
        assert_same(z, x.T - y)
        assert_same(w, y.T + 1)
    assert "transpose" in warnings


@pytest.mark.parametrize("first", [0, -5, 50])
def test_what_lies_outside_reads_as_the_safe_value(native, first):
    @T.prim_func
    def kernel(X: T.Tensor((n, m)), Y: T.Tensor((64, 32)), start: T.int32):
        with T.Kernel(1):
            T.annotate_safe_value({X: 7})
            for i, j in T.Parallel(64, 32):
                Y[i, j] = 2 * X[j, start + i]

    found = tw.compile(kernel, target=native)
    for size in SIZES:
        x, y = against_a_guard_page(whole(size[::-1]), at_end=True), np.zeros((64, 32), np.float32)
        found(x, y, first)
        assert_same(y, 2 * np.pad(x.T, ((5, 120), (0, 32)), constant_values=7)[first + 5 :][:64, :32])


def test_an_iteration_sees_its_own_stores(native):
    @T.prim_func
    def kernel(X: T.Tensor((32, 32)), Y: T.Tensor((32, 32)), Z: T.Tensor((32, 32)), W: T.Tensor((32, 32))):
        with T.Kernel(1):
            for i, j in T.Parallel(32, 32):
                W[j, i] = X[i, j] + 1
                Y[i, j] = W[j, i] * 2
                Z[i, j] = Y[i, j] + W[j, i]

    x, (y, z, w) = whole((32, 32)), np.zeros((3, 32, 32), np.float32)
    tw.compile(kernel, target=native)(x, y, z, w)
    assert_same(np.stack([w.T, y, z]), [x + 1, 2 * x + 2, 3 * x + 3])


@pytest.mark.parametrize("fields", [3, slow(2)])
def test_short_records_are_taken_apart_and_put_together_with_no_scatter(native, fields):
    @T.prim_func
    def kernel(X: T.Tensor((fields, 96)), Y: T.Tensor((96, fields)), Z: T.Tensor((fields, 96))):
        with T.Kernel(1):
            for i, field in T.Parallel(96, fields):
                Y[i, field] = X[field, i] + 1
        with T.Kernel(1):
            for i, field in T.Parallel(96, fields):
                Z[field, i] = Y[i, fields - 1 - field] * 2

    found, warnings = compiled(kernel, native)
    x = whole((fields, 96))
    found(x, y := np.zeros_like(x.T, order="C"), z := np.zeros_like(x))
    assert_same(y, x.T + 1)
    assert_same(z, 2 * x[::-1] + 2)
    assert not warnings


@pytest.mark.parametrize("fields", [2, slow(3)])
def test_records_that_share_a_value_among_their_fields_need_no_scatter(native, fields):
    @T.prim_func
    def kernel(Scale: T.Tensor(96), X: T.Tensor((96, fields)), Y: T.Tensor((96, fields))):
        with T.Kernel(1):
            for i, field in T.Parallel(96, fields):
                Y[i, field] = Scale[i] * X[i, field] + field

    found, warnings = compiled(kernel, native)
    found(scale := whole(96), x := whole((96, fields), seed=1), y := np.zeros_like(x))
    assert_same(y, scale[:, None] * x + np.arange(fields, dtype="float32"))
    assert not warnings
