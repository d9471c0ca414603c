"""The release's number, and the switches that hold for the whole process."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module

from tilewright.errors import ArgumentError

logger = logging.getLogger("tilewright")


@dataclass
class Compatibility:
    """What `tw.compat.install` asks of the layers below it."""

    is_installed: bool = False
    """The program was written for TileLang on a GPU: it expects PyTorch tensors, and times things at a GPU's scale."""
    target: str | None = None
    """Replaces every kernel's own."""
    redirects_gpu_target: Callable[[], bool] = lambda: False
    """Asked each time that a kernel names a GPU as its target."""
    default_target: Callable[[], str] = lambda: "cpu"
    """For a kernel that names none, and has no tensors to follow."""

    @property
    def is_on_cpu(self) -> bool:
        """Whether the CPU is standing in for the program's GPU."""
        return self.is_installed and self.default_target() == "cpu"


@dataclass
class DiskCache:
    is_enabled: bool = True


compatibility, disk_cache = Compatibility(), DiskCache()
IMPORTED_AT = time.time_ns()
"""The source may have changed since."""
_ENVIRONMENT, _TARGET_KEY = vars(os.environ)["_data"], os.environ.encodekey("TILEWRIGHT_TARGET")


def target_setting() -> object:
    """TILEWRIGHT_TARGET in some form, for a cache's key. `os.environ.get` would take longer than a kernel's call."""
    return _ENVIRONMENT.get(_TARGET_KEY)


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "").strip() not in ("", "0")


def is_watching_passes() -> bool:
    """Whether the passes must really run, and so the disk cache cannot be used."""
    return is_set("TILEWRIGHT_DUMP_IR") or is_set("TILEWRIGHT_TIME_PASSES")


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
