"""Neither calls nor discarded kernels leave memory behind."""

import ctypes
import gc
import itertools
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from programs import add

import tilewright as tw
import tilewright.language as T

pytestmark = pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="asks glibc")


class _Heap(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in "a b c d mapped e f used g h".split()]  # noqa: SIM905


@pytest.fixture(autouse=True)
def quick_collections():
    """They need not look at all that earlier tests have imported."""
    gc.freeze()
    yield
    gc.unfreeze()


def in_use():
    """Bytes from `malloc`, Python's small blocks, and executable mappings' bytes."""
    gc.collect()
    sys._clear_type_cache()
    heap = ctypes.CFUNCTYPE(_Heap)(("mallinfo2", ctypes.CDLL(None)))()
    spans = [line.split()[0].split("-") for line in Path("/proc/self/maps").read_text().splitlines() if "xp " in line]
    code = sum(int(end, 16) - int(start, 16) for start, end in spans)
    return np.array([heap.used + heap.mapped, sys.getallocatedblocks(), code])


def assert_grows_at_most(limits, action, count):
    """A leak shows in every run of `count` actions. A table that the process shares grows in one, and then has room."""
    numbers, growths = itertools.count(), []
    for number in itertools.islice(numbers, max(count // 10, 3)):
        action(number)
    for _ in range(3):
        before = in_use()
        for number in itertools.islice(numbers, count):
            action(number)
        growths.append(in_use() - before)
        if (np.min(growths, axis=0) <= limits).all():
            return
    pytest.fail(f"the memory grew by {growths}, and {limits} is allowed")


@tw.jit
def scaled(X, factor: T.float32):
    N = T.const("N")
    X: T.Tensor(N, "float32")
    Y = T.empty(N, "float32")
    with T.Kernel(1):
        assert factor >= 0
        for i in T.Parallel(N):
            Y[i] = X[i] * factor
    return Y


@pytest.mark.parametrize("count", [5000, pytest.param(1_000_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("library", [np, torch])
def test_calls_leak_nothing(library, count):
    x = library.ones(8, dtype=library.float32)

    def call(number):
        assert scaled(x, number * 1.0)[7] == number
        if number % 20 == 0:
            scaled(x, np.float32(2))  # The checks in Python convert this.
            for bad in ((x, -1.0), (x, "two"), (x[None], 1.0)):
                with pytest.raises(tw.Error):
                    scaled(*bad)

    references = sys.getrefcount(x)
    assert_grows_at_most([16_000, 200, 0], call, count)
    assert sys.getrefcount(x) == references


@pytest.mark.parametrize("count", [20, pytest.param(1000, marks=pytest.mark.slow)])
def test_discarded_kernels_leak_nothing(count):
    x = np.ones(2000, "f")  # Of one size, as NumPy keeps freed memory for each small size.

    def use(number):
        assert (tw.compile(add(len(x), block=number + 1), -1)(x, x) == 2).all()

    # llvmlite never frees the 1.5 KB of callbacks that it makes for each pass builder, and a kernel takes two.
    assert_grows_at_most([100_000 + 3_100 * count, 1000, 0], use, count)


def test_a_discarded_gpu_kernel_is_freed():
    kernel, x = tw.compile(add(8), -1, target="sim:sm_80"), np.ones(8, "f")
    kernel(x, x)
    executable = weakref.ref(kernel._executable)
    del kernel
    gc.collect()
    assert executable() is None


def test_a_leak_would_be_noticed():
    kept = []
    with pytest.raises(pytest.fail.Exception, match="grew"):
        assert_grows_at_most([16_000, 200, 0], lambda _: kept.append(bytearray(1000)), 100)
