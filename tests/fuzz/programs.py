"""Random valid tile programs, as scripts.

Every value that is summed is a small whole number: an operand stays within ±9, and a sum far below 2²⁴. So any order of
arithmetic gives the same bits, and a result is either equal to the interpreter's or wrong.
"""

import random
import re
from dataclasses import dataclass

from fuzz.steps import (
    control,
    elements,
    gemms,
    idioms,
    loops,
    pipelines,
    roles,
    scalars,
    strides,
    threads,
    tiles,
    waits,
)
from fuzz.steps.scope import EACH, Scope, nest, steps

_SIZES = [1, 3, 7, 8, 16, 17, 24, 32, 33, 48, 64, 70, 96]
_TILE_SIZES = [1, 2, 5, 8, 12, 16, 16, 24, 32, 32, 40]
_TENSORS = {
    "A": ("mk", "dtype"),
    "At": ("km", "dtype"),
    "B": ("kn", "dtype"),
    "Bt": ("nk", "dtype"),
    "W": ("nn", "dtype"),
    "Bias": ("n", "dtype"),
    "Image": ((2, 5, 6, "k"), "dtype"),
    "Narrow": ("mn", "dtype"),
    "U": ("mn", "u"),
    "V": ("mn", "v"),
    "R": ("mn", "r"),
    "Table": ((16,), "'int32'"),
    "Sums": ("n", "wide"),
    "D": ("mn", "wide"),
    "C": ("mn", "wide"),
    "Depth": ("k", "wide"),  # Every program has these two, which give the sizes.
}
_OPERAND_TILES = {
    "a": "bm, bk",
    "at": "bk, bm",
    "b": "bk, bn",
    "bt": "bn, bk",
    "p": "bm, bn",
    "w": "bn, bn",
    "ring": "2, bm, bk",
}
_SUM_TILES = {"acc": "bm, bn", "tmp": "bm, bn", "flip": "bn, bm", "row": "bm,", "column": "bn,", "one": "1,"}
_ODD_TILES = {"odd": "bm, bn", "odd_flip": "bn, bm", "odd_row": "bm,"}
_VARIABLES = {
    "tx": "tx = T.get_thread_binding() - first",
    "count": "count = T.alloc_var('int32', 1)",
    "mine": "mine = T.alloc_var(wide, T.get_thread_binding() % 7 - 3)",
    "own": "own = T.alloc_local(4, wide); T.fill(own, 2)",
    "cells": "cells = T.alloc_shared(threads, wide); T.fill(cells, 1)",
}
_RESULTS = {
    "tmp": nest(EACH, "acc[i, j] += T.clamp(tmp[i, j], -9999, 9999)"),
    "row": nest(EACH, "acc[i, j] += T.clamp(row[i], -999, 999)"),
    "column": nest(EACH, "acc[i, j] -= T.clamp(column[j], -999, 999)"),
    "mine": nest(roles.WORKER, "T.atomic_add(Sums[x + tx % bn], T.clamp(mine, -99, 99))"),
    "acc": "T.copy(acc, C[y, x])",
}
_GRIDS = {
    "plain": "with T.Kernel(across, down, threads=size) as (bx, by):",
    "swizzled": "with T.Kernel(down, across, threads=size) as (by, bx):\n    T.use_swizzle(2)",
    "flat": "with T.Kernel(across * down, threads=size) as block:\n    by, bx = block // across, block % across",
    "persistent": "with T.Kernel(2, threads=size) as me:\n    for by, bx in T.Persistent([down, across], 2, me):",
}
_STRIDED = """\
with T.Kernel(T.min(across * down, 3), threads=size) as me:
    for block in T.serial(me, across * down, T.min(across * down, 3)):
        by, bx = block // across, block % across"""
_READ_FLAT = nest(EACH, nest("if x + j < N:", "acc[i, j] += T.clamp(Flat[(y + i) * N + x + j], -9, 9)"))
_SECOND_LAUNCH = """\
with T.Kernel(down) as block:
    for i, j in T.Parallel(bm, 4):
        T.atomic_add(Depth[j], T.clamp(C[block * bm + i, N - 1 - j], -9, 9))"""
_SCRIPT = """\
import tilewright.language as T
from fuzz.tensors import Tensors

{settings}
wide = {{"int8": "int32", "float64": "float64"}}.get(dtype, "float32")
tensors = Tensors(dict(m=m, n=n, k=k, l=l), dynamic, {layouts}, seed, poisoned, aliased)
M, N, K, L = tensors.extents.values()


@T.prim_func
def kernel(
{parameters}
):
    across, down, size = T.ceildiv(N, bn), T.ceildiv(M, bm), threads + helpers
{body}


def run(target):
    return tensors.after(kernel, target, schedule, shared_bytes)
"""


@dataclass(frozen=True)
class Program:
    """`settings` are the script's constants, `layouts` says how tensors lie in memory, and `spaces` where tiles do."""

    settings: dict
    layouts: dict
    spaces: dict
    steps: tuple

    def script(self):
        used, grid = _names(self.steps), self.settings["grid"]
        declared = [line for name, line in _VARIABLES.items() if name in used]
        declared += [
            f"{name} = T.alloc_{self.spaces[name]}(({shape}), {kind}); T.fill({name}, 1)"
            for kind, shapes in (("dtype", _OPERAND_TILES), ("wide", _SUM_TILES), ("v", _ODD_TILES))
            for name, shape in shapes.items()
            if name in used
        ]
        used |= {"Line"} if "L" in used else set()  # A run-time size must be some tensor's.
        tensors = {
            name: form
            for name, form in (
                _TENSORS
                | idioms.TENSORS
                | loops.TENSORS
                | strides.TENSORS
                | waits.TENSORS
                | {"Flat": (("mn",), "wide")}
            ).items()
            if name in {*used, "C", "Depth"}
        }
        if self.settings["safe"] and (bounded := [name for name in ("A", "B", "Bias") if name in used]):
            declared.append(f"T.annotate_safe_value({{{bounded[0]}: safe}})")
        body = [line for step in steps("y, x = by * bm, bx * bn", *declared, *self.steps) for line in step.lines()]
        header, depth = (_GRIDS | {"strided": _STRIDED})[grid], 1 + (grid in ("persistent", "strided"))
        launches = [*header.splitlines(), *("    " * depth + line for line in body)]
        launches += _SECOND_LAUNCH.splitlines() * self.settings["twice"]
        return _SCRIPT.format(
            settings="; ".join(f"{name} = {value!r}" for name, value in self.settings.items()),
            layouts={name: layout for name, layout in self.layouts.items() if name in tensors},
            parameters="\n".join(
                f"    {name}: tensors.declare({name!r}, {shape!r}, {kind})," for name, (shape, kind) in tensors.items()
            ),
            body="\n".join("    " + line for line in launches),
        )


def _names(steps):
    return {name for step in steps for line in step.lines() for name in re.findall(r"\w+", line)}


def generate(seed):
    pick = random.Random(seed)
    shared_bytes = random.Random(f"room {seed}").choice([None] * 12 + [512, 1024, 2048, 4096])
    settings = _settings(pick) | {"seed": seed, "shared_bytes": shared_bytes}
    layouts = {name: pick.choice(["columns", "padded", "offset"]) for name in _TENSORS if pick.random() < 0.15}
    spaces = {name: pick.choice(["shared"] * 4 + ["fragment"]) for name in _OPERAND_TILES | _ODD_TILES}
    spaces |= {name: pick.choice(["fragment"] * 3 + ["shared"]) for name in _SUM_TILES}

    # Each program has a few kinds of step, since a mix of all would rarely repeat one, and would defeat most passes.
    kinds = pick.sample([gemms, gemms, gemms, tiles, tiles, elements, elements, threads, scalars], pick.randint(1, 3))
    body = control.block(
        Scope(pick, settings), [writer for kind in kinds for writer in kind.WRITERS], pick.randint(1, 4)
    )
    more, body = pipelines.centred(Scope(random.Random(f"pipelines {seed}"), settings), body)
    if more:
        settings, layouts = (
            settings | more | {"shared_bytes": shared_bytes and 8 * shared_bytes},
            dict(list(layouts.items())[:1]),
        )
        spaces |= dict.fromkeys(("a", "at", "b", "bt", "w"), "shared") | dict.fromkeys(("acc", "tmp"), "fragment")
        return _program(settings, layouts, spaces, body)
    more, body = loops.woven(Scope(random.Random(f"loops {seed}"), settings), body)
    settings |= more
    body = strides.woven(Scope(random.Random(f"strides {seed}"), settings), body)
    body = idioms.woven(Scope(random.Random(f"idioms {seed}"), settings), body)
    body = waits.woven(Scope(random.Random(f"waits {seed}"), settings), body)
    more, body = roles.specialized(Scope(pick, settings), body)
    if settings["aliased"] and not more and "C" not in layouts:
        settings, body = _in_place(random.Random(f"in place {seed}"), settings, body)
    return _program(settings | more, layouts, spaces, body)


def _in_place(pick, settings, body):
    """The result is also read as a flat array, and a few blocks may stride over its tiles."""
    strides = pick.random() < 0.5 and _names(body).isdisjoint(waits.TENSORS)
    return settings | ({"grid": "strided"} if strides else {}), steps(*body, _READ_FLAT)


def _program(settings, layouts, spaces, body):
    used = _names(body) | {"acc"}
    results = steps(*(step for name, step in _RESULTS.items() if name in used))
    return Program({"first": 0, "helpers": 0, "l": 1} | settings, layouts, spaces, (*body, *results))


def _settings(pick):
    options = {
        "num_stages": pick.randrange(5),
        "coalesce": False,
        "load_cache": pick.choice(["ca", "cg", "cs"]),
        "store_cache": pick.choice(["ca", "cg", "cs"]),
        "instruction_order": pick.choice(["grouped", "interleaved", "llvm"]),
    }
    is_round = pick.random() < 0.4  # The fastest paths need aligned sizes, which chance would rarely give together.
    settings = {name: pick.choice([32, 64, 96, 128] if is_round else _SIZES) for name in "mnk"}
    settings |= {name: pick.choice([16, 32, 32, 64] if is_round else _TILE_SIZES) for name in ("bm", "bn", "bk")}
    if is_round and pick.random() < 0.3:
        settings["bm"] = 64  # Hopper's products need as many rows.
    for size, most_tiles in (("m", 2), ("n", 2), ("k", 4)):
        settings[size] = min(settings[size], most_tiles * settings["b" + size] + (not is_round))
    if pick.random() < 0.1:  # Most grids are small, for the simulators' sake.
        size = pick.choice("mnk")
        settings[size] = pick.randint(5, 9) * settings["b" + size] - (not is_round)
    counts = [32, 64, 128, 128, 256] if is_round else [20, 32, 64, 96, 128, 160, 384]
    return settings | {
        "threads": pick.choice([count for count in counts if count * 32 >= settings["bm"] * settings["bn"]]),
        "dtype": pick.choice([*["float16"] * 4, *["bfloat16", "float32", "int8"] * 2, "float8_e4m3fn", "float64"]),
        **{name: pick.choice(scalars.DTYPES) for name in "uvr"},
        "dynamic": "".join(name for name in "mnk" if pick.random() < 0.25),
        "grid": pick.choice(["plain"] * 9 + list(_GRIDS)),
        "twice": pick.random() < 0.05,
        "safe": pick.choice([0] * 7 + [2]),
        "poisoned": pick.random() < 0.15,
        "aliased": pick.random() < 0.1,
        "schedule": {name: value for name, value in options.items() if pick.random() < 0.2},
    }
