"""Random thread-level programs, compiled against the interpreter, which runs the threads in step without cuts."""

import itertools
import random
import runpy

import numpy as np
import pytest
from helpers import assert_same

import tilewright as tw
import tilewright.language as T

TEMPLATE = """
import tilewright.language as T

@T.prim_func
def kernel(X: T.Tensor(({threads},), "int32"), Out: T.Tensor((2, 7, {threads}), "int32")):
    with T.Kernel(2, threads={threads}) as b:
        tx, mine = T.get_thread_binding(), T.alloc_local(3, "int32")
        cells, other, sums = (T.alloc_shared({threads}, "int32") for _ in range(3))
        u, v, w = T.alloc_var("int32", b + 1), T.alloc_var("int32", X[tx]), T.alloc_var("int32", 2)
        for tile in (cells, other, sums, mine):
            T.fill(tile, 1)
{body}
        for row, value in enumerate([u, v, w, mine[0] + mine[1] * mine[2], cells[tx], other[tx], sums[tx]]):
            Out[b, row, tx] = value
"""


class Generator:
    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), itertools.count()
        self.threads = self.random.choice([5, 32, 48, 64])

    def value(self, names, depth=2):
        if depth == 0 or self.random.random() < 0.3:
            return self.random.choice([*names, "u", "v", "w", "tx", "b", "(b + 3)"])
        a, b = self.value(names, depth - 1), self.value(names, depth - 1)
        reads = [f"cells[{a} % {self.threads}]", f"sums[{a} % {self.threads}]", f"mine[{a} % 3]", "other[tx]"]
        return self.random.choice([f"({a} + {b})", f"({a} * 3 - {b})", f"({a} ^ {b})", self.random.choice(reads)])

    def block(self, names, depth, in_loop):
        names = list(names)
        return [line for _ in range(self.random.randint(1, 4)) for line in self.statement(names, depth, in_loop)]

    def statement(self, names, depth, in_loop):
        value, name, pick = self.value(names), f"n{next(self.numbers)}", self.random.choice

        def nested(header, extra=(), loop=in_loop):
            return [header, *(f"    {line}" for line in self.block([*names, *extra], depth - 1, loop))]

        if depth and self.random.random() < 0.4:
            return pick(
                [
                    nested(f"if {value} % 3 == 0:") + (nested("else:") if self.random.random() < 0.5 else []),
                    nested(f"for {name} in range({pick(['3', f'{value} % 4'])}):", [name], True),
                    [*nested(f"for {name} in range(2):", [name], True), f"    {pick('uvw')} += 1"],
                ]
            )
        options = [
            [f"{pick('uvw')} = {value}"],
            [f"{pick('uvw')} += {value}"],
            [f"mine[{self.value(names)} % 3] = {value}"],
            [f"{name} = {value}", f"cells[tx] = {name}"],
            [f"{name} = {value}", f"other[{self.threads - 1} - tx] = {name}"],
            [f"{name} = {value}", f"T.atomic_add(sums[{name} % {self.threads}], {name})"],
            [f"v = T.shfl_xor({value}, 1)"],
            [f"w = T.warp_reduce_sum({value})"],
            ["T.copy(cells, other)"],
            [f"for {name} in T.Parallel({self.threads}):", f"    sums[{name}] += cells[{name}]"],
            [f"if {value} % 11 == 0:", "    T.thread_return()"],
            *[[f"if {value} % 4 == 0:", f"    {pick(['break', 'continue'])}"]] * (2 * in_loop),
        ]
        lines = pick(options)
        if lines[0].startswith(f"{name} ="):
            names.append(name)
        return lines


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target_name", "seed"),
    [
        *(("cpu", seed) for seed in range(20)),
        *(pytest.param("sim:sm_80", seed, marks=[pytest.mark.slow] * (seed >= 4)) for seed in range(60)),
        *(pytest.param("sim:gfx942", seed, marks=[pytest.mark.slow] * (seed >= 2)) for seed in range(20)),
    ],
)
def test_random_programs(target_name, seed, tmp_path):
    generator, script = Generator(seed), tmp_path / "program.py"
    body = [line for _ in range(2) for line in generator.block([], 3, False)]
    script.write_text(TEMPLATE.format(threads=generator.threads, body="\n".join(f"        {line}" for line in body)))
    func, x = runpy.run_path(str(script))["kernel"], np.arange(generator.threads, dtype=np.int32) * 7 % 13
    native, oracle = np.zeros((2, 2, 7, generator.threads), np.int32)
    tw.compile(func, target="interpret")(x, oracle)
    tw.compile(func, target=target_name)(x, native)
    assert_same(native, oracle)


def test_a_local_array_that_differs_only_in_dead_code(run):
    @T.prim_func
    def kernel(Out: T.Tensor(40, "int32")):
        with T.Kernel(1, threads=40):
            thread, own = T.get_thread_binding(), T.alloc_local(4, "int32")
            T.fill(own, 2)
            for step in range(3):
                if step > 5:
                    own[0] = thread
            Out[thread] = own[0] + thread

    assert run(kernel).tolist() == list(range(2, 42))
