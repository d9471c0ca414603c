"""Global, flat, scratch and buffer instructions. Caches are not modelled, so their policies change no result."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from tilewright.sim.amdgcn.decoder import Decoder, instruction
from tilewright.sim.amdgcn.idioms import starts_swap_loop
from tilewright.sim.amdgcn.instructions.transfers import (
    Atomic,
    Shape,
    deliver,
    mapped,
    shapes,
)
from tilewright.sim.amdgcn.operands import PRIVATE_APERTURE, SHARED_APERTURE
from tilewright.sim.amdgcn.slots import M0
from tilewright.sim.amdgcn.state import AmdBlock
from tilewright.sim.groups import CommitGroups
from tilewright.sim.lanes import Lanes
from tilewright.sim.memory import Access
from tilewright.sim.program import Array, Fault, Step
from tilewright.sim.registers import Poison

_SPACES = ("global", "flat", "scratch", "buffer")
_WORDS = {"dword": Shape(4), "dwordx2": Shape(8), "dwordx3": Shape(12), "dwordx4": Shape(16)}
_STORES = shapes(_WORDS | {"byte": Shape(1), "short": Shape(2)})
_LOADS = shapes(_WORDS | {"ubyte": Shape(1), "sbyte": Shape(1, True), "ushort": Shape(2), "sshort": Shape(2, True)})
_LOADS |= {name: _STORES[name] for name in ("short_d16", "short_d16_hi")}

# The operation, and the type of its elements.
_ATOMICS = {name: (name, "u32") for name in ("add", "sub", "and", "or", "xor", "inc", "dec")}
_ATOMICS |= {"swap": ("exch", "u32"), "cmpswap": ("cas", "u32")}
_ATOMICS |= {sign + name: (name, type) for name in ("min", "max") for sign, type in (("u", "u32"), ("s", "i32"))}
_ATOMICS |= {f"{name}_x2": (operation, f"{type[0]}64") for name, (operation, type) in _ATOMICS.items()}
_ATOMICS |= {f"{name}_f64": (name, "f64") for name in ("add", "min", "max")}
_ATOMICS |= {"add_f32": ("add", "f32"), "pk_add_f16": ("add", "f16"), "pk_add_bf16": ("add", "bf16")}

Perform = Callable[[AmdBlock, "Part", Access], None]


def _operands(d: Decoder, size: int, has_result: bool, has_data: bool, unit: int = 4) -> tuple[str, str, Addressing]:
    """The result, the data and the address."""
    if d.name.startswith("buffer"):
        *both, vector, resource, scalar = d.operands(3 + (has_result or has_data))
        return "".join(both), "".join(both), buffer_addressing(d, vector, resource, scalar, size, min(unit, size))
    texts = d.operands(1 + has_result + has_data + (not d.name.startswith("flat")))
    result, vector, data = texts.pop(0) if has_result else "", texts.pop(0), texts.pop(0) if has_data else ""
    return result, data, flat_addressing(d, vector, texts[0] if texts else "off", size)


def _is_coherent(d: Decoder) -> bool:
    """Atomic loads and stores are ordinary ones with a scope."""
    d.flag("nt")
    return d.flag("sc0") | d.flag("sc1")


def _counter(block: AmdBlock, part: Part) -> CommitGroups:
    return block.counters.lds if part.space == "lds" else block.counters.vector


def _step(addressing: Addressing, perform: Perform, atomic: bool) -> Step:
    def run(block: AmdBlock, waves: Lanes) -> None:
        lanes, in_lds = block.active(waves), 0
        block.in_order(waves)
        for part in addressing.parts(block, lanes) if lanes.bits else ():
            addresses = part.lanes.pick(part.addresses)
            perform(block, part, Access(block.instruction, part.lanes.threads, addresses, part.size, atomic))
            if part.space == "lds":
                in_lds = part.lanes.whole_warps
        block.counters.vector.commit(waves)
        if in_lds:
            block.counters.lds.commit(block.geometry.lanes(in_lds))

    return run


def _read(block: AmdBlock, part: Part, access: Access, shape: Shape) -> tuple[Array, Poison | None]:
    """What lies beyond a buffer's range reads as zero."""
    if not access.size:
        return np.zeros((len(access.threads), shape.words), np.uint32), None
    if access.atomic:
        block.ordering.signal(access.threads, access.addresses, acquires=True, releases=False)
        block.poll(access.addresses)
    data, poison = block.memory(part.space).load(access)
    block.count(part.space, access, reads=True)
    if access.size < shape.size:
        data = np.pad(data, ((0, 0), (0, shape.size - access.size)))
    return mapped(shape.widen, data, poison)


@instruction(*(f"{space}_load_{name}" for space, name in product(_SPACES, _LOADS)))
def load(d: Decoder) -> Step:
    shape = _LOADS[d.name.split("_", 2)[2]]
    if d.name.startswith("buffer") and d.flag("lds"):
        return load_to_lds(d)
    result, _, addressing = _operands(d, shape.size, has_result=True, has_data=False)
    slots = d.registers(result, shape.words, "va")

    def perform(block: AmdBlock, part: Part, access: Access) -> None:
        deliver(block, _counter(block, part), slots, part.lanes, *_read(block, part, access, shape))

    return _step(
        addressing,
        perform,
        _is_coherent(d) or (shape.size in (4, 8) and starts_swap_loop(d.kernel.module, d.pc, "cmpswap")),
    )


@instruction(*(f"{space}_load_lds_{name}" for space, name in product(("global", "scratch"), _LOADS)))
def load_to_lds(d: Decoder) -> Step:
    """The lanes of a wave fill consecutive places from M0 on. The data lands when the wave waits for it."""
    shape = _LOADS[d.name.replace("_lds", "").split("_", 2)[2]]
    if shape.size == 8 or shape.half is not None:
        raise Fault("no load of this width goes straight to the LDS")
    if shape.size > 8:
        d.needs_gfx950()
    _, _, addressing = _operands(d, shape.size, has_result=False, has_data=False)
    pitch = 4 if shape.size <= 4 else 16
    _is_coherent(d)

    def perform(block: AmdBlock, part: Part, access: Access) -> None:
        lanes, words = part.lanes, _read(block, part, access, shape)
        places = (
            block.defined64([M0], lanes, "the LDS address in M0") + addressing.offset + block.geometry.lane_of * pitch
        )
        write = Access(block.instruction, lanes.threads, lanes.pick(places), 4 * shape.words)
        write.check_alignment(4)
        cells = block.shared.store(write, *mapped(lambda rows: rows.view(np.uint8), *words), lands=False)

        def complete(bits: int) -> None:
            rows = lanes.pick(block.geometry.lanes(bits).mask)
            block.shared.races.land(lanes.threads[rows, None], cells[rows])

        block.counters.vector.issue(lanes, complete)

    return _step(addressing, perform, atomic=False)


@instruction(*(f"{space}_store_{name}" for space, name in product(_SPACES, _STORES)))
def store(d: Decoder) -> Step:
    shape = _STORES[d.name.split("_", 2)[2]]
    _, data, addressing = _operands(d, shape.size, has_result=False, has_data=True)
    slots = d.registers(data, shape.words, "va")

    def perform(block: AmdBlock, part: Part, access: Access) -> None:
        words = block.registers.gather(slots, part.lanes)
        if access.size:
            block.memory(part.space).store(access, *mapped(lambda rows: shape.narrow(rows)[:, : access.size], *words))
            block.count(part.space, access, reads=False)
            if access.atomic:
                block.ordering.signal(access.threads, access.addresses, acquires=False, releases=True)
            elif part.space == "lds":
                block.counters.access_lds(access, part.lanes, writes=True)

    return _step(addressing, perform, _is_coherent(d))


@instruction(*(f"{space}_atomic_{name}" for space, name in product(("global", "flat", "buffer"), _ATOMICS)))
def atomic(d: Decoder) -> Step:
    operation, type = _ATOMICS[d.name.split("_", 2)[2]]
    update = Atomic(operation, type, returns=d.flag("sc0"))
    size, words = update.size, update.size // 4
    result, data, addressing = _operands(d, size, update.returns, has_data=True, unit=size)
    sources = d.registers(data, words * (2 if operation == "cas" else 1), "va")
    results = sources[:words] if d.name.startswith("buffer") or not result else d.registers(result, words, "va")
    _is_coherent(d)

    def perform(block: AmdBlock, part: Part, access: Access) -> None:
        if part.space == "scratch":
            raise Fault("an atomic operation on scratch memory", access.threads[0])
        # A swap's new value comes before the one that it expects.
        operands = [
            block.registers.gather(sources[i : i + words], part.lanes) for i in range(0, len(sources), words)[::-1]
        ]
        found = (
            update.apply(block, part.space, access, operands)
            if access.size
            else _read(block, part, access, Shape(size))
        )
        if update.returns:
            deliver(block, _counter(block, part), results, part.lanes, *found)

    return _step(addressing, perform, atomic=True)


# Where a global, flat, scratch or buffer instruction's accesses go.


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
    return lanes.geometry.lanes(lanes.bits & lanes.geometry.bits(condition))


def flat_addressing(d: Decoder, vector: str, scalar: str, size: int) -> Addressing:
    space = d.name.split("_")[0]
    offset = d.option("offset", range(0 if space == "flat" else -4096, 4096))
    terms: list[Sequence[int]] = []
    if scalar != "off":
        terms.append(d.registers(scalar, 1 if space == "scratch" else 2, "s"))
    if vector != "off" or space != "scratch":
        terms.append(d.registers(vector, 1 if terms or space == "scratch" else 2, "v"))

    def parts(block: AmdBlock, lanes: Lanes) -> Iterator[Part]:
        addresses = np.full(block.geometry.width, offset, np.int64)
        for slots in terms:
            addresses += block.defined64(slots, lanes, "the address")
        if space != "flat":
            yield Part(space, lanes, addresses & 0xFFFFFFFF if space == "scratch" else addresses, size)
            return
        for name, aperture in (("lds", SHARED_APERTURE), ("scratch", PRIVATE_APERTURE)):
            if (inside := _where(lanes, addresses >> 32 == aperture)).bits:
                yield Part(name, inside, addresses & 0xFFFFFFFF, size)
                lanes = block.geometry.lanes(lanes.bits ^ inside.bits)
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
        offsets = np.full(block.geometry.width, offset, np.int64)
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
