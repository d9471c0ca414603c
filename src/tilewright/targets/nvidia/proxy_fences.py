"""Fences between threads' accesses to shared memory (the generic proxy) and those of TMA and wgmma (the async proxy).

A barrier orders accesses within one proxy only. The fence may stand on either side of it:

    a[i, j] <- x; fence; sync; wgmma(a)                 each writer fences, since every warp starts the wgmma
    x <- a[i, j]; sync; if thread == 0: fence; tma(a)   the one thread that starts the copy fences for all

Nothing is needed in the other direction, after the wait for a copy or a wgmma, nor between wgmma and TMA.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from tilewright.analysis.roles import has_roles
from tilewright.ir import statements as s
from tilewright.ir.concurrency import MBarrierArrive, Role, Roles
from tilewright.ir.effects import buffers_written, jumps, regions_read
from tilewright.ir.expressions import Buffer
from tilewright.ir.traversal import map_blocks, walk
from tilewright.targets.gpu.context import Context
from tilewright.targets.gpu.nodes import Sync
from tilewright.targets.gpu.shared_memory import overlap
from tilewright.targets.nvidia.tma import ProxyFence, TmaCopy, TmaIssue
from tilewright.targets.nvidia.wgmma import WarpgroupGemm, WgmmaWait


def fence_async_reads(body: s.Block, context: Context) -> s.Block:
    """Adds a fence after each write by threads to a tile that wgmma or TMA reads, and so before the next barrier.

    A copy that arrives on an mbarrier when it lands has no thread left to fence for it, so its readers fence instead.
    """
    statements = list(walk(body))
    operands = {side.buffer.memory for stmt in statements for side in _read_asynchronously(stmt)}
    has_late_arrivals = any(isinstance(stmt, MBarrierArrive) and stmt.after_copies for stmt in statements)
    unfenced = buffers_written(x for x in statements if isinstance(x, s.Async)) if has_late_arrivals else set()

    def visit(block: s.Block) -> Iterator[s.Stmt]:
        for stmt in block:
            if any(side.buffer.memory in unfenced for side in _read_asynchronously(stmt)):
                yield ProxyFence()
            if isinstance(stmt, s.DistributedLoop | s.Store | s.Atomic | s.Scan | s.Wait):
                yield stmt
                if buffers_written([stmt]) & operands:
                    yield ProxyFence()
            else:
                yield stmt if isinstance(stmt, s.Async) else map_blocks(stmt, visit)

    return s.Block(visit(body)) if operands else body


def _read_asynchronously(stmt: s.Stmt) -> list[s.Region]:
    is_store = isinstance(stmt, TmaCopy) and stmt.source.buffer.space == "shared"
    return list(stmt.reads) if is_store else stmt.in_place if isinstance(stmt, WarpgroupGemm) else []


def fence_mbarriers(body: s.Block, context: Context) -> s.Block:
    """TMA must see the mbarriers of a block with roles as they were set up."""
    if not has_roles(body) or not any(isinstance(stmt, TmaCopy) and stmt.mbarrier for stmt in walk(body)):
        return body
    return s.Block(new for stmt in body for new in ([ProxyFence(), stmt] if isinstance(stmt, Sync) else [stmt]))


def prune_tma_fences(body: s.Block, context: Context) -> s.Block:
    """Each group of TMA copies opens with a fence. Drops it where no unfenced access can have touched their targets."""
    by_roles = _touched_by_threads(body)
    for role in (stmt for stmt in walk(body) if isinstance(stmt, Role) and stmt.is_producer):
        by_roles &= buffers_written([role])  # Other tiles take the memory of these only after their last load.

    def visit(block: s.Block, unfenced: set[Buffer]) -> tuple[s.Block, set[Buffer]]:
        """`unfenced` has the tiles that threads may have touched with no fence since, before the block and after it."""
        result = []
        for stmt in block:
            if isinstance(stmt, TmaIssue):
                targets = {tile for tile in buffers_written([stmt]) if tile.space == "shared"}
                overwritten = {tile for tile in unfenced if any(overlap(tile, target) for target in targets)}
                stmt = replace(stmt, fences=bool(overwritten))
                # A barrier precedes the fence for all of another tile, but only for one stage of the same tile.
                unfenced = unfenced - (overwritten - targets) | _touched_by_threads([stmt])
            elif isinstance(stmt, Roles | Role):  # Other roles may touch their tiles at any time.
                stmt = map_blocks(stmt, lambda inner: visit(inner, set(by_roles))[0])
            elif isinstance(stmt, s.If):
                unfenced = unfenced | _touched_by_threads([replace(stmt, then=s.Block(), otherwise=s.Block())])
                (then, first), (otherwise, second) = visit(stmt.then, unfenced), visit(stmt.otherwise, unfenced)
                stmt, unfenced = replace(stmt, then=then, otherwise=otherwise), first | second
            elif isinstance(stmt, s.For | s.While):
                unfenced = unfenced | _touched_by_threads([stmt])  # Earlier iterations come first.
                inner, after = visit(stmt.body, unfenced)
                if isinstance(stmt, s.For) and context.facts.interval(stmt.extent)[0] > 0 and not any(jumps(stmt.body)):
                    unfenced = after
                stmt = replace(stmt, body=inner)
            elif isinstance(stmt, s.Group):
                inner, unfenced = visit(stmt.body, unfenced)
                stmt = replace(stmt, body=inner)
            else:
                unfenced = unfenced | _touched_by_threads([stmt])
            result.append(stmt)
        return s.Block(result), unfenced

    return visit(body, set())[0] if any(isinstance(stmt, TmaCopy) for stmt in walk(body)) else body


def _touched_by_threads(block: Iterable[s.Stmt]) -> set[Buffer]:
    """The shared tiles that these statements read or write in the generic proxy."""
    regions: list[s.Region] = []
    for stmt in walk(block):
        if isinstance(stmt, s.Wait | WgmmaWait):  # These only name what other statements touch.
            continue
        regions += regions_read(stmt)
        for operand in _read_asynchronously(stmt):
            regions.remove(operand)
        if not isinstance(stmt, TmaCopy):
            regions += stmt.writes
    return {region.buffer.memory for region in regions if region.buffer.space == "shared"}
