"""Lets the reading of a block's input overlap the work of the block before it.

    for j in parallel(n): t[j] <- x[b, j]              for j in parallel(n): t[j] <- x[b, j]
    for j in parallel(n): t[j] <- exp(t[j])     →      for j in parallel(n): t[j] <- exp(t[j]); prefetch(x[b + 1, j])

A block that reads a row, works on it and writes it would leave the memory idle for all but the first of those. A
worker's next block is most often the next along the grid's first axis; in a loop, the next iteration plays that part.
Always legal.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.ir import build
from tilewright.ir.affine import Affine
from tilewright.ir.effects import regions_read
from tilewright.ir.expressions import Buffer, Expr, Var
from tilewright.ir.statements import Block, For, Function, Gemm, Launch, Parallel, Prefetch, Region, Stmt
from tilewright.ir.traversal import bound_variables, expressions, rewrite_statements, walk
from tilewright.passes.report import Report
from tilewright.targets.cpu.cost import operations
from tilewright.targets.cpu.vectorize import is_strided


def overlap_reads(function: Function, report: Report) -> Function:
    def rule(stmt: Stmt) -> list[Stmt]:
        is_candidate = isinstance(stmt, For) or (isinstance(stmt, Launch) and stmt.order is None)
        if (
            isinstance(stmt, For | Launch)
            and is_candidate
            and not any(isinstance(inner, Gemm) for inner in walk(stmt.body))
        ):
            stmt = replace(stmt, body=_overlapped(stmt.body, stmt.counters[0][0], report))
        return [stmt]

    return replace(function, body=rewrite_statements(function.body, rule))


def _overlapped(block: Block, turn: Var, report: Report) -> Block:
    loops = [stmt for stmt in block if isinstance(stmt, Parallel)]
    inputs = {loop: _rows_read(loop, turn) for loop in loops}
    seen: set[Buffer] = set()
    for loop in loops:  # Only the first reading of a tensor waits for memory.
        inputs[loop] = [row for row in inputs[loop] if row.buffer not in seen]
        seen.update(row.buffer for row in inputs[loop])
    busiest: dict[tuple[Expr, ...], tuple[int, Parallel]] = {}
    hosts: dict[Parallel, Parallel] = {}
    for loop in reversed(
        loops
    ):  # A loop's host is the busiest of its shape, among the later ones that wait for nothing.
        if not inputs[loop]:
            work = operations(expr for stmt in walk(loop.body) for expr in expressions(stmt))
            busiest[loop.extents] = max(busiest.get(loop.extents, (work, loop)), (work, loop), key=lambda pair: pair[0])
        elif loop.extents in busiest:
            hosts[loop] = busiest[loop.extents][1]
    hints: dict[Stmt, list[Stmt]] = {}
    for loop, host in reversed(hosts.items()):
        moved: dict[Expr, Expr] = {**dict(zip(loop.vars, host.vars, strict=True)), turn: build.add(turn, 1)}
        for row in inputs[loop]:
            ahead = Region(row.buffer, tuple(build.substitute(index, moved) for index in row.origin))
            hints.setdefault(host, []).append(Prefetch(ahead, location=host.location))
            report.note(host, "prefetched", f"meanwhile, the next tile of {row.buffer.name} is fetched")
    return Block(
        replace(stmt, body=Block([*hints[stmt], *stmt.body])) if isinstance(stmt, Parallel) and stmt in hints else stmt
        for stmt in block
    )


def _rows_read(loop: Parallel, turn: Var) -> list[Region]:
    """Elements of tensors that the loop runs along, and that lie elsewhere at the next turn."""
    inner = bound_variables(loop.body)
    elements = dict.fromkeys(
        box for stmt in walk(loop.body) for box in regions_read(stmt) if box.buffer.space == "global"
    )
    return [
        element
        for element in elements
        if not any(index.loads or index.variables & inner for index in element.origin)
        and any(Affine.of(index).step(turn) for index in element.origin)
        and any(loop.vars[-1] in index.variables for index in element.origin)
        and not is_strided(element, loop.vars[-1])
    ]
