"""Branches, calls, waits, barriers, the MODE register, and hints that change nothing here."""

from __future__ import annotations

import re

import numpy as np

from tilewright.sim.amdgcn.decoder import Decoder, instruction
from tilewright.sim.amdgcn.slots import EXEC, MODE, SCC, VCC
from tilewright.sim.amdgcn.state import AmdBlock
from tilewright.sim.amdgcn.syntax import CODE_START, INSTRUCTION_SIZE
from tilewright.sim.lanes import Lanes
from tilewright.sim.program import Fault, Step

# The registers that a branch tests, and whether it is taken when any of their bits is set.
_CONDITIONS = {
    "scc1": ([SCC], True),
    "scc0": ([SCC], False),
    "vccnz": ([VCC, VCC + 1], True),
    "vccz": ([VCC, VCC + 1], False),
    "execnz": ([EXEC, EXEC + 1], True),
    "execz": ([EXEC, EXEC + 1], False),
}
_LARGEST_COUNTS = {"vmcnt": 63, "lgkmcnt": 15, "expcnt": 7}


@instruction("s_nop", "v_nop", "s_setprio", "s_wakeup", "s_icache_inv", "s_dcache_inv", "s_dcache_wb")
@instruction("s_dcache_inv_vol", "s_dcache_wb_vol", "buffer_wbl2", "buffer_inv", "s_ttracedata", "s_sendmsg")
def hint(d: Decoder) -> Step:
    d.operands(0, 1)
    d.flag("sc1")
    return lambda block, waves: None


@instruction("s_sleep")
def sleep(d: Decoder) -> Step:
    d.operands(1)
    return lambda block, waves: block.poll()


@instruction("s_branch")
def branch(d: Decoder) -> Step:
    target = d.label(d.operands(1)[0])

    def run(block: AmdBlock, waves: Lanes) -> bool:
        block.branch(target, waves.bits)
        return True

    return run


@instruction(*(f"s_cbranch_{condition}" for condition in _CONDITIONS))
def conditional_branch(d: Decoder) -> Step:
    target, (slots, if_set) = d.label(d.operands(1)[0]), _CONDITIONS[d.name.removeprefix("s_cbranch_")]
    low, high = slots[0], slots[-1]

    def run(block: AmdBlock, waves: Lanes) -> bool | None:
        registers, geometry = block.registers, block.geometry
        values = registers.values
        if (registers.flags[low] | registers.flags[high]) & waves.flags and registers.poisoned(slots, waves):
            settled = values[low] & ~registers.poison_bits(low) | values[high] & ~registers.poison_bits(high)
            for slot in slots:
                registers.defined(
                    slot, geometry.lanes(waves.bits & geometry.bits(settled == 0)), "the branch condition"
                )
        is_set = geometry.bits(values[low] | values[high] != 0)
        if not (taken := waves.bits & (is_set if if_set else ~is_set)):
            return None
        block.branch(target, taken)
        block.resume(block.pc + 1, waves.bits ^ taken)
        return True

    return run


@instruction("s_getpc_b64", "s_setpc_b64", "s_swappc_b64")
def program_counter(d: Decoder) -> Step:
    pairs = [d.registers(text, 2, "s") for text in d.operands(2 if "swap" in d.name else 1)]
    saved, destination = pairs[0] if "set" not in d.name else (), None if "get" in d.name else pairs[-1]

    def run(block: AmdBlock, waves: Lanes) -> bool | None:
        start = block.launch.dispatch.base + CODE_START
        if destination:
            for offset, part in block.by_value(block.defined64(destination, waves, "the address") - start, waves):
                pc, odd = divmod(offset, INSTRUCTION_SIZE)
                if odd or not 0 <= pc < len(block.launch.instructions):
                    raise Fault("a jump to an address that holds no instruction", part.threads[0])
                block.branch(pc, part.bits)
        following = start + INSTRUCTION_SIZE * (block.pc + 1)
        block.check_overwrite(saved, waves)
        for i, slot in enumerate(saved):
            block.registers.write(
                slot, np.full(block.geometry.width, following >> 32 * i & 0xFFFFFFFF, np.uint32), waves
            )
        return True if destination else None

    return run


@instruction("s_endpgm")
def end(d: Decoder) -> Step:
    d.operands(0, 1)

    def run(block: AmdBlock, waves: Lanes) -> bool:
        block.exit(waves.bits)
        return True

    return run


@instruction("s_trap", "s_sethalt")
def trap(d: Decoder) -> Step:
    d.operands(1)

    def run(block: AmdBlock, waves: Lanes) -> None:
        active = block.active(waves)
        raise Fault("the kernel trapped", (active if active.bits else waves).threads[0])

    return run


@instruction("s_barrier")
def barrier(d: Decoder) -> Step:
    d.operands(0)

    def run(block: AmdBlock, waves: Lanes) -> bool:
        block.barriers[0].wait(block, waves, None, lambda arrival, everyone: block.counters.pass_barrier(arrival))
        return True

    return run


@instruction("s_waitcnt")
def wait(d: Decoder) -> Step:
    d.modifiers.clear()
    text = d.statement.rest
    if re.fullmatch(r"((vm|lgkm|exp)cnt\(\w+\)[\s&,]*)+", text):
        given = re.findall(r"(\w+)\((\w+)\)", text)
        counts = {name: d.integer(count, range(_LARGEST_COUNTS[name] + 1)) for name, count in given}
    else:
        bits = d.integer(text, range(1 << 16))
        counts = {"vmcnt": bits & 15 | bits >> 14 << 4, "lgkmcnt": bits >> 8 & 15}
    vmcnt, lgkmcnt = counts.get("vmcnt"), counts.get("lgkmcnt")
    return lambda block, waves: block.counters.wait(waves, vmcnt, lgkmcnt)


@instruction("s_setreg_b32", "s_setreg_imm32_b32", "s_getreg_b32")
def mode_register(d: Decoder) -> Step:
    reads = "get" in d.name
    name, other = d.operands(2)[:: -1 if reads else 1]
    if not (match := re.fullmatch(r"hwreg\((?:HW_REG_MODE|1)(?:, *(\w+), *(\w+))?\)", name)):
        raise Fault("of the hardware registers, only MODE is simulated")
    first, count = d.integer(match[1] or "0", range(32)), d.integer(match[2] or "32", range(1, 33))
    field = np.uint32(((1 << count) - 1 << first) % 2**32)
    slot = d.registers(other, 1, "s")[0] if reads else d.word(other, "s")
    if reads:
        return lambda block, waves: block.rearrange(
            [slot], [MODE], waves, waves, lambda mode: [(mode & field) >> first]
        )
    return lambda block, waves: block.rearrange(
        [MODE], [MODE, slot], waves, waves, lambda mode, bits: [mode & ~field | bits << first & field]
    )
