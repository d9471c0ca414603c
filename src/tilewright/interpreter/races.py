"""Finds races: two agents (blocks, threads or iterations) that touch one element with nothing to order them.

Each element remembers who last wrote it, and up to two agents that read it and that updated it atomically. An agent's
number only ever grows, so starting a new round forgets everything without clearing anything.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal
from weakref import WeakKeyDictionary

import numpy as np

from tilewright.interpreter.memory import Key, Memory
from tilewright.ir.operators import Array

Kind = Literal["reads", "writes", "atomically updates"]

_STATEMENT_BITS = 20
_SLOTS: dict[Kind, tuple[int, ...]] = {"writes": (0,), "reads": (1, 2), "atomically updates": (3, 4)}


@dataclass(frozen=True)
class Race:
    """`position` is where the element lies among those of the access that found the race."""

    position: int
    agents: tuple[str, str]
    earlier_kind: Kind
    earlier_statement: int


class RaceDetector:
    def __init__(self) -> None:
        self.describe: Callable[[int], str] = str
        self._everyone = self._next = 1
        self._history: WeakKeyDictionary[Memory, Array] = WeakKeyDictionary()

    def new_round(self, agents: int) -> None:
        """All that came before is ordered before all that follows."""
        self._everyone, self._next = self._next, self._next + 1 + agents

    def access(
        self,
        memory: Memory,
        shape: tuple[int, ...],
        key: Key,
        kind: Kind,
        agents: Array,
        statement: int,
        changes: Array,
    ) -> Race | None:
        """Record an access. `changes` says which of a write's elements get a new value: the rest cannot race."""
        if memory not in self._history:
            self._history[memory] = np.zeros((5, memory.array.size), np.int64)
        history = self._history[memory].reshape(5, *shape)
        me = self._everyone + 1 + agents
        for other_kind, slots in _SLOTS.items():
            for slot in slots if other_kind != kind or kind == "writes" else ():
                marks = history[slot, ...][key]
                other = marks >> _STATEMENT_BITS
                # What several agents wrote alike is the same whichever of them a reader comes after.
                clash = (other >= self._everyone + (kind == "reads")) & (other != me) & changes
                if clash.any():
                    at = int(np.argmax(clash))
                    earlier, mine = (
                        int(np.broadcast_to(x, clash.shape).flat[at]) - self._everyone - 1 for x in (other, me)
                    )
                    names = (self.describe(mine), self.describe(earlier) if earlier >= 0 else "several others")
                    return Race(at, names, other_kind, int(marks.flat[at]) & (1 << _STATEMENT_BITS) - 1)
        self._record(history, key, kind, me, statement)
        return None

    def _record(self, history: Array, key: Key, kind: Kind, me: Array, statement: int) -> None:
        first, *spare = (history[slot, ...] for slot in _SLOTS[kind])
        mark, old = me << _STATEMENT_BITS | statement, first[key]
        first[key] = np.where(old >> _STATEMENT_BITS >= self._everyone, old, mark)
        is_second = first[key] >> _STATEMENT_BITS != me
        if is_second.any():
            table, entry = (spare[0], mark) if spare else (first, self._everyone << _STATEMENT_BITS | statement)
            if key and isinstance(key[0], np.ndarray):
                table[tuple(index[is_second] for index in key)] = np.broadcast_to(entry, is_second.shape)[is_second]
            else:
                table[key] = np.where(is_second, entry, table[key])
