"""Times rivals in turns, so that a noisy machine treats them alike."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

_BLAS_SPIN_SECONDS = 0.15


@dataclass(frozen=True)
class Rival:
    name: str
    call: Callable[[], object]
    lingers: bool = False
    """Whether its threads spin long after a call, as OpenBLAS's do, and would take cores from the next rival."""


def in_turns(rivals: Sequence[Rival], rounds: int, turn_seconds: float, batch: int = 1) -> list[list[float]]:
    """For each rival and round, the median seconds per call within its turn."""
    turns = [[_turn(rival, turn_seconds, batch) for rival in rivals] for _ in range(rounds)]
    return [list(times) for times in zip(*turns, strict=True)]


def let_blas_sleep() -> None:
    time.sleep(_BLAS_SPIN_SECONDS)


def _turn(rival: Rival, seconds: float, batch: int) -> float:
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < 2 or time.perf_counter() < deadline:
        start = time.perf_counter()
        for _ in range(batch):
            rival.call()
        times.append((time.perf_counter() - start) / batch)
    if rival.lingers:
        let_blas_sleep()
    return statistics.median(times[1:])  # The first call wakes the threads.
