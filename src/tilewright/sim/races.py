"""Finds unsynchronised accesses to the bytes of one memory.

Throughout, `cells` are byte offsets, and `threads` and `agents` broadcast against them to say who touches each.

A write of the value that is already there cannot disturb anyone, so it is no race. It still conflicts with a later
write of another value, just as a read does, and it is kept among the reads.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.sim.memory import Access, GlobalMemory, Region
from tilewright.sim.ordering import Ordering
from tilewright.sim.program import Array, Fault, Instruction
from tilewright.sim.reductions import every, greatest, some
from tilewright.sim.registers import Poison

IN_FLIGHT = np.iinfo(np.int32).max  # the time of an asynchronous write that nobody has waited for
_REMEMBERED = 4096
_REMEDY = "A barrier, or another release and acquire, must come between the two."


@dataclass(slots=True)
class _Access:
    agents: Any
    cells: Array
    previous: Array  # for each cell, the time of the access before this one
    instruction: Instruction
    verb: str


class _Trail:
    """Accesses that do not exclude each other, such as reads. Those of each cell form a chain, the latest first."""

    def __init__(self, size: int, ordering: Ordering) -> None:
        self.ordering = ordering
        self.latest = np.zeros(size, np.int32)
        self.end = 0
        self._accesses: dict[int, _Access] = {}

    def add(self, agents: Any, cells: Array, instruction: Instruction, verb: str) -> None:
        if self.end <= self.ordering.floor:
            self._accesses.clear()
        elif len(self._accesses) > 2 * _REMEMBERED:
            self._accesses = dict(list(self._accesses.items())[-_REMEMBERED:])
        self.end = self.ordering.tick()
        self._accesses[self.end] = _Access(agents, cells, self.latest.take(cells), instruction, verb)
        self.latest[cells] = self.end

    def touching(self, cells: Array) -> Iterator[tuple[int, _Access, Array, Array]]:
        """Each access to these cells since the last block-wide barrier, with the cells in common and its agents."""
        floor = self.ordering.floor
        if self.end <= floor or greatest(latest := self.latest.take(cells)) <= floor:
            return
        wanted = np.zeros(len(self.latest), bool)
        wanted[cells] = True
        visited = set(_distinct(latest))
        queue = sorted(-time for time in visited)
        while queue and (time := -heapq.heappop(queue)) > floor and (access := self._accesses.get(time)):
            hit = wanted.take(access.cells)
            yield time, access, access.cells[hit], _for_each(hit, access.agents)[hit]
            for earlier in set(_distinct(access.previous[hit])) - visited:
                visited.add(earlier)
                heapq.heappush(queue, -earlier)


def _for_each(cells: Array, agents: Any) -> Array:
    """Quicker than `np.broadcast_to`, and so is all that reads the result."""
    spread = np.empty(cells.shape, np.int64)
    spread[...] = agents
    return spread


def _distinct(times: Array) -> list[int]:
    first = int(times.flat[0])
    return [first] if every(times == first) else np.unique(times).tolist()


class RaceDetector:
    def __init__(self, size: int, ordering: Ordering, place: Callable[[int], str]) -> None:
        self.ordering = ordering
        self.place = place
        self.written_at = np.zeros(size, np.int32)
        self.writer = np.zeros(size, np.int16)
        self._written_by = np.zeros(size, np.int32)  # a line
        self._instructions: dict[int, Instruction] = {}
        self._reads = _Trail(size, ordering)
        self._updates = _Trail(size, ordering)  # atomic writes

    def read(self, threads: Array, cells: Array, instruction: Instruction, atomic: bool = False) -> None:
        self.check_read(threads, cells, atomic)
        if not atomic:
            self.record_read(threads, cells, instruction)

    def check_read(self, threads: Array, cells: Array, atomic: bool = False) -> None:
        self._check_writes(threads, cells, "reads", may_be_part=atomic)
        if not atomic:
            self._check_trail(self._updates, threads, cells, "reads")

    def record_read(self, agents: Any, cells: Array, instruction: Instruction) -> None:
        self._reads.add(agents, cells, instruction, "read")

    def update(self, threads: Array, cells: Array, changes: Array, instruction: Instruction) -> None:
        """An atomic write, which conflicts with all but other atomic accesses."""
        if some(changes):
            changers, changed = _for_each(cells, threads)[changes], cells[changes]
            self._check_writes(changers, changed, "updates")
            self._check_trail(self._reads, changers, changed, "updates")
        self._updates.add(threads, cells, instruction, "updated")

    def update_bytes(self, threads: Array, cells: Array, instruction: Instruction) -> None:
        """An atomic write that counts only for the bytes that it changed, given one to a row."""
        self.update(threads[:, None], cells, np.ones(cells.shape, bool), instruction)

    def write(self, threads: Array, cells: Array, changes: Array, instruction: Instruction, lands: bool = True) -> None:
        """`changes` tells which cells get a new value. Unless it `lands`, the write stays in flight until `land`."""
        threads = _for_each(cells, threads)
        changers, changed = (threads, cells) if every(changes) else (threads[changes], cells[changes])
        if changed.size:
            self._check_writes(changers, changed, "writes")
            for trail in (self._reads, self._updates):
                self._check_trail(trail, changers, changed, "writes")
                if trail.end > self.ordering.floor:
                    trail.latest[changed] = 0
        owners, owned = (changers, changed) if lands else (threads, cells)
        self.writer[owned] = owners
        self.written_at[owned] = self.ordering.tick() if lands else IN_FLIGHT
        self._written_by[owned] = instruction.line
        self._instructions[instruction.line] = instruction
        if lands and some(repeats := ~changes | (self.writer.take(cells) != threads)):
            self._reads.add(threads[repeats], cells[repeats], instruction, "wrote")

    def check_agreement(self, threads: Array, cells: Array, overwritten: Array) -> None:
        """After a write: `overwritten` tells which cells do not hold what their thread wrote."""
        if some(overwritten):
            row, column = np.argwhere(overwritten)[0]
            problem = f"race: threads write different values to {self.place(cells[row, column])} in this instruction"
            raise Fault(problem, threads[row, 0])

    def land(self, agents: Any, cells: Array) -> None:
        self.writer[cells] = agents
        self.written_at[cells] = self.ordering.tick()

    def last_write(self, cell: int) -> Instruction:
        return self._instructions[self._written_by[cell]]

    def _check_writes(self, threads: Array, cells: Array, verb: str, may_be_part: bool = False) -> None:
        """A word that is read atomically may be wanted for one of its bytes, so it is enough to see one."""
        times = self.written_at.take(cells)
        if greatest(times) <= self.ordering.floor:
            return
        unseen = ~self.ordering.sees(threads, self.writer.take(cells), times)
        if may_be_part:
            unseen = unseen & unseen.all(axis=1, keepdims=True)
        if not some(unseen):
            return
        threads, cells = (np.broadcast_to(array, unseen.shape)[unseen] for array in (threads, cells))
        if verb == "reads" and self.written_at[cells].max() != IN_FLIGHT:
            unseen = ~self._sees_a_repeat(threads, cells)
            threads, cells = threads[unseen], cells[unseen]
        for thread, cell in zip(threads, cells, strict=True):
            if self.written_at[cell] == IN_FLIGHT:
                problem = f"missing wait: it {verb} {self.place(cell)} during the asynchronous copy to there at"
                raise Fault(f"{problem} {self.last_write(cell)}", thread)
            raise self._race(thread, verb, cell, self.writer[cell], "wrote", self.last_write(cell))

    def _sees_a_repeat(self, threads: Array, cells: Array) -> Array:
        """Where several threads wrote the same value, a reader needs to see only one of them."""
        seen = np.zeros(len(cells), bool)
        for time, access, shared, agents in self._reads.touching(cells):
            if access.verb == "wrote":
                readers, writers = np.nonzero(cells[:, None] == shared)
                seen[readers[self.ordering.sees(threads[readers], agents[writers], time)]] = True
        return seen

    def _check_trail(self, trail: _Trail, threads: Array, cells: Array, verb: str) -> None:
        accessor = None
        for time, access, shared, agents in trail.touching(cells):
            if accessor is None:  # of the threads that touch one cell, the first and the last stand for all
                accessor = np.zeros((2, len(trail.latest)), np.int16)
                all_threads, all_cells = _for_each(cells, threads).ravel(), cells.ravel()
                accessor[0, all_cells], accessor[1, all_cells[::-1]] = all_threads, all_threads[::-1]
            accessors = accessor.take(shared, axis=1)
            if not every(seen := self.ordering.sees(accessors, agents, time)):
                row, i = np.argwhere(~seen)[0]
                raise self._race(accessors[row, i], verb, shared[i], agents[i], access.verb, access.instruction)

    def _race(self, thread: Any, verb: str, cell: Any, agent: Any, did: str, instruction: Instruction) -> Fault:
        other = f"thread {agent}" if agent < self.ordering.geometry.width else "an asynchronous operation"
        return Fault(f"race: it {verb} {self.place(cell)}, which {other} {did} at {instruction}", thread, _REMEDY)


# Races in global memory between the threads of one block.
#
# This check is optional, because working code has such races: Triton lets every thread load an element that one of them
# then overwrites, and uses only that thread's copy.


class WatchedMemory:
    """One block's view of global memory."""

    def __init__(self, memory: GlobalMemory, ordering: Ordering) -> None:
        self._memory = memory
        self._ordering = ordering
        self._detectors: dict[int, RaceDetector] = {}

    def load(self, access: Access) -> tuple[Array, None]:
        if not access.atomic:
            for region, rows, cells in self._memory.locate(access):
                self._detector(region).read(access.threads[rows, None], cells, access.instruction)
        return self._memory.load(access)

    def store(self, access: Access, data: Array, poison: Poison | None) -> None:
        old, _ = self._memory.load(access)
        self._memory.store(access, data, poison)
        changes = old != data if access.own is None else access.own
        if access.atomic:
            if changes.any():
                changed = access.bytewise(changes)
                for region, rows, cells in self._memory.locate(changed):
                    self._detector(region).update_bytes(changed.threads[rows], cells, access.instruction)
            return
        for region, rows, cells in self._memory.locate(access):
            detector, threads = self._detector(region), access.threads[rows, None]
            detector.write(threads, cells, changes[rows], access.instruction)
            detector.check_agreement(threads, cells, region.data.take(cells) != data[rows])

    def _detector(self, region: Region) -> RaceDetector:
        if region.start not in self._detectors:
            detector = RaceDetector(len(region.data), self._ordering, lambda cell: f"byte {cell} of {region.name}")
            self._detectors[region.start] = detector
        return self._detectors[region.start]
