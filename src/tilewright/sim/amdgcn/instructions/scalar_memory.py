"""Scalar loads."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from tilewright.sim.amdgcn import slots
from tilewright.sim.amdgcn.architecture import WAVE_SIZE
from tilewright.sim.amdgcn.decoder import Decoder, instruction
from tilewright.sim.amdgcn.idioms import starts_swap_loop
from tilewright.sim.amdgcn.instructions.transfers import deliver, mapped
from tilewright.sim.amdgcn.state import AmdBlock
from tilewright.sim.lanes import Lanes
from tilewright.sim.memory import Access
from tilewright.sim.program import Array, Fault, Step
from tilewright.sim.registers import Poison

_WORDS = {"s_load_dword": 1} | {f"s_load_dwordx{count}": count for count in (2, 4, 8, 16)}


def _read(block: AmdBlock, access: Access) -> tuple[Array, Poison | None]:
    """There are no narrow scalar loads, so compilers widen them. What they take in beyond an array is undefined."""
    memory = block.launch.memory
    try:
        return memory.load(access)
    except Fault:
        data = np.zeros((len(access.threads), access.size), np.uint8)
        outside = np.full_like(data, 0xFF)
        for row, column in np.ndindex(data.shape):
            byte = Access(access.instruction, access.threads[[row]], access.addresses[[row]] + column, 1)
            with suppress(Fault):
                data[row, column], outside[row, column] = memory.load(byte)[0].item(), 0
        if outside.all(axis=1).any():
            raise
        return data, Poison(outside, f"outside any array, read at {access.instruction}")


@instruction(*_WORDS)
def load(d: Decoder) -> Step:
    result, base, added = d.operands(3)
    targets, pair = d.registers(result, _WORDS[d.name], "s"), d.registers(base, 2, "s")
    register = d.registers(added, 1, "s") if slots.named(added) else None
    offsets = range(-(1 << 20), 1 << 20)
    offset = d.option("offset", offsets) if register else d.integer(added, offsets)
    d.flag("glc")
    is_guess = len(targets) == 1 and starts_swap_loop(d.kernel.module, d.pc, "cmpswap")

    def run(block: AmdBlock, waves: Lanes) -> None:
        addresses = block.defined64(pair, waves, "the address") + offset
        if register:
            addresses += block.defined64(register, waves, "the address")
        leaders = waves.threads[::WAVE_SIZE]
        access = Access(block.instruction, leaders, addresses.take(leaders), 4 * len(targets), is_guess)
        access.check_alignment(4)
        loaded = mapped(lambda rows: rows.view(np.uint32).repeat(WAVE_SIZE, axis=0), *_read(block, access))
        deliver(block, block.counters.scalar, targets, waves, *loaded)

    return run


@instruction("s_memtime", "s_memrealtime")
def clock(d: Decoder) -> Step:
    """Time is the number of instructions that the block has run."""
    targets = d.registers(d.operands(1)[0], 2, "s")

    def run(block: AmdBlock, waves: Lanes) -> None:
        words = np.full((len(waves.threads), 1), block.steps, np.uint64).view(np.uint32)
        deliver(block, block.counters.scalar, targets, waves, words, None)

    return run
