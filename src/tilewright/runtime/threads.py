"""How many threads a launch may use, and whose they are.

PyTorch's OpenMP threads spin for a while after each of its operators, and would take half the processor from a second
pool. So where PyTorch is in use, launches run on that OpenMP runtime. A forked child always uses our own
pool, because GNU OpenMP hangs there.
"""

from __future__ import annotations

import ctypes
import os
from contextlib import suppress
from pathlib import Path

from tilewright.errors import DeviceError
from tilewright.runtime.scheduler import Helper, Pool

_MAX_THREADS = 4096
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, in the flags of Linux's /proc/self/stat.


def thread_count() -> int:
    setting = os.environ.get("TILEWRIGHT_NUM_THREADS", "").strip()
    if not setting:
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if not setting.isdecimal() or not 1 <= int(setting) <= _MAX_THREADS:
        raise DeviceError(f"TILEWRIGHT_NUM_THREADS must be a number from 1 to {_MAX_THREADS}, not {setting!r}")
    return int(setting)


class ThreadPool:
    """Helpers start when they are first needed and never end, so their memory is not Python's to free."""

    def __init__(self) -> None:
        self.state = Pool.from_address(allocate_forever(ctypes.sizeof(Pool)))
        self.state.threads = thread_count()
        self._is_forked = False
        self._reset()
        os.register_at_fork(after_in_child=self._after_fork)

    def _reset(self) -> None:
        self.state.helpers = allocate_forever(ctypes.sizeof(Helper) * self.state.threads)
        self.state.busy, self.state.openmp = 0, None

    def _after_fork(self) -> None:
        self._is_forked = True
        self._reset()

    def adopt_openmp(self, library: str) -> None:
        """Use the OpenMP runtime that a loaded library links to, if it has one."""
        if not self._is_forked and not _was_forked_before_import():
            with suppress(AttributeError, OSError):
                self.state.openmp = ctypes.cast(ctypes.CDLL(library).GOMP_parallel, ctypes.c_void_p).value


def allocate_forever(size: int) -> int:
    """Zeroed memory that outlives the interpreter."""
    calloc = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(("calloc", ctypes.pythonapi))
    return int(calloc(1, size))


def _was_forked_before_import() -> bool:
    try:
        return bool(int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6]) & _FORKED_WITHOUT_EXEC)
    except OSError:
        return False
