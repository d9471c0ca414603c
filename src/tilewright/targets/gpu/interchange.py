"""Makes a parallel axis of a serial loop that walks over the rows of a fragment, so that it can stay in registers.

    for i in range(64):                         alloc scale: fragment[64]
        let scale = 1 / total[i]                for i in parallel(64):
        for j in parallel(128):           →         scale[i] <- 1 / total[i]
            x[i, j] <- x[i, j] * scale          for i, j in parallel(64, 128):
                                                    x[i, j] <- x[i, j] * scale[i]

This is loop fission and interchange, with scalar expansion: whatever lasts for one iteration gains an axis. It is legal
where each iteration has elements of its own in everything else that the loop writes. Any axis can be the walked one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from tilewright.analysis.accesses import accesses
from tilewright.analysis.facts import Facts, map_blocks_with_facts
from tilewright.analysis.ownership import owns_boxes
from tilewright.analysis.simplify import simplify_block
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.affine import Affine
from tilewright.ir.dtypes import BOOL
from tilewright.ir.effects import buffers_read, buffers_touched, buffers_written, jumps, may_leave, regions_touched
from tilewright.ir.expressions import Buffer, Expr, Load, Var
from tilewright.ir.traversal import (
    allocated,
    blocks,
    bound_variables,
    relocator,
    rewrite_statements,
    substitute,
    used_variables,
    walk,
)
from tilewright.targets.gpu.context import Context
from tilewright.targets.gpu.nodes import when
from tilewright.targets.gpu.residence import carried_by

_SMALL_TEMPORARY = 32
"""In elements for each thread. A larger one may still be as large as a fragment that the loop walks over."""
_MOST_PASSES = 8
"""A loop over a part of the rows becomes a masked one over all of them, which may repeat the work so many times."""


def interchange_walks(body: s.Block, context: Context) -> s.Block:
    """Nested walks take a round each."""
    carried, done = carried_by(body, context), []

    def visit(block: s.Block, facts: Facts) -> Iterator[s.Stmt]:
        for stmt in block:
            new = None
            if type(stmt) is s.For:
                new = _interchanged(stmt, carried, facts, context)
            elif isinstance(stmt, s.Parallel) and (inverted := _serial_outside(stmt)):
                new = _interchanged(inverted, lambda loop: buffers_written(loop.body), facts, context)
            if new is not None:
                done.append(stmt)
                yield from new
            elif isinstance(stmt, s.Parallel) or stmt in context.uniformity.divergent:
                yield stmt
            else:
                yield map_blocks_with_facts(stmt, facts, visit)

    result = s.Block(visit(body, context.facts))
    return interchange_walks(result, context.with_body(result)) if done else body


def _serial_outside(loop: s.Parallel) -> s.For | None:
    """The nest turned inside out, if its body is a serial loop after some bindings."""
    match loop.body:
        case [*bindings, s.For() as inner] if all(isinstance(stmt, s.Let) for stmt in bindings):
            is_rectangular = inner.extent.variables.isdisjoint(bound_variables([loop]))
            if is_rectangular and not any(jumps(inner.body)) and not buffers_read(bindings) & buffers_written([inner]):
                return replace(inner, body=s.Block([replace(loop, body=s.Block([*bindings, *inner.body]))]))
    return None


def _interchanged(
    loop: s.For, carried: Callable[[s.For], set[Buffer]], facts: Facts, context: Context
) -> s.Block | None:
    points = (r for stmt in walk(loop.body) for r in regions_touched(stmt) if r.buffer.space == "fragment")
    walked = [(r.buffer, *axis) for r in points for axis in zip(r.origin, r.buffer.shape, strict=True)]
    walked = [(tile, index, size) for tile, index, size in walked if loop.var in index.variables]
    if len({index for _, index, _ in walked}) != 1 or not context.function.disjoint:
        return None
    body, inside, index = _without_continues(loop.body), facts.counting(loop.counters), walked[0][1]
    rows, direction = min(facts.interval(size)[0] for *_, size in walked), Affine.of(index).step(loop.var)
    if direction not in (1, -1) or index.loads or not inside.proves_in_range(index, build.index(rows)):
        return None
    start = Affine.of(index) - Affine.of(loop.var) * direction
    is_wasteful = bool(start.terms) and rows > _MOST_PASSES * facts.interval(loop.extent)[1]
    names = {*used_variables([loop]), *buffers_touched(body)}
    if is_wasteful or start.expr.variables & bound_variables(body) or names & context.uniformity.varying:
        return None
    if may_leave(body) or not _is_plain(body, bound_variables([loop])):
        return None
    outer, boxes = buffers_written(body).difference(allocated(body)), accesses(body, inside)
    common = {
        buffer
        for buffer in outer
        if any(box.buffer.base is buffer for box in boxes)
        or not owns_boxes([box for box in boxes if box.buffer is buffer], [loop.var], inside)
    }
    temporaries = [*sorted(common, key=lambda buffer: buffer.name), *_own_allocations(body)]
    largest = max(_SMALL_TEMPORARY * context.threads, *(tile.static_size or 1 for tile, *_ in walked))
    fits = (
        b.space in ("fragment", "var") and not b.strides and rows * (b.static_size or 1) <= largest for b in temporaries
    )
    if not all(fits) or (common and common & carried(loop)):
        return None
    context.report.note(loop, "interchanged", "its iterations are independent, so they run in parallel, in registers")
    fission = _Fission(loop, rows, temporaries)
    counter = ((Affine.of(fission.row) - start) * direction).expr
    is_reached = build.all_of([build.at_most(0, counter), build.less(counter, loop.extent)])
    loops = fission.block(substitute(body, {loop.var: counter}), is_reached)
    return simplify_block(s.Block([*map(s.Alloc, fission.expanded.values()), *loops]), facts)


def _without_continues(body: s.Block) -> s.Block:
    """`if c: continue` becomes a branch around the rest."""
    for position, stmt in enumerate(body):
        match stmt:
            case s.If(then=[s.Continue()], otherwise=[]):
                rest = _without_continues(s.Block(body[position + 1 :]))
                return s.Block([*body[:position], s.If(build.negate(stmt.condition), rest)])
    return body


def _own_allocations(block: s.Block) -> list[Buffer]:
    """Those outside its parallel loops."""
    inner = allocated(stmt for stmt in walk(block) if isinstance(stmt, s.Parallel))
    return [buffer for buffer in allocated(block) if buffer not in inner]


def _is_plain(block: s.Block, changing: set[Var]) -> bool:
    """Whether `_Fission` can take it. The variables in `changing` may differ between iterations."""
    return all(
        type(stmt) in (s.Let, s.Store, s.Alloc, s.If, s.For, s.Parallel)
        and not any(extent.variables & changing for _, extent in stmt.counters)
        and (isinstance(stmt, s.Parallel) or all(not any(jumps(x)) and _is_plain(x, changing) for x in blocks(stmt)))
        for stmt in block
    )


class _Fission:
    """Gives each statement a parallel loop of its own over `row`, and each temporary and binding an axis for it."""

    def __init__(self, loop: s.For, rows: int, temporaries: Iterable[Buffer]) -> None:
        self.row, self.rows, self.location = Var(loop.var.name), build.index(rows), loop.location
        self.expanded = {b: replace(b, space="fragment", shape=(self.rows, *b.shape)) for b in temporaries}
        self.values: dict[Expr, Expr] = {}

    def block(self, block: s.Block, guard: Expr) -> Iterator[s.Stmt]:
        for stmt in block:
            match stmt:
                case s.Let():
                    kept = Load(Buffer(stmt.var.name, (self.rows,), stmt.var.dtype, "fragment"), (self.row,))
                    yield s.Alloc(kept.buffer, location=stmt.location)
                    yield self.each((), [s.Store(kept.buffer, kept.indices, stmt.value)], guard)
                    self.values[stmt.var] = kept
                case s.If() if stmt.condition.loads:  # The branch may change what its condition reads.
                    test = s.Let(Var("test", BOOL), stmt.condition, location=stmt.location)
                    yield from self.block(s.Block([test, replace(stmt, condition=test.var)]), guard)
                case s.If():
                    yield from self.block(stmt.then, build.all_of([guard, stmt.condition]))
                    yield from self.block(stmt.otherwise, build.all_of([guard, build.negate(stmt.condition)]))
                case s.For():
                    yield replace(stmt, body=s.Block(self.block(stmt.body, guard)))
                case s.Parallel():
                    yield replace(self.each(stmt.counters, stmt.body, guard), location=stmt.location)
                case s.Store():
                    yield self.each((), [stmt], guard)

    def each(self, counters: Iterable[tuple[Var, Expr]], body: Iterable[s.Stmt], guard: Expr) -> s.Parallel:
        relocate, row = relocator(self.in_row), Var(self.row.name)
        body = rewrite_statements(substitute(when(guard, body), self.values), lambda stmt: [relocate(stmt)])
        variables, extents = zip((row, self.rows), *counters, strict=True)
        return s.Parallel(variables, extents, substitute(body, {self.row: row}), location=self.location)

    def in_row(self, point: s.Region) -> s.Region:
        return point.under(self.expanded[point.buffer], self.row) if point.buffer in self.expanded else point
