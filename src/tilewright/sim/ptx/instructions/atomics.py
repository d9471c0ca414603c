"""atom and red. Threads that update one address take turns in the order of their numbers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tilewright.sim.atomics import ON_INTEGERS, AtomicUpdate, Bytes
from tilewright.sim.formats import FLOAT32
from tilewright.sim.lanes import Lanes
from tilewright.sim.memory import Access
from tilewright.sim.program import Fault, Step
from tilewright.sim.ptx.decoder import Decoder, instruction
from tilewright.sim.ptx.instructions.floats import canonical, extremum, flushing
from tilewright.sim.ptx.instructions.loads import cache_hints, data_operand, memory_order, vector_length
from tilewright.sim.ptx.state import PtxBlock
from tilewright.sim.ptx.types import BITS, FLOATS, Type
from tilewright.sim.registers import Poison

OPERATIONS = tuple(ON_INTEGERS)


class Update(AtomicUpdate):
    def __init__(self, operation: str, type: Type, space: str) -> None:
        self._space, function = space, None
        if format := type.format:
            if operation not in ("add", "min", "max"):
                raise Fault(f"there is no atomic .{operation} of .{type.name}")
            add = canonical(lambda a, b: format.encode(format.decode(a) + format.decode(b)), format)
            function = add if operation == "add" else extremum(format, operation)
            if format is FLOAT32 and space == "global":
                function = flushing(function, format)
        super().__init__(operation, type.element, function)

    def apply(self, block: PtxBlock, access: Access, operands: Sequence[Bytes]) -> Bytes:
        return self.apply_to(block.memory(self._space), access, operands)


@instruction("atom", "red")
def atomic(d: Decoder) -> Step:
    space, order = d.space(), memory_order(d, "acquire", "release", "acq_rel")
    operation, count = d.choice(*OPERATIONS), vector_length(d)
    type = d.type(*BITS, "b128", "u32", "s32", "u64", "s64", *FLOATS)
    if type.format and type.element.itemsize == 2:
        d.choice("noftz")
    if count > 1 or type.name in ("bf16", "bf16x2", "b128"):
        d.needs(90)
    returns, arity = d.name == "atom", 2 if operation == "cas" else 1
    given = d.operands(returns + 1 + arity + cache_hints(d))
    result = data_operand(d, given.pop(0), type, count, written=True) if returns else None
    address = d.address(given[0], space)
    inputs = [data_operand(d, operand, type, count, written=False) for operand in given[1 : 1 + arity]]
    updates = {name: Update(operation, type, name) for name in ("global", "shared")}
    if result and operation == "cas":
        d.kernel.swap_results.update(result.slots)

    def run(block: PtxBlock, lanes: Lanes) -> None:
        access = Access(block.instruction, lanes.threads, address.of(block, lanes), inputs[0].size, atomic=True)
        operands = [data.read(block, lanes) for data in inputs]
        found, spoiled, origin = np.empty_like(operands[0][0]), np.zeros_like(operands[0][0]), None
        order.synchronise(block, access, reads=returns, writes=False)
        for part_space, rows, part in block.resolve(address.space, access):
            if part_space not in updates:
                raise Fault(f"an atomic operation on .{part_space} memory", part.threads[0])
            own = [(data[rows], poison and Poison(poison.bits[rows], poison.origin)) for data, poison in operands]
            found[rows], undefined = updates[part_space].apply(block, part, own)
            if undefined:
                spoiled[rows], origin = undefined
            block.record(part_space, part, writes=True)
            block.count_collisions(part.addresses)
        order.synchronise(block, access, reads=False, writes=True)
        if result:
            result.write(block, lanes, found, Poison(spoiled, origin) if origin else None)

    return run
