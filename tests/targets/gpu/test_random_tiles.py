"""Random tile programs, simulated against interpreted. All values are small whole numbers, so both are exact."""

import random
import runpy

import pytest
from helpers import assert_same, whole

import tilewright as tw

TEMPLATE = """
import tilewright.language as T

M, N, K, DEPTH, kind, total = {m}, {n}, {k}, {depth}, "{kind}", "{total}"

@T.prim_func
def kernel(
    A: T.Tensor({a_tensor}, kind), B: T.Tensor({b_tensor}, kind), X: T.Tensor(({rows}, N), total),
    Out: T.Tensor((3, {rows}, N), total), Rows: T.Tensor((2, M), total), Columns: T.Tensor((2, N), total),
):
    with T.Kernel(2, threads={threads}) as b:
        a, w = T.alloc_{a_space}({a_tile}, kind), T.alloc_{b_space}({b_tile}, kind)
        acc, other = T.alloc_fragment((M, N), total), T.alloc_fragment((M, N), total)
        cells = T.alloc_shared((M, N), total)
        narrow, square = T.alloc_{narrow_space}((M, N), kind), T.alloc_shared((N, N), kind)
        row, column, one = T.alloc_{row_space}(M, total), T.alloc_fragment(N, total), T.alloc_fragment(1, total)
        T.copy(X[b * M, 0], other)
        T.copy(X[(1 - b) * M, 0], cells)
        T.copy(B[0, 0], square)
        for tile in (acc, row, column, one):
            T.fill(tile, 1)
{body}
        for number, tile in enumerate((acc, other, cells)):
            T.copy(tile, Out[number, b * M, 0])
        T.copy(row, Rows[b, :])
        T.copy(column, Columns[b, :])
"""

EACH = "for i, j in T.Parallel(M, N):"
MATRICES = ("acc", "other", "cells")


class Generator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        pick, is_round = self.random.choice, seed % 2
        m, n, k = (
            pick(sizes[is_round]) for sizes in (([5, 16, 24, 50], [64, 64, 128]), *[([3, 8, 24, 40], [16, 32, 64])] * 2)
        )
        kind, total = pick(
            [
                *[("float16", "float32")] * 3,
                ("bfloat16", "float32"),
                ("float32",) * 2,
                ("int8", "int32"),
                ("float8_e4m3fn", "float32"),
            ]
        )
        self.flips = pick([False, True]), pick([False, True])
        rows, depth = 2 * m - pick([0, 0, 3]), pick([1, 3, 4]) * k - pick([0, 0, 1, 8]) % k

        def turned(shape, side):
            return shape[:: -1 if self.flips[side] else 1]

        self.shapes = turned((rows, depth), 0), turned((depth, n), 1), (rows, n)
        self.fields = {"m": m, "n": n, "k": k, "rows": rows, "depth": depth, "kind": kind, "total": total}
        self.fields |= {
            "a_tensor": self.shapes[0],
            "b_tensor": self.shapes[1],
            "a_tile": turned((m, k), 0),
            "b_tile": turned((k, n), 1),
        }
        self.fields |= {f"{name}_space": pick(["shared"] * 3 + ["fragment"]) for name in "ab"}
        self.fields |= {f"{name}_space": pick(["shared"] + ["fragment"] * 2) for name in ("narrow", "row")}
        self.fields["threads"] = pick([128, 128, 256] if is_round else [20, 32, 96, 128, 160])

    def product(self):
        pick = self.random.choice
        a_origin, b_origin = (
            ", ".join(o[:: -1 if f else 1])
            for o, f in zip((("b * M", "k * K"), ("k * K", "0")), self.flips, strict=True)
        )
        trips = pick(["T.ceildiv(DEPTH, K)", "T.ceildiv(DEPTH, K) - b", "b * 2"])
        lines = [f"T.copy(A[{a_origin}], a)", f"T.copy(B[{b_origin}], w)"]
        result, clear = pick(["acc", "acc", *MATRICES]), pick([False, False, True, "k == 1"])
        lines.append(f"T.gemm(a, w, {result}, *{self.flips}, clear_accum={clear})")
        lines += self.simple() if self.random.random() < 0.3 else []
        return [f"for k in T.Pipelined({trips}, num_stages={pick([0, 2, 3])}):", *(f"    {line}" for line in lines)]

    def simple(self):
        pick = self.random.choice
        x, y = self.random.sample(MATRICES, 2)
        reduce, clear = pick(["sum", "max", "absmax"]), pick([True, False])
        return pick(
            [
                [f"T.copy({x}, {y})"],
                [f"T.reduce_{reduce}({x}, row, 1, {clear})"],
                [f"T.reduce_{reduce}({x}, column, 0, {clear})"],
                [f"T.reduce_{reduce}({pick(['row', 'column'])}, one, 0)", "one[0] = T.min(one[0], 5)"],
                [EACH, f"    {x}[i, j] = T.clamp({y}[i, j] + row[i] - column[j] * one[0], -9, 9)"],
                [EACH, f"    if {y}[i, j] > j - i:", f"        {x}[i, j] = T.min(row[i], 7)"],
                [EACH, f"    {x}[i, j] = {y}[M - 1 - i, (j + 1) % N]"],
                [EACH, f"    {x}[i, j] += X[b * M + i, j // 2]"],
                [EACH, f"    T.atomic_max(row[i], {x}[i, j])"],
                ["for i in T.Parallel(M):", "    old = cells[i, 0]", "    cells[i, 0] = row[i]", "    row[i] = old"],
                ["for i in T.Parallel(M):", "    for j in range(N):", f"        row[i] += T.min({x}[i, j], 1)"],
                [f"T.cummax({x}, {pick([x, y])}, {pick([0, 1])}, {clear})"],
                [f"{x}[1, 2] = {y}[2, 1] + b"],
                [f"T.copy({x}[0:2, :], {y}[M - 2 : M, :])"],
                [
                    EACH,
                    f"    narrow[i, j] = T.clamp({x}[i, j], -2, 2)",
                    f"T.gemm(narrow, square, {pick([x, y])}, False, {clear})",
                ],
            ]
        )

    def statement(self, depth):
        chance = self.random.random()
        if depth and chance < 0.25:
            header = self.random.choice(
                ["if b == 1:", "if one[0] > 0:", "for _ in range(2):", "if T.get_thread_binding() > 9:"]
            )
            return [header, *(f"    {line}" for _ in range(2) for line in self.statement(depth - 1))]
        return self.product() if chance > 0.8 else self.simple()

    def source(self):
        body = [*self.product(), *(line for _ in range(4) for line in self.statement(1))]
        return TEMPLATE.format(**self.fields, body="\n".join(f"        {line}" for line in body))


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 40))])
def test_random_programs(gpu, seed, tmp_path):
    generator, script = Generator(seed), tmp_path / "program.py"
    script.write_text(generator.source())
    func, fields = runpy.run_path(str(script))["kernel"], generator.fields
    inputs = [
        whole(shape, fields[name], n)
        for n, (shape, name) in enumerate(zip(generator.shapes, ("kind", "kind", "total"), strict=True))
    ]
    expected = tw.compile(func, [3, 4, 5], target="interpret")(*inputs)
    assert max(abs(array).max() for array in expected) < 2**24
    try:
        kernel = tw.compile(func, [3, 4, 5], target=gpu)
    except tw.CompileError as error:
        if "on gfx942 it can have 65,536" in str(error):
            pytest.skip("its tiles do not fit in the LDS")
        raise
    for found, wanted in zip(kernel(*inputs), expected, strict=True):
        assert_same(found, wanted)
