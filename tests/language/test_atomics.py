"""Atomic accesses."""

import numpy as np
import pytest
from helpers import assert_same, assert_same_signs, extreme, whole, zeros_and_worse

import tilewright as tw
import tilewright.language as T


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int32", "uint8"])
def test_atomics_from_many_blocks(target, dtype):
    @T.prim_func
    def kernel(X: T.Tensor((40, 21), dtype), Bins: T.Tensor((40, 21), "int32"), Out: T.Tensor((5, 21), dtype)):
        with T.Kernel(40) as b:
            tile = T.alloc_fragment(21, dtype)
            T.copy(X[b, :], tile)
            T.atomic_add(Out[0, 0], tile, use_tma=True)
            T.atomic_max(Out[1, :], X[b, :], memory_order="acq_rel")
            T.atomic_add(Out[2, 3:9], 2)
            for i in T.Parallel(21):
                T.atomic_add(Out[3, Bins[b, i]], X[b, i] % 2 if "int" in dtype else 1)
                if X[b, i] > 1:
                    T.atomic_min(Out[4, 0], X[b, i])

    x, bins = abs(whole((40, 21))).astype(dtype), whole((40, 21), "int32", seed=1) * 3
    out, expected = np.zeros((5, 21), dtype), np.zeros((5, 21))
    out[4] = expected[4] = 9
    expected[0], expected[1], expected[2, 3:9], expected[4, 0] = x.astype(float).sum(0), x.max(0), 80, 2
    np.add.at(expected[3], bins[bins >= 0], x[bins >= 0] % 2 if "int" in dtype else 1)
    tw.compile(kernel, target=target)(x, bins, out)
    assert_same(out, expected.astype(dtype))


def test_contended_atomics_lose_nothing_and_hand_out_each_ticket_once():
    @T.prim_func
    def kernel(Total: T.Tensor(1), Next: T.Tensor(1, "int32"), Tickets: T.Tensor((4000, 64), "int32")):
        with T.Kernel(4000, threads=64) as b:
            T.atomic_add(Total[0], 1)
            Tickets[b, T.get_thread_binding()] = T.atomic_add(Next[0], 1, return_prev=True)

    total = np.zeros(1, "f")
    tickets = tw.compile(kernel, -1)(total, np.zeros(1, np.int32))
    assert total[0] == 256_000 and (np.sort(tickets, None) == np.arange(256_000)).all()


def test_several_elements_at_a_time(run):
    @T.prim_func
    def kernel(X: T.Tensor(8), A: T.Tensor(8, "int8"), Out: T.Tensor(9)):
        with T.Kernel(1, threads=3):
            dot = T.alloc_local(1, "int32")
            T.clear(Out)
            T.atomic_addx2(Out[0], X[2])
            T.atomic_addx4(Out[4], X[3])
            dot[0] = 1000
            T.dp4a(A[0], A[4], dot[0])
            Out[8] = dot[0]

    a = np.array([100, -100, 3, 4, 100, 7, -2, 1], np.int8)
    assert run(kernel, np.arange(8, dtype="f"), a).tolist() == [6, 9, 0, 0, 9, 12, 15, 18, 10298]


def test_a_named_element_is_a_value_and_no_longer_an_origin(run):
    @T.prim_func
    def kernel(X: T.Tensor(4), Out: T.Tensor((2, 4))):
        with T.Kernel(1):
            first = X[0]
            T.clear(Out)
            T.atomic_add(Out[0, :], first)
            T.atomic_add(Out[1, :], X[0])

    assert run(kernel, np.arange(1, 5, dtype="f")).tolist() == [[1, 1, 1, 1], [1, 2, 3, 4]]


def test_an_atomic_on_a_local_array_is_the_threads_own(run):
    @T.prim_func
    def kernel(Out: T.Tensor((4, 3), "int32")):
        with T.Kernel(1, threads=4):
            own, tx = T.alloc_local(3, "int32"), T.get_thread_binding()
            T.fill(own, 1)
            T.atomic_add(own[0:2], 2)
            T.atomic_store(own[2], T.atomic_max(own[1], tx * 2, return_prev=True) + T.atomic_load(own[1]))
            T.copy(own, Out[tx, :])

    assert run(kernel).tolist() == [[3, 3, 6], [3, 3, 6], [3, 4, 7], [3, 6, 9]]


@pytest.mark.parametrize(("dtype", "update"), [("int8", T.atomic_add), ("float16", T.atomic_max)])
def test_a_narrow_atomic_does_not_race_with_the_rest_of_its_word(gpu, dtype, update):
    @T.prim_func
    def kernel(X: T.Tensor(128, dtype), Out: T.Tensor((2, 128), dtype)):
        with T.Kernel(1, threads=128):
            tile, thread = T.alloc_shared(128, dtype), T.get_thread_binding()
            tile[thread] = Out[1, thread] = X[thread]
            update(tile[thread], X[127 - thread])
            update(Out[1, thread], X[127 - thread])
            Out[0, thread] = tile[thread]

    x = (np.arange(128) % 50).astype(dtype)
    expected = x + x[::-1] if update is T.atomic_add else np.maximum(x, x[::-1])
    assert tw.compile(kernel, -1, target=gpu)(x).tolist() == [expected.tolist()] * 2


@pytest.mark.parametrize(("name", "dtype"), [("max", "float32"), ("min", "float32"), ("max", "float8_e5m2")])
def test_atomic_extremes_of_zeros_and_nan(target, name, dtype):
    x, update = zeros_and_worse(name, (12, 21), dtype), getattr(T, f"atomic_{name}")

    @T.prim_func
    def kernel(X: T.Tensor(x.shape, dtype), Out: T.Tensor((4, 12), dtype)):
        with T.Kernel(1, threads=32):
            along, across = T.alloc_shared(12, dtype), T.alloc_shared(12, dtype)
            reducer = T.alloc_reducer(12, dtype, name)
            for tile in (along, across, reducer):
                T.fill(tile, np.nan)
            for i, j in T.Parallel(12, 21):
                update(along[i], X[i, j])
                update(Out[0, i], X[i, j])
                T.reducer_update(reducer[i], X[i, j])
            for n in T.Parallel(12 * 21):
                update(across[n % 12], X[n % 12, n // 12])
            for row, tile in enumerate((along, across, reducer), 1):
                T.copy(tile, Out[row, :])

    tw.compile(kernel, target=target)(x, out := np.full((4, 12), np.nan, dtype))
    assert_same_signs(out, np.tile(extreme(name, x, 1), (4, 1)).astype(dtype))


def test_an_atomic_on_a_region_counts_once_unless_the_threads_differ(target):
    @T.prim_func
    def kernel(X: T.Tensor((64,), "int32"), One: T.Tensor((1,), "int32"), Out: T.Tensor((7, 2), "int32")):
        with T.Kernel(1, threads=64):
            t, alike, own = T.get_thread_binding(), T.alloc_local(2, "int32"), T.alloc_local(2, "int32")
            T.copy(X[2:4], alike)
            T.fill(own, X[t])
            T.atomic_add(One, X[t])
            T.atomic_add(Out[0, :], alike)
            T.atomic_add(Out[1, :], own)
            T.atomic_add(Out[2, :], X[t] * 2)
            T.atomic_add(Out[3 + t % 2, :], alike)
            T.atomic_add(Out[5, :], 1)
            if t < 3:
                T.atomic_add(Out[6, :], own[0] + 1)

    one, out = np.zeros(1, np.int32), np.zeros((7, 2), np.int32)
    tw.compile(kernel, target=target)(np.arange(1, 65, dtype=np.int32), one, out)
    assert one.tolist() == [2080]
    assert out.tolist() == [[3, 4], [2080] * 2, [4160] * 2, [96, 128], [96, 128], [1, 1], [9, 9]]


def test_an_atomic_on_a_region_counts_each_thread_that_control_lets_through(target):
    @T.prim_func
    def kernel(X: T.Tensor((128,), "int32"), Count: T.Tensor((1,), "int32"), Out: T.Tensor((8, 2), "int32")):
        with T.Kernel(1, threads=64):
            t, alike = T.get_thread_binding(), T.alloc_local(2, "int32")
            shared, fragment = T.alloc_shared(2, "int32"), T.alloc_fragment(2, "int32")
            for tile in (alike, shared, fragment):
                T.copy(X[2:4], tile)
            if X[t] > 24:
                T.atomic_add(Count, 1)
                T.atomic_add(Out[0, :], alike)
                T.atomic_add(Out[1, 0:1], shared[1])
            for _ in T.serial(t, 100, 64):
                T.atomic_add(Out[2, :], 1)
            if t % 32 == 0:
                T.atomic_add(Out[3, :], X[0:2])
            if t < 32:
                T.atomic_add(Out[4, :], shared)
                T.atomic_add(Out[5, :], fragment)
            if X[0] > 0:
                T.atomic_add(Out[6, :], alike)
            if t >= 5:
                T.thread_return()
            T.atomic_add(Out[7, :], 1)

    count, out = np.zeros(1, np.int32), np.zeros((8, 2), np.int32)
    tw.compile(kernel, target=target)(np.arange(1, 129, dtype=np.int32), count, out)
    assert count.tolist() == [40]
    assert out.tolist() == [[120, 160], [160, 0], [100, 100], [1, 2], [3, 4], [3, 4], [3, 4], [5, 5]]
