"""Conversions that must round once."""

import numpy as np
import pytest
from helpers import elementwise

import tilewright as tw


@pytest.mark.parametrize(("dtype", "top", "sign"), [("int64", 62, 1), ("int64", 62, -1), ("uint64", 63, 1)])
def test_a_long_integer_rounds_once_to_bfloat16(dtype, top, sign):
    low, step = 2**top, 2 ** (top - 7)
    cases = {low + step // 2 + 1: low + step, low + step // 2: low, low + 3 * step // 2 - 1: low + step, 257: 256}
    kernel, *arrays = elementwise(lambda a: a.astype("bfloat16"), np.array([sign * x for x in cases], dtype))
    assert [int(x) for x in tw.compile(kernel, -1)(*arrays).astype("float64")] == [sign * x for x in cases.values()]
