"""The async proxy, through which wgmma and bulk copies reach shared memory. All other accesses use the generic proxy.

Barriers and mbarriers order accesses within one proxy only. Where an async access follows a generic one and either
writes, `fence.proxy.async` must lie on the chain of synchronisation between them. Any thread on it may execute it:

    ld.shared; fence.proxy.async; bar.sync; cp.async.bulk    every reader fences, before it releases
    ld.shared; bar.sync; fence.proxy.async; cp.async.bulk    the thread that copies fences, after it acquires

The other direction needs no fence, since an implicit one follows the completion of an async access.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from tilewright.sim.lanes import Lanes
from tilewright.sim.memory import Access
from tilewright.sim.ordering import Ordering
from tilewright.sim.program import Array, Fault, Instruction
from tilewright.sim.reductions import greatest, least, some
from tilewright.sim.shared import ReadInFlight, SharedMemory

_MOST_ACCESSES = 4096  # Older generic accesses count as fenced.
_MOST_FENCES = 16  # Older fences count as seen by every thread.
_REMEDY = "That thread must execute fence.proxy.async before the barrier between the two, or this one after it."


class _GenericAccess(NamedTuple):
    time: int
    access: Access
    writes: bool
    first: int  # the lowest cell
    last: int


class _Fence(NamedTuple):
    time: int
    threads: Array
    clocks: Array  # for each of those threads, what it had seen


class AsyncProxy:
    def __init__(self, shared: SharedMemory, ordering: Ordering, is_used: bool) -> None:
        self._shared, self._ordering, self._is_used = shared, ordering, is_used
        self._unfenced: dict[Hashable, _GenericAccess] = {}  # the oldest first
        self._fences: list[_Fence] = []  # those that some thread may not have seen

    def record_generic(self, access: Access, writes: bool) -> None:
        if not self._is_used:
            return
        key = (access.instruction.line, writes, access.size, access.threads.tobytes(), access.addresses.tobytes())
        self._unfenced.pop(key, None)  # A fence that covers a repeated access covers the earlier one too.
        first, last = least(access.addresses), greatest(access.addresses) + access.size - 1
        start = self._shared.start
        self._unfenced[key] = _GenericAccess(self._ordering.tick(), access, writes, first - start, last - start)
        if len(self._unfenced) > _MOST_ACCESSES:
            del self._unfenced[next(iter(self._unfenced))]

    def fence(self, lanes: Lanes) -> None:
        if self._unfenced:
            self._fences.append(_Fence(self._ordering.tick(), lanes.threads, self._ordering.clocks(lanes.threads)))
            self._retire_fences()

    def begin_read(self, threads: Array, cells: Array, instruction: Instruction) -> ReadInFlight:
        """The first axis of `cells` has those of each thread, or one set for all."""
        read = self._shared.begin_read(threads.reshape(-1, *[1] * (cells.ndim - 1)), cells, instruction)
        self._check(threads, cells, writes=False)
        return read

    def end_reads(self, reads: list[ReadInFlight], agent_name: Hashable, waiters: Array) -> None:
        """The first wait empties `reads`. Every waiter then knows that they are over."""
        async_agent = self._ordering.async_agent(agent_name)
        while reads:
            self._shared.end_read(reads.pop(), async_agent)
        self._ordering.observe(waiters, async_agent)

    def begin_write(self, access: Access, data: Array) -> Array:
        """Returns the cells, which are in flight until `races.land`."""
        cells = self._shared.store(access, data, None, lands=False)
        self._check(access.threads[:1], cells[None], writes=True)
        return cells

    def _retire_fences(self) -> None:
        """Forget each fence that every thread has seen, and the accesses that it covers."""
        while self._fences and (self._fences[0].time <= self._ordering.floor or len(self._fences) > _MOST_FENCES):
            clock = self._fences.pop(0).clocks.max(axis=0)
            self._unfenced = {
                key: each for key, each in self._unfenced.items() if least(clock[each.access.threads]) < each.time
            }

    def _fenced_for(self, thread: int) -> Array:
        """A clock of the accesses that come before a fence that this thread has seen."""
        clock = self._ordering.blank()
        for fence in self._fences:
            seen = self._ordering.sees(np.array([thread]), fence.threads, fence.time)
            clock = np.maximum(clock, fence.clocks[seen].max(axis=0, initial=0))
        return clock

    def _check(self, threads: Array, cells: Array, writes: bool) -> None:
        self._retire_fences()
        first, last = least(cells), greatest(cells)
        near = [
            each
            for each in self._unfenced.values()
            if (writes or each.writes) and each.first <= last and first <= each.last
        ]
        if not near:
            return
        for thread, own in zip(threads, np.broadcast_to(cells, (len(threads), *cells.shape[1:])), strict=True):
            fenced, touched = self._fenced_for(thread), np.zeros(self._shared.size, bool)
            touched[own] = True
            for earlier in near:
                if some(exposed := fenced[earlier.access.threads] < earlier.time):
                    self._check_overlap(thread, writes, touched, earlier.access.subset(exposed), earlier.writes)

    def _check_overlap(self, thread: int, writes: bool, touched: Array, earlier: Access, wrote: bool) -> None:
        cells = earlier.cells(self._shared.start)
        if some(common := touched.take(cells)):
            row, column = np.argwhere(common)[0]
            this = f"it {'writes' if writes else 'reads'} {self._shared.place(cells[row, column])}"
            other = f"thread {earlier.threads[row]} {'wrote' if wrote else 'read'} at {earlier.instruction}"
            raise Fault(f"missing proxy fence: {this}, which {other}", thread, _REMEDY)
