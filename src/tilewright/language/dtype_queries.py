"""Questions about element types."""

from __future__ import annotations

from typing import Any

from tilewright.frontend.dtypes import dtype

AnyDType = Any
get_tvm_dtype = dtype


def is_float4(value: object) -> bool:
    """Whether it is a 4-bit float, or a vector of them."""
    return dtype(value).is_float4()


is_float4_e2m1fn = is_float4


def is_float4_e2m1_unpacked(value: object) -> bool:
    """False for every dtype: `T.float4_e2m1_unpacked` is a second name of `T.float4_e2m1fn`."""
    return dtype(value).is_float4_e2m1_unpacked()


def is_f8f6f4_family(value: object) -> bool:
    """Whether it is a float of at most 8 bits, or a vector of them."""
    return dtype(value).startswith(("float8", "float4"))
