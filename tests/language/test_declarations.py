"""Scratch tensors and raw pointers."""

import numpy as np
from helpers import assert_same, noise, whole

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


def test_a_raw_tensors_shape_may_follow_the_loops_around_it(run):
    @T.prim_func
    def kernel(address: T.ptr, Out: T.Tensor((4, 4))):
        with T.Kernel(1):
            tile, acc = T.alloc_shared((4, 4), "float32"), T.alloc_fragment((4, 4), "float32")
            T.clear(acc)
            for c in T.serial(2):
                for d in T.Pipelined(3, num_stages=2):
                    T.copy(T.make_tensor(address, (4, c * 3 + d + 4))[0, 0], tile)
                    T.gemm(tile, tile, acc)
            T.copy(acc, Out)

    x = whole(36)
    tiles = [x[: 4 * width].reshape(4, width)[:, :4] for width in range(4, 10)]
    assert_same(run(kernel, x), sum(tile @ tile for tile in tiles))


def test_a_dict_of_annotations_is_a_parameter_for_each_entry(run):
    vector = T.Tensor((8,))
    types = {"A": vector, "factor": T.float32, "B": vector}

    @T.prim_func
    def kernel(terms: types, nothing: {}, Out: vector):
        with T.Kernel(1):
            for i in T.Parallel(8):
                Out[i] = terms["A"][i] * terms["factor"] + terms["B"][i] + len(nothing)

    a, b = whole(8), whole(8, seed=1)
    assert [param.name for param in kernel.function.params] == ["A", "factor", "B", "Out"]
    assert_same(run(kernel, a, 3.0, b), a * 3 + b)
