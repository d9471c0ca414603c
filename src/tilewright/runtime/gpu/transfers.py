"""Copies between the host and a GPU that keep an array's strides, for the profiler. A kernel's call never copies."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilewright.ir.dtypes import BY_NAME
from tilewright.ir.operators import Array
from tilewright.runtime.gpu.driver import DEFAULT_STREAM, Gpu
from tilewright.runtime.gpu.libraries import default_library, library_of, place_of
from tilewright.runtime.gpu.places import gpu_at
from tilewright.runtime.gpu.views import span


def _located(tensor: object) -> tuple[Gpu, Array, int]:
    library, place = library_of(tensor), place_of(tensor)
    assert library and place
    stream = library.stream(tensor, place.number) or DEFAULT_STREAM
    return gpu_at(place), library.view(tensor, stream), stream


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
    library, strides = library_of(example) or default_library(gpu.vendor), [n // array.itemsize for n in array.strides]
    tensor = library.allocator(example, gpu, array.shape, tuple(strides), BY_NAME[array.dtype.name])()
    upload(tensor, array)
    return tensor


def upload(tensor: object, array: Array) -> None:
    """The two have the same shape and strides."""
    gpu, view, stream = _located(tensor)
    if array.size:
        start, size = span(array)
        gpu.upload(view.ctypes.data + start, array.ctypes.data + start, size, stream)
