"""From the operands that a user writes (buffers, slices, points) to the regions that tile operations take."""

from __future__ import annotations

from dataclasses import replace

from tilewright.errors import CompileError
from tilewright.frontend.buffers import Element, Slice, WholeBuffer
from tilewright.frontend.tracer import tracer
from tilewright.frontend.values import describe
from tilewright.ir import build
from tilewright.ir.expressions import Const, Expr, static_shape
from tilewright.ir.printer import format_shape
from tilewright.ir.statements import Region

_PRIVACY = {"global": 0, "shared": 1, "fragment": 2, "var": 2}


def region(operation: str, operand: object) -> Region:
    if isinstance(operand, WholeBuffer | Slice):
        return operand.region
    if isinstance(operand, Element):
        return Region(operand.buffer, tracer().freeze(*operand.indices))
    raise CompileError(f"{operation} takes buffers and slices of them, not {describe(operand)}")


def tile_region(operation: str, operand: object) -> Region:
    found = region(operation, operand)
    if not found.buffer.is_tile:
        raise CompileError(
            f"{operation} works on tiles, and {found.buffer.name} is not one",
            "T.copy it to or from a T.alloc_shared or T.alloc_fragment tile.",
        )
    if static_shape(found.shape) is None:
        raise CompileError(f"{operation}: the shape {format_shape(found.shape)} must be known while compiling")
    return found


def squeezed(box: Region) -> Region:
    return box.permuted([axis for axis, extent in enumerate(box.shape) if extent is not build.ONE])


def matrix(operation: str, operand: object, transposed: bool) -> Region:
    """The last two axes of a tile or slice, or its only two sliced ones."""
    box = tile_region(operation, operand)
    rank = len(box.origin)
    if len(box.axes) != 2:
        if rank < 2 or not box.axes or any(extent is not build.ONE for extent in box.extents[:-2]):
            raise CompileError(f"{operation}: {describe(operand)} is not a matrix", "Slice exactly two of its axes.")
        box = replace(box, axes=(rank - 2, rank - 1), shape=box.extents[-2:])
    return box.permuted((1, 0)) if transposed else box


def _spanning(point: Region, extents: tuple[Expr, ...]) -> Region:
    """The region that starts at a point and borrows `extents` for its last axes."""
    rank = len(point.origin)
    if len(extents) > rank:
        extents = tuple(extent for extent in extents if extent is not build.ONE)[-rank:] if rank else ()
    return replace(point, axes=tuple(range(rank - len(extents), rank)), shape=extents)


def paired(operation: str, src: object, dst: object) -> tuple[Region, Region]:
    """Two regions of one shape, by the rules of `T.copy`."""
    source, target = region(operation, src), region(operation, dst)
    if isinstance(src, Element):
        source = _spanning(source, target.extents)
    elif isinstance(dst, Element):
        target = _spanning(target, source.extents)
    mismatch = CompileError(
        f"{operation}: the shapes differ: {format_shape(source.extents)} from {source.buffer.name}, "
        f"{format_shape(target.extents)} to {target.buffer.name}",
        "Slice both to one shape, or give one side as an origin, as in `x[i, j]`. Nothing is transposed or broadcast.",
    )
    if isinstance(src, WholeBuffer) and isinstance(dst, WholeBuffer) and source.shape != target.shape:
        raise mismatch
    source, target = squeezed(source), squeezed(target)
    if len(source.shape) != len(target.shape):
        raise mismatch
    for first, second in zip(source.shape, target.shape, strict=True):
        if first is not second and isinstance(first, Const) and isinstance(second, Const):
            raise mismatch
    shape = target.shape if _PRIVACY[target.buffer.space] > _PRIVACY[source.buffer.space] else source.shape
    return replace(source, shape=shape), replace(target, shape=shape)
