"""The backward slice of a block: what must run for some of its statements to do as they do."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator

from tilewright.ir import statements as s
from tilewright.ir.effects import jumps, regions_read
from tilewright.ir.expressions import Buffer, Var
from tilewright.ir.traversal import blocks, expressions, map_blocks, walk


def backward_slice(block: s.Block, wanted: Collection[s.Stmt]) -> s.Block:
    """It has the `wanted` statements themselves, their control flow, and all that binds or writes what those read.

    Order is ignored, so it may have more than it needs. Writes to tensors are the caller's concern.
    """
    statements = list(walk(block))
    parents = {inner: stmt for stmt in statements for nested in blocks(stmt) for inner in nested}
    sources: defaultdict[Var | Buffer, list[s.Stmt]] = defaultdict(list)
    for stmt in statements:
        for name in _defined(stmt):
            sources[name].append(stmt)
    needed: set[s.Stmt] = set()
    pending = [*walk(wanted), *(stmt for stmt in statements if isinstance(stmt, s.Exit))]
    while pending:
        if (stmt := pending.pop()) not in needed:
            needed.add(stmt)
            pending += [parents[stmt]] if stmt in parents else []
            pending += jumps(stmt.body) if isinstance(stmt, s.For | s.While) else ()
            pending += (source for name in _used(stmt) for source in sources.pop(name, ()))

    def kept(inner: s.Block) -> Iterator[s.Stmt]:
        return (stmt if stmt in wanted else map_blocks(stmt, kept) for stmt in inner if stmt in needed)

    return s.Block(kept(block))


def _defined(stmt: s.Stmt) -> Iterator[Var | Buffer]:
    yield from [stmt.binds] if stmt.binds else []
    yield from [stmt.buffer] if isinstance(stmt, s.Declaration) else []
    yield from (region.buffer.memory for region in stmt.writes if region.buffer.space != "global")


def _used(stmt: s.Stmt) -> Iterator[Var | Buffer]:
    yield from (var for expr in expressions(stmt) for var in expr.variables)
    yield from (region.buffer.memory for region in regions_read(stmt))
