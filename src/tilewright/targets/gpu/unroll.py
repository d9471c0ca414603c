"""Unrolls a thread's serial loops, so that many of their loads are in flight at once.

    for k in range(n):                  for g in range(n // 32):
        move(x[k], held, 1)      →          move(x[32 * g], held[0], 4);  ...;  move(x[32 * g + 28], held[28], 4)
        total <- total + held[0]            total <- total + held[0];  ...;  total <- total + held[31]
                                        ...                                     the remainder, in groups of 8

Only loads move, as far as `early_loads.py` allows, so every result stays the same. A `T.Pipelined` loop is also double
buffered in registers: each half of a group runs while the other half's loads are in flight.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from tilewright.analysis.cost import instruction_count
from tilewright.analysis.facts import Facts, map_blocks_with_facts
from tilewright.analysis.lookahead import is_pipelined, stage_count
from tilewright.analysis.simplify import simplify
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.dtypes import DType
from tilewright.ir.effects import jump_kinds
from tilewright.ir.elementwise import one_trip
from tilewright.ir.expressions import Buffer, Const, Expr, Var
from tilewright.ir.traversal import allocated, renewed, walk
from tilewright.targets.gpu.context import Context
from tilewright.targets.gpu.early_loads import EarlyLoads, Held, is_load
from tilewright.targets.gpu.nodes import (
    HiddenRoles,
    LoadsIssued,
    Move,
    Realign,
    Sync,
    SyncThreadsCount,
    when,
)
from tilewright.targets.gpu.vectors import in_memory

_MOST_LOADS = 32
_MOST_LOAD_REGISTERS = 64
_WORKING_REGISTERS = 32
"""Left for addresses and intermediate values."""
_LARGEST_FACTOR = {"global": 64, "shared": 8}
_USUAL_OPERATIONS, _MOST_OPERATIONS = 1024, 8192
"""In an unrolled body: where the compiler chooses the factor, and where the author does."""

_PLAIN = s.Let | s.Store | s.Alloc | s.If | s.Break | s.Continue | s.Atomic | Move | Realign | LoadsIssued
_COLLECTIVE = s.Shuffle | s.Barrier | Sync | SyncThreadsCount


def unroll_loops(body: s.Block, context: Context) -> s.Block:
    def visit(block: s.Block, facts: Facts, outer: tuple[s.Alloc, ...] = ()) -> Iterator[s.Stmt]:
        declared = list(outer)
        for stmt in block:
            if isinstance(stmt, s.Alloc) and stmt.buffer.is_private:
                declared.append(stmt)
            stmt = map_blocks_with_facts(stmt, facts, lambda inner, known: visit(inner, known, tuple(declared)))
            plan = _plan(stmt, declared, facts, context) if isinstance(stmt, s.For) else None
            yield from plan.statements(facts) if plan else [stmt]

    return s.Block(visit(body, context.facts))


@dataclass(frozen=True)
class _Plan:
    """A group of `factor` iterations for each trip of the new loop. Double buffering splits a group into halves.

    `outer` are the thread's arrays from around the loop.
    """

    loads: EarlyLoads
    outer: frozenset[Buffer]
    factor: int
    is_double_buffered: bool = False

    def statements(self, facts: Facts) -> Iterator[s.Stmt]:
        extent, factor = self.loads.loop.extent, self.factor
        if s.Break in jump_kinds(self.loads.loop):  # It must find all the later iterations in the loop that it leaves.
            yield from self.groups(build.ZERO, build.ceildiv(extent, factor), facts)
            return
        yield from self.groups(build.ZERO, build.floordiv(extent, factor), facts)
        done = simplify(build.mul(build.floordiv(build.maximum(extent, 0), factor), factor), facts)
        left = simplify(build.sub(extent, done), facts)
        if size := left.value if isinstance(left, Const) else max(1, factor // 4):
            yield from _Plan(self.loads, self.outer, size).groups(done, build.ceildiv(left, size), facts)

    def groups(self, start: Expr, count: Expr, facts: Facts) -> Iterator[s.Stmt]:
        loads, factor, loop = self.loads, self.factor, self.loads.loop
        count, group = simplify(count, facts), Var(loop.var.name)
        is_single = count is build.ONE and s.Break not in jump_kinds(loop)
        first = start if is_single else build.add(start, build.mul(group, factor))
        inside = facts.counting([(group, count)])
        if self.is_double_buffered and not is_single:
            half = factor // 2
            front, back, middle = loads.held(half), loads.held(half), build.add(first, half)
            yield from loads.allocations(front)
            yield from loads.issue(start, half, front, facts, build.less(0, count))
            body = [
                *loads.allocations(back),
                *loads.issue(middle, half, back, inside),
                *self.work(first, half, front, inside),
                *loads.issue(build.add(first, factor), half, front, inside, build.less(build.add(group, 1), count)),
                *self.work(middle, half, back, inside),
            ]
        else:
            held = loads.held(factor)
            issued = loads.issue(first, factor, held, inside)
            body = [*loads.allocations(held), *issued, *self.work(first, factor, held, inside)]
        yield from body if is_single else [s.For(group, count, s.Block(body), location=loop.location)]

    def work(self, first: Expr, count: int, held: Held, facts: Facts) -> Iterator[s.Stmt]:
        """All but the early loads of so many iterations."""
        loop, rest = self.loads.loop, self.loads.rest
        if s.Continue in jump_kinds(loop):
            rest = s.Block([one_trip(rest)])
        for number in range(count):
            is_reached = simplify(build.less(build.add(first, number), loop.extent), facts)
            yield from when(is_reached, renewed(self.loads.in_iteration(rest, first, number, held), self.outer))


def _plan(loop: s.For, declared: list[s.Alloc], facts: Facts, context: Context) -> _Plan | None:
    """`declared` has the thread's arrays around the loop."""
    report, trips, statements = context.report, facts.interval(loop.extent)[1], list(walk(loop.body))
    asked = loop.unroll_factor
    if asked == s.FULLY and not (isinstance(loop.extent, Const) and trips * _size(loop.body) <= _MOST_OPERATIONS):
        asked = None
    may_gain = any(map(is_load, statements)) and (is_pipelined(loop) or all(map(_is_plain, statements)))
    if asked == 1 or trips < 2 or not (asked or may_gain):
        return None
    if obstacle := _obstacle(loop):
        if asked:
            report.note(loop, "not unrolled", obstacle)
        return None
    loads = EarlyLoads(loop, min(trips, max(asked or 0, *_LARGEST_FACTOR.values())), facts, context)
    limits, outer = _Limits(loads, declared, facts, context), frozenset(stmt.buffer for stmt in declared)
    factor = min(asked, limits.longest) if asked else limits.usual_factor()
    if is_pipelined(loop) and "global" in loads.spaces and factor < trips:
        if ahead := limits.depth(max(factor // 2, stage_count(loop) - 1)):
            report.retract(loop, "not pipelined")
            text = f"in registers, with the {len(limits.moves(ahead))} loads of the next {ahead} iterations in flight"
            report.note(loop, "pipelined", text)
            return _Plan(loads, outer, 2 * ahead, is_double_buffered=True)
    if factor < 2:
        if asked:
            report.note(loop, "not unrolled", "its body is too long")
        return None
    text = "fully" if factor == trips else f"by {factor}"
    if limits.registers(factor) > limits.spare:
        loads = EarlyLoads(loop, 0, facts, context)
    elif loads.arrays:
        text += f", with {len(limits.moves(factor))} loads in flight"
    if loop.location:
        report.note(loop, "unrolled", text)
    return _Plan(loads, outer, factor)


class _Limits:
    """How many iterations a group can have, for the size of its code and the `spare` registers of the thread."""

    def __init__(self, loads: EarlyLoads, declared: list[s.Alloc], facts: Facts, context: Context) -> None:
        self.loads, self.facts, self.trips = loads, facts, facts.interval(loads.loop.extent)[1]
        branches = (load for level in loads.levels for load in level if isinstance(load, s.If))
        self.size = _size(s.Block([*loads.rest, *branches]))
        self.longest = min(self.trips, _MOST_OPERATIONS // self.size)
        arrays = {x.buffer for x in (*declared, *walk(loads.rest)) if type(x) is s.Alloc and x.buffer.is_private}
        sizes, most = (_registers(array.static_size or 1, array.dtype) for array in arrays), context.thread_registers
        # An array that is too large for registers lies in memory.
        self.spare = most - _WORKING_REGISTERS - sum(size for size in sizes if size <= most)
        self.moves = cache(self._moves)

    def _moves(self, count: int) -> list[Move]:
        """The early loads of a group."""
        loads, group = self.loads, Var("group")
        inside = self.facts.counting([(group, build.floordiv(loads.loop.extent, count))])
        issued = loads.issue(build.mul(group, count), count, loads.held(count), inside)
        return [stmt for stmt in issued if isinstance(stmt, Move)]

    def registers(self, count: int) -> int:
        return sum(_registers(move.count, move.source.buffer.dtype) for move in self.moves(count))

    def usual_factor(self) -> int:
        """All the iterations, or else a power of two."""
        largest = max((_LARGEST_FACTOR[space] for space in self.loads.spaces), default=1)
        most, room = min(largest, self.trips, _USUAL_OPERATIONS // self.size), min(self.spare, _MOST_LOAD_REGISTERS)
        powers = [1 << n for n in reversed(range(most.bit_length()))]
        choices = [most, *powers] if most == self.trips else powers
        return next((n for n in choices if len(self.moves(n)) <= _MOST_LOADS and self.registers(n) <= room), 1)

    def depth(self, wanted: int) -> int:
        """The iterations in each half of a double-buffered group, or zero."""
        choices = range(min(wanted, self.longest // 2), 0, -1)
        return next((n for n in choices if 2 * self.registers(n) <= self.spare), 0)


def _size(block: s.Block) -> int:
    return max(1, instruction_count(block))


def _registers(count: int, dtype: DType) -> int:
    return -(-count * dtype.bytes // 4)


def _obstacle(loop: s.For) -> str | None:
    if len(jump_kinds(loop)) > 1:
        return "it has both a `break` and a `continue`"
    if any(type(stmt) in (s.ScheduleBarrier, HiddenRoles) for stmt in walk(loop.body)):
        return "it has a schedule barrier, or roles"
    return "it makes a tensor" if any(buffer.space == "global" for buffer in allocated(loop.body)) else None


def _is_plain(stmt: s.Stmt) -> bool:
    """Whether a loop that has it is unrolled unasked."""
    is_asynchronous = isinstance(stmt, Move) and in_memory(stmt.source) and in_memory(stmt.target)
    return isinstance(stmt, _PLAIN | _COLLECTIVE) and not is_asynchronous
