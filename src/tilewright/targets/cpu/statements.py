"""Emits statements. Under a condition that differs by lane, both sides run, each with its lanes masked."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tilewright.analysis.dependences import Dependences
from tilewright.analysis.facts import MOST_TRIPS
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.concurrency import Roles
from tilewright.ir.dtypes import BOOL, INDEX
from tilewright.ir.effects import jumps
from tilewright.ir.expressions import Apply, Expr, Var
from tilewright.ir.operators import Op
from tilewright.ir.report import Report
from tilewright.targets.cpu import remarks
from tilewright.targets.cpu.atomics import emit_atomic
from tilewright.targets.cpu.copies import emit_copy
from tilewright.targets.cpu.gemm import emit_gemm
from tilewright.targets.cpu.lanes import LaneEvaluator, LaneLoop, Scope
from tilewright.targets.cpu.layout import WarpTile, strides
from tilewright.targets.cpu.pauses import Coroutine, Pause
from tilewright.targets.cpu.permutes import record_stores
from tilewright.targets.cpu.polling import cost_of
from tilewright.targets.cpu.prefetch import emit_prefetch
from tilewright.targets.cpu.reduce import Accumulators, reductions_in
from tilewright.targets.cpu.roles import emit_roles
from tilewright.targets.cpu.vectorize import is_cheap, lane_variable, vectors_at_once
from tilewright.targets.host import abi
from tilewright.targets.host.records import write_frame
from tilewright.targets.llvm import conversions
from tilewright.targets.llvm.builder import Code, Loop
from tilewright.targets.llvm.values import POINTER, Val

_Counters = tuple[tuple[Var, Expr], ...]


@dataclass
class StatementEmitter:
    """A function that it fills returns 0, or 1 plus the position in `assertions` of one that failed."""

    report: Report
    dependences: Dependences
    assertions: list[s.Assert]
    prints: list[s.Print]
    emit_launch: Callable[[s.Launch, Scope], None]

    def block(self, block: Sequence[s.Stmt], scope: Scope, accumulators: Mapping[s.Stmt, Accumulators] = {}) -> None:
        records: dict[s.Stmt, list[s.Store]] = {}
        held: dict[s.Stmt, Val] = {}
        for position, stmt in enumerate(block):
            if isinstance(stmt, s.Store) and scope.lanes and stmt not in records:
                fields = LaneEvaluator(scope).record_size(stmt.writes[0])
                is_dense = fields and strides(stmt.buffer)[-1] is build.ONE
                stores = fields and is_dense and record_stores(block[position:], fields, self.dependences)
                records |= dict.fromkeys(stores, stores) if stores else {}
            if isinstance(stmt, s.Store) and stmt in records:
                held[stmt] = scope(stmt.value)
                if all(store in held for store in records[stmt]):
                    LaneEvaluator(scope).store_records([(store.writes[0], held[store]) for store in records[stmt]])
            elif stmt in accumulators:
                accumulators[stmt].add(scope)
            else:
                self.statement(stmt, scope)
            if isinstance(scope.loop, LaneLoop) and any(jumps([stmt])):
                rest = block[position + 1 :]
                return self._under(
                    scope.loop.running.get(), scope, partial(self.block, rest, accumulators=accumulators)
                )
        return None

    def _under(self, condition: Val, scope: Scope, emit: Callable[[Scope], None]) -> None:
        """Not only for speed: what a condition proves of a scalar access holds only if some lane passed."""
        assert scope.lanes
        mask = _active(condition, scope)
        with scope.code.when(mask.any()):
            emit(scope.nested(lanes=replace(scope.lanes, mask=mask)))

    def _lane_loop(self, loop: s.For | s.While, scope: Scope) -> None:
        """It goes on for as long as any lane does."""
        assert scope.lanes
        code, lanes, everyone = scope.code, scope.lanes, scope.code.const(True, BOOL, scope.lanes.count)
        masks, counter = (
            LaneLoop(code.variable(_active(everyone, scope)), code.variable(everyone)),
            code.variable(code.const(0, INDEX)),
        )
        with code.forever() as rounds:
            scope.fuel.spend(cost_of(loop.body, scope.facts.counting(loop.counters)))
            code.exit_when(~masks.alive.get().any(), rounds.exit)
            before = scope.nested(lanes=replace(lanes, mask=masks.alive.get()), loop=masks)
            if isinstance(loop, s.For):
                scope.values[loop.var] = counter.get()
                counter.set(counter.get() + 1)
            goes_on = build.less(loop.var, loop.extent) if isinstance(loop, s.For) else loop.condition
            if isinstance(loop, s.For):
                before = before.nested(facts=before.facts.counting([(loop.var, build.index(_most_trips(loop, scope)))]))
            masks.alive.set(mask := _active(before(goes_on), before))
            masks.running.set(everyone)
            self._under(mask, before.nested(facts=scope.facts.counting(loop.counters)), partial(self.block, loop.body))

    def statement(self, stmt: s.Stmt, scope: Scope) -> None:
        code, lanes = scope.code, scope.lanes
        match stmt:
            case s.Let():
                evaluator = LaneEvaluator(scope)
                scope.values[stmt.var] = evaluator(stmt.value)
                if lanes and evaluator.varies(stmt.value):
                    lanes.varying.add(stmt.var)
                if lanes and stmt.var.dtype.is_integer:
                    lanes.ranges[stmt.var] = Var(stmt.var.name, stmt.var.dtype, evaluator.interval(stmt.value))
            case s.Alloc() if stmt.buffer.space == "var":
                zero = code.const(0, stmt.buffer.dtype.working, lanes.count if lanes else 1)
                scope.variables[stmt.buffer] = code.variable(zero)
                if lanes:
                    lanes.varying.add(stmt.buffer)
            case s.Alloc(buffer=WarpTile() as tile):
                scope.addresses[tile] = code.stack(s.WARP * tile.dtype.bytes)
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
            case s.For() | s.While() if lanes and _lanes_part_in(stmt, scope):
                self._lane_loop(stmt, scope)
            case s.Break() | s.Continue() if isinstance(scope.loop, LaneLoop):
                staying = ~_active(code.const(True, BOOL, scope.loop.alive.get().lanes), scope)
                for mask in scope.loop if isinstance(stmt, s.Break) else [scope.loop.running]:
                    mask.set(mask.get() & staying)
            case s.For():
                self._serial(stmt.counters, (), stmt.body, scope, partial(self.block, stmt.body))
            case s.While():
                with code.forever() as loop:
                    scope = scope.nested()
                    scope.fuel.spend(cost_of(stmt.body, scope.facts))
                    code.exit_when(~scope(stmt.condition), loop.exit)
                    self.block(stmt.body, replace(scope, loop=loop))
            case s.Break() | s.Continue():
                assert isinstance(scope.loop, Loop)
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
                emit_prefetch(stmt, scope)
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
                self._under(taken, inner, partial(self.block, block))

    def _serial(
        self, counters: _Counters, inner: _Counters, body: s.Block, scope: Scope, emit: Callable[[Scope], None]
    ) -> None:
        """`emit` makes the `inner` loops, and the body."""
        if not counters:
            return emit(scope)
        (var, extent), rest = counters[0], counters[1:]
        steps = cost_of(body, scope.facts.counting((*counters, *inner)), (*rest, *inner))
        # LLVM would work a clamped count out again in each trip, and inside a vector loop the trips are short.
        stop = (
            scope(extent).opaque()
            if scope.lanes and isinstance(extent, Apply) and extent.op is Op.MIN
            else scope(extent)
        )
        with scope.fuel.counted(stop, scope.facts.interval(extent)[1], steps) as (scope.values[var], loop):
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
        steps = cost_of(loop.body, scope.counting(var, extent).facts)
        for inner in scope.vectors(var, extent, at_once, steps, is_cheap=is_cheap(loop)):
            masks = (scope.code.variable(scope.code.const(True, BOOL, lanes)) for _ in LaneLoop._fields)
            self.block(
                loop.body, replace(inner, loop=LaneLoop(*masks) if any(jumps(loop.body)) else None), accumulators
            )
        for accumulator in accumulators.values():
            with scope.code.when(scope(extent) > 0):
                accumulator.finish(scope.nested())


def _lanes_part_in(loop: s.For | s.While, scope: Scope) -> bool:
    return isinstance(loop, s.While) or any(jumps(loop.body)) or LaneEvaluator(scope).varies(loop.extent)


def _most_trips(loop: s.For, scope: Scope) -> int:
    """With one more, in which the last lanes leave."""
    return min(max(scope.facts.interval(loop.extent)[1], 0), MOST_TRIPS) + 1


def _active(condition: Val, scope: Scope) -> Val:
    return condition if scope.lanes is None or scope.lanes.mask is None else condition & scope.lanes.mask
