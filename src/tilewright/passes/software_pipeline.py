"""Starts a pipelined loop's copies some iterations before their tiles are used.

                                          alloc a[3, 128, 32]
                                          for p in range(2):                        the prologue
                                              async: if p < n: copy(x[p], a[p])
    for k in range(n, num_stages=3):      for k in range(n, num_stages=3):          the steady state
        copy(x[k], a)                 →       wait(pending=1)
        gemm(a, b, acc)                       async: if k + 2 < n: copy(x[k + 2], a[(k + 2) % 3])
                                              gemm(a[k % 3], b, acc)
                                          wait(pending=0)                           the drain ends here

Every iteration commits one group, even an empty one, so one count is right for every trip count. `lookahead` decides
what is legal to move. The barriers are left to the target, which may also bring a form of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from tilewright.analysis.facts import Facts, rewrite_blocks
from tilewright.analysis.lookahead import Producers, rewrite_pipelines, stage_count
from tilewright.analysis.outline import excerpt
from tilewright.analysis.simplify import simplify
from tilewright.ir import build
from tilewright.ir.affine import Affine
from tilewright.ir.dtypes import INDEX
from tilewright.ir.expressions import Apply, Buffer, Const, Expr, Load, Var
from tilewright.ir.operators import Op
from tilewright.ir.report import Report
from tilewright.ir.statements import Alloc, Async, Block, For, Function, Gemm, If, Launch, Let, Stmt, Store, Wait
from tilewright.ir.traversal import (
    bound_variables,
    map_blocks,
    map_parts,
    renewed,
    rewrite_statements,
    substitute,
    walk,
)
from tilewright.passes.relocate import relocator


@dataclass(frozen=True)
class Pipeline:
    """A loop whose `producers` may fill its `tiles` up to `stages - 1` iterations early. `facts` hold before it."""

    loop: For
    producers: set[Stmt]
    tiles: list[Buffer]
    stages: int
    facts: Facts
    threads: int

    @property
    def early(self) -> Block:
        return excerpt(self.loop.body, self.producers)

    @property
    def rest(self) -> Block:
        def remainder(block: Block) -> Iterator[Stmt]:
            for stmt in block:
                if stmt not in self.producers and not (isinstance(stmt, Alloc) and stmt.buffer in self.tiles):
                    yield map_blocks(_unstaged(stmt), remainder)

        return Block(remainder(self.loop.body))

    def at(self, block: Block, iteration: Expr) -> Block:
        return renewed(substitute(block, {self.loop.var: iteration}))

    def copies_at(self, block: Block, iteration: Expr) -> Block:
        return Block([If(build.less(iteration, self.loop.extent), self.at(block, iteration))])


Form = Callable[[Pipeline], Iterable[Stmt]]
"""Writes a pipeline out."""


def asynchronous(pipeline: Pipeline, copies_at: Callable[[Block, Expr], Block] | None = None) -> Iterator[Stmt]:
    loop, stages, copies_at = pipeline.loop, pipeline.stages, copies_at or pipeline.copies_at
    staged = {tile: replace(tile, shape=(build.index(stages), *tile.shape)) for tile in pipeline.tiles}
    early, rest = (in_stage(part, staged, build.floormod(loop.var, stages)) for part in (pipeline.early, pipeline.rest))

    def start(iteration: Expr) -> Async:
        return Async(copies_at(early, iteration), location=loop.location)

    first, body = (
        Var("first"),
        [Wait(stages - 2, location=loop.location), start(build.add(loop.var, stages - 1)), *rest],
    )
    yield from map(Alloc, staged.values())
    yield For(first, build.index(stages - 1), Block([start(first)]), location=loop.location)
    yield replace(loop, body=Block(body), num_stages=stages)
    yield Wait(0, location=loop.location)


def software_pipeline(function: Function, report: Report, form: Form = asynchronous) -> Function:
    def written_out(loop: For, producers: Producers, facts: Facts, launch: Launch) -> Iterable[Stmt]:
        filled = set[Buffer]().union(*producers.values())
        written = dict.fromkeys(region.buffer.memory for stmt in walk(producers) for region in stmt.writes)
        tiles = sorted((tile for tile in written if tile in filled), key=lambda tile: tile.name)  # Names may tie.
        names, stages = ", ".join(tile.name for tile in tiles), stage_count(loop)
        report.note(loop, "pipelined", f"{stages} stages of {names}, filled {stages - 1} ahead")
        return form(Pipeline(loop, set(producers), tiles, stages, facts, launch.threads))

    return rewrite_pipelines(function, report, written_out, _unstaged)


def _unstaged(stmt: Stmt) -> Stmt:
    """Afterwards, a loop that has stages was pipelined, and a target can rely on that."""
    return replace(stmt, num_stages=0) if isinstance(stmt, For) and stmt.num_stages else stmt


def in_stage(block: Block, staged: dict[Buffer, Buffer], stage: Expr) -> Block:
    relocate = relocator(lambda box: box.under(staged[box.buffer], stage) if box.buffer in staged else box)
    return rewrite_statements(block, lambda stmt: [relocate(stmt)])


# Replaces the quotients and remainders of a pipelined loop's counter by counters that the loop carries.
#
#                                            tap <- 0;  channel <- 0
#     for k in range(27):                    for k in range(27):
#         copy(x[k // 3, k % 3], t)    →         q = tap;  r = channel
#                                                tap <- q + (r == 2);  channel <- select(r == 2, 0, r + 1)
#                                                copy(x[q, r], t)
#
# A clock is an index that grows by one in some iterations, its ticks, and otherwise stands still. The loop's counter is
# one; so is a clock plus an invariant, and a clock's quotient by a positive invariant. Always legal.


_MOST_TRIPS = 1 << 60  # No loop gets this far, so a counter does not wrap, whatever its extent might be.


def carry_counters(function: Function) -> Function:
    def rule(block: Block, facts: Facts) -> Iterator[Stmt]:
        for stmt in block:
            is_hot = isinstance(stmt, For) and (
                stmt.num_stages is not None or any(isinstance(s, Gemm) for s in walk([stmt]))
            )
            yield from _Carrier(stmt, facts).statements() if isinstance(stmt, For) and is_hot else [stmt]

    return replace(function, body=rewrite_blocks(function.body, Facts(), rule))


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
