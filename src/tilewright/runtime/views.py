"""NumPy arrays as descriptions of memory, on the host or on a GPU."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tilewright.ir.operators import Array


class Unusable(Exception):
    """An argument is not an array that can be used. The message says what it is instead."""


def view_at(
    address: int,
    shape: Sequence[int],
    strides: Sequence[int] | None,
    dtype: np.dtype[Any],
    *,
    is_writable: bool = True,
    owner: object = None,
) -> Array:
    """`strides` are in bytes, and None means row-major. The view keeps `owner` alive."""
    interface = {
        "version": 3,
        "data": (address or 256, not is_writable),  # An empty array may have no address, which NumPy refuses.
        "shape": tuple(shape),
        "strides": None if strides is None else tuple(strides),
        "typestr": f"|V{dtype.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(dtype)


class _DeviceView(np.ndarray[Any, Any]):
    """Reading its elements would crash the process, and a debugger or a traceback shows every local variable."""

    def __repr__(self) -> str:
        return f"<{self.dtype}{list(self.shape)} on a GPU at {self.ctypes.data:#x}>"

    __str__ = __repr__


def device_view(*layout: Any, **options: Any) -> Array:
    """Takes the arguments of `view_at`."""
    return view_at(*layout, **options).view(_DeviceView)


def span(view: Array) -> tuple[int, int]:
    """Where an array's bytes start, from its first element, and how many there are."""
    start, end = byte_bounds(view)
    return (start - view.ctypes.data, end - start) if view.size else (0, 0)


def element_strides(view: Array) -> tuple[int, ...]:
    return tuple(step // view.itemsize for step in view.strides)


def is_broadcast(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return any(size > 1 and not stride for size, stride in zip(shape, strides, strict=True))


def overlaps_itself(view: Array) -> bool:
    """Whether elements may share memory. They cannot if each axis steps past all that the finer ones reach."""
    reach = view.itemsize
    for stride, size in sorted(
        (abs(stride), size) for stride, size in zip(view.strides, view.shape, strict=True) if size > 1
    ):
        if stride < reach:
            return True
        reach += stride * (size - 1)
    return False
