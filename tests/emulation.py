"""Runs code for an instruction set that this processor lacks, with LLVM emulating its vectors."""

from dataclasses import replace
from functools import partial

from tilewright.ir.dtypes import INT64
from tilewright.targets.cpu import compiler, memory
from tilewright.targets.cpu.isa import best_instruction_set, instruction_sets
from tilewright.targets.host.abi import THREADS
from tilewright.targets.llvm.backend import Compilation


def emulate(monkeypatch, target, *, compiles_for_it=False):
    """With `compiles_for_it`, its own machine code is made too, though not run."""
    isa = instruction_sets().get(target.removeprefix("cpu:"))
    if not isa or isa.runs_here:
        return
    emulated = replace(isa, machine=best_instruction_set().machine, runs_here=True, math={}, extensions=frozenset())
    monkeypatch.setattr("tilewright.targets.cpu.isa.best_instruction_set", lambda best=best_instruction_set(): best)
    monkeypatch.setitem(instruction_sets(), isa.name, emulated)
    if isa.has_masks:
        monkeypatch.setattr(memory, "_masked_load", partial(_with_hidden_mask, memory._masked_load))

    def compile_for_both(module, machine):
        assert Compilation(module, isa.machine).object_code.startswith(b"\x7fELF")
        return Compilation(module, machine)

    if compiles_for_it:
        monkeypatch.setattr(compiler, "Compilation", compile_for_both)


def _with_hidden_mask(load, address, dtype, mask):
    """For AVX2, LLVM 22 may load all of the half of a wide vector whose mask it can see to be off."""
    is_never = mask.code.load(mask.code.address_of(THREADS), INT64) < 0
    return load(address, dtype, mask ^ is_never)
