"""Happens-before within one round of the race detector.

An agent is an epoch: what one block, thread or iteration does between two of the points at which it synchronises.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tilewright.ir.operators import Array
from tilewright.ir.statements import Atomic


class Order(ABC):
    """`count` is the number of agents so far."""

    def __init__(self, count: int, describe: Callable[[int], str]) -> None:
        self.count, self.describe = count, describe

    @abstractmethod
    def unordered(self, earlier: Array, agents: Array, suspects: Array) -> Array:
        """The `suspects` in which the `earlier` agent is not known to come before the present one."""


class LaneOrder(Order):
    """A barrier for some of the lanes starts a new phase, in which all have new numbers."""

    def __init__(self, lanes: int, describe: Callable[[int], str]) -> None:
        super().__init__(lanes, lambda agent: describe(agent % lanes))
        self._lanes = lanes
        self._seen: Array = None
        """For each pair of lanes, how many of the second's phases happen before what the first does now."""

    def agents(self, lanes: Array) -> Array:
        return lanes + (self.count - self._lanes)

    def meet(self, groups: Iterable[Array]) -> None:
        if self._seen is None:
            self._seen = np.zeros((self._lanes, self._lanes), np.int32)
        np.fill_diagonal(self._seen, self.count // self._lanes)
        for lanes in groups:
            self._seen[lanes] = self._seen[lanes].max(0)
        self.count += self._lanes

    def unordered(self, earlier: Array, agents: Array, suspects: Array) -> Array:
        if self._seen is None:
            return suspects
        (phase, other), lane = np.divmod(earlier, self._lanes), agents % self._lanes
        return suspects & (other != lane) & (phase >= self._seen[lane, other])


@dataclass(frozen=True)
class Past:
    """Some epochs, as the bits of integers: those that atomics show to be `earlier`, and those of them whose accesses
    a release and an acquire have made `visible`.
    """

    earlier: int = 0
    visible: int = 0

    def __or__(self, other: Past) -> Past:
        return Past(self.earlier | other.earlier, self.visible | other.visible)


class Ticket(NamedTuple):
    """A counter's old value, and the epochs that had written the counter by then."""

    element: Hashable
    value: Hashable
    past: Past


@dataclass
class Clock:
    """A block's present epoch, and those that come before it."""

    block: int
    epoch: int
    past: Past = Past()
    tickets: dict[Hashable, list[Ticket]] = field(default_factory=dict)
    """The latest that it has drawn at each atomic."""


class BlockOrder(Order):
    """Atomics order blocks: one that acquires an element comes after all that have released it since it was stored.

    A block that draws a ticket acquires only at a branch that no other value of the counter has taken the same way.
    That is how the last block to finish, or the taker of a lock, knows who came before it.

    Relaxed atomics order nothing but the accesses to their own tensor. For those the checker sets `trusts_relaxed`.
    """

    def __init__(self, describe: Callable[[int], str]) -> None:
        super().__init__(0, lambda epoch: describe(self._clocks[epoch].block))
        self._clocks: list[Clock] = []
        self.trusts_relaxed = False
        self._released: dict[Hashable, Past] = {}
        self._first_values: dict[Hashable, Hashable] = {}
        """For each outcome of a branch and each counter, the ticket that first led to it."""

    def start(self, block: int) -> Clock:
        self._start_epoch(clock := Clock(block, 0))
        return clock

    def _start_epoch(self, clock: Clock) -> None:
        clock.epoch, self.count = self.count, self.count + 1
        self._clocks.append(clock)

    def acquire(self, clock: Clock, atomic: Atomic, elements: Iterable[Hashable]) -> None:
        for element in elements:
            _learn(clock, atomic, self._released.get(element, Past()))

    def draw(self, clock: Clock, atomic: Atomic, values: Mapping[Hashable, Hashable]) -> None:
        clock.tickets[atomic] = [Ticket(at, value, self._released.get(at, Past())) for at, value in values.items()]

    def branch(self, clock: Clock, atomic: Atomic, outcome: Hashable) -> None:
        for ticket in clock.tickets.get(atomic, ()):
            if self._first_values.setdefault((outcome, ticket.element), ticket.value) == ticket.value:
                _learn(clock, atomic, ticket.past)

    def release(self, clock: Clock, atomic: Atomic, elements: Iterable[Hashable]) -> None:
        clock.past |= Past(1 << clock.epoch, 1 << clock.epoch)
        releases = atomic.order not in ("relaxed", "acquire")
        for element in elements:
            old = self._released.get(element, Past())
            new = clock.past if releases else Past(clock.past.earlier, old.visible)
            self._released[element] = new if atomic.only_stores else new | old
        self._start_epoch(clock)

    def unordered(self, earlier: Array, agents: Array, suspects: Array) -> Array:
        past = self._clocks[agents].past
        if not (before := past.earlier if self.trusts_relaxed else past.visible) or not suspects.any():
            return suspects
        known = [epoch for epoch in np.unique(earlier[suspects]).tolist() if before >> epoch & 1]
        return suspects & ~np.isin(earlier, known)


def _learn(clock: Clock, atomic: Atomic, past: Past) -> None:
    clock.past |= past if atomic.order not in ("relaxed", "release") else Past(past.earlier)
