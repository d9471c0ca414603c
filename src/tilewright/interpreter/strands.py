"""Happens-before within a block that has roles or asynchronous work, by vector clocks.

A track is a sequence of agents that end in order: the epochs of one role, the work in one of its queues, or the loads
on one mbarrier. A clock has, for each track, the latest agent that is known to be over.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from tilewright.interpreter.orders import Order
from tilewright.ir.expressions import Buffer
from tilewright.ir.operators import Array
from tilewright.ir.statements import Async, Gemm, Queue

Clock = dict[Hashable, int]

_WORK = {"copies": "an asynchronous copy", "stores": "a bulk store", "gemms": "a running GEMM"}


def merge(clock: Clock, other: Mapping[Hashable, int]) -> None:
    clock.update({track: agent for track, agent in other.items() if agent > clock.get(track, -1)})


def knows(clock: Clock, other: Mapping[Hashable, int]) -> bool:
    return all(clock.get(track, -1) >= agent for track, agent in other.items())


class Agent(NamedTuple):
    track: Hashable
    name: str
    is_asynchronous: bool = False
    is_late: bool = False
    """Whether it is a load that was started just after its role had ended the mbarrier's phase."""


class StrandOrder(Order):
    def __init__(self) -> None:
        super().__init__(0, lambda agent: self.agents[agent].name)
        self.agents: list[Agent] = []
        self.present: Clock = {}
        """The clock of the agent that is making an access."""

    def add(self, agent: Agent) -> int:
        self.agents.append(agent)
        self.count += 1
        return self.count - 1

    def unordered(self, earlier: Array, agents: Array, suspects: Array) -> Array:
        if not suspects.any():
            return suspects
        unknown = [n for n in np.unique(earlier[suspects]).tolist() if self.present.get(self.agents[n].track, -1) < n]
        return suspects & np.isin(earlier, unknown)


class Strand:
    """One role as it runs, or a block that has none. `agent` is its present epoch, or the work that it is starting."""

    def __init__(self, order: StrandOrder, name: str, clock: Clock) -> None:
        self.order, self.name, self.clock = order, name, dict(clock)
        self._groups: dict[Queue, deque[int]] = defaultdict(deque)
        self._latest: Clock = {}
        self._running: dict[tuple[Buffer, bool], int] = {}
        """For a tile, and whether it is to be written, the latest GEMM that such an access must wait for."""
        self._start_epoch()

    def _start_epoch(self) -> None:
        self.agent = self.clock[self] = self.order.add(Agent(self, self.name))
        self.present = self.clock

    @property
    def epoch(self) -> Clock:
        return {self: self.clock[self]}

    @property
    def is_starting(self) -> bool:
        return self.present is not self.clock

    def release(self) -> Clock:
        released = dict(self.clock)
        self._start_epoch()
        return released

    def acquire(self, released: Mapping[Hashable, int]) -> None:
        merge(self.clock, released)

    @contextmanager
    def starting(self, work: Agent) -> Iterator[int]:
        """The accesses made meanwhile are the work's. They follow all that the strand knows of, but it not them."""
        self.agent = self._latest[work.track] = self.order.add(work)
        self.present = self.clock | {work.track: self.agent}
        yield self.agent
        self._start_epoch()

    @contextmanager
    def queuing(self, group: Async) -> Iterator[None]:
        with self.starting(Agent((self, group.queue), f"{_WORK[group.queue]} by {self.name}", True)) as agent:
            yield
        if group.commits:
            self._groups[group.queue].append(agent)
        for gemm in (stmt for stmt in group.body if isinstance(stmt, Gemm)):
            held = [(gemm.a.buffer.memory, True)] if gemm.a.buffer.space == "fragment" else []
            self._running |= dict.fromkeys([(gemm.c.buffer.memory, False), (gemm.c.buffer.memory, True), *held], agent)

    def wait(self, queue: Queue, pending: int) -> None:
        while len(self._groups[queue]) > pending:
            self.acquire({(self, queue): self._groups[queue].popleft()})

    def started(self, queue: Queue) -> Clock:
        """All of a queue's work so far, whether its group is closed or not."""
        return {(self, queue): self._latest.get((self, queue), -1)}

    def await_gemm(self, buffer: Buffer, *, writes: bool) -> None:
        """Any use of a running GEMM's result waits for it, and so does a write to its fragment."""
        if not self.is_starting and (buffer, writes) in self._running:
            self.acquire({(self, "gemms"): self._running[buffer, writes]})


def race_remedy(now: Agent, earlier: Agent, *, writes: bool, wrote: bool) -> str:
    if now.is_late or earlier.is_late:
        return "The load is issued after its phase has ended, so no wait covers it. Arrive after T.tma_copy."
    if earlier.is_asynchronous and wrote:
        return "The tile is used before its load is awaited. Wait for it first."
    if earlier.is_asynchronous:
        return "The slot is released too early, while that still reads it. Wait for it before releasing or reusing it."
    if now.is_asynchronous and writes:
        return (
            "The slot is released too early, or is read before this load is awaited. Use it between the two barriers."
        )
    return (
        "Nothing orders the two roles. One must arrive at a barrier after its access, and the other wait there first."
    )
