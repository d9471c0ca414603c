"""A call's arguments, in a form that another process can restore without PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from tilewright.ir.operators import Array
from tilewright.runtime.arrays import as_torch, copy_of, host_view, is_torch, place_of, to_gpu, to_host
from tilewright.runtime.gpu.driver import Gpu
from tilewright.runtime.gpu.places import gpu_at
from tilewright.runtime.views import Unusable

_ALIGNMENT = 64


@dataclass(frozen=True)
class _View:
    span: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]


class Snapshot:
    """Host tensors keep their strides, alignment and overlaps, so they choose the variant that the caller's do."""

    def __init__(self, args: Sequence[object]) -> None:
        self._args: list[Any] = list(map(on_host, args))
        arrays = {n: arg for n, arg in enumerate(self._args) if isinstance(arg, np.ndarray) and arg.size}
        self._spans: list[tuple[int, Array]] = []
        for position, array in sorted(arrays.items(), key=lambda item: byte_bounds(item[1])):
            first, end = byte_bounds(array)
            if not self._spans or first >= self._spans[-1][0] + self._spans[-1][1].size:
                lowest = array[(..., *(slice(-1, None) if step < 0 else slice(1) for step in array.strides))]
                self._spans.append((first, lowest.reshape(1).view(np.uint8)))
            start, memory = self._spans[-1]
            self._spans[-1] = start, as_strided(memory, (max(memory.size, end - start),), (1,))
            offset = array.ctypes.data - start
            self._args[position] = _View(len(self._spans) - 1, offset, array.shape, array.strides, array.dtype)

    def restore(self, gpu: Gpu | None = None) -> list[Any]:
        """New tensors with the old values: NumPy arrays, or tensors on a GPU."""
        spans = []
        for start, memory in self._spans:
            room = np.empty(memory.size + _ALIGNMENT, np.uint8)
            spans.append(room[(start - room.ctypes.data) % _ALIGNMENT :][: memory.size])
            spans[-1][:] = memory
        args = [
            np.ndarray(arg.shape, arg.dtype, spans[arg.span], arg.offset, arg.strides)
            if isinstance(arg, _View)
            else copy_of(arg)
            for arg in self._args
        ]
        return [to_gpu(arg, gpu) if gpu and isinstance(arg, np.ndarray) else arg for arg in args]


def on_host(value: object) -> Any:
    """A tensor as a NumPy array. Anything else is itself."""
    if place_of(value):
        return to_host(value)
    with suppress(Unusable):
        return host_view(value)
    return value


def of_kind(example: Any, value: Any) -> Any:
    """Undoes `on_host`."""
    if not isinstance(value, np.ndarray):
        return value
    if place := place_of(example):
        return to_gpu(value, gpu_at(place), example)
    return as_torch(value) if is_torch(example) else value
