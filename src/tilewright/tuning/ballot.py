"""With no reference, the candidates vote on the result: the majority is right or, in a tie, the first."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tilewright.analysis.coverage import shows_old_contents
from tilewright.ir.effects import regions_read
from tilewright.ir.expressions import Buffer
from tilewright.ir.traversal import walk
from tilewright.profiling.comparison import Mismatch, Tolerance
from tilewright.targets.host.signature import Signature
from tilewright.tuning.measurement import Results, argument_name, output_name
from tilewright.tuning.ranking import Candidate
from tilewright.tuning.rounding import Rounded, compare_rounded, quantized_buffers, rounding_of


class _Question(NamedTuple):
    """One result, on one kind of inputs."""

    inputs: str
    result: str


@dataclass(eq=False)
class _Answer:
    """The values of the first candidate that gave them, and how they differ from each earlier answer."""

    result: Rounded
    differences: dict[_Answer, str] = field(default_factory=dict)


class Ballot:
    """For candidates that run on the same values. Only one copy of each distinct answer is kept."""

    def __init__(self, tolerance: Tolerance) -> None:
        self._tolerance = tolerance
        self._answers: dict[_Question, list[_Answer]] = defaultdict(list)
        self._inputs: list[set[str]] = []
        self._votes: dict[Candidate, dict[_Question, _Answer]] = {}
        self._signatures: dict[Candidate, Signature] = {}

    def cast(self, candidate: Candidate, results: Results) -> None:
        signature = self._signatures[candidate] = candidate.job.recipe.signature()
        rounding, quantized = rounding_of(candidate.job.recipe), quantized_buffers(signature.function)
        self._inputs.append(set(results))
        votes = self._votes[candidate] = {}
        for inputs, named in results.items():
            for name, values in named.items():
                question, is_quantized = _Question(inputs, name), _tensor(signature, name) in quantized
                votes[question] = self._answer(question, _Answer(Rounded(values, rounding, is_quantized)))

    def _answer(self, question: _Question, new: _Answer) -> _Answer:
        for known in self._answers[question]:
            if not (difference := self._compare(question, new.result, known.result)):
                return known
            new.differences[known] = difference
        self._answers[question].append(new)
        return new

    def _compare(self, question: _Question, a: Rounded, b: Rounded) -> str | None:
        """How they differ, if they do."""
        if a.values.dtype == b.values.dtype and np.array_equal(a.values, b.values):  # The quick way.
            return None
        try:
            compare_rounded(a, b, self._tolerance, (f"on {question.inputs}, {question.result} of one", "the other's"))
        except Mismatch as error:
            return error.problem
        return None

    def questions(self) -> list[_Question]:
        """The questions that mean the same to every candidate. A workspace does not, nor a result whose type depends on
        the candidate.
        """

        def is_fair(question: _Question) -> bool:
            types = {(answer.result.values.shape, answer.result.values.dtype) for answer in self._answers[question]}
            declared = {str(candidate.trial.types.get(question.result)) for candidate in self._votes}
            all_ran = all(question.inputs in ran for ran in self._inputs)
            writers = (self._signatures[candidate] for candidate, votes in self._votes.items() if question in votes)
            is_workspace = all(_is_workspace(signature, question.result) for signature in writers)
            return len(types) == len(declared) == 1 and all_ran and not is_workspace

        return list(filter(is_fair, self._answers))

    def _is_partial(self, question: _Question, answer: _Answer) -> bool:
        """Whether it is another answer but for elements left unwritten.

        The other must be proved to write them all. Otherwise it may be the one at fault, by writing too many.
        """
        if len(self._answers[question]) == 1 or self._is_proved_whole(question, answer):
            return False
        initial, values = next(iter(self._votes)).trial.initial(*question), answer.result.values
        if initial is None:
            return False
        for whole in (other.result for other in self._answers[question] if self._is_proved_whole(question, other)):
            completed = answer.result._replace(values=np.where(values == initial, whole.values, values))
            if not self._compare(question, completed, whole):
                return True
        return False

    def _is_proved_whole(self, question: _Question, answer: _Answer) -> bool:
        voters = (self._signatures[c] for c, votes in self._votes.items() if votes.get(question) is answer)
        return any(
            (tensor := _tensor(signature, question.result)) and not shows_old_contents(signature.function, tensor, True)
            for signature in voters
        )

    def dissenters(self) -> Iterator[tuple[Candidate, str]]:
        """Each candidate that lost, and why. An incumbent is right however many differ from it."""
        questions, parties = self.questions(), defaultdict[tuple[_Answer | None, ...], list[Candidate]](list)
        for candidate in sorted(self._votes, key=lambda candidate: candidate.number):
            parties[tuple(map(self._votes[candidate].get, questions))].append(candidate)

        def standing(answers: tuple[_Answer | None, ...]) -> tuple[bool, bool, bool, int]:
            """A group of only repeated candidates has no timing, so it cannot win."""
            party = parties[answers]
            is_whole = not any(
                answer and self._is_partial(q, answer) for q, answer in zip(questions, answers, strict=True)
            )
            return party[0].is_incumbent, any(c.outcome.verdict != "repeated" for c in party), is_whole, len(party)

        right = max(parties, key=standing)
        first, *others = parties.pop(right)
        winners = f"{first.config} and {len(others)} more" if others else str(first.config)
        for answers, party in parties.items():
            reason = f"its results differ from those of {winners}: {_difference(questions, answers, right)}"
            yield from ((candidate, reason) for candidate in party)


def _tensor(signature: Signature, result: str) -> Buffer | None:
    """None for a pointer."""
    named = {argument_name(n): param for n, param in enumerate(signature.inputs) if isinstance(param, Buffer)}
    return (named | {output_name(n): output for n, output in enumerate(signature.outputs)}).get(result)


def _is_workspace(signature: Signature, result: str) -> bool:
    """Whether it is an argument that a kernel with outputs first writes and last reads."""
    tensor = _tensor(signature, result)
    uses = [
        use
        for stmt in walk(signature.function.body)
        for use, regions in (("read", regions_read(stmt)), ("write", stmt.writes))
        if any(region.buffer.memory is tensor for region in regions)
    ]
    return bool(signature.outputs) and tensor in signature.inputs and uses[:1] + uses[-1:] == ["write", "read"]


def _difference(questions: Sequence[_Question], ours: Sequence[_Answer | None], right: Sequence[_Answer | None]) -> str:
    question, a, b = next(row for row in zip(questions, ours, right, strict=True) if row[1] is not row[2])
    if a is None or b is None:
        return f"only one of them writes {question.result}"
    return a.differences.get(b) or b.differences[a]
