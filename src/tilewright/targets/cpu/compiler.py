"""From tile IR to object code for one instruction set: the CPU's passes, in order, and then LLVM."""

from __future__ import annotations

from functools import partial

from tilewright.analysis.simplify import simplify_function
from tilewright.config import timed
from tilewright.ir.expressions import static_value
from tilewright.ir.report import Report
from tilewright.ir.schedule import Schedule
from tilewright.ir.statements import Function, Stmt
from tilewright.passes.canonicalize import remove_dead_code
from tilewright.passes.carry_counters import carry_counters
from tilewright.passes.flatten import flatten_loops, is_linear
from tilewright.passes.fold_clears import fold_clears
from tilewright.passes.manager import Pass, on_launches, run_passes
from tilewright.passes.portable import drop_schedule_barriers, opening_passes, unless_explicit
from tilewright.passes.read_in_place import read_in_place
from tilewright.passes.separate_operands import separate_operands
from tilewright.passes.separate_roles import separate_roles
from tilewright.targets.cpu import remarks
from tilewright.targets.cpu.expand_tiles import expand_tiles
from tilewright.targets.cpu.fuse_loops import fuse_loops
from tilewright.targets.cpu.isa import InstructionSet
from tilewright.targets.cpu.jam_loops import jam_loops
from tilewright.targets.cpu.keep_tiles import Budget, keep_tiles
from tilewright.targets.cpu.layout import tile_bytes
from tilewright.targets.cpu.lower_threads import lower_threads
from tilewright.targets.cpu.merge_steps import merge_steps
from tilewright.targets.cpu.module import KernelModule
from tilewright.targets.cpu.pack_operands import pack_operands
from tilewright.targets.cpu.parallelize import parallelize_loops
from tilewright.targets.cpu.pauses import insert_pauses
from tilewright.targets.cpu.prefetch import indirect_copies, overlap_reads, prefetch_ahead
from tilewright.targets.cpu.privatize import privatize_atomics
from tilewright.targets.cpu.roles import finish_asynchronous_work, lower_barriers
from tilewright.targets.cpu.split_edges import split_edges
from tilewright.targets.cpu.stage_transposes import stage_transposes
from tilewright.targets.cpu.trim_gemms import trim_gemms
from tilewright.targets.cpu.unroll import unroll_short_loops
from tilewright.targets.cpu.write_in_place import write_in_place
from tilewright.targets.cpu.zero_tiles import zero_tiles
from tilewright.targets.llvm.backend import Compilation


class CompiledVariant:
    def __init__(self, function: Function, isa: InstructionSet, schedule: Schedule) -> None:
        self.report = Report(function.name, f"cpu:{isa.name}")
        self.lowered = function = run_passes(function, passes(isa, schedule, self.report))
        with timed("emitting LLVM IR"):
            emitted = KernelModule(function, isa, self.report)
        self.assertions, self.prints = emitted.assertions, emitted.prints
        self._module, self._machine = emitted.module, isa.machine

    def compile(self) -> Compilation:
        return Compilation(self._module, self._machine)


MERGED_K = 256
BUDGET = Budget(8 << 20, 4 << 20, lambda tile: static_value(tile_bytes(tile)) or 1)


def passes(isa: InstructionSet, schedule: Schedule, report: Report) -> list[Pass]:
    return [
        partial(drop_schedule_barriers, report=report),
        finish_asynchronous_work,
        *opening_passes(schedule, report),
        zero_tiles,
        separate_roles,
        lower_barriers,
        partial(remarks.on_hints, schedule=schedule, report=report),
        # The passes for GEMMs follow plain counters best, so the other nests are flattened after them.
        unless_explicit(partial(flatten_loops, schedule=schedule, report=report, wanted=_gains_early)),
        unless_explicit(partial(prefetch_ahead, report=report)),
        on_launches(insert_pauses),
        unroll_short_loops,
        lower_threads,
        # GEMMs first see through their tiles to the tensors, and then get tiles that suit this machine.
        unless_explicit(partial(read_in_place, report=report)),
        remove_dead_code,
        unless_explicit(partial(merge_steps, report=report, k_size=MERGED_K)),
        simplify_function,
        unless_explicit(fold_clears),
        unless_explicit(trim_gemms),
        partial(pack_operands, report=report, isa=isa),
        unless_explicit(partial(keep_tiles, report=report, budget=BUDGET)),
        unless_explicit(partial(write_in_place, report=report, isa=isa)),
        unless_explicit(partial(flatten_loops, schedule=schedule, report=report)),
        # Everything else becomes loops over elements.
        partial(parallelize_loops, report=report, lanes=isa.lanes),
        separate_operands,
        partial(stage_transposes, lanes=isa.lanes),
        partial(expand_tiles, lanes=isa.lanes),
        simplify_function,
        partial(fuse_loops, report=report),
        remove_dead_code,
        partial(jam_loops, lanes=isa.lanes),
        partial(privatize_atomics, report=report, lanes=isa.lanes),
        unless_explicit(partial(overlap_reads, report=report)),
        partial(split_edges, lanes=isa.lanes),
        simplify_function,
        carry_counters,
        remove_dead_code,
        partial(remarks.on_memory, report=report),
    ]


def _gains_early(loop: Stmt) -> bool:
    return is_linear(loop) or bool(indirect_copies(loop))
