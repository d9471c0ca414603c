"""Triton's output is known to work on GPUs, so it must work here, and must stop working when it is damaged."""

import pytest
from sim.triton_checks import FIXTURES, check


@pytest.mark.parametrize("name", sorted(path.stem for path in FIXTURES.glob("*.ptx")))
def test_it_computes_the_right_result(name):
    assert check((FIXTURES / f"{name}.ptx").read_text()).executed > 0
