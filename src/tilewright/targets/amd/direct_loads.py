"""gfx950's loads that go straight to the LDS, 16 bytes to a lane.

A wave always fills 1 kB in the order of its lanes, so the swizzle is applied to where each lane reads. A group is
waited for by counting the loads that follow it. That count must not depend on a branch, so past the end of the loop the
loads are still issued, with an empty buffer.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tilewright.analysis.facts import Facts, rewrite_blocks
from tilewright.analysis.simplify import simplify
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.affine import Affine
from tilewright.ir.effects import buffers_read, buffers_written
from tilewright.ir.expressions import Buffer, Expr, Var
from tilewright.ir.layouts import XorSwizzle
from tilewright.ir.traversal import replaced, walk
from tilewright.passes.software_pipeline import AsyncStages, in_iteration, rewrite_each_pipeline, staged_tiles
from tilewright.targets.amd.buffers import BufferAccess, buffer_access, cache_bits, operands
from tilewright.targets.amd.memory import Memory
from tilewright.targets.gpu.alignment import VECTOR_BYTES, Alignment
from tilewright.targets.gpu.context import Context
from tilewright.targets.gpu.evaluator import ThreadEvaluator
from tilewright.targets.gpu.shared_memory import panel_bytes, swizzled, tile_bytes, tile_shape
from tilewright.targets.gpu.vectors import bounds_check, reads_zero_outside
from tilewright.targets.llvm.values import Val


@dataclass(frozen=True, eq=False)
class DirectCopy(s.Transfer, s.TileOp):
    """A copy into one stage of a tile, which gets zeros unless the copy is `wanted`."""

    wanted: Expr = build.TRUE


@dataclass(frozen=True, eq=False)
class DirectLoad(s.Stmt):
    """The block's first lane writes at `offset` in the tile."""

    access: BufferAccess
    tile: Buffer
    offset: Expr

    @property
    def reads(self) -> tuple[s.Region, ...]:
        return (s.Region.whole(self.access.tensor),)

    @property
    def writes(self) -> tuple[s.Region, ...]:
        return (s.Region.whole(self.tile),)


@dataclass(frozen=True, eq=False)
class LoadWait(s.Stmt):
    """Waits until no more than `count` of the wave's accesses to tensors are under way."""

    count: int
    targets: tuple[s.Region, ...]

    @property
    def writes(self) -> tuple[s.Region, ...]:
        return self.targets


def select_direct_copies(body: s.Block, context: Context) -> s.Block:
    """Use direct loads in the pipelines that fill each tile by one plain copy."""
    alignment = context.alignment

    def rule(pipeline: s.Pipeline, facts: Facts) -> Sequence[s.Stmt]:
        work, facts = [x for x in pipeline.producer if not isinstance(x, s.Let)], facts.counting(pipeline.counters)
        copies = [x for x in work if isinstance(x, s.Copy) and _is_plain(x, facts, alignment, context.threads)]
        has_no_raw_address = all(map(alignment.is_aligned, buffers_read(pipeline.producer)))
        if copies != work or len(copies) != len(staged_tiles(pipeline)) or not has_no_raw_address:
            return [pipeline]
        context.report.note(pipeline, "stages", "all are in the LDS, and the loads go straight there")
        return [replaced(pipeline, {x: DirectCopy(x.source, x.target, location=x.location) for x in copies})]

    return rewrite_each_pipeline(body, context.facts, rule)


def is_direct(pipeline: s.Pipeline) -> bool:
    return any(isinstance(stmt, DirectCopy) for stmt in pipeline.producer)


def _is_plain(copy: s.Copy, facts: Facts, alignment: Alignment, threads: int) -> bool:
    tile = copy.target.buffer
    if copy.target != s.Region.whole(tile) or len(tile.shape) != 2:
        return False
    tensor, count = copy.source.buffer, VECTOR_BYTES // tile.dtype.bytes
    if tensor.dtype is not tile.dtype or not panel_bytes(tile) or tile_bytes(tile) % (threads * VECTOR_BYTES):
        return False
    row, run, lane = Var("row"), Var("run"), Var("lane")
    facts = facts.counting(
        [(row, tile.shape[0]), (run, build.floordiv(tile.shape[1], count)), (lane, build.index(count))]
    )
    point = s.Region(tensor, copy.source.indices((row, build.add(build.mul(run, count), lane))))
    return (
        alignment.is_short(tensor)
        and reads_zero_outside(tensor)
        and alignment.width(tensor, point.origin, lane, count, ()) == count
        and alignment.is_same_for(bounds_check(point, facts), lane, count, ())
    )


class DirectStages(AsyncStages):
    def start(self, iteration: Expr) -> list[s.Stmt]:
        wanted, producer = (
            build.less(iteration, self.pipeline.extent),
            in_iteration(self.pipeline, iteration, self.producer),
        )
        copies = (replace(stmt, wanted=wanted) if isinstance(stmt, DirectCopy) else stmt for stmt in producer)
        return [s.Async(s.Block(copies), location=self.location)]


def expand_direct_copies(body: s.Block, context: Context) -> s.Block:
    tiles = directly_filled(body)

    def rule(block: s.Block, facts: Facts) -> Iterator[s.Stmt]:
        for stmt in block:
            if isinstance(stmt, DirectCopy):
                yield from _loads(stmt, facts, context)
            elif isinstance(stmt, s.Wait) and buffers_written([stmt]) & tiles:
                in_a_group = sum(len(_load_starts(target.buffer, context)) for target in stmt.targets)
                yield LoadWait(stmt.pending * in_a_group, stmt.targets)
            else:
                yield stmt

    return rewrite_blocks(body, context.facts, rule) if tiles else body


def directly_filled(body: s.Block) -> set[Buffer]:
    return buffers_written(stmt for stmt in walk(body) if isinstance(stmt, DirectCopy))


def _load_starts(tile: Buffer, context: Context) -> range:
    """Where in a stage each of the loads that fill it begins. It stops at the stage's size."""
    return range(0, tile_bytes(tile) // tile_shape(tile)[0], context.threads * VECTOR_BYTES)


def _loads(copy: DirectCopy, facts: Facts, context: Context) -> Iterator[DirectLoad]:
    tile, facts = copy.target.buffer, facts.assuming(copy.wanted)
    rows, panel, size, starts = tile_shape(tile)[1], panel_bytes(tile), tile.dtype.bytes, _load_starts(tile, context)
    assert isinstance(tile.swizzle, XorSwizzle)
    for start in starts:
        plain = swizzled(tile.swizzle, Affine.of(context.thread) * VECTOR_BYTES + start, facts).expr
        row, number = build.floormod(build.floordiv(plain, panel), rows), build.floordiv(plain, rows * panel)
        column = build.floordiv(build.add(build.mul(number, panel), build.floormod(plain, panel)), size)
        point = replace(copy.source, origin=copy.source.indices([simplify(x, facts) for x in (row, column)]))
        condition = build.all_of([copy.wanted, bounds_check(point, facts)])
        access = buffer_access(point, condition, {context.thread}, facts, context)
        assert access
        yield DirectLoad(access, tile, build.add(build.mul(copy.target.origin[0], starts.stop), start))


def emit_direct_load(load: DirectLoad, first_lane: Val, memory: Memory, evaluator: ThreadEvaluator) -> None:
    descriptor, offset = operands(load.access, memory.code, evaluator)
    target = evaluator.in_tile(load.tile, Affine.of(load.offset))
    place = memory.pointer(replace(target, base=target.base + first_lane * VECTOR_BYTES))
    arguments: list[Val | int] = [descriptor, place, VECTOR_BYTES, offset, 0, 0, cache_bits(load.access.cache, True)]
    memory.code.amdgcn("raw.ptr.buffer.load.lds", arguments, notes=memory.in_flight)
