"""Tests at run time that the CPU has the instructions that an exported kernel was compiled for.

LLVM is kept from using any feature that is not tested for here.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from tilewright.ir.dtypes import INT64, UINT32
from tilewright.targets.llvm.builder import Code, byte_array
from tilewright.targets.llvm.machine import Machine
from tilewright.targets.llvm.values import POINTER, Val

_EAX, _EBX, _ECX, _EDX = range(4)
_CPUID = {
    (1, 0, _ECX): {
        "sse3": 0, "ssse3": 9, "fma": 12, "cx16": 13, "sse4.1": 19, "sse4.2": 20, "crc32": 20, "movbe": 22,
        "popcnt": 23, "avx": 28, "f16c": 29,
    },
    (7, 0, _EBX): {
        "bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17, "avx512ifma": 21, "avx512cd": 28,
        "avx512bw": 30, "avx512vl": 31,
    },
    (7, 0, _ECX): {"avx512vbmi2": 6, "gfni": 8, "avx512vnni": 11, "avx512bitalg": 12, "avx512vpopcntdq": 14},
    (7, 0, _EDX): {"avx512fp16": 23},
    (7, 1, _EAX): {"avxvnni": 4, "avx512bf16": 5},
    (0x80000001, 0, _ECX): {"sahf": 0, "lzcnt": 5, "prfchw": 8},
}  # fmt: skip
"""By leaf, subleaf and register, the bit of each feature."""
_OSXSAVE = 27
_SAVED_STATE = {"avx": 0x06, "avx512f": 0xE6}
"""The bits of XCR0 by which the operating system says that it saves a feature's registers."""

_ANY_X86 = {"64bit", "cmov", "cx8", "fxsr", "mmx", "sse", "sse2"}
_V3 = "sse3 ssse3 sse4.1 sse4.2 crc32 cx16 popcnt sahf avx avx2 bmi bmi2 f16c fma lzcnt movbe"
_LEVELS = {"x86-64-v3": _V3, "x86-64-v4": f"{_V3} avx512f avx512bw avx512cd avx512dq avx512vl"}

_AT_HWCAP, _AT_HWCAP2 = 16, 26
_HWCAPS = {_AT_HWCAP: {"neon": 1, "lse": 8, "dotprod": 20}, _AT_HWCAP2: {"bf16": 14}}

# These are machine code, as LLVM has no intrinsic for CPUID, and llvmlite can assemble only for its own machine.
_CPUID_CODE = (
    "53 4989d0 89f8 89f1 0fa2"  # push rbx; mov r8, rdx; mov eax, edi; mov ecx, esi; cpuid
    "418900 41895804 41894808 4189500c"  # mov [r8], eax; mov [r8 + 4], ebx; mov [r8 + 8], ecx; mov [r8 + 12], edx
    "5b c3"  # pop rbx; ret
)
_XGETBV_CODE = "31c9 0f01d0 c3"  # xor ecx, ecx; xgetbv; ret


def _is_x86(machine: Machine) -> bool:
    return machine.triple.startswith("x86")


def _listed(machine: Machine) -> dict[str, bool]:
    return {flag[1:]: flag[0] == "+" for flag in machine.features.split(",") if flag}


def required(machine: Machine) -> list[str]:
    """The features to test for."""
    implied = _LEVELS.get(machine.cpu, "") if _is_x86(machine) else "neon"
    tables = _CPUID.values() if _is_x86(machine) else _HWCAPS.values()
    has = dict.fromkeys(implied.split(), True) | _listed(machine)
    return [name for table in tables for name in table if has.get(name)]


def checkable(machine: Machine) -> Machine:
    """Without the features that have no test. An Arm CPU's name implies some that are not listed, so it goes too."""
    kept = required(machine)
    if not _is_x86(machine):
        return replace(machine, cpu="generic", features=",".join(f"+{name}" for name in kept))
    flags = (f"{'+' if name in kept or name in _ANY_X86 else '-'}{name}" for name in _listed(machine))
    return replace(machine, features=",".join(sorted(flags)))


def compile_for_any_cpu(functions: Iterable[Code], machine: Machine) -> None:
    """These functions will use no more than every CPU of the machine's architecture has."""
    cpu, features = ("x86-64", "+sse2") if _is_x86(machine) else ("generic", "+neon")
    for function in functions:
        function.add_attributes(f'"target-cpu"="{cpu}"', f'"target-features"="{features}"')


def has_features(code: Code, machine: Machine) -> dict[str, Val]:
    """Whether the CPU that runs the code has each of the required ones."""
    found = _ask_x86(code) if _is_x86(machine) else _ask_linux(code)
    return {name: found[name] for name in required(machine)}


def _ask_linux(code: Code) -> dict[str, Val]:
    words = {kind: code.call("getauxval", [code.const(kind, INT64)], INT64) for kind in _HWCAPS}
    return {name: _bit(words[kind], bit) for kind, table in _HWCAPS.items() for name, bit in table.items()}


def _ask_x86(code: Code) -> dict[str, Val]:
    cpuid = _from_machine_code(Code(code.module, "cpuid", [UINT32, UINT32, POINTER], UINT32), _CPUID_CODE)
    xgetbv = _from_machine_code(Code(code.module, "xgetbv", [], UINT32), _XGETBV_CODE)
    registers = code.stack(16)

    def ask(leaf: int, subleaf: int, register: int) -> Val:
        code.call(cpuid, [code.const(leaf, UINT32), code.const(subleaf, UINT32), registers], UINT32)
        return code.load(registers.offset(4 * register), UINT32)

    found: dict[str, Val] = {}
    for (leaf, subleaf, register), table in _CPUID.items():
        # A leaf beyond the last of its range gives another leaf's answer.
        word = code.select(ask(leaf & 0x80000000, 0, _EAX) >= leaf, ask(leaf, subleaf, register), 0)
        found |= {name: _bit(word, bit) for name, bit in table.items()}
    saved = code.variable(code.const(0, UINT32))
    with code.when(_bit(ask(1, 0, _ECX), _OSXSAVE)):
        saved.set(code.call(xgetbv, [], UINT32))
    return found | {name: found[name] & (saved.get() & bits).eq(bits) for name, bits in _SAVED_STATE.items()}


def _from_machine_code(code: Code, hexadecimal: str) -> str:
    """LLVM puts a function's prologue data at its entry, and this data returns before the body is reached."""
    code.add_attributes("naked", "noinline", f"prologue {byte_array(bytes.fromhex(hexadecimal))}")
    return code.finish(0)


def _bit(word: Val, position: int) -> Val:
    return (word >> position & 1).ne(0)
