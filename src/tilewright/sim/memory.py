"""Global and thread-private memory. Data travels as a row of bytes for each address."""

from __future__ import annotations

import ctypes
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np

from tilewright.sim.program import Array, Fault, Instruction
from tilewright.sim.reductions import greatest, least, some
from tilewright.sim.registers import Poison

_READABLE, _WRITABLE = 1, 2


def round_up(size: int, alignment: int) -> int:
    return -(-size // alignment) * alignment


def aligned_copy(contents: bytes | bytearray, alignment: int) -> Array:
    room = np.empty(len(contents) + alignment, np.uint8)
    copy = room[-room.ctypes.data % alignment :][: len(contents)]
    copy[:] = np.frombuffer(contents, np.uint8)
    return copy


class Access(NamedTuple):
    instruction: Instruction
    threads: Array
    addresses: Array  # int64
    size: int
    atomic: bool = False
    own: Array | None = None  # of a word that may be updated for the sake of a part, the bytes that each thread changed

    def subset(self, which: Array) -> Access:
        return self._replace(threads=self.threads[which], addresses=self.addresses[which], own=None)

    def bytewise(self, which: Array) -> Access:
        return self._replace(
            threads=self.threads[np.nonzero(which)[0]], addresses=self.cells(0)[which], size=1, own=None
        )

    def cells(self, start: int) -> Array:
        """The offset from `start` of each byte."""
        cells: Array = self.addresses.repeat(self.size).reshape(-1, self.size)
        cells += _byte_numbers(len(cells), self.size)
        cells -= start
        return cells

    def check_alignment(self, alignment: int) -> None:
        if some(self.addresses & alignment - 1):
            raise self.fault(self.addresses % alignment != 0, "misaligned access", f"is not a multiple of {alignment}")

    def check_range(self, start: int, end: int, memory: str) -> None:
        if least(self.addresses) < start or greatest(self.addresses) > end - self.size:
            outside = (self.addresses < start) | (self.addresses > end - self.size)
            extent = f"the {end - start} bytes of {memory}" + (f", which start at {start:#x}" if start else "")
            raise self.fault(outside, "out-of-range access", f"is outside {extent}")

    def fault(self, where: Array, kind: str, why: str) -> Fault:
        i = where.argmax()
        return Fault(f"{kind}: {self.size} bytes at {int(self.addresses[i]) % 2**64:#x}, which {why}", self.threads[i])


@lru_cache(maxsize=256)
def _byte_numbers(rows: int, size: int) -> Array:
    """Broadcasting one short row would take twice as long."""
    return np.tile(np.arange(size), (rows, 1))


class Memory(Protocol):
    def load(self, access: Access) -> tuple[Array, Poison | None]: ...

    def store(self, access: Access, data: Array, poison: Poison | None) -> object: ...


@dataclass
class Progress:
    """Counts the changes to memory and barriers in a launch. While it stands still, a polling loop waits in vain."""

    changes: int = 0


class Allocation(NamedTuple):
    """Host memory that a kernel may use, at its host address."""

    address: int
    size: int
    writable: bool
    name: str = "an allocation"
    used: Array | None = None  # for a strided array, which of the bytes are its own


@dataclass
class Region:
    """Allocations that overlap."""

    start: int
    data: Array
    name: str
    rights: int | Array  # for the whole, or for each byte

    @property
    def end(self) -> int:
        return self.start + len(self.data)


def _merge(allocations: list[Allocation]) -> Region:
    start, end = allocations[0].address, max(each.address + each.size for each in allocations)
    data = np.frombuffer(memoryview((ctypes.c_uint8 * (end - start)).from_address(start)), np.uint8)
    name = " and ".join(dict.fromkeys(each.name for each in allocations))
    if any(each.writable and each.used is None and each.size == end - start for each in allocations):
        return Region(start, data, name, _WRITABLE)
    if all(each.used is None and each.writable == allocations[0].writable for each in allocations):
        return Region(start, data, name, _WRITABLE if allocations[0].writable else _READABLE)
    rights = np.zeros(end - start, np.uint8)
    for each in sorted(allocations, key=lambda each: each.writable):
        part = rights[each.address - start :][: each.size]
        part[slice(None) if each.used is None else each.used] = _WRITABLE if each.writable else _READABLE
    return Region(start, data, name, rights)


class GlobalMemory:
    def __init__(self, allocations: Sequence[Allocation], progress: Progress) -> None:
        self._progress = progress
        groups: list[list[Allocation]] = []
        end = 0
        for allocation in sorted((each for each in allocations if each.size), key=lambda each: each.address):
            if not groups or allocation.address >= end:
                groups.append([])
            groups[-1].append(allocation)
            end = max(end, allocation.address + allocation.size)
        self._regions = [_merge(group) for group in groups]
        self._starts = [region.start for region in self._regions]

    def load(self, access: Access) -> tuple[Array, None]:
        data = np.zeros((len(access.addresses), access.size), np.uint8)
        if (inside := self._overhang(access)) is not None:
            data[inside] = self.load(access.bytewise(inside))[0].ravel()
            return data, None
        for region, rows, cells in self.locate(access):
            data[rows] = region.data.take(cells)
        return data, None

    def store(self, access: Access, data: Array, poison: Poison | None) -> None:
        if poison is not None and poison.bits.any():
            thread = access.threads[poison.bits.any(axis=1).argmax()]
            raise Fault(f"an undefined value is stored to global memory: it comes from {poison.origin}", thread)
        if (inside := self._overhang(access)) is not None and not data[~inside].any():
            access, data = access.bytewise(inside), data[inside][:, None]
        for region, rows, cells in list(self.locate(access, _WRITABLE)):
            self._progress.changes += not access.atomic or bool((region.data.take(cells) != data[rows]).any())
            region.data[cells] = data[rows]

    def origin(self, address: int) -> int:
        """The start of the allocation at an address, were it aligned as a device's allocator would have it."""
        return self._starts[bisect_right(self._starts, address) - 1] & -16 if self._starts else 0

    def _overhang(self, access: Access) -> Array | None:
        """A narrow atomic is built from one on the word around it, which may stick out of an array. The bytes outside
        read as zero and must stay so. Returns which bytes are inside, if this is such an access."""
        if not access.atomic or access.size != 4:
            return None
        if (region := self._holder(access)) and isinstance(region.rights, int):
            return None
        addresses = access.cells(0)
        inside = np.zeros(addresses.shape, bool)
        for region in self._regions:
            within = (addresses >= region.start) & (addresses < region.end)
            inside[within] = np.broadcast_to(region.rights, region.data.shape)[addresses[within] - region.start]
        return inside if inside.any(axis=1).all() and not inside.all() else None

    def locate(self, access: Access, right: int = _READABLE) -> Iterator[tuple[Region, slice | Array, Array]]:
        """Each region that an access touches, with the rows that fall in it and their bytes' offsets."""
        if region := self._holder(access):
            yield region, slice(None), self._cells(region, access, right)
            return
        indices = np.searchsorted(self._starts, access.addresses, "right") - 1
        for index in np.unique(indices):
            rows = indices == index
            part = access.subset(rows)
            outside = part.addresses > (self._regions[index].end - part.size if index >= 0 else -(2**63))
            if index < 0 or outside.any():
                raise part.fault(outside, "out-of-range access", self._describe(int(part.addresses[outside.argmax()])))
            yield self._regions[index], rows, self._cells(self._regions[index], part, right)

    def _holder(self, access: Access) -> Region | None:
        """The region that all of an access is in, if there is one."""
        index = bisect_right(self._starts, least(access.addresses)) - 1
        is_inside = index >= 0 and greatest(access.addresses) + access.size <= self._regions[index].end
        return self._regions[index] if is_inside else None

    def _cells(self, region: Region, access: Access, right: int) -> Array:
        cells = access.cells(region.start)
        if isinstance(region.rights, int) and region.rights >= right:
            return cells
        rights = np.broadcast_to(region.rights, region.data.shape)[cells].min(axis=1)
        if not rights.all():
            raise access.fault(rights == 0, "out-of-range access", f"is between the elements of {region.name}")
        if rights.min() < right:
            raise access.fault(rights < right, "write to read-only memory", f"is in {region.name}")
        return cells

    def _describe(self, address: int) -> str:
        if 0 <= address < 1 << 16:
            return "comes from a null pointer"
        if not self._regions:
            return "is in no allocation"
        nearest = min(self._regions, key=lambda region: max(region.start - address, address - region.end))
        return f"is at offset {address - nearest.start} from {nearest.name}, of {len(nearest.data)} bytes"


class ConstantMemory:
    """Bytes at addresses from zero that a kernel can only read."""

    def __init__(self, data: bytes, name: str) -> None:
        self._data = np.frombuffer(data, np.uint8)
        self._name = name

    def load(self, access: Access) -> tuple[Array, None]:
        access.check_range(0, len(self._data), self._name)
        return self._data.take(access.cells(0)), None

    def store(self, access: Access, data: Array, poison: Poison | None) -> None:
        raise Fault(f"write to read-only memory: {self._name}", access.threads[0])


class PoisonedBytes:
    """Storage that starts undefined, and keeps the poison that is stored in it."""

    def __init__(self, size: int, name: str) -> None:
        self.data = np.zeros(size, np.uint8)
        self.defined = np.zeros(size, np.uint8)  # bit by bit
        self._stored = np.zeros(size, bool)
        self._name = name
        self._origin = ""

    def read(self, cells: Array, instruction: Instruction) -> tuple[Array, Poison | None]:
        data, defined = self.data.take(cells), self.defined.take(cells)
        if least(defined) == 0xFF:
            return data, None
        stored = self._stored.take(cells).any()
        return data, Poison(~defined, self._origin if stored else f"uninitialised {self._name}, read at {instruction}")

    def write(self, cells: Array, data: Array, poison: Poison | None) -> None:
        self.data[cells] = data
        self.defined[cells] = 0xFF if poison is None else ~poison.bits
        if poison is not None:
            self._stored[cells] = poison.bits != 0
            self._origin = poison.origin


class PrivateMemory:
    """Each thread's own stack."""

    def __init__(self, size: int, threads: int) -> None:
        self._size = size
        self._bytes = PoisonedBytes(size * threads, "local memory")

    def load(self, access: Access) -> tuple[Array, Poison | None]:
        return self._bytes.read(self._cells(access), access.instruction)

    def store(self, access: Access, data: Array, poison: Poison | None) -> None:
        self._bytes.write(self._cells(access), data, poison)

    def _cells(self, access: Access) -> Array:
        access.check_range(0, self._size, "local memory")
        cells: Array = access.cells(0) + access.threads[:, None] * self._size
        return cells


def apply_in_order(addresses: Array, old: Array, combine: Callable[[Array, Array], Array]) -> tuple[Array, Array]:
    """Atomic updates, one after another where addresses repeat. `combine(values, rows)` updates the given rows.

    Returns the value that each row found, and the value that its address ends with.
    """
    if len(set(addresses.tolist())) == len(addresses):
        return old, combine(old, np.arange(len(old))).astype(old.dtype, copy=False)
    _, first, group = np.unique(addresses, return_index=True, return_inverse=True)
    order = np.argsort(group, kind="stable")
    turn = np.arange(len(order)) - np.searchsorted(group[order], group[order])
    current, found = old[first], np.empty_like(old)
    for now in range(turn.max() + 1):
        rows = order[turn == now]
        found[rows] = current[group[rows]]
        current[group[rows]] = combine(found[rows], rows)
    return found, current[group]
