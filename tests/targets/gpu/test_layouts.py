"""The algebra of layouts, against brute force."""

import itertools
import math
import operator
from collections import Counter

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tilewright.ir import build
from tilewright.ir.dtypes import FLOAT16, FLOAT32
from tilewright.ir.expressions import Var
from tilewright.ir.layouts import Digit, Layout, blocked
from tilewright.targets.amd.mfma import candidates
from tilewright.targets.gpu.tilings import Tiling, interleaved
from tilewright.targets.nvidia.mma import ACCUMULATOR, mma
from tilewright.targets.nvidia.wgmma import wgmma

HALF_TYPES = FLOAT16, FLOAT16, FLOAT32
HALF = mma(*HALF_TYPES)
sampled = settings(max_examples=25, deadline=None, derandomize=True)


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


@sampled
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
    whole, square = (Tiling.choose(HALF, 64, 64, 128, whole_rows) for whole_rows in (True, False))
    assert (whole.warp_grid, square.warp_grid) == ((4, 1), (2, 2))
    assert whole.c.holds(whole.a(4)) and not square.c.holds(square.a(4))


@st.composite
def layouts(draw, rank=2):
    """Each axis is written in mixed radix, and its digits are dealt out to the registers and the threads."""
    digits = [(Digit(size), True) for size in draw(st.lists(st.integers(1, 3), max_size=2))]
    for axis in range(rank):
        stride = 1
        for size in draw(st.lists(st.integers(1, 3), max_size=3 if rank < 3 else 2)):
            digits.append((Digit(size, axis, stride), draw(st.booleans())))
            stride *= size
    digits = draw(st.permutations(digits))
    return rank, *(tuple(digit for digit, of_thread in digits if of_thread is side) for side in (False, True))


def counted(rank, digits):
    """What each number stands for, straight from the definition."""
    return [
        tuple(sum(n * d.stride for n, d in zip(values[::-1], digits, strict=True) if d.axis == a) for a in range(rank))
        for values in itertools.product(*(range(digit.size) for digit in digits[::-1]))
    ]


def table(rank, registers, threads):
    """By thread and register."""
    offsets = counted(rank, registers)
    return [[tuple(map(operator.add, start, at)) for at in offsets] for start in counted(rank, threads)]


def table_of(layout):
    return table(layout.rank, layout.registers, layout.threads)


@sampled
@given(layouts())
def test_a_layout_means_what_its_digits_say(parts):
    layout, expected = Layout(*parts), table(*parts)
    assert [held_by(layout, thread) for thread in range(layout.thread_count)] == [
        (row, expected.index(row) == thread) for thread, row in enumerate(expected)
    ]
    assert {at for row in expected for at in row} == set(itertools.product(*map(range, layout.span)))
    assert layout.has_replicas == (len(set(map(tuple, expected))) < len(expected))
    assert list(layout.offsets.values()) == list(range(len(expected[0])))


@sampled
@given(layouts(3), st.permutations([0, 1, 2, None]), st.integers(0, 4))
def test_a_projection_leaves_each_thread_the_shadows_of_its_elements(parts, axes, rank):
    def shadow(at):
        return tuple(0 if axis is None else at[axis] for axis in axes[:rank])

    expected = [list(dict.fromkeys(map(shadow, row))) for row in table(*parts)]
    assert table_of(Layout(*parts).project(axes[:rank])) == expected


@sampled
@given(layouts(), st.data())
def test_a_layout_holds_another_only_if_every_thread_has_the_elements(parts, data):
    rank, registers, threads = parts
    fewer = data.draw(st.permutations(registers))[data.draw(st.integers(0, 1)) :]
    shuffled = data.draw(st.just(threads) | st.permutations(threads))
    pair = Layout(*parts), Layout(rank, tuple(fewer), tuple(shuffled))
    for one, other in (pair, pair[::-1]):
        rows = zip(table_of(one), table_of(other), strict=True)
        assert one.holds(other) == all(set(theirs) <= set(ours) for ours, theirs in rows)
    assert (pair[0] == pair[1]) == (table_of(pair[0]) == table_of(pair[1]))


@sampled
@given(layouts(), st.integers(0, 3), st.integers(0, 3))
def test_extending_and_cutting_at_a_warp_keep_the_meaning(parts, first, second):
    rank, registers, threads = parts
    layout = Layout(rank, registers[:first], threads[:second]).extended(registers[first:], threads[second:])
    lanes = math.prod(digit.size for digit in threads[:second])
    digits, weights = [d for d, _ in layout.thread_digits(lanes)], [w for _, w in layout.thread_digits(lanes)]
    assert layout == Layout(*parts) and counted(rank, digits) == counted(rank, threads)
    assert lanes in (*weights, layout.thread_count)
    assert weights == [math.prod(digit.size for digit in digits[:n]) for n in range(len(digits))]


@sampled
@given(layouts(), st.integers(0, 1))
def test_a_run_is_the_neighbours_that_every_thread_has(parts, axis):
    layout, rows = Layout(*parts), table(*parts)
    along = {at[axis] for at in rows[0]}
    run = next(n for n in itertools.count() if n not in along)
    assert layout.run(axis) == run and all(row[0][axis] % run == 0 for row in rows)


@sampled
@given(
    st.sampled_from([HALF, interleaved(HALF), wgmma(*HALF_TYPES), *candidates("gfx950", 64, False, False)]),
    st.integers(1, 80),
    st.integers(1, 80),
    st.sampled_from([128, 256, 384]),
)
def test_each_team_of_a_tiling_has_the_operands_for_its_part_of_the_result(instruction, rows, columns, threads):
    tiling, size = Tiling.choose(instruction, rows, columns, threads, False), instruction.c.thread_count
    assert tiling.c.span[0] >= rows and tiling.c.span[1] >= columns
    tables = [
        np.add(np.array(counted(2, x.threads))[:, None], list(x.offsets)) for x in (tiling.a(), tiling.b(), tiling.c)
    ]
    owners = Counter()
    for first in range(0, threads, size):
        a, b, c = (set(map(tuple, each[first : first + size].reshape(-1, 2).tolist())) for each in tables)
        depth = range(instruction.shape[2])
        assert a == set(itertools.product({row for row, _ in c}, depth))
        assert b == set(itertools.product(depth, {column for _, column in c}))
        owners.update(c)
    assert owners == dict.fromkeys(itertools.product(*map(range, tiling.c.span)), tiling.copies)
