"""A block's mbarriers and numbered barriers, and the faults in their use.

A use that works in this run is still a fault if another timing would break it, which the strands' clocks show.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from tilewright.errors import KernelError
from tilewright.interpreter.strands import Agent, Clock, Strand, knows, merge
from tilewright.ir import statements as s
from tilewright.ir.concurrency import (
    BulkLoad,
    MBarrierArrive,
    MBarrierExpect,
    MBarrierInit,
    MBarrierWait,
    NamedBarrier,
    Synchronization,
)
from tilewright.ir.expressions import Buffer
from tilewright.ir.operators import Array

if TYPE_CHECKING:
    from tilewright.interpreter.machine import Machine

_OVERTAKEN = (
    "A wait knows a phase only by its parity. Keep the next phase from ending until every waiter has seen this one."
)


@dataclass
class _Phase:
    """`arrivals` are the epochs that arrived, and `released` is all that a waiter learns."""

    pending: int
    bytes: int = 0
    arrivals: Clock = field(default_factory=dict)
    released: Clock = field(default_factory=dict)
    loads: list[tuple[s.Stmt, Clock]] = field(default_factory=list)
    """Each with the epoch that follows its start."""
    waiters: list[tuple[s.Stmt, Clock]] = field(default_factory=list)
    """The waits that saw the phase before this one end, each with the epoch that follows it."""


class _Barrier:
    def __init__(self, name: str, count: int) -> None:
        self.name, self.count = name, count
        self.phases = {0: _Phase(count)}
        self.number = 0

    @property
    def phase(self) -> _Phase:
        return self.phases[self.number]

    def has_ended(self, phase: int) -> bool:
        return self.number > phase

    def advance(self) -> None:
        self.number += 1
        self.phases[self.number] = _Phase(self.count)

    @property
    def shortfall(self) -> str:
        arrivals = [f"{self.phase.pending} of its {self.count} arrivals"] if self.phase.pending else []
        undelivered = [f"{self.phase.bytes} bytes that were announced but never delivered"] if self.phase.bytes else []
        return " and ".join(arrivals + undelivered)


class Barriers:
    """`block` is how a role waits: it takes what must come true, and a description of that for a deadlock."""

    def __init__(self, block: Callable[[Machine, Callable[[], bool], Callable[[], str]], None]) -> None:
        self._block = block
        self._mbarriers: dict[tuple[Buffer, int], _Barrier] = {}
        self._named: dict[int, _Barrier] = {}
        self._just_ended: dict[Strand, set[_Barrier]] = defaultdict(set)
        """The mbarriers whose phases each strand has ended since it last waited."""
        self._flags: dict[Buffer, Clock] = defaultdict(dict)

    def run(self, stmt: Synchronization, machine: Machine) -> None:
        strand, lanes = machine.strand, np.broadcast_to(machine.active, machine.thread.shape)
        if isinstance(stmt, NamedBarrier):
            self._meet(stmt, lanes, machine)
        elif isinstance(stmt, MBarrierInit):
            (index,) = machine.integers(stmt.mbarrier.origin)
            self._mbarriers[stmt.mbarrier.buffer, index] = _Barrier(f"{stmt.mbarrier.buffer.name}[{index}]", stmt.count)
        else:
            assert isinstance(stmt, MBarrierExpect | MBarrierArrive | MBarrierWait)
            operand = stmt.parity if isinstance(stmt, MBarrierWait) else stmt.size
            indices, operands = (
                np.broadcast_to(machine.value(x, "is given to an mbarrier"), lanes.shape)[lanes]
                for x in (stmt.mbarrier.origin[0], operand)
            )
            for (index, value), threads in Counter(zip(indices.tolist(), operands.tolist(), strict=True)).items():
                barrier = self._mbarrier(stmt.mbarrier.buffer, index, machine)
                if isinstance(stmt, MBarrierWait):
                    self._wait(barrier, value, machine)
                    continue
                barrier.phase.bytes += value * threads
                if isinstance(stmt, MBarrierArrive):
                    self._arrive(barrier, threads, strand.started("copies") if stmt.after_copies else {}, machine)
        if stmt.waits:
            self._just_ended[strand].clear()
            machine.checker.barrier()

    def _mbarrier(self, mbarriers: Buffer, index: int, machine: Machine) -> _Barrier:
        if (mbarriers, index) not in self._mbarriers:
            raise machine.checker.fault(
                f"index {index} is outside the {mbarriers.static_size} mbarriers {mbarriers.name}"
            )
        return self._mbarriers[mbarriers, index]

    @contextmanager
    def loading(self, load: BulkLoad, machine: Machine) -> Iterator[None]:
        strand, index = machine.strand, np.broadcast_to(machine.value(load.mbarrier.origin[0]), machine.thread.shape)
        barrier = self._mbarrier(load.mbarrier.buffer, int(index[np.argmax(machine.active)]), machine)
        work = Agent(barrier, f"a bulk load by {strand.name}", True, barrier in self._just_ended[strand])
        with strand.starting(work) as agent:
            yield
        barrier.phase.released[barrier] = agent
        barrier.phase.loads.append((load, strand.epoch))

    def _arrive(self, barrier: _Barrier, threads: int, copies: Clock, machine: Machine) -> None:
        strand, phase, fault = machine.strand, barrier.phase, machine.checker.fault
        if threads > phase.pending:
            lack = f"which lacks only {phase.pending} of its {barrier.count}"
            raise fault(
                f"the {threads} arrivals of {strand.name} straddle the end of a phase of {barrier.name}, {lack}",
                "Each thread that gets here arrives. The mbarrier's count must be the sum of its roles' threads.",
            )
        phase.pending -= threads
        merge(phase.arrivals, strand.epoch)
        merge(phase.released, strand.release() | copies)
        if phase.pending or phase.bytes:
            return
        for load, epoch in phase.loads:
            if not knows(phase.released, epoch):
                raise fault(
                    f"this load can be issued after its phase of {barrier.name} has ended",
                    "Its role must arrive after it, and be part of the mbarrier's count.",
                    load,
                )
        for wait, epoch in phase.waiters:
            if not knows(phase.released, epoch):
                raise self._overtaken(barrier, wait, machine)
        barrier.advance()
        self._just_ended[strand].add(barrier)

    def _wait(self, barrier: _Barrier, parity: int, machine: Machine) -> None:
        """The phase that is awaited is -1 for parity 1 of a fresh mbarrier."""
        strand, stmt = machine.strand, machine.checker.statement
        awaited = barrier.number - (barrier.number % 2 != parity)
        if awaited > 0 and not knows(strand.clock, barrier.phases[awaited - 1].arrivals):
            raise self._overtaken(barrier, stmt, machine)
        self._block(
            machine,
            partial(barrier.has_ended, awaited),
            lambda: (
                f"waits on {barrier.name} for parity {parity}, and phase {barrier.number} lacks {barrier.shortfall}"
            ),
        )
        if barrier.has_ended(awaited + 1):
            raise self._overtaken(barrier, stmt, machine)
        strand.acquire(barrier.phases[awaited].released if awaited >= 0 else {})
        strand.release()
        barrier.phase.waiters.append((stmt, strand.epoch))

    def _overtaken(self, barrier: _Barrier, wait: s.Stmt, machine: Machine) -> KernelError:
        return machine.checker.fault(f"this wait can be overtaken by two phases of {barrier.name}", _OVERTAKEN, wait)

    def _meet(self, stmt: NamedBarrier, lanes: Array, machine: Machine) -> None:
        assert stmt.number is not None
        strand, fault = machine.strand, machine.checker.fault
        numbers = np.broadcast_to(machine.value(stmt.number, "is a barrier's number"), lanes.shape)
        awaited: list[tuple[_Barrier, int]] = []
        for first in range(0, len(lanes), s.WARP):
            own, number = lanes[first : first + s.WARP], int(numbers[first])
            if not stmt.is_implied and not own.any():
                continue
            if not stmt.is_implied and not (own & (numbers[first : first + s.WARP] == number)).all():
                raise fault(f"only part of a warp of {strand.name} reaches barrier {number}", "It counts whole warps.")
            barrier = self._named.setdefault(number, _Barrier(f"barrier {number}", stmt.count))
            if barrier.count != stmt.count and barrier.phase.pending < barrier.count:
                raise fault(
                    f"unequal counts on {barrier.name}: {stmt.count} here, and {barrier.count} elsewhere",
                    "All that meet at one number must give the same count.",
                )
            if barrier.count != stmt.count:
                barrier.count = barrier.phase.pending = stmt.count
            awaited.append((barrier, barrier.number))
            merge(barrier.phase.released, strand.clock)
            barrier.phase.pending -= s.WARP
            if not barrier.phase.pending:
                barrier.advance()
        strand.release()
        for barrier, phase in awaited if stmt.blocks else ():
            self._block(machine, partial(barrier.has_ended, phase), partial(_describe_meeting, barrier, stmt))
            strand.acquire(barrier.phases[phase].released)

    @contextmanager
    def signalling(self, atomic: s.Atomic, strand: Strand) -> Iterator[None]:
        """An atomic orders roles too, whichever element of its buffer it is on."""
        flag = self._flags[atomic.buffer.memory]
        if atomic.var:
            strand.acquire(flag)
        yield
        if atomic.writes:
            merge(flag, strand.release())


def _describe_meeting(barrier: _Barrier, stmt: NamedBarrier) -> str:
    if stmt.is_implied:
        return f"has reached a collective operation, and {barrier.phase.pending} threads that share it have not"
    return f"waits at {barrier.name}, which lacks {barrier.shortfall}"
