"""Writes copies, fills and assertions in simpler terms, so that later passes meet few kinds of statement.

copy(x[r :+ 64], tile)      →      for i in parallel(64): tile[i] <- x[r + i]
assert c                    →      if not c: fault; exit
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.dtypes import BOOL, INDEX
from tilewright.ir.effects import buffers_written
from tilewright.ir.elementwise import as_loop, nest
from tilewright.ir.expressions import Buffer, CachePolicy, Load, Select, Var
from tilewright.ir.traversal import map_blocks, rewrite_statements, substitute, walk
from tilewright.passes.software_pipeline import wait_for
from tilewright.targets.gpu.context import Context
from tilewright.targets.gpu.nodes import Fault, SyncThreadsCount, only_if


def expand(body: s.Block, context: Context) -> s.Block:
    return s.Block(new for stmt in body for new in _expanded(stmt, context))


def _expanded(stmt: s.Stmt, context: Context) -> Iterator[s.Stmt]:
    match stmt:
        case s.Copy() | s.Fill():
            yield as_loop(stmt)
        case s.Prefetch():
            pass  # Other warps hide the latency.
        case s.Parallel():
            body = rewrite_statements(stmt.body, partial(_short_circuited, written=buffers_written([stmt])))
            yield from _checked(replace(stmt, body=rewrite_statements(body, _within_iteration)), context)
        case s.Async() | s.Producer():
            yield replace(stmt, body=rewrite_statements(expand(stmt.body, context), _without_bindings))
        case s.Assert():
            yield fault_unless(stmt, s.Exit())
        case s.While():
            yield _tested_inside(replace(stmt, body=expand(stmt.body, context)))
        case _:
            yield map_blocks(stmt, lambda inner: expand(inner, context))


def _within_iteration(stmt: s.Stmt) -> Iterator[s.Stmt]:
    if isinstance(stmt, s.Parallel):
        yield from nest(stmt.counters, stmt.body, stmt.location)
    elif not isinstance(stmt, s.Prefetch):
        yield _tested_inside(stmt) if isinstance(stmt, s.While) else stmt


def _short_circuited(stmt: s.Stmt, written: set[Buffer]) -> list[s.Stmt]:
    """In `a and b`, an iteration that fails `a` must not load `b` from a tile that the others write."""
    match stmt:
        case s.Let(value=Select(condition=first, if_true=second, if_false=build.FALSE)):
            if any(load.buffer.space == "shared" and load.buffer.memory in written for load in stmt.value.loads):
                opening = _short_circuited(s.Let(passed := Var("passed", BOOL), first), written)
                return [*opening, *only_if(passed, replace(stmt, value=second))]
    return [stmt]


def _without_bindings(loop: s.Stmt) -> Iterator[s.Stmt]:
    """A copy can go asynchronously only if one store has its load in plain sight."""
    if isinstance(loop, s.Parallel) and loop.body and isinstance(loop.body[-1], s.Store):
        body = loop.body
        while all(isinstance(stmt, s.Let) for stmt in body[:-1]) and isinstance(first := body[0], s.Let):
            body = substitute(body[1:], {first.var: first.value})
        loop = replace(loop, body=body)
    yield loop


def _tested_inside(loop: s.While) -> s.While:
    """The test's loads then have a place in the body, before which a barrier can go."""
    if loop.condition is build.TRUE:
        return loop
    leave = s.If(build.negate(loop.condition), s.Block([s.Break()]), location=loop.location)
    return replace(loop, condition=build.TRUE, body=s.Block([leave, *loop.body]))


def fault_unless(check: s.Assert, *then: s.Stmt) -> s.If:
    fault = Fault(check.message, location=check.location)
    return s.If(build.negate(check.condition), s.Block([fault, *then]), location=check.location)


def _checked(loop: s.Parallel, context: Context) -> Iterator[s.Stmt]:
    """A thread that fails an assertion does no more of the loop, and the block ends after it."""
    if not _has_assertion(loop):
        yield loop
        return
    failed, count = Load(Buffer("failed", (), BOOL, "var"), ()), Var("failures", INDEX)

    def checking(stmt: s.Stmt) -> s.Stmt:
        if isinstance(stmt, s.Assert):
            return fault_unless(stmt, s.Store(failed.buffer, (), build.TRUE))
        if isinstance(stmt, s.For | s.While):
            return replace(stmt, body=s.Block([s.If(failed, s.Block([s.Break()])), *guarded(stmt.body)]))
        return map_blocks(stmt, guarded)

    def guarded(block: s.Block) -> Iterator[s.Stmt]:
        may_have_failed = False
        for stmt in block:
            checks = _has_assertion(stmt)
            stmt = checking(stmt) if checks else stmt
            # A load has its own bounds check, which is enough unless there are raw addresses.
            is_harmless = isinstance(stmt, s.Declaration) or (isinstance(stmt, s.Let) and context.function.disjoint)
            yield from only_if(build.negate(failed), stmt) if may_have_failed and not is_harmless else [stmt]
            may_have_failed |= checks

    yield from (s.Alloc(failed.buffer), s.Store(failed.buffer, (), build.FALSE))
    yield replace(loop, body=s.Block(guarded(loop.body)))
    yield from (SyncThreadsCount(count, failed, "block"), s.If(build.less(0, count), s.Block([s.Exit()])))


def _has_assertion(stmt: s.Stmt) -> bool:
    return any(isinstance(inner, s.Assert) for inner in walk([stmt]))


def batch_copies(body: s.Block, context: Context) -> s.Block:
    """Outside a pipeline too, neighbouring copies into shared tiles go asynchronously, which spares registers.

    A pipeline's own waits count groups, so there can be no others inside one.
    """
    if not context.architecture.async_copy_bytes:
        return body
    result: list[s.Stmt] = []
    batch: dict[Buffer, s.Stmt] = {}

    def flush() -> None:
        if copies := s.Block(batch.values()):
            result.extend([s.Async(copies, location=copies[0].location), wait_for(copies, 0, copies[0].location)])
        batch.clear()

    for stmt in body:
        tile = _tile_loaded(stmt)
        if tile is None or tile in batch:
            flush()
        if tile:
            batch[tile] = stmt
        elif isinstance(stmt, s.Parallel | s.Pipeline | s.Async):
            result.append(stmt)
        else:
            result.append(map_blocks(stmt, lambda inner: batch_copies(inner, context)))
    flush()
    return s.Block(result)


def _tile_loaded(stmt: s.Stmt) -> Buffer | None:
    if not isinstance(stmt, s.Copy) or stmt.source.buffer.dtype is not stmt.target.buffer.dtype:
        return None
    is_streamed = stmt.source.cache == CachePolicy("cs")  # Only a plain load can be told so exactly.
    is_load = (stmt.source.buffer.space, stmt.target.buffer.space) == ("global", "shared")
    return stmt.target.buffer.memory if is_load and not is_streamed else None
