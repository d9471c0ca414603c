"""Second names, hints and small relatives; and the check that no public name goes untested."""

import re
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same, formulas_of, noise

import tilewright.language as T


def test_every_public_name_appears_in_a_test():
    source = "".join(path.read_text() for path in Path(__file__).parent.parent.rglob("*.py"))
    assert [name for name in T.__all__ if not re.search(rf'(T\.|"){name}\b', source)] == []


def test_second_names():
    assert (T.double, T.uint, T.short, T.long, T.handle) == ("float64", "uint32", "int16", "int64", "int64")
    assert (T.alloc_buffer, T.im2col, T.gemm_v2, T.symbolic) == (T.alloc_global, T.c2d_im2col, T.gemm, T.dynamic)


def test_fast_math_and_division_by_name(run):
    meanings = {
        lambda a, b: T.__sin(a) + T.__cos(b) + T.__tan(a): lambda a, b: np.sin(a) + np.cos(b) + np.tan(a),
        lambda a, b: T.__exp10(a) + T.__log10(b) + T.__log2(b): lambda a, b: 10**a + np.log10(b) + np.log2(b),
        lambda a, b: T.floordiv(T.Cast("int32", a * 9), -2): lambda a, b: np.trunc(a * 9) // -2,
        lambda a, b: T.floormod(T.Cast("int32", a * 9), -4): lambda a, b: np.trunc(a * 9) % -4,
        lambda a, b: T.cdiv(T.Cast("int32", a * 9), -3): lambda a, b: np.ceil(np.trunc(a * 9) / -3),
    }
    a, b = np.linspace(-1, 1, 20, dtype="f"), np.linspace(1, 9, 20, dtype="f")
    found = formulas_of(run, list(meanings), a, b, "float32")
    np.testing.assert_allclose(found, [meaning(a, b) for meaning in meanings.values()], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("pair", [T.float16x2, T.float32x2])
def test_the_other_two_lane_operations(run, pair):
    half = pair.removesuffix("x2")

    @T.prim_func
    def kernel(X: T.Tensor((2, 10), half), Out: T.Tensor(10, half)):
        with T.Kernel(1):
            x, out = T.view(X, (2, 5), pair), T.view(Out, (5,), pair)
            for i in T.Parallel(5):
                out[i] = T.min2(T.mul2(x[0, i], x[1, i]), T.sub2(x[0, i], x[1, i]))

    x = noise((2, 10), half)
    assert_same(run(kernel, x), np.minimum(x[0] * x[1], x[0] - x[1]))


def test_loops_by_other_names_among_hints(run):
    @T.macro
    def append(digits: T.LocalBuffer((1,), "int64"), unused: T.FragmentBuffer((1,), "int64"), digit):
        digits[0] = digits[0] * 10 + digit

    @T.prim_func
    def kernel(Out: T.Tensor((2, 3), "int64")):
        T.func_attr({"global_symbol": "main"})
        T.annotate_compile_flags(["-O3"])
        with T.Kernel(2, 3, threads=(4, 2)):
            digits = T.alloc_local(1, "int64")
            for hint in (T.annotate_min_blocks_per_sm, T.inc_max_nreg, T.dec_max_nreg, T.annotate_consumer_reg_alloc):
                hint(24)
            T.annotate_producer_reg_dealloc(24)
            T.annotate_l2_hit_ratio({Out: 0.5})
            T.set_max_nreg(240, 1)
            T.disable_warp_group_reg_alloc()
            T.pdl_trigger()
            digits[0] = T.get_block_extents()[1] + T.get_thread_extents()[0]
            for loop in (T.Serial, T.Unroll, T.Vectorized, T.vectorized, T.parallel):
                for i in loop(1, 3):
                    append(digits, None, i)
            bx, by = T.get_block_bindings()
            Out[bx, by] = digits[0] + bx * by

    assert (run(kernel) == 71212121212 + np.outer(range(2), range(3))).all()


def test_an_odd_reduction(run):
    @T.prim_func
    def kernel(Out: T.Tensor(1)):
        with T.Kernel(1, threads=128):
            numbers, total = T.alloc_fragment(48, "float32"), T.alloc_fragment(1, "float32")
            for i in T.Parallel(48):
                numbers[i] = i + 1
            T.reduce_sum(numbers, total)
            T.copy(total, Out)

    assert run(kernel).tolist() == [1176]
