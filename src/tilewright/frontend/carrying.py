"""Whether one iteration of a loop can run a statement after an earlier iteration has run another."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilewright.analysis.facts import MOST_TRIPS, Facts
from tilewright.analysis.simplify import simplify
from tilewright.frontend.tracer import Scope, tracer
from tilewright.ir import build
from tilewright.ir.dtypes import INDEX
from tilewright.ir.expressions import Apply, Expr, Select, Var
from tilewright.ir.operators import Op


def may_follow(earlier: Scope, later: Scope, loop: Scope) -> bool:
    """False only where the branches around two scopes inside a loop prove that no iteration enters `later` after one
    has entered `earlier`. Those of `if i < n` do, with `later` as its first side, and any that the loop cannot change.
    """
    counter, extents = loop.counter, tracer().annotations.facts.extents
    assert counter
    conditions = list(_conditions(later, loop))
    if counter in extents:
        conditions.append(build.less(counter, extents[counter]))
    inner = {var for condition in conditions for var in condition.variables if var.serial > counter.serial}
    renamed: dict[Expr, Expr] = {var: replace(var) for var in inner}
    renamed[counter] = build.add(counter, Var("distance", limits=(int(loop.axes == 1), MOST_TRIPS)))
    conditions = [*_conditions(earlier, loop), *(build.substitute(condition, renamed) for condition in conditions)]
    return not any(_contradicts(condition, conditions, Facts(extents)) for condition in conditions)


def _conditions(scope: Scope, loop: Scope) -> Iterator[Expr]:
    for inner in scope.up_to(loop):
        if inner.condition is not None and not inner.condition.loads:
            yield from _conjuncts(inner.condition)


def _conjuncts(condition: Expr) -> Iterator[Expr]:
    match condition:
        case Apply(op=Op.AND, args=parts) | Select(if_false=build.FALSE, operands=(*parts, _)):
            for part in parts:
                yield from _conjuncts(part)
        case Apply(op=Op.NOT, args=(Apply(op=Op.NOT, args=(inner,)),)):
            yield from _conjuncts(inner)
        case Apply(op=Op.EQ, args=(a, b)) | Apply(op=Op.NOT, args=(Apply(op=Op.NE, args=(a, b)),)) if a.dtype is INDEX:
            yield from (build.at_most(a, b), build.at_most(b, a))
    yield condition


def _contradicts(condition: Expr, conditions: list[Expr], facts: Facts) -> bool:
    for other in conditions:
        facts = facts if other is condition else facts.assuming(other)
    return build.negate(condition) in conditions or simplify(condition, facts) is build.FALSE
