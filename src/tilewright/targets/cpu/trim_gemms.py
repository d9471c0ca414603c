"""Spares a GEMM the work that a tensor's ragged edge would waste.

    gemm(a[r :+ 128, k :+ 256], b[k :+ 256, :], acc)          gemm(a[r :+ 128, k :+ min(256, K - k)], ...,
    copy(acc, c[r :+ 128, :])                           →          live=(min(128, M - r), ...))

K stops where both operands read as zero. Rows and columns are another matter: zero times infinity is NaN, so
they are dropped only where nothing uses them. That is found backwards from the stores, one tile axis at a time.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce

from tilewright.analysis.divisibility import divisor
from tilewright.analysis.facts import Facts, rewrite_blocks
from tilewright.analysis.simplify import simplify
from tilewright.ir import build
from tilewright.ir.affine import Affine, atom_order
from tilewright.ir.effects import regions_read
from tilewright.ir.expressions import Buffer, Const, Expr, Var
from tilewright.ir.statements import (
    Assert,
    Attach,
    Block,
    Copy,
    For,
    Function,
    Gemm,
    Launch,
    Let,
    Parallel,
    Print,
    Reduce,
    Region,
    Stmt,
    While,
)
from tilewright.ir.traversal import blocks, bound_variables, rewrite_launches, walk

Need = frozenset[Expr | None]
"""Only positions below the greatest of these limits are used. None is no limit."""

_EVERYTHING: Need = frozenset({None})
_MAX_LIMITS = 16


def trim_gemms(function: Function) -> Function:
    return rewrite_launches(function, _trim_launch)


def _trim_launch(launch: Launch) -> Launch:
    if not any(isinstance(stmt, Gemm) for stmt in walk(launch.body)):
        return launch
    outer = Facts().counting(launch.counters)
    needs = _Needs(launch.body, outer)
    unbound = bound_variables(launch.body)

    def trim(block: Block, facts: Facts) -> Iterator[Stmt]:
        for stmt in block:
            yield _trim_k(_trim_result(stmt, needs, unbound, facts), facts) if isinstance(stmt, Gemm) else stmt

    body: list[Stmt] = []
    for stmt in launch.body:
        body += rewrite_blocks(Block([stmt]), outer, trim)
        if isinstance(stmt, Let):
            unbound.discard(stmt.var)
    return replace(launch, body=Block(body))


def _trim_result(gemm: Gemm, needs: _Needs, unbound: set[Var], facts: Facts) -> Gemm:
    live = []
    for need, extent in zip(needs.of(gemm.c), gemm.c.shape, strict=True):
        limits = sorted((limit for limit in need if limit and not limit.variables & unbound), key=atom_order)
        known = limits and len(limits) == len(need)
        live.append(simplify(build.minimum(extent, reduce(build.maximum, limits)), facts) if known else extent)
    return gemm if tuple(live) == gemm.c.shape else replace(gemm, live=(live[0], live[1]))


def _trim_k(gemm: Gemm, facts: Facts) -> Gemm:
    a, b = gemm.a, gemm.b
    if any(build.safe_value(side.buffer).value != 0 or not facts.is_exact(side.origin[axis]) for side, axis in
           ((a, a.axes[1]), (b, b.axes[0]))):  # fmt: skip
        return gemm
    left = build.maximum(_remaining(a, a.axes[1]), _remaining(b, b.axes[0]))
    # Instructions for narrow types take a word's worth of K at a time.
    unit = math.gcd(max(1, 32 // gemm.dtype.bits), divisor(a.shape[1]))
    words = build.clamp(build.ceildiv(left, unit), 0, build.floordiv(a.shape[1], unit))
    k_size = simplify(build.mul(words, unit), facts)
    return replace(gemm, a=replace(a, shape=(a.shape[0], k_size)), b=replace(b, shape=(k_size, b.shape[1])))


def _must_see_real_values(stmt: Stmt) -> bool:
    """An unneeded iteration still runs, on garbage, which must not fail it, show, or keep it going."""
    has_data_bounds = isinstance(stmt, For) and not isinstance(stmt.extent, Const)
    return has_data_bounds or isinstance(stmt, Assert | Print | While | Attach)


def _remaining(region: Region, axis: int) -> Expr:
    return (Affine.of(region.buffer.shape[axis]) - Affine.of(region.origin[axis])).expr


class _Needs:
    """How much of each tile axis can reach a tensor, whatever the order of the statements."""

    def __init__(self, body: Block, facts: Facts) -> None:
        self._facts = facts
        self._needs: defaultdict[tuple[Buffer, int], Need] = defaultdict(frozenset)
        self._varying = bound_variables(stmt for stmt in body if not isinstance(stmt, Let))
        self._changed = True
        while self._changed:
            self._changed = False
            self._visit(body)

    def of(self, region: Region) -> list[Need]:
        """For each axis of a region that is written, how much of it is used."""
        return [self._along(region, axis) for axis in region.axes]

    def _along(self, region: Region, axis: int) -> Need:
        start = region.origin[axis]
        if region.buffer.space != "global":
            return (
                self._needs[region.buffer, axis] if start is build.ZERO and not region.buffer.strides else _EVERYTHING
            )
        limit = _remaining(region, axis)
        is_steady = not start.loads and not limit.variables & self._varying and self._facts.is_exact(limit)
        return frozenset({limit}) if is_steady else _EVERYTHING

    def _demand(self, region: Region, needs: Sequence[Need] = ()) -> None:
        wanted = dict(zip(region.axes, needs, strict=False))
        for axis, start in enumerate(region.origin):
            need = wanted.get(axis, _EVERYTHING) if start is build.ZERO else _EVERYTHING
            known = self._needs[region.buffer, axis]
            if known != _EVERYTHING and not need <= known:
                need |= known
                self._needs[region.buffer, axis] = _EVERYTHING if None in need or len(need) > _MAX_LIMITS else need
                self._changed = True

    def _visit(self, block: Block) -> None:
        for stmt in reversed(block):
            match stmt:
                case Copy() | Reduce():
                    self._demand(stmt.source, self.of(stmt.target))
                case Gemm():
                    rows, columns = self.of(stmt.c)
                    self._demand(stmt.a, (rows, _EVERYTHING))
                    self._demand(stmt.b, (_EVERYTHING, columns))
                case Parallel():
                    self._visit_parallel(stmt)
                case _:
                    for region in regions_read(stmt):
                        self._demand(region)
                    for inner in blocks(stmt):
                        self._visit(inner)

    def _visit_parallel(self, loop: Parallel) -> None:
        """An iteration is needed if one of its stores is, and then so are its loads."""
        statements = list(walk(loop.body))
        stores = [region for stmt in statements for region in stmt.writes if region.buffer.space != "var"]
        needs: dict[Expr, Need] = {}
        for var in loop.vars:
            need = _EVERYTHING if any(map(_must_see_real_values, statements)) else frozenset()
            needs[var] = need.union(*(self._iterations(store, var) for store in stores))
        for load in (region for stmt in statements for region in regions_read(stmt)):
            axes = tuple(axis for axis, index in enumerate(load.origin) if index in needs)
            origin = tuple(build.ZERO if index in needs else index for index in load.origin)
            self._demand(Region(load.buffer, origin, axes), [needs[load.origin[axis]] for axis in axes])

    def _iterations(self, store: Region, var: Var) -> Need:
        for axis, index in enumerate(store.origin):
            if Affine.of(index).step(var) == 1:
                start = (Affine.of(index) - Affine.of(var)).expr
                return self._along(replace(store, origin=(start,) * len(store.origin)), axis)
        return _EVERYTHING
