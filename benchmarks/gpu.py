"""All that needs a real GPU: checks and times the operators, looks for rare races, and runs the tests marked `gpu`.

    python benchmarks/gpu.py --json results.json            # Every part, the most valuable first.
    python benchmarks/gpu.py matmul attention --minutes 8   # Some parts, within a limit for the whole run.

It runs from the source tree, with no install and no network. It needs a PyTorch that is built for the GPU, llvmlite,
ml_dtypes and tqdm, and cuda-bindings on NVIDIA; the tests need pytest-xdist, hypothesis, mpmath and SciPy. Triton and
compute-sanitizer are used if they are there. Each part ends within 8 minutes, and a case that hangs is killed.

*Kernel* is the median time between two events, with the L2 cache flushed. *Call* is the median wall-clock time of a
call and the wait for it, with warm caches and the sides taking turns. A ratio is the peer's time over Tilewright's.
The exit status is 1 if anything fails, is wrong or runs out of time.
"""

import argparse
import json
import math
import multiprocessing
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "src"))

import torch
from gpu_cases import cases, check, ragged_cases, widened

import tilewright as tw
from tilewright.cli.comparison import optional
from tilewright.profiler import do_bench
from tilewright.profiling.timing import Rival, in_rounds
from tilewright.runtime.arrays import torch_vendor
from tilewright.runtime.gpu.places import current_gpu

OURS = "Tilewright"
HEADER = "| Operator | Case | Kernel | Rate | Call | Peer | Kernel ratio | Call ratio |\n" + "|---" * 8 + "|"
FIRST_PARTS = "matmul", "attention", "races", "sanitizer", "attention_backward", "conv2d", "tests"
PART_SECONDS, CASE_SECONDS, REPEATS = 460, 180, 1000


class Failure(Exception):
    pass


def apart(function, *args, deadline):
    """In a process of its own, so that a kernel that faults or hangs spoils no other. This one leaves the GPU alone."""

    def work():
        torch.set_num_threads(1)
        torch.manual_seed(0)
        try:
            sender.send(function(*args))
        except Exception as error:
            sender.send(Failure(f"{type(error).__name__}: {error}"))

    seconds, (receiver, sender) = min(seconds_until(deadline), CASE_SECONDS), multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    sender.close()
    try:
        found = receiver.recv() if receiver.poll(seconds) else Failure(f"it was still running after {seconds:.0f} s")
    except EOFError:
        found = Failure("the process died")
    finally:
        process.kill()
        process.join()
    if isinstance(found, Failure):
        raise found
    return found


def command(arguments, deadline, **variables):
    """The exit status and the output. At the deadline it is killed, with the processes that it started."""
    seconds, paths = seconds_until(deadline), [str(ROOT / "src"), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables |= {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1"}
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    with subprocess.Popen(arguments, cwd=ROOT, env=os.environ | variables, start_new_session=True, **output) as process:
        try:
            text = process.communicate(timeout=seconds)[0]
        except (subprocess.TimeoutExpired, KeyboardInterrupt) as reason:
            os.killpg(process.pid, signal.SIGKILL)
            if isinstance(reason, KeyboardInterrupt):
                raise
            raise Failure(f"it was still running after {seconds:.0f} s\n{process.communicate()[0][-8000:]}") from None
    return process.returncode, text[-8000:]


def seconds_until(deadline):
    if (seconds := deadline - time.monotonic()) <= 0:
        raise Failure("there was no time left to start it")
    return seconds


def describe():
    if not torch_vendor() or not torch.cuda.is_available():
        raise tw.DeviceError(f"PyTorch {torch.__version__} has no GPU")
    gpu = current_gpu(torch_vendor())
    versions = (
        f"{name} {module.__version__}"
        for name in ("tilewright", "llvmlite", "torch", "triton")
        if (module := optional(name))
    )
    return f"{gpu}, compiling for {gpu.architecture.name}; {', '.join(versions)}"


def contend(prepare, milliseconds):
    """A side that fails or is wrong is not timed."""
    torch.backends.cudnn.benchmark, contest = True, prepare()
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


def repeat(prepare, count):
    """Every call must give the bits that the first did, which is checked against float64.

    Two sets of inputs take turns, so that what an earlier call left in memory is never the right answer. Some calls
    share the GPU with a copy on another stream, which shifts the blocks against each other.
    """
    contests = [prepare(), prepare()]
    firsts = [contest.checked_results() for contest in contests]
    side, ballast = torch.cuda.Stream(), torch.zeros(64 * count**2, device="cuda")
    differing = torch.zeros((), dtype=torch.int64, device="cuda")
    for number in range(count):
        if number % 3 == 0:
            with torch.cuda.stream(side):
                ballast.add_(1)
        pairs = zip(contests[number % 2].results(), firsts[number % 2], strict=True)
        differing += torch.stack([(found != first).any() for found, first in pairs]).any()
    if differing.item():
        raise ArithmeticError(f"{differing.item()} of {count} calls gave other results")
    return {"outcome": f"{count} calls agree"}


def sanitize(tool, is_small, deadline):
    program = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path="/usr/local/cuda/bin")
    if not program:
        return {"outcome": "skipped: there is no compute-sanitizer"}
    options = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
    options += ["--kernel-name", "regex=^(matmul|attention|conv)"]
    script = [sys.executable, ROOT / "benchmarks/gpu_cases.py", "small" if is_small else "shallow"]
    # PyTorch's pool would hide an access past a tensor's end.
    status, text = command([program, *options, *script], deadline, PYTORCH_NO_CUDA_MEMORY_CACHING="1")
    if "Device not supported" in text:
        return {"outcome": "skipped: compute-sanitizer does not support this GPU"}
    if status:
        raise Failure(f"exit status {status}\n{text}")
    return {"outcome": "no errors"}


def run_tests(deadline):
    workers = min(len(os.sched_getaffinity(0)), 12)
    status, text = command([sys.executable, "-m", "pytest", "-q", "-m", "gpu", "--tb=short", f"-n{workers}"], deadline)
    if status:
        raise Failure(f"exit status {status}\n{text}")
    return {"outcome": text.strip().splitlines()[-1]}


def parts(is_small):
    """Each part's cases, by name. A case takes its deadline, and gives what it found or raises `Failure`."""
    found = {
        operator: {name: partial(apart, contend, prepare, 0 if is_small else 100) for name, prepare in named.items()}
        for operator, named in cases(is_small).items()
    }
    ragged, count = ragged_cases("small" if is_small else "large"), 4 if is_small else REPEATS
    found["races"] = {name: partial(apart, repeat, prepare, count) for name, prepare in ragged.items()}
    found["sanitizer"] = {tool: partial(sanitize, tool, is_small) for tool in ("memcheck", "synccheck", "racecheck")}
    found["tests"] = {"pytest -m gpu": run_tests}
    return {name: found[name] for name in (*FIRST_PARTS, *found)}


def rows(result):
    start = f"| {result['operator']} | {result['case']} |"
    if "outcome" in result:
        yield f"{start} | | | {result['outcome']} | | |"
    elif OURS not in result["failures"]:
        kernel, call = result["kernel_seconds"], result["call_seconds"]
        rate = result["work"] / kernel[OURS] / 1e12
        start += f" {kernel[OURS] * 1e6:.1f} µs | {rate:.3g} {result['unit']} | {call[OURS] * 1e6:.1f} µs |"
        for peer in (name for name in kernel if name != OURS):
            yield f"{start} {peer} | {kernel[peer] / kernel[OURS]:.2f} | {call[peer] / call[OURS]:.2f} |"
    for name, failure in result["failures"].items():
        first, *rest = failure.splitlines()
        yield f"| {result['operator']} | {result['case']} | | | | {name} failed: {first[:120]} | | |"
        yield from rest if name == OURS else ()


def summary(results):
    ratios = {}
    for result in (result for result in results if OURS in result.get("kernel_seconds", ())):
        for peer, seconds in result["kernel_seconds"].items():
            if peer != OURS and seconds:
                ratios.setdefault((result["operator"], peer), []).append(seconds / result["kernel_seconds"][OURS])
    for (operator, peer), found in ratios.items():
        yield f"{operator}: {statistics.geometric_mean(found):.2f}× {peer} (geometric mean, kernel only)"


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts(False))}; all by default, in that order")
    parser.add_argument("--no-tests", action="store_true", help="leave out the part `tests`")
    parser.add_argument("--minutes", type=float, default=math.inf, help="a limit for the whole run")
    parser.add_argument("--small", action="store_true", help="tiny sizes, to try the script; the times mean nothing")
    parser.add_argument("--json", type=argparse.FileType("w", encoding="utf-8"), help="write the results here too")
    options = parser.parse_args(arguments)
    end, known, results = time.monotonic() + 60 * options.minutes, parts(options.small), []
    for name in set(options.parts) - known.keys():
        parser.error(f"there is no part {name!r}")
    try:
        print(machine := apart(describe, deadline=end), HEADER, sep="\n\n", flush=True)
    except Failure as error:
        parser.exit(2, f"{error}\n")

    for part in (name for name in options.parts or known if not (name == "tests" and options.no_tests)):
        deadline = min(end, time.monotonic() + PART_SECONDS)
        for name, case in known[part].items():
            try:
                found = {"failures": {}} | case(deadline=deadline)
            except Failure as failure:
                found = {"failures": {OURS: str(failure)}}
            results.append({"operator": part, "case": name, **found})
            print(*rows(results[-1]), sep="\n", flush=True)
            if file := options.json:  # After each case, so that it outlives a run that is killed.
                file.seek(0)
                json.dump({"machine": machine, "results": results}, file, indent=2)
                file.flush()
    print("", *summary(results), sep="\n")
    return int(any(OURS in result["failures"] for result in results))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:  # So that it needs no platformdirs, and leaves nothing behind.
        os.environ.setdefault("TILEWRIGHT_CACHE_DIR", folder)
        sys.exit(main())
