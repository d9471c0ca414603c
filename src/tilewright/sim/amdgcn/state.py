"""What a launch and a workgroup of AMDGCN hold, beyond what every GPU's do.

The scheduler's strands are whole waves here. Within them, EXEC says which lanes a vector instruction works on.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from tilewright.caching import cached_property
from tilewright.errors import KernelError
from tilewright.sim.amdgcn import abi
from tilewright.sim.amdgcn.architecture import WAVE_SIZE, lds_phases
from tilewright.sim.amdgcn.counters import Counters
from tilewright.sim.amdgcn.slots import EXEC, mask_bytes
from tilewright.sim.block import Block
from tilewright.sim.lanes import Lanes
from tilewright.sim.launch import Checks, Dimensions, Launch
from tilewright.sim.memory import Access, Allocation, Memory, PrivateMemory, round_up
from tilewright.sim.program import Array, Fault
from tilewright.sim.registers import Poison

if TYPE_CHECKING:
    from tilewright.sim.amdgcn.kernel import Kernel

_SECTOR = 64


class AmdLaunch(Launch):
    def __init__(
        self,
        kernel: Kernel,
        grid: Dimensions,
        block: Dimensions,
        parameters: bytes,
        allocations: Sequence[Allocation],
        shared_bytes: int,
        checks: Checks,
    ) -> None:
        self.kernel = kernel
        self.shared = range(round_up(kernel.descriptor.lds_size + shared_bytes, 4))  # narrow atomics use whole words
        self.dispatch = abi.Dispatch(kernel.module, kernel.descriptor, grid, block, parameters, shared_bytes)
        threads = round_up(math.prod(block), WAVE_SIZE)
        allocations = [*allocations, *self.dispatch.allocations]
        super().__init__("AMDGCN", kernel.instructions, threads, WAVE_SIZE, allocations, checks)


class AmdBlock(Block):
    launch: AmdLaunch

    def __init__(self, launch: AmdLaunch, index: Dimensions) -> None:
        super().__init__(launch, index, launch.kernel.registers.fresh(launch.geometry), launch.shared)
        for slot, value in launch.dispatch.initial_registers(index).items():
            self.registers.values[slot], self.registers.flags[slot] = value, 0
        self._ready = {launch.kernel.body.start: self.live}
        self.counters = Counters(self)
        self._exec: tuple[Array | None, Array | None, int] = None, None, 0

    @cached_property
    def scratch(self) -> PrivateMemory:
        return PrivateMemory(self.launch.kernel.descriptor.scratch_size, self.geometry.width)

    def active(self, waves: Lanes) -> Lanes:
        registers = self.registers
        low, high = registers.values[EXEC], registers.values[EXEC + 1]
        if registers.flags[EXEC] or registers.flags[EXEC + 1]:
            for slot in (EXEC, EXEC + 1):
                registers.defined(slot, waves, "the EXEC mask")
        if low is not self._exec[0] or high is not self._exec[1]:
            self._exec = low, high, int.from_bytes(mask_bytes(low, high).tobytes(), "little")
        return self.geometry.lanes(self._exec[2] & waves.bits)

    def in_order(self, waves: Lanes) -> None:
        """A wave's memory accesses take effect in order, so its lanes need no barrier between them."""
        if self.geometry.warp_count == 1:
            self.ordering.join_block()  # which says the same, and is far quicker to check
        else:
            self.ordering.converge(waves)

    def by_value(self, values: Array, waves: Lanes) -> Iterator[tuple[int, Lanes]]:
        """Group waves by a scalar."""
        for value in sorted(set(values[::WAVE_SIZE].take(waves.warps).tolist())):
            yield value, self.geometry.lanes(waves.bits & self.geometry.bits(values == value))

    def check_overwrite(self, slots: Sequence[int], lanes: Lanes) -> None:
        """A load that lands later would undo a write to its register."""
        flags, width = self.registers.flags, self.geometry.width
        for slot in slots:
            if flags[slot] >> width:
                self.registers.poisoned([slot], lanes)

    def rearrange(
        self,
        targets: Sequence[int],
        sources: Sequence[int],
        writers: Lanes,
        readers: Lanes,
        move: Callable[..., Sequence[Array]],
    ) -> None:
        """Write registers with bits that `move` takes from the `readers`' registers. Their poison moves likewise."""
        registers = self.registers
        results = move(*(registers.values[slot] for slot in sources))
        poisons: list[Poison | None] = [None] * len(targets)
        if origin := registers.poisoned(sources, readers):
            poisons = [Poison(bits, origin) for bits in move(*map(registers.poison_bits, sources))]
        self.check_overwrite(targets, writers)
        for slot, result, poison in zip(targets, results, poisons, strict=True):
            registers.write(slot, result, writers, poison)

    def defined64(self, slots: Sequence[int], lanes: Lanes, role: str) -> Array:
        """One register or a pair, as int64."""
        words = [self.registers.defined(slot, lanes, role).astype(np.int64) for slot in slots]
        return words[0] if len(words) == 1 else words[1] << 32 | words[0]

    def memory(self, space: str) -> Memory:
        return self.shared if space == "lds" else self.scratch if space == "scratch" else self.global_memory

    def count(self, space: str, access: Access, reads: bool) -> None:
        if space == "global":
            self.launch.count_sectors(access, _SECTOR)
        elif space == "lds":
            architecture, size = self.launch.kernel.architecture, 16 if access.size == 12 else access.size
            phases = lds_phases(architecture, self.geometry.width, size, reads).take(access.threads)
            self.launch.count_conflicts(access, phases, size, architecture.banks)

    def error(self, fault: Fault) -> KernelError:
        return super().error(self.counters.explain(fault))
