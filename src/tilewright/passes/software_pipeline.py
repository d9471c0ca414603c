"""Starts a pipelined loop's copies some iterations before their tiles are used.

                                          alloc a[3, 128, 32]
                                          for p in range(2):                        the prologue
                                              async: if p < n: copy(x[p], a[p])
    for k in range(n, num_stages=3):      for k in range(n, num_stages=3):          the steady state
        copy(x[k], a)                 →       wait(pending=1)
        gemm(a, b, acc)                       async: if k + 2 < n: copy(x[k + 2], a[(k + 2) % 3])
                                              gemm(a[k % 3], b, acc)
                                          wait(pending=0)                           the drain ends here

Every iteration commits one group, even an empty one, so one count is right for every trip count. `lookahead` decides
what is legal to move. The barriers are left to the target, which may also bring a form of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from tilewright.ir import build
from tilewright.ir.expressions import Buffer, Expr, Var
from tilewright.ir.facts import Facts
from tilewright.ir.statements import Alloc, Async, Block, For, Function, If, Launch, Stmt, Wait
from tilewright.ir.traversal import (
    map_blocks,
    renewed,
    rewrite_statements,
    substitute,
    walk,
)
from tilewright.passes.lookahead import Producers, rewrite_pipelines, stage_count
from tilewright.passes.outline import excerpt
from tilewright.passes.relocate import relocator
from tilewright.passes.report import Report


@dataclass(frozen=True)
class Pipeline:
    """A loop whose `producers` may fill its `tiles` up to `stages - 1` iterations early. `facts` hold before it."""

    loop: For
    producers: set[Stmt]
    tiles: list[Buffer]
    stages: int
    facts: Facts
    threads: int

    @property
    def early(self) -> Block:
        return excerpt(self.loop.body, self.producers)

    @property
    def rest(self) -> Block:
        def remainder(block: Block) -> Iterator[Stmt]:
            for stmt in block:
                if stmt not in self.producers and not (isinstance(stmt, Alloc) and stmt.buffer in self.tiles):
                    yield map_blocks(_unstaged(stmt), remainder)

        return Block(remainder(self.loop.body))

    def at(self, block: Block, iteration: Expr) -> Block:
        return renewed(substitute(block, {self.loop.var: iteration}))

    def copies_at(self, block: Block, iteration: Expr) -> Block:
        return Block([If(build.less(iteration, self.loop.extent), self.at(block, iteration))])


Form = Callable[[Pipeline], Iterable[Stmt]]
"""Writes a pipeline out."""


def asynchronous(pipeline: Pipeline, copies_at: Callable[[Block, Expr], Block] | None = None) -> Iterator[Stmt]:
    loop, stages, copies_at = pipeline.loop, pipeline.stages, copies_at or pipeline.copies_at
    staged = {tile: replace(tile, shape=(build.index(stages), *tile.shape)) for tile in pipeline.tiles}
    early, rest = (in_stage(part, staged, build.floormod(loop.var, stages)) for part in (pipeline.early, pipeline.rest))

    def start(iteration: Expr) -> Async:
        return Async(copies_at(early, iteration), location=loop.location)

    first, body = (
        Var("first"),
        [Wait(stages - 2, location=loop.location), start(build.add(loop.var, stages - 1)), *rest],
    )
    yield from map(Alloc, staged.values())
    yield For(first, build.index(stages - 1), Block([start(first)]), location=loop.location)
    yield replace(loop, body=Block(body), num_stages=stages)
    yield Wait(0, location=loop.location)


def software_pipeline(function: Function, report: Report, form: Form = asynchronous) -> Function:
    def written_out(loop: For, producers: Producers, facts: Facts, launch: Launch) -> Iterable[Stmt]:
        filled = set[Buffer]().union(*producers.values())
        written = dict.fromkeys(region.buffer.memory for stmt in walk(producers) for region in stmt.writes)
        tiles = sorted((tile for tile in written if tile in filled), key=lambda tile: tile.name)  # Names may tie.
        names, stages = ", ".join(tile.name for tile in tiles), stage_count(loop)
        report.note(loop, "pipelined", f"{stages} stages of {names}, filled {stages - 1} ahead")
        return form(Pipeline(loop, set(producers), tiles, stages, facts, launch.threads))

    return rewrite_pipelines(function, report, written_out, _unstaged)


def _unstaged(stmt: Stmt) -> Stmt:
    """Afterwards, a loop that has stages was pipelined, and a target can rely on that."""
    return replace(stmt, num_stages=0) if isinstance(stmt, For) and stmt.num_stages else stmt


def in_stage(block: Block, staged: dict[Buffer, Buffer], stage: Expr) -> Block:
    relocate = relocator(lambda box: box.under(staged[box.buffer], stage) if box.buffer in staged else box)
    return rewrite_statements(block, lambda stmt: [relocate(stmt)])
