"""A ring of slots, through which producer warps hand tiles to consumer warps.

    producer                                    consumers
    wait(empty[slot], 1 - parity)               wait(full[slot], parity)
    tma_copy(x[k], a[slot], full[slot])         gemm(a[slot], b, acc)
                                                arrive(empty[slot])

Each side counts the slots for itself, and goes on counting from one run of a loop to the next.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.analysis.outline import excerpt, steps, without
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.concurrency import MBarrierArrive, MBarrierInit, MBarrierWait
from tilewright.ir.dtypes import INDEX, UINT64
from tilewright.ir.effects import buffers_touched, buffers_written
from tilewright.ir.expressions import Buffer, Expr, Load, Var
from tilewright.ir.traversal import renewed, walk
from tilewright.passes.software_pipeline import in_stage, with_stages
from tilewright.targets.nvidia.tma import TmaCopy, TmaIssue, armed


class Slot(NamedTuple):
    number: Expr
    parity: Expr
    """Of the times that the ring has gone round."""


class Cursor:
    """One side's place in a ring: the slot that it took last."""

    def __init__(self, stages: int) -> None:
        self._last = stages - 1
        self._cells = Buffer("slot", (), INDEX, "var"), Buffer("parity", (), INDEX, "var")

    def declarations(self) -> list[s.Stmt]:
        return [*map(s.Alloc, self._cells), *self._moved_to(Slot(build.index(self._last), build.ONE))]

    def read(self) -> tuple[list[s.Stmt], Slot]:
        return self._bound(Slot(*(Load(cell, ()) for cell in self._cells)))

    def advance(self) -> tuple[list[s.Stmt], Slot, Slot]:
        """Statements that take the next slot; the one before; and that one."""
        reading, old = self.read()
        wraps = build.equal(old.number, self._last)
        number = build.select(wraps, build.ZERO, build.add(old.number, 1))
        stepping, new = self._bound(Slot(number, build.select(wraps, build.sub(1, old.parity), old.parity)))
        return [*reading, *stepping, *self._moved_to(new)], old, new

    def _bound(self, slot: Slot) -> tuple[list[s.Stmt], Slot]:
        names = Var("slot", limits=(0, self._last)), Var("parity", limits=(0, 1))
        return [*map(s.Let, names, slot)], Slot(*names)

    def _moved_to(self, slot: Slot) -> list[s.Stmt]:
        return [s.Store(cell, (), value) for cell, value in zip(self._cells, slot, strict=True)]


@dataclass(frozen=True, eq=False)
class Channel:
    """Tiles that are handed over together, with a `full` and an `empty` mbarrier for each slot."""

    tiles: frozenset[Buffer]
    copies: s.Block
    full: Buffer
    empty: Buffer

    def is_used_by(self, stmt: s.Stmt) -> bool:
        return not self.tiles.isdisjoint(buffers_touched([stmt]))

    def acquire(self, slot: Slot) -> s.Stmt:
        return MBarrierWait(s.Region(self.full, (slot.number,)), slot.parity)

    def release(self, slot: Slot) -> s.Stmt:
        return MBarrierArrive(s.Region(self.empty, (slot.number,)))


class Ring:
    """Tiles that the `consumer` first needs at different times have different channels, as keys and values do."""

    def __init__(self, producer: s.Block, consumer: s.Block, tiles: Sequence[Buffer], stages: int) -> None:
        self.stages, self.head, self.tail = stages, Cursor(stages), Cursor(stages)
        self._staged = {tile: with_stages(tile, stages) for tile in tiles}
        self.channels = [
            Channel(
                frozenset([*group, *(self._staged[tile] for tile in group)]),
                excerpt(producer, (x.stmt for x in steps(producer) if buffers_written([x.stmt]) & set(group))),
                *(Buffer(name, (build.index(stages),), UINT64, "mbarrier") for name in ("full", "empty")),
            )
            for group in _by_first_use(tiles, producer, consumer)
        ]

    def declarations(self, copiers: int, consumers: int) -> Iterator[s.Stmt]:
        """Each of the `copiers` threads arrives for its own copies, and one more arrival is for TMA's."""
        yield from map(s.Alloc, self._staged.values())
        for channel in self.channels:
            has_tma = any(isinstance(stmt, TmaCopy) for stmt in walk(channel.copies))
            for mbarriers, count in ((channel.full, copiers + has_tma), (channel.empty, consumers)):
                yield s.Alloc(mbarriers)
                yield from (MBarrierInit(s.Region(mbarriers, (build.index(n),)), count) for n in range(self.stages))

    def in_slot(self, block: Iterable[s.Stmt], slot: Slot) -> s.Block:
        return in_stage(s.Block(block), self._staged, slot.number)

    def fill(self, *, has_copiers: bool) -> Iterator[s.Stmt]:
        """Copiers arrive even where they copy nothing, or else a slow one could miss a whole phase of `empty`."""
        stepping, _, slot = self.head.advance()
        yield from stepping
        for channel in self.channels:
            copies, full = self.in_slot(channel.copies, slot), s.Region(channel.full, (slot.number,))
            loads = {stmt for stmt in walk(copies) if isinstance(stmt, TmaCopy)}
            yield MBarrierWait(s.Region(channel.empty, (slot.number,)), build.sub(1, slot.parity))
            if loads:
                yield TmaIssue(renewed(armed(excerpt(copies, loads), full)))
            if has_own := bool(buffers_written(by_threads := without(copies, loads)) & channel.tiles):
                yield s.Async(renewed(by_threads))
            if has_copiers:
                yield MBarrierArrive(full, after_copies=has_own)


def _by_first_use(tiles: Sequence[Buffer], producer: s.Block, consumer: s.Block) -> list[list[Buffer]]:
    touched = [buffers_touched([stmt]) for stmt in consumer]
    firsts = {tile: next((n for n, buffers in enumerate(touched) if tile in buffers), 0) for tile in tiles}
    groups = [[tile for tile in tiles if firsts[tile] == first] for first in sorted(set(firsts.values()))]
    fills = (buffers_written([step.stmt]) for step in steps(producer))
    is_apart = all(len({firsts[tile] for tile in filled if tile in firsts}) <= 1 for filled in fills)
    return groups if is_apart else [list(tiles)]


def acquiring(block: Iterable[s.Stmt], channels: Iterable[Channel], slot: Slot) -> list[s.Stmt]:
    """With a wait for each channel before its first use."""
    result = list(block)
    for channel in channels:
        result.insert(next((n for n, stmt in enumerate(result) if channel.is_used_by(stmt)), 0), channel.acquire(slot))
    return result


def releasing(block: Iterable[s.Stmt], channels: Iterable[Channel], slot: Slot) -> list[s.Stmt]:
    """With each channel's release after its last use."""
    result = list(block)
    for channel in channels:
        uses = (n + 1 for n, stmt in enumerate(result) if channel.is_used_by(stmt))
        result.insert(max(uses, default=len(result)), channel.release(slot))
    return result
