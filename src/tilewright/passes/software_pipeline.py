"""Starts a pipelined loop's copies some iterations before their tiles are used.

`form_pipelines` makes a `Pipeline` of each loop that `analysis/lookahead.py` finds legal. The target keeps that node
whole until it has chosen its layouts and its way of copying, and then `lower_pipelines` writes the schedule out:

                                          alloc a[3, 128, 32]
                                          for p in range(2):                        the prologue
    for k in pipeline(n, num_stages=3):       async: if p < n: copy(x[p], a[p])
        alloc a[128, 32]                  for k in range(n, num_stages=3):          the steady state
        producer: copy(x[k], a)       →       wait(pending=1)
        gemm(a, b, acc)                       async: if k + 2 < n: copy(x[k + 2], a[(k + 2) % 3])
                                              gemm(a[k % 3], b, acc)
                                          wait(pending=0)                           the drain

Every iteration commits one group, even an empty one, so one count is right for every trip count. Barriers come later.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

from tilewright.analysis.facts import Facts, map_blocks_with_facts
from tilewright.analysis.lookahead import Producers, rewrite_pipelines, stage_count
from tilewright.analysis.outline import excerpt, without
from tilewright.analysis.simplify import simplify_block
from tilewright.errors import Location
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.effects import buffers_written, regions_touched
from tilewright.ir.expressions import Buffer, Expr, Var
from tilewright.ir.report import Report
from tilewright.ir.traversal import (
    allocated,
    relocator,
    renewed,
    rewrite_statements,
    substitute,
    walk,
)
from tilewright.passes.carry_counters import carry_counters_in


def form_pipelines(function: s.Function, report: Report) -> s.Function:
    def pipeline(loop: s.For, producers: Producers) -> s.Pipeline:
        filled = set[Buffer]().union(*producers.values())
        written = dict.fromkeys(region.buffer.memory for stmt in walk(producers) for region in stmt.writes)
        # Ties keep their order.
        tiles = sorted((tile for tile in written if tile in filled), key=lambda tile: tile.name)
        names, stages = ", ".join(tile.name for tile in tiles), stage_count(loop)
        report.note(loop, "pipelined", f"{stages} stages of {names}, filled {stages - 1} ahead")
        allocations = (stmt for stmt in walk(loop.body) if isinstance(stmt, s.Alloc) and stmt.buffer in filled)
        producer = s.Producer(renewed(excerpt(loop.body, producers)), location=loop.location)
        body = [*map(s.Alloc, tiles), producer, *without(loop.body, {*producers, *allocations})]
        own = substitute(body, {}, {tile: replace(tile) for tile in tiles})  # The old ones may be used elsewhere.
        return s.Pipeline(loop.var, loop.extent, own, stages, location=loop.location)

    return rewrite_pipelines(function, report, pipeline)


def rewrite_each_pipeline(
    body: s.Block, facts: Facts, rule: Callable[[s.Pipeline, Facts], Iterable[s.Stmt]]
) -> s.Block:
    """`rule` also gets the facts that hold before the pipeline."""

    def visit(block: s.Block, facts: Facts) -> Iterator[s.Stmt]:
        for stmt in block:
            if isinstance(stmt, s.Pipeline):
                yield from rule(stmt, facts)
            else:
                yield map_blocks_with_facts(stmt, facts, visit)

    return s.Block(visit(body, facts))


def lower_pipelines(body: s.Block, facts: Facts, schedule: Callable[[s.Pipeline], Iterable[s.Stmt]]) -> s.Block:
    """Replace each pipeline by the statements that `schedule` gives for it."""
    body = rewrite_each_pipeline(body, facts, lambda loop, facts: simplify_block(s.Block(schedule(loop)), facts))
    return carry_counters_in(body, facts)


class AsyncStages:
    """The parts of a pipeline's schedule, with a stage of each tile for every iteration in flight.

    A target that has another way to start copies or to wait for them overrides `start`, `wait` and `drain`.
    """

    def __init__(self, pipeline: s.Pipeline) -> None:
        self.pipeline, self.count, self.location = pipeline, pipeline.stages, pipeline.location
        self.tiles = {tile: with_stages(tile, self.count) for tile in staged_tiles(pipeline)}
        stage = build.floormod(pipeline.var, self.count)
        self.producer = in_stage(pipeline.producer, self.tiles, stage)
        self.consumer = in_stage(consumer_of(pipeline), self.tiles, stage)

    def start(self, iteration: Expr) -> list[s.Stmt]:
        """Begin to fill an iteration's stage."""
        return [s.Async(if_reached(self.pipeline, iteration, self.producer), location=self.location)]

    def wait(self) -> list[s.Stmt]:
        """Wait until this iteration's stage is full."""
        return [wait_for(self.producer, self.count - 2, self.location)]

    def drain(self) -> list[s.Stmt]:
        """Wait until no copy is in flight."""
        return [wait_for(self.producer, 0, self.location)]

    def refill(self) -> list[s.Stmt]:
        """Begin to fill the stage that the previous iteration used."""
        return self.start(build.add(self.pipeline.var, self.count - 1))

    def schedule(self, work: Iterable[s.Stmt] | None = None, epilogue: Iterable[s.Stmt] = ()) -> Iterator[s.Stmt]:
        """`work` follows each wait. It is the refill and then the consumer, unless the target has a better order."""
        first, work = Var("first"), [*self.refill(), *self.consumer] if work is None else work
        yield from map(s.Alloc, self.tiles.values())
        yield s.For(first, build.index(self.count - 1), s.Block(self.start(first)), location=self.location)
        yield steady_state(self.pipeline, [*self.wait(), *work])
        yield from (*epilogue, *self.drain())


def staged_tiles(pipeline: s.Pipeline) -> list[Buffer]:
    """What an iteration allocates for its moving parts to fill."""
    filled = buffers_written(stmt for stmt in pipeline.body if isinstance(stmt, s.PipelinePart))
    return [stmt.buffer for stmt in pipeline.body if isinstance(stmt, s.Alloc) and stmt.buffer in filled]


def consumer_of(pipeline: s.Pipeline) -> s.Block:
    tiles, rest = staged_tiles(pipeline), (stmt for stmt in pipeline.body if not isinstance(stmt, s.PipelinePart))
    return s.Block(stmt for stmt in rest if not (isinstance(stmt, s.Alloc) and stmt.buffer in tiles))


def is_bookkeeping(stmt: s.Stmt) -> bool:
    return isinstance(stmt, s.Let) and all(region.buffer.space == "var" for region in regions_touched(stmt))


def in_iteration(pipeline: s.Pipeline, iteration: Expr, block: s.Block) -> s.Block:
    """A part of the body, as another iteration runs it."""
    return renewed(substitute(block, {pipeline.var: iteration}))


def if_reached(pipeline: s.Pipeline, iteration: Expr, block: s.Block) -> s.Block:
    return s.Block([s.If(build.less(iteration, pipeline.extent), in_iteration(pipeline, iteration, block))])


def steady_state(pipeline: s.Pipeline, body: Iterable[s.Stmt]) -> s.For:
    return s.For(
        pipeline.var, pipeline.extent, s.Block(body), pipeline.stages, unroll_factor=1, location=pipeline.location
    )


def wait_for(copies: s.Block, pending: int, location: Location | None) -> s.Wait:
    """A wait for groups of these copies."""
    own = set(allocated(copies))
    touched = (r.buffer for stmt in walk(copies) for r in regions_touched(stmt) if r.buffer.space == "global")
    written = (r.buffer for stmt in walk(copies) for r in stmt.writes if r.buffer.space == "shared")
    sources, targets = (
        tuple(s.Region.whole(buffer) for buffer in dict.fromkeys(side) if buffer.memory not in own)
        for side in (touched, written)
    )
    return s.Wait(pending, sources, targets, location=location)


def with_stages(tile: Buffer, count: int) -> Buffer:
    return replace(tile, shape=(build.index(count), *tile.shape))


def in_stage(block: s.Block, staged: Mapping[Buffer, Buffer], stage: Expr) -> s.Block:
    relocate = relocator(lambda box: box.under(staged[box.buffer], stage) if box.buffer in staged else box)
    return rewrite_statements(block, lambda stmt: [relocate(stmt)])
