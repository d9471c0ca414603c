"""Instructions that the lanes of a warp execute together. Lanes that arrive early wait for the others."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tilewright.sim.elementwise import Function
from tilewright.sim.lanes import Lanes, first_thread
from tilewright.sim.program import Array, Fault, Step
from tilewright.sim.ptx.decoder import Decoder, instruction
from tilewright.sim.ptx.instructions.bits import LOGIC
from tilewright.sim.ptx.operands import Operand
from tilewright.sim.ptx.state import WARP_SIZE, PtxBlock
from tilewright.sim.ptx.types import B32, PRED
from tilewright.sim.registers import Poison, smear

EVERY_LANE = 0xFFFFFFFF
_LANES = np.arange(WARP_SIZE, dtype=np.uint32)


def together(step: Step, absent: Callable[[PtxBlock, Lanes], int]) -> Step:
    """Runs a step for the lanes that have all their partners. `absent` gives those that do not."""

    def run(block: PtxBlock, arrived: Lanes) -> bool | None:
        lanes = block.rejoin(arrived)
        if early := absent(block, lanes):
            block.park(early)
            lanes = block.geometry.lanes(lanes.bits & ~early)
        if lanes.bits:
            block.ordering.converge(lanes)
            if step(block, lanes):
                return True
        if lanes is arrived:
            return None
        block.resume(block.pc + 1, lanes.bits)
        return True

    return run


def aligned(d: Decoder, step: Step, warps: int = 1) -> Step:
    """For `.sync.aligned`: every lane of a warp, or of a group of warps, must execute the instruction."""
    d.choice("sync")
    d.choice("aligned")
    size = warps * WARP_SIZE

    def absent(block: PtxBlock, lanes: Lanes) -> int:
        early = 0
        if not lanes.full or block.geometry.size % size:
            for start in range(0, block.geometry.size, size):
                group = (1 << size) - 1 << start
                if lanes.bits & group not in (0, group):
                    if group & ~block.live:
                        problem = f"this needs {size} threads together, but some have ended or do not exist"
                        raise Fault(problem, first_thread(lanes.bits & group))
                    early |= lanes.bits & group
        return early

    return together(step, absent)


def _per_warp(bits: int, block: PtxBlock) -> Array:
    """For each thread, the lanes of its warp that are in a set."""
    return np.frombuffer(bits.to_bytes(block.geometry.width // 8, "little"), np.uint32).repeat(WARP_SIZE)


def with_members(d: Decoder, operand: Operand, step: Callable[[PtxBlock, Lanes, Array], None]) -> Step:
    """For `.sync` with a member mask. The step also gets, for each thread, the lanes that take part with it."""
    d.choice("sync")
    slot = d.source(operand, B32)
    whole = d.storage.constants.get(slot) == EVERY_LANE

    def absent(block: PtxBlock, lanes: Lanes) -> int:
        if whole and lanes.bits == block.live:
            return 0
        members = block.registers.defined(slot, lanes, "the member mask")
        if (outside := lanes.mask & (members >> block.geometry.lane_of & 1 == 0)).any():
            raise Fault("a thread is not in its own member mask", outside.argmax())
        return lanes.bits & block.geometry.bits(members & _per_warp(block.live & ~lanes.bits, block) != 0)

    def run(block: PtxBlock, lanes: Lanes) -> None:
        step(block, lanes, block.registers.values[slot] & _per_warp(lanes.bits, block))

    return together(run, absent)


def _warp_rows(values: Array) -> Array:
    """For each thread, the values of its whole warp."""
    return values.reshape(-1, WARP_SIZE).repeat(WARP_SIZE, axis=0)


def _ballot(truth: Array) -> Array:
    """Each row's mask, from a boolean for each of its lanes."""
    return np.packbits(truth, bitorder="little").view(np.uint32)


def _combining(function: Function, targets: list[int], source: int) -> Callable[[PtxBlock, Lanes, Array], None]:
    """`function` maps a register and the members to results, each of which depends on every member's value."""

    def run(block: PtxBlock, lanes: Lanes, members: Array) -> None:
        registers = block.registers
        results = function(registers.values[source], members)
        origin = registers.poisoned([source], lanes)
        spoiled = members & _per_warp(registers.flags[source] & lanes.bits, block) != 0
        for target, result in zip(targets, results, strict=True):
            registers.write(target, result, lanes, Poison(smear(spoiled, result.dtype), origin) if origin else None)

    return run


@instruction("shfl")
def shuffle(d: Decoder) -> Step:
    mode, type = d.choice("up", "down", "bfly", "idx"), d.type("b32")
    destination, a, b, c, members = d.operands(5)
    target, in_range = (d.target(*pair) for pair in zip(d.pair(destination), (type, PRED), strict=True))
    source, selector, limits = d.source(a, type), d.source(b, B32), d.source(c, B32)

    def run(block: PtxBlock, lanes: Lanes, members: Array) -> None:
        registers, lane = block.registers, block.geometry.lane_of
        b, c = registers.values[selector] & 31, registers.values[limits]
        segment = c >> 8 & 31
        bound = lane & segment | c & 31 & ~segment
        chosen = (
            lane - b if mode == "up" else lane + b if mode == "down" else lane ^ b if mode == "bfly"
            else lane & segment | b & ~segment
        )  # fmt: skip
        valid = chosen >= bound if mode == "up" else chosen <= bound
        chosen = np.where(valid, chosen, lane)
        threads = block.geometry.warp_of * WARP_SIZE + chosen
        poison, idle = None, members >> chosen & 1 == 0
        if (origin := registers.poisoned([source, selector, limits], lanes)) or (idle & lanes.mask).any():
            lost = idle | (registers.poison_bits(selector) | registers.poison_bits(limits) != 0)
            bits = registers.poison_bits(source)[threads] | smear(lost, type.raw)
            poison = Poison(bits, origin or f"a lane that took no part in {block.instruction}")
        registers.write(target, registers.values[source][threads], lanes, poison)
        registers.write(in_range, valid, lanes)

    return with_members(d, members, run)


@instruction("vote")
def vote(d: Decoder) -> Step:
    modes: dict[str, Function] = {
        "ballot": lambda votes, members: votes,
        "all": np.equal,
        "any": lambda votes, members: votes != 0,
        "uni": lambda votes, members: (votes == 0) | (votes == members),
    }
    mode = d.choice(*modes)
    destination, predicate, members = d.operands(3)
    target = d.target(destination, d.type("b32" if mode == "ballot" else "pred"))

    def function(truth: Array, members: Array) -> list[Array]:
        return [modes[mode](_ballot(truth).repeat(WARP_SIZE) & members, members)]

    return with_members(d, members, _combining(function, [target], d.source(predicate, PRED)))


@instruction("match")
def match_values(d: Decoder) -> Step:
    every, type = d.choice("any", "all") == "all", d.type("b32", "b64")
    destination, value, members = d.operands(3)
    targets = [d.target(*pair) for pair in zip(d.pair(destination), (B32, PRED), strict=True)]

    def function(values: Array, members: Array) -> list[Array]:
        same = _ballot(_warp_rows(values) == values[:, None]) & members
        return [np.where(same == members, same, 0) if every else same, same == members]

    return with_members(d, members, _combining(function, targets, d.source(value, type)))


@instruction("redux")
def reduce(d: Decoder) -> Step:
    operation = d.choice("add", "min", "max", *LOGIC)
    type = d.type(*(["b32"] if operation in LOGIC else ["u32", "s32"]))
    limits = np.iinfo(type.element)
    ufunc: np.ufunc = {"add": np.add, "min": np.minimum, "max": np.maximum, **LOGIC}[operation]  # type: ignore[assignment]
    identity = {"min": limits.max, "max": limits.min, "and": limits.max}.get(operation, 0)
    destination, value, members = d.operands(3)

    def function(values: Array, members: Array) -> list[Array]:
        rows = np.where(members[:, None] >> _LANES & 1, _warp_rows(values.view(type.element)), identity)
        return [ufunc.reduce(rows, axis=1).astype(np.uint32)]

    return with_members(d, members, _combining(function, [d.target(destination, type)], d.source(value, type)))


@instruction("elect")
def elect(d: Decoder) -> Step:
    d.needs(90)
    destination, members = d.operands(2)
    leader, elected = (d.target(*pair) for pair in zip(d.pair(destination), (B32, PRED), strict=True))

    def run(block: PtxBlock, lanes: Lanes, members: Array) -> None:
        lowest = np.bitwise_count(~members & members - 1).astype(np.uint32)
        block.registers.write(leader, lowest, lanes)
        block.registers.write(elected, lowest == block.geometry.lane_of, lanes)

    return with_members(d, members, run)


@instruction("activemask")
def active_mask(d: Decoder) -> Step:
    target, _ = d.plain(d.type("b32"))
    return lambda block, lanes: block.registers.write(target, _per_warp(lanes.bits, block), lanes)
