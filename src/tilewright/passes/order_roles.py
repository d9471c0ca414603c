"""Writes out the barriers that the language implies between roles.

    roles: warps 0: copy(x, a)              roles: warps 0: copy(x, a)
    roles: warps 1: gemm(a, b, acc)    →    barrier(block)
                                            roles: warps 1: gemm(a, b, acc)

A barrier goes between two statements of a list in which different roles may touch one part of a shared tile, and joins
the role that the list is in. None goes between the members of one `Roles`, or where it would deadlock, and with
`manual_barriers` none is for tiles at all. A role is also kept whole around the roles inside it: its operations and
waits are over before an inner role arrives, its operations start after an inner role's wait, and they keep their order
with its use of tensors.
"""

from __future__ import annotations

import operator
from collections.abc import Container
from dataclasses import dataclass, field, replace
from functools import cache, partial, reduce
from itertools import product

from tilewright.analysis.accesses import Access, access
from tilewright.analysis.arrivals import Preceding, waits_across
from tilewright.analysis.dependences import Dependences
from tilewright.analysis.facts import Facts
from tilewright.analysis.roles import (
    ThreadSet,
    Warps,
    has_roles,
    is_collective,
    is_concurrent,
    is_separate,
    walk_with_roles,
)
from tilewright.analysis.uniformity import Uniformity
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.concurrency import NamedBarrier, Role, Roles, Synchronization
from tilewright.ir.effects import has_exit, jumps, regions_read
from tilewright.ir.expressions import Buffer, Space
from tilewright.ir.traversal import bound_variables, map_blocks, rewrite_launches, rewrite_statements, substitute, walk
from tilewright.passes.legalize.fragments import fragment_uses

WHOLE_BLOCK = build.index(-1)
"""The number of the barrier at which bare `T.sync_threads` calls meet from different roles."""


def order_roles(function: s.Function) -> s.Function:
    def order(launch: s.Launch) -> s.Launch:
        if not is_concurrent(launch.body) or is_separate(launch):
            return launch
        launch = replace(launch, body=_with_bare_barriers(launch, function.manual_barriers))
        body, uses = with_barriers(launch, function, ()), fragment_uses(launch.body, ThreadSet.of(launch).warps)
        common = {tile: replace(tile, space="shared") for tile in uses if len(set(uses[tile].values())) > 1}
        return replace(launch, body=substitute(body, {}, common) if common else body)

    return rewrite_launches(function, order)


def _with_bare_barriers(launch: s.Launch, manual_barriers: bool) -> s.Block:
    everyone = ThreadSet.of(launch).warps

    def is_bare(stmt: s.Stmt) -> bool:
        return isinstance(stmt, NamedBarrier) and stmt.number is None

    meant: s.Stmt = s.Barrier("block")
    if manual_barriers and any(is_bare(x) and warps != everyone for x, warps in walk_with_roles(launch.body, everyone)):
        meant = NamedBarrier(WHOLE_BLOCK, len(everyone) * s.WARP)
    return rewrite_statements(launch.body, lambda x: [replace(meant, location=x.location) if is_bare(x) else x])


def with_barriers(launch: s.Launch, function: s.Function, divided: Container[Warps]) -> s.Block:
    """The `divided` roles will each be several coroutines, so they also get the barriers implied within a role."""
    return _Orderer(launch, function, divided).role(launch.body, ThreadSet.of(launch).warps, ())


@dataclass
class _Effects:
    """What a statement does, each with the role that does it. A partial arrival is by only some of its threads."""

    accesses: list[tuple[Warps, Access]] = field(default_factory=list)
    operations: set[Warps] = field(default_factory=set)
    waits: set[Warps] = field(default_factory=set)
    arrivals: set[Warps] = field(default_factory=set)
    partial_arrivals: set[Warps] = field(default_factory=set)

    def __or__(self, other: _Effects) -> _Effects:
        sets = {name: part | vars(other)[name] for name, part in vars(self).items() if isinstance(part, set)}
        return _Effects(self.accesses + other.accesses, **sets)


class _Orderer:
    def __init__(self, launch: s.Launch, function: s.Function, divided: Container[Warps]) -> None:
        self.manual_barriers, self.dependences, self.divided = (
            function.manual_barriers,
            Dependences.of(function),
            divided,
        )
        self.launch = launch
        self.facts = Facts().counting(counter for stmt in walk([launch]) for counter in stmt.counters)
        self.swept = frozenset(bound_variables([launch]))
        self.uniformity = cache(partial(Uniformity.of, launch))
        self.own_effects = cache(self._own_effects)

    def role(self, body: s.Block, warps: Warps, outer: Preceding) -> s.Block:
        return s.Block(self.block(body, warps, outer, repeats=False))

    def block(self, block: s.Block, warps: Warps, outer: Preceding, *, repeats: bool) -> list[s.Stmt]:
        statements = [self.inside(stmt, warps, (*outer, (block[:n], warps))) for n, stmt in enumerate(block)]
        effects = [self.effects(stmt, warps) for stmt in block]
        pending, barriers = _Effects(), set[int]()
        for _ in range(2 if repeats else 1):
            for position, stmt in enumerate(block):
                if self.conflict(pending, effects[position], warps):
                    if not waits_across(self.launch, warps, outer, block[:position], block[position:], self.facts):
                        barriers.add(position)
                if position in barriers:
                    pending = _Effects()
                pending = _Effects() if _is_barrier(stmt) else pending | effects[position]
            if any(jumps(block)):
                pending = reduce(operator.or_, effects)
        return [
            new
            for n, stmt in enumerate(statements)
            for new in ([s.Barrier("block", location=stmt.location), stmt] if n in barriers else [stmt])
        ]

    def inside(self, stmt: s.Stmt, warps: Warps, outer: Preceding, is_divergent: bool = False) -> s.Stmt:
        """A list that only some of a role's threads run can have no barrier."""
        if isinstance(stmt, Role):
            body = self.role(stmt.body, stmt.warps, outer)
            if stmt.warps in self.divided and not has_exit(body):
                if any(role == stmt.warps for role, _ in self.effects(stmt, stmt.warps).accesses):
                    body = s.Block([*body, s.Barrier("block", location=stmt.location)])  # It may be entered again.
            return replace(stmt, body=body)
        if is_collective(stmt) or not (warps in self.divided or has_roles([stmt])):
            return stmt
        if is_divergent or isinstance(stmt, Roles) or stmt in self.uniformity(warps).divergent:
            return map_blocks(stmt, lambda inner: (self.inside(each, warps, outer, True) for each in inner))
        repeats = isinstance(stmt, s.For | s.While)
        return map_blocks(stmt, lambda inner: self.block(inner, warps, outer, repeats=repeats))

    def effects(self, outer: s.Stmt, warps: Warps) -> _Effects:
        found = _Effects()
        for stmt, role in walk_with_roles([outer], warps):
            found.accesses += ((role, box) for box in self.own_effects(stmt))
            if isinstance(stmt, s.Parallel | s.TileOp | s.Wait):
                found.operations.add(role)
            elif isinstance(stmt, Synchronization):
                found.waits |= {role} if stmt.waits else set()
                found.arrivals |= {role} if stmt.arrives else set()
            elif role in self.divided and stmt in self.uniformity(role).divergent and not isinstance(stmt, Role):
                if any(isinstance(inner, Synchronization) and inner.arrives for inner in walk([stmt])):
                    found.partial_arrivals.add(role)
        return found

    def _own_effects(self, stmt: s.Stmt) -> list[Access]:
        sides = ((regions_read(stmt), False), (stmt.writes, True))
        boxes = ((box, writes) for side, writes in sides for box in side if self.is_common(box.buffer))
        return [access(box, self.facts, self.swept, writes=writes) for box, writes in boxes]

    def is_common(self, buffer: Buffer) -> bool:
        return buffer.space in ("shared", "fragment") or (
            buffer.space == "global" and self.dependences.others_may_write(buffer)
        )

    def conflict(self, first: _Effects, second: _Effects, warps: Warps) -> bool:
        is_busy = warps in first.operations | first.waits
        if (is_busy and second.arrivals - {warps}) or (first.waits - {warps} and warps in second.operations):
            return True
        if warps in second.partial_arrivals and (is_busy or any(role == warps for role, _ in first.accesses)):
            return True

        def is_implied(one: Warps, other: Warps, space: Space) -> bool:
            if space == "global":
                return one != other and (
                    (one == warps and warps in first.operations) or (other == warps and warps in second.operations)
                )
            is_apart = one != other or (one == warps and warps in self.divided)
            return is_apart and (space == "fragment" or not self.manual_barriers)

        pairs = product(first.accesses, second.accesses)
        return any(
            is_implied(one, other, a.buffer.space) and self.dependences.conflict(a, b, self.facts)
            for (one, a), (other, b) in pairs
        )


def _is_barrier(stmt: s.Stmt) -> bool:
    return (isinstance(stmt, s.Barrier) and stmt.among == "block") or (isinstance(stmt, NamedBarrier) and stmt.blocks)
