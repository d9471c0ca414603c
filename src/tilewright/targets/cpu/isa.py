"""The instruction sets, and which of them this CPU has."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from tilewright.errors import DeviceError
from tilewright.forks import LLVM_LOCK
from tilewright.ir.dtypes import DType
from tilewright.targets.llvm.backend import llvm
from tilewright.targets.llvm.machine import Machine
from tilewright.targets.llvm.math import Specializations, avx512


@dataclass(frozen=True)
class InstructionSet:
    name: str
    vector_bytes: int
    registers: int
    has_masks: bool
    """Whether masked loads and stores run at full speed."""
    multiplies_by_lane: bool
    """Whether a multiply-add can take one lane of a vector, so that no broadcast is needed."""
    cache_ways: int
    """The associativity of the first-level cache: this CPU's if it says, or else a typical one's."""
    machine: Machine
    needs: tuple[str, ...]
    runs_here: bool = False
    last_cache_bytes: int = 32 << 20
    """What a program can expect to keep in the last-level cache: all of a small one, or its share of a large one."""
    extensions: frozenset[str] = frozenset()
    """The dot-product instructions that this CPU has for these vectors."""
    math: Specializations = field(default_factory=dict, compare=False, repr=False)
    """Functions written in instructions of its own, which LLVM cannot emulate on another machine."""

    @property
    def lanes(self) -> int:
        """How many iterations of a `Parallel` run at once."""
        return self.vector_bytes // 4

    def lanes_of(self, dtype: DType) -> int:
        return self.vector_bytes // dtype.bytes


_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")

_EXTENSIONS = {
    "avx512": {"avx512bf16": "avx512bf16", "vnni": "avx512vnni", "pmaddwd": "avx512bw"},
    "avx2": {"vnni": "avxvnni", "pmaddwd": "avx2"},
    "neon": {"bfdot": "bf16", "sdot": "dotprod"},
}
_ARM_FEATURES = {"asimddp": "dotprod", "bf16": "bf16"}  # As Linux names them, and as LLVM does.

_BEST_FIRST = (
    InstructionSet("avx512", 64, 32, True, False, 12, Machine(_X86, "x86-64-v4", ""), _AVX512, math=avx512.FUNCTIONS),
    InstructionSet("avx2", 32, 16, False, False, 8, Machine(_X86, "x86-64-v3", ""), _AVX2),
    InstructionSet("neon", 16, 32, False, True, 4, Machine(_ARM, "generic", "+neon"), ()),
)


@cache
def host_machine() -> Machine:
    with LLVM_LOCK:
        triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
        try:
            features = llvm.get_host_cpu_features()
        except RuntimeError:  # LLVM cannot ask on every system; the CPU's name then implies them.
            features = {}
    if triple.startswith("aarch64"):  # LLVM does not ask for these.
        with suppress(OSError):
            listed = Path("/proc/cpuinfo").read_text().split()
            features = {**features, **{name: True for word, name in _ARM_FEATURES.items() if word in listed}}
    flags = ",".join(f"{'+' if present else '-'}{name}" for name, present in sorted(features.items()))
    return Machine(triple, cpu, flags)


def _host_cache(level: int, figure: str) -> int | None:
    """Linux lists the first level's data cache as number 0, and the second and third levels as 2 and 3."""
    try:
        text = Path(f"/sys/devices/system/cpu/cpu0/cache/index{level if level > 1 else 0}/{figure}").read_text().strip()
        return int(text.removesuffix("K")) << 10 * text.endswith("K")
    except (OSError, ValueError):
        return None


@cache
def instruction_sets() -> dict[str, InstructionSet]:
    """By name, best first. One that this CPU has is tuned for it."""
    host = host_machine()
    architecture, flags = host.triple.partition("-")[0].replace("arm64", "aarch64"), host.features.split(",")
    found = {}
    for isa in _BEST_FIRST:
        if isa.machine.triple.startswith(architecture) and all(f"+{name}" in flags for name in isa.needs):
            # LLVM 22 can loop for ever while it lowers a shuffle of bytes to VBMI, which nothing here needs.
            disabled = {"avx2": ",-avx512f", "avx512": ",-avx512vbmi"}.get(isa.name, "")
            isa = replace(isa, machine=replace(host, features=host.features + disabled), runs_here=True)
            last = min(_host_cache(3, "size") or isa.last_cache_bytes, isa.last_cache_bytes)
            ways = _host_cache(1, "ways_of_associativity") or isa.cache_ways
            isa = replace(isa, cache_ways=ways, last_cache_bytes=last)
            present = (name for name, flag in _EXTENSIONS.get(isa.name, {}).items() if f"+{flag}" in flags)
            isa = replace(isa, extensions=frozenset(present))
        found[isa.name] = isa
    return found


def portable_instruction_set(name: str) -> InstructionSet:
    """For code that runs on every CPU that has it."""
    (isa,) = (isa for isa in _BEST_FIRST if isa.name == name)
    features = [*filter(None, [isa.machine.features]), *(f"+{feature}" for feature in isa.needs)]
    return replace(isa, machine=replace(isa.machine, features=",".join(features)))


def best_instruction_set() -> InstructionSet:
    for isa in instruction_sets().values():
        if isa.runs_here:
            return isa
    raise DeviceError("this CPU has neither AVX2 with FMA nor NEON", 'Use target="interpret".')
