"""Types that share a word: 4-bit values and pairs of floats."""

import ml_dtypes
import numpy as np
import pytest
from helpers import assert_same, noise, slow

import tilewright as tw
import tilewright.language as T


@pytest.mark.parametrize("dtype", ["int4", "uint4", "float4_e2m1fn"])
def test_four_bit_values_go_two_to_a_byte(run, dtype):
    @T.prim_func
    def kernel(X: T.Tensor((6, 22)), Packed: T.Tensor((6, 22), dtype), Back: T.Tensor((6, 22)), Gram: T.Tensor((6, 6))):
        with T.Kernel(22) as b:
            for i in T.Parallel(6):
                Packed[i, b] = X[i, b]
        with T.Kernel(1):
            tile, acc = T.alloc_shared((6, 22), dtype), T.alloc_fragment((6, 6), "float32")
            T.copy(Packed, tile)
            T.copy(tile, Back)
            T.gemm(tile, tile, acc, transpose_B=True, clear_accum=True)
            T.copy(acc, Gram)

    x = (np.arange(132, dtype="f").reshape(6, 22) % 61 - 30) / 4
    x = x if dtype == "float4_e2m1fn" else np.trunc(abs(x) * 2 if dtype == "uint4" else x)
    expected = x.astype(getattr(ml_dtypes, dtype))
    codes, values = expected.view(np.uint8) & 15, expected.astype("f")
    packed, back, gram = run(kernel, x)
    assert_same(packed, codes[:, 0::2] | codes[:, 1::2] << 4)
    assert_same(back, values)
    assert_same(gram, values @ values.T)


def test_two_lane_math(run):
    @T.prim_func
    def kernel(X: T.Tensor(24, "bfloat16"), Words: T.Tensor(12, "uint32"), Out: T.Tensor(24, "bfloat16")):
        with T.Kernel(1):
            pairs, out = T.view(X, (12,), T.bfloat16x2), T.view(Out, (12,), "bfloat16x2")
            for i in T.Parallel(12):
                other = T.reinterpret(Words[i], "bfloat16x2")
                out[i] = T.add2(T.max2(T.abs2(pairs[i]), other), T.bfloat16x2(1))

    x, y = noise((2, 24), "bfloat16")
    assert_same(run(kernel, x, y.view(np.uint32)), np.maximum(abs(x), y) + np.ones_like(x))


@pytest.mark.parametrize("pair", [T.float16x2, T.float32x2])
def test_the_other_two_lane_operations(run, pair):
    half = pair.removesuffix("x2")

    @T.prim_func
    def kernel(X: T.Tensor((2, 10), half), Out: T.Tensor(10, half)):
        with T.Kernel(1):
            x, out = T.view(X, (2, 5), pair), T.view(Out, (5,), pair)
            for i in T.Parallel(5):
                out[i] = T.min2(T.mul2(x[0, i], x[1, i]), T.sub2(x[0, i], x[1, i]))

    x = noise((2, 10), half)
    assert_same(run(kernel, x), np.minimum(x[0] * x[1], x[0] - x[1]))


def test_a_pair_may_be_chosen_and_shuffled_and_has_a_safe_value(run):
    @T.prim_func
    def kernel(X: T.Tensor(8, "float16"), Codes: T.Tensor(2, "int4"), Out: T.Tensor(8, "float16"), Past: T.Tensor(2)):
        with T.Kernel(1, threads=4):
            x, out, i = T.view(X, (4,), "float16x2"), T.view(Out, (4,), "float16x2"), T.get_thread_binding()
            T.annotate_safe_value({x: 2.5, Codes: -3})
            out[i] = T.shfl_xor(x[i] if i < 2 else x[i + 1], 1)
            Past[0], Past[1] = Codes[2], Codes[3]

    out, past = run(kernel, np.arange(8, dtype="e"), np.zeros(1, np.uint8))
    assert (out.tolist(), past.tolist()) == ([2, 3, 0, 1, 2.5, 2.5, 6, 7], [-3, -3])


@pytest.mark.parametrize(
    "operation",
    [
        lambda pairs, nibbles, plain: pairs[0, 0] < pairs[0, 1],
        lambda pairs, nibbles, plain: abs(pairs[0, 0]),
        lambda pairs, nibbles, plain: T.exp(pairs[0, 0]),
        lambda pairs, nibbles, plain: T.if_then_else(plain[0, 0] > 0, pairs[0, 0], 1),
        lambda pairs, nibbles, plain: T.warp_reduce_sum(pairs[0, 0]),
        lambda pairs, nibbles, plain: T.atomic_add(plain[0, 0], pairs[0, 0]),
        lambda pairs, nibbles, plain: T.cumsum(pairs),
        lambda pairs, nibbles, plain: T.cummax(nibbles, plain),
        lambda pairs, nibbles, plain: T.reduce_sum(plain, nibbles[0, :]),
        lambda pairs, nibbles, plain: T.gemm(pairs, pairs, plain),
        lambda pairs, nibbles, plain: T.gemm(plain, plain, nibbles),
        lambda pairs, nibbles, plain: T.alloc_reducer(2, "float16x2"),
    ],
)
def test_the_word_that_holds_packed_values_is_never_taken_for_a_number(operation):
    with pytest.raises(tw.CompileError, match=r"float16x2|int4"):

        @T.prim_func
        def kernel():
            with T.Kernel(1):
                operation(*(T.alloc_shared((4, 4), dtype) for dtype in ("float16x2", "int4", "int32")))


def test_each_thread_copies_the_whole_of_its_own_row(run):
    @T.prim_func
    def kernel(X: T.Tensor((3, 4), "uint4"), Out: T.Tensor((3, 4), "int8")):
        with T.Kernel(1, threads=3):
            T.copy(X[T.get_thread_binding(), :], Out[T.get_thread_binding(), :])

    assert run(kernel, np.full((3, 2), 0x21, np.uint8)).tolist() == [[1, 2, 1, 2]] * 3


def test_a_four_bit_tensor_may_have_a_dynamic_length_and_row_stride(run):
    n, stride = T.dynamic("n stride")

    @T.prim_func
    def kernel(X: T.StridedTensor((3, n), (stride, 1), "uint4"), Wide: T.Tensor((3, n)), Next: T.Tensor(n, "uint4")):
        with T.Kernel(3) as b:
            for i in T.serial(n):
                Wide[b, i] = X[b, i] + X.strides[0]
                if b == 1:
                    Next[i] = X[b, i] + 1

    for count in (5, 16):
        raw = np.random.default_rng(0).integers(0, 256, (3, 32), np.uint8)[:, :count]
        values = np.stack([raw & 15, raw >> 4], -1).reshape(3, -1)
        wide, following = run(kernel, raw)
        assert_same(wide, values.astype("f") + 64)
        assert_same(following, (values[1, 0::2] + 1) & 15 | (values[1, 1::2] + 1) << 4)


def test_constant_sizes_of_a_four_bit_tensor_count_values():
    @tw.jit
    def geometry(X):
        n, stride = T.const("n stride")
        X: T.StridedTensor((2, n), (stride, 1), T.float4_e2m1fn)
        Out = T.empty(5)
        with T.Kernel():
            Out[:] = [n, stride, X[1, n - 1], T.max_value(X.dtype), T.min_value("int4")]
        return Out

    assert geometry(np.full((2, 8), 0x50, np.uint8)[:, :3]).tolist() == [6, 16, 3, 6, -8]


def test_a_count_of_four_bit_values_must_be_even():
    n = T.dynamic("n")

    @T.prim_func
    def kernel(X: T.Tensor(n), Codes: T.Tensor(n, "int4")):
        with T.Kernel(n) as b:
            Codes[b] = X[b]

    with pytest.raises(tw.ArgumentError, match="`Codes`: expected an even n, as two values share a byte, got 3"):
        tw.compile(kernel, -1)(noise(3))
    with pytest.raises(tw.CompileError, match="last stride is 1 and its others are even"):

        @T.prim_func
        def transposed(X: T.StridedTensor((4, 4), (1, 4), "int4")):
            pass


@pytest.mark.parametrize("shift", [0, slow(1)])
def test_four_bit_tiles_are_copied_from_even_and_odd_columns(run, shift):
    @T.prim_func
    def kernel(X: T.Tensor((6, 88), "uint4"), Y: T.Tensor((6, 96), "uint4")):
        with T.Kernel(2, threads=32) as b:
            tile = T.alloc_shared((4, 32), "uint4")
            for k in T.Pipelined(3, num_stages=2):
                T.copy(X[4 * b, 32 * k + shift], tile)
                T.copy(tile, Y[4 * b, 32 * k])

    x = np.random.default_rng(0).integers(0, 16, (6, 88), np.uint8)
    y = np.pad(x[:, shift:], ((0, 0), (0, 8 + shift)))
    assert_same(run(kernel, x[:, ::2] | x[:, 1::2] << 4), y[:, ::2] | y[:, 1::2] << 4)
    assert ("atomic" in str(kernel)) == bool(shift)
