"""Which threads of a block get to a statement, where their numbers alone decide that."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import groupby

import numpy as np

from tilewright.analysis.facts import Facts
from tilewright.analysis.instances import Instances
from tilewright.analysis.simplify import simplify
from tilewright.caching import cached_property
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.concurrency import Role, Roles, Synchronization
from tilewright.ir.expressions import Apply, Expr, Select, Var
from tilewright.ir.operators import Array, Op
from tilewright.ir.traversal import blocks, rewrite_launches, rewrite_statements, used_variables, walk

Warps = tuple[int, ...]


class ThreadSet:
    """Some of a block's threads. `thread` is the variable that has their `numbers`."""

    def __init__(self, thread: Var, numbers: Array) -> None:
        self.thread, self.numbers = thread, numbers
        self._columns = Instances({thread: numbers}, ())
        self.fold = build.rewriter(self._folded)
        """Makes a constant of each part of an expression that the numbers give one value."""

    @staticmethod
    def of(launch: s.Launch, warps: Warps | None = None) -> ThreadSet:
        numbers = np.arange(launch.threads)
        return ThreadSet(launch.thread, numbers if warps is None else numbers[np.isin(numbers // s.WARP, warps)])

    def __len__(self) -> int:
        return len(self.numbers)

    @cached_property
    def warps(self) -> Warps:
        return tuple(sorted(set((self.numbers // s.WARP).tolist())))  # `np.unique` would import `numpy.ma`.

    def values(self, expr: Expr) -> Array | None:
        """For each thread, if its number is all that an expression uses."""
        return self._columns(expr) if expr.variables <= {self.thread} and not expr.loads else None

    def is_same_in_each_warp(self, expr: Expr) -> bool:
        values = self.values(expr)
        return values is not None and bool(((values[1:] == values[:-1]) | (np.diff(self.numbers // s.WARP) > 0)).all())

    def _folded(self, expr: Expr) -> Expr:
        values = self.values(expr) if expr.variables and not expr.dtype.is_float else None
        if values is not None and len(values) and (values == values[0]).all():
            return build.const(values[0].item(), expr.dtype)
        return expr

    def where(self, condition: Expr, holds: bool = True) -> ThreadSet:
        """Those in which a condition may hold, or may fail."""
        return ThreadSet(self.thread, self.numbers[self._may_be(condition, holds)])

    def _may_be(self, condition: Expr, outcome: bool) -> Array:
        if (values := self.values(condition)) is not None:
            return values == outcome
        match condition:
            case Apply(op=Op.NOT, args=(inner,)):
                return self._may_be(inner, not outcome)
            case Apply(op=Op.AND | Op.OR, args=(a, b)):
                first, second = self._may_be(a, outcome), self._may_be(b, outcome)
                return first & second if (condition.op is Op.AND) == outcome else first | second
            case Select(condition=test, if_true=a, if_false=b):
                sides = (
                    self._may_be(test, holds) & self._may_be(side, outcome) for side, holds in ((a, True), (b, False))
                )
                return np.logical_or(*sides)
        return np.ones(len(self), bool)

    def inside(self, stmt: s.Stmt, block: s.Block) -> ThreadSet:
        """Those that may enter one of a statement's blocks."""
        if isinstance(stmt, Role):
            return ThreadSet(self.thread, self.numbers[np.isin(self.numbers // s.WARP, stmt.warps)])
        if isinstance(stmt, s.If) and self.thread in stmt.condition.variables:
            return self.where(stmt.condition, block is stmt.then)
        return self

    @property
    def condition(self) -> Expr:
        """That a thread is one of these."""
        runs = np.split(self.numbers, np.flatnonzero(np.diff(self.numbers) > 1) + 1)
        return is_among(self.thread, [range(run[0], run[-1] + 1) for run in runs if len(run)])

    @property
    def rank(self) -> Expr:
        """A thread's place among these, if they are whole warps."""
        return build.add(self.thread, stepwise(self.thread, {warp: n - warp for n, warp in enumerate(self.warps)}))


def describe_warps(warps: Warps) -> str:
    runs = ([warp for _, warp in run] for _, run in groupby(enumerate(warps), lambda pair: pair[1] - pair[0]))
    return "threads " + " and ".join(f"{run[0] * s.WARP} to {(run[-1] + 1) * s.WARP - 1}" for run in runs)


def is_among(number: Expr, runs: Iterable[range]) -> Expr:
    tests = [build.all_of([build.at_most(run.start, number), build.less(number, run.stop)]) for run in runs]
    return simplify(build.balanced(Op.OR, tests, build.FALSE), Facts())


def stepwise(thread: Expr, warps: Mapping[int, int]) -> Expr:
    """An expression for `warps[thread // WARP] * WARP`, with a term only where the table's value changes."""
    (_, last), *rest = sorted(warps.items())
    total = build.index(last * s.WARP)
    for warp, count in rest:
        step = build.select(build.less(thread, warp * s.WARP), build.ZERO, build.index((count - last) * s.WARP))
        total, last = build.add(total, step) if count != last else total, count
    return total


def walk_with_threads(block: Iterable[s.Stmt], threads: ThreadSet) -> Iterator[tuple[s.Stmt, ThreadSet]]:
    """Every statement, with the threads that may get to it."""
    for stmt in block:
        yield stmt, threads
        for inner in blocks(stmt):
            yield from walk_with_threads(inner, threads.inside(stmt, inner))


def walk_with_roles(block: Iterable[s.Stmt], warps: Warps) -> Iterator[tuple[s.Stmt, Warps]]:
    """Every statement, with the warps of the innermost role that it is in."""
    for stmt in block:
        yield stmt, warps
        for inner in blocks(stmt):
            yield from walk_with_roles(inner, stmt.warps if isinstance(stmt, Role) else warps)


def is_collective(stmt: s.Stmt) -> bool:
    """Whether the threads of a role do it once, together."""
    is_wrapper = isinstance(stmt, s.Group) and any(isinstance(x, s.Parallel | s.TileOp) for x in walk(stmt.body))
    return is_wrapper or isinstance(stmt, s.Parallel | s.TileOp)


def has_roles(block: Iterable[s.Stmt]) -> bool:
    return any(isinstance(stmt, Roles) for stmt in walk(block))


def is_separate(launch: s.Launch) -> bool:
    """Whether its roles have their own numbers for their threads."""
    return any(isinstance(stmt, Role) and stmt.thread for stmt in walk(launch.body))


def is_concurrent(block: Iterable[s.Stmt]) -> bool:
    """Whether some threads may wait for others, so that source order is not the order in which things happen."""
    return any(isinstance(stmt, Roles | Synchronization) for stmt in walk(block))


def is_explicit(block: Iterable[s.Stmt]) -> bool:
    """Whether a traced program has a schedule of its author's, which no pass may rearrange."""
    return any(isinstance(stmt, Roles | Synchronization | s.Async | s.Wait) for stmt in walk(block))


def as_sequential(function: s.Function) -> s.Function:
    """With roles as branches and asynchronous work done on the spot, for analyses of what a program touches."""

    def rewrite(launch: s.Launch) -> s.Launch:
        def rule(stmt: s.Stmt) -> Iterable[s.Stmt]:
            match stmt:
                case Role():  # Its condition matters only to the statements that use the thread.
                    condition = ThreadSet.of(launch, stmt.warps).condition
                    runs = groupby(stmt.body, lambda inner: launch.thread in used_variables([inner]))
                    return [new for uses, run in runs for new in ([s.If(condition, s.Block(run))] if uses else run)]
                case Roles():
                    return stmt.roles
                case s.Group():
                    return stmt.body
            return [] if isinstance(stmt, Synchronization | s.Wait) else [stmt]

        return replace(launch, body=rewrite_statements(launch.body, rule))

    return rewrite_launches(function, rewrite) if is_explicit(function.body) else function
