"""Removes what cannot reach a tensor: unused bindings, tiles and variables that are never read, and empty loops."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilewright.ir.effects import regions_read
from tilewright.ir.expressions import Buffer, Var
from tilewright.ir.statements import Alloc, Attach, Binding, For, Function, If, Launch, Parallel, Stmt
from tilewright.ir.traversal import blocks, expressions, rewrite_statements, walk


def remove_dead_code(function: Function) -> Function:
    live = _live_names(function)

    def prune(stmt: Stmt) -> Iterator[Stmt]:
        name = _defines(stmt)
        empty = isinstance(stmt, If | For | Parallel | Launch) and not any(blocks(stmt))
        if not empty and (name is None or name in live):
            yield stmt

    return replace(function, body=rewrite_statements(function.body, prune))


def _defines(stmt: Stmt) -> Var | Buffer | None:
    if isinstance(stmt, Binding | Alloc):
        return stmt.var if isinstance(stmt, Binding) else stmt.buffer
    return stmt.writes[0].buffer.memory if stmt.writes and not stmt.binds else None


def _live_names(function: Function) -> set[Var | Buffer | None]:
    """Start from the tensors and the control flow (None), and follow what each live name is made from."""
    inputs: dict[Var | Buffer | None, set[Var | Buffer]] = {}
    for stmt in walk(function.body):
        names = inputs.setdefault(_defines(stmt), set())
        names.update(region.buffer.memory for region in regions_read(stmt))
        names.update(var for expr in expressions(stmt) for var in expr.variables)
    pending: list[Var | Buffer | None] = [None, *function.tensors]
    pending += (stmt.buffer for stmt in walk(function.body) if isinstance(stmt, Attach))
    live = set(pending)
    while pending:
        fresh = inputs.get(pending.pop(), set()) - live
        live |= fresh
        pending += fresh
    return live
