"""The boxes that statements sweep in their buffers."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from tilewright.analysis.facts import Facts
from tilewright.ir import build
from tilewright.ir.affine import Affine
from tilewright.ir.dtypes import INDEX
from tilewright.ir.effects import regions_read
from tilewright.ir.expressions import Apply, Buffer, Const, Expr, Var
from tilewright.ir.operators import Op
from tilewright.ir.statements import Atomic, MemoryOrder, Region, Stmt
from tilewright.ir.traversal import blocks, bound_variables


@dataclass(frozen=True)
class Runs:
    """Runs of at most `length` elements, each at `start` plus a multiple of `step`."""

    start: Affine
    step: int
    length: int

    def misses(self, other: Runs) -> bool:
        """As even elements miss odd ones, or the left halves of tiles the right halves."""
        gap = other.start - self.start
        period = math.gcd(self.step, other.step, *gap.terms.values())
        return period > 0 and self.length <= gap.constant % period <= period - other.length


@dataclass(frozen=True)
class Span:
    """Along one axis: elements from `first` to `last`, which lie in each of `runs`."""

    first: Affine
    last: Affine
    runs: tuple[Runs, ...]

    def misses(self, other: Span, facts: Facts) -> bool:
        return any(a.misses(b) for a in self.runs for b in other.runs) or any(
            facts.proves_nonnegative(b.first - a.last - 1) for a, b in ((self, other), (other, self))
        )


@dataclass(frozen=True)
class Access:
    """A box that a statement may touch, in terms of the variables outside it. An unknown span is None."""

    buffer: Buffer
    spans: tuple[Span | None, ...]
    writes: bool
    order: MemoryOrder = "relaxed"


def accesses(block: Iterable[Stmt], facts: Facts, swept: Iterable[Var] = ()) -> list[Access]:
    """The variables bound in the block take all their values, and so do those in `swept`."""
    statements = list(block)
    inner = frozenset(bound_variables(statements).union(swept))
    found: list[Access] = []

    def collect(stmts: Iterable[Stmt], facts: Facts) -> None:
        for stmt in stmts:
            order = stmt.order if isinstance(stmt, Atomic) else "relaxed"
            found.extend(access(region, facts, inner, order=order) for region in regions_read(stmt))
            found.extend(access(region, facts, inner, writes=True, order=order) for region in stmt.writes)
            for nested in blocks(stmt):
                collect(nested, facts.counting(stmt.counters))

    collect(statements, facts)
    return found


def access(
    region: Region, facts: Facts, swept: Iterable[Var] = (), *, writes: bool = False, order: MemoryOrder = "relaxed"
) -> Access:
    """The box that a region sweeps as the variables in `swept` take all their values."""
    inner = frozenset(swept)
    spans = (_span(start, extent, inner, facts) for start, extent in zip(region.origin, region.extents, strict=True))
    return Access(region.buffer, tuple(spans), writes, order)


def may_overlap(a: Region, b: Region, facts: Facts, swept: Sequence[Var] = ()) -> bool:
    """Whether two regions of one buffer's memory may share an element, as those in `swept` take all their values."""
    if a.buffer is not b.buffer:
        return a.buffer.memory is b.buffer.memory
    spans = zip(access(a, facts, swept).spans, access(b, facts, swept).spans, strict=True)
    return not any(first and second and first.misses(second, facts) for first, second in spans)


def _span(origin: Expr, extent: Expr, swept: frozenset[Var], facts: Facts) -> Span | None:
    form = Affine.of(origin)
    first, last = extreme(form, -1, swept, facts), extreme(form + Affine.of(extent) - 1, 1, swept, facts)
    if first is None or last is None or not (facts.is_exact(origin) and facts.is_exact(extent)):
        return None
    moving = {atom: factor for atom, factor in form.terms.items() if atom.loads or atom.variables & swept}
    return Span(first, last, tuple(_runs(form - Affine(moving), moving, max(1, facts.interval(extent)[1]), facts)))


def _runs(start: Affine, moving: dict[Expr, int], length: int, facts: Facts) -> Iterator[Runs]:
    """For each cut of the moving terms: the small ones make up a run, and the large ones step from run to run."""
    terms = sorted(moving.items(), key=lambda term: abs(term[1]))
    for cut in range(len(terms) + 1):
        lowest, highest = facts.form_interval(Affine(dict(terms[:cut])))
        yield Runs(start + lowest, math.gcd(*(factor for _, factor in terms[cut:])), length + highest - lowest)


def extreme(form: Affine, direction: int, swept: frozenset[Var], facts: Facts) -> Affine | None:
    """A bound on a form from above (direction 1) or below (-1) that is free of loads and of `swept`."""
    bound = Affine({}, form.constant)
    for atom, factor in form.terms.items():
        end = _extreme_of_atom(atom, 1 if factor * direction > 0 else -1, swept, facts)
        if end is None:
            return None
        bound += end * factor
    lowest, highest = facts.form_interval(bound)
    return bound if INDEX.limits[0] <= lowest and highest <= INDEX.limits[1] else None


def _extreme_of_atom(atom: Expr, direction: int, swept: frozenset[Var], facts: Facts) -> Affine | None:
    def is_fixed(expr: Expr) -> bool:
        return not expr.loads and not expr.variables & swept

    def of(expr: Expr) -> Affine | None:
        return extreme(Affine.of(expr), direction, swept, facts) if facts.is_exact(expr) else None

    match atom:
        case _ if is_fixed(atom):
            return Affine.of(atom)
        case Var() if direction > 0 and atom in facts.extents and (extent := of(facts.extents[atom])):
            return extent - 1
        case Apply(op=Op.FLOORDIV, args=(x, Const() as divisor)) if divisor.value > 0 and (dividend := of(x)):
            return Affine.of(build.floordiv(dividend.expr, divisor))
        case Apply(op=Op.MIN | Op.MAX) if (atom.op is Op.MIN) == (direction > 0):
            if limit := next(filter(None, map(of, sorted(atom.args, key=is_fixed, reverse=True))), None):
                return limit
        case Apply(op=Op.MIN | Op.MAX, args=(a, b)) if (first := of(a)) and (second := of(b)):
            return Affine.of(build.apply(atom.op, first.expr, second.expr))
    return Affine.of(facts.interval(atom)[direction > 0])
