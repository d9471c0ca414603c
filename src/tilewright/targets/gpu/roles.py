"""Gives each role its own warps of the hardware and its own numbers for them, and runs a pass role by role.

A pass sees one entry into a role as if it were a whole launch of that role's threads, with the roles inside it hidden.
A role's fragments last from one entry to the next, so the passes that lay them out see all of its entries together.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial, update_wrapper
from itertools import groupby
from typing import TYPE_CHECKING

from tilewright.analysis.facts import Facts, map_blocks_with_facts
from tilewright.analysis.roles import ThreadSet, Warps, is_explicit, walk_with_roles
from tilewright.analysis.uniformity import Uniformity
from tilewright.errors import CompileError
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.concurrency import BulkLoad, MBarrierOp, Role, Roles
from tilewright.ir.effects import regions_touched
from tilewright.ir.expressions import Buffer, Var
from tilewright.ir.traversal import (
    blocks,
    bound_variables,
    map_blocks,
    map_parts,
    replaced,
    rewrite_statements,
    substitute,
    used_variables,
    walk,
)
from tilewright.passes.counter_barriers import yielding_in_spins
from tilewright.passes.legalize.asynchrony import with_shared_declarations
from tilewright.passes.separate_roles import renumbered, warp_classes
from tilewright.targets.gpu.expand import fault_unless
from tilewright.targets.gpu.nodes import HiddenRoles

if TYPE_CHECKING:
    from tilewright.targets.gpu.context import Architecture, Context, LaunchPass

Slots = list[int | None]
"""For each 32 lanes of the hardware's block, the program's warp that they run, or None if they are spare."""


def place_roles(launch: s.Launch, architecture: Architecture) -> s.Launch:
    """Afterwards the body is the block's declarations, and then a role of all its warps that holds the rest."""
    slots, everyone = _slots(launch, architecture.lanes // s.WARP), ThreadSet.of(launch).warps
    if len(slots) * s.WARP > architecture.max_threads:
        limit = f"a block on {architecture.name} has at most {architecture.max_threads}"
        raise CompileError(
            f"these roles take {len(slots) * s.WARP} threads, and {limit}",
            f"Each role takes whole warps of {architecture.lanes} lanes. Use fewer threads, or fewer roles.",
            launch.location,
        )
    opening, body = with_shared_declarations(launch.body)
    root = Role(everyone, rewrite_statements(yielding_in_spins(body), _without_exit_on_fault), location=launch.location)
    entries = Counter(stmt.warps for stmt in walk([root]) if isinstance(stmt, Role))
    in_loops = set(walk(stmt for stmt in walk([root]) if isinstance(stmt, s.For | s.While)))

    @cache
    def settings(warps: Warps) -> tuple[Warps, Var, frozenset[Var | Buffer]]:
        size = architecture.lanes // s.WARP
        waves = {n // size for n, warp in enumerate(slots) if warp in warps}
        own = tuple(n for n in range(len(slots)) if n // size in waves)
        return own, Var("thread", limits=(0, len(own) * s.WARP - 1)), frozenset(Uniformity.of(launch, warps).varying)

    def place(stmt: s.Stmt) -> s.Stmt:
        placed = map_blocks(stmt, lambda inner: map(place, inner))
        if not isinstance(placed, Role):
            return placed
        own, thread, varying = settings(placed.warps)
        held = [slots[n] for n in own]
        live = (0 if warp is None else min(s.WARP, launch.threads - warp * s.WARP) for warp in held)
        spare = tuple(range(n * s.WARP + count, (n + 1) * s.WARP) for n, count in enumerate(live) if count < s.WARP)
        body, is_reentered = (
            renumbered(placed.body, launch.thread, thread, held),
            entries[placed.warps] > 1 or stmt in in_loops,
        )
        return Role(own, body, thread, spare, varying, is_reentered, location=stmt.location)

    thread = replace(launch.thread, limits=(0, len(slots) * s.WARP - 1))
    return replace(launch, thread=thread, body=s.Block([*opening, Roles(s.Block([place(root)]))]))


def _slots(launch: s.Launch, warps_in_wave: int) -> Slots:
    """Warps that take different paths cannot share a wavefront, in which one's spin would starve the other."""
    classes = {warp: members for members in warp_classes(launch) for warp in members}
    slots: Slots = []
    for _, run in groupby(sorted(classes), classes.__getitem__):
        slots += run
        slots += [None] * (-len(slots) % warps_in_wave)
    return slots


def _without_exit_on_fault(stmt: s.Stmt) -> list[s.Stmt]:
    """A role that ended at a failed assertion would leave the others waiting for ever."""
    return [fault_unless(stmt)] if isinstance(stmt, s.Assert) else [stmt]


def in_each_entry(rewrite: LaunchPass) -> LaunchPass:
    def run(body: s.Block, context: Context) -> s.Block:
        if not (entries := dict(_outermost(body, context.facts))):
            return rewrite(body, context)
        done: dict[s.Stmt, s.Stmt] = {
            role: replace(role, body=run(role.body, context.in_role(role, role.body, facts)))
            for role, facts in entries.items()
        }
        return _with_roles_hidden(rewrite, s.Block(replaced(stmt, done) for stmt in body), context)

    return update_wrapper(run, getattr(rewrite, "func", rewrite))


def _outermost(block: s.Block, facts: Facts) -> Iterator[tuple[Role, Facts]]:
    for stmt in block:
        if isinstance(stmt, Role):
            yield stmt, facts
        else:
            for inner in blocks(stmt):
                yield from _outermost(inner, facts.inside(stmt, inner))


@dataclass(frozen=True, eq=False)
class Entry(s.Group):
    """One of the entries into a role. They may run in any order, and any number of times."""


def in_each_role(rewrite: LaunchPass) -> LaunchPass:
    def in_role(body: s.Block, thread: Var | None, context: Context) -> s.Block:
        entries = [stmt for stmt in walk(body) if isinstance(stmt, Role) and stmt.thread is thread]
        own = [
            stmt for role in entries for stmt, warps in walk_with_roles(role.body, role.warps) if warps == role.warps
        ]
        fragments = {r.buffer.memory for stmt in own for r in regions_touched(stmt) if r.buffer.space == "fragment"}
        declarations = [stmt for stmt in body if isinstance(stmt, s.Alloc) and stmt.buffer in fragments]
        view = s.Block([*declarations, *(Entry(role.body) for role in entries)])
        view = _with_roles_hidden(rewrite, view, context.in_role(entries[0], view, context.all_loops))
        bodies = [stmt.body for stmt in view if isinstance(stmt, Entry)]
        done: dict[s.Stmt, s.Stmt] = {role: replace(role, body=new) for role, new in zip(entries, bodies, strict=True)}
        rest = (replaced(stmt, done) for stmt in body if stmt not in declarations)
        return s.Block([*(stmt for stmt in view if not isinstance(stmt, Entry)), *rest])

    def run(body: s.Block, context: Context) -> s.Block:
        if not (threads := dict.fromkeys(stmt.thread for stmt in walk(body) if isinstance(stmt, Role))):
            return rewrite(body, context)
        for thread in threads:
            body = in_role(body, thread, context)
        return body

    return update_wrapper(run, rewrite)


def _with_roles_hidden(rewrite: LaunchPass, body: s.Block, context: Context) -> s.Block:
    hidden: list[tuple[Roles, tuple[Var, ...]]] = []

    def hide(stmt: s.Stmt) -> s.Stmt:
        if not isinstance(stmt, Roles):
            return map_blocks(stmt, lambda inner: map(hide, inner))
        hidden.append((stmt, tuple(used_variables([stmt]) - bound_variables([stmt]))))
        return HiddenRoles(len(hidden) - 1, hidden[-1][1], location=stmt.location)

    def restore(stmt: s.Stmt) -> Iterable[s.Stmt]:
        if not isinstance(stmt, HiddenRoles):
            return [stmt]
        roles, inputs = hidden[stmt.number]
        return [roles] if stmt.inputs == inputs else substitute([roles], dict(zip(inputs, stmt.inputs, strict=True)))

    visible = s.Block(map(hide, body))
    return rewrite_statements(rewrite(visible, context.with_body(visible)), restore)


def clamp_slots(body: s.Block, context: Context) -> s.Block:
    """Keep the number of a ring's slot in range, so that the instructions that check nothing can take it."""

    def visit(block: s.Block, facts: Facts, is_bulk: bool = False) -> Iterator[s.Stmt]:
        def clamped(region: s.Region) -> s.Region:
            origin = (
                at if axis in region.axes or facts.proves_in_range(at, size) else build.clamp(at, 0, build.sub(size, 1))
                for axis, (at, size) in enumerate(zip(region.origin, region.buffer.shape, strict=True))
            )
            return replace(region, origin=tuple(origin)) if region.buffer.space in ("shared", "mbarrier") else region

        for stmt in block:
            holds_bulk = isinstance(stmt, BulkLoad) or (isinstance(stmt, s.Async) and stmt.queue == "stores")
            stmt = map_blocks_with_facts(stmt, facts, partial(visit, is_bulk=holds_bulk))
            is_unchecked = isinstance(stmt, s.Gemm | MBarrierOp | BulkLoad) or (is_bulk and isinstance(stmt, s.Copy))
            yield map_parts(stmt, region=clamped) if is_unchecked else stmt

    return s.Block(visit(body, context.facts)) if is_explicit(body) else body
