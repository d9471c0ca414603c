"""Canonical index expressions: two spellings of one index become the same node."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from tilewright.analysis.facts import Facts, map_blocks_with_facts
from tilewright.ir import build
from tilewright.ir.affine import Affine, atom_order
from tilewright.ir.dtypes import INDEX, INT32
from tilewright.ir.effects import jumps
from tilewright.ir.expressions import Apply, Cast, Const, Expr
from tilewright.ir.operators import Op
from tilewright.ir.statements import (
    Assert,
    Block,
    DistributedLoop,
    For,
    Function,
    If,
    Parallel,
    Pipeline,
    Stmt,
    Update,
)
from tilewright.ir.traversal import map_parts, substitute, walk

_MAX_PRODUCTS = 4
_MAX_FACTORS = 8
_MAX_WIDENED_DEPTH = 8


def simplifier(facts: Facts) -> Callable[[Expr], Expr]:
    return build.rewriter(lambda expr: _simplify_node(expr, facts), facts.found.simplified)


def simplify(expr: Expr, facts: Facts) -> Expr:
    return facts.found.simplified.get(expr) or simplifier(facts)(expr)


def _simplify_node(expr: Expr, facts: Facts) -> Expr:
    match expr:
        case Cast(value=Cast(value=wide) as narrow) if wide.dtype is expr.dtype is INDEX and narrow.dtype.is_integer:
            lowest, highest = facts.interval(wide)
            if narrow.dtype.limits[0] <= lowest and highest <= narrow.dtype.limits[1]:
                return wide
        case Cast(value=Apply() as narrow) if expr.dtype is INDEX and narrow.dtype is INT32:
            return _widened(narrow, facts) or expr
        case Apply(args=(a, b)) if a.dtype is INDEX:
            expr = _simplify_operator(expr.op, a, b, facts) or expr
        case Apply(op=Op.ADD | Op.SUB, args=(a, Const() as b)) if a.dtype.is_integer:
            return _offset(a, b.value if expr.op is Op.ADD else -b.value)
        case Apply(op=Op.ADD, args=(Const() as b, a)) if a.dtype.is_integer:
            return _offset(a, b.value)
    if expr.dtype is not INDEX:
        return expr
    lowest, highest = facts.interval(expr)
    return build.index(lowest) if lowest == highest else _recombined(Affine.of(expr), facts).expr


def _widened(narrow: Apply, facts: Facts) -> Expr | None:
    """Shifts and masks of indices have 32 bits. Where one cannot wrap, it is an index like any other."""
    if narrow.loads or narrow.depth > _MAX_WIDENED_DEPTH or any(var.dtype is not INDEX for var in narrow.variables):
        return None
    match narrow:
        case Apply(op=Op.SHL | Op.SHR, args=(_, Const(value=bits))) if 0 <= bits < 32:
            pass
        case Apply(op=Op.AND | Op.XOR, args=(_, Const())) | Apply(op=Op.ADD | Op.SUB | Op.MUL):
            pass
        case _:
            return None
    operands = (_simplify_node(build.cast(operand, INDEX), facts) for operand in narrow.args)
    wide = _simplify_node(build.apply(narrow.op, *operands), facts)
    return wide if fit_int32([wide], facts) else None


def _offset(value: Expr, amount: int) -> Expr:
    """`value + amount` in a type narrower than an index, with one constant at most."""
    match value:
        case Apply(op=Op.ADD, args=(inner, Const(value=more))):
            value, amount = inner, amount + more
    return build.apply(Op.ADD, value, build.const(amount, value.dtype))


def _recombined(form: Affine, facts: Facts) -> Affine:
    """x // d * d + x % d is x, and x // d % m * d + x % d is x % (m·d)."""
    for low, factor in form.terms.items():
        if len(form.terms) < 2 or not (parts := _as_remainder(low)):
            continue
        x, divisor = parts
        quotient = Affine.of(simplify(build.floordiv(x, divisor), facts))
        if all(form.terms.get(atom) == weight * factor * divisor for atom, weight in quotient.terms.items()):
            return _recombined(form + (Affine.of(x) - Affine.of(low) - quotient * divisor) * factor, facts)
        for high, weight in form.terms.items():
            if weight == factor * divisor and (digit := _as_remainder(high)) and digit[0] is quotient.expr:
                whole = Affine.of(build.floormod(x, digit[1] * divisor))
                return _recombined(form + (whole - Affine({low: 1, high: divisor})) * factor, facts)
    return form


def _as_remainder(atom: Expr) -> tuple[Expr, int] | None:
    match atom:
        case Apply(op=Op.FLOORMOD, args=(x, Const(value=divisor))) if 1 < divisor < 1 << 31:
            return x, divisor
    return None


def _simplify_operator(op: Op, a: Expr, b: Expr, facts: Facts) -> Expr | None:
    match op, b:
        case (Op.FLOORDIV | Op.FLOORMOD, Const(value=divisor)) if divisor > 0 and facts.is_exact(a):
            return _divide(op, Affine.of(a), divisor, facts)
        case (Op.FLOORDIV | Op.FLOORMOD, _) if facts.is_exact(a):
            return _divide_by_factor(op, Affine.of(a), b, facts)
        case (Op.TRUNCDIV | Op.TRUNCMOD, _) if facts.interval(a)[0] >= 0 and facts.interval(b)[0] >= 0:
            return _simplify_node(build.apply(Op.FLOORDIV if op is Op.TRUNCDIV else Op.FLOORMOD, a, b), facts)
        case (Op.SHL | Op.SHR, Const(value=bits)) if 0 <= bits < 63:
            return _simplify_node((build.mul if op is Op.SHL else build.floordiv)(a, 1 << bits), facts)
        case (Op.AND, Const(value=mask)) if 0 < mask < 1 << 62 and (mask + 1).bit_count() == 1:
            return _simplify_node(build.floormod(a, mask + 1), facts)
        case (Op.XOR, Const(value=bits)) if 0 < bits < 1 << 62:  # It leaves the multiples of a higher bit as they are.
            above, within = Affine.of(a).split(unit := 1 << bits.bit_length())
            return (above * unit + Affine.of(build.apply(op, within.expr, b))).expr if above.terms else None
        case (Op.MUL, _) if not isinstance(a, Const) and not isinstance(b, Const):
            return _multiplied_out(Affine.of(a), Affine.of(b))
        case (Op.MIN | Op.MAX, _):
            for low, high in ((a, b), (b, a)):
                if facts.proves_at_most(low, high):
                    return low if op is Op.MIN else high
            return build.apply(op, *sorted((a, b), key=lambda side: (isinstance(side, Const), atom_order(side))))
        case (Op.LT | Op.LE, _):
            if facts.proves_at_most(a, b, margin=int(op is Op.LT)):
                return build.TRUE
            if facts.proves_at_most(b, a, margin=int(op is Op.LE)):
                return build.FALSE
        case (Op.EQ | Op.NE, _) if a is b or facts.proves_at_most(a, b, 1) or facts.proves_at_most(b, a, 1):
            return build.TRUE if (a is b) == (op is Op.EQ) else build.FALSE
    return None


def factors_of(atom: Expr) -> list[Expr]:
    is_product = isinstance(atom, Apply) and atom.op is Op.MUL
    return [factor for operand in atom.operands for factor in factors_of(operand)] if is_product else [atom]


def _multiplied_out(a: Affine, b: Affine) -> Expr | None:
    """A sum of products of atoms, each in one order, unless that would be long."""
    degree = sum(max((len(factors_of(atom)) for atom in side.terms), default=0) for side in (a, b))
    if len(a.terms) * len(b.terms) > _MAX_PRODUCTS or degree > _MAX_FACTORS:
        return None
    total = Affine(a.terms) * b.constant + Affine(b.terms) * a.constant + a.constant * b.constant
    for (x, m), (y, n) in itertools.product(a.terms.items(), b.terms.items()):
        total += Affine.of(build.product(sorted(factors_of(x) + factors_of(y), key=atom_order))) * (m * n)
    return total.expr


def split_multiples(form: Affine, divisor: Expr) -> tuple[Affine, Affine]:
    """Forms q and r with `form == q·divisor + r`, where r has the terms that are not plainly multiples."""
    if isinstance(divisor, Const) and divisor.value > 0:
        return form.split(divisor.value)
    terms, quotient, rest = Affine.of(divisor).terms, Affine({}), Affine({}, form.constant)
    ((unit, scale),) = terms.items() if len(terms) == 1 and not Affine.of(divisor).constant else [(divisor, 1)]
    for atom, weight in form.terms.items():
        factors = Counter(factors_of(atom))
        factors.subtract(factors_of(unit))
        if weight % scale == 0 and min(factors.values()) >= 0:
            quotient += Affine.of(build.product(factors.elements())) * (weight // scale)
        else:
            rest += Affine.of(atom) * weight
    return quotient, rest


def _divide_by_factor(op: Op, dividend: Affine, divisor: Expr, facts: Facts) -> Expr | None:
    """(q·n + r) // n is q, where r stays below n."""
    quotient, rest = split_multiples(dividend, divisor)
    magnitudes = [max(map(abs, facts.interval(part))) for part in (quotient.expr, divisor)]
    if math.prod(magnitudes) < 1 << 62 and facts.is_exact(quotient.expr) and facts.proves_in_range(rest.expr, divisor):
        return (quotient if op is Op.FLOORDIV else rest).expr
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
    match rest.expr:  # The digits of a number, however they were cut out of it.
        case Apply(op=Op.FLOORDIV, args=(x, Const(value=inner))) if op is Op.FLOORDIV and 0 < inner * divisor < 1 << 62:
            return (quotient + Affine.of(simplify(build.floordiv(x, inner * divisor), facts))).expr
        case Apply(op=Op.FLOORMOD, args=(x, Const(value=outer))) if outer > 0 and outer % divisor == 0:
            if op is Op.FLOORMOD:
                return simplify(build.floormod(x, divisor), facts)
            return (
                quotient + Affine.of(simplify(build.floormod(build.floordiv(x, divisor), outer // divisor), facts))
            ).expr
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


# Puts every index in canonical form, and removes the control flow that this decides.
#
#     for k in range(1):
#         if 4 * i + k < 512:      →      b[i] <- a[i * 4]          (where i < 128)
#             b[i] <- a[4 * (i + k)]
#
# Always legal: nothing is assumed of floats, or of integers that may wrap.


def simplify_function(function: Function) -> Function:
    return replace(function, body=simplify_block(function.body, Facts()))


def simplify_block(block: Block, facts: Facts) -> Block:
    simplify = simplifier(facts)
    return Block(new for stmt in block for new in _simplify_statement(stmt, facts, simplify))


def _simplify_statement(old: Stmt, facts: Facts, simplify: Callable[[Expr], Expr]) -> Iterator[Stmt]:
    head = map_parts(old, simplify)
    if any(facts.interval(extent)[1] <= 0 for _, extent in head.counters):
        return
    if isinstance(head, If) and isinstance(head.condition, Const):
        yield from simplify_block(head.then if head.condition.value else head.otherwise, facts)
        return
    if isinstance(head, For) and head.num_stages is None:
        # A pipelined loop of one trip is about to go, and the loop around it takes over its stages.
        single = (inner for inner in head.body if isinstance(inner, For) and simplify(inner.extent) is build.ONE)
        head = replace(head, num_stages=next((inner.num_stages for inner in single), None))
    stmt = map_blocks_with_facts(head, facts, simplify_block)
    match stmt:
        case DistributedLoop() | Pipeline():  # A layout has an axis for each variable, and a producer needs its loop.
            yield stmt
        case Parallel() if not stmt.body:
            pass
        # A counter that can only be zero has been replaced by zero in the body, but for the shapes of buffers.
        case For() | Parallel() if all(extent is build.ONE for _, extent in stmt.counters) and _can_unwrap(stmt):
            yield from substitute(stmt.body, {var: build.ZERO for var, _ in stmt.counters})
        case Parallel() if kept := [(var, extent) for var, extent in stmt.counters if extent is not build.ONE]:
            yield replace(stmt, vars=tuple(var for var, _ in kept), extents=tuple(extent for _, extent in kept))
        case Assert() if stmt.condition is build.TRUE:
            pass
        case _:
            yield stmt


def _can_unwrap(loop: For | Parallel) -> bool:
    """Outside a `Parallel`, every thread would make its atomic accesses."""
    counts_once = isinstance(loop, Parallel) and any(isinstance(stmt, Update) for stmt in walk(loop.body))
    return not counts_once and not any(jumps(loop.body))
