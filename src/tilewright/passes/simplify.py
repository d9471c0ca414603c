"""Puts every index in canonical form, and removes the control flow that this decides.

    for k in range(1):
        if 4 * i + k < 512:      →      b[i] <- a[i * 4]          (where i < 128)
            b[i] <- a[4 * (i + k)]

Always legal: nothing is assumed of floats, or of integers that may wrap.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from tilewright.ir import build
from tilewright.ir.effects import jumps
from tilewright.ir.expressions import Const, Expr
from tilewright.ir.facts import Facts
from tilewright.ir.simplify import simplifier
from tilewright.ir.statements import Assert, Atomic, Block, For, Function, If, Parallel, Stmt
from tilewright.ir.traversal import map_blocks_with_facts, map_parts, substitute, walk


def simplify_function(function: Function) -> Function:
    return replace(function, body=simplify_block(function.body, Facts()))


def simplify_block(block: Block, facts: Facts) -> Block:
    simplify = simplifier(facts)
    return Block(new for stmt in block for new in _simplify_statement(stmt, facts, simplify))


def _simplify_statement(old: Stmt, facts: Facts, simplify: Callable[[Expr], Expr]) -> Iterator[Stmt]:
    head = map_parts(old, simplify)
    if any(facts.interval(extent)[1] <= 0 for _, extent in head.counters):
        return
    if isinstance(head, If) and isinstance(head.condition, Const):
        yield from simplify_block(head.then if head.condition.value else head.otherwise, facts)
        return
    if isinstance(head, For) and head.num_stages is None:
        # A pipelined loop of one trip is about to go, and the loop around it takes over its stages.
        single = (inner for inner in head.body if isinstance(inner, For) and simplify(inner.extent) is build.ONE)
        head = replace(head, num_stages=next((inner.num_stages for inner in single), None))
    stmt = map_blocks_with_facts(head, facts, simplify_block)
    match stmt:
        # A counter that can only be zero has been replaced by zero in the body, but for the shapes of buffers.
        case For() | Parallel() if all(extent is build.ONE for _, extent in stmt.counters) and _can_unwrap(stmt):
            yield from substitute(stmt.body, {var: build.ZERO for var, _ in stmt.counters})
        case Parallel() if kept := [(var, extent) for var, extent in stmt.counters if extent is not build.ONE]:
            yield replace(stmt, vars=tuple(var for var, _ in kept), extents=tuple(extent for _, extent in kept))
        case Assert() if stmt.condition is build.TRUE:
            pass
        case _:
            yield stmt


def _can_unwrap(loop: For | Parallel) -> bool:
    """Outside a `Parallel`, every thread would make its atomic accesses."""
    counts_once = isinstance(loop, Parallel) and any(isinstance(stmt, Atomic) for stmt in walk(loop.body))
    return not counts_once and not any(jumps(loop.body))
