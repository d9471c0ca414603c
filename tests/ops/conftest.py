"""Operators are tested in float64's light, on every target."""

import pytest

from tilewright.ops import dispatch


@pytest.fixture(autouse=True)
def fresh_kernels():
    """A kernel for an emulated instruction set must not outlive the test that enabled it."""
    yield
    dispatch.compiled.cache_clear()
    dispatch._plans.clear()


def pytest_configure(config):
    config.addinivalue_line("markers", "slow_on(*targets): the test is slow on these targets, and usual on the others")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """An operator is one program for all targets, so a costly one need not be compiled for each in the usual run."""
    for item in items:
        if (mark := item.get_closest_marker("slow_on")) and item.callspec.params["target"] in mark.args:
            item.add_marker(pytest.mark.slow)
