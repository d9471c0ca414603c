"""How many threads a launch may use, and whose they are.

PyTorch's OpenMP threads spin for a while after each of its operators, and would take half the processor from a second
pool. So where PyTorch is in use, launches run on that OpenMP runtime. A forked child always uses our own
pool, because GNU OpenMP hangs there.
"""

from __future__ import annotations

import ctypes
import os
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path

from tilewright.errors import DeviceError
from tilewright.runtime.native import Helper, Pool
from tilewright.runtime.quotas import cpu_quota

_MAX_THREADS = 4096
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, in the flags of Linux's /proc/self/stat.


def thread_count() -> int:
    return _chosen_count() or min(usable_cores(), _quota() or _MAX_THREADS, _MAX_THREADS)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


_quota = cache(cpu_quota)


def _chosen_count() -> int | None:
    setting = os.environ.get("TILEWRIGHT_NUM_THREADS", "").strip()
    if not setting:
        return None
    if not setting.isdecimal() or not 1 <= int(setting) <= _MAX_THREADS:
        raise DeviceError(f"TILEWRIGHT_NUM_THREADS must be a number from 1 to {_MAX_THREADS}, not {setting!r}")
    return int(setting)


class ThreadPool:
    """Helpers start when they are first needed and never end, so their memory is not Python's to free."""

    def __init__(self) -> None:
        self.state = Pool.from_address(allocate_forever(ctypes.sizeof(Pool)))
        self._is_forked = self._needs_count = False
        self.state.main_thread = threading.main_thread().ident
        self._count()

    def _count(self) -> None:
        threads = thread_count()
        self.state.helpers = allocate_forever(ctypes.sizeof(Helper) * threads)
        self.state.is_fixed, self.state.threads = _chosen_count() is not None, threads

    def after_fork(self) -> None:
        """The helpers are gone. A worker process often sets its affinity next, so `refresh` does the counting."""
        self._is_forked = self._needs_count = True
        self.state.threads, self.state.busy, self.state.openmp = 1, 0, None
        self.state.main_thread = threading.get_ident()

    def refresh(self) -> None:
        if self._needs_count:
            self._count()
            self._needs_count = False

    def adopt_openmp(self, library: str) -> None:
        """Use the OpenMP runtime that a loaded library links to, if it has one."""
        if not self._is_forked and not _was_forked_before_import():
            with suppress(AttributeError, OSError):
                found = ctypes.CDLL(library)
                self.state.openmp_threads = ctypes.cast(found.omp_get_max_threads, ctypes.c_void_p).value
                self.state.openmp = ctypes.cast(found.GOMP_parallel, ctypes.c_void_p).value


def allocate_forever(size: int) -> int:
    """Zeroed memory that outlives the interpreter."""
    calloc = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(("calloc", ctypes.pythonapi))
    return int(calloc(1, size))


def _was_forked_before_import() -> bool:
    try:
        return bool(int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6]) & _FORKED_WITHOUT_EXEC)
    except OSError:
        return False
