"""The boxes that statements sweep in their buffers."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from tilewright.ir.affine import Affine
from tilewright.ir.effects import regions_read
from tilewright.ir.expressions import Buffer, Expr, Var
from tilewright.ir.facts import Facts
from tilewright.ir.statements import Atomic, MemoryOrder, Region, Stmt
from tilewright.ir.traversal import blocks, bound_variables


@dataclass(frozen=True)
class Span:
    """Along one axis: runs of at most `length`, each `start` plus a multiple of `step`, from `first` to `last`."""

    first: Affine
    last: Affine
    start: Affine
    step: int
    length: int

    def misses(self, other: Span, facts: Facts) -> bool:
        gap = other.start - self.start
        if period := math.gcd(self.step, other.step, *gap.terms.values()):  # Even and odd elements, and the like.
            if self.length <= gap.constant % period <= period - other.length:
                return True
        return any(facts.proves_nonnegative(b.first - a.last - 1) for a, b in ((self, other), (other, self)))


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


def _span(origin: Expr, extent: Expr, swept: frozenset[Var], facts: Facts) -> Span | None:
    form = Affine.of(origin)
    first, last = extreme(form, -1, swept, facts), extreme(form + Affine.of(extent) - 1, 1, swept, facts)
    if first is None or last is None or not (facts.is_exact(origin) and facts.is_exact(extent)):
        return None
    moving = {atom: factor for atom, factor in form.terms.items() if atom.loads or atom.variables & swept}
    return Span(first, last, form - Affine(moving), math.gcd(*moving.values()), max(1, facts.interval(extent)[1]))


def extreme(form: Affine, direction: int, swept: frozenset[Var], facts: Facts) -> Affine | None:
    """A bound on a form from above (direction 1) or below (-1) that is free of loads and of `swept`."""
    bound = Affine({}, form.constant)
    for atom, factor in form.terms.items():
        upper = factor * direction > 0
        end: Affine | None
        if not atom.loads and not atom.variables & swept:
            end = Affine.of(atom)
        elif upper and isinstance(atom, Var) and atom in facts.extents and facts.is_exact(facts.extents[atom]):
            end = extreme(Affine.of(facts.extents[atom]) - 1, 1, swept, facts)
        else:
            end = Affine.of(facts.interval(atom)[upper])
        if end is None:
            return None
        bound += end * factor
    return bound if facts.is_exact(bound.expr) else None
