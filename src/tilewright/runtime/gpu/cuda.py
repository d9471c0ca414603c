"""NVIDIA's GPUs, through `cuda-bindings`. All work is in a device's primary context, as PyTorch's and CuPy's is."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

from tilewright.errors import DeviceError
from tilewright.forks import delaying_forks
from tilewright.runtime.gpu.driver import Gpu, Properties, failure
from tilewright.targets.gpu.program import MAP_ALIGNMENT

if TYPE_CHECKING:
    from tilewright.runtime.gpu.device import BoundTensorMap
    from tilewright.targets.gpu.context import Architecture
    from tilewright.targets.gpu.program import Kernel, Program

_OLDEST_DRIVER = 12000
_SHARED_WITHOUT_OPT_IN = 48 << 10
_LOG_BYTES = 1 << 14
_MAP_BYTES = 128
_WITHOUT_A_GPU = 'Without a GPU, target="cuda:sm_80" still compiles, and target="sim:sm_80" runs that code.'
_UPDATE = "Update NVIDIA's driver."


def _version(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"


@cache
def _library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise DeviceError(f"there is no NVIDIA driver ({error})", _WITHOUT_A_GPU) from None


@cache
def _driver() -> Any:
    """The bindings, once they have found a driver that has a GPU."""
    # They cannot ask a driver for its version unless it is new enough.
    if not _library().cuDriverGetVersion(ctypes.byref(version := ctypes.c_int())) and version.value < _OLDEST_DRIVER:
        found, needed = _version(version.value), _version(_OLDEST_DRIVER)
        raise DeviceError(f"the NVIDIA driver is for CUDA {found}, and {needed} or later is needed", _UPDATE)
    try:
        from cuda.bindings import driver
    except ImportError as error:
        remedy = "Install it with `pip install cuda-bindings`."
        raise DeviceError(f"running on an NVIDIA GPU takes the package cuda-bindings ({error})", remedy) from None
    (status,) = driver.cuInit(0)
    if status == driver.CUresult.CUDA_ERROR_NO_DEVICE:
        raise DeviceError("the NVIDIA driver finds no GPU", f"Check CUDA_VISIBLE_DEVICES. {_WITHOUT_A_GPU}")
    if status:
        raise failure("cuInit", int(status), status.name)
    return driver


class CudaGpu(Gpu):
    vendor = "cuda"

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._driver, device = _driver(), self.call("DeviceGet", index)

        def attribute(name: str) -> int:
            which = getattr(self._driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(self.call("DeviceGetAttribute", which, device))

        self._capability = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
        self.properties = Properties(
            self.call("DeviceGetName", 256, device).partition(b"\0")[0].decode(errors="replace"),
            f"sm_{self._capability}",
            attribute("MULTIPROCESSOR_COUNT"),
            attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        )
        self._device, self._context = device, 0

    @staticmethod
    def count() -> int:
        return int(CudaGpu.call("DeviceGetCount"))

    @staticmethod
    def driver() -> str:
        return f"a driver for CUDA {_version(CudaGpu.call('DriverGetVersion'))}"

    @staticmethod
    def current_index() -> int:
        return int(CudaGpu.call("CtxGetDevice")) if int(CudaGpu.call("CtxGetCurrent")) else 0

    @staticmethod
    def index_of(address: int) -> int | None:
        """The index of the GPU whose memory this is."""
        driver = _driver()
        status, index = driver.cuPointerGetAttribute(
            driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address
        )
        return None if status else int(index)

    @staticmethod
    def call(name: str, *args: object) -> Any:
        function = getattr(_driver(), f"cu{name}")
        try:
            status, *results = function(*args)
        except RuntimeError as error:  # Bindings that are newer than the driver ask for functions that it lacks.
            version = _version(_driver().cuDriverGetVersion()[1])
            remedy = f"{_UPDATE} Or install the cuda-bindings of its version."
            raise DeviceError(f"the NVIDIA driver is for CUDA {version}: {error}", remedy) from None
        if status:
            raise failure(f"cu{name}", int(status), status.name)
        return results[0] if results else None

    def enter(self) -> object:
        if not self._context:  # A context takes much memory, so a GPU that is only asked about gets none.
            self._context = int(self.call("DevicePrimaryCtxRetain", self._device))
        if int(self._driver.cuCtxGetCurrent()[1] or 0) == self._context:
            return None
        self.call("CtxPushCurrent", self._context)
        return True

    def leave(self, previous: object) -> None:
        self.call("CtxPopCurrent")

    def relax_capture(self, previous: Any = None) -> Any:
        relaxed = self._driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        return self.call("ThreadExchangeStreamCaptureMode", relaxed if previous is None else previous)

    def elapsed_ms(self, start: Any, end: Any) -> float:
        """Not through the bindings, which ask for a version of this function that only drivers from CUDA 12.8 have."""
        result, events = ctypes.c_float(), (ctypes.c_void_p(int(event)) for event in (start, end))
        if status := _library().cuEventElapsedTime(ctypes.byref(result), *events):
            raise failure("cuEventElapsedTime", status, self._driver.CUresult(status).name)
        return result.value

    def _best_architecture(self) -> Architecture:
        """A GPU that has no target of its own gets the latest that it can stand in for."""
        with delaying_forks():
            from tilewright.targets.nvidia.architectures import ARCHITECTURES

        usable = [each for each in ARCHITECTURES.values() if each.generation <= self._capability and self.runs(each)]
        if not usable:
            raise DeviceError(f"{self} is too old: Tilewright generates code for sm_80 and later")
        room = self.properties.max_shared_bytes
        return max(usable, key=lambda each: (each.max_shared_bytes <= room, each.generation, each.name))

    def runs(self, architecture: Architecture) -> bool:
        """PTX runs on later GPUs too, unless its target ends in "a"."""
        target = architecture.machine.cpu.removeprefix("sm_")
        return target == f"{self._capability}a" or (target.isdigit() and int(target) <= self._capability)

    def load(self, program: Program, architecture: Architecture) -> Any:
        driver, assembly, log = self._driver, program.assembly, bytearray(_LOG_BYTES)
        options = [driver.CUjit_option.CU_JIT_ERROR_LOG_BUFFER, driver.CUjit_option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
        status, module = driver.cuModuleLoadDataEx(assembly.encode() + b"\0", len(options), options, [log, len(log)])
        if status == driver.CUresult.CUDA_ERROR_UNSUPPORTED_PTX_VERSION:
            ptx, version = re.findall(r"\.version (\S+)", assembly)[0], _version(self.call("DriverGetVersion"))
            raise DeviceError(f"the kernel needs PTX {ptx}, which a driver for CUDA {version} cannot compile", _UPDATE)
        if status == driver.CUresult.CUDA_ERROR_INVALID_PTX:
            text = log.partition(b"\0")[0].decode(errors="replace").strip()
            raise DeviceError(f"the driver refused the kernel's PTX for {self}:\n{text}", "Please report this.")
        if status:
            raise failure("cuModuleLoadDataEx", int(status), status.name)
        return module

    def configure(self, function: Any, kernel: Kernel) -> None:
        attributes, threads, shared = self._driver.CUfunction_attribute, kernel.threads, kernel.shared_bytes
        most, registers, static = (
            self.call("FuncGetAttribute", getattr(attributes, f"CU_FUNC_ATTRIBUTE_{name}"), function)
            for name in ("MAX_THREADS_PER_BLOCK", "NUM_REGS", "SHARED_SIZE_BYTES")
        )
        if threads > most:
            problem = f"{kernel.name} has {threads} threads of {registers} registers, and {self} fits {most} in a block"
            raise DeviceError(problem, "Use fewer threads, or smaller fragments.")
        if static + shared > _SHARED_WITHOUT_OPT_IN:
            room = self.properties.max_shared_bytes - static
            self.call("FuncSetAttribute", function, attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, room)

    def launcher(self, function: Any, kernel: Kernel, parameters: int) -> Callable[[int, int], None]:
        name, last = "cuLaunchKernel", [parameters, 0]
        if kernel.progress == "coresident":
            name, last = "cuLaunchCooperativeKernel", [parameters]
        get_context, launch_kernel, context = self._driver.cuCtxGetCurrent, getattr(self._driver, name), self._context
        threads, shared = kernel.threads, kernel.shared_bytes

        def launch(blocks: int, stream: int) -> None:
            if int(get_context()[1] or 0) != context:
                with self.current():
                    return launch(blocks, stream)
            (status,) = launch_kernel(function, blocks, 1, 1, threads, 1, 1, shared, stream, *last)
            if status:
                raise failure(f"{name} for {kernel.name}", int(status), status.name)
            return None

        return launch

    def encode(self, bound: BoundTensorMap, address: int) -> bytes:
        """Not through the bindings, whose `CUtensorMap` lacks the alignment that cuda.h declares."""
        driver, recipe, rank = self._driver, bound.recipe, len(bound.shape)
        memory = ctypes.create_string_buffer(_MAP_BYTES + MAP_ALIGNMENT)
        tensor_map = ctypes.addressof(memory) + -ctypes.addressof(memory) % MAP_ALIGNMENT
        swizzle = f"{recipe.swizzle}B" if recipe.swizzle else "NONE"
        with self.current():
            status = _library().cuTensorMapEncodeTiled(
                ctypes.c_void_p(tensor_map),
                int(getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * recipe.element_bytes}")),
                rank,
                ctypes.c_void_p(address),
                (ctypes.c_uint64 * rank)(*bound.shape),
                (ctypes.c_uint64 * rank)(*bound.strides),
                (ctypes.c_uint32 * rank)(*recipe.box),
                (ctypes.c_uint32 * rank)(*[1] * rank),
                int(driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
                int(getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}")),
                int(driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
                int(driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
            )
        if status:
            call = f"cuTensorMapEncodeTiled for `{recipe.tensor.name}` (sizes {bound.shape}, strides {bound.strides})"
            raise failure(call, status, driver.CUresult(status).name)
        return ctypes.string_at(tensor_map, _MAP_BYTES)
