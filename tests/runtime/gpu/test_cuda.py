"""What only NVIDIA's driver can refuse or lack. The stand-in plays each such machine."""

import ctypes
import sys
from dataclasses import replace

import pytest
from gpus import product
from hardware import GPU
from on_gpu import assert_equal, axpy, tensor

import tilewright as tw
import tilewright.language as T
from tilewright.runtime.gpu import cuda

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(GPU is None or GPU.vendor != "cuda", reason="needs NVIDIA's driver")]


def test_missing_bindings(change, monkeypatch):
    change()
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(tw.DeviceError, match=r"(?s)takes the package cuda-bindings.*pip install cuda-bindings"):
        tw.compile(axpy, -1)(tensor(4), 1, tensor(4))


@pytest.mark.parametrize(
    ("attributes", "message"),
    [({"gpus": []}, "finds no GPU"), ({"version": 11080}, r"driver is for CUDA 11\.8, and 12\.0 or later is needed")],
)
def test_an_unusable_driver(change, attributes, message):
    change(**attributes)
    with pytest.raises(tw.DeviceError, match=message):
        tw.compile(axpy, target="cuda")


@pytest.mark.parametrize(
    ("found", "kilobytes", "chosen"),
    [("sm_89", 99, "sm_89"), ("sm_120", 99, "sm_120"), ("sm_101", 227, "sm_100"), ("sm_88", 99, "sm_86")],
)
def test_the_architecture_is_the_latest_that_fits(change, machine, found, kilobytes, chosen):
    change(gpus=[replace(machine.gpus[0], architecture=found, shared_bytes=kilobytes << 10)])
    kernel, x = tw.compile(axpy, -1, target="cuda"), tensor(4)
    assert_equal(kernel(x, 1, x), 2 * x)
    assert kernel._executable.architecture.name == chosen


def test_a_gpu_that_is_too_old(change, machine):
    change(gpus=[replace(machine.gpus[0], name="Tesla T4", architecture="sm_75")])
    with pytest.raises(tw.DeviceError, match=r"cuda:0 \(Tesla T4, sm_75\) is too old.*sm_80 and later"):
        tw.compile(axpy, -1)(tensor(4), 1, tensor(4))


def test_a_named_architecture_runs_where_it_can(machine):
    x = tensor(4)
    assert_equal(tw.compile(axpy, -1, target="cuda:sm_80")(x, 1, x), 2 * x)
    with pytest.raises(tw.DeviceError, match=r"compiled for sm_90a, which cuda:1 \(Stand-in A10, sm_86\) cannot run"):
        tw.compile(axpy, -1, target="cuda:sm_90a")(x.cuda(1), 1, x.cuda(1))
    large, a = product(128, 128, 256, (128, 128, 64), stages=4), tensor((128, 256), "float16", device="cuda:1")
    with pytest.raises(tw.DeviceError, match=r"needs 131,072 bytes of shared memory, and cuda:1 .* has 101,376"):
        tw.compile(large, -1, target="cuda:sm_80")(a, a.T.contiguous())


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"latest_ptx": 7.8}, r"needs PTX 8\.0, which a driver for CUDA 12\.0 cannot compile"),
        ({"most_threads": 32}, r"has 64 threads of \d+ registers, and cuda:0 .* fits 32 in a block"),
    ],
)
def test_a_kernel_that_the_driver_cannot_load(change, machine, attributes, message):
    change(**attributes)
    with pytest.raises(tw.DeviceError, match=message):
        tw.compile(axpy, -1)(tensor(4), 1, tensor(4))
    machine.refusals.clear()


def test_the_drivers_log_is_shown(change, machine, monkeypatch):
    change()
    monkeypatch.setattr(cuda.CudaGpu, "runs", lambda *args: True)
    x = tensor(4, device="cuda:1")
    with pytest.raises(tw.DeviceError, match=r"ptxas fatal.*sm_90a does not suit"):
        tw.compile(axpy, -1, target="cuda:sm_90a")(x, 1, x)
    machine.refusals.clear()


def test_a_grid_past_the_limit():
    @T.prim_func
    def vast(X: T.Tensor((1,), T.float32), blocks: T.int32):
        with T.Kernel(blocks, 65536):
            X[0] = 1

    with pytest.raises(tw.DeviceError, match="at most 2,147,483,647 blocks on a GPU, and this one has 4,294,967,296"):
        tw.compile(vast)(tensor(1), 65536)


def test_a_fault_is_reported_by_a_later_call(machine):
    kernel, x = tw.compile(axpy, -1), tensor(4)
    machine.has_faulted = True
    with pytest.raises(tw.KernelError, match=r"faulted on the GPU.*CUDA_ERROR_ILLEGAL_ADDRESS \(700\)"):
        kernel(x, 1, x)
    machine.refusals.clear()


def test_the_stand_in_is_the_oldest_supported_driver_and_lacks_later_functions(machine):
    def finds(version):
        address = ctypes.c_void_p()
        status = cuda._library().cuGetProcAddress_v2(b"cuEventElapsedTime", ctypes.byref(address), version, 0, None)
        return not status and bool(address)

    assert machine.version == cuda._OLDEST_DRIVER
    assert finds(2000) and not finds(12080)


def test_the_time_of_an_event_that_was_never_recorded(machine):
    with GPU.events(2, are_timed=True) as events, pytest.raises(tw.DeviceError, match="CUDA_ERROR_INVALID_HANDLE"):
        GPU.elapsed_ms(*events)
    machine.refusals.clear()


def test_the_stand_in_is_strict(machine):
    import torch
    from cuda.bindings import driver

    def status(result):
        return result[0].name.removeprefix("CUDA_ERROR_")

    ptx = b".version 7.0\n.target sm_80\n.address_size 64\n.visible .entry f(.param .u64 a, .param .u32 b) { ret; }\0"
    assert status(driver.cuModuleLoadDataEx(ptx, 0, [], [])) == "INVALID_CONTEXT"
    with GPU.current():
        module = driver.cuModuleLoadDataEx(ptx, 0, [], [])[1]
        function, words = driver.cuModuleGetFunction(module, b"f")[1], (ctypes.c_uint64 * 2)()

        def launch(grid=(1, 1, 1), shared=0, offsets=(0, 8)):
            pointers = (ctypes.c_void_p * 3)(*(ctypes.addressof(words) + offset for offset in offsets))
            return status(driver.cuLaunchKernel(function, *grid, 32, 1, 1, shared, 0, ctypes.addressof(pointers), 0))

        assert launch() == "CUDA_SUCCESS"
        for wrong in ({"grid": (1, 65536, 1)}, {"shared": 49153}, {"offsets": (0, 4)}, {"offsets": (0,)}):
            assert launch(**wrong) == "INVALID_VALUE"
        with pytest.raises(AssertionError, match="being captured"), torch.cuda.graph(torch.cuda.CUDAGraph()):
            assert status(driver.cuMemAlloc(8)) == "STREAM_CAPTURE_UNSUPPORTED"
        driver.cuModuleUnload(module)
        assert launch() == "INVALID_HANDLE"
    machine.refusals.clear()
