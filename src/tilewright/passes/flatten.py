"""Turns a nest of reduction loops into one loop, so that a pipeline fills once and runs through all of it.

    for r in range(3):                             for k in range(12, num_stages=3):
        for c in range(4, num_stages=3):    →          copy(x[y + k // 4, k % 4 * 32 :+ 32], tile)
            copy(x[y + r, c * 32 :+ 32], tile)

The iterations keep their order. Legal where the inner extent is the same each time and for each thread, no `break`
leaves either loop, and what stands between them can move: a tile's allocation or an unchanging binding goes out; a
binding or a condition goes in, provided that the inner loop cannot change it. `carry_counters` removes the divisions.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache

from tilewright.analysis.dependences import Dependences
from tilewright.analysis.facts import Facts, map_blocks_with_facts
from tilewright.analysis.lookahead import Obstacle, fetches_ahead
from tilewright.analysis.outline import steps
from tilewright.analysis.simplify import simplify, simplify_block
from tilewright.analysis.uniformity import Uniformity
from tilewright.ir import build
from tilewright.ir.affine import Affine
from tilewright.ir.effects import buffers_read, jumps, regions_read, regions_touched
from tilewright.ir.expressions import Buffer, Const, Var
from tilewright.ir.printer import format_shape
from tilewright.ir.report import Report
from tilewright.ir.schedule import Schedule
from tilewright.ir.statements import Alloc, Attach, Block, Break, For, Function, Gemm, If, Launch, Let, Region, Stmt
from tilewright.ir.traversal import rewrite_launches, substitute, walk


def flatten_loops(
    function: Function, schedule: Schedule, report: Report, wanted: Callable[[Stmt], bool] = lambda loop: True
) -> Function:
    """`wanted` sees each loop that would result, and may decline it."""
    if not schedule.coalesce:
        return function
    dependences = Dependences.of(function)
    attached = {stmt.buffer for stmt in walk(function.body) if isinstance(stmt, Attach)}

    def flatten_in(launch: Launch) -> Launch:
        per_thread = cache(lambda: Uniformity.of(launch).varying)

        def visit(block: Block, facts: Facts) -> Iterator[Stmt]:
            for stmt in block:
                nest = _Nest.find(stmt, attached) if isinstance(stmt, For) else None
                if nest and (obstacle := nest.obstacle(dependences, per_thread, facts)):
                    report.warn(nest.inner, "not coalesced", *obstacle)
                elif nest and (flat := nest.flattened(facts)) and wanted(flat[-1]):
                    sizes = format_shape([nest.outer.extent, nest.inner.extent])
                    text = f"this loop and the one around it run as one, of {sizes} steps"
                    report.note(nest.inner, "coalesced", text)
                    yield from visit(flat, facts)  # Outermost first, so that each index is a digit of the one counter.
                    continue
                elif isinstance(stmt, For) and not nest:
                    _note_restarts(stmt, report)
                yield map_blocks_with_facts(stmt, facts, visit)

        return replace(launch, body=Block(visit(launch.body, Facts().counting(launch.counters))))

    return rewrite_launches(function, flatten_in)


def _note_restarts(outer: For, report: Report) -> None:
    for step in steps(outer.body):
        if fetches_ahead(step.stmt):
            report.note(step.stmt, "not coalesced", "the loop around it does other work too, so its pipeline restarts")


@dataclass
class _Nest:
    outer: For
    inner: For = field(init=False)
    hoisted: list[Stmt] = field(default_factory=list)
    sunk: list[Let | If] = field(default_factory=list)

    @staticmethod
    def find(outer: For, attached: set[Buffer]) -> _Nest | None:
        """A load from a raw address, one in `attached`, never moves to where the program might not have made it."""
        nest, block, varying = _Nest(outer), outer.body, {outer.var}
        while block:
            *between, last = block
            for stmt in between:
                is_steady = isinstance(stmt, Let) and not (
                    stmt.value.variables & varying or buffers_read([stmt]) & attached
                )
                if is_steady or (isinstance(stmt, Alloc) and stmt.buffer.is_tile):
                    nest.hoisted.append(stmt)
                elif isinstance(stmt, Let):
                    nest.sunk.append(stmt)
                    varying.add(stmt.var)
                else:
                    return None
            if isinstance(last, For):
                nest.inner = last
                is_marked = outer.num_stages is not None or last.num_stages is not None
                multiplies = any(isinstance(step.stmt, Gemm) for step in steps(last.body))
                return nest if is_marked or multiplies or _Nest.find(last, attached) else None
            if not isinstance(last, If) or last.otherwise:
                return None
            nest.sunk.append(last)
            block = last.then
        return None

    def obstacle(
        self, dependences: Dependences, per_thread: Callable[[], set[Var | Buffer]], facts: Facts
    ) -> Obstacle | None:
        varying = {self.outer.var, *(stmt.var for stmt in self.sunk if isinstance(stmt, Let))}
        if self.inner.extent.variables & varying:
            return "its extent changes with the loop around it", "Give it a fixed extent, and an `if` inside."
        if not isinstance(self.inner.extent, Const) and self.inner.extent.variables & per_thread():
            return "its extent differs from thread to thread", "Give it a fixed extent, and an `if` inside."
        if any(isinstance(jump, Break) for jump in jumps(self.inner.body)):
            return "a `break` leaves it", "Put the rest of the body under an `if` instead."
        for buffer in dict.fromkeys(box.buffer for stmt in (*self.hoisted, *self.sunk) for box in regions_read(stmt)):
            if dependences.overwrites([self.outer], Region.whole(buffer), facts):
                problem = f"{buffer.name} is read between the loops, and may be written inside them"
                return problem, "Read it from memory that the loops leave alone."
        return None

    def flattened(self, facts: Facts) -> Block:
        outer, inner = self.outer, self.inner
        body = inner.body
        for stmt in reversed(self.sunk):
            body = Block([replace(stmt, then=body)] if isinstance(stmt, If) else [stmt, *body])
        var = Var(f"{outer.var.name}_{inner.var.name}")
        count = simplify(build.product(build.maximum(loop.extent, 0) for loop in (outer, inner)), facts)
        period = simplify(build.maximum(inner.extent, 1), facts)
        before = list(self.hoisted)
        if not isinstance(period, Const):  # Under a name, it is known to be positive wherever it divides.
            before.append(Let(named := Var("period", limits=facts.interval(period)), period))
            period = named
        body = substitute(body, {outer.var: build.floordiv(var, period), inner.var: build.floormod(var, period)})
        stages = max((loop.num_stages for loop in (outer, inner) if loop.num_stages is not None), default=None)
        body = simplify_block(body, facts.counting([(var, count)]))
        return Block([*before, For(var, count, body, stages, location=inner.location)])


def is_linear(loop: Stmt) -> bool:
    """Whether no index divides a loop's counter, as after flattening a reduction that was tiled twice."""
    indices = (index for stmt in walk([loop]) for region in regions_touched(stmt) for index in region.origin)
    return all(Affine.of(index).step(loop.counters[0][0]) is not None for index in indices)
