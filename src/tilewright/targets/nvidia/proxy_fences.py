"""The copy engine and the matrix units see a thread's writes to shared memory only after a fence."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.ir import statements as s
from tilewright.ir.effects import buffers_written
from tilewright.ir.traversal import map_blocks, walk
from tilewright.targets.gpu.nodes import Landing, Product, Spread
from tilewright.targets.gpu.plan import Plan
from tilewright.targets.gpu.shared_memory import overlap
from tilewright.targets.nvidia.signals import TensorCopy
from tilewright.targets.nvidia.wgmma import reads_in_place


@dataclass(frozen=True, eq=False)
class ProxyFence(s.Stmt):
    pass


def fence_proxies(body: s.Block, plan: Plan) -> s.Block:
    """After a thread's write to memory that the copy engine or a matrix unit uses, and so before the next barrier."""
    watched = [stmt.target.buffer for stmt in walk(body) if isinstance(stmt, TensorCopy)]
    operands = {side.buffer for stmt in walk(body) if isinstance(stmt, Product) for side in reads_in_place(stmt, plan)}

    def visit(block: s.Block) -> Iterator[s.Stmt]:
        for stmt in block:
            if not isinstance(stmt, Spread | s.Store | s.Atomic | s.Scan | Landing):
                yield stmt if isinstance(stmt, s.Async) else map_blocks(stmt, visit)
                continue
            tiles = [tile for tile in buffers_written([stmt]) if tile.space == "shared"]
            is_seen = any(tile in operands or any(overlap(tile, other, plan) for other in watched) for tile in tiles)
            yield from (stmt, *[ProxyFence()] * is_seen)

    return s.Block(visit(body)) if watched or operands else body
