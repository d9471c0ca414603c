"""Runs the threads of one block.

The threads that are at the same instruction form a *strand*, and execute it in one NumPy operation. The strand that is
furthest behind runs first and merges with any that it catches up with, which reconverges branches. That is a matter of
speed alone: an instruction that needs a whole warp waits for it. A strand that loops while nothing changes is put to
sleep, so that whoever it waits for can run.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tilewright.errors import KernelError
from tilewright.sim.lanes import Lanes, first_thread
from tilewright.sim.ordering import Ordering
from tilewright.sim.program import Array, Fault, Instruction
from tilewright.sim.races import WatchedMemory
from tilewright.sim.registers import Registers
from tilewright.sim.shared import SharedMemory

if TYPE_CHECKING:
    from tilewright.sim.launch import Launch


_TIME_SLICE = 2048  # backward branches


class Block:
    def __init__(self, launch: Launch, index: tuple[int, int, int], registers: Registers, shared: range) -> None:
        self.launch = launch
        self.index = index
        self.geometry = launch.geometry
        self.registers = registers
        self.ordering = Ordering(self.geometry)
        self.global_memory = (
            WatchedMemory(launch.memory, self.ordering) if launch.checks.global_races else launch.memory
        )
        self.shared = SharedMemory(shared.start, len(shared), self.ordering, launch.progress)
        self.barriers: defaultdict[Hashable, Barrier] = defaultdict(Barrier)
        self.live = self.geometry.everyone
        self.pc = 0
        self.steps = 0
        self.stuck = False  # whether the last turn left everything as it was
        self.polls = 0  # how often a loop has come round after a poll
        self._ready = {0: self.live}  # strands, by their next instruction
        self._asleep: dict[int, int] = {}
        self._parked: dict[int, int] = {}  # those that wait for the rest of a warp
        self._polled: int | None = None
        self._places: set[int] = set()  # those that it has polled
        self._is_searching = False  # whether this iteration has polled a new place, and so is getting on
        self._loops: dict[int, tuple[int, int]] = {}  # by a loop's start: the progress last time round, and its poll
        self._backward_branches = 0
        self._last_turn: tuple[object, list[Array]] = (None, [])

    @property
    def instruction(self) -> Instruction:
        return self.launch.instructions[self.pc]

    def take_turn(self) -> bool:
        """Run until every thread has ended, which returns True, or waits."""
        self._ready, self._asleep = self._ready or self._asleep, {}
        try:
            while self._ready:
                pc = min(self._ready)
                self._run_strand(pc, self.geometry.lanes(self._ready.pop(pc)))
            if not self.live:
                self.shared.check_idle()
                return True
        except Fault as fault:
            raise self.error(fault) from None
        if not self._asleep:
            raise self.deadlock()
        self._note_whether_stuck()
        return False

    def resume(self, pc: int, bits: int) -> None:
        if bits:
            self._ready[pc] = self._ready.get(pc, 0) | bits

    def branch(self, target: int, bits: int) -> None:
        if bits and target <= self.pc and self._should_sleep(target):
            self._asleep[target] = self._asleep.get(target, 0) | bits
        else:
            self.resume(target, bits)

    def poll(self, addresses: Array | None = None) -> None:
        """The running instruction reads something that another thread may be about to change."""
        self._polled = self.pc
        if addresses is not None and (place := hash(addresses.tobytes())) not in self._places:
            self._places.add(place)
            self._is_searching = True

    def count_collisions(self, addresses: Array) -> None:
        """Atomics on one address are simulated one after another, so each is a step towards the limit."""
        self.steps += max(Counter(addresses.tolist()).values()) - 1

    def exit(self, bits: int) -> None:
        self.live &= ~bits
        for pc in list(self._parked):
            self.resume(pc, self._parked.pop(pc))
        for barrier in self.barriers.values():
            barrier.settle(self)

    def rejoin(self, lanes: Lanes) -> Lanes:
        """These lanes, and those that are parked at the running instruction."""
        return self.geometry.lanes(lanes.bits | self._parked.pop(self.pc)) if self.pc in self._parked else lanes

    def park(self, bits: int) -> None:
        """Hold threads at the running instruction until more reach it, or any thread ends."""
        if bits:
            self._parked[self.pc] = bits

    def error(self, fault: Fault) -> KernelError:
        who = f"block {self.index}" + ("" if fault.thread is None else f", thread {fault.thread}")
        return KernelError(f"{fault.problem}\n  {self.launch.language} {self.instruction}\n  in {who}", fault.remedy)

    def deadlock(self) -> KernelError:
        waits = [(self._loops.get(pc, (0, pc))[1], bits, "spin") for pc, bits in self._asleep.items()]
        waits += [(pc, bits, "wait for the rest of their warp") for pc, bits in self._parked.items()]
        waits += [(each.pc, each.bits, "wait") for barrier in self.barriers.values() for each in barrier.waiting]
        lines = [
            f"  {bits.bit_count()} threads, from thread {first_thread(bits)}, {verb} at "
            f"{self.launch.language} {self.launch.instructions[pc]}"
            for pc, bits, verb in waits
        ]
        return KernelError("\n".join([f"deadlock: no thread of block {self.index} can go on", *lines]))

    def _run_strand(self, pc: int, lanes: Lanes) -> None:
        instructions, executed, ready = self.launch.instructions, self.launch.executed, self._ready
        start = pc
        while True:
            self.pc = pc
            instruction = instructions[pc]
            executed[pc] += lanes.warp_count
            active = instruction.guard(self, lanes) if instruction.guard else lanes
            pc += 1
            if active.bits and instruction.run(self, active):
                self.resume(pc, lanes.bits & ~active.bits)
                break
            if pc in ready:
                ready[pc] |= lanes.bits
                break
        self.steps += pc - start
        if self.steps > (limit := self.launch.checks.step_limit):
            problem = f"step limit: the block has run {limit} instructions and may never end"
            raise Fault(problem, first_thread(lanes.bits), "If it would end, simulate a smaller problem.")

    def _should_sleep(self, loop: int) -> bool:
        self._backward_branches += 1
        if self._polled is not None:
            self.polls += 1
            before, now = self._loops.get(loop), (self.launch.progress.changes, self._polled)
            is_repeat = before == now and not self._is_searching
            self._loops[loop], self._polled, self._is_searching = now, None, False
            if is_repeat:
                return True
        return self._backward_branches % _TIME_SLICE == 0

    def _note_whether_stuck(self) -> None:
        positions, values = (self.launch.progress.changes, dict(self._asleep)), list(self.registers.values)
        old_positions, old_values = self._last_turn
        self._last_turn = positions, values
        self.stuck = positions == old_positions and all(
            new is old or np.array_equal(new, old) for new, old in zip(values, old_values, strict=True)
        )


# A hardware barrier. It counts warps, and a warp has arrived once all its threads that are still running have.


# Called as a barrier opens, with the threads of one arrival and all the threads that waited.
Opened = Callable[[Lanes, Lanes], None]


@dataclass
class Arrival:
    pc: int
    bits: int
    opened: Opened | None


class Barrier:
    def __init__(self) -> None:
        self.waiting: list[Arrival] = []
        self._expected: int | None = None  # warps; None for all that are still running
        self._members = -1  # the threads that may take part
        self._passed: list[Array] = []  # a clock for each warp that arrived and went on

    def wait(
        self, block: Block, lanes: Lanes, warps: int | None, opened: Opened | None = None, members: int = -1
    ) -> None:
        self._members = members
        self._expect(warps, lanes)
        self.waiting.append(Arrival(block.pc, lanes.bits, opened))
        self.settle(block)

    def arrive(self, block: Block, lanes: Lanes, warps: int) -> None:
        """Count whole warps without stopping them."""
        self._expect(warps, lanes)
        self._passed += [block.ordering.release(lanes.threads)] * lanes.warp_count
        block.launch.progress.changes += 1
        self.settle(block)

    def settle(self, block: Block) -> None:
        while self.waiting or self._passed:
            present = sum(arrival.bits for arrival in self.waiting)
            running = [bits for warp in block.geometry.warp_bits if (bits := warp & block.live & self._members)]
            arrived = [bits for bits in running if not bits & ~present]
            expected = self._expected or len(running)
            if not expected or len(arrived) + len(self._passed) < expected:
                return
            clocks, self._passed = self._passed[:expected], self._passed[expected:]
            if bits := sum(arrived[: expected - len(clocks)]):
                self._open(block, block.geometry.lanes(bits), clocks)

    def _open(self, block: Block, lanes: Lanes, clocks: list[Array]) -> None:
        if lanes.bits == block.live:
            block.ordering.join_block()
        else:
            block.ordering.acquire(lanes.threads, np.max([block.ordering.release(lanes.threads), *clocks], axis=0))
        for arrival in self.waiting:
            if bits := arrival.bits & lanes.bits:
                if arrival.opened:
                    arrival.opened(block.geometry.lanes(bits), lanes)
                block.resume(arrival.pc + 1, bits)
                arrival.bits ^= bits
        self.waiting = [arrival for arrival in self.waiting if arrival.bits]

    def _expect(self, warps: int | None, lanes: Lanes) -> None:
        counts = {count or lanes.geometry.warp_count for count in (warps, self._expected)}
        if (self.waiting or self._passed) and len(counts) > 1:
            raise Fault("threads disagree on how many take part in this barrier", first_thread(lanes.bits))
        self._expected = warps
