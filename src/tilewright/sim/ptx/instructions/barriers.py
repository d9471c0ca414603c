"""Barriers and fences."""

from __future__ import annotations

import numpy as np

from tilewright.sim.elementwise import Function
from tilewright.sim.lanes import Lanes
from tilewright.sim.program import Array, Fault, Step
from tilewright.sim.ptx.decoder import Decoder, instruction
from tilewright.sim.ptx.instructions.control import nothing
from tilewright.sim.ptx.instructions.loads import SCOPES
from tilewright.sim.ptx.instructions.warps import EVERY_LANE, together
from tilewright.sim.ptx.state import WARP_SIZE, PtxBlock
from tilewright.sim.ptx.types import B32, PRED

_BARRIERS = 16
_REDUCTIONS: dict[str, Function] = {"popc": np.sum, "and": np.all, "or": np.any}


@instruction("bar", "barrier")
def barrier(d: Decoder) -> Step:
    d.flag("cta")
    d.flag("aligned")
    kind = d.choice("sync", "arrive", "red")
    reduction: Function | None = None
    if kind == "red":
        operation = d.choice(*_REDUCTIONS)
        type = d.type("u32" if operation == "popc" else "pred")
        destination, *operands, predicate = (each for each in d.operands(3, optional=1) if each is not None)
        target, votes = d.target(destination, type), d.source(predicate, PRED)
        reduction = _REDUCTIONS[operation]
    else:
        operands = d.operands(2) if kind == "arrive" else d.operands(1, optional=1)
    name, count = (d.source(operand or 0, B32) for operand in [*operands, None][:2])

    def run(block: PtxBlock, lanes: Lanes) -> bool | None:
        def reduce(arrival: Lanes, everyone: Lanes) -> None:
            assert reduction is not None
            result = np.full(block.geometry.width, reduction(ballots[everyone.threads]), type.raw)
            block.registers.write(target, result, arrival)

        names, counts = (block.registers.defined(slot, lanes, "the barrier") for slot in (name, count))
        if reduction is not None:
            ballots = block.ballots
            ballots[lanes.threads] = lanes.pick(block.registers.defined(votes, lanes, "the barrier's predicate"))
        for number in sorted(set(lanes.pick(names).tolist())):
            group = block.geometry.lanes(lanes.bits & block.geometry.bits(names == number))
            warps, odd = divmod(int(counts[group.threads[0]]), WARP_SIZE)
            if number >= _BARRIERS or odd or (kind == "arrive" and not warps):
                raise Fault("a barrier's number is below 16, and it counts whole warps of threads", group.threads[0])
            if kind == "arrive":
                block.barriers[number].arrive(block, group, warps)
            else:
                block.barriers[number].wait(block, group, warps or None, None if reduction is None else reduce)
        return kind != "arrive" or None

    return together(run, _incomplete_warps) if kind == "arrive" else run


def _incomplete_warps(block: PtxBlock, lanes: Lanes) -> int:
    return lanes.bits & block.geometry.lanes(block.live & ~lanes.bits).whole_warps


@instruction("bar.warp")
def warp_barrier(d: Decoder) -> Step:
    """Unlike the other warp instructions, this one is often met at different places in divergent code."""
    d.choice("sync")
    slot = d.source(d.operands(1)[0], B32)

    def run(block: PtxBlock, lanes: Lanes) -> bool | None:
        masks: Array = block.registers.defined(slot, lanes, "the member mask")
        if not _incomplete_warps(block, lanes) and (lanes.pick(masks) == EVERY_LANE).all():
            block.ordering.join_warps(lanes)
            return None
        for warp, mask in set(
            zip(lanes.pick(block.geometry.warp_of).tolist(), lanes.pick(masks).tolist(), strict=True)
        ):
            members = mask << warp * WARP_SIZE
            arriving = block.geometry.lanes(
                lanes.bits & block.geometry.warp_bits[warp] & block.geometry.bits(masks == mask)
            )
            if arriving.bits & ~members:
                raise Fault("a thread is not in its own member mask", arriving.threads[0])
            block.barriers["warp", members].wait(block, arriving, 1, members=members)
        return True

    return run


@instruction("barrier.cluster")
def cluster_barrier(d: Decoder) -> Step:
    """A cluster is one block here."""
    d.needs(90)
    waits = d.choice("arrive", "wait") == "wait"
    d.option("release", "relaxed", "acquire")
    d.flag("aligned")

    def run(block: PtxBlock, lanes: Lanes) -> bool:
        block.barriers["cluster"].wait(block, lanes, None)
        return True

    return run if waits else nothing


@instruction("fence", "membar")
def fence(d: Decoder) -> Step:
    d.option("sc", "acq_rel", "acquire", "release")
    d.choice(*SCOPES, *(["gl"] if d.name == "membar" else []))
    d.option("sync_restrict::shared::cta", "sync_restrict::shared::cluster")
    if not d.flag("mbarrier_init"):
        d.kernel.has_fence = True
    return nothing


@instruction("fence.proxy", "membar.proxy")
def proxy_fence(d: Decoder) -> Step:
    kind = d.choice("async", "alias", "tensormap::generic", "async::generic")
    orders_shared = kind.startswith("async") and d.space() != "global"
    if kind != "async":
        d.modifiers.clear()
    d.needs(70 if kind == "alias" else 90)
    return (lambda block, lanes: block.proxy.fence(lanes)) if orders_shared else nothing
