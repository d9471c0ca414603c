"""Other names for a buffer's memory."""

from __future__ import annotations

from dataclasses import replace

from tilewright.analysis.simplify import simplify
from tilewright.errors import CompileError
from tilewright.frontend.buffers import WholeBuffer
from tilewright.frontend.dtypes import dtype as Dtype
from tilewright.frontend.packed import new_buffer
from tilewright.frontend.parameters import as_extents
from tilewright.frontend.tracer import amend, tracer
from tilewright.frontend.values import Value, as_index, describe
from tilewright.ir import build
from tilewright.ir.expressions import Expr, static_shape
from tilewright.ir.printer import format_shape
from tilewright.ir.statements import Assert
from tilewright.passes.legalize.local_views import flat_position


class _StridedView(WholeBuffer):
    """A view that is not row-major, or does not cover its memory. Only the flat view under it reaches the IR."""

    is_indirect = True

    def __init__(self, flat: WholeBuffer, shape: tuple[Expr, ...], strides: tuple[Expr, ...], offset: Expr) -> None:
        super().__init__(tracer().unnamed(replace(flat.storage, shape=shape, strides=strides)), flat.dtype)
        self._flat, self._strides, self.offset = flat, strides, offset

    def resolved(self, indices: tuple[Expr, ...]) -> tuple[WholeBuffer, tuple[Expr, ...]]:
        position = flat_position(indices, self.box.shape, self._strides, tracer().annotations.facts, self.offset)
        return self._flat, (position,)

    def load(self, indices: tuple[Expr, ...]) -> Expr:
        return self._flat.load(self.resolved(indices)[1])

    def store(self, indices: tuple[Expr, ...], value: object) -> None:
        self._flat.store(self.resolved(indices)[1], value)


def view(src: WholeBuffer, shape: object = None, dtype: object = None, strides: object = None) -> WholeBuffer:
    """The same memory as an array of another shape or dtype, with as many bits. Nothing is converted."""
    _check_viewable(src)
    kind = src.dtype if dtype is None else Dtype(dtype)
    extents = src.box.shape if shape is None else as_extents(shape, "a view's shape")
    _check_shape(src, extents)
    result = _row_major(src, extents, kind)
    same_size = simplify(build.equal(build.product([*extents, kind.width]), _bits(src)), tracer().annotations.facts)
    rule = f"a view ({format_shape(extents)} of {kind}) must have as many bits as {src!r} of {src.dtype}"
    if same_size is build.FALSE:
        raise CompileError(rule)
    if same_size is not build.TRUE:
        tracer().emit(check := Assert(same_size, rule, location=tracer().here()))
        tracer().view_checks[check] = src.storage.memory
    if strides is None or as_extents(strides, "a view's strides") == build.row_major_strides(extents):
        return result
    return part_of(src, tuple(map(Value, extents)), kind, strides)


def reshape(src: WholeBuffer, shape: object) -> WholeBuffer:
    """The same memory as a row-major array of another shape."""
    return view(src, shape)


def part_of(src: WholeBuffer, shape: object, dtype: object, strides: object = None, offset: object = 0) -> WholeBuffer:
    """An array anywhere in a buffer's memory. The strides and the offset count elements of its own dtype."""
    _check_viewable(src)
    kind, extents = Dtype(dtype), as_extents(shape, "a view's shape")
    steps = build.row_major_strides(extents) if strides is None else as_extents(strides, "a view's strides")
    if len(steps) != len(extents):
        raise CompileError(f"this view has {len(extents)} sizes and {len(steps)} strides")
    (start,), facts = tracer().freeze(as_index(offset, "a view's offset")), tracer().annotations.facts
    is_smaller = simplify(build.less(build.product([*extents, kind.width]), _bits(src)), facts) is build.TRUE
    if start is build.ZERO and steps == build.row_major_strides(extents) and not is_smaller:
        return view(src, shape, kind)
    _check_shape(src, extents)
    flat = _row_major(src, (simplify(build.floordiv(_bits(src), kind.width), facts),), kind)
    return _StridedView(flat, extents, steps, start)


def _bits(src: WholeBuffer) -> Expr:
    return build.product([*src.box.shape, src.dtype.width])


def _check_viewable(src: object) -> None:
    if not isinstance(src, WholeBuffer):
        raise CompileError(f"a view is of a whole tensor or tile, not {describe(src)}")
    if src.is_indirect or src.storage.strides not in (None, build.row_major_strides(src.storage.shape)):
        raise CompileError(f"{src.name} is strided, so it has no row-major view")


def _check_shape(src: WholeBuffer, extents: tuple[Expr, ...]) -> None:
    if src.storage.is_tile and static_shape(extents) is None:
        raise CompileError(f"a view of a tile needs a shape that is known while compiling, not {format_shape(extents)}")
    # No statement declares a view, so no pass follows its shape's variables.
    for sizes in (extents, src.storage.shape):
        if any(var.serial >= 0 and var not in tracer().scalars for extent in sizes for var in extent.variables):
            raise CompileError(
                f"a view needs shapes made of sizes and scalar parameters, and {format_shape(sizes)} is not one",
                "Compute the index into a flat tensor, or use T.make_tensor.",
            )


def _row_major(src: WholeBuffer, extents: tuple[Expr, ...], kind: Dtype) -> WholeBuffer:
    old, result = src.storage, new_buffer(src.name, extents, kind, src.storage.space)
    amend(tracer().unnamed(result.storage), base=old.memory)
    if old.space in ("shared", "fragment"):
        for buffer in (result.storage, old.memory):
            amend(buffer, strides=build.row_major_strides(buffer.shape))
    return result
