"""Traces candidates here, has an executor measure them, and lets the fastest meet in a final."""

from __future__ import annotations

import time
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import replace

from tilewright.caching import BoundedCache
from tilewright.config import logger
from tilewright.errors import CompileError, DeviceError
from tilewright.profiling.hardware import Site
from tilewright.runtime.cache import disk
from tilewright.runtime.cpu.threads import thread_count
from tilewright.runtime.progress import progress_bar
from tilewright.tuning import ranking
from tilewright.tuning.ballot import Ballot
from tilewright.tuning.candidates import Config, digest
from tilewright.tuning.measurement import PROBE, Job, Outcome, Rules, final, measure, measure_in_place, standings
from tilewright.tuning.options import Options, search_seconds
from tilewright.tuning.problem import Problem, Winner
from tilewright.tuning.ranking import Candidate
from tilewright.tuning.trials import Trial

_SAVING_SECONDS = 5

_in_process = BoundedCache[str, dict[str, Outcome]](256)
"""For a notebook whose disk cache is off."""


class Journal:
    """An entry of the disk cache. It is also saved now and then, for a process that is killed outright.

    A candidate that merely failed is left out: the user may have stopped the search to mend its reference.
    """

    def __init__(self, name: str) -> None:
        self._name, self._key = name, disk.key_for("search", name)
        stored = (self._key and disk.read(self._key)) or {}
        self.earlier = {candidate: Outcome(*row) for candidate, row in stored.items()} | _in_process.get(name, {})
        self._outcomes, self._is_on_disk, self._saved_at = dict(self.earlier), bool(stored), time.monotonic()

    def add(self, candidate: str, outcome: Outcome) -> None:
        if outcome.works or outcome.verdict == "died":
            self._outcomes[candidate] = replace(outcome, results=None)
            if time.monotonic() > self._saved_at + _SAVING_SECONDS:
                self.save()

    def save(self) -> None:
        _in_process.put(self._name, self._outcomes)
        self._saved_at = time.monotonic()
        if self._key and (self._outcomes or self._is_on_disk):
            rows = {name: [o.verdict, o.hardware, o.milliseconds, o.reason] for name, o in self._outcomes.items()}
            disk.write(self._key, rows)
            self._is_on_disk = True

    def discard(self) -> None:
        self._outcomes = {}
        self.save()
        _in_process.pop(self._name, None)


_MAX_WORKERS = 8
"""One is timed at a time, so more would mostly wait, each holding memory and perhaps a GPU's context."""
_BYTES_IN_FLIGHT = 1 << 29
_HOPELESS_FACTOR = 5
"""Without `early_stop`, a candidate is still dropped if it is this much slower than the best."""


def search(problem: Problem, options: Options) -> Winner:
    return _Search(problem, options, is_timed=True).winner()


def is_right(problem: Problem, options: Options, config: Config) -> bool:
    """Whether a search would let this candidate win. Nothing is timed."""
    numbers = [next(number for number, other in enumerate(problem.configs) if other is config)]
    if options.judge == "peers":  # It comes early, in case time runs out.
        numbers = list(dict.fromkeys([0, *numbers, *range(len(problem.configs))]))
    passed = _Search(problem, options, is_timed=False).passed(numbers)
    return any(candidate.config is config and not candidate.probe_failure for candidate in passed)


class _Search:
    def __init__(self, problem: Problem, options: Options, *, is_timed: bool) -> None:
        self._problem, self._options, self._is_timed, self._id = problem, options, is_timed, uuid.uuid4().hex
        self._deadline = time.monotonic() + search_seconds()
        self._journal = Journal(digest(problem.kernel, problem.arguments, problem.site, options.timeout, is_timed))
        self._workers = min(thread_count(), _MAX_WORKERS)
        self._local = ThreadPoolExecutor(self._workers, "tilewright-tuner")
        self._executor = options.executor or self._local
        # Another machine numbers its GPUs in its own way.
        self._site = Site(problem.site.target) if options.executor else problem.site
        self._pending: dict[Future[Outcome], Candidate] = {}
        self._passed: list[Candidate] = []
        self._ballots: dict[Trial, Ballot] = defaultdict(lambda: Ballot(options.tolerance))
        self._failures: list[tuple[Config, str]] = []
        self._trials: list[Trial] = []
        self._bar = progress_bar(f"tuning {problem.kernel}", len(problem.configs), "candidate", options.progress)

    def winner(self) -> Winner:
        with self._running():
            self._measure(range(len(self._problem.configs)))
            winner = self._fastest()
        if winner is None:
            config, reason = min(self._failures, key=lambda failure: list(self._problem.configs).index(failure[0]))
            raise CompileError(
                f"all {len(self._problem.configs)} candidates failed. The first, {config}: {reason}",
                'Call tw.set_log_level("INFO") to see why each failed.',
            )
        return winner

    def passed(self, numbers: Sequence[int]) -> list[Candidate]:
        with self._running():
            self._measure(numbers)
        return self._passed

    @contextmanager
    def _running(self) -> Iterator[None]:
        seen_here = standings(self._id)
        try:
            yield
        except BaseException as error:
            for future, candidate in self._pending.items():
                if not future.cancel() and future.done() and not future.exception():
                    self._journal.add(candidate.name, future.result())
            self._journal.save()
            if isinstance(error, KeyboardInterrupt):
                logger.warning("tilewright: tuning was interrupted; the same call will go on from here")
            raise
        finally:
            seen_here.stop.set()
            self._local.shutdown(wait=False, cancel_futures=True)
            self._bar.close()
        self._journal.discard()

    @property
    def _working(self) -> list[Candidate]:
        return [candidate for candidate in self._passed if candidate.outcome.works]

    @property
    def _is_late(self) -> bool:
        return time.monotonic() > self._deadline and bool(self._working if self._is_timed else self._passed[1:])

    def _measure(self, numbers: Sequence[int]) -> None:
        for tried, number in enumerate(numbers):
            while len(self._pending) >= self._window():
                self._collect()
            if self._is_late:
                message = "tilewright: tuning stopped after %d of %d candidates; TILEWRIGHT_TUNING_SECONDS allows more"
                logger.warning(message, tried, len(numbers))
                break
            if not (candidate := self._prepare(number)):
                continue
            job = candidate.job
            if earlier := self._journal.earlier.get(candidate.name):
                if not (earlier.works and candidate.trial.wants_results):
                    self._record(candidate, earlier)
                    continue
                job = replace(job, is_exempt=True, is_timed=False)  # The journal has its time, but not its results.
            if candidate.trial.has_addresses:
                self._record(candidate, measure_in_place(job))
            else:
                self._pending[self._executor.submit(measure, job)] = candidate
                if candidate.is_incumbent:  # So that its copies are known as such, and cannot beat it by luck.
                    self._collect()
        while self._pending:
            self._collect()
        self._drop_those_that_differ()

    def _drop_those_that_differ(self) -> None:
        name, ballots = self._problem.kernel, list(self._ballots.values())
        wrong = {candidate: reason for ballot in ballots for candidate, reason in ballot.dissenters()}
        # If none agrees with the reference on a probe, the probe is outside what the kernel is meant for.
        if not all(candidate.probe_failure for candidate in self._passed):
            wrong |= {c: f"on {PROBE}, {c.probe_failure.reason}" for c in self._passed if c.probe_failure}
        for candidate, reason in wrong.items():
            logger.warning("tilewright: tuning %s dropped %s: %s", name, candidate.config, reason)
            self._failures.append((candidate.config, reason))
        self._passed = [candidate for candidate in self._passed if candidate not in wrong]
        if len(self._passed) > 1 and ballots and (len(ballots) > 1 or not ballots[0].questions()):
            why = "their parameters differ in type, or are raw addresses"
            logger.warning("tilewright: not all candidates of %s can be compared: %s. Give a `ref_prog`", name, why)

    def _window(self) -> int:
        """How many jobs may be out at once. An executor does not say how many workers it has."""
        if self._executor is self._local or not self._trials:
            return self._workers
        return min(max(_BYTES_IN_FLIGHT // len(self._trials[-1].data), 4), 256)

    def _prepare(self, number: int) -> Candidate | None:
        problem, options = self._problem, self._options
        config, is_incumbent = problem.configs[number], problem.has_incumbent and not number
        try:
            recipe = replace(problem.trace(config), target=problem.site.target)
        except Exception as error:
            self._report(config, Outcome.of_error(error))
            self._bar.update()
            return None
        # A fault in the inputs or the reference is no candidate's, and ends the search.
        signature = recipe.signature()
        if not (trial := next((trial for trial in self._trials if trial.suits(signature)), None)):
            call_inputs = problem.call_inputs(signature)
            trial = Trial(signature, problem.site, options, call_inputs, self._trials, is_timed=self._is_timed)
            self._trials.append(trial)
        factor = options.early_stop_factor if options.early_stop else _HOPELESS_FACTOR
        rules = Rules(options.warmup, options.rep, options.timeout, factor, options.tolerance, trial.wants_results)
        job = Job(self._id, self._site, recipe, trial.data, rules, is_incumbent, self._is_timed)
        return Candidate(config, number, job, trial, is_incumbent, recipe.digest())

    def _collect(self) -> None:
        while not (done := wait(self._pending, 0.5, FIRST_COMPLETED).done):
            pass  # An endless wait can miss a Ctrl-C that comes as it starts.
        for future in [future for future in self._pending if future in done]:
            self._record(self._pending.pop(future), future.result())
        if self._is_late:
            self._pending = {future: c for future, c in self._pending.items() if not future.cancel()}

    def _record(self, candidate: Candidate, outcome: Outcome) -> None:
        if outcome.verdict == "checked" and self._is_timed:
            outcome = replace(self._journal.earlier[candidate.name], results=outcome.results)
        candidate.receive(outcome)
        self._journal.add(candidate.name, candidate.outcome)
        self._report(candidate.config, candidate.outcome)
        if not candidate.outcome.has_failed:
            self._passed.append(candidate)
            if outcome.results and self._options.judge == "peers":
                self._ballots[candidate.trial.family].cast(candidate, outcome.results)
            elif outcome.results:
                candidate.probe_failure = candidate.trial.mismatch(PROBE, outcome.results)
        if candidate.outcome.works:
            self._bar.set_postfix_str(f"best {ranking.ranked(self._working, outcome.hardware)[0].outcome}", False)
        self._bar.update()

    def _report(self, config: Config, outcome: Outcome, stage: str = "") -> None:
        logger.info("%s%s: %s", stage, config, outcome)
        if outcome.has_failed:
            self._failures.append((config, outcome.reason))

    def _fastest(self) -> Winner | None:
        while finalists := ranking.finalists(self._working):
            # What an earlier run measured is checked again, since the reference or the machine may have changed.
            is_unsure = len(ranking.kinds(finalists)) > 1 or any(c.name in self._journal.earlier for c in finalists)
            # The best may have been cut short for being slower than one that then proved wrong.
            is_unsure |= finalists[0].outcome.verdict == "dropped"
            if is_unsure or (len(finalists) > 1 and not self._is_late):
                for candidate, outcome in zip(finalists, self._final(finalists), strict=True):
                    candidate.receive(outcome)
                    self._report(candidate.config, candidate.outcome, "in the final, ")
            if standing := [candidate for candidate in finalists if candidate.outcome.works]:
                return ranking.winner(standing)
        return None

    def _final(self, finalists: list[Candidate]) -> list[Outcome]:
        jobs = [replace(c.job, rules=replace(c.job.rules, returns_results=c.trial.checks_here)) for c in finalists]
        kinds = ranking.kinds(finalists)
        if any(candidate.trial.has_addresses for candidate in finalists):
            return final(jobs, measure_in_place)
        executor = self._executor
        with suppress(DeviceError):
            if len(kinds) > 1 and self._site.hardware() in kinds:  # The kernel is taken to be for machines like this.
                executor = self._local
        return executor.submit(final, jobs, measure).result()
