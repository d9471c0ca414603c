"""Divisors against brute force."""

import pytest
from nests import ROUNDS, nests

from tilewright.analysis.divisibility import Divisors
from tilewright.ir import build
from tilewright.ir.dtypes import INDEX, INT8, INT32, UINT32
from tilewright.ir.expressions import Var


@pytest.mark.parametrize("count", ROUNDS)
def test_a_divisor_divides_every_value(count):
    found = 0
    for nest in nests(count):
        size, bound, value = Var("size"), Var("bound"), build.mul(nest.integer(2), 4)
        nest.values = {size: nest.of(nest.integer(0)) * 8, bound: nest.of(value), **nest.values}
        divisor = Divisors({size: 8}, {bound: value}.get)
        for dtype in (INDEX, INDEX, INDEX, INT32, UINT32, INT8) * 4:
            expr = nest.integer(nest.pick.randint(1, 4), dtype)
            found += divisor(expr) > 1
            assert not any(each % divisor(expr) for each in set(nest.of(expr).tolist())), expr
    assert found > count
