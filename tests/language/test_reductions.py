"""Reductions, scans and reducers."""

import numpy as np
import pytest
from helpers import assert_same, assert_same_signs, extreme, on_each_kind_of_target, refused, whole, zeros_and_worse

import tilewright.language as T


@pytest.mark.parametrize("space", [T.alloc_shared, T.alloc_local])
def test_the_remaining_reductions(run, space):
    operations = [T.reduce_absmax, T.reduce_abssum, T.reduce_bitand, T.reduce_bitor, T.reduce_bitxor]

    @T.prim_func
    def kernel(X: T.Tensor((2, 3, 19), "int32"), Out: T.Tensor((6, 3), "int32")):
        with T.Kernel(1):
            tile, result = space((2, 3, 19), "int32"), space(3, "int32")
            T.copy(X, tile)
            for row, operation in enumerate(operations):
                operation(tile[1, :, :], result, dim=2)
                T.copy(result, Out[row, :])
            T.reduce(tile[0, :, :], result, "sum", -1, False)
            T.copy(result, Out[5, :])

    x = whole((2, 3, 19), "int32") * 4 + 1
    bitwise = [op.reduce(x[1], 1) for op in (np.bitwise_and, np.bitwise_or, np.bitwise_xor)]
    assert (
        run(kernel, x).tolist()
        == np.array([abs(x[1]).max(1), abs(x[1]).sum(1), *bitwise, bitwise[2] + x[0].sum(1)]).tolist()
    )


@pytest.mark.parametrize("reverse", [False, True])
def test_scans(run, reverse):
    @T.prim_func
    def kernel(X: T.Tensor((11, 19)), Out: T.Tensor((2, 11, 19))):
        with T.Kernel(1):
            tile, peaks = T.alloc_shared((11, 19), "float32"), T.alloc_fragment((11, 19), "float16")
            T.copy(X, tile)
            T.cummax(tile, peaks, dim=-1, reverse=reverse)
            T.cumsum(tile, reverse=reverse)
            T.copy(tile, Out[0, :, :])
            T.copy(peaks, Out[1, :, :])

    x, step = whole((11, 19)), -1 if reverse else 1
    assert_same(
        run(kernel, x), np.stack([x[::step].cumsum(0)[::step], np.maximum.accumulate(x[:, ::step], 1)[:, ::step]])
    )


def test_reducers_count_each_element_once(run):
    @T.prim_func
    def kernel(X: T.Tensor((5, 37), "float16"), Out: T.Tensor((3, 37))):
        with T.Kernel(1, threads=256):
            rows = T.alloc_reducer(5, "float32", replication="all")
            peak, columns = T.alloc_reducer(1, "float32", op="max"), T.alloc_reducer(37, "float32")
            result = T.alloc_fragment(37, "float32")
            T.clear(Out)
            T.clear(rows)
            T.fill(peak, -T.infinity("float32"))
            T.reducer_init(columns, 100)
            for i, j in T.Parallel(5, 37):
                rows[i] += X[i, j] * 2
                peak[0] = T.max(X[i, j], peak[0])
                T.reducer_update(columns[j], X[i, j])
            T.finalize_reducer(rows)
            T.finalize_reducer(peak)
            T.finalize_reducer(columns, result)
            T.copy(rows, Out[0, 0])
            T.copy(peak, Out[1, 0])
            T.copy(result, Out[2, :])

    x, expected = whole((5, 37), "float16"), np.zeros((3, 37), "f")
    expected[0, :5], expected[1, 0], expected[2] = 2 * x.sum(1), x.max(), x.sum(0) + 100
    assert_same(run(kernel, x), expected)


def test_a_reducer_may_be_updated_in_any_way_and_by_threads(run):
    @T.prim_func
    def kernel(X: T.Tensor(40), Out: T.Tensor(4)):
        with T.Kernel(1, threads=40):
            chained, by_thread = T.alloc_reducer(1, "float32"), T.alloc_reducer(1, "float32")
            peak = T.alloc_reducer(1, "float32", "max")
            for reducer in (chained, by_thread, peak, Out):
                T.clear(reducer)
            for i in T.Parallel(40):
                chained[0] = 1 + chained[0] - X[i] + 2
            for i in T.Parallel(40):
                if X[i] > peak[0]:
                    peak[0] = X[i]
            by_thread[0] += X[T.get_thread_binding()]
            for i in T.Parallel(1):
                T.atomic_add(Out[3 + i], 1)
            T.atomic_add(Out[3:4], 1)
            Out[0], Out[1], Out[2] = chained[0], by_thread[0], peak[0]

    x = whole(40)
    assert run(kernel, x).tolist() == [120 - x.sum(), x.sum(), x.max(), 2]


def test_a_threads_own_reduction_follows_the_rules_of_a_blocks(run):
    @T.prim_func
    def kernel(X: T.Tensor((3, 3), "float16"), Out: T.Tensor((3, 3), "float16")):
        with T.Kernel(1, threads=2):
            own, result = T.alloc_local((3, 3), "float16"), T.alloc_local(3, "float16")
            T.copy(X, own)
            T.reduce_max(own, result, nan_propagate=True)
            T.copy(result, Out[0, :])
            T.reduce_max(own, result)
            T.copy(result, Out[1, :])
            T.reduce_sum(own, own[2, :])
            T.copy(own[2, :], Out[2, :])

    x = np.array([[2048, 1, 1], [1, np.nan, 2], [3, 4, 5]], "e")
    assert_same(run(kernel, x), np.stack([x.max(1), np.nanmax(x, 1), x.sum(1, "f").astype("e")]))


def test_booleans_are_counted_by_a_warp_and_scanned_by_a_maximum(run):
    @T.prim_func
    def kernel(X: T.Tensor(32, "bool"), Count: T.Tensor(1, "int32"), Seen: T.Tensor(32, "bool")):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared(32, "bool")
            Count[0] = T.warp_reduce_sum(X[T.get_thread_binding()])
            T.copy(X, tile)
            T.cummax(tile)
            T.copy(tile, Seen)

    x = np.arange(32) % 5 == 3
    count, seen = run(kernel, x)
    assert count[0] == x.sum() and seen.tolist() == np.maximum.accumulate(x).tolist()


def test_threads_may_take_several_statements_to_update_a_reducer(run):
    @T.prim_func
    def kernel(X: T.Tensor(40), Out: T.Tensor(2)):
        with T.Kernel(1, threads=32):
            sums, own = T.alloc_reducer(2, "float32"), T.alloc_local(1, "float32")
            T.clear(sums)
            sums[0] += T.shfl_xor(X[T.get_thread_binding()], 1)
            for i in T.Parallel(40):
                old = sums[1]
                own[0] = X[i]
                sums[1] = old + own[0]
            T.copy(sums, Out)

    assert run(kernel, np.arange(40, dtype="f")).tolist() == [496, 780]


def test_threads_cannot_test_a_reducer_and_then_set_it():
    with refused("can only combine a value into a reducer"):

        @T.prim_func
        def kernel(X: T.Tensor(40)):
            with T.Kernel(1):
                peak, own = T.alloc_reducer(1, "float32", "max"), T.alloc_local(1, "float32")
                for i in T.Parallel(40):  # here
                    own[0] = X[i]
                    if own[0] > peak[0]:
                        peak[0] = own[0]


@pytest.mark.parametrize(("name", "dtype"), [("max", "float32"), ("min", "float64"), ("max", "float8_e5m2")])
def test_extremes_of_zeros_and_infinities(run, name, dtype):
    x, reduce = zeros_and_worse(name, (32, 21), dtype), getattr(T, f"reduce_{name}")

    @T.prim_func
    def kernel(X: T.Tensor(x.shape, dtype), Turned: T.Tensor((21, 32), dtype), Out: T.Tensor((5, 32), dtype)):
        with T.Kernel(1, threads=32):
            tile, turned = T.alloc_shared(x.shape, dtype), T.alloc_shared((21, 32), dtype)
            result, row, one = T.alloc_shared((3, 32), dtype), T.alloc_local(21, dtype), T.alloc_local(1, dtype)
            T.copy(X, tile)
            T.copy(Turned, turned)
            reduce(tile, result[0, :], dim=1)
            reduce(turned, result[1, :], dim=0)
            reduce(tile[:, :10], result[2, :], dim=1)
            reduce(turned[10:, :], result[2, :], dim=0, clear=False)
            T.copy(result, Out[:3, :])
            t = T.get_thread_binding()
            T.copy(X[t, :], row)
            reduce(row, one)
            Out[3, t] = one[0]
            for r in T.serial(32):
                total = getattr(T, f"warp_reduce_{name}")(X[r, T.min(t, 20)])
                if t == r:
                    Out[4, t] = total

    expected = extreme(name, x, 1)
    expected[0] = expected[1]  # Nothing but NaN gives the starting value.
    assert_same_signs(run(kernel, x, x.T.copy()), np.tile(expected, (5, 1)).astype(dtype))


@pytest.mark.parametrize("dtype", ["float32", "float8_e5m2"])
def test_running_maxima_of_zeros_and_infinities(run, dtype):
    x = zeros_and_worse("max", (12, 40), dtype)

    @T.prim_func
    def kernel(X: T.Tensor(x.shape, dtype), Out: T.Tensor(x.shape, dtype)):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared(x.shape, dtype)
            T.copy(X, tile)
            T.cummax(tile, dim=1)
            T.copy(tile, Out)

    started = np.where(np.isnan(x.astype(float)), -np.inf, x.astype(float))
    expected = np.stack([extreme("max", started[:, : n + 1], 1) for n in range(40)], 1)
    assert_same_signs(run(kernel, x), expected.astype(dtype))


@on_each_kind_of_target("interpret")
def test_a_scan_may_write_to_a_tensor(run):
    @T.prim_func
    def kernel(X: T.Tensor((4, 8)), Out: T.Tensor((2, 4, 8))):
        with T.Kernel():
            tile = T.alloc_fragment((4, 8), "float32")
            T.copy(X, tile)
            T.cumsum(tile, Out[1, :, :], dim=1)

    x = whole((4, 8))
    assert_same(run(kernel, x), [0 * x, x.cumsum(1)])
