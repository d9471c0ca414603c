"""Lets a GEMM put its result straight into the tensor that it is copied to, so that the stores overlap its arithmetic.

    gemm(a, b, acc, clear=True)             if y[m, n] is in range: gemm(a, b, y[m, n], clear=True)
    copy(acc, y[m, n])              →       else: gemm(a, b, acc, clear=True); copy(acc, y[m, n])

Legal where nothing else touches the accumulator, the operands lie outside the tensor, and the GEMM stores each element
once: two blocks may write the same result, but not share a partial sum. A copy that streams stays.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from tilewright.analysis.dependences import Dependences
from tilewright.analysis.facts import Facts, rewrite_blocks
from tilewright.analysis.simplify import simplify
from tilewright.ir import build
from tilewright.ir.effects import regions_touched
from tilewright.ir.report import Report
from tilewright.ir.statements import Block, Copy, Function, Gemm, If, Stmt
from tilewright.ir.traversal import walk
from tilewright.targets.cpu.gemm import sweeps
from tilewright.targets.cpu.isa import InstructionSet
from tilewright.targets.cpu.layout import contiguous_axis
from tilewright.targets.cpu.memory import wants_streaming


def write_in_place(function: Function, report: Report, isa: InstructionSet) -> Function:
    dependences = Dependences.of(function)
    touches = Counter(
        tile for stmt in walk(function.body) for tile in {box.buffer.memory for box in regions_touched(stmt)}
    )

    def is_only_stored(gemm: Gemm, copy: Copy) -> bool:
        acc, target = gemm.c.buffer, copy.target.buffer
        is_alike = target.space == "global" and target.dtype is acc.dtype and contiguous_axis(copy.target) == 1
        is_apart = not any(dependences.may_alias(side.buffer, target) for side in (gemm.a, gemm.b))
        is_brief = gemm.clear is build.TRUE and acc.is_tile and touches[acc.memory] == 2
        return copy.source == gemm.c and is_alike and is_apart and is_brief and not sweeps(gemm)

    def rule(block: Block, facts: Facts) -> list[Stmt]:
        result: list[Stmt] = []
        for stmt in block:
            if (
                result
                and isinstance(gemm := result[-1], Gemm)
                and isinstance(stmt, Copy)
                and is_only_stored(gemm, stmt)
            ):
                is_plain = build.all_of([stmt.target.in_range(), build.negate(wants_streaming(stmt.target, isa))])
                report.note(stmt, "in place", f"the GEMM writes whole tiles of {stmt.target.buffer.name} itself")
                direct = replace(gemm, c=replace(stmt.target, cache=None))
                stmt = If(
                    simplify(is_plain, facts), Block([direct]), Block([result.pop(), stmt]), location=gemm.location
                )
            result.append(stmt)
        return result

    return replace(function, body=rewrite_blocks(function.body, Facts(), rule))
