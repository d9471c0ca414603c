"""Lays each tile out like the tensors that it mirrors, and runs loops along the axis that is really contiguous.

    copy(x[0 :+ 1024, c :+ 4], tile)     →     copy(x[0 :+ 1024, c :+ 4].axes(1, 0), tile)     x is column-major,
    reduce_add(tile.axes(1, 0), sums)          reduce_add(tile, sums)                          and tile is now 4×1024

Axes that a copy, a reduction or a loop variable walks together form a family. Each access to a tensor votes for the
family of its contiguous axis, and each tile and loop puts its most voted axis last. A GEMM's accumulator stays as it
is and votes for its own last axis; the GEMM takes its other operands either way. Always legal.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace

from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.affine import Affine
from tilewright.ir.effects import regions_touched
from tilewright.ir.expressions import Buffer
from tilewright.ir.report import Report
from tilewright.ir.traversal import allocated, relocator, rewrite_launches, rewrite_statements, walk


def orient_tiles(function: s.Function, report: Report) -> s.Function:
    return rewrite_launches(function, lambda launch: _Orientation(launch, report).launch)


def _inner_axis(buffer: Buffer) -> int | None:
    """The contiguous axis of a tensor, or of a tile in its declared order. One of a single element does not count."""
    steps = enumerate(zip(build.tensor_strides(buffer), buffer.shape, strict=True))
    return next((axis for axis, (step, size) in steps if step is build.ONE and size is not build.ONE), None)


class _Families:
    """A member is a loop variable, or an axis of a tile or of a tile operation."""

    def __init__(self, body: s.Block, fixed: set[Buffer]) -> None:
        self._parents: dict[Hashable, Hashable] = {}
        self._fixed = fixed
        self._voters: list[Hashable] = []
        for stmt in walk(body):
            if isinstance(stmt, s.Copy | s.Reduce | s.Scan):
                for region in (stmt.source, stmt.target):
                    for position, axis in enumerate(region.axes):
                        self._link((stmt, position), region.buffer, axis)
            elif isinstance(stmt, s.Parallel):
                self._link_loop(stmt)
        self._votes = Counter(map(self._head, self._voters))

    def _link_loop(self, loop: s.Parallel) -> None:
        for element in (region for stmt in walk(loop.body) for region in regions_touched(stmt)):
            for axis, index in enumerate(element.origin):
                for var in loop.vars:
                    if Affine.of(index).terms.get(var) == 1:
                        self._link(var, element.buffer, axis)

    def _link(self, member: Hashable, buffer: Buffer, axis: int) -> None:
        if len(buffer.shape) < 2:  # It is contiguous along whatever walks it, and has no other layout.
            return
        if buffer.space != "global" and buffer not in self._fixed:
            self._parents[self._head(member)] = self._head((buffer, axis))
        elif axis == _inner_axis(buffer):
            self._voters.append(member)

    def _head(self, member: Hashable) -> Hashable:
        while (parent := self._parents.get(member, member)) != member:
            self._parents[member] = self._parents.get(parent, parent)
            member = parent
        return member

    def order(self, members: Sequence[Hashable]) -> list[int]:
        """The members' positions, with the most voted one last. A tie changes nothing."""
        best = max(reversed(range(len(members))), key=lambda n: self._votes[self._head(members[n])], default=None)
        return sorted(range(len(members)), key=lambda position: position == best)


class _Orientation:
    def __init__(self, launch: s.Launch, report: Report) -> None:
        tiles = allocated(launch.body)
        fixed = {stmt.c.buffer for stmt in walk(launch.body) if isinstance(stmt, s.Gemm)}
        fixed |= {
            region.buffer for stmt in walk(launch.body) for region in regions_touched(stmt) if region.buffer.strides
        }
        fixed |= {tile for tile in tiles if tile.strides or tile.is_packed or tile.space not in ("shared", "fragment")}
        self.families, self.report = _Families(launch.body, fixed), report
        self.transposed: dict[Buffer, tuple[Buffer, list[int]]] = {}
        for tile in (tile for tile in tiles if tile not in fixed):
            order = self.families.order([(tile, axis) for axis in range(len(tile.shape))])
            if order != sorted(order):
                self.transposed[tile] = replace(tile, shape=tuple(tile.shape[axis] for axis in order)), order
        self.relocate = relocator(self._region)
        self.launch = replace(launch, body=rewrite_statements(launch.body, lambda stmt: [self._statement(stmt)]))

    def _region(self, region: s.Region) -> s.Region:
        if region.buffer not in self.transposed:
            return region
        tile, order = self.transposed[region.buffer]
        origin = tuple(region.origin[axis] for axis in order)
        return replace(region, buffer=tile, origin=origin, axes=tuple(map(order.index, region.axes)))

    def _statement(self, stmt: s.Stmt) -> s.Stmt:
        stmt = self.relocate(stmt) if self.transposed else stmt
        match stmt:
            case s.Alloc() if stmt.buffer in self.transposed:
                tile, order = self.transposed[stmt.buffer]
                self.report.note(
                    stmt, "layout", f"{tile.name} is contiguous along axis {order[-1]}, as its tensors are"
                )
                return replace(stmt, buffer=tile)
            case s.Parallel():
                order = self.families.order(stmt.vars)
                variables, extents = zip(*(stmt.counters[n] for n in order), strict=True)
                return replace(stmt, vars=variables, extents=extents)
            case s.Fill():
                return replace(stmt, target=stmt.target.permuted(_as_stored(stmt.target)))
            case s.Copy():
                order = _as_stored(
                    stmt.source if stmt.source.buffer.is_tile > stmt.target.buffer.is_tile else stmt.target
                )
                return replace(stmt, source=stmt.source.permuted(order), target=stmt.target.permuted(order))
        return stmt


def _as_stored(region: s.Region) -> list[int]:
    inner = _inner_axis(region.buffer)
    return sorted(range(len(region.axes)), key=lambda n: (region.axes[n] == inner, region.axes[n]))
