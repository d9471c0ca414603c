"""Spin-waits between blocks. No target promises that all blocks run at once, so each is made safe or stopped."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.dtypes import INDEX
from tilewright.ir.effects import regions_read
from tilewright.ir.expressions import Buffer, Const, Load
from tilewright.ir.traversal import (
    blocks,
    expressions,
    rewrite_launches,
    rewrite_statements,
    walk,
)

MAX_SPINS = 2000


def bound_waits(function: s.Function) -> s.Function:
    """A launch with a spin-wait runs its blocks in order, one at a time, so the wait ends at once or never will."""

    def bound(stmt: s.Stmt) -> Iterator[s.Stmt]:
        if not (isinstance(stmt, s.While) and _is_wait(stmt)):
            yield stmt
            return
        spins = Load(Buffer("spins", (), INDEX, "var"), ())
        rule = "a spin-wait must be for an earlier block, since blocks that wait run one at a time"
        count = s.Store(spins.buffer, (), build.add(spins, 1))
        limit = s.Assert(build.at_most(spins, MAX_SPINS), rule, location=stmt.location)
        yield from (s.Alloc(spins.buffer), s.Store(spins.buffer, (), build.ZERO))
        yield replace(stmt, body=s.Block([count, limit, *stmt.body]))

    def rule(launch: s.Launch) -> s.Launch:
        if not any(isinstance(stmt, s.While) and _is_wait(stmt) for stmt in walk(launch.body)):
            return launch
        return replace(launch, body=rewrite_statements(launch.body, bound), progress="serial")

    return rewrite_launches(function, rule)


def _is_wait(loop: s.While) -> bool:
    """Whether the loop's end hangs on memory that the loop itself does not change."""
    deciders = _deciding_statements(loop)
    read = {region.buffer.memory for stmt in deciders for region in regions_read(stmt)}
    changed = {region.buffer.memory for stmt in deciders if not _is_poll(stmt) for region in stmt.writes}
    if all(buffer.is_private for buffer in read) or not all(buffer.is_private for buffer in changed):
        return False
    # Plain loads make a wait only if no variable moves on, as it does in a search.
    inputs = (region.buffer for stmt in deciders if stmt.writes or stmt.binds for region in regions_read(stmt))
    return any(map(_is_poll, deciders)) or changed.isdisjoint(inputs)


def _deciding_statements(loop: s.While) -> list[s.Stmt]:
    """The loop's test and exits, and all in its body that these depend on."""
    feeders: defaultdict[object, list[s.Stmt]] = defaultdict(list)  # Of each variable, buffer and nested statement.
    for stmt in walk(loop.body):
        nested = (inner for block in blocks(stmt) for inner in block)
        for fed in (stmt.binds, *(region.buffer.memory for region in stmt.writes), *nested):
            feeders[fed].append(stmt)
    deciders: list[s.Stmt] = [loop, *(stmt for stmt in walk(loop.body) if isinstance(stmt, s.Break | s.Exit))]
    for decider in deciders:
        variables = (var for expr in expressions(decider) for var in expr.variables)
        for used in (decider, *variables, *(region.buffer.memory for region in regions_read(decider))):
            deciders += feeders.pop(used, [])
    return deciders


def _is_poll(stmt: s.Stmt) -> bool:
    """An atomic read, or an update that changes nothing when it is repeated."""
    if not isinstance(stmt, s.Atomic) or stmt.var is None:
        return False
    return isinstance(stmt.value, Const) and (stmt.op != "add" or stmt.value.value == 0)
