"""`Schedule.instruction_order` and `T.schedule_barrier`."""

import numpy as np
from gpus import remarks
from helpers import assert_same, whole

import tilewright as tw
import tilewright.language as T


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
