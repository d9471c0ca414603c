"""The kinds of GPU array that a call may be given: where one is, which stream it belongs to, and how to make another.

PyTorch and CuPy are known by name, and never imported here. Any other array speaks through one of two protocols.
"""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, ClassVar

import numpy as np

from tilewright.ir.dtypes import DType
from tilewright.ir.operators import Array
from tilewright.runtime.arrays import Unusable, host_view, is_cupy, is_torch, torch_element_type
from tilewright.runtime.autograd import observer_test
from tilewright.runtime.gpu import capsules
from tilewright.runtime.gpu.cuda import CudaGpu
from tilewright.runtime.gpu.driver import DEFAULT_STREAM, Gpu
from tilewright.runtime.gpu.memory import DeviceArray
from tilewright.runtime.gpu.places import Place
from tilewright.runtime.gpu.views import device_view, span

Sizes = tuple[int, ...]
_LEGACY_STREAM = 1
"""The protocols' name for NVIDIA's default stream."""


class Library(ABC):
    @abstractmethod
    def place(self, array: Any) -> Place | None:
        """None unless it is on a GPU."""

    @abstractmethod
    def view(self, array: Any, stream: int | None = None) -> Array:
        """`stream` is where it will be used, for a library that does its own ordering.

        None means the default stream. DLPack's -1 would ask for no ordering, but some libraries take it for a handle.
        """

    @abstractmethod
    def stream(self, array: Any, index: int) -> int | None:
        """That on which the library's work on the array is ordered, if it tells."""

    def allocator(self, example: Any, gpu: Gpu, shape: Sizes, strides: Sizes, dtype: DType) -> Callable[[], Any]:
        """Makes uninitialised arrays. `strides` are in elements."""
        new = partial(DeviceArray, gpu, shape, [step * dtype.bytes for step in strides], dtype.numpy)
        if hasattr(example, "__array_namespace__"):
            return lambda: example.__array_namespace__().from_dlpack(new())
        return new


class KnownLibrary(Library):
    """One whose calls can be replayed. Its members are Python source, in which {0} is the array."""

    address: ClassVar[str]
    layout: ClassVar[str]
    room: ClassVar[str | None] = None
    """The bytes from the first element to the end of its memory, where that can shrink."""
    is_observed: ClassVar[str] = "False"
    """Whether the library may be recording the call."""
    on_write: ClassVar[str] = "pass"

    def names(self) -> dict[str, Any]:
        """The globals of that source."""
        return {}

    @abstractmethod
    def stream_finder(self) -> Callable[[int], int]:
        """From a GPU's index to the current stream."""

    def stream(self, array: object, index: int) -> int:
        return self.stream_finder()(index)


def torch_vendor() -> str | None:
    """What the imported PyTorch is built for. A build for ROCm calls its device "cuda" too."""
    version = getattr(sys.modules.get("torch"), "version", None)
    return version and ("hip" if version.hip else "cuda" if version.cuda else None)


class _PyTorch(KnownLibrary):
    address = "{0}.data_ptr()"
    layout = "{0}.shape, {0}.stride(), {0}.dtype, {0}.get_device(), {0}.is_neg(), {0}.requires_grad and grad()"
    room = "{0}.untyped_storage().nbytes() - {0}.storage_offset() * {0}.itemsize"
    is_observed = "is_observed()"
    on_write = "increment_version({0})"

    def place(self, array: Any) -> Place | None:
        return Place(torch_vendor() or "cuda", array.get_device()) if array.is_cuda else None

    def view(self, array: Any, stream: int | None = None) -> Array:
        dtype = torch_element_type(array)
        return device_view(array.data_ptr(), array.shape, [step * dtype.bytes for step in array.stride()], dtype.numpy)

    def names(self) -> dict[str, Any]:
        torch = sys.modules["torch"]
        bump = torch.autograd.graph.increment_version
        return {"grad": torch.is_grad_enabled, "is_observed": observer_test(), "increment_version": bump}

    def stream_finder(self) -> Callable[[int], int]:
        torch = sys.modules["torch"]
        # The public way builds an object, which takes longer than all the rest of a call.
        quick: Callable[[int], int] | None = getattr(torch._C, "_cuda_getCurrentRawStream", None)
        return quick or (lambda index: int(torch.cuda.current_stream(index).cuda_stream))

    def allocator(self, example: Any, gpu: Gpu, shape: Sizes, strides: Sizes, dtype: DType) -> Callable[[], Any]:
        torch = sys.modules["torch"]
        device = torch.device("cuda", gpu.index)
        return partial(torch.empty_strided, shape, strides, dtype=getattr(torch, dtype.name), device=device)


class _CuPy(KnownLibrary):
    address = "{0}.data.ptr"
    layout = "{0}.shape, {0}.strides, {0}.dtype, {0}.data.device_id"

    @property
    def vendor(self) -> str:
        return "hip" if sys.modules["cupy"].cuda.runtime.is_hip else "cuda"

    def place(self, array: Any) -> Place:
        return Place(self.vendor, array.data.device_id)

    def view(self, array: Any, stream: int | None = None) -> Array:
        return device_view(array.data.ptr, array.shape, array.strides, array.dtype)

    def stream_finder(self) -> Callable[[int], int]:
        current = sys.modules["cupy"].cuda.get_current_stream
        return lambda index: current(index).ptr

    def allocator(self, example: Any, gpu: Gpu, shape: Sizes, strides: Sizes, dtype: DType) -> Callable[[], Any]:
        cupy, steps = sys.modules["cupy"], tuple(step * dtype.bytes for step in strides)
        _, size = span(device_view(0, shape, steps, dtype.numpy))

        def allocate() -> Any:
            with cupy.cuda.Device(gpu.index):
                return cupy.ndarray(shape, dtype.numpy, cupy.cuda.alloc(size), steps)

        return allocate


class _Own(Library):
    def place(self, array: DeviceArray) -> Place:
        return Place(array.gpu.vendor, array.gpu.index)

    def view(self, array: DeviceArray, stream: int | None = None) -> Array:
        return array.view

    def stream(self, array: object, index: int) -> int:
        return DEFAULT_STREAM


class _ArrayInterface(Library):
    def place(self, array: Any) -> Place | None:
        address, _ = array.__cuda_array_interface__["data"]
        index = CudaGpu.index_of(address) if address else CudaGpu.current_index()
        return None if index is None else Place("cuda", index)

    def view(self, array: Any, stream: int | None = None) -> Array:
        interface = array.__cuda_array_interface__
        if interface.get("mask") is not None:
            raise Unusable("a masked array")
        (address, is_read_only), dtype = interface["data"], np.dtype(interface["typestr"])
        if dtype.kind == "V" and isinstance(getattr(array, "dtype", None), np.dtype):  # It cannot spell bfloat16.
            dtype = array.dtype
        shape, strides = interface["shape"], interface.get("strides")
        return device_view(address, shape, strides, dtype, is_writable=not is_read_only, owner=array)

    def stream(self, array: Any, index: int) -> int | None:
        stream: int | None = array.__cuda_array_interface__.get("stream")
        return DEFAULT_STREAM if stream == _LEGACY_STREAM else stream


class _DLPack(Library):
    def place(self, array: Any) -> Place | None:
        kind, index = array.__dlpack_device__()
        return Place(capsules.VENDORS[kind], index) if kind in capsules.VENDORS else None

    def view(self, array: Any, stream: int | None = None) -> Array:
        if stream == DEFAULT_STREAM and capsules.VENDORS[array.__dlpack_device__()[0]] == "cuda":
            stream = _LEGACY_STREAM
        try:
            try:
                capsule = array.__dlpack__(stream=stream, max_version=capsules.VERSION)
            except TypeError:  # From before DLPack 1.0.
                capsule = array.__dlpack__(stream=stream)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise Unusable(f"a {type(array).__name__} that cannot be exported ({error})") from error
        return capsules.view_of_capsule(capsule)

    def stream(self, array: object, index: int) -> None:
        return None


_PYTORCH, _CUPY, _OWN, _INTERFACE, _DLPACK = _PyTorch(), _CuPy(), _Own(), _ArrayInterface(), _DLPack()


def library_of(thing: object) -> Library | None:
    """None for what cannot be on a GPU."""
    if is_torch(thing):
        return _PYTORCH
    if is_cupy(thing):
        return _CUPY
    if isinstance(thing, DeviceArray):
        return _OWN
    if thing is None or isinstance(thing, np.ndarray | np.generic | int | float | type):
        return None
    try:
        interface = getattr(thing, "__cuda_array_interface__", None)
    except (RuntimeError, TypeError, ValueError):  # As some do for a dtype that it cannot spell.
        interface = None
    has_dlpack = hasattr(thing, "__dlpack_device__")
    if interface is not None and (interface.get("stream") is not None or not has_dlpack):
        return _INTERFACE
    return _DLPACK if has_dlpack else None


def default_library(vendor: str) -> Library:
    """For arrays that have no example: one that the program has imported, if it is built for this vendor."""
    if torch_vendor() == vendor:
        return _PYTORCH
    return _CUPY if sys.modules.get("cupy") and _CUPY.vendor == vendor else _OWN


def place_of(thing: object) -> Place | None:
    library = library_of(thing)
    return library.place(thing) if library else None


def first_place(things: Iterable[object]) -> Place | None:
    return next(filter(None, map(place_of, things)), None)


def view_anywhere(thing: object) -> Array:
    """For its shape, strides and dtype only."""
    library = library_of(thing)
    return library.view(thing) if library and library.place(thing) else host_view(thing)
