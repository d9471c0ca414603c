"""Runs a divergent branch or loop in step, so that the threads can meet inside it.

                                    waiting <- thread < 48 ? 0 : 1
    if thread < 48:                 if waiting == 0: s[thread] <- x
        s[thread] <- x       →      barrier
        barrier                     if waiting == 0: y <- s[47 - thread]
        y <- s[47 - thread]         waiting <- 0

Each thread has a code, `waiting`. It is zero in the threads that take part, and otherwise says what will wake them.
The CPU's `lower_threads` and the GPUs' `converge` each say how their threads run a statement, and how they are counted.
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from tilewright.analysis.facts import Facts
from tilewright.analysis.uniformity import Uniformity
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.dtypes import INT32
from tilewright.ir.effects import has_exit
from tilewright.ir.expressions import Expr, Load, Var
from tilewright.ir.operators import Op
from tilewright.ir.traversal import map_blocks

RUNNING, ENDED = 0, -1
Among = Literal["warp", "block"]


@dataclass(frozen=True)
class Mode:
    """How the threads arrive at a statement."""

    facts: Facts
    is_masked: bool
    """Some threads may be waiting."""
    is_divergent: bool = False
    """Inside a branch or loop that only some threads take."""
    among: Among = "block"
    """The threads that are sure to come here together."""
    loop: tuple[int, int] | None = None
    """If the innermost loop is predicated, the codes of the threads that break out and that continue."""


class Predicator(ABC):
    """`waiting` loads a thread's code. With `masks_exits`, one that returns is only marked, as others still need it."""

    def __init__(self, uniformity: Uniformity, threads: int, waiting: Load, masks_exits: bool) -> None:
        self.uniformity, self.threads, self.waiting, self.masks_exits = uniformity, threads, waiting, masks_exits
        self._codes = itertools.count(1)

    @abstractmethod
    def block(self, block: s.Block, mode: Mode) -> Iterator[s.Stmt]:
        """Hands `together` the statements that no thread can go through by itself."""

    @abstractmethod
    def in_each_thread(self, statements: list[s.Stmt], *, if_running: bool) -> list[s.Stmt]: ...

    @abstractmethod
    def count(self, code: int, among: Among) -> tuple[list[s.Stmt], Var]:
        """Statements that count the threads with a code, and the variable that then holds the count."""

    @abstractmethod
    def collective(self, stmt: s.Stmt, mode: Mode) -> Iterator[s.Stmt]:
        """A statement that the threads do as one, and that needs no predicate of its own."""

    def check(self, assertion: s.Assert) -> s.Stmt:
        return assertion

    def meeting_in(self, loop: s.For | s.While) -> Among:
        """The threads that must stay in a loop for as long as one of them does."""
        return "block"

    def has_code(self, code: int = RUNNING) -> Expr:
        return build.apply(Op.EQ, self.waiting, build.const(code, INT32))

    def set_code(self, code: int, condition: Expr = build.TRUE) -> s.Store:
        value = build.select(condition, build.const(code, INT32), self.waiting)
        return s.Store(self.waiting.buffer, self.waiting.indices, value)

    def recode(self, *changes: tuple[int, int]) -> list[s.Stmt]:
        """For each pair, one after another: the threads that have the first code get the second."""
        return self.in_each_thread([self.set_code(new, self.has_code(old)) for old, new in changes], if_running=False)

    def suspend_unless(self, condition: Expr, code: int) -> list[s.Stmt]:
        return self.in_each_thread([self.set_code(code, build.negate(condition))], if_running=True)

    def if_any_running(self, stmt: s.Stmt) -> list[s.Stmt]:
        counting, running = self.count(RUNNING, "block")
        return [*counting, s.If(build.less(0, running), s.Block([stmt]))]

    def together(self, stmt: s.Stmt, mode: Mode) -> Iterator[s.Stmt]:
        is_divergent = stmt in self.uniformity.divergent
        match stmt:
            case s.Barrier(among="block") if mode.is_divergent or (self.masks_exits and stmt.count):
                yield from self._checked_barrier(stmt)
            case s.Exit() if mode.is_divergent:
                yield from self.recode((RUNNING, ENDED))
            case s.Break() | s.Continue() if mode.loop:
                yield from self.recode((RUNNING, mode.loop[isinstance(stmt, s.Continue)]))
            case s.If() if is_divergent:
                yield from self._branch(stmt, replace(mode, is_masked=True, is_divergent=True))
            case s.For() | s.While() if is_divergent:
                yield from self._loop(stmt, mode.facts)
            case s.For() | s.While():
                # Leave once no thread is running, since none could then end the loop or change what it waits for.
                may_be_deserted = self.masks_exits and has_exit(stmt.body)
                may_be_deserted |= isinstance(stmt, s.While) and (mode.is_divergent or self.masks_exits)
                leave = self._leave_if_none(mode.among) if may_be_deserted else []
                body = self.block(stmt.body, replace(mode, facts=mode.facts.counting(stmt.counters), loop=None))
                yield from self.collective(replace(stmt, body=s.Block([*leave, *body])), mode)
            case s.If() | s.Group():
                yield map_blocks(stmt, lambda inner: self.block(inner, mode))
            case _:
                yield from self.collective(stmt, mode)

    def _leave_if_none(self, among: Among) -> list[s.Stmt]:
        counting, running = self.count(RUNNING, among)
        return [*counting, s.If(build.equal(running, 0), s.Block([s.Break()]))]

    def _checked_barrier(self, barrier: s.Barrier) -> list[s.Stmt]:
        """Check that the right number of threads arrive. Counting them also synchronises them."""
        (counting, running), (counting_ended, ended) = self.count(RUNNING, "block"), self.count(ENDED, "block")
        wanted = build.sub(self.threads, ended) if barrier.count is None else build.index(barrier.count)
        is_met = build.equal(build.floormod(running, wanted), 0)
        return [
            *counting,
            *counting_ended,
            self.check(s.Assert(is_met, barrier.requirement, location=barrier.location)),
        ]

    def _branch(self, stmt: s.If, mode: Mode) -> Iterator[s.Stmt]:
        for_else, for_end = next(self._codes), next(self._codes)
        yield from self.suspend_unless(stmt.condition, for_else)
        yield from self.block(stmt.then, mode)
        if stmt.otherwise:
            yield from self.recode((RUNNING, for_end), (for_else, RUNNING))
            yield from self.block(stmt.otherwise, mode)
        yield from self.recode((for_end if stmt.otherwise else for_else, RUNNING))

    def _loop(self, stmt: s.For | s.While, facts: Facts) -> Iterator[s.Stmt]:
        """It runs until the last thread has left."""
        left, continued, among = next(self._codes), next(self._codes), self.meeting_in(stmt)
        if isinstance(stmt, s.For):
            test = build.less(stmt.var, stmt.extent)
            stmt = replace(stmt, extent=build.index(facts.interval(stmt.extent)[1]))
        else:
            test, stmt = stmt.condition, replace(stmt, condition=build.TRUE)
        body = [*self.suspend_unless(test, left), *self._leave_if_none(among)]
        body += self.block(stmt.body, Mode(facts.counting(stmt.counters), True, True, among, (left, continued)))
        body += self.recode((continued, RUNNING))
        yield replace(stmt, body=s.Block(body))
        yield from self.recode((left, RUNNING))
