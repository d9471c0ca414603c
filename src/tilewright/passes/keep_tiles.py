"""Keeps a copied tile for every block that would copy the same region, and orders the blocks to suit.

                                               once for each worker: alloc kept[slots, 256, 128], alloc tags[slots]
    for k in range(4):                         for k in range(4):
        alloc tile                                 slot = bx % width * 4 + k
        copy(b[k * 256, bx * 128], tile)    →      if tags[slot] != (k * 256, bx * 128):
        gemm(a, tile, acc)                             copy(b[k * 256, bx * 128], kept[slot]); tags[slot] = ...
                                                   gemm(a, kept[slot], acc)

Legal where the launch never writes the source and nothing else writes the tile. The tags make it right for any choice
of slot and any order of blocks; those choices only decide how often a tile is found.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

from tilewright.ir import build
from tilewright.ir.affine import Affine
from tilewright.ir.dtypes import INDEX
from tilewright.ir.effects import Dependences, buffers_written, extreme
from tilewright.ir.expressions import Buffer, Const, Expr, Load, Var
from tilewright.ir.facts import Facts
from tilewright.ir.statements import (
    Alloc,
    Block,
    BlockOrder,
    Copy,
    For,
    Function,
    Gemm,
    If,
    Launch,
    Region,
    Stmt,
    Store,
)
from tilewright.ir.traversal import (
    blocks,
    bound_variables,
    expressions,
    loads,
    map_parts,
    rewrite_launches,
    rewrite_statements,
    walk,
)
from tilewright.passes.report import Report

_MAX_SLOTS = 1 << 14


@dataclass(frozen=True)
class Budget:
    """`strip_bytes` is how much a strip of blocks should keep, so that it stays in cache.

    A worker never keeps more than `worker_bytes`, plus its share of the sources' size in float32.
    """

    strip_bytes: int
    worker_bytes: int
    tile_bytes: Callable[[Buffer], int]


def keep_tiles(function: Function, report: Report, budget: Budget) -> Function:
    dependences = Dependences(function.disjoint)
    return rewrite_launches(function, lambda launch: _keep_in_launch(launch, dependences, budget, report))


@dataclass(frozen=True)
class _Candidate:
    """A copy that could be kept, with what its source's position depends on."""

    copy: Copy
    loops: tuple[For, ...]
    depends_on: frozenset[Var]
    is_right_operand: bool


class _Origins:
    """The counters that an expression depends on, looking through bindings."""

    def __init__(self, body: Block) -> None:
        self._bound: dict[Var, frozenset[Var]] = {}
        for stmt in walk(body):
            if stmt.binds:
                self._bound[stmt.binds] = self.of(*expressions(stmt))

    def of(self, *exprs: Expr) -> frozenset[Var]:
        return frozenset().union(*(self._bound.get(var, {var}) for expr in exprs for var in expr.variables))


@dataclass(frozen=True)
class _Digit:
    """One digit of a slot number."""

    value: Expr
    count: Expr


def _keep_in_launch(launch: Launch, dependences: Dependences, budget: Budget, report: Report) -> Launch:
    origins = _Origins(launch.body)
    candidates = sorted(_candidates(launch, dependences, origins), key=lambda candidate: not candidate.is_right_operand)
    if not candidates:
        return launch
    digits = {candidate: list(_digits(candidate, launch)) for candidate in candidates}
    order = None if launch.in_order else _block_order(launch, digits, origins, budget)
    sharers = Counter(candidate.copy.source.buffer for candidate in candidates)
    setup, replacements, homes = list(launch.setup), {}, {}
    for candidate in candidates:
        copy, tile = candidate.copy, candidate.copy.target.buffer
        if (repeats := _repeats(candidate, launch, order)) is build.FALSE:
            continue
        if order and launch.vars[order.across] in candidate.depends_on:
            digits[candidate].insert(0, _Digit(build.floormod(launch.vars[order.across], order.width), order.width))
        share = build.floordiv(
            build.product([4, *copy.source.buffer.shape]), build.mul(launch.workers, sharers[copy.source.buffer])
        )
        affordable = build.floordiv(build.add(share, budget.worker_bytes // len(candidates)), budget.tile_bytes(tile))
        wanted = build.select(repeats, _count(digits[candidate]), build.ONE)
        slots = build.clamp(build.minimum(wanted, affordable), 1, _MAX_SLOTS)
        position: Expr = build.ZERO
        for digit in digits[candidate]:
            position = build.add(build.mul(position, digit.count), digit.value)
        homes[tile] = home = _Home(
            replace(tile, shape=(slots, *tile.shape)), build.clamp(position, 0, build.sub(slots, 1))
        )
        allocations, replacements[copy] = home.memoized(copy)
        setup += allocations
        report.note(copy, "kept", f"a thread copies each tile of {copy.source.buffer.name} once for many uses")

    def rewrite(stmt: Stmt) -> Iterator[Stmt]:
        if isinstance(stmt, Copy) and stmt in replacements:
            yield replacements[stmt]
        elif isinstance(stmt, Gemm):
            yield map_parts(stmt, region=lambda box: homes[box.buffer].moved(box) if box.buffer in homes else box)
        elif not (isinstance(stmt, Alloc) and stmt.buffer in homes):
            yield stmt

    return replace(launch, setup=Block(setup), body=rewrite_statements(launch.body, rewrite), order=order)


@dataclass(frozen=True)
class _Home:
    """A tile's place among the kept ones."""

    kept: Buffer
    slot: Expr

    def moved(self, region: Region) -> Region:
        return Region(self.kept, (self.slot, *region.origin), tuple(axis + 1 for axis in region.axes), region.shape)

    def memoized(self, copy: Copy) -> tuple[list[Stmt], Stmt]:
        """A worker's setup, and the statement that copies only if the slot holds something else."""
        parts = (*copy.source.origin, *copy.source.shape, *copy.target.origin)
        key = [build.ONE, *dict.fromkeys(part for part in parts if not isinstance(part, Const))]  # ONE: slot in use.
        tags = Buffer(f"{self.kept.name}_tags", (self.kept.shape[0], build.index(len(key))), INDEX, "shared")
        cells = [((self.slot, build.index(position)), part) for position, part in enumerate(key)]
        found = build.all_of(build.equal(Load(tags, cell), part) for cell, part in cells)
        refill = [replace(copy, target=self.moved(copy.target)), *(Store(tags, cell, part) for cell, part in cells)]
        slot = Var("slot")
        vacate = For(slot, tags.shape[0], Block(Store(tags, (slot, cell[1]), build.ZERO) for cell, _ in cells))
        setup = [Alloc(self.kept), Alloc(tags), vacate]
        return setup, If(build.negate(found), Block(refill), location=copy.location)


def _candidates(launch: Launch, dependences: Dependences, origins: _Origins) -> Iterator[_Candidate]:
    """Fresh tiles that one copy fills from a read-only tensor, and only products read."""
    statements = list(walk(launch.body))
    written = buffers_written(launch.body)
    writers = Counter(region.buffer for stmt in statements for region in stmt.writes)
    read_otherwise = {load.buffer for stmt in statements for load in loads(stmt)}
    read_otherwise |= {region.buffer for stmt in statements if not isinstance(stmt, Gemm) for region in stmt.reads}
    right_operands = {stmt.b.buffer for stmt in statements if isinstance(stmt, Gemm)}

    def search(block: Block, loops: tuple[For, ...]) -> Iterator[_Candidate]:
        for previous, stmt in pairwise((None, *block)):
            assert stmt is not None
            if isinstance(stmt, Copy) and isinstance(previous, Alloc) and previous.buffer is stmt.target.buffer:
                source, tile = stmt.source.buffer, previous.buffer
                is_constant = source.space == "global" and not any(dependences.may_alias(source, b) for b in written)
                if is_constant and writers[tile] == 1 and tile not in read_otherwise:
                    yield _Candidate(stmt, loops, origins.of(*stmt.source.origin), tile in right_operands)
            for inner in blocks(stmt):
                yield from search(inner, (*loops, stmt) if isinstance(stmt, For) else loops)

    return search(launch.body, ())


def _is_irregular(start: Expr, launch: Launch) -> bool:
    """Whether a position comes from a quotient, a remainder or the like of something that varies in the launch."""
    varying = bound_variables([launch])
    return any(not isinstance(atom, Var) and atom.variables & varying for atom in Affine.of(start).terms)


def _digits(candidate: _Candidate, launch: Launch) -> Iterator[_Digit]:
    """What tells apart the tiles that one block copies: loop counters, or failing those, places in the source."""
    source = candidate.copy.source
    facts = Facts().counting([*launch.counters, *(loop.counters[0] for loop in candidate.loops)])
    covered: set[Var] = set()
    for axis in source.axes:
        if _is_irregular(start := source.origin[axis], launch):
            size = max(1, facts.interval(source.extents[axis])[1])
            covered |= start.variables
            yield _Digit(build.floordiv(start, size), build.ceildiv(source.buffer.shape[axis], size))
    for loop in candidate.loops:
        if loop.var in candidate.depends_on - covered:
            most = extreme(Affine.of(loop.extent), 1, frozenset(bound_variables([launch])), facts)
            yield _Digit(loop.var, build.clamp(most.expr if most else _MAX_SLOTS, 1, _MAX_SLOTS))


def _count(digits: list[_Digit]) -> Expr:
    return build.product(digit.count for digit in digits)


def _block_order(
    launch: Launch, digits: dict[_Candidate, list[_Digit]], origins: _Origins, budget: Budget
) -> BlockOrder | None:
    """Go down an axis that the first candidate ignores, in strips if some other operand repeats across them."""
    axes = [axis for axis, extent in enumerate(launch.extents) if extent is not build.ONE]

    def moves(region: Region) -> list[int]:
        return [axis for axis in axes if launch.vars[axis] in origins.of(*region.origin)]

    first = moves(next(iter(digits)).copy.source)
    down = next((axis for axis in axes if axis not in first), None)
    if down is None or not first:
        return None
    others = [moves(region) for stmt in walk(launch.body) for region in stmt.reads if region.buffer.space == "global"]
    across = next((axis for axis in first if any(down in other and axis not in other for other in others)), None)
    if across is None:
        return BlockOrder(first[0], down, build.ONE)
    column_bytes: Expr = build.ZERO
    for candidate, its_digits in digits.items():
        if across in (moving := moves(candidate.copy.source)) and down not in moving:
            size = build.mul(_count(its_digits), budget.tile_bytes(candidate.copy.target.buffer))
            column_bytes = build.add(column_bytes, size)
    extent = build.maximum(launch.extents[across], 1)
    strips = build.ceildiv(extent, build.maximum(build.floordiv(budget.strip_bytes, column_bytes), 1))
    return BlockOrder(across, down, build.maximum(build.ceildiv(extent, strips), 1))


def _repeats(candidate: _Candidate, launch: Launch, order: BlockOrder | None) -> Expr:
    """The condition that a worker is likely to meet the same tile again."""
    if any(loop.var not in candidate.depends_on for loop in candidate.loops):
        return build.TRUE
    if any(_is_irregular(start, launch) for start in candidate.copy.source.origin):
        return build.TRUE
    runs = dict(launch.counters)
    if order:
        runs = {launch.vars[order.across]: order.width, launch.vars[order.down]: launch.extents[order.down]}
    return build.less(1, build.product(extent for var, extent in runs.items() if var not in candidate.depends_on))
