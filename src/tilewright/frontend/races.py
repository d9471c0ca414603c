"""Refuses programs whose result would depend on how `T.Parallel` iterations are dealt out."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from tilewright.errors import CompileError
from tilewright.ir import build
from tilewright.ir.effects import buffers_written, jumps
from tilewright.ir.expressions import Buffer, Const, Expr, Load, Var
from tilewright.ir.statements import Alloc, Block, For, If, Let, Parallel, Stmt, Store, While
from tilewright.ir.traversal import allocated, blocks, loads, rewrite_statements, substitute, walk


def refuse_accumulation(loop: Parallel) -> None:
    """Refuse `total[i] += x[i, j]`: an update of one element that every `j` is certain to make."""
    repeated = [var for var, extent in loop.counters if not (isinstance(extent, Const) and extent.value <= 1)]
    definitions: dict[Expr, Expr] = {}
    opaque = {stmt.binds for stmt in walk(loop.body) if not isinstance(stmt, Let)}

    def check(block: Block, controlling: frozenset[Var]) -> None:
        for stmt in block:
            if any(jumps([stmt])):
                return
            if isinstance(stmt, Let):
                definitions[stmt.var] = stmt.value
            elif isinstance(stmt, If):
                for branch in blocks(stmt):
                    check(branch, controlling | sources(stmt.condition))
            elif isinstance(stmt, For):
                check(stmt.body, controlling | sources(stmt.extent))
            elif isinstance(stmt, Store) and not stmt.buffer.is_private:
                addressing = controlling.union(*map(sources, stmt.indices))
                racing = [var for var in repeated if var not in addressing]
                if racing and Load(stmt.buffer, stmt.indices) in reads(stmt.value):
                    raise CompileError(
                        f"every iteration over `{racing[0].name}` updates the same element of {stmt.buffer.name}, "
                        "and the iterations of T.Parallel are unordered",
                        f"Loop over `{racing[0].name}` with T.serial, or fill a tile and use T.reduce_sum.",
                        stmt.location,
                    )

    def closure(expr: Expr) -> list[Expr]:
        found = [expr]
        for known in found:
            found += [
                definitions[var] for var in known.variables if var in definitions and definitions[var] not in found
            ]
        return found

    def reads(expr: Expr) -> list[Load]:
        return [load for part in closure(expr) for load in part.loads]

    def sources(expr: Expr) -> frozenset[Var]:
        if any(load.buffer.is_private for load in reads(expr)) or any(
            part.variables & opaque for part in closure(expr)
        ):
            return frozenset(repeated)
        return frozenset().union(*(part.variables for part in closure(expr)))

    check(loop.body, frozenset())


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
