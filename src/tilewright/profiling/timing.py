"""Times a function, by the wall clock or a GPU's own, and several rivals in interleaved rounds."""

from __future__ import annotations

import math
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from tilewright.config import defaults
from tilewright.errors import ArgumentError
from tilewright.profiling.gpu_timing import Budget, event_times, finishing, named_place, stream_to_time
from tilewright.runtime.executable import latest_launch

_SUMMARIES: dict[str, Callable[[list[float]], Any]] = {"min": min, "max": max, "mean": np.mean, "median": np.median}
_BACKENDS = ("event", "cupti", "cudagraph", "wall")


def do_bench(
    fn: Callable[[], object],
    warmup: float = 25,
    rep: float = 100,
    _n_warmup: int = 0,
    _n_repeat: int = 0,
    quantiles: Sequence[float] | None = None,
    fast_flush: bool = True,
    backend: str = "event",
    return_mode: str = "mean",
    device: object = None,
    cache_size: int = 256,
    early_stop_baseline: float | None = None,
) -> Any:
    """Milliseconds for a call of `fn`.

    On the CPU that is the whole call, by the wall clock and with warm caches. On a GPU it is the time between two
    events, after `cache_size` MiB were written to flush the L2 cache. `device` names the GPU, where `fn` neither
    launches a Tilewright kernel nor takes or returns a tensor that shows it.

    `warmup` and `rep` are budgets in milliseconds, which `_n_warmup` and `_n_repeat` replace with counts. Several
    `quantiles` give a list. `fast_flush`, `backend` and `early_stop_baseline` are hints.
    """
    if not callable(fn):
        raise ArgumentError(f"do_bench: expected a function to time, got a {type(fn).__name__}")
    check_amounts(warmup=warmup, rep=rep, n_warmup=_n_warmup, n_repeat=_n_repeat, cache_size=cache_size)
    for name, given, choices in (("return_mode", return_mode, _SUMMARIES), ("backend", backend, _BACKENDS)):
        if given not in choices:
            raise ArgumentError(f"`{name}`: expected one of {', '.join(choices)}, got {given!r}")
    if not all(0 <= quantile <= 1 for quantile in quantiles or ()):
        raise ArgumentError(f"`quantiles`: expected numbers from 0 to 1, got {quantiles!r}")

    watch = Stopwatch(fn, device, cache_size)
    if watch.imitator:
        problem = f"this time is that of {watch.imitator} on the CPU, and says nothing of compiled code or of a GPU"
        warnings.warn(f"do_bench: {problem}", stacklevel=2)
    if watch.is_on_gpu:
        times = watch.on_gpu((warmup, _n_warmup), (rep, _n_repeat))
    else:
        if _n_warmup or watch.first_ms < warmup:  # A slow first call is warm-up enough.
            watch.times(warmup - watch.first_ms, _n_warmup)
        times = watch.times(rep, _n_repeat)
    if quantiles:
        found = np.quantile(times, quantiles).tolist()
        return found if len(found) > 1 else found[0]
    return float(_SUMMARIES[return_mode](times))


def check_amounts(**amounts: Any) -> None:
    for name, amount in amounts.items():
        if not isinstance(amount, Real) or not 0 <= float(amount) < math.inf:
            raise ArgumentError(f"`{name}`: expected a number that is not negative, got {amount!r}")


class Stopwatch:
    """Calls a function once, which may compile and shows where it runs, and then times further calls.

    `prepare` comes before each of those, and is not timed.
    """

    def __init__(
        self,
        function: Callable[[], Any],
        device: object = None,
        cache_size: float = 256,
        prepare: Callable[[], object] = lambda: None,
    ) -> None:
        named, latest_launch.where = named_place(device), None
        self.first_result, self.first_ms = timed(function)
        self.imitator = latest_launch.where if isinstance(latest_launch.where, str) else None
        self.stream = stream_to_time(named, function, self.first_result)
        self.is_on_gpu = self.stream is not None
        self._function = function if self.is_on_gpu else finishing(function)
        self._flushed_bytes, self._prepare = int(cache_size * 2**20), prepare

    def times(self, budget_ms: float = 0, count: int = 0) -> list[float]:
        """The milliseconds of `count` calls, or else of as many as fit the budget, and at least one."""
        if self.is_on_gpu:
            return self.on_gpu((0, 0), (budget_ms, count))
        return wall_times(self._function, self._prepare, budget_ms, count)

    def on_gpu(self, warmup: Budget, timing: Budget) -> list[float]:
        assert self.stream
        return event_times(self._function, *self.stream, self._flushed_bytes, warmup, timing, self._prepare)


def timed(function: Callable[[], Any]) -> tuple[Any, float]:
    """One call's result, and its milliseconds."""
    start = time.perf_counter()
    result = function()
    return result, (time.perf_counter() - start) * 1e3


def wall_times(
    function: Callable[[], object], prepare: Callable[[], object], budget_ms: float, count: int = 0
) -> list[float]:
    limit_ms = min(math.inf if count else budget_ms, defaults.longest_timing_ms)
    deadline, times = time.perf_counter() + limit_ms / 1e3, list[float]()
    while not times or (len(times) < (count or math.inf) and time.perf_counter() < deadline):
        prepare()
        times.append(timed(function)[1])
    return times


_BLAS_SPIN_SECONDS = 0.15


@dataclass(frozen=True)
class Rival:
    name: str
    call: Callable[[], object]
    lingers: bool = False
    """Whether its threads spin long after a call, as OpenBLAS's do, and would take cores from the next rival."""


def in_rounds(rivals: Sequence[Rival], rounds: int, slice_seconds: float, batch: int = 1) -> list[list[float]]:
    """For each rival and round, the median seconds per call within that round."""
    results = [[_time_round(rival, slice_seconds, batch) for rival in rivals] for _ in range(rounds)]
    return [list(times) for times in zip(*results, strict=True)]


def let_blas_sleep() -> None:
    time.sleep(_BLAS_SPIN_SECONDS)


def _time_round(rival: Rival, seconds: float, batch: int) -> float:
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < 2 or time.perf_counter() < deadline:
        start = time.perf_counter()
        for _ in range(batch):
            rival.call()
        times.append((time.perf_counter() - start) / batch)
    if rival.lingers:
        let_blas_sleep()
    return statistics.median(times[1:])  # The first call wakes the threads.
