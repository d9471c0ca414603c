"""Hands a GEMM's results to TMA, so that the threads can go on while they are written.

                                                wait(stores)
    for i, j in parallel(128, 128):      →      for i, j in parallel(128, 128): outgoing[i, j] <- acc[i, j]
        y[r + i, c + j] <- acc[i, j]            one thread: tma_copy(outgoing, y[r :+ 128, c :+ 128])

A result that is in a shared tile already leaves from there. This is legal where nothing else in the launch touches the
tensor. The wait keeps the tile from being overwritten too soon, and two stores to one place in order.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilewright.ir import statements as s
from tilewright.ir.effects import buffers_read, buffers_written, has_exit, regions_touched
from tilewright.ir.expressions import Buffer
from tilewright.ir.report import Report
from tilewright.ir.traversal import allocated, blocks, map_blocks, rewrite_statements, walk
from tilewright.passes.canonicalize import as_copy
from tilewright.targets.gpu.coalescing import through_tile
from tilewright.targets.gpu.context import Context
from tilewright.targets.gpu.nodes import Commit
from tilewright.targets.gpu.roles import in_each_entry
from tilewright.targets.gpu.shared_memory import placed_bytes
from tilewright.targets.nvidia.tma import TmaCopy, TmaIssue, as_tma_copy, tma_obstacle
from tilewright.targets.nvidia.wgmma import WarpgroupGemm


def select_tma_stores(body: s.Block, context: Context) -> s.Block:
    """Unless their tiles would not fit, or would leave a block alone on its multiprocessor."""
    if not any(isinstance(stmt, WarpgroupGemm) for stmt in walk(body)):
        return body
    trial = Report("", "")
    changed = in_each_entry(_with_tma_stores)(body, replace(context, report=trial))
    before, after = (context.architecture.blocks_by_memory(placed_bytes(form, context)) for form in (body, changed))
    if after >= min(before, 2) and not context.fit.saves_shared_memory:
        context.report.remarks |= trial.remarks
        return changed
    context.report.note(context.launch, "copy", "the threads write the results, not TMA: shared memory is short")
    return body


def _with_tma_stores(body: s.Block, context: Context) -> s.Block:
    diverged, sources = set(walk(context.uniformity.divergent)), list[Buffer]()
    lacks_threads = context.launch.spare_threads or has_exit(context.uniformity.divergent)

    def can_leave_from(tile: Buffer, earlier: Sequence[s.Stmt]) -> bool:
        writers = [stmt for stmt in _leaves(body) if tile in buffers_written([stmt])]
        are_plain = all(isinstance(stmt, s.DistributedLoop | s.Async) and stmt not in diverged for stmt in writers)
        return tile in allocated(body) and are_plain and any(stmt in writers for stmt in earlier)

    def stored(loop: s.DistributedLoop, earlier: Sequence[s.Stmt]) -> list[s.Stmt]:
        staging: list[s.Stmt] = []
        if any(tile.space == "fragment" for tile in buffers_read([loop])) and (parts := through_tile(loop, context)):
            staging, copy = [parts.gather], as_copy(parts.out)
        else:
            copy = as_copy(loop)
        if not isinstance(copy, s.Copy) or (copy.source.buffer.space, copy.target.buffer.space) != ("shared", "global"):
            return [loop]
        tile, tensor = copy.source.buffer, copy.target.buffer
        obstacle = tma_obstacle(copy, context, is_staged=False)
        if loop in diverged or lacks_threads or context.launch.progress == "serial":
            obstacle = "no thread is sure to get here"
        elif sum(tensor.memory in (x.buffer.memory for x in regions_touched(y)) for y in walk(context.block_body)) > 1:
            obstacle = "other statements touch it"
        elif not (staging or can_leave_from(tile, earlier)):
            obstacle = f"{tile.name} may change while TMA reads it"
        elif not context.schedule.tma_stores:
            obstacle = "the schedule turns TMA stores off"
        if obstacle:
            context.report.note(loop, "copy", f"{tensor.name} is written by the threads, not by TMA: {obstacle}")
            return [loop]
        context.report.note(loop, "copy", f"{tensor.name} is written by TMA")
        sources.append(tile)
        issue = TmaIssue(s.Block([as_tma_copy(copy, context), Commit("stores")]), location=loop.location)
        return [*staging, issue]

    def convert(block: s.Block) -> Iterator[s.Stmt]:
        for position, stmt in enumerate(block):
            if isinstance(stmt, s.DistributedLoop) and len(stmt.vars) == 2:
                yield from stored(stmt, block[:position])
            else:
                yield stmt if isinstance(stmt, _LEAVES) else map_blocks(stmt, convert)

    converted = s.Block(convert(body))
    return _with_waits(converted, list(dict.fromkeys(sources))) if sources else body


_LEAVES = s.DistributedLoop | s.Async | TmaIssue


def _leaves(block: s.Block) -> Iterator[s.Stmt]:
    for stmt in block:
        if isinstance(stmt, _LEAVES) or not any(True for _ in blocks(stmt)):
            yield from [] if isinstance(stmt, s.Wait) else [stmt]
        else:
            yield from (leaf for inner in blocks(stmt) for leaf in _leaves(inner))


def _with_waits(body: s.Block, tiles: list[Buffer]) -> s.Block:
    """The tiles are declared first and awaited last, so that no other takes their memory while TMA reads them."""
    wait = s.Wait(0, tuple(map(s.Region.whole, tiles)), queue="stores")

    def visit(block: s.Block) -> Iterator[s.Stmt]:
        for stmt in block:
            if isinstance(stmt, _LEAVES):
                if written := [region for region in wait.sources if region.buffer in buffers_written([stmt])]:
                    yield replace(wait, sources=tuple(written), awaits_writes=True)
                yield stmt
            elif not (isinstance(stmt, s.Alloc) and stmt.buffer in tiles):
                yield map_blocks(stmt, visit)

    return s.Block([*map(s.Alloc, tiles), *visit(body), wait])


def finish_stores(body: s.Block, context: Context) -> s.Block:
    """A block's shared memory must outlast the stores that read it."""
    if not any(isinstance(stmt, TmaCopy) and stmt.target.buffer.space == "global" for stmt in walk(body)):
        return body
    wait = s.Wait(0, queue="stores")
    return s.Block([*rewrite_statements(body, lambda stmt: [wait, stmt] if isinstance(stmt, s.Exit) else [stmt]), wait])
