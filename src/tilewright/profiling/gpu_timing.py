"""Times work on a GPU between pairs of events, so that the host's part of a call does not count."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from functools import partial

from tilewright.config import defaults
from tilewright.errors import ArgumentError, DeviceError
from tilewright.profiling.comparison import as_outputs
from tilewright.runtime.arrays import default_library, library_of, place_of, torch_vendor
from tilewright.runtime.executable import latest_launch
from tilewright.runtime.gpu.driver import DEFAULT_STREAM, Gpu
from tilewright.runtime.gpu.memory import Memory
from tilewright.runtime.gpu.places import VENDORS, Place, gpu_at

_FIRST_CALLS = 3
_MOST_CALLS = 10_000

Budget = tuple[float, int]
"""Milliseconds to spend, and a count of calls that replaces them unless it is zero."""


def named_place(device: object) -> Place | None:
    """As PyTorch names one, for which AMD's are "cuda" too."""
    found = re.fullmatch(r"cpu|None|(cuda|hip)(?::(\d+))?|(\d+)", str(device))
    if not found:
        raise ArgumentError(f'`device`: expected a name such as "cuda:0" or "cpu", got {device!r}')
    if not any(found.groups()) or not defaults.times_gpus():
        return None
    vendor = "hip" if "hip" in (found[1], torch_vendor()) else "cuda"
    number = found[2] or found[3]
    return Place(vendor, int(number) if number else VENDORS[vendor].current_index())


def stream_to_time(named: Place | None, function: object, result: object) -> tuple[Gpu, int] | None:
    """Where a function works, judged by the call that has just given `result`."""
    if isinstance(latest_launch.where, tuple) and not named:
        return latest_launch.where
    for thing in (*as_outputs(result), *(function.args if isinstance(function, partial) else ())):
        if (place := place_of(thing)) and (library := library_of(thing)) and named in (None, place):
            return gpu_at(place), library.stream(thing, place.number) or DEFAULT_STREAM
    return named and (gpu_at(named), default_library(named.vendor).stream(None, named.number) or DEFAULT_STREAM)


def finishing(function: Callable[[], object]) -> Callable[[], object]:
    """A function that shows no GPU may still give PyTorch's one work, and the wall clock must see that end."""
    if not torch_vendor() or not (cuda := sys.modules["torch"].cuda).is_initialized():
        return function
    cuda.synchronize()
    return lambda: (function(), cuda.synchronize())


def event_times(
    function: Callable[[], object],
    gpu: Gpu,
    stream: int,
    flushed_bytes: int,
    warmup: Budget,
    timing: Budget,
    prepare: Callable[[], object],
) -> list[float]:
    """Each call's milliseconds. The flush also gives the host time to queue the call before its first event is due."""
    if gpu.is_capturing(stream):
        raise DeviceError("nothing can be timed while a graph is being captured", "Time the graph's replay.")
    ballast = Memory(gpu, flushed_bytes)

    def run(count: int) -> tuple[list[float], float]:
        """Also gives the time from one call to the next, flush included."""
        with gpu.events(2 * count + 1, are_timed=True) as (origin, *events):
            pairs = list(zip(events[::2], events[1::2], strict=True))
            gpu.call("EventRecord", origin, stream)
            for start, end in pairs:
                prepare()
                if flushed_bytes:
                    gpu.call("MemsetD8Async", ballast.address, 0, flushed_bytes, stream)
                gpu.call("EventRecord", start, stream)
                function()
                gpu.call("EventRecord", end, stream)
            gpu.synchronize(stream)
            *times, total = (gpu.elapsed_ms(*pair) for pair in (*pairs, (origin, events[-1])))
        return times, total / count

    _, period = run(_FIRST_CALLS)
    counts = [count or min(int(budget / max(period, 1e-3)), _MOST_CALLS) for budget, count in (warmup, timing)]
    return run(counts[0] + max(counts[1], 1))[0][counts[0] :]
