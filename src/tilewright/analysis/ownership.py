"""Whether each thread, iteration or block has elements of its own.

Two instances of an access reach the same element only if they agree on every index. From that, more can be read off, as
the digits of a number can: with `j < 8`, instances that agree on `8 * i + j` agree on `i`, and then on `j`. An agent
owns its element if the variables that name the agent are among what can be read off.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence, Set

from tilewright.analysis.accesses import Access, Span
from tilewright.analysis.facts import Facts
from tilewright.analysis.simplify import simplifier
from tilewright.ir import build
from tilewright.ir.affine import Affine
from tilewright.ir.dtypes import INDEX
from tilewright.ir.expressions import Apply, Buffer, Cast, Const, Expr, Load, Var, static_value
from tilewright.ir.operators import Op

IsFixed = Callable[[Expr, Set[Expr]], bool]
"""Whether an expression has one value in all the instances that agree on some terms."""

_MOST_TRIPS = 1 << 40
"""No loop gets this far, whatever its extent, so a counter's multiples do not wrap."""


def owns(
    indices: Iterable[Expr],
    agents: Collection[Var],
    facts: Facts,
    changing: Container[Var | Buffer] = (),
    constant: Container[Buffer] = (),
) -> bool:
    """Whether no two values of `agents` give the same indices.

    The variables in `changing` may differ between the two as well, and so may any memory that is not `constant`. An
    agent that `facts` has no extent for is the counter of some loop, unless it has limits of its own.
    """

    def is_fixed(expr: Expr, terms: Set[Expr]) -> bool:
        if expr in terms:
            return True
        if isinstance(expr, Var):
            return expr not in agents and expr not in changing
        may_be_stale = isinstance(expr, Load) and expr.buffer not in constant
        return not may_be_stale and all(is_fixed(operand, terms) for operand in expr.operands)

    unbounded = (var for var in agents if not var.limits and facts.interval(var)[1] > _MOST_TRIPS)
    facts = facts.counting((var, build.index(_MOST_TRIPS)) for var in unbounded)
    wanted = {var for var in agents if len(set(facts.interval(var))) > 1}
    return wanted <= determined(indices, facts, is_fixed, enough=wanted)


def owns_boxes(boxes: Sequence[Access], agents: Collection[Var], facts: Facts) -> bool:
    """Whether no two values of `agents` reach the same element, by any of these boxes in one buffer."""
    axes = zip(*(box.spans for box in boxes), strict=True)
    enclosing = [pair for spans in axes for pair in _enclosing(spans)]
    sweeping = {var for _, sweep in enclosing for var in sweep.expr.variables}
    return owns(((start + sweep).expr for start, sweep in enclosing), agents, facts, sweeping)


def _enclosing(spans: Sequence[Span | None]) -> Iterator[tuple[Affine, Affine]]:
    """Ways to reach all of some spans along one axis: a start, and an offset whose variables take every value."""
    if not all(spans):
        return
    by_step = [{runs.step: runs for runs in span.runs} for span in spans if span]
    for step, first in by_step[0].items():
        matching = [runs[step] for runs in by_step if step in runs]
        gaps = [runs.start - first.start for runs in matching]
        if len(matching) == len(spans) and not any(gap.terms for gap in gaps):
            lowest = min(gap.constant for gap in gaps)
            highest = max(gap.constant + runs.length - 1 for gap, runs in zip(gaps, matching, strict=True))
            if highest - lowest < _MOST_TRIPS:
                within, reach = Var("within", limits=(lowest, highest)), (1 << 62) // max(step, 1)
                yield first.start, Affine.of(within) + Affine.of(Var("run", limits=(-reach, reach))) * step


def determined(indices: Iterable[Expr], facts: Facts, is_fixed: IsFixed, enough: Set[Expr] | None = None) -> set[Expr]:
    """The terms, such as `i` or `n // 8`, on which instances agree if they agree on some indices.

    The search stops early once it has found all of `enough`.
    """
    reader, equal = _Reader(facts, is_fixed), list(indices)
    while enough is None or not enough <= reader.found:
        more = {digit for index in equal for digit in reader.digits(reader.moving(index))}
        more |= {implied for term in reader.found for implied in reader.implied(term)}
        if more <= reader.found:
            break
        reader.found |= more
    return reader.found


class _Reader:
    """`found` are the terms on which the instances are known to agree so far."""

    def __init__(self, facts: Facts, is_fixed: IsFixed) -> None:
        self.facts, self.is_fixed, self.simplify = facts, is_fixed, simplifier(facts)
        self.found: set[Expr] = set()

    def moving(self, index: Expr) -> Affine:
        """The part of an index on which the instances may still differ."""
        form = Affine.of(self.simplify(index) if index.operands else index)
        return Affine({atom: n for atom, n in form.terms.items() if not self.is_fixed(atom, self.found)})

    def width(self, form: Affine) -> int:
        lowest, highest = self.facts.form_interval(form)
        return highest - lowest

    def digits(self, form: Affine, modulus: int = 1 << INDEX.bits) -> Iterator[Expr]:
        """Of a form that is known modulo a number. A term that outweighs all lower ones can be read off."""
        terms = sorted(form.terms.items(), key=lambda term: abs(term[1])) if self.width(form) < modulus else []
        while terms:
            atom, factor = terms.pop()
            if abs(factor) <= self.width(Affine(dict(terms))):
                return
            yield atom

    def implied(self, term: Expr) -> Iterable[Expr]:
        """What else the instances agree on, if a term can be undone."""
        match term:
            case Apply(op=Op.FLOORDIV, args=(a, b)) if self._is_divisor(b):
                return [a] if build.apply(Op.FLOORMOD, a, b) in self.found else []
            case Cast(value=value) if value.dtype.is_integer and term.dtype.is_integer:
                return [value] if self.facts.interval(value) == self.facts.interval(term) else []
            case Apply(op=Op.XOR, args=(a, b)):
                return [own for own, other in ((a, b), (b, a)) if self.is_fixed(other, self.found)]
            case Apply(op=Op.ADD | Op.SUB | Op.MUL) if term.dtype.bits >= 32:
                return self.digits(self.moving(widened(term)), 1 << term.dtype.bits)
            case Apply(op=Op.FLOORMOD, args=(a, b)) if self._is_divisor(b):
                return self._digits_modulo(a, b)
            case Apply(op=Op.AND, args=(a, Const(value=mask))) if 0 < mask < _MOST_TRIPS and not mask & (mask + 1):
                return (
                    self.digits(self.moving(widened(a)), min(mask + 1, 1 << a.dtype.bits)) if a.dtype.bits >= 32 else []
                )
        return []

    def _is_divisor(self, expr: Expr) -> bool:
        return self.is_fixed(expr, self.found) and self.facts.proves_at_most(build.ONE, build.cast(expr, INDEX))

    def _digits_modulo(self, dividend: Expr, period: Expr) -> Iterable[Expr]:
        """Where the dividend moves by less than a period, and does not wrap."""
        whole, period = widened(dividend), build.cast(period, INDEX)
        (lowest, highest), (least, most) = self.facts.form_interval(Affine.of(whole)), dividend.dtype.limits
        is_exact, is_power_of_2 = least <= lowest and highest <= most, (static_value(period) or 0).bit_count() == 1
        moving = self.moving(whole)
        fits = self.width(moving) < self.facts.interval(period)[0] or self.facts.proves_in_range(moving.expr, period)
        return self.digits(moving) if fits and (is_exact or is_power_of_2) else []


def widened(expr: Expr) -> Expr:
    """A sum of 32-bit integers as an index, which is the same modulo 2³²."""
    match expr:
        case Apply(op=Op.ADD | Op.SUB | Op.MUL) if expr.dtype.bits == 32:
            return build.apply(expr.op, *map(widened, expr.args))
        case Cast(value=value) if value.dtype.is_integer and min(value.dtype.bits, expr.dtype.bits) >= 32:
            return widened(value)
    return build.cast(expr, INDEX)
