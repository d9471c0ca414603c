"""Hints are accepted, and change nothing."""

import numpy as np
from helpers import assert_same, noise, on_each_kind_of_target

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


@on_each_kind_of_target("interpret")
def test_a_plan_of_roles_and_supplied_source_change_nothing(run):
    @T.prim_func
    def kernel(X: T.Tensor(8), Out: T.Tensor(8)):
        T.annotate_host_mapped_buffers(X)
        with T.Kernel(prelude="#include <stdio.h>", cluster_dims=(1, 1, 1), name="relay"):
            tile, total = T.alloc_shared(8, "float32"), T.alloc_reducer(1, "float32")
            load = [
                T.WSSync.producer_acquire("tile"),
                T.WSOpRef("load"),
                T.WSSync(T.WSSyncKind.PRODUCER_COMMIT, "tile"),
            ]
            assert all(isinstance(step, T.WSInstr) for step in load) and load[0].kind is T.WSSyncKind.PRODUCER_ACQUIRE
            roles, scopes = (
                [T.WSRole("producer", warps_lo=0, warps_hi=4)],
                [T.WSScope(T.WSScope.ROOT, {"producer": load})],
            )
            T.annotate_ws_schedule(T.WSSchedule(4, roles, [T.WSPipeline("tile", [tile], 2)], scopes))
            T.annotate_ws_pipeline_depth({tile: 2})
            T.annotate_layout({tile: T.make_mma_swizzle_layout(tile), total: T.PartialFragment((1,), lambda i: (0, 0))})
            for prefetch in (T.prefetch_l1, T.prefetch_l2, T.prefetchu_l1):
                prefetch(X[0])
            with T.ws_op("load"):
                T.copy(X, tile)
            T.copy(tile, Out, annotations={T.WSID: "store"})
            T.sync_global()

    assert_same(run(kernel, noise(8)), noise(8))


@on_each_kind_of_target("interpret")
def test_a_fragment_layout_may_be_repeated_and_replicated(run):
    base = T.Fragment((2, 4), forward_thread_fn=lambda i, j: i * 2 + j // 2)
    layouts = [base.repeat([2, 3], True), base.repeat([2, 3], True, lower_dim_first=False), base.repeat([2, 3])]
    assert [each.get_thread_size() for each in (*layouts, base.replicate(2))] == [24, 24, 4, 8]
    assert base.map_forward_thread([1, 3]) == (3,) and layouts[0].get_input_shape() == (4, 12)

    @T.prim_func
    def kernel(Out: T.Tensor((3, 4, 12), "int32")):
        with T.Kernel(threads=24):
            for n, layout in enumerate(layouts):
                for i, j in T.Parallel(4, 12, loop_layout=layout):
                    Out[n, i, j] = T.get_thread_binding()

    i, j = np.indices((4, 12))
    within = i % 2 * 2 + j % 4 // 2
    assert (
        run(kernel).tolist()
        == np.array([i // 2 * 12 + j // 4 * 4 + within, j // 4 * 8 + i // 2 * 4 + within, within]).tolist()
    )
