"""Recovers a block's roles from its branches on the thread.

    if thread < 128:                        roles:
        produce                                 warps 0, 1, 2, 3: produce
    elif thread == 128:          →              warps 4: if thread == 128: consume
        consume

A role is whole warps, and a condition that only some of their lanes pass stays inside it. A launch has roles only if
its threads use a way of waiting for each other that running them all in step would defeat.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import takewhile

import numpy as np

from tilewright.analysis.roles import ThreadSet, Warps, is_collective, walk_with_roles, walk_with_threads
from tilewright.analysis.uniformity import Uniformity
from tilewright.analysis.waits import spin_waits
from tilewright.errors import CompileError
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.concurrency import (
    BulkLoad,
    MBarrierOp,
    MBarrierWait,
    NamedBarrier,
    Role,
    Roles,
    SetMaxRegisters,
    Synchronization,
)
from tilewright.ir.dtypes import BOOL
from tilewright.ir.effects import buffers_written, has_exit
from tilewright.ir.expressions import Const, Expr, Load, Var
from tilewright.ir.operators import Op
from tilewright.ir.traversal import blocks, expressions, map_blocks, map_parts, rewrite_statements, substitute, walk
from tilewright.passes.counter_barriers import with_checked_numbers
from tilewright.passes.legalize.annotations import Annotations
from tilewright.passes.legalize.threads import needs_its_thread

_OF_A_ROLE = s.Parallel | s.TileOp | s.Wait | BulkLoad | MBarrierWait | NamedBarrier | SetMaxRegisters


def recover_roles(launch: s.Launch, annotations: Annotations) -> s.Launch:
    """A launch that needs none has its numbered barriers turned into plain ones."""
    if launch.thread not in annotations.specialized and not any(
        _may_need_roles(stmt, launch.thread) for stmt in walk(launch.body)
    ):
        return launch
    everyone = ThreadSet.of(launch)
    body = _with_leaders(_with_warp_numbers(launch.body, everyone), everyone, annotations)
    body = _with_tests_of_threads(body, everyone)
    if launch.thread not in annotations.specialized and not _needs_roles(replace(launch, body=body), annotations):
        return replace(launch, body=rewrite_statements(launch.body, _in_step))
    launch = replace(launch, body=rewrite_statements(_with_else_after_return(body, everyone), _as_bare_barrier))
    launch = replace(launch, body=s.Block(_Recovery(launch).block(launch.body, everyone, everyone, ())))
    _refuse_what_roles_cannot_do(launch)
    return replace(launch, body=with_checked_numbers(launch.body))


def _may_need_roles(stmt: s.Stmt, thread: Var) -> bool:
    is_test = isinstance(stmt, s.If) or (isinstance(stmt, s.Let) and stmt.var.dtype is BOOL)
    is_split = is_test and any(thread in expr.variables for expr in expressions(stmt))
    return is_split or isinstance(stmt, Synchronization | SetMaxRegisters | s.Async)


def _needs_roles(launch: s.Launch, annotations: Annotations) -> bool:
    everyone, waits, uniformity = ThreadSet.of(launch), spin_waits(launch.body), Uniformity.of(launch)
    listed = list(walk_with_threads(launch.body, everyone))
    polled = {buffer for wait in waits.values() for buffer in wait.buffers}
    signallers = (threads for stmt, threads in listed if any(r.buffer.memory in polled for r in stmt.writes))
    signalling_warps = {warp for threads in signallers for warp in threads.warps}

    def needs(stmt: s.Stmt, threads: ThreadSet) -> bool:
        is_for_some_warps = len(threads) == s.WARP * len(threads.warps) < len(everyone)
        match stmt:
            case NamedBarrier():
                return not stmt.blocks or stmt.count > len(threads) > 0
            case s.Barrier(among="block"):
                return is_for_some_warps
            case s.Parallel() if is_for_some_warps and stmt.vars[0] not in annotations.copying_loops:
                return needs_its_thread(stmt, uniformity)  # Only a role can deal it out among its threads.
            case s.Async():
                return stmt.queue != "copies"
            case s.For() | s.While() if stmt in waits:  # In step, it would hold up the other warps' signals.
                return not signalling_warps <= set(threads.warps)
        return isinstance(stmt, MBarrierOp)

    return any(needs(*pair) for pair in listed)


def _in_step(stmt: s.Stmt) -> list[s.Stmt]:
    if isinstance(stmt, NamedBarrier):
        return [s.Barrier("block", stmt.count, location=stmt.location)]
    return [] if isinstance(stmt, SetMaxRegisters) else [stmt]


def _as_bare_barrier(stmt: s.Stmt) -> list[s.Stmt]:
    is_bare = isinstance(stmt, s.Barrier) and stmt.among == "block" and stmt.count is None
    return [NamedBarrier(None, 0, location=stmt.location) if is_bare else stmt]


def _with_warp_numbers(body: s.Block, everyone: ThreadSet) -> s.Block:
    """Replace each name and variable that depends on the thread alone by its value, even after a uniform shuffle."""

    def is_of_thread(value: Expr) -> bool:
        return value.variables == {everyone.thread} and not value.loads and not value.dtype.is_float

    def visit(block: s.Block, known: dict[Expr, Expr]) -> Iterator[s.Stmt]:
        for stmt in block:
            written = buffers_written([stmt])
            kept = {name: known[name] for name in known if not (isinstance(name, Load) and name.buffer in written)}
            stmt = map_parts(stmt, partial(build.substitute, values=kept if isinstance(stmt, s.While) else known))
            yield map_blocks(stmt, partial(visit, known=kept))
            known = kept
            match stmt:
                case s.Let() if is_of_thread(stmt.value):
                    known[stmt.var] = stmt.value
                case s.Shuffle() if is_of_thread(stmt.value) and stmt.width <= s.WARP:
                    if everyone.is_same_in_each_warp(stmt.value):
                        known[stmt.var] = stmt.value
                case s.Store() if is_of_thread(stmt.value) and stmt.buffer.is_private and stmt.buffer.static_size == 1:
                    if all(index is build.ZERO for index in stmt.indices):
                        known[Load(stmt.buffer, stmt.indices)] = stmt.value

    return s.Block(visit(body, {}))


def _with_tests_of_threads(body: s.Block, everyone: ThreadSet) -> s.Block:
    """A condition that reads memory has a name. Where a branch tests it, spell out what the thread's number decides."""
    known: dict[Expr, Expr] = {}
    for stmt in walk(body):
        if isinstance(stmt, s.Let) and stmt.var.dtype is BOOL:
            value = build.substitute(stmt.value, known)
            may_hold, may_fail = everyone.where(value), everyone.where(value, holds=False)
            if 0 < len(may_hold) < len(everyone):
                known[stmt.var] = build.all_of([may_hold.condition, stmt.var])
            if 0 < len(may_fail) < len(everyone):
                known[stmt.var] = build.apply(Op.OR, build.negate(may_fail.condition), known.get(stmt.var, stmt.var))

    def rule(stmt: s.Stmt) -> list[s.Stmt]:
        return [replace(stmt, condition=build.substitute(stmt.condition, known)) if isinstance(stmt, s.If) else stmt]

    return rewrite_statements(body, rule) if known else body


def _with_leaders(body: s.Block, everyone: ThreadSet, annotations: Annotations) -> s.Block:
    leaders: dict[Expr, Expr] = {}
    for stmt, threads in walk_with_threads(body, everyone):
        if stmt.binds in annotations.leaders and stmt.binds:
            firsts = np.unique(threads.numbers // s.WARP, return_index=True)[1]
            chosen = threads.numbers[firsts if annotations.leaders[stmt.binds] == "warp" else firsts[:1]].tolist()
            tests = [build.equal(everyone.thread, number) for number in chosen]
            leaders[stmt.binds] = build.balanced(Op.OR, tests, build.FALSE)
    return substitute(body, leaders) if leaders else body


def _with_else_after_return(body: s.Block, everyone: ThreadSet) -> s.Block:
    """Warps that return are a role, and so are those that go on."""
    for position, stmt in enumerate(body):
        if isinstance(stmt, s.If) and stmt.then and isinstance(stmt.then[-1], s.Exit):
            if everyone.thread in stmt.condition.variables and everyone.is_same_in_each_warp(stmt.condition):
                rest = _with_else_after_return(s.Block([*stmt.otherwise, *body[position + 1 :]]), everyone)
                return s.Block([*body[:position], replace(stmt, otherwise=rest)])
    return body


class _Recovery:
    def __init__(self, launch: s.Launch) -> None:
        self.launch, self.uniformity = launch, cache(partial(Uniformity.of, launch))
        self.waits = spin_waits(launch.body)

    def block(
        self, block: Iterable[s.Stmt], role: ThreadSet, reached: ThreadSet, around: tuple[s.Stmt, ...]
    ) -> Iterator[s.Stmt]:
        """`reached` are those of the role's threads that may get here, through the statements `around`."""
        for stmt in block:
            if isinstance(stmt, s.If) and (sides := self.sides(stmt, role, reached, around)):
                yield from self.split(stmt, sides, role, reached, around)
            else:
                yield from self.unsplit(stmt, role, reached, around)

    def unsplit(
        self, stmt: s.Stmt, role: ThreadSet, reached: ThreadSet, around: tuple[s.Stmt, ...]
    ) -> Iterator[s.Stmt]:
        head = map_parts(stmt, role.fold)
        if isinstance(head, s.If) and isinstance(head.condition, Const):
            yield from self.block(head.then if head.condition.value else head.otherwise, role, reached, around)
        elif isinstance(stmt, s.Parallel):
            yield from rewrite_statements([stmt], lambda inner: [map_parts(inner, role.fold)])
        else:
            yield map_blocks(head, lambda inner: self.block(inner, role, reached.inside(stmt, inner), (*around, stmt)))

    def sides(
        self, branch: s.If, role: ThreadSet, reached: ThreadSet, around: tuple[s.Stmt, ...]
    ) -> list[Warps] | None:
        """The warps that have anything to do on each side of a branch, if it should be split by them."""
        if role.thread not in role.fold(branch.condition).variables:
            return None
        if not any(isinstance(stmt, _OF_A_ROLE) or stmt in self.waits for stmt in walk([branch])):
            return None
        sides = [_working_warps(side, reached.inside(branch, side)) for side in blocks(branch)]
        narrower = [warps for warps in sides if warps and warps != role.warps]
        # A role's threads must all get to it, or they could not share its work.
        hazards = {*around, *(stmt for stmt in self.before(branch, around) if has_exit([stmt]))}
        are_whole = all(self.uniformity(warps).divergent.isdisjoint(hazards) for warps in narrower)
        return sides if narrower and are_whole else None

    def before(self, branch: s.If, around: tuple[s.Stmt, ...]) -> set[s.Stmt]:
        """The statements that may have run when a branch is reached."""
        repeated = walk(stmt for stmt in around if isinstance(stmt, s.For | s.While))
        return {*takewhile(lambda stmt: stmt is not branch, walk(self.launch.body)), *repeated} - set(walk([branch]))

    def split(
        self, branch: s.If, sides: list[Warps], role: ThreadSet, reached: ThreadSet, around: tuple[s.Stmt, ...]
    ) -> Iterator[s.Stmt]:
        """A warp that has lanes on both sides takes one after the other."""
        are_disjoint, tests = not set(sides[0]) & set(sides[1]), (branch.condition, build.negate(branch.condition))
        if not are_disjoint and branch.condition.loads:  # The first side may change what it reads.
            yield from self.unsplit(branch, role, reached, around)
            return
        roles: list[s.Stmt] = []
        for warps, side, test in zip(sides, blocks(branch), tests, strict=True):
            if not warps:
                continue
            inner, guarded = ThreadSet.of(self.launch, warps), s.If(test, side, location=branch.location)
            entering = reached.inside(Role(warps, side), side)
            body = s.Block(self.unsplit(guarded, inner, entering, around))
            found = list(body[0]) if len(body) == 1 and isinstance(body[0], Roles) else [Role(warps, body)]
            found = [replace(each, location=each.location or side[0].location or branch.location) for each in found]
            if are_disjoint and warps != role.warps:
                roles += found
            else:
                yield from body if warps == role.warps else [Roles(s.Block(found), location=branch.location)]
        if roles:
            yield Roles(s.Block(roles), location=branch.location)


def _working_warps(block: s.Block, threads: ThreadSet) -> Warps:
    found: set[int] = set()
    for stmt in block:
        if isinstance(stmt, s.If):
            found.update(*(_working_warps(side, threads.inside(stmt, side)) for side in blocks(stmt)))
        elif not isinstance(stmt, s.Let):
            found.update(threads.warps)
    return tuple(sorted(found))


def _last_statements(block: s.Block) -> Iterator[s.Stmt]:
    """Those after which a thread has nothing more to do."""
    for stmt in block if all(isinstance(stmt, Role) for stmt in block) else block[-1:]:
        yield stmt
        if not isinstance(stmt, s.For | s.While):
            yield from (last for inner in blocks(stmt) for last in _last_statements(inner))


def _refuse_what_roles_cannot_do(launch: s.Launch) -> None:
    listed = list(walk_with_roles(launch.body, ThreadSet.of(launch).warps))
    roles = {warps for _, warps in listed}
    returned: set[Warps] = set()
    for stmt, warps in listed:
        if isinstance(stmt, s.Exit):
            returned.add(warps)
        elif isinstance(stmt, Role) and has_exit([stmt]) and stmt not in _last_statements(launch.body):
            if has_exit(Uniformity.of(launch, stmt.warps).divergent.intersection(walk(stmt.body))):
                problem = "only some of this role's threads may return, and more code follows it"
                raise CompileError(problem, "Put the rest of the role under `if` instead.", stmt.location)
        elif isinstance(stmt, s.For | s.While):
            returned.update(role for inner, role in walk_with_roles(stmt.body, warps) if isinstance(inner, s.Exit))
        elif is_collective(stmt) and any(set(role) < set(warps) for role in returned):
            problem = "a role may have returned by here, and this needs its threads too"
            raise CompileError(problem, "Put it under the condition of the threads that go on.", stmt.location)
        elif isinstance(stmt, s.Barrier) and stmt.among == "grid" and len(warps) * s.WARP < launch.threads:
            raise CompileError(
                "T.sync_grid needs all of the block's threads", "Move it out of the role.", stmt.location
            )
        elif isinstance(stmt, NamedBarrier) and stmt.count % s.WARP:
            problem = f"a numbered barrier between roles counts whole warps of {s.WARP}, not {stmt.count} threads"
            raise CompileError(problem, location=stmt.location)
        elif isinstance(stmt, s.Shuffle | s.ThreadReduce):
            span = stmt.width * (stmt.stride if isinstance(stmt, s.ThreadReduce) else 1)
            is_cut = any(set(role) & set(warps) and not set(warps) <= set(role) for role in roles)
            is_aligned = warps == tuple(range(warps[0], warps[-1] + 1)) and warps[0] * s.WARP % span == 0
            if s.WARP % span and (is_cut or not is_aligned):
                problem = "an exchange between warps cannot cross the edge of a role"
                raise CompileError(problem, "Exchange the values through a shared tile.", stmt.location)
