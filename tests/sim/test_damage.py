"""Damaged text gives one of our errors or some result."""

from contextlib import suppress

import pytest
from damage import damaged_text, refusals
from sim.triton_checks import FIXTURES, check

LONGER = ["matmul_split_sm90.ptx", "atomics_sm90.ptx", "layer_norm_gfx950.s"]


@pytest.mark.parametrize(
    "name", ["softmax_sm80.ptx", "softmax_gfx942.s", *(pytest.param(name, marks=pytest.mark.slow) for name in LONGER)]
)
def test_random_damage_raises_only_our_errors(name):
    def run(code):
        with suppress(AssertionError):  # a wrong result
            check(f"{heading}\n{code}")

    heading, code = (FIXTURES / name).read_text().split("\n", 1)
    assert 20 < refusals(run, damaged_text, code, range(50)) < 50
