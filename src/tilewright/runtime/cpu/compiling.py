"""Compiles the object files that run a kernel on the CPU. Running stored code does not import this."""

from __future__ import annotations

from tilewright.ir.schedule import Schedule
from tilewright.passes.merge_aliases import is_serial, specialize
from tilewright.targets.cpu.compiler import CompiledVariant
from tilewright.targets.cpu.isa import InstructionSet
from tilewright.targets.host.abi import ObjectCode, for_printing
from tilewright.targets.host.cpython import CPython, define_print
from tilewright.targets.host.guards import Aliases
from tilewright.targets.host.launcher import launcher_module
from tilewright.targets.host.scheduler import define_scheduler
from tilewright.targets.host.signature import Signature
from tilewright.targets.host.unpack import define_unpacking
from tilewright.targets.llvm.backend import Compilation
from tilewright.targets.llvm.builder import Module


def variant_code(variant: CompiledVariant, isa: InstructionSet) -> ObjectCode:
    code = variant.compile()
    assertions = tuple((stmt.message, stmt.location) for stmt in variant.assertions)
    prints = tuple(map(for_printing, variant.prints))
    return ObjectCode(isa.machine, code.object_code, code.text, assertions, prints, is_serial(variant.lowered.body))


def launcher_code(signature: Signature, isa: InstructionSet) -> ObjectCode:
    return ObjectCode(isa.machine, Compilation(launcher_module(signature), isa.machine, optimize=False).object_code)


def support_code(isa: InstructionSet) -> ObjectCode:
    module = Module()
    define_scheduler(module, CPython(), has_huge_pages="linux" in isa.machine.triple)
    define_print(module)
    define_unpacking(module)
    return ObjectCode(isa.machine, Compilation(module, isa.machine, optimize=False).object_code)


def lower(
    signature: Signature, isa: InstructionSet, schedule: Schedule, *, overlapping: bool, aliases: Aliases = ()
) -> CompiledVariant:
    return CompiledVariant(specialize(signature.function, overlapping=overlapping, aliases=aliases), isa, schedule)
