"""Gives each class of warps that take the same path a whole program of its own, to run as a coroutine.

                                    roles:
    copy(x, a)                          warps 0, 1:  sync(128); copy(x, a); sync(128);  for k in range(n): produce
    for k in range(n):        →         warps 2, 3:  sync(128);             sync(128);  for k in range(n): consume
        roles:
            warps 0, 1: produce
            warps 2, 3: consume

What a role of several classes does once is done by the first of them, while the others wait.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

from tilewright.analysis.facts import Facts
from tilewright.analysis.roles import (
    ThreadSet,
    Warps,
    is_collective,
    is_concurrent,
    is_separate,
    stepwise,
    walk_with_roles,
)
from tilewright.analysis.simplify import simplify
from tilewright.analysis.uniformity import Uniformity
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.concurrency import NamedBarrier, Role, Roles, Synchronization
from tilewright.ir.expressions import Var
from tilewright.ir.traversal import (
    expressions,
    map_blocks,
    map_parts,
    renewed,
    rewrite_launches,
    subexpressions,
    substitute,
    walk,
)
from tilewright.passes.legalize.asynchrony import with_shared_declarations
from tilewright.passes.legalize.threads import share_arrays
from tilewright.passes.order_roles import WHOLE_BLOCK, with_barriers


def separate_roles(function: s.Function) -> s.Function:
    """It follows `order_roles`. Afterwards a launch with barriers is some allocations, and then one flat `Roles`."""

    def separate(launch: s.Launch) -> s.Launch:
        if not is_concurrent(launch.body) or is_separate(launch):
            return launch
        classes = warp_classes(launch)
        divided = sorted(
            {warps for _, warps in walk_with_roles(launch.body, ThreadSet.of(launch).warps)} - set(classes)
        )
        opening, body = with_shared_declarations(with_barriers(launch, function, divided) if divided else launch.body)
        projection = _Projection(replace(launch, body=body), divided)
        arrays, roles = with_shared_declarations(s.Block(map(projection.role, classes)))
        return replace(launch, body=s.Block([*opening, *arrays, Roles(roles, location=launch.location)]))

    return rewrite_launches(function, separate)


def warp_classes(launch: s.Launch) -> list[Warps]:
    """The warps of a class are in the same roles, and wait at the same barriers."""
    everyone = ThreadSet.of(launch)
    keys: dict[int, list[object]] = {warp: [] for warp in everyone.warps}
    for stmt in walk(launch.body):
        if isinstance(stmt, Role):
            for warp, key in keys.items():
                key.append(warp in stmt.warps)
    for stmt, warps in walk_with_roles(launch.body, everyone.warps):
        if isinstance(stmt, Synchronization) and stmt.waits:
            for part in filter(everyone.is_same_in_each_warp, subexpressions(expressions(stmt))):
                for warp in warps:
                    keys[warp].append(build.substitute(part, {launch.thread: build.index(warp * s.WARP)}))
    classes: dict[tuple[object, ...], list[int]] = defaultdict(list)
    for warp, key in keys.items():
        classes[tuple(key)].append(warp)
    return list(map(tuple, classes.values()))


class _Projection:
    def __init__(self, launch: s.Launch, divided: list[Warps]) -> None:
        self.launch, self.uniformity = launch, cache(partial(Uniformity.of, launch))
        self.joins = {
            warps: NamedBarrier(build.sub(WHOLE_BLOCK, n), len(warps) * s.WARP) for n, warps in enumerate(divided, 1)
        }

    def role(self, warps: Warps) -> Role:
        threads = ThreadSet.of(self.launch, warps)
        body = s.Block(self.block(self.launch.body, ThreadSet.of(self.launch).warps, threads, False))
        thread = Var("thread", limits=(0, len(threads) - 1))
        body = renewed(renumbered(body, self.launch.thread, thread, warps))
        return Role(warps, share_arrays(body, Uniformity(body, [thread])), thread, location=self.launch.location)

    def block(self, block: s.Block, role: Warps, own: ThreadSet, is_divergent: bool) -> Iterator[s.Stmt]:
        join = self.joins.get(role)
        for stmt in block:
            if isinstance(stmt, Roles):
                for inner in (inner for inner in stmt if own.warps[0] in inner.warps):
                    yield from self.block(inner.body, inner.warps, own, False)
            elif join and (is_collective(stmt) or (not is_divergent and self.counts_once(stmt, role))):
                join = replace(join, location=stmt.location)
                yield from (join, stmt, join) if own.warps[0] == role[0] else (join, join)
            elif join and isinstance(stmt, s.Barrier) and stmt.among == "block":
                yield replace(join, location=stmt.location)
            elif is_collective(stmt):
                yield stmt
            else:
                diverges = is_divergent or bool(join and stmt in self.uniformity(role).divergent)
                yield map_blocks(
                    map_parts(stmt, own.fold), partial(self.block, role=role, own=own, is_divergent=diverges)
                )
                if join and isinstance(stmt, s.Wait) and stmt.queue != "stores":
                    yield replace(join, location=stmt.location)

    def counts_once(self, stmt: s.Stmt, role: Warps) -> bool:
        has_effect = isinstance(stmt, s.Print) or (isinstance(stmt, s.Store) and not stmt.buffer.is_private)
        return has_effect and not self.uniformity(role).varies(stmt)


def renumbered(body: s.Block, old: Var, new: Var, warps: Sequence[int | None]) -> s.Block:
    """In terms of a new number for the thread, whose n-th warp is the old `warps[n]`. Roles inside are left alone."""
    offset = stepwise(new, {n: warp - n for n, warp in enumerate(warps) if warp is not None})

    def moved(stmt: s.Stmt) -> s.Stmt:
        if isinstance(stmt, s.Shuffle):
            return replace(stmt, source=simplify(build.sub(stmt.source, offset), Facts()))
        return stmt if isinstance(stmt, Role) else map_blocks(stmt, lambda inner: map(moved, inner))

    return s.Block(map(moved, substitute(body, {old: build.add(new, offset)})))
