"""Times a CPU kernel's own code, without its launcher's checks and allocations."""

from __future__ import annotations

import ctypes
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tilewright.ir.dtypes import INT32, INT64
from tilewright.runtime.cpu.linker import link
from tilewright.targets.cpu.isa import host_machine
from tilewright.targets.llvm.backend import Compilation
from tilewright.targets.llvm.builder import Code, Module
from tilewright.targets.llvm.values import POINTER, Val


class EntryClock:
    """Puts a function in front of each variant that reads the clock before and after. It must outlive the launcher."""

    def __init__(self, variants: Any, overlapping: Sequence[Any]) -> None:
        self._variants, self._overlapping = variants, overlapping
        self._nanoseconds, self._lock = ctypes.c_int64(), threading.Lock()
        self._libraries: dict[int, Any] = {}
        code = Code(Module(), "timed", [POINTER], INT64, exported=True)
        start, status = _now(code), code.call("real", code.args, INT64)
        code.store(_now(code) - start, code.address_of("nanoseconds"))
        code.finish(status)
        self._binary = Compilation(code.module, host_machine()).object_code

    def _timed(self, entry: int) -> int:
        if entry not in self._libraries:
            imports = {"real": entry, "nanoseconds": ctypes.addressof(self._nanoseconds)}
            self._libraries[entry] = link(self._binary, imports, ["timed"])
        return int(self._libraries[entry]["timed"])

    @contextmanager
    def running(self) -> Iterator[Callable[[], float]]:
        """Gives a function that reads the latest call's milliseconds. Its variant must have run before."""
        slots = [(self._variants, "fast"), (self._variants, "conservative"), *((x, "entry") for x in self._overlapping)]
        with self._lock:
            loaded = [(owner, name, entry) for owner, name in slots if (entry := getattr(owner, name))]
            try:
                for owner, name, entry in loaded:
                    setattr(owner, name, self._timed(entry))
                yield lambda: self._nanoseconds.value / 1e6
            finally:
                for owner, name, entry in loaded:
                    setattr(owner, name, entry)


def _now(code: Code) -> Val:
    timespec = code.stack(16)
    code.call("clock_gettime", [code.const(time.CLOCK_MONOTONIC, INT32), timespec], INT32)
    return code.load(timespec, INT64) * 1_000_000_000 + code.load(timespec.offset(8), INT64)
