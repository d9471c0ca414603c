"""A hardware barrier. It counts warps, and a warp has arrived once all its threads that are still running have."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tilewright.sim.lanes import Lanes, first_thread
from tilewright.sim.program import Array, Fault

if TYPE_CHECKING:
    from tilewright.sim.block import Block

# Called as a barrier opens, with the threads of one arrival and all the threads that waited.
Opened = Callable[[Lanes, Lanes], None]


@dataclass
class Arrival:
    pc: int
    bits: int
    opened: Opened | None


class Barrier:
    def __init__(self) -> None:
        self.waiting: list[Arrival] = []
        self._expected: int | None = None  # warps; None for all that are still running
        self._members = -1  # the threads that may take part
        self._passed: list[Array] = []  # a clock for each warp that arrived and went on

    def wait(
        self, block: Block, lanes: Lanes, warps: int | None, opened: Opened | None = None, members: int = -1
    ) -> None:
        self._members = members
        self._expect(warps, lanes)
        self.waiting.append(Arrival(block.pc, lanes.bits, opened))
        self.settle(block)

    def arrive(self, block: Block, lanes: Lanes, warps: int) -> None:
        """Count whole warps without stopping them."""
        self._expect(warps, lanes)
        self._passed += [block.ordering.release(lanes.threads)] * lanes.warp_count
        block.launch.progress.changes += 1
        self.settle(block)

    def settle(self, block: Block) -> None:
        while self.waiting or self._passed:
            present = sum(arrival.bits for arrival in self.waiting)
            running = [bits for warp in block.team.warp_bits if (bits := warp & block.live & self._members)]
            arrived = [bits for bits in running if not bits & ~present]
            expected = self._expected or len(running)
            if not expected or len(arrived) + len(self._passed) < expected:
                return
            clocks, self._passed = self._passed[:expected], self._passed[expected:]
            if bits := sum(arrived[: expected - len(clocks)]):
                self._open(block, block.team.lanes(bits), clocks)

    def _open(self, block: Block, lanes: Lanes, clocks: list[Array]) -> None:
        if lanes.bits == block.live:
            block.ordering.join_block()
        else:
            block.ordering.acquire(lanes.threads, np.max([block.ordering.release(lanes.threads), *clocks], axis=0))
        for arrival in self.waiting:
            if bits := arrival.bits & lanes.bits:
                if arrival.opened:
                    arrival.opened(block.team.lanes(bits), lanes)
                block.resume(arrival.pc + 1, bits)
                arrival.bits ^= bits
        self.waiting = [arrival for arrival in self.waiting if arrival.bits]

    def _expect(self, warps: int | None, lanes: Lanes) -> None:
        counts = {count or lanes.team.warp_count for count in (warps, self._expected)}
        if (self.waiting or self._passed) and len(counts) > 1:
            raise Fault("threads disagree on how many take part in this barrier", first_thread(lanes.bits))
        self._expected = warps
