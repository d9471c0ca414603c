"""Fuses neighbouring parallel loops, then turns a tile that lives inside one loop into a variable.

    for i in parallel(n): t[i] <- a[i] * 2              for i in parallel(n):
    for i in parallel(n): b[i] <- t[i] + 1      →           t <- a[i] * 2;  b[i] <- t + 1

Legal where the extents are equal and every dependence between the loops joins an iteration to its twin: both
accesses have the same indices, and no two iterations share those. A few statements between them may move
out of the way: before the first loop, or after the second, whichever they are independent of.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, product, starmap

from tilewright.ir import build
from tilewright.ir.affine import Affine
from tilewright.ir.dependences import Dependences, synchronizes
from tilewright.ir.effects import buffers_read, buffers_written, may_exit, regions_read, regions_touched
from tilewright.ir.expressions import Buffer, Expr, Load
from tilewright.ir.facts import Facts
from tilewright.ir.statements import Alloc, Block, Function, Parallel, Region, Stmt, Store
from tilewright.ir.traversal import (
    allocated,
    bound_variables,
    map_parts,
    rewrite_blocks,
    rewrite_statements,
    substitute,
    used_variables,
    walk,
)
from tilewright.passes.report import Report

_MAX_FUSED_STATEMENTS = 48
_MAX_BETWEEN = 12


def fuse_loops(function: Function, report: Report) -> Function:
    dependences = Dependences.of(function)

    def fuse(block: Block, _: Facts) -> list[Stmt]:
        result: list[Stmt] = []
        for stmt in block:
            nearby = (
                range(len(result) - 1, max(len(result) - _MAX_BETWEEN, 0) - 1, -1) if isinstance(stmt, Parallel) else ()
            )
            at = next((n for n in nearby if _are_alike(result[n], stmt)), None)
            if at is not None and (joined := _joined(result[at], result[at + 1 :], stmt, dependences)):
                if stmt.location and (first := result[at].location):
                    report.note(stmt, "fused", f"runs in the same loop as line {first.line}")
                result[at:] = joined
            else:
                result.append(stmt)
        return result

    body = rewrite_blocks(function.body, Facts(), fuse)
    touches = Counter(region.buffer for region in _touched(body))

    def contract(block: Block, facts: Facts) -> Iterator[Stmt]:
        return (_contracted(stmt, touches, facts) if isinstance(stmt, Parallel) else stmt for stmt in block)

    return replace(function, body=rewrite_blocks(body, Facts(), contract))


def _touched(block: Block) -> list[Region]:
    return [region for stmt in walk(block) for region in regions_touched(stmt)]


def _are_alike(first: Stmt, second: Stmt) -> bool:
    return isinstance(first, Parallel) and isinstance(second, Parallel) and first.extents == second.extents


def _joined(first: Stmt, between: list[Stmt], second: Stmt, dependences: Dependences) -> list[Stmt] | None:
    assert isinstance(first, Parallel) and isinstance(second, Parallel)
    before: list[Stmt] = []
    after: list[Stmt] = []
    for stmt in between:
        (before if _commute([first, *after], stmt, dependences) else after).append(stmt)
    fused = _fused(first, second, dependences) if _commute(after, second, dependences) else None
    return [*before, fused, *after] if fused else None


def _commute(earlier: list[Stmt], later: Stmt, dependences: Dependences) -> bool:
    both = [*earlier, later]
    if earlier and (may_exit(both) or synchronizes(both) or used_variables([later]) & bound_variables(earlier)):
        return False
    (first_written, first_read), (written, read) = (
        (buffers_written(side).union(allocated(side)), buffers_read(side)) for side in (earlier, [later])
    )
    pairs = chain(product(first_written, written | read), product(first_read, written))
    return not any(starmap(dependences.may_alias, pairs))


def _fused(first: Parallel, second: Parallel, dependences: Dependences) -> Parallel | None:
    if may_exit(first.body + second.body):
        return None
    if len(first.body) + len(second.body) > _MAX_FUSED_STATEMENTS or synchronizes(first.body + second.body):
        return None
    tail = substitute(second.body, dict(zip(second.vars, first.vars, strict=True)))
    fused = replace(first, body=Block(first.body + tail))
    for writer, other in ((first.body, tail), (tail, first.body)):
        touched = _touched(other)
        for write in (region for stmt in walk(writer) for region in stmt.writes):
            clashes = {region for region in touched if dependences.may_alias(write.buffer, region.buffer)}
            if clashes and (clashes != {write} or not _belongs_to_one_iteration(write, fused)):
                return None
    return fused


def _belongs_to_one_iteration(element: Region, loop: Parallel) -> bool:
    inner = bound_variables(loop.body)
    if any(index.loads or index.variables & inner for index in element.origin):
        return False
    owners = [index for index in element.origin if len(index.variables.intersection(loop.vars)) == 1]
    return all(any(Affine.of(index).step(var) in (1, -1) for index in owners) for var in loop.vars)


def _contracted(loop: Parallel, touches: Counter[Buffer], facts: Facts) -> Parallel:
    facts, touched = facts.counting(loop.counters), _touched(loop.body)
    seen = set(allocated(loop.body))
    variables: dict[Buffer, Buffer] = {}
    for stmt in loop.body:
        seen.update(region.buffer for region in regions_read(stmt))
        if isinstance(stmt, Store) and stmt.buffer.is_tile and not stmt.buffer.strides and stmt.buffer not in seen:
            tile, (element,) = stmt.buffer, stmt.writes
            is_private = touched.count(element) == touches[tile] and _belongs_to_one_iteration(element, loop)
            if is_private and all(map(facts.proves_in_range, stmt.indices, tile.shape)):
                variables[tile] = Buffer(tile.name, (), tile.dtype, "var")
        seen.update(region.buffer for region in _touched(Block([stmt])))

    def load(expr: Expr) -> Expr:
        return Load(variables[expr.buffer], ()) if isinstance(expr, Load) and expr.buffer in variables else expr

    def store(stmt: Stmt) -> Iterator[Stmt]:
        if isinstance(stmt, Store) and stmt.buffer in variables:
            stmt = replace(stmt, buffer=variables[stmt.buffer], indices=())
        yield map_parts(stmt, build.rewriter(load))

    if not variables:
        return loop
    return replace(loop, body=Block([*map(Alloc, variables.values()), *rewrite_statements(loop.body, store)]))
