"""Times a CPU kernel's own code, without its launcher's checks and allocations."""

from __future__ import annotations

import ctypes
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tilewright.ir.dtypes import INT32, INT64
from tilewright.runtime.cpu.linker import link
from tilewright.targets.cpu.isa import host_machine
from tilewright.targets.host.abi import Variants
from tilewright.targets.llvm.backend import Compilation
from tilewright.targets.llvm.builder import Code, new_module
from tilewright.targets.llvm.values import POINTER, Val

_NAMES = ("fast", "conservative")


class EntryClock:
    """Puts a function in front of each variant that reads the clock before and after. It must outlive the launcher."""

    def __init__(self, entries: Any) -> None:
        self._entries, self._real, self._nanoseconds = entries, Variants(), ctypes.c_int64()
        self._lock = threading.Lock()
        module = new_module()
        for name in _NAMES:
            code = Code(module, f"timed_{name}", [POINTER], INT64, exported=True)
            entry = code.load(code.address_of("real").offset(getattr(Variants, name).offset), POINTER)
            start, status = _now(code), code.call(entry, code.args, INT64)
            code.store(_now(code) - start, code.address_of("nanoseconds"))
            code.finish(status)
        imports = {"real": ctypes.addressof(self._real), "nanoseconds": ctypes.addressof(self._nanoseconds)}
        binary = Compilation(module, host_machine()).object_code
        self._library = link(binary, imports, [f"timed_{name}" for name in _NAMES])

    @contextmanager
    def running(self) -> Iterator[Callable[[], float]]:
        """Gives a function that reads the latest call's milliseconds. Its variant must have run before."""
        with self._lock:
            loaded = [name for name in _NAMES if getattr(self._entries, name)]
            try:
                for name in loaded:
                    setattr(self._real, name, getattr(self._entries, name))
                    setattr(self._entries, name, self._library[f"timed_{name}"])
                yield lambda: self._nanoseconds.value / 1e6
            finally:
                for name in loaded:
                    setattr(self._entries, name, getattr(self._real, name) or getattr(self._entries, name))


def _now(code: Code) -> Val:
    timespec = code.stack(16)
    code.call("clock_gettime", [code.const(time.CLOCK_MONOTONIC, INT32), timespec], INT32)
    return code.load(timespec, INT64) * 1_000_000_000 + code.load(timespec.offset(8), INT64)
