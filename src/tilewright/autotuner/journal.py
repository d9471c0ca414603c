"""An unfinished search's results, so that the next run goes on from there."""

from __future__ import annotations

import time
from dataclasses import replace

from tilewright.autotuner.measurement import Outcome
from tilewright.runtime.storage import cache

_SAVING_SECONDS = 5

_in_process: dict[str, dict[str, Outcome]] = {}
"""For a notebook whose disk cache is off."""


class Journal:
    """An entry of the disk cache. It is also saved now and then, for a process that is killed outright.

    A candidate that merely failed is left out: the user may have stopped the search to mend its reference.
    """

    def __init__(self, name: str) -> None:
        self._name, self._key = name, cache.key_for("search", name)
        stored = (self._key and cache.read(self._key)) or {}
        self.earlier = {candidate: Outcome(*row) for candidate, row in stored.items()} | _in_process.get(name, {})
        self._outcomes, self._is_on_disk, self._saved_at = dict(self.earlier), bool(stored), time.monotonic()

    def add(self, candidate: str, outcome: Outcome) -> None:
        if outcome.works or outcome.verdict == "died":
            self._outcomes[candidate] = replace(outcome, results=None)
            if time.monotonic() > self._saved_at + _SAVING_SECONDS:
                self.save()

    def save(self) -> None:
        _in_process[self._name], self._saved_at = self._outcomes, time.monotonic()
        if self._key and (self._outcomes or self._is_on_disk):
            rows = {name: [o.verdict, o.hardware, o.milliseconds, o.reason] for name, o in self._outcomes.items()}
            cache.write(self._key, rows)
            self._is_on_disk = True

    def discard(self) -> None:
        self._outcomes = {}
        self.save()
        _in_process.pop(self._name, None)
