"""Vendor-specific names."""

import pytest
from helpers import refused

import tilewright as tw
import tilewright.language as T


@pytest.mark.parametrize("name", ["ClusterKernel", "tma_load", "CUDASourceCodeKernel", "ptx_mma"])
def test_vendor_specific_names_resolve_and_are_refused(name):
    function = getattr(T, name)
    with refused(f"`T.{name}` is not supported: it needs"):

        @T.prim_func
        def kernel():
            with T.Kernel(1):
                function(1)  # here


def test_a_refused_name_may_stand_in_an_annotation_or_be_a_base_class():
    class Scheduler(T.BaseTileScheduler):
        def step(self, count: T.IterVar | int): ...

    for use in (Scheduler, T.axis.spatial, lambda: isinstance(1, T.Call), T.eager.builder.Builder, T.float6_e2m3fn):
        with pytest.raises(tw.CompileError, match="is not supported: it needs"):
            use()


def test_a_name_resolves_through_a_submodule_and_inside_a_class():
    class Kernels:
        exp = T.__exp

    assert (Kernels.exp, T.dtypes.float16, T.tir.op.exp) == (T.exp, T.float16, T.exp)
