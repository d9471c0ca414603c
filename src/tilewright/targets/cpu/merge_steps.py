"""Merges the steps of an accumulation into longer GEMMs, so that the accumulator is visited less often.

    for k in range(32):                              for k in range(4):
        gemm(a[:, k * 32 :+ 32],             →           gemm(a[:, k * 256 :+ 256],
             b[k * 32 :+ 32, :], acc)                         b[k * 256 :+ 256, :], acc)

Legal for a GEMM whose operands advance by their own K and are not written in the loop, and whose accumulator
stays put, is touched only by such GEMMs, and is not rounded between steps. The rest of the body is then independent
of it, and keeps the original loop.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilewright.analysis.dependences import Dependences, synchronizes
from tilewright.analysis.facts import Facts, rewrite_blocks
from tilewright.analysis.simplify import simplify
from tilewright.ir import build
from tilewright.ir.affine import Affine
from tilewright.ir.effects import buffers_touched, buffers_written, may_leave
from tilewright.ir.expressions import Const, Expr, Var, static_value
from tilewright.ir.report import Report
from tilewright.ir.statements import Block, For, Function, Gemm, Region, Stmt
from tilewright.ir.traversal import allocated, bound_variables, substitute, used_variables


def merge_steps(function: Function, report: Report, k_size: int) -> Function:
    """`k_size` is the inner size to aim for."""
    dependences = Dependences.of(function)

    def merge_loops(block: Block, facts: Facts) -> Iterator[Stmt]:
        for stmt in block:
            gemms = _mergeable(stmt, dependences, facts) if isinstance(stmt, For) else []
            steps = _steps_to_merge(stmt, gemms, k_size) if isinstance(stmt, For) and gemms else 1
            if isinstance(stmt, For) and steps > 1:
                report.note(stmt, "merged", f"{steps} steps at a time make one GEMM")
                yield replace(stmt, body=Block(other for other in stmt.body if other not in gemms))
                yield from _merged(stmt, gemms, steps, facts)
            else:
                yield stmt

    return replace(function, body=rewrite_blocks(function.body, Facts(), merge_loops))


def _mergeable(loop: For, dependences: Dependences, facts: Facts) -> list[Gemm]:
    gemms = [stmt for stmt in loop.body if isinstance(stmt, Gemm)]
    if not gemms or may_leave(loop.body) or synchronizes(loop.body):
        return []
    inner, local = bound_variables(loop.body), set(allocated(loop.body))
    written = set(map(dependences.alias_class, buffers_written(loop.body)))
    gemms = [
        gemm
        for gemm in gemms
        if _advances(gemm, loop.var)
        and _clears_first_or_never(gemm, loop, facts)
        and gemm.c.buffer.dtype.working is gemm.c.buffer.dtype
        and not gemm.c.buffer.strides  # Under another name, it would not be seen to be entangled.
        and not used_variables([gemm]) & inner
        and not any(region.buffer.memory in local for region in (gemm.a, gemm.b, gemm.c))
        and not any(dependences.alias_class(region.buffer) in written for region in (gemm.a, gemm.b))
    ]
    others = [stmt for stmt in loop.body if stmt not in gemms]
    entangled = buffers_touched(others)
    first = {gemm.c.buffer: gemm for gemm in reversed(gemms)}
    for gemm in gemms:
        # A merged clear would wipe out several steps of an earlier GEMM, not one.
        if gemm.clear is not build.FALSE and gemm is not first[gemm.c.buffer]:
            entangled.add(gemm.c.buffer)
    return [gemm for gemm in gemms if gemm.c.buffer not in entangled]


def _advances(gemm: Gemm, var: Var) -> bool:
    def moves(region: Region, axis: int | None) -> bool:
        steps = (Affine.of(start).step(var) for start in region.origin)
        return all(step == (k_size if position == axis else 0) for position, step in enumerate(steps))

    k_size = static_value(gemm.a.shape[1])
    return bool(k_size) and moves(gemm.a, gemm.a.axes[1]) and moves(gemm.b, gemm.b.axes[0]) and moves(gemm.c, None)


def _clears_first_or_never(gemm: Gemm, loop: For, facts: Facts) -> bool:
    later = facts.counting(loop.counters).assuming(build.less(0, loop.var))
    return simplify(gemm.clear, later) is build.FALSE


def _steps_to_merge(loop: For, gemms: list[Gemm], k_size: int) -> int:
    most = max(1, k_size // max(static_value(gemm.a.shape[1]) or 1 for gemm in gemms))
    if not isinstance(loop.extent, Const):
        return most
    count: int = loop.extent.value
    groups = max(1, (count + most - 1 - most // 4) // most)  # A little longer beats a short extra group.
    return -(-count // groups)


def _merged(loop: For, gemms: list[Gemm], steps: int, facts: Facts) -> Block:
    group = Var(loop.var.name)
    groups, first = simplify(build.ceildiv(loop.extent, steps), facts), build.mul(group, steps)
    count = simplify(build.minimum(steps, build.sub(loop.extent, first)), facts.counting([(group, groups)]))

    def lengthened(gemm: Gemm) -> Gemm:
        k_size: Expr = build.mul(count, gemm.a.shape[1])
        a, b = replace(gemm.a, shape=(gemm.a.shape[0], k_size)), replace(gemm.b, shape=(k_size, gemm.b.shape[1]))
        return replace(gemm, a=a, b=b, max_depth=gemm.max_depth * steps)

    body = Block(map(lengthened, gemms))
    if groups is build.ONE:  # Without its loop, the GEMM may merge again in the loop around it.
        return substitute(body, {loop.var: build.ZERO, group: build.ZERO})
    return Block([replace(loop, var=group, extent=groups, body=substitute(body, {loop.var: first}))])
