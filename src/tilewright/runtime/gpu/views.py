"""NumPy's description of memory that is on a GPU."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tilewright.ir.operators import Array
from tilewright.runtime.arrays import view_at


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
