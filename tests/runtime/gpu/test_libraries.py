"""Calls with CuPy's arrays, and with arrays that offer only a protocol."""

import gc
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hardware import GPU
from helpers import assert_same, whole
from on_gpu import assert_equal, axpy, tensor

import tilewright as tw
import tilewright.language as T
from tilewright.runtime.arrays import to_gpu, to_host, view_anywhere
from tilewright.runtime.gpu.memory import DeviceArray

pytestmark = pytest.mark.gpu
nvidia_only = pytest.mark.skipif(GPU is None or GPU.vendor != "cuda", reason="the protocol is NVIDIA's")


@pytest.fixture(scope="module")
def kernel():
    return tw.compile(axpy, -1)


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


def own(array):
    return to_gpu(array, GPU, DeviceArray(GPU, (0,), (1,), array.dtype))


class Exporter:
    """Has only DLPack, and notes the streams that it is asked for."""

    def __init__(self, array):
        self.array, self.streams, self.__dlpack_device__ = array, [], array.__dlpack_device__

    def __dlpack__(self, *, stream, max_version=None):
        assert stream != -1, "some libraries take it for a handle"
        self.streams.append(stream)
        return self.array.__dlpack__(stream=stream, max_version=max_version)


class OldExporter(Exporter):
    def __dlpack__(self, stream):
        return super().__dlpack__(stream=stream)

    def __array_namespace__(self):
        return SimpleNamespace(from_dlpack=OldExporter)


def interface(tensor, **entries):
    described = {"version": 3, "shape": tuple(tensor.shape), "typestr": "<f4", "data": (tensor.data_ptr(), False)}
    return SimpleNamespace(__cuda_array_interface__=described | entries, owner=tensor)


def test_cupy_gets_its_own_arrays_on_its_own_stream(kernel, cupy):
    with cupy.cuda.Stream(non_blocking=True):
        for seed in range(2):
            x = whole(150, seed=seed)
            result = kernel(cupy.asarray(x), 2, cupy.asarray(x))
            assert isinstance(result, cupy.ndarray)
            assert_same(result.get(), 3 * x)


def test_cupy_on_a_gpu_that_is_not_current(kernel, cupy):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with cupy.cuda.Device(1):
        x = cupy.asarray(whole(40))
    for result in (kernel(x, 1, x), kernel(x, 1, x), tw.ops.add(x, x)):
        assert result.device.id == 1
        assert_same(result.get(), 2 * whole(40))


def test_two_libraries_wait_for_each_other(cupy):
    kernel, x = tw.compile(axpy), whole(64)
    on_torch, first, second = tensor(64), cupy.asarray(0 * x), cupy.asarray(0 * x)
    given = cupy.asarray(x)
    torch.cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=True), torch.cuda.stream(torch.cuda.Stream()):
        kernel(given, 1, given, first)
        kernel(on_torch, 3, first, second)
        assert_same(second.get(), 5 * x)


@pytest.mark.slow
def test_operators_take_cupy_arrays(cupy):
    x = whole((6, 16))
    on_gpu = cupy.asarray(x)
    assert_same(tw.ops.add(on_gpu[::-1], on_gpu).get(), x[::-1] + x)
    assert tw.ops.add(on_gpu, on_gpu, out=on_gpu) is on_gpu
    assert_same(on_gpu.get(), 2 * x)
    signal = x.view(np.complex64)
    np.testing.assert_allclose(tw.ops.fft(cupy.asarray(signal)).get(), np.fft.fft(signal), atol=1e-4)
    with pytest.raises(tw.ArgumentError, match="is a NumPy array, but the first argument is a CuPy array on GPU 0"):
        tw.ops.add(on_gpu, x)


def test_a_dlpack_array_is_told_the_stream(kernel):
    x, side = Exporter(own(whole(64))), torch.cuda.Stream()
    result = kernel(x, 2, x)
    assert set(x.streams) == {1 if GPU.vendor == "cuda" else 0}
    assert_same(to_host(result), 3 * whole(64))
    assert_same(to_host(x), whole(64))
    assert view_anywhere(x).shape == (64,)
    y = tensor(64)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        later = kernel(y, 2, x)
    assert x.streams[-1] == side.cuda_stream
    assert_equal(later, 3 * y)  # On another stream: the call has waited, as the exporter cannot be told to.


def test_outputs_are_made_through_an_array_namespace(kernel):
    x = OldExporter(own(whole(64)))
    result = kernel(x, 2, x)
    assert type(result) is OldExporter
    assert_same(to_host(result), 3 * whole(64))


def test_dlpack_carries_strides_and_types_that_numpy_lacks():
    x = whole((4, 12), "bfloat16")[:, :8:2]
    assert_same(to_host(Exporter(own(x))), x)
    assert "on a GPU" in repr(own(x).view)


@nvidia_only
def test_the_array_interface_names_its_stream(kernel):
    x, side = tensor(64), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        doubled = kernel(x, 1, x)
    assert_equal(kernel(x, 1, interface(doubled, stream=side.cuda_stream)), 3 * x)
    result = kernel(interface(doubled, stream=side.cuda_stream), 1, interface(x, version=2))
    assert_same(to_host(SimpleNamespace(__cuda_array_interface__=result.__cuda_array_interface__)), 3 * whole(64))


@nvidia_only
def test_the_array_interface_is_checked():
    kernel, x, host = tw.compile(axpy), tensor(8), whole(8)
    for entries, message in [
        ({"data": (x.data_ptr(), True)}, "expected a writable array"),
        ({"data": (host.ctypes.data, False)}, "not on a GPU"),
        ({"data": (x.data_ptr() + 2, False)}, "aligned to their size"),
        ({"mask": x}, "masked"),
        ({"typestr": ">f4"}, "expected dtype float32"),
        ({"strides": (8,)}, "expected strides"),
    ]:
        with pytest.raises(tw.ArgumentError, match=message):
            kernel(x, 1, x, interface(x, **entries))


def test_an_array_that_must_be_waited_for_is_not_captured(kernel):
    x, y = tensor(8), Exporter(own(whole(8)))
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        with pytest.raises(tw.DeviceError, match="Exporter that is not on the stream being captured"):
            kernel(x, 1, y)
        del y
        gc.collect()
        kernel(x, 1, x)


def test_with_no_tensors_the_output_is_of_an_imported_library(monkeypatch):
    @T.prim_func
    def filled(value: T.float32, X: T.Tensor((8,), T.float32)):
        with T.Kernel(1):
            T.fill(X, value)

    kernel = tw.compile(filled, -1, target=GPU.vendor)
    assert_equal(kernel(3), torch.full((8,), 3.0))
    with monkeypatch.context() as patch:
        for name in ("torch", "cupy"):
            patch.setitem(sys.modules, name, None)
        result = kernel(4)
    assert_same(to_host(Exporter(result)), np.full(8, 4, np.float32))


def test_memory_is_freed_after_its_last_user(machine):
    array = own(whole(8))
    address, capsule = array.view.ctypes.data, array.__dlpack__()
    del array
    assert address in machine.memory
    del capsule
    assert address not in machine.memory
