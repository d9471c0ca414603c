"""Where a global, flat, scratch or buffer instruction's accesses go."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tilewright.sim.amdgcn.decoder import Decoder
from tilewright.sim.amdgcn.operands import PRIVATE_APERTURE, SHARED_APERTURE
from tilewright.sim.amdgcn.state import AmdBlock
from tilewright.sim.lanes import Lanes
from tilewright.sim.program import Array, Fault


class Part(NamedTuple):
    """Those lanes of an instruction that reach the same memory with the same number of bytes."""

    space: str
    lanes: Lanes
    addresses: Array  # for every thread of the block
    size: int  # less than the instruction's where a buffer's range check cuts it short


class Addressing(NamedTuple):
    parts: Callable[[AmdBlock, Lanes], Iterator[Part]]
    offset: int


def _where(lanes: Lanes, condition: Array) -> Lanes:
    return lanes.team.lanes(lanes.bits & lanes.team.bits(condition))


def flat_addressing(d: Decoder, vector: str, scalar: str, size: int) -> Addressing:
    space = d.name.split("_")[0]
    offset = d.option("offset", range(0 if space == "flat" else -4096, 4096))
    terms: list[Sequence[int]] = []
    if scalar != "off":
        terms.append(d.registers(scalar, 1 if space == "scratch" else 2, "s"))
    if vector != "off" or space != "scratch":
        terms.append(d.registers(vector, 1 if terms or space == "scratch" else 2, "v"))

    def parts(block: AmdBlock, lanes: Lanes) -> Iterator[Part]:
        addresses = np.full(block.team.width, offset, np.int64)
        for slots in terms:
            addresses += block.defined64(slots, lanes, "the address")
        if space != "flat":
            yield Part(space, lanes, addresses & 0xFFFFFFFF if space == "scratch" else addresses, size)
            return
        for name, aperture in (("lds", SHARED_APERTURE), ("scratch", PRIVATE_APERTURE)):
            if (inside := _where(lanes, addresses >> 32 == aperture)).bits:
                yield Part(name, inside, addresses & 0xFFFFFFFF, size)
                lanes = block.team.lanes(lanes.bits ^ inside.bits)
        if lanes.bits:
            yield Part("global", lanes, addresses, size)

    return Addressing(parts, offset)


def buffer_addressing(d: Decoder, vector: str, resource: str, scalar: str, size: int, unit: int) -> Addressing:
    """Each `unit` bytes are checked against the range on their own. The scalar offset takes no part in that."""
    offset, has_index, has_offset = d.option("offset", range(4096)), d.flag("idxen"), d.flag("offen")
    if vector != "off" and not (has_index or has_offset):
        raise Fault("an address register needs offen or idxen")
    vectors = d.registers(vector, has_index + has_offset, "v") if has_index or has_offset else range(0)
    descriptor, scalar_offset = d.registers(resource, 4, "s"), d.word(scalar, "s")

    def parts(block: AmdBlock, lanes: Lanes) -> Iterator[Part]:
        first, second = (block.defined64(descriptor[i : i + 2], lanes, "the buffer resource") for i in (0, 2))
        records, stride = second & 0xFFFFFFFF, first >> 48 & 0x3FFF
        if lanes.pick((first < 0) | (second >> 55 & 1 != 0)).any():
            raise Fault("swizzled and per-thread buffers are not simulated", lanes.threads[0])
        if lanes.pick((second >> 47 & 15 == 0) & (records != 0)).any():
            raise Fault("the buffer resource has no data format, so it is unbound", lanes.threads[0])
        offsets = np.full(block.team.width, offset, np.int64)
        if has_offset:
            offsets = offsets + block.defined64(vectors[-1:], lanes, "the address") & 0xFFFFFFFF
        addresses = (first & 2**48 - 1) + block.defined64([scalar_offset], lanes, "the address") + offsets
        sizes = ((records - offsets + unit - 1) // unit * unit).clip(0, size)
        if has_index:
            index = block.defined64(vectors[:1], lanes, "the index")
            addresses, sizes = addresses + index * stride, np.where(stride, size * (index < records), sizes)
        for length in set(lanes.pick(sizes).tolist()):
            yield Part("global", _where(lanes, sizes == length), addresses, length)

    return Addressing(parts, offset)
