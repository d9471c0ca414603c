"""Finds the fragments that nothing spreads over the threads, and in one element of which each stores its own value.

A GPU gives every thread a whole copy of such a fragment, and programs use that.
"""

from __future__ import annotations

from tilewright.frontend.collisions import Iterations
from tilewright.frontend.tracer import Tracer
from tilewright.ir import statements as s
from tilewright.ir.effects import regions_touched
from tilewright.ir.expressions import Buffer, Expr, Var
from tilewright.ir.traversal import allocated, blocks, walk
from tilewright.ir.uniformity import Uniformity


def replicated_fragments(launch: s.Launch, trace: Tracer) -> list[Buffer]:
    if not (fragments := [tile for tile in allocated(launch.body) if tile.space == "fragment"]):
        return []
    varying = Uniformity(launch).varying | {stmt.binds for stmt in walk(launch.body) if isinstance(stmt, s.Atomic)}
    spread, scratch = {*trace.reducers, *trace.owners}, set()
    loops = (Iterations(stmt, {}) for stmt in walk(launch.body) if isinstance(stmt, s.Parallel))
    updates = {stmt for loop in loops for stmt, *_ in loop.writes if stmt.buffer in fragments and loop.is_update(stmt)}

    def visit(block: s.Block, lanes: frozenset[Var], in_branch: bool) -> None:
        for stmt in block:
            if isinstance(stmt, s.Let) and differs(stmt.value, lanes):
                varying.add(stmt.var)
            for region in regions_touched(stmt):
                is_collective = isinstance(stmt, s.Gemm | s.Reduce | s.Scan | s.Atomic) or region.buffer.base
                if is_collective or any(differs(index, lanes) for index in region.origin):
                    spread.add(region.buffer.memory)
            if isinstance(stmt, s.Store) and not in_branch and differs(stmt.value, lanes) and stmt not in updates:
                scratch.add(stmt.buffer)
            if isinstance(stmt, s.Copy) and any(differs(start, lanes) for start in stmt.source.origin):
                scratch.add(stmt.target.buffer)
            for inner in blocks(stmt):
                more = stmt.vars if isinstance(stmt, s.Parallel) and stmt.vars[0] not in trace.copying_loops else ()
                visit(inner, lanes.union(more), in_branch or (isinstance(stmt, s.If) and bool(lanes)))

    def differs(expr: Expr, lanes: frozenset[Var]) -> bool:
        names = [*expr.variables, *(load.buffer for load in expr.loads)]
        return not (varying.isdisjoint(names) and lanes.isdisjoint(names))

    visit(launch.body, frozenset(), False)
    return [tile for tile in fragments if tile in scratch and tile not in spread]
