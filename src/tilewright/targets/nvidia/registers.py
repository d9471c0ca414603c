"""Moves registers between warpgroups, as the author asks, where `setmaxnreg` can.

A block starts with the same number in every thread. One that asks for more waits until others have given enough up, so
a plan that does not add up would hang, and is dropped whole.
"""

from __future__ import annotations

from tilewright.analysis.outline import without
from tilewright.ir import statements as s
from tilewright.ir.concurrency import Role, SetMaxRegisters
from tilewright.ir.traversal import walk
from tilewright.targets.gpu.context import Context
from tilewright.targets.nvidia.wgmma import BLOCK_REGISTERS, WARPGROUP_THREADS, are_warpgroups

_COUNTS = range(24, 257, 8)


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
    """For a body that moves some."""
    hints = [stmt for stmt in walk(body) if isinstance(stmt, SetMaxRegisters)]
    return min([BLOCK_REGISTERS // threads // 8 * 8, 248, *(x.count for x in hints if x.grows)]) if hints else None


def _obstacle(body: s.Block, context: Context) -> str | None:
    start, size = registers_at_start(body, context.threads) or 0, WARPGROUP_THREADS // s.WARP
    at_top = {stmt: role for role in walk(body) if isinstance(role, Role) for stmt in role.body}
    counts: dict[int, int] = {}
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
