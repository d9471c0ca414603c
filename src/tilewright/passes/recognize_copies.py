"""Turns a loop that only moves elements into a copy, or a fill, so that both spellings get the same treatment.

    for k, j in parallel(32, 128):
        tile[j, k] <- x[r + k, c + j]      →      copy(x[r :+ 32, c :+ 128], tile.axes(1, 0))

Legal where each loop variable steps one axis of each side by one, and nothing else in the indices varies.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilewright.ir import build
from tilewright.ir.affine import Affine
from tilewright.ir.effects import buffers_written
from tilewright.ir.expressions import Cast, Const, Load, static_shape
from tilewright.ir.statements import Attach, Block, Copy, Fill, Function, Let, Parallel, Region, Stmt, Store
from tilewright.ir.traversal import map_blocks, walk


def recognize_copies(function: Function) -> Function:
    attached = {stmt.buffer for stmt in walk(function.body) if isinstance(stmt, Attach)}

    def rewrite(block: Block) -> Iterator[Stmt]:
        for stmt in block:
            if not isinstance(stmt, Parallel):
                yield map_blocks(stmt, rewrite)
            elif static_shape(stmt.extents) is None and not attached.isdisjoint(buffers_written([stmt])):
                yield stmt  # A copy must allow for overlap, and would have no size for its temporary.
            else:
                yield _as_copy(stmt) or stmt

    return replace(function, body=Block(rewrite(function.body)))


def _as_copy(loop: Parallel) -> Copy | Fill | None:
    match loop.body:
        case [Store() as store]:
            value = store.value
        case [Let() as let, Store() as store] if not any(let.var in index.variables for index in store.indices):
            value = build.substitute(store.value, {let.var: let.value})
        case _:
            return None
    if isinstance(value, Const) and (filled := _swept(store.writes[0], loop)):
        return Fill(filled, value, location=loop.location)
    load = value.value if isinstance(value, Cast) else value
    if not isinstance(load, Load):
        return None
    source, target = _swept(Region.of(load), loop), _swept(store.writes[0], loop)
    return Copy(source, target, location=loop.location) if source and target else None


def _swept(element: Region, loop: Parallel) -> Region | None:
    axes, indices = [], element.origin
    for var in loop.vars:
        steps = [Affine.of(index).step(var) for index in indices]
        if steps.count(1) != 1 or steps.count(0) != len(steps) - 1:
            return None
        axes.append(steps.index(1))
    if len(set(axes)) != len(axes) or any(index.loads for index in indices):
        return None
    origin = tuple(build.substitute(index, dict.fromkeys(loop.vars, build.ZERO)) for index in indices)
    return replace(element, origin=origin, axes=tuple(axes), shape=loop.extents)
