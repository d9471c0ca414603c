"""The arrays that a call may be given, seen as NumPy arrays over the same memory. PyTorch is never imported here."""

from __future__ import annotations

import ctypes
import mmap
import sys
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from tilewright.ir.dtypes import BY_NAME, DType
from tilewright.ir.operators import Array

_HUGE_PAGE = 2 << 20


class Unusable(Exception):
    """An argument is not an array in the host's memory. The message says what it is instead."""


def is_torch(thing: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(thing, torch.Tensor)


def is_cupy(thing: object) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(thing, cupy.ndarray)


def is_masked(thing: object) -> bool:
    """Whether some of its elements stand for no value."""
    masked = sys.modules.get("numpy.ma")
    return masked is not None and isinstance(thing, masked.MaskedArray) and bool(masked.is_masked(thing))


def host_view(thing: Any) -> Array:
    if isinstance(thing, np.ndarray):
        if is_masked(thing):
            raise Unusable("an array with masked elements (use `.filled(value)`)")
        return thing.view(np.ndarray)
    if is_torch(thing):
        return _view_of_torch(thing)
    if isinstance(thing, np.generic):
        raise Unusable("a NumPy scalar")
    if not hasattr(thing, "__dlpack__"):
        raise Unusable("None" if thing is None else f"a {type(thing).__name__}")
    try:
        return np.from_dlpack(thing)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise Unusable(f"a {type(thing).__name__} that is not in the CPU's memory ({error})") from error


def torch_element_type(tensor: Any) -> DType:
    """That of a tensor on any device, if its memory simply holds its elements."""
    name = str(tensor.dtype).removeprefix("torch.")
    name = "uint8" if name == "float4_e2m1fn_x2" else name
    if tensor.layout is not sys.modules["torch"].strided or tensor.is_nested:
        raise Unusable(f"a {'nested' if tensor.is_nested else tensor.layout} tensor")
    if name not in BY_NAME:
        raise Unusable(f"a tensor of dtype {name}")
    if tensor.is_neg():
        raise Unusable("a lazily negated view (use `.resolve_neg()`)")
    require_memory(tensor)
    return BY_NAME[name]


def require_memory(tensor: Any) -> None:
    """A tensor keeps its shape when its storage is freed or shrunk, and a wrapper has a storage with no address."""
    try:
        storage = tensor.untyped_storage()
        address, size = tensor.data_ptr() and storage.data_ptr(), storage.nbytes()
    except (RuntimeError, TypeError) as error:
        raise Unusable(f"a {type(tensor).__name__} whose memory cannot be reached") from error
    if tensor.numel():
        last = sum((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True))
        if not address or (tensor.storage_offset() + last + 1) * tensor.itemsize > size:
            freed = f"a tensor whose storage has been shrunk to {size} bytes"
            raise Unusable(freed if address else "a tensor that has no memory")


def _view_of_torch(tensor: Any) -> Array:
    """`tensor.numpy()` would make the storage unresizable for good."""
    if tensor.device.type != "cpu":
        raise Unusable(f"a tensor on the device {tensor.device}")
    dtype = torch_element_type(tensor)
    strides = [step * dtype.bytes for step in tensor.stride()]
    return view_at(tensor.data_ptr(), tensor.shape, strides, dtype.numpy, owner=tensor.untyped_storage())


def view_at(
    address: int,
    shape: Sequence[int],
    strides: Sequence[int] | None,
    dtype: np.dtype[Any],
    *,
    is_writable: bool = True,
    owner: object = None,
) -> Array:
    """`strides` are in bytes, and None means row-major. The view keeps `owner` alive."""
    interface = {
        "version": 3,
        "data": (address or 256, not is_writable),  # An empty array may have no address, which NumPy refuses.
        "shape": tuple(shape),
        "strides": None if strides is None else tuple(strides),
        "typestr": f"|V{dtype.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(dtype)


def new_like_kind(example: object, shape: tuple[int, ...], dtype: DType, is_zeroed: bool = False) -> Any:
    """A PyTorch tensor if `example` is one, and otherwise a NumPy array."""
    if type(example) is not np.ndarray and is_torch(example):
        tensor = empty_tensor(shape, getattr(sys.modules["torch"], dtype.name), "cpu")
        return tensor.zero_() if is_zeroed else tensor
    return (np.zeros if is_zeroed else np.empty)(shape, dtype.numpy)


def empty_tensor(shape: tuple[int, ...], dtype: object, device: object) -> Any:
    """A large tensor asks for huge pages, as NumPy's arrays do: faulting in small ones outlasts most kernels."""
    tensor = sys.modules["torch"].empty(shape, dtype=dtype, device=device)
    if tensor.nbytes >= 2 * _HUGE_PAGE and sys.platform == "linux" and tensor.is_cpu:
        start = -(-tensor.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE
        size = (tensor.data_ptr() + tensor.nbytes - start) // _HUGE_PAGE * _HUGE_PAGE
        ctypes.pythonapi.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
    return tensor


def as_torch(array: Array) -> Any:
    """A PyTorch tensor over a NumPy array's memory."""
    torch = sys.modules["torch"]
    return torch.from_numpy(array.view(f"int{8 * array.itemsize}")).view(getattr(torch, array.dtype.name))
