"""Branches, the end of a thread, and hints that change nothing here."""

from __future__ import annotations

import numpy as np

from tilewright.sim.lanes import Lanes
from tilewright.sim.program import Fault, Step
from tilewright.sim.ptx.decoder import Decoder, instruction
from tilewright.sim.ptx.names import Target
from tilewright.sim.ptx.state import PtxBlock
from tilewright.sim.ptx.types import B32


def nothing(block: PtxBlock, lanes: Lanes) -> None:
    pass


def _jump(target: Target) -> Step:
    def run(block: PtxBlock, lanes: Lanes) -> bool:
        block.branch(target.pc, lanes.bits)
        return True

    return run


@instruction("bra")
def branch(d: Decoder) -> Step:
    d.flag("uni")
    return _jump(d.names.label(d.operands(1)[0]))


@instruction("brx.idx")
def branch_by_index(d: Decoder) -> Step:
    d.flag("uni")
    index, table = d.operands(2)
    slot, targets = d.source(index, B32), [d.names.label(name) for name in d.names.label(table).table or ()]

    def run(block: PtxBlock, lanes: Lanes) -> bool:
        indices = block.registers.defined(slot, lanes, "the branch index")
        for i in np.unique(lanes.pick(indices)):
            chosen = lanes.mask & (indices == i)
            if i >= len(targets):
                raise Fault(f"branch index {i} is outside a table of {len(targets)}", chosen.argmax())
            block.branch(targets[i].pc, block.geometry.bits(chosen))
        return True

    return run


@instruction("ret", "exit")
def leave(d: Decoder) -> Step:
    d.flag("uni")
    d.operands(0)
    if d.name == "ret" and d.kernel.in_call:
        return _jump(d.kernel.returns[-1][1])

    def run(block: PtxBlock, lanes: Lanes) -> bool:
        block.exit(lanes.bits)
        return True

    return run


@instruction("trap", "brkpt")
def trap(d: Decoder) -> Step:
    def run(block: PtxBlock, lanes: Lanes) -> None:
        raise Fault("the kernel trapped", lanes.threads[0])

    return run


@instruction("nanosleep")
def sleep(d: Decoder) -> Step:
    d.source(d.operands(1)[0], d.type("u32"))
    return lambda block, lanes: block.poll()


@instruction("setmaxnreg")
def set_register_count(d: Decoder) -> Step:
    d.needs(90)
    for choices in (("inc", "dec"), ("sync",), ("aligned",), ("u32",)):
        d.choice(*choices)
    d.integer(d.operands(1)[0], tuple(range(24, 257, 8)))
    return nothing


@instruction("prefetch", "prefetchu", "applypriority", "griddepcontrol", "pmevent", "cp.async.bulk.prefetch")
def hint(d: Decoder) -> Step:
    d.modifiers.clear()
    return nothing
