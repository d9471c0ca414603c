"""Serial loops keep many loads in flight, and their results keep their order."""

import re

import numpy as np
import pytest
from gpus import executed, figures, remarks, simulate
from helpers import assert_same, noise, on_each_vendor, slow, whole

import tilewright as tw
import tilewright.language as T


def gemv(length, loop=T.serial, threads=32):
    @T.prim_func
    def kernel(A: T.Tensor((threads, length)), X: T.Tensor((length,)), Y: T.Tensor((threads,))):
        with T.Kernel(1, threads=threads):
            total, tx = T.alloc_var("float32"), T.get_thread_binding()
            for k in loop(length):
                total += A[tx, k] * X[k]
            Y[tx] = total

    return kernel


def by_three(length):
    return T.unroll(length, unroll_factor=3)


def pipelined(length):
    return T.Pipelined(length, num_stages=3)


def in_order(a, x):
    return np.cumsum(np.pad(a * x, ((0, 0), (1, 0))), 1, dtype="float32")[:, -1]


@on_each_vendor
@pytest.mark.parametrize("loop", [slow(T.serial), slow(by_three), pipelined])
def test_a_sum_keeps_its_order_whatever_remains_of_the_last_group(target, loop):
    kernel = tw.compile(gemv(T.dynamic("n"), loop), -1, target=target)
    for length in (4, 32, 108):
        a, x = noise((32, length)), noise(length, seed=1)
        assert_same(kernel(a, x), in_order(a, x))


@pytest.mark.slow
@pytest.mark.parametrize("length", [2, 67])
@pytest.mark.parametrize("loop", [T.serial, T.unroll, pipelined])
@on_each_vendor
def test_a_constant_count_of_any_size(target, loop, length):
    a, x = noise((32, length)), noise(length, seed=1)
    assert_same(tw.compile(gemv(length, loop), -1, target=target)(a, x), in_order(a, x))


def test_neighbouring_iterations_share_wide_loads_that_all_come_before_the_first_use():
    kernel, a, x = tw.compile(gemv(128), -1, target="sim:sm_80"), noise((32, 128)), noise(128, seed=1)
    y, statistics = simulate(kernel, a, x)
    assert_same(y, in_order(a, x))
    assert executed(statistics, "ld.global") == executed(statistics, "ld.global.*v4") == 2 * 128 // 4
    assert kernel.get_kernel_source().partition("mul.rn.f32")[0].count("ld.global") == 16
    assert ".minnctapersm 1" in kernel.get_kernel_source()  # Or else ptxas sinks them again.
    assert remarks(kernel, "unrolled") == ["by 32, with 16 loads in flight"]


@pytest.mark.parametrize(("factor", "multiplications"), [(1, 1), (5, 5), (None, 40)])
def test_an_unroll_factor_is_honoured(factor, multiplications):
    kernel = tw.compile(gemv(40, lambda n: T.unroll(n, unroll_factor=factor)), target="cuda:sm_80")
    assert kernel.get_kernel_source().count("mul.rn.f32") == multiplications


def test_a_negative_unroll_factor_is_refused():
    with pytest.raises(tw.CompileError, match="`unroll_factor` cannot be negative"):
        gemv(40, lambda n: T.unroll(n, unroll_factor=-1))


def test_a_large_block_has_fewer_loads_in_flight_and_no_spills():
    kernel = tw.compile(gemv(4096, threads=1024), target="cuda:sm_80")
    assert remarks(kernel, "unrolled") == ["by 8, with 4 loads in flight"] and figures(kernel)["spilled_bytes"] == 0


@on_each_vendor
@pytest.mark.parametrize(("distance", "moves_loads"), [(-1, False), slow(-20, False), (0, True), slow(5, True)])
def test_a_load_passes_only_the_stores_that_miss_it(target, distance, moves_loads):
    @T.prim_func
    def kernel(X: T.Tensor((32, 80))):
        with T.Kernel(1, threads=32):
            tx = T.get_thread_binding()
            for k in T.serial(80):
                X[tx, k] = X[tx, k + distance] + 1

    compiled, x = tw.compile(kernel, target=target), whole((32, 80))
    expected = x.copy()
    for k in range(80):
        expected[:, k] = (expected[:, k + distance] if 0 <= k + distance < 80 else 0) + 1
    compiled(x)
    assert_same(x, expected)
    assert bool(remarks(compiled, "unrolled")) == moves_loads


@pytest.mark.slow
@on_each_vendor
def test_a_gather_under_a_condition_and_before_a_break(target):
    @T.prim_func
    def kernel(X: T.Tensor((8, 128)), Rows: T.Tensor((50,), "int32"), Y: T.Tensor((128,))):
        with T.Kernel(1):
            total = T.alloc_fragment(128, "float32")
            T.clear(total)
            for k in T.serial(50):
                row = Rows[k]
                if row == 99:
                    break
                if row >= 0:
                    for j in T.Parallel(128):
                        total[j] += X[row, j]
            T.copy(total, Y)

    compiled, x, rows = tw.compile(kernel, -1, target=target), whole((8, 128)), whole(50, "int32")
    rows[37] = 99
    assert_same(compiled(x, rows), x[rows[:37][rows[:37] >= 0]].sum(0))
    assert re.fullmatch(r"by \d+, with \d\d loads in flight", *remarks(compiled, "unrolled"))


@on_each_vendor
def test_a_pipelined_loop_over_fragments_is_double_buffered_and_its_gemm_still_clears(target):
    steps = T.dynamic("steps")

    @T.prim_func
    def kernel(A: T.Tensor((steps, 32, 16), "float16"), B: T.Tensor((16, 16), "float16"), C: T.Tensor((32, 16))):
        with T.Kernel(1, threads=64):
            a, b = T.alloc_fragment((32, 16), "float16"), T.alloc_shared((16, 16), "float16")
            product, total = (T.alloc_fragment((32, 16), "float32") for _ in range(2))
            T.copy(B, b)
            T.clear(total)
            for k in T.Pipelined(steps, num_stages=2):
                T.copy(A[k, :, :], a)
                T.gemm(a, b, product, clear_accum=True)
                for i, j in T.Parallel(32, 16):
                    total[i, j] += product[i, j]
            for i, j in T.Parallel(32, 16):
                C[i, j] = total[i, j] + product[i, j]

    compiled, a, b = (
        tw.compile(kernel, -1, target=target),
        whole((19, 32, 16), "float16"),
        whole((16, 16), "float16", 1),
    )
    assert_same(compiled(a, b), (a.sum(0) + a[-1]).astype("f") @ b.astype("f"))
    assert "in registers" in remarks(compiled, "pipelined")[0] and not remarks(compiled, "not pipelined")
