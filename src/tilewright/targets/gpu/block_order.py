"""Chooses the order in which a GPU starts the blocks of a launch that multiplies. Any is legal for independent ones."""

from __future__ import annotations

from dataclasses import replace

from tilewright.analysis.facts import Facts
from tilewright.analysis.simplify import simplify_block
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.affine import Affine
from tilewright.ir.dtypes import INDEX
from tilewright.ir.effects import regions_read
from tilewright.ir.expressions import Apply, Cast, Expr, Var, static_value
from tilewright.ir.operators import Op
from tilewright.ir.report import Report
from tilewright.ir.statements import Launch
from tilewright.ir.traversal import substitute, walk

_STRIP = 8


def order_blocks(launch: Launch, report: Report) -> Launch:
    if launch.progress != "independent" or not any(isinstance(stmt, s.Gemm) for stmt in walk(launch.body)):
        return launch
    return _longest_first(launch, report) or _in_strips(launch, report)


def _longest_first(launch: Launch, report: Report) -> Launch | None:
    """Where a loop's length moves with one axis of the grid, as under a causal mask, short blocks fill the end.

    A few blocks of the next axis go side by side: more would not share the L2 cache, and fewer leave long ones late.
    """
    loops = [x for x in walk(launch.body) if isinstance(x, s.For) and any(isinstance(y, s.Gemm) for y in walk(x.body))]
    trends = {(axis, _trend(loop.extent, var)) for loop in loops for axis, var in enumerate(launch.vars)}
    match [(axis, trend) for axis, trend in trends if trend != 0]:
        case [(axis, int() as trend)]:
            var, extent = launch.counters[axis]
        case _:
            return None
    report.note(launch, "order", "the longest blocks start first")
    if trend > 0:
        backwards = substitute(launch.body, {var: build.sub(extent, build.add(var, 1))})
        launch = replace(launch, body=simplify_block(backwards, Facts().counting(launch.counters)))
    beside = next((n for n, size in enumerate(launch.extents) if n != axis and size is not build.ONE), None)
    return launch if beside is None else replace(launch, order=s.BlockOrder(beside, axis, build.index(_STRIP)))


def _trend(expr: Expr, var: Var) -> int | None:
    """1 if it grows with a variable, -1 if it shrinks, and 0 if it does not use it. Factors count as positive."""
    if var not in expr.variables or expr is var:
        return int(expr is var)
    parts: list[tuple[Expr, int]] = []
    match expr:
        case _ if expr.dtype is INDEX and expr not in Affine.of(expr).terms:
            parts = [(atom, 1 if factor > 0 else -1) for atom, factor in Affine.of(expr).terms.items()]
        case Apply(op=Op.MIN | Op.MAX | Op.MUL | Op.ADD) | Cast():
            parts = [(operand, 1) for operand in expr.operands]
        case Apply(op=Op.FLOORDIV, args=(dividend, divisor)) if var not in divisor.variables:
            parts = [(dividend, 1)]
    trends = {trend and trend * sign for part, sign in parts if (trend := _trend(part, var)) != 0}
    return trends.pop() if len(trends) == 1 else None


def _in_strips(launch: Launch, report: Report) -> Launch:
    """Where one tensor is read by the grid's first axis alone and another by its second, a strip shares both in L2."""
    reads = (region for stmt in walk(launch.body) for region in regions_read(stmt) if region.buffer.space == "global")
    users = {tuple(any(var in index.variables for index in read.origin) for var in launch.vars[:2]) for read in reads}
    if not {(True, False), (False, True)} <= users or (static_value(launch.extents[0]) or _STRIP + 1) <= _STRIP:
        return launch
    report.note(launch, "order", f"blocks run in strips {_STRIP} wide, for the sake of the L2 cache")
    return replace(launch, order=s.BlockOrder(0, 1, build.index(_STRIP)))
