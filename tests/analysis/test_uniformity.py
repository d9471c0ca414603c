"""Uniformity against running each thread of a random program by itself."""

import random
from collections import defaultdict

import pytest
from nests import ROUNDS

from tilewright.analysis.uniformity import Uniformity
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.dtypes import INDEX
from tilewright.ir.expressions import Buffer, Load, Var

THREAD = Var("thread", limits=(0, 3))


def random_block(pick, names, depth, in_loop):
    names = list(names)

    def value():
        a, b = pick.choices([*names, *names, *map(build.index, (1, 2, 3)), THREAD], k=2)
        return build.floormod(pick.choice([build.add, build.mul, build.maximum])(a, b), 4)

    for _ in range(pick.randint(2, 4)):
        roll = pick.random()
        if roll < 0.25:
            yield s.Let(var := Var("bound"), value())
            names.append(var)
        elif roll < 0.6 or not depth:
            yield s.Store(pick.choice(names[:3]).buffer, (), value())
        elif roll < 0.7 and in_loop:
            yield s.If(build.less(value(), 2), s.Block([pick.choice([s.Break, s.Continue])()]))
        elif roll < 0.85:
            yield s.If(build.less(value(), 2), *(s.Block(random_block(pick, names, depth - 1, in_loop)) for _ in "ab"))
        else:
            yield s.Let(extent := Var("extent"), value())
            yield s.For(var := Var("k"), extent, s.Block(random_block(pick, [*names, var], depth - 1, True)))


def run(block, values, trips, seen):
    """`seen` gets what each statement computes, by the iterations of the loops around it."""
    for stmt in block:
        if isinstance(stmt, s.Break | s.Continue):
            return stmt
        expr = stmt.condition if isinstance(stmt, s.If) else stmt.extent if isinstance(stmt, s.For) else stmt.value
        result = build.substitute(expr, values)
        seen[stmt, trips].add(result)
        if isinstance(stmt, s.Let | s.Store):
            values[stmt.binds or Load(stmt.buffer, ())] = result
        elif isinstance(stmt, s.If) and (
            jump := run(stmt.then if result.value else stmt.otherwise, values, trips, seen)
        ):
            return jump
        for trip in range(result.value if isinstance(stmt, s.For) else 0):
            values[stmt.var] = build.index(trip)
            if isinstance(run(stmt.body, values, (*trips, trip), seen), s.Break):
                break
    return None


@pytest.mark.parametrize("count", ROUNDS)
def test_what_is_uniform_is_the_same_in_every_thread_that_gets_there(count):
    uniform = differing = 0
    for seed in range(8 * count):
        cells = [Load(Buffer(name, (), INDEX, "var"), ()) for name in "xyz"]
        body, seen = s.Block(random_block(random.Random(seed), cells, 2, False)), defaultdict(set)
        for thread in range(4):
            run(body, {THREAD: build.index(thread), **dict.fromkeys(cells, build.ONE)}, (), seen)
        uniformity = Uniformity(body, [THREAD])
        for (stmt, _), results in seen.items():
            is_control = isinstance(stmt, s.If | s.For)
            may_differ = (
                stmt in uniformity.divergent if is_control else (stmt.binds or stmt.buffer) in uniformity.varying
            )
            assert may_differ or len(results) == 1, f"seed {seed}"
            uniform, differing = uniform + (not may_differ), differing + (len(results) > 1)
    assert min(uniform, differing) > count
