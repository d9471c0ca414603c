"""Writes out each thread's own program.

    for i in distributed(1024):            move(x[8 * thread], held, 8)
        y[i] <- x[i] * 2         →         out[0] <- held[0] * 2;  ...;  out[7] <- held[7] * 2
                                           move(out, y[8 * thread], 8)

A thread's iterations are independent, so they go through the body side by side, a statement at a time. All their loads
are then issued before any is used, and neighbours share one wide access. Conditions become predicates, except around
statements that each iteration must run alone. Short serial loops get the same treatment where it is legal.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from tilewright.analysis.cost import instruction_count
from tilewright.analysis.facts import Facts
from tilewright.analysis.ownership import owns
from tilewright.analysis.simplify import simplify, simplify_block
from tilewright.analysis.uniformity import depends_on
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.affine import Affine
from tilewright.ir.dtypes import BOOL
from tilewright.ir.effects import buffers_read, buffers_written, jumps, regions_touched
from tilewright.ir.elementwise import nest, one_trip
from tilewright.ir.expressions import Buffer, Const, Expr, Var, static_value
from tilewright.ir.operators import Op
from tilewright.ir.traversal import allocated, bound_variables, expressions, map_parts, substitute, walk
from tilewright.targets.gpu.alignment import is_interval
from tilewright.targets.gpu.coalescing import memory_accesses, vector_axis, vector_width
from tilewright.targets.gpu.context import Context
from tilewright.targets.gpu.gemms import lower_gemm
from tilewright.targets.gpu.nodes import Commit, Fault, HiddenRoles, Preload, TiledGemm, when
from tilewright.targets.gpu.reductions import butterfly, lower_scan
from tilewright.targets.gpu.vectors import Scope, Slot, Transfers, Vector, all_slots, bounds_check, in_memory

_SLOTS_AT_ONCE = 64


def distribute(body: s.Block, context: Context) -> s.Block:
    return s.Block(_Distributor(context).block(body, [Vector([Slot()])], Scope(context.facts)))


class _Distributor:
    def __init__(self, context: Context) -> None:
        self.context = context

    def block(self, block: Sequence[s.Stmt], vectors: list[Vector], scope: Scope) -> Iterator[s.Stmt]:
        vectors = [vector for vector in vectors if vector.active is not build.FALSE]
        for stmt, own in zip(block if vectors else (), scope.along(block), strict=False):
            yield from self.statement(stmt, vectors, own)

    def statement(self, stmt: s.Stmt, vectors: list[Vector], scope: Scope) -> Iterator[s.Stmt]:
        context = self.context
        if isinstance(stmt, s.DistributedLoop | TiledGemm) and (
            special := context.architecture.lower(stmt, scope.facts, context)
        ):
            yield from self.block(special, vectors, scope)
            return
        match stmt:
            case s.DistributedLoop():
                yield from self.distributed(stmt, vectors[0], scope)
            case TiledGemm():
                yield from self.block(list(lower_gemm(stmt)), vectors, scope)
            case s.Scan():
                yield from self.block(lower_scan(stmt, context), vectors, scope)
            case s.ThreadReduce():
                masks = [stmt.stride << bit for bit in range(stmt.width.bit_length() - 1)]
                shuffles, total = butterfly(stmt.op, stmt.value, masks, context.thread)
                yield from self.block([*shuffles, s.Let(stmt.var, total)], vectors, scope)
            case s.Async():
                yield from self.block(stmt.body, vectors, replace(scope, touched_later=frozenset()))
                yield from [Commit(stmt.queue)] if stmt.commits else []
            case s.Alloc():
                yield from self.allocation(stmt, vectors, scope)
            case s.Store() if stmt.buffer in scope.preloaded:
                yield from Transfers(vectors, scope, context).preload(stmt)
            case s.Store():
                yield from self.store(stmt, vectors, scope)
            case s.Atomic(op=Op.ADD, var=None, order="relaxed") if stmt.buffer.space == "global" and (
                widest := context.architecture.widest_addition(stmt.buffer.dtype)
            ):
                transfers = Transfers(vectors, scope, context)
                yield from (*transfers.fetch(expressions(stmt)), *transfers.store(stmt.writes[0], stmt.value, widest))
            case Preload():
                yield from self.block(stmt.body, vectors, replace(scope, preloaded=_filled_once(stmt.body)))
            case s.Group():
                yield from self.block(stmt.body, vectors, scope)
            case s.If():
                yield from self.branch(stmt, vectors, scope)
            case s.For() | s.While():
                yield from self.loop(stmt, vectors, scope)
            case _:
                yield from Transfers(vectors, scope, context).fetch(expressions(stmt))
                yield from self.plain(stmt, vectors, scope)

    def distributed(self, loop: s.DistributedLoop, outer: Vector, scope: Scope) -> Iterator[s.Stmt]:
        share, is_primary = Share(loop, scope.facts, self.context), loop.layout.is_primary(self.context.thread)
        has_effects, runs = (is_primary, build.TRUE) if loop.in_replicas else (build.TRUE, is_primary)
        inner = Scope(share.facts, share.lane, set(), True, has_effects, scope.touched_later, scope.preloaded)
        body, vectors, batch = share.body(), share.vectors(outer), max(1, _SLOTS_AT_ONCE // share.width)
        code = [new for n in range(0, len(vectors), batch) for new in self.block(body, vectors[n : n + batch], inner)]
        yield from when(runs, nest(share.rounds, code, loop.location))

    def allocation(self, stmt: s.Alloc, vectors: list[Vector], scope: Scope) -> Iterator[s.Stmt]:
        buffer = stmt.buffer
        if buffer.space == "fragment":
            yield type(stmt)(buffer.registers)
        elif buffer.is_private:
            scope.varying.add(buffer)
            for slot in all_slots(vectors):
                slot.buffers[buffer] = replace(buffer) if scope.is_copy else buffer
                yield type(stmt)(slot.buffers[buffer])
        else:
            yield stmt

    def store(self, stmt: s.Store, vectors: list[Vector], scope: Scope) -> Iterator[s.Stmt]:
        transfers, (point,) = Transfers(vectors, scope, self.context), stmt.writes
        if scope.touched_later is not None and stmt.buffer.space == "shared":
            if stmt.buffer.memory not in scope.touched_later and (copies := transfers.copy_asynchronously(stmt)):
                yield from copies
                return
            if any(load.buffer.space == "global" for load in stmt.value.loads):
                text = f"{stmt.buffer.name} is filled through registers, and its threads wait for their loads"
                remedy = "Copy without converting, from rows that start on 4 bytes or, better, 16."
                self.context.report.warn(stmt, "synchronous copy", text, remedy)
        yield from transfers.fetch(expressions(stmt))
        if in_memory(point):
            yield from transfers.store(point, stmt.value)
            return
        for vector in vectors:
            for slot in vector.slots:
                place = slot.place(point)
                runs = build.all_of([vector.active, transfers.in_slot(scope.mask, slot)])
                yield s.Store(place.buffer, place.origin, build.select(runs, slot(stmt.value), place.load()))

    def plain(self, stmt: s.Stmt, vectors: list[Vector], scope: Scope) -> Iterator[s.Stmt]:
        is_shared = isinstance(stmt, s.Let) and not depends_on(stmt.value, {scope.lane, *scope.varying})
        if stmt.binds and not is_shared:
            scope.varying.add(stmt.binds)
        is_visible = isinstance(stmt, s.Print | Fault) or any(map(in_memory, stmt.reads))
        for vector in vectors:
            runs = build.all_of([vector.active, scope.has_effects]) if is_visible else vector.active
            for slot in vector.slots[: 1 if is_shared else None]:
                own = map_parts(stmt, slot, slot.buffer)
                if stmt.binds and scope.is_copy:
                    own = replace(own, var=(fresh := replace(stmt.binds)))  # type: ignore[call-arg]
                    for sharer in vector.slots if is_shared else [slot]:
                        sharer.values[stmt.binds] = fresh
                if isinstance(own, s.Atomic):
                    yield from _guarded(own, build.all_of([runs, slot(bounds_check(stmt.reads[0], scope.facts))]))
                else:
                    yield from [own] if isinstance(own, s.Binding) else when(runs, [own])

    def branch(self, stmt: s.If, vectors: list[Vector], scope: Scope) -> Iterator[s.Stmt]:
        transfers = Transfers(vectors, scope, self.context)
        yield from transfers.fetch([stmt.condition])
        if not transfers.is_same(stmt.condition, transfers.count):
            if _can_mask(stmt, scope):
                for side, test in ((stmt.then, stmt.condition), (stmt.otherwise, build.negate(stmt.condition))):
                    facts, mask = scope.facts.inside(stmt, side), build.all_of([scope.mask, test])
                    yield from self.block(side, vectors, replace(scope, facts=facts, mask=mask))
                return
            vectors = [single for vector in vectors for single in vector.apart()]
        tests = [transfers.simplify(vector.slots[0](stmt.condition)) for vector in vectors]
        scopes = [scope.knowing(scope.facts.inside(stmt, side)) for side in (stmt.then, stmt.otherwise)]
        # Without a branch around them, copies can be issued among the instructions before and after.
        is_early = scope.touched_later is not None or bool(scope.preloaded)
        only_copies = is_early and all(isinstance(x, s.DistributedLoop | s.Let) for x in stmt.then)
        if len(set(tests)) == 1 and not isinstance(tests[0], Const) and not (only_copies and not stmt.otherwise):
            sides = (
                s.Block(self.block(side, vectors, inner))
                for side, inner in zip((stmt.then, stmt.otherwise), scopes, strict=True)
            )
            yield s.If(tests[0], *sides, location=stmt.location)
            return
        for position, test in enumerate(tests):
            if test.loads:
                tests[position] = taken = Var("taken", BOOL)
                yield s.Let(taken, test)
        pairs = list(zip(vectors, tests, strict=True))
        yield from self.block(stmt.then, [vector.where(test) for vector, test in pairs], scopes[0])
        yield from self.block(stmt.otherwise, [vector.where(build.negate(test)) for vector, test in pairs], scopes[1])

    def loop(self, loop: s.For | s.While, vectors: list[Vector], scope: Scope) -> Iterator[s.Stmt]:
        slots, inner = all_slots(vectors), scope.knowing(scope.facts.counting(loop.counters))
        inner = inner.before(loop.body)
        for slot in slots:
            slot.known = {}
        limits = {slot(loop.extent if isinstance(loop, s.For) else loop.condition) for slot in slots}
        if isinstance(loop, s.While) or len(limits) > 1 or any(jumps(loop.body)):
            for vector in vectors:
                for slot in vector.slots:
                    slot.known = {}
                    head, body = map_parts(loop, slot), s.Block(self.block(loop.body, [Vector([slot])], inner))
                    yield from when(vector.active, [replace(head, body=body)])
        elif len(vectors[0].slots) == 1 and (width := serial_width(loop, scope.facts, self.context)) > 1:
            yield from self.side_by_side(loop, width, vectors, scope)
        elif should_unroll(loop, len(slots)):
            for number in range(static_value(loop.extent) or 0):
                copies = [
                    Vector([slot.child({loop.var: build.index(number)}) for slot in v.slots], v.active) for v in vectors
                ]
                yield from self.block(loop.body, copies, replace(inner, is_copy=True))
        else:
            yield replace(loop, extent=limits.pop(), body=s.Block(self.block(loop.body, vectors, inner)))

    def side_by_side(self, loop: s.For, width: int, vectors: list[Vector], scope: Scope) -> Iterator[s.Stmt]:
        run, lane, count = Var(loop.var.name), Var("lane"), (static_value(loop.extent) or 0) // width
        facts = scope.facts.counting([(run, build.index(count)), (lane, build.index(width))])
        body = simplify_block(substitute(loop.body, {loop.var: build.add(build.mul(run, width), lane)}), facts)
        wide = [
            Vector([v.slots[0].child({run: build.index(number), lane: build.index(n)}) for n in range(width)], v.active)
            for v in vectors
            for number in range(count)
        ]
        changed: set[Var | Buffer] = {buffer for buffer in buffers_written(body) if buffer.is_private}
        yield from self.block(body, wide, replace(scope, facts=facts, lane=lane, varying=changed, is_copy=True))


def _can_mask(branch: s.If, scope: Scope) -> bool:
    """Whether a branch that cuts through vectors can leave them whole, for the sake of its accesses to memory."""
    tests = [branch.condition, *([build.negate(branch.condition)] if branch.otherwise else [])]
    if branch.condition.loads or scope.touched_later is not None or scope.preloaded:
        return False
    is_plain = all(isinstance(stmt, s.Let | s.Store | s.If | s.Alloc) for stmt in walk([branch]))
    has_accesses = bool(memory_accesses(s.Block([branch])))
    return is_plain and has_accesses and all(is_interval(test, scope.lane, scope.varying) for test in tests)


def _filled_once(block: s.Block) -> frozenset[Buffer]:
    stores = [stmt.buffer for stmt in walk(block) if isinstance(stmt, s.Store) and stmt.buffer.space == "fragment"]
    repeated = buffers_written(stmt for stmt in walk(block) if isinstance(stmt, s.For))
    return frozenset(fragment for fragment in stores if stores.count(fragment) == 1) - repeated


def _guarded(atomic: s.Atomic, condition: Expr) -> Iterator[s.Stmt]:
    """An atomic access with its bounds check. One of a thread's own memory is a plain access."""
    old, place = replace(atomic.var) if atomic.var else None, atomic.reads[0]
    access: list[s.Stmt] = [replace(atomic, var=old)]
    if atomic.buffer.is_private:
        new = build.apply(atomic.op, place.load(), atomic.value) if isinstance(atomic.op, Op) else atomic.value
        if atomic.expected is not None:
            new = build.select(build.equal(place.load(), atomic.expected), new, place.load())
        access = [*([s.Let(old, place.load())] if old else []), *(place.store((), new, None) for _ in atomic.writes)]
    if not (atomic.var and old):
        yield from when(condition, access)
        return
    kept = s.Region(Buffer(old.name, (), old.dtype, "var"), ())
    yield from (s.Alloc(kept.buffer), kept.store((), build.safe_value(atomic.buffer), None))
    yield from (*when(condition, [*access, kept.store((), old, None)]), s.Let(atomic.var, kept.load()))


# One thread's share of a loop with a layout.
#
# Each index is split into a run, and along the axis on which a thread has neighbours, a lane within that run:
# `j = 8 * run + lane`. The body is analysed once in those terms, and each vector then gives the runs their values.


_WIDEST = 16


@dataclass(frozen=True)
class _Axis:
    """The layout's `span` is repeated `rounds` times, which `round` counts."""

    run: Var
    width: int
    round: Var
    rounds: Expr
    span: int


class Share:
    def __init__(self, loop: s.DistributedLoop, facts: Facts, context: Context) -> None:
        self.loop, self.context, self.lane, layout = loop, context, Var("lane"), loop.layout
        fastest = vector_axis(loop, context)
        self.width = 1 if fastest is None else math.gcd(layout.run(fastest), _WIDEST)
        self.axes: list[_Axis] = []
        for axis, ((var, extent), span) in enumerate(zip(loop.counters, layout.span, strict=True)):
            rounds = build.ONE if facts.interval(extent)[1] <= span else simplify(build.ceildiv(extent, span), facts)
            self.axes.append(_Axis(Var(var.name), self.width if axis == fastest else 1, Var("round"), rounds, span))
        self.rounds = [(axis.round, axis.rounds) for axis in self.axes if axis.rounds is not build.ONE]
        runs = [(axis.run, build.mul(axis.rounds, axis.span // axis.width)) for axis in self.axes]
        self.facts = facts.counting([*self.rounds, *runs, (self.lane, build.index(self.width))])

    def body(self) -> s.Block:
        loop = self.loop
        split: dict[Expr, Expr] = {
            var: build.add(build.mul(axis.run, axis.width), self.lane) if axis.width > 1 else axis.run
            for var, axis in zip(loop.vars, self.axes, strict=True)
        }
        body = s.Block([one_trip(loop.body)]) if any(jumps(loop.body)) else loop.body
        is_live = build.all_of(build.less(var, extent) for var, extent in loop.counters)
        return simplify_block(substitute([s.If(is_live, body)], split), self.facts)

    def vectors(self, outer: Vector) -> list[Vector]:
        (parent,), layout = outer.slots, self.loop.layout
        starts: dict[Expr, Affine] = {}
        for axis, start in zip(self.axes, layout.start(self.context.thread), strict=True):
            earlier = Affine.of(0 if axis.rounds is build.ONE else axis.round) * axis.span
            starts[axis.run], _ = (start + earlier).split(axis.width)
        vectors = []
        for offset in sorted(layout.offsets):
            pairs = list(zip(self.axes, offset, strict=True))
            if all(at % axis.width == 0 for axis, at in pairs):
                steps: dict[Expr, int] = {axis.run: at // axis.width for axis, at in pairs}
                runs = {run: (starts[run] + step).expr for run, step in steps.items()}
                lanes = ((runs | {self.lane: build.index(n)}, steps | {self.lane: n}) for n in range(self.width))
                vectors.append(Vector([parent.child(*lane) for lane in lanes], outer.active))
        return vectors


# Which of a thread's short serial loops to unroll, and which can also share their accesses to memory.


_MAX_STATEMENTS = 2048
_MAX_OPERATIONS = 12_000
_MAX_SIDE_BY_SIDE = 64


def should_unroll(loop: s.For, copies: int) -> bool:
    """An array stays in registers only if all its indices are constants."""
    arrays = [r for stmt in walk(loop.body) for r in regions_touched(stmt) if r.buffer.space == "local"]
    if not any(loop.var in index.variables for array in arrays for index in array.origin):
        return False
    is_plain = not any(isinstance(stmt, s.Attach | s.Parallel | s.TileOp | HiddenRoles) for stmt in walk(loop.body))
    if not is_plain or static_value(loop.extent) is None:
        return False
    is_short = copies * _unrolled([loop], lambda stmt: len(list(walk([stmt])))) <= _MAX_STATEMENTS
    return is_short and copies * _unrolled([loop], lambda stmt: instruction_count([stmt])) <= _MAX_OPERATIONS


def _unrolled(block: Iterable[s.Stmt], size: Callable[[s.Stmt], int]) -> int:
    return sum(
        (static_value(stmt.extent) or 1) * _unrolled(stmt.body, size) if isinstance(stmt, s.For) else size(stmt)
        for stmt in block
    )


def serial_width(loop: s.For, facts: Facts, context: Context) -> int:
    """How many iterations can go through the body side by side, and gain by it."""
    trips, statements = static_value(loop.extent), list(walk(loop.body))
    if trips is None or trips > min(_MAX_SIDE_BY_SIDE, loop.unroll_factor or trips):
        return 1
    if not all(isinstance(stmt, s.Let | s.Store | s.If | s.Alloc) for stmt in statements):
        return 1
    inner, inside = bound_variables(loop.body), facts.counting(loop.counters)
    accesses = [a for a in memory_accesses(loop.body) if not any(index.variables & inner for index in a.origin)]
    width = max((vector_width(access, loop.var, inside, context, trips & -trips) for access in accesses), default=1)
    written = {region.buffer for stmt in statements for region in stmt.writes} - set(allocated(loop.body))
    return width if width > 1 and all(_keeps_order(buffer, written, loop, context) for buffer in written) else 1


def _keeps_order(buffer: Buffer, written: set[Buffer], loop: s.For, context: Context) -> bool:
    """Either each iteration has an element of its own, or one store is all that touches a thread's own buffer."""
    touches = [
        (stmt, r)
        for stmt in walk(loop.body)
        for r in regions_touched(stmt)
        if context.dependences.may_alias(r.buffer, buffer)
    ]
    if buffer.is_private and len({stmt for stmt, _ in touches}) == 1:
        return not any(depends_on(index, [buffer]) for access in memory_accesses(loop.body) for index in access.origin)
    first, inner = touches[0][1], bound_variables(loop.body)
    constant = buffers_read(loop.body).difference(written, allocated(loop.body))
    is_own = owns(first.origin, [loop.var], Facts().counting(loop.counters), inner, constant)
    return is_own and all(region == first for _, region in touches)
