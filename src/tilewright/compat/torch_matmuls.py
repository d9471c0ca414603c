"""Computes PyTorch's float16 and bfloat16 products in float32 and rounds once, as a GPU does.

Its own CPU code for those types is about a hundred times slower, which would stall a script's reference check. The
operators replaced here are the ones that `matmul`, `einsum`, `linear`, the convolutions, attention and their
gradients all come down to.
"""

from __future__ import annotations

import warnings
from functools import partial
from typing import Any

_MATMULS = ("mm", "bmm", "addmm", "baddbmm", "addbmm", "mv", "addmv", "dot")
_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_CUDA_ONLY = ("avg_pool3d", "avg_pool3d_backward")
"""PyTorch has these in 16 bits only for CUDA."""
_OPERATORS = (*_MATMULS, "convolution", "convolution_backward", _ATTENTION, f"{_ATTENTION}_backward", *_CUDA_ONLY)

_libraries: list[object] = []
"""PyTorch undoes a library's registrations when it is freed."""


def widen_matmuls(torch: Any) -> None:
    if not hasattr(torch.library, "get_kernel"):  # Before PyTorch 2.9, a replacement cannot call what it replaces.
        return
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)

    def replace(name: str, replacement: Any) -> None:
        original = torch.library.get_kernel(f"aten::{name}", "CPU")
        library.impl(name, partial(replacement, torch, name, original), "CPU", with_keyset=True)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It warns of the replacing.
        for name in _OPERATORS:
            replace(name, _in_float32)
        for name in _MATMULS:
            replace(f"{name}.out", _into_given)
            if "dtype" in getattr(torch.ops.aten, name).overloads():
                library.impl(f"{name}.dtype", partial(_with_out_dtype, torch, name), "CPU")


def _narrow_dtype(torch: Any, operands: tuple[Any, ...]) -> Any:
    """The 16-bit type that the operands share, if they do. PyTorch itself complains of mixed ones."""
    dtypes = {operand.dtype for operand in operands if isinstance(operand, torch.Tensor)}
    return dtypes.pop() if dtypes in ({torch.float16}, {torch.bfloat16}) else None


def _widened(torch: Any, value: Any) -> Any:
    return value.float() if isinstance(value, torch.Tensor) and value.is_floating_point() else value


def _in_float32(torch: Any, name: str, original: Any, keys: Any, /, *args: Any, **keywords: Any) -> Any:
    # Attention's log-sum-exp, its second result and its gradient's sixth operand, is always float32.
    dtype = _narrow_dtype(torch, args[:5])
    if dtype is None:
        return original.call_boxed(keys, *args, **keywords)
    wide_keywords = {keyword: _widened(torch, value) for keyword, value in keywords.items()}
    result = original.call_boxed(keys, *(_widened(torch, arg) for arg in args), **wide_keywords)
    if name == _ATTENTION:
        return result[0].to(dtype), result[1]
    if isinstance(result, tuple):
        return tuple(None if part is None else part.to(dtype) for part in result)
    return result.to(dtype)


def _into_given(torch: Any, name: str, original: Any, keys: Any, /, *args: Any, out: Any, **keywords: Any) -> Any:
    if _narrow_dtype(torch, (*args, out)) is None:
        return original.call_boxed(keys, *args, out=out, **keywords)
    result = getattr(torch, name.removesuffix(".out"))(*args, **keywords)
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)


def _with_out_dtype(torch: Any, name: str, /, *args: Any, **keywords: Any) -> Any:
    """`torch.mm(a, b, out_dtype=torch.float32)`, which PyTorch has only for CUDA."""
    *operands, out_dtype = args
    return getattr(torch, name)(*(_widened(torch, operand) for operand in operands), **keywords).to(out_dtype)
