"""Gives each fragment to one role.

    clear(acc)                              roles: warps 4, 5, 6, 7: clear(acc)
    roles:                       →          roles:
        warps 4, 5, 6, 7: gemm(a, b, acc)       warps 4, 5, 6, 7: gemm(a, b, acc)

The owner is the role that multiplies into it, or else the innermost that writes it. An operation on it by a role around
the owner is done by the owner alone. If others still touch it, `order_roles` makes it a shared tile.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from tilewright.analysis.roles import ThreadSet, Warps, describe_warps, has_roles, is_collective, walk_with_roles
from tilewright.errors import CompileError
from tilewright.ir import statements as s
from tilewright.ir.concurrency import Role, Roles
from tilewright.ir.effects import buffers_touched, regions_touched
from tilewright.ir.expressions import Buffer
from tilewright.ir.traversal import replaced


def assign_fragments(launch: s.Launch) -> s.Launch:
    everyone, body = ThreadSet.of(launch).warps, launch.body
    while has_roles(body) and (moves := _moves(body, everyone)):
        body = s.Block(replaced(stmt, moves) for stmt in body)
    return replace(launch, body=body)


def _moves(body: s.Block, everyone: Warps) -> dict[s.Stmt, s.Stmt]:
    owners = {fragment: _owner(fragment, uses) for fragment, uses in fragment_uses(body, everyone).items()}
    moves: dict[s.Stmt, s.Stmt] = {}
    for stmt, warps in walk_with_roles(body, everyone):
        if is_collective(stmt):
            touched = sorted(buffers_touched([stmt]), key=lambda buffer: buffer.name)
            inner = [owners[tile] for tile in touched if tile in owners and set(owners[tile]) < set(warps)]
            if inner:
                role = Role(min(inner, key=len), s.Block([stmt]), location=stmt.location)
                moves[stmt] = Roles(s.Block([role]), location=stmt.location)
    return moves


def fragment_uses(body: s.Block, everyone: Warps) -> dict[Buffer, dict[s.Stmt, Warps]]:
    """The statements that touch each fragment, with their roles."""
    uses: dict[Buffer, dict[s.Stmt, Warps]] = defaultdict(dict)
    for stmt, warps in walk_with_roles(body, everyone):
        for region in regions_touched(stmt):
            if region.buffer.space == "fragment":
                uses[region.buffer.memory][stmt] = warps
    return uses


def _owner(fragment: Buffer, uses: dict[s.Stmt, Warps]) -> Warps:
    writers = {stmt: warps for stmt, warps in uses.items() if any(r.buffer.memory is fragment for r in stmt.writes)}
    multipliers = [warps for stmt, warps in writers.items() if isinstance(stmt, s.Gemm)]
    owner = min(multipliers or writers.values() or uses.values(), key=len)
    for stmt, warps in uses.items():
        if set(warps).isdisjoint(owner):
            raise CompileError(
                f"the fragment {fragment.name} is used by {describe_warps(owner)}, and here by {describe_warps(warps)}",
                "A fragment is in the registers of one role. Allocate one for each, or use T.alloc_shared.",
                stmt.location,
            )
    return owner
