"""Atomic updates of memory. Threads that update one address take turns in the order of their numbers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tilewright.sim.elementwise import Function, bitwise, carried_upwards
from tilewright.sim.memory import Access, Memory, apply_in_order
from tilewright.sim.program import Array
from tilewright.sim.registers import Poison, smear

Bytes = tuple[Array, Poison | None]

ON_INTEGERS: dict[str, Function] = {
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.where((old == expected).all(axis=1, keepdims=True), new, old),
}
_FOR_PARTS = ("and", "or", "xor", "cas")  # A narrow atomic is built from one of these on the word around it.


class AtomicUpdate:
    """An operation on rows of bytes, taken as integers of type `element`. `function` is for any that is not above."""

    def __init__(self, operation: str, element: np.dtype, function: Function | None = None) -> None:
        self._operation, self._element = operation, element
        self._function = function or ON_INTEGERS[operation]
        by_bit, carries = operation in ("and", "or", "xor", "exch"), operation == "add" and not function
        self._rule = bitwise(self._function) if by_bit else carried_upwards if carries else None

    def apply_to(self, memory: Memory, access: Access, operands: Sequence[Bytes]) -> Bytes:
        """Returns what each thread found."""
        inputs = [memory.load(access), *operands]
        origin = next((poison.origin for _, poison in inputs if poison), None)
        # Each row is a value, and then its poison if there is any.
        old, *rest = (
            np.stack([data, poison.bits if poison else np.zeros_like(data)] if origin else [data], 1).view(
                self._element
            )
            for data, poison in inputs
        )
        turns = apply_in_order(access.addresses, old, lambda now, rows: self._combine(now, *(x[rows] for x in rest)))
        found, new = (
            (rows[:, 0].view(np.uint8), Poison(rows[:, 1].view(np.uint8), origin) if origin else None) for rows in turns
        )
        if self._operation in _FOR_PARTS:
            left = self._combine(turns[0], *rest).astype(self._element, copy=False)
            access = access._replace(own=left[:, 0].view(np.uint8) != found[0])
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
            spoiled = self._rule(values, poison) if self._rule else smear(np.any(poison, axis=0), self._element)
        return np.stack([result, spoiled], 1)
