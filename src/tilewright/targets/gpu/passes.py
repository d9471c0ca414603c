"""The passes over a launch, in phases. A vendor puts its own between them."""

from __future__ import annotations

from tilewright.analysis.simplify import simplify_block
from tilewright.ir.concurrency import BulkLoad, Role
from tilewright.ir.effects import buffers_touched
from tilewright.ir.statements import Async, Block, Wait
from tilewright.ir.traversal import annotated, walk
from tilewright.passes.portable import on_the_spot
from tilewright.targets.gpu.assign_layouts import assign_layouts
from tilewright.targets.gpu.barriers import place_barriers
from tilewright.targets.gpu.coalescing import stage_stores
from tilewright.targets.gpu.context import Context, LaunchPass
from tilewright.targets.gpu.converge import await_shares, converge, count_once
from tilewright.targets.gpu.distribute import distribute
from tilewright.targets.gpu.expand import batch_copies, expand
from tilewright.targets.gpu.gemms import tile_gemms
from tilewright.targets.gpu.interchange import interchange_walks
from tilewright.targets.gpu.peel import peel_rows
from tilewright.targets.gpu.reductions import expand_reductions, finish_reductions
from tilewright.targets.gpu.refine_fragments import refine_fragments
from tilewright.targets.gpu.residence import pad_extents, settle_fragments
from tilewright.targets.gpu.role_barriers import lower_role_barriers
from tilewright.targets.gpu.roles import in_each_entry, in_each_role
from tilewright.targets.gpu.scratch import spill_arrays, spill_tiles
from tilewright.targets.gpu.shared_memory import check_shared_memory, place_tiles, skew_tiles
from tilewright.targets.gpu.split_loops import split_masked_loops
from tilewright.targets.gpu.unroll import unroll_loops
from tilewright.targets.gpu.unroll_walks import unroll_walks


def simplify(body: Block, context: Context) -> Block:
    return simplify_block(body, context.facts)


def pin_tiles(body: Block, context: Context) -> Block:
    """Nothing shows when the asynchronous work that an author has started is over."""
    if any(isinstance(stmt, Role) and stmt.is_producer for stmt in walk(body)):
        return body
    groups = [stmt for stmt in walk(body) if isinstance(stmt, Async | BulkLoad)]
    tiles = (tile for tile in buffers_touched(groups) if tile.space == "shared")
    return annotated(body, "is_pinned", dict.fromkeys(tiles, True))


def finish_on_the_spot(body: Block, context: Context) -> Block:
    """The author's asynchronous work, but for the threads' own copies where the GPU has those."""
    has_copies = bool(context.architecture.async_copy_bytes) and not context.has_only_counters
    return on_the_spot(body, lambda stmt: has_copies and isinstance(stmt, Async | Wait) and stmt.queue == "copies")


EXPAND = [
    *map(in_each_entry, (batch_copies, expand)),
    in_each_role(tile_gemms),
    *map(in_each_entry, (expand_reductions, simplify)),
]
"""Afterwards the only tile operations are GEMMs and scans."""

_KEEP_IN_REGISTERS = pad_extents, interchange_walks, refine_fragments, unroll_walks, settle_fragments
LAY_OUT = [*map(in_each_role, (*_KEEP_IN_REGISTERS, peel_rows, assign_layouts)), in_each_entry(finish_reductions)]
"""Afterwards every parallel loop and every fragment has a layout, and the vendor lowers the pipelines."""

SYNCHRONIZE: list[LaunchPass] = [
    *map(in_each_entry, (split_masked_loops, stage_stores)),
    skew_tiles,
    place_tiles,
    *map(in_each_entry, (await_shares, count_once, place_barriers, converge)),
    lower_role_barriers,
]
"""Afterwards every shared tile that fits has an address, and every dependence between threads a barrier that all of
them reach.
"""

DISTRIBUTE: list[LaunchPass] = [
    spill_tiles,
    spill_arrays,
    check_shared_memory,
    *map(in_each_entry, (distribute, unroll_loops)),
]
"""Afterwards the body is one thread's program."""
