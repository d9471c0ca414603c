"""The attributes and methods of buffers, slices, scalars and dtypes."""

import numpy as np
from helpers import assert_same, noise, on_each_kind_of_target

import tilewright as tw
import tilewright.language as T


@on_each_kind_of_target("interpret")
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


@on_each_kind_of_target("interpret")
def test_a_buffer_describes_itself(run):
    @T.prim_func
    def kernel(X: T.Tensor((3, 8)), Out: T.Tensor(8)):
        with T.Kernel(threads=1):
            tiles = [allocate(4, "float32") for allocate in (T.alloc_shared, T.alloc_fragment, T.alloc_local)]
            assert [each.scope() for each in (X, *tiles)] == ["global", "shared.dyn", "local.fragment", "local"]
            assert (X.elem_offset, X.shape[1].value, X.shape[0].dtype) == (0, 8, "int32")
            Out.vstore([0], X.vload([1, 2], "float32x4"))
            Out.vstore([4], X.get_flattened_buffer()[X.offset_of([2, 5])])
            Out[5] = X.shape[1].astype("float32") / 16
            Out[6] = X.vload([2, 6])

    x = noise((3, 8))
    assert_same(run(kernel, x), np.array([*x[1, 2:6], x[2, 5], 0.5, x[2, 6], 0], "f"))


def test_a_dtype_describes_itself():
    kinds = [T.bool, T.float4_e2m1fn, T.float4_e2m1fnx2, T.bfloat16x2, T.float32x4, T.get_tvm_dtype(float)]
    assert [(kind.bits, kind.lanes, kind.bytes, kind.itemsize) for kind in kinds] == [
        (8, 1, 1, 1), (4, 1, 1, 1), (4, 2, 1, 1), (16, 2, 4, 4), (32, 4, 16, 16), (32, 1, 4, 4),
    ]  # fmt: skip
    assert (
        [kind for kind in kinds if T.is_float4(kind)]
        == [kind for kind in kinds if T.is_float4_e2m1fn(kind)]
        == kinds[1:3]
    )
    assert T.is_f8f6f4_family("float8_e4m3x4") and not T.is_f8f6f4_family("int8")
    assert not T.is_float4_e2m1_unpacked(T.float4_e2m1fn)
    assert T.float8_e4m3x4.with_lanes(1) == "float8_e4m3fn" and T.AnyDType | None


def test_the_open_launch_describes_itself():
    @T.prim_func
    def kernel(Out: T.Tensor((3, 2), "int32")):
        assert T.KernelLaunchFrame.Current() is None
        with T.Kernel(3, threads=(4, 2)):
            frame = T.KernelLaunchFrame.Current()
            assert frame.get_block_extents() == [3, 1, 1]
            Out[frame.blocks[0], frame.threads[1]] = frame.num_threads * frame.get_block_binding()

    assert tw.compile(kernel, -1)().tolist() == [[0, 0], [8, 8], [16, 16]]


@on_each_kind_of_target("interpret")
def test_a_helper_finds_the_buffer_of_any_operand(run):
    def second(operand):
        return getattr(operand, "buffer", operand)[1]

    @T.prim_func
    def kernel(X: T.Tensor(8), Out: T.Tensor(4)):
        with T.Kernel(2) as b:
            element = X[b + 4]
            if b == 1:
                Out[:] = [second(X), second(X[2:4]), second(X[7]), X[X[b + 4].indices[0] + 1] - element]

    assert run(kernel, np.arange(8, dtype="f") ** 2 + 2).tolist() == [3, 3, 3, 11]
