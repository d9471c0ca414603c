"""`utils.language`: what a macro asks of the buffers, slices and elements that it is given."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from tilewright.errors import CompileError
from tilewright.frontend.buffers import Element, Slice, WholeBuffer
from tilewright.frontend.dtypes import dtype as Dtype
from tilewright.frontend.functions import PrimFunc
from tilewright.frontend.values import as_value, describe
from tilewright.ir.affine import Affine


def _whole(operand: object) -> WholeBuffer:
    if not isinstance(operand, WholeBuffer | Slice | Element):
        raise CompileError(f"expected a buffer, a slice or an element, got {describe(operand)}")
    return operand.whole


def is_global(buffer: object) -> bool:
    return _whole(buffer).storage.space == "global"


def is_shared(buffer: object, allow_dynamic: bool = True) -> bool:
    return _whole(buffer).storage.space == "shared"


def is_fragment(buffer: object) -> bool:
    return _whole(buffer).storage.space == "fragment"


def is_local(buffer: object) -> bool:
    return _whole(buffer).storage.space == "local"


def is_local_var(buffer: object) -> bool:
    return _whole(buffer).storage.space == "var"


def retrieve_dtype(obj: object) -> Dtype:
    return _whole(obj).dtype


def retrieve_shape(obj: object) -> list[Any]:
    """An extent for each axis of the buffer."""
    if isinstance(obj, Slice):
        return [axis.extent for axis in obj.region]
    return [1] * len(obj.origin) if isinstance(obj, Element) else list(_whole(obj).shape)


def retrieve_offset(obj: object) -> list[Any]:
    if isinstance(obj, Slice):
        return [axis.min for axis in obj.region]
    return list(obj.indices) if isinstance(obj, Element) else [0] * len(_whole(obj).shape)


def retrieve_stride(obj: object) -> list[Any]:
    return list(_whole(obj).strides)


def is_full_region(buffer_region: object) -> bool:
    shape = _whole(buffer_region).shape
    starts_at_zero = all(prim_expr_equal(start, 0) for start in retrieve_offset(buffer_region))
    return starts_at_zero and all(map(prim_expr_equal, retrieve_shape(buffer_region), shape))


def prim_expr_equal(lhs: object, rhs: object) -> bool:
    """Whether two scalars are known, while tracing, to be equal."""
    a, b = (value.wide or value.expr for value in map(as_value, (lhs, rhs)))
    return a is b or (a.dtype is b.dtype and a.dtype.is_integer and Affine.of(a).expr is Affine.of(b).expr)


def array_reduce(array: Iterable[Any]) -> Any:
    return math.prod(array)


def get_buffer_elems(buffer: object) -> Any:
    return array_reduce(_whole(buffer).shape)


def bits_product(shape: Iterable[Any], dtype: object) -> Any:
    return array_reduce(shape) * Dtype(dtype).width


def get_prim_func_name(func: PrimFunc | None, default: str | None = None) -> str | None:
    return default if func is None else func.function.name
