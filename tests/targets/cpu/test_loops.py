"""Fused reductions, gathered rows, trimmed edges and overlapped reads, against the interpreter and NumPy."""

import numpy as np
import pytest
from helpers import assert_same, whole

import tilewright as tw
import tilewright.language as T
from tilewright.ir.operators import Op
from tilewright.ir.report import Report
from tilewright.ir.statements import If
from tilewright.ir.traversal import walk
from tilewright.passes.manager import run_passes
from tilewright.passes.portable import fast_variant
from tilewright.targets.cpu.compiler import passes
from tilewright.targets.cpu.isa import best_instruction_set


def kinds(kernel):
    return {remark["kind"] for remark in kernel.explain().to_dict()["remarks"]}


@pytest.mark.parametrize("length", [5, 300])
def test_a_reduction_runs_in_the_loop_that_makes_its_elements(native, length):
    @T.prim_func
    def kernel(X: T.Tensor((6, length)), Y: T.Tensor((6, length)), Z: T.Tensor((6, 3))):
        with T.Kernel(3) as b:
            x, squares = T.alloc_fragment((2, length), "float32"), T.alloc_fragment((2, length), "float32")
            total, peak, worst = (T.alloc_fragment(2, "float32") for _ in range(3))
            T.copy(X[b * 2, 0], x)
            T.reduce_max(x, peak)
            T.reduce_min(x, worst, nan_propagate=True)
            for i, j in T.Parallel(2, length):
                squares[i, j] = T.if_then_else(T.isnan(x[i, j]), 0, x[i, j] - peak[i])
            T.fill(total, 1)
            T.reduce_sum(squares, total, clear=False)
            for i, j in T.Parallel(2, length):
                Y[b * 2 + i, j] = x[i, j] + total[i]
            for n, found in enumerate((total, peak, worst)):
                T.copy(found, Z[b * 2 : b * 2 + 2, n])

    x = whole((6, length))
    x[1, 3] = np.nan
    compiled, peak = tw.compile(kernel, [1, 2], target=native), np.nanmax(x, 1)
    total = np.nansum(x - peak[:, None], 1) + 1
    y, z = compiled(x)
    assert_same(y, x + total[:, None])
    assert_same(z, np.stack([total, peak, x.min(1)], 1))
    assert {"fused", "prefetched"} <= kinds(compiled)


def test_a_statement_that_links_two_loops_keeps_them_apart(native):
    @T.prim_func
    def kernel(X: T.Tensor((40,)), Y: T.Tensor((40,))):
        with T.Kernel(1):
            x, last = T.alloc_shared(40, "float32"), T.alloc_shared(1, "float32")
            for i in T.Parallel(40):
                x[i] = X[i] * 2
            last[0] = x[39]
            for i in T.Parallel(40):
                Y[i] = x[i] - last[0]

    x = whole(40)
    assert_same(tw.compile(kernel, -1, target=native)(x), 2 * (x - x[39]))


def test_gathered_rows_are_checked_one_by_one(native):
    @T.prim_func
    def kernel(X: T.Tensor((9, 50)), Rows: T.Tensor((7,), "int32"), Y: T.Tensor((7, 40))):
        with T.Kernel(1):
            for i, j in T.Parallel(7, 40):
                Y[i, j] = X[Rows[i], i * i - 3 + j]

    x, rows = whole((9, 50)), np.array([3, -1, 8, 9, 0, 2**31 - 1, 5], "int32")
    assert_same(tw.compile(kernel, -1, target=native)(x, rows), tw.compile(kernel, -1, target="interpret")(x, rows))


def test_a_ragged_loop_stops_early_only_if_nothing_else_would_notice(native):
    n = T.dynamic("n")

    @T.prim_func
    def kernel(X: T.Tensor((n,)), Y: T.Tensor((n,)), Count: T.Tensor((1,), "int32")):
        with T.Kernel(T.ceildiv(n, 64)) as b:
            for i in T.Parallel(64):
                Y[b * 64 + i] = X[b * 64 + i] + 1
                T.atomic_add(Count[0], 1)

    x, y, count = whole(70), np.zeros(70, "float32"), np.zeros(1, "int32")
    tw.compile(kernel, target=native)(x, y, count)
    assert_same(y, x + 1)
    assert count[0] == 128


def test_the_edge_of_a_stencil_is_tested_once_for_all_of_its_taps():
    n = T.dynamic("n")

    @T.prim_func
    def kernel(X: T.Tensor((n,)), Y: T.Tensor((n,))):
        with T.Kernel(T.ceildiv(n, 16)) as b:
            for i in T.Parallel(16):
                Y[b * 16 + i] = sum(X[b * 16 + i + tap] for tap in range(-9, 10))

    lowered = run_passes(fast_variant(kernel.function), passes(best_instruction_set(), tw.Schedule(), Report("", "")))
    (edge,) = (stmt.condition for stmt in walk(lowered.body) if isinstance(stmt, If))
    assert edge.op is Op.AND and Op.AND not in {test.op for test in edge.args}
    assert_same(tw.compile(kernel, -1)(whole(70)), np.convolve(whole(70), np.ones(19, "float32"), "same"))


def test_the_idle_lanes_of_an_atomic_maximum_leave_a_nan_alone(native):
    @T.prim_func
    def kernel(X: T.Tensor(19), Most: T.Tensor(1)):
        with T.Kernel(1):
            for i in T.Parallel(19):
                T.atomic_max(Most[0], X[i])

    most = np.full(1, np.nan, "float32")
    tw.compile(kernel, target=native)(np.full(19, np.nan, "float32"), most)
    assert np.isnan(most[0])


def test_a_long_row_is_cut_at_its_edge(native):
    length = T.dynamic("length")

    @T.prim_func
    def kernel(X: T.Tensor(length), Y: T.Tensor((3, 512))):
        with T.Kernel(3) as block:
            T.annotate_safe_value({X: 7})
            for j in T.Parallel(512):
                Y[block, j] = X[block * 512 + j - 40] + j

    compiled = tw.compile(kernel, -1, target=native)
    for size in (0, 33, 472, 700):
        padded = np.pad(x := whole(size), (40, 1536), constant_values=7)
        assert_same(compiled(x), padded[:1536].reshape(3, 512) + np.arange(512, dtype="f"))


@pytest.mark.skipif(best_instruction_set().name == "neon", reason="it reads x86's assembly")
def test_a_blocks_position_is_not_divided_out_again_in_its_loops():
    rows, columns = T.dynamic("rows", "int64"), T.dynamic("columns", "int64")

    @T.prim_func
    def doubled(X: T.Tensor((rows, columns), "float32"), Y: T.Tensor((rows, columns), "float32")):
        with T.Kernel(T.ceildiv(columns, 1024), rows) as (bx, row):
            for j in T.Parallel(1024):
                Y[row, bx * 1024 + j] = X[row, bx * 1024 + j] * 2

    kernel, x = tw.compile(doubled, out_idx=-1, target="cpu"), whole((3, 2500), "float32")
    assert_same(kernel(x), x * 2)
    assert kernel.get_kernel_source().count("\tdivq") <= 2
