"""cp.async: from global to shared memory, complete for each thread when it has waited."""

from __future__ import annotations

import numpy as np

from tilewright.sim.lanes import Lanes
from tilewright.sim.memory import Access
from tilewright.sim.program import Array, Fault, Step
from tilewright.sim.ptx.decoder import Decoder, instruction
from tilewright.sim.ptx.instructions.loads import cache_hints
from tilewright.sim.ptx.state import PtxBlock
from tilewright.sim.ptx.syntax import Variable
from tilewright.sim.ptx.types import B32, PRED

MOST_GROUPS = range(1 << 16)


@instruction("cp.async")
def copy(d: Decoder) -> Step:
    d.needs(80)
    sizes = (4, 8, 16) if d.choice("ca", "cg") == "ca" else (16,)
    d.choice("shared", "shared::cta")
    d.choice("global")
    hints = cache_hints(d)
    given = [operand for operand in d.operands(3 + hints, optional=1) if operand is not None]
    destination, source, size = d.address(given[0], "shared"), d.address(given[1], "global"), d.integer(given[2], sizes)
    limit = given[3] if len(given) > 3 + hints else size
    register = d.names.find(limit) if isinstance(limit, str) else None
    ignores = isinstance(register, Variable) and register.type is PRED
    limit_slot = d.source(limit, PRED if ignores else B32)

    def run(block: PtxBlock, lanes: Lanes) -> None:
        lengths = block.registers.defined(limit_slot, lanes, "the source's size")
        lengths = np.where(lengths, 0, size) if ignores else lengths
        data = np.zeros((block.geometry.width, size), np.uint8)  # what is not read is filled with zeros
        for length in set(lanes.pick(lengths).tolist()) - {0}:
            readers = block.geometry.lanes(lanes.bits & block.geometry.bits(lengths == length))
            if length > size:
                raise Fault(f"the source's size, {length}, is more than the copy's", readers.threads[0])
            read = Access(block.instruction, readers.threads, source.of(block, readers), length)
            read.check_alignment(size)
            data[readers.threads, :length], _ = block.global_memory.load(read)
            block.count("global", read)
        write = Access(block.instruction, lanes.threads, destination.of(block, lanes), size)
        write.check_alignment(size)
        cells = block.shared.store(write, lanes.pick(data), None, lands=False)
        block.count("shared", write)

        def complete(bits: int) -> None:
            rows: Array = lanes.pick(block.geometry.lanes(bits).mask)
            block.shared.races.land(lanes.threads[rows, None], cells[rows])
            block.proxy.record_generic(write.subset(rows), writes=True)

        block.copies.issue(lanes, complete)

    return run


@instruction("cp.async.commit_group")
def commit(d: Decoder) -> Step:
    d.operands(0)
    return lambda block, lanes: block.copies.commit(lanes)


@instruction("cp.async.wait_group", "cp.async.wait_all")
def wait(d: Decoder) -> Step:
    newest = d.integer(d.operands(1)[0], MOST_GROUPS) if d.name.endswith("group") else -1
    return lambda block, lanes: block.copies.wait(lanes, newest)
