"""Scratch tensors and raw pointers."""

import numpy as np
from helpers import assert_same, noise

import tilewright.language as T


def test_raw_pointers(run):
    @T.prim_func
    def kernel(first: T.ptr, table: T.Tensor(2, T.ptr), rows: T.int32, Out: T.Tensor((2, 3, 4))):
        A = T.make_tensor(first, (rows, 4))
        with T.Kernel(2) as b:
            B = T.make_tensor(table[b], (4, 3), "float32", strides=(1, 4))
            for i, j in T.Parallel(3, 4):
                Out[b, i, j] = A[i, j] + B[j, i]

    a, others = noise((2, 4)), noise((2, 3, 4), seed=1)
    table = np.array([other.ctypes.data for other in others[::-1]])
    assert_same(run(kernel, a, table, 2), others[::-1] + np.pad(a, ((0, 1), (0, 0))))
