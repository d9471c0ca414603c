"""How far rounding alone can move a program's results, so that two right candidates are not taken to differ."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from functools import cache
from typing import NamedTuple

import numpy as np

from tilewright.ir import statements as s
from tilewright.ir.dtypes import BOOL, FLOAT16, FLOAT32, DType
from tilewright.ir.expressions import Buffer, Cast, Const, Expr, Load, Var, static_value
from tilewright.ir.operators import Array, Op
from tilewright.ir.traversal import blocks, expressions, subexpressions, walk
from tilewright.profiling.comparison import Mismatch, Tolerance, compare, is_inexact
from tilewright.tuning.candidates import Recipe

_UNKNOWN_EXTENT = 256
_ARITHMETIC_ULPS, _CONVERSION_ULPS = 256, 2
"""The least that is allowed for a type that is computed in, and for a narrow one that is only rounded to."""
_MOST_RELATIVE, _MOST_ABSOLUTE = 1 / 4, 1 / 16
"""Beyond these a candidate is of no use, even if rounding is the cause."""
_LEAST_OVERALL = 1 / 64
"""An overall difference up to this is left to the comparison of elements."""
_MOST_TIPPED = 0.01
"""The share of integers that may have been rounded the other way."""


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


class Rounded(NamedTuple):
    """A program's result. It `is_quantized` if it holds integers that were converted from floats."""

    values: Array
    rounding: Rounding
    is_quantized: bool


def compare_rounded(first: Rounded, second: Rounded, tolerance: Tolerance, names: tuple[str, str]) -> None:
    """Raise a `Mismatch` unless rounding explains the difference. The caller's `tolerance` replaces the estimate."""
    a, b, is_estimated = first.values, second.values, tolerance == Tolerance()
    if (a.shape, a.dtype) != (b.shape, b.dtype) or not is_inexact(b):
        if is_estimated and first.is_quantized and second.is_quantized:
            compare(a, b, Tolerance(atol=1), Tolerance(), names)
            tolerance = Tolerance(max_mismatched_ratio=_MOST_TIPPED)
        compare(a, b, tolerance, Tolerance(), names)
        return
    # A narrower type than the other's is no excuse.
    finer, coarser = sorted((first.rounding, second.rounding))
    error = coarser.error if finer.epsilon == coarser.epsilon else finer.error
    # A sum that happens to be near zero carries the error of its larger terms. Few values may all be such.
    spread = error * (1 + 8 / max(b.size, 1))
    is_finite = np.isfinite(a) & np.isfinite(b)
    ours, theirs = (values[is_finite].astype(np.float32 if b.itemsize <= 4 else np.float64) for values in (a, b))
    atol = max(min(spread, _MOST_ABSOLUTE) * _scale(ours, theirs), _smallest_step(b))
    compare(a, b, tolerance.or_else(Tolerance(min(error, _MOST_RELATIVE), atol)), Tolerance(), names)
    # The estimate is for the unluckiest element. Rounding moves the typical one by about a fifth of it.
    with np.errstate(all="ignore"):
        gap, size = _norm(np.maximum(np.abs(ours - theirs) - _smallest_step(b), 0)), _norm(theirs)
    if is_estimated and gap > max(spread / 3, _LEAST_OVERALL) * size > 0:
        raise Mismatch(f"{names[0]} differs from {names[1]} by {gap / size:.1%} overall")


def _scale(ours: Array, theirs: Array) -> float:
    """The largest magnitude, unless that is far above the usual one.

    Both a mask's -1e30 and an activation's tiny values may be most of a result, but the mask is the same in both.
    """
    sizes, differing = np.abs(theirs[theirs != 0]), np.minimum(np.abs(ours), np.abs(theirs))[ours != theirs]
    if not (sizes.size and differing.size):
        return 0
    unmasked = sizes[sizes < (largest := float(sizes.max()))]
    quartile = float(np.quantile(unmasked, 0.25)) if unmasked.size else largest
    return min(largest, 32 * max(quartile, float(differing.mean(dtype=np.float64))))


def _smallest_step(values: Array) -> float:
    """The type's least subnormal."""
    return float(np.ones((), f"u{values.itemsize}").view(values.dtype))


def _norm(values: Array) -> float:
    return math.sqrt(np.square(values, dtype=np.float64).sum())


def quantized_buffers(function: s.Function) -> set[Buffer]:
    """The buffers that get integers converted from floats, directly or through variables and tiles."""
    holders: set[Var | Buffer] = set()

    @cache
    def is_quantized(expr: Expr) -> bool:
        if expr.dtype.is_float or expr.dtype is BOOL:
            return False
        if isinstance(expr, Load):
            return expr.buffer.memory in holders
        is_conversion = isinstance(expr, Cast) and expr.value.dtype.is_float
        return is_conversion or expr in holders or any(map(is_quantized, expr.operands))

    for stmt in walk(function.body):
        is_quantized.cache_clear()
        match stmt:
            case s.Binding() if is_quantized(stmt.value):
                holders.add(stmt.var)
            case s.Store() if is_quantized(stmt.value):
                holders.add(stmt.buffer.memory)
            case s.Copy(source=source, target=target) if not target.buffer.dtype.is_float:
                if source.buffer.dtype.is_float or source.buffer.memory in holders:
                    holders.add(target.buffer.memory)
    return {holder for holder in holders if isinstance(holder, Buffer)}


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
            case s.Declaration():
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
