"""Whether blocks keep to their own parts of an array, against brute force."""

import itertools
import random
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from helpers import slow
from nests import ROUNDS

from tilewright.analysis.facts import Facts
from tilewright.analysis.partition import blocks_are_apart
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.dtypes import INDEX, INT8, INT32
from tilewright.ir.evaluation import python_function
from tilewright.ir.expressions import Buffer, Load, Var
from tilewright.ir.operators import Op

SIZES = M, N, GRID = [Var(name, limits=(0, 2**31 - 1), serial=-1) for name in "mng"]
add, mul, less = build.add, build.mul, build.less


class Sweep:
    """A launch that goes over an array in one of the usual ways, often with a slip. Each touch is a store."""

    def __init__(self, seed):
        self.pick = pick = random.Random(seed)
        self.m, self.n, self.grid = (pick.choice([size, size, build.index(pick.randint(2, 5))]) for size in SIZES)
        self.matrix = Buffer("x", (self.m, self.n), INT32, "global")
        self.flat = replace(self.matrix, shape=(mul(self.m, self.n),), base=self.matrix)
        self.block, self.thread = Var("block"), Var("thread", limits=(0, 1))
        body = pick.choice([self.strided, self.counted, self.rows, self.chunks, self.tiles])()
        self.launch = s.Launch((self.block,), (self.grid,), self.thread, s.Block(), s.Block(body))

    def about(self, value):
        slips = [add(value, 1), build.sub(value, 1), mul(value, 2), build.floordiv(value, 2), self.m, self.n]
        return self.pick.choice(slips) if self.pick.random() < 0.12 else add(value, 0)

    def at(self, position):
        position, n = self.about(position), self.about(self.n)
        if self.pick.random() < 0.5:
            return s.Store(self.flat, (position,), build.const(0, INT32))
        return s.Store(self.matrix, (build.floordiv(position, n), build.floormod(position, n)), build.const(0, INT32))

    def at_cell(self, row, column):
        if self.pick.random() < 0.5:
            return s.Store(self.matrix, (self.about(row), self.about(column)), build.const(0, INT32))
        store = self.at(add(mul(row, self.about(self.n)), column))
        return s.If(less(column, self.about(self.n)), s.Block([store])) if self.pick.random() < 0.8 else store

    def loop(self, extent, body):
        return s.For(var := Var("i"), self.about(extent), s.Block(body(var)))

    def over_grid(self, count, body):
        def step(k):
            return body(add(mul(k, self.about(self.grid)), self.block))

        return self.loop(build.ceildiv(count, self.grid), step)

    def strided(self):
        def pair(number):
            return [self.at(add(mul(number, self.about(2)), self.thread)) for _ in range(2)]

        return [self.over_grid(build.ceildiv(self.flat.shape[0], 2), pair)]

    def counted(self):
        """An 8-bit counter wraps soon."""
        dtype = self.pick.choice([INT8, INT8, INT32, INDEX])
        counter, stop = Load(Buffer("i", (), dtype, "var"), ()), self.pick.choice([self.flat.shape[0], 126, 100])
        self.flat = replace(self.flat, shape=(build.index(128),), base=None)
        self.matrix, position = self.flat, build.cast(counter, INDEX)
        start, step = (
            build.cast(self.about(x), dtype) for x in (add(mul(self.block, 2), self.thread), mul(self.grid, 2))
        )
        work = [s.Store(self.flat, (self.about(position),), build.const(0, INT32))]
        work.insert(self.pick.randrange(2), s.Store(counter.buffer, (), build.apply(Op.ADD, counter, step)))
        return [
            s.Alloc(counter.buffer),
            s.Store(counter.buffer, (), start),
            s.While(less(position, stop), s.Block(work)),
        ]

    def rows(self):
        def passes(row):
            def chunk(c):
                return [self.at_cell(row, add(mul(c, 2), self.thread))]

            whole = self.loop(self.n, lambda j: [self.at_cell(row, j)])
            return self.pick.choices([whole, self.loop(build.ceildiv(self.n, 2), chunk)], k=2)

        return [self.over_grid(self.m, passes)] if self.pick.random() < 0.5 else passes(self.block)

    def chunks(self):
        each = build.ceildiv(self.n, 2)
        return [self.loop(each, lambda j: [self.at(add(mul(self.block, self.about(each)), j)) for _ in range(2)])]

    def tiles(self):
        across = build.ceildiv(self.n, 2)

        def tile(number):
            row, column = build.floordiv(number, self.about(across)), build.floormod(number, self.about(across))
            row = build.floormod(row, self.about(self.m)) if self.pick.random() < 0.5 else row
            work = [self.at_cell(row, add(mul(column, self.about(2)), self.thread)) for _ in range(2)]
            return [s.If(less(number, self.about(mul(self.m, across))), s.Block(work))]

        return [self.over_grid(mul(self.m, across), tile)]


@cache
def _function(exprs):
    variables = sorted({var for expr in exprs for var in expr.variables}, key=lambda var: (var.serial, var.name))
    loads = dict.fromkeys(load for expr in exprs for load in expr.loads)
    names = {load: Var("held", load.dtype) for load in loads}
    results = [build.substitute(expr, names) for expr in exprs]
    return [*variables, *(load.buffer for load in loads)], python_function([*variables, *names.values()], results)


def evaluate(values, *exprs):
    names, function = _function(exprs)
    return function(*map(values.get, names))


def touched(block, values):
    """The flat positions of the elements that one thread reaches. A loop that does not end is cut short."""
    for stmt in block:
        match stmt:
            case s.For():
                for count in range(*evaluate(values, stmt.extent)):
                    yield from touched(stmt.body, values | {stmt.var: count})
            case s.While():
                for _ in itertools.takewhile(lambda _, loop=stmt: evaluate(values, loop.condition)[0], range(200)):
                    yield from touched(stmt.body, values)
            case s.If() if evaluate(values, stmt.condition)[0]:
                yield from touched(stmt.then, values)
            case s.Store(buffer=Buffer(space="var")):
                (values[stmt.buffer],) = evaluate(values, stmt.value)
            case s.Store():
                indices, shape = evaluate(values, *stmt.indices), evaluate(values, *stmt.buffer.shape)
                if all(0 <= index < size for index, size in zip(indices, shape, strict=True)):
                    yield np.ravel_multi_index(indices, shape)


def blocks_meet(sweep):
    for sizes in itertools.product((1, 3, 4), (1, 2, 5), (2, 3)):
        values, owners = dict(zip(SIZES, sizes, strict=True)), {}
        for block, thread in itertools.product(range(*evaluate(values, sweep.grid)), range(2)):
            elements = touched(sweep.launch.body, values | {sweep.block: block, sweep.thread: thread})
            if any(owners.setdefault(element, block) != block for element in elements):
                return True
    return False


@pytest.mark.parametrize("count", [10, slow(100)])
def test_blocks_that_are_proved_apart_never_share_an_element(count):
    proved = [sweep for sweep in map(Sweep, range(count)) if blocks_are_apart(sweep.launch, sweep.matrix, Facts())]
    assert not [sweep for sweep in proved if blocks_meet(sweep)]
    assert len(proved) > count // 4


def test_brute_force_finds_blocks_that_meet():
    assert any(map(blocks_meet, map(Sweep, range(20))))


@pytest.mark.parametrize("count", ROUNDS)
def test_the_interval_of_a_strided_counter_holds_its_values(count):
    step, stop, k, tight = Var("step", limits=(-40, 40)), Var("stop", limits=(-9, 60)), Var("k"), 0
    for pick in map(random.Random, range(count)):
        quotient = build.floordiv(mul(stop, sign := pick.choice([1, -1])), mul(step, pick.choice([1, 1, 3, -2])))
        extent = add(mul(quotient, pick.choice([sign, sign, 2])), pick.randint(-1, 3))
        lowest, highest = Facts().counting([(k, extent)]).interval(mul(step, k))
        tight += highest < 1000
        for a, b in itertools.product(range(-40, 41, 3), (-9, 0, 1, 59, 60)):
            last = evaluate({step: a, stop: b}, extent)[0] - 1
            assert last < 0 or lowest <= min(0, a * last) <= max(0, a * last) <= highest
    assert tight > count // 3
