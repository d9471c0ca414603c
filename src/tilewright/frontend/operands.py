"""From the operands that a user writes (buffers, slices, points) to the regions that tile operations take."""

from __future__ import annotations

from dataclasses import replace

from tilewright.errors import CompileError
from tilewright.frontend.buffers import Element, Slice, WholeBuffer, as_place, steps_of
from tilewright.frontend.pointers import Pointer
from tilewright.frontend.tracer import tracer
from tilewright.frontend.values import describe
from tilewright.ir import build
from tilewright.ir.expressions import Const, Expr, static_shape
from tilewright.ir.printer import format_shape
from tilewright.ir.statements import Region

Operand = WholeBuffer | Slice | Element

_PRIVACY = {"global": 0, "shared": 1, "fragment": 2, "local": 2, "var": 2}


def region(operation: str, operand: object, *, takes_steps: bool = False) -> Region:
    """A caller that `takes_steps` finds the elements with `indices_in`."""
    operand = as_place(operand)
    if steps_of(operand) and not takes_steps:
        raise CompileError(f"{operation} cannot take a slice with a step", "T.copy the slice to or from a tile.")
    if isinstance(operand, Operand) and operand.whole.is_indirect and not takes_steps:
        raise CompileError(f"{operation} cannot take a view with strides or an offset", "T.copy it to or from a tile.")
    if isinstance(operand, WholeBuffer | Slice):
        return operand.box
    if isinstance(operand, Pointer):
        return Region(operand.whole.storage, operand.indices)
    if isinstance(operand, Element):
        return Region(operand.storage, tracer().freeze(*operand.place().origin))
    raise CompileError(f"{operation} takes buffers and slices of them, not {describe(operand)}")


def point(operation: str, operand: object) -> Element:
    operand = operand.element() if isinstance(operand, Pointer) else as_place(operand)
    if not isinstance(operand, Element):
        raise CompileError(f"{operation} takes one element, as in `x[i]`, not {describe(operand)}")
    return operand.place()


def is_per_thread(*operands: Operand) -> bool:
    """Whether an operation is each thread's own business, and not the block's."""
    return any(operand.whole.storage.is_private for operand in operands)


def goes_by_elements(*operands: Operand) -> bool:
    is_irregular = (side.whole.dtype.is_packed or side.whole.is_indirect or steps_of(side) for side in operands)
    return is_per_thread(*operands) or any(is_irregular)


def tile_region(operation: str, operand: Operand) -> Region:
    found = region(operation, operand)
    if not found.buffer.is_tile:
        raise CompileError(
            f"{operation} works on tiles, and {found.buffer.name} is not one",
            "T.copy it to or from a T.alloc_shared or T.alloc_fragment tile.",
        )
    if static_shape(found.shape) is None:
        raise CompileError(f"{operation}: the shape {format_shape(found.shape)} must be known while compiling")
    for start, extent, size in zip(found.origin, found.extents, operand.whole.box.shape, strict=True):
        if build.FALSE in (build.at_most(0, start), build.at_most(build.add(start, extent), size)):
            raise CompileError(f"{operation}: {describe(operand)} reaches outside that tile")
    return found


def all_axes(box: Region) -> Region:
    """With the axes that a scalar index picks, as axes of extent 1."""
    return replace(box, axes=tuple(range(len(box.origin))), shape=box.extents)


def squeezed(box: Region) -> Region:
    return box.permuted([axis for axis, extent in enumerate(box.shape) if extent is not build.ONE])


def matrix(operation: str, operand: Operand, transposed: bool) -> Region:
    """The last two axes of a tile or slice, or its only two sliced ones."""
    box = tile_region(operation, operand)
    rank = len(box.origin)
    if box.buffer.is_private:
        raise CompileError(f"{operation} takes shared tiles and fragments, and {box.buffer.name} is thread-local")
    if len(box.axes) != 2:
        if rank < 2 or not box.axes or any(extent is not build.ONE for extent in box.extents[:-2]):
            raise CompileError(f"{operation}: {describe(operand)} is not a matrix", "Slice exactly two of its axes.")
        box = replace(box, axes=(rank - 2, rank - 1), shape=box.extents[-2:])
    return box.permuted((1, 0)) if transposed else box


def _spanning(origin: Region, extents: tuple[Expr, ...]) -> Region:
    """The region that starts at a point and borrows `extents` for its last axes."""
    rank = len(origin.origin)
    if len(extents) > rank:
        extents = tuple(extent for extent in extents if extent is not build.ONE)[-rank:] if rank else ()
    return replace(origin, axes=tuple(range(rank - len(extents), rank)), shape=extents)


def paired(operation: str, src: object, dst: object, *, target_rules: bool = False) -> tuple[Region, Region]:
    """Two regions of one shape, by the rules of `T.copy`. With `target_rules`, the target always sets the shape."""
    source, target = (region(operation, side, takes_steps=True) for side in (src, dst))
    if isinstance(src, Element | Pointer):
        source = _spanning(source, target.extents)
    elif isinstance(dst, Element | Pointer):
        target = _spanning(target, source.extents)
    mismatch = CompileError(
        f"{operation}: the shapes differ: {format_shape(source.extents)} from {source.buffer.name}, "
        f"{format_shape(target.extents)} to {target.buffer.name}",
        "Slice both to one shape, or give one side as an origin, as in `x[i, j]`. Nothing is transposed or broadcast.",
    )
    if isinstance(src, WholeBuffer) and isinstance(dst, WholeBuffer) and source.shape != target.shape:
        raise mismatch
    # A run-time extent may be 1 too, opposite a constant 1.
    if len(squeezed(source).shape) == len(squeezed(target).shape) or static_shape(source.shape + target.shape):
        source, target = squeezed(source), squeezed(target)
    if len(source.shape) != len(target.shape):
        raise mismatch
    for first, second in zip(source.shape, target.shape, strict=True):
        if first is not second and isinstance(first, Const) and isinstance(second, Const):
            raise mismatch
    shape = (
        target.shape if target_rules or _PRIVACY[target.buffer.space] > _PRIVACY[source.buffer.space] else source.shape
    )
    return replace(source, shape=shape), replace(target, shape=shape)
