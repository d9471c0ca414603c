"""Chooses among measured candidates, and never compares times from unlike machines."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tilewright.tuning.candidates import Config
from tilewright.tuning.measurement import GIVEN, Job, Outcome
from tilewright.tuning.problem import Winner
from tilewright.tuning.trials import Trial

_FINALISTS, _CLOSE_FACTOR = 3, 1.15
_WORTHWHILE_FACTOR = 1.03
"""How much faster than an incumbent a candidate must be."""


@dataclass(eq=False)
class Candidate:
    """`number` is its place among the configs. A probe has inputs that the caller did not give."""

    config: Config
    number: int
    job: Job
    trial: Trial
    is_incumbent: bool
    name: str
    outcome: Outcome = field(init=False)
    probe_failure: Outcome | None = None

    def receive(self, outcome: Outcome) -> None:
        """Applies the caller's own check, if there is one."""
        failure = outcome.results and self.trial.checks_here and self.trial.mismatch(GIVEN, outcome.results)
        self.outcome = failure or replace(outcome, results=None)


def kinds(candidates: Sequence[Candidate]) -> list[str]:
    return sorted({candidate.outcome.hardware for candidate in candidates})


def ranked(candidates: Sequence[Candidate], hardware: str) -> list[Candidate]:
    alike = (candidate for candidate in candidates if candidate.outcome.hardware == hardware)
    return sorted(alike, key=lambda candidate: candidate.outcome.milliseconds)


def finalists(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Each kind of machine sends its fastest, and those so close to it that noise could have decided."""
    chosen = []
    for order in (ranked(candidates, kind) for kind in kinds(candidates)):
        close = [c for c in order if c.outcome.milliseconds <= order[0].outcome.milliseconds * _CLOSE_FACTOR]
        chosen += [c for place, c in enumerate(order) if place < min(len(close), _FINALISTS) or c.is_incumbent]
    return chosen


def winner(candidates: Sequence[Candidate]) -> Winner:
    (hardware,) = kinds(candidates)
    best = min(candidates, key=lambda c: c.outcome.milliseconds / _WORTHWHILE_FACTOR**c.is_incumbent)
    ref_latency = next((c.outcome.milliseconds for c in candidates if c.is_incumbent), best.trial.ref_latency)
    return Winner(best.config, best.outcome.milliseconds, ref_latency, hardware)
