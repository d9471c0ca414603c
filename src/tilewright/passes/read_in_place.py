"""Skips a copy whose source can be read where it is.

    copy(x[r :+ 128, k :+ 32], tile)
    gemm(tile, b, acc)                     →      gemm(x[r :+ 128, k :+ 32], b, acc)

Legal until either side of the copy is overwritten, for reads that provably stay inside what was copied. A product
always takes the source, since its target lays operands out afresh. Anything else does so only if it is the tile's one
reader and is not in a serial loop: otherwise the tile is a useful cache. The copy is left for dead-code removal.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tilewright.ir import build
from tilewright.ir.affine import Affine
from tilewright.ir.dependences import Dependences
from tilewright.ir.effects import buffers_read, regions_read
from tilewright.ir.expressions import Expr, Load
from tilewright.ir.facts import Facts
from tilewright.ir.statements import Block, Copy, For, Function, Gemm, Reduce, Region, Stmt, While
from tilewright.ir.traversal import map_blocks, map_blocks_with_facts, map_parts, walk
from tilewright.passes.report import Report


def read_in_place(function: Function, report: Report, *, between_tiles: bool = False) -> Function:
    """With `between_tiles`, only copies between tiles of one kind and type, such as transpositions, are skipped."""
    dependences = Dependences.of(function)
    readers = Counter(buffer for stmt in walk(function.body) for buffer in {r.buffer for r in regions_read(stmt)})

    def forward_copies(block: Block, facts: Facts) -> Iterator[Stmt]:
        statements = list(block)
        read = [buffers_read([stmt]) for stmt in statements]
        for position, stmt in enumerate(statements):
            is_wanted = isinstance(stmt, Copy) and (not between_tiles or _is_between_tiles(stmt))
            if isinstance(stmt, Copy) and is_wanted and _can_forward(stmt, dependences, facts):
                tile = stmt.target.buffer
                forwarder = _Forwarder(stmt, report, is_sole_reader=readers[tile] == 1)
                last = max((n for n in range(position, len(read)) if tile in read[n]), default=position)
                for later in range(position + 1, last + 1):
                    if any(dependences.overwrites([statements[later]], r, facts) for r in (stmt.source, stmt.target)):
                        break
                    if tile in read[later]:
                        statements[later] = forwarder.statement(statements[later], facts)
            yield map_blocks_with_facts(stmt, facts, forward_copies)

    return replace(function, body=Block(forward_copies(function.body, Facts())))


def _is_between_tiles(copy: Copy) -> bool:
    source, target = copy.source.buffer, copy.target.buffer
    return (source.space, source.dtype) == (target.space, target.dtype)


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


@dataclass
class _Forwarder:
    copy: Copy
    report: Report
    is_sole_reader: bool

    def statement(self, stmt: Stmt, facts: Facts, in_loop: bool = False) -> Stmt:
        source, tile = self.copy.source.buffer.dtype, self.copy.target.buffer.dtype
        is_exact = source is tile or (source.is_float and tile.holds(source))
        if isinstance(stmt, Gemm):
            if is_exact or tile is stmt.dtype:
                return replace(stmt, a=self._region(stmt.a, facts), b=self._region(stmt.b, facts))
            return stmt
        in_loop |= isinstance(stmt, For | While)
        if self.is_sole_reader and not in_loop:
            if isinstance(stmt, Copy | Reduce) and is_exact:
                return replace(stmt, source=self._region(stmt.source, facts))
            stmt = map_parts(stmt, build.rewriter(lambda expr: self._load(expr, facts)))
        return map_blocks(stmt, lambda block: (self.statement(s, facts.inside(stmt, block), in_loop) for s in block))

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
