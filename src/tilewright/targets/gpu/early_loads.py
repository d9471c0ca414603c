"""Finds the loads in a thread's loop that can be issued some iterations early, and writes them out for a group of them.

A load can run early if its address and its condition follow from the counter, from what the loop leaves alone and from
other early loads, and if nothing in between writes what it reads. A branch around it becomes its condition.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from tilewright.analysis.accesses import access
from tilewright.analysis.facts import Facts
from tilewright.analysis.outline import without
from tilewright.analysis.simplify import simplifier
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.effects import buffers_read, buffers_written, may_leave
from tilewright.ir.expressions import MAX_EXPRESSION_DEPTH, MAX_EXPRESSION_SIZE, Buffer, Expr, Var
from tilewright.ir.traversal import (
    bound_variables,
    expressions,
    relocator,
    rewrite_statements,
    substitute,
    used_variables,
    walk,
)
from tilewright.targets.gpu.context import Context
from tilewright.targets.gpu.nodes import LoadsIssued, Move, Realign, thread_array
from tilewright.targets.gpu.shared_memory import overlap
from tilewright.targets.gpu.vectors import in_memory

_FEW_LOADS = 4
"""An instruction scheduler keeps so many in flight unasked."""

Held = dict[Buffer, Buffer]
"""For each array that one iteration loads into, the array that holds a whole group's values."""


def is_load(stmt: s.Stmt) -> bool:
    return isinstance(stmt, Move) and in_memory(stmt.source) and stmt.target.buffer.is_private


class EarlyLoads:
    """The loads of `loop` that may pass `distance` earlier iterations. `rest` is the body without them.

    `levels` are in the order of their dependences: an address in one may come from the loads in those before it.
    """

    def __init__(self, loop: s.For, distance: int, facts: Facts, context: Context) -> None:
        self.loop, self.context, self._distance = loop, context, distance
        statements = list(walk(loop.body))
        self._facts = facts.counting(counter for stmt in walk([loop]) for counter in stmt.counters)
        self._bound = bound_variables(loop.body)
        self._writers = Counter(region.buffer for stmt in statements for region in stmt.writes)
        self._stores = [stmt for stmt in statements if any(map(in_memory, stmt.writes))]
        self._position = {stmt: position for position, stmt in enumerate(statements)}
        self._is_unsynchronized = all(map(_is_unsynchronized, statements))
        self._allocations = {stmt.buffer: stmt for stmt in statements if isinstance(stmt, s.Alloc)}
        self._values: dict[Expr, Expr] = {}
        self._depths: dict[Buffer, int] = {}
        self._counted: set[Var | Buffer] = {loop.var}
        # A raw address has no bounds check, so it is read only where the program reads it.
        may_speculate = context.function.disjoint or not may_leave(loop.body)
        found = dict(self._search(loop.body, build.TRUE)) if distance and may_speculate else {}
        found = {old: new for old, new in found.items() if buffers_written([new]) <= self._depths.keys()}
        self.arrays = list(dict.fromkeys(region.buffer for stmt in walk(found.values()) for region in stmt.writes))
        self.levels = [
            [load for load in found.values() if self._depth(load) == depth]
            for depth in sorted(set(map(self._depth, found.values())))
        ]
        marks = (stmt for stmt in loop.body if found and isinstance(stmt, LoadsIssued))
        self.rest = without(loop.body, {*found, *marks, *(self._allocations[array] for array in self.arrays)})

    @property
    def spaces(self) -> set[str]:
        """Where the loads that move with the counter come from."""
        moves = (stmt for level in self.levels for stmt in walk(level) if isinstance(stmt, Move))
        return {move.source.buffer.space for move in moves if move.target.buffer in self._counted}

    def _search(self, block: s.Block, guard: Expr) -> Iterator[tuple[s.Stmt, s.Stmt]]:
        """Each early statement, and a form of it that needs nothing else in the body."""
        for stmt in block:
            if isinstance(stmt, s.Let) and (value := self._early(stmt.value)):
                self._values[stmt.var] = value
            elif all(is_load(x) or isinstance(x, s.If) for x in walk([stmt])):
                if all(map(self._can_run_early, walk([stmt]))):
                    yield stmt, self._record(_only_if(guard, substitute([stmt], self._values)[0]))
            elif isinstance(stmt, s.If) and (test := self._early(stmt.condition)):
                yield from self._search(stmt.then, build.all_of([guard, test]))
                yield from self._search(stmt.otherwise, build.all_of([guard, build.negate(test)]))

    def _early(self, expr: Expr) -> Expr | None:
        """The same value without the body's names, if it is known before the iteration starts."""
        expr = build.substitute(expr, self._values)
        is_small = expr.depth <= MAX_EXPRESSION_DEPTH and expr.tree_size <= MAX_EXPRESSION_SIZE
        buffers = {load.buffer for load in expr.loads}
        is_changed = any(self._writers[b] or (b in self._allocations and b not in self._depths) for b in buffers)
        return expr if is_small and not is_changed and not expr.variables & self._bound else None

    def _can_run_early(self, stmt: s.Stmt) -> bool:
        if not all(map(self._early, expressions(stmt))):
            return False
        return not isinstance(stmt, Move) or (stmt.target.buffer in self._allocations and self._is_unchanged(stmt))

    def _record(self, load: s.Stmt) -> s.Stmt:
        """An array is known early once all the statements that write it are."""
        depth = self._depth(load)
        is_counted = not self._counted.isdisjoint([*used_variables([load]), *buffers_read([load])])
        for array in (region.buffer for stmt in walk([load]) for region in stmt.writes):
            self._writers[array] -= 1
            self._counted.update([array] if is_counted else [])
            if not self._writers[array]:
                self._depths[array] = depth + 1
        return load

    def _depth(self, load: s.Stmt) -> int:
        """A branch comes after the plain loads, which it would otherwise hold up."""
        return max((self._depths.get(array, 0) for array in buffers_read([load])), default=0) + isinstance(load, s.If)

    def _is_unchanged(self, load: Move) -> bool:
        buffer, dependences = load.source.buffer, self.context.dependences
        if buffer.space == "global" and not dependences.others_may_write(buffer):
            return True
        return self._is_unsynchronized and not any(self._may_overwrite(store, load) for store in self._stores)

    def _may_overwrite(self, store: s.Stmt, load: Move) -> bool:
        target, source = (self._box(stmt, point) for stmt, point in ((store, store.writes[0]), (load, load.source)))
        if target.buffer.space == source.buffer.space == "shared" and target.buffer.memory is not source.buffer.memory:
            return overlap(target.buffer, source.buffer)
        gap = Var("gap", limits=(int(self._position[load] < self._position[store]), self._distance))
        later = tuple(build.substitute(at, {self.loop.var: build.add(self.loop.var, gap)}) for at in source.origin)
        written = access(target, self._facts, self._bound, writes=True)
        read = access(replace(source, origin=later), self._facts, {gap, *self._bound})
        return self.context.dependences.conflict(written, read, self._facts)

    def _box(self, stmt: s.Stmt, point: s.Region) -> s.Region:
        """All the elements of an access."""
        count = build.index(stmt.count if isinstance(stmt, Move) else 1)
        axes = tuple(n for n, stride in enumerate(self.context.alignment.strides(point.buffer)) if stride is build.ONE)
        return replace(point, axes=axes, shape=(count,) * len(axes))

    # A group of iterations

    def held(self, count: int) -> Held:
        sizes = {array: (array.static_size or 1) * (count if array in self._counted else 1) for array in self.arrays}
        return {array: thread_array(array.name, size, array.dtype) for array, size in sizes.items()}

    def allocations(self, held: Held) -> list[s.Stmt]:
        return [replace(self._allocations[array], buffer=held[array]) for array in held]

    def in_iteration(self, block: s.Block, first: Expr, number: int, held: Held) -> s.Block:
        """A part of the body, as the iteration `first + number` runs it."""

        def move(point: s.Region) -> s.Region:
            if point.buffer not in held:
                return point
            start = number * (point.buffer.static_size or 1) if point.buffer in self._counted else 0
            return s.Region(held[point.buffer], (build.add(point.origin[0], start),))

        relocate = relocator(move)
        return rewrite_statements(substitute(block, {self.loop.var: build.add(first, number)}), lambda x: [relocate(x)])

    def issue(self, first: Expr, count: int, held: Held, facts: Facts, wanted: Expr = build.TRUE) -> list[s.Stmt]:
        """The loads of `count` iterations, of which the loop's end may cut some off. Neighbours share one access.

        The group is skipped unless it is `wanted`, which must hold for any group that the loop's end cuts.
        """
        simplify = simplifier(facts.assuming(wanted))
        is_whole = simplify(build.less(build.add(first, count - 1), self.loop.extent)) is build.TRUE
        is_reached = simplifier(facts)(wanted) if is_whole else build.less(self.loop.var, self.loop.extent)
        issued: list[s.Stmt] = []
        for level in self.levels:
            loads = [_only_if(is_reached, load) for load in level]
            widths = [self._width(load, first, count) for load in loads]
            for number in range(count):
                for load, width in zip(loads, widths, strict=True):
                    if number % width == 0 if buffers_written([load]) & self._counted else number == 0:
                        wide = replace(load, count=load.count * width) if isinstance(load, Move) else load
                        issued += self.in_iteration(s.Block([wide]), first, number, held)
        is_many = "global" in self.spaces and sum(map(is_load, issued)) > _FEW_LOADS
        return [*issued, LoadsIssued()] if is_many else issued

    def _width(self, load: s.Stmt, first: Expr, count: int) -> int:
        if not isinstance(load, Move) or load.target.buffer.static_size != 1:
            return 1
        alignment, lane, varying = self.context.alignment, Var("lane"), self._counted - {self.loop.var}
        position: dict[Expr, Expr] = {self.loop.var: build.add(first, lane)}
        condition, *indices = (build.substitute(part, position) for part in (load.condition, *load.source.origin))
        width = alignment.width(load.source.buffer, tuple(indices), lane, count, varying)
        while not alignment.is_same_for(condition, lane, width, varying):
            width //= 2
        return width


def _only_if(condition: Expr, load: s.Stmt) -> s.Stmt:
    if isinstance(load, Move):
        return replace(load, condition=build.all_of([condition, load.condition]))
    return load if condition is build.TRUE else s.If(condition, s.Block([load]))


def _is_unsynchronized(stmt: s.Stmt) -> bool:
    """Whether no other thread's write can become visible at a statement, and it skips no load that may race."""
    is_relaxed = isinstance(stmt, s.Atomic) and stmt.order == "relaxed" and not stmt.var
    return is_relaxed or isinstance(stmt, s.Let | s.Store | s.Alloc | s.If | s.For | Move | Realign | LoadsIssued)
