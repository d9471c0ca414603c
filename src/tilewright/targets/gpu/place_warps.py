"""Gives a block whole warps of the hardware, and each role warps of its own and its own numbers for their threads."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from functools import cache
from itertools import groupby

from tilewright.analysis.roles import ThreadSet, Warps, is_concurrent
from tilewright.analysis.uniformity import Uniformity, uses_threads
from tilewright.errors import CompileError
from tilewright.ir import statements as s
from tilewright.ir.concurrency import Role, Roles
from tilewright.ir.expressions import Buffer, Var
from tilewright.ir.traversal import map_blocks, rewrite_statements, substitute, walk
from tilewright.passes.counter_barriers import yielding_in_spins
from tilewright.passes.legalize.asynchrony import with_shared_declarations
from tilewright.passes.separate_roles import renumbered, warp_classes
from tilewright.targets.gpu.context import Architecture
from tilewright.targets.gpu.expand import fault_unless

Slots = list[int | None]
"""For each 32 lanes of the hardware's block, the program's warp that they run, or None if they are spare."""


def fill_warps(launch: s.Launch, architecture: Architecture) -> s.Launch:
    """Round a block up to whole warps. A program that never looks at its threads cannot tell how many it has."""
    if is_concurrent(launch.body):
        return _place_roles(launch, architecture)
    count, counts_threads = architecture.whole_warps(launch.threads), uses_threads(launch)
    if launch.threads > count and counts_threads:
        raise CompileError(
            f"a block on {architecture.name} has at most {architecture.max_threads} threads, not {launch.threads}",
            "Give each thread several elements.",
            launch.location,
        )
    thread = replace(launch.thread, limits=(0, count - 1))
    spare = (range(launch.threads, count),) if counts_threads and launch.threads < count else ()
    return replace(launch, thread=thread, body=substitute(launch.body, {launch.thread: thread}), spare_threads=spare)


def _place_roles(launch: s.Launch, architecture: Architecture) -> s.Launch:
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
