"""A loaded kernel, and the memory in which its arguments are handed to the driver."""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Callable, Hashable, Sequence

from tilewright.ir.expressions import Buffer
from tilewright.runtime.drivers.gpu import Gpu
from tilewright.runtime.executable import latest_launch
from tilewright.targets.gpu.plan import Architecture
from tilewright.targets.gpu.program import MAP_ALIGNMENT, Kernel, Parameter, Program, TensorMap, passed_as

Starter = Callable[[int, int, Sequence[object]], None]
"""Takes the number of blocks, the stream, and an address, a number or a tensor map's bytes for each parameter."""

_CODES = {"int8": "b", "int16": "h", "int32": "i", "int64": "q", "float32": "f", "float64": "d"}

_starters: dict[Hashable, Starter] = {}


def _code(parameter: Parameter) -> str:
    if isinstance(parameter, TensorMap):
        return "128s"
    if isinstance(parameter, Buffer):
        return "Q"
    name = passed_as(parameter.dtype).name
    return _CODES.get(name) or _CODES[name.removeprefix("u")].upper()


def starter(gpu: Gpu, architecture: Architecture, program: Program, kernel: Kernel) -> Starter:
    key = gpu, program.assembly, kernel.name, kernel.threads, kernel.shared_bytes
    if key not in _starters:
        _starters[key] = _new_starter(gpu, architecture, program, kernel)
    return _starters[key]


def _new_starter(gpu: Gpu, architecture: Architecture, program: Program, kernel: Kernel) -> Starter:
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
