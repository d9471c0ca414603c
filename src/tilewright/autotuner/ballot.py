"""With no reference, the candidates vote on the result: the majority is right or, in a tie, the first."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tilewright.autotuner.measurement import Results
from tilewright.autotuner.ranking import Candidate
from tilewright.autotuner.rounding import Rounding, allowance, rounding_of
from tilewright.ir.operators import Array
from tilewright.tuning.comparison import Mismatch, Tolerance, compare


class _Question(NamedTuple):
    """One result, on one kind of inputs."""

    inputs: str
    result: str


@dataclass(eq=False)
class _Answer:
    """The values of the first candidate that gave them, and how they differ from each earlier answer."""

    values: Array
    rounding: Rounding
    differences: dict[_Answer, str] = field(default_factory=dict)


class Ballot:
    """For candidates that run on the same values. Only one copy of each distinct answer is kept."""

    def __init__(self, tolerance: Tolerance) -> None:
        self._tolerance = tolerance
        self._answers: dict[_Question, list[_Answer]] = defaultdict(list)
        self._inputs: list[set[str]] = []
        self._votes: dict[Candidate, dict[_Question, _Answer]] = {}

    def cast(self, candidate: Candidate, results: Results) -> None:
        rounding = rounding_of(candidate.job.recipe)
        self._inputs.append(set(results))
        self._votes[candidate] = {
            (question := _Question(inputs, name)): self._answer(question, _Answer(values, rounding))
            for inputs, named in results.items()
            for name, values in named.items()
        }

    def _answer(self, question: _Question, new: _Answer) -> _Answer:
        for known in self._answers[question]:
            if new.values.dtype == known.values.dtype and np.array_equal(new.values, known.values):  # The quick way.
                return known
            names = f"on {question.inputs}, {question.result} of one", "the other's"
            try:
                defaults = allowance(new.rounding, known.rounding, known.values)
                compare(new.values, known.values, self._tolerance, defaults, names)
            except Mismatch as error:
                new.differences[known] = error.problem
            else:
                return known
        self._answers[question].append(new)
        return new

    def questions(self) -> list[_Question]:
        """Those that mean the same to all. A workspace whose shape depends on the candidate is not among them."""

        def is_fair(question: _Question) -> bool:
            types = {(answer.values.shape, answer.values.dtype) for answer in self._answers[question]}
            declared = {str(candidate.trial.types.get(question.result)) for candidate in self._votes}
            all_ran = all(question.inputs in ran for ran in self._inputs)
            return len(types) == len(declared) == 1 and all_ran

        return list(filter(is_fair, self._answers))

    def dissenters(self) -> Iterator[tuple[Candidate, str]]:
        """Each candidate that lost, and why. An incumbent is right however many differ from it."""
        questions, parties = self.questions(), defaultdict[tuple[_Answer | None, ...], list[Candidate]](list)
        for candidate in sorted(self._votes, key=lambda candidate: candidate.number):
            parties[tuple(map(self._votes[candidate].get, questions))].append(candidate)

        def standing(answers: tuple[_Answer | None, ...]) -> tuple[bool, bool, int]:
            """A group of only repeated candidates has no timing, so it cannot win."""
            party = parties[answers]
            return party[0].is_incumbent, any(c.outcome.verdict != "repeated" for c in party), len(party)

        right = max(parties, key=standing)
        first, *others = parties.pop(right)
        winners = f"{first.config} and {len(others)} more" if others else str(first.config)
        for answers, party in parties.items():
            reason = f"its results differ from those of {winners}: {_difference(questions, answers, right)}"
            yield from ((candidate, reason) for candidate in party)


def _difference(questions: Sequence[_Question], ours: Sequence[_Answer | None], right: Sequence[_Answer | None]) -> str:
    question, a, b = next(row for row in zip(questions, ours, right, strict=True) if row[1] is not row[2])
    if a is None or b is None:
        return f"only one of them writes {question.result}"
    return a.differences.get(b) or b.differences[a]
