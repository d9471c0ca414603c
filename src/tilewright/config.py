"""The release's number, and the switches that hold for the whole process."""

from __future__ import annotations

import ctypes
import logging
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module

from tilewright.errors import ArgumentError

logger = logging.getLogger("tilewright")


@dataclass
class Defaults:
    """Policies that a program which hosts Tilewright may replace, as `tilewright.compat` does."""

    forced_target: str | None = None
    """Replaces every kernel's own."""
    translate_target: Callable[[object], object] = lambda target: target
    target: Callable[[], str] = lambda: "cpu"
    """For a kernel that names none, and has no tensors to follow."""
    wants_torch: Callable[[], bool] = lambda: False
    """Whether arrays that have no example are PyTorch's. If so, it has been imported."""
    times_gpus: Callable[[], bool] = lambda: True
    """Whether a GPU that is named for timing is really there."""
    longest_timing_ms: float = math.inf
    longest_search_seconds: Callable[[], float] = lambda: math.inf


@dataclass
class DiskCache:
    is_enabled: bool = True


defaults, disk_cache = Defaults(), DiskCache()
IMPORTED_AT = time.time_ns()
"""The source may have changed since."""
_getenv = ctypes.pythonapi["getenv"]
_getenv.restype = ctypes.c_char_p


def target_setting() -> object:
    """What decides a target besides a kernel's own, for a cache's key. `os.environ.get` would take too long."""
    return defaults.forced_target, _getenv(b"TILEWRIGHT_TARGET")


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "").strip() not in ("", "0")


def is_watching_passes() -> bool:
    """Whether the passes must really run, and so the disk cache cannot be used."""
    return is_set("TILEWRIGHT_DUMP_IR") or is_set("TILEWRIGHT_TIME_PASSES")


@contextmanager
def timed(step: str) -> Iterator[None]:
    """Prints the CPU time of a step of compiling, if TILEWRIGHT_TIME_PASSES asks."""
    start = time.thread_time()
    yield
    if is_set("TILEWRIGHT_TIME_PASSES"):
        print(f"# {(time.thread_time() - start) * 1e3:8.2f} ms  {step}", file=sys.stderr)


def enable_cache() -> None:
    """Keep compiled kernels on disk, which is the default."""
    disk_cache.is_enabled = True


def disable_cache() -> None:
    """Neither read nor write the disk cache from now on, in this process."""
    disk_cache.is_enabled = False


def clear_cache() -> None:
    """Remove every entry from the disk cache. Kernels that are in use are not affected."""
    import_module("tilewright.runtime.cache.disk").clear()


def set_log_level(level: int | str) -> None:
    """Set the level of the `tilewright` logger. At "INFO" the autotuner reports each candidate."""
    try:
        logger.setLevel(level.upper() if isinstance(level, str) else level)
    except (TypeError, ValueError):
        raise ArgumentError(f'`level`: expected a number or a name such as "INFO", got {level!r}') from None
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())


__version__ = "0.1.0"
