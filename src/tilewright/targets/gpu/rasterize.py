"""Orders a product's blocks in strips, so that those in flight together share both operands in the L2 cache."""

from __future__ import annotations

from dataclasses import replace

from tilewright.ir import build
from tilewright.ir.effects import regions_read
from tilewright.ir.expressions import static_value
from tilewright.ir.statements import BlockOrder, Gemm, Launch
from tilewright.ir.traversal import walk
from tilewright.passes.report import Report

_STRIP = 8


def rasterize(launch: Launch, report: Report) -> Launch:
    """Worth it where one tensor is read by the first axis of the grid alone, and another by the second."""
    if launch.in_order or len(launch.vars) < 2 or not any(isinstance(stmt, Gemm) for stmt in walk(launch.body)):
        return launch
    reads = (region for stmt in walk(launch.body) for region in regions_read(stmt) if region.buffer.space == "global")
    users = {tuple(any(var in index.variables for index in read.origin) for var in launch.vars[:2]) for read in reads}
    if not {(True, False), (False, True)} <= users or (static_value(launch.extents[0]) or _STRIP + 1) <= _STRIP:
        return launch
    report.note(launch, "order", f"blocks run in strips {_STRIP} wide, for the sake of the L2 cache")
    return replace(launch, order=BlockOrder(0, 1, build.index(_STRIP)))
