"""How an index moves across a vector's lanes, which take `count` values of a variable from a multiple of `count` on.

With 8 lanes, `t // 32` is the same in all, `t % 32` steps by one, and `t // 2` has the pattern 0, 0, 1, 1, 2, 2, 3, 3.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tilewright.analysis.divisibility import divisor
from tilewright.analysis.facts import MOST_TRIPS, Facts
from tilewright.analysis.instances import Instances
from tilewright.analysis.simplify import simplify
from tilewright.ir import build
from tilewright.ir.affine import Affine
from tilewright.ir.dtypes import INDEX
from tilewright.ir.expressions import Apply, Const, Expr, Var, static_value
from tilewright.ir.operators import Array, Op
from tilewright.ir.statements import Region
from tilewright.targets.cpu import layout

Pattern = tuple[int, ...]
"""Each lane's distance from the first, in elements."""

WIDEST_STRIDE = 16
_MOST_TABULATED, _USUAL_PERIOD, _MOST_VECTORS = 1024, 32, 32


def is_uniform(expr: Expr, var: Var, count: int) -> bool:
    if var not in expr.variables:
        return True
    parts, seen = [expr], {expr}
    for part in parts:
        if part is var:
            return False
        if not _divides_whole_vectors(part, Op.FLOORDIV, var, count):
            parts += (fresh := [x for x in part.operands if var in x.variables and x not in seen])
            seen.update(fresh)
    return True


def _divides_whole_vectors(expr: Expr, op: Op, var: Var, count: int) -> bool:
    match expr:
        case Apply(args=(dividend, Const(value=size))) if expr.op is op and expr.dtype is INDEX and size > 0:
            form = Affine.of(dividend)
            return size % count == 0 and form.step(var) == 1 and divisor((form - Affine.of(var)).expr) % count == 0
    return False


def lane_step(index: Expr, var: Var, count: int) -> int | None:
    """The constant difference between one lane's value and the next, if there is one."""
    moving = {atom: factor for atom, factor in Affine.of(index).terms.items() if not is_uniform(atom, var, count)}
    is_linear = all(atom is var or _divides_whole_vectors(atom, Op.FLOORMOD, var, count) for atom in moving)
    return sum(moving.values()) if is_linear else None


def tabulated(index: Expr, var: Var, most: int) -> Array | None:
    """Its value for each of the variable's, which are at `most` so many, if nothing else decides that."""
    is_known = index.variables <= {var} and not index.loads and 0 < most <= _MOST_TABULATED
    return Instances({var: np.arange(most)}, ())(index) if is_known else None


def lane_patterns(element: Region, var: Var, count: int, most: int) -> Sequence[Pattern] | None:
    """Those of successive vectors, which then repeat. There are at most two kinds, and none spans many vectors."""
    if isinstance(element.buffer, layout.PackedTile):
        return None
    offsets = np.zeros((1, count), np.int64)
    for index, stride in zip(element.origin, layout.strides(element.buffer), strict=True):
        if not is_uniform(index, var, count):
            table, size = _table(index, var, count, most), static_value(stride)
            if table is None or size is None or len({len(table), len(offsets), 1}) > 2:
                return None
            offsets = offsets + (table - table[:, :1]) * size
    patterns = [tuple(row) for row in offsets.tolist()]
    periods = (
        n for n in range(1, _MOST_VECTORS + 1) if all(a == b for a, b in zip(patterns, patterns[n:], strict=False))
    )
    is_near = all(max(pattern) - min(pattern) < WIDEST_STRIDE * count for pattern in patterns)
    period = next(periods, None)
    return (
        patterns[:period]
        if period and is_near and len(set(patterns)) <= 2 and _repeats(patterns, period, count, most)
        else None
    )


def _repeats(patterns: Sequence[Pattern], period: int, count: int, most: int) -> bool:
    """A table that does not reach the loop's end stands for one period of it."""
    return len(patterns) * count >= most or len(patterns) % period == 0


def _table(index: Expr, var: Var, count: int, most: int) -> Array | None:
    """A row for each vector, but for what is the same across it."""
    if (step := lane_step(index, var, count)) is not None:
        return np.arange(count)[None] * step if abs(step) <= WIDEST_STRIDE else None
    length = -(-most // count) * count
    if length > _MOST_TABULATED:
        length, rounds, rest = max(count, _USUAL_PERIOD), Var("round", limits=(0, MOST_TRIPS)), Var("rest")
        split = build.substitute(index, {var: build.add(build.mul(rounds, length), rest)})
        index, var = simplify(split, Facts({rest: build.index(length)})), rest
    moving = {atom: factor for atom, factor in Affine.of(index).terms.items() if not is_uniform(atom, var, count)}
    values = tabulated(Affine(moving).expr, var, length)
    return None if values is None or abs(values).max() >= 1 << 31 else values.reshape(-1, count)
