"""Sorting, selection and scans by a function, against NumPy's."""

import numpy as np
import pytest
from helpers import assert_same, on_each_kind_of_target, slow, whole

import tilewright as tw
import tilewright.language as T


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    """So that short lines are merged too."""
    monkeypatch.setattr("tilewright.language.sorting._RUN", 16)


def awkward(shape, dtype):
    """Many ties, and the type's extremes."""
    x, random = whole(shape, "int64").astype(dtype), np.random.default_rng(1)
    odd = [np.nan, -np.nan, np.inf, -np.inf, -0.0] if "float" in dtype else [np.iinfo(dtype).min, np.iinfo(dtype).max]
    return np.where(random.random(shape) < 0.1, random.choice(np.array(odd, dtype), shape), x)


def stable_order(x, axis, descending):
    if not descending:
        return np.argsort(x, axis, kind="stable")
    return np.flip(x.shape[axis] - 1 - np.argsort(np.flip(x, axis), axis, kind="stable"), axis)


@on_each_kind_of_target("cpu")
@pytest.mark.parametrize(
    ("shape", "dim", "dtype", "descending"),
    [((2, 70), -1, "float32", True), slow((150, 3), 0, "uint32", False), slow((9,), 0, "float64", False)],
)
def test_sort_is_stable(run, shape, dim, dtype, descending):
    @T.prim_func
    def kernel(X: T.Tensor(shape, dtype), Y: T.Tensor(shape, dtype), Order: T.Tensor(shape, "int64")):
        with T.Kernel(1):
            x = T.alloc_fragment(shape, dtype)
            T.copy(X, x)
            T.sort(x, indices=Order, dim=dim, descending=descending)
            T.copy(x, Y)

    y, order = run(kernel, x := awkward(shape, dtype))
    assert_same(order, stable_order(x, dim, descending))
    assert_same(y, np.take_along_axis(x, order, dim))


@on_each_kind_of_target("cpu")
@pytest.mark.parametrize(
    ("length", "k", "dtype", "largest"),
    [slow(601, 5, "float16", True), slow(1030, 1, "int64", False), slow(40, 40, "int8", True)],
)
def test_topk_is_the_start_of_a_sort(run, length, k, dtype, largest):
    @T.prim_func
    def kernel(X: T.Tensor((2, length), dtype), Values: T.Tensor((2, k), dtype), Order: T.Tensor((2, k), "int32")):
        with T.Kernel(2) as row:
            T.topk(X[row, :], Values[row, :], Order[row, :], largest=largest)

    x = awkward((2, length), dtype)
    x[1] = np.sort(whole(length, dtype))[:: 1 if largest else -1]
    values, order = run(kernel, x)
    assert_same(order, stable_order(x, 1, largest)[:, :k].astype(np.int32))
    assert_same(values, np.take_along_axis(x, order, 1))


@pytest.mark.slow
def test_topk_of_a_long_row():
    @T.prim_func
    def kernel(X: T.Tensor((3, 20011)), Order: T.Tensor((3, 20), "int64")):
        with T.Kernel(1):
            T.topk(X, None, Order)

    x = np.random.default_rng(0).normal(0, 9, (3, 20011)).round().astype("f")
    assert_same(tw.compile(kernel, -1)(x), stable_order(x, 1, True)[:, :20])


@on_each_kind_of_target("cpu")
@pytest.mark.parametrize(("dim", "nan_propagate"), [(1, False), slow(0, True)])
def test_the_first_extreme(run, dim, nan_propagate):
    kept = (12, 40)[1 - dim]

    @T.prim_func
    def kernel(X: T.Tensor((12, 40)), Out: T.Tensor((2, kept), "int32")):
        with T.Kernel(1):
            x, position = T.alloc_fragment((12, 40), "float32"), T.alloc_fragment(kept, "int32")
            T.copy(X, x)
            T.reduce_argmax(x, position, dim, nan_propagate)
            T.copy(position, Out[0, :])
            T.reduce_argmin(x, Out[1, :], dim, nan_propagate)

    x = awkward((12, 40), "float32")
    finders = (np.argmax, np.argmin) if nan_propagate else (np.nanargmax, np.nanargmin)
    assert run(kernel, x).tolist() == [find(x, dim).tolist() for find in finders]


@on_each_kind_of_target("cpu")
@pytest.mark.parametrize(("length", "width", "reverse"), [(37, 2, False), slow(530, 1, True), slow(40, 64, True)])
def test_a_linear_recurrence_is_a_scan_of_pairs(run, length, width, reverse):
    lines = T.Tensor((length, width), "int32")

    @T.prim_func
    def kernel(Decay: lines, X: lines, State: lines):
        with T.Kernel(1):
            decay = T.alloc_shared((length, width), "int32")
            T.associative_scan(lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), (Decay, X), (decay, State), 0, reverse)

    decay, x = whole((length, width), "int32") | 1, whole((length, width), "int32", 1)
    expected, state = np.empty_like(x), np.zeros(width, np.int32)
    for step in range(length)[:: -1 if reverse else 1]:
        expected[step] = state = state * decay[step] + x[step]
    assert_same(run(kernel, decay, x), expected)


def test_a_scan_in_place_along_rows():
    @T.prim_func
    def kernel(X: T.Tensor((3, 50), "float16")):
        with T.Kernel(1):
            T.associative_scan(T.min, X, dim=1)

    expected = np.minimum.accumulate(x := whole((3, 50), "float16") * whole((3, 50), "float16", 1), 1)
    tw.compile(kernel)(x)
    assert (x == expected).all()


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x, few: T.sort(x, few), "should be 4×300"),
        (lambda x, few: T.topk(few, x), "has 3 elements"),
        (lambda x, few: T.topk(x, None), "needs `values` or `indices`"),
        (lambda x, few: T.topk(x, None, few), "cannot hold positions up to 299"),
        (lambda x, few: T.reduce_argmax(x, few), "should be 4×1"),
        (lambda x, few: T.sort(T.alloc_local(4, "int32")), "cannot take"),
        (lambda x, few: T.associative_scan(lambda a, b: a[0], (x, x)), "must give 2 values"),
    ],
)
def test_misuse(misuse, message):
    with pytest.raises(tw.CompileError, match=message):

        @T.prim_func
        def kernel(X: T.Tensor((4, 300)), Few: T.Tensor((4, 3), "int8")):
            with T.Kernel(1):
                misuse(X, Few)
