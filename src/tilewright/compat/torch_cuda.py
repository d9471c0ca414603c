"""`torch.cuda` for a machine with one device, the CPU, on which all work is finished when its call returns."""

from __future__ import annotations

import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ContextDecorator
from typing import Any, Self

from tilewright.compat.device import imitated_gpu
from tilewright.compat.gpus import TOOLKITS, DeviceProperties, architecture_of, vendor_of
from tilewright.compat.patching import for_scripts, pretend_constants, rebind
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

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, 0


def _giving(value: object) -> Callable[..., Any]:
    return lambda *args, **keywords: value


def _constants(values: dict[str, object]) -> dict[str, Callable[..., Any]]:
    """Each key names several functions."""
    return {name: _giving(value) for names, value in values.items() for name in names.split()}


def get_device_properties(device: object = None) -> DeviceProperties:
    return imitated_gpu()


def get_device_name(device: object = None) -> str:
    return imitated_gpu().name


def get_device_capability(device: object = None) -> tuple[int, int]:
    return imitated_gpu().major, imitated_gpu().minor


def _free_and_total_memory(device: object = None) -> tuple[int, int]:
    """No more is free than the host has, so that a test which asks first does not exhaust it."""
    total = imitated_gpu().total_memory
    return min(total, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")), total


def _shared_functions() -> dict[str, Callable[..., Any]]:
    """Those that `torch.cuda` and `torch.accelerator` both have, under one name or another."""
    return dict.fromkeys(("mem_get_info", "get_memory_info"), _free_and_total_memory) | _constants(
        {
            "is_available": True,
            "device_count": 1,
            "current_device current_device_index current_device_idx": 0,
            "current_stream default_stream": Stream(),
            "memory_allocated max_memory_allocated memory_reserved max_memory_reserved": 0,
            "memory_stats": defaultdict(int),
            "synchronize set_device set_device_index set_device_idx set_stream empty_cache": None,
            "reset_peak_memory_stats reset_accumulated_memory_stats": None,
        }
    )


def _cuda_functions(torch: Any) -> dict[str, Callable[..., Any]]:
    constants = {
        "is_initialized is_bf16_supported is_tf32_supported": True,
        "can_device_access_peer": False,
        "graph_pool_handle": (0, 0),
        "memory_summary": "",
        "memory_snapshot": (),
        "get_allocator_backend": "native",
        "init _lazy_init ipc_collect _sleep reset_max_memory_allocated reset_max_memory_cached": None,
        "set_per_process_memory_fraction set_sync_debug_mode": None,
    }
    return _constants(constants) | {
        "get_arch_list": lambda: [architecture_of(imitated_gpu())],
        "clock_rate": lambda device=None: imitated_gpu().clock_rate // 1000,
        "stream": _Scope,
        "make_graphed_callables": lambda callables, *args, **keywords: callables,
        "manual_seed": torch.manual_seed,
        "manual_seed_all": torch.manual_seed,
        "seed": torch.seed,
        "seed_all": torch.seed,
        "initial_seed": torch.initial_seed,
        "get_rng_state_all": lambda: [torch.get_rng_state()],
    }


def _replacements(module: Any, pretences: dict[str, Callable[..., Any]]) -> list[tuple[object, object]]:
    originals = {name: getattr(module, name) for name in pretences if hasattr(module, name)}
    return [(original, for_scripts(original, pretences[name])) for name, original in originals.items()]


def _replace_class(owner: Any, name: str, make: Callable[..., Any]) -> None:
    """The name stays a class, because annotations, `isinstance` and PyTorch's own subclasses need one."""
    original = getattr(owner, name)

    class Replacing(type(original)):  # type: ignore[misc]
        __call__ = for_scripts(type(original).__call__, lambda cls, *args, **keywords: make(*args, **keywords))

        def __instancecheck__(cls, instance: object) -> bool:
            return type(instance) is make or isinstance(instance, original)

    setattr(owner, name, Replacing(name, (original,), {"__module__": original.__module__}))


def imitate_cuda(torch: Any) -> None:
    from tilewright.compat.torch_graphs import Graph, capture  # It imports PyTorch, which a script may never need.

    cuda, shared = torch.cuda, _shared_functions()
    shared["is_current_stream_capturing"] = lambda: Graph.capturing is not None
    rebind(
        [
            *_replacements(cuda, shared | _cuda_functions(torch)),
            *_replacements(torch.accelerator, shared | _constants({"current_accelerator": torch.device("cuda")})),
            *_replacements(torch.backends.cuda, _constants({"is_built": True})),
            # PyTorch's own code calls these only on a script's behalf, as `fork_rng` and Dynamo do.
            (cuda.get_device_properties, get_device_properties),
            (cuda.get_device_name, get_device_name),
            (cuda.get_device_capability, get_device_capability),
            (cuda._exchange_device, _giving(0)),
            (cuda._maybe_exchange_device, _giving(0)),
            (cuda.get_rng_state, lambda device=None: torch.get_rng_state()),
            (cuda.set_rng_state, lambda new_state, device=None: torch.set_rng_state(new_state)),
        ]
    )
    scopes = dict.fromkeys(("device", "device_of", "StreamContext"), _Scope)
    streams = dict.fromkeys(("Stream", "ExternalStream"), Stream)
    graphs: dict[str, Callable[..., Any]] = {"CUDAGraph": Graph, "graph": capture}
    for name, make in {"Event": Event, **scopes, **streams, **graphs}.items():
        _replace_class(cuda, name, make)
    module_of = torch.get_device_module
    torch.get_device_module = for_scripts(module_of, lambda device=None: module_of(device or "cuda"))
    torch._C._cuda_getCurrentRawStream = _giving(Stream.cuda_stream)
    pretend_constants(cuda, default_generators=lambda: (torch.default_generator,))
    pretend_constants(torch.version, cuda=lambda: _toolkit("cuda"), hip=lambda: _toolkit("hip"))
    cuda.nvtx.range = _Scope
    for name in ("range_push", "range_pop", "range_start", "range_end", "mark"):
        setattr(cuda.nvtx, name, _giving(0))
    cuda.profiler.start = cuda.profiler.stop = _giving(None)


def _toolkit(vendor: str) -> str | None:
    return TOOLKITS[vendor] if vendor_of(imitated_gpu()) == vendor else None
