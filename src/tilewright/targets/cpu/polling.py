"""Lets a long loop be stopped, as by Ctrl-C.

A function has fuel for about a million steps, and polls the runtime whenever that runs out. A loop that may take more
runs in strips, each paid for beforehand, so its inner loop is as it would be without. Shorter loops pay nothing.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from tilewright.analysis.facts import Facts
from tilewright.ir.dtypes import INDEX
from tilewright.ir.expressions import Expr
from tilewright.ir.statements import Block, Gemm, Launch, Stmt, TileOp, While
from tilewright.ir.traversal import blocks
from tilewright.targets.host import abi
from tilewright.targets.llvm.builder import Code, Loop
from tilewright.targets.llvm.values import Val

_FUEL = 1 << 20
_ELEMENTS_PER_STEP = 16


def cost_of(block: Block, facts: Facts, counters: Iterable[tuple[object, Expr]] = ()) -> int:
    """The most that a block, inside some more loops, takes without paying for itself."""
    total = max(1, sum(_cost_of_statement(stmt, facts) for stmt in block))
    for _, extent in reversed(list(counters)):
        total = _most([extent], facts) * total if not _is_long(_most([extent], facts), total) else 1
    return min(total, _FUEL)


def _cost_of_statement(stmt: Stmt, facts: Facts) -> int:
    match stmt:
        case Launch():
            return _FUEL
        case While():
            return 1
        case Gemm():
            return _most([*stmt.c.shape], facts) * stmt.max_depth // _ELEMENTS_PER_STEP
        case TileOp():
            return _most(stmt.writes[0].shape, facts) // _ELEMENTS_PER_STEP
    inside = facts.counting(stmt.counters)
    return max((cost_of(inner, inside, stmt.counters) for inner in blocks(stmt)), default=1)


def _most(extents: Iterable[Expr], facts: Facts) -> int:
    return math.prod(max(facts.interval(extent)[1], 1) for extent in extents)


def _is_long(trips: int, steps: int) -> bool:
    return trips * steps > _FUEL


class Fuel:
    """Decides when one function polls. The function returns the status of a poll that says to stop. `scratch` is null
    outside a launch.
    """

    def __init__(self, code: Code, scratch: Val) -> None:
        self._code, self._scratch, self._left = code, scratch, code.variable(code.const(_FUEL, INDEX))

    def spend(self, steps: Val | int) -> None:
        code = self._code
        self._left.set(self._left.get() - steps)
        with code.when(self._left.get() < 0, likely=False):
            self._left.set(_FUEL)
            status = code.call(abi.POLL, [self._scratch], INDEX)
            with code.when(status.ne(0), likely=False):
                code.ret(status)

    @contextmanager
    def counted(self, stop: Val, most: int, steps: int, stride: int = 1) -> Iterator[tuple[Val, Loop]]:
        """As `Code.counted`, where `stop` is at most `most`, and each unit of the count takes `steps`."""
        if not _is_long(most, steps):
            with self._code.counted(stop, step=stride) as counting:
                yield counting
            return
        strip = max(_FUEL // steps // stride, 1) * stride
        with self._code.counted(stop, step=strip) as (start, strips):
            length = (stop - start).min(strip)
            self.spend(length * steps)
            with self._code.counted(start + length, start, stride) as (counter, loop):
                yield counter, Loop(strips.exit, loop.repeat)
