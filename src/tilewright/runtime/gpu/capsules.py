"""DLPack capsules for GPU memory, which NumPy neither reads nor writes."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from tilewright.ir.dtypes import BY_NAME
from tilewright.ir.operators import Array
from tilewright.runtime.views import Unusable, device_view
from tilewright.targets.host.dlpack import DLTensor, dlpack_code

VENDORS = {2: "cuda", 13: "cuda", 10: "hip"}
"""By DLPack's device type. 13 is managed memory."""
DEVICE_TYPES = {"cuda": 2, "hip": 10}
VERSION = (1, 1)

_DTYPES = {dlpack_code(dtype): dtype for dtype in BY_NAME.values()}
_FLAGS_OFFSET, _TENSOR_OFFSET = 24, 32
_READ_ONLY, _IS_COPIED = 1, 2

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _contents(capsule: object) -> tuple[Any, int]:
    """The tensor, and its flags."""
    name = _name_of(capsule)
    address = _pointer_of(capsule, name)
    if name == b"dltensor":
        return DLTensor.from_address(address), 0
    if name != b"dltensor_versioned" or ctypes.c_uint32.from_address(address).value != VERSION[0]:
        raise Unusable("a DLPack capsule of an unknown version")
    return DLTensor.from_address(address + _TENSOR_OFFSET), ctypes.c_uint64.from_address(address + _FLAGS_OFFSET).value


def view_of_capsule(capsule: object) -> Array:
    """The capsule is not marked as used, so it frees the tensor itself once the view is gone."""
    tensor, flags = _contents(capsule)
    if tensor.dtype not in _DTYPES:
        raise Unusable(f"an array of DLPack's type {tensor.dtype & 255}, with {tensor.dtype >> 8 & 255} bits")
    dtype, numbers = _DTYPES[tensor.dtype], ctypes.c_int64 * tensor.rank
    shape = list(numbers.from_address(tensor.shape)) if tensor.rank else []
    strides = [step * dtype.bytes for step in numbers.from_address(tensor.strides)] if tensor.strides else None
    is_writable = not flags & (_READ_ONLY | _IS_COPIED)
    address = (tensor.data or 0) + tensor.offset
    return device_view(address, shape, strides, dtype.numpy, is_writable=is_writable, owner=capsule)


def capsule_of_view(view: Array, device: tuple[int, int], max_version: tuple[int, int] | None) -> object:
    """NumPy makes one for the bits, with a deleter that lets go of the view. Only its labels need changing."""
    bits: Any = view.view(f"u{view.itemsize}", np.ndarray)
    capsule = bits.__dlpack__(max_version=max_version) if max_version else bits.__dlpack__()
    tensor, _ = _contents(capsule)
    (tensor.device, tensor.device_number), tensor.dtype = device, dlpack_code(BY_NAME[view.dtype.name])
    return capsule
