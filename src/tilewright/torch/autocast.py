"""The casts that `torch.autocast` makes for PyTorch's own operators. A graph records them as it does any others."""

from __future__ import annotations

from typing import Any

import torch

is_on = torch._C._is_any_autocast_enabled

_ELIGIBLE = (torch.float32, torch.float16, torch.bfloat16)


def dtype_for(tensor: Any) -> Any:
    """Autocast's dtype on the tensor's device. None where it is off, or leaves such a tensor alone."""
    if not _is_eligible(tensor) or tensor.is_meta or not torch.is_autocast_enabled(tensor.device.type):
        return None
    return torch.get_autocast_dtype(tensor.device.type)


def lowered(*tensors: Any) -> list[Any]:
    """As for a GEMM, a convolution or attention."""
    return cast(dtype_for(tensors[0]), *tensors)


def widened_on_gpu(x: Any, *parameters: Any) -> list[Any]:
    """As for a norm or a softmax, which gives float32 on a GPU and the dtype of `x` on a CPU."""
    if dtype_for(x) is None:
        return [x, *parameters]
    return cast(x.dtype if x.device.type == "cpu" else torch.float32, x, *parameters)


def cast(dtype: Any, *tensors: Any) -> list[Any]:
    return [tensor.to(dtype) if dtype is not None and _is_eligible(tensor) else tensor for tensor in tensors]


def _is_eligible(tensor: Any) -> bool:
    return isinstance(tensor, torch.Tensor) and tensor.dtype in _ELIGIBLE
