"""The passes over a launch. A vendor puts its own between these phases, and ends with `converge` and `distribute`."""

from __future__ import annotations

from tilewright.analysis.simplify import simplify_block
from tilewright.ir.statements import Block
from tilewright.targets.gpu.assign_layouts import assign_layouts
from tilewright.targets.gpu.barriers import place_barriers
from tilewright.targets.gpu.coalescing import stage_stores
from tilewright.targets.gpu.converge import count_once
from tilewright.targets.gpu.expand import batch_copies, expand
from tilewright.targets.gpu.gemms import plan_products
from tilewright.targets.gpu.plan import LaunchPass, Plan
from tilewright.targets.gpu.reductions import expand_reductions, finish_reductions
from tilewright.targets.gpu.refine_fragments import refine_fragments
from tilewright.targets.gpu.residence import settle_fragments
from tilewright.targets.gpu.shared_memory import mark_landings, place_tiles, skew_tiles


def simplify(body: Block, plan: Plan) -> Block:
    return simplify_block(body, plan.facts)


EXPAND: list[LaunchPass] = [batch_copies, expand, plan_products, expand_reductions, simplify]
"""Afterwards the only tile operations are products and scans."""

LAY_OUT: list[LaunchPass] = [refine_fragments, settle_fragments, assign_layouts, finish_reductions, stage_stores]
"""Afterwards every parallel loop and every fragment has a layout."""

SYNCHRONIZE: list[LaunchPass] = [mark_landings, skew_tiles, place_tiles, count_once, place_barriers]
"""Afterwards every shared tile has an address, and every dependence between threads a barrier."""
