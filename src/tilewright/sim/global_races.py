"""Races in global memory between the threads of one block.

This check is optional, because working code has such races: Triton lets every thread load an element that one of them
then overwrites, and uses only that thread's copy.
"""

from __future__ import annotations

from tilewright.sim.memory import Access, GlobalMemory, Region
from tilewright.sim.ordering import Ordering
from tilewright.sim.program import Array
from tilewright.sim.races import RaceDetector
from tilewright.sim.registers import Poison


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
