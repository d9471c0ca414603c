"""Spells out `T.sync_grid`.

Where only tensors are carried across, a barrier ends one launch and starts the next, and a loop around one moves to the
host. That works for a grid of any size. Otherwise all blocks are resident, and count their arrivals in a tensor:

                         barrier(block)
                         for _ in parallel(1):
    barrier(grid)   →        before = atomic_add(arrivals[0], 1, release)
                             while atomic_load(arrivals[0], acquire) < (before // blocks + 1) * blocks: pass
                         barrier(block)
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from tilewright.analysis.liveness import Liveness
from tilewright.analysis.roles import is_concurrent
from tilewright.errors import CompileError, Location
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.dtypes import INDEX
from tilewright.ir.effects import buffers_touched, buffers_written, jumps
from tilewright.ir.elementwise import once
from tilewright.ir.expressions import Buffer, Expr, Var
from tilewright.ir.operators import Op
from tilewright.ir.traversal import allocated, bound_variables, rewrite_statements, used_variables, walk


def lower_grid_barriers(function: s.Function) -> s.Function:
    scratch = list(function.scratch)

    def lower(stmt: s.Stmt) -> Iterable[s.Stmt]:
        if isinstance(stmt, s.Parallel) and (barrier := _barrier_in(stmt.body)):
            problem = "T.sync_grid cannot be inside T.Parallel, whose iterations are unordered"
            raise CompileError(problem, "Put it between two such loops.", barrier.location)
        if not isinstance(stmt, s.Launch) or not _barrier_in(stmt.body):
            return [stmt]
        try:
            return list(_Phases(stmt).of(stmt.body))
        except _CannotSplit:
            scratch.append(Buffer("arrivals", (build.ONE,), INDEX, "global"))
            return _with_resident_blocks(stmt, scratch[-1])

    body = rewrite_statements(function.body, lower)
    return replace(function, body=body, scratch=tuple(scratch))


def _is_barrier(stmt: s.Stmt) -> bool:
    return isinstance(stmt, s.Barrier) and stmt.among == "grid"


def _barrier_in(block: Iterable[s.Stmt]) -> s.Stmt | None:
    return next(filter(_is_barrier, walk(block)), None)


def _with_resident_blocks(launch: s.Launch, arrivals: Buffer) -> list[s.Stmt]:
    def lower(stmt: s.Stmt) -> Iterable[s.Stmt]:
        return _counting(arrivals, build.product(launch.extents), stmt.location) if _is_barrier(stmt) else [stmt]

    clear = s.Block([s.Store(arrivals, (build.ZERO,), build.ZERO, location=launch.location)])
    block, thread = Var("block"), Var("thread", limits=(0, 0))
    return [
        s.Launch((block,), (build.ONE,), thread, s.Block(), clear, location=launch.location),
        replace(launch, body=rewrite_statements(launch.body, lower), progress="coresident"),
    ]


def _counting(arrivals: Buffer, blocks: Expr, at: Location | None) -> list[s.Stmt]:
    """No block can arrive at the next barrier before all have at this one, so the count itself tells the phase."""
    before, now, cell = Var("before"), Var("now"), (arrivals, (build.ZERO,))
    is_open = build.at_most(build.mul(build.add(build.floordiv(before, blocks), 1), blocks), now)
    poll = s.Atomic("load", *cell, build.ZERO, now, "acquire", location=at), s.If(is_open, s.Block([s.Break()]))
    arrive = s.Atomic(Op.ADD, *cell, build.ONE, before, "release", location=at)
    meeting = once([arrive, s.While(build.TRUE, s.Block(poll), location=at)], at)
    return [s.Barrier("block", location=at), meeting, s.Barrier("block", location=at)]


class _CannotSplit(Exception):
    """A block carries something of its own across a barrier, or decides whether it comes to one."""


class _Phases:
    """Keeps what the phases that may have run so far have done."""

    def __init__(self, launch: s.Launch) -> None:
        if is_concurrent(launch.body):  # Barriers have a state too.
            raise _CannotSplit
        self._launch, self._is_first = launch, True
        self._variables = bound_variables([launch])
        self._ages = {buffer: age for age, buffer in enumerate(allocated(launch.body))}
        self._written: set[Buffer] = set()
        self._exits: set[s.Stmt] = set()

    def of(self, block: s.Block) -> Iterator[s.Stmt]:
        current: list[s.Stmt] = []
        for stmt in (*block, s.Barrier("grid")):
            if not _barrier_in([stmt]):
                current.append(stmt)
                continue
            if current:
                yield self._phase(current)
                self._remember(current)
            current = []
            if isinstance(stmt, s.For) and self._variables.isdisjoint(stmt.extent.variables):
                self._variables.remove(stmt.var)
                self._remember(stmt.body)
                yield replace(stmt, body=s.Block(self.of(stmt.body)))
            elif not _is_barrier(stmt):
                raise _CannotSplit

    def _remember(self, statements: Iterable[s.Stmt]) -> None:
        self._is_first = False
        self._written |= buffers_written(statements)
        self._exits.update(stmt for stmt in walk(statements) if isinstance(stmt, s.Exit))

    def _phase(self, statements: list[s.Stmt]) -> s.Launch:
        launch = self._launch
        touched = buffers_touched(statements).difference(allocated(statements))
        inherited = sorted(filter(self._ages.__contains__, touched), key=self._ages.__getitem__)
        own = {*bound_variables(statements), *launch.vars, launch.thread}
        if (
            (used_variables(statements) - own) & self._variables
            or any(buffer.space == "global" for buffer in inherited)  # Its address is the block's.
            or Liveness(s.Block(statements), self._written.intersection(inherited)).before
            or self._exits.difference(walk(statements))
            or any(jumps(statements))
        ):
            raise _CannotSplit
        location = launch.location if self._is_first else statements[0].location
        return replace(launch, body=s.Block([*map(s.Alloc, inherited), *statements]), location=location)
