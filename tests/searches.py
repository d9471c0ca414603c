"""What the autotuner's tests share."""

import re
from concurrent.futures import Executor, Future
from dataclasses import replace

import tilewright as tw
import tilewright.language as T
from tilewright.tuning import measurement

QUICK = {"warmup": 0, "rep": 1}
BLOCKS = [{"block": 4}, {"block": 8}, {"block": 16}]


def tuned_add(configs=BLOCKS, target=None, slip=0, **options):
    """A tuned factory, and the list of what it has traced. Block 0 does not compile, and a `short` one is wrong."""
    traced = []

    @tw.autotune(configs=configs, **QUICK | options)
    @tw.jit(out_idx=-1, target=target)
    def factory(n, block=2, short=0, label=None):
        traced.append((n, block))
        vector = T.Tensor((n,))

        @T.prim_func
        def main(A: vector, B: vector, C: vector):
            with T.Kernel(T.ceildiv(n, block)) as b:
                for i in T.Parallel(block):
                    C[b * block + i] = A[b * block + i] + B[b * block + i] - (short + slip)

        return main

    return factory, traced


def block_of(job):
    return int(re.search(r"parallel\((\d+)", job.recipe.func.script(), re.IGNORECASE)[1])


class Scripted(Executor):
    """Really compiles and checks each job, but reports the times that it is given: by block, or as a function says.

    The function may also give a time and the name of another machine, and is told whether the job is in a final.
    """

    def __init__(self, times):
        self.script = times if callable(times) else lambda job: times[block_of(job)]
        self.jobs = []

    def submit(self, function, /, *args):
        future = Future()
        if function is measurement.measure:
            future.set_result(self.measure(*args))
        else:
            future.set_result(function(args[0], self.measure) if args else function())
        return future

    def measure(self, job):
        said = self.script(job)
        self.jobs.append(job)
        outcome = measurement.measure(replace(job, is_exempt=True))
        milliseconds, hardware = said if isinstance(said, tuple) else (said, outcome.hardware)
        return replace(outcome, milliseconds=milliseconds, hardware=hardware) if outcome.works else outcome
