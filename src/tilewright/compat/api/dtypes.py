"""Questions about element types."""

from __future__ import annotations

from typing import Any

from tilewright.compat.device import visible_gpu
from tilewright.compat.gpus import architecture_of
from tilewright.errors import ArgumentError
from tilewright.frontend.dtypes import dtype as Dtype
from tilewright.language.sparse_gemms import columns_per_element, sparse_group

_FP8_FORMATS = {"e4m3": ("float8_e4m3fn", "float8_e4m3fnuz"), "e5m2": ("float8_e5m2", "float8_e5m2fnuz")}
_NEGATIVE_ZERO = 0x80


def map_torch_type(intype: object) -> Any:
    return Dtype(intype).as_torch()


def determine_fp8_type(fp8_format: str = "e4m3", device: object = None) -> Dtype:
    """The type of that format which the GPU multiplies. Only gfx942 uses the `fnuz` ones."""
    if fp8_format not in _FP8_FORMATS:
        raise ArgumentError(f"`fp8_format`: expected one of {', '.join(_FP8_FORMATS)}, got {fp8_format!r}")
    standard, fnuz = _FP8_FORMATS[fp8_format]
    gpu = visible_gpu(device)
    return Dtype(fnuz if gpu and architecture_of(gpu) == "gfx942" else standard)


def determine_torch_fp8_type(fp8_format: str = "e4m3", device: object = None) -> Any:
    return determine_fp8_type(fp8_format, device).as_torch()


def is_float8_dtype(dtype: object) -> bool:
    """Whether it is one of PyTorch's 8-bit floats that have a sign."""
    return str(dtype).startswith(("torch.float8_e4m3", "torch.float8_e5m2"))


def fp8_remove_negative_zeros_(tensor: Any) -> None:
    bits = tensor.view(Dtype("uint8").as_torch())
    bits[(bits == _NEGATIVE_ZERO) & (tensor.float() == 0)] = 0


GROUP_CONFIG = {
    kind: sparse_group(kind)
    for kind in map(Dtype, ("float32", "float16", "bfloat16", "int8", "uint8", "float8_e4m3", "float8_e5m2"))
}
"""How many elements a sparse GEMM keeps, of a group of how many. A group's positions take four bits."""


def get_e_factor(a_dtype: object, meta_dtype: object) -> int:
    """The dense columns that one element of the metadata describes."""
    if (kind := Dtype(a_dtype)) not in GROUP_CONFIG:
        raise ArgumentError(f"`a_dtype`: expected one of {', '.join(GROUP_CONFIG)}, got {kind}")
    return columns_per_element(kind, Dtype(meta_dtype))


def get_e_replicate_factor(a_dtype: object) -> int:
    return 1 if Dtype(a_dtype).bits <= 8 else 2
