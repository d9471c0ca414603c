"""From a module to assembly: chooses each kernel's instruction order from what LLVM makes of them, and reports it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING

from tilewright.ir.report import Report
from tilewright.ir.statements import Launch
from tilewright.targets.amd.listing import KINDS, MEMORY, Instruction, main_loop, switches, usage
from tilewright.targets.amd.order import Order, steered
from tilewright.targets.gpu.program import Kernel
from tilewright.targets.llvm.backend import Compilation, assembly_of
from tilewright.targets.llvm.builder import Module

if TYPE_CHECKING:
    from tilewright.targets.amd.architectures import AmdArchitecture


NO_AGPRS = '"amdgpu-agpr-alloc"="0"'
"""An accumulator in AGPRs must be copied out for any other arithmetic, so they are used only if the VGPRs run out."""
_CANDIDATES = ("llvm", "interleaved")
"""Grouping leaves the matrix core idle while memory operations issue, so it is not worth a third compile."""
_LONG_LOOP = 700


def generate(
    module: Module, kernels: Mapping[Launch, Kernel], asked: Order, report: Report, gpu: AmdArchitecture
) -> tuple[str, str]:
    assembled = cache(lambda text: assembly_of(text, gpu.machine))
    llvm, names = Compilation(module, gpu.machine, as_text=True).text, [kernel.name for kernel in kernels.values()]

    def spills(text: str) -> int:
        return sum(usage(assembled(text), name).spilled_bytes for name in names)

    @cache
    def in_order(text: str, order: Order) -> str:
        return steered(text, dict.fromkeys(names, order))

    first = "llvm" if asked == "auto" else asked
    if spills(in_order(llvm, first)):
        llvm = min(llvm, llvm.replace(NO_AGPRS, ""), key=lambda text: spills(in_order(text, first)))

    if asked == "auto":
        contested = [x for x in kernels.values() if _may_gain(main_loop(assembled(llvm), x.name))]
        texts = {order: steered(llvm, {kernel.name: order for kernel in contested}) for order in _CANDIDATES}
        orders: dict[str, Order] = dict.fromkeys(names, "llvm")
        for kernel in contested:
            orders[kernel.name] = min(texts, key=lambda order: _cost(assembled(texts[order]), kernel, gpu))
    else:
        orders = dict.fromkeys(names, asked)
    llvm, unsteered = steered(llvm, orders), llvm
    for launch, kernel in kernels.items():
        report.measure(launch, **_figures(assembled(llvm), kernel, orders[kernel.name], gpu))
        if asked not in ("auto", "llvm") and llvm == unsteered:
            cause = "the code with MFMAs is too long to steer" if "amdgcn.mfma" in llvm else "there are no MFMAs"
            report.note(launch, "ignored", f"`instruction_order`: {cause}")
    return assembled(llvm), llvm


def _may_gain(loop: Sequence[Instruction]) -> bool:
    """Interleaving a long loop takes seconds, and does not help one that is mostly the vector ALU's work."""
    return bool(loop) and (len(loop) <= _LONG_LOOP or 2 * sum(each.kind == "valu" for each in loop) < len(loop))


def _cost(assembly: str, kernel: Kernel, gpu: AmdArchitecture) -> tuple[float, ...]:
    """The waves on one SIMD fill each other's stalls, until its matrix core is never idle."""
    loop, resources = main_loop(assembly, kernel.name), gpu.resources(assembly, [kernel])[kernel.name]
    cycles = modelled_cycles(loop, gpu.banks.line, kernel.threads // gpu.lanes)
    busy = sum(mfma_cycles(each.name) for each in loop if each.kind == "mfma")
    return resources.spilled_bytes, max(busy, cycles / max(1, 8 * resources.occupancy)), cycles, len(loop)


def _figures(assembly: str, kernel: Kernel, order: Order, gpu: AmdArchitecture) -> dict[str, object]:
    used, loop = usage(assembly, kernel.name), main_loop(assembly, kernel.name)
    figures: dict[str, object] = {"vgprs": used.registers - used.agprs, "agprs": used.agprs, "sgprs": used.sgprs}
    if not loop:
        return figures
    counts = Counter(each.kind for each in loop)
    return figures | {
        "instruction_order": order if isinstance(order, str) else [list(group) for group in order],
        "main_loop": {kind: counts[kind] for kind in KINDS if counts[kind]},
        "alu_memory_switches": switches(loop),
        "modelled_cycles": modelled_cycles(loop, gpu.banks.line, kernel.threads // gpu.lanes),
    }


# A model of the cycles that one wave takes for an iteration of its main loop, with its SIMD to itself.
#
# It is for ranking the orders of one loop, and has not been compared with a GPU. Instructions issue in order. The
# matrix core, the LDS and the vector memory path each work on one at a time, and `s_waitcnt` stalls until enough have
# ended. docs/scheduling.md lists the constants with their sources.


_ISSUE = 4
_TRANSCENDENTAL = 16
_L1_BYTES = 64
_LDS_LATENCY, _MEMORY_LATENCY = 20, 320
_QUEUE = 2
_SWITCH = 4
_SIZES = {"128": 16, "96": 12, "64": 8, "x4": 16, "x3": 12, "x2": 8}


def mfma_cycles(name: str) -> int:
    cycles = 32 if name.endswith(("_f32", "_f64", "f8f6f4")) else 16
    return 2 * cycles if "32x32" in name else cycles


def _bytes_per_lane(name: str) -> int:
    found = re.search(r"_b(128|96|64)|dword(x\d)", name)
    return (_SIZES[found[1] or found[2]] if found else 4) * (2 if re.match(r"ds_(read|write)2", name) else 1)


def modelled_cycles(loop: Sequence[Instruction], lds_bytes: int, waves: int) -> int:
    """The LDS serves `lds_bytes` a cycle. The block's `waves`, one on each SIMD at most, share it and the L1."""
    units = {"ds": ("lgkm", lds_bytes, _LDS_LATENCY), "vmem": ("vm", _L1_BYTES, _MEMORY_LATENCY)}
    served: dict[str, list[int]] = {unit: [0] * _QUEUE for unit in units}
    landed: dict[str, list[int]] = {"lgkm": [], "vm": []}
    now = matrix_free = start = 0
    previous = ""
    for _ in range(3):  # The last iteration is in the steady state.
        start = now
        for each in loop:
            if each.kind not in ("salu", "wait"):
                now += _SWITCH * ("valu" in (previous, each.kind) and (previous in MEMORY or each.kind in MEMORY))
                previous = each.kind
            if each.kind == "mfma":
                now = max(now, matrix_free)
                matrix_free = now + mfma_cycles(each.name)
            elif each.kind in MEMORY:
                counter, rate, latency = units[unit := each.kind.partition("_")[0]]
                now = max(now, served[unit][-_QUEUE])
                busy = 64 * _bytes_per_lane(each.name) * min(waves, 4) // rate
                served[unit].append(max(now, served[unit][-1]) + busy)
                landed[counter].append(served[unit][-1] + latency)
            elif each.name == "s_waitcnt":
                for counter, left in re.findall(r"(vm|lgkm)cnt\((\d+)\)", each.operands):
                    now = max([now, *landed[counter][: max(0, len(landed[counter]) - int(left))][-1:]])
            elif each.name == "s_nop":
                now += _ISSUE * int(each.operands, 0)
            now += _TRANSCENDENTAL if re.match(r"v_(exp|log|rcp|rsq|sqrt|sin|cos)_", each.name) else _ISSUE
    return now - start
