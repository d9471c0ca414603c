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
from dataclasses import replace

from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.effects import jumps
from tilewright.ir.expressions import Expr
from tilewright.ir.report import Report
from tilewright.ir.traversal import rewrite_statements, substitute
from tilewright.passes.software_pipeline import Pipeline, in_stage
from tilewright.targets.gpu.nodes import Preload, Product
from tilewright.targets.gpu.plan import Plan


def through_registers(pipeline: Pipeline, report: Report) -> Iterator[s.Stmt]:
    loop, rest, location = pipeline.loop, pipeline.rest, pipeline.loop.location
    held = {tile: replace(tile, space="fragment") for tile in pipeline.tiles}
    staged = {tile: replace(tile, shape=(build.index(2), *tile.shape)) for tile in held if pipeline.stages > 2}
    early = substitute(pipeline.early, {}, held)
    writes = s.Block(s.Copy(s.Region.whole(held[tile]), s.Region.whole(tile), location=location) for tile in held)
    report.note(loop, "stages", f"one is in registers, and {'two are' if staged else 'one is'} in the LDS")

    def load(iteration: Expr) -> Preload:
        return Preload(build.less(iteration, loop.extent), pipeline.at(early, iteration), location=location)

    def at_stage(block: s.Block, iteration: Expr) -> s.Block:
        return in_stage(block, staged, build.floormod(iteration, 2))

    following, later = build.add(loop.var, 1), build.add(loop.var, 2)
    yield from (s.Alloc(buffer) for tile in held for buffer in (held[tile], staged.get(tile, tile)))
    yield load(build.ZERO)
    if not staged and any(isinstance(jump, s.Continue) for jump in jumps(rest)):
        yield replace(loop, body=s.Block([*writes, load(following), *rest]), num_stages=2)
        return
    yield from (*at_stage(writes, build.ZERO), load(build.ONE))
    if not staged:
        yield replace(loop, body=s.Block([*rest, *writes, load(later)]), num_stages=2)
        return
    body = [s.Wait(0), s.Async(at_stage(writes, following), location=location), load(later), *at_stage(rest, loop.var)]
    yield from (replace(loop, body=s.Block(body), num_stages=3), s.Wait(0))


def sink_writes(body: s.Block, plan: Plan) -> s.Block:
    """With two copies in the LDS, the products go first: LLVM cannot tell that they read the other one."""

    def rule(loop: s.Stmt) -> Iterator[s.Stmt]:
        if isinstance(loop, s.For):
            match [stmt for stmt in loop.body if not isinstance(stmt, Product)]:
                case [*_, s.Async() as writes, Preload() as loads]:
                    others = (stmt for stmt in loop.body if stmt not in (writes, loads))
                    loop = replace(loop, body=s.Block([*others, writes, loads]))
        yield loop

    return rewrite_statements(body, rule)
