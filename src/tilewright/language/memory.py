"""A block's own memory."""

from __future__ import annotations

import math
from collections.abc import Mapping

from tilewright.errors import CompileError
from tilewright.frontend.buffers import Variable, WholeBuffer
from tilewright.frontend.dtypes import dtype as Dtype
from tilewright.frontend.limits import MAX_TILE_BYTES
from tilewright.frontend.loops import current_grid
from tilewright.frontend.packed import new_buffer, stored_throughout
from tilewright.frontend.parameters import as_extents
from tilewright.frontend.tracer import amend, tracer
from tilewright.frontend.values import describe
from tilewright.ir.expressions import Buffer, Const, Space
from tilewright.ir.printer import format_shape
from tilewright.ir.statements import Alloc

_SPACES: dict[object, Space] = {
    **dict.fromkeys(("shared", "shared.dyn"), "shared"),
    **dict.fromkeys(("local", "local.var"), "local"),
    "local.fragment": "fragment",
}


def allocate(shape: object, dtype: object, scope: object) -> WholeBuffer:
    if scope not in list(_SPACES):
        raise CompileError(f"a tile's `scope` is one of {', '.join(map(str, _SPACES))}, not {describe(scope)}")
    space = _SPACES[scope]
    if space == "fragment" and tracer().inside("parallel"):  # It belongs to one iteration, and so to one thread.
        space = "local"
    tile = new_buffer(space, as_extents(shape, "a tile's shape"), Dtype(dtype), space)
    buffer = tile.storage
    if buffer.static_size is None:
        raise CompileError(
            f"a tile's shape must be known while compiling, and {format_shape(buffer.shape)} is not",
            "Loop over tiles of a constant size.",
        )
    if buffer.static_size == 0:
        raise CompileError(f"a tile cannot be empty, as one of {format_shape(buffer.shape)} would be")
    if tracer().inside("parallel") and space != "local":
        raise CompileError(
            "a shared tile belongs to the block, and cannot be allocated inside T.Parallel", "Move it above."
        )
    tracer().emit(Alloc(tracer().unnamed(buffer)))
    grid = current_grid()
    grid.tile_bytes += buffer.static_size * buffer.dtype.bytes * (math.prod(grid.threads) if space == "local" else 1)
    if grid.tile_bytes > MAX_TILE_BYTES:
        raise CompileError(
            f"a block's tiles take {grid.tile_bytes:,} bytes with this one; the limit is {MAX_TILE_BYTES >> 20} MiB",
            "Loop over smaller tiles, or keep the data in a T.alloc_global. Each thread has its own local arrays.",
        )
    return tile


def alloc_shared(shape: object, dtype: object, scope: str = "shared.dyn") -> WholeBuffer:
    """An uninitialised tile, one per block."""
    return allocate(shape, dtype, scope)


def alloc_fragment(shape: object, dtype: object, scope: str = "local.fragment") -> WholeBuffer:
    """An uninitialised tile, one per block, that a GPU spreads over its threads' registers."""
    return allocate(shape, dtype, scope)


def alloc_local(shape: object, dtype: object, scope: str = "local") -> WholeBuffer:
    """An uninitialised array, one per thread."""
    return allocate(shape, dtype, scope)


def alloc_var(dtype: object, init: object = None, scope: str = "local.var") -> Variable:
    """A mutable scalar, one per thread: assigning to its name stores. It starts at `init`, or zero."""
    kind = Dtype(dtype)
    buffer = tracer().unnamed(Buffer("var", (), kind(0).expr.dtype if kind.width == 4 else kind.storage, "var"))
    tracer().emit(Alloc(buffer))
    variable = Variable(WholeBuffer(buffer, kind), ())
    variable.store(0 if init is None or (isinstance(init, str) and init.startswith("local")) else init)
    return variable


def annotate_unaligned(*tensors: WholeBuffer) -> None:
    """A GPU reads and writes these an element at a time, and so needs no other variant for any address or size."""
    for tensor in tensors:
        if not isinstance(tensor, WholeBuffer) or tensor.storage.space != "global":
            raise CompileError(f"T.annotate_unaligned takes tensors, not {describe(tensor)}")
        amend(tensor.storage.memory, is_unaligned=True)


def annotate_safe_value(safe_value_map: Mapping[WholeBuffer, object]) -> None:
    """Say what reading outside each tensor gives, in place of zero, throughout the function."""
    if not isinstance(safe_value_map, Mapping):
        raise CompileError(f"T.annotate_safe_value takes a dict of tensors and values, not {describe(safe_value_map)}")
    for tensor, value in safe_value_map.items():
        if not isinstance(tensor, WholeBuffer):
            raise CompileError(f"T.annotate_safe_value takes tensors as keys, not {describe(tensor)}")
        constant = stored_throughout(value, tensor.dtype)
        if not isinstance(constant, Const):
            raise CompileError(f"the safe value of {tensor.name} must be known while compiling")
        if tensor.storage.safe_value not in (None, constant):
            raise CompileError(f"{tensor.name} already has another safe value")
        amend(tensor.storage, safe_value=constant)
