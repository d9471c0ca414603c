"""Reading and writing NumPy arrays under the IR's rule: outside, a read gives the safe value and a write is dropped.

What is read has the safe value's type, which for a narrow float is float32.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilewright.ir.dtypes import BOOL, DType
from tilewright.ir.operators import Array


def poisoned(shape: Sequence[int], dtype: DType) -> Array:
    """Fresh memory, holding values that are hard to mistake for a result."""
    pattern = np.nan if dtype.is_float else True if dtype is BOOL else dtype.wrap(0x5A5A5A5A5A5A5A5A)
    return np.full(shape, pattern, dtype.working.numpy)


def within(array: Array, indices: Sequence[Array]) -> Array:
    inside: Array = np.True_
    for index, size in zip(indices, array.shape, strict=True):
        inside = inside & (index >= 0) & (index < size)
    return inside


def gather(array: Array, indices: Sequence[Array], inside: Array, safe_value: Array) -> Array:
    if inside.all():
        return array[tuple(indices)].astype(safe_value.dtype)
    if not inside.any():
        return safe_value
    found = array[tuple(np.where(inside, index, 0) for index in indices)]
    return np.where(inside, found.astype(safe_value.dtype), safe_value)


def scatter(array: Array, indices: Sequence[Array], wanted: Array, value: Array) -> None:
    wanted, value, *indices = np.broadcast_arrays(wanted, value, *indices)
    if wanted.any():
        array[tuple(index[wanted] for index in indices)] = value[wanted] if indices else value[wanted][-1]


@dataclass(frozen=True)
class Window:
    """A region with its origin and shape evaluated."""

    array: Array
    origin: Sequence[int]
    axes: tuple[int, ...]
    shape: tuple[int, ...]

    def _overlap(self) -> tuple[Array, tuple[slice, ...]] | None:
        """A view of the part that is in the array, with the window's axes, and where that lies in the window."""
        extents = dict(zip(self.axes, self.shape, strict=True))
        spans = [
            slice(max(start, 0), min(start + extents.get(axis, 1), size))
            for axis, (start, size) in enumerate(zip(self.origin, self.array.shape, strict=True))
        ]
        if any(span.start >= span.stop for span in spans):
            return None
        others = [axis for axis in range(self.array.ndim) if axis not in extents]
        view = self.array[(*spans, ...)].transpose([*self.axes, *others])[(..., *(0 for _ in others))]
        place = tuple(slice(spans[a].start - self.origin[a], spans[a].stop - self.origin[a]) for a in self.axes)
        return view, place

    def read(self, safe_value: Array) -> Array:
        values = np.full(self.shape, safe_value)
        if overlap := self._overlap():
            values[overlap[1]] = overlap[0]
        return values

    def write(self, values: Array) -> None:
        if overlap := self._overlap():
            overlap[0][...] = np.broadcast_to(values, self.shape)[overlap[1]]
