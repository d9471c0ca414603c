"""Replaces the quotients and remainders of a pipelined loop's counter by counters that the loop carries.

                                           tap <- 0;  channel <- 0
    for k in range(27):                    for k in range(27):
        copy(x[k // 3, k % 3], t)    →         q = tap;  r = channel
                                               tap <- q + (r == 2);  channel <- select(r == 2, 0, r + 1)
                                               copy(x[q, r], t)

A clock is an index that grows by one in some iterations, its ticks, and otherwise stands still. The loop's counter is
one; so is a clock plus an invariant, and a clock's quotient by a positive invariant. Always legal.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilewright.analysis.facts import Facts, rewrite_blocks
from tilewright.analysis.simplify import simplify
from tilewright.ir import build
from tilewright.ir.affine import Affine
from tilewright.ir.dtypes import INDEX
from tilewright.ir.expressions import Apply, Buffer, Const, Expr, Load, Var
from tilewright.ir.operators import Op
from tilewright.ir.statements import Alloc, Block, For, Function, Gemm, Let, Stmt, Store
from tilewright.ir.traversal import (
    bound_variables,
    map_parts,
    rewrite_statements,
    walk,
)

_MOST_TRIPS = 1 << 60  # No loop gets this far, so a counter does not wrap, whatever its extent might be.


def carry_counters(function: Function) -> Function:
    return replace(function, body=carry_counters_in(function.body, Facts()))


def carry_counters_in(body: Block, facts: Facts) -> Block:
    def rule(block: Block, facts: Facts) -> Iterator[Stmt]:
        for stmt in block:
            if isinstance(stmt, For) and _is_hot(stmt):
                yield from _Carrier(stmt, facts).statements()
            else:
                yield stmt

    return rewrite_blocks(body, facts, rule)


def _is_hot(loop: For) -> bool:
    return loop.num_stages is not None or any(isinstance(stmt, Gemm) for stmt in walk(loop.body))


class _Carrier:
    def __init__(self, loop: For, facts: Facts) -> None:
        self.loop, self.outside = loop, facts
        self.facts = facts.counting([(loop.var, build.minimum(loop.extent, _MOST_TRIPS))])
        self.varying = bound_variables([loop])
        self.rewritten: dict[Expr, Expr] = {}
        self.before: list[Stmt] = []
        self.reads: list[Stmt] = []
        self.updates: list[Stmt] = []

    def statements(self) -> list[Stmt]:
        body = rewrite_statements(self.loop.body, lambda stmt: [map_parts(stmt, self.rewrite)])
        # The counters advance at the top, where no `continue` can skip that.
        return [*self.before, replace(self.loop, body=Block([*self.reads, *self.updates, *body]))]

    def rewrite(self, expr: Expr) -> Expr:
        if self.loop.var not in expr.variables:
            return expr
        if expr not in self.rewritten:
            if isinstance(expr, Apply) and self._divides_a_clock(expr) and not _is_shift(expr):
                self._carry(expr)
            else:
                self.rewritten[expr] = build.with_operands(expr, tuple(map(self.rewrite, expr.operands)))
        return self.rewritten[expr]

    def _carry(self, expr: Apply) -> None:
        clock, divisor = expr.args
        name = "quotient" if expr.op is Op.FLOORDIV else "remainder"
        cell, now = Buffer(name, (), INDEX, "var"), Var(name[0], limits=self.facts.interval(expr))
        self.rewritten[expr] = now
        first = simplify(build.substitute(expr, {self.loop.var: build.ZERO}), self.outside)
        self.before += [Alloc(cell), Store(cell, (), first)]
        self.reads.append(Let(now, Load(cell, ())))
        stepped = build.add(expr, 1)
        if expr.op is Op.FLOORMOD:
            after = build.select(self._ticks(clock), build.select(_wraps(clock, divisor), build.ZERO, stepped), expr)
        else:
            after = build.select(self._ticks(expr), stepped, expr)
        self.updates.append(Store(cell, (), self.rewrite(after)))

    def _is_invariant(self, expr: Expr) -> bool:
        return not expr.loads and not expr.variables & self.varying

    def _divides_a_clock(self, expr: Apply) -> bool:
        if expr.op not in (Op.FLOORDIV, Op.FLOORMOD) or expr.dtype is not INDEX:
            return False
        clock, divisor = expr.args
        is_fixed = self._is_invariant(divisor) and self.facts.interval(divisor)[0] > 0
        return is_fixed and self._hand(clock) is not None

    def _hand(self, clock: Expr) -> Expr | None:
        """The one term of a clock that moves, or None if this is no clock."""
        match [(atom, factor) for atom, factor in Affine.of(clock).terms.items() if not self._is_invariant(atom)]:
            case [(self.loop.var as hand, 1)] if self.facts.is_exact(clock):
                return hand
            case [(Apply(op=Op.FLOORDIV) as hand, 1)] if self.facts.is_exact(clock) and self._divides_a_clock(hand):
                return hand
        return None

    def _ticks(self, clock: Expr) -> Expr:
        hand = self._hand(clock)
        return build.all_of([self._ticks(hand.args[0]), _wraps(*hand.args)]) if isinstance(hand, Apply) else build.TRUE


def _wraps(clock: Expr, divisor: Expr) -> Expr:
    return build.equal(build.floormod(clock, divisor), build.sub(divisor, 1))


def _is_shift(division: Apply) -> bool:
    return isinstance(divisor := division.args[1], Const) and divisor.value.bit_count() == 1
