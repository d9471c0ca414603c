"""Memory effects and dependences, per buffer and region."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tilewright.ir.affine import Affine
from tilewright.ir.expressions import Buffer, Var
from tilewright.ir.facts import Facts
from tilewright.ir.statements import Assert, Break, Continue, Exit, For, Launch, Parallel, Print, Region, Stmt, While
from tilewright.ir.traversal import blocks, bound_variables, loads, walk

Span = tuple[Affine, Affine]
"""The first and last index touched along one axis."""


@dataclass(frozen=True)
class Access:
    """A box that a statement may touch, in terms of the variables outside it. An unknown span is None."""

    buffer: Buffer
    spans: tuple[Span | None, ...]
    writes: bool


def regions_read(stmt: Stmt) -> list[Region]:
    """What a statement itself reads, loads included and nested blocks not."""
    return [*stmt.reads, *(Region(load.buffer, load.indices) for load in loads(stmt))]


def regions_touched(stmt: Stmt) -> list[Region]:
    return [*regions_read(stmt), *stmt.writes]


def buffers_read(block: Iterable[Stmt]) -> set[Buffer]:
    """The owners of the memory that is read: a view counts as its base."""
    return {region.buffer.memory for stmt in walk(block) for region in regions_read(stmt)}


def buffers_written(block: Iterable[Stmt]) -> set[Buffer]:
    return {region.buffer.memory for stmt in walk(block) for region in stmt.writes}


def jumps(block: Iterable[Stmt]) -> Iterator[Stmt]:
    """The `Break` and `Continue` statements that leave this block."""
    for stmt in block:
        if isinstance(stmt, Break | Continue):
            yield stmt
        elif not isinstance(stmt, For | While | Parallel | Launch):
            for inner in blocks(stmt):
                yield from jumps(inner)


def may_exit(block: Iterable[Stmt]) -> bool:
    """Whether control can leave a block before its end, or its progress be seen from outside."""
    statements = list(block)
    return any(jumps(statements)) or any(isinstance(stmt, Assert | Exit | Print) for stmt in walk(statements))


def accesses(block: Iterable[Stmt], facts: Facts) -> list[Access]:
    statements = list(block)
    inner = bound_variables(statements)
    found: list[Access] = []

    def collect(stmts: Iterable[Stmt], facts: Facts) -> None:
        for stmt in stmts:
            found.extend(access(region, facts, inner) for region in regions_read(stmt))
            found.extend(access(region, facts, inner, writes=True) for region in stmt.writes)
            for nested in blocks(stmt):
                collect(nested, facts.counting(stmt.counters))

    collect(statements, facts)
    return found


def access(region: Region, facts: Facts, inner: Iterable[Var] = (), *, writes: bool = False) -> Access:
    """The box that a region sweeps as the variables in `inner` take all their values."""
    swept = frozenset(inner)
    spans: list[Span | None] = []
    for start, extent in zip(region.origin, region.extents, strict=True):
        first = extreme(Affine.of(start), -1, swept, facts)
        last = extreme(Affine.of(start) + Affine.of(extent) - 1, 1, swept, facts)
        exact = facts.is_exact(start) and facts.is_exact(extent)
        spans.append((first, last) if exact and first is not None and last is not None else None)
    return Access(region.buffer, tuple(spans), writes)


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


@dataclass(frozen=True)
class Dependences:
    """Answers whether order matters. `disjoint` is the function's assumption about its tensors."""

    disjoint: bool

    def may_alias(self, a: Buffer, b: Buffer) -> bool:
        return a.memory is b.memory or (not self.disjoint and a.space == b.space == "global")

    def conflict(self, a: Access, b: Access, facts: Facts) -> bool:
        if not (a.writes or b.writes) or not self.may_alias(a.buffer, b.buffer):
            return False
        return a.buffer is not b.buffer or not any(_apart(x, y, facts) for x, y in zip(a.spans, b.spans, strict=True))

    def between(self, first: Iterable[Access], second: Iterable[Access], facts: Facts) -> bool:
        later = list(second)
        return any(self.conflict(a, b, facts) for a in first for b in later)

    def overwrites(self, block: Iterable[Stmt], region: Region, facts: Facts) -> bool:
        """Whether running a block may change what a region holds."""
        writers = [stmt for stmt in block if any(self.may_alias(region.buffer, b) for b in buffers_written([stmt]))]
        return self.between([access(region, facts)], accesses(writers, facts), facts)


def _apart(a: Span | None, b: Span | None, facts: Facts) -> bool:
    if a is None or b is None:
        return False
    return facts.proves_nonnegative(b[0] - a[1] - 1) or facts.proves_nonnegative(a[0] - b[1] - 1)
