"""Atomic accesses."""

import numpy as np
import pytest
from helpers import assert_same, whole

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
