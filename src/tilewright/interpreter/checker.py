"""Watches the interpreter's accesses, and raises a `KernelError` for a race or a use of uninitialised memory.

Reading an uninitialised element, or past a tile's edge, is not yet a fault: kernels often carry a margin along and then
drop it. Such a value is tainted instead, with a number that names the read, and so is whatever is computed from it.
The fault is a tainted value that reaches an argument or output, a condition or an index.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container
from weakref import WeakKeyDictionary

import numpy as np

from tilewright.errors import KernelError
from tilewright.interpreter.memory import Elements, Memory, Place
from tilewright.interpreter.races import Kind, RaceDetector
from tilewright.ir.expressions import Buffer
from tilewright.ir.operators import Array
from tilewright.ir.statements import Stmt

Taint = Array | None
"""Zero where a value is sound, or None where all of it is."""

_NEVER_WRITTEN = -1


def merged(*taints: Taint) -> Taint:
    present = [taint for taint in taints if taint is not None]
    return np.maximum.reduce(np.broadcast_arrays(*present)) if present else None


class Checker:
    def __init__(self, scratch: Container[Buffer]) -> None:
        self._scratch = scratch
        self.statement = Stmt()
        self.block: tuple[int, ...] | None = None
        self.block_number = 0
        self.blocks, self.tensor_lanes, self.tile_lanes = RaceDetector(), RaceDetector(), RaceDetector()
        self.written_by_blocks: set[Buffer] = set()
        self.written_by_lanes: set[Buffer] = set()
        self.has_synchronized = False
        """Whether this block has read a tensor atomically, and so may have waited for the blocks before it."""
        self.lanes: Array = None
        self._numbers: dict[Stmt, int] = {}
        self._taints: WeakKeyDictionary[Memory, Array] = WeakKeyDictionary()
        self._bad_reads: dict[tuple[Stmt, str, tuple[int, ...]], int] = {}
        """A number for each statement, problem (a format, with a place for an index) and shape of that index."""

    def fault(self, problem: str, remedy: str = "", stmt: Stmt | None = None) -> KernelError:
        place = "" if self.block is None else f", in block {self.block}"
        return KernelError(problem + place, remedy, (stmt or self.statement).location)

    def start_lanes(self, count: int, describe: Callable[[int], str], written: set[Buffer]) -> None:
        self.lanes, self.written_by_lanes = np.arange(count), written
        self.tensor_lanes.describe = self.tile_lanes.describe = describe
        self.barrier()

    def barrier(self, *, tiles_only: bool = False) -> None:
        for detector in (self.tile_lanes, self.tensor_lanes)[: 1 if tiles_only else 2]:
            detector.new_round(0 if self.lanes is None else len(self.lanes))

    # Races

    def watches_lanes(self, buffer: Buffer) -> bool:
        return self.lanes is not None and buffer.memory in self.written_by_lanes and not buffer.is_private

    def access(
        self, kind: Kind, buffer: Buffer, memory: Memory, shape: tuple[int, ...], place: Place, changes: Array = True
    ) -> None:
        if not memory.is_checked:
            return
        watchers = []
        if buffer.memory in self.written_by_blocks and not self.has_synchronized:
            watchers.append((self.blocks, np.int64(self.block_number)))
        if isinstance(place, Elements) and place.wanted.ndim and self.watches_lanes(buffer):
            watchers.append((self.tile_lanes if buffer.is_tile else self.tensor_lanes, place.pick(self.lanes)))
        number = self._numbers.setdefault(self.statement, len(self._numbers))
        for detector, agents in watchers:
            if race := detector.access(memory, shape, place.key, kind, agents, number, changes):
                raise self.fault(
                    f"race on {_element(buffer, shape, place, race.position)}: {race.agents[0]} {kind} it here, "
                    f"and {race.agents[1]} {race.earlier_kind} it",
                    f"The other access:\n{list(self._numbers)[race.earlier_statement].location}\n"
                    "Nothing orders them. Use an atomic or a reduction, or put a barrier or a new launch between them.",
                )

    def check_one_value(self, buffer: Buffer, shape: tuple[int, ...], place: Elements, lost: Array) -> None:
        """`lost` marks the lanes whose value another lane of the same store has overwritten."""
        if self.lanes is not None and lost.any():
            at = int(np.argmax(lost))
            rivals = np.all([index == index[at] for index in place.key], axis=0)
            first, second = (
                self.tile_lanes.describe(int(lane)) for lane in place.pick(self.lanes)[[at, np.flatnonzero(rivals)[-1]]]
            )
            raise self.fault(
                f"race on {_element(buffer, shape, place, at)}: {first} and {second} write different values to it",
                "Use an atomic or a reduction, or let only one of them write.",
            )

    # Uninitialised memory

    def allocated(self, memory: Memory) -> None:
        if memory.is_checked:
            self._taints[memory] = np.full(memory.array.size, _NEVER_WRITTEN, np.int64)

    def taint_of(self, buffer: Buffer, memory: Memory, shape: tuple[int, ...], place: Place) -> Taint:
        if memory not in self._taints or not (found := self._taints[memory].reshape(shape)[place.key]).any():
            return None
        problem = f"{buffer.name}[{{}}] is uninitialised where it is read"
        own_shape = shape[len(shape) - len(buffer.shape) :]  # A local array's first axis is the thread.
        coordinates = (np.broadcast_to(axis, shape)[place.key] for axis in np.indices(shape, sparse=True))
        positions = np.ravel_multi_index(tuple(coordinates), shape) % math.prod(own_shape) if shape else 0
        found = np.where(found == _NEVER_WRITTEN, self.tainted(True, problem, own_shape) | positions, found)
        return place.spread(found, np.int64(0))

    def tainted(self, lanes: Array, problem: str, shape: tuple[int, ...] = ()) -> Array:
        return np.where(
            lanes, self._bad_reads.setdefault((self.statement, problem, shape), len(self._bad_reads) + 1) << 32, 0
        )

    def stored(self, buffer: Buffer, memory: Memory, shape: tuple[int, ...], place: Place, taint: Taint) -> None:
        if taint is not None and not buffer.is_tile and buffer.memory not in self._scratch:
            self.require_sound(place.pick(taint), True, f"is stored in {buffer.name}")
        if memory in self._taints:
            self._taints[memory].reshape(shape)[place.key] = 0 if taint is None else place.pick(taint)

    def require_sound(self, taint: Taint, lanes: Array, use: str) -> None:
        if taint is not None and (bad := np.where(lanes, taint, 0)).any():
            read, position = divmod(int(bad[bad != 0].flat[0]), 1 << 32)
            stmt, problem, shape = list(self._bad_reads)[read - 1]
            index = ", ".join(map(str, np.unravel_index(position, shape))) if shape else ""
            remedy = "\nWrite it first, or start it with T.clear." if shape else ""
            raise self.fault(problem.format(index), f"What comes of it {use}:\n{self.statement.location}{remedy}", stmt)


def _element(buffer: Buffer, shape: tuple[int, ...], place: Place, position: int) -> str:
    if isinstance(place, Elements):
        index = [axis[position] for axis in place.key]
    else:
        spans = place.key[: len(shape)]
        offsets = np.unravel_index(position, [span.stop - span.start for span in spans])
        index = [span.start + offset for span, offset in zip(spans, offsets, strict=True)]
    return f"{buffer.name}[{', '.join(map(str, index))}]"
