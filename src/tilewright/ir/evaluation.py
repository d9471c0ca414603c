"""Expressions as Python: evaluated by NumPy, or compiled to a function for the checks that each call makes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from tilewright.ir.dtypes import BOOL, INDEX
from tilewright.ir.expressions import Apply, Cast, Const, Expr, Reinterpret, Select, Var
from tilewright.ir.operators import Array, Op, convert, evaluate, reinterpret

_ON_INDICES = {
    **{op: f"({{}} {symbol} {{}})" for op, symbol in {Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.OR: "|"}.items()},
    **{op: f"({{}} {symbol} {{}})" for op, symbol in {Op.LT: "<", Op.LE: "<=", Op.EQ: "==", Op.NE: "!="}.items()},
    Op.MIN: "min({}, {})",
    Op.MAX: "max({}, {})",
}
_DIVISIONS = {Op.FLOORDIV: "({} // {})", Op.FLOORMOD: "({} % {})"}


def computed(expr: Expr, *operands: Array) -> Array:
    """One node's value, from those of its operands."""
    match expr:
        case Apply():
            return evaluate(expr.op, expr.args[0].dtype, *operands)
        case Cast():
            return convert(operands[0], expr.value.dtype, expr.dtype)
        case Reinterpret():
            return reinterpret(operands[0], expr.value.dtype, expr.dtype)
        case Select():
            return np.where(*operands)
    assert isinstance(expr, Const)
    return expr.dtype.working.numpy.type(expr.value)


def computed_number(expr: Expr, *operands: Any) -> Any:
    """As `computed`, for Python's numbers."""
    with np.errstate(all="ignore"):
        return computed(expr, *operands).item()


def python_function(
    parameters: Sequence[Var], results: Sequence[Expr], bindings: Sequence[tuple[Var, Expr]] = ()
) -> Callable[..., tuple[Any, ...]]:
    """A function that binds some variables and then gives the results. Its sums and products of indices do not wrap."""
    names: dict[Expr, str] = {var: f"v{n}" for n, var in enumerate([*parameters, *(var for var, _ in bindings)])}
    scope: dict[str, Any] = {}

    def source(expr: Expr) -> str:
        match expr:
            case Var():
                return names[expr]
            case Const() if not expr.dtype.is_float:
                return repr(expr.value)
            case Select():
                return "({1} if {0} else {2})".format(*map(source, expr.operands))
            case Cast() if expr.value.dtype.is_integer and expr.dtype is INDEX and INDEX.holds(expr.value.dtype):
                return source(expr.value)
            case Apply(op=Op.NOT) if expr.dtype is BOOL:
                return f"(not {source(expr.args[0])})"
            case Apply(op=Op.AND | Op.OR) if expr.dtype is BOOL:
                return f"({f' {expr.op} '.join(map(source, _chain(expr, expr.op)))})"
            case Apply(args=(a, b)) if a.dtype is INDEX and expr.op in _ON_INDICES:
                return _ON_INDICES[expr.op].format(source(a), source(b))
            case Apply(args=(a, Const() as b)) if a.dtype is INDEX and expr.op in _DIVISIONS and b.value > 0:
                return _DIVISIONS[expr.op].format(source(a), source(b))
        scope[name := f"node{len(scope)}"] = partial(_with_wrapping, expr)
        return f"{name}({', '.join(map(source, expr.operands))})"

    lines = [f"def function({', '.join(names[var] for var in parameters)}):"]
    lines += [f"    {names[var]} = {source(value)}" for var, value in bindings]
    lines.append(f"    return ({''.join(f'{source(result)}, ' for result in results)})")
    exec("\n".join(lines), scope)
    function: Callable[..., tuple[Any, ...]] = scope["function"]
    return function


def _chain(expr: Expr, op: Op) -> Iterator[Expr]:
    if isinstance(expr, Apply) and expr.op is op:
        for operand in expr.args:
            yield from _chain(operand, op)
    else:
        yield expr


def _with_wrapping(expr: Expr, *operands: Any) -> Any:
    typed = zip(operands, (operand.dtype for operand in expr.operands), strict=True)
    return computed_number(expr, *(dtype.wrap(int(value)) if dtype.is_integer else value for value, dtype in typed))
