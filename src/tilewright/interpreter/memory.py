"""A buffer's contents, and the places in it that an access touches."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tilewright.ir.dtypes import BOOL, DType
from tilewright.ir.expressions import Buffer
from tilewright.ir.operators import Array

Key = tuple[Any, ...]
"""A NumPy subscript: a slice for each axis, or an array of indices for each."""

_MAX_CELLS = 1 << 28


def poisoned(shape: Sequence[int], dtype: DType) -> Array:
    """Fresh memory, holding values that are hard to mistake for a result."""
    pattern = np.nan if dtype.is_float else True if dtype is BOOL else dtype.wrap(0x5A5A5A5A5A5A5A5A)
    return np.full(shape, pattern, dtype.numpy)


@dataclass(frozen=True, eq=False)
class Span:
    """`count` cells of `unit` bytes: the narrowest that is accessed. The checker's tables have an entry for each."""

    count: int
    unit: int


@dataclass(frozen=True)
class Cells:
    """Where an array lies in a span: from the cell `offset`, by `steps`, or else row-major in the shape of any view."""

    span: Span
    offset: int = 0
    steps: tuple[int, ...] | None = None

    def parts(self, table: Array, array: Array) -> list[Array]:
        """A table with cells along its last axis, in the array's shape: once for each cell of an element."""
        width = array.itemsize // self.span.unit
        if self.steps is None:
            own, shape = table[..., self.offset : self.offset + array.size * width], table.shape[:-1] + array.shape
            return [own[..., part::width].reshape(shape) for part in range(width)]
        strides = (*table.strides[:-1], *(step * table.itemsize for step in self.steps))
        starts = ((self.offset + part) * table.itemsize for part in range(width))
        return [np.ndarray(table.shape[:-1] + array.shape, table.dtype, table, start, strides) for start in starts]


def own_cells(array: Array, unit: int) -> Cells | None:
    return Cells(Span(count, unit)) if (count := array.nbytes // unit) <= _MAX_CELLS else None


def overlapping_cells(arrays: Mapping[Buffer, Array], units: Mapping[Buffer, int]) -> list[dict[Buffer, Cells]]:
    """Each group of arguments whose ranges of addresses meet, or one that may overlap itself, in a span of its own."""
    bounds = {tensor: byte_bounds(array) for tensor, array in arrays.items() if array.size}
    groups: list[list[Buffer]] = []
    for tensor in sorted(bounds, key=bounds.__getitem__):
        if groups and bounds[tensor][0] < max(bounds[other][1] for other in groups[-1]):
            groups[-1].append(tensor)
        else:
            groups.append([tensor])
    found = []
    for group in groups:
        first, end = bounds[group[0]][0], max(bounds[tensor][1] for tensor in group)
        starts = {tensor: arrays[tensor].ctypes.data - first for tensor in group}
        unit = math.gcd(*(size for t in group for size in (units[t], starts[t], *arrays[t].strides)))
        span = Span((end - first) // unit, unit)
        if span.count <= _MAX_CELLS and (len(group) > 1 or arrays[group[0]].nbytes > end - first):
            steps = {
                t: None if arrays[t].flags.c_contiguous else tuple(n // unit for n in arrays[t].strides) for t in group
            }
            found.append({tensor: Cells(span, starts[tensor] // unit, steps[tensor]) for tensor in group})
    return found


@dataclass(frozen=True, eq=False)
class Memory:
    """One allocation or argument. `cells` number its elements for the checker, unless they are too many.

    `shared_cells` number them together with those of the arguments that overlap it.
    """

    array: Array
    cells: Cells | None
    shared_cells: Cells | None

    @property
    def is_checked(self) -> bool:
        return self.cells is not None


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
