"""Moves, packing, and conversions between kinds of address."""

from __future__ import annotations

import numpy as np

from tilewright.sim.elementwise import elementwise, elementwise_many, moved_by
from tilewright.sim.lanes import Lanes
from tilewright.sim.program import Array, Fault, Step
from tilewright.sim.ptx.decoder import Decoder, instruction
from tilewright.sim.ptx.state import PtxBlock
from tilewright.sim.ptx.storage import WINDOW_BITS, WINDOWS
from tilewright.sim.ptx.types import B32, B64, BITS, INTEGERS, PRED, TYPES

_CLOCKS = ("%clock", "%clock64", "%globaltimer", "%globaltimer_lo")


@instruction("mov")
def move(d: Decoder) -> Step:
    count, type = int((d.option("v2", "v4") or "v1")[1]), d.type("pred", *BITS, *INTEGERS, "f32", "f64", "b128")
    destination, origin = d.operands(2)
    if origin in _CLOCKS:
        slot = d.target(destination, type)
        return lambda block, lanes: block.registers.write(slot, _time(block).astype(type.raw), lanes)
    into, out_of = d.vector(destination), d.vector(origin)
    part_types = [TYPES.get(f"b{type.bits * count // (len(parts) or 3)}", type) for parts in (into, out_of)]
    if len(into) not in (1, 2, 4) or len(out_of) not in (1, 2, 4) or (type is PRED and len(into) + len(out_of) > 2):
        raise Fault("mov takes vectors of 2 or 4 registers")
    targets = [d.target(part, part_types[0] if len(into) > 1 else type) for part in into]
    sources = [d.source(part, part_types[1] if len(out_of) > 1 else type) for part in out_of]
    if len({d.storage.dtypes[slots[0]].itemsize * len(slots) for slots in (targets, sources)}) > 1:
        raise Fault("the two sides of mov differ in size")
    if len(targets) == len(sources) == 1:
        target, source = targets[0], sources[0]
        return lambda block, lanes: block.registers.copy(target, source, lanes)

    def regroup(*parts: Array) -> Array:
        whole = np.array(parts).T.copy().view(part_types[0].raw)
        return whole.T.copy()

    return elementwise_many(regroup, targets, sources, moved_by(regroup))


def _time(block: PtxBlock) -> Array:
    """The clocks count instructions, so that a loop that waits for one ends."""
    return np.full(block.geometry.width, block.steps)


@instruction("cvta")
def convert_address(d: Decoder) -> Step:
    to_space, space, type = d.flag("to"), d.space(), d.type("u64")
    if space is None:
        raise d.unknown("it needs a state space")
    window = np.uint64(WINDOWS[space])
    return elementwise((lambda a: a - window) if to_space else (lambda a: a + window), *d.plain(type, type))


@instruction("isspacep")
def test_space(d: Decoder) -> Step:
    if (space := d.space()) is None:
        raise d.unknown("it needs a state space")
    return elementwise(lambda a: a >> WINDOW_BITS == WINDOWS[space] >> WINDOW_BITS, *d.plain(PRED, B64))


@instruction("mapa")
def map_to_block(d: Decoder) -> Step:
    d.space()
    type = d.type("u32", "u64")
    target, (address, rank) = d.plain(type, type, B32)

    def run(block: PtxBlock, lanes: Lanes) -> None:
        if lanes.pick(block.registers.defined(rank, lanes, "the block's rank")).any():
            raise Fault("clusters of several blocks are not simulated", lanes.threads[0])
        block.registers.copy(target, address, lanes)

    return run


@instruction("createpolicy")
def create_cache_policy(d: Decoder) -> Step:
    """A policy is opaque, and there are no caches to follow it."""
    d.option("fractional", "range", "cvt")
    d.modifiers = [modifier for modifier in d.modifiers if not modifier.startswith("L2")]
    target, zero = d.target(d.operands(1, optional=3)[0], d.type("b64")), d.source(0, B64)
    return lambda block, lanes: block.registers.copy(target, zero, lanes)
