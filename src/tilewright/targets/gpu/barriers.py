"""Puts a barrier between any two statements in which different threads may touch the same memory, one of them writing.

Each statement is summed up by what it touches before its first barrier and after its last, so a barrier goes as far out
of branches and loops as it can. An asynchronous copy counts as a write twice: where it starts, against what came
before, and where it lands, against what follows. Thread-level code must order its own use of tensors.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.accesses import Access, Runs, Span, access, extreme
from tilewright.ir.affine import Affine
from tilewright.ir.effects import jumps, regions_read
from tilewright.ir.expressions import Const, Expr, Var
from tilewright.ir.facts import Facts
from tilewright.ir.traversal import bound_variables, walk_with_facts
from tilewright.targets.gpu.converge import lone_thread
from tilewright.targets.gpu.nodes import Landing, Spread, Sync
from tilewright.targets.gpu.plan import Plan
from tilewright.targets.gpu.shared_memory import overlap


@dataclass(frozen=True)
class _Owner:
    """Touches with equal owners meet only within one thread, for as long as the variables in `terms` stay the same."""

    kind: Hashable
    terms: tuple[Expr, ...]


@dataclass(frozen=True)
class _Touch:
    access: Access
    stmt: s.Stmt
    by_thread: bool
    owner: _Owner | None


@dataclass
class _Step:
    stmt: s.Stmt
    exposed: list[_Touch] = field(default_factory=list)
    pending: list[_Touch] = field(default_factory=list)
    everything: list[_Touch] = field(default_factory=list)
    syncs: bool = False


def place_barriers(body: s.Block, plan: Plan) -> s.Block:
    return _statements(_Placer(body, plan).block(body, plan.facts, None, []))


def _statements(steps: Iterable[_Step]) -> s.Block:
    return s.Block(step.stmt for step in steps)


def _summary(stmt: s.Stmt, steps: Iterable[_Step]) -> _Step:
    total = _Step(stmt)
    for step in steps:
        total.exposed += [] if total.syncs else step.exposed
        total.pending = [*([] if step.syncs else total.pending), *step.pending]
        total.everything += step.everything
        total.syncs |= step.syncs
    return total


class _Placer:
    def __init__(self, body: s.Block, plan: Plan) -> None:
        self.plan, self.uniformity = plan, plan.uniformity(body)
        self.varying = frozenset(name for name in self.uniformity.varying if isinstance(name, Var))
        self.positions = [Var("position") for _ in range(32)]

    def block(self, block: s.Block, facts: Facts, owner: _Owner | None, pending: list[_Touch]) -> list[_Step]:
        return self.separated([self.step(stmt, facts, owner) for stmt in block], pending, facts)

    def separated(self, steps: list[_Step], pending: list[_Touch], facts: Facts) -> list[_Step]:
        result: list[_Step] = []
        for step in steps:
            if any(self.conflict(first, second, facts) for second in step.exposed for first in pending):
                result.append(_Step(Sync(location=step.stmt.location), syncs=True))
                pending = []
            result.append(step)
            pending = [*([] if step.syncs else pending), *step.pending]
        return result

    def step(self, stmt: s.Stmt, facts: Facts, owner: _Owner | None) -> _Step:
        match stmt:
            case Sync() | s.Barrier(among="block"):
                return _Step(stmt, syncs=True)
            case s.If():
                return self.branch(stmt, facts, owner)
            case s.For() | s.While():
                return self.loop(stmt, facts, owner)
            case s.Async():
                steps = self.block(stmt.body, facts, owner, [])
                group = _summary(replace(stmt, body=_statements(steps)), steps)
                return replace(group, pending=[touch for touch in group.pending if not touch.access.writes])
        touches = list(self.touches(stmt, facts, owner))
        return _Step(stmt, [] if isinstance(stmt, Landing) else touches, touches, touches)

    def branch(self, stmt: s.If, facts: Facts, owner: _Owner | None) -> _Step:
        test = list(self.touches(replace(stmt, then=s.Block(), otherwise=s.Block()), facts, owner))
        lone = lone_thread(stmt, self.uniformity, self.plan)
        then = self.block(stmt.then, facts, owner or (_Owner("lone", (lone,)) if lone else None), test)
        # Threads that part run the two sides one after the other.
        before_other = _summary(stmt, then).everything if stmt in self.uniformity.divergent else []
        otherwise = self.block(stmt.otherwise, facts, owner, test + before_other)
        stmt = replace(stmt, then=_statements(then), otherwise=_statements(otherwise))
        first, second = _summary(stmt, then), _summary(stmt, otherwise)
        syncs = first.syncs and second.syncs
        pending = first.pending + second.pending + test * (not syncs)
        return _Step(
            stmt, test + first.exposed + second.exposed, pending, test + first.everything + second.everything, syncs
        )

    def loop(self, loop: s.For | s.While, outside: Facts, owner: _Owner | None) -> _Step:
        facts, inner = outside.counting(loop.counters), frozenset(bound_variables([loop]))
        steps = self.block(loop.body, facts, owner, [])
        once, kinds = _summary(loop, steps), {type(jump) for jump in jumps(loop.body)}
        earlier: dict[Expr, Expr] = {}
        if isinstance(loop, s.For):
            earlier = {loop.var: build.sub(loop.var, Var("gap", limits=(1, max(1, facts.interval(loop.var)[1]))))}
        swept = inner.union(*(expr.variables for expr in earlier.values())) - earlier.keys()
        last = once.everything if s.Continue in kinds else once.pending
        steps = self.separated(steps, [_widened(touch, earlier, swept, facts) for touch in last], facts)
        once = _summary(loop, steps)
        sides = once.exposed, once.everything if kinds else once.pending, once.everything
        exposed, pending, everything = ([_widened(touch, {}, inner, facts) for touch in side] for side in sides)
        return _Step(replace(loop, body=_statements(steps)), exposed, pending, everything)

    def touches(self, outer: s.Stmt, facts: Facts, owner: _Owner | None) -> Iterator[_Touch]:
        swept = self.varying | bound_variables([outer]) if isinstance(outer, Spread) else self.varying
        is_own = isinstance(outer, s.Atomic) or self.uniformity.depends_on_thread(outer)
        for stmt, inside in walk_with_facts([outer], facts):
            order = stmt.order if isinstance(stmt, s.Atomic) else "relaxed"
            for writes, regions in ((False, regions_read(stmt)), (True, stmt.writes)):
                for region in regions:
                    if (
                        region.buffer.space == "shared"
                        or self.plan.dependences.others_may_write(region.buffer)
                        or order != "relaxed"
                    ):
                        box = access(region, inside, swept, writes=writes, order=order)
                        by_thread = is_own and not isinstance(outer, Spread | s.TileOp | Landing)
                        yield _Touch(box, stmt, by_thread, owner or self.owner(region, outer))

    def owner(self, element: s.Region, stmt: s.Stmt) -> _Owner | None:
        """Where no two threads, or iterations, have the same element."""
        if isinstance(stmt, s.TileOp | Landing) or any(index.loads for index in element.origin):
            return None
        kind: Hashable = element.buffer
        variables, others = (self.plan.thread,), self.varying - {self.plan.thread}
        if isinstance(stmt, Spread):
            if stmt.in_replicas and stmt.layout.has_replicas:
                return None
            kind, variables, others = (kind, stmt.layout), stmt.vars, frozenset(bound_variables(stmt.body))  # type: ignore[assignment]
        if any(index.variables & others for index in element.origin):
            return None
        own = [index for index in element.origin if len(index.variables.intersection(variables)) == 1]
        if not all(any(Affine.of(index).step(var) for index in own) for var in variables):
            return None
        renamed: dict[Expr, Expr] = dict(zip(variables, self.positions, strict=False))
        return _Owner(kind, tuple(build.substitute(index, renamed) for index in element.origin))

    def conflict(self, first: _Touch, second: _Touch, facts: Facts) -> bool:
        a, b = first.access, second.access
        if first.owner is not None and first.owner == second.owner:
            return False
        if a.buffer.space == b.buffer.space == "shared" and a.buffer.memory is not b.buffer.memory:
            return (a.writes or b.writes) and overlap(a.buffer, b.buffer, self.plan)
        if first.by_thread and second.by_thread:
            if (
                _repeats(first, second)
                or self.plan.function.manual_barriers
                or "global" in (a.buffer.space, b.buffer.space)
            ):
                return False
        return not _commute(first, second) and self.plan.dependences.conflict(a, b, facts)


def _repeats(first: _Touch, second: _Touch) -> bool:
    """Whether both are one statement's stores of a constant."""
    is_constant = isinstance(first.stmt, s.Store) and isinstance(first.stmt.value, Const)
    return is_constant and first.stmt is second.stmt and first.access.writes and second.access.writes


def _commute(first: _Touch, second: _Touch) -> bool:
    one, other = first.stmt, second.stmt
    if not (isinstance(one, s.Atomic) and isinstance(other, s.Atomic)) or one.var or other.var or one.op == "store":
        return False
    is_update = first.access.buffer is second.access.buffer is one.buffer is other.buffer
    is_loaded = any(load.buffer is one.buffer for stmt in (one, other) for load in stmt.value.loads)
    return is_update and not is_loaded and one.op == other.op and one.order == other.order == "relaxed"


def _widened(touch: _Touch, values: Mapping[Expr, Expr], swept: frozenset[Var], facts: Facts) -> _Touch:
    """A touch as seen from another iteration, or from outside its loop."""
    changing = swept.union(values)

    def moved(form: Affine) -> Affine:
        return Affine.of(build.substitute(form.expr, values)) if values else form

    def lengthened(runs: Runs) -> Runs:
        start = moved(runs.start)
        moving = Affine({atom: factor for atom, factor in start.terms.items() if atom.variables & swept})
        lowest, highest = facts.form_interval(moving)
        return Runs(start - moving + lowest, runs.step, runs.length + highest - lowest)

    def widened(span: Span | None) -> Span | None:
        if span is None:
            return None
        first, last = (extreme(moved(end), way, swept, facts) for end, way in ((span.first, -1), (span.last, 1)))
        return None if first is None or last is None else Span(first, last, tuple(map(lengthened, span.runs)))

    is_stale = touch.owner is not None and any(term.variables & changing for term in touch.owner.terms)
    box = replace(touch.access, spans=tuple(map(widened, touch.access.spans)))
    return replace(touch, access=box, owner=None if is_stale else touch.owner)
