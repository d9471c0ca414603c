"""Lets a GEMM overwrite its accumulator, where that was only just set to zero.

    fill(acc, 0)
    gemm(a, b, acc)      →      gemm(a, b, acc, clear=True)

Legal where both cover the same region, nothing between them touches it, and the GEMM's operands lie elsewhere.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.analysis.facts import Facts, rewrite_blocks
from tilewright.ir import build
from tilewright.ir.effects import buffers_read, buffers_written, may_leave
from tilewright.ir.expressions import Buffer
from tilewright.ir.statements import Block, Fill, Function, Gemm, Stmt


def fold_clears(function: Function) -> Function:
    return replace(function, body=rewrite_blocks(function.body, Facts(), _fold))


def _fold(block: Block, _: Facts) -> list[Stmt]:
    result: list[Stmt] = []
    folded: set[Stmt] = set()
    cleared: dict[Buffer, Fill] = {}
    for stmt in block:
        if isinstance(stmt, Gemm) and (fill := cleared.get(stmt.c.buffer)) and fill.target == stmt.c:
            if stmt.c.buffer not in (stmt.a.buffer.memory, stmt.b.buffer.memory):
                folded.add(fill)
                stmt = replace(stmt, clear=build.TRUE)
        if cleared:
            for tile in list(cleared) if may_leave([stmt]) else buffers_read([stmt]) | buffers_written([stmt]):
                cleared.pop(tile, None)
        if isinstance(stmt, Fill) and not stmt.target.buffer.base and stmt.value is build.const(0, stmt.value.dtype):
            cleared[stmt.target.buffer] = stmt
        result.append(stmt)
    return [stmt for stmt in result if stmt not in folded]
