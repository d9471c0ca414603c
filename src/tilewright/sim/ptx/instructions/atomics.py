"""atom and red. Threads that update one address take turns in the order of their numbers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tilewright.sim.elementwise import Function, bitwise, carried_upwards
from tilewright.sim.formats import FLOAT32
from tilewright.sim.lanes import Lanes
from tilewright.sim.memory import Access, apply_in_turn
from tilewright.sim.program import Array, Fault, Step
from tilewright.sim.ptx.decoder import Decoder, instruction
from tilewright.sim.ptx.instructions.bits import LOGIC
from tilewright.sim.ptx.instructions.floats import canonical, extremum, flushing
from tilewright.sim.ptx.instructions.loads import cache_hints, data_operand, memory_order, vector_length
from tilewright.sim.ptx.state import PtxBlock
from tilewright.sim.ptx.types import BITS, FLOATS, Type
from tilewright.sim.registers import Poison, smear

_ON_INTEGERS: dict[str, Function] = LOGIC | {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.where((old == expected).all(axis=1, keepdims=True), new, old),
}
OPERATIONS = tuple(_ON_INTEGERS)

Bytes = tuple[Array, Poison | None]


class Update:
    """An atomic operation on rows of bytes."""

    def __init__(self, operation: str, type: Type, space: str) -> None:
        self._operation, self._element, self._space = operation, type.element, space
        self._function = _ON_INTEGERS[operation]
        if format := type.format:
            if operation not in ("add", "min", "max"):
                raise Fault(f"there is no atomic .{operation} of .{type.name}")
            add = canonical(lambda a, b: format.encode(format.decode(a) + format.decode(b)), format)
            self._function = add if operation == "add" else extremum(format, operation)
            if format is FLOAT32 and space == "global":
                self._function = flushing(self._function, format)
        carries = operation == "add" and not format
        self._rule = bitwise(self._function) if operation in (*LOGIC, "exch") else carried_upwards if carries else None

    def apply(self, block: PtxBlock, access: Access, operands: Sequence[Bytes]) -> Bytes:
        """Returns what each thread found."""
        memory = block.memory(self._space)
        inputs = [memory.load(access), *operands]
        origin = next((poison.origin for _, poison in inputs if poison), None)
        # Each row is a value, and then its poison if there is any.
        old, *rest = (
            np.stack([data, poison.bits if poison else np.zeros_like(data)] if origin else [data], 1).view(
                self._element
            )
            for data, poison in inputs
        )
        turns = apply_in_turn(access.addresses, old, lambda now, rows: self._combine(now, *(x[rows] for x in rest)))
        found, new = (
            (rows[:, 0].view(np.uint8), Poison(rows[:, 1].view(np.uint8), origin) if origin else None) for rows in turns
        )
        memory.store(access, *new)
        return found

    def _combine(self, *inputs: Array) -> Array:
        values, poison = [rows[:, 0] for rows in inputs], [rows[:, -1] for rows in inputs]
        result = self._function(*values)
        if inputs[0].shape[1] == 1:
            return np.asarray(result[:, None])
        if self._operation == "cas":  # the undefined part of a word is handed back as it was found
            swapped = (values[0] == values[1]).all(axis=1, keepdims=True)
            spoiled = np.where(swapped, poison[2] & (poison[0] | ~poison[1]), poison[0])
        else:
            spoiled = self._rule(values, poison) if self._rule else smear(poison[0] | poison[1] != 0, self._element)
        return np.stack([result, spoiled], 1)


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
            block.count(part_space, part)
        order.synchronise(block, access, reads=False, writes=True)
        if result:
            result.write(block, lanes, found, Poison(spoiled, origin) if origin else None)

    return run
