"""What tells one compiler from another, and one CPU from another, without loading LLVM."""

from __future__ import annotations

import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite
import numpy as np

from tilewright.config import IMPORTED_AT, __version__
from tilewright.forks import delaying_forks

_ROOT = str(Path(__file__).parents[2])
_BACK_END = ("ir", "analysis", "passes", "targets", "runtime")
"""The other packages end in the traced IR, which is itself part of a key, or have no say in the code."""

_DESCRIBING = {"vendor_id", "cpu family", "model", "model name", "stepping", "flags", "Features"}
_DESCRIBING |= {"CPU implementer", "CPU variant", "CPU part"}


@cache
def compiler() -> str | None:
    """A digest of the compiler's source and its libraries' versions. None if the source is not what is running."""
    versions = [__version__, llvmlite.__version__, np.__version__, sys.version, sys.abiflags]
    digest = hashlib.sha256(repr(versions).encode())
    try:
        for source in sorted(entry.path for entry in _sources(_ROOT)):
            with open(source, "rb", buffering=0) as file:
                digest.update(b"\0".join([os.fsencode(source.removeprefix(_ROOT)), file.readall(), b""]))
    except OSError:
        return None
    return None if was_edited() else digest.hexdigest()


def was_edited() -> bool:
    """After an edit, a process runs some of the old source and, where it imports late, some of the new."""
    try:
        return any(entry.stat().st_ctime_ns >= IMPORTED_AT for entry in _sources(_ROOT))
    except OSError:
        return True


def _sources(folder: str) -> Iterator[os.DirEntry[str]]:
    for entry in list(os.scandir(folder)):
        if entry.name.endswith(".py"):
            yield entry
        elif entry.name in _BACK_END if folder == _ROOT else entry.name != "__pycache__" and entry.is_dir():
            yield from _sources(entry.path)


@cache
def cpu() -> list[str]:
    """All that the CPU's code is tuned for: the model, its features and its caches."""
    found = []
    with suppress(OSError), open("/proc/cpuinfo") as listing:
        while line := listing.readline().strip():  # Only the first core's: the kernel is slow to describe each.
            if line.partition(":")[0].strip() in _DESCRIBING:
                found.append(line)
    for figure in ("index0/ways_of_associativity", "index3/size"):
        with suppress(OSError):
            found.append(Path("/sys/devices/system/cpu/cpu0/cache", figure).read_text())
    if not any(line.startswith(("flags", "Features")) for line in found):
        with delaying_forks():
            from tilewright.targets.cpu.isa import host_machine

        found.append(repr(host_machine()))
    return found
