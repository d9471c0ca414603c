"""One comparison: how it is described, checked and timed."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from tilewright.errors import KernelError
from tilewright.profiling.timing import Rival, in_rounds, let_blas_sleep
from tilewright.runtime.arrays import as_torch, host_view

TOLERANCES = {"float32": 2e-5, "complex64": 2e-6, "float16": 2e-3, "bfloat16": 1.6e-2, "int32": 0}
"""Relative to the largest element of the float64 result."""


@dataclass(frozen=True)
class Contest:
    """A case with its data."""

    ours: Callable[[], Any]
    reference: Callable[[], Any]
    peers: list[Rival]
    flops: float = 0
    bytes: float = 0
    dtype: str = "float32"


@dataclass(frozen=True)
class Case:
    operator: str
    name: str
    prepare: Callable[[], Contest]


@dataclass(frozen=True)
class Result:
    """`ratio` is the fastest peer's time over ours: the rounds' median, between `lowest` and `highest`."""

    operator: str
    name: str
    seconds: float
    rate: float
    unit: str
    peer: str | None
    peer_seconds: dict[str, float]
    ratio: float | None
    lowest: float | None
    highest: float | None
    share_of_limit: float


@cache
def optional(module: str) -> Any:
    """A peer's module, or None if it is not installed."""
    try:
        return import_module(module)
    except ImportError:
        return None


def noise(*shape: int, dtype: str = "float32") -> Any:
    import_module("ml_dtypes")
    values = np.random.default_rng(shape).random(shape, np.float32) * 2 - 1
    return (values * 127 if dtype == "int8" else values).astype(dtype)


def tensors(*arrays: Any) -> list[Any]:
    """The same memory, for PyTorch."""
    return list(map(as_torch, arrays))


def run(case: Case, limit: Callable[[Contest], float], rounds: int, slice_seconds: float) -> Result:
    contest = case.prepare()
    _check(case, contest.ours(), contest.reference())
    let_blas_sleep()
    peers = contest.peers
    if len(peers) > 1:  # One that is far behind would only use up time.
        first = [times[0] for times in in_rounds(peers, 1, 0)]
        peers = [peer for peer, seconds in zip(peers, first, strict=True) if seconds < 4 * min(first)]
    ours, *theirs = in_rounds([Rival("Tilewright", contest.ours), *peers], rounds, slice_seconds)
    timings = {peer.name: times for peer, times in zip(peers, theirs, strict=True)}
    medians = {name: statistics.median(times) for name, times in timings.items()}
    fastest = min(medians, key=medians.__getitem__, default=None)
    ratios = [their / our for our, their in zip(ours, timings[fastest], strict=True)] if fastest else []
    seconds = statistics.median(ours)
    rate = (contest.flops or contest.bytes) / seconds
    return Result(
        case.operator,
        case.name,
        seconds,
        rate / 1e9,
        "GFLOP/s" if contest.flops else "GB/s",
        fastest,
        medians,
        statistics.median(ratios) if ratios else None,
        min(ratios, default=None),
        max(ratios, default=None),
        rate / limit(contest),
    )


def _check(case: Case, found: Any, expected: Any) -> None:
    for ours, exact in zip(*((x if isinstance(x, tuple) else (x,)) for x in (found, expected)), strict=True):
        ours = host_view(ours)
        error, allowed = (
            np.abs(ours.astype(exact.dtype) - exact).max(),
            TOLERANCES[ours.dtype.name] * np.abs(exact).max(),
        )
        if not error <= allowed:
            raise KernelError(
                f"{case.operator} {case.name} is off by {error:.3g}, where {allowed:.3g} is allowed",
                "Please report this.",
            )
