"""The index algebra against brute force."""

import itertools

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tilewright.analysis.accesses import extreme
from tilewright.analysis.facts import Facts
from tilewright.analysis.simplify import narrowed, simplify
from tilewright.ir import build
from tilewright.ir.affine import Affine
from tilewright.ir.dtypes import INDEX, INT32
from tilewright.ir.expressions import Apply, Cast, Const, Var
from tilewright.ir.operators import Op, convert, evaluate

n, wild, b, i = Var("n", limits=(0, 11)), Var("wild"), Var("b"), Var("i")
FACTS = Facts().counting([(b, build.ceildiv(n, 4)), (i, build.index(4))])
POINTS = [
    point
    for point in itertools.product(range(12), (-(2**63), -5, 0, 7, 2**62, 2**63 - 1), range(3), range(4))
    if point[2] < -(-point[0] // 4)
]
VALUES = dict(zip((n, wild, b, i), np.array(POINTS).T, strict=True))
OPS = [Op.ADD, Op.SUB, Op.MUL, Op.FLOORDIV, Op.FLOORMOD, Op.TRUNCDIV, Op.TRUNCMOD, Op.MIN, Op.MAX, Op.AND, Op.SHR]

indices = st.recursive(
    st.sampled_from([n, wild, b, i, b, i]) | st.sampled_from([-4, -1, 0, 1, 2, 3, 4, 8, 2**31, 2**62]).map(build.index),
    lambda inner: st.builds(build.apply, st.sampled_from(OPS + OPS[:5]), inner, inner),
    max_leaves=7,
)
conditions = st.builds(build.apply, st.sampled_from([Op.LT, Op.LE, Op.EQ, Op.NE]), indices, indices)
quickly = settings(max_examples=500, deadline=None, derandomize=True, database=None)


def values(expr):
    with np.errstate(all="ignore"):
        if isinstance(expr, Apply):
            return evaluate(expr.op, expr.args[0].dtype, *map(values, expr.args))
        if isinstance(expr, Cast):
            return convert(values(expr.value), expr.value.dtype, expr.dtype)
    return np.full(len(POINTS), expr.value) if isinstance(expr, Const) else VALUES[expr]


@quickly
@given(indices | conditions, conditions, st.booleans())
def test_simplifying_keeps_the_value_wherever_the_facts_hold(expr, assumed, holds):
    there = values(assumed) == holds
    assert (values(simplify(expr, FACTS.assuming(assumed, holds))) == values(expr))[there].all()


@quickly
@given(indices)
def test_an_interval_contains_every_value(expr):
    lowest, highest = FACTS.interval(expr)
    assert lowest <= values(expr).min() and values(expr).max() <= highest


@quickly
@given(indices, indices)
def test_an_index_proved_in_range_is_in_range(index, size):
    inside = (values(index) >= 0) & (values(index) < values(size))
    assert inside.all() or not FACTS.proves_in_range(index, size)


@quickly
@given(indices)
def test_narrowing_keeps_the_low_bits(expr):
    assert (values(narrowed(expr, FACTS)) == values(build.cast(expr, INT32))).all()


def test_two_spellings_become_one_node():
    spelled = build.floordiv(build.add(build.mul(build.sub(build.add(b, 1), 1), 8), build.add(i, 8)), 4)
    assert simplify(spelled, FACTS) is build.add(build.mul(b, 2), 2)
    assert Affine.of(build.sub(build.mul(3, i), b)).step(i) == 3


def test_a_whole_tile_is_proved_in_range_and_a_ragged_one_is_not():
    position = build.add(build.mul(b, 4), i)
    assert FACTS.proves_in_range(build.mul(b, 4), n)
    assert not FACTS.proves_in_range(position, n)
    assert FACTS.assuming(build.less(build.add(build.mul(b, 4), 3), n)).proves_in_range(position, n)
    assert not FACTS.proves_in_range(build.cast(Var("data", INT32), INDEX), n)


def test_an_offset_within_a_tile_does_not_carry():
    flat = build.add(build.mul(b, 4), i)
    assert simplify(build.floordiv(flat, 8), FACTS) is build.floordiv(b, 2)
    assert simplify(build.floormod(flat, 8), FACTS) is build.add(build.mul(build.floormod(b, 2), 4), i)


divisors = st.sampled_from([2, 3, 4, 6, 8, 12, 2**31]).map(build.index) | st.sampled_from([n, build.add(n, 1), wild])
digits = st.recursive(
    st.sampled_from([n, wild, b, i]) | st.builds(build.add, st.sampled_from([wild, b, i]), st.integers(-5, 5)),
    lambda inner: (
        st.builds(build.apply, st.sampled_from([Op.FLOORDIV, Op.FLOORMOD, Op.MUL]), inner, divisors)
        | st.builds(lambda q, d, r: build.add(build.mul(q, d), r), inner, divisors, inner)
    ),
    max_leaves=4,
)


@pytest.mark.slow
@quickly
@given(digits, divisors, divisors, st.sampled_from([1, -1, 3]))
def test_cutting_and_joining_digits_keeps_the_value(x, low, high, factor):
    quotient, remainder = build.floordiv(x, low), build.floormod(x, low)
    for upper in (quotient, build.floormod(quotient, high), build.floordiv(x, high)):
        joined = build.mul(build.add(build.mul(upper, low), remainder), factor)
        assert (values(simplify(joined, FACTS)) == values(joined)).all()


@pytest.mark.parametrize("amounts", [(1, -1), (2**31 - 1, 5), (-(2**31), -1)])
def test_offsets_of_a_narrow_integer_add_up_and_wrap(amounts):
    first, second = (build.const(amount, INT32) for amount in amounts)
    expr = build.apply(Op.SUB, build.apply(Op.ADD, first, build.cast(wild, INT32)), build.apply(Op.NEG, second))
    assert (values(simplify(expr, FACTS)) == values(expr)).all() and simplify(expr, FACTS).depth < expr.depth


narrow = st.recursive(
    (st.sampled_from([n, wild, b, i]) | st.sampled_from([-3, 1, 2, 7, 30, 32]).map(build.index)).map(
        lambda index: build.cast(index, INT32)
    ),
    lambda inner: st.builds(build.apply, st.sampled_from([Op.SHL, Op.SHR, Op.AND, *OPS[:3]]), inner, inner),
    max_leaves=5,
)


@quickly
@given(narrow)
def test_widening_shifts_and_masks_keeps_the_value(expr):
    assert (values(simplify(build.cast(expr, INDEX), FACTS)) == values(expr)).all()


@quickly
@given(indices, st.sampled_from([1, -1]))
@example(build.sub(build.maximum(build.apply(Op.TRUNCDIV, n, b), b), i), -1)
def test_an_extreme_bounds_every_value_of_the_swept_variables(expr, direction):
    if FACTS.is_exact(expr) and (bound := extreme(Affine.of(expr), direction, frozenset({b, i}), FACTS)):
        low, high = (expr, bound.expr)[::direction]
        assert (values(low) <= values(high)).all() and not bound.expr.variables & {b, i}


def test_digits_have_one_spelling():
    x, facts = Var("x", limits=(0, 999)), Facts().counting([(i, n)])
    div, mod = build.floordiv, build.floormod
    for spelled, plain in [
        (build.add(build.mul(div(x, 6), 6), mod(x, 6)), x),
        (build.add(build.mul(mod(div(x, 3), 5), 3), mod(x, 3)), mod(x, 15)),
        (div(div(x, 3), 5), div(x, 15)),
        (mod(mod(x, 12), 3), mod(x, 3)),
        (div(mod(x, 12), 3), mod(div(x, 3), 4)),
        (div(build.add(build.mul(n, x), i), n), x),
        (build.sub(build.mul(build.add(x, 1), n), n), build.mul(n, x)),
    ]:
        assert simplify(spelled, facts) is simplify(plain, facts)


@pytest.mark.parametrize("op", [Op.ADD, Op.MUL])
def test_simplifying_keeps_a_wide_expression_shallow(op):
    level = [build.floordiv(wild, divisor) if op is Op.ADD else wild for divisor in range(2, 130)]
    while len(level) > 1:
        level = [build.apply(op, *pair) for pair in zip(level[::2], level[1::2], strict=True)]
    simpler = simplify(level[0], FACTS)
    assert simpler.depth < 40 and (values(simpler) == values(level[0])).all()
