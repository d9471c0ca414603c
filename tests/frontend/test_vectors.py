"""Vector values."""

import numpy as np
import pytest
from helpers import assert_same, noise, on_each_kind_of_target, refused, slow

import tilewright as tw
import tilewright.language as T


@on_each_kind_of_target("interpret")
def test_a_pair_is_built_from_its_lanes_and_computes_on_each(run):
    @T.prim_func
    def kernel(X: T.Tensor(16, "bfloat16"), Words: T.Tensor(8, "int32"), Out: T.Tensor((8, 3), "bfloat16")):
        with T.Kernel(1, threads=8):
            t = T.get_thread_binding()
            pair = T.bfloat16x2(X[2 * t], X[2 * t + 1])
            Words[t] = T.reinterpret(T.abs2(pair), "int32")
            Out[t, 0:2] = 1 - pair * T.fma2(pair, 1, 0)
            Out[t, 2] = T.extract_lane(pair, t % 2)

    x = noise((8, 2), "bfloat16")
    words, out = run(kernel, x.ravel())
    assert_same(words, abs(x).view(np.int32).ravel())
    assert_same(out[:, :2], np.ones_like(x) - x * x)
    assert_same(out[:, 2], x[np.arange(8), np.arange(8) % 2])


@pytest.mark.parametrize(
    ("lane", "count"),
    [("int8", 4), ("float32", 4), *(slow(*kind) for kind in [("float16", 8), ("float8_e4m3fn", 2), ("int16", 4)])],
)
@on_each_kind_of_target("interpret")
def test_a_slice_converts_to_a_vector_and_to_its_bytes_and_back(run, lane, count):
    kind = T.dtype(lane).with_lanes(count)

    @T.prim_func
    def kernel(X: T.Tensor(count), Bytes: T.Tensor(kind.bytes, "uint8"), Back: T.Tensor(count)):
        with T.Kernel(1, threads=1):
            Bytes[:] = T.reinterpret(T.cast(X[:], kind), f"uint8x{kind.bytes}")
            Back[:] = T.reinterpret(Bytes[:], kind).astype(f"float32x{count}") * 2

    x = np.arange(count, dtype="f") * 3 - 5
    raw, back = run(kernel, x)
    assert_same(raw, x.astype(lane).view(np.uint8))
    assert_same(back, x * 2)


@on_each_kind_of_target("interpret")
def test_a_buffer_of_vectors_holds_their_lanes_lowest_first(run):
    @T.prim_func
    def kernel(Codes: T.Tensor(3, T.float4_e2m1fnx2), Out: T.Tensor(6), Quads: T.Tensor(3, T.int8x4)):
        with T.Kernel(1):
            for i in T.Parallel(3):
                Out[2 * i : 2 * i + 2] = Codes[i]
                Quads[i] = T.int8x4(i, -1, 2, 3)

    out, quads = run(kernel, np.array([0x21, 0xF7, 0x5A], np.uint8))
    assert out.tolist() == [0.5, 1, 6, -6, -1, 3]
    assert quads.view(np.int8).tolist() == [0, -1, 2, 3, 1, -1, 2, 3, 2, -1, 2, 3]


@on_each_kind_of_target("interpret")
def test_the_old_values_of_a_wide_atomic_are_a_vector(run):
    @T.prim_func
    def kernel(Total: T.Tensor(6), Step: T.Tensor(4), Was: T.Tensor(7)):
        with T.Kernel(1, threads=1):
            Was[0:4] = T.atomic_addx4(Total[0:4], Step[0:4], return_prev=True)
            before = T.atomic_addx2(Total[4], T.float32x2(10, 20), return_prev=True)
            Was[4:6] = before
            _, Was[6] = before

    total = np.arange(6, dtype="f")
    assert run(kernel, total, np.ones(4, "f")).tolist() == [0, 1, 2, 3, 4, 5, 5]
    assert total.tolist() == [1, 2, 3, 4, 14, 25]


def test_a_vector_needs_a_slice_of_its_own_length():
    with refused("cannot assign a float32x4 to a 2-element slice of X"):

        @T.prim_func
        def kernel(X: T.Tensor(4)):
            with T.Kernel(1):
                X[0:2] = T.float32x4(0)  # here


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: T.alloc_local(4, T.float32x4), "has over 64 bits"),
        (lambda: T.float16x2(1, 2, 3), "takes 1 value or 2, not 3"),
        (lambda: T.add2(T.float16x2(1), T.float16x4(1)), "2 values are needed here"),
        (lambda: T.extract_lane(T.float16x2(1), 2), "has no lane 2"),
        (lambda: T.exp(T.float32x4(1)), "Take one lane"),
    ],
)
def test_what_a_vector_cannot_do_is_named(misuse, message):
    with pytest.raises(tw.CompileError, match=message):

        @T.prim_func
        def kernel():
            with T.Kernel(1):
                misuse()


def test_vectors_are_built_and_rearranged(run):
    @T.prim_func
    def kernel(X: T.Tensor(32, "float32"), Out: T.Tensor((5, 32), "float32")):
        with T.Kernel(1, threads=8):
            t = T.get_thread_binding()
            own = T.Ramp(4 * t, 1, 4)
            x = T.float32x4(X[own])
            Out[0, own] = T.Broadcast(X[t], 4) + x
            Out[1, T.ramp(t, 8, 4)] = X[T.Ramp(4 * t + 3, -1, 4)]
            Out[2, own] = T.Ramp(t, t, 4) * T.broadcast(2, 4)
            Out[3, own] = T.Shuffle([x, T.Shuffle([x], [1])], [3, 4, 0, 0])
            Out[4, own] = T.vectorcombine("float32x4", T.vectorhigh("float32x2", x), T.vectorlow("float32x2", x))

    x, t = noise((8, 4)), np.arange(8)[:, None]
    expected = [x.ravel()[t] + x, x[:, ::-1].T, 2 * t * np.arange(1, 5), x[:, [3, 1, 0, 0]], np.roll(x, 2, 1)]
    assert_same(run(kernel, x.ravel()), np.array([rows.ravel() for rows in expected], np.float32))
