"""What a launch and a block of PTX hold, beyond what every GPU's do."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from tilewright.caching import cached_property
from tilewright.sim.block import Block
from tilewright.sim.groups import CommitGroups
from tilewright.sim.launch import Checks, Dimensions, Launch
from tilewright.sim.memory import Access, Allocation, ConstantMemory, Memory, PrivateMemory, aligned_copy
from tilewright.sim.program import Array, Fault
from tilewright.sim.ptx.asynchrony import MBarrier, WgmmaRegisters
from tilewright.sim.ptx.proxy import AsyncProxy
from tilewright.sim.ptx.storage import SHARED_START, WINDOW_BITS, WINDOWS
from tilewright.sim.registers import Poison

if TYPE_CHECKING:
    from tilewright.sim.ptx.kernel import Kernel

WARP_SIZE = 32
_BANKS = 32
_SECTOR = 32
_SPACES = list(WINDOWS)


class PtxLaunch(Launch):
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
        self.kernel, self.grid, self.block, self.shared_bytes = kernel, grid, block, shared_bytes
        storage = kernel.storage
        end = storage.dynamic_shared_start + shared_bytes if shared_bytes else storage.sizes["shared"]
        self.shared = range(SHARED_START, end)
        images = {space: aligned_copy(image, 1024) for space, image in storage.images.items()}
        self._keeps_alive = images["global"]
        self.variables = images["global"].ctypes.data  # the address of the module's .global variables
        for space, place in storage.pointers:
            images[space][place : place + 8].view(np.uint64)[0] += self.variables
        self.constants = ConstantMemory(images["const"].tobytes(), "constant memory")
        self.parameters = ConstantMemory(parameters, "the kernel's parameters")
        allocations = [*allocations, Allocation(self.variables, len(images["global"]), True, "the module's variables")]
        super().__init__("PTX", kernel.instructions, block[0] * block[1] * block[2], WARP_SIZE, allocations, checks)


class PtxBlock(Block):
    launch: PtxLaunch

    def __init__(self, launch: PtxLaunch, index: Dimensions) -> None:
        storage = launch.kernel.storage
        super().__init__(launch, index, launch.kernel.registers.fresh(launch.geometry), launch.shared)
        for slot, value in storage.inputs.items():
            self.registers.values[slot] = np.full(self.geometry.width, value(self)).astype(storage.dtypes[slot])
            self.registers.flags[slot] = 0
        self.copies = CommitGroups()
        self.bulk_stores = CommitGroups()
        self.gemms = CommitGroups()
        self.mbarriers: dict[int, MBarrier] = {}
        self.proxy = AsyncProxy(self.shared, self.ordering, launch.kernel.uses_async_proxy)
        self.wgmma_registers = WgmmaRegisters()
        self.ballots = np.zeros(self.geometry.width, bool)  # what each thread brought to the barrier that it waits at

    @cached_property
    def local(self) -> PrivateMemory:
        return PrivateMemory(self.launch.kernel.storage.sizes["local"], self.geometry.width)

    def memory(self, space: str) -> Memory:
        if space in ("shared", "local"):
            return self.shared if space == "shared" else self.local
        if space == "global":
            return self.global_memory
        return self.launch.constants if space == "const" else self.launch.parameters

    def resolve(self, space: str | None, access: Access) -> Iterator[tuple[str, slice | Array, Access]]:
        """Split an access, which may be generic, by state space. Each part comes with the rows that it has."""
        access.check_alignment(access.size)
        if space:
            yield space, slice(None), access
            return
        windows = access.addresses >> WINDOW_BITS
        windows[(windows < 0) | (windows >= len(_SPACES))] = 0
        for window in np.unique(windows):
            part = access.subset(rows := windows == window)
            yield _SPACES[window], rows, part._replace(addresses=part.addresses - (window << WINDOW_BITS))

    def in_shared(self, space: str | None, access: Access) -> Access:
        (space, _, access), *others = self.resolve(space, access)
        if space != "shared" or others:
            raise Fault("the address is not in shared memory", access.threads[0])
        return access

    def load(self, space: str | None, access: Access) -> tuple[Array, Poison | None]:
        data = np.empty((len(access.threads), access.size), np.uint8)
        poison = None
        for part_space, rows, part in self.resolve(space, access):
            data[rows], found = self.memory(part_space).load(part)
            if found:
                poison = Poison(poison.bits if poison else np.zeros_like(data), found.origin)
                poison.bits[rows] = found.bits
            self.record(part_space, part, writes=False)
        return data, poison

    def store(self, space: str | None, access: Access, data: Array, poison: Poison | None) -> None:
        for part_space, rows, part in self.resolve(space, access):
            self.memory(part_space).store(part, data[rows], poison and Poison(poison.bits[rows], poison.origin))
            self.record(part_space, part, writes=True)

    def record(self, space: str, access: Access, writes: bool) -> None:
        """Note a thread's finished access."""
        self.count(space, access)
        if space == "shared":
            self.proxy.record_generic(access, writes)

    def count(self, space: str, access: Access) -> None:
        if space == "global":
            self.launch.count_sectors(access, _SECTOR)
        elif space == "shared":  # a warp is served 128 bytes at a time
            phases = access.threads // min(WARP_SIZE, 4 * _BANKS // access.size)
            self.launch.count_conflicts(access, phases, access.size, _BANKS)
