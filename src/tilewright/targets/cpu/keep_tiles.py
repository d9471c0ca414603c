"""Keeps a copied tile for every block that would copy the same region, and orders the blocks to suit.

                                               once for each worker: alloc kept[slots, 256, 128], alloc tags[slots]
    for k in range(4):                         for k in range(4):
        alloc tile                                 slot = bx % width * 4 + k
        copy(b[k * 256, bx * 128], tile)    →      if tags[slot] != (k * 256, bx * 128):
        gemm(a, tile, acc)                             copy(b[k * 256, bx * 128], kept[slot]); tags[slot] = ...
                                                   gemm(a, kept[slot], acc)

Legal where the launch never writes the source, and the tile has no other writer and no view. The tags make it right for
any choice of slot and any order of blocks; those choices only decide how often a tile is found.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import reduce

from tilewright.analysis.accesses import extreme
from tilewright.analysis.dependences import Dependences
from tilewright.analysis.facts import Facts
from tilewright.analysis.simplify import simplify
from tilewright.ir import build
from tilewright.ir.affine import Affine
from tilewright.ir.dtypes import INDEX
from tilewright.ir.effects import buffers_written
from tilewright.ir.expressions import Buffer, Const, Expr, Load, Var
from tilewright.ir.report import Report
from tilewright.ir.statements import (
    MAX_WORKERS,
    Alloc,
    Block,
    BlockOrder,
    Copy,
    For,
    Function,
    Gemm,
    If,
    Launch,
    Let,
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
    rewrite_statements,
    walk,
)


@dataclass(frozen=True)
class Budget:
    """`strip_bytes` is how much a strip of blocks should keep, so that it stays in cache.

    A worker never keeps more than `worker_bytes`, plus its share of the sources' size in float32.
    """

    strip_bytes: int
    worker_bytes: int
    tile_bytes: Callable[[Buffer], int]


def keep_tiles(function: Function, report: Report, budget: Budget) -> Function:
    dependences = Dependences.of(function)

    def rule(stmt: Stmt) -> list[Stmt]:
        if not isinstance(stmt, Launch) or stmt.has_waits:  # A block that waits has no one worker.
            return [stmt]
        return _Keeper(stmt, dependences, budget).statements(report)

    return replace(function, body=rewrite_statements(function.body, rule))


class _Keeper:
    def __init__(self, launch: Launch, dependences: Dependences, budget: Budget) -> None:
        self.launch, self.budget, self.origins = launch, budget, Origins(launch.body)
        self.candidates = find_candidates(launch, dependences, self.origins)
        self.sharers = Counter(candidate.copy.source.buffer for candidate in self.candidates)
        self.on_host: dict[Expr, Let] = {}
        self.order = self._block_order() if self.candidates and launch.progress == "independent" else None

    def statements(self, report: Report) -> list[Stmt]:
        setup, replacements, homes = list(self.launch.setup), {}, {}
        for candidate in self.candidates:
            if home := self._home(candidate):
                copy, homes[candidate.copy.target.buffer] = candidate.copy, home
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

        body = rewrite_statements(self.launch.body, rewrite)
        return [*self.on_host.values(), replace(self.launch, setup=Block(setup), body=body, order=self.order)]

    def _count(self, name: str, value: Expr) -> Expr:
        """A number from 1 to `MAX_SLOTS`, worked out before the launch."""
        value = simplify(build.clamp(value, 1, MAX_SLOTS), Facts())
        if isinstance(value, Const):
            return value
        return self.on_host.setdefault(value, Let(Var(name, limits=(1, MAX_SLOTS)), value)).var

    def _tile_bytes(self, candidate: Candidate) -> int:
        return self.budget.tile_bytes(candidate.copy.target.buffer)

    def _affordable(self, candidate: Candidate) -> Expr:
        source = candidate.copy.source.buffer
        share = build.floordiv(build.product([4, *source.shape]), build.mul(MAX_WORKERS, self.sharers[source]))
        allowance = build.add(share, self.budget.worker_bytes // len(self.candidates))
        return build.floordiv(allowance, self._tile_bytes(candidate))

    def _moves(self, region: Region) -> list[int]:
        """The axes of the grid along which a region moves."""
        counters, depends_on = enumerate(self.launch.counters), self.origins.of(*region.origin)
        return [axis for axis, (var, extent) in counters if var in depends_on and extent is not build.ONE]

    def _block_order(self) -> BlockOrder | None:
        """Go down an axis that the first candidate ignores, in strips if some other operand repeats across them."""
        extents, first = self.launch.extents, self._moves(self.candidates[0].copy.source)
        down = next(
            (axis for axis, extent in enumerate(extents) if axis not in first and extent is not build.ONE), None
        )
        if down is None or not first:
            return None
        others = [
            self._moves(box) for stmt in walk(self.launch.body) for box in stmt.reads if box.buffer.space == "global"
        ]
        across = next((axis for axis in first if any(down in other and axis not in other for other in others)), None)
        if across is None:
            return BlockOrder(first[0], down, build.ONE)
        limits, column = [extents[across]], Affine({})
        for candidate in self.candidates:
            if across in (moves := self._moves(candidate.copy.source)) and down not in moves:
                column += Affine.of(candidate.tiles_per_block) * self._tile_bytes(candidate)
                limits.append(build.floordiv(self._affordable(candidate), candidate.tiles_per_block))
        limits.append(build.floordiv(self.budget.strip_bytes, column.expr))
        widest = self._count("widest", reduce(build.minimum, dict.fromkeys(limits)))
        strips = build.ceildiv(extents[across], widest)
        return BlockOrder(across, down, self._count("width", build.ceildiv(extents[across], strips)))

    def _home(self, candidate: Candidate) -> _Home | None:
        """None where no worker would meet the same tile twice."""
        launch, order, digits = self.launch, self.order, candidate.digits
        runs = dict(launch.counters)
        if order:
            across = launch.vars[order.across]
            runs = {across: order.width, launch.vars[order.down]: launch.extents[order.down]}
            if across in candidate.depends_on:
                digits = (Digit(build.floormod(across, order.width), order.width), *digits)
        uses = build.product(extent for var, extent in runs.items() if var not in candidate.depends_on)
        if (repeats := build.TRUE if candidate.repeats_anyway else build.less(1, uses)) is build.FALSE:
            return None
        wanted = build.select(repeats, build.product(digit.count for digit in digits), build.ONE)
        slots, tile = (
            self._count("slots", build.minimum(wanted, self._affordable(candidate))),
            candidate.copy.target.buffer,
        )
        position: Expr = build.ZERO
        for digit in digits:
            position = build.add(build.mul(position, digit.count), digit.value)
        return _Home(replace(tile, shape=(slots, *tile.shape)), build.clamp(position, 0, build.sub(slots, 1)))


@dataclass(frozen=True)
class _Home:
    """A tile's place among the kept ones."""

    kept: Buffer
    slot: Expr

    def moved(self, region: Region) -> Region:
        return region.under(self.kept, self.slot)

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


# Finds the copies that could be kept from one block to the next, and how the tiles that they copy repeat.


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
    """Fresh tiles that one copy fills from a read-only tensor, and only GEMMs read, by no other name.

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
        fresh = {stmt.buffer for stmt in block if isinstance(stmt, Alloc)}
        for stmt in block:
            if isinstance(stmt, Copy) and stmt.target.buffer in fresh:
                source, tile = stmt.source.buffer, stmt.target.buffer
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
