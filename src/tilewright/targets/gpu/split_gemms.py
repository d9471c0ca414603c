"""Brings a GEMM's operands into shared memory a part of K at a time, where whole tiles do not fit.

    copy(x[r :+ 256, k :+ 128], a)         for part in range(4):
    copy(y[k :+ 128, c :+ 128], b)    →        copy(x[r :+ 256, k + 32 * part :+ 32], a)        a is now 256×32
    gemm(a, b, acc)                            copy(y[k + 32 * part :+ 32, c :+ 128], b)
                                               gemm(a, b, acc)

First the readers of a copied tile see through to its source, which also removes the tiles that only pass a result on
to a tensor. Then each GEMM that reads tensors gets its loop, which `flatten_loops` merges with a pipelined one around
it. A tile that a parallel loop computes from tensors is computed by parts too. Legal for tensors that the function
never writes.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from tilewright.analysis.dependences import Dependences
from tilewright.analysis.outline import without
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.effects import buffers_read, buffers_written, regions_touched
from tilewright.ir.elementwise import in_pieces, loop_over
from tilewright.ir.expressions import Buffer, Expr, Var
from tilewright.ir.report import Report
from tilewright.ir.traversal import allocated, blocks, renewed, rewrite_statements, substitute, walk
from tilewright.passes.read_in_place import read_in_place
from tilewright.targets.gpu.context import Fit
from tilewright.targets.gpu.gemms import gemm_shape, operand_type
from tilewright.targets.gpu.nodes import when

_LEAST_K_BYTES = 32
"""What the matrix instructions take in one step."""


def split_gemms(launch: s.Launch, function: s.Function, fit: Fit, report: Report) -> s.Launch:
    tiles = {tile for tile in allocated(launch.body) if tile.space == "shared"}
    if not fit.rereads:
        for loop in (stmt for stmt in walk(launch.body) if isinstance(stmt, s.For | s.While)):
            tiles -= buffers_read(loop.body) - buffers_written(loop.body)
    launch = _bypass_copies(launch, function, tiles, report)
    fills = dict(_computed_operands(launch, tiles, Dependences.of(function)))
    splitter = _Splitter(fills, fit.part_bytes or 0, report)
    return replace(launch, body=rewrite_statements(without(launch.body, set(fills.values())), splitter.rule))


def _bypass_copies(launch: s.Launch, function: s.Function, tiles: set[Buffer], report: Report) -> s.Launch:
    """Remove those of the tiles that all readers can do without."""
    dependences, statements, tiles = Dependences.of(function), list(walk(launch.body)), set(tiles)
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


def _computed_operands(
    launch: s.Launch, tiles: set[Buffer], dependences: Dependences
) -> Iterator[tuple[Buffer, s.Parallel]]:
    """The tiles that one loop fills from tensors, as soon as they are allocated, and that GEMMs then read whole."""
    statements = list(walk(launch.body))
    for block in (block for stmt in (launch, *statements) for block in blocks(stmt)):
        for loop in (stmt for stmt in block if isinstance(stmt, s.Parallel) and len(stmt.vars) == 2):
            inside, targets = set(walk([loop])), {box for stmt in walk(loop.body) for box in stmt.writes}
            if len(targets) != 1 or not all(isinstance(x, s.Let | s.If | s.Store) for x in walk(loop.body)):
                continue
            tile, origin = (target := targets.pop()).buffer, target.origin
            is_swept = len(origin) == 2 and dict(zip(origin, tile.shape, strict=True)) == dict[Expr, Expr](
                loop.counters
            )
            is_fresh = any(isinstance(stmt, s.Alloc) and stmt.buffer is tile for stmt in block)
            is_pure = all(x.space == "global" and not dependences.others_may_write(x) for x in buffers_read([loop]))
            if tile in tiles and is_swept and is_fresh and is_pure:
                others = [
                    x
                    for x in statements
                    if x not in inside and any(r.buffer.memory is tile for r in regions_touched(x))
                ]
                if all(statements.index(x) > statements.index(loop) and _reads_whole(x, tile) for x in others):
                    yield tile, loop


def _reads_whole(gemm: s.Stmt, tile: Buffer) -> bool:
    if not isinstance(gemm, s.Gemm) or gemm.c.buffer.memory is tile:
        return False
    return all(side.buffer is tile and side.is_whole for side in (gemm.a, gemm.b) if side.buffer.memory is tile)


@dataclass(frozen=True)
class _Splitter:
    """The parts that one GEMM stages take at most `most_bytes`, if one step of its instruction allows."""

    fills: Mapping[Buffer, s.Parallel]
    most_bytes: int
    report: Report

    def is_staged(self, operand: s.Region) -> bool:
        return operand.buffer.space == "global" or operand.buffer in self.fills

    def rule(self, gemm: s.Stmt) -> Iterator[s.Stmt]:
        if not isinstance(gemm, s.Gemm) or not (self.is_staged(gemm.a) or self.is_staged(gemm.b)):
            yield gemm
        elif (length := self.part_length(gemm)) < gemm_shape(gemm)[2]:
            yield from self.split(gemm, length)
        else:
            yield from self.staged(gemm)

    def part_length(self, gemm: s.Gemm) -> int:
        """The longest that fits, but one that divides K if there is any."""
        rows, columns, k_size = gemm_shape(gemm)
        sides = [(side, count) for side, count in ((gemm.a, rows), (gemm.b, columns)) if self.is_staged(side)]
        longest = self.most_bytes // sum(operand_type(gemm, side).bytes * count for side, count in sides)
        unit = _LEAST_K_BYTES // min(operand_type(gemm, side).bytes for side, _ in sides)
        if k_size <= max(longest, unit):
            return k_size
        return max(range(unit, longest + 1, unit), key=lambda length: (k_size % length == 0, length), default=unit)

    def split(self, gemm: s.Gemm, length: int) -> Iterator[s.Stmt]:
        k_size, c, location, operands = gemm_shape(gemm)[2], gemm.c, gemm.location, (gemm.a.buffer, gemm.b.buffer)
        text = f"its tiles do not fit in shared memory, so they are loaded {length} of K's {k_size} at a time"
        self.report.warn(gemm, "split", text, "Use smaller tiles.")
        # The sum is still rounded only once, and the operands are read before it is written.
        if c.buffer.dtype.working is not c.buffer.dtype or any(x.memory is c.buffer.memory for x in operands):
            c = s.Region.whole(Buffer(c.buffer.name, c.shape, c.buffer.dtype.working, "fragment"))
            yield from (s.Alloc(c.buffer), s.Copy(gemm.c, c, location=location))
        yield from when(gemm.clear, [s.Fill(c, build.const(0, c.buffer.dtype), location=location)])

        def part(start: Expr, size: int) -> Iterator[s.Stmt]:
            a, b = gemm.a.part(1, start, size), gemm.b.part(0, start, size)
            return self.staged(replace(gemm, a=a, b=b, c=c, max_depth=size, clear=build.FALSE))

        yield from in_pieces(k_size, length, part, gemm, unrolled=any(x.space == "fragment" for x in operands))
        if c is not gemm.c:
            yield s.Copy(c, gemm.c, location=location)

    def staged(self, gemm: s.Gemm) -> Iterator[s.Stmt]:
        """Each tile is contiguous along the same axis as its source."""
        operands = [gemm.a, gemm.b]
        for side, operand in enumerate(operands):
            if self.is_staged(operand):
                order = (1, 0) if build.tensor_strides(operand.buffer)[operand.axes[0]] is build.ONE else (0, 1)
                source, loop = operand.permuted(order), self.fills.get(operand.buffer)
                dtype = operand.buffer.dtype if loop else operand_type(gemm, operand)
                tile = s.Region.whole(Buffer(f"{operand.buffer.name}_part", source.shape, dtype, "shared"))
                yield s.Alloc(tile.buffer)
                yield _computed(loop, source, tile) if loop else s.Copy(source, tile, location=gemm.location)
                operands[side] = tile.permuted(order)
        yield replace(gemm, a=operands[0], b=operands[1])


def _computed(loop: s.Parallel, part: s.Region, tile: s.Region) -> s.Stmt:
    """The iterations of a loop that fill a part of its tile, filling another tile instead."""
    indices = next(stmt.indices for stmt in walk(loop.body) if isinstance(stmt, s.Store))

    def body(position: tuple[Var, ...]) -> s.Block:
        def redirect(stmt: s.Stmt) -> list[s.Stmt]:
            return [tile.store(position, stmt.value, stmt.location) if isinstance(stmt, s.Store) else stmt]

        shifted = substitute(loop.body, dict(zip(indices, part.indices(position), strict=True)))
        return renewed(rewrite_statements(shifted, redirect))

    return loop_over(tile.shape, body, loop)
