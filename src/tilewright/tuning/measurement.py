"""What an executor's worker does: it has a sandbox compile, check and time a candidate, and reports what came of it."""

from __future__ import annotations

import hashlib
import math
import pickle
import statistics
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any, Literal

import numpy as np

from tilewright.errors import KernelError
from tilewright.jit.kernel import JITKernel
from tilewright.profiling.comparison import Mismatch, Tolerance, as_outputs, assert_outputs_close, is_inexact
from tilewright.profiling.hardware import Site
from tilewright.profiling.in_place import restorer, results_of, written_tensors
from tilewright.profiling.timing import Stopwatch
from tilewright.runtime import sandbox
from tilewright.runtime.arrays import copy_of
from tilewright.tuning.candidates import Recipe
from tilewright.tuning.machine_lock import MachineLock
from tilewright.tuning.probes import make_positive
from tilewright.tuning.snapshot import Snapshot, on_host

_FINAL_ROUNDS = 2
_GLANCES = 3
"""Calls that must all be slow before a candidate is dropped."""

Results = dict[str, dict[str, Any]]
"""For each kind of inputs, a candidate's results by name."""
GIVEN, PROBE, _POSITIVE = "the search's inputs", "random inputs", "positive inputs"


@dataclass(frozen=True)
class Rules:
    warmup: float
    rep: float
    timeout: float | None
    drop_factor: float
    tolerance: Tolerance
    returns_results: bool
    """Whether results are sent back, to be compared with other candidates', by a manual check, or on a probe."""


@dataclass(frozen=True)
class Job:
    """`data` is a pickle of the arguments' snapshot, the expected results, and the snapshot of a probe.

    One that `is_exempt` is timed in full, however it compares with others. Unless `is_timed`, it is only checked.
    """

    search: str
    site: Site
    recipe: Recipe
    data: bytes = field(repr=False)
    rules: Rules
    is_exempt: bool = False
    is_timed: bool = True


@dataclass(frozen=True)
class Outcome:
    """A candidate is "repeated" if an earlier one gave the same machine code, and has "died" in a crash or a hang."""

    verdict: Literal["timed", "dropped", "checked", "repeated", "failed", "died"]
    hardware: str = ""
    milliseconds: float = math.inf
    reason: str = ""
    results: Results | None = None

    @classmethod
    def of_error(cls, error: Exception) -> Outcome:
        return cls("failed", reason=f"{type(error).__name__}: {error}")

    @property
    def has_failed(self) -> bool:
        return self.verdict in ("failed", "died")

    @property
    def works(self) -> bool:
        return self.milliseconds < math.inf

    def __str__(self) -> str:
        if self.works:
            return f"{self.milliseconds:.4g} ms{', dropped early' if self.verdict == 'dropped' else ''}"
        return "checked" if self.verdict == "checked" else f"skipped: {self.reason}"


@dataclass
class Standings:
    """What one process has seen of one search, and so of one machine."""

    lock: MachineLock
    best: float = math.inf
    codes: set[bytes] = field(default_factory=set)
    stop: threading.Event = field(default_factory=threading.Event)


@lru_cache(maxsize=16)
def standings(search: str) -> Standings:
    return Standings(MachineLock(search))


def measure(job: Job) -> Outcome:
    stop = standings(job.search).stop
    try:
        with ExitStack() as stack:
            with standings(job.search).lock.compiling():  # Starting a process disturbs a timing too.
                process = stack.enter_context(sandbox.borrowed(stop))
            return _measure(job, partial(process.call, seconds=job.rules.timeout, stop=stop))
    except sandbox.Failed as error:
        return Outcome("died" if isinstance(error, sandbox.Died) else "failed", reason=str(error))


def measure_in_place(job: Job) -> Outcome:
    """With no sandbox, for a kernel that is given addresses in this process."""
    memory: dict[str, Any] = {}
    try:
        return _measure(job, lambda step, *args: step(memory, *args))
    except Exception as error:
        return Outcome.of_error(error)


def final(jobs: Sequence[Job], measure: Callable[[Job], Outcome]) -> list[Outcome]:
    """One task, and so one machine, times the jobs in rounds. Noise only adds, so each keeps its better time."""
    shares = [replace(job, is_exempt=True, rules=replace(job.rules, rep=job.rules.rep / _FINAL_ROUNDS)) for job in jobs]
    rounds = [list(map(measure, shares)) for _ in range(_FINAL_ROUNDS)]
    return [
        min(tries, key=lambda outcome: (outcome.works, outcome.milliseconds)) for tries in zip(*rounds, strict=True)
    ]


def _measure(job: Job, run: Callable[..., Any]) -> Outcome:
    seen = standings(job.search)
    with seen.lock.compiling():
        code: Outcome | bytes = run(_compile, job.recipe)
    if isinstance(code, Outcome):
        return code
    with seen.lock.timing():
        if code in seen.codes and not job.is_exempt:
            # It still has its vote.
            checked = run(_check_and_time, job.site, job.data, job.rules, None) if job.rules.returns_results else None
            reason = "another candidate has the same machine code"
            return Outcome("repeated", reason=reason, results=checked and checked.results)
        too_slow = math.inf if job.is_exempt else seen.best * job.rules.drop_factor
        outcome: Outcome = run(_check_and_time, job.site, job.data, job.rules, too_slow if job.is_timed else None)
        if outcome.works and code:
            seen.codes.add(code)
        seen.best = min(seen.best, outcome.milliseconds)
        return outcome


def _compile(memory: dict[str, Any], recipe: Recipe) -> Outcome | bytes:
    """On the CPU, a hash of the code: threads and stages often change nothing there. A GPU's code lacks its grid."""
    try:
        kernel = memory["kernel"] = recipe.build()
    except Exception as error:
        return Outcome.of_error(error)
    return hashlib.sha256(kernel.get_binary()).digest() if str(recipe.target).startswith("cpu") else b""


def _check_and_time(memory: dict[str, Any], site: Site, data: bytes, rules: Rules, too_slow: float | None) -> Outcome:
    """With no `too_slow`, it only checks."""
    kernel: JITKernel = memory["kernel"]
    snapshot, expected, probe = pickle.loads(data)
    args, signature = snapshot.restore(site.gpu()), kernel._signature
    watch = Stopwatch(partial(kernel, *args), prepare=restorer(signature, args))
    if expected is not None:
        try:
            assert_outputs_close(results_of(watch.first_result, signature, args), expected, rules.tolerance)
        except Mismatch as error:
            return Outcome.of_error(error)
    results = None
    if rules.returns_results:
        given = _named_results(kernel, watch.first_result, args) if expected is None else {}
        results = {GIVEN: given} | _probed(kernel, site, snapshot, probe, given)
    if too_slow is None:
        return Outcome("checked", results=results)

    times = watch.times(count=1)
    if too_slow < times[0] < rules.rep:
        times += watch.times(count=_GLANCES - 1)
    if (least := min(times)) > min(too_slow, rules.rep):
        return Outcome("dropped" if least > too_slow else "timed", site.hardware(), least, results=results)
    if (warmup := rules.warmup - watch.first_ms - sum(times)) > 0:
        watch.times(warmup)
    return Outcome("timed", site.hardware(), statistics.median(watch.times(rules.rep)), results=results)


def _probed(
    kernel: JITKernel, site: Site, snapshot: Snapshot, probe: Snapshot | None, given: dict[str, Any]
) -> Results:
    probes, results = {PROBE: probe} if probe else {}, Results()
    if any(is_inexact(values) and np.isnan(values).any() for values in given.values()):
        positive = (probe or snapshot).restore()
        if make_positive(kernel._signature, positive):
            probes[_POSITIVE] = Snapshot(positive)
    for name, inputs in probes.items():
        with suppress(KernelError):  # The kernel may refuse values that its caller never gave.
            args = inputs.restore(site.gpu())
            results[name] = _named_results(kernel, kernel(*args), args)
    return results


def _named_results(kernel: JITKernel, returned: object, args: Sequence[object]) -> dict[str, Any]:
    """Copies on the host, in the order of `results_of`."""
    named = {output_name(number): output for number, output in enumerate(as_outputs(returned))}
    named |= {argument_name(n): tensor for n, tensor in written_tensors(kernel._signature, args).items()}
    return {name: copy_of(on_host(tensor)) for name, tensor in named.items()}


def output_name(number: int) -> str:
    return f"output {number}"


def argument_name(position: int) -> str:
    return f"argument {position}"
