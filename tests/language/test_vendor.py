"""Vendor-specific names."""

import pytest
from helpers import refused

import tilewright.language as T


@pytest.mark.parametrize("name", ["alloc_barrier", "tma_copy", "tcgen05_gemm", "CUDASourceCodeKernel", "ptx_mma"])
def test_vendor_specific_names_resolve_and_are_refused(name):
    function = getattr(T, name)
    with refused(f"T.{name} is not supported: it needs"):

        @T.prim_func
        def kernel():
            with T.Kernel(1):
                function(1)  # here
