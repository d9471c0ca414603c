"""Tiles that are read before they are written."""

import numpy as np
from helpers import assert_same, whole

import tilewright as tw
import tilewright.language as T


def test_rows_that_were_never_written_do_not_show_an_earlier_call():
    @T.prim_func
    def kernel(X: T.Tensor((8, 16), "float32"), rows: T.int32, Out: T.Tensor(16, "float32")):
        with T.Kernel(1):
            tile, total = T.alloc_shared((8, 16), "float32"), T.alloc_fragment(16, "float32")
            for i, j in T.Parallel(rows, 16):
                tile[i, j] = X[i, j]
            T.reduce_sum(tile, total, dim=0, clear=False)
            T.copy(total, Out)

    compiled, x = tw.compile(kernel, -1, target="cpu"), whole((8, 16))
    compiled(np.full_like(x, np.nan), 8)
    assert_same(compiled(x, 3), x[:3].sum(0))
