"""Asynchronous operations that each thread gathers into groups, to wait later for all but the newest few."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tilewright.sim.lanes import Lanes
from tilewright.sim.program import Array

MOST_IN_FLIGHT = 4096
"""Far more than hardware holds before it stalls. The oldest then ends, which bounds a loop that never waits."""


@dataclass
class _Operation:
    awaited: int  # the threads that issued it and have not waited for it
    groups: Array | int  # for each thread, the number of the group that it belongs to
    complete: Callable[[int], None]


class CommitGroups:
    def __init__(self) -> None:
        self._operations: list[_Operation] = []
        self._committed: Array | int = 0  # by each thread; one number for as long as they all agree

    def issue(self, lanes: Lanes, complete: Callable[[int], None]) -> None:
        """`complete` is called with some of these threads, whenever they have waited for the operation."""
        self._operations.append(_Operation(lanes.bits, self._committed, complete))
        if len(self._operations) > MOST_IN_FLIGHT:
            oldest = self._operations.pop(0)
            oldest.complete(oldest.awaited)

    def commit(self, lanes: Lanes) -> None:
        self._committed = self._committed + (1 if lanes.full else lanes.mask)

    def wait(self, lanes: Lanes, newest: int) -> None:
        """Complete all but the `newest` groups. With -1, that includes what is not yet in a group."""
        limit = self._committed - newest
        for operation in self._operations:
            is_due = operation.groups < limit
            due = lanes.bits & (-is_due if isinstance(is_due, bool) else lanes.geometry.bits(is_due))
            if not due:  # nor is any later one
                break
            if done := operation.awaited & due:
                operation.awaited ^= done
                operation.complete(done)
        self._operations = [operation for operation in self._operations if operation.awaited]
