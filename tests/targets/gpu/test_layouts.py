"""The algebra of layouts, and the swizzle."""

import itertools
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tilewright.ir import build
from tilewright.ir.dtypes import BY_NAME
from tilewright.ir.expressions import Buffer, Var
from tilewright.ir.facts import Facts
from tilewright.targets.gpu.layouts import Digit, Layout, blocked
from tilewright.targets.gpu.shared_memory import byte_offset
from tilewright.targets.gpu.tilings import Tiling
from tilewright.targets.nvidia.mma import ACCUMULATOR, mma


def held_by(layout, number):
    """A thread's elements by register, and whether it is their primary."""
    thread = Var("thread", limits=(0, layout.thread_count - 1))
    *start, is_primary = (
        build.substitute(expr, {thread: build.index(number)}).value
        for expr in (*(form.expr for form in layout.start(thread)), layout.is_primary(thread))
    )
    return [tuple(map(sum, zip(start, offset, strict=True))) for offset in layout.offsets], is_primary


def test_the_accumulator_is_as_the_ptx_manual_draws_it():
    assert held_by(ACCUMULATOR, 0)[0] == [(0, 0), (0, 1), (8, 0), (8, 1)]
    assert held_by(ACCUMULATOR, 6)[0] == [(1, 4), (1, 5), (9, 4), (9, 5)]
    assert (ACCUMULATOR.span, ACCUMULATOR.run(1), ACCUMULATOR.run(1, 32), ACCUMULATOR.run(0)) == ((16, 8), 2, 8, 1)


def test_a_projection_makes_replicas_of_the_threads_along_the_lost_axis():
    rows = ACCUMULATOR.project([0])
    assert rows == Layout(1, (Digit(2, 0, 8),), (Digit(2), Digit(2), Digit(8, 0, 1)))
    assert [held_by(rows, thread) for thread in (4, 7)] == [([(1,), (9,)], True), ([(1,), (9,)], False)]
    assert ACCUMULATOR.project([1, 0]).project([1, 0]) == ACCUMULATOR


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.lists(st.integers(1, 14), min_size=1, max_size=3),
    st.sampled_from([1, 2, 8]),
    st.sampled_from([(32, 3), (64, 1)]),
)
def test_a_blocked_layout_gives_each_element_one_primary(shape, vector, threads):
    layout = blocked(shape, range(len(shape))[::-1], vector, *threads)
    parts = [held_by(layout, thread) for thread in range(layout.thread_count)]
    owners = Counter(element for elements, is_primary in parts if is_primary for element in elements)
    assert layout.thread_count == threads[0] * threads[1]
    assert owners == Counter(itertools.product(*map(range, layout.span)))
    assert all(span >= size for span, size in zip(layout.span, shape, strict=True))


def test_an_accumulator_is_the_next_left_operand_only_if_warps_keep_whole_rows():
    half = mma(BY_NAME["float16"], BY_NAME["float16"], BY_NAME["float32"])
    whole, square = (Tiling.choose(half, 64, 64, 128, whole_rows) for whole_rows in (True, False))
    assert (whole.teams, square.teams) == ((4, 1), (2, 2))
    assert whole.c.holds(whole.a(4)) and not square.c.holds(square.a(4))


@pytest.mark.parametrize("columns", [8, 16, 24, 32, 48, 64, 192])
def test_a_swizzle_permutes_a_tile_and_spreads_each_column_over_all_banks(columns):
    tile = Buffer("tile", (build.index(16), build.index(columns)), BY_NAME["float16"], "shared")
    chunks = {
        (row, column): byte_offset(tile, (build.index(row), build.index(column)), Facts()).constant // 16
        for row, column in itertools.product(range(16), range(0, columns, 8))
    }
    assert sorted(chunks.values()) == list(range(2 * columns))
    assert all(len({chunks[8 + row, column] % 8 for row in range(8)}) == 8 for column in range(0, columns, 8))
