"""Unrolls a thread's serial loops, so that many of their loads are in flight at once.

    for k in range(n):                  for g in range(n // 32):
        move(x[k], held, 1)      →          move(x[32 * g], held[0], 4);  ...;  move(x[32 * g + 28], held[28], 4)
        total <- total + held[0]            total <- total + held[0];  ...;  total <- total + held[31]
                                        ...                                     the remainder, in groups of 8

Only loads move, as far as `early_loads.py` allows, so every result stays the same. A `T.Pipelined` loop is also double
buffered in registers: each group issues the next one's loads before it does its own work.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from tilewright.analysis.cost import instruction_count
from tilewright.analysis.facts import Facts, map_blocks_with_facts
from tilewright.analysis.lookahead import is_pipelined, stage_count
from tilewright.analysis.simplify import simplify
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.effects import jumps
from tilewright.ir.expressions import Buffer, Expr, Var, static_value
from tilewright.ir.traversal import renewed, walk
from tilewright.targets.gpu.context import Context
from tilewright.targets.gpu.early_loads import EarlyLoads, Held, is_load
from tilewright.targets.gpu.nodes import Mma, Move, Sync, SyncThreadsCount, UnzeroedAlloc, when

_MOST_LOADS = 32
_MOST_LOAD_REGISTERS = 64
_WORKING_REGISTERS = 32
"""Left for addresses and intermediate values."""
_LARGEST_FACTOR = {"global": 64, "shared": 8}
_USUAL_OPERATIONS, _MOST_OPERATIONS = 1024, 8192
"""In an unrolled body: where the compiler chooses the factor, and where the author does."""

_PLAIN = s.Let | s.Store | s.Alloc | s.If | s.For | s.Break | s.Continue | s.Atomic | s.ScheduleBarrier | Move
_COLLECTIVE = s.Shuffle | s.Barrier | Sync | SyncThreadsCount


def unroll_loops(body: s.Block, context: Context) -> s.Block:
    def visit(block: s.Block, facts: Facts, outer: tuple[Buffer, ...] = ()) -> Iterator[s.Stmt]:
        arrays = list(outer)
        for stmt in block:
            if isinstance(stmt, s.Alloc) and stmt.buffer.is_private and not isinstance(stmt, UnzeroedAlloc):
                arrays.append(stmt.buffer)
            stmt = map_blocks_with_facts(stmt, facts, lambda inner, known: visit(inner, known, tuple(arrays)))
            plan = _plan(stmt, arrays, facts, context) if isinstance(stmt, s.For) else None
            yield from plan.statements(facts) if plan else [stmt]

    return s.Block(visit(body, context.facts))


@dataclass(frozen=True)
class _Plan:
    loads: EarlyLoads
    factor: int
    is_double_buffered: bool

    def statements(self, facts: Facts) -> Iterator[s.Stmt]:
        extent, factor = self.loads.loop.extent, self.factor
        if s.Break in _jump_kinds(self.loads.loop):  # It must find all the later iterations in the loop that it leaves.
            yield from self.groups(build.ZERO, build.ceildiv(extent, factor), facts)
            return
        whole = simplify(build.floordiv(build.maximum(extent, 0), factor), facts)
        done = build.mul(whole, factor)
        yield from self.groups(build.ZERO, build.floordiv(extent, factor), facts)
        left = simplify(build.sub(extent, done), facts)
        if (size := max(1, factor // 4) if static_value(left) is None else static_value(left) or 0) > 0:
            yield from _Plan(self.loads, size, False).groups(done, build.ceildiv(left, size), facts)

    def groups(self, start: Expr, count: Expr, facts: Facts) -> Iterator[s.Stmt]:
        loads, factor, loop = self.loads, self.factor, self.loads.loop
        count, group, held = simplify(count, facts), Var(loop.var.name), loads.held(factor)
        if count is build.ONE and s.Break not in _jump_kinds(loop):
            yield from (*loads.allocations(held), *loads.issue(start, factor, held, facts))
            yield from self.work(start, held, facts)
            return
        first, inside = build.add(start, build.mul(group, factor)), facts.counting([(group, count)])
        if self.is_double_buffered:
            ahead, has_any, has_next = loads.held(factor), build.less(0, count), build.less(build.add(group, 1), count)
            following = list(loads.issue(build.add(first, factor), factor, ahead, inside.assuming(has_next)))
            yield from loads.allocations(ahead)
            yield from when(simplify(has_any, facts), loads.issue(start, factor, ahead, facts.assuming(has_any)))
            opening = [*_handed_over(following, ahead, held), s.If(has_next, s.Block(following))]
        else:
            opening = list(loads.issue(first, factor, held, inside))
        body = s.Block([*loads.allocations(held), *opening, *self.work(first, held, inside)])
        yield s.For(group, count, body, location=loop.location)

    def work(self, first: Expr, held: Held, facts: Facts) -> Iterator[s.Stmt]:
        loop, rest = self.loads.loop, self.loads.rest
        if s.Continue in _jump_kinds(loop):
            rest = s.Block([s.For(Var("once"), build.ONE, rest)])
        for number in range(self.factor):
            is_reached = simplify(build.less(build.add(first, number), loop.extent), facts)
            yield from when(is_reached, renewed(self.loads.in_iteration(rest, first, number, held)))


def _handed_over(loads: Iterable[s.Stmt], ahead: Held, held: Held) -> Iterator[s.Stmt]:
    """In the pieces that were loaded: repacking a register would wait for its load."""
    homes = {ahead[array]: held[array] for array in held}
    for place, count in dict.fromkeys((move.target, move.count) for move in walk(loads) if isinstance(move, Move)):
        yield Move(place, replace(place, buffer=homes[place.buffer]), count)


def _jump_kinds(loop: s.For) -> set[type]:
    return {type(jump) for jump in jumps(loop.body)}


def _plan(loop: s.For, arrays: list[Buffer], facts: Facts, context: Context) -> _Plan | None:
    """`arrays` are those that the thread has around the loop."""
    report, asked, trips = context.report, loop.unroll_factor, facts.interval(loop.extent)[1]
    if asked == s.FULLY and static_value(loop.extent) is None:
        asked = None
    statements = list(walk(loop.body))
    is_innermost = not any(isinstance(stmt, s.For | Mma) for stmt in statements)
    if asked == 1 or trips < 2 or not (asked or is_pipelined(loop) or is_innermost):
        return None
    if obstacle := _obstacle(loop):
        if asked:
            report.note(loop, "not unrolled", obstacle)
        return None
    if not asked and not any(map(is_load, statements)):
        return None
    loads = EarlyLoads(loop, min(trips, 2 * max(asked or 0, *_LARGEST_FACTOR.values())), facts, context)
    size, spare = instruction_count(loads.rest) + 1, _spare_registers(arrays, loop, context)

    def cost(factor: int) -> tuple[int, int]:
        """The loads of a group, and their registers."""
        group = Var("group")
        inside = facts.counting([(group, build.floordiv(loop.extent, factor))])
        issued = loads.issue(build.mul(group, factor), factor, loads.held(factor), inside)
        moves = [stmt for stmt in issued if isinstance(stmt, Move)]
        return len(moves), sum(-(-move.count * move.source.buffer.dtype.bytes // 4) for move in moves)

    def largest(most: int, most_loads: int, registers: int) -> int:
        """All the iterations, or else a power of two; zero if not even one iteration's loads fit."""
        factors = [trips] * (trips <= most) + [1 << n for n in reversed(range(min(most, trips).bit_length()))]
        fitting = (n for n in factors if (needs := cost(n))[0] <= most_loads and needs[1] <= registers)
        return next(fitting, 0)

    usual = max(1, min(max((_LARGEST_FACTOR[space] for space in loads.spaces), default=1), _USUAL_OPERATIONS // size))
    if asked:
        factor = min(asked, trips, max(1, _MOST_OPERATIONS // size))
        if cost(factor)[1] > spare:
            loads = EarlyLoads(loop, 0, facts, context)
    else:
        factor = largest(usual, _MOST_LOADS, min(spare, _MOST_LOAD_REGISTERS))
    if is_pipelined(loop) and "global" in loads.spaces and factor < trips:
        ahead = min(stage_count(loop) - 1, max(1, _MOST_OPERATIONS // size))
        depth = largest(usual, _MOST_LOADS // 2, min(spare, _MOST_LOAD_REGISTERS) // 2)
        depth = depth if depth >= ahead else next((n for n in range(ahead, 0, -1) if 2 * cost(n)[1] <= spare), 0)
        if depth:
            report.retract(loop, "not pipelined")
            report.note(loop, "pipelined", f"in registers: {cost(depth)[0]} loads are issued {depth} iterations ahead")
            return _Plan(loads, depth, True)
    if factor < 2:
        return None
    if loop.location:
        extent = "fully" if factor == trips else f"by {factor}"
        report.note(loop, "unrolled", extent + (f", with {cost(factor)[0]} loads in flight" if loads.arrays else ""))
    return _Plan(loads, factor, False)


def _obstacle(loop: s.For) -> str | None:
    if len(_jump_kinds(loop)) > 1:
        return "it has both a `break` and a `continue`"
    for stmt in walk(loop.body):
        is_copy = isinstance(stmt, Move) and not (stmt.source.buffer.is_private or stmt.target.buffer.is_private)
        if is_copy or not isinstance(stmt, _PLAIN | _COLLECTIVE | Mma):
            return "it does more than load, compute and store"
    return None


def _spare_registers(arrays: list[Buffer], loop: s.For, context: Context) -> int:
    """An array that is too large for registers lies in memory."""
    own = [stmt.buffer for stmt in walk(loop.body) if type(stmt) is s.Alloc and stmt.buffer.is_private]
    sizes = (-(-(array.static_size or 1) * array.dtype.bytes // 4) for array in {*arrays, *own})
    limit = context.thread_registers
    return limit - _WORKING_REGISTERS - sum(size for size in sizes if size <= limit)
