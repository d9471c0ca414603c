"""The memory operations that a wave has issued and not waited for.

vmcnt counts vector memory operations, which end in order. lgkmcnt counts LDS operations, which do too, and scalar
loads, which do not: only a wait for zero covers those. Data moves at once, but nobody may use it before the wait.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tilewright.sim.groups import MOST_IN_FLIGHT, CommitGroups
from tilewright.sim.lanes import Lanes
from tilewright.sim.memory import Access
from tilewright.sim.program import Fault, Instruction
from tilewright.sim.registers import Delivery

if TYPE_CHECKING:
    from tilewright.sim.amdgcn.state import AmdBlock


@dataclass
class _LdsAccess:
    access: Access
    writes: bool
    awaited: int


class Counters:
    def __init__(self, block: AmdBlock) -> None:
        self._block = block
        self.vector, self.lds, self.scalar = CommitGroups(), CommitGroups(), CommitGroups()
        self._loaded_by: defaultdict[int, dict[CommitGroups, int]] = defaultdict(dict)
        """For each register and counter, the threads whose latest load into it was that counter's."""
        self._lds_accesses: list[_LdsAccess] = []
        self._overtaken: set[Instruction] = set()  # LDS instructions that a barrier did not wait for

    def wait(self, waves: Lanes, vmcnt: int | None, lgkmcnt: int | None) -> None:
        if vmcnt is not None:
            self.vector.wait(waves, vmcnt)
        if lgkmcnt is not None:
            self.lds.wait(waves, lgkmcnt)
            self._forget_finished()
        if lgkmcnt == 0:
            self.scalar.wait(waves, -1)

    def load(self, counter: CommitGroups, slots: Sequence[int], lanes: Lanes, write: Callable[[], None]) -> None:
        """Call `write`, and hold back the registers that it writes until their wait."""
        block = self._block
        for slot in slots:  # An earlier load that ends in order with this one does no harm.
            ordered = 0 if counter is self.scalar else self._loaded_by[slot].get(counter, 0)
            if unordered := lanes.bits & ~ordered:
                block.check_overwrite([slot], block.geometry.lanes(unordered))
        write()
        delivery = Delivery(lanes.bits, "the load", block.instruction)
        for slot in slots:
            block.registers.expect(slot, delivery, lanes.bits)
            latest = self._loaded_by[slot]
            self._loaded_by[slot] = {other: bits & ~lanes.bits for other, bits in latest.items()}
            self._loaded_by[slot][counter] = latest.get(counter, 0) | lanes.bits

        def complete(bits: int) -> None:
            delivery.awaited &= ~bits

        counter.issue(lanes, complete)

    def access_lds(self, access: Access, lanes: Lanes, writes: bool) -> None:
        entry = _LdsAccess(access, writes, lanes.bits)
        self._lds_accesses.append(entry)
        if len(self._lds_accesses) > 2 * MOST_IN_FLIGHT:
            self._forget_finished()

        def complete(bits: int) -> None:
            entry.awaited &= ~bits

        self.lds.issue(lanes, complete)

    def _forget_finished(self) -> None:
        self._lds_accesses = [each for each in self._lds_accesses if each.awaited]

    def pass_barrier(self, waves: Lanes) -> None:
        """A barrier waits for no memory operation, so for other waves those still under way come after it."""
        shared = self._block.shared
        for entry in self._lds_accesses:
            if late := entry.awaited & waves.bits:
                access = entry.access.subset(self._block.geometry.mask(late).take(entry.access.threads))
                threads, cells = access.threads[:, None], shared.cells(access)
                if access.atomic:
                    shared.races.update(threads, cells, np.zeros(cells.shape, bool), access.instruction)
                elif entry.writes:
                    shared.races.land(threads, cells)
                else:
                    shared.races.record_read(threads, cells, access.instruction)
                self._overtaken.add(access.instruction)

    def explain(self, fault: Fault) -> Fault:
        if fault.problem.startswith("race") and any(fault.problem.endswith(str(each)) for each in self._overtaken):
            remedy = "s_barrier does not wait for the LDS: s_waitcnt lgkmcnt must cover that access first."
            return Fault(f"missing wait before a barrier, and so a {fault.problem}", fault.thread, remedy)
        return fault
