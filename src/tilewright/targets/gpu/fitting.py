"""What a launch gives up, step by step, until its tiles fit in shared memory."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

from tilewright.analysis.roles import is_explicit
from tilewright.errors import Location
from tilewright.ir import statements as s
from tilewright.ir.printer import format_function
from tilewright.ir.report import Report
from tilewright.ir.schedule import MAX_STAGES
from tilewright.ir.traversal import rewrite_launches, walk
from tilewright.passes.portable import with_stage_counts
from tilewright.passes.shorten_lives import shorten_lives
from tilewright.targets.gpu.context import Fit
from tilewright.targets.gpu.split_gemms import split_gemms

Fits = Mapping[Location | None, Fit]
"""By the place of a launch in the source."""


def tighter_fits(function: s.Function, place: Location | None, limit: int) -> Iterator[Fit]:
    """For the launches that are made at one place. A way of splitting that changes nothing further is left out."""
    asked = max(_stages(stmt) for stmt in walk(function.body) if isinstance(stmt, s.Launch) and stmt.location == place)
    seen: set[tuple[str, bool, int | None]] = set()
    for fit in _fits(asked, limit):
        text = format_function(fit_launches(function, {place: fit}, Report("", "")))
        if (outcome := (text, fit.saves_shared_memory, fit.room_for_tiles)) not in seen:
            seen.add(outcome)
            yield fit


def _fits(asked: int, limit: int) -> Iterator[Fit]:
    """From the least loss of speed to the most, for a launch that has `asked` for so many stages."""
    double = min(asked, 2)
    for stages in range(asked, 0, -1):
        if stages < double:
            yield Fit(double, True, limit // 2)
        if stages < asked:
            yield Fit(stages)
        yield Fit(stages, True)
    for rereads in (False, True):
        for part_bytes in (limit // 2, limit // 4, limit // 8):
            yield from (Fit(stages, True, part_bytes, rereads) for stages in range(double, 0, -1))
    for room in (limit, limit - limit // 64, limit // 2, 0):  # Barriers take some of it too.
        yield Fit(1, True, limit // 4, True, room)


def _stages(launch: s.Launch) -> int:
    return min(max((loop.num_stages or 1 for loop in _pipelined(launch)), default=1), MAX_STAGES)


def _pipelined(launch: s.Launch) -> list[s.For]:
    return [stmt for stmt in walk(launch.body) if isinstance(stmt, s.For) and stmt.num_stages]


def fit_launches(function: s.Function, fits: Fits, report: Report) -> s.Function:
    """An author's own schedule is never rearranged."""
    may_rearrange = not is_explicit(function.body)

    def rewrite(launch: s.Launch) -> s.Launch:
        fit = fits.get(launch.location, Fit())
        launch = _limit_stages(launch, fit.stages, report)
        if may_rearrange and fit.saves_shared_memory:
            launch = shorten_lives(launch)
        return split_gemms(launch, function, fit, report) if may_rearrange and fit.part_bytes else launch

    return rewrite_launches(function, rewrite) if fits else function


def _limit_stages(launch: s.Launch, most: int, report: Report) -> s.Launch:
    if (asked := _stages(launch)) <= most:
        return launch
    text = f"{asked} stages do not fit in shared memory, so at most {most} are used"
    report.warn(max(_pipelined(launch), key=lambda loop: loop.num_stages or 0), "stages", text, "Use smaller tiles.")
    return replace(launch, body=with_stage_counts(launch.body, partial(min, most)))
