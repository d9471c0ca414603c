"""Starts at zero each of a block's tiles that may be read before it is written.

    alloc acc                       alloc acc
    gemm(a, b, acc)        →        fill(acc, 0)
                                    gemm(a, b, acc)

Such a tile's contents are undefined, so this is always legal. Kernels that work on a GPU may multiply rows that they
never wrote by a mask of zero, and the CPU's scratch holds leftovers of other types, many of which read as NaN.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilewright.analysis.liveness import Liveness
from tilewright.analysis.roles import as_sequential, has_roles
from tilewright.ir import build
from tilewright.ir.statements import Alloc, Block, Fill, Function, Launch, Region, Stmt
from tilewright.ir.traversal import rewrite_launches, walk


def zero_tiles(function: Function) -> Function:
    def rewrite(launch: Launch) -> Launch:
        # Only its own role can fill a fragment.
        spaces = ("shared",) if has_roles(launch.body) else ("shared", "fragment")
        tiles = {stmt.buffer for stmt in launch.body if isinstance(stmt, Alloc) and stmt.buffer.space in spaces}
        alone = as_sequential(replace(function, body=Block([launch])))
        live_after = Liveness(next(x for x in walk(alone.body) if isinstance(x, Launch)).body, tiles).after

        def started(stmt: Stmt) -> Iterator[Stmt]:
            yield stmt
            if isinstance(stmt, Alloc) and stmt.buffer in live_after[stmt]:
                yield Fill(Region.whole(stmt.buffer), build.const(0, stmt.buffer.dtype), location=stmt.location)

        return replace(launch, body=Block(new for stmt in launch.body for new in started(stmt)))

    return rewrite_launches(function, rewrite)
