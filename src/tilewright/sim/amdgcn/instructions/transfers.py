"""What the LDS's and the vector memory's instructions share: moving registers to and from memory, and atomics."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilewright.sim.amdgcn.state import AmdBlock
from tilewright.sim.atomics import AtomicUpdate, Bytes
from tilewright.sim.elementwise import Function
from tilewright.sim.formats import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from tilewright.sim.groups import CommitGroups
from tilewright.sim.lanes import Lanes
from tilewright.sim.memory import Access
from tilewright.sim.program import Array
from tilewright.sim.registers import Poison


class Shape(NamedTuple):
    """How the bytes of an access sit in registers."""

    size: int
    signed: bool = False
    half: int | None = None  # for d16, the half of the register. With ECC, which is always on, a load clears the other

    @property
    def words(self) -> int:
        return -(-self.size // 4)

    def widen(self, data: Array) -> Array:
        if self.size >= 4:
            return data.view(np.uint32)
        words = data.view(f"{'i' if self.signed else 'u'}{self.size}").astype(np.uint32)
        return words if self.half is None else (words & 0xFFFF) << 16 * self.half

    def narrow(self, words: Array) -> Array:
        return words.view(np.uint8)[:, 2 * (self.half or 0) :][:, : self.size]


def shapes(names: dict[str, Shape]) -> dict[str, Shape]:
    """With the d16 forms of the narrow ones."""
    halves = {"_d16": 0, "_d16_hi": 1}
    narrow = {name: shape for name, shape in names.items() if shape.size < 4}
    return names | {
        name + d16: shape._replace(half=half) for name, shape in narrow.items() for d16, half in halves.items()
    }


def mapped(function: Function, data: Array, poison: Poison | None) -> Bytes:
    """Move the bits of data, and its poison with them."""
    return function(data), poison and Poison(function(poison.bits), poison.origin)


def deliver(
    block: AmdBlock, counter: CommitGroups, slots: Sequence[int], lanes: Lanes, words: Array, poison: Poison | None
) -> None:
    block.counters.load(counter, slots, lanes, lambda: block.registers.scatter(slots, words, lanes, poison))


_OTHER_ATOMICS: dict[str, Function] = {
    "sub": np.subtract,
    "rsub": lambda old, x: x - old,
    "mskor": lambda old, mask, bits: old & ~mask | bits,
}
_FORMATS = {"f16": FLOAT16, "bf16": BFLOAT16, "f32": FLOAT32, "f64": FLOAT64}


class Atomic:
    """The instruction does not say how it orders other accesses, so it releases, and acquires if it returns a value."""

    def __init__(self, operation: str, type: str, returns: bool) -> None:
        self.returns = returns
        self.size = 8 if type.endswith("64") else 4
        if format := _FORMATS.get(type):
            combine = {"add": np.add, "min": np.fmin, "max": np.fmax}[operation]

            def function(a: Array, b: Array) -> Array:
                return format.encode(combine(format.decode(a), format.decode(b)))

            self._in_lds = self._in_memory = AtomicUpdate(operation, format.storage, function)
            if format is FLOAT32:
                flush = format.flush
                self._in_memory = AtomicUpdate(
                    operation, format.storage, lambda a, b: flush(function(flush(a), flush(b)))
                )
        else:
            element = np.dtype(f"{type[0].replace('b', 'u')}{self.size}")
            self._in_lds = self._in_memory = AtomicUpdate(operation, element, _OTHER_ATOMICS.get(operation))

    def apply(self, block: AmdBlock, space: str, access: Access, operands: Sequence[Bytes]) -> Bytes:
        """Returns the words that each thread found."""
        access.check_alignment(self.size)
        if self.returns:
            block.ordering.signal(access.threads, access.addresses, acquires=True, releases=False)
            block.poll(access.addresses)
        update, shape = self._in_lds if space == "lds" else self._in_memory, Shape(self.size)
        found = update.apply_to(block.memory(space), access, [mapped(shape.narrow, *each) for each in operands])
        block.ordering.signal(access.threads, access.addresses, acquires=False, releases=True)
        block.count(space, access, reads=False)
        block.count_collisions(access.addresses)
        return mapped(shape.widen, *found)
