"""How many threads a launch may use, and whose they are.

PyTorch's OpenMP threads spin for a while after each of its operators, and would take half the CPU from a second
pool. So where PyTorch is in use, launches run on that OpenMP runtime. A forked child always uses our own
pool, because GNU OpenMP hangs there.
"""

from __future__ import annotations

import ctypes
import math
import os
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from tilewright.errors import DeviceError
from tilewright.targets.host.abi import DEADLOCK_SECONDS, MAX_THREADS, Helper, Pool

_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, in the flags of Linux's /proc/self/stat.


def thread_count() -> int:
    return _chosen_count() or min(usable_cores(), _quota() or MAX_THREADS, MAX_THREADS)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _chosen_count() -> int | None:
    setting = os.environ.get("TILEWRIGHT_NUM_THREADS", "").strip()
    if not setting:
        return None
    if not setting.isdecimal() or not 1 <= int(setting) <= MAX_THREADS:
        raise DeviceError(f"TILEWRIGHT_NUM_THREADS must be a number from 1 to {MAX_THREADS}, not {setting!r}")
    return int(setting)


def deadlock_seconds() -> float:
    """Another thread or process may yet end a wait that no block can, so only time tells a deadlock."""
    setting = os.environ.get("TILEWRIGHT_DEADLOCK_SECONDS", "").strip()
    with suppress(ValueError):
        if (seconds := float(setting or DEADLOCK_SECONDS)) > 0:
            return seconds
    raise DeviceError(f"TILEWRIGHT_DEADLOCK_SECONDS must be a positive number or inf, not {setting!r}")


class ThreadPool:
    """Helpers start when they are first needed and never end, so their memory is not Python's to free."""

    def __init__(self) -> None:
        self.state = Pool.from_address(allocate_forever(ctypes.sizeof(Pool)))
        self.patience = ctypes.c_int64.from_address(allocate_forever(8))
        self.patience.value = int(min(deadlock_seconds() * 1e6, 2**62))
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


# A container's share of the CPUs, as Linux's control groups limit it, in either of their versions.


def cpu_quota(process: Path = Path("/proc/self")) -> int | None:
    """In whole CPUs, rounded up. Each group above the process's own limits it too."""
    shares = []
    for group in _groups(process):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # No limit is written "max" in version 2, and -1 in version 1.
                quota, period = (int(word) for name in files for word in (group / name).read_text().split())
                if quota > 0 and period > 0:
                    shares.append(math.ceil(quota / period))
    return min(shares, default=None)


def _groups(process: Path) -> Iterator[Path]:
    try:
        memberships, mounts = (
            (process / name).read_text(errors="surrogateescape").splitlines() for name in ("cgroup", "mountinfo")
        )
    except OSError:
        return
    paths = {}
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = Path(path)
    for mount in mounts:
        place, _, system = (part.split(" ") for part in mount.partition(" - "))
        if system[0] in paths and (system[0] == "cgroup2" or "cpu" in system[-1].split(",")):
            # A container may be shown only its own part of the tree.
            root, mounted_at, own = place[3], Path(place[4]), paths[system[0]]
            inner = own.relative_to(root) if own.is_relative_to(root) and ".." not in own.parts else Path()
            yield from (mounted_at / level for level in (inner, *inner.parents))


_quota = cache(cpu_quota)
