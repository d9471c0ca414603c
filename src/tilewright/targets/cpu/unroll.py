"""Unrolls the short loops in which a thread, or an iteration, goes through a run of its own.

    for v in range(2):                  total <- total + x[2 * thread]
        total <- total + x[2 * thread + v]    →    total <- total + x[2 * thread + 1]

The accesses then share wide loads, and a local array's elements become variables. Likewise a loop of shuffles
then has fixed patterns. Legal for a loop with no jumps.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilewright.analysis.cost import instruction_count
from tilewright.analysis.facts import Facts, rewrite_blocks
from tilewright.analysis.simplify import simplify_block
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.affine import Affine
from tilewright.ir.concurrency import Role
from tilewright.ir.effects import regions_touched
from tilewright.ir.expressions import Var, static_value
from tilewright.ir.traversal import renewed, substitute, walk
from tilewright.targets.cpu.patterns import WIDEST_STRIDE

_MOST_TRIPS, _MOST_OPERATIONS = 16, 512
_PLAIN = s.Let | s.Store | s.If | s.Alloc | s.Shuffle


def unroll_short_loops(function: s.Function) -> s.Function:
    lanes = {var for stmt in walk(function.body) if isinstance(stmt, s.Parallel) for var in stmt.vars}
    lanes |= {stmt.thread for stmt in walk(function.body) if isinstance(stmt, s.Launch | Role) and stmt.thread}

    def rule(block: s.Block, facts: Facts) -> Iterator[s.Stmt]:
        for stmt in block:
            if isinstance(stmt, s.For) and _is_short(stmt) and (_walks_a_run(stmt, lanes) or _shuffles(stmt)):
                for number in range(static_value(stmt.extent) or 0):
                    yield from simplify_block(renewed(substitute(stmt.body, {stmt.var: build.index(number)})), facts)
            else:
                yield stmt

    return replace(function, body=rewrite_blocks(function.body, Facts(), rule))


def _is_short(loop: s.For) -> bool:
    trips, is_plain = static_value(loop.extent), all(isinstance(stmt, _PLAIN) for stmt in walk(loop.body))
    return (
        is_plain
        and trips is not None
        and trips <= min(_MOST_TRIPS, _MOST_OPERATIONS // max(instruction_count(loop.body), 1))
    )


def _walks_a_run(loop: s.For, lanes: set[Var]) -> bool:
    for element in (region for stmt in walk(loop.body) for region in regions_touched(stmt)):
        if any(loop.var in index.variables for index in element.origin):
            form = Affine.of(element.origin[-1])
            strides = [factor for atom, factor in form.terms.items() if atom.variables & lanes]
            is_record = form.step(loop.var) == 1 and 1 < min(strides, default=0) <= WIDEST_STRIDE
            if is_record or element.buffer.space == "local":
                return True
    return False


def _shuffles(loop: s.For) -> bool:
    return any(isinstance(stmt, s.Shuffle) for stmt in walk(loop.body))
