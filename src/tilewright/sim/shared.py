"""A block's shared memory: bounds, poison, races and asynchronous accesses."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from tilewright.sim.memory import Access, PoisonedBytes, Progress
from tilewright.sim.ordering import Ordering
from tilewright.sim.program import Array, Fault, Instruction
from tilewright.sim.races import RaceDetector
from tilewright.sim.reductions import some
from tilewright.sim.registers import Poison


@dataclass(eq=False)
class ReadInFlight:
    cells: Array
    instruction: Instruction


def _whole_rows(marks: Array) -> Array:
    """Marks every byte of each row that has a marked one."""
    size = marks.shape[1]
    words = marks.view(f"u{min(size & -size, 8)}")
    rows: Array = reduce(np.bitwise_or, words.T) != 0
    return rows.repeat(size).reshape(marks.shape)


class SharedMemory:
    """An asynchronous access moves its data at once, but any conflicting access before its wait is a fault."""

    def __init__(self, start: int, size: int, ordering: Ordering, progress: Progress) -> None:
        self.start = start
        self.size = size
        self.races = RaceDetector(size, ordering, self.place)
        self._bytes = PoisonedBytes(size, "shared memory")
        self._progress = progress
        self._reads_in_flight: list[ReadInFlight] = []
        self._readers = np.zeros(size, np.int16)  # how many of those cover each byte

    def place(self, cell: int) -> str:
        return f"shared memory at {self.start + cell:#x}"

    def cells(self, access: Access) -> Array:
        access.check_range(self.start, self.start + self.size, "shared memory")
        return access.cells(self.start)

    def load(self, access: Access) -> tuple[Array, Poison | None]:
        cells = self.cells(access)
        self.races.read(access.threads[:, None], cells, access.instruction, access.atomic)
        return self._bytes.read(cells, access.instruction)

    def store(self, access: Access, data: Array, poison: Poison | None, lands: bool = True) -> Array:
        """Returns the cells. A write that does not land at once needs `races.land`."""
        cells, threads = self.cells(access), access.threads[:, None]
        defined = np.uint8(0xFF) if poison is None else ~poison.bits
        differs = ((self._bytes.data.take(cells) ^ data) & defined != 0) | (self._bytes.defined.take(cells) != defined)
        changes = _whole_rows(differs)
        self._check_reads_in_flight(access, cells, changes)
        if access.own is not None:
            if some(access.own):
                part = access.bytewise(access.own)
                self.races.update_bytes(part.threads, self.cells(part), access.instruction)
        elif access.atomic:
            self.races.update(threads, cells, changes, access.instruction)
        else:
            self.races.write(threads, cells, changes, access.instruction, lands)
        self._bytes.write(cells, data, poison)
        self._progress.changes += some(differs)
        if not access.atomic:
            self.races.check_agreement(threads, cells, (self._bytes.data.take(cells) ^ data) & defined)
        return cells

    def begin_read(self, threads: Array, cells: Array, instruction: Instruction) -> ReadInFlight:
        self.races.check_read(threads, cells)
        read = ReadInFlight(cells, instruction)
        self._reads_in_flight.append(read)
        self._readers[cells] += 1
        return read

    def contents(self, read: ReadInFlight) -> tuple[Array, Poison | None]:
        return self._bytes.read(read.cells, read.instruction)

    def end_read(self, read: ReadInFlight, agent: Any) -> None:
        self._reads_in_flight.remove(read)
        self._readers[read.cells] -= 1
        self.races.record_read(agent, read.cells, read.instruction)

    def check_idle(self) -> None:
        """A block's memory goes to another when it ends."""
        for read in self._reads_in_flight:
            raise Fault(
                f"missing wait: the block ends during the asynchronous read of shared memory at {read.instruction}"
            )

    def _check_reads_in_flight(self, access: Access, cells: Array, changes: Array) -> None:
        if self._reads_in_flight and (busy := (self._readers.take(cells) != 0) & changes).any():
            row, column = np.argwhere(busy)[0]
            read = next(read for read in self._reads_in_flight if cells[row, column] in read.cells)
            problem = f"missing wait: it writes {self.place(cells[row, column])} during the asynchronous read of it at"
            raise Fault(f"{problem} {read.instruction}", access.threads[row])
