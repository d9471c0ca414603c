"""Views and safe values."""

import numpy as np
from helpers import assert_same, noise, refused, whole

import tilewright.language as T


def test_views_alias_their_buffer(run):
    @T.prim_func
    def kernel(
        X: T.Tensor((4, 256)), Out: T.Tensor((256, 4)), Bits: T.Tensor(2048, "uint16"), Flags: T.Tensor(2, "bool")
    ):
        with T.Kernel(1):
            tile, flipped = T.alloc_shared((4, 256), "float32"), T.alloc_shared((256, 4), "float32")
            T.copy(T.reshape(X, (4, 256)), tile)
            cube, halves = T.reshape(tile, (4, 16, 16)), T.view(tile, (2048,), "uint16")
            for i, j in T.Parallel(4, 16):
                cube[i, j, 3] = 0
            T.transpose(tile, flipped)
            T.copy(flipped, Out)
            T.copy(halves, Bits)
            Flags[0], Flags[1] = T.any_of(tile[0, 3:5]), T.all_of(tile)

    x = noise((4, 256))
    out, bits, flags = run(kernel, x.copy())
    x[:, 3::16] = 0
    assert_same(out, x.T)
    assert_same(bits, x.ravel().view(np.uint16))
    assert flags.tolist() == [True, False]


def test_odd_spellings(run):
    @T.prim_func
    def kernel(X: T.Tensor((2, 4, 8)), count: "int32", Out: T.Tensor((2, 16))):  # noqa: F821
        with T.Kernel(2) as b:
            flat, tile = T.Tensor((64,), "float32", X.data), T.alloc_shared((2, 16), "float32")
            T.copy(flat[b * 32 // 2 : (b + 1) * 32 // 2], tile[0, :])
            T.cumsum(tile[0, :], dim=0)
            for i in T.Parallel(16):
                before = tile[0, i - 1]
                Out[b, i] = before + count if (i > 0) & (before == before) else 0

    x = whole((2, 4, 8))
    assert_same(run(kernel, x, 5), np.pad(x[0].reshape(2, 16).cumsum(1)[:, :-1] + 5, ((0, 0), (1, 0))))


def test_a_views_shape_cannot_be_computed_in_the_kernel():
    with refused("sizes and scalar parameters"):

        @T.prim_func
        def kernel(X: T.Tensor(64), rows: T.int32, N: T.Tensor(1, "int32")):
            with T.Kernel(1):
                T.reshape(X, (rows, 64 // rows))
                T.reshape(X, (N[0], 8))  # here
