"""The passes over a launch, in phases. A vendor puts its own between them."""

from __future__ import annotations

from tilewright.analysis.simplify import simplify_block
from tilewright.ir.statements import Block
from tilewright.targets.gpu.assign_layouts import assign_layouts
from tilewright.targets.gpu.barriers import place_barriers
from tilewright.targets.gpu.coalescing import stage_stores
from tilewright.targets.gpu.context import Context, LaunchPass
from tilewright.targets.gpu.converge import converge, count_once
from tilewright.targets.gpu.distribute import distribute
from tilewright.targets.gpu.expand import batch_copies, expand
from tilewright.targets.gpu.gemms import tile_gemms
from tilewright.targets.gpu.reductions import expand_reductions, finish_reductions
from tilewright.targets.gpu.refine_fragments import refine_fragments
from tilewright.targets.gpu.residence import settle_fragments
from tilewright.targets.gpu.shared_memory import check_shared_memory, place_tiles, skew_tiles


def simplify(body: Block, context: Context) -> Block:
    return simplify_block(body, context.facts)


EXPAND: list[LaunchPass] = [batch_copies, expand, tile_gemms, expand_reductions, simplify]
"""Afterwards the only tile operations are GEMMs and scans."""

LAY_OUT: list[LaunchPass] = [refine_fragments, settle_fragments, assign_layouts, finish_reductions]
"""Afterwards every parallel loop and every fragment has a layout, and the vendor lowers the pipelines."""

SYNCHRONIZE: list[LaunchPass] = [stage_stores, skew_tiles, place_tiles, count_once, place_barriers, converge]
"""Afterwards every shared tile has an address, and every dependence between threads a barrier that all of them reach.
"""

DISTRIBUTE: list[LaunchPass] = [check_shared_memory, distribute]
"""Afterwards the body is one thread's program."""
