"""Differentiates a scalar expression by one of its variables, in forward mode."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import tilewright.language as T
from tilewright.errors import CompileError
from tilewright.frontend.values import Value
from tilewright.ir import build
from tilewright.ir.expressions import Apply, Cast, Const, Expr, Load, Select, Var
from tilewright.ir.operators import Op


def _of_quotient(y: Any, a: Any, b: Any) -> tuple[Any, ...]:
    return 1 / b, -y / b


def _of_choice(y: Any, a: Any, b: Any) -> tuple[Any, ...]:
    """Equal operands share the gradient, as in PyTorch."""
    share = T.if_then_else(a == b, 0.5, T.float32(y == a))
    return share, 1 - share


def _sign(a: Any) -> Any:
    return T.float32(a > 0) - T.float32(a < 0)


_PARTIALS: dict[Op, Callable[..., tuple[Any, ...]]] = {
    Op.ADD: lambda y, a, b: (1, 1),
    Op.SUB: lambda y, a, b: (1, -1),
    Op.MUL: lambda y, a, b: (b, a),
    Op.FMA: lambda y, a, b, c: (b, a, 1),
    Op.NEG: lambda y, a: (-1,),
    Op.ABS: lambda y, a: (_sign(a),),
    Op.COPYSIGN: lambda y, a, b: (_sign(a) * _sign(y), 0),
    Op.FMOD: lambda y, a, b: (1, -T.trunc(a / b)),
    Op.POW: lambda y, a, b: (b * a ** (b - 1), T.if_then_else(y == 0, 0, y * T.log(a))),
    Op.RSQRT: lambda y, a: (-0.5 * y / a,),
    Op.HYPOT: lambda y, a, b: (a / y, b / y),
    Op.EXP: lambda y, a: (y,),
    Op.EXP2: lambda y, a: (y * math.log(2),),
    Op.LOG: lambda y, a: (1 / a,),
    Op.LOG2: lambda y, a: (math.log2(math.e) / a,),
    Op.LOG10: lambda y, a: (math.log10(math.e) / a,),
    Op.LOG1P: lambda y, a: (1 / (1 + a),),
    Op.ERF: lambda y, a: (2 / math.sqrt(math.pi) * T.exp(-a * a),),
    Op.SIN: lambda y, a: (T.cos(a),),
    Op.COS: lambda y, a: (-T.sin(a),),
    Op.TAN: lambda y, a: (1 + y * y,),
    Op.ASIN: lambda y, a: (T.rsqrt(1 - a * a),),
    Op.ACOS: lambda y, a: (-T.rsqrt(1 - a * a),),
    Op.ATAN2: lambda y, a, b: (b / (a * a + b * b), -a / (a * a + b * b)),
    Op.SINH: lambda y, a: (T.cosh(a),),
    Op.COSH: lambda y, a: (T.sinh(a),),
    Op.TANH: lambda y, a: (1 - y * y,),
    Op.ASINH: lambda y, a: (T.rsqrt(a * a + 1),),
    Op.ACOSH: lambda y, a: (T.rsqrt(a * a - 1),),
    Op.ATANH: lambda y, a: (1 / (1 - a * a),),
    **dict.fromkeys((Op.DIV, Op.IEEE_DIV), _of_quotient),
    **dict.fromkeys((Op.MIN, Op.MAX), _of_choice),
    **dict.fromkeys((Op.SQRT, Op.IEEE_SQRT), lambda y, a: (0.5 / y,)),
    **dict.fromkeys((Op.FLOOR, Op.CEIL, Op.TRUNC, Op.RINT), lambda y, a: (0,)),
}
"""The derivative by each operand, from the result `y` and the operands."""


def derivative(expr: Expr, by: Var) -> Expr:
    """In the type of `by`. What goes through an integer or a comparison counts as constant, as it is in each piece."""
    zero, one = build.const(0, by.dtype), build.const(1, by.dtype)

    def product(a: Expr, b: Expr) -> Expr:
        if zero in (a, b) or one in (a, b):
            return zero if zero in (a, b) else b if a is one else a
        result = build.apply(Op.MUL, a, b)
        if by not in a.variables or isinstance(b, Const):
            return result
        # A saturated function stays flat where its operand overflows, as 1 / (1 + exp(-x)) does.
        return build.select(build.apply(Op.EQ, a, zero), zero, result)

    @cache
    def of(node: Expr) -> Expr:
        if by not in node.variables or not node.dtype.is_float:
            return zero
        match node:
            case Var():
                return one
            case Load():
                return zero
            case Cast():
                return of(node.value)
            case Select():
                return build.select(node.condition, of(node.if_true), of(node.if_false))
            case Apply():
                values = (Value(build.cast(part, by.dtype)) for part in (node, *node.args))
                partials = (T.cast(partial, by.dtype.name).expr for partial in _PARTIALS[node.op](*values))
                terms = map(product, partials, map(of, node.args))
                return build.balanced(Op.ADD, [term for term in terms if term is not zero], zero)
        raise CompileError(
            f"`{node}` has no derivative, as it is made from bits that depend on `{by.name}`",
            "Compute it with arithmetic and T's math functions, and without T.reinterpret.",
        )

    return of(expr)
