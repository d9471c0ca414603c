"""NVIDIA's driver, in the oldest version that Tilewright supports. The rules are those in the comments of cuda.h."""

import ctypes
import re

import tilewright as tw
from stand_in.library import Int, Refusal, as_c_function, load_library, numbers, put, require
from stand_in.model import INVALID_DEVICE, INVALID_VALUE, Function, Gpu, Machine, Module
from tilewright.sim.ptx.kernel import kernel_of
from tilewright.sim.ptx.run import launch
from tilewright.sim.ptx.syntax import parse
from tilewright.sim.ptx.tensor_maps import encode

NOT_INITIALIZED, NO_DEVICE, INVALID_CONTEXT, INVALID_PTX, UNSUPPORTED_PTX_VERSION = 3, 100, 201, 218, 222
OUT_OF_RESOURCES, NOT_SUPPORTED = 701, 801
_CONTEXTS = 0xC000


class Cuda(Machine):
    vendor, default_handles, simulate = "cuda", (0, 1), staticmethod(launch)
    version, latest_ptx, most_threads, is_initialized = 12000, 9.0, 1024, False

    def current(self):
        require(self.thread.contexts, INVALID_CONTEXT, "no context is current")
        return self.thread.contexts[-1] - _CONTEXTS

    def _gpu(self, index):
        require(self.is_initialized, NOT_INITIALIZED, "cuInit was not called")
        require(index < len(self.gpus), INVALID_DEVICE, f"there is no GPU {index}")
        return self.gpus[index]

    def _capability(self, index):
        return int(self._gpu(index).architecture.removeprefix("sm_"))

    def names_in(self, code):
        return code.functions

    def describe(self, module, name):
        return Function(module, name, kernel_of(module.code, name).parameters, 48 << 10)

    def cuInit(self, flags: Int):
        require(not flags, INVALID_VALUE, "flags")
        self.is_initialized = bool(self.gpus)
        return None if self.gpus else NO_DEVICE

    def cuDriverGetVersion(self, result):
        put(result, self.version, Int)

    def cuDeviceGetCount(self, result):
        self._gpu(0)
        put(result, len(self.gpus), Int)

    def cuDeviceGet(self, result, index: Int):
        self._gpu(index)
        put(result, index, Int)

    def cuDeviceGetName(self, result, size: Int, index: Int):
        name = self._gpu(index).name.encode()[: size - 1] + b"\0"
        ctypes.memmove(result, name, len(name))

    def cuDeviceGetAttribute(self, result, attribute: Int, index: Int):
        gpu, (major, minor) = self._gpu(index), divmod(self._capability(index), 10)
        put(result, {16: gpu.multiprocessors, 75: major, 76: minor, 97: gpu.shared_bytes}[attribute], Int)

    def cuDevicePrimaryCtxRetain(self, result, index: Int):
        self._gpu(index)
        put(result, _CONTEXTS + index)

    def cuCtxGetCurrent(self, result):
        self._gpu(0)
        put(result, self.thread.contexts[-1] if self.thread.contexts else 0)

    def cuCtxGetDevice(self, result):
        put(result, self.current(), Int)

    def cuCtxPushCurrent(self, context):
        require(0 <= context - _CONTEXTS < len(self.gpus), INVALID_CONTEXT, "not a context")
        self.thread.contexts.append(context)

    def cuCtxPopCurrent(self, result):
        self.current()
        put(result, self.thread.contexts.pop())

    def cuPointerGetAttribute(self, result, attribute: Int, address):
        assert attribute == 9
        if (gpu := self.gpu_of(address)) is None:
            return INVALID_VALUE
        return put(result, gpu, Int)

    def cuModuleLoadDataEx(self, result, image: ctypes.c_char_p, count: Int, options, values):
        gpu, text = self.current(), image.decode()
        self.is_unsafe_in_captures()
        given = dict(zip(numbers(options, count, Int), numbers(values, count), strict=True)) if count else {}
        require(float(re.findall(r"\.version (\S+)", text)[0]) <= self.latest_ptx, UNSUPPORTED_PTX_VERSION, "too new")
        ((number, suffix),) = re.findall(r"\.target sm_(\d+)(\w?)", text)
        if int(number) > self._capability(gpu) or (suffix and int(number) != self._capability(gpu)):
            log = f"ptxas fatal   : code for sm_{number}{suffix} does not suit this GPU\0".encode()
            ctypes.memmove(given[5], log, min(len(log), given[6]))
            raise Refusal(INVALID_PTX, "another architecture's code")
        put(result, self.new(Module(gpu, parse(text))))

    def cuFuncGetAttribute(self, result, attribute: Int, handle):
        self.find_function(handle)
        put(result, {0: self.most_threads, 1: 0, 4: 65536 // self.most_threads}[attribute], Int)

    def cuFuncSetAttribute(self, handle, attribute: Int, value: Int):
        function = self.find_function(handle)
        require(attribute == 8 and value <= self.gpus[function.module.gpu].shared_bytes, INVALID_VALUE, f"{value}")
        function.most_shared_bytes = value

    def cuLaunchKernel(
        self, function, x: Int, y: Int, z: Int, tx: Int, ty: Int, tz: Int, shared: Int, stream, pointers, extra
    ):
        require(x < 2**31 and max(y, z) < 2**16, INVALID_VALUE, f"a grid of {x}×{y}×{z}")
        require(not extra, INVALID_VALUE, "both kernelParams and extra")
        require(tx * ty * tz <= self.most_threads, OUT_OF_RESOURCES, "too many registers")
        self.launch(function, (x, y, z), (tx, ty, tz), shared, stream, pointers)

    def cuTensorMapEncodeTiled(
        self, result, kind: Int, rank: Int, address, sizes, strides, box, steps, interleave: Int, swizzle: Int,
        promotion: Int, fill: Int,
    ):  # fmt: skip
        require(box, INVALID_VALUE, "a null array")
        options = interleave, swizzle, promotion, fill
        self._encode(result, kind, rank, address, sizes, strides, numbers(box, rank, Int), steps, *options)

    def cuTensorMapEncodeIm2col(
        self, result, kind: Int, rank: Int, address, sizes, strides, lower, upper, channels: Int, pixels: Int, steps,
        interleave: Int, swizzle: Int, promotion: Int, fill: Int,
    ):  # fmt: skip
        require(lower and upper and rank >= 3, INVALID_VALUE, "a null array, or fewer than three dimensions")
        corners = [numbers(corner, rank - 2, ctypes.c_int32) for corner in (lower, upper)]
        options = interleave, swizzle, promotion, fill, corners
        self._encode(result, kind, rank, address, sizes, strides, (channels, pixels), steps, *options)

    def _encode(self, result, kind, rank, address, sizes, strides, box, steps, *options):
        require(self._capability(self.current()) >= 90, NOT_SUPPORTED, "no tensor maps before sm_90")
        require(result % 128 == 0, INVALID_VALUE, f"the tensor map at {result:#x} is not aligned to 128 bytes")
        require(sizes and strides and steps, INVALID_VALUE, "a null array")
        require(self.gpu_of(address) == self.current(), INVALID_VALUE, "not this GPU's memory")
        shapes = numbers(sizes, rank), numbers(strides, rank - 1), box, numbers(steps, rank, Int)
        try:
            ctypes.memmove(result, encode(kind, address, *shapes, *options), 128)
        except tw.ArgumentError as error:
            raise Refusal(INVALID_VALUE, error) from None

    cuMemAlloc, cuMemFree, cuMemsetD8Async = Machine.allocate, Machine.free, Machine.memset
    cuMemcpyHtoDAsync, cuMemcpyDtoHAsync = Machine.copy_to_gpu, Machine.copy_to_host
    cuStreamSynchronize, cuStreamIsCapturing = Machine.synchronize, Machine.is_capturing
    cuThreadExchangeStreamCaptureMode, cuStreamWaitEvent = Machine.exchange_capture_mode, Machine.wait_for_event
    cuEventCreate, cuEventDestroy, cuEventRecord = Machine.create_event, Machine.destroy_event, Machine.record_event
    cuEventElapsedTime, cuModuleGetFunction, cuModuleUnload = Machine.elapsed_time, Machine.get_function, Machine.unload
    cuLaunchCooperativeKernel = Machine.launch_cooperatively
    cuOccupancyMaxActiveBlocksPerMultiprocessor = Machine.occupancy


def install():
    machine = Cuda([Gpu("Stand-in H100", "sm_90", 227 << 10, 132), Gpu("Stand-in A10", "sm_86", 99 << 10, 72)])
    addresses = {
        name: as_c_function(getattr(machine, name), machine) for name in dir(Cuda) if re.match("cu[A-Z]", name)
    }

    def cuGetProcAddress(name: ctypes.c_char_p, result, version: Int):
        """The bindings ask once for every function, each at the version in which it last changed."""
        is_too_new = version > machine.version
        put(result, 0 if is_too_new else addresses.get(name.decode(), 0))
        return INVALID_VALUE if is_too_new else None

    finder = addresses["cuGetProcAddress"] = as_c_function(cuGetProcAddress, machine)
    exported = ("cuDriverGetVersion", "cuEventElapsedTime", "cuTensorMapEncodeTiled", "cuTensorMapEncodeIm2col")
    load_library("libcuda.so.1", {"cuGetProcAddress_v2": finder, **{name: addresses[name] for name in exported}})
    return machine
