"""Gives each parallel loop and each fragment a layout. It cannot fail.

GEMMs fix their accumulators'. A loop takes the layout of a fragment that it sweeps, and gives it to the others that
it touches. When that stalls, the GEMMs' operands get theirs, and then the largest loop left gets one that suits its
accesses to memory. Wherever two uses still disagree, the fragment goes through shared memory.
"""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.analysis.facts import walk_with_facts
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.effects import buffers_written, regions_read, regions_touched
from tilewright.ir.elementwise import as_loop
from tilewright.ir.expressions import Buffer
from tilewright.ir.layouts import Layout, blocked
from tilewright.ir.traversal import allocated, annotated, loads, map_blocks, walk
from tilewright.targets.gpu.coalescing import coalesced_layout
from tilewright.targets.gpu.context import Context
from tilewright.targets.gpu.gemms import as_stored
from tilewright.targets.gpu.nodes import Accumulate, TiledGemm
from tilewright.targets.gpu.residence import Axes, covers, loop_axes, through_shared
from tilewright.targets.gpu.shared_memory import tile_shape
from tilewright.targets.gpu.tilings import FMA


@dataclass(frozen=True)
class _Use:
    fragment: Buffer
    axes: Axes
    writes: bool
    accumulates: bool


def assign_layouts(body: s.Block, context: Context) -> s.Block:
    assignment = _Assignment(body, context)
    return annotated(assignment.block(body), "layout", assignment.fragments)


class _Assignment:
    def __init__(self, body: s.Block, context: Context) -> None:
        self.context, self.fragments = context, {tile: tile.layout for tile in allocated(body) if tile.layout}
        self.facts = {loop: f for loop, f in walk_with_facts(body, context.facts) if isinstance(loop, s.Parallel)}
        self.uses = {loop: list(_uses(loop)) for loop in self.facts}
        self.accumulators = {use.fragment for uses in self.uses.values() for use in uses if use.accumulates}
        self.loops: dict[s.Parallel, Layout] = {}
        self.sweepers: dict[Buffer, list[tuple[int, s.Parallel]]] = defaultdict(list)
        for position, (loop, uses) in enumerate(self.uses.items()):
            for fragment in {use.fragment for use in uses if covers(use.axes, loop)}:
                self.sweepers[fragment].append((position, loop))
        fragments = [tile for tile in allocated(body) if tile.space == "fragment"]
        for tile in fragments:
            if tile.static_size == 1:
                self.fragments.setdefault(tile, self._plain(tile))
        self._propagate(list(self.fragments))
        for gemm in walk(body):
            if isinstance(gemm, TiledGemm) and gemm.tiling.instruction.name != FMA:
                for fragment, layout in _operands(gemm):
                    if fragment not in self.accumulators and fragment not in self.fragments:
                        self.fragments[fragment] = layout
                        self._propagate([fragment])
        for loop in sorted(self.facts, key=self._importance, reverse=True):
            if loop not in self.loops:
                whole = {axis for use in self.uses[loop] for axis in use.axes if axis is not None}
                self._propagate(self._assign(loop, coalesced_layout(loop, self.facts[loop], context, whole)))
        for tile in fragments:
            self.fragments.setdefault(tile, self._plain(tile))

    def _plain(self, tile: Buffer) -> Layout:
        shape = [self.context.facts.interval(size)[1] for size in tile.shape]
        return blocked(shape, range(len(shape))[::-1], 1, self.context.architecture.lanes, self.context.warps)

    def _importance(self, loop: s.Parallel) -> tuple[int, int, bool]:
        """Of equals, one that stores to a tensor, since only loads can be realigned in registers."""
        stores = any(buffer.space == "global" for buffer in buffers_written(loop.body))
        tensors = (r.buffer for stmt in walk(loop.body) for r in regions_touched(stmt) if r.buffer.space == "global")
        size = math.prod(self.facts[loop].interval(extent)[1] for extent in loop.extents)
        return size, max((16 // tensor.dtype.bytes for tensor in tensors), default=0), stores

    def _propagate(self, settled: list[Buffer]) -> None:
        """Spread the layouts that some fragments have just got, in sweeps over the loops from first to last."""
        ready = sorted({(0, position, loop) for tile in settled for position, loop in self.sweepers[tile]})
        while ready:
            sweep, now, loop = heapq.heappop(ready)
            if loop in self.loops:
                continue
            guides = [use for use in self.uses[loop] if use.fragment in self.fragments and covers(use.axes, loop)]
            guide = max(guides, key=lambda use: use.writes and not use.accumulates)
            axes = [guide.axes.index(axis) if axis in guide.axes else None for axis in range(len(loop.vars))]
            for tile in self._assign(loop, self.fragments[guide.fragment].project(axes)):
                for position, other in self.sweepers[tile]:
                    heapq.heappush(ready, (sweep + (position < now), position, other))

    def _assign(self, loop: s.Parallel, layout: Layout) -> list[Buffer]:
        """Gives the fragments that take their layouts from it."""
        self.loops[loop], settled = layout, []
        for use in self.uses[loop]:
            extents = tuple(build.ONE if axis is None else loop.extents[axis] for axis in use.axes)
            may_decide = use.accumulates or (use.fragment not in self.accumulators and extents == use.fragment.shape)
            if may_decide and use.fragment not in self.fragments:
                self.fragments[use.fragment] = layout.project(use.axes)
                settled.append(use.fragment)
        return settled

    def block(self, block: s.Block) -> Iterator[s.Stmt]:
        for stmt in block:
            if isinstance(stmt, s.Parallel):
                yield from self._distributed(stmt)
            elif isinstance(stmt, TiledGemm):
                clashes = [tile for tile, layout in _operands(stmt) if not self.fragments[tile].holds(layout)]
                yield from through_shared(stmt, clashes, self.context, self._copy)
            else:
                yield map_blocks(stmt, self.block)

    def _distributed(self, loop: s.Parallel) -> Iterator[s.Stmt]:
        layout, uses = self.loops[loop], self.uses[loop]
        misfits = {use.fragment for use in uses if not self.fragments[use.fragment].holds(layout.project(use.axes))}
        may_repeat = not layout.has_replicas or _is_repeatable(loop, misfits, self.context)
        clashes = {
            use.fragment: None
            for use in uses
            if use.fragment in misfits or (use.writes and not use.accumulates and not may_repeat)
        }
        in_replicas = may_repeat and any(use.writes and use.fragment not in clashes for use in uses)
        distributed = s.DistributedLoop(loop.vars, loop.extents, loop.body, layout, in_replicas, location=loop.location)
        return through_shared(distributed, clashes, self.context, self._copy)

    def _copy(self, copy: s.Copy) -> s.DistributedLoop:
        loop, is_filling = as_loop(copy), copy.target.buffer.space == "fragment"
        layout = self.fragments[(copy.target if is_filling else copy.source).buffer]
        if not isinstance(loop, s.Parallel):
            return s.DistributedLoop((), (), s.Block([loop]), layout, is_filling, location=copy.location)
        return s.DistributedLoop(loop.vars, loop.extents, loop.body, layout, is_filling, location=copy.location)


def _uses(loop: s.Parallel) -> Iterator[_Use]:
    for stmt in walk(loop.body):
        for writes, regions in ((False, regions_read(stmt)), (True, stmt.writes)):
            for region in (region for region in regions if region.buffer.space == "fragment"):
                axes = loop_axes(region, loop)
                assert axes is not None
                accumulates = isinstance(stmt, Accumulate) and stmt.buffer is region.buffer
                yield _Use(region.buffer, axes, writes, accumulates)


def _operands(gemm: TiledGemm) -> Iterator[tuple[Buffer, Layout]]:
    """The operands that are fragments, each with the layout in which the instruction takes it."""
    for region, layout, k_axis in ((gemm.a, gemm.tiling.a, 1), (gemm.b, gemm.tiling.b, 0)):
        if region.buffer.space == "fragment":
            steps = gemm.tiling.steps(tile_shape(region.buffer)[region.axes[k_axis]])
            yield region.buffer, as_stored(layout(steps), region)


def _is_repeatable(loop: s.Parallel, in_memory: set[Buffer], context: Context) -> bool:
    """Whether several threads that run one iteration all compute the same, while only the first changes memory.

    The loop reaches the fragments `in_memory` through shared memory.
    """
    if any(isinstance(stmt, s.Atomic) and stmt.var for stmt in walk(loop.body)):
        return False
    written = [tile for tile in buffers_written(loop.body) if tile.space in ("global", "shared") or tile in in_memory]
    read = (load.buffer for stmt in walk(loop.body) for load in loads(stmt))
    return not any(context.dependences.may_alias(a, b) for a in read for b in written)
