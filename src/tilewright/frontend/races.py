"""Refuses programs whose result would depend on how `T.Parallel` iterations are dealt out."""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import replace

from tilewright.errors import CompileError
from tilewright.ir import build
from tilewright.ir.effects import buffers_written, jumps
from tilewright.ir.expressions import Buffer, Const, Expr, Load, Var
from tilewright.ir.statements import Alloc, Block, For, If, Let, Parallel, Stmt, Store, While
from tilewright.ir.traversal import allocated, blocks, loads, rewrite_statements, substitute, walk


def refuse_accumulation(loop: Parallel, reducers: Container[Buffer]) -> None:
    """Refuse `total[i] += x[i, j]`: an update of one element that every `j` is certain to make."""
    repeated = [var for var, extent in loop.counters if not (isinstance(extent, Const) and extent.value <= 1)]
    definitions: dict[Var, Expr] = {}
    loaded: set[Load] = set()
    counters: dict[Var, frozenset[Var]] = {var: frozenset([var]) for var in repeated}
    counters |= {stmt.binds: frozenset(repeated) for stmt in walk(loop.body) if stmt.binds}

    def sources(expr: Expr) -> frozenset[Var]:
        """The loop's variables that a value may depend on."""
        if any(load.buffer.is_private for load in expr.loads):
            return frozenset(repeated)
        return frozenset().union(*(counters.get(var, ()) for var in expr.variables))

    def uses(value: Expr, load: Load) -> bool:
        parts, seen = [value], set[Var]()
        for part in parts:
            if load in part.loads:
                return True
            fresh = [var for var in part.variables if var in definitions and var not in seen and load in loaded]
            seen.update(fresh)
            parts += [definitions[var] for var in fresh]
        return False

    def check(block: Block, controlling: frozenset[Var]) -> None:
        for stmt in block:
            if any(jumps([stmt])):
                return
            if isinstance(stmt, Let):
                definitions[stmt.var], counters[stmt.var] = stmt.value, sources(stmt.value)
                loaded.update(stmt.value.loads)
            elif isinstance(stmt, If):
                for branch in blocks(stmt):
                    check(branch, controlling | sources(stmt.condition))
            elif isinstance(stmt, For):
                check(stmt.body, controlling | sources(stmt.extent))
            elif isinstance(stmt, Store) and not stmt.buffer.is_private and stmt.buffer not in reducers:
                addressing = controlling.union(*map(sources, stmt.indices))
                racing = [var for var in repeated if var not in addressing]
                if racing and uses(stmt.value, Load(stmt.buffer, stmt.indices)):
                    raise CompileError(
                        f"every iteration over `{racing[0].name}` updates the same element of {stmt.buffer.name}, "
                        "and the iterations of T.Parallel are unordered",
                        f"Loop over `{racing[0].name}` with T.serial, or fill a tile and use T.reduce_sum.",
                        stmt.location,
                    )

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
