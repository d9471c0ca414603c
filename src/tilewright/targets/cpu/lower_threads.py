"""Rewrites thread-level code as block-level code, by cutting a loop over the threads wherever they must meet.

    x = a[thread]                       for thread in parallel(128): x = a[thread]; xs[thread] <- x; s[thread] <- x
    s[thread] <- x               →      for thread in parallel(128): x = xs[thread]; b[thread] <- s[127 - thread] + x
    barrier(block)
    b[thread] <- s[127 - thread] + x

What is the same for all threads stays as it is, and runs once. The rest is gathered into thread loops, cut at barriers,
exchanges and possible dependences between threads; what lives across a cut gets an axis for the thread. A divergent
branch or loop with a cut inside runs in step: `waiting[thread]` is zero for the threads that take part, and otherwise
says what will wake them.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from tilewright.analysis.dependences import Dependences
from tilewright.analysis.uniformity import Uniformity, uses_threads
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.affine import Affine
from tilewright.ir.dtypes import INDEX, INT32, DType
from tilewright.ir.effects import jumps, regions_read
from tilewright.ir.expressions import Buffer, Expr, Load, Var
from tilewright.ir.operators import Op
from tilewright.ir.traversal import (
    allocated,
    bound_variables,
    map_blocks,
    rewrite_launches,
    rewrite_statements,
    used_variables,
    walk,
)
from tilewright.passes.relocate import relocator

_RUNNING, _ENDED = 0, -1
_COLLECTIVE = s.Barrier | s.Shuffle | s.ThreadReduce | s.TileOp | s.Parallel | s.Exit


def lower_threads(function: s.Function) -> s.Function:
    dependences = Dependences.of(function)

    def lower(launch: s.Launch) -> s.Launch:
        if uses_threads(launch):
            return replace(launch, body=_Lowering(launch, dependences).body)
        return replace(
            launch, body=rewrite_statements(launch.body, lambda stmt: [stmt] * (type(stmt) is not s.Barrier))
        )

    return rewrite_launches(function, lower)


class _Lowering:
    def __init__(self, launch: s.Launch, dependences: Dependences) -> None:
        self.thread, self.count, self.dependences = launch.thread, build.index(launch.threads), dependences
        self.tiles: list[Buffer] = []
        self.spilled: dict[Var, Buffer] = {}
        self.per_thread = {
            buffer: self.tile(buffer.name, buffer.dtype, buffer.static_size or 1)
            for buffer in allocated(launch.body)
            if buffer.space == "local"
        }
        self.uniformity = Uniformity(launch, self.per_thread)  # Dead code may have been all that made one differ.
        self.waiting = Load(self.tile("waiting", INT32), (build.ZERO, self.thread))
        self.codes = itertools.count(1)
        self.loops: list[tuple[int, int] | None] = []
        """For each open loop that runs in step, the codes of the threads that broke out and that continued."""
        some_end = any(isinstance(stmt, s.Exit) for stmt in walk(self.uniformity.divergent))
        lowered = self.block(launch.body, masked=some_end)
        everyone_runs = s.Fill(s.Region.whole(self.waiting.buffer), build.const(_RUNNING, INT32))
        self.body = s.Block([*map(s.Alloc, self.tiles), everyone_runs, *lowered])

    def tile(self, name: str, dtype: DType, each: int = 1) -> Buffer:
        """So many elements for each thread, with the threads' side by side."""
        self.tiles.append(Buffer(name, (build.index(each), self.count), dtype, "fragment"))
        return self.tiles[-1]

    def block(self, block: Iterable[s.Stmt], masked: bool) -> list[s.Stmt]:
        """`masked` says that some threads may be waiting."""
        result: list[s.Stmt] = []
        group: list[s.Stmt] = []
        traffic = self.traffic()
        for stmt in block:
            if isinstance(stmt, s.Alloc):
                if stmt.buffer.space == "var" and stmt.buffer in self.uniformity.varying:
                    self.per_thread[stmt.buffer] = self.tile(stmt.buffer.name, stmt.buffer.dtype)
                result += [stmt] * (stmt.buffer not in self.per_thread)
                continue
            joins = self.fits_thread_loop(stmt)
            if group and (not joins or traffic.meets(stmt)):
                result.append(self.thread_loop(group, masked))
                group, traffic = [], self.traffic()
            if joins:
                group.append(stmt)
                traffic.add(stmt)
            else:
                result += self.together(stmt, masked)
        return [*result, self.thread_loop(group, masked)] if group else result

    def fits_thread_loop(self, stmt: s.Stmt) -> bool:
        if any(isinstance(inner, _COLLECTIVE) for inner in walk([stmt])) or any(jumps([stmt])):
            return False
        if not isinstance(stmt, s.If | s.For | s.While):
            return isinstance(stmt, s.Atomic) or self.uniformity.depends_on_thread(stmt)
        return stmt in self.uniformity.divergent and not self.traffic().add(stmt).meets(stmt)

    def traffic(self) -> _Traffic:
        return _Traffic(self.thread, self.uniformity, self.dependences)

    def thread_loop(self, statements: list[s.Stmt], masked: bool) -> s.Stmt:
        reloaded = sorted(
            (var for var in used_variables(statements) if var in self.spilled), key=lambda var: var.serial
        )
        body: list[s.Stmt] = [s.Let(var, self.own(self.spilled[var])) for var in reloaded]
        for stmt in statements:
            body.append(stmt)
            if var := stmt.binds:
                self.spilled[var] = self.tile(var.name, var.dtype)
                body.append(s.Store(self.spilled[var], (build.ZERO, self.thread), var))
        block = rewrite_statements(body, self.privatized)
        if masked:
            block = s.Block([s.If(self.is_waiting(_RUNNING), block)])
        return s.Parallel((self.thread,), (self.count,), block, location=statements[0].location)

    def own(self, tile: Buffer) -> Load:
        return Load(tile, (build.ZERO, self.thread))

    def privatized(self, stmt: s.Stmt) -> Iterator[s.Stmt]:
        def moved(element: s.Region) -> s.Region:
            if element.buffer not in self.per_thread:
                return element
            flat: Expr = build.ZERO
            for index, size in zip(element.origin, element.buffer.shape, strict=True):
                flat = build.add(build.mul(flat, size), index)
            return s.Region(self.per_thread[element.buffer], (flat, self.thread))

        if not (isinstance(stmt, s.Alloc) and stmt.buffer in self.per_thread):
            yield relocator(moved)(stmt)

    # Statements that the threads do together

    def is_waiting(self, code: int) -> Expr:
        return build.apply(Op.EQ, self.waiting, build.const(code, INT32))

    def wait(self, code: int) -> s.Store:
        return s.Store(self.waiting.buffer, self.waiting.indices, build.const(code, INT32))

    def wake(self, *codes: int) -> s.Stmt:
        return self.thread_loop([s.If(self.is_waiting(code), s.Block([self.wait(_RUNNING)])) for code in codes], False)

    def suspend_unless(self, condition: Expr, code: int) -> s.Stmt:
        return self.thread_loop([s.If(condition, s.Block(), s.Block([self.wait(code)]))], True)

    def census(self, code: int = _RUNNING) -> tuple[list[s.Stmt], Var]:
        """Statements that count the threads with a code, and the variable that then holds the count."""
        total, result = Load(self.tile("census", INT32), (build.ZERO, build.ZERO)), Var("running", INDEX)
        add = s.Atomic(Op.ADD, total.buffer, total.indices, build.cast(self.is_waiting(code), INT32))
        clear = s.Store(total.buffer, total.indices, build.const(0, INT32))
        return [clear, self.thread_loop([add], False), s.Let(result, build.cast(total, INDEX))], result

    def together(self, stmt: s.Stmt, masked: bool) -> list[s.Stmt]:
        match stmt:
            case s.Barrier():
                return self.barrier(stmt) if masked and stmt.among == "block" else []
            case s.Shuffle() | s.ThreadReduce():
                return self.exchange(stmt, masked)
            case s.Exit() if masked:
                return [self.thread_loop([self.wait(_ENDED)], True)]
            case s.Break() | s.Continue() if codes := self.loops[-1]:
                return [self.thread_loop([self.wait(codes[isinstance(stmt, s.Continue)])], True)]
            case s.If() if stmt in self.uniformity.divergent:
                return self.branch(stmt)
            case s.For() | s.While() if masked or stmt in self.uniformity.divergent:
                return self.loop(stmt)
            case s.If():
                return [map_blocks(stmt, lambda inner: self.block(inner, masked))]
            case s.For() | s.While():
                self.loops.append(None)
                lowered = map_blocks(stmt, lambda inner: self.block(inner, False))
                self.loops.pop()
                return [lowered]
            case _ if masked and not isinstance(stmt, s.Let | s.Attach):
                counting, running = self.census()
                return [*counting, s.If(build.less(0, running), s.Block([stmt]))]
        return [stmt]

    def barrier(self, barrier: s.Barrier) -> list[s.Stmt]:
        (counting, running), (counting_ended, ended) = self.census(), self.census(_ENDED)
        wanted = build.sub(self.count, ended) if barrier.count is None else build.index(barrier.count)
        is_met = build.equal(build.floormod(running, wanted), 0)
        return [*counting, *counting_ended, s.Assert(is_met, barrier.requirement, location=barrier.location)]

    def exchange(self, stmt: s.Shuffle | s.ThreadReduce, masked: bool) -> list[s.Stmt]:
        board = self.tile("exchanged", stmt.var.dtype)
        if isinstance(stmt, s.Shuffle):
            op, place = Op.ADD, stmt.source
            offer: s.Stmt = s.Store(board, (build.ZERO, self.thread), stmt.value)
        else:
            op, place = stmt.op, stmt.group(self.thread)
            offer = s.Atomic(op, board, (build.ZERO, place), stmt.value)
        return [
            s.Fill(s.Region.whole(board), build.reduction_identity(op, board.dtype)),
            self.thread_loop([offer], masked),
            self.thread_loop([s.Let(stmt.var, Load(board, (build.ZERO, place)))], masked),
        ]

    def branch(self, stmt: s.If) -> list[s.Stmt]:
        for_else, for_end = next(self.codes), next(self.codes)
        result = [self.suspend_unless(stmt.condition, for_else), *self.block(stmt.then, True)]
        if stmt.otherwise:
            result += [self.thread_loop([self.wait(for_end)], True), self.wake(for_else)]
            result += self.block(stmt.otherwise, True)
        return [*result, self.wake(for_else, for_end)]

    def loop(self, stmt: s.For | s.While) -> list[s.Stmt]:
        left, continued = next(self.codes), next(self.codes)
        trips = Load(Buffer("trips", (), INDEX, "var"), ())
        condition = stmt.condition if isinstance(stmt, s.While) else build.less(stmt.var, stmt.extent)
        counting, running = self.census()
        body = [self.suspend_unless(condition, left), *counting, s.If(build.equal(running, 0), s.Block([s.Break()]))]
        if isinstance(stmt, s.For):
            body[:0] = [s.Let(stmt.var, trips), s.Store(trips.buffer, (), build.add(trips, 1))]
        self.loops.append((left, continued))
        body += [*self.block(stmt.body, True), self.wake(continued)]
        self.loops.pop()
        start = [s.Alloc(trips.buffer), s.Store(trips.buffer, (), build.ZERO)]
        return [*start, s.While(build.TRUE, s.Block(body), location=stmt.location), self.wake(left)]


class _Traffic:
    """What some statements do to memory that other threads can reach.

    Each access has a party, and two of one party never carry a value between threads: both are to an element that is
    each thread's own, or they are the writes of one store or of one atomic update whose result is not used.
    """

    def __init__(self, thread: Var, uniformity: Uniformity, dependences: Dependences) -> None:
        self._thread, self._uniformity, self._dependences = thread, uniformity, dependences
        self._bound: set[Var] = set()
        self._parties: defaultdict[tuple[Buffer | None, bool], set[object]] = defaultdict(set)
        """By the memory, and whether it is written."""

    def add(self, stmt: s.Stmt) -> _Traffic:
        for memory, writes, party in self._accesses(stmt):
            self._parties[memory, writes].add(party)
        return self

    def meets(self, stmt: s.Stmt) -> bool:
        """Whether one thread's access in a statement may conflict with another's in those before it."""
        return any(
            self._parties[memory, wrote] - {party}
            for memory, writes, party in self._accesses(stmt)
            for wrote in {True, not writes}
        )

    def _accesses(self, outer: s.Stmt) -> Iterator[tuple[Buffer | None, bool, object]]:
        self._bound |= bound_variables([outer])
        for stmt in walk([outer]):
            is_update = isinstance(stmt, s.Atomic) and not stmt.var
            for writes, regions in ((False, regions_read(stmt)), (True, stmt.writes)):
                for element in (element for element in regions if not element.buffer.is_private):
                    commutes = element in stmt.writes and (is_update or (writes and isinstance(stmt, s.Store)))
                    party = element if self._is_own(element) else stmt if commutes else object()
                    yield self._dependences.alias_class(element.buffer), writes, party

    def _is_own(self, element: s.Region) -> bool:
        return any(
            Affine.of(index).step(self._thread) and not index.loads and self._bound.isdisjoint(index.variables)
            for index in element.origin
            if self._uniformity.varying.isdisjoint(index.variables - {self._thread})
        )
