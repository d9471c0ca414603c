"""The one adapter for every kind of array: where it is, its memory as a NumPy view, and how to make another.

NumPy, PyTorch and CuPy are known by name, and the last two are never imported here. Any other array speaks through
DLPack or CUDA's array interface.
"""

from __future__ import annotations

import ctypes
import math
import mmap
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import cache, partial
from operator import methodcaller
from typing import Any, ClassVar

import numpy as np

from tilewright.config import defaults
from tilewright.ir.dtypes import BY_NAME, DType
from tilewright.ir.operators import Array
from tilewright.runtime.gpu.cuda import CudaGpu
from tilewright.runtime.gpu.driver import DEFAULT_STREAM, Gpu
from tilewright.runtime.gpu.memory import DLPACK_VENDORS, DLPACK_VERSION, DeviceArray, view_of_capsule
from tilewright.runtime.gpu.places import Place, gpu_at
from tilewright.runtime.views import Unusable, device_view, element_strides, span, view_at

Sizes = tuple[int, ...]
Step = Callable[[Any], Any]

_HUGE_PAGE = 2 << 20
_LEGACY_STREAM = 1
"""The protocols' name for NVIDIA's default stream."""


class Library:
    def place(self, array: Any) -> Place | None:
        """None unless it is on a GPU."""
        return None

    def host_view(self, array: Any) -> Array:
        if not hasattr(array, "__dlpack__"):
            raise Unusable(f"a {type(array).__name__}")
        try:
            return np.from_dlpack(array)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise Unusable(f"a {type(array).__name__} that is not in the CPU's memory ({error})") from error

    def gpu_view(self, array: Any, stream: int | None = None) -> Array:
        """Describes an array that is on a GPU. `stream` is where it will be used, for a library that does its own
        ordering.

        None means the default stream. DLPack's -1 would ask for no ordering, but some libraries take it for a handle.
        """
        raise Unusable(f"a {type(array).__name__} that is not on a GPU")

    def stream(self, array: Any, index: int) -> int | None:
        """The stream on which the library orders its work on the array, or None if it does not say."""
        return None

    def gpu_allocator(self, example: Any, gpu: Gpu, shape: Sizes, strides: Sizes, dtype: DType) -> Callable[[], Any]:
        """Makes uninitialised arrays. `strides` are in elements."""
        new = partial(DeviceArray, gpu, shape, [step * dtype.bytes for step in strides], dtype.numpy)
        if hasattr(example, "__array_namespace__"):
            return lambda: example.__array_namespace__().from_dlpack(new())
        return new

    def copy(self, array: Any) -> Any:
        """With the same strides, which a strided parameter insists on."""
        if place := self.place(array):
            return to_gpu(to_host(array), gpu_at(place), array)
        return np.from_dlpack(array).copy()


class NamedLibrary(Library, ABC):
    """One whose arrays the operators take, and can also reshape and copy. The defaults suit NumPy's interface."""

    @abstractmethod
    def whereabouts(self, array: Any) -> str:
        """For messages. Arrays that can be used together have the same."""

    def layout(self, array: Any) -> tuple[Sizes, Sizes | None, str]:
        """The shape, the strides in elements, and the dtype's name. Strides that no kernel can take are None."""
        dtype = array.dtype.name if array.dtype.isnative else f"byte-swapped {array.dtype.name}"
        size = max(array.itemsize, 1)
        is_usable = not any(stride < 0 or stride % size for stride in array.strides)
        return array.shape, tuple(stride // size for stride in array.strides) if is_usable else None, dtype

    def is_dense(self, array: Any) -> bool:
        return True

    def dtype(self, example: Any, name: str) -> Any:
        return example.dtype if example.dtype.name == name else np.dtype(name)

    @abstractmethod
    def allocator(self, example: Any, shape: Sizes, dtype: str) -> Callable[[], Any]:
        """Makes uninitialised row-major arrays where `example` is."""

    def reshaper(self, shape: Sizes) -> Step:
        """Makes views of a shape that needs no copy."""
        return methodcaller("reshape", shape)

    def reinterpreted(self, array: Any, dtype: Any, is_written: bool) -> Any:
        return array.view(dtype)

    def beside(self, example: Any, table: Array) -> Any:
        """A NumPy array of constants, where a kernel that takes `example` can read it."""
        return table

    def adopted(self, example: Any, array: Array) -> Any:
        """The same as an array of this library, as an operator wants. On the host it shares the memory."""
        return self.beside(example, array)

    @abstractmethod
    def contiguous(self, array: Any) -> Any: ...

    @abstractmethod
    def assign(self, target: Any, source: Any) -> None: ...


class ReplayableLibrary(NamedLibrary):
    """One whose calls can be replayed. Its members are Python source, in which {0} is the array."""

    address: ClassVar[str]
    key: ClassVar[str]
    """All that the guards see of it, but for its address."""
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
        """A function from a GPU's index to its current stream."""

    def stream(self, array: object, index: int) -> int:
        return self.stream_finder()(index)


class _NumPy(NamedLibrary):
    def host_view(self, array: Any) -> Array:
        if is_masked(array):
            raise Unusable("an array with masked elements (use `.filled(value)`)")
        return array.view(np.ndarray)

    def copy(self, array: Any) -> Any:
        if array.flags.c_contiguous:
            return array.copy()
        start, size = span(array)
        copy = np.ndarray(array.shape, array.dtype, np.empty(size, np.uint8), -start, array.strides)
        copy[...] = array
        return copy

    def whereabouts(self, array: Any) -> str:
        return "a NumPy array"

    def allocator(self, example: Any, shape: Sizes, dtype: str) -> Callable[[], Any]:
        return partial(np.empty, shape, self.dtype(example, dtype))

    def reshaper(self, shape: Sizes) -> Step:
        return lambda array: np.asarray(array).reshape(shape)  # A subclass, such as a matrix, may not take the shape.

    def contiguous(self, array: Any) -> Any:
        return np.ascontiguousarray(array)

    def assign(self, target: Any, source: Any) -> None:
        target[...] = source


class _PyTorch(ReplayableLibrary):
    address = "{0}.data_ptr()"
    key = "{0}.shape, {0}.stride(), {0}.dtype, {0}.get_device(), {0}.is_neg(), {0}.requires_grad and grad()"
    room = "{0}.untyped_storage().nbytes() - {0}.storage_offset() * {0}.itemsize"
    is_observed = "is_observed()"
    on_write = "increment_version({0})"

    def place(self, array: Any) -> Place | None:
        return Place(torch_vendor() or "cuda", array.get_device()) if array.is_cuda else None

    def host_view(self, array: Any) -> Array:
        """`tensor.numpy()` would make the storage unresizable for good."""
        if array.device.type != "cpu":
            raise Unusable(f"a tensor on the device {array.device}")
        dtype = _element_type(array)
        strides = [step * dtype.bytes for step in array.stride()]
        return view_at(array.data_ptr(), array.shape, strides, dtype.numpy, owner=array.untyped_storage())

    def gpu_view(self, array: Any, stream: int | None = None) -> Array:
        dtype = _element_type(array)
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

    def gpu_allocator(self, example: Any, gpu: Gpu, shape: Sizes, strides: Sizes, dtype: DType) -> Callable[[], Any]:
        torch = sys.modules["torch"]
        device = torch.device("cuda", gpu.index)
        return partial(torch.empty_strided, shape, strides, dtype=getattr(torch, dtype.name), device=device)

    def copy(self, array: Any) -> Any:
        reach = sum((size - 1) * step for size, step in zip(array.shape, array.stride(), strict=True)) + 1
        memory = array.detach().as_strided((reach if array.numel() else 0,), (1,)).clone()
        return memory.as_strided(array.shape, array.stride())

    def whereabouts(self, array: Any) -> str:
        return f"a PyTorch tensor on {array.device}"

    def layout(self, array: Any) -> tuple[Sizes, Sizes | None, str]:
        return tuple(array.shape), None if array.is_neg() else array.stride(), dtype_name(array.dtype)

    def is_dense(self, array: Any) -> bool:
        return array.layout is sys.modules["torch"].strided and not array.is_nested

    def dtype(self, example: Any, name: str) -> Any:
        return getattr(sys.modules["torch"], name)

    def allocator(self, example: Any, shape: Sizes, dtype: str) -> Callable[[], Any]:
        kind = self.dtype(example, dtype)
        if shape and math.prod(shape) < 1 << 18:  # Sizes given one by one are parsed sooner, which small calls notice.
            return partial(sys.modules["torch"].empty, *shape, dtype=kind, device=example.device)
        return partial(_empty_tensor, shape, kind, example.device)

    def reshaper(self, shape: Sizes) -> Step:
        return methodcaller("view", *shape)

    # PyTorch itself does not look before it copies a tensor whose storage has been freed.

    def reinterpreted(self, array: Any, dtype: Any, is_written: bool) -> Any:
        """A lazy conjugation is resolved first, because the view would drop it."""
        require_memory(array)
        if is_written and array.is_conj():
            raise Unusable("a lazily conjugated view")
        return array.resolve_conj().view(dtype)

    def contiguous(self, array: Any) -> Any:
        require_memory(array)
        return array.resolve_neg().contiguous()

    def assign(self, target: Any, source: Any) -> None:
        require_memory(target)
        target.detach().copy_(source)

    def beside(self, example: Any, table: Array) -> Any:
        return table if example.is_cpu else self.adopted(example, table)

    def adopted(self, example: Any, array: Array) -> Any:
        return as_torch(array).to(example.device)


class _CuPy(ReplayableLibrary):
    address = "{0}.data.ptr"
    key = "{0}.shape, {0}.strides, {0}.dtype, {0}.data.device_id"

    @property
    def vendor(self) -> str:
        return "hip" if sys.modules["cupy"].cuda.runtime.is_hip else "cuda"

    def place(self, array: Any) -> Place:
        return Place(self.vendor, array.data.device_id)

    def gpu_view(self, array: Any, stream: int | None = None) -> Array:
        return device_view(array.data.ptr, array.shape, array.strides, array.dtype)

    def stream_finder(self) -> Callable[[int], int]:
        current = sys.modules["cupy"].cuda.get_current_stream
        return lambda index: current(index).ptr

    def gpu_allocator(self, example: Any, gpu: Gpu, shape: Sizes, strides: Sizes, dtype: DType) -> Callable[[], Any]:
        cupy, steps = sys.modules["cupy"], tuple(step * dtype.bytes for step in strides)
        _, size = span(device_view(0, shape, steps, dtype.numpy))

        def allocate() -> Any:
            with cupy.cuda.Device(gpu.index):
                return cupy.ndarray(shape, dtype.numpy, cupy.cuda.alloc(size), steps)

        return allocate

    def whereabouts(self, array: Any) -> str:
        return f"a CuPy array on GPU {array.data.device_id}"

    def allocator(self, example: Any, shape: Sizes, dtype: str) -> Callable[[], Any]:
        return partial(self._on, example.device, "empty", shape, self.dtype(example, dtype))

    def beside(self, example: Any, table: Array) -> Any:
        return self._on(example.device, "asarray", table)

    def contiguous(self, array: Any) -> Any:
        return self._on(array.device, "ascontiguousarray", array)

    def assign(self, target: Any, source: Any) -> None:
        self._on(target.device, "copyto", target, source)

    @staticmethod
    def _on(device: Any, function: str, *args: object) -> Any:
        """CuPy works on its current device, wherever the arguments are."""
        with device:
            return getattr(sys.modules["cupy"], function)(*args)


class _Own(Library):
    def place(self, array: DeviceArray) -> Place:
        return Place(array.gpu.vendor, array.gpu.index)

    def gpu_view(self, array: DeviceArray, stream: int | None = None) -> Array:
        return array.view

    def stream(self, array: object, index: int) -> int:
        return DEFAULT_STREAM


class _ArrayInterface(Library):
    def place(self, array: Any) -> Place | None:
        address, _ = array.__cuda_array_interface__["data"]
        index = CudaGpu.index_of(address) if address else CudaGpu.current_index()
        return None if index is None else Place("cuda", index)

    def gpu_view(self, array: Any, stream: int | None = None) -> Array:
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
        kind, index = array.__dlpack_device__() if hasattr(array, "__dlpack_device__") else (None, 0)
        return Place(DLPACK_VENDORS[kind], index) if kind in DLPACK_VENDORS else None

    def gpu_view(self, array: Any, stream: int | None = None) -> Array:
        if stream == DEFAULT_STREAM and DLPACK_VENDORS[array.__dlpack_device__()[0]] == "cuda":
            stream = _LEGACY_STREAM
        try:
            try:
                capsule = array.__dlpack__(stream=stream, max_version=DLPACK_VERSION)
            except TypeError:  # From before DLPack 1.0.
                capsule = array.__dlpack__(stream=stream)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise Unusable(f"a {type(array).__name__} that cannot be exported ({error})") from error
        return view_of_capsule(capsule)


_NUMPY, _PYTORCH, _CUPY = _NumPy(), _PyTorch(), _CuPy()
_OWN, _INTERFACE, _DLPACK = _Own(), _ArrayInterface(), _DLPack()


def library_of(thing: object) -> Library | None:
    """None for a value that is not an array."""
    if isinstance(thing, np.ndarray):
        return _NUMPY
    if is_torch(thing):
        return _PYTORCH
    if (cupy := sys.modules.get("cupy")) and isinstance(thing, cupy.ndarray):
        return _CUPY
    if isinstance(thing, DeviceArray):
        return _OWN
    if thing is None or isinstance(thing, np.generic | int | float | type):
        return None
    try:
        interface = getattr(thing, "__cuda_array_interface__", None)
    except (RuntimeError, TypeError, ValueError):  # As some do for a dtype that it cannot spell.
        interface = None
    has_dlpack = hasattr(thing, "__dlpack__") or hasattr(thing, "__dlpack_device__")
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


def host_view(thing: object) -> Array:
    if library := library_of(thing):
        return library.host_view(thing)
    kind = "NumPy scalar" if isinstance(thing, np.generic) else type(thing).__name__
    raise Unusable("None" if thing is None else f"a {kind}")


def view_anywhere(thing: object) -> Array:
    """For its shape, strides and dtype only."""
    library = library_of(thing)
    return library.gpu_view(thing) if library and library.place(thing) else host_view(thing)


def copy_of(value: Any) -> Any:
    """A copy with the same strides. A value that is not an array is returned unchanged."""
    library = library_of(value)
    return library.copy(value) if library else value


def new_host_array(example: object, shape: Sizes, dtype: DType, is_zeroed: bool = False) -> Any:
    """A PyTorch tensor if `example` is one, and otherwise a NumPy array."""
    if type(example) is not np.ndarray and (is_torch(example) or (example is None and defaults.wants_torch())):
        tensor = _empty_tensor(shape, getattr(sys.modules["torch"], dtype.name), "cpu")
        return tensor.zero_() if is_zeroed else tensor
    return (np.zeros if is_zeroed else np.empty)(shape, dtype.numpy)


def layout_key(array: Any) -> object:
    """Equal for two arrays of a named library only if they differ in nothing but their addresses and contents.

    Every operator's call computes it, so it does not take the time to look up a `Library`.
    """
    if isinstance(array, np.ndarray):
        return type(array), array.shape, array.strides, array.dtype
    try:
        return array is None or (array.shape, array.stride(), array.dtype, array.is_cpu or array.device, array.is_neg())
    except AttributeError:
        return type(array), array.shape, array.strides, array.dtype, array.data.device_id


def is_masked_array(thing: object) -> bool:
    masked = sys.modules.get("numpy.ma")
    return masked is not None and isinstance(thing, masked.MaskedArray)


def is_masked(thing: Any) -> bool:
    """Whether some of its elements stand for no value."""
    return is_masked_array(thing) and bool(np.ma.is_masked(thing))


# Copies between the host and a GPU that keep an array's strides, for checking and tuning. A call never copies.


def _located(tensor: object) -> tuple[Gpu, Array, int]:
    library, place = library_of(tensor), place_of(tensor)
    assert library and place
    stream = library.stream(tensor, place.number) or DEFAULT_STREAM
    return gpu_at(place), library.gpu_view(tensor, stream), stream


def to_host(tensor: object) -> Array:
    gpu, view, stream = _located(tensor)
    start, size = span(view)
    memory = np.empty(size, np.uint8)
    if size:
        gpu.download(memory.ctypes.data, view.ctypes.data + start, size, stream)
    return np.ndarray(view.shape, view.dtype, memory, -start, view.strides if size else None)


def to_gpu(array: Array, gpu: Gpu, example: object = None) -> Any:
    """A tensor of `example`'s kind."""
    if min(array.strides, default=0) < 0:
        array = array.copy()
    library, strides = library_of(example) or default_library(gpu.vendor), element_strides(array)
    tensor = library.gpu_allocator(example, gpu, array.shape, strides, BY_NAME[array.dtype.name])()
    upload(tensor, array)
    return tensor


def upload(tensor: object, array: Array) -> None:
    """The two have the same shape and strides."""
    gpu, view, stream = _located(tensor)
    if array.size:
        start, size = span(array)
        gpu.upload(view.ctypes.data + start, array.ctypes.data + start, size, stream)


# PyTorch


def is_torch(thing: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(thing, torch.Tensor)


def uses_torch() -> bool:
    """Whether the program has loaded PyTorch, or is taken to want it."""
    return defaults.wants_torch() or sys.modules.get("torch") is not None


def torch_vendor() -> str | None:
    """What the imported PyTorch is built for. A build for ROCm calls its device "cuda" too."""
    version = getattr(sys.modules.get("torch"), "version", None)
    return version and ("hip" if version.hip else "cuda" if version.cuda else None)


def as_torch(array: Array) -> Any:
    """A PyTorch tensor over a NumPy array's memory."""
    torch = sys.modules["torch"]
    return torch.from_numpy(array.view(f"int{8 * array.itemsize}")).view(getattr(torch, array.dtype.name))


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


def dtype_name(dtype: Any) -> str:
    """Of NumPy's or PyTorch's dtype."""
    return str(dtype).removeprefix("torch.")


def _element_type(tensor: Any) -> DType:
    """The dtype of a tensor on any device, if its memory simply holds its elements."""
    name = dtype_name(tensor.dtype)
    name = "uint8" if name == "float4_e2m1fn_x2" else name
    if not _PYTORCH.is_dense(tensor):
        raise Unusable(f"a {'nested' if tensor.is_nested else tensor.layout} tensor")
    if name not in BY_NAME:
        raise Unusable(f"a tensor of dtype {name}")
    if tensor.is_neg():
        raise Unusable("a lazily negated view (use `.resolve_neg()`)")
    require_memory(tensor)
    return BY_NAME[name]


def _empty_tensor(shape: tuple[int, ...], dtype: object, device: object) -> Any:
    return with_huge_pages(sys.modules["torch"].empty(shape, dtype=dtype, device=device))


def with_huge_pages(tensor: Any) -> Any:
    """A large new tensor asks for them, as NumPy's arrays do: faulting in small ones outlasts most kernels."""
    if tensor.nbytes >= 2 * _HUGE_PAGE and sys.platform == "linux" and tensor.is_cpu:
        start = -(-tensor.data_ptr() // _HUGE_PAGE) * _HUGE_PAGE
        size = (tensor.data_ptr() + tensor.nbytes - start) // _HUGE_PAGE * _HUGE_PAGE
        ctypes.pythonapi.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
    return tensor


@cache
def observer_test() -> Callable[[], bool]:
    """Gives a quick test, which is true whenever something other than reverse-mode autograd may be watching."""
    torch = sys.modules["torch"]
    forward_mode, dispatch = vars(torch.autograd.forward_ad), vars(sys.modules["torch.utils._python_dispatch"])
    modes, is_tracing = torch._C._len_torch_dispatch_stack, torch._C._is_tracing
    return lambda: (
        forward_mode["_current_level"] >= 0 or dispatch["_is_in_torch_dispatch_mode"] or modes() > 0 or is_tracing()
    )
