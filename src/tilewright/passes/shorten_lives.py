"""Allocates a shared tile anew for each stretch in which it is live, so that between them it can lend its memory.

    alloc tile                                for step in range(n):
    for step in range(n):                         alloc tile
        copy(x, tile); gemm(tile, b, acc)  →      copy(x, tile); gemm(tile, b, acc)
    copy(acc, tile); copy(tile, y)            alloc other; copy(acc, other); copy(other, y)

Legal wherever nothing reads what the tile held before.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from tilewright.analysis.liveness import Liveness
from tilewright.ir import statements as s
from tilewright.ir.effects import buffers_touched, regions_read
from tilewright.ir.expressions import Buffer
from tilewright.ir.traversal import allocated, map_blocks, substitute


def shorten_lives(launch: s.Launch) -> s.Launch:
    tiles = [tile for tile in allocated(launch.body) if tile.space == "shared" and not tile.strides]
    liveness = Liveness(launch.body, set(tiles))

    def can_enter(stmt: s.Stmt, tile: Buffer) -> bool:
        """For a statement before and after which the tile is dead."""
        if any(region.buffer is tile for region in regions_read(stmt)):
            return False
        return isinstance(stmt, s.If) or (isinstance(stmt, s.For | s.While) and tile not in liveness.exposed(stmt))

    def visit(block: s.Block, entering: list[Buffer]) -> Iterator[s.Stmt]:
        declarations = {stmt: stmt.buffer for stmt in block if isinstance(stmt, s.Alloc) and stmt.buffer in tiles}
        own, successors = [*entering, *declarations.values()], dict[Buffer, Buffer]()
        for stmt in (stmt for stmt in block if stmt not in declarations):
            used = buffers_touched([stmt])
            born = [tile for tile in own if tile in used and tile not in successors]
            inner = [tile for tile in born if tile not in liveness.after[stmt] and can_enter(stmt, tile)]
            for tile in (tile for tile in born if tile not in inner):
                successors[tile] = replace(tile)
                yield s.Alloc(successors[tile], location=stmt.location)
            shortened = stmt if isinstance(stmt, s.Parallel) else map_blocks(stmt, partial(visit, entering=inner))
            yield from substitute([shortened], {}, successors)
            successors = {tile: new for tile, new in successors.items() if tile in liveness.after[stmt]}

    return replace(launch, body=s.Block(visit(launch.body, [])))
