"""A CPU's look-ahead: prefetches for the copies whose next place the hardware cannot guess.

    for k in range(n, num_stages=2):           for k in range(n, num_stages=2):
        page = table[k]                 →          if k + 1 < n: next = table[k + 1]; prefetch(x[next, 0 :+ 512])
        copy(x[page, 0 :+ 512], tile)              page = table[k]; copy(x[page, 0 :+ 512], tile)

Tiles that follow one another are left to the hardware's prefetcher and the micro-kernels' own. Always legal.
"""

from __future__ import annotations

import math
from contextlib import ExitStack
from dataclasses import replace

from tilewright.ir import build
from tilewright.ir.expressions import Var, static_shape
from tilewright.ir.statements import Block, Copy, For, Function, If, Let, Prefetch, Region, Stmt
from tilewright.ir.traversal import (
    renewed,
    rewrite_statements,
    substitute,
    walk,
)
from tilewright.passes.lookahead import Producers, rewrite_pipelines, stage_count
from tilewright.passes.outline import excerpt
from tilewright.passes.report import Report
from tilewright.targets.cpu import layout
from tilewright.targets.cpu.lanes import Scope

# Below this, out-of-order execution looks as far ahead. Above it, the hardware has time to see the stream.
_WORTHWHILE_BYTES = range(512, 8193)


def indirect_copies(loop: Stmt) -> list[Copy]:
    """The copies from a tensor whose place a loop reads from memory."""
    loaded = {stmt.var for stmt in walk([loop]) if isinstance(stmt, Let)}
    copies = (stmt for stmt in walk([loop]) if isinstance(stmt, Copy) and stmt.source.buffer.space == "global")
    return [copy for copy in copies if any(start.variables & loaded for start in copy.source.origin)]


def prefetch_ahead(function: Function, report: Report) -> Function:
    return rewrite_pipelines(function, report, lambda loop, producers, *_: [_prefetching(loop, producers, report)])


def _prefetching(loop: For, producers: Producers, report: Report) -> For:
    moved = set(walk(producers))
    indirect = [copy for copy in indirect_copies(loop) if copy in moved]
    copies = dict.fromkeys(copy for copy in indirect if _is_worthwhile(copy.source))
    if not copies:
        unless = ", as a prefetch pays only for a contiguous 512 to 8,192 bytes" * bool(indirect)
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


def emit_prefetch(region: Region, scope: Scope) -> None:
    if scope.lanes:  # One element for each lane, side by side.
        first = replace(scope, lanes=None).address(region.buffer, region.origin)
        for line in range(0, scope.lanes.count * region.buffer.dtype.bytes, layout.CACHE_LINE):
            first.offset(line).prefetch()
        return
    scope, position, along = scope.nested(), [Var("x") for _ in region.shape], layout.contiguous_axis(region)
    with ExitStack() as loops:
        for axis in sorted(range(len(position)), key=lambda axis: axis == along):
            step = layout.CACHE_LINE // region.buffer.dtype.bytes if axis == along else 1
            # A run that starts inside a line reaches into one more.
            stop = scope(region.shape[axis]) + (step - 1)
            scope.values[position[axis]] = loops.enter_context(scope.code.count(stop, step=step))
        scope.address(region.buffer, region.indices(position)).prefetch()
