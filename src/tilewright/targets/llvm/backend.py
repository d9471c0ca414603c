"""Runs LLVM: optimisation, and assembly or object code. None of its global options is touched."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

from tilewright.caching import cached_property
from tilewright.config import timed
from tilewright.forks import LLVM_LOCK
from tilewright.targets.llvm.builder import Module
from tilewright.targets.llvm.machine import Machine as Machine

with LLVM_LOCK:
    import llvmlite.binding

llvm = llvmlite.binding

Output = TypeVar("Output")


@cache
def target_machine(machine: Machine, effort: int = 2) -> Any:
    with LLVM_LOCK:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        target = llvm.Target.from_triple(machine.triple)
        return target.create_target_machine(machine.cpu, machine.features, opt=effort, reloc="pic", codemodel="small")


class Compilation:
    """A module, optimised for a machine. With `optimize` off, only its locals are put in registers.

    With `as_text` it has no object code, which some back ends cannot make.
    """

    def __init__(self, module: Module, machine: Machine, *, optimize: bool = True, as_text: bool = False) -> None:
        with LLVM_LOCK:
            self._machine = target_machine(machine, 2 if optimize else 0)
            text = f'target triple = "{machine.triple}"\ntarget datalayout = "{self._machine.target_data}"\n{module}'
            with _parsed(text) as parsed:
                parsed.verify()
                with timed("LLVM's passes"):
                    self._run_passes(parsed, optimize)
                self.text: str = str(parsed)
                if not as_text:
                    with timed("LLVM's code generation"):
                        self.object_code: bytes = self._machine.emit_object(parsed)

    def _run_passes(self, parsed: Any, optimize: bool) -> None:
        options = llvm.create_pipeline_tuning_options(speed_level=1)
        # Vectors and unrolling are chosen where the code is generated.
        options.loop_vectorization = options.slp_vectorization = False
        options.loop_unrolling = options.loop_interleaving = False
        with llvm.create_pass_builder(self._machine, options) as builder:
            passes = builder.getModulePassManager() if optimize else llvm.create_new_module_pass_manager()
            if not optimize:
                passes.add_sroa_pass()
                passes.add_simplify_cfg_pass()
            passes.run(parsed, builder)
            # llvmlite's `close` misses this method, as the class has its bases in the wrong order, and leaks 60 KB.
            llvm.NewPassManager._dispose(passes)
            passes.detach()

    @cached_property
    def assembly(self) -> str:
        return str(_emitted(self.text, self._machine.emit_assembly))


@contextmanager
def _parsed(text: str) -> Iterator[Any]:
    with llvm.create_context() as context:
        with timed("LLVM's parser"):
            parsed = llvm.parse_assembly(text, context)
        with parsed:
            yield parsed


def _emitted(text: str, emit: Callable[[Any], Output]) -> Output:
    with LLVM_LOCK, _parsed(text) as parsed, timed("LLVM's code generation"):
        return emit(parsed)


def assembly_of(text: str, machine: Machine) -> str:
    """For LLVM IR that is already optimised."""
    return str(_emitted(text, target_machine(machine, 2).emit_assembly))


def object_code_of(text: str, machine: Machine) -> bytes:
    return bytes(_emitted(text, target_machine(machine, 2).emit_object))
