"""What an operator does to NumPy's, CuPy's and PyTorch's arrays outside its kernel. None of them computes."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import Any

import numpy as np

from tilewright.errors import ArgumentError
from tilewright.ops.operands import Operand, Shape, row_major
from tilewright.runtime.arrays import Unusable, empty_tensor, is_cupy, is_torch, require_memory
from tilewright.runtime.gpu.libraries import view_anywhere
from tilewright.runtime.gpu.views import span


def is_dense_array(thing: Any) -> bool:
    if is_torch(thing):
        return thing.layout is sys.modules["torch"].strided and not thing.is_nested
    return isinstance(thing, np.ndarray) or is_cupy(thing)


def is_masked_array(thing: object) -> bool:
    """Even with nothing masked, since a plan serves every array of one type and layout."""
    masked = sys.modules.get("numpy.ma")
    return masked is not None and isinstance(thing, masked.MaskedArray)


def fingerprint(array: Any) -> object:
    """Equal for two arguments only if one plan serves both."""
    if isinstance(array, np.ndarray):
        return type(array), array.shape, array.strides, array.dtype
    try:
        return array is None or (array.shape, array.stride(), array.dtype, array.is_cpu or array.device, array.is_neg())
    except AttributeError:
        return type(array), array.shape, array.strides, array.dtype, array.data.device_id


def place(array: Any) -> str:
    if is_cupy(array):
        return f"a CuPy array on GPU {array.data.device_id}"
    return "a NumPy array" if isinstance(array, np.ndarray) else f"a PyTorch tensor on {array.device}"


def is_on_gpu(array: Any) -> bool:
    return array.device.type != "cpu" if is_torch(array) else is_cupy(array)


def describe(name: str, array: Any) -> Operand:
    """Strides that no kernel takes, such as negative ones, and a lazy negation make it a staged operand."""
    if is_torch(array):
        shape, dtype = tuple(array.shape), str(array.dtype).removeprefix("torch.")
        return Operand(name, shape, row_major(shape) if array.is_neg() else array.stride(), dtype, array.is_neg())
    dtype = array.dtype.name if array.dtype.isnative else f"byte-swapped {array.dtype.name}"
    if any(stride < 0 or stride % max(array.itemsize, 1) for stride in array.strides):
        return Operand(name, array.shape, row_major(array.shape), dtype, is_staged=True)
    return Operand(name, array.shape, tuple(stride // max(array.itemsize, 1) for stride in array.strides), dtype)


def dtype_for(example: Any, name: str) -> Any:
    if not is_torch(example):
        return example.dtype if example.dtype.name == name else np.dtype(name)
    return getattr(sys.modules["torch"], name)


def allocator(example: Any, shape: Shape, dtype: str) -> Callable[[], Any]:
    if isinstance(example, np.ndarray):
        return partial(np.empty, shape, dtype_for(example, dtype))
    kind = dtype_for(example, dtype)
    if is_cupy(example):
        return partial(_in_cupy, example.device, "empty", shape, kind)
    if math.prod(shape) < 1 << 18 and shape:  # Sizes given one by one are parsed sooner, which only small calls notice.
        return partial(sys.modules["torch"].empty, *shape, dtype=kind, device=example.device)
    return partial(empty_tensor, shape, kind, example.device)


def _in_cupy(device: Any, function: str, *args: object) -> Any:
    """CuPy works on its current device, wherever the arguments are."""
    with device:
        return getattr(sys.modules["cupy"], function)(*args)


def reshaper(example: Any, shape: Shape) -> Callable[[Any], Any]:
    """For a shape that a view can have. These spellings are the quickest, and take no notice of a subclass."""
    if isinstance(example, np.ndarray):
        return lambda array: np.asarray(array).reshape(shape)
    return methodcaller("view", *shape) if is_torch(example) else methodcaller("reshape", shape)


def bits(operator: str, name: str, dtype: Any, is_input: bool, array: Any) -> Any:
    """A view as another dtype. A lazy conjugation is resolved first, because the view would drop it."""
    if is_torch(array):
        if not is_input and array.is_conj():
            raise ArgumentError(f"{operator}: `{name}` is a lazily conjugated view")
        array = array.resolve_conj()
    return array.view(dtype)


def beside(example: Any, table: Any) -> Any:
    """A NumPy array of constants, where a kernel that takes `example` can read it."""
    if is_cupy(example):
        return _in_cupy(example.device, "asarray", table)
    return sys.modules["torch"].from_numpy(table).to(example.device) if is_on_gpu(example) else table


def contiguous(array: Any) -> Any:
    if is_cupy(array):
        return _in_cupy(array.device, "ascontiguousarray", array)
    return np.ascontiguousarray(array) if isinstance(array, np.ndarray) else array.resolve_neg().contiguous()


def require_writable(operator: str, name: str, array: Any) -> None:
    if not array.flags.writeable:
        raise ArgumentError(f"{operator}: `{name}` is read-only")


def require_whole(operator: str, name: str, tensor: Any) -> Any:
    """PyTorch itself does not look before it copies a tensor whose storage has been freed."""
    try:
        require_memory(tensor)
    except Unusable as what:
        raise ArgumentError(f"{operator}: `{name}` is {what}") from None
    return tensor


def assign(target: Any, source: Any) -> None:
    if isinstance(target, np.ndarray):
        target[...] = source
    elif is_cupy(target):
        _in_cupy(target.device, "copyto", target, source)
    else:
        target.detach().copy_(source)


def address_test(first: Any, second: Any) -> Callable[[Any, Any], bool]:
    """A quick test of whether two arrays that are laid out as these are may share memory."""
    if isinstance(first, np.ndarray):
        return lambda a, b: a is b or (not (a.flags.owndata and b.flags.owndata) and np.may_share_memory(a, b))
    if is_cupy(first):
        (start, size), (other, other_size) = (span(view_anywhere(array)) for array in (first, second))
        return lambda a, b: -size < a.data.ptr + start - b.data.ptr - other < other_size
    low, high = (
        (sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)) + 1)
        * tensor.element_size()
        for tensor in (first, second)
    )
    return lambda a, b: -low < a.data_ptr() - b.data_ptr() < high
