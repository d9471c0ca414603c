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


class Ticket(NamedTuple):
    """A counter's old value, and the epochs that had released the counter by then."""

    element: Hashable
    value: Hashable
    before: int


@dataclass
class Clock:
    """A block's present epoch, and the epochs that happen before it, as the bits of an integer."""

    block: int
    epoch: int
    before: int = 0
    tickets: dict[Hashable, list[Ticket]] = field(default_factory=dict)
    """The latest that it has drawn at each atomic."""


class BlockOrder(Order):
    """Atomics order blocks: one that acquires an element comes after all that have released it since it was stored.

    A block that draws a ticket acquires only at a branch that no other value of the counter has taken the same way.
    That is how the last block to finish, or the taker of a lock, knows who came before it.
    """

    def __init__(self, describe: Callable[[int], str]) -> None:
        super().__init__(0, lambda epoch: describe(self._clocks[epoch].block))
        self._clocks: list[Clock] = []
        self._released: dict[Hashable, int] = {}
        self._first_values: dict[Hashable, Hashable] = {}
        """For each outcome of a branch and each counter, the ticket that first led to it."""

    def start(self, block: int) -> Clock:
        self._start_epoch(clock := Clock(block, 0))
        return clock

    def _start_epoch(self, clock: Clock) -> None:
        clock.epoch, self.count = self.count, self.count + 1
        self._clocks.append(clock)

    def acquire(self, clock: Clock, elements: Iterable[Hashable]) -> None:
        for element in elements:
            clock.before |= self._released.get(element, 0)

    def draw(self, clock: Clock, atomic: Hashable, values: Mapping[Hashable, Hashable]) -> None:
        clock.tickets[atomic] = [Ticket(at, value, self._released.get(at, 0)) for at, value in values.items()]

    def branch(self, clock: Clock, atomic: Hashable, outcome: Hashable) -> None:
        for ticket in clock.tickets.get(atomic, ()):
            if self._first_values.setdefault((outcome, ticket.element), ticket.value) == ticket.value:
                clock.before |= ticket.before

    def release(self, clock: Clock, elements: Iterable[Hashable], *, is_store: bool) -> None:
        clock.before |= 1 << clock.epoch
        for element in elements:
            self._released[element] = clock.before if is_store else clock.before | self._released.get(element, 0)
        self._start_epoch(clock)

    def unordered(self, earlier: Array, agents: Array, suspects: Array) -> Array:
        if not (before := self._clocks[agents].before) or not suspects.any():
            return suspects
        known = [epoch for epoch in np.unique(earlier[suspects]).tolist() if before >> epoch & 1]
        return suspects & ~np.isin(earlier, known)
