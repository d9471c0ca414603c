"""Decides which fragments live in registers.

A register can be named only by a constant, so a loop must address a fragment by its own indices, as in `f[j, i]` or
`f[i]`, and must be unrolled. Any other fragment moves to shared memory. An accumulator stays, and is copied there for
those statements alone.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from functools import cache

from tilewright.analysis.cost import instruction_count
from tilewright.analysis.coverage import overwrites
from tilewright.analysis.facts import Facts, rewrite_blocks
from tilewright.analysis.liveness import Liveness
from tilewright.analysis.outline import without
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.dtypes import BOOL
from tilewright.ir.effects import buffers_read, buffers_written, may_leave, regions_read, regions_touched
from tilewright.ir.elementwise import as_loop
from tilewright.ir.expressions import Buffer, Var, static_value
from tilewright.ir.traversal import allocated, blocks, map_blocks, substitute, walk
from tilewright.targets.gpu.context import Context
from tilewright.targets.gpu.nodes import Accumulate, TiledGemm, when

Axes = tuple[int | None, ...]


def loop_axes(element: s.Region, loop: s.Parallel) -> Axes | None:
    """For each axis of a tile, the loop's axis that runs along it, or None where the index is a constant."""
    axes: list[int | None] = []
    for position, (index, size) in enumerate(zip(element.origin, element.buffer.shape, strict=True)):
        if (index is build.ZERO and size is build.ONE) or _names_register(element, position):
            axes.append(None)
        elif isinstance(index, Var) and index in loop.vars and (axis := loop.vars.index(index)) not in axes:
            if build.at_most(loop.extents[axis], size) is not build.TRUE:
                return None
            axes.append(axis)
        else:
            return None
    return tuple(axes)


def _names_register(element: s.Region, axis: int) -> bool:
    """Whether an index is a constant, on an axis of which each thread holds the whole."""
    index, layout = static_value(element.origin[axis]), element.buffer.layout
    if layout is None or index is None or any(digit.axis == axis for digit in layout.threads):
        return False
    return 0 <= index < (static_value(element.buffer.shape[axis]) or 0)


def covers(axes: Axes, loop: s.Parallel) -> bool:
    """Whether each iteration has an element of its own."""
    return all(axis in axes or extent is build.ONE for axis, extent in enumerate(loop.extents))


def carried_by(body: s.Block, context: Context) -> Callable[[s.For | s.While], set[Buffer]]:
    """For a loop in the body: what passes a value from one iteration to the next, or out of the loop."""
    liveness = cache(lambda: Liveness(body, set(allocated(body))))

    def carried(loop: s.For | s.While) -> set[Buffer]:
        # A role's entries may follow each other in any order.
        later = buffers_read(without(body, {loop})) if context.role else liveness().after[loop]
        return {*liveness().exposed(loop), *later}

    return carried


def pad_extents(body: s.Block, context: Context) -> s.Block:
    """A loop over as many of a fragment's rows as a run-time value says goes over all of them, under a condition."""

    def padded(loop: s.Parallel, facts: Facts) -> s.Parallel:
        points = (r for stmt in walk(loop.body) for r in regions_touched(stmt) if r.buffer.space == "fragment")
        sizes = {index: size for point in points for index, size in zip(point.origin, point.buffer.shape, strict=True)}
        cut = {
            var: extent
            for var, extent in loop.counters
            if extent.variables and var in sizes and facts.proves_at_most(extent, sizes[var])
        }
        is_live = build.all_of(build.less(var, extent) for var, extent in cut.items())
        extents = tuple(sizes[var] if var in cut else extent for var, extent in loop.counters)
        return replace(loop, extents=extents, body=s.Block(when(is_live, loop.body)))

    def rule(block: s.Block, facts: Facts) -> Iterator[s.Stmt]:
        return (padded(stmt, facts) if isinstance(stmt, s.Parallel) else stmt for stmt in block)

    return rewrite_blocks(body, context.facts, rule)


def settle_fragments(body: s.Block, context: Context) -> s.Block:
    uses = dict(_irregular_uses(body, context))
    pinned = {tile for tile in allocated(body) if tile.layout}
    pinned.update(stmt.buffer for stmt in walk(body) if isinstance(stmt, Accumulate))
    evicted: dict[Buffer, tuple[s.Stmt, str]] = {}
    for stmt in walk(body):
        if isinstance(stmt, s.Alloc) and stmt.buffer.space == "fragment":
            if stmt.buffer.strides:
                evicted[stmt.buffer] = stmt, "it has a view"
            elif (stmt.buffer.static_size or 0) > MOST_ELEMENTS * context.threads:
                evicted[stmt.buffer] = stmt, "it is too large for registers"
        for fragment, reason in uses.get(stmt, {}).items():
            evicted.setdefault(fragment, (stmt, reason))

    def visit(block: s.Block) -> Iterator[s.Stmt]:
        for stmt in block:
            wanted = [tile for inner in walk([stmt]) for tile in uses.get(inner, ()) if tile in pinned]
            if not wanted:
                yield stmt
            elif isinstance(stmt, s.Parallel) or not any(blocks(stmt)) or not _is_anchored(stmt):
                yield from through_shared(stmt, dict.fromkeys(wanted), context, as_loop)
            else:
                if isinstance(stmt, s.If) and (own := [tile for tile in uses.get(stmt, ()) if tile in pinned]):
                    test = s.Let(Var("test", BOOL), stmt.condition, location=stmt.location)
                    yield from through_shared(test, own, context, as_loop)
                    stmt = replace(stmt, condition=test.var)
                yield map_blocks(stmt, visit)

    body = s.Block(visit(body))
    homes = {tile: replace(tile, space="shared") for tile in evicted if tile not in pinned}
    for tile in homes:
        context.report.note(evicted[tile][0], "layout", f"{tile.name} lives in shared memory, as {evicted[tile][1]}")
    return substitute(body, {}, homes) if homes else body


def _is_anchored(construct: s.Stmt) -> bool:
    return may_leave([construct]) or any(isinstance(stmt, TiledGemm | s.Group) for stmt in walk([construct]))


def _irregular_uses(body: s.Block, context: Context) -> Iterator[tuple[s.Stmt, dict[Buffer, str]]]:
    """Each statement that cannot reach some fragments in registers, with those and the reasons."""
    uniformity = context.uniformity
    diverged = set(walk(uniformity.divergent))
    loops = {inner: loop for loop in walk(body) if isinstance(loop, s.Parallel) for inner in walk(loop.body)}
    rolled = {loop for loop in set(loops.values()) if not can_unroll(loop, _fragments_axes(loop), context)}

    def is_regular(stmt: s.Stmt, region: s.Region, writes: bool) -> bool:
        if isinstance(stmt, s.Update) and stmt.buffer is region.buffer:
            return isinstance(stmt, Accumulate)
        if stmt in loops:
            axes = loop_axes(region, loops[stmt])
            return axes is not None and loops[stmt] not in rolled and (not writes or covers(axes, loops[stmt]))
        if isinstance(stmt, TiledGemm):
            return region is stmt.c or stmt.reads_registers(region, 1 if region is stmt.a else 0)
        if isinstance(stmt, s.TileOp):
            return False
        is_scalar = region.buffer.static_size == 1 and all(index is build.ZERO for index in region.origin)
        is_named = all(_names_register(region, axis) for axis in range(len(region.origin)))
        is_everywhere = is_named if region.buffer.layout else is_scalar
        return is_everywhere and not (writes and (stmt in diverged or uniformity.varies(stmt)))

    for stmt in walk(body):
        touched = [*((region, False) for region in regions_read(stmt)), *((region, True) for region in stmt.writes)]
        found = [r.buffer.memory for r, w in touched if r.buffer.space == "fragment" and not is_regular(stmt, r, w)]
        if found:
            reason = (
                "is too long to unroll" if loops.get(stmt) in rolled else "does not address it by a loop's own indices"
            )
            yield stmt, dict.fromkeys(found, f"this {reason}")


def _fragments_axes(loop: s.Parallel) -> set[int | None]:
    points = (r for stmt in walk(loop.body) for r in regions_touched(stmt) if r.buffer.space == "fragment")
    return {axis for point in points for axis in loop_axes(point, loop) or ()}


def through_shared(
    stmt: s.Stmt, fragments: Iterable[Buffer], context: Context, as_copy: Callable[[s.Copy], s.Stmt]
) -> Iterator[s.Stmt]:
    """A statement that uses copies of some fragments in shared memory."""
    twins = {fragment: replace(fragment, space="shared", layout=None) for fragment in fragments}
    pairs = [(s.Region.whole(fragment), s.Region.whole(twin)) for fragment, twin in twins.items()]
    for own, twin in pairs:
        size = (own.buffer.static_size or 0) * own.buffer.dtype.bytes
        text = f"{own.buffer.name} is needed in another layout, so its {size:,} bytes go through shared memory"
        context.report.note(stmt, "layout", text)
        yield s.Alloc(twin.buffer)
        if not overwrites(stmt, own.buffer):
            yield as_copy(s.Copy(own, twin, location=stmt.location))
    yield from substitute([stmt], {}, twins)
    for own, twin in pairs:
        if own.buffer in buffers_written([stmt]):
            yield as_copy(s.Copy(twin, own, location=stmt.location))


# How far a thread's code may be unrolled. LLVM's time grows faster than the length of a stretch with no branch.

MOST_ELEMENTS = 1024
"""Of a fragment, in one thread."""

_MOST_OPERATIONS = 40_000
_USUAL_RUN = 8


def can_unroll(loop: s.Parallel, axes: Collection[int | None], context: Context) -> bool:
    """Along these axes, as it must be to name registers. The other axes may take all of a warp's lanes."""
    sizes = [context.all_loops.interval(extent)[1] for extent in loop.extents]
    along, across = (math.prod(n for axis, n in enumerate(sizes) if (axis in axes) is side) for side in (True, False))
    iterations = along * min(across, _USUAL_RUN * context.architecture.lanes) // context.threads
    return iterations <= 1 or (
        iterations <= MOST_ELEMENTS and iterations * instruction_count(loop.body) <= _MOST_OPERATIONS
    )
