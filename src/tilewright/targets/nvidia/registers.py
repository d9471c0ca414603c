"""Moves registers between warpgroups by `setmaxnreg`, as their author or warp specialisation asks.

A block starts with the same number in every thread. One that asks for more waits until others have given enough up, so
a plan that does not add up would hang, and is dropped whole.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from tilewright.analysis.outline import without
from tilewright.ir import statements as s
from tilewright.ir.concurrency import Role, SetMaxRegisters
from tilewright.ir.effects import buffers_touched
from tilewright.ir.traversal import walk
from tilewright.targets.gpu.context import Context
from tilewright.targets.gpu.shared_memory import tile_bytes
from tilewright.targets.nvidia.warps import WARPGROUP_THREADS, are_warpgroups

BLOCK_REGISTERS = 1 << 16
OTHER_REGISTERS = 32
"""What ptxas wants besides a wgmma's accumulators: 26, and 4 for a left operand."""
_COUNTS = range(24, 257, 8)
_MOST = 248
_PRODUCERS = {False: (40, 24), True: (88, 56)}
"""What a producer likes to have and what it needs, by whether its threads copy."""


class Budget(NamedTuple):
    """The registers of each thread: at the start, and then in each role."""

    start: int
    producer: int
    consumer: int


def budget(consumers: int, resident_blocks: int, needs: int, has_copiers: bool) -> Budget:
    """For one producer warpgroup and some of consumers, each of whose threads `needs` so many."""
    groups = consumers + 1
    start = min(BLOCK_REGISTERS // (resident_blocks * groups * WARPGROUP_THREADS) // 8 * 8, _MOST)
    spared = (start * groups - min(kept, start) for kept in _PRODUCERS[has_copiers])
    ample, tight = (min(total // consumers // 8 * 8, _MOST) for total in spared)
    consumer = ample if ample >= needs else tight
    return Budget(start, start * groups - consumer * consumers, consumer)


def fragment_registers(block: Iterable[s.Stmt], threads: int) -> int:
    """An estimate of what a thread needs for a block: its fragments, of which a row's has two, and its addresses."""
    fragments = (tile for tile in buffers_touched(block) if tile.space == "fragment")
    return sum(max(2, -(-tile_bytes(tile) // (4 * threads))) for tile in fragments) + OTHER_REGISTERS


def share_registers(body: s.Block, context: Context) -> s.Block:
    hints = [stmt for stmt in walk(body) if isinstance(stmt, SetMaxRegisters)]
    if not hints or not (obstacle := _obstacle(body, context)):
        return body
    context.report.warn(
        hints[0],
        "registers",
        f"every role keeps the same registers: {obstacle}",
        "Set each warpgroup's once, at the top of its role, so that they add up to at most 65,536.",
    )
    return without(body, set(hints))


def registers_at_start(body: s.Block, threads: int) -> int | None:
    """For a body that moves some. It takes no more than its roles add up to, so that another block may fit."""
    hints = {hint: len(role.warps) for hint, role in _hints_at_top(body).items()}
    if not any(isinstance(stmt, SetMaxRegisters) for stmt in walk(body)):
        return None
    limits = [BLOCK_REGISTERS // threads // 8 * 8, _MOST, *(hint.count for hint in hints if hint.grows)]
    if sum(hints.values()) * s.WARP == threads:
        mean = -(-sum(hint.count * warps for hint, warps in hints.items()) * s.WARP // (8 * threads)) * 8
        limits.append(max([mean, *(hint.count for hint in hints if not hint.grows)]))
    return min(limits)


def _hints_at_top(body: s.Block) -> dict[SetMaxRegisters, Role]:
    roles = (stmt for stmt in walk(body) if isinstance(stmt, Role))
    return {stmt: role for role in roles for stmt in role.body if isinstance(stmt, SetMaxRegisters)}


def _obstacle(body: s.Block, context: Context) -> str | None:
    start, size = registers_at_start(body, context.threads) or 0, WARPGROUP_THREADS // s.WARP
    at_top, counts = _hints_at_top(body), dict[int, int]()
    for hint in (stmt for stmt in walk(body) if isinstance(stmt, SetMaxRegisters)):
        role = at_top.get(hint)
        if not role or role.spare_threads or not are_warpgroups(role.warps) or context.threads % WARPGROUP_THREADS:
            return "this is not run by whole warpgroups, with no condition"
        if hint.count not in _COUNTS or (not hint.grows and hint.count > start):
            return f"{hint.count} is not a multiple of 8 that can be reached from {start}"
        if any(counts.setdefault(warp // size, hint.count) != hint.count for warp in role.warps):
            return "a warpgroup has two different counts"
    groups = range(context.threads // WARPGROUP_THREADS)
    if sum(counts.get(group, start) for group in groups) > start * len(groups):
        return f"the roles ask for more than the {start} that each thread starts with"
    return None
