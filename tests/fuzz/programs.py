"""Random valid tile programs, as scripts.

Every value is a small whole number: an operand stays within ±4, and a sum far below 2²⁴. So any order of arithmetic
gives the same bits, and a result is either equal to the interpreter's or wrong.
"""

import random
from dataclasses import dataclass

SIZES = [1, 3, 7, 8, 16, 17, 24, 32, 33, 48, 64, 70, 96]
TILES = [1, 2, 5, 8, 12, 16, 16, 24, 32, 32, 64]
TENSORS = {"A": "M, K", "B": "K, N", "Bt": "N, K", "W": "N, N", "Bias": "N,", "D": "M, N", "C": "M, N"}
OPERAND_TILES = {"a": "bm, bk", "b": "bk, bn", "bt": "bn, bk", "p": "bm, bn", "w": "bn, bn"}
SUM_TILES = {"acc": "bm, bn", "tmp": "bm, bn", "flip": "bn, bm", "row": "bm,", "column": "bn,"}


@dataclass(frozen=True)
class Step:
    """Some lines, and the steps inside the last of them."""

    text: str
    body: tuple = ()

    def lines(self):
        yield from self.text.splitlines()
        yield from ("    " + line for step in self.body for line in step.lines())


@dataclass(frozen=True)
class Program:
    """`settings` are the script's constants, and `layouts` says how each tensor lies in memory."""

    settings: dict
    layouts: dict
    spaces: dict
    steps: tuple

    def script(self):
        body = "\n".join(line for step in self.steps for line in step.lines())
        tiles = [
            f"{name} = T.alloc_{self.spaces[name]}(({shape}), {kind}); T.fill({name}, 1)"
            for kind, shapes in (("dtype", OPERAND_TILES), ("wide", SUM_TILES))
            for name, shape in shapes.items()
            if name == "acc" or name in body.translate(_WORDS).split()
        ]
        return _SCRIPT.format(
            settings="\n".join(f"{name} = {value!r}" for name, value in self.settings.items()),
            tensors=", ".join(f"{name}: declared({name!r}, {shape})" for name, shape in TENSORS.items()),
            arrays=", ".join(f"array({name!r}, {shape.lower()})" for name, shape in TENSORS.items()),
            layouts=self.layouts,
            body="\n".join(" " * 8 + line for line in [*tiles, *body.splitlines()]),
        )


_WORDS = str.maketrans(dict.fromkeys("()[],:.=", " "))
_SCRIPT = """\
import ml_dtypes
import numpy as np
import tilewright as tw
import tilewright.language as T

{settings}
layouts = {layouts}
wide = "int32" if dtype == "int8" else "float32"
M, N, K = (T.dynamic(name) if name in dynamic else size for name, size in zip("mnk", (m, n, k)))


def declared(name, *shape):
    kind, layout = wide if name in "CD" else dtype, layouts.get(name)
    strides = {{"columns": (1, shape[0]), "padded": (shape[-1] + 3, 1)}}.get(layout) if len(shape) == 2 else None
    return T.Tensor(shape, kind, strides=strides)


def array(name, *shape):
    layout, random = layouts.get(name) if len(shape) == 2 else None, np.random.default_rng(list(name.encode()))
    stored = {{"columns": shape[::-1], "padded": (shape[0], shape[-1] + 3)}}.get(layout, shape)
    flat = random.integers(-4, 5, np.prod(stored) + 1).astype(wide if name in "CD" else dtype)
    values = (flat[1:] if layout == "offset" else flat[:-1]).reshape(stored)
    return values.T if layout == "columns" else values[..., : shape[-1]]


@T.prim_func
def kernel({tensors}, Table: T.Tensor((16,), "int32"), Sums: T.Tensor((N,), wide)):
    with T.Kernel(T.ceildiv(N, bn), T.ceildiv(M, bm), threads=threads) as (bx, by):
        y, x = by * bm, bx * bn
{body}
        T.copy(acc, C[y, x])


def run(target):
    arrays = [{arrays}, np.array(table, "int32"), np.zeros(n, wide)]
    tw.compile(kernel, target=target, schedule=tw.Schedule(**schedule))(*arrays)
    return arrays
"""


def generate(seed):
    pick = random.Random(seed)
    options = {
        "num_stages": pick.randrange(5),
        "coalesce": False,
        "load_cache": pick.choice(["ca", "cg", "cs"]),
        "store_cache": pick.choice(["ca", "cg", "cs"]),
        "instruction_order": pick.choice(["grouped", "interleaved", "llvm"]),
    }
    is_round = pick.random() < 0.4  # The fastest paths need aligned sizes, which chance would rarely give together.
    settings = {name: pick.choice([32, 64, 96, 128] if is_round else SIZES) for name in "mnk"}
    settings |= {name: pick.choice([16, 32, 64] if is_round else TILES) for name in ("bm", "bn", "bk")}
    for size in "mnk":
        settings[size] = min(settings[size], 4 * settings["b" + size] + 1)
    settings |= {
        "threads": pick.choice([32, 64, 96, 128, 128, 256]),
        "dtype": pick.choice(["float16", "float16", "bfloat16", "float32", "int8"]),
        "dynamic": "".join(name for name in "mnk" if pick.random() < 0.3),
        "table": [pick.choice([-1, 0, 0, 1, 1, 2, 3, 1000]) for _ in range(16)],
        "schedule": {name: value for name, value in options.items() if pick.random() < 0.2},
    }
    layouts = {name: pick.choice(["columns", "padded", "offset"]) for name in TENSORS if pick.random() < 0.15}
    spaces = {name: pick.choice(["shared"] * 4 + ["fragment"]) for name in OPERAND_TILES}
    spaces |= {name: pick.choice(["fragment"] * 4 + ["shared"]) for name in SUM_TILES}
    return Program(settings, layouts, spaces, _Writer(pick).block([], pick.randint(1, 4)))


class _Writer:
    def __init__(self, pick):
        self.pick, self.one_of = pick, lambda *choices: pick.choice(choices)

    def block(self, counters, length):
        return tuple(step for _ in range(length) for step in self.steps(counters))

    def steps(self, counters):
        chance, depth = self.pick.random(), len(counters)
        if depth < 3 and chance < (0.5, 0.25, 0.1)[depth]:
            return [self.loop(counters)]
        if chance < 0.6 - 0.1 * depth:
            jump = [Step(self.one_of("break", "continue"))] * (bool(counters) and self.pick.random() < 0.3)
            return [Step(f"if {self.condition(counters)}:", (*self.work(counters), *jump))]
        return self.work(counters)

    def loop(self, counters):
        name = f"s{len(counters)}"
        extent = self.one_of(*["T.ceildiv(K, bk)"] * 4, "2", "3", "0", "bx + 1", "T.min(Table[by], 3)", *counters)
        kind = self.one_of(f"T.serial({extent})", *(f"T.Pipelined({extent}, num_stages={n})" for n in (1, 2, 2, 3, 4)))
        return Step(f"for {name} in {kind}:", self.block([*counters, name], self.one_of(1, 1, 1, 2, 3)))

    def index(self, counters):
        last = counters[-1] if counters else "0"
        mixed = " + ".join(f"{name} * {self.one_of(1, 2, 3)}" for name in counters) or "1"
        return self.one_of(*[last] * 6, f"({mixed})", f"Table[{last} + bx]", f"({last} + by) % 3", f"(2 - {last})")

    def condition(self, counters):
        return f"{self.index(counters or ['bx'])} {self.one_of('> 0', '!= 1', '< 2', '% 2 == 0')}"

    def load(self, tile, tensor, row, column):
        shift = self.one_of(*[""] * 8, " - 1", " + 3")
        if self.pick.random() < 0.75:
            hint = self.one_of(*[""] * 5, ', cache="cs"', ', cache="cg"')
            return Step(f"T.copy({tensor}[{row}, {column}{shift}], {tile}{hint})")
        rows = self.one_of(f"{row} + i", f"{row} + i", f"({row} + i) // 2", f"Table[i % 16] + {row}")
        return Step(
            f"for i, j in T.Parallel({OPERAND_TILES[tile]}):\n    {tile}[i, j] = {tensor}[{rows}, {column} + j{shift}]"
        )

    def product(self, counters):
        depth, flipped = f"{self.index(counters)} * bk", self.pick.random() < 0.3
        loads = [
            self.load("a", "A", "y", depth),
            self.load("bt", "Bt", "x", depth) if flipped else self.load("b", "B", depth, "x"),
        ]
        clear = self.one_of(*[""] * 6, ", clear_accum=True", f", clear_accum={(counters or ['bx'])[-1]} == 0")
        gemm = Step(
            f"T.gemm(a, {'bt' if flipped else 'b'}, {self.one_of('acc', 'acc', 'tmp')}, transpose_B={flipped}{clear})"
        )
        return [*(load for load in loads if self.pick.random() < 0.95), gemm]

    def value(self, counters):
        leaves = (
            "tmp[i, j]",
            "row[i]",
            "column[j]",
            "Bias[x + j]",
            "D[y + i, x + j]",
            "p[i, j]",
            "flip[j, i]",
            "acc[i, j]",
        )
        first, second = (f"T.cast(T.clamp({self.one_of(*leaves)}, -9, 9), wide)" for _ in range(2))
        return self.one_of(
            f"{first} + {second}",
            f"{first} * {second}",
            f"T.max({first}, {second})",
            f"T.if_then_else({self.one_of('i <= j', 'x + j < N - 2', '(i + j) % 3 == 0')}, {first}, {second})",
            f"{first} - {(counters or ['by'])[-1]}",
        )

    def work(self, counters):
        each, target = "for i, j in T.Parallel(bm, bn):\n    ", self.one_of("acc", "tmp")
        source, operator = self.one_of("acc", "tmp"), self.one_of("sum", "max", "min", "abssum", "absmax")
        bounded = f"{each}tmp[i, j] = T.clamp({source}[i, j], -9, 9)"
        vector, axis = self.one_of(("row", 1), ("row", 1), ("column", 0))
        texts = self.one_of(
            *[None] * 9,
            [f"{each}{target}[i, j] {self.one_of('=', '+=')} {self.value(counters)}"],
            [
                f"{each}if {self.one_of('i < j', 'tmp[i, j] > 0', 'y + i < M')}:\n"
                f"        acc[i, j] += {self.value(counters)}"
            ],
            [f"{each}acc[i, j] += T.clamp(tmp[i, j], -99, 99)"],
            [
                bounded,
                f"T.reduce(tmp, {vector}, {operator!r}, dim={axis}, clear={self.one_of(True, False)})",
                f"{each}acc[i, j] += T.clamp({vector}[{'ji'[axis]}], -999, 999)",
            ],
            [
                bounded,
                f"T.{self.one_of('cumsum', 'cummax')}(tmp, dim={axis}, reverse={self.one_of(True, False)})",
                "T.copy(tmp, acc)",
            ],
            [
                f"{each}p[i, j] = T.clamp({source}[i, j], -4, 4)",
                f"T.copy(W[{self.index(counters)}, x], w)",
                f"T.gemm(p, w, {target})",
            ],
            [
                f"T.transpose({source}, flip)",
                self.one_of(f"T.transpose(flip, {target})", f"{each}acc[i, j] = flip[j, i]"),
            ],
            [f"T.copy({source}, D[y, x])"],
            [f"T.copy(D[y, x], {target})"],
            [f"{each}D[y + i, x + j] += T.clamp({source}[i, j], -9, 9)"],
            [f"{each}T.atomic_add(Sums[x + j], T.clamp({source}[i, j], -9, 9))"],
            [f"T.fill({target}[0 : (bm + 1) // 2, bn // 2 : bn], {self.pick.randint(-3, 3)})"],
            ["for i, j in T.Parallel(bm, bk):\n    a[i, j] = -a[i, j]"],
            [
                f"{each}total = T.alloc_var(wide)\n    for t in T.serial({self.one_of('3', 'i % 3')}):\n"
                "        total += Bias[x + j - t]\n    acc[i, j] += total"
            ],
        )
        return list(map(Step, texts)) if texts else self.product(counters)
