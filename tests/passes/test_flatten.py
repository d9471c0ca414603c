"""A nest of reduction loops becomes one loop, with one pipeline fill and no division in it."""

import itertools

import numpy as np
import pytest
from helpers import assert_same, whole
from scheduled import check

import tilewright as tw
import tilewright.language as T
from tilewright.ir.expressions import Apply, Const
from tilewright.ir.operators import Op
from tilewright.ir.statements import For, Gemm
from tilewright.ir.traversal import expressions, subexpressions, walk

X, TABLE = whole((5, 5, 4, 4)), np.array([3, 0, 4, 9, 2], np.int32)
SQUARES = X @ X


def hot_loops(function):
    loops = (stmt for stmt in walk(function.body) if isinstance(stmt, For))
    return [loop for loop in loops if any(isinstance(stmt, Gemm) for stmt in walk(loop.body))]


def divisions(loop):
    """Those that follow the loop's counter, and are not shifts or masks."""
    parts = subexpressions(expr for stmt in walk(loop.body) for expr in expressions(stmt))
    found = (part for part in parts if isinstance(part, Apply) and part.op in (Op.FLOORDIV, Op.FLOORMOD))
    moving = (part for part in found if loop.var in part.variables)
    return [part for part in moving if not (isinstance(by := part.args[1], Const) and by.value.bit_count() == 1)]


def convolution(channels, size=5):
    @T.prim_func
    def kernel(X: T.Tensor((size, size, channels)), W: T.Tensor((3, 3, channels, 8)), Y: T.Tensor((size, size, 8))):
        with T.Kernel(size) as y:
            patch, weights = T.alloc_shared((size, 4), "float32"), T.alloc_shared((4, 8), "float32")
            acc = T.alloc_fragment((size, 8), "float32")
            T.clear(acc)
            for r, s in T.grid(3, 3):
                for c in T.Pipelined(T.ceildiv(channels, 4), num_stages=3):
                    T.copy(X[y + r - 1, s - 1, c * 4], patch)
                    T.copy(W[r, s, c * 4, 0], weights)
                    T.gemm(patch, weights, acc)
            T.copy(acc, Y[y, 0, 0])

    return kernel


@pytest.mark.parametrize(
    ("channels", "coalesce"), [(10, True), (10, False), (4, True), (T.dynamic("channels"), True)], ids=str
)
def test_a_direct_convolution_fills_its_pipeline_once(channels, coalesce):
    count, schedule = channels if isinstance(channels, int) else 10, tw.Schedule(coalesce=coalesce)
    x, w = whole((5, 5, count)), whole((3, 3, count, 8), seed=1)
    scheduled = check(convolution(channels), (x, w, whole((5, 5, 8))), schedule=schedule, native=False)
    padded, compiled = np.pad(x, [(1, 1), (1, 1), (0, 0)]), tw.compile(convolution(channels), -1, schedule=schedule)
    expected = sum(padded[r : r + 5, s : s + 5] @ w[r, s] for r in range(3) for s in range(3))
    assert_same(scheduled.results[0][-1], expected)
    assert_same(compiled(x, w), expected)
    assert compiled.explain().to_dict()["launches"][0]["pipeline_fills_per_block"] == (1 if coalesce else 9)
    assert "fills per block" not in str(compiled.explain())
    assert len(hot_loops(scheduled.function)) == (1 if coalesce else 3)
    for function in (scheduled.function, compiled._executable.lowered().lowered):
        assert not divisions(hot_loops(function)[-1])


def nested(nest):
    """`nest(step, table, n, m)` writes the loops, and `step(r, c)` adds the square of `X[r, c]`."""

    @T.prim_func
    def kernel(X: T.Tensor((5, 5, 4, 4)), table: T.Tensor(5, "int32"), n: T.int32, m: T.int32, Y: T.Tensor((4, 4))):
        with T.Kernel(1, threads=4):
            a, acc = T.alloc_shared((4, 4), "float32"), T.alloc_fragment((4, 4), "float32")
            T.clear(acc)
            nest(lambda r, c: (T.copy(X[r, c, :, :], a), T.gemm(a, a, acc)), table, n, m)
            T.copy(acc, Y)

    return kernel


def calls(*sizes):
    return [(X, TABLE, n, m, np.zeros((4, 4), np.float32)) for n, m in sizes or [(4, 3), (0, 2), (3, -1), (5, 1)]]


def test_run_time_extents_may_be_zero_or_negative():
    @T.macro
    def nest(step, table, n, m):
        for r in range(n):
            for c in T.Pipelined(m, num_stages=3):
                step(r, c)

    scheduled = check(nested(nest), *calls(*itertools.product((-2, 0, 1, 3), (-3, 0, 1, 5))))
    for *_, n, m, y in scheduled.results:
        assert_same(y, SQUARES[: max(n, 0), : max(m, 0)].sum((0, 1)))
    (loop,) = hot_loops(scheduled.function)
    assert not divisions(loop)


@T.macro
def with_bindings(step, table, n, m):
    for r in range(n):
        row = table[r]
        count = table[4] + m
        for c in T.Pipelined(count, num_stages=3):
            step(row, c)


@T.macro
def with_a_condition(step, table, n, m):
    for r in range(n):
        if table[r] > 0:
            for c in T.Pipelined(m, num_stages=2):
                step(r, c)


@T.macro
def with_starts_and_steps(step, table, n, m):
    for r in range(n, -1, -2):
        for c in T.Pipelined(1, m + 1, num_stages=4):
            step(r, c)


@T.macro
def with_continue(step, table, n, m):
    for r in T.Pipelined(n, num_stages=3):
        for c in range(3):
            if r == c:
                continue
            step(r, c)


@T.macro
def four_deep(step, table, n, m):
    for p, q, r in T.grid(2, n, 3):
        for c in T.Pipelined(m, num_stages=3):
            step(p + r, q - c)


@pytest.mark.parametrize(
    "nest", [with_bindings, with_a_condition, with_starts_and_steps, with_continue, four_deep], ids=lambda f: f.__name__
)
def test_what_coalesces(nest):
    scheduled = check(nested(nest), *calls())
    (loop,) = hot_loops(scheduled.function)
    assert scheduled.ahead and not divisions(loop) and not scheduled.said("not coalesced")


@T.macro
def triangular(step, table, n, m):
    for r in range(n):
        for c in T.Pipelined(r, num_stages=3):
            step(r, c)


@T.macro
def with_break(step, table, n, m):
    for r in range(n):
        for c in T.Pipelined(m, num_stages=3):
            if c > r:
                break
            step(r, c)


@T.macro
def changing_its_binding(step, table, n, m):
    for r in range(n):
        row = table[r]
        for c in T.Pipelined(m, num_stages=3):
            step(row, c)
            table[r] = c


@T.macro
def with_work_between(step, table, n, m):
    for r in range(n):
        step(r, r)
        for c in T.Pipelined(m, num_stages=3):
            step(r, c)


@pytest.mark.parametrize(
    ("nest", "reason"),
    [
        (triangular, "its extent changes with the loop around it Give it a fixed extent"),
        (with_break, "a `break` leaves it Put the rest"),
        (changing_its_binding, "table is read between the loops, and may be written inside them Read it"),
        (with_work_between, "does other work too, so its pipeline restarts"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_what_stays_a_nest_and_why(nest, reason):
    scheduled = check(nested(nest), *calls())
    assert len(hot_loops(scheduled.function)) == 2 and reason in scheduled.said("not coalesced")


def test_threads_with_different_extents_stay_in_step():
    @T.prim_func
    def kernel(Y: T.Tensor((3, 2), "int32")):
        with T.Kernel(1, threads=2):
            thread, cells = T.get_thread_binding(), T.alloc_shared(2, "int32")
            T.clear(cells)
            for r in range(3):
                for _ in T.Pipelined(1 + 2 * thread, num_stages=2):
                    cells[thread] += 1
                    Y[r, thread] = cells[1 - thread]

    scheduled = check(kernel, (np.zeros((3, 2), np.int32),))
    assert scheduled.results[0][0].tolist() == [[1, 1], [4, 2], [7, 3]]
    assert "differs from thread to thread" in scheduled.said("not coalesced")


def test_a_raw_address_is_not_read_when_the_nest_is_empty():
    @T.prim_func
    def kernel(where: T.ptr, n: T.int32, Y: T.Tensor((5, 3), "int32")):
        offsets = T.make_tensor(where, (1,), "int32")
        with T.Kernel(1):
            for r in range(n):
                offset = offsets[0]
                for c in T.Pipelined(3, num_stages=2):
                    Y[r, c] = offset + c

    y = np.zeros((5, 3), np.int32)
    assert check(kernel, (0, 0, y), (TABLE.ctypes.data, 5, y)).results[1][-1].tolist() == [[3, 4, 5]] * 5
