"""Vector values. A slice of one axis stands for the vector of its elements, and a scalar for each lane."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from tilewright.errors import CompileError
from tilewright.frontend.values import as_index, as_value, binary, describe, select
from tilewright.frontend.vectors import Vector, lanes_of, on_each_lane, vector_type
from tilewright.ir import build
from tilewright.ir.expressions import static_value
from tilewright.ir.operators import Op


def abs2(x: object) -> Vector:
    """The magnitude of each lane."""
    return on_each_lane(lambda lane: abs(as_value(lane)), x)


def _of_two(op: Op) -> Callable[[object, object], Vector]:
    def function(x: object, y: object) -> Vector:
        """The operator on each lane."""
        return on_each_lane(partial(binary, op), x, y)

    return function


add2, sub2, mul2, max2, min2 = map(_of_two, (Op.ADD, Op.SUB, Op.MUL, Op.MAX, Op.MIN))


def extract_lane(vector: object, lane: object, span: object = None) -> Any:
    """One lane of a vector. A run-time `lane` that is out of range gives zero."""
    if (kind := vector_type(vector)) is None:
        raise CompileError(f"T.extract_lane takes a vector, such as a float16x2, not {describe(vector)}")
    position, result = as_index(lane, "a lane"), kind.with_lanes(1)(0)
    if static_value(position) not in (None, *range(kind.lanes)):
        raise CompileError(f"a {kind} has no lane {lane}")
    for number, value in enumerate(lanes_of(vector, kind.lanes)):
        result = select(build.equal(position, number), value, result)
    return result
