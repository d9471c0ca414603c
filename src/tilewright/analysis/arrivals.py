"""Whether roles wait for arrivals that come later in the source, found by counting.

Arrivals are counted at their most, and a wait in doubt as one phase. So a wrong answer errs towards an implied barrier
that deadlocks, which is reported, and away from a missing one, which is a silent race.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from tilewright.analysis.accesses import may_overlap
from tilewright.analysis.facts import Facts
from tilewright.analysis.roles import ThreadSet, Warps
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.concurrency import MBarrierInit, MBarrierOp, MBarrierWait, NamedBarrier, Roles, Synchronization
from tilewright.ir.effects import jumps
from tilewright.ir.expressions import Expr
from tilewright.ir.traversal import blocks, bound_variables, expressions, walk

Preceding = tuple[tuple[Sequence[s.Stmt], Warps], ...]
"""For each list around a list, the statements that come before it there, and the role that runs them."""

_MANY = 1 << 20
"""All greater or unknown numbers of iterations count as this one."""


class _Site(NamedTuple):
    """An operation on a barrier, with the threads that may make it and the statements around it, outermost first."""

    stmt: Synchronization
    threads: ThreadSet
    around: tuple[s.Stmt, ...]

    @property
    def outermost(self) -> s.Stmt:
        return self.around[0] if self.around else self.stmt

    @property
    def is_in_role(self) -> bool:
        return isinstance(self.outermost, Roles)

    @property
    def loops(self) -> list[s.For | s.While]:
        return [outer for outer in self.around if isinstance(outer, s.For | s.While)]


def waits_across(
    launch: s.Launch, warps: Warps, outer: Preceding, before: Sequence[s.Stmt], after: Sequence[s.Stmt], facts: Facts
) -> bool:
    """Whether a role in `before` waits, in a loop of its own, for an arrival by a role in `after`."""
    threads, swept = ThreadSet.of(launch, warps), tuple(bound_variables([launch]))
    own = list(_sites(before, threads))
    earlier = [*(site for block, role in outer for site in _sites(block, ThreadSet.of(launch, role))), *own]
    later = [site for site in _sites(after, threads) if site.stmt.arrives and site.is_in_role]

    def may_meet(a: Synchronization, b: Synchronization) -> bool:
        if isinstance(a, NamedBarrier) and isinstance(b, NamedBarrier):
            return a.number is None or b.number is None or build.equal(a.number, b.number) is not build.FALSE
        are_mbarriers = isinstance(a, MBarrierOp) and isinstance(b, MBarrierOp)
        return are_mbarriers and may_overlap(a.reads[0], b.reads[0], facts, swept)

    def waits_up_to(wait: _Site) -> list[_Site]:
        """This one, after the longest wait of each earlier statement whose phases its threads cannot wait for again."""
        longest = []
        for outermost, sites in groupby(earlier, lambda site: site.outermost):
            if outermost is wait.outermost:
                break
            alike = (x for x in sites if x.stmt.waits and may_meet(wait.stmt, x.stmt) and _uses_up_phases(x, facts))
            if seen := [x for x in alike if np.isin(x.threads.numbers, wait.threads.numbers).any()]:
                longest.append(max(seen, key=lambda site: _phases(site, facts)))
        return [*longest, wait]

    def is_short_of_arrivals(wait: _Site) -> bool:
        arrivals = (site for site in earlier if site.stmt.arrives and may_meet(wait.stmt, site.stmt))
        made = sum(len(site.threads) * _iterations(site.loops, facts) for site in arrivals)
        first, *_ = waits = waits_up_to(wait)
        if isinstance(wait.stmt, NamedBarrier):
            return made < sum(x.stmt.count * _phases(x, facts) for x in waits if isinstance(x.stmt, NamedBarrier))
        assert isinstance(first.stmt, MBarrierWait)
        counts = [x.count for x in walk(launch.body) if isinstance(x, MBarrierInit) and may_meet(wait.stmt, x)]
        starts: dict[Expr, Expr] = {var: build.ZERO for loop in first.loops for var, _ in loop.counters}
        first_parity = build.substitute(first.stmt.parity, starts)
        unblocked = 0 if facts.interval(first_parity) == (0, 0) else len(counts)  # A fresh mbarrier passes parity 1.
        return made < min(counts, default=0) * max(sum(_phases(x, facts) for x in waits) - unblocked, 1)

    waits = (site for site in own if site.stmt.waits and site.loops and site.is_in_role)
    return any(any(may_meet(wait.stmt, x.stmt) for x in later) and is_short_of_arrivals(wait) for wait in waits)


def _sites(block: Iterable[s.Stmt], threads: ThreadSet, around: tuple[s.Stmt, ...] = ()) -> Iterator[_Site]:
    for stmt in block:
        if isinstance(stmt, Synchronization):
            yield _Site(stmt, threads, around)
        for inner in blocks(stmt):
            yield from _sites(inner, threads.inside(stmt, inner), (*around, stmt))


def _uses_up_phases(wait: _Site, facts: Facts) -> bool:
    """A wait for one parity leaves its phase to be waited for again."""
    if not isinstance(wait.stmt, MBarrierWait):
        return True
    lowest, highest = facts.interval(wait.stmt.parity)
    return bool(wait.loops) and lowest < highest


def _iterations(loops: Iterable[s.For | s.While], facts: Facts) -> int:
    extents = (max(facts.interval(loop.extent)[1], 0) if isinstance(loop, s.For) else _MANY for loop in loops)
    return min(math.prod(extents), _MANY)


def _phases(wait: _Site, facts: Facts) -> int:
    """One for each iteration of the loops in which it surely waits, and for a new phase."""
    operands = list(expressions(wait.stmt))

    def advances(loop: s.For | s.While) -> bool:
        inner = bound_variables([loop])
        changes = isinstance(wait.stmt, NamedBarrier) or any(x.loads or x.variables & inner for x in operands)
        branches = (x for x in wait.around[wait.around.index(loop) :] if isinstance(x, s.If))
        is_sure = all(wait.threads.values(x.condition) is not None for x in branches) and not any(jumps(loop.body))
        return changes and is_sure

    return _iterations(filter(advances, wait.loops), facts)
