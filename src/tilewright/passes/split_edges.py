"""Gives whole tiles a path with no bounds checks.

                                              if r + 127 < n:
    for i in parallel(128):                       for i in parallel(128): t[i] <- x[r + i]    (proved in range)
        t[i] <- x[r + i]              →       else:
                                                  for i in parallel(128): t[i] <- x[r + i]

Always legal: both sides are the same loop, and the facts of the first let a target drop its checks.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tilewright.ir import build
from tilewright.ir.accesses import extreme
from tilewright.ir.affine import Affine
from tilewright.ir.effects import regions_touched
from tilewright.ir.expressions import Expr
from tilewright.ir.facts import Facts
from tilewright.ir.simplify import simplify
from tilewright.ir.statements import Block, Function, If, Parallel, Stmt
from tilewright.ir.traversal import bound_variables, map_blocks_with_facts, walk_with_facts


def split_edges(function: Function) -> Function:
    def split(block: Block, facts: Facts) -> Iterator[Stmt]:
        for stmt in block:
            if not isinstance(stmt, Parallel):
                yield map_blocks_with_facts(stmt, facts, split)
            elif (condition := build.all_of(dict.fromkeys(_conditions(stmt, facts)))) is build.TRUE:
                yield stmt
            else:
                yield If(condition, Block([stmt]), Block([stmt]), location=stmt.location)

    return replace(function, body=Block(split(function.body, Facts())))


def _conditions(loop: Parallel, outer: Facts) -> Iterator[Expr]:
    """Tests, made once before the loop, that each settle a check which it would otherwise make for every element."""
    swept = frozenset(bound_variables([loop]))
    for stmt, facts in walk_with_facts([loop], outer):
        for element in regions_touched(stmt):
            for index, size in zip(element.origin, element.buffer.shape, strict=True):
                form = Affine.of(index)
                from_data = index.loads or (index.variables & swept).difference(facts.extents)
                if from_data or facts.proves_in_range(index, size):
                    continue
                first, last = extreme(form, -1, swept, facts), extreme(form, 1, swept, facts)
                if first and last:
                    condition = simplify(
                        build.all_of([build.at_most(0, first.expr), build.less(last.expr, size)]), outer
                    )
                    if condition is not build.FALSE:
                        yield condition
