"""Gives every load from a tensor and every store to one a cache policy.

    copy(x[r :+ 128], tile)                    copy(x[r :+ 128].cs, tile)
    for i, j in parallel(8, 128):       →      for i, j in parallel(8, 128):
        y[b, i, j] <- tile[j] * w[j]               y[b, i, j].cs <- tile[j] * w[j].ca

The access's own hint comes first, then the schedule's, and then the reuse decides. Always legal.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache

from tilewright.analysis.accesses import Access, access
from tilewright.analysis.dependences import Dependences
from tilewright.analysis.facts import Facts, map_blocks_with_facts
from tilewright.analysis.ownership import owns
from tilewright.ir import build
from tilewright.ir.effects import regions_read, regions_touched
from tilewright.ir.expressions import Buffer, CacheOperator, CachePolicy, Expr, Load, Var
from tilewright.ir.report import Report
from tilewright.ir.schedule import Schedule
from tilewright.ir.statements import Block, Copy, Function, If, Launch, Parallel, Region, Stmt, Store, TileOp, While
from tilewright.ir.traversal import blocks, bound_variables, map_blocks, map_parts, operands, rewrite_statements, walk

Chooser = Callable[[Region, bool], CachePolicy | None]
"""The policy for a region, given whether it is written."""

_MEANINGS = {"ca": "kept at all levels", "cg": "wanted in L2 only", "cs": "streamed"}
_MAX_COMPARED = 32  # A tensor with more accesses than this is taken to be reused.


def with_policies(stmt: Stmt, choose: Chooser) -> Stmt:
    """A statement with new policies on its own accesses."""

    @cache
    def visit(old: Expr) -> Expr:  # `choose` sees each access as it was, before the loads in its indices changed.
        new = build.with_operands(old, tuple(map(visit, old.operands))) if old.loads else old
        return Load(old.buffer, new.operands, choose(Region.of(old), False)) if isinstance(old, Load) else new

    if isinstance(stmt, Store):
        return replace(map_parts(stmt, visit), cache=choose(stmt.writes[0], True))
    stmt = map_parts(stmt, visit)
    regions = {name: part for name, part in operands(stmt).items() if isinstance(part, Region)}
    changes = {name: replace(box, cache=choose(box, name in ("target", "c"))) for name, box in regions.items()}
    return replace(stmt, **changes)  # type: ignore[arg-type]


def drop_idle_hints(function: Function, report: Report) -> Function:
    """A policy means nothing on a copy between tiles."""

    def rule(stmt: Stmt) -> list[Stmt]:
        if isinstance(stmt, Copy) and stmt.source.cache and stmt.source.buffer.is_tile and stmt.target.buffer.is_tile:
            report.warn(stmt, "cache", "the hint has no effect, as no tensor is touched", "Remove the hint.")
            stmt = with_policies(stmt, lambda *_: None)
        return [stmt]

    return replace(function, body=rewrite_statements(function.body, rule))


def assign_cache_policies(function: Function, schedule: Schedule, report: Report) -> Function:
    dependences = Dependences.of(function)
    touches: dict[Buffer, list[_Touch]] = {}
    for touch in _touches(function.body, Facts(), {}):
        touches.setdefault(touch.region.buffer.memory, []).append(touch)

    def visit(block: Block) -> Iterator[Stmt]:
        for stmt in block:
            if isinstance(stmt, Launch):
                yield map_blocks_with_facts(
                    stmt, Facts(), _Assigner(stmt, schedule, report, dependences, touches).block
                )
            else:
                yield map_blocks(stmt, visit)

    return replace(function, body=Block(visit(function.body)))


@dataclass(frozen=True, eq=False)
class _Touch:
    """An access to a tensor. `path` has the statements around it, each with its block that leads there."""

    stmt: Stmt
    region: Region
    writes: bool
    facts: Facts
    path: dict[Stmt, Block]

    def excludes(self, other: _Touch) -> bool:
        return any(isinstance(stmt, If) and other.path.get(stmt, side) is not side for stmt, side in self.path.items())


def _touches(block: Block, facts: Facts, path: dict[Stmt, Block]) -> Iterator[_Touch]:
    for stmt in block:
        for regions, writes in ((dict.fromkeys(regions_read(stmt)), False), (stmt.writes, True)):
            yield from (_Touch(stmt, box, writes, facts, path) for box in regions if box.buffer.space == "global")
        for inner in blocks(stmt):
            yield from _touches(inner, facts.inside(stmt, inner), path | {stmt: inner})


@dataclass
class _Assigner:
    launch: Launch
    schedule: Schedule
    report: Report
    dependences: Dependences
    touches: dict[Buffer, list[_Touch]]

    def __post_init__(self) -> None:
        self.inner = bound_variables(self.launch.body) | {self.launch.thread}
        self.loaded = {stmt.binds for stmt in walk(self.launch.body) if stmt.binds}
        self.spread = {var for stmt in walk(self.launch.body) if isinstance(stmt, Parallel) for var in stmt.vars}
        self.polling = set(walk(stmt for stmt in walk(self.launch.body) if isinstance(stmt, While)))
        self.box = cache(self._box)

    def block(self, block: Block, facts: Facts) -> Iterator[Stmt]:
        for stmt in block:
            yield map_blocks_with_facts(self.statement(stmt, facts), facts, self.block)

    def statement(self, stmt: Stmt, facts: Facts) -> Stmt:
        if not any(region.cache or region.buffer.space == "global" for region in regions_touched(stmt)):
            return stmt

        def choose(region: Region, writes: bool) -> CachePolicy | None:
            if region.buffer.space != "global":
                return None
            asked = self.schedule.store_cache if writes else self.schedule.load_cache
            if region.cache:
                policy, reason = region.cache, "as the kernel asks"
            elif asked != "auto":
                policy, reason = CachePolicy(asked), "as the schedule asks"
            else:
                operator, reason = self._by_reuse(stmt, region, writes, facts)
                policy = CachePolicy(operator, is_automatic=True)
            what = f"{'store to' if writes else 'load of'} {region.buffer.name}"
            self.report.note(stmt, "cache", f"{what} is {policy.operator} ({_MEANINGS[policy.operator]}): {reason}")
            return policy

        return with_policies(stmt, choose)

    def _by_reuse(self, stmt: Stmt, region: Region, writes: bool, facts: Facts) -> tuple[CacheOperator, str]:
        position = [Var("x") for _ in region.shape]
        counters = {var for var in facts.extents if facts.interval(var)[1] > 0}
        if not isinstance(stmt, TileOp) and self.spread.isdisjoint(facts.extents) and self.launch.threads > 1:
            counters.add(self.launch.thread)
        indices, within = region.indices(position), facts.counting(zip(position, region.shape, strict=True))
        if any(index.loads or index.variables & self.loaded for index in indices):
            return "cg" if isinstance(stmt, TileOp) else "ca", "its place depends on data, so it may come again"
        in_block, peers = counters & self.inner, self.touches[region.buffer.memory]
        if stmt in self.polling or len(peers) > _MAX_COMPARED:
            return "ca", "it may come again within a block"
        own = next(t for t in peers if t.stmt is stmt and t.writes == writes and t.region == region)
        others = [touch for touch in peers if touch is not own and not own.excludes(touch)]
        neighbours = [touch for touch in others if self.launch in touch.path]
        repeats = not owns(indices, in_block, within, position)
        if repeats or self._meets(own, neighbours, across_blocks=False):
            return "ca", "it is reused or broadcast within a block"
        repeats = not owns(indices, counters, within, position)
        if repeats or self._meets(own, others, across_blocks=True):
            return "cg", "other blocks reuse it"
        return "cs", "it is touched once"

    def _meets(self, own: _Touch, others: list[_Touch], *, across_blocks: bool) -> bool:
        boxes = (self.box(other, across_blocks) for other in others)
        return any(self.dependences.conflict(self.box(own, across_blocks), box, own.facts) for box in boxes)

    def _box(self, touch: _Touch, across_blocks: bool) -> Access:
        """The box is marked as a write, so that any overlap is a conflict."""
        swept = self.inner | (touch.facts.extents.keys() if across_blocks else set())
        return access(touch.region, touch.facts, swept, writes=True)
