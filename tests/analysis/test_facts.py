"""The prover, the simplifier and the dependence test against brute force, in random nests of loops and branches."""

import itertools

import numpy as np
import pytest
from nests import ROUNDS, Nest, nests

from tilewright.analysis.accesses import may_overlap
from tilewright.analysis.dependences import Dependences
from tilewright.analysis.facts import Facts
from tilewright.analysis.simplify import narrowed, simplify
from tilewright.ir import build
from tilewright.ir.dtypes import FLOAT32, INDEX, INT8, UINT32
from tilewright.ir.expressions import Buffer, Var
from tilewright.ir.statements import Block, Copy, For, Region


@pytest.mark.parametrize("count", ROUNDS)
def test_what_is_proved_or_simplified_is_true_at_every_point(count):
    proofs = 0
    for nest in nests(count):
        facts = nest.facts
        for expr in (
            nest.integer(4),
            nest.integer(3),
            nest.integer(2, UINT32),
            nest.integer(3, INT8),
            nest.condition(2),
        ):
            values, (lowest, highest) = nest.of(expr), facts.interval(expr)
            assert all(lowest <= value <= highest for value in set(values.tolist())), expr
            assert (nest.of(simplify(expr, facts)) == values).all(), expr
            if expr.dtype is INDEX:
                assert (nest.of(narrowed(expr, facts)) == values.astype(np.int32)).all(), expr
        for a, b in itertools.permutations([nest.integer(depth) for depth in (0, 1, 2, 2)], 2):
            first, second = nest.of(a), nest.of(b)
            if facts.proves_at_most(a, b):
                proofs += 1
                assert (first <= second).all(), (a, b)
            assert not facts.proves_in_range(a, b) or ((first >= 0) & (first < second)).all(), (a, b)
    assert proofs > count / 2


TENSOR = Buffer("x", (build.index(2**40),), FLOAT32, "global")


def some_region(nest, length):
    steps = (build.mul(var, nest.pick.choice([0, 1, 2, 8, 32, -16])) for var in list(nest.values)[3:])
    origin = build.add(nest.integer(nest.pick.randint(0, 2)), nest.pick.randrange(40))
    for step in steps:
        origin = build.add(origin, step)
    return Region(TENSOR, (origin,), (0,), (build.index(length),))


@pytest.mark.parametrize("count", ROUNDS)
def test_regions_that_meet_may_overlap(count):
    apart = 0
    for nest in nests(count):
        for length in (1, 3):
            a, b = some_region(nest, length), some_region(nest, length)
            if not may_overlap(a, b, nest.facts):
                apart += 1
                starts = zip(nest.of(a.origin[0]).tolist(), nest.of(b.origin[0]).tolist(), strict=True)
                assert all(abs(first - second) >= length for first, second in starts), (a, b)
    assert apart > count / 10


@pytest.mark.parametrize("count", ROUNDS)
def test_an_iteration_that_touches_what_an_earlier_one_wrote_depends_on_it(count):
    independent, tile = 0, Buffer("tile", (build.index(2),), FLOAT32, "shared")
    for seed in range(count * 3):
        nest, k, j, distance = Nest(seed), Var("k"), Var("j"), seed % 3 + 1
        nest.loop(k, outer := nest.extent())
        nest.loop(j, inner := nest.extent())
        written, read = some_region(nest, 2), some_region(nest, 2)
        store, load = (
            For(j, inner, Block([Copy(*pair)])) for pair in ((Region.whole(tile), written), (read, Region.whole(tile)))
        )
        if Dependences(True, frozenset([TENSOR])).carried(
            For(k, outer, Block([load, store])), [load], distance, Facts()
        ):
            continue
        independent += 1
        inputs = list(zip(*(column.tolist() for column in list(nest.values.values())[:3]), strict=True))
        writes, reads = (
            set(zip(inputs, nest.values[k].tolist(), nest.of(region.origin[0]).tolist(), strict=True))
            for region in (written, read)
        )
        for (given, turn, start), gap, shift in itertools.product(writes, range(1, distance + 1), (-1, 0, 1)):
            assert (given, turn + gap, start + shift) not in reads, (written, read)
    assert independent > count / 10
