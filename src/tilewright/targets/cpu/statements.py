"""Emits statements. Under a condition that differs by lane, both sides run, each with its lanes masked."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.concurrency import Roles
from tilewright.ir.dtypes import INDEX
from tilewright.ir.expressions import Expr, Var
from tilewright.ir.report import Report
from tilewright.targets.cpu import remarks
from tilewright.targets.cpu.atomics import emit_atomic
from tilewright.targets.cpu.copies import emit_copy
from tilewright.targets.cpu.gemm import emit_gemm
from tilewright.targets.cpu.lanes import LaneEvaluator, Scope
from tilewright.targets.cpu.pauses import Coroutine, Pause
from tilewright.targets.cpu.polling import cost_of
from tilewright.targets.cpu.prefetch import emit_prefetch
from tilewright.targets.cpu.reduce import Accumulators, reductions_in
from tilewright.targets.cpu.roles import emit_roles
from tilewright.targets.cpu.vectorize import lane_variable, vectors_at_once
from tilewright.targets.host import abi
from tilewright.targets.host.records import write_frame
from tilewright.targets.llvm import conversions
from tilewright.targets.llvm.builder import Code
from tilewright.targets.llvm.values import POINTER, Val

_Counters = tuple[tuple[Var, Expr], ...]


@dataclass
class StatementEmitter:
    """A function that it fills returns 0, or 1 plus the position in `assertions` of one that failed."""

    report: Report
    assertions: list[s.Assert]
    prints: list[s.Print]
    emit_launch: Callable[[s.Launch, Scope], None]

    def block(self, block: s.Block, scope: Scope) -> None:
        for stmt in block:
            self.statement(stmt, scope)

    def statement(self, stmt: s.Stmt, scope: Scope) -> None:
        code, lanes = scope.code, scope.lanes
        match stmt:
            case s.Let():
                evaluator = LaneEvaluator(scope)
                scope.values[stmt.var] = evaluator(stmt.value)
                if lanes and evaluator.varies(stmt.value):
                    lanes.varying.add(stmt.var)
            case s.Alloc() if stmt.buffer.space == "var":
                zero = code.const(0, stmt.buffer.dtype.working, lanes.count if lanes else 1)
                scope.variables[stmt.buffer] = code.variable(zero)
                if lanes:
                    lanes.varying.add(stmt.buffer)
            case s.Store():
                evaluator = LaneEvaluator(scope)
                evaluator.store(stmt.writes[0], evaluator(stmt.value))
                remarks.on_store(stmt, evaluator, self.report)
            case s.Atomic():
                emit_atomic(stmt, scope)
            case s.Attach():
                scope.addresses[stmt.buffer] = scope(stmt.address).to(POINTER)
            case s.Print():
                self.prints.append(stmt)
                frame = write_frame(code, [conversions.widest(scope(value)) for value in stmt.values])
                number = code.const(len(self.prints) - 1, INDEX)
                status = code.call(abi.PRINT, [code.address_of(abi.PRINTER), number, frame], INDEX)
                with code.when(status.ne(0), likely=False):
                    code.ret(status)
            case Pause():
                assert isinstance(code, Coroutine)
                self.assertions.append(s.Assert(build.FALSE, "this wait ends", location=stmt.location))
                code.pause(stmt.state, abi.DEADLOCK + len(self.assertions))
            case s.Exit():
                code.jump(scope.exit) if scope.exit else code.ret(0)
            case Roles():
                emit_roles(stmt, self, scope)
            case s.If():
                self._branch(stmt, scope)
            case s.For():
                self._serial(stmt.counters, (), stmt.body, scope, partial(self.block, stmt.body))
            case s.While():
                with code.forever() as loop:
                    scope = scope.nested()
                    scope.fuel.spend(cost_of(stmt.body, scope.facts))
                    code.exit_when(~scope(stmt.condition), loop.exit)
                    self.block(stmt.body, replace(scope, loop=loop))
            case s.Break() | s.Continue():
                assert scope.loop
                code.jump(scope.loop.exit if isinstance(stmt, s.Break) else scope.loop.repeat)
            case s.Assert():
                with code.when(_active(~scope(stmt.condition), scope).any(), likely=False):
                    self.fail(stmt, code)
            case s.Parallel():
                self._parallel(stmt, scope)
            case s.Launch():
                self.emit_launch(stmt, scope)
            case s.Gemm():
                emit_gemm(stmt, scope)
            case s.Copy():
                emit_copy(stmt, scope)
                remarks.on_transpose(stmt, self.report)
            case s.Prefetch():
                emit_prefetch(stmt.region, scope)
            case _:
                assert isinstance(stmt, s.Alloc), "tiles are placed when the launch starts"

    def fail(self, assertion: s.Assert, code: Code) -> None:
        self.assertions.append(assertion)
        code.ret(len(self.assertions))

    def _branch(self, stmt: s.If, scope: Scope) -> None:
        code, condition = scope.code, scope(stmt.condition)
        sides = [(block, scope.nested(facts=scope.facts.inside(stmt, block))) for block in (stmt.then, stmt.otherwise)]
        if scope.lanes is None or condition.lanes == 1:
            with code.either(condition) as arms:
                for arm, (block, inner) in zip(arms, sides, strict=True):
                    with arm:
                        self.block(block, inner)
            return
        for taken, (block, inner) in zip((condition, ~condition), sides, strict=True):
            if block:
                mask = _active(taken, scope)
                # Not only for speed: what the condition proves of a scalar access holds only if some lane passed.
                with code.when(mask.any()):
                    self.block(block, replace(inner, lanes=replace(scope.lanes, mask=mask)))

    def _serial(
        self, counters: _Counters, inner: _Counters, body: s.Block, scope: Scope, emit: Callable[[Scope], None]
    ) -> None:
        """`emit` makes the `inner` loops, and the body."""
        if not counters:
            return emit(scope)
        (var, extent), rest = counters[0], counters[1:]
        steps = cost_of(body, scope.facts.counting((*counters, *inner)), (*rest, *inner))
        with scope.fuel.counted(scope(extent), scope.facts.interval(extent)[1], steps) as (scope.values[var], loop):
            return self._serial(rest, inner, body, replace(scope.counting(var, extent), loop=loop), emit)

    def _parallel(self, loop: s.Parallel, scope: Scope) -> None:
        var = lane_variable(loop, scope.isa.lanes)

        def innermost(outer: Scope) -> None:
            self.block(loop.body, outer) if var is None else self._vector_loop(loop, var, outer)

        remarks.on_loop(loop, var, scope, self.report)
        outer = tuple(counter for counter in loop.counters if counter[0] is not var)
        in_lanes = tuple(counter for counter in loop.counters if counter[0] is var)
        self._serial(outer, in_lanes, loop.body, replace(scope, row=outer[-1][0] if outer else scope.row), innermost)

    def _vector_loop(self, loop: s.Parallel, var: Var, scope: Scope) -> None:
        extent, at_once = dict(loop.counters)[var], vectors_at_once(loop, var, scope.isa.lanes)
        lanes, length = scope.lanes_for(extent) * at_once, scope.facts.interval(extent)[1]
        accumulators: dict[s.Stmt, Accumulators] = {
            stmt: Accumulators(stmt, scope, lanes, length) for stmt in reductions_in(loop, var)
        }
        for inner in scope.vectors(var, extent, at_once, cost_of(loop.body, scope.counting(var, extent).facts)):
            for stmt in loop.body:
                accumulators[stmt].add(inner) if stmt in accumulators else self.statement(stmt, inner)
        for accumulator in accumulators.values():
            with scope.code.when(scope(extent) > 0):
                accumulator.finish(scope.nested())


def _active(condition: Val, scope: Scope) -> Val:
    return condition if scope.lanes is None or scope.lanes.mask is None else condition & scope.lanes.mask
