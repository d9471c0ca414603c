"""AMD's GPUs, through the HIP runtime's C interface.

PyTorch's wheels bring their own copy of the runtime, and a stream means nothing to another copy. So this uses the one
that the process has loaded. `hip-python` cannot be told to: it looks for the library by itself.
"""

from __future__ import annotations

import ctypes
import os
import re
from collections.abc import Callable
from contextlib import suppress
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_ubyte, c_uint, c_void_p
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tilewright.errors import CompileError, DeviceError, Error
from tilewright.forks import delaying_forks
from tilewright.runtime.gpu.driver import Gpu, Properties, failure

if TYPE_CHECKING:
    from tilewright.targets.gpu.context import Architecture
    from tilewright.targets.gpu.program import Kernel, Program

_OLDEST_MAJOR = 6
_NO_DEVICE, _RELAXED = 100, 2


class _DeviceProperties(ctypes.Structure):
    """The parts of `hipDeviceProp_tR0600` that are needed. HIP 6 and later keep its layout."""

    _fields_ = (
        ("name", ctypes.c_char * 256),
        ("_", c_ubyte * 40),
        ("sharedMemPerBlock", c_size_t),
        ("_", c_ubyte * 84),
        ("multiProcessorCount", c_int),
        ("_", c_ubyte * 768),
        ("gcnArchName", ctypes.c_char * 256),
        ("_", c_ubyte * 56),
    )


# By CUDA's name: HIP's, and its parameters. One in a list is an output.
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "DeviceGetCount": ("hipGetDeviceCount", [c_int]),
    "DeviceGetProperties": ("hipGetDevicePropertiesR0600", [_DeviceProperties], c_int),
    "CtxGetDevice": ("hipGetDevice", [c_int]),
    "CtxSetDevice": ("hipSetDevice", c_int),
    "ThreadExchangeStreamCaptureMode": ("hipThreadExchangeStreamCaptureMode", POINTER(c_int)),
    "ModuleLoadData": ("hipModuleLoadData", [c_void_p], c_char_p),
    "ModuleGetFunction": ("hipModuleGetFunction", [c_void_p], c_void_p, c_char_p),
    "LaunchKernel": ("hipModuleLaunchKernel", c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p),
    "LaunchCooperativeKernel": ("hipModuleLaunchCooperativeKernel", c_void_p, *[c_uint] * 7, c_void_p, c_void_p),
    "OccupancyMaxActiveBlocksPerMultiprocessor": (
        "hipModuleOccupancyMaxActiveBlocksPerMultiprocessor", [c_int], c_void_p, c_int, c_size_t,
    ),
    "MemAlloc": ("hipMalloc", [c_void_p], c_size_t),
    "MemFree": ("hipFree", c_void_p),
    "MemsetD8Async": ("hipMemsetD8Async", c_void_p, c_ubyte, c_size_t, c_void_p),
    "MemcpyHtoDAsync": ("hipMemcpyHtoDAsync", c_void_p, c_void_p, c_size_t, c_void_p),
    "MemcpyDtoHAsync": ("hipMemcpyDtoHAsync", c_void_p, c_void_p, c_size_t, c_void_p),
    "StreamSynchronize": ("hipStreamSynchronize", c_void_p),
    "StreamIsCapturing": ("hipStreamIsCapturing", c_void_p, [c_int]),
    "StreamWaitEvent": ("hipStreamWaitEvent", c_void_p, c_void_p, c_uint),
    "EventCreate": ("hipEventCreateWithFlags", [c_void_p], c_uint),
    "EventRecord": ("hipEventRecord", c_void_p, c_void_p),
    "EventElapsedTime": ("hipEventElapsedTime", [c_float], c_void_p, c_void_p),
    "EventDestroy": ("hipEventDestroy", c_void_p),
}  # fmt: skip


def _candidates() -> list[str]:
    with suppress(OSError):
        if loaded := re.search(r" (/.*/libamdhip64[^/\n]*)$", Path("/proc/self/maps").read_text(), re.MULTILINE):
            return [loaded[1]]
    root = os.environ.get("ROCM_PATH") or "/opt/rocm"
    return [f"{root}/lib/libamdhip64.so", "libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6"]


@cache
def _runtime() -> ctypes.CDLL:
    """The library, once it has found a GPU."""
    remedy = 'Without a GPU, target="hip:gfx942" still compiles, and target="sim:gfx942" runs that code.'
    for path in _candidates():
        with suppress(OSError):
            library = ctypes.CDLL(path)
            break
    else:
        problem = f"there is no HIP runtime: none of {', '.join(_candidates())} loads"
        raise DeviceError(problem, f"Install ROCm, or import PyTorch's build for it first. {remedy}")
    number = c_int()
    library.hipRuntimeGetVersion(ctypes.byref(number))
    if 0 < (major := number.value // 10_000_000) < _OLDEST_MAJOR:
        found = f"{major}.{number.value // 100_000 % 100}"
        raise DeviceError(f"the HIP runtime is {found}, and {_OLDEST_MAJOR}.0 or later is needed", "Update ROCm.")
    status = library.hipGetDeviceCount(ctypes.byref(number))
    if status == _NO_DEVICE or not (status or number.value):
        raise DeviceError("the HIP runtime finds no GPU", f"Check HIP_VISIBLE_DEVICES. {remedy}")
    return library


@cache
def _function(name: str) -> Any:
    symbol, *parameters = _FUNCTIONS[name]
    types = (POINTER(kind[0]) if isinstance(kind, list) else kind for kind in parameters)
    return ctypes.CFUNCTYPE(c_int, *types)((symbol, _runtime()))


def _failure(call: str, status: int) -> Error:
    name = ctypes.CFUNCTYPE(c_char_p, c_int)(("hipGetErrorName", _runtime()))(status)
    _runtime().hipGetLastError()  # Or PyTorch would find it there, and take it for its own.
    return failure(call, status, name.decode())


class HipGpu(Gpu):
    vendor = "hip"

    def __init__(self, index: int) -> None:
        super().__init__(index)
        found = self.call("DeviceGetProperties", index)
        self.properties = Properties(
            found.name.decode(errors="replace"),
            found.gcnArchName.decode().partition(":")[0],
            found.multiProcessorCount,
            found.sharedMemPerBlock,
        )

    @staticmethod
    def count() -> int:
        return int(HipGpu.call("DeviceGetCount"))

    @staticmethod
    def driver() -> str:
        _runtime().hipRuntimeGetVersion(ctypes.byref(number := c_int()))
        return f"the HIP runtime {number.value // 10_000_000}.{number.value // 100_000 % 100}"

    @staticmethod
    def current_index() -> int:
        return int(HipGpu.call("CtxGetDevice"))

    @staticmethod
    def call(name: str, *args: object) -> Any:
        (symbol, *parameters), given = _FUNCTIONS[name], iter(args)
        output = next((kind[0]() for kind in parameters if isinstance(kind, list)), None)
        if status := _function(name)(*(output if isinstance(kind, list) else next(given) for kind in parameters)):
            raise _failure(symbol, status)
        return getattr(output, "value", output)

    def enter(self) -> int | None:
        if (previous := self.current_index()) == self.index:
            return None
        self.call("CtxSetDevice", self.index)
        return previous

    def leave(self, previous: int) -> None:
        self.call("CtxSetDevice", previous)

    def relax_capture(self, previous: int | None = None) -> int:
        mode = c_int(_RELAXED if previous is None else previous)
        self.call("ThreadExchangeStreamCaptureMode", mode)
        return mode.value

    def _best_architecture(self) -> Architecture:
        with delaying_forks():
            from tilewright.targets.amd.architectures import ARCHITECTURES

        if self.properties.architecture not in ARCHITECTURES:
            raise DeviceError(f"{self} is not supported: Tilewright generates code for {' and '.join(ARCHITECTURES)}")
        return ARCHITECTURES[self.properties.architecture]

    def runs(self, architecture: Architecture) -> bool:
        return architecture.name == self.properties.architecture

    def load(self, program: Program, architecture: Architecture) -> Any:
        try:
            code_object = architecture.assemble(program)
        except CompileError as error:  # The program is sound, but this machine lacks the linker.
            raise DeviceError(error.problem, error.remedy) from None
        return _Module(self.call("ModuleLoadData", code_object), code_object)

    def launcher(self, function: Any, kernel: Kernel, parameters: int) -> Callable[[int, int], None]:
        name, last = "LaunchKernel", [parameters, None]
        if kernel.progress == "coresident":
            name, last = "LaunchCooperativeKernel", [parameters]
        get_device, launch_kernel = _function("CtxGetDevice"), _function(name)
        threads, shared, current = kernel.threads, kernel.shared_bytes, c_int()

        def launch(blocks: int, stream: int) -> None:
            if get_device(current) or current.value != self.index:
                with self.current():
                    return launch(blocks, stream)
            if status := launch_kernel(function, blocks, 1, 1, threads, 1, 1, shared, stream, *last):
                raise _failure(f"hipModule{name} for {kernel.name}", status)
            return None

        return launch


class _Module(c_void_p):
    """A handle that keeps its code object, which the runtime may read until a kernel is first launched."""

    def __init__(self, handle: int, code_object: bytes) -> None:
        super().__init__(handle)
        self.code_object = code_object
