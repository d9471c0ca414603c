"""One call's work on a GPU: the `Device` that a program's host part drives.

The work goes to the stream of the first tensor that names one. Where another tensor belongs to another stream, each of
the two waits for the other, before and after. Where a tensor names none, its library cannot be told of our work, and so
the call waits for it to end.
"""

from __future__ import annotations

import ctypes
import math
import struct
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright.caching import BoundedCache
from tilewright.errors import DeviceError
from tilewright.ir.dtypes import DType
from tilewright.ir.expressions import Buffer
from tilewright.ir.operators import Array
from tilewright.runtime.arrays import ReplayableLibrary, Sizes, default_library, is_torch, library_of, place_of
from tilewright.runtime.executable import latest_launch
from tilewright.runtime.gpu.device import Argument, BoundTensorMap, Device
from tilewright.runtime.gpu.driver import DEFAULT_STREAM, Gpu
from tilewright.runtime.gpu.places import Place
from tilewright.runtime.views import Unusable
from tilewright.targets.gpu.context import Architecture
from tilewright.targets.gpu.program import MAP_ALIGNMENT, Kernel, Parameter, Program, TensorMap, passed_as


class Started(NamedTuple):
    program: Program
    kernel: Kernel
    start: Launcher
    blocks: int
    arguments: Sequence[Argument]


class Submission(Device):
    """It notes its `allocators`, what it `cleared` and its `launches`, from which a like call is replayed."""

    def __init__(self, gpu: Gpu, architecture: Architecture, tensors: Sequence[object]) -> None:
        self.gpu, self._architecture, self._place = gpu, architecture, Place(gpu.vendor, gpu.index)
        self.allocators: list[Callable[[], Any]] = []
        self.cleared: dict[int, int] = {}
        """The bytes that were zeroed, by the position of their tensor's allocator."""
        self.launches: list[Started] = []
        self._others: set[int | None] = set()
        here = [(library_of(tensor), tensor) for tensor in tensors if place_of(tensor) == self._place]
        streams = (library.stream(tensor, gpu.index) for library, tensor in here or [(self._default, None)] if library)
        self.stream = next((stream for stream in streams if stream is not None), DEFAULT_STREAM)

    @property
    def _default(self) -> Any:
        return default_library(self.gpu.vendor)

    @property
    def wanted(self) -> str:
        return f"tensor on {self._place}"

    def view(self, tensor: object) -> Array:
        library = library_of(tensor)
        if library is None or (place := library.place(tensor)) != self._place:
            raise Unusable(_described(tensor, place if library else None))
        stream = library.stream(tensor, self.gpu.index)
        if stream != self.stream and stream not in self._others:
            self._refuse_capture(f"a {type(tensor).__name__} that is not on the stream being captured")
            if stream is not None:
                self.gpu.order(stream, self.stream)
            self._others.add(stream)
        return library.gpu_view(tensor, self.stream)

    def new(self, example: object, shape: Sizes, dtype: DType, is_zeroed: bool = False) -> Any:
        library = library_of(example) or self._default
        if not isinstance(library, ReplayableLibrary):
            self._refuse_capture("allocating a tensor that is neither PyTorch's nor CuPy's")
        strides = tuple(math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))
        self.allocators.append(library.gpu_allocator(example, self.gpu, shape, strides, dtype))
        tensor = self.allocators[-1]()
        if is_zeroed and (view := self.view(tensor)).nbytes:
            self.gpu.clear(view.ctypes.data, view.nbytes, self.stream)
            self.cleared[len(self.allocators) - 1] = view.nbytes
        return tensor

    def launch(self, program: Program, kernel: Kernel, blocks: int, arguments: Sequence[Argument]) -> None:
        start = launcher(self.gpu, self._architecture, program, kernel)
        start(blocks, self.stream, list(map(self._passed, arguments)))
        self.launches.append(Started(program, kernel, start, blocks, arguments))

    def resident_blocks(self, program: Program, kernel: Kernel) -> int:
        return self.gpu.resident_blocks(program, self._architecture, kernel)

    def _passed(self, argument: Argument) -> object:
        if isinstance(argument, BoundTensorMap):
            return self.gpu.encode(argument, argument.tensor.ctypes.data)
        if isinstance(argument, np.generic):
            return argument.item()
        return argument.ctypes.data

    def expect_reading(self) -> None:
        self._refuse_capture("a kernel that asserts or prints, which the host must wait for,")

    def read(self, tensor: Array) -> Array:
        contents = np.empty(tensor.shape, tensor.dtype)
        self.gpu.download(contents.ctypes.data, tensor.ctypes.data, contents.nbytes, self.stream)
        return contents

    def finish(self) -> None:
        for stream in self._others:
            if stream is None:
                self.gpu.synchronize(self.stream)
            else:
                self.gpu.order(self.stream, stream)

    def _refuse_capture(self, what: str) -> None:
        """Before the driver does, which would spoil the capture."""
        if self.gpu.is_capturing(self.stream):
            raise DeviceError(f"{what} cannot be captured in a graph", "Make this call outside the capture.")


def _described(thing: Any, place: Place | None) -> str:
    if place or is_torch(thing):
        return f"a tensor on {place or thing.device}"
    if isinstance(thing, np.ndarray):
        return "a NumPy array, which is on the CPU"
    return (
        "None"
        if thing is None
        else f"a {type(thing).__name__}" + (" that is not on a GPU" if library_of(thing) else "")
    )


# A loaded kernel, and the memory in which its arguments are handed to the driver.


Launcher = Callable[[int, int, Sequence[object]], None]
"""Takes the number of blocks, the stream, and an address, a number or a tensor map's bytes for each parameter."""

_CODES = {"int8": "b", "int16": "h", "int32": "i", "int64": "q", "float32": "f", "float64": "d"}

_launchers = BoundedCache[Hashable, Launcher](4096)


def _code(parameter: Parameter) -> str:
    if isinstance(parameter, TensorMap):
        return "128s"
    if isinstance(parameter, Buffer):
        return "Q"
    name = passed_as(parameter.dtype).name
    return _CODES.get(name) or _CODES[name.removeprefix("u")].upper()


def launcher(gpu: Gpu, architecture: Architecture, program: Program, kernel: Kernel) -> Launcher:
    key = gpu, program.assembly, kernel.name, kernel.threads, kernel.shared_bytes, kernel.progress
    return _launchers.get(key) or _launchers.put(key, _new_launcher(gpu, architecture, program, kernel))


def _new_launcher(gpu: Gpu, architecture: Architecture, program: Program, kernel: Kernel) -> Launcher:
    """The driver gets a pointer to each argument, and so it alone needs to know where the kernel expects them."""
    layout, offsets = "<", []
    for code in map(_code, kernel.parameters):
        layout += "x" * (-struct.calcsize(layout) % min(struct.calcsize(code), MAP_ALIGNMENT))
        offsets.append(struct.calcsize(layout))
        layout += code
    memory = ctypes.create_string_buffer(struct.calcsize(layout) + MAP_ALIGNMENT)
    skipped = -ctypes.addressof(memory) % MAP_ALIGNMENT
    pointers = (ctypes.c_void_p * (len(offsets) + 1))(*(ctypes.addressof(memory) + skipped + at for at in offsets))
    launch = gpu.prepare(program, architecture, kernel, ctypes.addressof(pointers))
    # The driver copies the arguments while other Python threads run.
    pack, lock = struct.Struct(layout).pack_into, threading.Lock()

    def start(blocks: int, stream: int, values: Sequence[object], keeps_alive: object = pointers) -> None:
        with lock:
            pack(memory, skipped, *values)
            launch(blocks, stream)
        latest_launch.where = gpu, stream

    return start
