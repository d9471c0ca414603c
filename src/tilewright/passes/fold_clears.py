"""Lets a GEMM overwrite its accumulator, where that was only just set to zero.

    fill(acc, 0)
    gemm(a, b, acc)      →      gemm(a, b, acc, clear=True)

Legal where both cover the same region, nothing between them touches it, and the GEMM's operands lie elsewhere.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.analysis.facts import Facts, rewrite_blocks
from tilewright.ir import build
from tilewright.ir.effects import buffers_touched, may_leave
from tilewright.ir.expressions import Buffer
from tilewright.ir.statements import Block, Fill, Function, Gemm, Parallel, Region, Stmt
from tilewright.passes.canonicalize import as_copy


def fold_clears(function: Function) -> Function:
    return replace(function, body=rewrite_blocks(function.body, Facts(), lambda block, _: fold_clears_in(block)))


def fold_clears_in(block: Block) -> Block:
    result: list[Stmt] = []
    folded: set[Stmt] = set()
    cleared: dict[Buffer, tuple[Stmt, Region]] = {}
    for stmt in block:
        if isinstance(stmt, Gemm) and (found := cleared.get(stmt.c.buffer)) and found[1] == stmt.c:
            if stmt.c.buffer not in (stmt.a.buffer.memory, stmt.b.buffer.memory):
                folded.add(found[0])
                stmt = replace(stmt, clear=build.TRUE)
        if cleared:
            for tile in list(cleared) if may_leave([stmt]) else buffers_touched([stmt]):
                cleared.pop(tile, None)
        fill = as_copy(stmt) if isinstance(stmt, Parallel) else stmt
        if isinstance(fill, Fill) and not fill.target.buffer.base and fill.value is build.const(0, fill.value.dtype):
            cleared[fill.target.buffer] = stmt, fill.target
        result.append(stmt)
    return Block(stmt for stmt in result if stmt not in folded)
