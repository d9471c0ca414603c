"""What coalescing, prefetching and tuning are worth to `ops.conv2d` on the CPU, in float32.

python benchmarks/convolution.py shapes.csv [--every N] [--batch N]

The file is that of `tilewright bench --conv-shapes`. Each shape is tuned, and then eight kernels are checked and timed
in turns: the operator's own tile and the tuned one, with and without coalescing, with and without prefetching.
"Without prefetching" is `num_stages=0` and no prefetch instruction anywhere, the micro-kernels' included.
"""

import argparse
import itertools
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from unittest import mock

import timing  # isort: skip

import numpy as np

import tilewright as tw
from tilewright.cli import tune
from tilewright.cli.comparison import noise
from tilewright.cli.conv_shapes import read_conv_shapes
from tilewright.ops import _conv2d
from tilewright.ops.dispatch import Call
from tilewright.runtime.cpu.threads import thread_count
from tilewright.targets.llvm.values import Val
from tilewright.tuning.options import Options

SWITCHES = list(itertools.product((True, False), repeat=2))
VARIANTS = [(tile, *switches) for tile in ("default", "tuned") for switches in SWITCHES]


def build(recipe, prefetches):
    """A cache's key cannot see the patch, so the patched compiler has a folder of its own."""
    with ExitStack() as patches:
        if not prefetches:
            patches.enter_context(mock.patch.object(Val, "prefetch", lambda self: None))
            folder = os.environ["TILEWRIGHT_CACHE_DIR"] + "/without-prefetch"
            patches.enter_context(mock.patch.dict(os.environ, TILEWRIGHT_CACHE_DIR=folder))
        return recipe.build()


def fill_cache(recipe, prefetches):
    build(recipe, prefetches)


def call_for(shape, batch):
    height, width, channels, filters, *rest, groups = shape
    taps, *windows = zip(rest[::2], rest[1::2], strict=True)
    tensors = noise(batch, height, width, channels), noise(*taps, channels // groups, filters), None
    return Call("conv2d", _conv2d._plan, tensors, (*windows, groups, None), None, "cpu")


def recipes(call, tuned):
    found = {}
    for tile, coalesces, prefetches in VARIANTS[: 8 if tuned else 4]:
        schedule = {"coalesce": coalesces, "num_stages": None if prefetches else 0}
        config = (tuned if tile == "tuned" else {}) | {"schedule": schedule}
        found[tile, coalesces, prefetches] = tune.Rehearsal(call, config).recipe()
    return found


def seconds_of(call, recipes):
    """By variant. Where tuning kept the default, the tuned variants are the default ones."""
    args = tune.Rehearsal(call, {}).kernel_arguments()
    kernels = [partial(build(recipe, variant[2]), *args) for variant, recipe in recipes.items()]
    expected = None
    for kernel in kernels:
        args[-1].fill(np.nan)
        kernel()
        expected = args[-1].copy() if expected is None else expected
        assert np.abs(args[-1] - expected).max() <= 1e-4 * np.abs(expected).max()
    start = time.perf_counter()
    kernels[0]()
    rounds = 9 if time.perf_counter() - start < 0.005 else 3
    times = timing.in_rounds(kernels, rounds=rounds, slice_seconds=0.003, pause=False)
    return dict(zip(VARIANTS, itertools.cycle(times), strict=False))


def summary(name, ratios):
    better, worse = sum(ratio > 1.03 for ratio in ratios), sum(ratio < 1 / 1.03 for ratio in ratios)
    spread = f"{min(ratios):.2f}–{max(ratios):.2f}"
    print(f"| {name} | {statistics.geometric_mean(ratios):.3f} | {spread} | {better} | {worse} |")


def study(shapes, batch):
    calls = [call_for(shape, batch) for shape in shapes]
    tuned = [tune.tune_call(call, Options(warmup=2, rep=12), ["tile"]).config for call in calls]
    planned = list(map(recipes, calls, tuned))
    with ProcessPoolExecutor(thread_count(), multiprocessing.get_context("spawn")) as pool:
        jobs = [pool.submit(fill_cache, r, variant[2]) for found in planned for variant, r in found.items()]
        for job in jobs:
            job.result()

    print("Speed over the default's. C is coalescing, and P is prefetching.\n")
    print(
        "| Shape | Default, µs | No P | No C | Neither | Tuned | No P | No C | Neither | Tuned tile |\n"
        + "|---" * 10
        + "|"
    )
    results = []
    for shape, call, config, found in zip(shapes, calls, tuned, planned, strict=True):
        results.append(times := seconds_of(call, found))
        default, *others = times.values()
        speeds = " | ".join(f"{default / other:.2f}" for other in others)
        print(f"| {','.join(map(str, shape))} | {default * 1e6:.0f} | {speeds} | {config or 'the same'} |", flush=True)

    print("\n| Speed-up from | Geometric mean | Range | Over 3% faster | Over 3% slower |\n" + "|---" * 5 + "|")
    for tile in ("default", "tuned"):
        for name, off in (("coalescing", (False, True)), ("prefetching", (True, False)), ("both", (False, False))):
            summary(f"{name}, {tile} tiles", [times[tile, *off] / times[tile, True, True] for times in results])
    summary("tuning", [times["default", True, True] / times["tuned", True, True] for times in results])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="only every Nth shape")
    parser.add_argument("--batch", type=int, default=1, metavar="N", help="images at once")
    options, start = parser.parse_args(), time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TILEWRIGHT_CACHE_DIR"] = folder
        try:
            study(read_conv_shapes(options.shapes)[:: options.every], options.batch)
        except tw.Error as error:
            parser.error(str(error))
    print(f"\nThe study took {time.perf_counter() - start:.0f} s.")
