"""Vectorises a block's serial loops over elements, where their iterations are independent after all.

    for i in range(n): y[i] <- x[i] * 2      →      for i in parallel(n): y[i] <- x[i] * 2

Legal where each iteration alone touches what it writes. One that only sums keeps its order, and gets a warning.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from tilewright.analysis.dependences import Dependences, synchronizes
from tilewright.analysis.facts import Facts, map_blocks_with_facts
from tilewright.ir import build
from tilewright.ir.effects import jumps, regions_touched
from tilewright.ir.expressions import Apply
from tilewright.ir.operators import Op
from tilewright.ir.report import Report
from tilewright.ir.statements import Atomic, Block, For, Function, If, Let, Parallel, Stmt, Store
from tilewright.ir.traversal import substitute, walk
from tilewright.targets.cpu.fuse_loops import owns_writes
from tilewright.targets.cpu.vectorize import is_strided

_FEWEST_TRIPS = 32


def parallelize_loops(function: Function, report: Report, lanes: int) -> Function:
    dependences = Dependences.of(function)

    def visit(block: Block, facts: Facts) -> Iterator[Stmt]:
        for stmt in block:
            if isinstance(stmt, For) and _runs_along_rows(loop := _without_lone_thread(stmt), facts, lanes):
                parallel = Parallel((loop.var,), (loop.extent,), loop.body, location=loop.location)
                if not synchronizes(loop.body) and owns_writes(parallel, loop.body, loop.body, dependences, facts):
                    stmt = parallel
                elif all(_is_running_total(inner, loop) for inner in walk(loop.body) if inner.writes):
                    remedy = "Put the terms in a tile with T.Parallel, and combine them with T.reduce_sum or its like."
                    report.warn(stmt, "serial", "each step waits for the one before it", remedy)
            yield stmt if isinstance(stmt, Parallel) else map_blocks_with_facts(stmt, facts, visit)

    return replace(function, body=Block(visit(function.body, Facts())))


def _without_lone_thread(loop: For) -> For:
    def unwrapped(stmt: Stmt) -> Iterable[Stmt]:
        if isinstance(stmt, Parallel) and stmt.extents == (build.ONE,) and not any(jumps(stmt.body)):
            return substitute(stmt.body, {stmt.vars[0]: build.ZERO})
        return [stmt]

    return replace(loop, body=Block(inner for stmt in loop.body for inner in unwrapped(stmt)))


def _runs_along_rows(loop: For, facts: Facts, lanes: int) -> bool:
    statements = list(walk(loop.body))
    if facts.interval(loop.extent)[1] < _FEWEST_TRIPS or not all(
        isinstance(x, Let | Store | If | Atomic) for x in statements
    ):
        return False
    moving = [
        box for stmt in statements for box in regions_touched(stmt) if any(loop.var in i.variables for i in box.origin)
    ]
    return bool(moving) and not any(is_strided(box, loop.var, lanes) for box in moving)


def _is_running_total(stmt: Stmt, loop: For) -> bool:
    if not isinstance(stmt, Store) or any(loop.var in index.variables for index in stmt.indices):
        return False
    return isinstance(stmt.value, Apply) and stmt.value.op in (Op.ADD, Op.MIN, Op.MAX)
