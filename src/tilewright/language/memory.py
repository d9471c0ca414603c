"""A block's own memory."""

from __future__ import annotations

import math
from collections.abc import Mapping

from tilewright.errors import CompileError
from tilewright.frontend.buffers import Variable, WholeBuffer
from tilewright.frontend.dtypes import dtype as Dtype
from tilewright.frontend.dtypes import element_type
from tilewright.frontend.limits import MAX_TILE_BYTES
from tilewright.frontend.loops import current_grid
from tilewright.frontend.packed import new_buffer, stored_throughout
from tilewright.frontend.parameters import as_extents
from tilewright.frontend.tracer import amend, tracer
from tilewright.frontend.values import describe
from tilewright.ir import build
from tilewright.ir.expressions import Buffer, Const, Space, static_shape
from tilewright.ir.printer import format_shape
from tilewright.ir.statements import Alloc, Assert


def _tile(shape: object, dtype: object, space: Space) -> WholeBuffer:
    tile = new_buffer(space, as_extents(shape, "a tile's shape"), Dtype(dtype), space)
    buffer = tile.buffer
    if buffer.static_size is None:
        raise CompileError(
            f"a tile's shape must be known while compiling, and {format_shape(buffer.shape)} is not",
            "Loop over tiles of a constant size.",
        )
    if buffer.static_size == 0:
        raise CompileError(f"a tile cannot be empty, as one of {format_shape(buffer.shape)} would be")
    if tracer().inside("parallel") and space != "local":
        raise CompileError("a tile belongs to the block, and cannot be allocated inside T.Parallel", "Move it above.")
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
    return _tile(shape, dtype, "shared")


def alloc_fragment(shape: object, dtype: object, scope: str = "local.fragment") -> WholeBuffer:
    """An uninitialised tile, one per block, that a GPU spreads over its threads' registers."""
    return _tile(shape, dtype, "fragment")


def alloc_local(shape: object, dtype: object, scope: str = "local") -> WholeBuffer:
    """An uninitialised array, one per thread."""
    return _tile(shape, dtype, "local")


def alloc_var(dtype: object, init: object = None, scope: str = "local.var") -> Variable:
    """A mutable scalar, one per thread: assigning to its name stores. It starts at `init`, or zero."""
    kind = Dtype(dtype)
    buffer = tracer().unnamed(Buffer("var", (), kind.storage if kind.width > 4 else element_type(kind), "var"))
    tracer().emit(Alloc(buffer))
    variable = Variable(WholeBuffer(buffer, kind), ())
    variable.store(0 if init is None or (isinstance(init, str) and init.startswith("local")) else init)
    return variable


def view(src: WholeBuffer, shape: object = None, dtype: object = None) -> WholeBuffer:
    """The same memory as a row-major array of another shape or dtype, with as many bits. Nothing is converted."""
    if not isinstance(src, WholeBuffer) or src.buffer.space == "local":
        raise CompileError(f"a view is of a whole tensor, shared tile or fragment, not {describe(src)}")
    old, kind = src.buffer, src.dtype if dtype is None else Dtype(dtype)
    extents = src.box.shape if shape is None else as_extents(shape, "a view's shape")
    if old.is_tile and static_shape(extents) is None:
        raise CompileError(f"a view of a tile needs a shape that is known while compiling, not {format_shape(extents)}")
    for sizes in (extents, old.shape):  # No statement declares a view, so no pass follows its shape's variables.
        if any(var.serial >= 0 and var not in tracer().scalars for extent in sizes for var in extent.variables):
            raise CompileError(
                f"a view needs shapes made of sizes and scalar parameters, and {format_shape(sizes)} is not one",
                "Compute the index into a flat tensor, or use T.make_tensor.",
            )
    if old.strides not in (None, build.row_major_strides(old.shape)):
        raise CompileError(f"{src.name} is strided, so it has no row-major view")
    result = new_buffer(src.name, extents, kind, old.space)
    same_size = build.equal(build.product([*extents, kind.width]), build.product([*src.box.shape, src.dtype.width]))
    rule = f"a view ({format_shape(extents)} of {kind}) must have as many bits as {src!r} of {src.dtype}"
    if same_size is build.FALSE:
        raise CompileError(rule)
    if same_size is not build.TRUE:
        tracer().emit(Assert(same_size, rule))
    amend(tracer().unnamed(result.buffer), base=old.memory)
    if old.is_tile:
        for buffer in (result.buffer, old.memory):
            amend(buffer, strides=build.row_major_strides(buffer.shape))
    return result


def reshape(src: WholeBuffer, shape: object) -> WholeBuffer:
    """The same memory as a row-major array of another shape."""
    return view(src, shape)


def annotate_safe_value(values: Mapping[WholeBuffer, object]) -> None:
    """Say what reading outside each tensor gives, in place of zero, throughout the function."""
    if not isinstance(values, Mapping):
        raise CompileError(f"T.annotate_safe_value takes a dict of tensors and values, not {describe(values)}")
    for tensor, value in values.items():
        if not isinstance(tensor, WholeBuffer):
            raise CompileError(f"T.annotate_safe_value takes tensors as keys, not {describe(tensor)}")
        constant = stored_throughout(value, tensor.dtype)
        if not isinstance(constant, Const):
            raise CompileError(f"the safe value of {tensor.name} must be known while compiling")
        if tensor.buffer.safe_value not in (None, constant):
            raise CompileError(f"{tensor.name} already has another safe value")
        amend(tensor.buffer, safe_value=constant)
