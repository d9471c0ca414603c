"""Counts of work against running the loops."""

import random

import pytest
from nests import ROUNDS

from tilewright.analysis.cost import total
from tilewright.analysis.facts import Facts
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.expressions import Var


def random_block(pick, counters, is_rectangular):
    for _ in range(pick.randint(1, 3)):
        roll, limit = pick.random(), build.index(pick.randint(1, 5))
        if counters and not is_rectangular:
            outer = pick.choice(counters)
            limit = pick.choice([build.add, build.sub, build.minimum, build.mul])(limit, outer)
        if roll < 0.4 or len(counters) == 3:
            yield s.ScheduleBarrier()
        elif roll < 0.55 and not is_rectangular:
            yield s.If(build.less(2, limit), s.Block([s.ScheduleBarrier()] * 2), s.Block([s.ScheduleBarrier()]))
        else:
            yield s.For(var := Var("k"), limit, s.Block(random_block(pick, [*counters, var], is_rectangular)))


def executed(stmt, values):
    if isinstance(stmt, s.If):
        side = stmt.then if build.substitute(stmt.condition, values).value else stmt.otherwise
        return sum(executed(inner, values) for inner in side)
    if isinstance(stmt, s.For):
        trips = range(build.substitute(stmt.extent, values).value)
        return sum(executed(inner, values | {stmt.var: build.index(trip)}) for trip in trips for inner in stmt.body)
    return 1


@pytest.mark.parametrize("count", ROUNDS)
@pytest.mark.parametrize("is_rectangular", [True, False])
def test_a_total_is_an_upper_bound_and_exact_for_rectangular_loops(count, is_rectangular):
    for seed in range(4 * count):
        block = list(random_block(random.Random(seed), [], is_rectangular))
        counted = total(block, lambda stmt: build.index(int(isinstance(stmt, s.ScheduleBarrier))), Facts())
        actual = sum(executed(stmt, {}) for stmt in block)
        assert counted == actual if is_rectangular else counted >= actual, f"seed {seed}"
