"""Unrolls a serial loop that must walk over the rows of a fragment in order, and gives each thread whole columns.

    for i in range(1, 16):                      for j in parallel(256): x[1, j] <- x[1, j] + x[0, j]
        for j in parallel(256):           →     ...
            x[i, j] <- x[i, j] + x[i - 1, j]    for j in parallel(256): x[15, j] <- x[15, j] + x[14, j]

The fragment gets a layout in which the walked axis runs along a thread's registers alone, so that a constant index
names a register. Any axis can be the walked one, and the serial loop may be inside the parallel one, or be written out.
Nothing changes unless that spares some shared memory.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Set
from dataclasses import replace
from functools import partial

from tilewright.analysis.cost import instruction_count
from tilewright.analysis.simplify import simplify_block
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.effects import jump_kinds, regions_touched
from tilewright.ir.elementwise import one_trip
from tilewright.ir.expressions import Buffer, Expr, Var, static_shape, static_value
from tilewright.ir.layouts import Digit, Layout, blocked
from tilewright.ir.report import Report
from tilewright.ir.traversal import (
    allocated,
    annotated,
    blocks,
    map_blocks,
    renewed,
    rewrite_statements,
    substitute,
    walk,
)
from tilewright.targets.gpu.assign_layouts import assign_layouts
from tilewright.targets.gpu.context import Context
from tilewright.targets.gpu.nodes import Accumulate, HiddenRoles, when
from tilewright.targets.gpu.residence import settle_fragments
from tilewright.targets.gpu.shared_memory import tile_bytes

_MOST_STATEMENTS, _MOST_OPERATIONS = 1024, 12_000
_WIDEST_RUN = 8

_Walks = dict[Buffer, dict[int, set[Expr]]]
"""For each axis of a fragment that some are used on, the indices that unrolling would make constants."""


def unroll_walks(body: s.Block, context: Context) -> s.Block:
    loops = {stmt.var: stmt for stmt in walk(body) if type(stmt) is s.For and _can_unroll(stmt)}
    walks = _walks(body, loops.keys())
    layouts = _layouts(walks, context)
    indices = [index for tile in layouts for used in walks[tile].values() for index in used]
    trips = {var: context.all_loops.interval(var)[1] + 1 for index in indices for var in index.variables}
    statements, operations = _growth(body, trips, context) if trips else (0, 0)
    if not layouts or statements > _MOST_STATEMENTS or operations > _MOST_OPERATIONS:
        return body
    unrolled = rewrite_statements(annotated(body, "layout", layouts), partial(_copies, trips=trips))
    unrolled = simplify_block(unrolled, context.facts)
    if _shared_traffic(unrolled, context) >= _shared_traffic(body, context):
        return body
    for loop in (loop for var, loop in loops.items() if var in trips):
        context.report.note(loop, "unrolled", "fully, so that the fragments that it walks stay in registers")
    return unrolled


def _shared_traffic(body: s.Block, context: Context) -> int:
    """The bytes of all the shared tiles once layouts are assigned. Where two disagree, each conversion adds a tile."""
    context = replace(context, report=Report("", ""))
    for rewrite in (settle_fragments, assign_layouts):
        body = rewrite(body, context.with_body(body))
    return sum(tile_bytes(tile) for tile in allocated(body) if tile.space == "shared")


def _can_unroll(loop: s.For) -> bool:
    is_simple = not any(isinstance(stmt, s.Pipeline | s.Attach | HiddenRoles) for stmt in walk(loop.body))
    return is_simple and len(jump_kinds(loop)) < 2


def _walks(body: s.Block, counters: Set[Var]) -> _Walks:
    walks: _Walks = defaultdict(lambda: defaultdict(set))
    taken: set[Buffer] = set()
    for stmt in walk(body):
        for point in (region for region in regions_touched(stmt) if region.buffer.space == "fragment"):
            if point.buffer.layout or point.buffer.strides or isinstance(stmt, s.TileOp):
                taken.add(point.buffer.memory)
            for axis, (index, size) in enumerate(zip(point.origin, point.buffer.shape, strict=True)):
                if size is not build.ONE and not index.loads and index.variables <= counters:
                    walks[point.buffer][axis].add(index)
        taken.update([stmt.buffer] if isinstance(stmt, Accumulate) else [])
    return {tile: axes for tile, axes in walks.items() if tile.memory not in taken}


def _layouts(walks: _Walks, context: Context) -> dict[Buffer, Layout]:
    """For the fragments that are worth it, and fit. Every thread holds all of their rows' statistics."""

    def length(tile: Buffer, axis: int) -> int:
        return static_value(tile.shape[axis]) or 1

    def is_walked(tile: Buffer, axis: int) -> bool:
        ranges = map(context.all_loops.interval, walks[tile][axis])
        return 2 * sum(highest - lowest + 1 for lowest, highest in ranges) >= length(tile, axis)

    def is_spread(tile: Buffer) -> bool:
        return math.prod(length(tile, axis) for axis in walks[tile]) < (tile.static_size or 0)

    tiles = [tile for tile in walks if is_spread(tile) and all(is_walked(tile, axis) for axis in walks[tile])]
    lengths = {length(tile, axis) for tile in tiles for axis in walks[tile]}
    tiles += [tile for tile in walks if not is_spread(tile) and tile.static_size in lengths]
    layouts: dict[Buffer, Layout] = {}
    room = context.thread_registers * 3 // 4
    for tile in tiles:
        layout = _along_registers(tile, walks[tile].keys(), context)
        if (registers := len(layout.offsets) * -(-tile.dtype.bytes // 4)) <= room:
            layouts[tile], room = layout, room - registers
    return layouts if any(map(is_spread, layouts)) else {}


def _along_registers(tile: Buffer, axes: Collection[int], context: Context) -> Layout:
    sizes = static_shape(tile.shape) or ()
    across = [1 if axis in axes else size for axis, size in enumerate(sizes)]
    vector = math.gcd(across[-1], _WIDEST_RUN)
    while vector > 1 and vector * context.threads > math.prod(across):
        vector //= 2
    layout = blocked(across, range(len(sizes))[::-1], vector, context.architecture.lanes, context.warps)
    return layout.extended(Digit(sizes[axis], axis, 1) for axis in sorted(axes, reverse=True))


def _growth(block: s.Block, trips: Mapping[Var, int], context: Context, copies: int = 1) -> tuple[int, int]:
    """The statements that unrolling makes, and the operations that each thread has in them."""
    statements = operations = 0
    for stmt in block:
        if copies > 1:
            statements, operations = (
                statements + copies,
                operations + copies * instruction_count([map_blocks(stmt, lambda _: ())]),
            )
        repeats = trips.get(stmt.var, 1) if isinstance(stmt, s.For) else 1
        sizes = (
            (context.all_loops.interval(extent)[1] for extent in stmt.extents) if isinstance(stmt, s.Parallel) else ()
        )
        share = -(-math.prod(sizes) // context.threads)
        for inner in blocks(stmt):
            more = _growth(inner, trips, context, copies * repeats)
            statements, operations = statements + more[0], operations + more[1] * share
    return statements, operations


def _copies(loop: s.Stmt, trips: Mapping[Var, int]) -> list[s.Stmt]:
    if not isinstance(loop, s.For) or loop.var not in trips:
        return [loop]
    body = s.Block([one_trip(loop.body)]) if s.Continue in jump_kinds(loop) else loop.body
    copies = [
        stmt
        for number in map(build.index, range(trips[loop.var]))
        for stmt in when(build.less(number, loop.extent), renewed(substitute(body, {loop.var: number})))
    ]
    return [one_trip(copies)] if s.Break in jump_kinds(loop) else copies
