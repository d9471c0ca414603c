"""Waits between blocks. No target promises that all blocks run at once, so each wait is made safe or refused."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilewright.errors import CompileError
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.dtypes import INDEX
from tilewright.ir.effects import buffers_read, buffers_written, regions_read
from tilewright.ir.expressions import Buffer, Const, Expr, Load
from tilewright.ir.traversal import (
    allocated,
    bound_variables,
    expressions,
    rewrite_launches,
    rewrite_statements,
    used_variables,
    walk,
)

MAX_SPINS = 2000


def _is_grid_barrier(stmt: s.Stmt) -> bool:
    return isinstance(stmt, s.Barrier) and stmt.among == "grid"


def split_at_grid_barriers(function: s.Function) -> s.Function:
    """A grid barrier ends one launch and starts the next; a loop around one moves to the host."""

    def split(stmt: s.Stmt) -> Iterator[s.Stmt]:
        if isinstance(stmt, s.Launch) and any(map(_is_grid_barrier, walk(stmt.body))):
            yield from _phases(stmt, stmt.body, [])
        else:
            yield stmt

    return replace(function, body=rewrite_statements(function.body, split))


def _phases(launch: s.Launch, block: s.Block, earlier: list[s.Stmt]) -> Iterator[s.Stmt]:
    """`earlier` are the statements of the phases before, to which this adds."""
    current: list[s.Stmt] = []
    barrier = next(filter(_is_grid_barrier, walk(block)))
    for stmt in (*block, barrier):
        if not any(map(_is_grid_barrier, walk([stmt]))):
            current.append(stmt)
            continue
        if current:
            yield _phase(launch, current, earlier, barrier)
        earlier += current
        current = []
        if isinstance(stmt, s.For) and not stmt.extent.variables & bound_variables([launch]):
            yield replace(stmt, body=s.Block(_phases(launch, stmt.body, [*earlier, *stmt.body])))
            earlier += stmt.body
        elif not _is_grid_barrier(stmt):
            raise CompileError(
                "T.sync_grid cannot be inside a branch, or a loop whose bounds come from the block", "", stmt.location
            )


def _phase(launch: s.Launch, statements: list[s.Stmt], earlier: list[s.Stmt], barrier: s.Stmt) -> s.Launch:
    others = [stmt for stmt in earlier if stmt not in statements]
    inherited = [
        buffer for buffer in allocated(others) if buffer in buffers_read(statements) | buffers_written(statements)
    ]
    carried = [
        buffer.name for buffer in inherited if buffer in buffers_written(earlier) and _is_read_first(buffer, statements)
    ]
    carried += [var.name for var in used_variables(statements) & {stmt.binds for stmt in others if stmt.binds}]
    carried += ["T.thread_return"] * any(isinstance(stmt, s.Exit) for stmt in walk(others))
    if carried:
        raise CompileError(
            f"T.sync_grid: a block's own state cannot be carried across it, and `{min(carried)}` would be",
            "Store it in a tensor, such as a T.alloc_global, and read it again afterwards.",
            barrier.location,
        )
    location = statements[0].location if earlier else launch.location
    return replace(launch, body=s.Block([*map(s.Alloc, inherited), *statements]), location=location)


def _is_read_first(buffer: Buffer, statements: list[s.Stmt]) -> bool:
    """Unless a statement surely overwrites all of it beforehand."""
    conditional = {inner for stmt in walk(statements) if isinstance(stmt, s.If | s.While) for inner in walk([stmt])}
    extents: dict[Expr, Expr] = {var: extent for stmt in walk(statements) for var, extent in stmt.counters}
    for stmt in walk(statements):
        if any(region.buffer.memory is buffer for region in regions_read(stmt)):
            return True
        for region in (region for region in stmt.writes if region.buffer is buffer and stmt not in conditional):
            if region.is_whole or tuple(map(extents.get, region.origin)) == buffer.shape:
                return False
    return False


def bound_waits(function: s.Function) -> s.Function:
    """A launch with a spin-wait runs its blocks in order, one at a time, so the wait ends at once or never will."""

    def bound(stmt: s.Stmt) -> Iterator[s.Stmt]:
        if not (isinstance(stmt, s.While) and _is_wait(stmt)):
            yield stmt
            return
        spins = Load(Buffer("spins", (), INDEX, "var"), ())
        rule = "a spin-wait must be for an earlier block, since blocks that wait run one at a time"
        count = s.Store(spins.buffer, (), build.add(spins, 1))
        limit = s.Assert(build.at_most(spins, MAX_SPINS), rule, location=stmt.location)
        yield from (s.Alloc(spins.buffer), s.Store(spins.buffer, (), build.ZERO))
        yield replace(stmt, body=s.Block([count, limit, *stmt.body]))

    def rule(launch: s.Launch) -> s.Launch:
        if not any(isinstance(stmt, s.While) and _is_wait(stmt) for stmt in walk(launch.body)):
            return launch
        return replace(launch, body=rewrite_statements(launch.body, bound), in_order=True)

    return rewrite_launches(function, rule)


def _is_wait(loop: s.While) -> bool:
    """Whether the loop's end hangs on memory that the loop itself does not change."""
    deciders = _deciding_statements(loop)
    read = {region.buffer.memory for stmt in deciders for region in regions_read(stmt)}
    changed = {region.buffer.memory for stmt in deciders if not _is_poll(stmt) for region in stmt.writes}
    if all(buffer.is_private for buffer in read) or not all(buffer.is_private for buffer in changed):
        return False
    # Plain loads make a wait only if no variable moves on, as it does in a search.
    inputs = (region.buffer for stmt in deciders if stmt.writes or stmt.binds for region in regions_read(stmt))
    return any(map(_is_poll, deciders)) or changed.isdisjoint(inputs)


def _deciding_statements(loop: s.While) -> list[s.Stmt]:
    """The loop's test and exits, and all in its body that these depend on."""
    body = list(walk(loop.body))
    deciders: list[s.Stmt] = [loop, *(stmt for stmt in body if isinstance(stmt, s.Break | s.Exit))]
    for decider in deciders:
        used = {region.buffer.memory for region in regions_read(decider)}
        variables = {var for expr in expressions(decider) for var in expr.variables}
        for stmt in (stmt for stmt in body if stmt not in deciders):
            feeds = stmt.binds in variables or any(region.buffer.memory in used for region in stmt.writes)
            if feeds or decider in walk([stmt]):
                deciders.append(stmt)
    return deciders


def _is_poll(stmt: s.Stmt) -> bool:
    """An atomic read, or an update that changes nothing when it is repeated."""
    if not isinstance(stmt, s.Atomic) or stmt.var is None:
        return False
    return isinstance(stmt.value, Const) and (stmt.op != "add" or stmt.value.value == 0)
