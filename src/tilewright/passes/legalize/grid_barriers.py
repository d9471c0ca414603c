"""A grid barrier ends one launch and starts the next; a loop around one moves to the host."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from tilewright.analysis.liveness import Liveness
from tilewright.errors import CompileError
from tilewright.ir import statements as s
from tilewright.ir.effects import buffers_read, buffers_written
from tilewright.ir.expressions import Buffer, Var
from tilewright.ir.traversal import allocated, bound_variables, rewrite_statements, used_variables, walk


def split_at_grid_barriers(function: s.Function) -> s.Function:
    def split(stmt: s.Stmt) -> Iterable[s.Stmt]:
        return _Phases(stmt).of(stmt.body) if isinstance(stmt, s.Launch) and _barrier_in(stmt.body) else [stmt]

    return replace(function, body=rewrite_statements(function.body, split))


def _barrier_in(block: Iterable[s.Stmt]) -> s.Stmt | None:
    return next((stmt for stmt in walk(block) if isinstance(stmt, s.Barrier) and stmt.among == "grid"), None)


class _Phases:
    """Keeps what the phases that may have run so far have done."""

    def __init__(self, launch: s.Launch) -> None:
        self._launch, self._is_first = launch, True
        self._variables = bound_variables([launch])
        self._ages = {buffer: age for age, buffer in enumerate(allocated(launch.body))}
        self._written: set[Buffer] = set()
        self._exits: set[s.Stmt] = set()

    def of(self, block: s.Block) -> Iterator[s.Stmt]:
        current: list[s.Stmt] = []
        barrier = _barrier_in(block)
        assert barrier
        for stmt in (*block, barrier):
            if not (found := _barrier_in([stmt])):
                current.append(stmt)
                continue
            if current:
                yield self._phase(current, barrier)
                self._remember(current)
            current, barrier = [], found
            if isinstance(stmt, s.For) and self._variables.isdisjoint(stmt.extent.variables):
                self._variables.remove(stmt.var)
                self._remember(stmt.body)
                yield replace(stmt, body=s.Block(self.of(stmt.body)))
            elif stmt is not found:
                problem = "T.sync_grid cannot be inside a branch, or a loop whose bounds come from the block"
                raise CompileError(problem, location=stmt.location)

    def _remember(self, statements: Iterable[s.Stmt]) -> None:
        self._is_first = False
        self._written |= buffers_written(statements)
        self._exits.update(stmt for stmt in walk(statements) if isinstance(stmt, s.Exit))

    def _phase(self, statements: list[s.Stmt], barrier: s.Stmt) -> s.Launch:
        launch = self._launch
        touched = (buffers_read(statements) | buffers_written(statements)).difference(allocated(statements))
        inherited = sorted(filter(self._ages.__contains__, touched), key=self._ages.__getitem__)
        own = {*bound_variables(statements), *launch.vars, launch.thread}
        lost: list[Buffer | Var] = [*((used_variables(statements) - own) & self._variables)]
        lost += [buffer for buffer in inherited if buffer.space == "global"]  # Its address is the block's.
        lost += Liveness(s.Block(statements), self._written.intersection(inherited)).before
        carried = [name.name for name in lost] + (
            ["T.thread_return"] if self._exits.difference(walk(statements)) else []
        )
        if carried:
            raise CompileError(
                f"T.sync_grid: a block's own state cannot be carried across it, and `{min(carried)}` would be",
                "Store it in a tensor, such as a T.alloc_global, and read it again afterwards.",
                barrier.location,
            )
        location = launch.location if self._is_first else statements[0].location
        return replace(launch, body=s.Block([*map(s.Alloc, inherited), *statements]), location=location)
