"""Keeps the number of a ring's slot in range, so that the instructions that check nothing can take it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from tilewright.analysis.facts import Facts, map_blocks_with_facts
from tilewright.analysis.roles import is_explicit
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.concurrency import BulkLoad, MBarrierOp
from tilewright.ir.traversal import map_parts
from tilewright.targets.gpu.context import Context


def clamp_slots(body: s.Block, context: Context) -> s.Block:
    def visit(block: s.Block, facts: Facts, is_bulk: bool = False) -> Iterator[s.Stmt]:
        def clamped(region: s.Region) -> s.Region:
            origin = (
                at if axis in region.axes or facts.proves_in_range(at, size) else build.clamp(at, 0, build.sub(size, 1))
                for axis, (at, size) in enumerate(zip(region.origin, region.buffer.shape, strict=True))
            )
            return replace(region, origin=tuple(origin)) if region.buffer.space in ("shared", "mbarrier") else region

        for stmt in block:
            holds_bulk = isinstance(stmt, BulkLoad) or (isinstance(stmt, s.Async) and stmt.queue == "stores")
            stmt = map_blocks_with_facts(stmt, facts, partial(visit, is_bulk=holds_bulk))
            is_unchecked = isinstance(stmt, s.Gemm | MBarrierOp | BulkLoad) or (is_bulk and isinstance(stmt, s.Copy))
            yield map_parts(stmt, region=clamped) if is_unchecked else stmt

    return s.Block(visit(body, context.facts)) if is_explicit(body) else body
