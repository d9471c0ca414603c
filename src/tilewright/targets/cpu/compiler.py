"""From tile IR to object code for one instruction set."""

from __future__ import annotations

from tilewright.ir.statements import Function
from tilewright.passes.manager import run_passes
from tilewright.passes.report import Report
from tilewright.schedule import Schedule
from tilewright.targets.cpu.isa import InstructionSet
from tilewright.targets.cpu.module import KernelModule
from tilewright.targets.cpu.pipeline import passes
from tilewright.targets.llvm.backend import Compilation


class CompiledVariant:
    def __init__(self, function: Function, isa: InstructionSet, schedule: Schedule) -> None:
        self.report = Report(function.name, f"cpu:{isa.name}")
        self.lowered = function = run_passes(function, passes(isa, schedule, self.report))
        emitted = KernelModule(function, isa, self.report)
        self.assertions, self.prints = emitted.assertions, emitted.prints
        self._module, self._machine = emitted.module, isa.machine

    def compile(self) -> Compilation:
        return Compilation(self._module, self._machine)
