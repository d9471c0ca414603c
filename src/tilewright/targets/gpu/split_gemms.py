"""Brings a GEMM's operands into shared memory a part of K at a time, where whole tiles do not fit.

    copy(x[r :+ 256, k :+ 128], a)         for part in range(4):
    copy(y[k :+ 128, c :+ 128], b)    →        copy(x[r :+ 256, k + 32 * part :+ 32], a)        a is now 256×32
    gemm(a, b, acc)                            copy(y[k + 32 * part :+ 32, c :+ 128], b)
                                               gemm(a, b, acc)

First `bypass_tiles` lets the readers of a tile see through to its source, which also removes the tiles that only pass
a result on to a tensor. Then each GEMM that reads tensors gets its loop, which `flatten_loops` merges with a pipelined
one around it. Legal for tensors that the function never writes.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilewright.analysis.dependences import Dependences
from tilewright.analysis.outline import without
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.effects import buffers_read, buffers_written
from tilewright.ir.elementwise import in_pieces
from tilewright.ir.expressions import Buffer, Expr
from tilewright.ir.report import Report
from tilewright.ir.traversal import allocated, blocks, rewrite_statements, walk
from tilewright.passes.read_in_place import read_in_place
from tilewright.targets.gpu.gemms import gemm_shape, operand_type
from tilewright.targets.gpu.nodes import when

_LEAST_K_BYTES = 32
"""What the matrix instructions take in one step."""


def bypass_tiles(launch: s.Launch, function: s.Function, report: Report, *, rereads: bool) -> s.Launch:
    """Remove the shared tiles that all readers can do without.

    Unless it `rereads`, a tile stays if a loop uses it many times for each fill.
    """
    dependences, statements = Dependences.of(function), list(walk(launch.body))
    tiles = {tile for tile in allocated(launch.body) if tile.space == "shared"}
    if not rereads:
        for loop in (stmt for stmt in statements if isinstance(stmt, s.For | s.While)):
            tiles -= buffers_read(loop.body) - buffers_written(loop.body)
    # A GEMM would want a fragment in its own layout, and so send it through shared memory after all.
    in_use = buffers_read(stmt for stmt in statements if not isinstance(stmt, s.Copy) and not any(blocks(stmt)))
    for copy in (stmt for stmt in statements if isinstance(stmt, s.Copy)):
        source, tile = copy.source.buffer, copy.target.buffer
        if dependences.others_may_write(source) if source.space == "global" else tile in in_use:
            tiles.discard(tile)

    def bypassing(tiles: set[Buffer], report: Report) -> s.Launch:
        (forwarded,) = read_in_place(replace(function, body=s.Block([launch])), report, unwanted=tiles).body
        assert isinstance(forwarded, s.Launch)
        unread = tiles - buffers_read(forwarded.body)
        fills = {stmt for stmt in walk(forwarded.body) if isinstance(stmt, s.Copy) and stmt.target.buffer in unread}
        return replace(forwarded, body=without(forwarded.body, fills))

    # A tile that keeps even one reader saves nothing.
    return bypassing(tiles - buffers_read(bypassing(tiles, Report("", "")).body), report)


def split_gemms(launch: s.Launch, report: Report, most_bytes: int) -> s.Launch:
    """The parts that one GEMM stages take at most so many bytes, if one step of its instruction allows."""

    def rule(stmt: s.Stmt) -> Iterator[s.Stmt]:
        if isinstance(stmt, s.Gemm) and "global" in (stmt.a.buffer.space, stmt.b.buffer.space):
            yield from _split(stmt, _part_length(stmt, most_bytes), report)
        else:
            yield stmt

    return replace(launch, body=rewrite_statements(launch.body, rule))


def _part_length(gemm: s.Gemm, most_bytes: int) -> int:
    """The longest that fits, but one that divides K if there is any."""
    rows, columns, k_size = gemm_shape(gemm)
    staged = [
        (operand_type(gemm, side).bytes, n) for side, n in ((gemm.a, rows), (gemm.b, columns)) if _in_tensor(side)
    ]
    longest, unit = most_bytes // sum(size * n for size, n in staged), _LEAST_K_BYTES // min(staged)[0]
    if k_size <= max(longest, unit):
        return k_size
    return max(range(unit, longest + 1, unit), key=lambda length: (k_size % length == 0, length), default=unit)


def _in_tensor(operand: s.Region) -> bool:
    return operand.buffer.space == "global"


def _split(gemm: s.Gemm, length: int, report: Report) -> Iterator[s.Stmt]:
    k_size, c, location = gemm_shape(gemm)[2], gemm.c, gemm.location
    if length == k_size:
        yield from _staged(gemm)
        return
    text = f"its tiles do not fit in shared memory, so they are loaded {length} of K's {k_size} at a time"
    report.warn(gemm, "split", text, "Use smaller tiles.")
    # The sum is still rounded only once, and the operands are read before it is written.
    if c.buffer.dtype.working is not c.buffer.dtype or c.buffer.memory in (gemm.a.buffer.memory, gemm.b.buffer.memory):
        c = s.Region.whole(Buffer(c.buffer.name, c.shape, c.buffer.dtype.working, "fragment"))
        yield from (s.Alloc(c.buffer), s.Copy(gemm.c, c, location=location))
    yield from when(gemm.clear, [s.Fill(c, build.const(0, c.buffer.dtype), location=location)])

    def part(start: Expr, size: int) -> Iterator[s.Stmt]:
        a, b = gemm.a.part(1, start, size), gemm.b.part(0, start, size)
        return _staged(replace(gemm, a=a, b=b, c=c, max_depth=size, clear=build.FALSE))

    names_registers = "fragment" in (gemm.a.buffer.space, gemm.b.buffer.space)
    yield from in_pieces(k_size, length, part, gemm, unrolled=names_registers)
    if c is not gemm.c:
        yield s.Copy(c, gemm.c, location=location)


def _staged(gemm: s.Gemm) -> Iterator[s.Stmt]:
    """Each tile is contiguous along the same axis as its tensor."""
    operands = [gemm.a, gemm.b]
    for side, operand in enumerate(operands):
        if _in_tensor(operand):
            order = (1, 0) if build.tensor_strides(operand.buffer)[operand.axes[0]] is build.ONE else (0, 1)
            source = operand.permuted(order)
            tile = s.Region.whole(Buffer(operand.buffer.name, source.shape, operand_type(gemm, operand), "shared"))
            yield from (s.Alloc(tile.buffer), s.Copy(source, tile, location=gemm.location))
            operands[side] = tile.permuted(order)
    yield replace(gemm, a=operands[0], b=operands[1])
