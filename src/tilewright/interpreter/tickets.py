"""Finds the atomics that count, and the branches that depend on their tickets: the old values that they return.

Blocks draw tickets in any order, so a ticket orders nothing until a branch singles it out. See `orders.BlockOrder`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from typing import NamedTuple

from tilewright.ir import statements as s
from tilewright.ir.effects import regions_touched
from tilewright.ir.expressions import Buffer, Const, Expr, Load, Select, Var
from tilewright.ir.operators import Op
from tilewright.ir.traversal import blocks, expressions, subexpressions, walk


class AtomicUses(NamedTuple):
    """`reads` are the atomics that return a tensor's old value, and `counts` those of them that draw tickets.

    `tests` has the counts that each condition or extent may depend on. A launch `has_queue` if it counts in a loop,
    and `names_orders` if an atomic on a tensor that it reads atomically has a `memory_order` that is not the default.
    """

    reads: frozenset[s.Atomic] = frozenset()
    counts: frozenset[s.Atomic] = frozenset()
    tests: Mapping[Expr, list[s.Atomic]] = {}
    has_queue: bool = False
    names_orders: bool = False


def atomic_uses(launch: s.Launch) -> AtomicUses:
    statements = list(walk(launch.body))
    reads = [stmt for stmt in statements if isinstance(stmt, s.Atomic) and stmt.var and not stmt.buffer.is_tile]
    uses = {stmt: _uses(stmt, statements) for stmt in reads if _counts(stmt)}
    tests = defaultdict(list)
    for count, use in uses.items():
        for test in use.tests:
            tests[test].append(count)
    counts = frozenset(count for count, use in uses.items() if not use.is_tested_among_others)
    signals = {stmt.buffer.memory for stmt in reads}
    atomics = (stmt for stmt in statements if isinstance(stmt, s.Atomic) and stmt.buffer.memory in signals)
    names_orders = any(
        stmt.order != ("seq_cst" if stmt.op == "load" or stmt.only_stores else "relaxed") for stmt in atomics
    )
    has_queue = any(stmt in uses for stmt in _repeated(launch.body))
    return AtomicUses(frozenset(reads), counts, dict(tests), has_queue, names_orders)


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


def _tests(stmt: s.Stmt) -> Iterator[Expr]:
    if isinstance(stmt, s.If | s.While):
        yield stmt.condition
    yield from (extent for _, extent in stmt.counters)
    yield from (expr.condition for expr in subexpressions(expressions(stmt)) if isinstance(expr, Select))


class _Uses(NamedTuple):
    tests: set[Expr]
    is_tested_among_others: bool
    """It is kept in an array with other counters' values, so a branch does not show which of them it tests."""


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
    tests = {test for stmt in statements for test in _tests(stmt) if depends(test)}
    regions = (region for stmt in statements for region in regions_touched(stmt) if region.buffer.space == "global")
    is_index = any(depends(index) for region in regions for index in region.origin)
    stores = (stmt for stmt in statements if isinstance(stmt, s.Store) and depends(stmt.value))
    is_in_array = any(index.variables for store in stores if store.buffer.is_tile for index in store.indices)
    return _Uses(tests, bool(tests) and is_in_array and not is_index)
