"""`torch.cuda` for a machine with one device, the CPU, on which all work is finished when its call returns."""

from __future__ import annotations

import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ContextDecorator
from typing import Any, NoReturn, Self

from tilewright.compat.device import CAPABILITY, DeviceProperties
from tilewright.compat.patching import for_scripts
from tilewright.errors import DeviceError


class _Scope(ContextDecorator):
    """A `with` block that selects a device or a stream, of which there is only one."""

    def __init__(self, *args: object, **keywords: object) -> None:
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass


class Event:
    def __init__(self, *args: object, **keywords: object) -> None:
        self._recorded: float | None = None

    def record(self, stream: object = None) -> None:
        self._recorded = time.perf_counter()

    def elapsed_time(self, end_event: Event) -> float:
        """In milliseconds."""
        if self._recorded is None or end_event._recorded is None:
            raise DeviceError("both events must be recorded before the time between them is read")
        return (end_event._recorded - self._recorded) * 1e3

    def query(self) -> bool:
        return True

    def wait(self, stream: object = None) -> None:
        pass

    synchronize = wait


class Stream(_Scope):
    cuda_stream = device_index = priority = stream_id = 0

    @property
    def device(self) -> Any:
        return sys.modules["torch"].device("cuda", self.device_index)

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    def query(self) -> bool:
        return True

    def synchronize(self, other: object = None) -> None:
        pass

    wait_event = wait_stream = synchronize


def _refuse_graphs(*args: object, **keywords: object) -> NoReturn:
    raise DeviceError("CUDA graphs cannot be captured on the CPU", "Call the kernels directly.")


def _giving(value: object) -> Callable[..., Any]:
    return lambda *args, **keywords: value


def _functions(torch: Any) -> dict[str, Callable[..., Any]]:
    properties = DeviceProperties()
    constants = {
        "is_available is_initialized is_bf16_supported is_tf32_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": 0,
        "current_stream default_stream": Stream(),
        "get_device_name": properties.name,
        "get_device_capability": CAPABILITY,
        "get_device_properties": properties,
        "get_arch_list": ["sm_{}{}".format(*CAPABILITY)],
        "mem_get_info": (properties.total_memory, properties.total_memory),
        "memory_allocated max_memory_allocated memory_reserved max_memory_reserved": 0,
        "memory_stats": defaultdict(int),
        "memory_summary": "",
        "init synchronize set_device set_stream empty_cache ipc_collect _sleep": None,
        "reset_peak_memory_stats reset_max_memory_allocated reset_accumulated_memory_stats": None,
        "set_per_process_memory_fraction set_sync_debug_mode": None,
    }
    return {name: _giving(value) for names, value in constants.items() for name in names.split()} | {
        "stream": _Scope,
        "manual_seed": torch.manual_seed,
        "manual_seed_all": torch.manual_seed,
        "seed": torch.seed,
        "seed_all": torch.seed,
        "initial_seed": torch.initial_seed,
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda new_state, device=None: torch.set_rng_state(new_state),
    }


def _replace_class(owner: Any, name: str, make: Callable[..., Any]) -> None:
    """The name stays a class, because annotations, `isinstance` and PyTorch's own subclasses need one."""
    original = getattr(owner, name)

    class Replacing(type(original)):  # type: ignore[misc]
        __call__ = for_scripts(type(original).__call__, lambda cls, *args, **keywords: make(*args, **keywords))

        def __instancecheck__(cls, instance: object) -> bool:
            return type(instance) is make or isinstance(instance, original)

    setattr(owner, name, Replacing(name, (original,), {"__module__": original.__module__}))


def imitate_cuda(torch: Any) -> None:
    cuda = torch.cuda
    for name, pretence in _functions(torch).items():
        if hasattr(cuda, name):
            setattr(cuda, name, for_scripts(getattr(cuda, name), pretence))
    classes = {"Event": Event, "Stream": Stream, "device": _Scope, "device_of": _Scope, "CUDAGraph": _refuse_graphs}
    for name, make in classes.items():
        _replace_class(cuda, name, make)
    torch.accelerator.synchronize = for_scripts(torch.accelerator.synchronize, _giving(None))
    cuda.nvtx.range = _Scope
    cuda.nvtx.range_push = cuda.nvtx.range_pop = cuda.nvtx.mark = _giving(0)
    cuda.profiler.start = cuda.profiler.stop = _giving(None)
