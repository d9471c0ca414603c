"""Planted faults in kernels whose blocks wait."""

import threading

import numpy as np
import pytest
from helpers import assert_same, refused, whole
from waiting import counter_barrier, look_back_scan, stream_sums

import tilewright as tw
import tilewright.language as T

BLOCKS = 12


def interpret(kernel, x, *sizes):
    return tw.compile(kernel, -1, target="interpret")(x, *(np.zeros(size, np.int32) for size in sizes))


PATTERNS = {
    "barrier": lambda **orders: interpret(counter_barrier(BLOCKS, 1, **orders), whole((BLOCKS, 40), "int32"), 1),
    "scan": lambda **orders: interpret(look_back_scan(BLOCKS, **orders), whole(BLOCKS * 48, "int32"), BLOCKS),
    "locks": lambda **orders: interpret(stream_sums(3, 7, BLOCKS, **orders), whole((3, 7, 16), "int32"), 3, 3),
}


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_missing_release_or_acquire_is_a_race(pattern, caplog):
    PATTERNS[pattern]()
    PATTERNS[pattern](release="seq_cst", acquire="acq_rel")
    assert not caplog.text
    for planted in ({"release": "relaxed"}, {"acquire": "relaxed"}, {"release": "acquire", "acquire": "release"}):
        with pytest.raises(tw.KernelError, match=r"(?s)race on \w+\[.*too weak"):
            PATTERNS[pattern](**planted)


def test_a_kernel_that_names_no_order_gets_a_warning(caplog):
    x = whole((3, 7, 16), "int32")
    assert_same(interpret(stream_sums(3, 7, BLOCKS, None, None), x, 3, 3), x.sum(1, dtype=np.int32))
    assert "race on Begun" in caplog.text and "too weak" in caplog.text


def test_a_barrier_that_opens_early_is_a_race():
    with pytest.raises(tw.KernelError, match=r"(?s)race on X\[.*Nothing orders"):
        PATTERNS["barrier"](absent=1)


def test_a_deadlock_names_each_wait():
    threads = threading.active_count()
    with refused(r"(?s)blocks \(0,\), .* and 7 more wait on A.*block \(11,\) waits on B.*B\[0\]", tw.KernelError):

        @T.prim_func
        def kernel(A: T.Tensor(1, "int32"), B: T.Tensor(1, "int32")):
            with T.Kernel(BLOCKS, threads=1) as b:
                if b < BLOCKS - 1:
                    while T.atomic_load(A[0]) == 0:  # here
                        pass
                    T.atomic_store(B[0], 1)
                else:
                    while T.atomic_load(B[0]) == 0:
                        pass
                    T.atomic_store(A[0], 1)

        tw.compile(kernel, target="interpret")(*np.zeros((2, 1), np.int32))
    assert threading.active_count() <= threads


def test_a_barrier_for_more_blocks_than_a_gpu_holds(monkeypatch):
    monkeypatch.setattr("tilewright.interpreter.residents._MOST_RESIDENT", 10)
    with pytest.raises(tw.KernelError, match=r"(?s)deadlock.*the barrier's wait.*other 2 blocks cannot start"):
        PATTERNS["barrier"]()
    PATTERNS["scan"]()


def test_a_block_that_misses_a_grid_barrier():
    with refused(r"deadlock: blocks \(0,\), \(2,\) wait", tw.KernelError):

        @T.prim_func
        def kernel(Out: T.Tensor(3)):
            with T.Kernel(3) as b:
                if b != 1:
                    T.sync_grid()  # here
                Out[b] = 1

        tw.compile(kernel, -1, target="interpret")()


@pytest.mark.parametrize("blocks", [2, BLOCKS])
def test_a_grid_barrier_orders_no_more_than_it_should(blocks):
    @T.prim_func
    def kernel(X: T.Tensor(blocks, "int32")):
        with T.Kernel(blocks) as b:
            mine = T.alloc_var("int32", X[b])
            T.sync_grid()
            X[b] = mine + X[b - 1] + 1
            T.sync_grid()

    with pytest.raises(tw.KernelError, match="race on X"):
        tw.compile(kernel, target="interpret")(np.zeros(blocks, np.int32))


def test_waiting_does_not_count_towards_the_limit_on_iterations(monkeypatch):
    monkeypatch.setattr("tilewright.interpreter.machine._MOST_WHILE_ITERATIONS", 50)

    @T.prim_func
    def kernel(Count: T.Tensor(1, "int32")):
        with T.Kernel(2, threads=1) as b:
            if b == 0:
                while T.atomic_load(Count[0]) < 200:
                    pass
                T.atomic_add(Count[0], 1)
            else:
                for _ in T.serial(200):
                    T.atomic_add(Count[0], 1)

    tw.compile(kernel, target="interpret")(count := np.zeros(1, np.int32))
    assert count[0] == 201
