"""Views and safe values."""

import numpy as np
import pytest
from helpers import assert_same, noise, on_each_kind_of_target, refused, whole

import tilewright as tw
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


def test_a_threads_array_may_be_viewed_as_other_types_and_shapes(run):
    @T.prim_func
    def kernel(X: T.Tensor((8, 2), "uint32"), Words: T.Tensor((8, 2), "uint32"), Halves: T.Tensor((8, 2), "int16")):
        with T.Kernel(1, threads=8):
            t, raw = T.get_thread_binding(), T.alloc_local(4, "float16")
            words, halves, codes = T.view(raw, 2, "uint32"), T.view(raw, (2, 2), "int16"), T.view(raw, 16, "uint4")
            T.copy(X[t, :], words)
            codes[t] = 9
            halves[1, t % 2] += 1
            T.copy(words, Words[t, :])
            T.copy(halves[:, 1], Halves[t, :])

    x = np.random.default_rng(0).integers(0, 2**32, (8, 2), np.uint32) | np.uint32(0x7C00)  # As float16, some are NaN.
    words, halves = run(kernel, x.copy())
    t = np.arange(8, dtype=np.uint32)
    x[:, 0] = x[:, 0] & ~(15 << 4 * t) | 9 << 4 * t
    x.view(np.int16)[t, 2 + t % 2] += 1
    assert_same(words, x)
    assert_same(halves, x.view(np.int16)[:, 1::2])


def test_the_checker_sees_an_unwritten_part_of_a_viewed_array():
    @T.prim_func
    def kernel(Out: T.Tensor(2, "int32")):
        with T.Kernel(1, threads=2):
            word = T.alloc_local(1, "int32")
            T.view(word, 2, "int16")[0] = T.get_thread_binding()
            Out[T.get_thread_binding()] = word[0]

    with pytest.raises(tw.KernelError, match="word"):
        tw.compile(kernel, -1, target="interpret")()


@on_each_kind_of_target("interpret")
def test_a_view_may_have_strides_and_an_offset(run):
    @T.prim_func
    def kernel(X: T.Tensor((4, 6)), Turned: T.Tensor((7, 4)), Parts: T.Tensor((2, 3))):
        with T.Kernel(1, threads=1):
            tile = T.alloc_shared((4, 6), "float32")
            T.copy(T.view(X, (6, 4), strides=(1, 6))[0, 0], Turned)
            T.copy(X, tile)
            corner = T.Buffer((2, 3), "float32", tile.data, (6, 1), elem_offset=9)
            T.atomic_add(corner[1, 1], 100)
            T.copy(corner, Parts)

    x = whole((4, 6))
    turned, parts = run(kernel, x)
    assert_same(turned, np.pad(x.T, ((0, 1), (0, 0))))
    assert_same(parts, x[1:3, 3:] + np.array([[0, 0, 0], [0, 100, 0]], "f"))


def test_a_strided_view_is_no_operand_of_a_reduction():
    with refused("cannot take a view with strides"):

        @T.prim_func
        def kernel():
            with T.Kernel(1):
                turned = T.view(T.alloc_shared((4, 6), "float32"), (6, 4), strides=(1, 6))
                T.reduce_sum(turned, T.alloc_fragment(6, "float32"))  # here


def test_a_tensor_that_is_only_viewed_may_be_none(run):
    rows = T.dynamic("rows")

    @T.prim_func
    def kernel(X: T.Tensor(4), Extra: T.Tensor((rows, 4)), Out: T.Tensor(4)):
        with T.Kernel():
            T.reshape(Extra, (rows // 2, 8))
            T.copy(X, Out)

    assert_same(run(kernel, noise(4), None), noise(4))


@on_each_kind_of_target("interpret")
def test_an_iteration_may_have_a_fragment_and_a_variable_may_have_four_bits(run):
    @T.prim_func
    def kernel(X: T.Tensor(40), Out: T.Tensor(40)):
        with T.Kernel(threads=32):
            for i in T.Parallel(40):
                own, code = T.alloc_fragment(2, "float32"), T.alloc_var(T.float4_e2m1fn)
                own[0], own[1], code = X[i], -X[i], X[i] * 1.1
                Out[i] = own[i % 2] + code * 10

    x = whole(40)
    assert_same(run(kernel, x), x * np.resize([11, 9], 40).astype("f"))
