"""Cuts the axes of fragments and loops, so that registers can hold a reshaped fragment or a value for each group.

    for i, j in parallel(16, 512):                     for i, g, j in parallel(16, 4, 128):
        y[i, j] <- x[i, j] / scale[i, j // 128]   →        y[i, 128 * g + j] <- x[i, g, j] / scale[i, g]

A cut is the weight of a digit: in a loop's index, or in a fragment's row-major position. Cuts pass between the loops
and the fragments that they address. Nothing changes unless all of them fit, since shared memory is always a way out.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from tilewright.analysis.simplify import simplify_block
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.effects import regions_touched
from tilewright.ir.expressions import Apply, Buffer, Expr, Var, static_shape, static_value
from tilewright.ir.operators import Op
from tilewright.ir.traversal import relocator, rewrite_statements, substitute, walk
from tilewright.targets.gpu.context import Context

_SHORTEST_RUN = 16
"""A shorter last axis would leave a thread no wide accesses."""


def refine_fragments(body: s.Block, context: Context) -> s.Block:
    uses = [(stmt, r) for stmt in walk(body) for r in regions_touched(stmt) if r.buffer.space == "fragment"]
    extents = {var: extent for stmt in walk(body) if isinstance(stmt, s.Parallel) for var, extent in stmt.counters}
    cuts = _cuts([region for _, region in uses], extents)
    loops = {var: _digits(cuts[var], static_value(extent) or 1) for var, extent in extents.items() if cuts[var]}
    owners = dict.fromkeys(region.buffer.memory for _, region in uses)
    changed = (tile for tile in owners if tile.strides or cuts[tile] != {stride for stride, _ in _axes(tile)})
    tiles = {tile: _digits(cuts[tile], tile.static_size or 1) for tile in changed}
    is_fixed = any(
        isinstance(stmt, s.TileOp) or region.buffer.dtype is not region.buffer.memory.dtype
        for stmt, region in uses
        if region.buffer.memory in tiles
    )
    is_poor = not all(tiles.values()) or any(not sizes or sizes[-1] < _SHORTEST_RUN for sizes in loops.values())
    if is_fixed or is_poor or not (loops or tiles):
        return body
    refined = {
        tile: replace(tile, shape=tuple(map(build.index, sizes)), strides=None, layout=None)
        for tile, sizes in tiles.items()
    }
    relocate = relocator(lambda region: _moved(region, refined))

    def rule(stmt: s.Stmt) -> Iterator[s.Stmt]:
        stmt = relocate(stmt)
        if isinstance(stmt, s.Alloc):
            stmt = replace(stmt, buffer=refined.get(stmt.buffer, stmt.buffer))
        yield _cut_loop(stmt, loops) if isinstance(stmt, s.Parallel) else stmt

    return simplify_block(rewrite_statements(body, rule), context.facts)


def _axes(tile: Buffer) -> list[tuple[int, int]]:
    """Each one's row-major stride and size."""
    strides, sizes = (static_shape(part) or () for part in (build.row_major_strides(tile.shape), tile.shape))
    return list(zip(strides, sizes, strict=True))


def _cuts(regions: list[s.Region], extents: Mapping[Var, Expr]) -> dict[Var | Buffer, set[int]]:
    cuts: dict[Var | Buffer, set[int]] = defaultdict(set)
    links: list[tuple[Var, int, Buffer, int, int]] = []
    for region in regions:
        for index, (stride, size) in zip(region.origin, _axes(region.buffer), strict=True):
            cuts[region.buffer.memory].add(stride)
            var, group = index, 1
            if isinstance(index, Apply) and index.op is Op.FLOORDIV:
                var, group = index.args[0], static_value(index.args[1]) or 0
            if isinstance(var, Var) and var in extents and group > 0:
                links.append((var, group, region.buffer.memory, stride, size))
    known = -1
    while known < (known := sum(map(len, cuts.values()))):
        for var, group, tile, stride, size in links:
            cuts[var] |= {group * cut // stride for cut in cuts[tile] if stride <= cut < stride * size} - {1}
            cuts[tile] |= {stride * cut // group for cut in cuts[var] if group < cut < group * size}
    return cuts


def _digits(cuts: set[int], size: int) -> list[int]:
    """Their sizes, highest first; none unless each cut divides the next."""
    steps = list(itertools.pairwise(sorted({1, *cuts, size})))
    fits = max(cuts) <= size and not any(high % low for low, high in steps)
    return [high // low for low, high in reversed(steps)] if fits else []


def _moved(point: s.Region, refined: Mapping[Buffer, Buffer]) -> s.Region:
    """The highest digit of each old index is left whole, so that what was out of range still is."""
    if (tile := refined.get(point.buffer.memory)) is None:
        return point
    old, indices = list(zip(point.origin, _axes(point.buffer), strict=True)), []
    for weight, count in _axes(tile):
        index, (stride, size) = next(axis for axis in old if axis[1][0] <= weight)
        digit = build.floordiv(index, weight // stride)
        indices.append(digit if weight * count == stride * size else build.floormod(digit, count))
    return s.Region(tile, tuple(indices))


def _cut_loop(loop: s.Parallel, digits: Mapping[Var, list[int]]) -> s.Parallel:
    counters: list[tuple[Var, Expr]] = []
    values: dict[Expr, Expr] = {}
    for var, extent in loop.counters:
        parts = [(Var(var.name), build.index(size)) for size in digits.get(var, ())]
        counters += parts or [(var, extent)]
        for part, size in parts:
            values[var] = build.add(build.mul(values.get(var, 0), size), part)
    variables, extents = zip(*counters, strict=True)
    return replace(loop, vars=variables, extents=extents, body=substitute(loop.body, values))
