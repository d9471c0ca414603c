"""What `tilelang.testing` has beyond `tilewright.testing`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tilewright.compat.api import targets
from tilewright.config import disk_cache


@dataclass(frozen=True)
class _Requirement:
    """Decorates a test, with or without a call. `marks()` is for `pytestmark` and `pytest.param`."""

    what: str
    is_met: Callable[[], bool]

    def marks(self, support_required: object = None) -> list[Any]:
        import pytest

        return [] if self.is_met() else [pytest.mark.skip(reason=f"requires {self.what}")]

    def __call__(self, func: Any = None, *, support_required: object = None) -> Any:
        if func is None:
            return self
        return func if self.is_met() else self.marks()[0](func)


requires_cuda = _Requirement("CUDA", targets.check_cuda_availability)
requires_rocm = _Requirement("ROCm", targets.check_hip_availability)
requires_gpu = requires_cuda_or_cdna = _Requirement("a GPU", lambda: requires_cuda.is_met() or requires_rocm.is_met())
requires_cdna = _Requirement("an AMD Instinct GPU", lambda: targets.target_is_cdna(None))
requires_gfx950 = _Requirement("gfx950", lambda: targets.target_is_gfx950(None))
requires_llvm = _Requirement("a CPU", lambda: True)
requires_metal = _Requirement("Metal", lambda: False)
requires_ascend = _Requirement("Ascend", lambda: False)
requires_cutedsl = _Requirement("CuTe DSL", lambda: False)


@contextmanager
def without_kernel_cache() -> Iterator[None]:
    was_enabled, disk_cache.is_enabled = disk_cache.is_enabled, False
    try:
        yield
    finally:
        disk_cache.is_enabled = was_enabled


_latencies: list[tuple[str, float]] = []


def process_func(func: Callable[..., float], name: str | None = None, /, **kwargs: Any) -> None:
    """Run a benchmark that returns its milliseconds, for `regression` to report."""
    _latencies.append((name or func.__module__, func(**kwargs)))


def regression(prefixes: Sequence[str] = ("regression_",), verbose: bool = True) -> None:
    """Call the calling module's functions whose names start so, and print the times that they record."""
    _latencies.clear()
    for name, function in list(sys._getframe(1).f_globals.items()):
        if name.startswith(tuple(prefixes)) and callable(function):
            function()
    for name, latency in _latencies:
        print(f"{name}: {latency} ms")
