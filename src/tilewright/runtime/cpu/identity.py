"""What this CPU can run. Asking LLVM means loading it, so the answer is kept in the disk cache."""

from __future__ import annotations

from tilewright.errors import DeviceError
from tilewright.forks import delaying_forks
from tilewright.runtime.cache import fingerprint
from tilewright.runtime.cache.artifacts import cached
from tilewright.targets.host.abi import Cpu


def this_cpu() -> Cpu:
    return cached(_ask_llvm, ["processor", fingerprint.cpu()])


def _ask_llvm() -> Cpu:
    with delaying_forks():
        from tilewright.targets.cpu import dots, isa

    usable = tuple(name for name, found in isa.instruction_sets().items() if found.runs_here)
    try:
        best = isa.best_instruction_set()
    except DeviceError:
        return Cpu(isa.host_machine(), usable, None)
    return Cpu(isa.host_machine(), usable, best.name, dots.native_dtypes(best))
