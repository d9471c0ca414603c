"""The state of sm_90's asynchronous hardware: mbarriers, and the registers that wgmma is using."""

from __future__ import annotations

from tilewright.sim.block import Block
from tilewright.sim.lanes import Lanes
from tilewright.sim.program import Array, Fault
from tilewright.sim.registers import Delivery, Registers

MOST_ARRIVALS = 2**20 - 1


class MBarrier:
    """A phase ends when its arrivals and its expected bytes have all come. Its copies land when a thread sees that."""

    def __init__(self, block: Block, address: int, expected: int) -> None:
        self.expected = self.pending = expected
        self.phase = 0
        self._block = block
        self._agent = block.ordering.async_agent(address)
        self._bytes = 0
        self._looked_at = 0
        self._released = self._published = block.ordering.blank()
        self._copies: list[Array] = []  # the cells that this phase's copies write
        self._finished: list[Array] = []

    def expect(self, size: int) -> None:
        self._bytes += size
        if abs(self._bytes) > MOST_ARRIVALS:
            raise Fault(f"an mbarrier cannot count more than {MOST_ARRIVALS} bytes")
        self._advance()

    def deliver(self, cells: Array) -> None:
        self._copies.append(cells)
        self.expect(-cells.size)

    def arrive(self, count: int, clock: Array | None) -> None:
        if not 1 <= count <= self.pending:
            raise Fault(f"{count} arrivals at an mbarrier whose phase has {self.pending} left of {self.expected}")
        if clock is not None:
            self._released = self._released.clip(clock)
        self.pending -= count
        self._advance()

    def keeps_waiting(self) -> bool:
        """A copy takes time: the first look at a phase that it ended finds it running, so a wait must loop."""
        waits = bool(self._finished) and self._looked_at != self.phase
        self._looked_at = self.phase
        self._block.launch.progress.changes += waits
        return waits

    def acquire(self, threads: Array) -> None:
        """These threads have seen the last phase end."""
        for cells in self._finished:
            self._block.shared.races.land(self._agent, cells)
        self._finished.clear()
        self._block.ordering.acquire(threads, self._published)
        self._block.ordering.observe(threads, self._agent)

    def _advance(self) -> None:
        self._block.launch.progress.changes += 1
        if not self.pending and not self._bytes:
            self.phase += 1
            self.pending, self._published = self.expected, self._released
            self._finished += self._copies
            self._copies = []


class WgmmaRegisters:
    """The rules for the registers of wgmma: a fence must come before it, and a wait before its result is used.

    From the fence to the commit, compilers break both rules and the assembler puts that right: it moves writes back
    over the fence, and waits for a result that is read. So the rules hold from the commit on.
    """

    def __init__(self) -> None:
        self._open = 0  # the threads that have fenced since they last committed
        self._values: dict[int, tuple[Array, ...]] = {}  # of each warp's registers, at its last fence
        self._uncommitted: list[tuple[Delivery, int]] = []

    def fence(self, registers: Registers, lanes: Lanes) -> None:
        self._open |= lanes.bits
        self._values |= dict.fromkeys(lanes.warps.tolist(), tuple(registers.values))

    def issue(self, delivery: Delivery, lanes: Lanes) -> None:
        self._uncommitted.append((delivery, lanes.bits))

    def commit(self, lanes: Lanes) -> None:
        self._open &= ~lanes.bits
        for delivery, bits in self._uncommitted:
            delivery.awaited |= bits & lanes.bits
        self._uncommitted = [(each, rest) for each, bits in self._uncommitted if (rest := bits & ~lanes.bits)]

    def check(self, registers: Registers, lanes: Lanes, slots: list[int]) -> None:
        """A register must be as the fence or a wgmma left it."""
        for warp in lanes.geometry.lanes(lanes.bits & ~self._open).warps.tolist():
            own, fenced = lanes.geometry.lanes(lanes.geometry.warp_bits[warp]), self._values.get(warp)
            for slot in slots:
                unchanged = fenced is not None and (own.pick(fenced[slot]) == own.pick(registers.values[slot])).all()
                if not unchanged and own.bits & ~registers.expected(slot):
                    raise Fault(f"missing wgmma.fence before this use of {registers.names[slot]}", own.threads[0])
