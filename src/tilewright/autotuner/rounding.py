"""How far rounding alone can move a program's results, so that two right candidates are not taken to differ."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from tilewright.autotuner.candidates import Recipe
from tilewright.ir import statements as s
from tilewright.ir.dtypes import FLOAT16, FLOAT32, DType
from tilewright.ir.expressions import Buffer, Cast, Const, Expr, Load, Var, static_value
from tilewright.ir.operators import Array, Op
from tilewright.ir.traversal import blocks, expressions, subexpressions
from tilewright.tuning.comparison import Tolerance

_UNKNOWN_EXTENT = 256
_ARITHMETIC_ULPS, _CONVERSION_ULPS = 256, 2
"""The least that is allowed for a type that is computed in, and for a narrow one that is only rounded to."""
_MOST_RELATIVE, _MOST_ABSOLUTE = 1 / 4, 1 / 16
"""Beyond these a candidate is of no use, even if rounding is the cause."""


class Rounding(NamedTuple):
    """The epsilon of the narrowest type that a program rounds to, and the relative error to expect of its results."""

    epsilon: float
    error: float


def rounding_of(recipe: Recipe) -> Rounding:
    """Errors in a sum of n terms are taken to be independent, and so to grow as the square root of n."""
    found = [Rounding(0, 0)]
    for dtype, terms in _roundings(recipe.func.function.body, {}, {}, {}, recipe.schedule.tf32):
        if dtype.format:
            epsilon = 2.0**-dtype.format.fraction_bits
            least = _ARITHMETIC_ULPS if dtype.working is dtype else _CONVERSION_ULPS
            found.append(Rounding(epsilon, epsilon * max(least, math.sqrt(terms))))
    return Rounding(*map(max, zip(*found, strict=True)))


def allowance(first: Rounding, second: Rounding, values: Array) -> Tolerance:
    """For two programs' results, of which `values` is one. A narrower type than the other's is no excuse."""
    error = max(first.error, second.error) if first.epsilon == second.epsilon else min(first, second).error
    # A sum that happens to be near zero carries the error of its larger terms. Few values may all be such.
    absolute = min(error * (1 + 8 / max(values.size, 1)), _MOST_ABSOLUTE)
    return Tolerance(min(error, _MOST_RELATIVE), absolute * _scale(values))


def _scale(values: Array) -> float:
    """The largest magnitude, unless that is far above most, as a mask's -1e30 is."""
    sizes = np.abs(values.astype(np.float32 if values.itemsize <= 4 else np.float64))
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return min(float(sizes.max()), 32 * float(np.quantile(sizes, 0.25))) if sizes.size else 0


def _roundings(
    block: s.Block,
    loops: Mapping[object, int],
    loaded: dict[Var, set[Buffer]],
    alive: dict[Buffer, set[object]],
    tf32: bool,
) -> Iterator[tuple[DType, float]]:
    """Each type that is rounded to, with how many times that happens to one value.

    `loops` has the extents of the enclosing counters, `loaded` the buffers that each variable comes from, and `alive`
    the counters around each buffer's allocation.
    """

    def sources(expr: Expr) -> set[Buffer]:
        return {load.buffer for load in expr.loads}.union(*(loaded.get(var, ()) for var in expr.variables))

    def within(buffer: Buffer) -> dict[object, int]:
        return {counter: extent for counter, extent in loops.items() if counter not in alive.get(buffer.memory, ())}

    def repeats(region: s.Region) -> int:
        moving = {var for index in region.origin for var in index.variables}
        return math.prod(extent for counter, extent in within(region.buffer).items() if counter not in moving)

    for stmt in block:
        yield from ((expr.dtype, 1) for expr in subexpressions(expressions(stmt)) if isinstance(expr, Cast))
        match stmt:
            case s.Alloc():
                alive[stmt.buffer] = set(loops)
            case s.Binding():
                loaded[stmt.var] = sources(stmt.value)
            case s.Copy() if stmt.source.buffer.dtype is not stmt.target.buffer.dtype:
                yield stmt.target.buffer.dtype, 1
            case s.Store() if not isinstance(stmt.value, Const | Load):
                yield stmt.buffer.dtype, repeats(stmt.writes[0]) if stmt.buffer in sources(stmt.value) else 1
            case s.Atomic(op=Op.ADD):
                spread = math.prod(within(stmt.buffer).values()) / max(math.prod(map(_extent, stmt.buffer.shape)), 1)
                yield stmt.buffer.dtype, max(repeats(stmt.writes[0]), spread)
            case s.Gemm():
                yield stmt.c.buffer.dtype, repeats(stmt.c)
                yield stmt.c.buffer.dtype.working, repeats(stmt.c) * stmt.max_depth
                if stmt.dtype is FLOAT32 and (tf32 or stmt.allows_tf32):
                    yield FLOAT16, 1  # TF32 has the same fraction.
            case s.Reduce() | s.Scan():
                yield stmt.target.buffer.dtype, repeats(stmt.target) if stmt.target in stmt.reads else 1
                yield stmt.target.buffer.dtype.working, _extent(stmt.source.shape[-1])
        inner: dict[object, int] = {var: _extent(extent) for var, extent in stmt.counters}
        if isinstance(stmt, s.While):
            inner[stmt] = _UNKNOWN_EXTENT
        for body in blocks(stmt):
            yield from _roundings(body, {**loops, **inner}, loaded, alive, tf32)


def _extent(size: Expr) -> int:
    return _UNKNOWN_EXTENT if (known := static_value(size)) is None else max(known, 0)
