"""Fuses neighbouring parallel loops, then turns a tile that lives inside one loop into a variable.

    for i in parallel(n): t[i] <- a[i] * 2              for i in parallel(n):
    for i in parallel(n): b[i] <- t[i] + 1      →           t <- a[i] * 2;  b[i] <- t + 1

Legal where the extents are equal and every dependence between the loops joins an iteration to its twin: both
accesses have the same indices, and no two iterations share those.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from tilewright.ir import build
from tilewright.ir.affine import Affine
from tilewright.ir.dependences import Dependences, synchronizes
from tilewright.ir.effects import may_exit, regions_read, regions_touched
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
    walk,
)
from tilewright.passes.report import Report

_MAX_FUSED_STATEMENTS = 48


def fuse_loops(function: Function, report: Report) -> Function:
    dependences = Dependences.of(function)

    def fuse(block: Block, _: Facts) -> list[Stmt]:
        result: list[Stmt] = []
        for stmt in block:
            previous = result[-1] if result else None
            if isinstance(previous, Parallel) and isinstance(stmt, Alloc):
                result.insert(-1, stmt)
            elif isinstance(previous, Parallel) and (fused := _fused(previous, stmt, dependences)):
                report.note(stmt, "fused", "runs in the same loop as the statement before it")
                result[-1] = fused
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


def _fused(first: Parallel, second: Stmt, dependences: Dependences) -> Parallel | None:
    if not isinstance(second, Parallel) or first.extents != second.extents or may_exit(first.body + second.body):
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
