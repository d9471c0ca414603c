"""Layouts in which a warp touches whole sectors of memory, 16 bytes to a thread."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

from tilewright.analysis.cost import instruction_count
from tilewright.analysis.facts import Facts, map_blocks_with_facts
from tilewright.analysis.simplify import simplify
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.affine import Affine
from tilewright.ir.effects import buffers_written, jumps, regions_touched
from tilewright.ir.expressions import Buffer, Expr, Load, Var, static_shape
from tilewright.ir.layouts import Layout, blocked
from tilewright.ir.traversal import allocated, bound_variables, walk
from tilewright.targets.gpu.alignment import VECTOR_BYTES, unwrapped
from tilewright.targets.gpu.context import Context
from tilewright.targets.gpu.shared_memory import tile_bytes
from tilewright.targets.gpu.vectors import realigned_width

_SECTOR_BYTES = 32
_CODE_BUDGET = 2048
"""The instructions in one round of a loop."""
_LONG_AXIS = 1 << 20


def memory_accesses(body: s.Block) -> list[s.Region]:
    regions = (region for stmt in walk(body) for region in regions_touched(stmt))
    return [region for region in dict.fromkeys(regions) if region.buffer.space in ("global", "shared")]


def vector_width(element: s.Region, var: Var, facts: Facts, context: Context, most: int = VECTOR_BYTES) -> int:
    """The longest aligned run of a variable's values that one access can serve."""
    count = min(most, VECTOR_BYTES // element.buffer.dtype.bytes)
    while count > 1:
        run, lane = Var("run"), Var("lane")
        inside = facts.counting([(run, build.ceildiv(facts.extents[var], count)), (lane, build.index(count))])
        split: dict[Expr, Expr] = {var: build.add(build.mul(run, count), lane)}
        indices = tuple(simplify(build.substitute(index, split), inside) for index in element.origin)
        if context.alignment.width(element.buffer, indices, lane, count, ()) == count:
            break
        count //= 2
    return count


def _contiguous_axis(element: s.Region, loop: s.Parallel, context: Context) -> int | None:
    """The loop's axis that moves an access along contiguous memory."""
    for index, stride in reversed(list(zip(element.origin, context.alignment.strides(element.buffer), strict=True))):
        moving = [axis for axis, var in enumerate(loop.vars) if var in index.variables]
        if stride is build.ONE and moving:
            return max(moving, key=lambda axis: (Affine.of(index).step(loop.vars[axis]) == 1, axis))
    return None


def vector_axis(loop: s.DistributedLoop, context: Context) -> int | None:
    """The axis of a thread's longest run; of several, one that moves along contiguous memory."""
    runs = [loop.layout.run(axis) for axis in range(loop.layout.rank)]
    has_choice = sum(run > 1 for run in runs) > 1
    along = {_contiguous_axis(access, loop, context) for access in memory_accesses(loop.body)} if has_choice else set()
    return max(range(len(runs)), key=lambda axis: (runs[axis] > 1 and axis in along, runs[axis], axis), default=None)


def coalesced_layout(loop: s.Parallel, facts: Facts, context: Context, whole: Collection[int] = ()) -> Layout:
    """The axes in `whole` are covered in one round."""
    shape = [max(1, min(facts.interval(extent)[1], _LONG_AXIS)) for extent in loop.extents]
    facts, inner = facts.counting(loop.counters), bound_variables(loop.body)
    accesses = memory_accesses(loop.body)
    along = {access: _contiguous_axis(access, loop, context) for access in accesses}

    def votes(axis: int) -> tuple[int, ...]:
        voters = [access for access in accesses if along[access] == axis]
        # An access that moves with few of the loop's variables is a broadcast, and matters less.
        weights = [
            (a.buffer.space, len({v for i in a.origin for v in i.variables}.intersection(loop.vars))) for a in voters
        ]
        return sum(n * n for space, n in weights if space == "global"), len(voters), axis

    fastest = max(range(len(shape)), key=votes)
    order = [fastest, *(axis for axis in reversed(range(len(shape))) if axis != fastest)]
    guides = [a for a in accesses if along[a] == fastest and not any(index.variables & inner for index in a.origin)]
    guides = [access for access in guides if access.buffer.space == "global"] or guides
    most = context.alignment.divisor(loop.extents[fastest])
    widths = {access: _widest_access(access, loop, fastest, facts, context, most) for access in guides}
    # Long runs would spread each narrow store of a misaligned row over many sectors.
    stores = (point for stmt in walk(loop.body) for point in stmt.writes if point in widths)
    rows = [
        x for x in stores if context.alignment.contiguous_axis(x.buffer, x.origin, loop.vars[fastest], ()) is not None
    ]
    is_misaligned = rows and all(x.buffer.space == "global" and widths[x] * x.buffer.dtype.bytes <= 4 for x in rows)
    vector = max((widths[access] for access in (rows if is_misaligned else guides)), default=1)
    sizes = [access.buffer.dtype.bytes for access in guides] or [1]
    # Narrower runs keep more threads busy, down to the word that an asynchronous copy needs.
    while vector > 1 and vector * min(sizes) > 4 and vector * context.threads > math.prod(shape):
        vector //= 2
    vector = min(vector, 2 * VECTOR_BYTES // max(sizes))
    if takes_own_paths(loop.body):
        vector = budget = 1
    else:
        is_copy = isinstance(loop.body[0], s.Store) and isinstance(loop.body[0].value, Load) and len(loop.body) == 1
        budget = vector * (16 if is_copy else max(1, min(8, _CODE_BUDGET // (instruction_count(loop.body) * vector))))
    return blocked(shape, order, vector, context.architecture.lanes, context.warps, budget=budget, whole=whole)


def _widest_access(element: s.Region, loop: s.Parallel, axis: int, facts: Facts, context: Context, most: int) -> int:
    """A load that cannot be asynchronous is worth realigning on its way to a shared tile, where the store is wide."""
    var = loop.vars[axis]
    width = vector_width(replace(element, origin=unwrapped(element.origin, var)[0]), var, facts, context, most)
    if width * element.buffer.dtype.bytes < 4 and {tile.space for tile in buffers_written(loop.body)} == {"shared"}:
        realigned = realigned_width(element, var, (), context)
        return realigned if most % realigned == 0 else width
    return width


def takes_own_paths(body: s.Block) -> bool:
    """Whether several iterations of a loop cannot go through its body side by side."""
    loops = [stmt for stmt in walk(body) if isinstance(stmt, s.For | s.While)]
    return any(jumps(body)) or any(isinstance(loop, s.While) or any(jumps(loop.body)) for loop in loops)


def stage_stores(body: s.Block, context: Context) -> s.Block:
    """A result whose layout would fill only part of each sector goes out through shared memory."""
    spare = sum(tile_bytes(tile) for tile in allocated(context.block_body) if tile.space == "shared")

    def visit(block: s.Block, facts: Facts) -> Iterator[s.Stmt]:
        for stmt in block:
            if isinstance(stmt, s.DistributedLoop):
                yield from _staged(stmt, facts, context, spare) or [stmt]
            else:
                yield map_blocks_with_facts(stmt, facts, visit)

    return body if context.fit.saves_shared_memory else s.Block(visit(body, context.facts))


class Staging(NamedTuple):
    """A loop's store in two halves: into a shared tile, which is contiguous along the loop's `axis`, and out of it."""

    tile: Buffer
    axis: int
    gather: s.DistributedLoop
    out: s.Parallel


def through_tile(loop: s.DistributedLoop, context: Context) -> Staging | None:
    *bindings, store = loop.body
    if not isinstance(store, s.Store) or store.buffer.space != "global" or static_shape(loop.extents) is None:
        return None
    if not all(isinstance(stmt, s.Let) for stmt in bindings):
        return None
    if any(index.loads or index.variables & bound_variables(bindings) for index in store.indices):
        return None
    if (axis := _contiguous_axis(store.writes[0], loop, context)) is None or len(loop.vars) < 2:
        return None
    order = sorted(range(len(loop.vars)), key=lambda other: other == axis)
    tile = Buffer("outgoing", tuple(loop.extents[n] for n in order), store.buffer.dtype, "shared")
    position = tuple(loop.vars[n] for n in order)
    gather = replace(loop, body=s.Block([*bindings, s.Store(tile, position, store.value)]))
    out = s.Block([replace(store, value=Load(tile, position))])
    return Staging(tile, axis, gather, s.Parallel(loop.vars, loop.extents, out, location=loop.location))


def _staged(loop: s.DistributedLoop, facts: Facts, context: Context, spare: int) -> list[s.Stmt] | None:
    if not (staging := through_tile(loop, context)):
        return None
    tile, axis, gather, out = staging

    def fills_sectors(layout: Layout) -> bool:
        return layout.run(axis, context.architecture.lanes) * tile.dtype.bytes >= _SECTOR_BYTES

    if fills_sectors(loop.layout) or tile_bytes(tile) > 2 * spare:
        return None
    if not fills_sectors(layout := coalesced_layout(out, facts, context)):
        return None
    text = f"{loop.body[-1].writes[0].buffer.name} is written in whole sectors, by way of shared memory"
    context.report.note(loop, "coalesced", text)
    return [
        s.Alloc(tile),
        gather,
        s.DistributedLoop(out.vars, out.extents, out.body, layout, False, location=loop.location),
    ]
