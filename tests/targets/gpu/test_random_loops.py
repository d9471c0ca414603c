"""Random loops whose accesses may or may not be wide, simulated against interpreted."""

import random
import runpy

import numpy as np
import pytest
from helpers import assert_same, whole

import tilewright as tw

TEMPLATE = """
import tilewright.language as T

n = T.dynamic("n")
tensor = T.Tensor((7, {length}), "{dtype}")

@T.prim_func
def kernel(X: tensor, Where: T.Tensor(n, "int32"), shift: T.int32, Out: tensor, Sums: T.Tensor((2, 8, {columns}))):
    with T.Kernel(2, threads={threads}) as b:
        T.annotate_safe_value({{X: {safe}}})
        tile = T.alloc_shared((8, {columns}), "{dtype}")
        for step in T.Pipelined(2, num_stages={stages}):
            for i, j in T.Parallel(8, {columns}):
                tile[i, j] = {gathered}
            {header}
                {position}
                    total = T.alloc_var("float32", tile[i, {columns} - 1 - j] + tile[7 - i, j])
{body}
                    Sums[b, i, j] = total
"""


class Generator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.columns = self.random.choice([16, 24, 32, 40])

    def column(self):
        start = self.random.choice(
            ["0", "8", "-8", "4", "3", "b * 16", "step * 8", "shift", "shift * 8", "Where[i] * 8"]
        )
        steps = ["j", "j", "j", "j // 2", "j % 8", "2 * j", "j % 16 + j // 16 * 24", "15 - j"]
        return f"{start} + {self.random.choice(steps)}"

    def load(self):
        return (
            f"X[{self.random.choice(['i', 'i', 'b', 'i - step', 'Where[i]', 'j // 8', 'Where[j]'])}, {self.column()}]"
        )

    def condition(self):
        bound = self.random.choice(["8", "7", "15", "16", "n", "shift", "i * 8", "Where[i]"])
        tests = [f"j {self.random.choice(['<', '<=', '>', '>=', '=='])} {bound}", "i % 2 == b", f"{self.load()} > 0"]
        return self.random.choice([tests[0], *tests, " and ".join(tests[:2])])

    def statements(self, depth):
        pick, lines = self.random.choice, []
        for _ in range(self.random.randint(1, 2)):
            place = f"Out[b * 4 + i, j + {pick(['0', '8', '-8', '2'])}]"
            headers = [
                f"if {self.condition()}:",
                f"if {self.condition()}:",
                f"for _ in range({pick(['2', 'i % 3', 'j % 2'])}):",
            ]
            if depth and self.random.random() < 0.5:
                lines += [pick(headers), *(f"    {line}" for line in self.statements(depth - 1))]
            elif depth == 2 and not any("Out" in line for line in lines):
                lines += [f"if i < 4 and {self.condition()}:", f"    {place} += {self.load()}"]
            else:
                lines.append(f"total += {pick([self.load(), f'({self.load()} if {self.condition()} else 1)'])}")
        return lines

    def source(self):
        pick, columns = self.random.choice, self.columns
        header, position = pick(
            [
                ("for i in T.Parallel(8):", f"for j in T.Parallel({columns}):"),
                (f"for i, j0 in T.Parallel(8, {columns // 8}):", "for j in T.vectorized(j0 * 8, j0 * 8 + 8):"),
            ]
        )
        self.fields = {"length": pick([40, 48, 37, 44, "n"]), "dtype": pick(["float16", "float32", "int8"])}
        options = {"threads": pick([8, 32, 64]), "safe": pick([0, 0, 2]), "stages": pick([0, 2]), "columns": columns}
        gathered = pick([self.load(), f"{self.load()} if {self.condition()} else 0"])
        body = "\n".join(" " * 20 + line for line in self.statements(2))
        return TEMPLATE.format(**self.fields, **options, header=header, position=position, gathered=gathered, body=body)


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 6)) for seed in range(40)])
def test_random_programs(seed, tmp_path):
    generator, script = Generator(seed), tmp_path / "program.py"
    script.write_text(generator.source())
    func, n = runpy.run_path(str(script))["kernel"], 48 - 3 * (seed % 3 == 0)
    length, dtype = generator.fields["length"], generator.fields["dtype"]
    x, results = whole((7, n if length == "n" else length), dtype), []
    for target in ("interpret", "sim:sm_80"):
        out = np.ones_like(x)
        results.append((tw.compile(func, -1, target=target)(x, whole(n, "int32", 1) + 2, seed % 5 - 1, out), out))
    for expected, found in zip(*results, strict=True):
        assert_same(found, expected)
