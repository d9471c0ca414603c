"""Vector values. A slice of one axis stands for the vector of its elements, and a scalar for each lane."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tilewright.errors import CompileError
from tilewright.frontend.dtypes import LANE_COUNTS
from tilewright.frontend.dtypes import dtype as Dtype
from tilewright.frontend.names import snapshot
from tilewright.frontend.values import as_index, as_integer, as_static_int, as_value, binary, describe, select
from tilewright.frontend.vectors import Vector, WideVector, lanes_of, on_each_lane, vector, vector_type
from tilewright.ir import build
from tilewright.ir.expressions import static_value
from tilewright.ir.operators import Op
from tilewright.language.math import fma


def abs2(x: object) -> Vector:
    """The magnitude of each lane."""
    return on_each_lane(lambda lane: abs(as_value(lane)), x)


def _of_two(op: Op) -> Callable[[object, object], Vector]:
    def function(x: object, y: object) -> Vector:
        """The operator on each lane."""
        return on_each_lane(partial(binary, op), x, y)

    return function


add2, sub2, mul2, max2, min2 = map(_of_two, (Op.ADD, Op.SUB, Op.MUL, Op.MAX, Op.MIN))


def fma2(x: object, y: object, z: object) -> Vector:
    """`T.fma` on each lane."""
    return on_each_lane(fma, x, y, z)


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


def _lane_count(name: str, lanes: object) -> int:
    if (count := as_static_int(lanes, f"{name}'s number of lanes")) not in LANE_COUNTS:
        raise CompileError(f"{name}: a vector has {', '.join(map(str, LANE_COUNTS))} lanes, not {count}")
    return count


def Broadcast(value: object, lanes: object, span: object = None) -> Vector:
    """A vector with one value in every lane."""
    return vector([value] * _lane_count("T.Broadcast", lanes), as_value(value).dtype)


class Ramp(WideVector):
    """The vector of `base`, `base + stride` and so on. As a subscript it is the slice of those indices."""

    def __init__(self, base: object, stride: object, lanes: object, span: object = None) -> None:
        first, step = (snapshot(as_value(as_integer(part, "T.Ramp's base and stride"))) for part in (base, stride))
        values = [first + step * lane for lane in range(_lane_count("T.Ramp", lanes))]
        super().__init__(values, values[0].dtype.with_lanes(len(values)))
        self.as_slice = slice(first, values[-1] + step, step)


broadcast, ramp = Broadcast, Ramp


def _all_lanes(*operands: object) -> list[Any]:
    """A scalar counts as one lane."""
    counts = (kind.lanes if kind else 1 for kind in map(vector_type, operands))
    return [
        as_value(lane) for operand, count in zip(operands, counts, strict=True) for lane in lanes_of(operand, count)
    ]


def Shuffle(vectors: Sequence[object], indices: Sequence[object], span: object = None) -> Any:
    """Lanes of several vectors, which are numbered as if they were one. A single index gives a scalar."""
    lanes, numbers = _all_lanes(*vectors), [as_static_int(index, "T.Shuffle's index") for index in indices]
    if not all(0 <= number < len(lanes) for number in numbers):
        raise CompileError(f"T.Shuffle has {len(lanes)} lanes to choose from, and the indices are {numbers}")
    if len(numbers) == 1:
        return lanes[numbers[0]]
    _lane_count("T.Shuffle", len(numbers))
    return vector([lanes[number] for number in numbers], lanes[0].dtype)


def vectorlow(dtype: object, vec: object) -> Any:
    """The first half of a vector's lanes."""
    lanes = _all_lanes(vec)
    return Dtype(dtype)(*lanes[: len(lanes) // 2])


def vectorhigh(dtype: object, vec: object) -> Any:
    """The second half of a vector's lanes."""
    lanes = _all_lanes(vec)
    return Dtype(dtype)(*lanes[len(lanes) // 2 :])


def vectorcombine(dtype: object, vec1: object, vec2: object) -> Any:
    """The lanes of one vector, and then those of another."""
    return Dtype(dtype)(*_all_lanes(vec1, vec2))
