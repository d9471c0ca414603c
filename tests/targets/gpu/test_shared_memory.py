"""Swizzles, and the placing of tiles, against brute force."""

import itertools
from dataclasses import replace
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tilewright.analysis.facts import Facts
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.dtypes import BY_NAME, FLOAT16
from tilewright.ir.expressions import Apply, Buffer, Var
from tilewright.ir.operators import evaluate
from tilewright.ir.traversal import allocated
from tilewright.targets.gpu.context import Fit
from tilewright.targets.gpu.shared_memory import (
    SWIZZLE_ROWS,
    byte_offset,
    overlap,
    panel_bytes,
    place_tiles,
    shared_bytes,
    tile_bytes,
    unswizzled_offset,
)

sampled = settings(max_examples=40, deadline=None, derandomize=True)
tiles = st.builds(
    lambda shape, rank, dtype: Buffer("tile", tuple(map(build.index, shape[-rank:])), BY_NAME[dtype], "shared"),
    st.tuples(st.integers(1, 3), st.sampled_from([3, 8, 24, 72]), st.sampled_from([5, 8, 16, 24, 32, 48, 64, 96])),
    st.sampled_from([2, 3, 1]),
    st.sampled_from(["float16", "int8", "float32", "float64"]),
)


def offsets(tile, swizzle):
    """Of every element, from the expression that a thread would evaluate."""
    counters = {Var("index"): size for size in tile.shape}
    grid = dict(zip(counters, np.indices([size.value for size in tile.shape]), strict=True))

    def value(expr):
        if isinstance(expr, Apply):
            return evaluate(expr.op, expr.args[0].dtype, *map(value, expr.args))
        return grid[expr] if expr in grid else np.int64(expr.value)

    offset = partial(byte_offset, replace(tile, swizzle=swizzle)) if swizzle else partial(unswizzled_offset, tile)
    return value(offset(list(counters), Facts().counting(counters.items())).expr)


@sampled
@given(tiles, st.sampled_from(["standard", "skewed", None]))
def test_a_swizzle_permutes_a_tile_and_keeps_each_16_bytes_together(tile, swizzle):
    found, size = offsets(tile, swizzle).ravel(), tile.dtype.bytes
    assert sorted(found) == list(range(0, tile_bytes(tile), size))
    assert (found == found[:: 16 // size].repeat(16 // size)[: found.size] + np.arange(found.size) * size % 16).all()


@pytest.mark.parametrize("columns", [8, 16, 24, 32, 48, 64, 192])
def test_a_swizzle_spreads_each_column_over_all_banks(columns):
    banks = offsets(Buffer("tile", (build.index(16), build.index(columns)), FLOAT16, "shared"), "standard") // 16 % 8
    assert (np.sort(banks.reshape(2, 8, columns), axis=1) == np.arange(8)[:, None]).all()


def statements(outline, visible, fresh):
    """A number allocates a tile or touches one, and a list is a loop."""
    visible = list(visible)
    for item in outline:
        if isinstance(item, list):
            yield s.For(Var("k"), build.index(2), s.Block(statements(item, visible, fresh)))
            continue
        if (item == 0 or not visible) and fresh:
            visible.append(fresh.pop())
            yield s.Alloc(visible[-1])
        if visible:
            yield s.Fill(s.Region.whole(tile := visible[-1 - item % len(visible)]), build.const(0, tile.dtype))


def trace(block):
    for stmt in block:
        yield from (*trace(stmt.body), *trace(stmt.body)) if isinstance(stmt, s.For) else [stmt]


@sampled
@given(
    st.lists(st.recursive(st.integers(0, 2), lambda inner: st.lists(inner, min_size=2, max_size=4)), min_size=6),
    st.lists(tiles, min_size=8, max_size=8),
)
def test_no_tile_is_touched_while_another_keeps_values_in_its_bytes(outline, fresh):
    body = place_tiles(s.Block(statements(outline, [], list(fresh))), Mock(fit=Fit()))
    placed = allocated(body)
    places = {tile: slice(tile.offset, tile.offset + tile_bytes(tile)) for tile in placed if tile.offset is not None}
    last_user, holding = np.full(shared_bytes(body), -1), set()
    for stmt in trace(body):
        if isinstance(stmt, s.Alloc):
            holding.discard(stmt.buffer)
            continue
        tile = stmt.target.buffer
        assert tile not in holding or (last_user[places[tile]] == placed.index(tile)).all()
        last_user[places[tile]] = placed.index(tile)
        holding.add(tile)
    for tile, place in places.items():
        assert place.stop <= shared_bytes(body) and place.start % (SWIZZLE_ROWS * panel_bytes(tile) or 16) == 0
    for (a, first), (b, second) in itertools.combinations(places.items(), 2):
        assert overlap(a, b) == bool(range(max(first.start, second.start), min(first.stop, second.stop)))
