"""Operators are tested in float64's light, on every target."""

import pytest

from tilewright.ops import dispatch, families


@pytest.fixture(autouse=True)
def fresh_kernels():
    """A kernel for an emulated instruction set must not outlive the test that enabled it."""
    yield
    dispatch.compiled.cache_clear()
    dispatch._plans.clear()
    families._families.clear()
