"""Sends a statement's accesses to other places, for the passes that give a buffer another shape or home."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from tilewright.ir import build
from tilewright.ir.expressions import Load
from tilewright.ir.statements import Region, Stmt, Store, Update
from tilewright.ir.traversal import map_parts


def relocator(move: Callable[[Region], Region]) -> Callable[[Stmt], Stmt]:
    """A function that applies `move` to each region and element that a statement itself touches."""
    load = build.rewriter(lambda expr: move(Region.of(expr)).load() if isinstance(expr, Load) else expr)

    def relocate(stmt: Stmt) -> Stmt:
        stmt = map_parts(stmt, load, region=move)
        if not isinstance(stmt, Store | Update):
            return stmt
        element = move(Region(stmt.buffer, stmt.indices))
        return replace(stmt, buffer=element.buffer, indices=element.origin)

    return relocate
