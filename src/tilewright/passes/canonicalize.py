"""Brings a function to the form that the other passes expect."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilewright.analysis.simplify import simplify_function
from tilewright.ir import build
from tilewright.ir.affine import Affine
from tilewright.ir.concurrency import BulkLoad, Role, Roles, Synchronization
from tilewright.ir.effects import buffers_written, regions_touched
from tilewright.ir.expressions import Buffer, Cast, Const, Load, Var, static_shape
from tilewright.ir.statements import (
    Async,
    Attach,
    Binding,
    Block,
    Copy,
    Declaration,
    Fill,
    For,
    Function,
    Group,
    If,
    Launch,
    Let,
    Parallel,
    Region,
    Stmt,
    Store,
    Wait,
)
from tilewright.ir.traversal import blocks, expressions, map_blocks, rewrite_statements, walk

# Removes what cannot reach a tensor: unused bindings, tiles and variables that are never read, and empty loops.


def remove_dead_code(function: Function) -> Function:
    live = _live_names(function)

    def prune(stmt: Stmt) -> Iterator[Stmt]:
        name = _defines(stmt)
        empty = isinstance(stmt, If | For | Parallel | Group | Launch | Roles | Role) and not any(blocks(stmt))
        empty &= not (isinstance(stmt, Async) and stmt.commits)  # Waits count the empty groups too.
        if not empty and (name is None or name in live):
            yield stmt

    return replace(function, body=rewrite_statements(function.body, prune))


def _defines(stmt: Stmt) -> Var | Buffer | None:
    if isinstance(stmt, Binding | Declaration):
        return stmt.var if isinstance(stmt, Binding) else stmt.buffer
    is_store = stmt.writes and not stmt.binds and not isinstance(stmt, Synchronization | BulkLoad | Wait)
    return stmt.writes[0].buffer.memory if is_store else None


def _live_names(function: Function) -> set[Var | Buffer | None]:
    """Start from the tensors and the control flow (None), and follow what each live name is made from."""
    inputs: dict[Var | Buffer | None, set[Var | Buffer]] = {}
    for stmt in walk(function.body):
        names = inputs.setdefault(_defines(stmt), set())
        names.update(region.buffer.memory for region in regions_touched(stmt))
        names.update(var for expr in expressions(stmt) for var in expr.variables)
    pending: list[Var | Buffer | None] = [None, *function.tensors]
    pending += (stmt.buffer for stmt in walk(function.body) if isinstance(stmt, Attach))
    live = set(pending)
    while pending:
        fresh = inputs.get(pending.pop(), set()) - live
        live |= fresh
        pending += fresh
    return live


# Turns a loop that only moves elements into a copy, or a fill, so that both spellings get the same treatment.
#
#     for k, j in parallel(32, 128):
#         tile[j, k] <- x[r + k, c + j]      →      copy(x[r :+ 32, c :+ 128], tile.axes(1, 0))
#
# Legal where each loop variable steps one axis of each side by one, and nothing else in the indices varies.


def recognize_copies(function: Function) -> Function:
    attached = {stmt.buffer for stmt in walk(function.body) if isinstance(stmt, Attach)}

    def rewrite(block: Block) -> Iterator[Stmt]:
        for stmt in block:
            if not isinstance(stmt, Parallel):
                yield map_blocks(stmt, rewrite)
            elif static_shape(stmt.extents) is None and not attached.isdisjoint(buffers_written([stmt])):
                yield stmt  # A copy must allow for overlap, and would have no size for its temporary.
            else:
                yield as_copy(stmt) or stmt

    return replace(function, body=Block(rewrite(function.body)))


def as_copy(loop: Parallel) -> Copy | Fill | None:
    match loop.body:
        case [Store() as store]:
            value = store.value
        case [Let() as let, Store() as store] if not any(let.var in index.variables for index in store.indices):
            value = build.substitute(store.value, {let.var: let.value})
        case _:
            return None
    if isinstance(value, Const) and (filled := swept(store.writes[0], loop)):
        return Fill(filled, value, location=loop.location)
    load = value.value if isinstance(value, Cast) else value
    if not isinstance(load, Load):
        return None
    source, target = swept(Region.of(load), loop), swept(store.writes[0], loop)
    return Copy(source, target, location=loop.location) if source and target else None


def swept(element: Region, loop: Parallel) -> Region | None:
    """The box that an element goes through, if each of the loop's variables steps along an axis of its own."""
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


def canonicalize(function: Function) -> Function:
    function = simplify_function(function)
    function = remove_dead_code(function)
    return recognize_copies(function)
