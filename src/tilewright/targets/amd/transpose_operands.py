"""Stores a GEMM's operand with K contiguous, where the LDS cannot transpose as it reads.

                                           copy(x[k :+ 32, c :+ 128], held)          a thread has 2 rows of 8
    copy(x[k :+ 32, c :+ 128], b)    →     copy(held, b.axes(1, 0))                  and writes 8 columns of 2
    gemm(a, b, acc)                        gemm(a, b.axes(1, 0), acc)                b is now 128×32

Each element is then shuffled once, by the thread that loads it, and not by every wave that reads it. Always legal.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from tilewright.analysis.roles import ThreadSet, walk_with_roles
from tilewright.ir import statements as s
from tilewright.ir.effects import regions_read, regions_touched
from tilewright.ir.expressions import Buffer
from tilewright.ir.layouts import Digit, Layout, blocked
from tilewright.ir.traversal import allocated, annotated, map_parts, rewrite_statements, walk
from tilewright.targets.gpu.alignment import VECTOR_BYTES
from tilewright.targets.gpu.context import Context
from tilewright.targets.gpu.shared_memory import panel_bytes, tile_shape

_LANES_IN_A_ROW = 8
"""They load a cache line, and leave the wave's other lanes enough rows to write to every bank."""


def transpose_operands(body: s.Block, context: Context) -> s.Block:
    users: dict[Buffer, list[s.Stmt]] = defaultdict(list)
    for stmt in walk(body):
        for buffer in {region.buffer for region in regions_touched(stmt)}:
            users[buffer].append(stmt)
    transposed = {
        tile: replace(tile, shape=(*tile.shape[:-2], tile.shape[-1], tile.shape[-2]))
        for tile in allocated(body)
        if tile.space == "shared" and tile.dtype.bytes < 4 and panel_bytes(tile)
        if all(_reads_across(stmt, tile) or _fills(stmt, tile, users) for stmt in users[tile])
    }
    layouts: dict[Buffer, Layout] = {}
    warps = dict(walk_with_roles(body, ThreadSet.of(context.launch).warps))

    def region(box: s.Region) -> s.Region:
        if box.buffer not in transposed:
            return box
        order = [*range(len(box.origin) - 2), len(box.origin) - 1, len(box.origin) - 2]
        origin, axes = tuple(box.origin[axis] for axis in order), tuple(order[axis] for axis in box.axes)
        return replace(box, buffer=transposed[box.buffer], origin=origin, axes=axes)

    def rule(stmt: s.Stmt) -> Iterator[s.Stmt]:
        if isinstance(stmt, s.Alloc):
            stmt = replace(stmt, buffer=transposed.get(stmt.buffer, stmt.buffer))
        elif isinstance(stmt, s.Copy) and (tile := stmt.target.buffer) in transposed:
            layout = _in_patches(tile, len(warps[stmt]) * s.WARP, context.architecture.lanes)
            context.report.note(stmt, "transposed", f"{tile.name} is transposed on its way into the LDS")
            if stmt.source.buffer.space == "global":
                held = s.Region.whole(replace(tile, shape=tile.shape[-2:], space="fragment"))
                yield from (s.Alloc(held.buffer), replace(stmt, target=held))
                stmt = replace(stmt, source=held)
            layouts[stmt.source.buffer] = layout
        yield map_parts(stmt, region=region)

    return annotated(rewrite_statements(body, rule), "layout", layouts) if transposed else body


def _last_axes(tile: Buffer) -> tuple[int, int]:
    return len(tile.shape) - 2, len(tile.shape) - 1


def _reads_across(stmt: s.Stmt, tile: Buffer) -> bool:
    if not isinstance(stmt, s.Gemm) or stmt.c.buffer is tile:
        return False
    k_first = [side for side in (stmt.a.permuted((1, 0)), stmt.b) if side.buffer is tile]
    return bool(k_first) and all(side.axes == _last_axes(tile) for side in k_first)


def _fills(stmt: s.Stmt, tile: Buffer, users: dict[Buffer, list[s.Stmt]]) -> bool:
    """Whether a statement fills a tile from a tensor, or from a fragment that serves nothing else."""
    if not isinstance(stmt, s.Copy) or stmt.target.buffer is not tile:
        return False
    source = stmt.source.buffer
    if (stmt.target.axes, stmt.target.shape) != (_last_axes(tile), tile.shape[-2:]):
        return False
    if source.space != "fragment":
        return source.space == "global"
    others = [other for other in users[source] if not (isinstance(other, s.Copy) and other.target.buffer is tile)]
    is_read = any(box.buffer is source for other in others for box in regions_read(other))
    is_result = any(isinstance(other, s.Gemm) for other in others)
    return stmt.source == s.Region.whole(source) and not (is_read or is_result or source.strides)


def _in_patches(tile: Buffer, threads: int, lanes: int) -> Layout:
    """A thread gets a patch that is at least a word in both directions, and as wide as a load where it can be."""
    (k_size, columns), size = tile_shape(tile)[-2:], tile.dtype.bytes
    share, word = 1 << max(k_size * columns // threads, 1).bit_length() - 1, 4 // size
    width = max(word, min(VECTOR_BYTES // size, share // word))
    height = math.gcd(k_size, max(word, min(2 * word, share // width)))
    line = math.gcd(columns, _LANES_IN_A_ROW * width)
    coarse = blocked((columns // line, k_size // height, line), (2, 1, 0), width, lanes, threads // lanes)

    def fine(digit: Digit) -> Digit:
        if digit.axis is None:
            return digit
        axis, scale = ((1, line), (0, height), (1, 1))[digit.axis]
        return Digit(digit.size, axis, digit.stride * scale)

    run, *others = map(fine, coarse.registers)
    return Layout(2, (run, Digit(height, 0, 1), *others), tuple(map(fine, coarse.threads)))
