"""atom and red. Threads that update one address take turns in the order of their numbers."""

from __future__ import annotations

import numpy as np

from tilewright.sim.elementwise import Function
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


def updater(operation: str, type: Type, space: str) -> Function:
    """From rows of old bytes and of operands' bytes to the new bytes."""
    function = _ON_INTEGERS[operation]
    if format := type.format:
        if operation not in ("add", "min", "max"):
            raise Fault(f"there is no atomic .{operation} of .{type.name}")

        add = canonical(lambda a, b: format.encode(format.decode(a) + format.decode(b)), format)
        function = extremum(format, operation) if operation != "add" else add
        if format is FLOAT32 and space == "global":
            function = flushing(function, format)
    return lambda *rows: function(*(row.view(type.element) for row in rows)).view(np.uint8)


def update(
    block: PtxBlock, space: str, access: Access, function: Function, operands: list[Array], poison: Poison | None
) -> tuple[Array, Poison | None]:
    """Returns what each thread found. Poison in any update spoils all those of the same address."""
    if space not in ("global", "shared"):
        raise Fault(f"an atomic operation on .{space} memory", access.threads[0])
    memory = block.memory(space)
    old, old_poison = memory.load(access)
    found, new = apply_in_turn(access.addresses, old, lambda now, rows: function(now, *(x[rows] for x in operands)))
    if sources := [each for each in (old_poison, poison) if each]:
        spoiled = np.isin(access.addresses, np.concatenate([access.addresses[s.bits.any(axis=1)] for s in sources]))
        poison = Poison(smear(spoiled, old.dtype)[:, None].repeat(access.size, axis=1), sources[0].origin)
    memory.store(access, new, poison)
    return found, poison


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
    functions = {name: updater(operation, type, name) for name in ("global", "shared")}

    def run(block: PtxBlock, lanes: Lanes) -> None:
        access = Access(block.instruction, lanes.threads, address.of(block, lanes), inputs[0].size, atomic=True)
        operands, poisons = zip(*(data.read(block, lanes) for data in inputs), strict=True)
        poison = next(filter(None, poisons), None)
        found, spoiled, origin = np.empty_like(operands[0]), np.zeros_like(operands[0]), None
        order.synchronise(block, access, reads=returns, writes=False)
        for part_space, rows, part in block.resolve(address.space, access):
            part_poison = poison and Poison(poison.bits[rows], poison.origin)
            function = functions.get(part_space, functions["global"])
            found[rows], undefined = update(block, part_space, part, function, [x[rows] for x in operands], part_poison)
            if undefined:
                spoiled[rows], origin = undefined
            block.count(part_space, part)
        order.synchronise(block, access, reads=False, writes=True)
        if result:
            result.write(block, lanes, found, Poison(spoiled, origin) if origin else None)

    return run
