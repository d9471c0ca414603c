"""A block's own memory."""

from __future__ import annotations

from collections.abc import Mapping

from tilewright.errors import CompileError
from tilewright.frontend.buffers import Variable, WholeBuffer
from tilewright.frontend.dtypes import element_type
from tilewright.frontend.parameters import as_extents
from tilewright.frontend.tracer import tracer
from tilewright.frontend.values import convert, describe
from tilewright.ir.expressions import Buffer, Const, Space
from tilewright.ir.printer import format_shape
from tilewright.ir.statements import Alloc

MAX_TILE_ELEMENTS = 1 << 30


def _tile(shape: object, dtype: object, space: Space) -> WholeBuffer:
    buffer = Buffer(space, as_extents(shape, "a tile's shape"), element_type(dtype), space)
    if buffer.static_size is None:
        raise CompileError(
            f"a tile's shape must be known while compiling, and {format_shape(buffer.shape)} is not",
            "Loop over tiles of a constant size.",
        )
    if not 0 < buffer.static_size <= MAX_TILE_ELEMENTS:
        raise CompileError(f"a tile holds from 1 to 2³⁰ elements, not {format_shape(buffer.shape)}")
    if tracer().inside("parallel"):
        raise CompileError("a tile belongs to the block, and cannot be allocated inside T.Parallel", "Move it above.")
    tracer().emit(Alloc(tracer().unnamed(buffer)))
    return WholeBuffer(buffer)


def alloc_shared(shape: object, dtype: object, scope: str = "shared.dyn") -> WholeBuffer:
    """An uninitialised tile, one per block."""
    return _tile(shape, dtype, "shared")


def alloc_fragment(shape: object, dtype: object, scope: str = "local.fragment") -> WholeBuffer:
    """An uninitialised tile, one per block, that a GPU spreads over its threads' registers."""
    return _tile(shape, dtype, "fragment")


def alloc_var(dtype: object, init: object = None, scope: str = "local.var") -> Variable:
    """A mutable scalar: assigning to its name stores. It starts at `init`, or zero."""
    buffer = tracer().unnamed(Buffer("var", (), element_type(dtype), "var"))
    tracer().emit(Alloc(buffer))
    variable = Variable(buffer, ())
    variable.store(0 if init is None or isinstance(init, str) else init)  # A string here is `scope`, given early.
    return variable


def annotate_safe_value(values: Mapping[WholeBuffer, object]) -> None:
    """Say what reading outside each tensor gives, in place of zero, throughout the function."""
    for tensor, value in values.items():
        if not isinstance(tensor, WholeBuffer):
            raise CompileError(f"T.annotate_safe_value takes tensors as keys, not {describe(tensor)}")
        constant = convert(value, tensor.buffer.dtype).expr
        if not isinstance(constant, Const):
            raise CompileError(f"the safe value of {tensor.name} must be known while compiling")
        if tracer().safe_values.setdefault(tensor.buffer, constant) is not constant:
            raise CompileError(f"{tensor.name} already has another safe value")
