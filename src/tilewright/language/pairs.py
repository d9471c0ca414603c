"""Math on both halves of a `float16x2`, `bfloat16x2` or `float32x2`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from tilewright.frontend.packed import on_both_halves
from tilewright.frontend.values import Value, binary
from tilewright.ir.operators import Op


def abs2(x: object) -> Value:
    """The magnitude of each half."""
    return on_both_halves(abs, x)


def _of_two(op: Op) -> Callable[[object, object], Value]:
    def function(x: object, y: object) -> Value:
        """The operator on each half of two pairs. A scalar stands for both halves."""
        return on_both_halves(partial(binary, op), x, y)

    return function


add2, sub2, mul2, max2, min2 = map(_of_two, (Op.ADD, Op.SUB, Op.MUL, Op.MAX, Op.MIN))
