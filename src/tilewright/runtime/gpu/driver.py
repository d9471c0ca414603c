"""One physical GPU. CUDA and HIP agree on most calls, which are made here; a vendor's subclass makes the others."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from tilewright.caching import cached_property
from tilewright.errors import DeviceError, Error, KernelError

if TYPE_CHECKING:
    from tilewright.runtime.gpu.device import BoundTensorMap
    from tilewright.targets.gpu.context import Architecture
    from tilewright.targets.gpu.program import Kernel, Program

DEFAULT_STREAM = 0

# Both vendors use these numbers.
_FAULTS = (700, 710, 714, 715, 716, 717, 718, 719)
_REMEDIES = {
    2: "The GPU's memory is full.",
    3: "A process that was forked after its parent used the GPU cannot use it. Start it by spawning.",
    **dict.fromkeys(range(900, 909), "A graph is being captured."),
}
_EVENT_WITHOUT_TIMING = 2


def failure(call: str, status: int, name: str) -> Error:
    if status in _FAULTS:
        problem = f"a kernel faulted on the GPU, in this call or an earlier one: {call} gave {name} ({status})"
        return KernelError(problem, 'The process cannot use the GPU again. Look for the fault with target="interpret".')
    return DeviceError(f"{call} failed with {name} ({status})", _REMEDIES.get(status, ""))


@dataclass(frozen=True)
class Properties:
    name: str
    architecture: str
    """In the vendor's words, such as sm_90 or gfx942. There may be no target of that name."""
    multiprocessors: int
    max_shared_bytes: int


class Gpu(ABC):
    """Streams and addresses are integers. Every method may be called whichever GPU is current, and leaves that so."""

    vendor: ClassVar[str]
    properties: Properties

    def __init__(self, index: int) -> None:
        self.index = index
        self._modules: dict[str, Any] = {}
        """None is ever unloaded, since a captured graph may launch it after its kernel is gone."""

    def __str__(self) -> str:
        return f"{self.vendor}:{self.index} ({self.properties.name}, {self.properties.architecture})"

    @staticmethod
    @abstractmethod
    def count() -> int:
        """At least one. If the vendor has no usable GPU, a `DeviceError` says why."""

    @staticmethod
    @abstractmethod
    def driver() -> str:
        """Its name and version, for people."""

    @staticmethod
    @abstractmethod
    def current_index() -> int: ...

    @staticmethod
    @abstractmethod
    def call(name: str, *args: object) -> Any:
        """What the function that CUDA calls cu`name` puts out, if anything."""

    @abstractmethod
    def enter(self) -> object:
        """Make this GPU current on this thread. Unless it was already, the result is not None, and is for `leave`."""

    @abstractmethod
    def leave(self, previous: Any) -> None: ...

    @abstractmethod
    def relax_capture(self, previous: Any = None) -> Any:
        """Exempt this thread from the rules of captures in progress, or with the result of that, end the exemption."""

    @abstractmethod
    def _best_architecture(self) -> Architecture: ...

    @abstractmethod
    def runs(self, architecture: Architecture) -> bool: ...

    @abstractmethod
    def load(self, program: Program, architecture: Architecture) -> Any:
        """A module."""

    def configure(self, function: Any, kernel: Kernel) -> None:  # noqa: B027
        """Check that a function's block fits, and ask for what it needs."""

    @abstractmethod
    def launcher(self, function: Any, kernel: Kernel, parameters: int) -> Callable[[int, int], None]:
        """Takes the number of blocks and the stream. `parameters` is the address of a pointer to each argument."""

    def encode(self, bound: BoundTensorMap, address: int) -> bytes:
        raise AssertionError(f"{self.vendor} has no tensor maps")

    @cached_property
    def architecture(self) -> Architecture:
        """The one to compile for."""
        return self._best_architecture()

    @contextmanager
    def current(self) -> Iterator[None]:
        previous = self.enter()
        try:
            yield
        finally:
            if previous is not None:
                self.leave(previous)

    @contextmanager
    def _beside_captures(self) -> Iterator[None]:
        """For work that no graph needs to repeat, and that would otherwise spoil a capture on any stream."""
        with self.current():
            previous = self.relax_capture()
            try:
                yield
            finally:
                self.relax_capture(previous)

    def _call(self, name: str, *args: object) -> Any:
        with self.current():
            return self.call(name, *args)

    def prepare(
        self, program: Program, architecture: Architecture, kernel: Kernel, parameters: int
    ) -> Callable[[int, int], None]:
        """A kernel's `launcher`."""
        with self._beside_captures():
            return self.launcher(self._function(program, architecture, kernel), kernel, parameters)

    def resident_blocks(self, program: Program, architecture: Architecture, kernel: Kernel) -> int:
        with self._beside_captures():
            function = self._function(program, architecture, kernel)
            each = self.call("OccupancyMaxActiveBlocksPerMultiprocessor", function, kernel.threads, kernel.shared_bytes)
        return int(each) * self.properties.multiprocessors

    def _function(self, program: Program, architecture: Architecture, kernel: Kernel) -> Any:
        if kernel.shared_bytes > (limit := self.properties.max_shared_bytes):
            raise DeviceError(
                f"{kernel.name} needs {kernel.shared_bytes:,} bytes of shared memory, and {self} has {limit:,}",
                f'Use target="{self.vendor}", which fits the stages to the GPU, or smaller tiles.',
            )
        if (assembly := program.assembly) not in self._modules:
            self._modules[assembly] = self.load(program, architecture)
        function = self.call("ModuleGetFunction", self._modules[assembly], kernel.name.encode())
        self.configure(function, kernel)
        return function

    def allocate(self, size: int) -> int:
        with self._beside_captures():
            return int(self.call("MemAlloc", size))

    def free(self, address: int) -> None:
        """Waits for the GPU."""
        with self._beside_captures():
            self.call("MemFree", address)

    def clear(self, address: int, size: int, stream: int) -> None:
        self._call("MemsetD8Async", address, 0, size, stream)

    def upload(self, address: int, source: int, size: int, stream: int) -> None:
        self._call("MemcpyHtoDAsync", address, source, size, stream)
        self.synchronize(stream)

    def download(self, target: int, address: int, size: int, stream: int) -> None:
        self._call("MemcpyDtoHAsync", target, address, size, stream)
        self.synchronize(stream)

    def synchronize(self, stream: int) -> None:
        self._call("StreamSynchronize", stream)

    def is_capturing(self, stream: int) -> bool:
        return bool(self._call("StreamIsCapturing", stream))

    @contextmanager
    def events(self, count: int, *, are_timed: bool) -> Iterator[list[Any]]:
        """Inside, this GPU is current."""
        events: list[Any] = []
        with self.current():
            try:
                for _ in range(count):
                    events.append(self.call("EventCreate", 0 if are_timed else _EVENT_WITHOUT_TIMING))
                yield events
            finally:
                for event in events:
                    self.call("EventDestroy", event)

    def elapsed_ms(self, start: Any, end: Any) -> float:
        """Between two timed events that have both completed."""
        return float(self.call("EventElapsedTime", start, end))

    def order(self, earlier: int, later: int) -> None:
        """What is put in one stream from now on waits for what is in the other now. The host does not wait."""
        with self.events(1, are_timed=False) as (event,):
            self.call("EventRecord", event, earlier)
            self.call("StreamWaitEvent", later, event, 0)
