"""Canonical index expressions: two spellings of one index become the same node."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

from tilewright.ir import build
from tilewright.ir.affine import Affine
from tilewright.ir.dtypes import INDEX, INT32
from tilewright.ir.expressions import Apply, Cast, Const, Expr
from tilewright.ir.facts import Facts
from tilewright.ir.operators import Op


def simplifier(facts: Facts) -> Callable[[Expr], Expr]:
    return build.rewriter(lambda expr: _simplify_node(expr, facts))


def simplify(expr: Expr, facts: Facts) -> Expr:
    return simplifier(facts)(expr)


def _simplify_node(expr: Expr, facts: Facts) -> Expr:
    match expr:
        case Cast(value=Cast(value=wide) as narrow) if wide.dtype is expr.dtype is INDEX and narrow.dtype.is_integer:
            lowest, highest = facts.interval(wide)
            if narrow.dtype.limits[0] <= lowest and highest <= narrow.dtype.limits[1]:
                return wide
        case Apply(args=(a, b)) if a.dtype is INDEX:
            expr = _simplify_operator(expr.op, a, b, facts) or expr
    if expr.dtype is not INDEX:
        return expr
    lowest, highest = facts.interval(expr)
    return build.index(lowest) if lowest == highest else Affine.of(expr).expr


def _simplify_operator(op: Op, a: Expr, b: Expr, facts: Facts) -> Expr | None:
    match op, b:
        case (Op.FLOORDIV | Op.FLOORMOD, Const(value=divisor)) if divisor > 0 and facts.is_exact(a):
            return _divide(op, Affine.of(a), divisor, facts)
        case (Op.TRUNCDIV | Op.TRUNCMOD, _) if facts.interval(a)[0] >= 0 and facts.interval(b)[0] >= 0:
            return _simplify_node(build.apply(Op.FLOORDIV if op is Op.TRUNCDIV else Op.FLOORMOD, a, b), facts)
        case (Op.MIN | Op.MAX, _):
            for low, high in ((a, b), (b, a)):
                if facts.proves_at_most(low, high):
                    return low if op is Op.MIN else high
        case (Op.LT | Op.LE, _):
            if facts.proves_at_most(a, b, margin=int(op is Op.LT)):
                return build.TRUE
            if facts.proves_at_most(b, a, margin=int(op is Op.LE)):
                return build.FALSE
        case (Op.EQ | Op.NE, _) if a is b or facts.proves_at_most(a, b, 1) or facts.proves_at_most(b, a, 1):
            return build.TRUE if (a is b) == (op is Op.EQ) else build.FALSE
    return None


def _divide(op: Op, dividend: Affine, divisor: int, facts: Facts) -> Expr | None:
    """(d·q + r) // d is q + r // d, and r // d is a constant where r stays between two multiples of d."""
    quotient, rest = dividend.split(divisor)
    if not facts.is_exact(rest.expr):
        return None
    lowest, highest = (end // divisor for end in facts.form_interval(rest))
    if lowest == highest:
        return (quotient + lowest if op is Op.FLOORDIV else rest - lowest * divisor).expr
    # (u·a + b) // (u·e) is a // e where b stays below u: a tile's own offset cannot carry.
    for unit in sorted({math.gcd(divisor, factor) for factor in rest.terms.values()} - {1}):
        units, small = rest.split(unit)
        lowest, highest = facts.form_interval(small)
        if lowest >= 0 and highest < unit:
            coarse = Affine.of(simplify(build.apply(op, units.expr, build.index(divisor // unit)), facts))
            return (quotient + coarse if op is Op.FLOORDIV else coarse * unit + small).expr
    if op is Op.FLOORMOD:
        return build.floormod(rest.expr, divisor)
    return (quotient + Affine.of(build.floordiv(rest.expr, divisor))).expr


def narrowed(expr: Expr, facts: Facts) -> Expr:
    """An index's low 32 bits, computed in 32-bit arithmetic wherever that gives the same."""
    done: dict[Expr, Expr] = {}

    def narrow(part: Expr) -> Expr:
        if part not in done:
            match part:
                case Apply(op=Op.ADD | Op.SUB | Op.MUL | Op.NEG):
                    done[part] = build.apply(part.op, *map(narrow, part.args))
                case Apply(op=Op.FLOORDIV | Op.FLOORMOD | Op.MIN | Op.MAX) if fit_int32(part.args, facts):
                    done[part] = build.apply(part.op, *map(narrow, part.args))
                case _:
                    done[part] = build.cast(part, INT32)
        return done[part]

    return narrow(expr)


def fit_int32(exprs: Iterable[Expr], facts: Facts) -> bool:
    lowest, highest = INT32.limits
    return all(lowest <= end <= highest for expr in exprs for end in facts.interval(expr))
