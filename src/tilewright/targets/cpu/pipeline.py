"""The CPU's passes, in order."""

from __future__ import annotations

from functools import partial

from tilewright.ir.expressions import static_value
from tilewright.ir.statements import Function, Stmt
from tilewright.ir.traversal import walk
from tilewright.passes.carry_counters import carry_counters
from tilewright.passes.coalesce import coalesce, is_linear
from tilewright.passes.dead_code import remove_dead_code
from tilewright.passes.fold_clears import fold_clears
from tilewright.passes.fuse_loops import fuse_loops
from tilewright.passes.keep_tiles import Budget, keep_tiles
from tilewright.passes.lookahead import is_pipelined
from tilewright.passes.lower_threads import lower_threads
from tilewright.passes.manager import Pass
from tilewright.passes.merge_steps import merge_steps
from tilewright.passes.pipeline import count_fills, drop_schedule_barriers, opening_passes
from tilewright.passes.read_in_place import read_in_place
from tilewright.passes.report import Report
from tilewright.passes.separate_operands import separate_operands
from tilewright.passes.simplify import simplify_function
from tilewright.passes.split_edges import split_edges
from tilewright.passes.trim_products import trim_products
from tilewright.schedule import Schedule
from tilewright.targets.cpu import remarks
from tilewright.targets.cpu.expand_tiles import expand_tiles
from tilewright.targets.cpu.isa import InstructionSet
from tilewright.targets.cpu.layout import tile_bytes
from tilewright.targets.cpu.overlap import overlap_reads
from tilewright.targets.cpu.pack_operands import pack_operands
from tilewright.targets.cpu.prefetch import indirect_copies, prefetch_ahead

PRODUCT_DEPTH = 256
BUDGET = Budget(8 << 20, 4 << 20, lambda tile: static_value(tile_bytes(tile)) or 1)


def passes(isa: InstructionSet, schedule: Schedule, report: Report) -> list[Pass]:
    return [
        partial(drop_schedule_barriers, report=report),
        *opening_passes(schedule, report),
        partial(remarks.on_hints, schedule=schedule, report=report),
        partial(_count_fills, schedule=schedule, report=report),
        # The passes for products follow plain counters best, so the other nests are coalesced after them.
        *[partial(coalesce, report=report, wanted=_gains_early)] * schedule.coalesce,
        partial(prefetch_ahead, report=report),
        lower_threads,
        # Products first see through their tiles to the tensors, and then get tiles that suit this machine.
        partial(read_in_place, report=report),
        remove_dead_code,
        partial(merge_steps, report=report, depth=PRODUCT_DEPTH),
        simplify_function,
        fold_clears,
        trim_products,
        partial(pack_operands, report=report, isa=isa),
        partial(keep_tiles, report=report, budget=BUDGET),
        *[partial(coalesce, report=report)] * schedule.coalesce,
        # Everything else becomes loops over elements.
        separate_operands,
        partial(expand_tiles, lanes=isa.lanes),
        simplify_function,
        partial(fuse_loops, report=report),
        remove_dead_code,
        partial(overlap_reads, report=report),
        split_edges,
        simplify_function,
        carry_counters,
        remove_dead_code,
        partial(remarks.on_memory, report=report),
    ]


def _gains_early(loop: Stmt) -> bool:
    return is_linear(loop) or bool(indirect_copies(loop))


def _count_fills(function: Function, schedule: Schedule, report: Report) -> Function:
    """A CPU fills no pipeline, and merging steps hides them. The figure is that of the portable form, as on a GPU."""
    if any(map(is_pipelined, walk(function.body))):
        count_fills(coalesce(function, Report("", "")) if schedule.coalesce else function, report)
    return function
