"""What is known about indices at a point in a program, and what follows from it.

Everything here may answer "not proved" for something true, and never the reverse: bounds checks are dropped on its
word. Indices wrap at 2⁶⁴, so an expression's affine form is trusted only where its interval shows that it cannot.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial

from tilewright.ir.affine import Affine, atom_order
from tilewright.ir.dtypes import BOOL, INDEX
from tilewright.ir.expressions import Apply, Cast, Const, Expr, Select, Var
from tilewright.ir.operators import Op
from tilewright.ir.statements import Block, If, Launch, Stmt
from tilewright.ir.traversal import S, blocks, map_blocks

Interval = tuple[int, int]

_PROOF_STEPS = 48
MOST_TRIPS = 1 << 40
"""No loop gets this far, whatever its extent, so a counter's multiples do not wrap."""


@dataclass
class _Findings:
    """What has been worked out from some facts."""

    intervals: dict[Expr, Interval] = field(default_factory=dict)
    is_exact: dict[Expr, bool] = field(default_factory=dict)
    is_at_most: dict[tuple[Expr, Expr, int], bool] = field(default_factory=dict)
    simplified: dict[Expr, Expr] = field(default_factory=dict)
    inner: dict[Hashable, Facts | None] | None = None
    """By counters or by condition, where facts are shared. None stands for these same facts."""


_shared: ContextVar[_Findings | None] = ContextVar("shared", default=None)


@contextmanager
def sharing_facts() -> Iterator[None]:
    """Inside, the same loops and branches give the same `Facts`, so each pass finds what the earlier ones proved."""
    token = _shared.set(_Findings(inner={}))
    try:
        yield
    finally:
        _shared.reset(token)


class Facts:
    """The extents of the enclosing loops and the conditions of the enclosing branches."""

    def __init__(self, extents: dict[Var, Expr] | None = None, nonnegative: tuple[Affine, ...] = ()) -> None:
        self.extents, self._nonnegative, shared = extents or {}, nonnegative, _shared.get()
        self.found = shared if shared and not extents and not nonnegative else _Findings(inner={} if shared else None)

    def counting(self, counters: Iterable[tuple[Var, Expr]]) -> Facts:
        pairs = tuple(counters)
        return self._inner(pairs, lambda: Facts(self.extents | dict(pairs), self._nonnegative))

    def assuming(self, condition: Expr, holds: bool = True) -> Facts:
        return self._inner(
            (condition, holds), lambda: Facts(self.extents, (*self._nonnegative, *self._consequences(condition, holds)))
        )

    def _inner(self, key: Hashable, make: Callable[[], Facts]) -> Facts:
        if (inner := self.found.inner) is None:
            return make()
        if key not in inner:
            made = make()
            is_new = made.extents != self.extents or len(made._nonnegative) > len(self._nonnegative)
            inner[key] = made if is_new else None
        return inner[key] or self

    def inside(self, stmt: Stmt, block: Block) -> Facts:
        """The facts at the top of one of a statement's blocks."""
        if isinstance(stmt, If):
            return self.assuming(stmt.condition, block is stmt.then)
        return self.counting(stmt.counters)

    def _consequences(self, condition: Expr, holds: bool) -> Iterator[Affine]:
        match condition:
            case Apply(op=Op.NOT, args=(inner,)):
                yield from self._consequences(inner, not holds)
            case Apply(op=Op.AND | Op.OR) if (condition.op is Op.AND) == holds:
                for part in condition.args:
                    yield from self._consequences(part, holds)
            case Select(if_false=Const(value=False)) if holds:
                yield from self._consequences(condition.condition, holds)
                yield from self._consequences(condition.if_true, holds)
            # Memory can change inside the branch, so a condition on it says nothing there.
            case Apply(op=Op.LT | Op.LE) if not condition.loads and (gap := self._gap(*condition.args)) is not None:
                gap -= int(condition.op is Op.LT)
                yield gap if holds else gap * -1 - 1

    def _gap(self, a: Expr, b: Expr) -> Affine | None:
        """b - a, where both are indices that equal their affine forms."""
        if a.dtype is INDEX and self.is_exact(a) and self.is_exact(b):
            return Affine.of(b) - Affine.of(a)
        return None

    def is_exact(self, expr: Expr) -> bool:
        """Whether an index equals its affine form outright, not only modulo 2⁶⁴."""
        if (is_exact := self.found.is_exact.get(expr)) is None:
            is_exact = self.found.is_exact[expr] = _within(self.form_interval(Affine.of(expr)), INDEX.limits)
        return is_exact

    def form_interval(self, form: Affine) -> Interval:
        lowest = highest = form.constant
        for atom, factor in form.terms.items():
            low, high = self.interval(atom)
            lowest += factor * (low if factor > 0 else high)
            highest += factor * (high if factor > 0 else low)
        return lowest, highest

    def interval(self, expr: Expr) -> Interval:
        """Constant bounds on the value of an integer or boolean expression."""
        if (found := self.found.intervals.get(expr)) is None:
            found, limits = self._unwrapped_interval(expr), expr.dtype.limits
            found = self.found.intervals[expr] = found if found and _within(found, limits) else limits
        return found

    def _unwrapped_interval(self, expr: Expr) -> Interval | None:
        match expr:
            case Const():
                return int(expr.value), int(expr.value)
            case Var() if expr in self.extents:
                return 0, max(0, self.interval(self.extents[expr])[1] - 1)
            case Var(limits=(0, int(most)), serial=-1) if Affine({expr: 1}, -1) in self._nonnegative:
                return 1, most  # A size that is known not to be zero.
            case Var():
                return expr.limits
            case Cast() if not expr.value.dtype.is_float:
                return self.interval(expr.value)
            case Select():
                ends = (*self.interval(expr.if_true), *self.interval(expr.if_false))
                return min(ends), max(ends)
            case Apply() if expr.dtype is INDEX and expr not in Affine.of(expr).terms:
                return self.form_interval(Affine.of(expr))
            case Apply(op=Op.MUL, args=(a, b)) if expr.dtype is INDEX and (reach := self._reach(b, a)) is not None:
                corners = [x * y for x in self.interval(a) for y in self.interval(b)]
                return max(min(corners), -reach), min(max(corners), reach)
            case Apply(args=(a, b)) if expr.dtype is not BOOL:
                return _operator_interval(expr.op, self.interval(a), self.interval(b))
        return None

    def _reach(self, counter: Expr, step: Expr) -> int | None:
        """A bound on |counter · step|, where the counter's extent is about a distance over a multiple of `step`."""
        if not isinstance(counter, Var) or counter not in self.extents:
            return None
        extent = Affine.of(self.extents[counter])
        for atom, weight in extent.terms.items():
            if isinstance(atom, Apply) and atom.op is Op.FLOORDIV and abs(weight) == 1:
                divisor, rest = Affine.of(atom.args[1]), self.form_interval(extent - Affine({atom: weight}))
                if divisor.terms.keys() == {step} and not divisor.constant and self.is_exact(atom.args[1]):
                    distance, stride, more = (
                        max(map(abs, x)) for x in (self.interval(atom.args[0]), self.interval(step), rest)
                    )
                    return distance + stride * (more + 1)
        return None

    def proves_at_most(self, a: Expr, b: Expr, margin: int = 0) -> bool:
        """Whether a + margin <= b."""
        if (is_proved := self.found.is_at_most.get(key := (a, b, margin))) is None:
            gap = self._gap(a, b)
            is_proved = self.found.is_at_most[key] = gap is not None and self.proves_nonnegative(gap - margin)
        return is_proved

    def proves_in_range(self, position: Expr, size: Expr) -> bool:
        form = Affine.of(position)
        return self.is_exact(size) and all(map(self.proves_nonnegative, (form, Affine.of(size) - form - 1)))

    def proves_nonnegative(self, form: Affine) -> bool:
        """Eliminate one atom at a time, innermost first, against the inequalities known for it."""
        return self._prove(form, iter(range(_PROOF_STEPS)))

    def _prove(self, goal: Affine, steps: Iterator[int]) -> bool:
        lowest, highest = self.form_interval(goal)
        if lowest >= 0 or highest < 0 or next(steps, None) is None:
            return lowest >= 0
        atom = max(goal.terms, key=atom_order)
        factor = goal.terms[atom]
        if cases := self._cases(atom, factor):
            return all(self._prove(goal + (case - Affine.of(atom)) * factor, steps) for case in cases)
        for known in self._inequalities(atom):
            weight = known.terms.get(atom, 0)
            # w·goal >= f·known >= 0 would do, and as goal is an integer, anything above -w is enough.
            if weight * factor > 0 and self._prove(goal * abs(weight) - known * abs(factor) + (abs(weight) - 1), steps):
                return True
        return False

    def _cases(self, atom: Expr, factor: int) -> list[Affine]:
        """The values that an atom can take, where the goal needs to hold for each."""
        worst = Op.MIN if factor > 0 else Op.MAX
        if isinstance(atom, Apply) and atom.op is worst and all(map(self.is_exact, atom.args)):
            return [Affine.of(arg) for arg in atom.args]
        return []

    def _inequalities(self, atom: Expr) -> Iterator[Affine]:
        """Forms in `atom` that are known to be nonnegative."""
        itself = Affine.of(atom)
        yield from [known for known in reversed(self._nonnegative) if atom in known.terms]
        match atom:
            case Var() if atom in self.extents and self.is_exact(self.extents[atom]):
                yield Affine.of(self.extents[atom]) - itself - 1
            case Apply(op=Op.FLOORDIV, args=(a, Const(value=divisor))) if divisor > 0 and self.is_exact(a):
                yield Affine.of(a) - itself * divisor
                yield itself * divisor - Affine.of(a) + (divisor - 1)
            case Apply(op=Op.FLOORMOD, args=(_, b)) if self.interval(b)[0] > 0 and self.is_exact(b):
                yield Affine.of(b) - itself - 1
            case Apply(op=Op.MIN | Op.MAX):
                for arg in filter(self.is_exact, atom.args):
                    yield (Affine.of(arg) - itself) * (1 if atom.op is Op.MIN else -1)
        lowest, highest = self.interval(atom)
        yield itself - lowest
        yield itself * -1 + highest


def _within(inner: Interval, outer: Interval) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def _operator_interval(op: Op, a: Interval, b: Interval) -> Interval | None:
    match op:
        case Op.ADD:
            return a[0] + b[0], a[1] + b[1]
        case Op.SUB:
            return a[0] - b[1], a[1] - b[0]
        case Op.MUL:
            corners = [x * y for x in a for y in b]
            return min(corners), max(corners)
        case Op.FLOORDIV if b[0] >= 0:
            corners = [x // max(y, 1) for x in a for y in b] + ([0] if b[0] == 0 else [])
            return min(corners), max(corners)
        case Op.FLOORMOD if b[0] >= 0:
            return 0, max(b[1] - 1, 0)
        case Op.MIN:
            return min(a[0], b[0]), min(a[1], b[1])
        case Op.MAX:
            return max(a[0], b[0]), max(a[1], b[1])
        case Op.SHR if a[0] >= 0 and b[0] >= 0:
            return 0, a[1] >> b[0]
        case Op.XOR | Op.OR if a[0] >= 0 and b[0] >= 0:
            return 0, (1 << max(a[1], b[1]).bit_length()) - 1
        case Op.AND if a[0] >= 0 or b[0] >= 0:
            return 0, min(highest for lowest, highest in (a, b) if lowest >= 0)
    return None


def map_blocks_with_facts(stmt: S, facts: Facts, rewrite: Callable[[Block, Facts], Iterable[Stmt]]) -> S:
    return map_blocks(stmt, lambda inner: rewrite(inner, facts.inside(stmt, inner)))


def rewrite_blocks(block: Block, facts: Facts, rule: Callable[[Block, Facts], Iterable[Stmt]]) -> Block:
    """Replace each block by what `rule` gives for it and the facts at its top, innermost first."""
    descend = partial(rewrite_blocks, rule=rule)
    return Block(rule(Block(map_blocks_with_facts(stmt, facts, descend) for stmt in block), facts))


def walk_with_facts(block: Iterable[Stmt], facts: Facts) -> Iterator[tuple[Stmt, Facts]]:
    for stmt in block:
        yield stmt, facts
        for inner in blocks(stmt):
            yield from walk_with_facts(inner, facts.inside(stmt, inner))


def launches_with_facts(block: Block, facts: Facts) -> Iterator[tuple[Launch, Facts]]:
    """The launches in a function's body, each with the facts outside it."""
    for stmt in block:
        if isinstance(stmt, Launch):
            yield stmt, facts
        else:
            for inner in blocks(stmt):
                yield from launches_with_facts(inner, facts.inside(stmt, inner))
