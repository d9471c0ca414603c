"""An output starts at zero unless every element is proved to be written, and the proof is never wrong."""

import itertools
import random
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_same, slow, whole

import tilewright as tw
import tilewright.language as T
from tilewright.analysis.coverage import covers, sure_writes
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.dtypes import INT32
from tilewright.ir.expressions import Buffer, Var

m, n = T.dynamic("m"), T.dynamic("n")


@T.macro
def tiles(X, Y, rows, columns):
    with T.Kernel(T.ceildiv(columns, 8), T.ceildiv(rows, 4)) as (bx, by):
        tile = T.alloc_shared((4, 8), "int32")
        T.copy(X[by * 4, bx * 8], tile)
        T.copy(tile, Y[by * 4, bx * 8])


@T.macro
def guarded_threads(X, Y, rows, columns):
    with T.Kernel(rows, threads=4) as row:
        for step in T.serial(T.ceildiv(columns, 8)):
            for v in T.vectorized(2):
                column = step * 8 + T.get_thread_binding() * 2 + v
                if column < columns:
                    Y[row, column] = X[row, column]


@T.macro
def strided_then_updated(X, Y, rows, columns):
    with T.Kernel(rows, threads=4) as row:
        for column in T.serial(T.get_thread_binding(), columns, 4):
            Y[row, column] = X[row, column] - 1
        for column in T.serial(T.get_thread_binding(), columns, 4):
            Y[row, column] += 1


@T.macro
def persistent(X, Y, rows, columns):
    with T.Kernel(3) as worker:
        for i, j in T.Persistent([T.ceildiv(rows, 2), T.ceildiv(columns, 2)], 3, worker, group_size=2):
            T.copy(X[i * 2 : i * 2 + 2, j * 2 : j * 2 + 2], Y[i * 2, j * 2])


@T.macro
def flat(X, Y, rows, columns):
    with T.Kernel(rows * columns, threads=4) as b:
        if T.get_thread_binding() == 0:
            Y[b // columns, b % columns] = X[b // columns, b % columns]


@T.macro
def through_a_view(X, Y, rows, columns):
    with T.Kernel(rows) as row:
        for i in T.Parallel(columns):
            T.reshape(Y, (rows * columns,))[row * columns + i] = X[row, i]


@T.macro
def interleaved(X, Y, rows, columns):
    with T.Kernel(rows) as row:
        for i in T.Parallel(T.ceildiv(columns, 2)):
            Y[row, 2 * i], Y[row, 2 * i + 1] = X[row, 2 * i], X[row, 2 * i + 1]


@T.macro
def either_side(X, Y, rows, columns):
    with T.Kernel(rows) as row:
        for i in T.Parallel(columns):
            if X[row, i] > 0:
                Y[row, i] = X[row, i]
            else:
                Y[row, i] = T.min(X[row, i], 0)


@T.macro
def backwards_with_a_break(X, Y, rows, columns):
    with T.Kernel(2) as b:
        for wave in T.serial(rows):
            if wave * 2 + b >= rows:
                break
            for i in T.serial(columns):
                Y[wave * 2 + b, columns - 1 - i] = X[wave * 2 + b, columns - 1 - i]


@T.macro
def two_launches(X, Y, rows, columns):
    with T.Kernel(rows) as row:
        Y[row, 0] = X[row, 0]
    with T.Kernel(rows, columns - 1) as (row, i):
        Y[row, i + 1] = X[row, i + 1]


@T.macro
def cleared_then_added(X, Y, rows, columns):
    with T.Kernel(1):
        T.clear(Y)
    with T.Kernel(rows, columns, threads=1) as (row, i):
        T.atomic_add(Y[row, i], X[row, i])


@T.macro
def added(X, Y, rows, columns):
    with T.Kernel(rows, columns, threads=1) as (row, i):
        T.atomic_add(Y[row, i], X[row, i])


@T.macro
def updated(X, Y, rows, columns):
    with T.Kernel(rows) as row:
        for i in T.Parallel(columns):
            Y[row, i] += X[row, i]


@T.macro
def positive(X, Y, rows, columns):
    with T.Kernel(rows) as row:
        for i in T.Parallel(columns):
            if X[row, i] > 0:
                Y[row, i] = X[row, i]


@T.macro
def whole_tiles_only(X, Y, rows, columns):
    with T.Kernel(rows, columns // 4) as (row, b):
        for i in T.Parallel(4):
            Y[row, b * 4 + i] = X[row, b * 4 + i]


@T.macro
def until_a_zero(X, Y, rows, columns):
    with T.Kernel(rows) as row:
        for i in T.serial(columns):
            Y[row, i] = X[row, i]
            if X[row, i] == 0:
                break


@T.macro
def after_a_return(X, Y, rows, columns):
    with T.Kernel(rows, columns, threads=1) as (row, i):
        if row == i:
            T.thread_return()
        Y[row, i] = X[row, i]


@T.macro
def nothing(X, Y, rows, columns):
    with T.Kernel(1):
        pass


def copying(body, rows=m, columns=n):
    @T.prim_func
    def kernel(X: T.Tensor((rows, columns), "int32"), Y: T.Tensor((rows, columns), "int32")):
        body(X, Y, rows, columns)

    return kernel


WHOLE = [tiles, guarded_threads, flat, through_a_view, interleaved, either_side, backwards_with_a_break, two_launches]
PARTIAL = {
    added: lambda x: x,
    updated: lambda x: x,
    positive: lambda x: np.maximum(x, 0),
    whole_tiles_only: lambda x: x * (np.arange(10) < 8),
    until_a_zero: lambda x: x * np.cumprod(x != 0, axis=1),
    after_a_return: lambda x: x * (1 - np.eye(*x.shape, dtype=int)),
    nothing: np.zeros_like,
}


@pytest.mark.parametrize("sizes", [(m, n), (7, 10)], ids=["dynamic", "static"])
@pytest.mark.parametrize("body", [*WHOLE, cleared_then_added, strided_then_updated], ids=lambda body: body.__name__)
def test_an_output_that_is_wholly_written_costs_no_pass(body, sizes):
    kernel, x = tw.compile(copying(body, *sizes), -1, target="interpret"), whole((7, 10), "int32")
    assert "zeroed" not in str(kernel.explain())
    assert_same(kernel(x), x)


@pytest.mark.parametrize("body", [added, positive, *(slow(body) for body in PARTIAL)], ids=lambda body: body.__name__)
def test_what_is_not_written_is_zero(target, body, monkeypatch):
    monkeypatch.setattr(np, "empty", lambda shape, dtype=float: np.full(shape, 77, dtype))
    kernel, x = tw.compile(copying(body), -1, target=target), whole((7, 10), "int32")
    assert "zeroed: each call makes a pass to zero `Y`" in str(kernel.explain())
    if target == "interpret" and body in (added, updated):
        with pytest.raises(tw.KernelError, match="uninitialised"):
            kernel(x)
    else:
        assert_same(kernel(x), PARTIAL[body](x).astype("int32"))


@pytest.mark.parametrize("body", PARTIAL, ids=lambda body: body.__name__)
def test_a_tensor_is_zeroed_too(body, monkeypatch):
    monkeypatch.setattr(torch, "empty", lambda shape, **options: torch.full(shape, 77, **options))
    x = whole((7, 10), "int32")
    assert tw.compile(copying(body, 7, 10), -1)(torch.from_numpy(x)).tolist() == PARTIAL[body](x).tolist()


def test_scratch_is_zeroed_only_if_it_may_be_read_unwritten(monkeypatch):
    def through_scratch(first):
        @T.prim_func
        def kernel(X: T.Tensor((7, 10), "int32"), Y: T.Tensor((7, 10), "int32")):
            between = T.alloc_global((7, 10), "int32")
            first(X, between, 7, 10)
            tiles(between, Y, 7, 10)

        return tw.compile(kernel, -1)

    monkeypatch.setattr(np, "empty", lambda shape, dtype=float: np.full(shape, 77, dtype))
    assert "zeroed" not in str(through_scratch(tiles).explain())
    assert_same(through_scratch(added)(x := whole((7, 10), "int32")), x)


def test_the_quickstart_and_a_persistent_loop_need_no_pass():
    assert not tw.compile(copying(persistent, 7, 10), -1)._signature.zeroed
    factory = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "quickstart.py"))["matmul_relu"]
    assert not factory(1000, 300, 70)._signature.zeroed


def random_nest(rng, buffer):
    """Loops around guarded stores, and the elements that they write, found by running them."""
    counters = {Var(name): rng.choice([1, 2, 3, 4, 6, 8, 12]) for name in "ijk"[: rng.randint(1, 3)]}

    def term():
        var, (divisor, radix) = rng.choice([*counters]), rng.choices([2, 3, 4], k=2)
        if rng.random() < 0.15:
            var = build.add(build.mul(var, divisor), rng.choice([*counters]))
        quotient = build.floordiv(var, divisor)
        return rng.choice([var] * 4 + [quotient, build.floormod(var, divisor), build.floormod(quotient, radix)])

    def index():
        terms = (build.mul(term(), rng.choice([1, 1, 1, 1, 2, 2, 3, 4, -1])) for _ in range(rng.randint(1, 2)))
        return build.add(next(terms), build.add(next(terms, 0), rng.choice([0, 0, 0, 0, 1, -1, 2, 3])))

    def test():
        return rng.choice([build.less, build.at_most, build.equal])(*rng.sample([index(), rng.randint(0, 5)], 2))

    def statement(depth):
        if depth > 1 or rng.random() < 0.6:
            return s.Store(buffer, tuple(index() for _ in buffer.shape), build.const(1, INT32))
        then = [rng.choice([s.Break(), s.Continue(), statement(depth + 1), statement(depth + 1)])]
        return s.If(test(), s.Block(then), s.Block([statement(depth + 1)] * (rng.random() < 0.5)))

    def execute(block, values):
        for stmt in block:
            if isinstance(stmt, s.Store):
                written.add(tuple(build.substitute(part, values).value for part in stmt.indices))
            elif not isinstance(stmt, s.If):
                return stmt
            elif jump := execute(
                stmt.then if build.substitute(stmt.condition, values).value else stmt.otherwise, values
            ):
                return jump
        return None

    body, written = s.Block(statement(0) for _ in range(rng.randint(1, 3))), set()
    *outer, last = counters.values()
    for point in itertools.product(*map(range, outer)):
        for step in range(last):
            if isinstance(execute(body, dict(zip(counters, map(build.index, (*point, step)), strict=True))), s.Break):
                break
    for var, extent in reversed(counters.items()):
        body = s.Block([s.For(var, build.index(extent), body)])
    return body, set(counters), written


@pytest.mark.parametrize("seeds", [range(100), slow(range(100, 2000))], ids=["few", "many"])
def test_coverage_is_never_claimed_wrongly(seeds):
    claimed = 0
    for seed in seeds:
        rng = random.Random(seed)
        shape = [rng.choice([1, 2, 3, 4, 6, 8]) for _ in range(rng.randint(1, 2))]
        buffer = Buffer("Y", tuple(map(build.index, shape)), INT32, "global")
        nest, counters, written = random_nest(rng, buffer)
        if covers(list(sure_writes(nest)), buffer, counters):
            claimed += 1
            assert written >= set(itertools.product(*map(range, shape))), f"seed {seed}"
    assert claimed > len(seeds) // 10
