"""Makes barriers of counters in shared memory, for a target that has no such barrier or too few.

    mbarrier_arrive(b)          →       add(b, 1)
    mbarrier_wait(b, parity)    →       while b // count % 2 == parity: yield

A counter only grows, so it says how many phases have ended.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

from tilewright.analysis.facts import Facts
from tilewright.analysis.roles import is_among
from tilewright.analysis.waits import spin_waits
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.concurrency import MBarrierInit, MBarrierOp, MBarrierWait, NamedBarrier, Yield
from tilewright.ir.dtypes import INDEX, UINT64
from tilewright.ir.expressions import Buffer, Expr, Var, static_value
from tilewright.ir.operators import Op
from tilewright.ir.traversal import map_blocks, rewrite_statements, walk

_RUN_TIME_NUMBERS = range(128)
"""What a barrier's number may be, if it cannot be bounded to as few values while compiling."""


def possible_numbers(barrier: NamedBarrier, facts: Facts) -> range:
    assert barrier.number is not None
    lowest, highest = facts.interval(barrier.number)
    return range(lowest, highest + 1) if highest - lowest < len(_RUN_TIME_NUMBERS) else _RUN_TIME_NUMBERS


def with_checked_numbers(body: s.Block) -> s.Block:
    """Assert that each barrier's number is among its `possible_numbers`."""
    facts = Facts().counting(counter for stmt in walk(body) for counter in stmt.counters)
    rule = f"a barrier's number that is computed at run time is below {len(_RUN_TIME_NUMBERS)}"

    def check(stmt: s.Stmt) -> Iterator[s.Stmt]:
        if isinstance(stmt, NamedBarrier) and stmt.number is not None:
            if possible_numbers(stmt, facts) is _RUN_TIME_NUMBERS:
                yield s.Assert(is_among(stmt.number, [_RUN_TIME_NUMBERS]), rule, location=stmt.location)
        yield stmt

    return rewrite_statements(body, check)


def looked_up(key: Expr, table: Mapping[int, int]) -> Expr:
    """A key that is missing gives the first value."""
    first, *_ = table.values()
    found: Expr = build.index(first)
    for number, value in table.items():
        found = found if value == first else build.select(build.equal(key, number), build.index(value), found)
    return found


def yielding_in_spins(body: s.Block) -> s.Block:
    """A loop of the program's own may be waiting for another role too."""
    waits = spin_waits(body)

    def visit(stmt: s.Stmt) -> s.Stmt:
        new = stmt if isinstance(stmt, s.Parallel) else map_blocks(stmt, lambda inner: map(visit, inner))
        if stmt not in waits or not isinstance(new, s.For | s.While):
            return new
        if isinstance(new, s.While):
            leave = s.If(build.negate(new.condition), s.Block([s.Break()]), location=stmt.location)
            new = replace(new, condition=build.TRUE, body=s.Block([leave, *new.body]))
        return replace(new, body=s.Block([Yield(is_blocked=False), *new.body]))

    return s.Block(map(visit, body))


class CounterBarriers(ABC):
    """Lowers some of a launch's `barriers`. A target says how its threads read a counter, and add to one."""

    def __init__(self, barriers: Iterable[s.Stmt], facts: Facts, offset: int | None = None) -> None:
        self.facts = facts
        self._counts: dict[Buffer, dict[int, int]] = defaultdict(dict)
        named: set[tuple[int, int]] = set()
        for stmt in barriers:
            if isinstance(stmt, MBarrierInit):
                self._counts[stmt.mbarrier.buffer][static_value(stmt.mbarrier.origin[0]) or 0] = stmt.count
            elif isinstance(stmt, NamedBarrier):
                named.update((stmt.count, number) for number in possible_numbers(stmt, facts))
        self._places = {count_and_number: place for place, count_and_number in enumerate(sorted(named))}
        self.counters = {mbarriers: replace(mbarriers, space="shared") for mbarriers in self._counts}
        self.named = Buffer("barriers", (build.index(len(self._places)),), UINT64, "shared", offset=offset)

    @abstractmethod
    def read(self, counter: s.Region, var: Var) -> s.Stmt:
        """Binds the counter's value, and acquires what was released by adding to it."""

    @abstractmethod
    def arrive(self, counter: s.Region) -> list[s.Stmt]:
        """Each thread adds one."""

    @abstractmethod
    def meet(self, barrier: NamedBarrier, counter: s.Region) -> list[s.Stmt]:
        """Adds the threads that arrive, and if the barrier blocks, ends with `until_next_phase`."""

    @abstractmethod
    def wait(self, counter: s.Region, count: Expr, parity: Expr) -> list[s.Stmt]:
        """Blocks while the phase has this parity."""

    @abstractmethod
    def spin(self, poll: list[s.Stmt]) -> s.Block:
        """The body of a loop that polls, and yields."""

    def declarations(self) -> list[s.Stmt]:
        return [s.Alloc(self.named)] if self._places else []

    def initialization(self) -> list[s.Stmt]:
        return [self._zero(s.Region(self.named, (build.index(place),))) for place in self._places.values()]

    def lowered(self, stmt: s.Stmt) -> list[s.Stmt]:
        match stmt:
            case s.Alloc() if stmt.buffer in self.counters:
                return [s.Alloc(self.counters[stmt.buffer])]
            case NamedBarrier(number=Expr() as number):
                numbers = possible_numbers(stmt, self.facts)
                if numbers is _RUN_TIME_NUMBERS:  # A role goes on after a failed assertion.
                    number = build.floormod(number, len(numbers))
                place = build.add(number, self._places[stmt.count, numbers[0]] - numbers[0])
                return self.meet(stmt, s.Region(self.named, (place,)))
            case MBarrierOp(mbarrier=mbarrier):
                counter = replace(mbarrier, buffer=self.counters[mbarrier.buffer])
                if isinstance(stmt, MBarrierWait):
                    return self.wait(counter, looked_up(mbarrier.origin[0], self._counts[mbarrier.buffer]), stmt.parity)
                return [self._zero(counter)] if isinstance(stmt, MBarrierInit) else self.arrive(counter)
        return [stmt]

    def _zero(self, counter: s.Region) -> s.Stmt:
        return counter.store((), build.ZERO, None)

    def until(self, counter: s.Region, is_over: Callable[[Expr], Expr]) -> s.Stmt:
        now = Var("arrivals", UINT64)
        return s.While(build.TRUE, self.spin([self.read(counter, now), s.If(is_over(now), s.Block([s.Break()]))]))

    def until_next_phase(self, counter: s.Region, before: Expr, count: Expr) -> s.Stmt:
        return self.until(counter, lambda now: build.less(phase(before, count), phase(now, count)))


def phase(arrivals: Expr, count: Expr) -> Expr:
    return build.cast(build.apply(Op.FLOORDIV, arrivals, build.cast(count, UINT64)), INDEX)


def has_parity(arrivals: Expr, count: Expr, parity: Expr) -> Expr:
    return build.equal(build.floormod(phase(arrivals, count), 2), parity)
