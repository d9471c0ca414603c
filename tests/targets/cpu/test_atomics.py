"""Atomic updates of tensors: rows under locks, and each thread's own copy of a small tensor."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import assert_same, slow, whole
from scheduled import said

import tilewright as tw
import tilewright.language as T


def index_add(width, dtype="float32"):
    n, places = T.dynamic("n"), T.dynamic("places")

    @T.prim_func
    def kernel(Index: T.Tensor(n, "int64"), Rows: T.Tensor((n, width), dtype), Out: T.Tensor((places, width), dtype)):
        with T.Kernel(n) as row:
            for j in T.Parallel(width):
                T.atomic_add(Out[Index[row], j], Rows[row, j])

    return kernel


@pytest.mark.parametrize(("width", "dtype"), [(96, "float32"), slow(1037, "float32"), slow(70, "float16")])
@pytest.mark.parametrize("places", [3, 4000], ids=["own copies", "locks"])
def test_rows_are_added_at_an_index(native, width, dtype, places):
    index = np.random.default_rng(0).integers(-1, 5, 300) * (places // 3)
    rows, out = whole((300, width), dtype), np.ones((places, width), dtype)
    expected, inside = out.copy(), (index >= 0) & (index < places)
    np.add.at(expected, index[inside], rows[inside])
    (kernel := tw.compile(index_add(width, dtype), target=native))(index, rows, out)
    assert_same(out, expected)
    assert not kernel.explain().to_dict()["warnings"]


def test_different_kernels_that_run_at_once_lose_no_update():
    @T.prim_func
    def singly(Out: T.Tensor((4000, 96))):
        with T.Kernel(2000) as block:
            for j in T.Parallel(96):
                T.atomic_add(Out[10, (j * 7 + block) % 96], 1, return_prev=True)

    by_rows, by_elements, out = tw.compile(index_add(96)), tw.compile(singly), np.zeros((4000, 96), "f")
    index, rows = np.full(2000, 10), np.ones((2000, 96), "f")  # This row lies under two locks.
    calls = [lambda: by_rows(index, rows, out), lambda: by_elements(out)] * 10
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda call: call(), calls))
    assert (out[10] == 40_000).all() and out.sum() == 96 * 40_000


@pytest.mark.parametrize(
    ("op", "dtype"), [("add", "int32"), ("max", "float32"), slow("min", "int64"), slow("or", "uint8")]
)
def test_a_histogram_is_the_same_with_and_without_own_copies(native, op, dtype):
    n, bins = T.dynamic("n"), T.dynamic("bins")

    @T.prim_func
    def kernel(Where: T.Tensor(n, "int32"), X: T.Tensor(n, dtype), Out: T.Tensor(bins, dtype)):
        with T.Kernel(T.ceildiv(n, 64), threads=64) as block:
            if (at := block * 64 + T.get_thread_binding()) < n:
                getattr(T, f"atomic_{op}")(Out[Where[at]], X[at])

    compiled = tw.compile(kernel, target=native)
    assert "Out" in said(compiled.explain(), "privatised")
    for count, size in ((30_000, 50), (30, 5000), (0, 4)):
        where, x = np.random.default_rng(0).integers(0, size - 1, count, np.int32), whole(count, dtype)
        out = np.full(size, np.nan if dtype == "float32" else 2, dtype)
        {"add": np.add, "max": np.fmax, "min": np.minimum, "or": np.bitwise_or}[op].at(expected := out.copy(), where, x)
        compiled(where, x, out)
        assert_same(out, expected)


def test_a_tensor_that_the_launch_also_reads_is_updated_at_once(native):
    @T.prim_func
    def kernel(Out: T.Tensor(64, "int32"), Seen: T.Tensor(64, "int32")):
        with T.Kernel(64) as block:
            for _ in T.Parallel(100):
                T.atomic_add(Out[block], 1)
            Seen[block] = Out[block]

    assert (tw.compile(kernel, -1, target=native)(np.ones(64, np.int32)) == 101).all()


def test_a_serial_row_of_updates_is_vectorised(native):
    @T.prim_func
    def kernel(Index: T.Tensor(5, "int32"), Out: T.Tensor((3, 70))):
        with T.Kernel(5, threads=1) as row:
            for j in T.serial(70):
                T.atomic_add(Out[Index[row], j], j)

    (compiled := tw.compile(kernel, target=native))(np.int32([0, 2, 2, 0, 2]), out := np.zeros((3, 70), "f"))
    assert_same(out, np.outer([2, 0, 3], np.arange(70)).astype("f"))
    assert "along j" in said(compiled.explain(), "vectorised")


def test_a_tensor_of_no_axes_is_updated(target):
    @T.prim_func
    def kernel(X: T.Tensor((2, 64)), Total: T.Tensor(())):
        with T.Kernel(2) as row:
            for j in T.Parallel(64):
                T.atomic_add(Total[()], X[row, j])

    tw.compile(kernel, target=target)(x := whole((2, 64)), total := np.ones((), "f"))
    assert total == x.sum() + 1
