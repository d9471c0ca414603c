"""Printing and assertions."""

import numpy as np
from helpers import refused

import tilewright as tw
import tilewright.language as T


def test_printing_and_device_assert(run, capfd):
    with refused("too large", tw.KernelError):

        @T.prim_func
        def kernel(X: T.Tensor(2, "float16")):
            with T.Kernel(1, threads=2):
                T.print(X[0] > 0, msg="{positive}")
                T.print(X)
                T.print(T.get_thread_binding() - 1)
                T.device_assert(X[1] < 2, "too large")  # here

        run(kernel, np.array([0.5, 3], np.float16))
    assert capfd.readouterr().out.splitlines() == ["{positive}: True", "X[0] = 0.5", "X[1] = 3.0", "-1", "0"]
