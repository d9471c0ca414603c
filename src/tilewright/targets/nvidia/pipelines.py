"""NVIDIA's schedules for a pipeline: `cp.async` groups or a ring of mbarriers, and the order of an iteration's work.

That order is one of these:

    wait; refill; consumer                                in general
    wait; gemm; refill                                    with three stages or more, and nothing but GEMMs to do
    wait; start wgmma; wait for the one before; refill    with nothing but wgmma on shared tiles
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilewright.analysis.outline import excerpt, without
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.concurrency import MBarrierInit, MBarrierWait
from tilewright.ir.dtypes import UINT64
from tilewright.ir.effects import buffers_written
from tilewright.ir.expressions import Buffer, Expr, Var
from tilewright.ir.report import Report
from tilewright.ir.traversal import walk
from tilewright.passes.software_pipeline import AsyncStages, if_reached, is_bookkeeping, lower_pipelines
from tilewright.targets.gpu.context import Context
from tilewright.targets.gpu.nodes import Sync, has_only_gemms
from tilewright.targets.nvidia.rings import Cursor
from tilewright.targets.nvidia.tma import ProxyFence, TmaCopy, TmaIssue, armed
from tilewright.targets.nvidia.wgmma import WarpgroupGemm, WgmmaWait


def lower_cp_async_pipelines(body: s.Block, context: Context) -> s.Block:
    def schedule(pipeline: s.Pipeline) -> Iterator[s.Stmt]:
        stages = AsyncStages(pipeline)
        # The GEMMs can then begin straight after the barrier. With two stages the copies could not wait that long.
        if pipeline.stages > 2 and has_only_gemms(stages.consumer):
            return stages.schedule([s.Unordered(s.Block([*stages.consumer, *stages.refill()]))])
        return stages.schedule()

    return lower_pipelines(body, context.facts, schedule)


def lower_hopper_pipelines(body: s.Block, context: Context) -> s.Block:
    setup: list[s.Stmt] = []

    def schedule(pipeline: s.Pipeline) -> Iterator[s.Stmt]:
        if any(isinstance(stmt, TmaCopy) for stmt in walk(pipeline.producer)):
            ring = TmaRing(pipeline)
            setup.extend(ring.setup(context.thread))
            return _overlapped(ring, context.report)
        return _overlapped(AsyncStages(pipeline), context.report)

    body = lower_pipelines(body, context.facts, schedule)
    return s.Block([*setup, ProxyFence(), Sync(), *body]) if setup else body


def _overlapped(stages: AsyncStages, report: Report) -> Iterator[s.Stmt]:
    """Let an iteration's GEMMs run on into the next. The refill overwrites what the earlier ones read, so it comes
    last.
    """
    work = [stmt for stmt in stages.consumer if not is_bookkeeping(stmt)]
    gemms = [stmt for stmt in work if isinstance(stmt, WarpgroupGemm) and stmt.reads_a_in_place]
    if not gemms or gemms != work or any(gemm.clear is build.TRUE for gemm in gemms):
        return stages.schedule()
    report.note(gemms[0], "overlapped", "runs on while the next iteration waits for its tiles")
    operands = tuple(dict.fromkeys(s.Region.whole(side.buffer) for gemm in gemms for side in (gemm.a, gemm.b)))
    wait = WgmmaWait(len(gemms), tuple(dict.fromkeys(gemm.c.buffer for gemm in gemms)), operands)
    started = (replace(stmt, is_async=True) if isinstance(stmt, WarpgroupGemm) else stmt for stmt in stages.consumer)
    return stages.schedule([*started, wait, *stages.refill()], epilogue=[replace(wait, pending=0)])


class TmaRing(AsyncStages):
    """An mbarrier for each stage. Each start, even one past the end of the loop, ends a phase of the next mbarrier.

    The copies that are left to the threads go in `cp.async` groups beside it.
    """

    def __init__(self, pipeline: s.Pipeline) -> None:
        super().__init__(pipeline)
        loads = {stmt for stmt in walk(self.producer) if isinstance(stmt, TmaCopy)}
        self.loads, self.producer = excerpt(self.producer, loads), without(self.producer, loads)
        self.is_mixed = not buffers_written(self.producer).isdisjoint(self.tiles.values())
        self.mbarriers = Buffer("ring", (build.index(self.count),), UINT64, "mbarrier")
        self.head, self.tail = Cursor(self.count), Cursor(self.count)

    def setup(self, thread: Var) -> Iterator[s.Stmt]:
        yield from (s.Alloc(self.mbarriers), *self.head.declarations(), *self.tail.declarations())
        each = (MBarrierInit(s.Region(self.mbarriers, (build.index(n),))) for n in range(self.count))
        yield s.If(build.equal(thread, 0), s.Block(each))

    def start(self, iteration: Expr) -> list[s.Stmt]:
        stepping, _, slot = self.head.advance()
        mbarrier = s.Region(self.mbarriers, (slot.number,))
        issue = TmaIssue(armed(if_reached(self.pipeline, iteration, self.loads), mbarrier), location=self.location)
        return [*stepping, issue, *(super().start(iteration) if self.is_mixed else ())]

    def refill(self) -> list[s.Stmt]:
        """Synchronise first: a thread that fell a whole ring behind would miss its phase, and wait for ever."""
        return [Sync(location=self.location), *super().refill()]

    def wait(self) -> list[s.Stmt]:
        return [*self._wait_for_tail(), *(super().wait() if self.is_mixed else ())]

    def drain(self) -> list[s.Stmt]:
        """No mbarrier may start another phase until every thread has seen its last."""
        rest = s.For(Var("left"), build.index(self.count - 1), s.Block(self._wait_for_tail()))
        return [*(super().drain() if self.is_mixed else ()), rest, Sync()]

    def _wait_for_tail(self) -> list[s.Stmt]:
        stepping, _, slot = self.tail.advance()
        return [*stepping, MBarrierWait(s.Region(self.mbarriers, (slot.number,)), slot.parity)]
