"""One thread's share of a loop with a layout.

Each index is split into a run, and along the axis on which a thread has neighbours, a lane within that run:
`j = 8 * run + lane`. The body is analysed once in those terms, and each vector then gives the runs their values.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.affine import Affine
from tilewright.ir.effects import jumps
from tilewright.ir.expressions import Expr, Var
from tilewright.ir.facts import Facts
from tilewright.ir.simplify import simplify
from tilewright.ir.traversal import substitute
from tilewright.passes.simplify import simplify_block
from tilewright.targets.gpu.coalescing import vector_axis
from tilewright.targets.gpu.nodes import Spread
from tilewright.targets.gpu.plan import Plan
from tilewright.targets.gpu.slots import Vector

_WIDEST = 16


@dataclass(frozen=True)
class _Axis:
    """The layout's `span` is repeated in `turns` rounds, which `turn` counts."""

    run: Var
    width: int
    turn: Var
    turns: Expr
    span: int


class Share:
    def __init__(self, loop: Spread, facts: Facts, plan: Plan) -> None:
        self.loop, self.plan, self.lane, layout = loop, plan, Var("lane"), loop.layout
        fastest = vector_axis(loop, plan)
        self.width = 1 if fastest is None else math.gcd(layout.run(fastest), _WIDEST)
        self.axes: list[_Axis] = []
        for axis, ((var, extent), span) in enumerate(zip(loop.counters, layout.span, strict=True)):
            turns = build.ONE if facts.interval(extent)[1] <= span else simplify(build.ceildiv(extent, span), facts)
            self.axes.append(_Axis(Var(var.name), self.width if axis == fastest else 1, Var("round"), turns, span))
        self.rounds = [(axis.turn, axis.turns) for axis in self.axes if axis.turns is not build.ONE]
        runs = [(axis.run, build.mul(axis.turns, axis.span // axis.width)) for axis in self.axes]
        self.facts = facts.counting([*self.rounds, *runs, (self.lane, build.index(self.width))])

    def body(self) -> s.Block:
        loop = self.loop
        split: dict[Expr, Expr] = {
            var: build.add(build.mul(axis.run, axis.width), self.lane) if axis.width > 1 else axis.run
            for var, axis in zip(loop.vars, self.axes, strict=True)
        }
        # A loop of one turn gives a `continue` something to end.
        body = s.Block([s.For(Var("once"), build.ONE, loop.body)]) if any(jumps(loop.body)) else loop.body
        is_live = build.all_of(build.less(var, extent) for var, extent in loop.counters)
        return simplify_block(substitute([s.If(is_live, body)], split), self.facts)

    def vectors(self, outer: Vector) -> list[Vector]:
        (parent,), layout = outer.slots, self.loop.layout
        starts: dict[Expr, Affine] = {}
        for axis, start in zip(self.axes, layout.start(self.plan.thread), strict=True):
            earlier = Affine.of(0 if axis.turns is build.ONE else axis.turn) * axis.span
            starts[axis.run], _ = (start + earlier).split(axis.width)
        vectors = []
        for offset in sorted(layout.offsets):
            pairs = list(zip(self.axes, offset, strict=True))
            if all(at % axis.width == 0 for axis, at in pairs):
                steps: dict[Expr, int] = {axis.run: at // axis.width for axis, at in pairs}
                runs = {run: (starts[run] + step).expr for run, step in steps.items()}
                lanes = ((runs | {self.lane: build.index(n)}, steps | {self.lane: n}) for n in range(self.width))
                vectors.append(Vector([parent.child(*lane) for lane in lanes], outer.active))
        return vectors
