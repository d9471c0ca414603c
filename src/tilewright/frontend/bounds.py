"""Refuses an access that is certain to fall outside its tile, with the counters' values at which it does.

A load counts where its value is used, so one that a later condition drops is no fault.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tilewright.errors import CompileError
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.dtypes import BOOL
from tilewright.ir.effects import jumps
from tilewright.ir.expressions import Apply, Expr, Load, Select, Var
from tilewright.ir.facts import Facts
from tilewright.ir.instances import Nest
from tilewright.ir.operators import Op
from tilewright.ir.printer import format_shape
from tilewright.ir.traversal import blocks, expressions, walk
from tilewright.location import Location


class _Suspect(NamedTuple):
    """A load that falls outside its tile where `conditions` hold."""

    region: s.Region
    conditions: tuple[Expr, ...]
    location: Location | None


def refuse_outside_tiles(function: s.Function) -> None:
    _Checker().block(function.body, Nest(scalars=set(function.params)), Facts())


class _Checker:
    def __init__(self) -> None:
        self._suspects: dict[Var, list[_Suspect]] = {}

    def block(self, block: s.Block, nest: Nest, facts: Facts) -> None:
        for stmt in block:
            self._statement(stmt, nest, facts)
            for inner in blocks(stmt):
                within = nest.inside(stmt, inner)
                if isinstance(stmt, s.For) and _may_stop_early(inner):
                    within = within.assuming(build.equal(stmt.var, 0))
                self.block(inner, within, facts.counting(stmt.counters))
            if (goes_on := _goes_on([stmt])) is build.FALSE:
                return
            nest = nest if goes_on is build.TRUE else nest.assuming(goes_on)

    def _statement(self, stmt: s.Stmt, nest: Nest, facts: Facts) -> None:
        suspects = [found for expr in expressions(stmt) for found in self._in(expr, (), stmt, nest, facts)]
        if isinstance(stmt, s.Let):
            self._suspects[stmt.var] = list(dict.fromkeys(suspects))
            return
        if suspects and isinstance(stmt, s.Store | s.Atomic) and stmt.buffer.space == "global":
            if nest.knows(lands := s.Region(stmt.buffer, stmt.indices).in_range()):  # Elsewhere the value is dropped.
                nest = nest.assuming(lands)
        for region, conditions, location in (*suspects, *((r, (), stmt.location) for r in (*stmt.reads, *stmt.writes))):
            if problem := _outside(region, nest.assuming(*conditions), facts):
                raise CompileError(
                    problem, "Make the tile larger or the loop shorter, or guard it with `if`.", location
                )

    def _in(
        self, expr: Expr, conditions: tuple[Expr, ...], stmt: s.Stmt, nest: Nest, facts: Facts
    ) -> Iterator[_Suspect]:
        if not expr.loads and not any(map(self._suspects.get, expr.variables)):
            return
        if isinstance(expr, Load) and _outside(region := s.Region.of(expr), nest.assuming(*conditions), facts):
            yield _Suspect(region, conditions, stmt.location)
        elif isinstance(expr, Var):
            yield from (found._replace(conditions=found.conditions + conditions) for found in self._suspects[expr])
        for operand, guards in _guarded_operands(expr):
            yield from self._in(operand, (*conditions, *guards), stmt, nest, facts)


def _guarded_operands(expr: Expr) -> list[tuple[Expr, tuple[Expr, ...]]]:
    """Each operand, with the conditions under which its value matters."""
    match expr:
        case Select(condition=test):
            return [(test, ()), (expr.if_true, (test,)), (expr.if_false, (build.negate(test),))]
        case Apply(op=Op.AND | Op.OR, args=(a, b)) if expr.dtype is BOOL:
            return [(own, (other if expr.op is Op.AND else build.negate(other),)) for own, other in ((a, b), (b, a))]
    return [(operand, ()) for operand in expr.operands]


def _may_stop_early(body: s.Block) -> bool:
    return any(isinstance(stmt, s.Break) for stmt in jumps(body)) or any(isinstance(x, s.Exit) for x in walk(body))


def _goes_on(block: s.Block | list[s.Stmt]) -> Expr:
    """A condition under which control is sure to reach the end of a block."""

    def passes(stmt: s.Stmt) -> Expr:
        if isinstance(stmt, s.If):
            return build.select(stmt.condition, _goes_on(stmt.then), _goes_on(stmt.otherwise))
        exits = not isinstance(stmt, s.Launch) and any(isinstance(inner, s.Exit) for inner in walk([stmt]))
        return build.FALSE if exits or isinstance(stmt, s.Break | s.Continue) else build.TRUE

    return build.all_of(map(passes, block))


def _outside(region: s.Region, nest: Nest, facts: Facts) -> str | None:
    """What to say of the first instance in which a region is sure to leave its tile."""
    tile = region.buffer
    if not tile.is_tile:
        return None
    for axis, (start, extent, size) in enumerate(zip(region.origin, region.extents, tile.shape, strict=True)):
        if facts.interval(start)[0] >= 0 and facts.proves_at_most(build.add(start, extent), size):
            continue
        if not (instances := nest.assuming(*(build.less(0, n) for n in region.shape)).certain([start, extent])):
            continue
        firsts, stops = instances(start), instances(start) + instances(extent)
        for row in np.flatnonzero((firsts < 0) | (stops > instances(size)))[:1]:
            place = f"the slice {firsts[row]}:{stops[row]}" if axis in region.axes else f"index {firsts[row]}"
            used = (var for var in instances.counters if var in start.variables | extent.variables)
            values = ", ".join(f"{var.name} = {instances(var)[row]}" for var in used)
            problem = f"{place} is outside axis {axis} of the {format_shape(tile.shape)} tile {tile.name}"
            return problem + (f", when {values}" if values else "")
    return None
