"""From a module to assembly: chooses each kernel's instruction order from what LLVM makes of them, and reports it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

from tilewright.ir.statements import Launch
from tilewright.passes.report import Report
from tilewright.targets.amd.issue_model import mfma_cycles, modelled_cycles
from tilewright.targets.amd.listing import KINDS, main_loop, switches, usage
from tilewright.targets.amd.order import Order, steered
from tilewright.targets.gpu.program import Kernel
from tilewright.targets.llvm.backend import Compilation, assembly_of

if TYPE_CHECKING:
    from tilewright.targets.amd.architectures import AmdArchitecture

NO_AGPRS = '"amdgpu-agpr-alloc"="0"'
"""An accumulator in AGPRs must be copied out for any other arithmetic, so they are used only if the VGPRs run out."""
_CANDIDATES = ("llvm", "interleaved")
"""Grouping leaves the matrix core idle while memory operations issue, so it is not worth a third compile."""


def generate(
    module: Any, kernels: Mapping[Launch, Kernel], asked: Order, report: Report, gpu: AmdArchitecture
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

    def best(kernel: Kernel) -> Order:
        if not main_loop(assembled(llvm), kernel.name):
            return "llvm"
        return min(_CANDIDATES, key=lambda order: _cost(assembled(in_order(llvm, order)), kernel, gpu))

    orders = {kernel.name: best(kernel) if asked == "auto" else asked for kernel in kernels.values()}
    llvm, unsteered = steered(llvm, orders), llvm
    for launch, kernel in kernels.items():
        report.measure(launch, **_figures(assembled(llvm), kernel, orders[kernel.name], gpu))
        if asked not in ("auto", "llvm") and llvm == unsteered:
            cause = "the code with MFMAs is too long to steer" if "amdgcn.mfma" in llvm else "there are no MFMAs"
            report.note(launch, "ignored", f"`instruction_order`: {cause}")
    return assembled(llvm), llvm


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
