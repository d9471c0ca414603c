"""A block's registers, with their poison.

A register is an array of unsigned integers or booleans, one for each thread, that is replaced and never changed. An
undefined bit is *poison*. Poison may be loaded, moved and computed with, as compilers do with lanes that they later
discard; it is a fault only where it decides an address, a branch or a stored result.

A register's flags are two sets of threads in one integer: those for which it holds poison, and above them those for
which asynchronous work may not have delivered it. One test of the flags keeps both off the usual path.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tilewright.sim.lanes import BlockGeometry, Lanes, first_thread
from tilewright.sim.program import Array, Fault, Instruction


class Poison(NamedTuple):
    bits: Array  # shaped like the value, and set where that is undefined
    origin: str


@dataclass(eq=False)
class Delivery:
    """Asynchronous work that writes registers. A wait takes its threads out of `awaited`."""

    awaited: int
    kind: str
    instruction: Instruction


def smear(where: Array, dtype: np.dtype) -> Array:
    """All bits of `dtype` set where a condition holds."""
    return where if dtype.kind == "b" else np.negative(where.astype(dtype))


class Registers:
    def __init__(self, geometry: BlockGeometry, names: Sequence[str], values: list[Array], flags: list[int]) -> None:
        self.geometry = geometry
        self.names = names
        self.values = values
        self.flags = flags
        self._poison: dict[int, Poison] = {}
        self._deliveries: dict[int, list[tuple[Delivery, int]]] = {}

    def write(self, slot: int, value: Array, lanes: Lanes, poison: Poison | None = None) -> None:
        if poison is not None and (poisoned := self.geometry.bits(poison.bits != 0) & lanes.bits):
            self._poison[slot] = Poison(np.where(lanes.mask, poison.bits, self.poison_bits(slot)), poison.origin)
            self.values[slot] = np.where(lanes.mask, value, self.values[slot])
            self.flags[slot] = self.flags[slot] & lanes.other_flags | poisoned
        elif lanes.full:
            self.values[slot] = value
            self.flags[slot] = 0
        else:
            self.values[slot] = np.where(lanes.mask, value, self.values[slot])
            self.flags[slot] &= lanes.other_flags

    def copy(self, target: int, source: int, lanes: Lanes) -> None:
        """A move only renames a value, so it may come before that value's delivery."""
        if not self.flags[source] & lanes.flags:
            self.write(target, self.values[source], lanes)
            return
        awaited = self._awaited(source, lanes)
        poison = Poison(self.poison_bits(source), self._origin(source)) if self.flags[source] & lanes.bits else None
        self.write(target, self.values[source], lanes, poison)
        for delivery, bits in awaited:
            self.expect(target, delivery, bits)

    def defined(self, slot: int, lanes: Lanes, role: str) -> Array:
        """A value that must not be poison, because it serves as `role`."""
        if self.flags[slot] & lanes.flags and (origin := self.poisoned([slot], lanes)):
            raise Fault(f"{role} is undefined: it comes from {origin}", first_thread(self.flags[slot] & lanes.bits))
        return self.values[slot]

    def poisoned(self, slots: Sequence[int], lanes: Lanes, delivered: bool = True) -> str | None:
        """Where the poison in any of these registers came from. Unless told otherwise, they must be delivered."""
        origin = None
        for slot in slots:
            if flags := self.flags[slot] & lanes.flags:
                if delivered and flags >> self.geometry.width:
                    self._check_delivered(slot, lanes)
                if flags & lanes.bits and (origin is None or slot in self._poison):
                    origin = self._origin(slot)
        return origin

    def poison_bits(self, slot: int) -> Array:
        dtype = self.values[slot].dtype
        poisoned = self.flags[slot] & self.geometry.everyone
        if not poisoned:
            return np.zeros(self.geometry.width, dtype)
        bits = smear(self.geometry.mask(poisoned), dtype)
        return bits & self._poison[slot].bits if slot in self._poison else bits

    def gather(self, slots: Sequence[int], lanes: Lanes, delivered: bool = True) -> tuple[Array, Poison | None]:
        """Registers of one width side by side, in a row for each of the lanes."""

        def rows(read: Callable[[int], Array]) -> Array:
            return np.ascontiguousarray(lanes.pick(np.array([read(slot) for slot in slots]).T))

        origin = self.poisoned(slots, lanes, delivered)
        return rows(self.values.__getitem__), Poison(rows(self.poison_bits), origin) if origin else None

    def scatter(self, slots: Sequence[int], rows: Array, lanes: Lanes, poison: Poison | None = None) -> None:
        """The inverse of `gather`."""
        columns = np.ascontiguousarray(lanes.spread(rows).T)
        if poison is None:
            for slot, column in zip(slots, columns, strict=True):
                self.write(slot, column, lanes)
        else:
            for slot, column, bits in zip(slots, columns, lanes.spread(poison.bits).T, strict=True):
                self.write(slot, column, lanes, Poison(bits, poison.origin))

    def expect(self, slot: int, delivery: Delivery, bits: int) -> None:
        """Forbid these threads to use a register until they have waited for its delivery."""
        others = [(earlier, rest) for earlier, old in self._deliveries.get(slot, ()) if (rest := old & ~bits)]
        self._deliveries[slot] = [*others, (delivery, bits)]
        self.flags[slot] |= bits << self.geometry.width

    def expected(self, slot: int) -> int:
        """The threads that have neither used nor overwritten a register since `expect`."""
        return self.flags[slot] >> self.geometry.width

    def _awaited(self, slot: int, lanes: Lanes) -> list[tuple[Delivery, int]]:
        flagged = self.expected(slot) & lanes.bits
        deliveries = self._deliveries.get(slot, ())
        return [(delivery, late) for delivery, bits in deliveries if (late := bits & flagged & delivery.awaited)]

    def _check_delivered(self, slot: int, lanes: Lanes) -> None:
        for delivery, late in self._awaited(slot, lanes):
            writer = f"{delivery.kind} at {delivery.instruction}"
            problem = f"missing wait: {self.names[slot]} is used while it is being written by {writer}"
            raise Fault(problem, first_thread(late))
        self.flags[slot] &= ~(lanes.bits << self.geometry.width)

    def _origin(self, slot: int) -> str:
        return self._poison[slot].origin if slot in self._poison else f"{self.names[slot]}, an uninitialised register"


class RegisterFile:
    """A kernel's slots. As a block starts, those of constants have their values, and all else is poison."""

    def __init__(self, names: Sequence[str], dtypes: Sequence[np.dtype], constants: Mapping[int, int]) -> None:
        self._names, self._dtypes, self._constants = names, dtypes, constants
        self._initial: dict[BlockGeometry, tuple[list[Array], list[int]]] = {}

    def fresh(self, geometry: BlockGeometry) -> Registers:
        if geometry not in self._initial:
            zeros = {dtype: np.zeros(geometry.width, dtype) for dtype in set(self._dtypes)}
            values, flags = [zeros[dtype] for dtype in self._dtypes], [geometry.everyone] * len(self._dtypes)
            for slot, bits in self._constants.items():
                values[slot], flags[slot] = np.full(geometry.width, bits, self._dtypes[slot]), 0
            self._initial[geometry] = values, flags
        values, flags = self._initial[geometry]
        return Registers(geometry, self._names, list(values), list(flags))
