"""`Schedule.instruction_order` and `T.schedule_barrier`."""

import itertools
import re

import numpy as np
import pytest
from gpus import check, figures, remarks
from helpers import assert_same, whole

import tilewright as tw
import tilewright.language as T
from tilewright.targets.amd.generate import modelled_cycles
from tilewright.targets.amd.listing import main_loop, switches


def runs(kernel):
    """The main loop, as the kinds and lengths of its runs of vector instructions."""
    loop = main_loop(kernel.get_kernel_source(), "product_kernel")
    kinds = (each.kind for each in loop if each.kind not in ("salu", "wait"))
    return [(kind, len(list(run))) for kind, run in itertools.groupby(kinds)]


def ordered(order):
    options = {"tile": (128, 128, 32), "threads": 256, "stages": 2, "schedule": tw.Schedule(instruction_order=order)}
    return check("sim:gfx942", (128, 128, 160), **options)[0]


@pytest.mark.slow
def test_each_named_order_does_as_it_says_and_auto_takes_the_fewest_modelled_cycles():
    kernels = {order: ordered(order) for order in ("grouped", "interleaved", "llvm", "auto")}
    assert runs(kernels["grouped"]) == [("valu", 8), ("ds_read", 8), ("ds_write", 10), ("vmem_read", 4), ("mfma", 32)]
    between = [count for kind, count in runs(kernels["interleaved"]) if kind == "mfma"]
    assert len(between) >= 7 and max(between) <= 8
    assert "sched.group" not in kernels["llvm"].get_kernel_source(stage="llvm")
    found = {order: figures(kernel) for order, kernel in kernels.items()}
    assert found["auto"] == found[min(found, key=lambda order: found[order]["modelled_cycles"])]


def test_a_list_is_followed():
    groups = [("ds_read", 8), ("mfma", 5), ("valu", 8), ("ds_write", 10), ("mfma", 9), ("vmem_read", 4), ("mfma", 18)]
    assert runs(kernel := ordered(groups)) == groups
    assert figures(kernel)["instruction_order"] == [list(group) for group in groups]


def loop_of(*lines):
    return main_loop("\n\t".join(["\nk:\n.LBB0_1:", *lines, "s_cbranch_scc0 .LBB0_1"]), "k")


def test_switches_see_through_scalar_instructions_but_not_through_mfmas():
    alu, load, mfma = "v_add_u32 v0, v1, v2", "ds_read_b32 v3, v0", "v_mfma_f32_16x16x16_f16"
    assert switches(loop_of(alu, "s_waitcnt vmcnt(0)", load, "s_mov_b32 s0, 0", alu, mfma, load, mfma)) == 2
    assert switches(loop_of(load, mfma, alu)) == 1


def test_the_model_lets_mfmas_cover_a_loads_latency():
    load, wait, products = "buffer_load_dwordx4", "s_waitcnt vmcnt(0)", ["v_mfma_f32_16x16x16_f16"] * 40
    assert modelled_cycles(loop_of(load, *products, wait), 128, 1) == 40 * 16
    assert modelled_cycles(loop_of(load, wait, *products), 128, 1) == 16 + 320 + 4 + 39 * 16 + 4 + 4


def pinned(is_pinned):
    @T.prim_func
    def kernel(X: T.Tensor((4, 256)), Y: T.Tensor((4, 256)), Out: T.Tensor(256)):
        with T.Kernel(1, threads=64):
            x, y = T.alloc_fragment(256, "float32"), T.alloc_fragment(256, "float32")
            T.clear(y)
            for k in T.serial(4):
                T.copy(X[k, :], x)
                for i in T.Parallel(256):
                    y[i] += x[i] * x[i]
                if is_pinned:
                    T.schedule_barrier()
                T.copy(Y[k, :], x)
                for i in T.Parallel(256):
                    y[i] += x[i]
            T.copy(y, Out)

    return kernel


def test_a_schedule_barrier_changes_no_result_and_other_targets_say_that_they_ignore_it(target):
    kernel, (x, y) = tw.compile(pinned(True), -1, target=target), whole((2, 4, 256), "float32")
    assert_same(kernel(x, y), np.sum(x * x + y, 0))
    assert any("schedule_barrier" in text for text in remarks(kernel, "ignored")) == ("gfx" not in target)


def test_no_load_moves_above_a_schedule_barrier():
    def loads_before_arithmetic(is_pinned):
        source = tw.compile(pinned(is_pinned), -1, target="hip:gfx942").get_kernel_source()
        return re.split(r"v_(?:pk_)?mul_f32", source)[0].count("buffer_load")

    assert (loads_before_arithmetic(True), loads_before_arithmetic(False)) == (1, 8)


def test_an_order_is_reported_as_ignored_where_there_are_no_mfmas():
    kernel = tw.compile(pinned(False), -1, target="hip:gfx942", schedule=tw.Schedule(instruction_order="grouped"))
    assert "no MFMAs" in remarks(kernel, "ignored")[0]
