"""A pipeline through registers: global load → LDS write → LDS read → MFMA.

                                          held <- x[0];  a <- held;  held <- x[1]
    for k in range(n, num_stages=2):      for k in range(n):
        copy(x[k], a)                 →       gemm(a, b, acc)
        gemm(a, b, acc)                       a <- held
                                              if k + 2 < n: held <- x[k + 2]

The registers are one stage, and a load has a whole iteration in which to land. A third stage is a second copy in the
LDS, which saves one of the two barriers. More would hide nothing.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tilewright.analysis.facts import Facts
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.effects import buffers_written, jumps
from tilewright.ir.expressions import Expr
from tilewright.ir.traversal import renewed, substitute
from tilewright.passes.software_pipeline import (
    consumer_of,
    if_reached,
    in_stage,
    lower_pipelines,
    rewrite_each_pipeline,
    staged_tiles,
    steady_state,
    wait_for,
    with_stages,
)
from tilewright.targets.amd.direct_loads import DirectStages, is_direct
from tilewright.targets.gpu.context import Context
from tilewright.targets.gpu.nodes import Preload, has_only_gemms


@dataclass(frozen=True, eq=False)
class LdsWrite(s.PipelinePart):
    """The part of a pipeline that moves its producer's fragments into the tiles."""


def stage_in_registers(body: s.Block, context: Context) -> s.Block:
    """Make the producers fill fragments, unless they load straight into the LDS."""

    def rule(pipeline: s.Pipeline, _: Facts) -> Iterator[s.Stmt]:
        if is_direct(pipeline):
            yield pipeline
            return
        location, held = pipeline.location, {tile: replace(tile, space="fragment") for tile in staged_tiles(pipeline)}
        context.report.note(
            pipeline, "stages", f"one is in registers, and {'two are' if pipeline.stages > 2 else 'one is'} in the LDS"
        )
        writes = (s.Copy(s.Region.whole(held[tile]), s.Region.whole(tile), location=location) for tile in held)
        parts = [s.Alloc(buffer) for tile in held for buffer in (held[tile], tile)]
        producer = s.Producer(substitute(pipeline.producer, {}, held), location=location)
        yield replace(pipeline, body=s.Block([*parts, producer, LdsWrite(s.Block(writes)), *consumer_of(pipeline)]))

    return rewrite_each_pipeline(body, context.facts, rule)


def lower_amd_pipelines(body: s.Block, context: Context) -> s.Block:
    def schedule(pipeline: s.Pipeline) -> Iterator[s.Stmt]:
        return DirectStages(pipeline).schedule() if is_direct(pipeline) else _through_registers(pipeline)

    return lower_pipelines(body, context.facts, schedule)


def _through_registers(pipeline: s.Pipeline) -> Iterator[s.Stmt]:
    tiles, writes, consumer = staged_tiles(pipeline), pipeline.part(LdsWrite), consumer_of(pipeline)
    location, following, later = pipeline.location, build.add(pipeline.var, 1), build.add(pipeline.var, 2)
    doubled = {tile: with_stages(tile, 2) for tile in tiles if tile in buffers_written(writes) and pipeline.stages > 2}

    def load(iteration: Expr) -> Preload:
        return Preload(if_reached(pipeline, iteration, pipeline.producer), location=location)

    def at_stage(block: s.Block, iteration: Expr) -> s.Block:
        return in_stage(block, doubled, build.floormod(iteration, 2))

    yield from (s.Alloc(doubled.get(tile, tile)) for tile in tiles)
    yield load(build.ZERO)
    if not doubled and any(isinstance(jump, s.Continue) for jump in jumps(consumer)):
        yield steady_state(pipeline, [*writes, load(following), *consumer])
        return
    yield from (*at_stage(renewed(writes), build.ZERO), load(build.ONE))
    if not doubled:
        yield steady_state(pipeline, [*consumer, *writes, load(later)])
        return
    refill, consumer = s.Async(at_stage(writes, following), location=location), at_stage(consumer, pipeline.var)
    work = [refill, load(later), *consumer]
    if has_only_gemms(consumer):  # LLVM cannot tell that they read the other stage, and so would not move them up.
        work = [s.Unordered(s.Block([*consumer, refill])), load(later)]
    yield steady_state(pipeline, [wait_for(refill.body, 0, location), *work])
    yield wait_for(refill.body, 0, location)
