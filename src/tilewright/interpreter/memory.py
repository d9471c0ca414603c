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
        wanted, *indices = np.broadcast_arrays(lanes & within(array.shape, indices), *indices)
        return Elements(wanted, tuple(index[wanted] for index in indices))

    def pick(self, values: Array) -> Array:
        return np.broadcast_to(values, self.wanted.shape)[self.wanted]

    def spread(self, found: Array, default: Array) -> Array:
        values = np.full(self.wanted.shape, default)
        values[self.wanted] = found
        return values


def within(shape: Sequence[int], indices: Sequence[Array]) -> Array:
    inside: Array = np.True_
    for index, size in zip(indices, shape, strict=True):
        inside = inside & (index >= 0) & (index < size)
    return inside


@dataclass(frozen=True)
class Window:
    """A region with its origin and shape evaluated. `key` is the part that is in range, and `place` where that lies.

    `order` lists the buffer's axes, the region's own first. `place` is empty where nothing is in range.
    """

    order: tuple[int, ...]
    shape: tuple[int, ...]
    key: Key
    place: Key
    is_inside: bool

    @staticmethod
    def at(array: Array, origin: Sequence[int], axes: tuple[int, ...], shape: tuple[int, ...]) -> Window:
        extents, order = dict(zip(axes, shape, strict=True)), (*axes, *(a for a in range(array.ndim) if a not in axes))
        wanted = [slice(start, start + extents.get(axis, 1)) for axis, start in enumerate(origin)]
        spans = [
            slice(max(span.start, 0), min(span.stop, size)) for span, size in zip(wanted, array.shape, strict=True)
        ]
        if any(span.start >= span.stop for span in spans):
            return Window(order, shape, (slice(0),) * len(spans), (), False)
        place = tuple(slice(spans[axis].start - origin[axis], spans[axis].stop - origin[axis]) for axis in axes)
        return Window(order, shape, (*spans, ...), (*place, ...), spans == wanted)

    def pick(self, values: Array) -> Array:
        """The window's values, arranged as `array[key]` is."""
        if not self.place:
            return np.zeros((0,) * len(self.key), np.asarray(values).dtype)
        inside = np.asarray(values if np.shape(values) == self.shape else np.broadcast_to(values, self.shape))[
            self.place
        ]
        inside = inside.reshape(inside.shape + (1,) * (len(self.order) - inside.ndim))
        return inside.transpose(sorted(range(len(self.order)), key=self.order.__getitem__))

    def spread(self, found: Array, default: Array) -> Array:
        if self.is_inside:
            return found.transpose(self.order).reshape(self.shape)
        values = np.full(self.shape, default)
        if self.place:
            values[self.place] = found.transpose(self.order).reshape(values[self.place].shape)
        return values


Place = Elements | Window
