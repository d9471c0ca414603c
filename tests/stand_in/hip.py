"""AMD's HIP runtime. AMD's own bindings lay out the device's properties, so Tilewright's layout is checked."""

import ctypes
import re
import struct

from hip import hip

from stand_in.library import Int, as_c_function, load_library, put, require
from stand_in.model import INVALID_DEVICE, INVALID_VALUE, Function, Gpu, Machine, Module
from tilewright.sim.amdgcn.kernel import kernel_of
from tilewright.sim.amdgcn.run import launch
from tilewright.sim.amdgcn.syntax import parse
from tilewright.targets.amd.architectures import ARCHITECTURES

NO_DEVICE, INVALID_IMAGE, NO_BINARY_FOR_GPU = 100, 200, 209
_SHARED_OBJECT, _AMDGPU = 3, 224
_MACHINES = {0x4C: "gfx942", 0x4F: "gfx950"}
_NAMES = {int(error): ctypes.create_string_buffer(error.name.encode()) for error in hip.hipError_t}


class Hip(Machine):
    vendor, default_handles, simulate = "hip", (0,), staticmethod(launch)
    version = 70051831

    def __init__(self, gpus):
        super().__init__(gpus)
        self.sources = {}
        """The simulator runs text, so each code object's is noted when it is linked."""

    def current(self):
        return self.thread.gpu

    def names_in(self, code):
        return code.descriptors

    def describe(self, module, name):
        return Function(module, name, kernel_of(module.code, name).parameters, self.gpus[module.gpu].shared_bytes)

    def hipRuntimeGetVersion(self, result):
        put(result, self.version, Int)

    def hipGetErrorName(self, status: Int):
        return ctypes.addressof(_NAMES[status])

    def hipGetLastError(self):
        pass

    def hipGetDeviceCount(self, result):
        put(result, len(self.gpus), Int)
        return None if self.gpus else NO_DEVICE

    def hipGetDevice(self, result):
        put(result, self.thread.gpu, Int)

    def hipSetDevice(self, index: Int):
        require(index < len(self.gpus), INVALID_DEVICE, f"there is no GPU {index}")
        self.thread.gpu = index

    def hipGetDevicePropertiesR0600(self, result, index: Int):
        require(index < len(self.gpus), INVALID_DEVICE, f"there is no GPU {index}")
        gpu, properties = self.gpus[index], hip.hipDeviceProp_t()
        properties.sharedMemPerBlock, properties.multiProcessorCount = gpu.shared_bytes, gpu.multiprocessors
        for field, text in (("name", gpu.name), ("gcnArchName", f"{gpu.architecture}:sramecc+:xnack-")):
            ctypes.memmove(int(properties) + _offset_of_text(field), text.encode(), len(text))
        ctypes.memmove(result, int(properties), properties.c_sizeof())

    def hipModuleLoadData(self, result, image):
        self.is_unsafe_in_captures()
        magic, kind, machine, flags = struct.unpack("<4s12xHH28xI", ctypes.string_at(image, 52))
        require((magic, kind, machine) == (b"\x7fELF", _SHARED_OBJECT, _AMDGPU), INVALID_IMAGE, "not a linked object")
        require(_MACHINES[flags & 255] == self.gpus[self.current()].architecture, NO_BINARY_FOR_GPU, "another GPU's")
        (size,) = struct.unpack("<Q", ctypes.string_at(image + 40, 8))  # Up to the section headers.
        (source,) = {text for code, text in self.sources.items() if code.startswith(ctypes.string_at(image, size))}
        put(result, self.new(Module(self.current(), parse(source))))

    def hipModuleLaunchKernel(
        self, function, x: Int, y: Int, z: Int, tx: Int, ty: Int, tz: Int, shared: Int, stream, pointers, extra
    ):
        require(max(x * tx, y * ty, z * tz) < 2**32, INVALID_VALUE, "a grid counts its threads in 32 bits")
        require(not extra, INVALID_VALUE, "both kernelParams and extra")
        self.launch(function, (x, y, z), (tx, ty, tz), shared, stream, pointers)

    hipMalloc, hipFree, hipMemsetD8Async = Machine.allocate, Machine.free, Machine.memset
    hipMemcpyHtoDAsync, hipMemcpyDtoHAsync = Machine.copy_to_gpu, Machine.copy_to_host
    hipStreamSynchronize, hipStreamIsCapturing = Machine.synchronize, Machine.is_capturing
    hipThreadExchangeStreamCaptureMode, hipStreamWaitEvent = Machine.exchange_capture_mode, Machine.wait_for_event
    hipEventCreateWithFlags, hipEventDestroy = Machine.create_event, Machine.destroy_event
    hipEventRecord, hipEventElapsedTime = Machine.record_event, Machine.elapsed_time
    hipModuleGetFunction, hipModuleUnload = Machine.get_function, Machine.unload
    hipModuleLaunchCooperativeKernel = Machine.launch_cooperatively
    hipModuleOccupancyMaxActiveBlocksPerMultiprocessor = Machine.occupancy


def _offset_of_text(field):
    """The bindings can read such a field, but not set it."""
    probe = hip.hipDeviceProp_t()
    for offset in range(probe.c_sizeof() - 1):
        put(int(probe) + offset, ord("x"), ctypes.c_uint8)
        if getattr(probe, field)[:1] in ("x", b"x"):
            return offset
        put(int(probe) + offset, 0, ctypes.c_uint8)
    raise AssertionError(field)


def install():
    machine = Hip([Gpu("Stand-in MI300X", "gfx942", 64 << 10, 304), Gpu("Stand-in MI355X", "gfx950", 160 << 10, 256)])
    names = [name for name in dir(Hip) if re.match("hip[A-Z]", name)]
    load_library("libamdhip64.so", {name: as_c_function(getattr(machine, name), machine) for name in names})
    kind = type(ARCHITECTURES["gfx942"])

    def assemble(architecture, program, original=kind.assemble):
        machine.sources[code := original(architecture, program)] = program.assembly
        return code

    kind.assemble = assemble
    return machine
