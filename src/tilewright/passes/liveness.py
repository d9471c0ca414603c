"""Which tiles hold something that may still be read."""

from __future__ import annotations

from collections.abc import Iterable

from tilewright.ir.effects import jumps, regions_read
from tilewright.ir.expressions import Buffer
from tilewright.ir.statements import Alloc, Async, Break, Continue, For, If, Parallel, Stmt, Store, TileOp, While
from tilewright.ir.traversal import blocks

Live = frozenset[Buffer]


class Liveness:
    """`after` has the answer at the end of each statement, nested ones included, and `entry` at the start."""

    def __init__(self, block: Iterable[Stmt]) -> None:
        self.after: dict[Stmt, Live] = {}
        self._exposed: dict[Stmt, Live] = {}
        self.entry = self._block(block, frozenset(), frozenset())

    def _block(self, block: Iterable[Stmt], live: Live, at_jump: Live) -> Live:
        for stmt in reversed(list(block)):
            self.after[stmt] = live
            match stmt:
                case If() | Async():
                    live = frozenset().union(*(self._block(side, live, at_jump) for side in blocks(stmt)))
                case For() | While() | Parallel():
                    if stmt not in self._exposed:
                        self._exposed[stmt] = self._block(stmt.body, frozenset(), frozenset())
                    around = live | self._exposed[stmt] | _read(stmt)
                    self._block(stmt.body, around, around)
                    live = (live - _replaced(stmt)) | self._exposed[stmt]
                case Break() | Continue():
                    live = at_jump
                case _:
                    live -= _replaced(stmt)
            live |= _read(stmt)
        return live


def _read(stmt: Stmt) -> Live:
    return frozenset(region.buffer.memory for region in regions_read(stmt))


def _replaced(stmt: Stmt) -> Live:
    """The tiles of which a statement leaves nothing."""
    match stmt:
        case Alloc():
            return frozenset({stmt.buffer})
        case TileOp():
            return frozenset(box.buffer for box in stmt.writes if box.is_whole)
        case Parallel():
            return _swept_whole(stmt, stmt.body)
    return frozenset()


def _swept_whole(loop: Parallel, block: Iterable[Stmt]) -> Live:
    """The tiles with an element for each iteration, which it stores on every path."""
    found: Live = frozenset()
    for stmt in block:
        if isinstance(stmt, Store):
            if len(stmt.indices) == len(loop.vars) and {*zip(stmt.indices, stmt.buffer.shape, strict=True)} == {
                *loop.counters
            }:
                found |= {stmt.buffer}
        elif isinstance(stmt, If):
            found |= _swept_whole(loop, stmt.then) & _swept_whole(loop, stmt.otherwise)
        if any(jumps([stmt])):
            break
    return found
