"""Replaces the quotients and remainders of a pipelined loop's counter by counters that the loop carries.

                                           tap <- 0;  channel <- 0
    for k in range(27):                    for k in range(27):
        copy(x[k // 3, k % 3], t)    →         q = tap;  r = channel
                                               tap <- q + (r == 2);  channel <- select(r == 2, 0, r + 1)
                                               copy(x[q, r], t)

An induction variable here is an index that each iteration increments by one or leaves alone. The loop's counter is one;
so is such a variable plus an invariant, and its quotient by a positive invariant. Always legal.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilewright.analysis.facts import MOST_TRIPS, Facts, rewrite_blocks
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
        self.facts = facts.counting([(loop.var, build.minimum(loop.extent, MOST_TRIPS))])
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
            if isinstance(expr, Apply) and self._divides_an_induction(expr) and not _is_shift(expr):
                self._carry(expr)
            else:
                self.rewritten[expr] = build.with_operands(expr, tuple(map(self.rewrite, expr.operands)))
        return self.rewritten[expr]

    def _carry(self, expr: Apply) -> None:
        induction, divisor = expr.args
        name = "quotient" if expr.op is Op.FLOORDIV else "remainder"
        cell, now = Buffer(name, (), INDEX, "var"), Var(name[0], limits=self.facts.interval(expr))
        self.rewritten[expr] = now
        first = simplify(build.substitute(expr, {self.loop.var: build.ZERO}), self.outside)
        self.before += [Alloc(cell), Store(cell, (), first)]
        self.reads.append(Let(now, Load(cell, ())))
        stepped = build.add(expr, 1)
        if expr.op is Op.FLOORMOD:
            after = build.select(
                self._increments(induction), build.select(_wraps(induction, divisor), build.ZERO, stepped), expr
            )
        else:
            after = build.select(self._increments(expr), stepped, expr)
        self.updates.append(Store(cell, (), self.rewrite(after)))

    def _is_invariant(self, expr: Expr) -> bool:
        return not expr.loads and not expr.variables & self.varying

    def _divides_an_induction(self, expr: Apply) -> bool:
        if expr.op not in (Op.FLOORDIV, Op.FLOORMOD) or expr.dtype is not INDEX:
            return False
        induction, divisor = expr.args
        is_fixed = self._is_invariant(divisor) and self.facts.interval(divisor)[0] > 0
        return is_fixed and self._moving_term(induction) is not None

    def _moving_term(self, induction: Expr) -> Expr | None:
        """The one term that changes, or None if this is no induction variable."""
        match [(atom, factor) for atom, factor in Affine.of(induction).terms.items() if not self._is_invariant(atom)]:
            case [(self.loop.var as term, 1)] if self.facts.is_exact(induction):
                return term
            case [(Apply(op=Op.FLOORDIV) as term, 1)] if self.facts.is_exact(induction) and self._divides_an_induction(
                term
            ):
                return term
        return None

    def _increments(self, induction: Expr) -> Expr:
        term = self._moving_term(induction)
        return (
            build.all_of([self._increments(term.args[0]), _wraps(*term.args)])
            if isinstance(term, Apply)
            else build.TRUE
        )


def _wraps(induction: Expr, divisor: Expr) -> Expr:
    return build.equal(build.floormod(induction, divisor), build.sub(divisor, 1))


def _is_shift(division: Apply) -> bool:
    return isinstance(divisor := division.args[1], Const) and divisor.value.bit_count() == 1
