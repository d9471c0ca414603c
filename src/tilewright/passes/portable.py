"""The passes that know no target, in order."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

from tilewright.analysis.cost import total
from tilewright.analysis.facts import Facts, launches_with_facts
from tilewright.analysis.roles import is_explicit
from tilewright.analysis.simplify import simplify_function
from tilewright.ir import build
from tilewright.ir.concurrency import BulkLoad, MBarrierArrive, MBarrierExpect, SetMaxRegisters
from tilewright.ir.report import Report
from tilewright.ir.schedule import Schedule
from tilewright.ir.statements import Async, Attach, Block, For, Function, Group, Pipeline, ScheduleBarrier, Stmt, Wait
from tilewright.ir.traversal import rewrite_statements, walk
from tilewright.passes.cache_policy import assign_cache_policies, drop_idle_hints
from tilewright.passes.canonicalize import canonicalize, remove_dead_code
from tilewright.passes.expose_guards import expose_guards
from tilewright.passes.expose_waits import expose_waits
from tilewright.passes.flatten import flatten_loops
from tilewright.passes.manager import Pass, named_after, on_launches, run_passes
from tilewright.passes.order_roles import order_roles
from tilewright.passes.orient_tiles import orient_tiles
from tilewright.passes.read_in_place import read_in_place
from tilewright.passes.software_pipeline import AsyncStages, form_pipelines, lower_pipelines


def opening_passes(schedule: Schedule, report: Report) -> list[Pass]:
    """What every target starts with."""
    return [
        on_launches(expose_waits, report),
        order_roles,
        canonicalize,
        partial(drop_idle_hints, report=report),
        unless_explicit(partial(read_in_place, report=report, between_tiles=True)),
        remove_dead_code,
        unless_explicit(partial(orient_tiles, report=report)),
        partial(override_stages, stages=schedule.num_stages),
        unless_explicit(expose_guards),
        partial(assign_cache_policies, schedule=schedule, report=report),
    ]


def scheduling_passes(schedule: Schedule, report: Report) -> list[Pass]:
    return [*opening_passes(schedule, report), *pipelining_passes(schedule, report)]


def pipelining_passes(schedule: Schedule, report: Report) -> list[Pass]:
    """They make `Pipeline` nodes, for a target that can copy asynchronously."""
    return [
        unless_explicit(partial(flatten_loops, schedule=schedule, report=report)),
        partial(form_pipelines, report=report),
        simplify_function,
        remove_dead_code,
    ]


def unless_explicit(rewrite: Pass) -> Pass:
    """For a pass that takes source order to be the order in which things happen."""
    return named_after(rewrite, lambda function: function if is_explicit(function.body) else rewrite(function))


def on_the_spot(body: Block, stays: Callable[[Stmt], bool] = lambda stmt: False) -> Block:
    """Finish asynchronous work where it starts, which is one legal timing, but for what `stays`."""

    def rule(stmt: Stmt) -> Iterable[Stmt]:
        if isinstance(stmt, MBarrierArrive) and not stays(stmt):
            return [replace(stmt, size=build.ZERO)]
        if not isinstance(stmt, Async | BulkLoad | Wait | MBarrierExpect | SetMaxRegisters) or stays(stmt):
            return [stmt]
        return stmt.body if isinstance(stmt, Group) else []

    return rewrite_statements(body, rule)


def lower_to_async_groups(function: Function) -> Function:
    return replace(function, body=lower_pipelines(function.body, Facts(), lambda loop: AsyncStages(loop).schedule()))


def fast_variant(function: Function) -> Function:
    """Assume that no written tensor overlaps another. A launcher cannot test that of one at a raw address."""
    return replace(function, disjoint=not any(isinstance(stmt, Attach) for stmt in walk(function.body)))


def scheduled_form(function: Function, schedule: Schedule) -> Function:
    """The program with its pipelines lowered to `Async` groups, for display. No target compiles this form."""
    passes = scheduling_passes(schedule, Report(function.name, ""))
    return run_passes(fast_variant(function), [*passes, lower_to_async_groups, remove_dead_code])


def drop_schedule_barriers(function: Function, report: Report) -> Function:
    """Removes the barriers, on a target that leaves the order of instructions to others."""

    def rule(stmt: Stmt) -> list[Stmt]:
        if not isinstance(stmt, ScheduleBarrier):
            return [stmt]
        report.note(stmt, "ignored", "`T.schedule_barrier`: only AMD GPUs' instructions are put in order")
        return []

    return replace(function, body=rewrite_statements(function.body, rule))


def override_stages(function: Function, stages: int | None) -> Function:
    """Give every pipelined loop `stages`, if that is not None."""
    return function if stages is None else replace(function, body=with_stage_counts(function.body, lambda _: stages))


def with_stage_counts(body: Block, change: Callable[[int], int]) -> Block:
    def rule(stmt: Stmt) -> Iterator[Stmt]:
        if isinstance(stmt, For) and stmt.num_stages is not None:
            stmt = replace(stmt, num_stages=change(stmt.num_stages))
        yield stmt

    return rewrite_statements(body, rule)


def count_fills(function: Function, schedule: Schedule, report: Report) -> None:
    """How often a block of the scheduled form starts a pipeline from empty."""
    if not any(isinstance(stmt, For) and stmt.num_stages is not None for stmt in walk(function.body)):
        return
    scheduled = run_passes(fast_variant(function), scheduling_passes(schedule, Report(function.name, "")))
    for launch, _ in launches_with_facts(scheduled.body, Facts()):
        facts = Facts().counting(launch.counters)
        if fills := total(launch.body, lambda stmt: build.index(int(isinstance(stmt, Pipeline))), facts):
            report.measure(launch, pipeline_fills_per_block=fills)
