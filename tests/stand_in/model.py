"""What the two vendors' drivers have in common: memory, streams, events, captures and launches."""

import ctypes
import itertools
import threading
from dataclasses import dataclass, field

import numpy as np

import tilewright as tw
from stand_in.library import Int, Refusal, numbers, put, require
from tilewright.sim.launch import Checks
from tilewright.sim.memory import Allocation

INVALID_VALUE, OUT_OF_MEMORY, INVALID_DEVICE, INVALID_HANDLE, NOT_FOUND, NOT_READY = 1, 2, 101, 400, 500, 600
ILLEGAL_ADDRESS, CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED, CAPTURE_ISOLATION = 700, 900, 901, 905
COOPERATIVE_LAUNCH_TOO_LARGE = 720
RELAXED = 2
MEMORY_BYTES = 1 << 30

LAUNCH_MS, CLEAR_MS = 2.0, 5.0
"""What work adds to the clock that events read. They mean nothing."""


@dataclass
class Gpu:
    name: str
    architecture: str
    shared_bytes: int
    multiprocessors: int


@dataclass
class Stream:
    gpu: int
    pending: list = field(default_factory=list)
    finished: int = 0
    captured: list | None = None
    is_spoiled: bool = False


@dataclass
class Event:
    gpu: int
    is_timed: bool
    mark: tuple | None = None
    time: float | None = None


@dataclass
class Module:
    gpu: int
    code: object
    is_loaded: bool = True


@dataclass
class Function:
    module: Module
    name: str
    parameters: list
    most_shared_bytes: int


class Thread(threading.local):
    def __init__(self):
        self.contexts, self.gpu, self.capture_mode = [], 0, 0


class Machine:
    """A subclass has `current`, the GPU of this thread, and `simulate`."""

    def __init__(self, gpus):
        self.gpus, self.thread = gpus, Thread()
        self.calls, self.refusals, self.done = [], [], []
        self.memory, self.handles, self.clock, self.has_faulted = {}, {}, 0.0, False
        self.defaults = [Stream(index) for index in range(len(gpus))]
        self._numbers = itertools.count(1 << 40, 64)

    def new(self, thing):
        self.handles[handle := next(self._numbers)] = thing
        return handle

    def get(self, handle, kind):
        require(isinstance(self.handles.get(handle), kind), INVALID_HANDLE, f"{handle:#x} is no {kind.__name__}")
        return self.handles[handle]

    def stream(self, handle):
        return self.defaults[self.current()] if handle in self.default_handles else self.get(handle, Stream)

    def stream_of(self, gpu, handle):
        return self.handles[handle] if handle else self.defaults[gpu]

    def streams(self):
        return [*self.defaults, *(each for each in self.handles.copy().values() if isinstance(each, Stream))]

    def adopt(self, gpu, address, size, owner):
        """Host memory becomes the GPU's. It is kept for work that is still pending, as a stream-ordered pool would."""
        if size:
            self.memory[address] = gpu, size, owner

    def new_memory(self, gpu, size):
        raw = np.full(size + 256, 0xFF, np.uint8)
        memory = raw[-raw.ctypes.data % 256 :][:size]
        self.adopt(gpu, memory.ctypes.data, size, memory)
        return memory

    def live_memory(self):
        """A copy, as the collector may free an allocation at any moment."""
        return self.memory.copy().items()

    def gpu_of(self, address, size=1):
        owners = (gpu for start, (gpu, length, _) in self.live_memory() if start <= address <= start + length - size)
        return next(owners, None)

    def enqueue(self, stream, work):
        require(not self.has_faulted, ILLEGAL_ADDRESS, "an earlier kernel faulted")
        require(not stream.is_spoiled, CAPTURE_INVALIDATED, "the capture was spoiled")
        (stream.pending if stream.captured is None else stream.captured).append(work)

    def drain(self, stream, until=None):
        """Only what is waited for is run, so a missing wait gives a wrong result."""
        while stream.pending and (until is None or stream.finished < until):
            stream.finished += 1
            stream.pending.pop(0)()

    def drain_all(self):
        for stream in self.streams():
            self.drain(stream)

    def forbid_in_capture(self, stream, status=CAPTURE_UNSUPPORTED):
        if stream.captured is not None:
            stream.is_spoiled = True
            raise Refusal(status, "the stream is being captured")

    def is_unsafe_in_captures(self):
        if self.thread.capture_mode != RELAXED:
            for stream in self.streams():
                self.forbid_in_capture(stream)

    def find_function(self, handle):
        function = self.get(handle, Function)
        require(function.module.is_loaded, INVALID_HANDLE, "its module was unloaded")
        return function

    def blocks_per_multiprocessor(self, function, threads, shared):
        if shared > function.most_shared_bytes:
            return 0
        return min(16, 2048 // threads, self.gpus[function.module.gpu].shared_bytes // max(shared, 1))

    def launch(self, handle, grid, block, shared, stream_handle, pointers, is_cooperative=False):
        function, stream = self.find_function(handle), self.stream(stream_handle)
        gpu = function.module.gpu
        require(gpu == self.current() == stream.gpu, INVALID_HANDLE, "the function or the stream is another GPU's")
        require(min(*grid, *block) > 0 and np.prod(block) <= 1024, INVALID_VALUE, f"a grid of {grid} × {block}")
        require(shared <= function.most_shared_bytes, INVALID_VALUE, f"{shared} bytes of shared memory")
        room = self.blocks_per_multiprocessor(function, int(np.prod(block)), shared) * self.gpus[gpu].multiprocessors
        require(not is_cooperative or np.prod(grid) <= room, COOPERATIVE_LAUNCH_TOO_LARGE, f"a grid of {grid}")
        data = bytearray(max((each.offset + each.size for each in function.parameters), default=0))
        addresses = numbers(pointers, len(function.parameters) + 1)
        require(all(addresses[:-1]) and not addresses[-1], INVALID_VALUE, "the wrong number of arguments")
        for each, address, following in zip(function.parameters, addresses, addresses[1:], strict=False):
            require(not following or address + each.size <= following, INVALID_VALUE, f"{each.name} is too short")
            is_aligned = each.size != 128 or not (address | each.offset) % 128
            require(is_aligned, INVALID_VALUE, f"the tensor map {each.name} is not aligned to 128 bytes")
            data[each.offset : each.offset + each.size] = ctypes.string_at(address, each.size)

        def work():
            self.clock += LAUNCH_MS
            self.done.append(function.name)
            reachable = [Allocation(at, size, True) for at, (owner, size, _) in self.live_memory() if owner == gpu]
            try:
                if not function.module.is_loaded:
                    raise tw.KernelError("its module was unloaded")
                options = {"grid": grid, "block": block, "shared_bytes": shared, "entry": function.name}
                checks = Checks(resident_blocks=room)
                self.simulate(function.module.code, bytes(data), reachable, checks=checks, **options)
            except tw.Error as error:
                self.has_faulted = True
                self.refusals.append(f"{function.name}: {error}")

        self.enqueue(stream, work)

    # The functions that differ only in name.

    def launch_cooperatively(
        self, function, x: Int, y: Int, z: Int, tx: Int, ty: Int, tz: Int, shared: Int, stream, pointers
    ):
        self.launch(function, (x, y, z), (tx, ty, tz), shared, stream, pointers, is_cooperative=True)

    def occupancy(self, result, handle, threads: Int, shared):
        put(result, self.blocks_per_multiprocessor(self.find_function(handle), threads, shared), Int)

    def allocate(self, result, size):
        gpu = self.current()
        self.is_unsafe_in_captures()
        require(size, INVALID_VALUE, "no bytes")
        require(size <= MEMORY_BYTES, OUT_OF_MEMORY, f"{size} bytes")
        put(result, self.new_memory(gpu, size).ctypes.data)

    def free(self, address):
        self.current()
        self.is_unsafe_in_captures()
        self.drain_all()
        require(self.memory.pop(address, None), INVALID_VALUE, "not an allocation")

    def _on_memory(self, handle, address, size):
        stream = self.stream(handle)
        require(self.gpu_of(address, size) == self.current() == stream.gpu, INVALID_VALUE, "not this GPU's memory")
        return stream

    def memset(self, address, value: ctypes.c_uint8, size, handle):
        def work():
            self.clock += CLEAR_MS
            self.done.append(f"clear {size}")
            ctypes.memset(address, value, size)

        self.enqueue(self._on_memory(handle, address, size), work)

    def copy_to_gpu(self, address, source, size, handle):
        self.enqueue(self._on_memory(handle, address, size), lambda: ctypes.memmove(address, source, size))

    def copy_to_host(self, target, address, size, handle):
        self.enqueue(self._on_memory(handle, address, size), lambda: ctypes.memmove(target, address, size))

    def synchronize(self, handle):
        self.forbid_in_capture(stream := self.stream(handle))
        self.drain(stream)
        require(not self.has_faulted, ILLEGAL_ADDRESS, "a kernel faulted")

    def is_capturing(self, handle, result):
        stream = self.stream(handle)
        put(result, (stream.captured is not None) + stream.is_spoiled, Int)

    def exchange_capture_mode(self, address):
        (mode,) = numbers(address, 1, Int)
        require(mode <= RELAXED, INVALID_VALUE, f"the mode {mode}")
        put(address, self.thread.capture_mode, Int)
        self.thread.capture_mode = mode

    def create_event(self, result, flags: Int):
        require(flags < 8, INVALID_VALUE, f"the flags {flags}")
        put(result, self.new(Event(self.current(), not flags & 2)))

    def destroy_event(self, handle):
        self.get(handle, Event)
        del self.handles[handle]

    def record_event(self, handle, stream_handle):
        event, stream = self.get(handle, Event), self.stream(stream_handle)
        require(event.gpu == stream.gpu, INVALID_HANDLE, "the event and the stream are on different GPUs")
        self.enqueue(stream, lambda: setattr(event, "time", self.clock))
        event.mark, event.time = (stream, stream.finished + len(stream.pending)), None

    def wait_for_event(self, stream_handle, handle, flags: Int):
        stream, mark = self.stream(stream_handle), self.get(handle, Event).mark
        require(not flags and mark, INVALID_VALUE, "flags, or an event that was never recorded")
        if mark[0] is not stream:
            self.forbid_in_capture(stream, CAPTURE_ISOLATION)
            self.forbid_in_capture(mark[0], CAPTURE_ISOLATION)
            self.enqueue(stream, lambda: self.drain(*mark))

    def elapsed_time(self, result, first, second):
        start, end = (self.get(handle, Event) for handle in (first, second))
        require(all(event.is_timed and event.mark for event in (start, end)), INVALID_HANDLE, "an event has no time")
        require(None not in (start.time, end.time), NOT_READY, "an event is still pending")
        put(result, end.time - start.time, ctypes.c_float)

    def get_function(self, result, handle, name: ctypes.c_char_p):
        module = self.get(handle, Module)
        require(module.is_loaded and module.gpu == self.current(), INVALID_HANDLE, "not a module of this GPU")
        require(name.decode() in self.names_in(module.code), NOT_FOUND, f"no {name}")
        put(result, self.new(self.describe(module, name.decode())))

    def unload(self, handle):
        self.get(handle, Module).is_loaded = False
