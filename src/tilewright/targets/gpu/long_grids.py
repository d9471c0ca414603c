"""Starts a grid in portions, where it may have more blocks than the GPU takes in one launch.

    launch(n, m)    →    for portion in range(ceildiv(n * m, most)):
                             launch(min(n * m - portion * most, most))

The kernel adds `portion * most` to its block's number. This is legal for blocks that may run in any order.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.expressions import Expr, Var
from tilewright.ir.facts import Facts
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
