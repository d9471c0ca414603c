"""Skips a copy whose source can be read where it is.

    copy(x[r :+ 128, k :+ 32], tile)
    gemm(tile, b, acc)                     →      gemm(x[r :+ 128, k :+ 32], b, acc)

Legal until either side of the copy is overwritten, for reads that provably stay inside what was copied. A GEMM
always takes the source, since its target lays operands out afresh. Anything else does so only if it is the tile's one
reader and is not in a serial loop: otherwise the tile is a useful cache. The copy is left for dead-code removal.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, replace

from tilewright.analysis.dependences import Dependences, synchronizes
from tilewright.analysis.facts import Facts, map_blocks_with_facts
from tilewright.ir import build
from tilewright.ir.affine import Affine
from tilewright.ir.dtypes import FLOAT8_E5M2, DType
from tilewright.ir.effects import buffers_read, buffers_written, regions_read
from tilewright.ir.expressions import Buffer, Expr, Load
from tilewright.ir.report import Report
from tilewright.ir.statements import Block, Copy, For, Function, Gemm, Reduce, Region, Stmt, While
from tilewright.ir.traversal import map_parts, walk

_MAX_CHECKS = 8  # A copy is given up after so many writes near it, so that a long block takes linear time.


def read_in_place(
    function: Function, report: Report, *, between_tiles: bool = False, unwanted: Container[Buffer] | None = None
) -> Function:
    """With `between_tiles`, only copies between tiles of one kind and type, such as transpositions, are skipped.

    With `unwanted`, only those into these tiles are, and by every reader.
    """
    dependences = Dependences.of(function)
    readers = Counter(buffer for stmt in walk(function.body) for buffer in {r.buffer for r in regions_read(stmt)})

    def is_skipped(copy: Copy) -> bool:
        if unwanted is not None:
            return copy.target.buffer in unwanted
        return not between_tiles or _is_between_tiles(copy, function)

    def forward_copies(block: Block, facts: Facts) -> Iterator[Stmt]:
        valid = _ValidCopies(dependences, facts)
        read = [buffers_read([stmt]) for stmt in block]
        last_read = {tile: position for position, tiles in enumerate(read) for tile in tiles}
        for position, stmt in enumerate(block):
            valid.forget_overwritten(stmt)
            if any(valid.into(tile) for tile in read[position]):
                stmt = valid.forwarded(stmt, facts)
            valid.forget(copy for tile in read[position] if last_read[tile] == position for copy in valid.into(tile))
            if isinstance(stmt, Copy) and is_skipped(stmt):
                tile = stmt.target.buffer
                if last_read.get(tile, 0) > position and _can_forward(stmt, dependences, facts):
                    valid.add(_Forwarder(stmt, report, position, readers[tile] == 1, is_unwanted=unwanted is not None))
            yield map_blocks_with_facts(stmt, facts, forward_copies)

    return replace(function, body=Block(forward_copies(function.body, Facts())))


def _is_between_tiles(copy: Copy, function: Function) -> bool:
    """The barriers that a kernel places itself would not order a later read of the source."""
    source, target = copy.source.buffer, copy.target.buffer
    is_ordered = source.space != "shared" or not function.manual_barriers
    return is_ordered and (source.space, source.dtype) == (target.space, target.dtype)


def _can_forward(copy: Copy, dependences: Dependences, facts: Facts) -> bool:
    tile = copy.target.buffer
    return (
        tile.is_tile
        and not tile.strides
        and not dependences.may_alias(copy.source.buffer, tile)
        and _contains(Region.whole(tile), copy.target, facts)
    )


def _contains(outer: Region, inner: Region, facts: Facts) -> bool:
    return all(
        facts.proves_at_most(start, inner_start)
        and facts.proves_at_most(build.add(inner_start, inner_extent), build.add(start, extent))
        for start, extent, inner_start, inner_extent in zip(
            outer.origin, outer.extents, inner.origin, inner.extents, strict=True
        )
    )


class _ValidCopies:
    """The copies of a block whose two sides still agree, by the memory that they touch."""

    def __init__(self, dependences: Dependences, facts: Facts) -> None:
        self._dependences, self._facts = dependences, facts
        self._into: defaultdict[Buffer, set[_Forwarder]] = defaultdict(set)
        self._touching: defaultdict[Buffer | None, set[_Forwarder]] = defaultdict(set)

    def _entries(self, forwarder: _Forwarder) -> list[set[_Forwarder]]:
        classes = (self._dependences.alias_class(side.buffer) for side in forwarder.sides)
        return [self._into[forwarder.copy.target.buffer], *(self._touching[key] for key in classes)]

    def add(self, forwarder: _Forwarder) -> None:
        for entry in self._entries(forwarder):
            entry.add(forwarder)

    def forget(self, forwarders: Iterable[_Forwarder]) -> None:
        for forwarder in list(forwarders):
            for entry in self._entries(forwarder):
                entry.discard(forwarder)

    def into(self, tile: Buffer) -> set[_Forwarder]:
        return self._into[tile]

    def forget_overwritten(self, stmt: Stmt) -> None:
        if not self._touching:
            return
        keys = self._touching if synchronizes([stmt]) else map(self._dependences.alias_class, buffers_written([stmt]))
        for suspect in {forwarder for key in keys for forwarder in self._touching.get(key, ())}:
            suspect.checks += 1
            overwritten = (self._dependences.overwrites([stmt], side, self._facts) for side in suspect.sides)
            if suspect.checks > _MAX_CHECKS or any(overwritten):
                self.forget([suspect])

    def forwarded(self, stmt: Stmt, facts: Facts, in_loop: bool = False) -> Stmt:
        in_loop |= isinstance(stmt, For | While)
        forwarders = {forwarder for region in regions_read(stmt) for forwarder in self.into(region.buffer)}
        for forwarder in sorted(forwarders, key=lambda forwarder: forwarder.position):
            stmt = forwarder.statement(stmt, facts, in_loop)
        return map_blocks_with_facts(
            stmt, facts, lambda block, known: (self.forwarded(s, known, in_loop) for s in block)
        )


@dataclass(eq=False)
class _Forwarder:
    copy: Copy
    report: Report
    position: int
    is_sole_reader: bool
    is_unwanted: bool
    checks: int = 0

    @property
    def sides(self) -> tuple[Region, Region]:
        return self.copy.source, self.copy.target

    def statement(self, stmt: Stmt, facts: Facts, in_loop: bool) -> Stmt:
        """Nested blocks stay."""
        if isinstance(stmt, Gemm):
            if self._changes_nothing_for(stmt.dtype):
                return replace(stmt, a=self._region(stmt.a, facts), b=self._region(stmt.b, facts))
            return stmt
        if (in_loop or not self.is_sole_reader) and not self.is_unwanted:
            return stmt
        if isinstance(stmt, Copy | Reduce) and self._changes_nothing_for(stmt.target.buffer.dtype):
            return replace(stmt, source=self._region(stmt.source, facts))
        return map_parts(stmt, build.rewriter(lambda expr: self._load(expr, facts)))

    def _changes_nothing_for(self, wanted: DType) -> bool:
        """Whether the source converts to a type directly as it does by way of the tile."""
        source, tile = (side.buffer.dtype for side in self.sides)
        # The way back to its own type would saturate an 8-bit infinity.
        is_exact = source.is_float and tile.holds(source) and not (source is wanted is FLOAT8_E5M2)
        return tile in (source, wanted) or is_exact

    def _load(self, expr: Expr, facts: Facts) -> Expr:
        if not isinstance(expr, Load) or any(index.loads for index in expr.indices):
            return expr
        return build.cast(self._region(Region.of(expr), facts).load(), expr.dtype)

    def _region(self, read: Region, facts: Facts) -> Region:
        """The part of the copy's source that a read of its target comes from."""
        source, target = self.copy.source, self.copy.target
        if read.buffer is not target.buffer or not _contains(target, read, facts):
            return read
        source_axes = dict(zip(target.axes, source.axes, strict=True))
        # An axis that the copy does not span has extent 1, so any spare axis of the source can stand for it.
        spare = [axis for axis in range(len(source.origin)) if axis not in source.axes]
        if sum(axis not in source_axes for axis in read.axes) > len(spare):
            return read
        axes = tuple(source_axes[axis] if axis in source_axes else spare.pop() for axis in read.axes)
        offsets = [(Affine.of(read.origin[axis]) - Affine.of(target.origin[axis])).expr for axis in target.axes]
        self.report.note(self.copy, "forwarded", f"{source.buffer.name} is read directly, not via {read.buffer.name}")
        return Region(source.buffer, source.indices(offsets), axes, read.shape, source.cache)
