"""gfx950's loads that go straight to the LDS, 16 bytes to a lane.

A wave always fills 1 kB in the order of its lanes, so the swizzle is applied to where each lane reads. A group is
waited for by counting the loads that follow it. That count must not depend on a branch, so past the end of the loop the
loads are still issued, with an empty buffer.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tilewright.analysis.facts import Facts, rewrite_blocks
from tilewright.analysis.simplify import simplify
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.affine import Affine
from tilewright.ir.effects import buffers_read
from tilewright.ir.expressions import Buffer, Expr, Var
from tilewright.passes.software_pipeline import Pipeline, asynchronous
from tilewright.targets.amd.buffers import BufferAccess, buffer_access, cache_bits, operands
from tilewright.targets.amd.memory import Memory
from tilewright.targets.amd.swizzles import Swizzle
from tilewright.targets.gpu.alignment import VECTOR_BYTES, Alignment
from tilewright.targets.gpu.evaluator import ThreadEvaluator
from tilewright.targets.gpu.nodes import Landing
from tilewright.targets.gpu.plan import Plan
from tilewright.targets.gpu.shared_memory import panel_bytes, tile_bytes, tile_shape
from tilewright.targets.gpu.transfers import bounds_check, reads_zero_outside
from tilewright.targets.llvm.builder import Val


@dataclass(frozen=True, eq=False)
class DirectCopy(s.TileOp):
    """Into one stage of a tile, which gets zeros unless the copy is `wanted`."""

    source: s.Region
    target: s.Region
    wanted: Expr

    @property
    def reads(self) -> tuple[s.Region, ...]:
        return (self.source,)

    @property
    def writes(self) -> tuple[s.Region, ...]:
        return (self.target,)


@dataclass(frozen=True, eq=False)
class DirectLoad(s.Stmt):
    """The block's first lane writes at `offset` in the tile."""

    access: BufferAccess
    tile: Buffer
    offset: Expr


@dataclass(frozen=True, eq=False)
class LoadWait(s.Stmt):
    """Until no more than `count` of the wave's accesses to tensors are under way."""

    count: int


def can_load_directly(pipeline: Pipeline, alignment: Alignment, threads: int) -> bool:
    copies, facts = (
        [x for x in pipeline.early if not isinstance(x, s.Let)],
        pipeline.facts.counting(pipeline.loop.counters),
    )
    is_safe = all(alignment.is_aligned(tensor) for tensor in buffers_read(pipeline.early))  # It is at no raw address.
    return (
        is_safe and len(copies) == len(pipeline.tiles) and all(_is_plain(x, facts, alignment, threads) for x in copies)
    )


def _is_plain(copy: s.Stmt, facts: Facts, alignment: Alignment, threads: int) -> bool:
    if (
        not isinstance(copy, s.Copy)
        or copy.target != s.Region.whole(tile := copy.target.buffer)
        or len(tile.shape) != 2
    ):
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


def direct_pipeline(pipeline: Pipeline) -> Iterator[s.Stmt]:
    def copies_at(early: s.Block, iteration: Expr) -> s.Block:
        wanted = build.less(iteration, pipeline.loop.extent)
        return s.Block(
            DirectCopy(stmt.source, stmt.target, wanted, location=stmt.location) if isinstance(stmt, s.Copy) else stmt
            for stmt in pipeline.at(early, iteration)
        )

    return asynchronous(pipeline, copies_at)


def expand_direct_copies(body: s.Block, plan: Plan) -> s.Block:
    def rule(block: s.Block, facts: Facts) -> Iterator[s.Stmt]:
        loads = {stmt: list(_loads(stmt, facts, plan)) for stmt in block if isinstance(stmt, DirectCopy)}
        for stmt in block:
            if isinstance(stmt, Landing) and stmt.sources:
                yield LoadWait(stmt.pending * sum(map(len, loads.values())))
            else:
                yield from loads[stmt] if isinstance(stmt, DirectCopy) else [stmt]

    return rewrite_blocks(body, plan.facts, rule)


def _loads(copy: DirectCopy, facts: Facts, plan: Plan) -> Iterator[DirectLoad]:
    tile, facts = copy.target.buffer, facts.assuming(copy.wanted)
    (stages, rows, _), panel, size = tile_shape(tile), panel_bytes(tile), tile.dtype.bytes
    swizzle, stage_bytes = plan.swizzles.setdefault(tile, Swizzle(VECTOR_BYTES, ())), tile_bytes(tile) // stages
    for start in range(0, stage_bytes, plan.threads * VECTOR_BYTES):
        plain = swizzle(Affine.of(plan.thread) * VECTOR_BYTES + start, facts).expr
        row, number = build.floormod(build.floordiv(plain, panel), rows), build.floordiv(plain, rows * panel)
        column = build.floordiv(build.add(build.mul(number, panel), build.floormod(plain, panel)), size)
        point = replace(copy.source, origin=copy.source.indices([simplify(x, facts) for x in (row, column)]))
        condition = build.all_of([copy.wanted, bounds_check(point, facts)])
        access = buffer_access(point, condition, {plan.thread}, facts, plan)
        assert access
        yield DirectLoad(access, tile, build.add(build.mul(copy.target.origin[0], stage_bytes), start))


def emit_direct_load(load: DirectLoad, first_lane: Val, memory: Memory, evaluator: ThreadEvaluator) -> None:
    descriptor, offset = operands(load.access, memory.code, evaluator)
    target = evaluator.in_tile(load.tile, Affine.of(load.offset))
    place = memory.pointer(replace(target, base=target.base + first_lane * VECTOR_BYTES))
    arguments: list[Val | int] = [descriptor, place, VECTOR_BYTES, offset, 0, 0, cache_bits(load.access.cache, True)]
    memory.code.amdgcn("raw.ptr.buffer.load.lds", arguments, notes=memory.in_flight)
