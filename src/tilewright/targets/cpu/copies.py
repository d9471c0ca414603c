"""Copies that rearrange their elements in registers: transpositions, and the interleaving of a panel's rows."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace

from tilewright.analysis.simplify import simplify
from tilewright.ir import build
from tilewright.ir.dtypes import BY_NAME, UINT32
from tilewright.ir.expressions import Buffer, Var
from tilewright.ir.statements import Copy, Region
from tilewright.targets.cpu import layout
from tilewright.targets.cpu.lanes import Scope
from tilewright.targets.llvm import conversions
from tilewright.targets.llvm.values import Val

MAX_STAGED = 1 << 16
"""The most elements that go through a tile for the sake of a transposition."""


def emit_copy(copy: Copy, scope: Scope) -> None:
    """Emit a copy that `expand_tiles` did not turn into loops."""
    (_transpose if transposes(copy) else _interleave)(copy, scope.nested())


def transposes(copy: Copy) -> bool:
    axes = {layout.contiguous_axis(copy.source), layout.contiguous_axis(copy.target)}
    return len(axes) == 2 and None not in axes


def staging_tile(box: Region, along: int) -> Region:
    """A new tile, seen in the shape of a box, that is contiguous along one of its axes."""
    order = sorted(range(len(box.shape)), key=lambda axis: axis == along)
    tile = Buffer(f"{box.buffer.name}_staged", box.permuted(order).shape, box.buffer.dtype, "shared")
    return Region.whole(tile).permuted([order.index(axis) for axis in range(len(order))])


def _as_stored(value: Val, copy: Copy) -> Val:
    wanted, held = copy.target.buffer.dtype, layout.storage_type(copy.target.buffer)
    return conversions.to_stored(
        conversions.convert(conversions.convert(value, copy.source.buffer.dtype, wanted), wanted, held), held
    )


def _interleave(copy: Copy, scope: Scope) -> None:
    """The rows are a whole number of groups. A panel is padded, so whole vectors can be stored in it."""
    (rows, columns), tile = copy.source.shape, copy.target.buffer
    group, k, j = layout.interleaved_rows(tile), Var("k"), Var("j")
    groups = simplify(build.floordiv(rows, group), scope.facts)
    with scope.code.count(scope(groups)) as scope.values[k]:
        for inner in replace(scope.counting(k, groups), row=k).vectors(j, columns):
            assert inner.lanes
            word = scope.code.const(0, UINT32, inner.lanes.count)
            for n in range(group):
                part = _as_stored(inner(copy.source.load((build.add(build.mul(k, group), n), j))), copy)
                word |= part.to(BY_NAME[f"uint{32 // group}"]).to(UINT32) << 32 // group * n
            scope.code.store(
                word, replace(inner, lanes=None).address(tile, copy.target.indices((build.mul(k, group), j)))
            )


def _transpose(copy: Copy, scope: Scope) -> None:
    """Both regions are in range, and are a whole number of squares. Interleaved rows move together, as one word."""
    code, source, target, lanes = scope.code, copy.source, copy.target, scope.isa.lanes
    along_source, along_target = layout.contiguous_axis(source), layout.contiguous_axis(target)
    assert along_source is not None and along_target is not None
    position, group, given = (
        [Var("x") for _ in source.shape],
        layout.interleaved_rows(target.buffer),
        source.buffer.dtype,
    )

    def rows(region: Region, axis: int, step: int) -> list[Val]:
        first = scope.address(region.buffer, region.indices(position))
        stride = build.mul(layout.strides(region.buffer)[region.axes[axis]], step)
        return [first.offset(scope(build.mul(stride, row)), layout.storage_type(region.buffer)) for row in range(lanes)]

    with ExitStack() as loops:
        # The source is usually the one further from the core, so it is read along its rows.
        for axis in sorted(range(len(position)), key=lambda axis: (axis == along_source, axis == along_target)):
            step = {along_source: lanes * group, along_target: lanes}.get(axis, 1)
            scope.values[position[axis]] = loops.enter_context(code.count(scope(source.shape[axis]), step=step))
        vectors = []
        for address in rows(source, along_target, 1):
            if source.buffer.space == "global":
                address.offset(
                    scope(build.mul(layout.strides(source.buffer)[source.axes[along_target]], lanes)), given
                ).prefetch()
            raw = code.load(address, conversions.stored_type(given), lanes * group)
            vector = _as_stored(conversions.from_stored(raw, given), copy)
            vectors.append(vector.regrouped(UINT32) if group > 1 else vector)
        for address, vector in zip(rows(target, along_source, group), _transposed(vectors), strict=True):
            code.store(vector, address)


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
