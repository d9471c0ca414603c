"""One run of a kernel: what its blocks share, and the order in which they take turns."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tilewright.sim.block import Block
from tilewright.sim.lanes import geometry_of
from tilewright.sim.memory import Access, Allocation, GlobalMemory, Progress
from tilewright.sim.program import Array, Instruction
from tilewright.sim.statistics import Statistics, bank_conflicts, sectors

Dimensions = tuple[int, int, int]

_PATIENCE = 1024  # a block that has polled this often is taken to be waiting, even though it changes memory
_IDLE_TURNS = 100_000  # loops that count their polls never repeat a state, so they are given up on


class Checks(NamedTuple):
    step_limit: int = 5_000_000  # instructions in one block
    global_races: bool = False
    resident_blocks: int = 1024


class Launch:
    def __init__(
        self,
        language: str,
        instructions: Sequence[Instruction],
        threads: int,
        warp_size: int,
        allocations: Sequence[Allocation],
        checks: Checks,
    ) -> None:
        self.language = language
        self.instructions = instructions
        self.geometry = geometry_of(threads, warp_size)
        self.checks = checks
        self.progress = Progress()
        self.memory = GlobalMemory(allocations, self.progress)
        self.statistics = Statistics()
        self.executed = [0] * len(instructions)

    def run(self, grid: Dimensions, new_block: Callable[[Dimensions], Block]) -> Statistics:
        """Blocks run one after another. Another starts early only when those that have started are all waiting."""
        indices = ((x, y, z) for z in range(grid[2]) for y in range(grid[1]) for x in range(grid[0]))
        resident: list[Block] = []
        idle_turns = 0
        with np.errstate(all="ignore"):
            while True:
                changes = self.progress.changes
                resident = [block for block in resident if not block.take_turn()]
                idle = self.progress.changes == changes
                idle_turns = idle_turns + len(resident) if idle and resident else 0
                if any(not block.stuck and block.polls < (1 if idle else _PATIENCE) for block in resident):
                    continue
                # Doubling their number keeps a barrier across the whole grid from taking quadratic time.
                room = min(max(len(resident), 1), self.checks.resident_blocks - len(resident))
                started = [new_block(index) for index in itertools.islice(indices, room)]
                if not started and not resident:
                    return self._summarise()
                if idle and not started and (idle_turns > _IDLE_TURNS or all(block.stuck for block in resident)):
                    raise resident[0].deadlock()
                resident += started

    def count_sectors(self, access: Access, size: int) -> None:
        offsets = access.addresses - self.memory.origin(int(access.addresses[0]))
        warps = self.geometry.warp_of.take(access.threads)
        self.statistics.global_sectors_by_line[access.instruction.line] += sectors(warps, offsets, size)

    def count_conflicts(self, access: Access, phases: Array, size: int, banks: int) -> None:
        if conflicts := bank_conflicts(phases, access.addresses, size, banks):
            self.statistics.bank_conflicts_by_line[access.instruction.line] += conflicts

    def _summarise(self) -> Statistics:
        for instruction, count in zip(self.instructions, self.executed, strict=True):
            if count:
                self.statistics.executed_by_opcode[instruction.opcode] += count
                self.statistics.executed_by_line[instruction.line] += count
        return self.statistics
