"""Finds races: two agents (blocks, threads or iterations) that touch one element with nothing to order them.

Each cell remembers two agents for each kind of access. An agent's number only ever grows, so starting a new round
forgets everything without clearing anything. Within a round, an `Order` says which accesses happen before which.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic, Literal, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from tilewright.interpreter.memory import Cells, Key, Span
from tilewright.interpreter.orders import Order
from tilewright.ir.operators import Array

Kind = Literal["reads", "writes", "atomically reads", "atomically updates"]

_Order = TypeVar("_Order", bound=Order)

_STATEMENT_BITS = 20
_SLOTS: dict[Kind, int] = {"writes": 0, "reads": 2, "atomically updates": 4, "atomically reads": 6}
"""The first of two."""
_CONFLICTS: dict[Kind, tuple[Kind, ...]] = {
    "writes": tuple(_SLOTS),
    "reads": ("writes", "atomically updates"),
    "atomically updates": ("writes", "reads"),
    "atomically reads": ("writes",),
}


@dataclass(frozen=True)
class Race:
    """`position` is where the element lies among those of the access that found the race."""

    position: int
    agents: tuple[str, str]
    earlier_agent: int
    earlier_kind: Kind
    earlier_statement: int


class RaceDetector(Generic[_Order]):
    def __init__(self, order: _Order) -> None:
        self.order, self._first = order, 1
        self._history: WeakKeyDictionary[Span, tuple[Array, set[Kind]]] = WeakKeyDictionary()

    def new_round(self, order: _Order) -> None:
        """All that came before is ordered before all that follows."""
        self._first, self.order = self._first + self.order.count, order

    def access(
        self, cells: Cells, array: Array, key: Key, kind: Kind, agents: Array, statement: int, changes: Array
    ) -> Race | None:
        """Record an access. `changes` says which of a write's elements get a new value: the rest cannot race."""
        if not key and np.ndim(agents):  # Several agents, and a tensor of no axes.
            array, key = array[None], (np.zeros_like(agents),)
        if cells.span not in self._history:
            self._history[cells.span] = np.zeros((2 * len(_SLOTS), cells.span.count), np.int64), set()
        table, kinds_seen = self._history[cells.span]
        parts, earlier_kinds = cells.parts(table, array), [k for k in _CONFLICTS[kind] if k in kinds_seen]
        kinds_seen.add(kind)
        for history in parts:
            for other_kind in earlier_kinds:
                first, second = (history[_SLOTS[other_kind] + slot, ...][key] for slot in (0, 1))
                suspects = [(first, changes), (second, changes)]
                if other_kind == "writes" and kind.endswith("reads"):
                    # What several agents wrote alike is the same whichever of them a reader comes after.
                    suspects = [(first, self._agents(second) < 0)]
                for marks, matters in suspects:
                    if (clash := self._is_concurrent(marks, agents) & matters).any():
                        at = int(np.argmax(clash))
                        mine, mark = (int(np.broadcast_to(x, clash.shape).flat[at]) for x in (agents, marks))
                        names = self.order.describe(mine), self.order.describe(self._agents(mark))
                        return Race(at, names, self._agents(mark), other_kind, mark & (1 << _STATEMENT_BITS) - 1)
        for history in parts:
            self._record(history, key, kind, agents, statement, changes)
        return None

    def _agents(self, marks: Array) -> Array:
        """Negative for those of earlier rounds."""
        return (marks >> _STATEMENT_BITS) - self._first

    def _is_concurrent(self, marks: Array, agents: Array) -> Array:
        others = self._agents(marks)
        return self.order.unordered(others, agents, (others >= 0) & (others != agents))

    def _record(self, history: Array, key: Key, kind: Kind, agents: Array, statement: int, changes: Array) -> None:
        """An access takes the first slot from one that happens before it, and otherwise the second."""
        first, second = (history[_SLOTS[kind] + slot, ...] for slot in (0, 1))
        mark, old = (self._first + agents) << _STATEMENT_BITS | statement, first[key]
        if kind == "writes":  # One that changes nothing leaves the value to the agent that wrote it.
            keeps = (self._agents(old) >= 0) & np.logical_not(changes)
            _assign(second, key, (self._agents(second[key]) >= 0) & changes, 0)
        else:
            keeps = self._is_concurrent(old, agents)
        first[key] = np.where(keeps, old, mark)
        _assign(second, key, self._agents(first[key]) != agents, mark)


def _assign(table: Array, key: Key, where: Array, entry: Array) -> None:
    if not where.any():
        return
    if key and isinstance(key[0], np.ndarray):
        table[tuple(index[where] for index in key)] = np.broadcast_to(entry, where.shape)[where]
    else:
        table[key] = np.where(where, entry, table[key])
