"""Gives a tile to each operand that a parallel loop walks against the grain, so that it is transposed in registers.

    for i, j in parallel(64, 64):               copy(x[0 :+ 64, 0 :+ 64].axes(1, 0), tile)
        y[i, j] <- 2 * x[j, i] + z[i, j]    →   for i, j in parallel(64, 64): y[i, j] <- 2 * tile[i, j] + z[i, j]

A store goes through a tile likewise. Legal where every iteration makes the access, and the loop neither writes what
such a load may read nor touches otherwise what such a store may write.
"""

from __future__ import annotations

import math
from dataclasses import replace

from tilewright.analysis.dependences import Dependences
from tilewright.ir.effects import regions_touched
from tilewright.ir.expressions import static_shape
from tilewright.ir.statements import Alloc, Copy, For, Function, If, Let, Parallel, Region, Stmt, Store
from tilewright.ir.traversal import allocated, bound_variables, relocator, rewrite_statements, walk
from tilewright.passes.canonicalize import swept
from tilewright.targets.cpu.copies import MAX_STAGED, staging_tile
from tilewright.targets.cpu.layout import contiguous_axis
from tilewright.targets.cpu.vectorize import lane_variable

_PLAIN = Let | Store | Alloc | If | For


def stage_transposes(function: Function, lanes: int) -> Function:
    dependences = Dependences.of(function)

    def rule(stmt: Stmt) -> list[Stmt]:
        return _with_tiles(stmt, dependences, lanes) if isinstance(stmt, Parallel) and len(stmt.vars) > 1 else [stmt]

    return replace(function, body=rewrite_statements(function.body, rule))


def _with_tiles(loop: Parallel, dependences: Dependences, lanes: int) -> list[Stmt]:
    shape, is_plain = static_shape(loop.extents), all(isinstance(stmt, _PLAIN) for stmt in walk(loop.body))
    if not shape or math.prod(shape) > MAX_STAGED or not is_plain:
        return [loop]
    if (var := lane_variable(loop, lanes)) is None or shape[along := loop.vars.index(var)] < lanes:
        return [loop]
    before: list[Stmt] = []
    after: list[Stmt] = []
    moved: dict[Region, Region] = {}
    for stmt in loop.body:
        for element in regions_touched(stmt):
            box, is_store = swept(element, loop), element in stmt.writes
            if box is None or (across := contiguous_axis(box)) is None or across == along or shape[across] < lanes:
                continue
            if element not in moved and _may_be_staged(element, loop, dependences, is_store=is_store):
                tile = staging_tile(box, along)
                moved[element] = Region(tile.buffer, tile.indices(loop.vars))
                before.append(Alloc(tile.buffer))
                if is_store:
                    after.append(Copy(tile, box, location=loop.location))
                else:
                    before.append(Copy(box, tile, location=loop.location))
    if not moved:
        return [loop]
    relocate = relocator(lambda element: moved.get(element, element))
    return [*before, replace(loop, body=rewrite_statements(loop.body, lambda stmt: [relocate(stmt)])), *after]


def _may_be_staged(element: Region, loop: Parallel, dependences: Dependences, *, is_store: bool) -> bool:
    inner = bound_variables(loop.body)
    if element.buffer in allocated(loop.body) or any(index.variables & inner for index in element.origin):
        return False
    accesses = (other for stmt in walk(loop.body) for other in (regions_touched(stmt) if is_store else stmt.writes))
    conflicts = [other for other in accesses if dependences.may_alias(element.buffer, other.buffer)]
    return conflicts == ([element] if is_store else [])
