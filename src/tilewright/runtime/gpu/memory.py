"""An array in a GPU's memory for calls that have no library's allocator, and DLPack's capsules for such memory."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from tilewright.errors import Error
from tilewright.ir.dtypes import BY_NAME
from tilewright.ir.operators import Array
from tilewright.runtime.gpu.driver import DEFAULT_STREAM, Gpu
from tilewright.runtime.views import Unusable, device_view, span
from tilewright.targets.host.abi import DLTensor, dlpack_code


class Memory:
    def __init__(self, gpu: Gpu, size: int) -> None:
        self.address = gpu.allocate(size) if size else 0
        if size:
            weakref.finalize(self, _free, gpu, self.address).atexit = False


def _free(gpu: Gpu, address: int) -> None:
    with suppress(Error):  # A GPU that has faulted frees nothing, and the next call reports that.
        gpu.free(address)


class DeviceArray:
    """All work on it is ordered with the default stream. Other libraries take it through DLPack, without a copy."""

    def __init__(self, gpu: Gpu, shape: Sequence[int], strides: Sequence[int], dtype: np.dtype[Any]) -> None:
        memory = Memory(gpu, span(device_view(0, shape, strides, dtype))[1])
        self.gpu, self.shape, self.dtype = gpu, tuple(shape), dtype
        self.view = device_view(memory.address, shape, strides, dtype, owner=memory)

    def __repr__(self) -> str:
        return f"<{self.dtype}{list(self.shape)} on {self.gpu}>"

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DEVICE_TYPES[self.gpu.vendor], self.gpu.index

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError(f"{self} can be shared, but not copied")
        if stream not in (None, -1, DEFAULT_STREAM):
            self.gpu.order(DEFAULT_STREAM, stream)
        return capsule_of_view(self.view, self.__dlpack_device__(), max_version)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.gpu.vendor != "cuda":
            raise AttributeError("__cuda_array_interface__")
        view = self.view
        address = view.ctypes.data if view.size else 0
        return {**view.__array_interface__, "data": (address, False), "stream": 1}


# DLPack capsules for GPU memory, which NumPy neither reads nor writes.

DLPACK_VENDORS = {2: "cuda", 13: "cuda", 10: "hip"}
"""By DLPack's device type. 13 is managed memory."""
_DEVICE_TYPES = {"cuda": 2, "hip": 10}
DLPACK_VERSION = (1, 1)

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
    if name != b"dltensor_versioned" or ctypes.c_uint32.from_address(address).value != DLPACK_VERSION[0]:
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
