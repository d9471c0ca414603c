"""Gives each iteration of a `T.Parallel` its own copy of an outer `T.alloc_var` that it uses as a temporary."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from tilewright.errors import CompileError
from tilewright.ir import build
from tilewright.ir.effects import buffers_written
from tilewright.ir.expressions import Buffer
from tilewright.ir.statements import Alloc, Block, For, If, Parallel, Stmt, Store, While
from tilewright.ir.traversal import allocated, blocks, loads, rewrite_statements, substitute, walk


def privatize_variables(body: Block) -> Block:
    """Give each iteration its own copy of an outer `T.alloc_var` that a `T.Parallel` uses as a temporary."""
    _check_partial_values(body, frozenset())

    def privatize(stmt: Stmt) -> Iterable[Stmt]:
        if isinstance(stmt, Parallel) and (outer := outer_variables(stmt)):
            copies = {variable: replace(variable) for variable in outer}
            declarations = [
                made
                for copy in copies.values()
                for made in (Alloc(copy), Store(copy, (), build.const(0, copy.dtype), location=stmt.location))
            ]
            stmt = replace(stmt, body=Block([*declarations, *substitute(stmt.body, {}, copies)]))
        return [stmt]

    return rewrite_statements(body, privatize)


def outer_variables(loop: Parallel) -> list[Buffer]:
    inner = set(allocated(loop.body))
    stored = dict.fromkeys(stmt.buffer for stmt in walk(loop.body) if isinstance(stmt, Store))
    return [buffer for buffer in stored if buffer.space == "var" and buffer not in inner]


def _check_partial_values(block: Block, partial: frozenset[Buffer]) -> frozenset[Buffer]:
    """Follow which variables hold whatever one thread's share of some iterations left in them."""
    for stmt in block:
        if isinstance(stmt, For | While | Parallel):
            # A store in the body may not have run yet, and what the body leaves comes round again.
            loops = (inner for inner in walk([stmt]) if isinstance(inner, Parallel))
            partial = partial.union(*map(outer_variables, loops)) & (partial | buffers_written([stmt]))
        for load in loads(stmt):
            if load.buffer in partial:
                raise CompileError(
                    f"`{load.buffer.name}` is updated inside T.Parallel, so here it would hold one thread's part",
                    "To combine iterations, fill a tile and use T.reduce_sum or T.reduce_max, or loop with T.serial.",
                    stmt.location,
                )
        outcomes = [_check_partial_values(inner, partial) for inner in blocks(stmt)]
        if isinstance(stmt, If):
            partial = outcomes[0] | outcomes[1]
        elif isinstance(stmt, Store):
            partial -= {stmt.buffer}
    return partial
