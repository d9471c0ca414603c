"""Two accesses are ordered only where they must be."""

import itertools
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tilewright.analysis.accesses import access
from tilewright.analysis.dependences import Dependences
from tilewright.analysis.facts import Facts
from tilewright.ir import build
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.expressions import Buffer, Var
from tilewright.ir.statements import Region

x, y = (Buffer(name, (build.index(1000),), FLOAT32, "global") for name in "xy")
tile = Buffer("tile", x.shape, FLOAT32, "shared")
b, i, j = Var("b"), Var("i"), Var("j")
FACTS = Facts().counting([(b, build.index(3)), (i, build.index(4)), (j, build.index(2))])
FAST = Dependences(True, frozenset({x}))


def swept(run, buffer=x, **kind):
    """`run` is the steps of b, i and j, a start and a length. Only b is common to two accesses."""
    *steps, start, length = run
    origin = build.index(start)
    for var, step in zip((b, i, j), steps, strict=True):
        origin = build.add(origin, build.mul(var, step))
    return access(Region(buffer, (origin,), (0,), (build.index(length),)), FACTS, [i, j], **kind)


def elements(run, block):
    points = itertools.product(range(4), range(2), range(run[4]))
    return {block * run[0] + i * run[1] + j * run[2] + run[3] + offset for i, j, offset in points}


steps = st.sampled_from([-8, -1, 0, 1, 2, 4, 8, 16])
runs = st.tuples(steps, steps, steps, st.integers(-9, 9), st.integers(1, 4))


@settings(max_examples=400, deadline=None, derandomize=True, database=None)
@given(runs, runs)
def test_accesses_that_meet_always_conflict(first, second):
    meets = any(elements(first, block) & elements(second, block) for block in range(3))
    assert FAST.conflict(swept(first, writes=True), swept(second), FACTS) or not meets


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((8, 1, 0, 0, 1), (8, 1, 0, 4, 1)),
        ((0, 2, 0, 0, 1), (4, 2, 0, 1, 1)),
        ((0, 1, 8, 0, 1), (0, 1, 8, 4, 1)),
        ((0, 8, 0, 0, 4), (8, 16, 0, 4, 4)),
    ],
    ids=["neighbours", "even and odd", "halves", "runs"],
)
def test_disjoint_regions_are_independent(first, second):
    assert not FAST.conflict(swept(first, writes=True), swept(second, writes=True), FACTS)


ALL = (0, 0, 0, 0, 1000)


def test_loads_and_other_buffers_are_independent_unless_arguments_may_overlap():
    write, conservative = swept(ALL, writes=True), replace(FAST, disjoint=False)
    assert not conservative.conflict(swept(ALL), swept(ALL), FACTS)
    assert not FAST.conflict(write, swept(ALL, y), FACTS) and conservative.conflict(write, swept(ALL, y), FACTS)
    assert not conservative.conflict(write, swept(ALL, tile), FACTS)
    assert FAST.conflict(swept((0, 0, 0, 0, 1), writes=True), swept((0, 0, 0, 5, 1), replace(x, base=x)), FACTS)


@pytest.mark.parametrize(
    ("order", "holds_earlier", "holds_later"),
    [("relaxed", False, False), ("acquire", False, True), ("release", True, False), ("seq_cst", True, True)],
)
def test_an_acquire_holds_what_follows_and_a_release_what_precedes(order, holds_earlier, holds_later):
    flag, data = swept(ALL, y, writes=True, order=order), swept(ALL)
    assert (FAST.conflict(data, flag, FACTS), FAST.conflict(flag, data, FACTS)) == (holds_earlier, holds_later)
    assert not FAST.conflict(flag, swept(ALL, tile), FACTS)
