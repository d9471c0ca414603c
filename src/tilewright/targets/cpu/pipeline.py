"""The CPU's passes, in order."""

from __future__ import annotations

from functools import partial

from tilewright.ir.expressions import static_value
from tilewright.passes.dead_code import remove_dead_code
from tilewright.passes.fold_clears import fold_clears
from tilewright.passes.fuse_loops import fuse_loops
from tilewright.passes.keep_tiles import Budget, keep_tiles
from tilewright.passes.lower_threads import lower_threads
from tilewright.passes.merge_steps import merge_steps
from tilewright.passes.pipeline import Pass, opening_passes
from tilewright.passes.read_in_place import read_in_place
from tilewright.passes.report import Report
from tilewright.passes.separate_operands import separate_operands
from tilewright.passes.simplify import simplify_function
from tilewright.passes.split_edges import split_edges
from tilewright.passes.trim_products import trim_products
from tilewright.schedule import Schedule
from tilewright.targets.cpu.expand_tiles import expand_tiles
from tilewright.targets.cpu.isa import InstructionSet
from tilewright.targets.cpu.layout import tile_bytes
from tilewright.targets.cpu.pack_operands import pack_operands

PRODUCT_DEPTH = 256
BUDGET = Budget(8 << 20, 4 << 20, lambda tile: static_value(tile_bytes(tile)) or 1)


def passes(isa: InstructionSet, schedule: Schedule, report: Report) -> list[Pass]:
    return [
        *opening_passes(schedule, report),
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
        # Everything else becomes loops over elements.
        separate_operands,
        partial(expand_tiles, lanes=isa.lanes),
        simplify_function,
        partial(fuse_loops, report=report),
        split_edges,
        simplify_function,
        remove_dead_code,
    ]
