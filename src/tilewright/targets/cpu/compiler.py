"""From canonical tile IR to object code for one instruction set."""

from __future__ import annotations

from tilewright.ir.statements import Function
from tilewright.passes.report import Report
from tilewright.targets.cpu.isa import InstructionSet
from tilewright.targets.cpu.module import KernelModule
from tilewright.targets.cpu.pipeline import passes
from tilewright.targets.llvm.backend import Compilation


class CompiledVariant:
    def __init__(self, function: Function, isa: InstructionSet) -> None:
        self.report = Report(function.name, f"cpu:{isa.name}")
        for rewrite in passes(isa, self.report):
            function = rewrite(function)
        self.lowered = function
        emitted = KernelModule(function, isa, self.report)
        self.assertions, self.prints = emitted.assertions, emitted.prints
        self.code = Compilation(emitted.module, isa.machine)
