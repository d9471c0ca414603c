"""Which buffers hold something that may still be read."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterator, Mapping
from functools import cache, partial

from tilewright.analysis.coverage import Sweep, covers, sure_writes
from tilewright.ir import build
from tilewright.ir.effects import buffers_read, buffers_written, jumps, regions_read
from tilewright.ir.expressions import Apply, Buffer, Const, Expr
from tilewright.ir.operators import Op
from tilewright.ir.statements import Block, Break, Continue, Declaration, For, Group, If, Parallel, Stmt, While
from tilewright.ir.traversal import blocks, bound_variables

Live = frozenset[Buffer]
Case = Mapping[Expr, Expr]
"""Some conditions, each with the constant that it is taken to be."""

_NOTHING: Live = frozenset()
_MAX_CONDITIONS = 4


class Liveness:
    """Which of the `tracked` buffers are live. `before` is for the block's start, and `after` for the end of each
    statement.
    """

    def __init__(self, block: Block, tracked: Container[Buffer]) -> None:
        self.after: dict[Stmt, Live] = {}
        self._exposed: dict[Stmt, Live] = {}
        self._tracked = tracked
        self._replaced, self._read = cache(partial(_replaced, tracked=tracked)), cache(partial(_read, tracked=tracked))
        self.before = self._block(block, _NOTHING, _NOTHING, None)

    def exposed(self, loop: For | While | Parallel) -> Live:
        """The tiles in which an iteration may read what it has not written.

        A write and a read under separate tests of one condition go together, so each outcome is looked at alone.
        """
        if loop not in self._exposed:
            conditions = list(dict.fromkeys(_guards(loop.body, self._tracked)))[:_MAX_CONDITIONS]
            outcomes = itertools.product((build.TRUE, build.FALSE), repeat=len(conditions))
            cases = (dict(zip(conditions, outcome, strict=True)) for outcome in outcomes)
            self._exposed[loop] = _NOTHING.union(*(self._block(loop.body, _NOTHING, _NOTHING, c) for c in cases))
        return self._exposed[loop]

    def _block(self, block: Block, live: Live, at_jump: Live, case: Case | None) -> Live:
        """What is live at the start. Without a case, this also fills in `after`."""
        for stmt, replaced in zip(reversed(block), self._replaced(block), strict=True):
            if case is None:
                self.after[stmt] = live
            match stmt:
                case If() | Group():
                    live = _NOTHING.union(*(self._block(side, live, at_jump, case) for side in _sides(stmt, case)))
                case For() | While() | Parallel():
                    if case is None:
                        around = live | self.exposed(stmt) | self._read(stmt)
                        self._block(stmt.body, around, around, None)
                    live = (live - replaced) | self.exposed(stmt)
                case Break() | Continue():
                    live = at_jump
                case _:
                    live -= replaced
            live |= self._read(stmt)
        return live


def _read(stmt: Stmt, tracked: Container[Buffer]) -> Live:
    return frozenset(region.buffer.memory for region in regions_read(stmt) if region.buffer.memory in tracked)


def _replaced(block: Block, tracked: Container[Buffer]) -> list[Live]:
    """For each statement, last first: the tiles that it overwrites, with those after it, before any is read."""
    found: list[Live] = []
    written: dict[Buffer, list[Sweep]] = {}
    inner = bound_variables(block)
    for stmt in reversed(block):
        sweeps = [sweep for sweep in sure_writes([stmt]) if sweep.region.buffer in tracked]
        read = buffers_read([stmt]) if written or sweeps else set()
        if written and any(jumps([stmt])):
            written = {}
        for sweep in sweeps:
            written.setdefault(sweep.region.buffer, []).insert(0, sweep)
        whole = (tile for tile in {sweep.region.buffer for sweep in sweeps} if covers(written[tile], tile, inner))
        found.append(frozenset([stmt.buffer] if isinstance(stmt, Declaration) else whole))
        for tile in read:  # `_block` adds the statement's own reads afterwards.
            written.pop(tile, None)
    return found


def _sides(stmt: If | Group, case: Case | None) -> list[Block]:
    if case and isinstance(stmt, If) and isinstance(decided := build.substitute(stmt.condition, case), Const):
        return [stmt.then if decided.value else stmt.otherwise]
    return list(blocks(stmt))


def _guards(block: Block, tracked: Container[Buffer]) -> Iterator[Expr]:
    """The conditions under which those buffers are written, where they hold for the whole of an iteration."""
    for stmt in block:
        if isinstance(stmt, If) and any(buffer in tracked for buffer in buffers_written([stmt])):
            yield from (term for term in _terms(stmt.condition) if not term.loads)
            for side in blocks(stmt):
                yield from _guards(side, tracked)


def _terms(condition: Expr) -> list[Expr]:
    if isinstance(condition, Apply) and condition.op in (Op.NOT, Op.AND, Op.OR):
        return [term for operand in condition.args for term in _terms(operand)]
    return [condition]
