"""The powers of two that divide integers. Other factors would not survive an integer's wrapping."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

from tilewright.ir.affine import Affine
from tilewright.ir.dtypes import INDEX
from tilewright.ir.expressions import Apply, Cast, Const, Expr, Select, Var
from tilewright.ir.operators import Op

_LARGEST = 1 << 16


def divisor(expr: Expr) -> int:
    """A power of two that divides an integer, whatever its variables are."""
    return Divisors()(expr)


class Divisors:
    """`multiples` has what is known to divide some variables, and `value_of` gives what others are bound to."""

    def __init__(
        self, multiples: Mapping[Var, int] = {}, value_of: Callable[[Var], Expr | None] = lambda var: None
    ) -> None:
        self._known, self._value_of = dict[Expr, int](multiples.items()), value_of

    def __call__(self, expr: Expr) -> int:
        if expr not in self._known:
            self._known[expr] = math.gcd(self._factor(expr), _LARGEST)
        return self._known[expr]

    def _factor(self, expr: Expr) -> int:
        match expr:
            case _ if not expr.dtype.is_integer:
                return 1
            case Const():
                return int(expr.value)
            case Var() if value := self._value_of(expr):
                return self(value)
            case Apply() if expr.dtype is INDEX and expr not in (form := Affine.of(expr)).terms:  # Terms may cancel.
                return math.gcd(form.constant, *(factor * self(atom) for atom, factor in form.terms.items()))
            case Cast():
                return self(expr.value)
            case Select():
                return min(self(expr.if_true), self(expr.if_false))
            case Apply(op=Op.ADD | Op.SUB | Op.NEG | Op.MIN | Op.MAX | Op.FLOORMOD):
                return min(map(self, expr.args))
            case Apply(op=Op.MUL):
                return math.prod(map(self, expr.args))
            case Apply(op=Op.FLOORDIV, args=(a, Const(value=by))) if by > 0 and self(a) % by == 0:
                return int(self(a) // by)
        return 1
