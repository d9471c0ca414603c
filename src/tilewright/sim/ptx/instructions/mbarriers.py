"""mbarrier. Its state is kept beside shared memory, where its 8 bytes hold a mark that shows it is still there."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tilewright.sim.elementwise import elementwise
from tilewright.sim.lanes import Lanes
from tilewright.sim.memory import Access
from tilewright.sim.program import Fault, Step
from tilewright.sim.ptx.asynchrony import MOST_ARRIVALS, MBarrier
from tilewright.sim.ptx.decoder import Address, Decoder, instruction
from tilewright.sim.ptx.instructions.loads import SCOPES
from tilewright.sim.ptx.operands import Operand
from tilewright.sim.ptx.state import PtxBlock
from tilewright.sim.ptx.types import B32, B64, PRED

_MARK = np.frombuffer(b"mbarrier", np.uint8)


def barriers_at(block: PtxBlock, lanes: Lanes, address: Address) -> Iterator[tuple[MBarrier, Lanes]]:
    """Each barrier that these lanes name, with the lanes that name it."""
    access = block.in_shared(address.space, Access(block.instruction, lanes.threads, address.of(block, lanes), 8, True))
    data, poison = block.shared.load(access)
    marked = (data == _MARK).all(axis=1) & (True if poison is None else ~poison.bits.any(axis=1))
    for place in sorted(set(access.addresses.tolist())):
        rows = access.addresses == place
        if place not in block.mbarriers or not marked[rows].all():
            raise access.fault(
                rows, "no mbarrier", "was never initialised as one, or has been invalidated or overwritten"
            )
        yield block.mbarriers[place], block.geometry.lanes(block.geometry.bits(lanes.spread(rows)))


def _address(d: Decoder, operand: Operand) -> Address:
    d.needs(80)
    d.type("b64")
    d.option(*SCOPES)
    return d.address(operand, d.space())


@instruction("mbarrier.init")
def initialise(d: Decoder) -> Step:
    location, count = d.operands(2)
    address, slot = _address(d, location), d.source(count, B32)

    def run(block: PtxBlock, lanes: Lanes) -> None:
        access = block.in_shared(address.space, Access(block.instruction, lanes.threads, address.of(block, lanes), 8))
        block.shared.store(access, np.tile(_MARK, (len(lanes.threads), 1)), None)
        counts = lanes.pick(block.registers.defined(slot, lanes, "the count"))
        for place, count in zip(access.addresses.tolist(), counts.tolist(), strict=True):
            if not 1 <= count <= MOST_ARRIVALS:
                raise Fault(f"an mbarrier's count must be from 1 to {MOST_ARRIVALS}, not {count}", lanes.threads[0])
            block.mbarriers[place] = MBarrier(block, place, count)

    return run


@instruction("mbarrier.inval")
def invalidate(d: Decoder) -> Step:
    address = _address(d, d.operands(1)[0])

    def run(block: PtxBlock, lanes: Lanes) -> None:
        for barrier, _ in list(barriers_at(block, lanes, address)):
            block.mbarriers = {place: other for place, other in block.mbarriers.items() if other is not barrier}

    return run


@instruction("mbarrier.expect_tx", "mbarrier.complete_tx")
def count_bytes(d: Decoder) -> Step:
    d.needs(90)
    d.flag("relaxed")
    location, size = d.operands(2)
    address, slot, sign = _address(d, location), d.source(size, B32), 1 if "expect" in d.name else -1

    def run(block: PtxBlock, lanes: Lanes) -> None:
        sizes = block.registers.defined(slot, lanes, "the count of bytes")
        for barrier, group in barriers_at(block, lanes, address):
            barrier.expect(sign * int(group.pick(sizes).sum()))

    return run


@instruction("mbarrier.arrive", "mbarrier.arrive_drop")
def arrive(d: Decoder) -> Step:
    releases, drops = d.option("release", "relaxed") != "relaxed", d.name.endswith("drop")
    kind = d.option("expect_tx", "noComplete")
    state, location, amount = d.operands(3) if kind else d.operands(2, optional=1)
    target, address, slot = d.target(state, B64), _address(d, location), d.source(1 if amount is None else amount, B32)

    def run(block: PtxBlock, lanes: Lanes) -> None:
        amounts, states = block.registers.defined(slot, lanes, "the count"), np.zeros(block.geometry.width, np.uint64)
        for barrier, group in barriers_at(block, lanes, address):
            clock = block.ordering.release(group.threads) if releases else None
            for thread, amount in zip(group.threads.tolist(), group.pick(amounts).tolist(), strict=True):
                phase, count = barrier.phase, 1 if kind == "expect_tx" else amount
                states[thread] = phase << 32 | barrier.pending
                barrier.expected -= count * drops
                if kind == "expect_tx":
                    barrier.expect(amount)
                barrier.arrive(count, clock)
                if kind == "noComplete" and barrier.phase != phase:
                    raise Fault("an arrival marked .noComplete completed the phase", thread)
        block.registers.write(target, states, lanes)

    return run


@instruction("cp.async.mbarrier.arrive")
def arrive_after_copies(d: Decoder) -> Step:
    counts, address = d.flag("noinc"), _address(d, d.operands(1)[0])

    def run(block: PtxBlock, lanes: Lanes) -> None:
        block.copies.wait(lanes, -1)
        for barrier, group in barriers_at(block, lanes, address):
            clock = block.ordering.release(group.threads)
            for _ in group.threads:
                barrier.pending += not counts
                barrier.arrive(1, clock)

    return run


@instruction("mbarrier.test_wait", "mbarrier.try_wait")
def wait(d: Decoder) -> Step:
    by_parity = d.flag("parity")
    d.option("acquire", "relaxed")
    done, location, phase, *_ = d.operands(3, optional=int("try" in d.name))
    target, address, slot = d.target(done, PRED), _address(d, location), d.source(phase, B32 if by_parity else B64)

    def run(block: PtxBlock, lanes: Lanes) -> None:
        phases, over = block.registers.defined(slot, lanes, "the phase"), np.zeros(block.geometry.width, bool)
        for barrier, group in barriers_at(block, lanes, address):
            ended = group.mask & ((phases if by_parity else phases >> 32) & 1 != barrier.phase & 1)
            if ended.any() and not barrier.keeps_waiting():
                barrier.acquire(np.flatnonzero(ended))
                over |= ended
        if not lanes.pick(over).all():
            block.poll()
        block.registers.write(target, over, lanes)

    return run


@instruction("mbarrier.pending_count")
def pending_count(d: Decoder) -> Step:
    return elementwise(lambda state: state.astype(np.uint32), *d.plain(B32, d.type("b64")))
