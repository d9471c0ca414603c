"""A signal's handler runs while a kernel does, and the kernel ends if the handler raises."""

import signal
from contextlib import contextmanager

import numpy as np
import pytest
import torch  # noqa: F401  (So that launches run on its OpenMP threads.)
from helpers import paused_collector, run_script

import tilewright as tw
import tilewright.language as T

Word = T.Tensor(1, "int32")


@T.macro
def churn(value):
    return (value ^ (value >> 3)) * 7 + 1


@T.prim_func
def endless(X: Word, count: T.int64):
    with T.Kernel(1):
        odd = T.alloc_var("int32", 1)
        while odd != 0:
            odd += 2
            X[0] = churn(X[0]) + odd


@T.prim_func
def last_block_endless(X: Word, count: T.int64):
    with T.Kernel(2, threads=1) as b:
        value, turns = T.alloc_var("int32", b), T.alloc_var("int64", 0)
        while turns < T.if_then_else(b == 0, 1 << 22, count):
            value, turns = churn(value), turns + 1
        T.atomic_max(X[0], value)


@T.prim_func
def many_blocks(X: Word, count: T.int64):
    with T.Kernel(count, threads=1) as b:
        T.atomic_max(X[0], churn(T.int32(b)))


@T.prim_func
def long_loops(X: Word, count: T.int64):
    with T.Kernel(1):
        for _, _, _ in T.grid(count, 1000, 1000):
            X[0] = churn(X[0])


@T.prim_func
def long_vector_loop(X: Word, count: T.int64):
    with T.Kernel(1):
        top = T.alloc_reducer(1, "int32", op="max", replication="all")
        T.clear(top)
        for i in T.Parallel(count):
            top[0] = T.max(top[0], churn(T.int32(i)))
        T.finalize_reducer(top)
        X[0] = top[0]


@T.prim_func
def many_launches(X: Word, count: T.int64):
    for _ in T.serial(count):
        with T.Kernel(1):
            X[0] = churn(X[0])


@T.prim_func
def printing(X: Word, count: T.int64):
    with T.Kernel(1, threads=1):
        for _ in T.serial(count):
            T.print(X[0])


@contextmanager
def alarm(handler):
    previous = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    try:
        with paused_collector():
            yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


@pytest.mark.parametrize(
    "program",
    [endless, last_block_endless, many_blocks, long_loops, long_vector_loop, many_launches, printing],
    ids=lambda program: program.function.name,
)
def test_ctrl_c_ends_a_kernel(program, capsys):
    kernel = tw.compile(program, target="cpu")
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt), alarm(signal.default_int_handler):
            kernel(np.zeros(1, np.int32), 1 << 50)


def test_a_kernel_goes_on_after_a_handler_that_does_not_raise():
    @T.prim_func
    def waiting(Flag: Word, Turns: T.Tensor(1, "int64")):
        with T.Kernel(1, threads=1):
            for _ in T.serial(T.int64(1 << 50)):
                if T.atomic_load(Flag[0]) != 0:
                    break
                Turns[0] += 1

    flag, turns = np.zeros(1, np.int32), np.zeros(1, np.int64)
    kernel = tw.compile(waiting, target="cpu")
    with alarm(lambda *_: flag.fill(1)):
        kernel(flag, turns)
    assert flag == 1 and turns > 0


def test_a_real_ctrl_c_ends_a_kernel_on_our_own_threads(tmp_path):
    script = """
        import os, signal, threading
        import numpy as np, tilewright as tw, tilewright.language as T

        @T.prim_func
        def endless(X: T.Tensor(2, "int32")):
            with T.Kernel(2) as b:
                while X[b] != 1:
                    X[b] += 2

        kernel = tw.compile(endless, target="cpu")
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            kernel(np.zeros(2, np.int32))
        except KeyboardInterrupt:
            print(kernel(np.full(2, -9, np.int32)))
    """
    assert run_script(tmp_path, script).strip() == "[]"
