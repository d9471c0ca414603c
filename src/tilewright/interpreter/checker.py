"""Watches the interpreter's accesses, and raises a `KernelError` for a race or a use of uninitialised memory.

Reading an uninitialised element, or past a tile's edge, is not yet a fault: kernels often carry a margin along and then
drop it. Such a value is tainted instead, with a number that names the read, and so is whatever is computed from it.
The fault is a tainted value that reaches an argument or output, a condition or an index.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Container, Hashable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from tilewright.config import logger
from tilewright.errors import KernelError
from tilewright.interpreter.memory import Cells, Elements, Memory, Place
from tilewright.interpreter.orders import BlockOrder, Clock, LaneOrder
from tilewright.interpreter.races import Kind, Race, RaceDetector
from tilewright.interpreter.strands import Strand, StrandOrder, race_remedy
from tilewright.interpreter.tickets import AtomicUses
from tilewright.ir.expressions import Buffer, Expr
from tilewright.ir.operators import Array
from tilewright.ir.statements import Atomic, Stmt

Taint = Array | None
"""Zero where a value is sound, or None where all of it is."""

_NEVER_WRITTEN = -1
_UNORDERED = "Nothing orders them. Use an atomic or a reduction, or put a barrier or a new launch between them."
_TOO_WEAK = (
    'The atomics between them are too weak to order them. The one that signals needs `memory_order="release"`, and the '
    'one that sees it "acquire"; "acq_rel" is both.'
)


def merged(*taints: Taint) -> Taint:
    present = [taint for taint in taints if taint is not None]
    return np.maximum.reduce(np.broadcast_arrays(*present)) if present else None


class UninitialisedError(KernelError):
    """A race between roles may be its cause, and is reported in its place."""


class Checker:
    def __init__(self, scratch: Container[Buffer]) -> None:
        self._scratch = scratch
        self.statement = Stmt()
        self.block: tuple[int, ...] | None = None
        self.blocks = RaceDetector(BlockOrder(str))
        self.tensor_lanes, self.tile_lanes = _lane_detector(), _lane_detector()
        self.written_by_blocks: set[Buffer] = set()
        self.written_by_lanes: set[Buffer] = set()
        self.overlapping: list[set[Buffer]] = []
        """Groups of arguments that share memory."""
        self.lanes: Array = None
        self._lane_count = 0
        self.describe_lane: Callable[[int], str] = str
        self._clock = Clock(0, 0)
        self._uses = AtomicUses()
        self.signals: set[Buffer] = set()
        """The tensors that this launch reads atomically."""
        self._across_arguments = False
        self._warned: set[Stmt] = set()
        self.strand: Strand | None = None
        self._strands, self._written_by_strands = RaceDetector(StrandOrder()), set[Buffer]()
        self._numbers: dict[Stmt, int] = {}
        self._taints: WeakKeyDictionary[Memory, Array] = WeakKeyDictionary()
        self._bad_reads: dict[tuple[Stmt, str, tuple[int, ...]], int] = {}
        """A number for each statement, problem (a format, with a place for an index) and shape of that index."""

    def fault(self, problem: str, remedy: str = "", stmt: Stmt | None = None) -> KernelError:
        place = "" if self.block is None else f", in block {self.block}"
        return KernelError(problem + place, remedy, (stmt or self.statement).location)

    def start_launch(
        self, describe: Callable[[int], str], written: set[Buffer], uses: AtomicUses, *, across_arguments: bool
    ) -> None:
        """Blocks can race `across_arguments` that overlap, unless that makes them run in order."""
        self.written_by_blocks = self._with_overlapping(written) if across_arguments else written
        self._across_arguments = across_arguments
        self._uses, self.signals = uses, {atomic.buffer.memory for atomic in uses.reads}
        self.blocks.new_round(BlockOrder(describe))

    def start_block(self, number: int, position: tuple[int, ...]) -> None:
        self.block, self._clock = position, self.blocks.order.start(number)

    def start_strands(self, written: set[Buffer] | None) -> None:
        """For a block in which roles or asynchronous work may race on what is `written`; None if it has neither."""
        self.strand, self._written_by_strands = None, written or set()
        if written is not None:
            self._strands = RaceDetector(StrandOrder())
            self.strand = Strand(self._strands.order, "the block", {})

    def with_own_lanes(self) -> Checker:
        """A checker for a block or a role that runs at the same time."""
        other = copy.copy(self)
        other.tensor_lanes, other.tile_lanes = _lane_detector(), _lane_detector()
        return other

    def start_lanes(self, count: int, describe: Callable[[int], str], written: set[Buffer]) -> None:
        """The caller sets `lanes` to the numbers of those that it runs at once."""
        self._lane_count, self.describe_lane = count, describe
        self.written_by_lanes = self._with_overlapping(written)
        self.barrier()

    def _with_overlapping(self, buffers: set[Buffer]) -> set[Buffer]:
        return buffers.union(*(group for group in self.overlapping if group & buffers))

    def barrier(self, *, tiles_only: bool = False) -> None:
        for detector in (self.tile_lanes, self.tensor_lanes)[: 1 if tiles_only else 2]:
            detector.new_round(LaneOrder(self._lane_count, self.describe_lane))

    def partial_barrier(self, groups: list[Array]) -> None:
        """The lanes of each group meet each other."""
        for detector in (self.tile_lanes, self.tensor_lanes):
            detector.order.meet(groups)

    # Races

    def watches_lanes(self, buffer: Buffer) -> bool:
        return self.lanes is not None and buffer.memory in self.written_by_lanes and not buffer.is_private

    def access(
        self,
        kind: Kind,
        buffer: Buffer,
        memory: Memory,
        array: Array,
        place: Place,
        changes: Array = True,
        *,
        by_lanes: bool = True,
    ) -> None:
        watchers: list[tuple[RaceDetector[Any], Cells | None, Array]] = []
        if buffer.memory in self.written_by_blocks:
            cells = memory.shared_cells if self._across_arguments else memory.cells
            watchers.append((self.blocks, cells, np.int64(self._clock.epoch)))
            self.blocks.order.trusts_relaxed = buffer.memory in self.signals
        if by_lanes and isinstance(place, Elements) and place.wanted.ndim and self.watches_lanes(buffer):
            lanes = self.tile_lanes if buffer.is_tile else self.tensor_lanes
            watchers.append((lanes, memory.shared_cells, lanes.order.agents(place.pick(self.lanes))))
        number = self._numbers.setdefault(self.statement, len(self._numbers))
        if self.strand and not buffer.is_private:
            self.strand.await_gemm(buffer.memory, writes=kind in ("writes", "atomically updates"))
            if memory.cells and buffer.memory in self._written_by_strands and buffer.space != "fragment":
                order, agent = self._strands.order, self.strand.agent
                order.present, matters = self.strand.present, self.strand.is_starting or changes
                if race := self._strands.access(memory.cells, array, place.key, kind, np.int64(agent), number, matters):
                    remedy = race_remedy(
                        order.agents[agent],
                        order.agents[race.earlier_agent],
                        writes=kind == "writes",
                        wrote=race.earlier_kind == "writes",
                    )
                    raise self._race(race, kind, _element(buffer, array.shape, place, race.position), remedy)
        for detector, cells, agents in watchers:
            if not cells or not (race := detector.access(cells, array, place.key, kind, agents, number, changes)):
                continue
            self.blocks.order.trusts_relaxed = True
            unordered = detector.access(cells, array, place.key, kind, agents, number, changes)
            race = unordered or race
            element = _element(buffer, array.shape, place, race.position)
            error = self._race(race, kind, element, _UNORDERED if unordered else _TOO_WEAK)
            if unordered or self._uses.names_orders:
                raise error
            if self.statement not in self._warned:  # Many kernels rely on relaxed atomics, and GPUs mostly let them.
                self._warned.add(self.statement)
                logger.warning("%s", error)

    def _race(self, race: Race, kind: Kind, element: str, remedy: str) -> KernelError:
        return self.fault(
            f"race on {element}: {race.agents[0]} {kind} it here, and {race.agents[1]} {race.earlier_kind} it",
            f"The other access:\n{list(self._numbers)[race.earlier_statement].location}\n{remedy}",
        )

    def atomic(self, stmt: Atomic, memory: Memory, array: Array, place: Elements) -> None:
        """Lanes that read a tensor atomically may be waiting."""
        elements: dict[Hashable, Hashable] = {}
        if stmt.buffer.memory in self.signals & self.written_by_blocks and place.wanted.any():
            offsets = sum(
                (index * step for index, step in zip(place.key, array.strides, strict=True)), np.zeros(1, int)
            )
            olds = np.ravel(array[place.key]).tolist()
            elements = {(memory, offset): old for offset, old in zip(offsets.tolist(), olds, strict=True)}
        if stmt in self._uses.counts:
            self.blocks.order.draw(self._clock, stmt, elements)
        elif stmt in self._uses.reads:
            self.blocks.order.acquire(self._clock, stmt, elements)
        kind: Kind = "atomically updates" if stmt.writes else "atomically reads"
        by_lanes = bool(stmt.writes) and (stmt.buffer.is_tile or not stmt.var)
        self.access(kind, stmt.buffer, memory, array, place, by_lanes=by_lanes)
        if elements and stmt.writes:
            self.blocks.order.release(self._clock, stmt, elements)

    def branch(self, test: Expr, value: Array, lanes: Array) -> None:
        """`test` may be a branch's condition or a loop's extent."""
        for atomic in self._uses.tests.get(test, ()):
            self.blocks.order.branch(self._clock, atomic, (self.statement, test, (lanes & (value > 0)).tobytes()))

    def check_one_value(self, buffer: Buffer, shape: tuple[int, ...], place: Elements, lost: Array) -> None:
        """`lost` marks the lanes whose value another lane of the same store has overwritten."""
        if self.lanes is not None and lost.any():
            at = int(np.argmax(lost))
            rivals = np.all([index == index[at] for index in place.key], axis=0)
            first, second = (
                self.describe_lane(int(lane)) for lane in place.pick(self.lanes)[[at, np.flatnonzero(rivals)[-1]]]
            )
            raise self.fault(
                f"race on {_element(buffer, shape, place, at)}: {first} and {second} write different values to it",
                "Use an atomic or a reduction, or let only one of them write.",
            )

    # Uninitialised memory

    def allocated(self, memory: Memory) -> None:
        if memory.cells:
            self._taints[memory] = np.full(memory.cells.span.count, _NEVER_WRITTEN, np.int64)

    def _taint_tables(self, memory: Memory, array: Array) -> list[Array]:
        return memory.cells.parts(self._taints[memory], array) if memory.cells and memory in self._taints else []

    def taint_of(self, buffer: Buffer, memory: Memory, array: Array, place: Place) -> Taint:
        parts, shape = [table[place.key] for table in self._taint_tables(memory, array)], array.shape
        if not any(part.any() for part in parts):
            return None
        # A word is sound if any of its parts is, since the rest may be a margin that is masked off.
        found = np.where(np.all(parts, axis=0), np.maximum.reduce(parts), 0)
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

    def stored(self, buffer: Buffer, memory: Memory, array: Array, place: Place, taint: Taint) -> None:
        """One of a byte's two values may be a margin, so a packed buffer counts as sound once it is written."""
        if taint is not None and not buffer.is_tile and buffer.memory not in self._scratch:
            self.require_sound(place.pick(taint), True, f"is stored in {buffer.name}")
        for table in self._taint_tables(memory, array):
            table[place.key] = 0 if taint is None or buffer.is_packed else place.pick(taint)

    def require_sound(self, taint: Taint, lanes: Array, use: str) -> None:
        if taint is not None and (bad := np.where(lanes, taint, 0)).any():
            read, position = divmod(int(bad[bad != 0].flat[0]), 1 << 32)
            stmt, problem, shape = list(self._bad_reads)[read - 1]
            index = ", ".join(map(str, np.unravel_index(position, shape))) if shape else ""
            remedy = "\nWrite it first, or start it with T.clear." if shape else ""
            error = self.fault(
                problem.format(index), f"What comes of it {use}:\n{self.statement.location}{remedy}", stmt
            )
            raise UninitialisedError(error.problem, error.remedy, error.location)


def _lane_detector() -> RaceDetector[LaneOrder]:
    return RaceDetector(LaneOrder(0, str))


def _element(buffer: Buffer, shape: tuple[int, ...], place: Place, position: int) -> str:
    if isinstance(place, Elements):
        index = [axis[position] for axis in place.key]
    else:
        spans = place.key[: len(shape)]
        offsets = np.unravel_index(position, [span.stop - span.start for span in spans])
        index = [span.start + offset for span, offset in zip(spans, offsets, strict=True)]
    return f"{buffer.name}[{', '.join(map(str, index))}]"
