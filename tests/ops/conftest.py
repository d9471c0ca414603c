"""Operators are tested in float64's light, on every target."""

import pytest

from tilewright.ops import dispatch, families


@pytest.fixture(autouse=True)
def fresh_kernels():
    """Some tests count compiles, and a kernel for an emulated instruction set must not outlive its test."""
    forget_kernels()
    yield
    forget_kernels()


def forget_kernels():
    dispatch.compiled.cache_clear()
    dispatch._plans.clear()
    families._histories.clear()
