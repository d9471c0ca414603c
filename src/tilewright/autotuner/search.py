"""Traces candidates here, has an executor measure them, and lets the fastest meet in a final."""

from __future__ import annotations

import sys
import time
import uuid
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace

from tqdm import tqdm

from tilewright.autotuner import ranking
from tilewright.autotuner.candidates import Config, digest
from tilewright.autotuner.journal import Journal
from tilewright.autotuner.measurement import Job, Outcome, Rules, final, measure, measure_in_place, standings
from tilewright.autotuner.options import Options
from tilewright.autotuner.problem import Problem, Winner
from tilewright.autotuner.ranking import Candidate
from tilewright.autotuner.time_limits import search_seconds
from tilewright.autotuner.trials import Trial
from tilewright.errors import CompileError, DeviceError
from tilewright.runtime.threads import thread_count
from tilewright.settings import logger
from tilewright.tuning.hardware import Site

_MAX_WORKERS = 8
"""Timing takes turns, so more would mostly wait, each holding memory and perhaps a GPU's context."""
_BYTES_IN_FLIGHT = 1 << 29
_HOPELESS_FACTOR = 5
"""Without `early_stop`, a candidate is still dropped if it is this much slower than the best."""


def search(problem: Problem, options: Options) -> Winner:
    return _Search(problem, options).run()


class _Search:
    def __init__(self, problem: Problem, options: Options) -> None:
        self._problem, self._options, self._id = problem, options, uuid.uuid4().hex
        self._deadline = time.monotonic() + search_seconds()
        self._journal = Journal(digest(problem.kernel, problem.arguments, problem.site, options.timeout))
        self._workers = min(thread_count(), _MAX_WORKERS)
        self._local = ThreadPoolExecutor(self._workers, "tilewright-tuner")
        self._executor = options.executor or self._local
        # Another machine numbers its GPUs in its own way.
        self._site = Site(problem.site.target) if options.executor else problem.site
        self._pending: dict[Future[Outcome], Candidate] = {}
        self._working: list[Candidate] = []
        self._failures: list[tuple[Config, str]] = []
        self._trials: list[Trial] = []
        is_watched = "ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty())
        self._bar = tqdm(
            desc=f"tuning {problem.kernel}",
            total=len(problem.configs),
            unit="candidate",
            leave=False,
            delay=0 if options.progress else 1,
            disable=not (is_watched if options.progress is None else options.progress),
        )

    def run(self) -> Winner:
        seen_here = standings(self._id)
        try:
            self._measure_all()
            winner = self._winner()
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
        if winner is None:
            config, reason = min(self._failures, key=lambda failure: list(self._problem.configs).index(failure[0]))
            raise CompileError(
                f"all {len(self._problem.configs)} candidates failed. The first, {config}: {reason}",
                'Call tw.set_log_level("INFO") to see why each failed.',
            )
        return winner

    @property
    def _is_late(self) -> bool:
        return bool(self._working) and time.monotonic() > self._deadline

    def _measure_all(self) -> None:
        for tried, config in enumerate(configs := self._problem.configs):
            while len(self._pending) >= self._window():
                self._collect()
            if self._is_late:
                message = "tilewright: tuning stopped after %d of %d candidates; TILEWRIGHT_TUNING_SECONDS allows more"
                logger.warning(message, tried, len(configs))
                break
            if not (candidate := self._prepare(config, self._problem.has_incumbent and not tried)):
                continue
            if earlier := self._journal.earlier.get(candidate.name):
                self._record(candidate, earlier)
            elif candidate.trial.has_addresses:
                self._record(candidate, measure_in_place(candidate.job))
            else:
                self._pending[self._executor.submit(measure, candidate.job)] = candidate
                if candidate.is_incumbent:  # So that its copies are known as such, and cannot beat it by luck.
                    self._collect()
        while self._pending:
            self._collect()

    def _window(self) -> int:
        """How many jobs may be out at once. An executor does not say how many workers it has."""
        if self._executor is self._local or not self._trials:
            return self._workers
        return min(max(_BYTES_IN_FLIGHT // len(self._trials[-1].data), 4), 256)

    def _prepare(self, config: Config, is_incumbent: bool) -> Candidate | None:
        problem, options = self._problem, self._options
        try:
            recipe = replace(problem.trace(config), target=problem.site.target)
        except Exception as error:
            self._report(config, Outcome.of_error(error))
            self._bar.update()
            return None
        # A fault in the inputs or the reference is no candidate's, and ends the search.
        signature = recipe.signature()
        if not (trial := next((trial for trial in self._trials if trial.suits(signature)), None)):
            self._trials.append(trial := Trial(signature, problem.site, options, problem.call_inputs(signature)))
        factor = options.early_stop_factor if options.early_stop else _HOPELESS_FACTOR
        tolerances = options.rtol, options.atol, options.max_mismatched_ratio
        rules = Rules(options.warmup, options.rep, options.timeout, factor, tolerances, trial.checks_here)
        job = Job(self._id, self._site, recipe, trial.data, rules, is_exempt=is_incumbent)
        return Candidate(config, job, trial, is_incumbent, recipe.digest())

    def _collect(self) -> None:
        while not (done := wait(self._pending, 0.5, FIRST_COMPLETED).done):
            pass  # An endless wait can miss a Ctrl-C that comes as it starts.
        for future in [future for future in self._pending if future in done]:
            self._record(self._pending.pop(future), future.result())
        if self._is_late:
            self._pending = {future: c for future, c in self._pending.items() if not future.cancel()}

    def _record(self, candidate: Candidate, outcome: Outcome) -> None:
        candidate.receive(outcome)
        self._journal.add(candidate.name, candidate.outcome)
        self._report(candidate.config, candidate.outcome)
        if candidate.outcome.works:
            self._working.append(candidate)
            self._bar.set_postfix_str(f"best {ranking.ranked(self._working, outcome.hardware)[0].outcome}", False)
        self._bar.update()

    def _report(self, config: Config, outcome: Outcome, stage: str = "") -> None:
        logger.info("%s%s: %s", stage, config, outcome)
        if outcome.verdict in ("failed", "died"):
            self._failures.append((config, outcome.reason))

    def _winner(self) -> Winner | None:
        while finalists := ranking.finalists(self._working):
            # What an earlier run measured is checked again, since the reference or the machine may have changed.
            is_unsure = len(ranking.kinds(finalists)) > 1 or any(c.name in self._journal.earlier for c in finalists)
            if is_unsure or (len(finalists) > 1 and not self._is_late):
                for candidate, outcome in zip(finalists, self._final(finalists), strict=True):
                    candidate.receive(outcome)
                    self._report(candidate.config, candidate.outcome, "in the final, ")
            if standing := [candidate for candidate in finalists if candidate.outcome.works]:
                return ranking.winner(standing)
            self._working = [candidate for candidate in self._working if candidate.outcome.works]
        return None

    def _final(self, finalists: list[Candidate]) -> list[Outcome]:
        jobs, kinds = [candidate.job for candidate in finalists], ranking.kinds(finalists)
        if any(candidate.trial.has_addresses for candidate in finalists):
            return final(jobs, measure_in_place)
        executor = self._executor
        with suppress(DeviceError):
            if len(kinds) > 1 and self._site.hardware() in kinds:  # The kernel is taken to be for machines like this.
                executor = self._local
        return executor.submit(final, jobs, measure).result()
