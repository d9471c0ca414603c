"""Runs a block's roles as coroutines on its one thread: a state machine, in which each goes on until it yields.

    while some role has not ended:
        for each role: jump to where it last yielded

Barriers become counters first. A role yields while it waits for one, and also after it arrives, so that a waiter sees
each phase end before the next can.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from typing import TYPE_CHECKING

from tilewright.analysis.facts import Facts
from tilewright.analysis.roles import has_roles, is_explicit
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.concurrency import NamedBarrier, Role, Roles, Yield
from tilewright.ir.dtypes import BOOL, INDEX, INT32, UINT64
from tilewright.ir.expressions import Buffer, Expr, Var
from tilewright.ir.operators import Op
from tilewright.ir.traversal import rewrite_launches, rewrite_statements, walk
from tilewright.passes.counter_barriers import CounterBarriers, has_parity, yielding_in_spins
from tilewright.passes.portable import on_the_spot
from tilewright.targets.cpu.lanes import Scope
from tilewright.targets.cpu.layout import names_used
from tilewright.targets.cpu.polling import cost_of
from tilewright.targets.llvm.builder import Variable

if TYPE_CHECKING:
    from tilewright.targets.cpu.statements import StatementEmitter

_ENDED = -1
_STEPS_IN_A_ROUND = 64
_DEADLOCK = "the roles of a block must not all wait for each other; target='interpret' shows where each one does"


def finish_asynchronous_work(function: s.Function) -> s.Function:
    return replace(function, body=on_the_spot(function.body)) if is_explicit(function.body) else function


def lower_barriers(function: s.Function) -> s.Function:
    def lower(launch: s.Launch) -> s.Launch:
        if not has_roles(launch.body):
            return launch
        statements = list(walk(launch.body))
        counters = _Counters(statements, Facts().counting(counter for stmt in statements for counter in stmt.counters))

        def in_role(role: Role) -> Role:
            counters.warps = len(role.warps)
            return replace(role, body=rewrite_statements(role.body, counters.lowered))

        *opening, roles = yielding_in_spins(launch.body)
        assert isinstance(roles, Roles)
        setup = [*counters.declarations(), *counters.initialization(), *rewrite_statements(opening, counters.lowered)]
        return replace(launch, body=s.Block([*setup, replace(roles, roles=s.Block(map(in_role, roles)))]))

    return rewrite_launches(function, lower)


class _Counters(CounterBarriers):
    warps = 0
    """Of the role that is being lowered."""

    def read(self, counter: s.Region, var: Var) -> s.Stmt:
        return s.Let(var, counter.load())

    def arrive(self, counter: s.Region) -> list[s.Stmt]:
        return [s.Atomic(Op.ADD, counter.buffer, counter.origin, build.const(1, UINT64)), Yield(is_blocked=False)]

    def spin(self, poll: list[s.Stmt]) -> s.Block:
        return s.Block([*poll, Yield(is_blocked=True)])

    def wait(self, counter: s.Region, count: Expr, parity: Expr) -> list[s.Stmt]:
        """A role that has begun to wait goes on when that phase ends, even if the next has ended too by its turn."""
        before = Var("arrivals", UINT64)
        waiting = s.Block([self.until_next_phase(counter, before, count)])
        return [self.read(counter, before), s.If(has_parity(before, count, parity), waiting)]

    def meet(self, barrier: NamedBarrier, counter: s.Region) -> list[s.Stmt]:
        before, arrival = Var("arrivals", UINT64), self.arrive(counter)
        if barrier.is_implied:
            arrival[0] = counter.store((), build.apply(Op.ADD, before, build.const(self.warps * s.WARP, UINT64)), None)
        waiting = [self.until_next_phase(counter, before, build.index(barrier.count))] if barrier.blocks else []
        return [self.read(counter, before), *arrival, *waiting]


def emit_roles(roles: Roles, emitter: StatementEmitter, scope: Scope) -> None:
    code = scope.code
    states = [code.variable(code.const(0, INT32)) for _ in roles]
    has_moved = code.variable(code.const(0, BOOL))
    with code.forever() as rounds:
        scope.fuel.spend(_STEPS_IN_A_ROUND)
        has_moved.set(0)
        for role, state in zip(roles, states, strict=True):
            _Coroutine(emitter, state, has_moved).emit(role.body, scope)
        code.exit_when(reduce(operator.and_, (state.get().eq(_ENDED) for state in states)), rounds.exit)
        with code.when(~has_moved.get(), likely=False):
            emitter.fail(s.Assert(build.FALSE, _DEADLOCK, location=roles.location), code)


class _Coroutine:
    """`state` says where the role goes on. No register survives a yield, so each value that must has a variable."""

    def __init__(self, emitter: StatementEmitter, state: Variable, has_moved: Variable) -> None:
        self.emitter, self.state, self.has_moved, self.code = emitter, state, has_moved, state.code
        self.paused = self.code.new_label()
        self.resumptions = self.code.switch(state.get(), self.paused)

    def emit(self, body: s.Block, scope: Scope) -> None:
        self.outside, end = scope.known, self.code.new_label()
        self.resume_here()
        self.block(body, scope.nested(exit=end), {})
        self.code.continue_in(end)
        self.state.set(_ENDED)
        self.has_moved.set(1)
        self.code.continue_in(self.paused)

    def resume_here(self) -> None:
        self.resumptions.append(here := self.code.new_label())
        self.code.start(here)

    def block(self, block: s.Block, scope: Scope, outer: Mapping[Var | Buffer, Variable]) -> None:
        kept = dict(outer)
        scope, fresh = replace(scope, known=dict(self.outside)), set[Var | Buffer]()
        for stmt in block:
            if any(isinstance(inner, Yield) for inner in walk([stmt])):
                self.yielding(stmt, scope, kept)
                scope, fresh = replace(scope, known=dict(self.outside)), set()
                continue
            self.reload(needed := names_used(walk([stmt])) - fresh, scope, kept)
            fresh |= needed
            self.emitter.statement(stmt, scope)
            if stmt.binds:
                kept[stmt.binds] = self.code.variable(scope.values[stmt.binds])
            elif isinstance(stmt, s.Attach):
                kept[stmt.buffer] = self.code.variable(scope.addresses[stmt.buffer])

    def reload(self, names: set[Var | Buffer], scope: Scope, kept: Mapping[Var | Buffer, Variable]) -> None:
        """Only those that are about to be used: each load costs LLVM a merge at every point of resumption."""
        for name in filter(names.__contains__, kept):
            if isinstance(name, Var):
                scope.values[name] = kept[name].get()
            else:
                scope.addresses[name] = kept[name].get()

    def yielding(self, stmt: s.Stmt, scope: Scope, kept: Mapping[Var | Buffer, Variable]) -> None:
        code = self.code
        match stmt:
            case Yield():
                self.state.set(len(self.resumptions))
                if not stmt.is_blocked:
                    self.has_moved.set(1)
                code.goto(self.paused)
                self.resume_here()
            case s.If():
                self.reload(names_used([stmt]), scope, kept)
                with code.either(scope(stmt.condition)) as arms:
                    for arm, side in zip(arms, (stmt.then, stmt.otherwise), strict=True):
                        with arm:
                            self.block(side, scope.nested(facts=scope.facts.inside(stmt, side)), kept)
            case s.For() | s.While():
                counter = code.variable(code.const(-1, INDEX))
                with code.forever() as loop:
                    scope = replace(scope, known=dict(self.outside))
                    self.reload(names_used([stmt]), scope, kept)
                    counter.set(counter.get() + 1)
                    goes_on = counter.get() < scope(stmt.extent) if isinstance(stmt, s.For) else scope(stmt.condition)
                    code.exit_when(~goes_on, loop.exit)
                    scope.fuel.spend(cost_of(stmt.body, facts := scope.facts.counting(stmt.counters)))
                    counters: dict[Var | Buffer, Variable] = {var: counter for var, _ in stmt.counters}
                    self.block(stmt.body, scope.nested(facts=facts, loop=loop), {**kept, **counters})
