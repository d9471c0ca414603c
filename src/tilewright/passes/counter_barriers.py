"""Makes barriers of counters in shared memory, for a target that has no such barrier or too few.

    mbarrier_arrive(b)          →       add(b, 1)
    mbarrier_wait(b, parity)    →       while b // count % 2 == parity: yield

A counter only grows, so it says how many phases have ended.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from tilewright.analysis.facts import Facts
from tilewright.analysis.waits import spin_wait
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.concurrency import MBarrierInit, MBarrierOp, MBarrierWait, NamedBarrier, Yield
from tilewright.ir.dtypes import INDEX, UINT64
from tilewright.ir.expressions import Buffer, Expr, Var, static_value
from tilewright.ir.operators import Op
from tilewright.ir.traversal import map_blocks, walk

_HARDWARE_NUMBERS = range(16)
_MOST_NUMBERS = 256


def possible_numbers(barrier: NamedBarrier, facts: Facts) -> range:
    """One that cannot be bounded is taken to be among those that a GPU has."""
    assert barrier.number is not None
    lowest, highest = facts.interval(barrier.number)
    return range(lowest, highest + 1) if highest - lowest < _MOST_NUMBERS else _HARDWARE_NUMBERS


def looked_up(key: Expr, table: Mapping[int, int]) -> Expr:
    """A key that is missing gives the first value."""
    first, *_ = table.values()
    found: Expr = build.index(first)
    for number, value in table.items():
        found = found if value == first else build.select(build.equal(key, number), build.index(value), found)
    return found


def yielding_in_spins(body: s.Block) -> s.Block:
    """A loop of the program's own may be waiting for another role too."""
    statements = list(walk(body))
    in_parallel = {inner for stmt in statements if isinstance(stmt, s.Parallel) for inner in walk(stmt.body)}

    def visit(stmt: s.Stmt) -> s.Stmt:
        new = map_blocks(stmt, lambda inner: map(visit, inner))
        if (
            not isinstance(stmt, s.While)
            or not isinstance(new, s.While)
            or stmt in in_parallel
            or not spin_wait(stmt, statements)
        ):
            return new
        leave = s.If(build.negate(new.condition), s.Block([s.Break()]), location=stmt.location)
        return replace(new, condition=build.TRUE, body=s.Block([Yield(is_blocked=False), leave, *new.body]))

    return s.Block(map(visit, body))


class CounterBarriers(ABC):
    """Lowers some of a launch's `barriers`. A target says how its threads read a counter, and add to one."""

    def __init__(self, barriers: Iterable[s.Stmt], facts: Facts, offset: int | None = None) -> None:
        self.facts = facts
        self._counts: dict[Buffer, dict[int, int]] = defaultdict(dict)
        self._places: dict[tuple[int, int], int] = {}
        for stmt in barriers:
            if isinstance(stmt, MBarrierInit):
                self._counts[stmt.mbarrier.buffer][static_value(stmt.mbarrier.origin[0]) or 0] = stmt.count
            elif isinstance(stmt, NamedBarrier):
                for number in possible_numbers(stmt, facts):
                    self._places.setdefault((number, stmt.count), len(self._places))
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

    def declarations(self) -> list[s.Stmt]:
        return [s.Alloc(self.named)] if self._places else []

    def initialization(self) -> list[s.Stmt]:
        return [self._zero(s.Region(self.named, (build.index(place),))) for place in self._places.values()]

    def lowered(self, stmt: s.Stmt) -> list[s.Stmt]:
        match stmt:
            case s.Alloc() if stmt.buffer in self.counters:
                return [s.Alloc(self.counters[stmt.buffer])]
            case NamedBarrier(number=Expr() as number):
                places = {n: self._places[n, stmt.count] for n in possible_numbers(stmt, self.facts)}
                return self.meet(stmt, s.Region(self.named, (looked_up(number, places),)))
            case MBarrierOp(mbarrier=mbarrier):
                counter = replace(mbarrier, buffer=self.counters[mbarrier.buffer])
                if isinstance(stmt, MBarrierWait):
                    return self.wait(counter, looked_up(mbarrier.origin[0], self._counts[mbarrier.buffer]), stmt.parity)
                return [self._zero(counter)] if isinstance(stmt, MBarrierInit) else self.arrive(counter)
        return [stmt]

    def _zero(self, counter: s.Region) -> s.Stmt:
        return counter.store((), build.ZERO, None)

    @abstractmethod
    def spin(self, poll: list[s.Stmt]) -> s.Block:
        """The body of a loop that polls, and yields."""

    def until(self, counter: s.Region, is_over: Callable[[Expr], Expr]) -> s.Stmt:
        now = Var("arrivals", UINT64)
        return s.While(build.TRUE, self.spin([self.read(counter, now), s.If(is_over(now), s.Block([s.Break()]))]))

    def until_next_phase(self, counter: s.Region, before: Expr, count: Expr) -> s.Stmt:
        return self.until(counter, lambda now: build.less(phase(before, count), phase(now, count)))


def phase(arrivals: Expr, count: Expr) -> Expr:
    return build.cast(build.apply(Op.FLOORDIV, arrivals, build.cast(count, UINT64)), INDEX)


def has_parity(arrivals: Expr, count: Expr, parity: Expr) -> Expr:
    return build.equal(build.floormod(phase(arrivals, count), 2), parity)
