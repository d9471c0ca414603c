"""The time to compile the examples and operators, in turns with another source tree, and each pass's share of it.

git archive --prefix=before/ COMMIT | tar -x -C /tmp
python benchmarks/compile_time.py [--against /tmp/before] [--targets cpu hip:gfx942] [--rounds 3] [name ...]

Each tree has a process for each target and round, which loads the compiler and then compiles every case once, with
no disk cache. Times are that process's CPU seconds, the least of the rounds. An operator's includes its tracing.
"""

import argparse
import contextlib
import io
import multiprocessing
import os
import pickle
import re
import statistics
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from tqdm import tqdm

ROOT = Path(__file__).resolve().parent.parent
TARGETS = ["cpu", "hip:gfx942", "cuda:sm_90a"]
FRAGMENT = "sin and cos of 64×256"


def worker(tree):
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), enter, [tree])


# These run in a worker, and so import its tree.


def enter(tree):
    sys.path[:0] = [str(tree / "src"), str(ROOT / "tools")]
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Its idle threads would spin on this process's clock.


def trigonometry(rows, columns):
    import tilewright.language as T

    @T.prim_func
    def rotate(X: T.Tensor((1024, columns), T.float32), Y: T.Tensor((1024, columns), T.float32)):
        with T.Kernel(1024 // rows, threads=128) as b:
            tile = T.alloc_fragment((rows, columns), T.float32)
            T.copy(X[b * rows, 0], tile)
            for i, j in T.Parallel(rows, columns):
                tile[i, j] = T.sin(tile[i, j]) + T.cos(tile[i, j])
            T.copy(tile, Y[b * rows, 0])

    return rotate


def find_cases(tree, names):
    """By name, an operator's call or an example's pickled programs. The examples are those of `tree`."""
    from corpus import CALLS, example_programs, examples_in

    def is_wanted(name):
        return not names or any(part in name for part in names)

    cases = {path.stem: pickle.dumps(example_programs(path)) for path in examples_in(tree) if is_wanted(path.stem)}
    others = {f"ops.{call[0]}, {call[1]}": call for call in CALLS}
    others[FRAGMENT] = pickle.dumps([(trigonometry(64, 256), -1)])
    return cases | {name: case for name, case in others.items() if is_wanted(name)}


def load_compiler(target):
    import tilewright as tw

    tw.disable_cache()
    tw.compile(trigonometry(1, 128), target=target)
    os.environ["TILEWRIGHT_TIME_PASSES"] = "1"


def measure(case, target):
    """The seconds for each of a case's kernels, and for each pass. None if the tree cannot compile it."""
    from corpus import operator_builds

    import tilewright as tw

    seconds, passes = [], Counter()
    with contextlib.redirect_stderr(log := io.StringIO()):
        if isinstance(case, bytes):
            builds = [partial(tw.compile, *program, target=target) for program in pickle.loads(case)]
        else:
            builds = operator_builds(case, target)
        for build in builds:
            start = time.process_time()
            try:
                build()
            except tw.CompileError:
                return None
            seconds.append(time.process_time() - start)
    for milliseconds, name in re.findall(r"^# +([\d.]+) ms  (?:\w+: )?(.*)", log.getvalue(), re.MULTILINE):
        passes[name] += float(milliseconds) / 1e3
    return seconds, passes


# These run in the script's own process.


def in_turns(trees, cases, target, rounds):
    """By case, each tree's best measurement. A case that some tree cannot compile is left out."""
    found = {name: [[] for _ in trees] for name in cases[0]}
    for _ in range(rounds):
        with contextlib.ExitStack() as stack:
            workers = [stack.enter_context(worker(tree)) for tree in trees]
            for each in workers:
                each.submit(load_compiler, target).result()
            for name in tqdm(found, target, leave=False, disable=None):
                for each, own, results in zip(workers, cases, found[name], strict=True):
                    results.append(each.submit(measure, own[name], target).result())
    for name in [name for name, by_tree in found.items() if not all(map(all, by_tree))]:
        print(f"{name} does not compile for {target} in every tree.")
        del found[name]
    return {name: [min(each, key=lambda m: sum(m[0])) for each in by_tree] for name, by_tree in found.items()}


def report(target, results):
    print(f"\n| {target} | Kernels | Slowest, s | All, s | The other tree's, s | Speed-up |\n{'|---' * 6}|")
    ratios, totals, passes = [], Counter(), Counter()
    for name, ((seconds, shares), *others) in results.items():
        totals["ours"] += sum(seconds)
        passes.update(shares)
        compared = " | "
        for theirs, _ in others:
            totals["theirs"] += sum(theirs)
            ratios.append(sum(theirs) / sum(seconds))
            compared = f"{sum(theirs):.3f} | {ratios[-1]:.2f}"
        print(f"| {name} | {len(seconds)} | {max(seconds):.3f} | {sum(seconds):.3f} | {compared} |")
    print(f"\nIn all {totals['ours']:.2f} s.", end=" ")
    if ratios:
        print(f"The other tree takes {totals['theirs']:.2f} s.", end=" ")
        print(f"The speed-ups' geometric mean is {statistics.geometric_mean(ratios):.2f}.", end="")
    shares = {name: share for name, spent in passes.most_common() if (share := spent / totals["ours"]) >= 0.005}
    shares["all else"] = 1 - sum(shares.values())
    print("\n\nShares:", ", ".join(f"{name} {share:.1%}" for name, share in shares.items()), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="only the cases whose names hold one of these")
    parser.add_argument("--against", type=Path, help="another source tree, whose examples both trees then compile")
    parser.add_argument("--targets", nargs="+", default=TARGETS)
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    trees, cases = [ROOT, *([options.against.resolve()] if options.against else [])], []
    for tree in trees:
        with worker(tree) as each:
            cases.append(each.submit(find_cases, trees[-1], options.names).result())
    for target in options.targets:
        report(target, in_turns(trees, cases, target, options.rounds))


if __name__ == "__main__":
    main()
