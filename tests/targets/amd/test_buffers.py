"""Buffer instructions: their cache bits, and the reach of their offsets."""

import re

import numpy as np
import pytest
from gpus import executed, simulate
from helpers import assert_same, whole

import tilewright as tw
import tilewright.language as T

AMD = "sim:gfx942"


@T.prim_func
def doubled(X: T.Tensor(1000), Out: T.Tensor(1000)):
    with T.Kernel(2) as b:
        for i in T.Parallel(512):
            Out[b * 512 + i] = 2 * X[b * 512 + i]


@pytest.mark.parametrize(("policy", "load", "store"), [("ca", "sc0", ""), ("cg", "sc1", ""), ("cs", "nt", "nt")])
def test_a_cache_policy_sets_its_bits_and_an_edge_needs_no_branch(policy, load, store):
    kernel = tw.compile(doubled, -1, target=AMD, schedule=tw.Schedule(load_cache=policy, store_cache=policy))
    assert_same(kernel(x := whole(1000)), 2 * x)
    source = kernel.get_kernel_source()
    assert set(re.findall(r"buffer_(load|store)_dwordx4 .* offen *(.*)", source)) == {("load", load), ("store", store)}
    assert "s_cbranch" not in source


def test_a_tensor_that_is_too_long_gets_64_bit_addresses():
    rows, stride = T.dynamic("rows"), T.dynamic("stride", "int64")

    @T.prim_func
    def kernel(X: T.StridedTensor((rows, 16), (stride, 1), "uint8"), Out: T.Tensor((8, 16), "uint8")):
        with T.Kernel(1, threads=64):
            T.copy(X[0, 0], Out)

    compiled, memory = tw.compile(kernel, -1, target=AMD), np.zeros((8, 1 << 29), np.uint8)  # Few pages are touched.
    near, far = np.arange(128, dtype=np.uint8).reshape(8, 16), memory[:, :16]
    far[:] = near
    for x, instruction in ((near, "buffer_load"), (far, "global_load")):
        found, statistics = simulate(compiled, x)
        assert_same(found, x)
        assert executed(statistics, instruction) == executed(statistics, "(buffer|global)_load") > 0


def test_offsets_that_fall_or_come_from_data():
    @T.prim_func
    def kernel(X: T.Tensor(128), Places: T.Tensor(64, "int64"), Out: T.Tensor((2, 64))):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(64):
                Out[0, i] = X[70 - i] + X[71 - i]
                Out[1, i] = X[Places[i] + 3]

    x, places = np.arange(1, 129, dtype=np.float32), np.resize([-4, -3, 0, 124, 125, 1 << 30, 1 << 32, -1 << 40], 64)
    gathered = np.resize([0, 1, 4, 128, 0, 0, 0, 0], 64).astype("f")
    assert_same(tw.compile(kernel, -1, target=AMD)(x, places), [x[70:6:-1] + x[71:7:-1], gathered])
