"""Gives every load from a tensor and every store to one a cache policy.

    copy(x[r :+ 128], tile)                    copy(x[r :+ 128].cs, tile)
    for i, j in parallel(8, 128):       →      for i, j in parallel(8, 128):
        y[b, i, j] <- tile[j] * w[j]               y[b, i, j].cs <- tile[j] * w[j].ca

The access's own hint comes first, then the schedule's, and then the reuse decides. Always legal.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from tilewright.ir import build
from tilewright.ir.accesses import access
from tilewright.ir.affine import Affine
from tilewright.ir.dependences import Dependences
from tilewright.ir.effects import regions_read, regions_touched
from tilewright.ir.expressions import Apply, CacheOperator, CachePolicy, Expr, Load, Var
from tilewright.ir.facts import Facts
from tilewright.ir.operators import Op
from tilewright.ir.statements import Block, Function, Launch, Parallel, Region, Stmt, Store, TileOp
from tilewright.ir.traversal import (
    bound_variables,
    map_blocks_with_facts,
    map_parts,
    rewrite_launches,
    walk,
    walk_with_facts,
)
from tilewright.passes.report import Report
from tilewright.schedule import Schedule

Chooser = Callable[[Region, bool], CachePolicy | None]
"""The policy for a region, given whether it is written."""

_MEANINGS = {"ca": "kept at all levels", "cg": "bypasses L1", "cs": "streamed"}
_MAX_COMPARED = 32  # A tensor with more accesses than this is taken to be reused.


def with_policies(stmt: Stmt, choose: Chooser) -> Stmt:
    """A statement with new policies on its own accesses."""

    def load(expr: Expr) -> Expr:
        return Load(expr.buffer, expr.indices, choose(Region.of(expr), False)) if isinstance(expr, Load) else expr

    stmt = map_parts(stmt, build.rewriter(load))
    if isinstance(stmt, Store):
        return replace(stmt, cache=choose(stmt.writes[0], True))
    regions = {name: part for name, part in vars(stmt).items() if isinstance(part, Region)}
    changes = {name: replace(box, cache=choose(box, name in ("target", "c"))) for name, box in regions.items()}
    return replace(stmt, **changes)  # type: ignore[arg-type]


def assign_cache_policies(function: Function, schedule: Schedule, report: Report) -> Function:
    dependences = Dependences.of(function)
    touches = [
        (region, facts)
        for stmt, facts in walk_with_facts(function.body, Facts())
        for region in (*dict.fromkeys(regions_read(stmt)), *stmt.writes)
        if region.buffer.space == "global"
    ]

    def assign_in(launch: Launch) -> Launch:
        assigner = _Assigner(launch, schedule, report, dependences, touches)
        return replace(launch, body=Block(assigner.block(launch.body, Facts().counting(launch.counters))))

    return rewrite_launches(function, assign_in)


@dataclass
class _Assigner:
    launch: Launch
    schedule: Schedule
    report: Report
    dependences: Dependences
    touches: list[tuple[Region, Facts]]

    def __post_init__(self) -> None:
        self.inner = bound_variables(self.launch.body) | {self.launch.thread}
        self.loaded = {stmt.binds for stmt in walk(self.launch.body) if stmt.binds}
        self.spread = {var for stmt in walk(self.launch.body) if isinstance(stmt, Parallel) for var in stmt.vars}

    def block(self, block: Block, facts: Facts) -> Iterator[Stmt]:
        for stmt in block:
            yield map_blocks_with_facts(self.statement(stmt, facts), facts, self.block)

    def statement(self, stmt: Stmt, facts: Facts) -> Stmt:
        regions = regions_touched(stmt)
        if not any(region.buffer.space == "global" for region in regions):
            if not any(region.cache for region in regions):
                return stmt
            self.report.warn(stmt, "cache", "the hint has no effect, as no tensor is touched", "Remove the hint.")

        def choose(region: Region, writes: bool) -> CachePolicy | None:
            if region.buffer.space != "global":
                return None
            asked = self.schedule.store_cache if writes else self.schedule.load_cache
            if region.cache:
                policy, reason = region.cache, "as the kernel asks"
            elif asked != "auto":
                policy, reason = CachePolicy(asked), "as the schedule asks"
            else:
                operator, reason = self._by_reuse(stmt, region, facts)
                policy = CachePolicy(operator, is_automatic=True)
            what = f"{'store to' if writes else 'load of'} {region.buffer.name}"
            self.report.note(stmt, "cache", f"{what} is {policy.operator} ({_MEANINGS[policy.operator]}): {reason}")
            return policy

        return with_policies(stmt, choose)

    def _by_reuse(self, stmt: Stmt, region: Region, facts: Facts) -> tuple[CacheOperator, str]:
        position = [Var("x") for _ in region.shape]
        counters = {var for var in facts.extents if facts.interval(var)[1] > 0}
        if not isinstance(stmt, TileOp) and self.spread.isdisjoint(facts.extents) and self.launch.threads > 1:
            counters.add(self.launch.thread)
        indices, within = region.indices(position), facts.counting(zip(position, region.shape, strict=True))
        if any(index.loads or index.variables & self.loaded for index in indices):
            return "cg" if isinstance(stmt, TileOp) else "ca", "its place depends on data, so it may come again"
        in_block = counters & self.inner
        if not in_block <= _recoverable(indices, {*in_block, *position}, within) or self._is_revisited(region, facts):
            return "ca", "it is reused or broadcast within a block"
        if not counters <= _recoverable(indices, {*counters, *position}, within):
            return "cg", "other blocks reuse it"
        return "cs", "it is touched once"

    def _is_revisited(self, region: Region, facts: Facts) -> bool:
        """Whether another access may meet this one. The count includes this one itself."""
        peers = [(other, known) for other, known in self.touches if other.buffer.memory is region.buffer.memory]
        if not 1 < len(peers) <= _MAX_COMPARED:
            return len(peers) > 1
        own = access(region, facts, self.inner, writes=True)
        boxes = (
            access(other, known, self.inner | (known.extents.keys() - facts.extents.keys())) for other, known in peers
        )
        return sum(self.dependences.conflict(own, box, facts) for box in boxes) > 1


def _recoverable(indices: Iterable[Expr], variables: set[Var], facts: Facts) -> set[Expr]:
    """The atoms whose values the indices determine, as the digits of a number do, while only `variables` change."""
    known: set[Expr] = set()
    pending = list(indices)
    while pending:
        form = Affine.of(pending.pop())
        digits = sorted(
            (abs(factor), facts.interval(atom)) for atom, factor in form.terms.items() if atom.variables & variables
        )
        reach = 0
        for factor, (lowest, highest) in digits:
            if factor <= reach:
                break
            reach += factor * (highest - lowest)
        else:
            known.update(form.terms)
            pending += filter(None, (_dividend(atom, known) for atom in form.terms))
    return known


def _dividend(atom: Expr, known: set[Expr]) -> Expr | None:
    """x, once both x // d and x % d are known."""
    if isinstance(atom, Apply) and atom.op in (Op.FLOORDIV, Op.FLOORMOD):
        if {build.floordiv(*atom.args), build.floormod(*atom.args)} <= known:
            return atom.args[0]
    return None
