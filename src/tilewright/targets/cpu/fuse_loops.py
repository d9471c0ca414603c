"""Fuses neighbouring parallel loops, then turns a tile that lives inside one loop into a variable.

    for i in parallel(n): t[i] <- a[i] * 2              for i in parallel(n):
    for i in parallel(n): b[i] <- t[i] + 1      →           t <- a[i] * 2;  b[i] <- t + 1

Legal where the extents are equal and every dependence between the loops joins an iteration to its twin: both
accesses have the same indices, and no two iterations share those. A few statements between them may move
out of the way: before the first loop, or after the second, whichever they are independent of.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilewright.analysis.dependences import Dependences, synchronizes
from tilewright.analysis.facts import Facts, rewrite_blocks
from tilewright.analysis.ownership import owns
from tilewright.ir.effects import buffers_read, buffers_written, may_leave, regions_read, regions_touched
from tilewright.ir.expressions import Buffer
from tilewright.ir.report import Report
from tilewright.ir.statements import Alloc, Atomic, Block, Function, Parallel, Region, Stmt, Store
from tilewright.ir.traversal import (
    allocated,
    bound_variables,
    relocator,
    rewrite_statements,
    substitute,
    used_variables,
    walk,
)
from tilewright.targets.cpu.pauses import Pause

_MAX_FUSED_STATEMENTS = 48
_MAX_BETWEEN = 12


def fuse_loops(function: Function, report: Report) -> Function:
    dependences = Dependences.of(function)

    def fuse(block: Block, facts: Facts) -> list[Stmt]:
        result: list[Stmt] = []
        for stmt in block:
            nearby = (
                range(len(result) - 1, max(len(result) - _MAX_BETWEEN, 0) - 1, -1) if isinstance(stmt, Parallel) else ()
            )
            at = next((n for n in nearby if _are_alike(result[n], stmt)), None)
            if at is not None and (joined := _joined(result[at], result[at + 1 :], stmt, dependences, facts)):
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


def _joined(
    first: Stmt, between: list[Stmt], second: Stmt, dependences: Dependences, facts: Facts
) -> list[Stmt] | None:
    assert isinstance(first, Parallel) and isinstance(second, Parallel)
    before: list[Stmt] = []
    after: list[Stmt] = []
    for stmt in between:
        (before if _commute([first, *after], stmt, dependences) else after).append(stmt)
    fused = fused_loop(first, second, dependences, facts) if _commute(after, second, dependences) else None
    return [*before, fused, *after] if fused else None


def _keeps_its_order(block: Sequence[Stmt]) -> bool:
    return may_leave(block) or synchronizes(block) or any(isinstance(stmt, Pause) for stmt in walk(block))


def _commute(earlier: list[Stmt], later: Stmt, dependences: Dependences) -> bool:
    both = [*earlier, later]
    if earlier and (_keeps_its_order(both) or used_variables([later]) & bound_variables(earlier)):
        return False
    (first_written, first_read), (written, read) = (
        [
            set(map(dependences.alias_class, found))
            for found in ({*buffers_written(side), *allocated(side)}, buffers_read(side))
        ]
        for side in (earlier, [later])
    )
    return first_written.isdisjoint(written | read) and first_read.isdisjoint(written)


def fused_loop(first: Parallel, second: Parallel, dependences: Dependences, facts: Facts) -> Parallel | None:
    both = first.body + second.body
    if len(both) > _MAX_FUSED_STATEMENTS or _keeps_its_order(both):
        return None
    tail = substitute(second.body, dict(zip(second.vars, first.vars, strict=True)))
    fused = replace(first, body=Block(first.body + tail))
    is_legal = all(owns_writes(fused, *sides, dependences, facts) for sides in ((first.body, tail), (tail, first.body)))
    return fused if is_legal else None


def owns_writes(loop: Parallel, writer: Block, other: Block, dependences: Dependences, facts: Facts) -> bool:
    """Whether what one part of a loop's body writes is touched by the other only in the same iteration."""
    inner, facts = bound_variables(loop.body), facts.counting(loop.counters)
    touched: defaultdict[Buffer | None, set[Region]] = defaultdict(set)
    for region in _touched(other):
        touched[dependences.alias_class(region.buffer)].add(region)
    for write in {region for stmt in walk(writer) for region in stmt.writes}:
        clashes = touched[dependences.alias_class(write.buffer)]
        if clashes and (clashes != {write} or not owns(write.origin, loop.vars, facts, inner)):
            return False
    return True


def _contracted(loop: Parallel, touches: Counter[Buffer], facts: Facts) -> Parallel:
    facts, inner, touched = facts.counting(loop.counters), bound_variables(loop.body), Counter(_touched(loop.body))
    # A variable takes no atomic access.
    seen = {*allocated(loop.body), *(stmt.buffer for stmt in walk(loop.body) if isinstance(stmt, Atomic))}
    variables: dict[Buffer, Region] = {}
    for stmt in loop.body:
        seen.update(region.buffer for region in regions_read(stmt))
        if isinstance(stmt, Store) and stmt.buffer.is_tile and not stmt.buffer.strides and stmt.buffer not in seen:
            tile, (element,) = stmt.buffer, stmt.writes
            # An index that loads may name another element later in the same iteration.
            is_steady = touched[element] == touches[tile] and not any(index.loads for index in stmt.indices)
            is_private = is_steady and owns(element.origin, loop.vars, facts, inner)
            if is_private and all(map(facts.proves_in_range, stmt.indices, tile.shape)):
                variables[tile] = Region(Buffer(tile.name, (), tile.dtype, "var"), ())
        seen.update(region.buffer for region in _touched(Block([stmt])))
    if not variables:
        return loop
    relocate = relocator(lambda element: variables.get(element.buffer, element))
    body = rewrite_statements(loop.body, lambda stmt: [relocate(stmt)])
    return replace(loop, body=Block([*(Alloc(variable.buffer) for variable in variables.values()), *body]))
