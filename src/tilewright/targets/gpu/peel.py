"""Peels rows that do not start on 16 bytes, so that all but their two ends move in wide, aligned accesses.

    for j in parallel(4096):              for p in parallel(4096):
        f[j] <- x[r, j]             →         f[p] <- x[r, (p - shift) mod 4096]         where shift = r * n % 8

The iterations are rotated until a thread's run starts where the memory is aligned. The first run is then the row's tail
and head, and `vectors.py` moves that one an element at a time. A tile that the loop fills or reads is stored rotated
too, so every loop over that axis of it rotates alike. Any order of a parallel loop's iterations is legal.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from tilewright.analysis.simplify import simplify
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.effects import regions_touched
from tilewright.ir.expressions import Buffer, Expr, Var
from tilewright.ir.traversal import blocks, bound_variables, relocator, rewrite_statements, substitute, walk
from tilewright.targets.gpu.alignment import VECTOR_BYTES
from tilewright.targets.gpu.context import Context
from tilewright.targets.gpu.nodes import Accumulate, when
from tilewright.targets.gpu.residence import carried_by

_SHORTEST_ROW_BYTES = 1024
"""In a shorter one, every warp has a part of the ends, and so runs the narrow accesses as well as the wide ones."""
_WIDE_ENOUGH_BYTES = 8


@dataclass(eq=False)
class _Axis:
    """Loop variables and axes of tiles that index each other. `var` stands for them all."""

    var: Var = field(default_factory=lambda: Var("position"))
    counters: list[Var] = field(default_factory=list)
    tiles: list[tuple[Buffer, int]] = field(default_factory=list)
    is_regular: bool = True
    """Nothing else indexes those axes of the tiles, and the variables index no tile in another way."""


@dataclass(frozen=True)
class _Place:
    """Where a parallel loop stands: the variables that it sees, and the serial loops around it."""

    loop: s.Parallel
    visible: frozenset[Var]
    around: tuple[s.For | s.While, ...]


@dataclass(frozen=True)
class _Sweep:
    """An access that `var` moves along a tensor's contiguous memory, from `start`."""

    var: Var
    tensor: Buffer
    start: tuple[Expr, ...]

    def is_narrow(self, context: Context) -> bool:
        count = max(1, _WIDE_ENOUGH_BYTES // self.tensor.dtype.bytes)
        return context.alignment.misalignment(self.tensor, self.start, count) is not build.ZERO


@dataclass(frozen=True)
class _Rotation:
    """By `shift`, over an extent that is `padded` to whole vectors."""

    shift: Expr
    padded: Expr
    tiles: tuple[tuple[Buffer, int], ...]


def peel_rows(body: s.Block, context: Context) -> s.Block:
    places = {var: place for place in _places(body, frozenset(), ()) for var in place.loop.vars}
    if not any(sweep.is_narrow(context) for var in places for sweep in _sweeps(places[var].loop, var, context)):
        return body
    planner, rotations = _Planner(body, places, context), dict[Var, _Rotation]()
    for axis in dict.fromkeys(planner.axes[var] for var in places):
        if not any(var in rotations for counter in axis.counters for var in places[counter].loop.vars):
            rotations |= planner.rotations(axis)

    def rule(stmt: s.Stmt) -> Iterator[s.Stmt]:
        var = next((var for var, _ in stmt.counters if var in rotations), None)
        yield _rotated(stmt, var, rotations[var]) if var and isinstance(stmt, s.Parallel) else stmt

    padded = {
        tile: replace(tile, shape=(*tile.shape[:n], rotation.padded, *tile.shape[n + 1 :]))
        for rotation in rotations.values()
        for tile, n in rotation.tiles
        if tile.shape[n] is not rotation.padded
    }
    return substitute(rewrite_statements(body, rule), {}, padded) if rotations else body


def _places(block: s.Block, visible: frozenset[Var], around: tuple[s.For | s.While, ...]) -> Iterator[_Place]:
    for stmt in block:
        if isinstance(stmt, s.Parallel):
            yield _Place(stmt, visible, around)
        else:
            loops = (*around, stmt) if isinstance(stmt, s.For | s.While) else around
            for inner in blocks(stmt):
                yield from _places(inner, visible.union(var for var, _ in stmt.counters), loops)
            visible = visible | {stmt.binds} if stmt.binds else visible


def _sweeps(loop: s.Parallel, var: Var, context: Context) -> Iterator[_Sweep]:
    inner = bound_variables(loop.body)
    for point in (region for stmt in walk(loop.body) for region in regions_touched(stmt)):
        if point.buffer.space == "global" and not any(at.loads or at.variables & inner for at in point.origin):
            if context.alignment.contiguous_axis(point.buffer, point.origin, var, ()) is not None:
                yield _Sweep(var, point.buffer, tuple(build.substitute(at, {var: build.ZERO}) for at in point.origin))


class _Planner:
    def __init__(self, body: s.Block, places: Mapping[Var, _Place], context: Context) -> None:
        self.places, self.context, self.carried = places, context, carried_by(body, context)
        # A role's fragments also outlast the variables that are bound around its entries.
        self.bound = bound_variables([*body, *(context.whole_launch.body if context.whole_launch else ())])
        self.axes: dict[Var | tuple[Buffer, int], _Axis] = {var: _Axis(counters=[var]) for var in places}
        self.points: dict[Buffer, list[s.Region]] = defaultdict(list)
        for stmt in walk(body):
            for point in () if isinstance(stmt, s.Wait) else regions_touched(stmt):
                if point.buffer.space in ("shared", "fragment"):
                    self.points[point.buffer].append(point)
                    self._link(point)

    def _link(self, point: s.Region) -> None:
        tile = point.buffer
        is_free = not (tile.layout or tile.strides or point.shape or (tile.space == "shared" and self.context.role))
        for position, index in enumerate(point.origin):
            axis = self.axes.setdefault((tile, position), _Axis(tiles=[(tile, position)]))
            for var in index.variables.intersection(self.places):
                if (other := self.axes[var]) is not axis:
                    axis.counters += other.counters
                    axis.tiles += other.tiles
                    axis.is_regular &= other.is_regular
                    self.axes |= dict.fromkeys([*other.counters, *other.tiles], axis)
            axis.is_regular &= is_free and index in self.places

    def rotations(self, axis: _Axis) -> dict[Var, _Rotation]:
        """For each of its loops, or none."""
        context, loops = self.context, {var: self.places[var].loop for var in axis.counters}
        sweeps = [sweep for var, loop in loops.items() for sweep in _sweeps(loop, var, context)]
        extents = {*(dict(loop.counters)[var] for var, loop in loops.items()), *(t.shape[n] for t, n in axis.tiles)}
        if not (axis.is_regular and sweeps and len(extents) == 1 and all(map(_is_elementwise, loops.values()))):
            return {}
        (extent,), size = extents, min(sweep.tensor.dtype.bytes for sweep in sweeps)
        count = VECTOR_BYTES // size
        padded, (shift, served) = build.mul(build.ceildiv(extent, count), count), self._best_shift(sweeps, count)
        narrow = [sweep for sweep in served if sweep.is_narrow(context)]
        if not narrow or context.all_loops.interval(extent)[1] * size < _SHORTEST_ROW_BYTES:
            return {}
        # Shared tiles keep their shapes, and the asynchronous copies that whole words can have.
        if any(t.space == "shared" and (padded is not extent or t.dtype.bytes >= 4) for t, _ in axis.tiles):
            return {}
        if not (shifts := self._in_each_loop(shift, axis)):
            return {}
        for sweep in narrow:
            text = f"the rows of {sweep.tensor.name} start anywhere, so their ends move apart from their aligned bulk"
            context.report.note(loops[sweep.var], "peeled", text)
        return {var: _Rotation(shifts[var], padded, tuple(axis.tiles)) for var in loops}

    def _best_shift(self, sweeps: list[_Sweep], count: int) -> tuple[Expr, list[_Sweep]]:
        """With the accesses that it aligns. Loads from a tensor that nothing writes can be realigned in registers."""
        served: dict[Expr, list[_Sweep]] = defaultdict(list)
        for sweep in sweeps:
            names: dict[Expr, Expr] = {own: self.axes[own].var for own in self.places[sweep.var].loop.vars}
            shift = self.context.alignment.misalignment(sweep.tensor, sweep.start, count)
            served[self._renamed(shift, names)].append(sweep)
        is_written = self.context.dependences.others_may_write
        needed = [shift for shift in served if any(is_written(sweep.tensor) for sweep in served[shift])]
        best = max(needed or served, key=lambda shift: (len(served[shift]), shift is build.ZERO))
        return best, served[best] if len(needed) < 2 else []

    def _renamed(self, shift: Expr, names: Mapping[Expr, Expr]) -> Expr:
        return simplify(build.substitute(shift, names), self.context.facts)

    def _runs_along(self, tile: Buffer, axis: _Axis) -> bool:
        """Whether the tile has this axis once, and only loops' own indices address it there."""
        along = [position for other, position in axis.tiles if other is tile]
        return len(along) == 1 and all(point.origin[along[0]] in self.places for point in self.points[tile])

    def _in_each_loop(self, shift: Expr, axis: _Axis) -> dict[Var, Expr]:
        """The shift in each loop's own terms, if it is the same wherever an element of a tile is used."""
        rows = {other for other in self.axes.values() if other.var in shift.variables}
        tiles = [tile for tile, _ in axis.tiles]
        free = shift.variables & self.bound if tiles else frozenset()
        if len(set(tiles)) < len(tiles) or not shift.variables.isdisjoint(self.context.uniformity.varying):
            return {}
        if not all(self._runs_along(tile, row) for tile in tiles for row in rows):
            return {}
        shifts: dict[Var, Expr] = {}
        for var in axis.counters:
            place = self.places[var]
            names: dict[Expr, Expr] = {self.axes[own].var: own for own in place.loop.vars}
            if len(names) < len(place.loop.vars) or any(row.var not in names for row in rows) or free - place.visible:
                return {}
            changing = (loop for loop in place.around if free & bound_variables([loop]))
            if any(self.carried(loop).intersection(tiles) for loop in changing):
                return {}
            shifts[var] = self._renamed(shift, names)
        return shifts


def _is_elementwise(loop: s.Parallel) -> bool:
    """Whether a thread's neighbouring iterations stay side by side, all through the body."""
    return all(isinstance(stmt, s.Let | s.Store | s.Alloc | s.If | Accumulate) for stmt in walk(loop.body))


def _rotated(loop: s.Parallel, var: Var, rotation: _Rotation) -> s.Parallel:
    position, shift, padded, axes = Var(var.name), rotation.shift, rotation.padded, dict(rotation.tiles)
    wrap = build.select(build.less(position, shift), padded, build.ZERO)

    def stored(point: s.Region) -> s.Region:
        origin = (position if n == axes.get(point.buffer) else index for n, index in enumerate(point.origin))
        return replace(point, origin=tuple(origin))

    relocate, extent = relocator(stored), dict(loop.counters)[var]
    body = when(build.TRUE if extent is padded else build.less(var, extent), loop.body)
    rotated = substitute(
        rewrite_statements(body, lambda x: [relocate(x)]), {var: build.add(build.sub(position, shift), wrap)}
    )
    variables, extents = zip(*((position, padded) if own is var else (own, n) for own, n in loop.counters), strict=True)
    return replace(loop, vars=variables, extents=extents, body=rotated)
