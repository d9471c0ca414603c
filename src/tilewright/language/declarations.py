"""Parameter types, sizes and outputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tilewright.dynamo import in_graph
from tilewright.errors import CompileError
from tilewright.frontend.buffers import WholeBuffer
from tilewright.frontend.dtypes import dtype as Dtype
from tilewright.frontend.dtypes import element_type, is_dtype
from tilewright.frontend.eager import only_in_kernels
from tilewright.frontend.packed import new_buffer
from tilewright.frontend.parameters import HANDLE, POINTER, Placeholder, TensorType, as_extents, size_symbol
from tilewright.frontend.tracer import tracer
from tilewright.frontend.values import as_index
from tilewright.frontend.views import part_of
from tilewright.ir import build
from tilewright.ir.statements import Attach
from tilewright.language.memory import allocate


class _Subscriptable(Placeholder):
    def __getitem__(self, arguments: object) -> Any:
        # `T.Tensor[shape, dtype]` has two arguments; `T.Tensor[m, n]` and `T.Tensor[shape]` have one.
        several = isinstance(arguments, tuple) and (isinstance(arguments[0], Sequence) or is_dtype(arguments[-1]))
        return self(*arguments) if isinstance(arguments, tuple) and several else self(arguments)

    __call__: Callable[..., Any]


@in_graph("building")
def _array(shape: object, dtype: object, data: Any, strides: object, elem_offset: object = None) -> Any:
    """A parameter's type or, given another buffer's `data`, a view."""
    if data is not None:
        return part_of(data, shape, dtype, strides, 0 if elem_offset is None else elem_offset)
    if elem_offset is not None and as_index(elem_offset, "`elem_offset`") is not build.ZERO:
        raise CompileError("a parameter cannot have an `elem_offset`", "Pass a slice of the array.")
    extents = as_extents(shape, "a tensor's shape")
    steps = None if strides is None else as_extents(strides, "a tensor's strides")
    if steps is not None and len(extents) != len(steps):
        raise CompileError(f"T.StridedTensor has {len(extents)} sizes and {len(steps)} strides")
    return TensorType(extents, Dtype(dtype), steps)


class _Tensor(_Subscriptable):
    """`T.Tensor(shape, dtype)`: a contiguous, row-major tensor."""

    def __call__(
        self,
        shape: object,
        dtype: object = "float32",
        data: object = None,
        scope: object = None,
        *,
        strides: object = None,
    ) -> Any:
        return _array(shape, dtype, data, strides)

    def from_ptr(self, pointer_var: object, shape: object, dtype: object = "float32", strides: object = None) -> Any:
        return make_tensor(pointer_var, shape, dtype, strides)


class _StridedTensor(_Subscriptable):
    """`T.StridedTensor(shape, strides, dtype)`: strides count elements, and may be dynamic."""

    def __call__(
        self, shape: object, strides: object, dtype: object = "float32", scope: object = None, *, data: object = None
    ) -> Any:
        return _array(shape, dtype, data, strides)


class _Buffer(_Subscriptable):
    """An older spelling of a tensor's type, or of a view. The arguments after `elem_offset` are hints."""

    def __init__(self, *, is_tile: bool) -> None:
        self._is_tile = is_tile

    def __call__(
        self,
        shape: object,
        dtype: object = "float32",
        data: object = None,
        strides: object = None,
        elem_offset: object = None,
        scope: object = None,
        align: object = None,
        offset_factor: object = None,
        buffer_type: str = "",
        axis_separators: object = None,
    ) -> Any:
        """A tile's type documents a macro's parameter, and has no effect."""
        return self if self._is_tile and data is None else _array(shape, dtype, data, strides, elem_offset)


Tensor, StridedTensor = _Tensor(), _StridedTensor()
Buffer = buffer = _Buffer(is_tile=False)
SharedBuffer = FragmentBuffer = LocalBuffer = _Buffer(is_tile=True)
ptr, handle = POINTER, HANDLE


def _for_each_name(names: str, make: Callable[[str], object]) -> Any:
    parts = names.replace(",", " ").split() if isinstance(names, str) else []
    if not parts:
        raise CompileError(f'a size needs a name, such as "n"; got {names!r}')
    return make(parts[0]) if len(parts) == 1 else tuple(map(make, parts))


def dynamic(name: str, dtype: object = "int32") -> Any:
    """A size that is read from the arguments at each call, so that one binary serves all of its values."""
    return _for_each_name(name, lambda part: size_symbol(part, element_type(dtype)))


def const(name: str, dtype: object = "int32") -> Any:
    """A size that is read from an eager function's arguments and compiled in. Each new value compiles again."""
    known = tracer().constants
    if known is None:
        raise CompileError("T.const works only in an eager @tw.jit function", "Use T.dynamic, or a Python integer.")
    return _for_each_name(name, lambda part: known.setdefault(part, size_symbol(part, element_type(dtype))))


@only_in_kernels
def empty(*dims: object, dtype: object = "float32") -> WholeBuffer:
    """An output of an eager function: `T.empty(shape, dtype)` or `T.empty(m, n, dtype=...)`.

    What the kernel does not write is zero.
    """
    active = tracer()
    if active.constants is None or len(active.scopes) > 1:
        raise CompileError("T.empty works only in an eager @tw.jit function, outside T.Kernel")
    if dims and is_dtype(dims[-1]):
        dims, dtype = dims[:-1], dims[-1]
    output = _new_tensor("out", Tensor(dims[0] if len(dims) == 1 else dims, dtype))
    active.outputs.append(output.storage)
    return output


def alloc_global(shape: object, dtype: object = "float32", scope: str = "global") -> WholeBuffer:
    """A tensor that lasts for one call, for launches to share. Unwritten parts are zero."""
    if len(tracer().scopes) > 1:
        raise CompileError("T.alloc_global belongs at the top of the function, outside T.Kernel")
    scratch = _new_tensor("scratch", Tensor(shape, dtype))
    tracer().scratch.append(scratch.storage)
    return scratch


def make_tensor(ptr: object, shape: object, dtype: object = "float32", strides: object = None) -> WholeBuffer:
    """A tensor at a raw address. Nothing can check that the memory is there."""
    if tracer().inside("parallel"):
        raise CompileError("T.make_tensor cannot be inside T.Parallel", "Move it above the loop.")
    tensor = _new_tensor("tensor", Tensor(shape, dtype, strides=strides))
    (address,) = tracer().freeze(as_index(ptr, "an address"))
    tracer().emit(Attach(tensor.storage, address))
    return tensor


def make_tensor_from_addr(
    addr: object, shape: object, dtype: object = "float32", strides: object = None, storage_scope: str = "global"
) -> WholeBuffer:
    """`T.make_tensor`."""
    return make_tensor(addr, shape, dtype, strides)


def match_buffer(
    param: object,
    shape: object = None,
    dtype: object = "float32",
    data: object = None,
    strides: object = None,
    elem_offset: object = None,
    scope: str = "global",
    align: int = -1,
    offset_factor: int = 0,
    buffer_type: str = "default",
    axis_separators: object = None,
) -> WholeBuffer:
    """`T.make_tensor`, for a `T.handle` parameter."""
    if data is not None or elem_offset is not None:
        raise CompileError("T.match_buffer takes neither `data` nor `elem_offset`", "Use T.Buffer for a view.")
    return make_tensor(param, shape, dtype, strides)


def alloc_buffer(shape: object, dtype: object = "float32", scope: str = "global", annotations: object = None) -> Any:
    """A tile, or `T.alloc_global`, as `scope` says."""
    return alloc_global(shape, dtype) if scope == "global" else allocate(shape, dtype, scope)


def decl_buffer(
    shape: object,
    dtype: object = "float32",
    data: object = None,
    strides: object = None,
    elem_offset: object = None,
    scope: str = "global",
    align: int = 0,
    offset_factor: int = 0,
    buffer_type: str = "",
    axis_separators: object = None,
) -> Any:
    """A view of another buffer's `data`, or without that, `T.alloc_buffer`."""
    return alloc_buffer(shape, dtype, scope) if data is None else _array(shape, dtype, data, strides, elem_offset)


def _new_tensor(name: str, kind: TensorType) -> WholeBuffer:
    tensor = new_buffer(name, kind.shape, kind.dtype, "global", kind.strides)
    tracer().unnamed(tensor.storage)
    return tensor
