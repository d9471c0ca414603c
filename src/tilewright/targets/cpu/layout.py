"""Where each element of a buffer lies in memory."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import reduce

from tilewright.caching import kept_on_argument
from tilewright.ir import build
from tilewright.ir.dtypes import DType
from tilewright.ir.effects import regions_touched
from tilewright.ir.expressions import Buffer, Const, Expr, Var
from tilewright.ir.statements import Prefetch, Region, Stmt
from tilewright.ir.traversal import expressions
from tilewright.targets.cpu.dots import Multiplier
from tilewright.targets.host.memory import CACHE_LINE as CACHE_LINE


@dataclass(frozen=True, eq=False, repr=False)
class PackedTile(Buffer):
    """A GEMM's operand, held as its multiplier wants it, so that the copy into it does the widening.

    With a `panel` width, each matrix (the last two axes) is cut into strips of that many columns, and the strips are
    stored one after another: a micro-kernel then reads its strip from start to end. Where the multiplier takes several
    rows at once, a strip's rows are interleaved in such groups.
    """

    multiplier: Multiplier = field(kw_only=True)
    panel: int | None = field(default=None, kw_only=True)


@dataclass(frozen=True, eq=False, repr=False)
class ThreadTile(Buffer):
    """What the threads hold in their variables and local arrays, with their numbers along its last axis."""


@dataclass(frozen=True, eq=False, repr=False)
class WarpTile(ThreadTile):
    """An element for each lane of one warp. It is accessed as one wide vector, and so can stay in registers."""


def interleaved_rows(buffer: Buffer) -> int:
    return buffer.multiplier.group if isinstance(buffer, PackedTile) and buffer.panel else 1


def storage_type(buffer: Buffer) -> DType:
    return buffer.multiplier.storage if isinstance(buffer, PackedTile) else buffer.dtype


def panel_width(buffer: Buffer) -> int | None:
    return buffer.panel if isinstance(buffer, PackedTile) else None


def _padded_shape(tile: Buffer) -> tuple[Expr, ...]:
    if tile.strides or len(tile.shape) < 2 or not isinstance(columns := tile.shape[-1], Const):
        return tile.shape
    if panel := panel_width(tile):
        return (*tile.shape[:-1], build.mul(build.ceildiv(columns, panel), panel))
    # Rows a large power of two apart would all fall in the same few cache sets.
    size = storage_type(tile).bytes
    return (*tile.shape[:-1], build.add(columns, CACHE_LINE // size * (columns.value * size % 1024 == 0)))


@kept_on_argument
def strides(buffer: Buffer) -> tuple[Expr, ...]:
    """In elements. For a matrix in panels, the last two are those within a panel."""
    if buffer.space == "global":
        return build.tensor_strides(buffer)
    steps = build.row_major_strides(_padded_shape(buffer))
    return (*steps[:-2], build.index(panel), build.ONE) if (panel := panel_width(buffer)) else steps


def element_offset(buffer: Buffer, indices: Sequence[Expr]) -> Expr:
    parts = list(map(build.mul, indices, strides(buffer)))
    if panel := panel_width(buffer):
        strip = build.mul(build.floordiv(indices[-1], panel), build.mul(buffer.shape[-2], panel))
        parts[-1] = build.add(strip, build.mul(build.floormod(indices[-1], panel), group := interleaved_rows(buffer)))
        if group > 1:
            parts[-2] = build.add(
                build.mul(build.floordiv(indices[-2], group), group * panel), build.floormod(indices[-2], group)
            )
    return reduce(build.add, parts, build.index(0))


def tile_bytes(tile: Buffer) -> Expr:
    return build.product([storage_type(tile).bytes, *_padded_shape(tile)])


def contiguous_axis(region: Region) -> int | None:
    """Which of a region's axes runs along consecutive memory."""
    steps = strides(region.buffer)
    return next((n for n, axis in reversed(list(enumerate(region.axes))) if steps[axis] is build.ONE), None)


def names_used(statements: Iterable[Stmt]) -> set[Var | Buffer]:
    """What the statements themselves need a value or an address for, with the sizes that address their buffers."""
    found: set[Var | Buffer] = set()
    for stmt in statements:
        buffers = {region.buffer for region in ([stmt.region] if isinstance(stmt, Prefetch) else regions_touched(stmt))}
        sizes = (size for buffer in buffers for size in (*buffer.shape, *(buffer.strides or ())))
        found.update((buffer.memory for buffer in buffers), *(expr.variables for expr in (*expressions(stmt), *sizes)))
    return found
