"""Finds the copies that could be kept from one block to the next, and how the tiles that they copy repeat."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from tilewright.ir import build
from tilewright.ir.accesses import extreme
from tilewright.ir.affine import Affine
from tilewright.ir.dependences import Dependences
from tilewright.ir.effects import buffers_written
from tilewright.ir.expressions import Expr, Var
from tilewright.ir.facts import Facts
from tilewright.ir.statements import (
    Alloc,
    Block,
    Copy,
    For,
    Gemm,
    Launch,
    Stmt,
)
from tilewright.ir.traversal import (
    blocks,
    bound_variables,
    expressions,
    loads,
    walk,
)

MAX_SLOTS = 1 << 14


@dataclass(frozen=True)
class Digit:
    """One digit of a slot's number."""

    value: Expr
    count: Expr


@dataclass(frozen=True)
class Candidate:
    """A copy, the counters that its source's position depends on, and what tells apart its tiles within a block."""

    copy: Copy
    depends_on: frozenset[Var]
    digits: tuple[Digit, ...]
    repeats_anyway: bool
    """Whether a tile may come again whatever the order of the blocks."""

    @property
    def tiles_per_block(self) -> Expr:
        return build.product(digit.count for digit in self.digits)


class Origins:
    """The counters that an expression depends on, looking through bindings."""

    def __init__(self, body: Block) -> None:
        self._bound: dict[Var, frozenset[Var]] = {}
        for stmt in walk(body):
            if stmt.binds:
                self._bound[stmt.binds] = self.of(*expressions(stmt))

    def of(self, *exprs: Expr) -> frozenset[Var]:
        return frozenset().union(*(self._bound.get(var, {var}) for expr in exprs for var in expr.variables))


def find_candidates(launch: Launch, dependences: Dependences, origins: Origins) -> list[Candidate]:
    """Fresh tiles that one copy fills from a read-only tensor, and only products read, by no other name.

    Right operands come first.
    """
    statements = list(walk(launch.body))
    written = set(map(dependences.alias_class, buffers_written(launch.body)))
    varying = frozenset(bound_variables([launch]))
    writers = Counter(region.buffer for stmt in statements for region in stmt.writes)
    read_otherwise = {load.buffer for stmt in statements for load in loads(stmt)}
    read_otherwise |= {region.buffer for stmt in statements if not isinstance(stmt, Gemm) for region in stmt.reads}
    right_operands = {stmt.b.buffer for stmt in statements if isinstance(stmt, Gemm)}

    def search(block: Block, loops: tuple[For, ...]) -> Iterator[Candidate]:
        for previous, stmt in pairwise((Stmt(), *block)):
            if isinstance(stmt, Copy) and isinstance(previous, Alloc) and previous.buffer is stmt.target.buffer:
                source, tile = stmt.source.buffer, previous.buffer
                is_constant = source.space == "global" and dependences.alias_class(source) not in written
                if is_constant and writers[tile] == 1 and tile not in read_otherwise and not tile.strides:
                    facts = Facts().counting([*launch.counters, *(loop.counters[0] for loop in loops)])
                    yield _candidate(stmt, loops, origins.of(*stmt.source.origin), varying, facts)
            for inner in blocks(stmt):
                yield from search(inner, (*loops, stmt) if isinstance(stmt, For) else loops)

    return sorted(search(launch.body, ()), key=lambda found: found.copy.target.buffer not in right_operands)


def _candidate(
    copy: Copy, loops: tuple[For, ...], depends_on: frozenset[Var], varying: frozenset[Var], facts: Facts
) -> Candidate:
    """The digits are loop counters or, along an axis that moves irregularly, places in the source."""
    source, digits = copy.source, []
    irregular = [axis for axis, start in enumerate(source.origin) if _is_irregular(start, varying)]
    covered: set[Var] = set()
    for axis in (axis for axis in source.axes if axis in irregular):
        size = max(1, facts.interval(copy.target.buffer.shape[copy.target.axes[source.axes.index(axis)]])[1])
        covered |= source.origin[axis].variables
        digits.append(Digit(build.floordiv(source.origin[axis], size), build.ceildiv(source.buffer.shape[axis], size)))
    for loop in (loop for loop in loops if loop.var in depends_on - covered):
        most = extreme(Affine.of(loop.extent), 1, varying, facts)
        digits.append(Digit(loop.var, build.clamp(most.expr if most else MAX_SLOTS, 1, MAX_SLOTS)))
    repeats = bool(irregular) or any(loop.var not in depends_on for loop in loops)
    return Candidate(copy, depends_on, tuple(digits), repeats)


def _is_irregular(start: Expr, varying: frozenset[Var]) -> bool:
    """Whether a position comes from a quotient, a remainder or the like of something that varies in the launch."""
    return any(not isinstance(atom, Var) and atom.variables & varying for atom in Affine.of(start).terms)
