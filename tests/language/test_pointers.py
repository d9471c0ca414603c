"""Pointers."""

import numpy as np
import pytest
from helpers import assert_same

import tilewright as tw
import tilewright.language as T


def test_each_spelling_points_at_its_element(target):
    @T.prim_func
    def kernel(X: T.Tensor((3, 4, 6), "int32"), Out: T.Tensor((7, 32), "int32")):
        with T.Kernel(1, threads=32):
            t = T.get_thread_binding()
            pointers = [
                T.address_of(X[t % 3, 1, t % 6]),
                T.access_ptr(X[1, t % 4, 2:5], "r", 3),
                T.access_ptr(X[t % 3, 2, 5], "rw", ignore_last_ndim=2),
                T.access_ptr(X[0, 3, 4], offset=t),
                X.access_ptr("r", offset=3 * t),
                T.tvm_access_ptr(T.type_annotation("int32"), X.data, 2 * t, 1, 1),
                T.access_ptr(X[0, 0, t], offset=1),
            ]
            for row, pointer in enumerate(pointers):
                Out[row, t] = T.atomic_load(pointer)

    x, out, t = np.arange(1, 73, dtype=np.int32).reshape(3, 4, 6), np.zeros((7, 32), np.int32), np.arange(32)
    flat = np.pad(x.ravel(), (0, 30))
    expected = [x[t % 3, 1, t % 6], x[1, t % 4, 2], x[t % 3, 0, 0], flat[22 + t], flat[3 * t], flat[2 * t]]
    tw.compile(kernel, target=target)(x, out)
    assert_same(out, np.array([*expected, np.where(t < 6, flat[t + 1], 0)]))


def test_atomics_take_pointers(target):
    @T.prim_func
    def kernel(X: T.Tensor((8,), "float32"), Out: T.Tensor((3, 8), "float32"), Bits: T.Tensor((2,), "uint64")):
        with T.Kernel(1, threads=4):
            t = T.get_thread_binding()
            T.atomic_add(T.address_of(Out[0, t // 2]), X[t])
            T.atomic_addx2(T.access_ptr(Out[1, 2 * t], "rw", 2), T.access_ptr(X[2 * t], "r", 2))
            T.atomic_add(T.address_of(Out[2, 0]), X)
            T.atomic_add(T.tvm_access_ptr(T.type_annotation("uint32"), Bits.data, t, 1, 3), t + 1)

    x, out, bits = np.arange(1, 9, dtype=np.float32), np.zeros((3, 8), np.float32), np.zeros(2, np.uint64)
    tw.compile(kernel, target=target)(x, out, bits)
    assert_same(out, np.array([[3, 7, 0, 0, 0, 0, 0, 0], x, x], np.float32))
    assert bits.view(np.uint32).tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda X: T.address_of(3), "T.address_of takes a place in a buffer, not 3"),
        (lambda X: T.access_ptr(X, "x"), 'the access is "r", "w" or "rw"'),
        (lambda X: T.access_ptr(X, ignore_last_ndim=2), "is from 0 to 1"),
        (lambda X: T.address_of(X[0]) + 1, "a pointer into X is not a number"),
        (lambda X: T.int64(T.address_of(X[0])), "expected a scalar, got a pointer into X"),
        (lambda X: T.tvm_access_ptr("float32", X[0], 0, 1, 1), "takes a buffer's memory"),
    ],
)
def test_misuse_is_refused(misuse, message):
    with pytest.raises(tw.CompileError, match=message):

        @T.prim_func
        def kernel(X: T.Tensor((8,), "float32")):
            with T.Kernel(1):
                misuse(X)
