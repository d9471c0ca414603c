"""Hints are accepted, and change nothing."""

import numpy as np
from helpers import assert_same, noise

import tilewright.language as T


def test_scratch_hints_and_if_blocks(run):
    n = T.dynamic("n")

    @T.prim_func
    def kernel(X: T.Tensor(n), Out: T.Tensor(n)):
        middle = T.alloc_global((n,), "float32")
        T.annotate_pass_configs({"anything": 1})
        with T.Kernel(n) as b:
            tile = T.alloc_shared(4, "float32")
            T.annotate_layout({tile: T.Layout((4,), lambda i: 3 - i)})
            T.use_swizzle(10, order="col")
            T.assume(n > 0)
            T.annotate_restrict_buffers(X, Out)
            T.no_set_max_nreg()
            T.pdl_sync()
            with T.If(X[b] > 0):
                with T.Then():
                    middle[b] = X[b]
                with T.Else():
                    middle[b] = 7
            T.sync_threads()
        with T.Kernel(n) as b:
            Out[b] = middle[n - 1 - b]

    x = noise(9)
    assert_same(run(kernel, x), np.where(x > 0, x, 7)[::-1])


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
