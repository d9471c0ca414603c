"""Whether some statements write every element of a buffer, however they share the work out.

For an element `x`, each write is solved for the iteration that would reach it. `Y[b * 128 + i]` gives `b = x // 128`
and `i = x % 128`, and so a condition on `x`: that both are within their loops, and pass any `if` around the write.
The buffer is covered if, for every `x`, the condition of some write is proved to hold.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tilewright.analysis.facts import Facts
from tilewright.analysis.instances import Instances
from tilewright.analysis.roles import as_sequential
from tilewright.analysis.simplify import factors_of, simplify
from tilewright.ir import build
from tilewright.ir.affine import Affine
from tilewright.ir.dtypes import BOOL, INDEX
from tilewright.ir.effects import buffers_read, has_exit, jumps
from tilewright.ir.expressions import Apply, Buffer, Const, Expr, Select, Var, static_shape, static_value
from tilewright.ir.operators import Array, Op
from tilewright.ir.statements import (
    Atomic,
    Block,
    Break,
    Continue,
    Exit,
    For,
    Function,
    If,
    Launch,
    Parallel,
    Region,
    Stmt,
    Store,
    TileOp,
)
from tilewright.ir.traversal import bound_variables, walk

_FEW_SWEEPS, _MAX_SWEEPS = 4, 128
_SPLITS_PER_SWEEP = 8
_MAX_ENUMERATED = 1 << 18

Counters = tuple[tuple[Var, Expr], ...]


class _Guard(NamedTuple):
    """One side of an `if`, which lies inside the first `depth` counters."""

    branch: If
    holds: bool
    depth: int


class Sweep(NamedTuple):
    """A region that is written for every value of some counters that passes some guards."""

    region: Region
    counters: Counters = ()
    guards: tuple[_Guard, ...] = ()


def overwrites(stmt: Stmt, buffer: Buffer) -> bool:
    """Whether a statement writes all of a buffer, and reads none of it."""
    is_read = buffer.memory in buffers_read([stmt])
    return not is_read and covers(list(sure_writes([stmt])), buffer, bound_variables([stmt]))


def shows_old_contents(function: Function, tensor: Buffer, is_returned: bool) -> bool:
    """Whether a tensor may be read, or else returned, before all of it has been written."""
    if not is_returned and tensor not in buffers_read(function.body):
        return False
    block = list(_before_reading(as_sequential(function).body, tensor))
    sweeps = [sweep for sweep in sure_writes(block) if sweep.region.buffer.memory is tensor]
    views = dict.fromkeys(sweep.region.buffer for sweep in sweeps)
    inner = bound_variables(block)
    return not any(_bits(view) is _bits(tensor) and covers(sweeps, view, inner) for view in views)


def _before_reading(block: Block, tensor: Buffer) -> Iterator[Stmt]:
    """To read what another block of the same launch writes is a race, unless atomics order the two."""
    for stmt in block:
        if tensor not in buffers_read([stmt]):
            yield stmt
            continue
        if isinstance(stmt, Launch) and not any(isinstance(inner, Atomic) for inner in walk(stmt.body)):
            yield replace(stmt, body=Block(_before_reading(stmt.body, tensor)))
        return


def _bits(buffer: Buffer) -> Expr:
    return simplify(build.product([*buffer.shape, buffer.dtype.bits]), Facts())


def sure_writes(block: Iterable[Stmt], counters: Counters = (), guards: tuple[_Guard, ...] = ()) -> Iterator[Sweep]:
    for stmt in block:
        match stmt:
            case Store() | TileOp():
                yield from (Sweep(region, counters, guards) for region in stmt.writes)
            case If():
                for side, holds in ((stmt.then, True), (stmt.otherwise, False)):
                    yield from sure_writes(side, counters, (*guards, _Guard(stmt, holds, len(counters))))
            case Launch():
                inner = (*counters, *stmt.counters, (stmt.thread, build.index(stmt.threads)))
                yield from sure_writes(stmt.body, inner, guards)
                continue
            case For() | Parallel() if not _may_end_thread(stmt.body):
                inner, breaks = (*counters, *stmt.counters), [s for s in stmt.body if _may_break(s)]
                if all(_keeps_breaking(branch, stmt, Facts().counting(inner)) for branch in breaks):
                    unbroken = (_Guard(branch, False, len(inner)) for branch in breaks if isinstance(branch, If))
                    yield from sure_writes(stmt.body, inner, (*guards, *unbroken))
        if any(jumps([stmt])) or _may_end_thread([stmt]):
            if not _leaves_if_true(stmt):
                return
            assert isinstance(stmt, If)
            guards = (*guards, _Guard(stmt, False, len(counters)))


def _may_end_thread(block: Iterable[Stmt]) -> bool:
    """Whether a thread may return in a block that holds no launch."""
    return not any(isinstance(stmt, Launch) for stmt in walk(block)) and has_exit(block)


def _may_break(stmt: Stmt) -> bool:
    return any(isinstance(jump, Break) for jump in jumps([stmt]))


def _leaves_if_true(stmt: Stmt) -> bool:
    """Whether it is an `if` that control gets past whenever its condition is false."""
    return isinstance(stmt, If) and not any(isinstance(s, Break | Continue | Exit) for s in walk(stmt.otherwise))


def _keeps_breaking(stmt: Stmt, loop: For | Parallel, facts: Facts) -> bool:
    """Whether it is a test that would leave every later iteration too, as `if tile >= tiles: break` would."""
    match stmt, loop:
        case If(condition=Apply(op=Op.LT | Op.LE, args=(low, high))), For() if low.dtype is INDEX:
            gap = Affine.of(high) - Affine.of(low)
            is_steady = not stmt.condition.loads and stmt.condition.variables.isdisjoint(bound_variables(loop.body))
            is_exact = facts.is_exact(low) and facts.is_exact(high)
            return _leaves_if_true(stmt) and is_steady and is_exact and (gap.step(loop.var) or 0) > 0
    return False


def covers(sweeps: Sequence[Sweep], buffer: Buffer, inner: set[Var]) -> bool:
    """`inner` are the variables that the writing statements bind. The others keep their values meanwhile."""
    sweeps = [sweep for sweep in sweeps if sweep.region.buffer is buffer][:_MAX_SWEEPS]
    if any(sweep.region.is_whole and not sweep.counters and not sweep.guards for sweep in sweeps):
        return True
    counts = [static_shape((*sweep.region.shape, *(extent for _, extent in sweep.counters))) for sweep in sweeps]
    if None not in counts and sum(math.prod(count or ()) for count in counts) < (buffer.static_size or 0):
        return False
    # Solving is quadratic in the sweeps, and enumerating is linear in the elements.
    if len(sweeps) > _FEW_SWEEPS:
        return _enumeration_covers(sweeps, buffer) or _solution_covers(sweeps, buffer, inner)
    return _solution_covers(sweeps, buffer, inner) or _enumeration_covers(sweeps, buffer)


def _solution_covers(sweeps: Sequence[Sweep], buffer: Buffer, inner: set[Var]) -> bool:
    element = [Var("x") for _ in buffer.shape]
    facts = Facts().counting(zip(element, buffer.shape, strict=True))
    sizes = [size for extent in buffer.shape for size in factors_of(extent) if facts.interval(size)[0] >= 0]
    for test in (*map(build.less, element, buffer.shape), *(build.less(0, size) for size in sizes)):
        facts = facts.assuming(test)
    # Simplifying finds the digits in shifts and masks, but can hide that two indices are digits of one number.
    for simplifies in (True, False):
        outcomes: dict[Hashable, Var] = {}
        cases = [_Inverse(sweep, inner, facts, outcomes, simplifies).reaches(element) for sweep in sweeps]
        if _one_holds(cases, facts, iter(range(_SPLITS_PER_SWEEP * len(cases)))):
            return True
    return False


def _enumeration_covers(sweeps: Sequence[Sweep], buffer: Buffer) -> bool:
    """Marks each element that is written. This serves a small buffer with unsolved indices, such as a swizzle."""
    if not (shape := static_shape(buffer.shape)) or math.prod(shape) > _MAX_ENUMERATED:
        return False
    reached = np.zeros(shape, bool)
    for indices in filter(None, map(_elements, sweeps)):
        inside = np.all([(index >= 0) & (index < size) for index, size in zip(indices, shape, strict=True)], axis=0)
        reached[tuple(index[inside] for index in indices)] = True
    return bool(reached.all())


def _elements(sweep: Sweep) -> list[Array] | None:
    """An array of indices for each axis, where they follow from the counters alone."""
    position = [Var("x") for _ in sweep.region.shape]
    counters = dict([*sweep.counters, *zip(position, sweep.region.shape, strict=True)])
    if sweep.guards or (extents := static_shape(tuple(counters.values()))) is None or min(extents, default=1) < 1:
        return None
    indices = sweep.region.indices(position)
    used = {
        var: np.arange(n) for var, n in zip(counters, extents, strict=True) if any(var in i.variables for i in indices)
    }
    is_known = all(not index.loads and index.variables <= used.keys() for index in indices)
    if not is_known or math.prod(map(len, used.values())) > _MAX_ENUMERATED:
        return None
    return list(map(Instances(used, ()), indices))


def _one_holds(cases: Iterable[Expr], facts: Facts, splits: Iterator[int]) -> bool:
    """A test that is not decided is tried both ways, for as long as there are `splits` left."""
    undecided = [case for case in (simplify(case, facts) for case in cases) if case is not build.FALSE]
    if build.TRUE in undecided or not undecided or next(splits, None) is None:
        return build.TRUE in undecided
    test = undecided[0]
    while isinstance(test, Select) or (isinstance(test, Apply) and test.op in (Op.AND, Op.OR, Op.NOT)):
        test = test.operands[0]
    return all(
        _one_holds(
            (build.substitute(case, {test: build.const(holds, BOOL)}) for case in undecided),
            facts.assuming(test, holds),
            splits,
        )
        for holds in (False, True)
    )


class _Unsolved(Exception):
    pass


class _Digit(NamedTuple):
    """`number // unit % radix` is to be `value`. The highest has no radix."""

    unit: Expr
    radix: Expr | None
    value: Expr


class _Inverse:
    """Finds an iteration in which a sweep writes an element. The search only has to be right when its `needs` hold.

    `outcomes` names the tests that depend on data, each for one `if` in one iteration.
    """

    def __init__(
        self, sweep: Sweep, inner: set[Var], facts: Facts, outcomes: dict[Hashable, Var], simplifies: bool
    ) -> None:
        self._sweep, self._facts, self._outcomes, self._simplifies = sweep, facts, outcomes, simplifies
        self._position = [Var("p") for _ in sweep.region.shape]
        self._extents = dict([*sweep.counters, *zip(self._position, sweep.region.shape, strict=True)])
        self._inside = facts.counting(self._extents.items())
        self._opaque = inner - self._extents.keys()
        self._values: dict[Expr, Expr] = {}
        self._digits: dict[Expr, list[_Digit]] = {}
        self._in_range: set[Expr] = set()
        self._needs: list[Expr] = []

    def reaches(self, element: Sequence[Expr]) -> Expr:
        try:
            for index, wanted in zip(self._sweep.region.indices(self._position), element, strict=True):
                self._solve(self._plain(index), wanted)
            tests = [guard for guard in self._sweep.guards if not self._solves(guard)]
            while self._digits:
                self._join(max(self._digits, key=lambda number: number.depth))
            values: dict[Expr, Expr] = {var: self._values.get(var, build.ZERO) for var in self._extents}
            for var in (var for var in self._extents if var not in self._in_range):
                self._require_below(values[var], build.substitute(self._plain(self._extents[var]), values))
        except _Unsolved:
            return build.FALSE
        return build.all_of([*self._needs, *(self._passes(guard, values) for guard in tests)])

    def _is_known(self, expr: Expr) -> bool:
        return not expr.loads and expr.variables.isdisjoint(self._opaque)

    def _plain(self, expr: Expr) -> Expr:
        if not self._is_known(expr):
            raise _Unsolved
        return simplify(expr, self._inside) if self._simplifies else expr

    def _is_free(self, expr: Expr) -> bool:
        unsolved = (var in self._extents and var not in self._values for var in expr.variables)
        return expr not in self._values and any(unsolved)

    def _known(self, expr: Expr) -> Expr:
        if self._is_free(expr):
            raise _Unsolved
        return self._values.get(expr) or build.substitute(expr, self._values)

    def _require_below(self, value: Expr, limit: Expr) -> None:
        """A division on either side is multiplied out, which lets the digits of an element join up again."""
        if isinstance(value, Apply) and value.op is Op.FLOORMOD and value.args[1] is limit:
            self._needs.append(build.less(0, limit))
            return
        self._needs.append(build.at_most(0, value))
        gap = Affine.of(limit) - Affine.of(value) - 1
        for atom, factor in gap.terms.items():
            if isinstance(atom, Apply) and atom.op is Op.FLOORDIV:
                (dividend, divisor), rest = atom.args, (gap - Affine({atom: factor})).expr
                if factor == 1 and atom in Affine.of(limit).terms:
                    self._needs.append(build.less(0, divisor))
                    gap = Affine.of(build.add(dividend, build.mul(rest, divisor)))
                    break
                if factor == -1 and not isinstance(divisor, Const):
                    self._needs.append(build.less(0, divisor))
                    gap = Affine.of(build.sub(build.mul(build.add(rest, 1), divisor), dividend)) - 1
                    break
        self._needs.append(self._is_nonnegative(gap))

    def _is_nonnegative(self, form: Affine) -> Expr:
        """The test that a form is at least zero, or false if the form may wrap."""
        expr = simplify(form.expr, self._facts)
        return build.at_most(0, expr) if self._facts.is_exact(expr) else build.FALSE

    def _solve(self, expr: Expr, wanted: Expr) -> None:
        """Each free term takes as much of what is wanted as it can, the heaviest first."""
        form, rest = Affine.of(expr), Affine.of(wanted)
        terms: list[tuple[Expr, int, list[Expr]]] = []
        for atom, factor in form.terms.items():
            if not self._is_free(atom):
                rest -= Affine.of(self._known(atom)) * factor
                continue
            free, *scales = sorted(factors_of(atom), key=self._is_free, reverse=True)
            terms.append((free, factor, list(map(self._known, scales))))
        terms.sort(key=lambda term: (len(term[2]), abs(term[1])), reverse=True)
        left, offset = rest.expr, form.constant
        for atom, factor, scales in (term for term in terms if term[1] < 0):  # It counts down from its last value.
            left = build.add(left, build.product([self._last(atom), -factor, *scales]))
        for position, (atom, factor, scales) in enumerate(terms):
            weight, lower = build.product([abs(factor), *scales]), terms[position + 1 :]
            span = self._inside.form_interval(Affine({term[0]: abs(term[1]) for term in lower}))[1]
            # An offset that cannot carry is kept apart, so that writes that interleave are tests of one remainder.
            whole, offset = divmod(offset, abs(factor))
            if scales or any(term[2] for term in lower) or offset + span >= abs(factor):
                left, whole, offset = build.sub(left, whole * abs(factor) + offset), 0, 0
            self._needs.append(build.less(0, weight))
            value = build.sub(build.floordiv(left, weight), whole)
            self._assign(atom, value if factor > 0 else build.sub(self._last(atom), value))
            left = build.floormod(left, weight)
        self._needs += [build.at_most(offset, left), build.at_most(left, offset)]

    def _last(self, counter: Expr) -> Expr:
        if not isinstance(counter, Var):
            raise _Unsolved
        return build.sub(self._known(self._plain(self._extents[counter])), 1)

    def _assign(self, atom: Expr, value: Expr) -> None:
        if not self._is_free(atom):  # It is a factor of two terms.
            raise _Unsolved
        if not isinstance(atom, Var):
            number: Any = atom
            unit, radix = build.index(1), None
            if isinstance(number, Apply) and number.op is Op.FLOORMOD:
                number, radix = number.args[0], self._divisor(number.args[1])
            while isinstance(number, Apply) and number.op is Op.FLOORDIV:
                number, unit = number.args[0], simplify(build.mul(unit, self._divisor(number.args[1])), self._facts)
            if number is atom:
                raise _Unsolved
            self._digits.setdefault(number, []).append(_Digit(unit, radix, value))
        self._values[atom] = value

    def _divisor(self, expr: Expr) -> Expr:
        divisor = simplify(self._known(expr), self._facts)
        self._needs.append(build.less(0, divisor))
        return divisor

    def _join(self, number: Expr) -> None:
        """Solve for a number from its digits. Those that nothing asked for are zero."""
        digits, total, reach = self._digits.pop(number), build.index(0), build.index(1)
        digits.sort(key=lambda digit: (len(digit.unit.variables), digit.unit.tree_size, static_value(digit.unit) or 0))
        for digit in digits:
            if _quotient(digit.unit, reach) is None or (digit.radix is None and digit is not digits[-1]):
                raise _Unsolved
            total = build.add(total, build.mul(digit.value, digit.unit))
            self._needs.append(build.at_most(0, digit.value))
            if digit.radix is not None:
                self._needs.append(build.less(digit.value, digit.radix))
                reach = simplify(build.mul(digit.unit, digit.radix), self._facts)
        # The index algebra cannot compare products of sizes, but the highest digit alone decides this range.
        if isinstance(number, Var) and self._is_free(number) and not self._is_free(self._extents[number]):
            extent = simplify(self._known(self._plain(self._extents[number])), self._facts)
            if (limit := _quotient(extent, digits[-1].unit)) is not None:
                self._needs.append(build.less(digits[-1].value, limit))
                self._in_range.add(number)
        self._solve(number, total)

    def _solves(self, guard: _Guard) -> bool:
        """A test such as `thread == 0` settles a counter that the indices leave open."""
        match guard.branch.condition:
            case Apply(op=Op.EQ, args=(a, b)) as test if guard.holds and a.dtype is INDEX and self._is_known(test):
                if self._is_free(difference := self._plain(build.sub(a, b))):
                    self._solve(difference, build.ZERO)
                    return True
        return False

    def _passes(self, guard: _Guard, values: dict[Expr, Expr]) -> Expr:
        if self._is_known(condition := guard.branch.condition):
            test = build.rewriter(_without_equalities)(build.substitute(condition, values))
        else:
            iteration = (simplify(values[var], self._facts) for var, _ in self._sweep.counters[: guard.depth])
            test = self._outcomes.setdefault((guard.branch, *iteration), Var("outcome", BOOL))
        return test if guard.holds else build.negate(test)


def _quotient(product: Expr, divisor: Expr) -> Expr | None:
    """Where one product divides another, factor by factor."""
    (scale, own), (other_scale, others) = _monomial(product), _monomial(divisor)
    for factor in others:
        if factor not in own:
            return None
        own.remove(factor)
    return build.product([scale // other_scale, *own]) if other_scale > 0 and scale % other_scale == 0 else None


def _monomial(expr: Expr) -> tuple[int, list[Expr]]:
    """A constant, and the factors that it multiplies."""
    form = Affine.of(expr)
    if len(form.terms) != 1 or form.constant:
        return (form.constant, []) if not form.terms else (1, [expr])
    ((atom, scale),) = form.terms.items()
    return scale, factors_of(atom)


def _without_equalities(expr: Expr) -> Expr:
    """Only inequalities can be assumed."""
    match expr:
        case Apply(op=Op.EQ | Op.NE, args=(a, b)) if a.dtype is INDEX:
            equal = build.all_of([build.at_most(a, b), build.at_most(b, a)])
            return equal if expr.op is Op.EQ else build.negate(equal)
    return expr
