"""Many blocks that wait for each other, on few threads."""

import os
import signal
import threading

import numpy as np
import pytest
from helpers import assert_same, paused_collector, run_script, whole
from waiting import counter_barrier, look_back_scan, relay, swap_rows

import tilewright as tw
import tilewright.language as T
from tilewright.runtime.cpu.threads import deadlock_seconds


def barrier_of(blocks):
    x = expected = whole((blocks, 40), "int32")
    for _ in range(4):
        expected = expected + np.roll(expected, -1, 0)[:, ::-1]
    assert_same(tw.compile(counter_barrier(blocks, 4), -1, target="cpu")(x, np.zeros(1, np.int32)), expected)


@pytest.mark.parametrize("blocks", [304, pytest.param(5000, marks=pytest.mark.slow)])
def test_a_barrier_for_as_many_blocks_as_a_gpu_holds(blocks):
    barrier_of(blocks)


@pytest.mark.slow
def test_each_of_many_blocks_waits_for_the_next():
    x = whole((700, 96), "int32")
    found = tw.compile(relay(700, 1, T.atomic_load), -1, target="cpu")(x, np.zeros(700, np.int32))
    assert_same(found, np.cumsum(x[::-1], 0, np.int32)[::-1])


@pytest.mark.slow
def test_a_scan_of_far_more_blocks_than_are_ever_live():
    x = np.resize(whole(1001, "int32"), 100_000 * 48)
    found = tw.compile(look_back_scan(100_000), -1, target="cpu")(x, np.zeros(100_000, np.int32))
    assert np.array_equal(found, np.cumsum(x, dtype=np.int32))


@pytest.mark.slow
def test_a_grid_barrier_takes_any_grid():
    kernel = tw.compile(swap_rows(), target="cpu")
    for rows in (0, 1, 600):
        x = np.resize(whole(1001, "int8"), (rows, 1 << 14))
        kernel(swapped := x.copy())
        assert np.array_equal(swapped, x[::-1])


@pytest.mark.slow
@pytest.mark.parametrize("threads", [1, 7])
def test_any_number_of_threads_will_do(tmp_path, threads):
    script = f"""
        import sys
        sys.path[:0] = {[os.path.dirname(__file__), os.path.dirname(__file__) + "/../.."]}
        import test_waiting_blocks as tests
        tests.barrier_of(132)
        tests.test_a_scan_of_far_more_blocks_than_are_ever_live()
        print("done")
    """
    assert run_script(tmp_path, script, env=os.environ | {"TILEWRIGHT_NUM_THREADS": str(threads)}).strip() == "done"


@pytest.fixture(scope="module")
def waits_for_the_host():
    @T.prim_func
    def kernel(Flag: T.Tensor(1, "int32"), Seen: T.Tensor(132, "int32")):
        with T.Kernel(132) as b:
            while Flag[0] == 0:
                pass
            Seen[b] = Flag[0]

    return tw.compile(kernel, -1, target="cpu")


def test_another_thread_may_end_a_wait(waits_for_the_host):
    flag = np.zeros(1, np.int32)
    threading.Timer(0.05, flag.fill, [3]).start()
    assert waits_for_the_host(flag).tolist() == [3] * 132


def test_ctrl_c_ends_a_wait(waits_for_the_host):
    threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with paused_collector(), pytest.raises(KeyboardInterrupt):
            waits_for_the_host(np.zeros(1, np.int32))
    finally:
        signal.signal(signal.SIGINT, previous)
    assert waits_for_the_host(np.ones(1, np.int32)).tolist() == [1] * 132


@pytest.mark.parametrize("target", ["cpu"])
@pytest.mark.slow
def test_a_block_that_is_long_at_work_is_no_deadlock(target, impatient):
    @T.prim_func
    def kernel(Flag: T.Tensor(1, "int32"), Out: T.Tensor(3, "uint32")):
        with T.Kernel(3, threads=1) as b:
            state = T.alloc_var("uint32", 1)
            if b == 2:
                for _ in T.serial(1 << 26):
                    state = state * 1664525 + 1013904223
                T.atomic_store(Flag[0], 1 + T.int32(state % 2))
            while T.atomic_load(Flag[0]) == 0:
                pass
            Out[b] = T.atomic_load(Flag[0])

    assert tw.compile(kernel, -1, target=target)(np.zeros(1, np.int32)).tolist() == [2, 2, 2]


@pytest.mark.parametrize("setting", ["0", "soon", "nan"])
def test_a_bad_time_limit_is_refused(setting, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_DEADLOCK_SECONDS", setting)
    with pytest.raises(tw.DeviceError, match="must be a positive number"):
        deadlock_seconds()
