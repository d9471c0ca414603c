"""The order in which a serial copy within one buffer reads each element before it overwrites it, as `memmove` does."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from tilewright.errors import CompileError
from tilewright.ir import build
from tilewright.ir.expressions import Expr
from tilewright.ir.statements import Region
from tilewright.location import Location


def in_safe_order(
    source: Region,
    target: Region,
    source_steps: Mapping[int, int],
    target_steps: Mapping[int, int],
    location: Location | None = None,
) -> Callable[[Sequence[Expr]], list[Expr]]:
    """From the counters of a serial nest to the position to copy: each axis runs against the data's movement."""
    if (source.buffer, source.axes, source_steps) != (target.buffer, target.axes, target_steps):
        raise CompileError(
            f"this copy of run-time length may overwrite the part of {source.buffer.memory.name} that it reads",
            "Copy through a tile, or give both slices the same axes and steps.",
            location,
        )

    def along(axis: int, extent: Expr, count: Expr) -> Expr:
        distance = build.mul(build.sub(target.origin[axis], source.origin[axis]), source_steps.get(axis, 1))
        return build.select(build.less(0, distance), build.sub(build.sub(extent, 1), count), count)

    return lambda counts: list(map(along, source.axes, source.shape, counts))
