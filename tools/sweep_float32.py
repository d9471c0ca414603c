"""Measures a function's largest error over every float32, against the float64 function that the tests hold to mpmath.

python tools/sweep_float32.py cpu:avx2 exp tanh
"""

import sys

import numpy as np

import tilewright as tw
import tilewright.language as T

BLOCKS, ROWS, WIDTH = 1 << 10, 1 << 16, 64


def sweep(function):
    @T.prim_func
    def kernel(Worst: T.Tensor((BLOCKS, WIDTH), "float64")):
        with T.Kernel(BLOCKS) as block:
            worst = T.alloc_fragment((WIDTH,), "float64")
            T.clear(worst)
            for row in T.serial(ROWS):
                for i in T.Parallel(WIDTH):
                    x = T.reinterpret(T.uint32((block * ROWS + row) * WIDTH + i), "float32")
                    found, exact = function(x), function(T.float64(x))
                    binade = T.reinterpret(T.reinterpret(exact, "int64") & T.int64(0x7FF << 52), "float64")
                    error = abs(found - exact) / T.max(binade * 2.0**-23, 2.0**-149)
                    is_right = (found == T.float32(exact)) & T.isinf(found) | T.isnan(found) & T.isnan(exact)
                    worst[i] = T.max(worst[i], T.if_then_else(is_right, 0, T.min(error, np.inf)))
            T.copy(worst, Worst[block, :])

    return kernel


if __name__ == "__main__":
    target, *names = sys.argv[1:]
    for name in names:
        worst = tw.compile(sweep(getattr(T, name)), -1, target=target)().max(axis=1)
        near = np.uint32(worst.argmax() * ROWS * WIDTH).view(np.float32)
        print(f"{name}: {worst.max():.3f} units in the last place, a little beyond {near:.3g}", flush=True)
