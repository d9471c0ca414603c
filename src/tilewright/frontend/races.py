"""Refuses programs whose result would depend on how `T.Parallel` iterations are dealt out."""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import replace

from tilewright.errors import CompileError
from tilewright.frontend.collisions import Iterations
from tilewright.frontend.tracer import tracer
from tilewright.ir import build
from tilewright.ir.effects import buffers_written
from tilewright.ir.expressions import Buffer
from tilewright.ir.statements import Alloc, Block, For, If, Parallel, Stmt, Store, While
from tilewright.ir.traversal import allocated, blocks, loads, rewrite_statements, substitute, walk


def refuse_accumulation(loop: Parallel, reducers: Container[Buffer]) -> None:
    """Refuse `Total[i] += x[i, j]`: an update that several iterations are certain to make, outside a fragment."""
    iterations = Iterations(loop, tracer().facts.extents)
    for write in iterations.writes:
        store, nest = write.stmt, write.nest
        if not isinstance(store, Store) or store.buffer in reducers or store.buffer.space == "fragment":
            continue
        if write.may_be_skipped or not iterations.is_update(store):
            continue
        extents = (extent for var, extent in nest.extents.items() if var not in loop.vars)
        addressing = iterations.sources(*store.indices, *nest.conditions, *extents)
        if racing := [var for var in iterations.repeated if var not in addressing]:
            problem, serial = f"every iteration over `{racing[0].name}` updates", f"Loop over `{racing[0].name}`"
        elif iterations.collide([write], iterations.repeated, surely=True):
            problem, serial = "several iterations update", "Loop over them"
        else:
            continue
        raise CompileError(
            f"{problem} the same element of {store.buffer.name}, and the iterations of T.Parallel are unordered",
            f"{serial} with T.serial, accumulate in a T.alloc_fragment, or use an atomic or T.reduce_sum.",
            store.location,
        )


def privatize_variables(body: Block) -> Block:
    """Give each iteration its own copy of an outer `T.alloc_var` that a `T.Parallel` uses as a temporary."""
    _check_partial_values(body, frozenset())

    def privatize(stmt: Stmt) -> Iterable[Stmt]:
        if isinstance(stmt, Parallel) and (outer := outer_variables(stmt)):
            copies = {variable: replace(variable) for variable in outer}
            declarations = [
                made
                for copy in copies.values()
                for made in (Alloc(copy), Store(copy, (), build.const(0, copy.dtype), location=stmt.location))
            ]
            stmt = replace(stmt, body=Block([*declarations, *substitute(stmt.body, {}, copies)]))
        return [stmt]

    return rewrite_statements(body, privatize)


def outer_variables(loop: Parallel) -> list[Buffer]:
    inner = set(allocated(loop.body))
    stored = dict.fromkeys(stmt.buffer for stmt in walk(loop.body) if isinstance(stmt, Store))
    return [buffer for buffer in stored if buffer.space == "var" and buffer not in inner]


def _check_partial_values(block: Block, partial: frozenset[Buffer]) -> frozenset[Buffer]:
    """Follow which variables hold whatever one thread's share of some iterations left in them."""
    for stmt in block:
        if isinstance(stmt, For | While | Parallel):
            # A store in the body may not have run yet, and what the body leaves comes round again.
            loops = (inner for inner in walk([stmt]) if isinstance(inner, Parallel))
            partial = partial.union(*map(outer_variables, loops)) & (partial | buffers_written([stmt]))
        for load in loads(stmt):
            if load.buffer in partial:
                raise CompileError(
                    f"`{load.buffer.name}` is updated inside T.Parallel, so here it would hold one thread's part",
                    "To combine iterations, fill a tile and use T.reduce_sum or T.reduce_max, or loop with T.serial.",
                    stmt.location,
                )
        outcomes = [_check_partial_values(inner, partial) for inner in blocks(stmt)]
        if isinstance(stmt, If):
            partial = outcomes[0] | outcomes[1]
        elif isinstance(stmt, Store):
            partial -= {stmt.buffer}
    return partial
