"""ld and st, with the memory orders that they share with the atomics."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tilewright.sim.lanes import Lanes
from tilewright.sim.memory import Access
from tilewright.sim.program import Array, Fault, Step
from tilewright.sim.ptx.decoder import Decoder, instruction
from tilewright.sim.ptx.operands import Operand
from tilewright.sim.ptx.replicas import agreed
from tilewright.sim.ptx.state import PtxBlock
from tilewright.sim.ptx.types import IN_MEMORY, Type
from tilewright.sim.registers import Poison

SCOPES = ("cta", "cluster", "gpu", "sys")
_EVICTIONS = ("evict_normal", "evict_unchanged", "evict_first", "evict_last", "no_allocate")


class Order(NamedTuple):
    """How an access takes part in synchronisation."""

    name: str | None  # None for a plain access, which takes none

    def synchronise(self, block: PtxBlock, access: Access, reads: bool, writes: bool) -> None:
        """A relaxed access counts as ordered if the kernel has a fence, wherever that stands."""
        fenced = block.launch.kernel.has_fence
        acquires = reads and (fenced or self.name in ("acquire", "acq_rel"))
        releases = writes and (fenced or self.name in ("release", "acq_rel"))
        if acquires or releases:
            block.ordering.signal(access.threads, access.addresses, acquires, releases)
        if reads:
            block.poll(access.addresses)


def memory_order(d: Decoder, *orders: str) -> Order:
    d.option(*SCOPES)
    return Order(d.option("relaxed", *orders))


def cache_hints(d: Decoder) -> int:
    """Take the hints, and count the operands that they add."""
    for level in ("L1", "L2"):
        d.option(*(f"{level}::{eviction}" for eviction in _EVICTIONS))
    d.option("L2::64B", "L2::128B", "L2::256B")
    return int(d.flag("L2::cache_hint"))


class Data(NamedTuple):
    """The registers that one access moves. They may be wider than its elements."""

    slots: list[int]
    type: Type

    @property
    def size(self) -> int:
        return len(self.slots) * self.type.raw.itemsize

    def read(self, block: PtxBlock, lanes: Lanes) -> tuple[Array, Poison | None]:
        def narrowed(rows: Array) -> Array:
            return rows.astype(self.type.raw, copy=False).view(np.uint8)

        rows, poison = block.registers.gather(self.slots, lanes)
        return narrowed(rows), poison and Poison(narrowed(poison.bits), poison.origin)

    def write(self, block: PtxBlock, lanes: Lanes, data: Array, poison: Poison | None) -> None:
        def widened(rows: Array) -> Array:
            return rows.view(self.type.element if self.type.signed else self.type.raw).astype(register, copy=False)

        register = block.registers.values[self.slots[0]].dtype
        block.registers.scatter(
            self.slots, widened(data), lanes, poison and Poison(widened(poison.bits), poison.origin)
        )


def vector_length(d: Decoder) -> int:
    return int((d.option("v2", "v4", "v8") or "v1")[1])


def data_operand(d: Decoder, operand: Operand, type: Type, count: int, written: bool) -> Data:
    parts = d.vector(operand, count * max(type.size // 8, 1))
    slots = [(d.target if written else d.source)(part, type, wider=True) for part in parts]
    if written:  # a sink is as wide as its neighbours
        widest = max((d.storage.dtypes[slot] for slot in slots), key=lambda dtype: dtype.itemsize)
        slots = [
            d.storage.slot(("_", widest), "_", widest) if p == "_" else s for p, s in zip(parts, slots, strict=True)
        ]
        if any(d.storage.dtypes[slot] != widest for slot in slots):
            raise Fault("the registers of a vector must have one width")
    if count * type.size > 16:
        d.needs(100)
    return Data(slots, type)


@instruction("ld", "ldu")
def load(d: Decoder) -> Step:
    space, order = d.space(), memory_order(d, "acquire", "volatile")
    d.option("ca", "cg", "cs", "lu", "cv")
    for modifier in ("weak", "mmio", "nc"):
        d.flag(modifier)
    destination, location, *_ = d.operands(2 + cache_hints(d))
    address, data = d.address(location, space), data_operand(d, destination, d.type(*IN_MEMORY), vector_length(d), True)
    size, atomic = data.size, order.name is not None

    def run(block: PtxBlock, lanes: Lanes) -> None:
        access = Access(block.instruction, lanes.threads, address.of(block, lanes), size, atomic)
        if atomic:
            order.synchronise(block, access, reads=True, writes=False)
        data.write(block, lanes, *block.load(address.space, access))

    return run


@instruction("st")
def store(d: Decoder) -> Step:
    space, order = d.space(), memory_order(d, "release", "volatile")
    d.option("wb", "cg", "cs", "wt")
    d.option("weak", "mmio")
    location, origin, *_ = d.operands(2 + cache_hints(d))
    address, data = d.address(location, space), data_operand(d, origin, d.type(*IN_MEMORY), vector_length(d), False)
    size, atomic = data.size, order.name is not None
    inexact = address.space == "shared" and not d.kernel.replicas.inexact.isdisjoint(data.slots)

    def run(block: PtxBlock, lanes: Lanes) -> None:
        access = Access(block.instruction, lanes.threads, address.of(block, lanes), size, atomic)
        rows, poison = data.read(block, lanes)
        block.store(address.space, access, agreed(access.addresses, rows) if inexact else rows, poison)
        if atomic:
            order.synchronise(block, access, reads=False, writes=True)

    return run
