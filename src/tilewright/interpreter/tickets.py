"""Tells the atomics that blocks synchronise through from those that only hand out tickets.

Kernels count finished blocks and take locks with relaxed atomics, so `memory_order` alone does not show it. What is
done with the old value does: a relaxed addition is a ticket unless a block waits for its value.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from tilewright.ir import statements as s
from tilewright.ir.effects import regions_touched
from tilewright.ir.expressions import Apply, Buffer, Const, Expr, Load, Var
from tilewright.ir.operators import Op
from tilewright.ir.traversal import blocks, expressions, subexpressions, walk

_TESTS = (Op.EQ, Op.NE, Op.LT, Op.LE)


class Roles(NamedTuple):
    """`acquires` are the atomics that may wait for other blocks. A launch `has_queue` if it counts in a loop."""

    acquires: frozenset[s.Atomic] = frozenset()
    has_queue: bool = False


def roles_in(launch: s.Launch) -> Roles:
    statements = list(walk(launch.body))
    reading = [stmt for stmt in statements if isinstance(stmt, s.Atomic) and stmt.var and not stmt.buffer.is_tile]
    uses = {stmt: _uses(stmt, statements) for stmt in reading if _counts(stmt)}
    tickets = {
        stmt
        for stmt, use in uses.items()
        if stmt.order == "relaxed" and not use.is_matched and (use.is_index or not use.is_compared)
    }
    has_queue = any(stmt in uses for stmt in _repeated(launch.body))
    return Roles(frozenset(reading) - tickets, has_queue)


def _counts(atomic: s.Atomic) -> bool:
    """Adding zero is a load."""
    return atomic.op is Op.ADD and not (isinstance(atomic.value, Const) and atomic.value.value == 0)


def _repeated(block: s.Block, *, in_loop: bool = False) -> list[s.Stmt]:
    """The statements in serial loops, outside any `Parallel`."""
    found = list(block) if in_loop else []
    for stmt in block:
        for body in () if isinstance(stmt, s.Parallel) else blocks(stmt):
            found += _repeated(body, in_loop=in_loop or isinstance(stmt, s.For | s.While))
    return found


class _Uses(NamedTuple):
    is_index: bool
    is_compared: bool
    is_matched: bool
    """Compared for equality, as by the last block to finish, or the holder of a lock."""


def _uses(atomic: s.Atomic, statements: list[s.Stmt]) -> _Uses:
    """What is done with the old value, as it passes through variables and memory. What it indexes is no longer it."""
    holders: set[Var | Buffer | None] = {atomic.var}

    @cache
    def depends(expr: Expr) -> bool:
        if isinstance(expr, Load):
            return expr.buffer.memory in holders
        return expr in holders or any(map(depends, expr.operands))

    while True:
        known = len(holders)
        depends.cache_clear()
        for stmt in statements:
            if isinstance(stmt, s.Binding) and depends(stmt.value):
                holders.add(stmt.var)
            elif (isinstance(stmt, s.Store | s.Fill) and depends(stmt.value)) or (
                isinstance(stmt, s.Copy) and stmt.source.buffer.memory in holders
            ):
                holders.update(region.buffer.memory for region in stmt.writes)
        if len(holders) == known:
            break
    regions = (region for stmt in statements for region in regions_touched(stmt) if region.buffer.space == "global")
    everything = subexpressions(expr for stmt in statements for expr in expressions(stmt))
    tests = {expr.op for expr in everything if isinstance(expr, Apply) and expr.op in _TESTS and depends(expr)}
    is_index = any(depends(index) for region in regions for index in region.origin)
    is_count = any(depends(extent) for stmt in statements for _, extent in stmt.counters)
    return _Uses(is_index, bool(tests) or is_count, not tests.isdisjoint({Op.EQ, Op.NE}))
