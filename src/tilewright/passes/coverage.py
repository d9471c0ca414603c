"""Whether some statements leave nothing of what a tile held, however they share the work out."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tilewright.ir.effects import jumps
from tilewright.ir.expressions import Apply, Buffer, Cast, Const, Expr, Var, static_shape
from tilewright.ir.operators import Array, convert, evaluate
from tilewright.ir.statements import Break, For, If, Parallel, Region, Stmt, Store, TileOp
from tilewright.ir.traversal import subexpressions

_MAX_ELEMENTS = 1 << 18


class Sweep(NamedTuple):
    """A region that is written for every value of some counters."""

    region: Region
    counters: tuple[tuple[Var, int], ...] = ()


def sure_writes(block: Iterable[Stmt]) -> Iterator[Sweep]:
    """What a block writes in shared tiles on every path."""
    for stmt in block:
        match stmt:
            case Store() | TileOp():
                yield from (Sweep(region) for region in stmt.writes if region.buffer.space == "shared")
            case If():
                yield from set(sure_writes(stmt.then)).intersection(sure_writes(stmt.otherwise))
            case For() | Parallel() if not any(isinstance(jump, Break) for jump in jumps(stmt.body)):
                variables, extents = zip(*stmt.counters, strict=True)
                if (trips := static_shape(extents)) and min(trips) > 0:
                    counters = tuple(zip(variables, trips, strict=True))
                    yield from (Sweep(region, counters + inner) for region, inner in sure_writes(stmt.body))
        if any(jumps([stmt])):
            return


class Coverage:
    """The elements of a tile that some sweeps reach. Unless one is the whole tile, each element is marked."""

    def __init__(self, tile: Buffer) -> None:
        self.is_complete = False
        self._shape = static_shape(tile.shape) or ()
        self._reached: Array | None = None

    def add(self, sweep: Sweep) -> None:
        shape = self._shape
        self.is_complete |= sweep.region.is_whole
        if self.is_complete or not shape or math.prod(shape) > _MAX_ELEMENTS or not (indices := _elements(sweep)):
            return
        if self._reached is None:
            self._reached = np.zeros(shape, bool)
        inside = np.all([(index >= 0) & (index < size) for index, size in zip(indices, shape, strict=True)], axis=0)
        self._reached[tuple(index[inside] for index in indices)] = True
        self.is_complete = bool(self._reached.all())


def _elements(sweep: Sweep) -> list[Array] | None:
    """An array of indices for each axis, where they follow from the counters alone."""
    if (shape := static_shape(sweep.region.shape)) is None:
        return None
    position = [Var("x") for _ in shape]
    indices, trips = sweep.region.indices(position), dict([*sweep.counters, *zip(position, shape, strict=True)])
    parts = subexpressions(indices)
    used = [var for var in trips if var in parts]
    is_plain = all(isinstance(part, Apply | Cast | Const) or part in trips for part in parts)
    if not is_plain or math.prod(trips[var] for var in used) > _MAX_ELEMENTS:
        return None
    values: dict[Expr, Array] = dict(zip(used, np.ix_(*(np.arange(trips[var]) for var in used)), strict=True))
    with np.errstate(all="ignore"):
        for part in sorted(parts, key=lambda part: part.depth):
            if isinstance(part, Apply):
                values[part] = evaluate(part.op, part.args[0].dtype, *(values[arg] for arg in part.args))
            elif isinstance(part, Cast):
                values[part] = convert(values[part.value], part.value.dtype, part.dtype)
            elif isinstance(part, Const):
                values[part] = part.value
    return list(np.broadcast_arrays(*(np.atleast_1d(values[index]) for index in indices)))
