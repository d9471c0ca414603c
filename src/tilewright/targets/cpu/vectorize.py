"""Chooses the variable of a parallel loop whose iterations become a vector's lanes."""

from __future__ import annotations

import math

from tilewright.analysis.cost import instruction_count
from tilewright.analysis.divisibility import divisor
from tilewright.analysis.facts import MOST_TRIPS
from tilewright.analysis.uniformity import Uniformity, depends_on
from tilewright.ir import build
from tilewright.ir.effects import jumps, regions_read, regions_touched
from tilewright.ir.expressions import Apply, Expr, Var, static_value
from tilewright.ir.operators import APPROXIMATE
from tilewright.ir.statements import WARP, Atomic, Attach, For, Let, Parallel, Print, Region, Store, While
from tilewright.ir.traversal import allocated, expressions, subexpressions, walk
from tilewright.targets.cpu.atomics import takes_lock
from tilewright.targets.cpu.layout import WarpTile, panel_width, strides
from tilewright.targets.cpu.patterns import lane_patterns, lane_step
from tilewright.targets.cpu.pauses import Pause
from tilewright.targets.cpu.reduce import LONG_LOOP, reductions_in

_GATHER_COST, _SCATTER_COST = 6, 12  # In contiguous accesses.
_FEW_OPERATIONS = 32


def lane_variable(loop: Parallel, lanes: int) -> Var | None:
    """The cheapest choice, the last on a tie; None where vectors would not pay, or cannot do the work."""

    def cost(var: Var) -> float:
        accesses = sum(
            penalty if is_strided(element, var, lanes) else 1
            for stmt in walk(loop.body)
            for elements, penalty in ((regions_read(stmt), _GATHER_COST), (stmt.writes, _SCATTER_COST))
            for element in elements
        )
        return (1 + accesses) / min(static_value(dict(loop.counters)[var]) or lanes, lanes)

    return min((var for var in reversed(loop.vars) if _suits_lanes(loop, var, lanes)), key=cost, default=None)


def vectors_at_once(loop: Parallel, var: Var, lanes: int) -> int:
    """Several, where one at a time would wait: on a lock, on a polynomial's dependent steps, or on the loop's branches.

    The last holds for a few operations on tiles, for a long reduction, whose accumulators rotate, and for a store that
    asks each time whether to stream. A warp's tile is always one vector.
    """
    statements, extent = list(walk(loop.body)), dict(loop.counters)[var]
    touched = [region for stmt in statements for region in regions_touched(stmt)]
    writes = [region for stmt in statements for region in stmt.writes]
    if any(isinstance(region.buffer, WarpTile) for region in touched):
        return WARP // lanes
    if any(panel_width(region.buffer) for region in writes):
        return 1
    locked = (stmt for stmt in statements if isinstance(stmt, Atomic) and takes_lock(stmt))
    has_locks = any(var in index.variables for stmt in locked for index in stmt.indices)
    is_on_tiles = all(box.buffer.is_tile for box in writes) and all(_is_compact(box, var, 4 * lanes) for box in touched)
    has_math = any(_has_math(expr) for stmt in statements for expr in expressions(stmt))
    is_long = (static_value(extent) or 0) >= LONG_LOOP * lanes
    may_stream = any(region.cache and region.cache.operator == "cs" for region in writes)
    if has_locks or (is_on_tiles and is_cheap(loop)):
        most = 4
    elif has_math or (is_long and (may_stream or reductions_in(loop, var))):
        most = 2
    else:
        most = 1
    return math.gcd(divisor(extent), most * lanes) // lanes or 1


def _is_compact(element: Region, var: Var, lanes: int) -> bool:
    """Whether the lanes' elements are neighbours, or several lanes share each, as with packed codes."""
    patterns = lane_patterns(element, var, lanes, MOST_TRIPS) if is_strided(element, var, lanes) else [(0,)]
    return patterns is not None and len(patterns) == 1 and max(patterns[0]) - min(patterns[0]) < lanes // 2


def is_cheap(loop: Parallel) -> bool:
    """Whether more copies of the body cost little."""
    is_straight = all(isinstance(stmt, Let | Store) for stmt in loop.body)
    return is_straight and instruction_count(loop.body) <= _FEW_OPERATIONS


def _has_math(expr: Expr) -> bool:
    return any(isinstance(part, Apply) and part.op in APPROXIMATE for part in subexpressions([expr]))


def is_strided(element: Region, var: Var, lanes: int) -> bool:
    """Whether a vector's lanes address neither one place nor consecutive ones."""
    steps = (lane_step(index, var, lanes) for index in element.origin)
    moving = [(step, stride) for step, stride in zip(steps, strides(element.buffer), strict=True) if step != 0]
    return moving not in ([], [(1, build.ONE)])


def _suits_lanes(loop: Parallel, var: Var, lanes: int) -> bool:
    """Where lanes part ways in a loop, some idle, and gathers would then lose to scalar code. An atomic there may be a
    lock that one lane holds while another waits.
    """
    statements = list(walk(loop.body))
    if any(isinstance(stmt, Parallel | Print | Attach | Pause) for stmt in statements):
        return False
    if not (inner := [stmt for stmt in statements if isinstance(stmt, For | While)]):
        return True
    uniformity = Uniformity(loop.body, [var, *allocated(loop.body)])
    parting = [x for x in inner if isinstance(x, While) or x in uniformity.divergent or any(jumps(x.body))]

    def is_gathered(element: Region) -> bool:
        from_data = any(depends_on(index, uniformity.varying - {var}) for index in element.origin)
        return from_data or is_strided(element, var, lanes)

    return not any(isinstance(x, Atomic) or any(map(is_gathered, regions_touched(x))) for x in walk(parting))
