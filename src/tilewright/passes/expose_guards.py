"""Puts each statement of a pipelined loop under the conditions that decide it, and gives each condition one name.

    t = mask[k]                              t = mask[k]
    if t: copy(x[k], a)                      if t: copy(x[k], a)
    u = mask[k]                      →       if t:
    if not u: continue                           gemm(a, b, acc)
    gemm(a, b, acc)

A copy that runs ahead then skips what its iteration will skip, and is seen to go with its use. A `continue` can
go where the threads agree on it; two loads become one where the loop cannot change what they read.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial

from tilewright.analysis.dependences import Dependences
from tilewright.analysis.facts import Facts
from tilewright.analysis.uniformity import uses_threads
from tilewright.ir import build
from tilewright.ir.effects import jumps
from tilewright.ir.expressions import Buffer, Expr
from tilewright.ir.statements import Block, Continue, For, Function, If, Launch, Let, Region, Stmt
from tilewright.ir.traversal import map_blocks, rewrite_launches, rewrite_statements, substitute

_MAX_JUMPS = 8  # Each nests the rest of the body one deeper.


def expose_guards(function: Function) -> Function:
    dependences = Dependences.of(function)

    def expose_in(launch: Launch) -> Launch:
        has_threads = cache(lambda: uses_threads(launch))

        def rule(loop: Stmt) -> list[Stmt]:
            if not isinstance(loop, For) or not loop.num_stages:
                return [loop]

            @cache
            def is_steady(buffer: Buffer) -> bool:
                return not dependences.overwrites([loop], Region.whole(buffer), Facts())

            can_nest = 0 < len(list(jumps(loop.body))) <= _MAX_JUMPS and not has_threads()
            body = Block(_without_continues(loop.body)) if can_nest else loop.body
            return [replace(loop, body=_named_once(body, is_steady))]

        return replace(launch, body=rewrite_statements(launch.body, rule))

    return rewrite_launches(function, expose_in)


def _without_continues(block: tuple[Stmt, ...]) -> Iterator[Stmt]:
    """The block's end must be the end of the iteration."""
    for position, stmt in enumerate(block):
        if isinstance(stmt, Continue):
            return
        if isinstance(stmt, If):
            rest, ends = block[position + 1 :], [_ends_iteration(side) for side in (stmt.then, stmt.otherwise)]
            if any(ends) or not rest:
                then, otherwise = (Block(_without_continues(side + rest)) for side in (stmt.then, stmt.otherwise))
                sides = (stmt.condition, then, otherwise) if then else (build.negate(stmt.condition), otherwise, then)
                yield If(*sides, location=stmt.location)
                return
        yield stmt


def _ends_iteration(block: Block) -> bool:
    return any(isinstance(stmt, Continue) for stmt in block)


def _named_once(body: Block, is_steady: Callable[[Buffer], bool]) -> Block:
    renamed: dict[Expr, Expr] = {}

    def without_repeats(block: Block, outer: dict[Expr, Expr]) -> Iterator[Stmt]:
        names = dict(outer)
        for stmt in block:
            if isinstance(stmt, Let):
                value = build.substitute(stmt.value, renamed)
                if value in names and all(is_steady(load.buffer) for load in value.loads):
                    renamed[stmt.var] = names[value]
                    continue
                names[value] = stmt.var
            yield map_blocks(stmt, partial(without_repeats, outer=names)) if isinstance(stmt, If) else stmt

    body = Block(without_repeats(body, {}))
    return substitute(body, renamed) if renamed else body
