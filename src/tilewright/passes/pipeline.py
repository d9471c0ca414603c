"""The passes that know no target, in order."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from tilewright.analysis.cost import total
from tilewright.analysis.facts import Facts
from tilewright.analysis.lookahead import fetches_ahead
from tilewright.analysis.simplify import simplify_function
from tilewright.ir import build
from tilewright.ir.report import Report
from tilewright.ir.schedule import Schedule
from tilewright.ir.statements import Attach, For, Function, Launch, ScheduleBarrier, Stmt
from tilewright.ir.traversal import rewrite_statements, walk
from tilewright.passes.cache_policy import assign_cache_policies, drop_idle_hints
from tilewright.passes.canonicalize import canonicalize, remove_dead_code
from tilewright.passes.expose_guards import expose_guards
from tilewright.passes.flatten import coalesce
from tilewright.passes.manager import Pass, run_passes
from tilewright.passes.orient_tiles import orient_tiles
from tilewright.passes.read_in_place import read_in_place
from tilewright.passes.software_pipeline import Form, asynchronous, carry_counters, software_pipeline


def opening_passes(schedule: Schedule, report: Report) -> list[Pass]:
    """What every target starts with."""
    return [
        canonicalize,
        partial(drop_idle_hints, report=report),
        partial(read_in_place, report=report, between_tiles=True),
        remove_dead_code,
        partial(orient_tiles, report=report),
        partial(override_stages, stages=schedule.num_stages),
        expose_guards,
        partial(assign_cache_policies, schedule=schedule, report=report),
    ]


def scheduling_passes(schedule: Schedule, report: Report, form: Form = asynchronous) -> list[Pass]:
    """The opening, and then explicit pipelines, for a target that can copy asynchronously."""
    return [
        *opening_passes(schedule, report),
        *[partial(coalesce, report=report)] * schedule.coalesce,
        partial(count_fills, report=report),
        partial(software_pipeline, report=report, form=form),
        simplify_function,
        carry_counters,
        remove_dead_code,
    ]


def fast_variant(function: Function) -> Function:
    """Assume that no written tensor overlaps another. A launcher cannot test that of one at a raw address."""
    return replace(function, disjoint=not any(isinstance(stmt, Attach) for stmt in walk(function.body)))


def scheduled_form(function: Function, schedule: Schedule) -> Function:
    return run_passes(fast_variant(function), scheduling_passes(schedule, Report(function.name, "")))


def drop_schedule_barriers(function: Function, report: Report) -> Function:
    """For a target that leaves the order of instructions to others."""

    def rule(stmt: Stmt) -> list[Stmt]:
        if not isinstance(stmt, ScheduleBarrier):
            return [stmt]
        report.note(stmt, "ignored", "`T.schedule_barrier`: only AMD GPUs' instructions are put in order")
        return []

    return replace(function, body=rewrite_statements(function.body, rule))


def override_stages(function: Function, stages: int | None) -> Function:
    def rule(stmt: Stmt) -> list[Stmt]:
        return [replace(stmt, num_stages=stages) if isinstance(stmt, For) and stmt.num_stages is not None else stmt]

    return function if stages is None else replace(function, body=rewrite_statements(function.body, rule))


def count_fills(function: Function, report: Report) -> Function:
    """Report how often a block starts a pipeline from empty."""
    for launch in walk(function.body):
        if isinstance(launch, Launch) and any(map(fetches_ahead, walk(launch.body))):
            fills = total(
                launch.body, lambda stmt: build.index(int(fetches_ahead(stmt))), Facts().counting(launch.counters)
            )
            report.measure(launch, pipeline_fills_per_block=fills)
    return function
