"""Reads LLVM's final assembly: what a kernel uses, and the instructions of its main loop."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

_KINDS = {
    "mfma": r"v_mfma",
    "valu": r"v_",
    "ds_write": r"ds_write",
    "ds_read": r"ds_",
    "vmem_read": r"(buffer|global|flat|scratch)_load",
    "vmem_write": r"(buffer|global|flat|scratch)_",
    "wait": r"s_(waitcnt|nop|barrier)",
    "salu": r"s_",
}
_KIND = re.compile("|".join(f"(?P<{kind}>{start})" for kind, start in _KINDS.items()))
KINDS = tuple(_KINDS)
MEMORY = ("ds_read", "ds_write", "vmem_read", "vmem_write")


@dataclass(frozen=True)
class Instruction:
    kind: str
    name: str
    operands: str


@dataclass(frozen=True)
class Usage:
    """The registers and scratch memory that each lane uses. `registers` are the VGPRs and the AGPRs together."""

    registers: int
    agprs: int
    sgprs: int
    spilled_bytes: int


def usage(assembly: str, kernel: str) -> Usage:
    """Everything in scratch memory counts as spilled, arrays with a varying index too."""
    entries = assembly.partition("amdhsa.kernels:")[2].split("\n  - ")
    entry = next(entry for entry in entries if re.search(rf"\.symbol: +'?{re.escape(kernel)}\.kd", entry))
    found = dict(re.findall(r"\.(\w+): +(\d+)", entry))
    return Usage(*(int(found[key]) for key in ("vgpr_count", "agpr_count", "sgpr_count", "private_segment_fixed_size")))


def main_loop(assembly: str, kernel: str) -> list[Instruction]:
    """The innermost loop that has the most MFMAs. Empty if no loop has any."""
    text = assembly.partition(f"\n{kernel}:")[2].partition(".Lfunc_end")[0]
    instructions: list[Instruction] = []
    labels: dict[str, int] = {}
    ends: dict[int, int] = {}
    for label, name, operands in re.findall(r"^(\.L\w+):|^\s+([a-z]\w+) *([^;\n]*)", text, re.MULTILINE):
        if label:
            labels[label] = len(instructions)
        elif kind := _KIND.match(name):
            instructions.append(Instruction(str(kind.lastgroup), name, operands.strip()))
            if "branch" in name and operands.strip() in labels:
                ends[labels[operands.strip()]] = len(instructions)
    mfma_counts = list(itertools.accumulate((each.kind == "mfma" for each in instructions), initial=0))
    loops = {(start, end): count for start, end in ends.items() if (count := mfma_counts[end] - mfma_counts[start])}
    inner = [loop for loop in loops if not any(o != loop and loop[0] <= o[0] and o[1] <= loop[1] for o in loops)]
    return instructions[slice(*max(inner, key=loops.__getitem__, default=(0, 0)))]


def switches(loop: Sequence[Instruction]) -> int:
    """The places where a vector ALU and a memory instruction follow each other, with only scalar ones between."""
    kinds = [each.kind for each in loop if each.kind not in ("salu", "wait")]
    pairs = zip(kinds, kinds[1:] + kinds[:1], strict=True)
    return sum("valu" in pair and not set(pair).isdisjoint(MEMORY) for pair in pairs)
