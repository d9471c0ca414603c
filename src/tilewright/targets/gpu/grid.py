"""Starts fewer blocks than a grid has: a portion at a time, or persistent ones that share it out.

    launch(n, m)    →    for portion in range(ceildiv(n * m, most)):
                             launch(min(n * m - portion * most, most))

The kernel adds `portion * most` to its block's number, unless that is a ticket. Portions are legal for blocks that may
run in any order, or wait only for earlier ones. Persistent blocks are legal only for the former.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from tilewright.analysis.facts import Facts
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.expressions import Expr, Var
from tilewright.ir.statements import Launch
from tilewright.ir.traversal import substitute
from tilewright.targets.gpu.program import MAX_BLOCKS


class Start(NamedTuple):
    """The host's statement, the launch in it, and the number of that launch's first block."""

    statement: s.Stmt
    launch: s.Launch
    first_block: Expr


def start_grid(launch: s.Launch, most: int, facts: Facts) -> Start:
    blocks: Expr = build.ONE
    for extent in launch.extents:  # The count saturates, so that it cannot wrap.
        blocks = build.minimum(build.mul(blocks, build.clamp(extent, 0, MAX_BLOCKS + 1)), MAX_BLOCKS + 1)
    if most >= MAX_BLOCKS or facts.interval(blocks)[1] <= most:
        return Start(launch, launch, build.ZERO)
    # A grid that no GPU can number is left whole, for the host to refuse.
    is_cut = build.all_of([build.less(most, blocks), build.at_most(blocks, MAX_BLOCKS)])
    portion = Var("portion", limits=(0, MAX_BLOCKS // most))
    first = build.mul(portion, most)
    cut = build.minimum(build.sub(blocks, first), most), *[build.ONE] * (len(launch.extents) - 1)
    extents = tuple(build.select(is_cut, *pair) for pair in zip(cut, launch.extents, strict=True))
    launch, count = replace(launch, extents=extents), build.select(is_cut, build.ceildiv(blocks, most), build.ONE)
    return Start(s.For(portion, count, s.Block([launch]), location=launch.location), launch, first)


def persist(launch: Launch, bodies: Iterable[s.Block]) -> tuple[Launch, list[s.Block]]:
    """A launch of `MAX_WORKERS` blocks, and each body in a loop over a worker's share of the old ones."""
    worker, blocks = Var("worker"), build.clamp(build.product(launch.extents), 0, MAX_BLOCKS)
    rounds = build.add(build.floordiv(build.maximum(build.sub(blocks, build.add(worker, 1)), 0), s.MAX_WORKERS), 1)

    def looped(body: s.Block) -> s.Block:
        count, number = Var("round"), Var("number", limits=(0, MAX_BLOCKS))
        names = [Var(x.name, limits=(0, min(Facts().interval(n)[1], MAX_BLOCKS) - 1)) for x, n in launch.counters]
        opening = map(
            s.Let, [number, *names], [build.add(worker, build.mul(count, s.MAX_WORKERS)), *launch.position(number)]
        )
        inner = s.Block([*opening, *substitute(body, dict(zip(launch.vars, names, strict=True)))])
        return s.Block([s.For(count, rounds, inner, location=launch.location)])

    return replace(launch, vars=(worker,), extents=(s.MAX_WORKERS,), order=None), list(map(looped, bodies))
