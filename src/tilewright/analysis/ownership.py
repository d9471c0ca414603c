"""Whether each thread, iteration or block has elements of its own.

Two instances of an access reach the same element only if they agree on every index. From that, more can be read off, as
the digits of a number can: with `j < 8`, instances that agree on `8 * i + j` agree on `i`, and then on `j`. An agent
owns its element if the variables that name the agent are among what can be read off.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence, Set

from tilewright.analysis.accesses import Access, Span, accesses
from tilewright.analysis.facts import MOST_TRIPS, Facts
from tilewright.analysis.simplify import factors_of, simplifier, split_multiples
from tilewright.analysis.uniformity import Uniformity
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.affine import Affine
from tilewright.ir.dtypes import INDEX
from tilewright.ir.effects import buffers_read, buffers_written
from tilewright.ir.expressions import Apply, Buffer, Cast, Const, Expr, Load, Var, static_value
from tilewright.ir.operators import Op
from tilewright.ir.traversal import blocks

IsFixed = Callable[[Expr, Set[Expr]], bool]
"""Whether an expression has one value in all the instances that agree on some terms."""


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

    unbounded = (var for var in agents if not var.limits and facts.interval(var)[1] > MOST_TRIPS)
    facts = facts.counting((var, build.index(MOST_TRIPS)) for var in unbounded)
    wanted = {var for var in agents if len(set(facts.interval(var))) > 1}
    return wanted <= determined(indices, facts, is_fixed, enough=wanted)


def owns_boxes(boxes: Sequence[Access], agents: Collection[Var], facts: Facts, changing: Iterable[Var] = ()) -> bool:
    """Whether no two values of `agents` reach the same element, by any of these boxes in one buffer."""
    axes = zip(*(box.spans for box in boxes), strict=True)
    enclosing = [pair for spans in axes for pair in _enclosing(spans)]
    sweeping = {var for _, sweep in enclosing for var in sweep.expr.variables}
    return owns(((start + sweep).expr for start, sweep in enclosing), agents, facts, sweeping.union(changing))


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
            if highest - lowest < 1 << 62:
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
        """The terms that can be read off a form known modulo a number: each that outweighs all the smaller ones."""
        terms = sorted(form.terms.items(), key=lambda term: abs(term[1])) if self.width(form) < modulus else []
        while terms and abs(terms[-1][1]) > self.width(Affine(dict(terms[:-1]))):
            yield terms.pop()[0]
        yield from self._around_strides(Affine(dict(terms)))

    def _around_strides(self, form: Affine) -> Iterator[Expr]:
        """With `j < n`, instances that agree on `n * i + j` agree on `i` and on `j`, though `n` is no constant."""
        for atom, weight in form.terms.items() if not any(map(self._may_wrap, form.terms)) else ():
            fixed = [factor for factor in factors_of(atom) if self.is_fixed(factor, self.found)]
            stride = build.product([*fixed, abs(weight)])
            if fixed and self.facts.is_exact(stride):
                quotient, rest = split_multiples(form, stride)
                if self.facts.proves_in_range(rest.expr, stride):
                    yield from (quotient.expr, rest.expr)

    def _may_wrap(self, product: Expr) -> bool:
        is_product = isinstance(product, Apply) and product.op is Op.MUL
        return is_product and (
            self.facts.interval(product) == INDEX.limits or any(map(self._may_wrap, product.operands))
        )

    def implied(self, term: Expr) -> Iterable[Expr]:
        """What else the instances agree on, if a term can be undone."""
        match term:
            case Apply(op=Op.FLOORDIV, args=(a, b)) if self._is_divisor(b):
                return [a] if build.apply(Op.FLOORMOD, a, b) in self.found else []
            case Cast(value=value) if value.dtype.is_integer and term.dtype.is_integer:
                return [value] if self.facts.interval(value) == self.facts.interval(term) else []
            case Apply(op=Op.XOR, args=(a, b)):
                return [own for own, other in ((a, b), (b, a)) if self.is_fixed(other, self.found)]
            case Apply(op=Op.ADD | Op.SUB | Op.MUL) if term.dtype is INDEX:
                return self.digits(self.moving(term))
            case Apply(op=Op.ADD | Op.SUB | Op.MUL) if term.dtype.bits == 32:
                return self.digits(self.moving(as_index_mod_2_32(term)), 1 << 32)
            case Apply(op=Op.FLOORMOD, args=(a, b)) if self.is_fixed(b, self.found):
                return self._digits_modulo(a, b)
            case Apply(op=Op.AND, args=(a, Const(value=mask))) if mask > 0 and not mask & (mask + 1):
                return self._digits_modulo(a, build.index(mask + 1)) if mask < INDEX.limits[1] else []
        return []

    def _is_divisor(self, expr: Expr) -> bool:
        return self.is_fixed(expr, self.found) and self.facts.proves_at_most(build.ONE, build.cast(expr, INDEX))

    def _digits_modulo(self, dividend: Expr, period: Expr) -> Iterable[Expr]:
        """The terms that a remainder determines. There are none unless the dividend varies by less than the period."""
        whole, constant = as_index_mod_2_32(dividend), static_value(period := build.cast(period, INDEX)) or 0
        is_exact = self.facts.interval(dividend) == self.facts.form_interval(Affine.of(whole))
        survives_wrapping = constant.bit_count() == 1 and constant <= 1 << 32
        moving = self.moving(whole)
        fits = self.width(moving) < self.facts.interval(period)[0] or self._is_below(moving.expr, period)
        return self.digits(moving) if fits and (is_exact or survives_wrapping) else []

    def _is_below(self, index: Expr, bound: Expr) -> bool:
        """Whether 0 <= index < bound. For `x // d` that follows from `x < bound * d`."""
        if self.facts.proves_in_range(index, bound):
            return True
        match index:
            case Apply(op=Op.FLOORDIV, args=(dividend, divisor)) if self._is_divisor(divisor):
                sizes = (max(map(abs, self.facts.interval(part))) for part in (bound, divisor))
                return math.prod(sizes) < 1 << 62 and self._is_below(dividend, self.simplify(build.mul(bound, divisor)))
        return False


def as_index_mod_2_32(expr: Expr) -> Expr:
    """A sum of 32-bit integers as an index, which is the same modulo 2³²."""
    match expr:
        case Apply(op=Op.ADD | Op.SUB | Op.MUL) if expr.dtype.bits == 32:
            return build.apply(expr.op, *map(as_index_mod_2_32, expr.args))
        case Cast(value=value) if value.dtype.is_integer and min(value.dtype.bits, expr.dtype.bits) >= 32:
            return as_index_mod_2_32(value)
    return build.cast(expr, INDEX)


def reads_before_writing(function: s.Function, source: Buffer, target: Buffer) -> bool:
    """Whether each element of `source` is last read before that of `target` is written, so both can be one array."""

    def holds(block: Iterable[s.Stmt], facts: Facts, per_thread: set[Var]) -> bool:
        has_written = False
        for stmt in block:
            reads, writes = source in buffers_read([stmt]), target in buffers_written([stmt])
            if reads and (has_written or (writes and not holds_within(stmt, facts, per_thread))):
                return False
            has_written |= writes
        return True

    def holds_within(stmt: s.Stmt, facts: Facts, per_thread: set[Var]) -> bool:
        """A statement with no blocks reads all that it needs before it writes."""
        if isinstance(stmt, s.While):
            return False
        if isinstance(stmt, s.Launch):
            per_thread = {name for name in Uniformity.of(stmt).varying if isinstance(name, Var)}
        facts, inner = facts.counting(stmt.counters), [nested for block in blocks(stmt) for nested in block]
        if stmt.counters:
            boxes = [box for box in accesses(inner, facts, per_thread) if box.buffer in (source, target)]
            if not owns_boxes(boxes, dict(stmt.counters), facts):
                return False
        return holds(inner, facts, per_thread)

    return holds(function.body, Facts(), set())
