"""The passes that prefetch."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from tilewright.analysis.cost import instruction_count
from tilewright.analysis.lookahead import Producers, rewrite_pipelines, stage_count
from tilewright.analysis.outline import excerpt
from tilewright.ir import build
from tilewright.ir.affine import Affine
from tilewright.ir.effects import regions_read
from tilewright.ir.expressions import Buffer, Expr, Var, static_shape
from tilewright.ir.report import Report
from tilewright.ir.statements import (
    Atomic,
    Block,
    Copy,
    For,
    Function,
    Gemm,
    If,
    Launch,
    Let,
    Parallel,
    Prefetch,
    Region,
    Stmt,
)
from tilewright.ir.traversal import (
    bound_variables,
    renewed,
    rewrite_statements,
    substitute,
    walk,
)
from tilewright.targets.cpu import layout
from tilewright.targets.cpu.atomics import takes_lock
from tilewright.targets.cpu.lanes import Scope
from tilewright.targets.cpu.vectorize import is_strided

# A CPU's look-ahead: prefetches for the copies whose next place the hardware cannot guess.
#
#     for k in range(n, num_stages=2):           for k in range(n, num_stages=2):
#         page = table[k]                 →          if k + 1 < n: next = table[k + 1]; prefetch(x[next, 0 :+ 512])
#         copy(x[page, 0 :+ 512], tile)              page = table[k]; copy(x[page, 0 :+ 512], tile)
#
# Tiles that follow one another are left to the hardware's prefetcher and the micro-kernels' own. Always legal.


# Below this, out-of-order execution looks as far ahead. Above it, the hardware has time to see the stream.
_WORTHWHILE_BYTES = range(512, 8193)
_WIDEST_VECTOR = 16


def indirect_copies(loop: Stmt) -> list[Copy]:
    """The copies from a tensor whose place a loop reads from memory."""
    loaded = {stmt.var for stmt in walk([loop]) if isinstance(stmt, Let)}
    copies = (stmt for stmt in walk([loop]) if isinstance(stmt, Copy) and stmt.source.buffer.space == "global")
    return [copy for copy in copies if any(start.variables & loaded for start in copy.source.origin)]


def prefetch_ahead(function: Function, report: Report) -> Function:
    return rewrite_pipelines(function, report, partial(_prefetching, report=report))


def _prefetching(loop: For, producers: Producers, report: Report) -> For:
    moved = set(walk(producers))
    indirect = [copy for copy in indirect_copies(loop) if copy in moved]
    copies = dict.fromkeys(copy for copy in indirect if _is_worthwhile(copy.source))
    if not copies:
        unless = ", as a prefetch pays only for a contiguous 512 to 8,192 bytes" if indirect else ""
        report.note(loop, "pipelined", f"its copies can run ahead, and are left to the hardware{unless}")
        return loop
    distance = stage_count(loop) - 1
    names = ", ".join(dict.fromkeys(copy.source.buffer.name for copy in copies))
    report.note(loop, "pipelined", f"the tiles of {names} are prefetched {distance} ahead")

    def hint(stmt: Stmt) -> list[Stmt]:
        if isinstance(stmt, Copy) and stmt in copies:
            return [Prefetch(stmt.source, location=stmt.location)]
        return [] if any(region.buffer.space == "shared" for region in stmt.writes) else [stmt]

    needs = excerpt(loop.body, (stmt for stmt in producers if not copies.keys().isdisjoint(walk([stmt]))))
    ahead = build.add(loop.var, distance)
    hints = renewed(substitute(rewrite_statements(needs, hint), {loop.var: ahead}))
    return replace(loop, body=Block([If(build.less(ahead, loop.extent), hints), *loop.body]))


def _is_worthwhile(region: Region) -> bool:
    shape, axis = static_shape(region.shape), layout.contiguous_axis(region)
    return shape is not None and axis is not None and math.prod(shape) * region.buffer.dtype.bytes in _WORTHWHILE_BYTES


def emit_prefetch(hint: Prefetch, scope: Scope) -> None:
    region = hint.region
    if scope.lanes:  # One element for each lane, side by side.
        first = replace(scope, lanes=None).address(region.buffer, region.origin)
        for line in range(0, scope.lanes.count * region.buffer.dtype.bytes, layout.CACHE_LINE):
            first.offset(line).prefetch(to_write=hint.to_write)
        return
    scope, position, along = scope.nested(), [Var("x") for _ in region.shape], layout.contiguous_axis(region)
    with ExitStack() as loops:
        for axis in sorted(range(len(position)), key=lambda axis: axis == along):
            step = layout.CACHE_LINE // region.buffer.dtype.bytes if axis == along else 1
            # A run that starts inside a line reaches into one more.
            stop = scope(region.shape[axis]) + (step - 1)
            scope.values[position[axis]] = loops.enter_context(scope.code.count(stop, step=step))
        scope.address(region.buffer, region.indices(position)).prefetch(to_write=hint.to_write)


# Lets the reading of a block's input overlap the work of the block before it.
#
#     for j in parallel(n): t[j] <- x[b, j]              for j in parallel(n): t[j] <- x[b, j]
#     for j in parallel(n): t[j] <- exp(t[j])     →      for j in parallel(n): t[j] <- exp(t[j]); prefetch(x[b + 1, j])
#
# A block that reads a row, works on it and writes it would leave the memory idle for all but the first of those. A
# worker's next block is most often the next along the grid's first axis; in a loop, the next iteration plays that part.
# The next row that is updated under a lock is fetched likewise, since a lock waits for each access before it.
# Always legal.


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


def _overlapped(block: Block, counter: Var, report: Report) -> Block:
    loops = [stmt for stmt in block if isinstance(stmt, Parallel)]
    inputs = {loop: _rows_read(loop, counter) for loop in loops}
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
            work = instruction_count(loop.body)
            busiest[loop.extents] = max(busiest.get(loop.extents, (work, loop)), (work, loop), key=lambda pair: pair[0])
        elif loop.extents in busiest:
            hosts[loop] = busiest[loop.extents][1]
    hints: dict[Stmt, list[Stmt]] = {}
    for loop, host in reversed(hosts.items()):
        moved: dict[Expr, Expr] = {**dict(zip(loop.vars, host.vars, strict=True)), counter: build.add(counter, 1)}
        for row in inputs[loop]:
            ahead = Region(row.buffer, tuple(build.substitute(index, moved) for index in row.origin))
            hints.setdefault(host, []).append(Prefetch(ahead, location=host.location))
            report.note(host, "prefetched", f"meanwhile, the next tile of {row.buffer.name} is fetched")
    for loop in loops:
        for row in _next_locked_rows(loop, block, counter):
            hints.setdefault(loop, []).append(Prefetch(row, to_write=True, location=loop.location))
    return Block(
        replace(stmt, body=Block([*hints[stmt], *stmt.body])) if isinstance(stmt, Parallel) and stmt in hints else stmt
        for stmt in block
    )


def _rows_read(loop: Parallel, counter: Var) -> list[Region]:
    """Elements of tensors that the loop runs along, and that lie elsewhere at the next iteration."""
    inner = bound_variables(loop.body)
    elements = dict.fromkeys(
        box for stmt in walk(loop.body) for box in regions_read(stmt) if box.buffer.space == "global"
    )
    return [
        element
        for element in elements
        if not any(index.loads or index.variables & inner for index in element.origin)
        and any(Affine.of(index).step(counter) for index in element.origin)
        and any(loop.vars[-1] in index.variables for index in element.origin)
        and not is_strided(element, loop.vars[-1], _WIDEST_VECTOR)
    ]


def _next_locked_rows(loop: Parallel, block: Block, counter: Var) -> Iterator[Region]:
    """Only those whose place comes from a tensor. The hardware follows the others."""
    inner, values = bound_variables(loop.body), dict[Expr, Expr]()
    for stmt in walk([*(let for let in block if isinstance(let, Let)), *loop.body]):
        if isinstance(stmt, Let):
            values[stmt.var] = build.substitute(stmt.value, values)
        elif isinstance(stmt, Atomic) and takes_lock(stmt):
            row = Region(stmt.buffer, tuple(build.substitute(index, values) for index in stmt.indices))
            spaces = {load.buffer.space for index in row.origin for load in index.loads}
            used = {var for index in row.origin for var in index.variables}
            step = next((var for var in (*loop.vars[-2::-1], counter) if var in used), None)
            is_row = loop.vars[-1] in used and not is_strided(row, loop.vars[-1], _WIDEST_VECTOR)
            if step and is_row and spaces == {"global"} and not used & inner:
                yield replace(row, origin=tuple(build.substitute(i, {step: build.add(step, 1)}) for i in row.origin))
