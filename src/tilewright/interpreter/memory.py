"""A buffer's contents, and the places in it that an access touches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.ir.dtypes import BOOL, DType
from tilewright.ir.operators import Array

Key = tuple[Any, ...]
"""A NumPy subscript: a slice for each axis, or an array of indices for each."""


def poisoned(shape: Sequence[int], dtype: DType) -> Array:
    """Fresh memory, holding values that are hard to mistake for a result."""
    pattern = np.nan if dtype.is_float else True if dtype is BOOL else dtype.wrap(0x5A5A5A5A5A5A5A5A)
    return np.full(shape, pattern, dtype.numpy)


@dataclass(frozen=True, eq=False)
class Memory:
    """One allocation. `is_checked` is off where views of other widths blur what an element is."""

    array: Array
    is_checked: bool


@dataclass(frozen=True)
class Elements:
    """One element for each lane. `key` has only the lanes in `wanted`: those that are active and in range."""

    wanted: Array
    key: Key

    @staticmethod
    def at(array: Array, indices: Sequence[Array], lanes: Array) -> Elements:
        wanted, *indices = np.broadcast_arrays(lanes & within(array, indices), *indices)
        return Elements(wanted, tuple(index[wanted] for index in indices))

    def pick(self, values: Array) -> Array:
        return np.broadcast_to(values, self.wanted.shape)[self.wanted]

    def spread(self, found: Array, default: Array) -> Array:
        values = np.full(self.wanted.shape, default)
        values[self.wanted] = found
        return values


def within(array: Array, indices: Sequence[Array]) -> Array:
    inside: Array = np.True_
    for index, size in zip(indices, array.shape, strict=True):
        inside = inside & (index >= 0) & (index < size)
    return inside


@dataclass(frozen=True)
class Window:
    """A region with its origin and shape evaluated. `key` is the part that is in range, and `place` where that lies."""

    axes: tuple[int, ...]
    shape: tuple[int, ...]
    key: Key
    place: Key

    @staticmethod
    def at(array: Array, origin: Sequence[int], axes: tuple[int, ...], shape: tuple[int, ...]) -> Window:
        extents = dict(zip(axes, shape, strict=True))
        spans = [
            slice(max(start, 0), min(start + extents.get(axis, 1), size))
            for axis, (start, size) in enumerate(zip(origin, array.shape, strict=True))
        ]
        if any(span.start >= span.stop for span in spans):
            return Window(axes, shape, (slice(0),) * len(spans), ())
        place = tuple(slice(spans[a].start - origin[a], spans[a].stop - origin[a]) for a in axes)
        return Window(axes, shape, (*spans, ...), (*place, ...))

    def _order(self) -> list[int]:
        return [*self.axes, *(axis for axis in range(len(self.key) - 1) if axis not in self.axes)]

    def pick(self, values: Array) -> Array:
        """The window's values, arranged as `array[key]` is."""
        if not self.place:
            return np.zeros((0,) * len(self.key), np.asarray(values).dtype)
        inside = np.broadcast_to(values, self.shape)[self.place]
        return inside.reshape(inside.shape + (1,) * (len(self._order()) - inside.ndim)).transpose(
            np.argsort(self._order())
        )

    def spread(self, found: Array, default: Array) -> Array:
        values = np.full(self.shape, default)
        if self.place:
            values[self.place] = found.transpose(self._order()).reshape(values[self.place].shape)
        return values


Place = Elements | Window
