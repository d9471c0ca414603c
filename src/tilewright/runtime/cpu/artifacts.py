"""Compiles the object files that run a kernel on the CPU. A kernel that is saved or cached never imports this."""

from __future__ import annotations

from dataclasses import replace

from tilewright.ir.schedule import Schedule
from tilewright.ir.traversal import rewrite_launches
from tilewright.passes.portable import fast_variant
from tilewright.targets.cpu.compiler import CompiledVariant
from tilewright.targets.cpu.isa import InstructionSet
from tilewright.targets.host.abi import ObjectCode, for_printing
from tilewright.targets.host.launcher import launcher_module
from tilewright.targets.host.scheduler import define_scheduler
from tilewright.targets.host.signature import Signature
from tilewright.targets.host.unpack import define_unpacking
from tilewright.targets.llvm.backend import Compilation
from tilewright.targets.llvm.builder import new_module


def lower(name: str, signature: Signature, isa: InstructionSet, schedule: Schedule) -> CompiledVariant:
    if name == "fast":
        return CompiledVariant(fast_variant(signature.function), isa, schedule)
    in_order = rewrite_launches(signature.function, lambda launch: replace(launch, in_order=True))
    return CompiledVariant(in_order, isa, schedule)


def variant_code(variant: CompiledVariant, isa: InstructionSet) -> ObjectCode:
    code = variant.compile()
    assertions = tuple((stmt.message, stmt.location) for stmt in variant.assertions)
    return ObjectCode(isa.machine, code.object_code, code.text, assertions, tuple(map(for_printing, variant.prints)))


def launcher_code(signature: Signature, isa: InstructionSet) -> ObjectCode:
    return ObjectCode(isa.machine, Compilation(launcher_module(signature), isa.machine, optimize=False).object_code)


def support_code(isa: InstructionSet) -> ObjectCode:
    module = new_module()
    define_scheduler(module, has_huge_pages="linux" in isa.machine.triple)
    define_unpacking(module)
    return ObjectCode(isa.machine, Compilation(module, isa.machine, optimize=False).object_code)
