"""Keeps the threads together wherever they must meet.

                                    waiting <- thread < 48 ? 0 : 1
    if thread < 48:                 if waiting == 0: s[thread] <- x
        s[thread] <- x       →      sync
        sync                        if waiting == 0: y <- s[47 - thread]
        y <- s[47 - thread]         waiting <- 0

A branch or loop that holds a barrier, an exchange or a tile operation is run by every thread, in step. `waiting` is
zero in those that take part, and otherwise says what will wake them. The others still lend a hand in tile operations,
and so do the threads that only fill up the last warp. All other control flow is left to the hardware.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from tilewright.analysis.facts import Facts
from tilewright.analysis.uniformity import Uniformity
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.dtypes import INDEX, INT32
from tilewright.ir.effects import buffers_read, buffers_written, jumps
from tilewright.ir.expressions import Apply, Buffer, Expr, Load, Var
from tilewright.ir.operators import Op
from tilewright.ir.traversal import allocated, map_blocks, walk
from tilewright.targets.gpu.context import Context
from tilewright.targets.gpu.nodes import Fault, Sync, SyncCount, only_if

_RUNNING, _ENDED = 0, -1
Among = Literal["warp", "block"]


def meeting(block: Iterable[s.Stmt]) -> Among | None:
    """The most threads that some statement needs."""
    found: Among | None = None
    for stmt in walk(block):
        if isinstance(stmt, s.Parallel | s.TileOp | s.Group | s.Wait | Sync):
            return "block"
        if isinstance(stmt, s.Barrier | SyncCount) and stmt.among == "block":
            return "block"
        if isinstance(stmt, s.Barrier | SyncCount | s.Shuffle | s.ThreadReduce):
            found = "warp"
    return found


def _has_exit(block: Iterable[s.Stmt]) -> bool:
    return any(isinstance(stmt, s.Exit) for stmt in walk(block))


def lone_thread(branch: s.If, uniformity: Uniformity, context: Context) -> Expr | None:
    """The number of the one thread that can enter a branch, and go through it alone."""
    match branch.condition:
        case Apply(op=Op.EQ, args=(context.thread, number) | (number, context.thread)) if not number.loads:
            is_alone = not (meeting(branch.then) or any(jumps(branch.then)) or _has_exit(branch.then))
            return number if is_alone and uniformity.varying.isdisjoint(number.variables) else None
    return None


def count_once(body: s.Block, context: Context) -> s.Block:
    """One thread makes a store or a print that is the same for all. Where none is sure to come, all read first."""
    uniformity = context.uniformity

    def visit(block: s.Block, has_first: bool) -> Iterator[s.Stmt]:
        for stmt in block:
            is_store = isinstance(stmt, s.Store) and stmt.buffer.space in ("global", "shared")
            if isinstance(stmt, s.Parallel) or (
                isinstance(stmt, s.If) and not stmt.otherwise and lone_thread(stmt, uniformity, context)
            ):
                yield stmt
            elif not (is_store or isinstance(stmt, s.Print)) or uniformity.depends_on_thread(stmt):
                stays = has_first and stmt not in uniformity.divergent
                yield map_blocks(stmt, lambda inner, stays=stays: visit(inner, stays))  # type: ignore[misc]
            elif has_first:
                yield s.If(build.equal(context.thread, 0), s.Block([stmt]), location=stmt.location)
            elif isinstance(stmt, s.Store) and any(
                context.dependences.may_alias(b, stmt.buffer) for b in buffers_read([stmt])
            ):
                names = [Var("early", part.dtype) for part in (stmt.value, *stmt.indices)]
                yield from map(s.Let, names, (stmt.value, *stmt.indices))
                yield replace(stmt, value=names[0], indices=tuple(names[1:]))
            else:
                yield stmt

    return s.Block(visit(body, not _has_exit(uniformity.divergent)))


@dataclass(frozen=True)
class _Mode:
    is_masked: bool
    """Some threads may be waiting."""
    is_parted: bool
    """Inside a branch or loop that only some threads take."""
    among: Among
    """The threads that are sure to come here together."""
    loop: tuple[int, int] | None
    """If the innermost loop runs in step, the codes of the threads that break out and that continue."""


def converge(body: s.Block, context: Context) -> s.Block:
    return _Convergence(body, context).body


class _Convergence:
    def __init__(self, body: s.Block, context: Context) -> None:
        self.context, self.uniformity = context, context.uniformity
        self.waiting = Load(Buffer("waiting", (), INT32, "var"), ())
        self.codes = itertools.count(1)
        self.meets = meeting(body) is not None
        self.masks_exits = self.meets and _has_exit(self.uniformity.divergent)
        spare = context.launch.spare_threads
        is_spare = build.at_most(context.threads - spare, context.thread) if spare else build.FALSE
        mode = _Mode(self.masks_exits or is_spare is not build.FALSE, False, "block", None)
        start = [s.Alloc(self.waiting.buffer), self.set(_RUNNING), self.set(_ENDED, is_spare)]
        self.body = s.Block([*start, *self.block(body, mode, context.facts)])

    def has_code(self, code: int = _RUNNING) -> Expr:
        return build.apply(Op.EQ, self.waiting, build.const(code, INT32))

    def set(self, code: int, condition: Expr = build.TRUE) -> s.Store:
        return s.Store(self.waiting.buffer, (), build.select(condition, build.const(code, INT32), self.waiting))

    def suspend_unless(self, condition: Expr, code: int) -> s.Stmt:
        return self.if_running([self.set(code, build.negate(condition))])

    def if_running(self, block: Iterable[s.Stmt]) -> s.If:
        return s.If(self.has_code(), s.Block(block))

    def census(self, among: Among, code: int = _RUNNING) -> SyncCount:
        return SyncCount(Var("present", INDEX, (0, self.context.threads)), self.has_code(code), among)

    def is_free(self, block: Sequence[s.Stmt], mode: _Mode) -> bool:
        """Whether each thread can go through these statements by itself, and a waiting one skip them."""
        if meeting(block) or (self.meets and _has_exit(block)) or (mode.is_masked and any(jumps(block))):
            return False
        if not mode.is_masked:
            return True
        held = {b for b in buffers_written(block) if b.is_private or b.space == "fragment"} - set(allocated(block))
        return held <= self.uniformity.varying

    def block(self, block: s.Block, mode: _Mode, facts: Facts) -> Iterator[s.Stmt]:
        if self.is_free(block, mode):
            yield from [self.if_running(block)] * bool(block) if mode.is_masked else block
            return
        for stmt in block:
            if isinstance(stmt, s.Declaration | s.Wait | Sync | SyncCount):
                yield stmt
            elif not self.is_free([stmt], mode):
                yield from self.together(stmt, mode, facts)
            elif not mode.is_masked or (isinstance(stmt, s.Let) and stmt.var not in self.uniformity.varying):
                yield stmt
            else:
                yield from only_if(self.has_code(), stmt)

    def together(self, stmt: s.Stmt, mode: _Mode, facts: Facts) -> Iterator[s.Stmt]:
        is_divergent = stmt in self.uniformity.divergent
        match stmt:
            case s.Barrier(among="block"):
                yield from self.checked_barrier(stmt) if mode.is_parted else [Sync(location=stmt.location)]
            case s.Shuffle() | s.ThreadReduce() if mode.is_masked:
                absent = build.reduction_identity(
                    stmt.op if isinstance(stmt, s.ThreadReduce) else Op.ADD, stmt.var.dtype
                )
                offered = Load(Buffer("offered", (), stmt.var.dtype, "var"), ())
                yield from (s.Alloc(offered.buffer), s.Store(offered.buffer, (), absent))
                yield from (self.if_running([s.Store(offered.buffer, (), stmt.value)]), replace(stmt, value=offered))
            case s.Exit() if mode.is_parted:
                yield self.set(_ENDED, self.has_code())
            case s.Break() | s.Continue() if mode.loop:
                yield self.set(mode.loop[isinstance(stmt, s.Continue)], self.has_code())
            case s.If() if is_divergent:
                yield from self.branch(stmt, replace(mode, is_masked=True, is_parted=True), facts)
            case s.For() | s.While() if is_divergent:
                yield from self.loop(stmt, mode, facts)
            case s.For() | s.While():
                body = self.block(stmt.body, replace(mode, loop=None), facts.counting(stmt.counters))
                may_be_deserted = isinstance(stmt, s.While) and (mode.is_parted or self.masks_exits)
                yield replace(stmt, body=s.Block([*(self.leave_if_none(mode.among) if may_be_deserted else ()), *body]))
            case s.If() | s.Group():
                yield map_blocks(stmt, lambda inner: self.block(inner, mode, facts))
            case s.Parallel() | s.TileOp() if mode.is_parted or self.masks_exits:
                running = self.census("block")
                yield from (running, s.If(build.less(0, running.var), s.Block([stmt])))
            case _:
                yield stmt

    def leave_if_none(self, among: Among) -> list[s.Stmt]:
        running = self.census(among)
        return [running, s.If(build.equal(running.var, 0), s.Block([s.Break()]))]

    def checked_barrier(self, barrier: s.Barrier) -> Iterator[s.Stmt]:
        running, ended = self.census("block"), self.census("block", _ENDED)
        wanted = build.sub(self.context.threads, ended.var) if barrier.count is None else build.index(barrier.count)
        is_met = build.equal(build.floormod(running.var, wanted), 0)
        fault = Fault(barrier.requirement, location=barrier.location)
        yield from (running, ended, s.If(build.negate(is_met), s.Block([fault, s.Exit()])))

    def branch(self, stmt: s.If, mode: _Mode, facts: Facts) -> Iterator[s.Stmt]:
        for_else, for_end = next(self.codes), next(self.codes)
        yield self.suspend_unless(stmt.condition, for_else)
        yield from self.block(stmt.then, mode, facts)
        if stmt.otherwise:
            yield from (self.set(for_end, self.has_code()), self.set(_RUNNING, self.has_code(for_else)))
            yield from self.block(stmt.otherwise, mode, facts)
        yield self.set(_RUNNING, self.has_code(for_end if stmt.otherwise else for_else))

    def loop(self, stmt: s.For | s.While, outer: _Mode, facts: Facts) -> Iterator[s.Stmt]:
        left, continued = next(self.codes), next(self.codes)
        mode = _Mode(True, True, meeting([stmt]) or "warp", (left, continued))
        test: Expr = build.TRUE
        if isinstance(stmt, s.For):
            test, stmt = (
                build.less(stmt.var, stmt.extent),
                replace(stmt, extent=build.index(facts.interval(stmt.extent)[1])),
            )
        body = [self.suspend_unless(test, left), *self.leave_if_none(mode.among)]
        body += [
            *self.block(stmt.body, mode, facts.counting(stmt.counters)),
            self.set(_RUNNING, self.has_code(continued)),
        ]
        yield from (replace(stmt, body=s.Block(body)), self.set(_RUNNING, self.has_code(left)))
