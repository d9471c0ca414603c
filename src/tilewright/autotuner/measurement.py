"""What an executor's worker does: it has a sandbox compile, check and time a candidate, and reports what came of it."""

from __future__ import annotations

import hashlib
import math
import pickle
import statistics
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any, Literal

from tilewright.autotuner import sandbox
from tilewright.autotuner.candidates import Recipe
from tilewright.autotuner.machine_lock import MachineLock
from tilewright.autotuner.snapshot import on_host
from tilewright.kernel import JITKernel
from tilewright.tuning.array_kinds import copy_of
from tilewright.tuning.comparison import Mismatch, assert_outputs_close
from tilewright.tuning.hardware import Site
from tilewright.tuning.in_place import restorer, results_of, zeroed_outputs
from tilewright.tuning.timing import Stopwatch

_FINAL_ROUNDS = 2
_GLANCES = 3
"""Calls that must all be slow before a candidate is dropped."""


@dataclass(frozen=True)
class Rules:
    warmup: float
    rep: float
    timeout: float | None
    drop_factor: float
    tolerances: tuple[float, float, float]
    returns_outputs: bool
    """The caller has a check of its own."""


@dataclass(frozen=True)
class Job:
    """`data` is a pickle of the arguments' snapshot and the expected outputs.

    One that `is_exempt` is timed in full, however it compares with others.
    """

    search: str
    site: Site
    recipe: Recipe
    data: bytes = field(repr=False)
    rules: Rules
    is_exempt: bool = False


@dataclass(frozen=True)
class Outcome:
    """A candidate is "repeated" if an earlier one gave the same machine code, and has "died" in a crash or a hang."""

    verdict: Literal["timed", "dropped", "repeated", "failed", "died"]
    hardware: str = ""
    milliseconds: float = math.inf
    reason: str = ""
    outputs: list[Any] | None = None

    @classmethod
    def of_error(cls, error: Exception) -> Outcome:
        return cls("failed", reason=f"{type(error).__name__}: {error}")

    @property
    def works(self) -> bool:
        return self.milliseconds < math.inf

    def __str__(self) -> str:
        if self.works:
            return f"{self.milliseconds:.4g} ms{', dropped early' * (self.verdict == 'dropped')}"
        return f"skipped: {self.reason}"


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
    """One task, and so one machine, times the jobs in turns. Noise only adds, so each keeps its better time."""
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
            return Outcome("repeated", reason="another candidate has the same machine code")
        too_slow = math.inf if job.is_exempt else seen.best * job.rules.drop_factor
        outcome: Outcome = run(_check_and_time, job.site, job.data, job.rules, too_slow)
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


def _check_and_time(memory: dict[str, Any], site: Site, data: bytes, rules: Rules, too_slow: float) -> Outcome:
    kernel: JITKernel = memory["kernel"]
    snapshot, expected = pickle.loads(data)
    args, signature = snapshot.restore(site.gpu()), kernel._signature
    with zeroed_outputs():
        watch = Stopwatch(partial(kernel, *args), prepare=restorer(signature, args))
    outputs = results_of(watch.first_result, signature, args)
    if expected is not None:
        try:
            assert_outputs_close(outputs, expected, *rules.tolerances)
        except Mismatch as error:
            return Outcome.of_error(error)
    returned = [copy_of(on_host(output)) for output in outputs] if rules.returns_outputs else None

    times = watch.times(count=1)
    if too_slow < times[0] < rules.rep:
        times += watch.times(count=_GLANCES - 1)
    if (least := min(times)) > min(too_slow, rules.rep):
        return Outcome("dropped" if least > too_slow else "timed", site.hardware(), least, outputs=returned)
    if (warmup := rules.warmup - watch.first_ms - sum(times)) > 0:
        watch.times(warmup)
    return Outcome("timed", site.hardware(), statistics.median(watch.times(rules.rep)), outputs=returned)
