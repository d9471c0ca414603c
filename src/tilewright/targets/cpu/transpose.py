"""Transposing copies, a square of vectors at a time, in registers."""

from __future__ import annotations

from contextlib import ExitStack

from tilewright.ir import build
from tilewright.ir.expressions import Var
from tilewright.ir.statements import Copy, Region
from tilewright.targets.cpu import layout
from tilewright.targets.cpu.lanes import Scope
from tilewright.targets.llvm import conversions
from tilewright.targets.llvm.builder import Val


def emit_transpose(copy: Copy, scope: Scope) -> None:
    """Both regions are in range, and their contiguous axes are a whole number of vectors long."""
    scope = scope.nested()
    code, source, target, lanes = scope.code, copy.source, copy.target, scope.isa.lanes
    along_source, along_target = layout.contiguous_axis(source), layout.contiguous_axis(target)
    assert along_source is not None and along_target is not None
    position = [Var("x") for _ in source.shape]

    def rows(region: Region, axis: int) -> list[Val]:
        first = scope.address(region.buffer, region.indices(position))
        stride = layout.strides(region.buffer)[region.axes[axis]]
        return [first.offset(scope(build.mul(stride, row)), layout.storage_type(region.buffer)) for row in range(lanes)]

    with ExitStack() as loops:
        # The source is usually the one further from the core, so it is read along its rows.
        for axis in sorted(range(len(position)), key=lambda axis: (axis == along_source, axis == along_target)):
            step = lanes if axis in (along_source, along_target) else 1
            scope.values[position[axis]] = loops.enter_context(code.count(scope(source.shape[axis]), step=step))
        given, wanted, held = source.buffer.dtype, target.buffer.dtype, layout.storage_type(target.buffer)
        vectors = []
        for address in rows(source, along_target):
            vector = conversions.from_stored(code.load(address, conversions.stored_type(given), lanes), given)
            vectors.append(conversions.convert(conversions.convert(vector, given, wanted), wanted, held))
        for address, vector in zip(rows(target, along_source), _transposed(vectors), strict=True):
            code.store(conversions.to_stored(vector, held), address)


def _transposed(vectors: list[Val]) -> list[Val]:
    """Swap the off-diagonal quarters of the square, then those of each quarter, and so on down."""
    size = len(vectors)
    for span in (size >> level for level in range(1, size.bit_length())):
        low = [lane + size - span if lane & span else lane for lane in range(size)]
        high = [lane + span for lane in low]
        vectors = [
            vectors[row & ~span].shuffle(high if row & span else low, vectors[row | span]) for row in range(size)
        ]
    return vectors
