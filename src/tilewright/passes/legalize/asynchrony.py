"""Completes a launch whose author has scheduled it by hand.

Its tiles and mbarriers are all there from the start, each `Wait` gets its effects, and `T.Pipelined` is a serial loop.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from tilewright.analysis.outline import without
from tilewright.analysis.roles import is_explicit
from tilewright.errors import CompileError
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.concurrency import BulkLoad, MBarrierArrive, MBarrierInit, MBarrierOp
from tilewright.ir.effects import buffers_read, regions_read, regions_touched
from tilewright.ir.expressions import Buffer
from tilewright.ir.traversal import allocated, rewrite_statements, walk


def complete_schedule(launch: s.Launch) -> s.Launch:
    if not is_explicit(launch.body):
        return launch
    statements, attached = list(walk(launch.body)), set(allocated(launch.body))
    for stmt in statements:
        if not isinstance(stmt, MBarrierOp | BulkLoad):
            for mbarrier in (region.buffer for region in regions_touched(stmt) if region.buffer.space == "mbarrier"):
                raise CompileError(f"{mbarrier.name} is an mbarrier, and holds no data", location=stmt.location)

    def effects(queue: s.Queue, touched: Callable[[s.Stmt], Iterable[s.Region]]) -> tuple[s.Region, ...]:
        groups = (stmt for stmt in statements if isinstance(stmt, s.Async) and stmt.queue == queue)
        buffers = dict.fromkeys(region.buffer for stmt in walk(groups) for region in touched(stmt))
        # A raw tensor may be out of scope at the wait.
        return tuple(
            s.Region.whole(b)
            for b in buffers
            if b.space == "shared" or (b.space == "global" and b.memory not in attached)
        )

    def rule(stmt: s.Stmt) -> Iterator[s.Stmt]:
        if isinstance(stmt, s.Wait):
            stmt = replace(
                stmt, sources=effects(stmt.queue, regions_read), targets=effects(stmt.queue, lambda x: x.writes)
            )
        yield replace(stmt, num_stages=None) if isinstance(stmt, s.For) else stmt

    opening, body = with_shared_declarations(rewrite_statements(launch.body, rule))
    zeros = (s.Fill(s.Region.whole(tile), build.const(0, tile.dtype)) for tile in _gathered_tiles(launch))
    return replace(launch, body=s.Block([*opening, *zeros, *body]))


def with_shared_declarations(body: s.Block) -> tuple[s.Block, s.Block]:
    """Splits a body into the statements that set up the block's tiles and mbarriers, and the rest."""
    opening = [
        x for x in walk(body) if isinstance(x, MBarrierInit) or (isinstance(x, s.Alloc) and not x.buffer.is_private)
    ]
    return s.Block(opening), without(body, set(opening))


def _gathered_tiles(launch: s.Launch) -> list[Buffer]:
    """The operands of which a gather may skip rows. Kernels multiply those all the same, and mask the result."""
    statements = list(walk(launch.body))
    if not any(
        (isinstance(x, s.Async) and x.queue == "copies") or (isinstance(x, MBarrierArrive) and x.after_copies)
        for x in statements
    ):
        return []
    on_data = (
        x for x in statements if isinstance(x, s.If) and (x.condition.loads or x.condition.variables - {launch.thread})
    )
    partial_writes = (region for stmt in walk(on_data) for region in stmt.writes if not region.is_whole)
    skipped = {region.buffer.memory for region in partial_writes if region.buffer.space == "shared"}
    read = buffers_read(stmt for stmt in statements if isinstance(stmt, s.TileOp | s.Parallel))
    return [tile for tile in allocated(launch.body) if tile in skipped and tile in read]
