"""A kernel five times as long takes about five times the work to compile, however it is long."""

from collections import Counter

import pytest
from helpers import count_calls

import tilewright as tw
import tilewright.language as T
from tilewright.ir.report import Report
from tilewright.passes.portable import fast_variant, scheduling_passes
from tilewright.targets.cpu.compiler import passes
from tilewright.targets.cpu.isa import portable_instruction_set
from tilewright.targets.cpu.module import KernelModule

MATRIX = T.Tensor((8192, 16))


def tile():
    return T.alloc_shared((16, 16), "float32")


@T.macro
def tiles(X, Y, steps):
    held = [tile() for _ in steps]
    for s in steps:
        T.copy(X[s * 16, 0], held[s])
    for s in steps:
        T.copy(held[s], Y[s * 16, 0])


@T.macro
def loops(X, Y, steps):
    t, most = tile(), T.alloc_fragment(16, "float32")
    T.copy(X[0, 0], t)
    for s in steps:
        T.reduce_max(t, most)
        for i, j in T.Parallel(16, 16):
            t[i, j] -= most[i] * X[s, j]
    T.copy(t, Y[0, 0])


@T.macro
def one_parallel_loop(X, Y, steps):
    start, rows = T.cast(X[0, 0], "int32"), [T.alloc_fragment(16, "float32") for _ in steps]
    for j in T.Parallel(16):
        for s in steps:
            rows[s][j] = X[start + s, j]
            Y[start + s, j] = rows[s][j] * 2


@T.macro
def products(X, Y, steps, k=0):
    acc = T.alloc_fragment((16, 16), "float32")
    T.clear(acc)
    for s in steps:
        t = tile()
        T.copy(X[s * 64 + k * 16, 0], t)
        T.gemm(t, t, acc)
    T.copy(acc, Y[k * 16, 0])


@T.macro
def one_pipelined_loop(X, Y, steps):
    for k in T.Pipelined(4, num_stages=2):
        products(X, Y, steps, k)


@T.macro
def conditions(X, Y, steps):
    for k in T.Pipelined(4, num_stages=2):
        for s in steps:
            wanted = X[k, s % 3]
            if wanted > 0:
                t = tile()
                T.copy(X[s * 64 + k * 16, 0], t)
                T.copy(t, Y[s * 64 + k * 16, 0])


@T.macro
def parts_of_a_tile(X, Y, steps):
    rows = T.alloc_shared((len(steps), 16), "float32")
    for k in T.Pipelined(4, num_stages=2):
        for s in steps:
            T.copy(X[s * 4 + k, :], rows[s, :])
        T.copy(rows, Y[k * len(steps), 0])


@T.macro
def in_place(X, Y, steps):
    for k in T.Pipelined(4, num_stages=2):
        for s in steps:
            t = tile()
            T.copy(X[s * 64 + k * 16, 0], t)
            T.copy(t, X[s * 64 + k * 16, 0])


@T.macro
def threads(X, Y, steps):
    thread = T.get_thread_binding()
    for s in steps:
        x = X[s, thread]
        Y[0, thread] += x * x


@T.macro
def exchanges(X, Y, steps):
    thread = T.get_thread_binding()
    value = T.alloc_var("float32", X[0, thread])
    for s in steps:
        value += T.shfl_xor(value, s % 8)
    Y[0, thread] = value


def program(body, length):
    """Without a body, it has many launches."""

    @T.prim_func
    def kernel(X: MATRIX, Y: MATRIX):
        for _ in [None] * (1 if body else length):
            with T.Kernel(1, threads=32):
                (body or in_place)(X, Y, list(range(length if body else 1)))

    return fast_variant(kernel.function)


def work(function):
    """The Python calls that each stage makes, and the size of the LLVM IR."""
    found, isa, schedule, report = Counter(), portable_instruction_set("avx2"), tw.Schedule(), Report("", "")

    def counted(stage, *args):
        calls, result = count_calls(stage, *args)
        found[getattr(stage, "func", stage).__name__] += calls
        return result

    for pipeline in (scheduling_passes(schedule, report), passes(isa, schedule, report)):
        rewritten = function
        for rewrite in pipeline:
            rewritten = counted(rewrite, rewritten)
    return found, str(counted(KernelModule, rewritten, isa, report).module).count("\n")


BODIES = [tiles, loops, one_parallel_loop, products, one_pipelined_loop, conditions, parts_of_a_tile, in_place]


@pytest.mark.slow
@pytest.mark.parametrize("body", [*BODIES, threads, exchanges, None])
def test_the_work_grows_in_step_with_the_kernel(body):
    (short, few_lines), (long, lines) = (work(program(body, length)) for length in (12, 60))
    assert lines < 6 * few_lines
    # A stage that is quadratic grows 25 times. One that does next to nothing may have had nothing to do before.
    assert {stage: calls / short[stage] for stage, calls in long.items() if calls > 8 * short[stage] + 20_000} == {}
