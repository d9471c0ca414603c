"""Puts a barrier between any two statements in which different threads may touch the same memory, one of them writing.

Each statement is summed up by what it touches before its first barrier and after its last, so a barrier goes as far out
of branches and loops as it can. An asynchronous copy counts as a write twice: where it starts, against what came
before, and where it lands, against what follows. Thread-level code must order its own use of tensors.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from tilewright.analysis.accesses import Access, Runs, Span, access, extreme
from tilewright.analysis.facts import Facts, walk_with_facts
from tilewright.analysis.ownership import owns
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.affine import Affine
from tilewright.ir.concurrency import NamedBarrier, Synchronization
from tilewright.ir.dtypes import BOOL
from tilewright.ir.effects import has_exit, jump_kinds
from tilewright.ir.expressions import Buffer, Const, Expr, Var
from tilewright.ir.operators import Op
from tilewright.ir.statements import MemoryOrder
from tilewright.ir.traversal import bound_variables, loads, walk
from tilewright.targets.gpu.context import Context
from tilewright.targets.gpu.converge import lone_thread, meeting
from tilewright.targets.gpu.nodes import Sync
from tilewright.targets.gpu.shared_memory import overlap

_MOST_TOUCHES = 32
"""More are merged, or a long stretch with no barrier would have all its pairs compared."""


_SIGNAL = Buffer("signal", (), BOOL, "mbarrier")
"""What an arrival at any barrier, or a wait there, is taken to touch."""


@dataclass(frozen=True)
class _Owner:
    """Touches with equal owners meet only within one thread, for as long as the variables in `terms` stay the same."""

    kind: Hashable
    terms: tuple[Expr, ...]


@dataclass(frozen=True)
class _Touch:
    """Touches with an equal `effect` can come in either order."""

    access: Access
    by_thread: bool
    owner: _Owner | None
    effect: Hashable | None
    threads: Expr | None = None
    """The condition on their numbers that picks the threads that make it, each for itself, if one alone does."""


@dataclass
class _Step:
    stmt: s.Stmt
    exposed: list[_Touch] = field(default_factory=list)
    pending: list[_Touch] = field(default_factory=list)
    everything: list[_Touch] = field(default_factory=list)
    syncs: bool = False


def place_barriers(body: s.Block, context: Context) -> s.Block:
    steps = _Placer(body, context).block(body, context.facts, None, [])
    # The role's last entry may have left anything unfinished.
    follows_entry = context.role and context.role.is_reentered and _summary(s.Stmt(), steps).exposed
    return s.Block([Sync(), *_statements(steps)]) if follows_entry else _statements(steps)


def _statements(steps: Iterable[_Step]) -> s.Block:
    return s.Block(step.stmt for step in steps)


def _summary(stmt: s.Stmt, steps: Iterable[_Step]) -> _Step:
    total = _Step(stmt)
    for step in steps:
        total.exposed += [] if total.syncs else step.exposed
        total.pending = [] if step.syncs else total.pending
        total.pending += step.pending
        total.everything += step.everything
        total.syncs |= step.syncs
    return _Step(stmt, _few(total.exposed), _few(total.pending), _few(total.everything), total.syncs)


class _Placer:
    def __init__(self, body: s.Block, context: Context) -> None:
        self.context, self.uniformity = context, context.uniformity
        self.varying = frozenset(name for name in self.uniformity.varying if isinstance(name, Var))
        self.diverged = set(walk(self.uniformity.divergent))
        self.has_helpers = bool(context.launch.spare_threads) or has_exit(self.uniformity.divergent)
        self.picked = {
            inner: branch.condition
            for branch in walk(body)
            if isinstance(branch, s.If) and branch in self.uniformity.divergent and not meeting(branch.then)
            for inner in walk(branch.then)
        }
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
            pending = _few([*([] if step.syncs else pending), *step.pending])
        return result

    def step(self, stmt: s.Stmt, facts: Facts, owner: _Owner | None) -> _Step:
        match stmt:
            case Sync() | s.Barrier(among="block"):
                return _Step(stmt, syncs=True)
            case Synchronization():
                return self.synchronization(stmt, owner)
            case s.If():
                return self.branch(stmt, facts, owner)
            case s.For() | s.While():
                return self.loop(stmt, facts, owner)
            case s.Unordered():
                steps = [self.step(inner, facts, owner) for inner in stmt.body]
                return _summary(replace(stmt, body=_statements(steps)), (replace(x, syncs=False) for x in steps))
            case s.Group():
                steps = self.block(stmt.body, facts, owner, [])
                group = _summary(replace(stmt, body=_statements(steps)), steps)
                if stmt.is_asynchronous:  # Its writes count again at the wait.
                    group.pending = [touch for touch in group.pending if not touch.access.writes]
                    # An arrival by only some threads must follow the start of another's copy.
                    group.pending += (
                        [_Touch(Access(_SIGNAL, (), False), False, owner, None)] if self.context.role else []
                    )
                return group
        touches = _few(list(self.touches(stmt, facts, owner)))
        return _Step(stmt, [] if isinstance(stmt, s.Wait) else touches, touches, touches)

    def synchronization(self, stmt: Synchronization, owner: _Owner | None) -> _Step:
        """Where all threads use one barrier, each orders its own accesses, and none need be placed.

        Where only some get here, they act for the rest. Otherwise each stands for its own accesses, but not for its
        share of the work that they do together.
        """
        by_some, apart = stmt in self.diverged, self.has_helpers or self.uniformity.varies(stmt)
        if (
            not (by_some or apart)
            and isinstance(stmt, NamedBarrier)
            and stmt.blocks
            and stmt.count >= self.context.threads
        ):
            return _Step(stmt, syncs=True)

        def signal(order: MemoryOrder) -> _Touch:
            return _Touch(Access(_SIGNAL, (), False, order), not by_some, owner, None, self.picker(stmt))

        before = [signal("release")] if stmt.arrives and (by_some or apart) else []
        after = [signal("acquire" if by_some or apart else "relaxed")] if stmt.waits else []
        return _Step(stmt, before, after, before + after)

    def branch(self, stmt: s.If, facts: Facts, owner: _Owner | None) -> _Step:
        test = list(self.touches(replace(stmt, then=s.Block(), otherwise=s.Block()), facts, owner))
        lone = lone_thread(stmt, self.uniformity, self.context)
        then = self.block(stmt.then, facts, owner or (_Owner("lone", (lone,)) if lone else None), test)
        # Threads that part run the two sides one after the other.
        before_other = _summary(stmt, then).everything if stmt in self.uniformity.divergent else []
        otherwise = self.block(stmt.otherwise, facts, owner, test + before_other)
        stmt = replace(stmt, then=_statements(then), otherwise=_statements(otherwise))
        first, second = _summary(stmt, then), _summary(stmt, otherwise)
        syncs = first.syncs and second.syncs
        pending = first.pending + second.pending + ([] if syncs else test)
        return _Step(
            stmt, test + first.exposed + second.exposed, pending, test + first.everything + second.everything, syncs
        )

    def loop(self, loop: s.For | s.While, outside: Facts, owner: _Owner | None) -> _Step:
        facts, inner = outside.counting(loop.counters), frozenset(bound_variables([loop]))
        steps = self.block(loop.body, facts, owner, [])
        once, kinds = _summary(loop, steps), jump_kinds(loop)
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
        inner = frozenset(bound_variables([outer]) if isinstance(outer, s.DistributedLoop) else ())
        swept = self.varying | inner if inner else self.varying
        is_own = isinstance(outer, s.Atomic) or self.uniformity.varies(outer)
        by_thread = is_own and not isinstance(outer, s.DistributedLoop | s.TileOp | s.Wait)
        for stmt, inside in walk_with_facts([outer], facts):
            order = stmt.order if isinstance(stmt, s.Atomic) else "relaxed"
            for region, writes, effect in (
                *((s.Region.of(load), False, None) for load in loads(stmt)),
                *((region, False, _effect(stmt)) for region in stmt.reads),
                *((region, True, _effect(stmt)) for region in stmt.writes),
            ):
                is_common = region.buffer.space == "shared" or self.context.dependences.others_may_write(region.buffer)
                if is_common or order != "relaxed":
                    box = access(region, inside, swept, writes=writes, order=order)
                    yield _Touch(box, by_thread, owner or self.owner(region, outer, inner), effect, self.picker(stmt))

    def picker(self, stmt: s.Stmt) -> Expr | None:
        condition = self.picked.get(stmt)
        return condition if condition and not condition.loads and condition.variables == {self.context.thread} else None

    def owner(self, element: s.Region, stmt: s.Stmt, inner: frozenset[Var]) -> _Owner | None:
        """Where no two threads, or iterations, have the same element. A loop binds the variables in `inner`."""
        if isinstance(stmt, s.TileOp | s.Wait) or any(index.loads for index in element.origin):
            return None
        kind: Hashable = element.buffer
        variables: tuple[Var, ...] = (self.context.thread,)
        changing = self.varying
        if isinstance(stmt, s.DistributedLoop):
            if stmt.in_replicas and stmt.layout.has_replicas:
                return None
            kind, variables, changing = (kind, stmt.layout), stmt.vars, inner
        if any(index.variables.difference(variables) & changing for index in element.origin):
            return None
        # Two loops may have equal owners and different extents, so the proof cannot use those.
        if not owns(element.origin, variables, Facts()):
            return None
        renamed: dict[Expr, Expr] = dict(zip(variables, self.positions, strict=False))
        return _Owner(kind, tuple(build.substitute(index, renamed) for index in element.origin))

    def conflict(self, first: _Touch, second: _Touch, facts: Facts) -> bool:
        a, b = first.access, second.access
        if (first.owner and first.owner == second.owner) or (first.effect and first.effect == second.effect):
            return False
        if _SIGNAL in (a.buffer, b.buffer):
            orders = (a.buffer, a.order) == (_SIGNAL, "acquire") or (b.buffer, b.order) == (_SIGNAL, "release")
            is_own = (first.by_thread and second.by_thread) or (first.threads and first.threads is second.threads)
            return orders and not is_own
        if a.buffer.space == b.buffer.space == "shared" and a.buffer.memory is not b.buffer.memory:
            return (a.writes or b.writes) and overlap(a.buffer, b.buffer)
        is_authors = self.context.function.manual_barriers or "global" in (a.buffer.space, b.buffer.space)
        return not (is_authors and first.by_thread and second.by_thread) and self.context.dependences.conflict(
            a, b, facts
        )


def _effect(stmt: s.Stmt) -> Hashable | None:
    match stmt:
        case s.Store(value=Const()):
            return stmt.buffer, stmt.value
        case s.Atomic(op=Op(), var=None, order="relaxed"):
            return stmt.buffer, stmt.op
    return None


def _few(touches: list[_Touch]) -> list[_Touch]:
    if len(touches) <= _MOST_TOUCHES:
        return touches
    alike: dict[Hashable, _Touch] = {}
    for touch in touches:
        key = touch.access.buffer, touch.access.writes, touch.access.order, touch.by_thread
        alike[key] = _either(alike[key], touch) if key in alike else touch
    return list(alike.values())


def _either(one: _Touch, other: _Touch) -> _Touch:
    """A touch that conflicts with all that these two do."""

    def hull(a: Span | None, b: Span | None) -> Span | None:
        if a is None or b is None or (before := b.first - a.first).terms or (after := b.last - a.last).terms:
            return None
        return Span(a.first + min(0, before.constant), a.last + max(0, after.constant), ())

    box = replace(one.access, spans=tuple(map(hull, one.access.spans, other.access.spans)))
    owner, effect = one.owner if one.owner == other.owner else None, one.effect if one.effect == other.effect else None
    return _Touch(box, one.by_thread, owner, effect)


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
