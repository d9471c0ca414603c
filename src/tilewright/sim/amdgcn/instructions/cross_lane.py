"""Instructions that move data between the lanes of a wave, or between registers that an index chooses."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.sim.amdgcn.alu import alu
from tilewright.sim.amdgcn.architecture import WAVE_SIZE
from tilewright.sim.amdgcn.decoder import Decoder, instruction
from tilewright.sim.amdgcn.idioms import indexed_operands
from tilewright.sim.amdgcn.instructions.bits import moving, unchanged
from tilewright.sim.amdgcn.operands import source_slots, type_of
from tilewright.sim.amdgcn.slots import AGPRS, FILES, M0, VGPRS
from tilewright.sim.amdgcn.state import AmdBlock
from tilewright.sim.lanes import Lanes
from tilewright.sim.program import Array, Fault, Step
from tilewright.sim.registers import Poison, smear

_LANE = np.arange(WAVE_SIZE)


@instruction("v_readlane_b32", "v_readfirstlane_b32")
def read_lane(d: Decoder) -> Step:
    result, origin, *lane = d.operands(2 if "first" in d.name else 3)
    target, source = d.registers(result, 1, "s"), d.registers(origin, 1, "v")
    selector = d.word(lane[0], "s") if lane else None

    def run(block: AmdBlock, waves: Lanes) -> None:
        if selector is None:
            chosen = block.active(waves).mask.reshape(-1, WAVE_SIZE).argmax(axis=1).repeat(WAVE_SIZE)
        else:
            chosen = block.registers.defined(selector, waves, "the lane") % WAVE_SIZE
        threads = block.geometry.warp_of * WAVE_SIZE + chosen
        block.rearrange(target, source, waves, waves, lambda bits: [bits.take(threads)])

    return run


@instruction("v_writelane_b32")
def write_lane(d: Decoder) -> Step:
    result, origin, lane = d.operands(3)
    target, source, selector = (
        d.registers(result, 1, "v"),
        source_slots(d, origin, type_of("u32"), "s"),
        d.word(lane, "s"),
    )

    def run(block: AmdBlock, waves: Lanes) -> None:
        chosen = block.registers.defined(selector, waves, "the lane") % WAVE_SIZE == block.geometry.lane_of
        block.rearrange(
            target, source, block.geometry.lanes(waves.bits & block.geometry.bits(chosen)), waves, lambda a: [a]
        )

    return run


@instruction("v_permlane16_swap_b32", "v_permlane32_swap_b32")
def swap_rows(d: Decoder) -> Step:
    """The odd rows of the first register change places with the even rows of the second."""
    d.needs_gfx950()
    slots, row = [d.registers(text, 1, "v")[0] for text in d.operands(2)], int(d.name[10:12])
    d.flag("bound_ctrl")
    d.flag("fi")

    def swap(first: Array, second: Array) -> list[Array]:
        a, b = first.reshape(-1, 2, row), second.reshape(-1, 2, row)
        return [np.concatenate([a[:, i], b[:, i]], axis=1).ravel() for i in (0, 1)]

    return lambda block, waves: block.rearrange(slots, slots, block.active(waves), block.active(waves), swap)


def _through_lds(target: int, source: int, route: Callable[[AmdBlock, Lanes], tuple[Array, Poison | None]]) -> Step:
    """`route` gives each thread's source, or -1, and where that choice is undefined. An idle lane supplies zero."""

    def run(block: AmdBlock, waves: Lanes) -> None:
        registers, lanes = block.registers, block.active(waves)
        threads, poison = route(block, lanes)
        valid = (threads >= 0) & lanes.mask.take(threads)
        value = registers.values[source].take(threads) * valid
        if origin := registers.poisoned([source], lanes):
            poison = Poison(
                registers.poison_bits(source).take(threads) * valid | (poison.bits if poison else 0), origin
            )
        block.counters.load(block.counters.lds, [target], lanes, lambda: registers.write(target, value, lanes, poison))
        block.counters.lds.commit(waves)

    return run


@instruction("ds_bpermute_b32", "ds_permute_b32")
def permute(d: Decoder) -> Step:
    target, address, source = (d.registers(text, 1, "va")[0] for text in d.operands(3))
    offset = d.option("offset", range(1 << 16))

    def named_threads(block: AmdBlock, addresses: Array) -> Any:
        return block.geometry.warp_of * WAVE_SIZE + (addresses + offset >> 2) % WAVE_SIZE

    def pull(block: AmdBlock, lanes: Lanes) -> tuple[Array, Poison | None]:
        registers, poison = block.registers, None
        if origin := registers.poisoned([address], lanes):
            poison = Poison(smear(registers.poison_bits(address) & 0xFF != 0, np.dtype(np.uint32)), origin)
        return named_threads(block, registers.values[address]), poison

    def push(block: AmdBlock, lanes: Lanes) -> tuple[Array, None]:
        threads = np.full(block.geometry.width, -1)
        threads[lanes.pick(named_threads(block, block.registers.defined(address, lanes, "the lane")))] = lanes.threads
        return threads, None

    return _through_lds(target, source, pull if "bpermute" in d.name else push)


def _swizzle_pattern(d: Decoder) -> Any:
    text = d.modifiers.pop("offset", "0")
    if match := re.fullmatch(r'swizzle\(BITMASK_PERM, *"([01pi]{5})"\)', text):
        keep, force, flip = (int("".join("01"[c in kinds] for c in match[1]), 2) for kinds in ("pi", "1", "i"))
        return (_LANE & (keep | 32) | force) ^ flip
    if not (match := re.fullmatch(r"swizzle\((\w+),(.*)\)", text)):
        bits = d.integer(text, range(0xC000))
        if bits & 0x8000:
            return _LANE & ~3 | bits >> 2 * (_LANE & 3) & 3
        return (_LANE & (bits & 31 | 32) | bits >> 5 & 31) ^ bits >> 10
    match match[1], [d.integer(number.strip(), range(33)) for number in match[2].split(",")]:
        case "QUAD_PERM", [_, _, _, _] as lanes if max(lanes) < 4:
            return _LANE & ~3 | np.tile(lanes, 16)
        case "SWAP", [1 | 2 | 4 | 8 | 16 as size]:
            return _LANE ^ size
        case "REVERSE", [2 | 4 | 8 | 16 | 32 as size]:
            return _LANE ^ size - 1
        case "BROADCAST", [2 | 4 | 8 | 16 | 32 as size, lane] if lane < size:
            return _LANE & -size | lane
    raise Fault(f"{text} is not a swizzle that is simulated")


@instruction("ds_swizzle_b32")
def swizzle(d: Decoder) -> Step:
    (target, source), pattern = (d.registers(text, 1, "va")[0] for text in d.operands(2)), _swizzle_pattern(d)
    return _through_lds(
        target,
        source,
        lambda block, lanes: (block.geometry.warp_of * WAVE_SIZE + pattern.take(block.geometry.lane_of), None),
    )


@instruction("s_set_gpr_idx_on", "s_set_gpr_idx_idx")
def set_index(d: Decoder) -> Step:
    slot = d.word(d.operands(2 if d.name.endswith("on") else 1)[0], "s")
    return lambda block, waves: block.rearrange([M0], [slot], waves, waves, lambda index: [index & 0xFF])


@instruction("s_set_gpr_idx_off")
def end_indexing(d: Decoder) -> Step:
    d.operands(0)
    return lambda block, waves: None


@instruction(*(f"s_movrel{side}_b{bits}" for side in "sd" for bits in (32, 64)))
def move_relative(d: Decoder) -> Step:
    (result, origin), type = d.operands(2), type_of(f"u{d.name[-2:]}")
    targets, sources = d.registers(result, type.bits // 32, "s"), source_slots(d, origin, type, "s")

    def run(block: AmdBlock, waves: Lanes) -> None:
        for index, part in block.by_value(block.registers.defined(M0, waves, "the register index"), waves):
            moved = [slot + index for slot in (sources if "rels" in d.name else targets)]
            if moved[-1] not in FILES["s"]:
                raise Fault(f"the register index {index} is out of range", part.threads[0])
            to, of = (targets, moved) if "rels" in d.name else (moved, sources)
            block.rearrange(to, of, part, part, lambda *words: words)

    return run


@instruction("v_mov_b32")
def move(d: Decoder) -> Step:
    """Between s_set_gpr_idx_on and _off, which compilers put around nothing but moves, M0 is added to a register."""
    if not (indexed := indexed_operands(d.kernel.module).get(d.pc)):
        return alu(d, "u32 = u32", *moving(unchanged))
    result, origin = d.operands(2)
    target, source = d.registers(result, 1, "v")[0], source_slots(d, origin, type_of("u32"))[0]
    moves_target, moves_source = "DST" in indexed, "SRC0" in indexed and VGPRS <= source < AGPRS

    def run(block: AmdBlock, waves: Lanes) -> None:
        for index, part in block.by_value(block.registers.defined(M0, waves, "the register index") & 0xFF, waves):
            lanes = block.active(part)
            block.rearrange(
                [target + index * moves_target], [source + index * moves_source], lanes, lanes, lambda a: [a]
            )

    return run
