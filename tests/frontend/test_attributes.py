"""The attributes and methods of buffers, slices, scalars and dtypes."""

import numpy as np
from helpers import assert_same, noise

import tilewright.language as T


def test_a_slice_can_be_taken_apart(run):
    def right_half(part):
        row, columns = part.region
        half = columns.extent // 2
        return part.buffer[row.min : row.min + row.extent, columns.min + half : columns.min + columns.extent]

    @T.prim_func
    def kernel(X: T.Tensor((3, 16)), Starts: T.Tensor(3, "int32"), Out: T.Tensor((3, 4))):
        with T.Kernel(3) as b:
            start = Starts[b]
            T.copy(right_half(X[b, start : start + 8]), Out[b, :])
            assert not hasattr(X, "region")

    x = noise((3, 16))
    assert_same(run(kernel, x, np.array([0, 5, 8], np.int32)), [x[0, 4:8], x[1, 9:13], x[2, 12:]])
