"""All that needs a real GPU: runs the tests marked `gpu`, then checks and times the operators against their peers.

    pip install -e ".[test-tools]"  # With a PyTorch that is built for the GPU. Triton is compared if it is installed.
    python benchmarks/gpu.py --json results.json

*Kernel* is the median time between two events, with the L2 cache flushed. *Call* is the median wall-clock time of a
call and the wait for it, with warm caches and the sides taking turns. A ratio is the peer's time over Tilewright's.
The exit status is 1 if a test fails, or if an operator fails or is wrong.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from pathlib import Path

import torch
from gpu_cases import BLAS, cases

import tilewright as tw
from tilewright.cli.comparison import TOLERANCES, optional
from tilewright.profiler import do_bench
from tilewright.profiling.timing import Rival, in_rounds
from tilewright.runtime.arrays import torch_vendor
from tilewright.runtime.gpu.places import current_gpu

OURS = "Tilewright"
MATMUL_GOAL = 0.9
HEADER = "| Operator | Case | Kernel | Rate | Call | Peer | Kernel ratio | Call ratio |\n" + "|---" * 8 + "|"


def apart(function, *args):
    """In a process of its own, so that a kernel that faults spoils no other work. This one never touches the GPU."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *args).result()


def describe():
    if not torch_vendor() or not torch.cuda.is_available():
        raise tw.DeviceError(f"PyTorch {torch.__version__} has no GPU")
    gpu = current_gpu(torch_vendor())
    versions = (
        f"{name} {module.__version__}" for name in ("tilewright", "torch", "triton") if (module := optional(name))
    )
    return f"{gpu}, compiling for {gpu.architecture.name}; {', '.join(versions)}"


def run_tests():
    workers = min(len(os.sched_getaffinity(0)), 8)
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "--tb=short", "-n", str(workers)]
    return subprocess.run(command, cwd=Path(__file__).parent.parent, check=False).returncode == 0


def widened(tensor):
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def check(result, expected):
    allowed = TOLERANCES[str(result.dtype).removeprefix("torch.")] * expected.abs().max().item()
    if not (error := (widened(result) - expected).abs().max().item()) <= allowed:
        raise ArithmeticError(f"off by {error:.3g}, where {allowed:.3g} is allowed")


def contend(contest, milliseconds):
    """A side that fails or is wrong is not timed."""
    expected, calls, failures = contest.reference(*map(widened, contest.inputs)), {}, {}
    for name, function in {OURS: contest.ours, **contest.peers}.items():
        try:
            check(function(*contest.inputs), expected)
            calls[name] = partial(function, *contest.inputs)
        except Exception as error:
            failures[name] = f"{type(error).__name__}: {error}"
    flushed = 256 if milliseconds else 1
    bench = partial(do_bench, warmup=milliseconds / 4, rep=milliseconds, return_mode="median", cache_size=flushed)
    rivals = [Rival(name, lambda call=call: (call(), torch.cuda.synchronize())) for name, call in calls.items()]
    turns = in_rounds(rivals, 5 if milliseconds else 1, milliseconds / 5e3)
    return {
        "kernel_seconds": {name: bench(call) / 1e3 for name, call in calls.items()},
        "call_seconds": dict(zip(calls, map(statistics.median, turns), strict=True)),
        "work": contest.flops or contest.bytes,
        "unit": "TFLOP/s" if contest.flops else "TB/s",
        "failures": failures,
    }


def measure(operator, is_small):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    results = []
    for name, prepare in cases(is_small)[operator].items():
        try:
            found = contend(prepare(), 0 if is_small else 100)
        except Exception as error:
            found = {"failures": {OURS: f"{type(error).__name__}: {error}"}}
        results.append({"operator": operator, "case": name, **found})
        print(*rows(results[-1]), sep="\n", flush=True)
    return results


def rows(result):
    start = f"| {result['operator']} | {result['case']} |"
    if OURS not in result["failures"]:
        kernel, call = result["kernel_seconds"], result["call_seconds"]
        rate = result["work"] / kernel[OURS] / 1e12
        start += f" {kernel[OURS] * 1e6:.1f} µs | {rate:.3g} {result['unit']} | {call[OURS] * 1e6:.1f} µs |"
        for peer in (name for name in kernel if name != OURS):
            yield f"{start} {peer} | {kernel[peer] / kernel[OURS]:.2f} | {call[peer] / call[OURS]:.2f} |"
    for name, failure in result["failures"].items():
        yield f"| {result['operator']} | {result['case']} | | | | {name} failed: {failure.splitlines()[0][:120]} | | |"


def summary(results):
    ratios = {}
    for result in (result for result in results if OURS not in result["failures"]):
        for peer, seconds in result["kernel_seconds"].items():
            if peer != OURS and seconds:
                ratios.setdefault((result["operator"], peer), []).append(seconds / result["kernel_seconds"][OURS])
    for (operator, peer), found in ratios.items():
        goal = f"; the aim is {MATMUL_GOAL}" * ((operator, peer) == ("matmul", BLAS))
        yield f"{operator}: {statistics.geometric_mean(found):.2f}× {peer} (geometric mean, kernel only{goal})"


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("operators", nargs="*", help=f"of {', '.join(cases(False))}; all by default")
    parser.add_argument("--no-tests", action="store_true", help="only time the operators")
    parser.add_argument("--small", action="store_true", help="tiny sizes, to try the script; the times mean nothing")
    parser.add_argument("--json", type=argparse.FileType("w", encoding="utf-8"), help="write the results here too")
    options = parser.parse_args(arguments)
    for name in set(options.operators) - cases(False).keys():
        parser.error(f"there is no benchmark for {name!r}")
    try:
        print(machine := apart(describe), flush=True)
    except tw.Error as error:
        parser.exit(2, f"{error}\n")

    tests_passed, results = None if options.no_tests else run_tests(), []
    print(f"\n{HEADER}", flush=True)
    try:
        for operator in options.operators or cases(False):
            try:
                results += apart(measure, operator, options.small)
            except BrokenProcessPool:
                results.append({"operator": operator, "case": "", "failures": {OURS: "the process died"}})
                print(*rows(results[-1]), flush=True)
    finally:  # What was measured before an interruption is kept.
        print("", *summary(results), sep="\n")
        if options.json:
            with options.json as file:
                json.dump({"machine": machine, "tests_passed": tests_passed, "results": results}, file, indent=2)
    return int(tests_passed is False or any(OURS in result["failures"] for result in results))


if __name__ == "__main__":
    sys.exit(main())
