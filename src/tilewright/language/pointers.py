"""Pointers. The kind of access and the extents that they are given only describe what the user will do with them."""

from __future__ import annotations

import math
from typing import Any

from tilewright.errors import CompileError
from tilewright.frontend.buffers import WholeBuffer
from tilewright.frontend.dtypes import dtype as Dtype
from tilewright.frontend.pointers import Pointer, as_pointer, check_access_type
from tilewright.frontend.values import as_index, as_static_int, describe
from tilewright.frontend.views import view
from tilewright.ir import build


def access_ptr(
    base: object,
    access_type: str | int = "r",
    *extents: object,
    offset: object = 0,
    extent: object = None,
    ignore_last_ndim: int = 0,
) -> Pointer:
    """A pointer to the first element of a point, slice or buffer, or to the one `offset` elements further on.

    `ignore_last_ndim` sets that many of the last indices to zero.
    """
    check_access_type("T.access_ptr", access_type)
    start, ignored = as_pointer("T.access_ptr", base), as_static_int(ignore_last_ndim, "`ignore_last_ndim`")
    if not 0 <= ignored <= (rank := len(start.indices)):
        raise CompileError(f"T.access_ptr: `ignore_last_ndim` is from 0 to {rank} for {start.whole!r}, not {ignored}")
    indices = [*start.indices[: rank - ignored], *[build.ZERO] * ignored]
    return Pointer(start.whole, indices).advanced(as_index(offset, "a pointer's `offset`"))


def address_of(obj: object = None, span: object = None, *, buffer_load: object = None) -> Pointer:
    """A pointer to an element, or to a buffer's first. TileLang's releases give the parameter either name."""
    return as_pointer("T.address_of", obj if buffer_load is None else buffer_load)


def type_annotation(dtype: object) -> Dtype:
    """The element type for `T.tvm_access_ptr`."""
    return Dtype(dtype)


def tvm_access_ptr(ptype: object, data: object, offset: object, extent: object, rw_mask: int) -> Pointer:
    """A pointer to element `offset` of a buffer's memory, taken as a flat array of `ptype`."""
    check_access_type("T.tvm_access_ptr", rw_mask)
    if not isinstance(data, WholeBuffer):
        raise CompileError(f"T.tvm_access_ptr takes a buffer's memory, as in `x.data`, not {describe(data)}")
    if (kind := Dtype(ptype)) != data.dtype:
        extents: Any = data.shape
        data = view(data, (math.prod(extents) * data.dtype.width // kind.width,), kind)
    return as_pointer("T.tvm_access_ptr", data).advanced(as_index(offset, "a pointer's `offset`"))
