"""From tile IR to a program for one architecture."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial

from tilewright.analysis.dependences import Dependences
from tilewright.analysis.facts import Facts, launches_with_facts
from tilewright.config import timed
from tilewright.errors import CompileError, Location
from tilewright.ir import statements as s
from tilewright.ir.effects import regions_touched
from tilewright.ir.expressions import Buffer, Var
from tilewright.ir.report import Report
from tilewright.ir.schedule import Schedule
from tilewright.ir.traversal import (
    allocated,
    bound_variables,
    replaced,
    rewrite_launches,
    used_variables,
    walk,
)
from tilewright.passes.fold_clears import fold_clears
from tilewright.passes.manager import Pass, named_after, on_launches, run_passes
from tilewright.passes.merge_aliases import specialize
from tilewright.passes.portable import drop_schedule_barriers, opening_passes, pipelining_passes, unless_explicit
from tilewright.passes.separate_operands import separate_operands
from tilewright.targets.gpu.abandon_waits import abandon_waits
from tilewright.targets.gpu.alignment import Variant
from tilewright.targets.gpu.block_order import order_blocks
from tilewright.targets.gpu.block_size import resize_block
from tilewright.targets.gpu.context import Architecture, Context, Fit, LaunchPass
from tilewright.targets.gpu.emitter import Messages
from tilewright.targets.gpu.entry import TICKET_BYTES, draws_tickets, emit_kernel
from tilewright.targets.gpu.fitting import Fits, fit_launches, tighter_fits
from tilewright.targets.gpu.grid import start_grid
from tilewright.targets.gpu.nodes import Fault
from tilewright.targets.gpu.place_warps import fill_warps
from tilewright.targets.gpu.program import RECORDS, TICKETS, Kernel, Parameter, Program
from tilewright.targets.gpu.scratch import blocks_at_once, check_arrays, place_temporaries, scratch_tensors
from tilewright.targets.gpu.shared_memory import SharedMemoryError, shared_bytes
from tilewright.targets.llvm.builder import Module


def compile_program(
    function: s.Function, architecture: Architecture, schedule: Schedule, variant: Variant, target: str
) -> Program:
    """A launch that runs out of shared memory is compiled again with a tighter `Fit`."""
    function = specialize(function, overlapping=variant.overlapping, aliases=variant.aliases)
    opening_report = Report(function.name, target)
    first = [] if architecture.orders_instructions else [partial(drop_schedule_barriers, report=opening_report)]
    function = run_passes(function, [*first, *opening_passes(schedule, opening_report)])
    untried = cache(partial(tighter_fits, function, limit=architecture.max_shared_bytes))
    fits: dict[Location | None, Fit] = {}
    while True:
        report = opening_report.copy()
        fitted = run_passes(function, [partial(fit_launches, fits=fits, report=report)])
        try:
            return _compile(fitted, architecture, schedule, variant, report, fits)
        except SharedMemoryError as error:
            if not (fit := next(untried(error.location), None)):
                raise CompileError(error.problem, error.remedy, error.location) from None
            fits[error.location] = fit
            architecture = architecture if fit.room_for_tiles is None else architecture.for_tiles_in_scratch()


def _compile(
    function: s.Function, architecture: Architecture, schedule: Schedule, variant: Variant, report: Report, fits: Fits
) -> Program:
    scheduling = [*pipelining_passes(schedule, report), unless_explicit(fold_clears), separate_operands]
    scheduled = run_passes(function, scheduling)
    shaping = [
        on_launches(order_blocks, report),
        on_launches(place_temporaries),
        on_launches(resize_block, architecture, report),
        on_launches(fill_warps, architecture),
    ]
    shaped = run_passes(scheduled, [abandon_waits, *shaping])
    # To one launch, a tensor that only other launches write is constant.
    launches = (launch for launch, _ in launches_with_facts(shaped.body, Facts()))
    each_alone = [Dependences.of(replace(shaped, body=s.Block([launch]))) for launch in launches]

    def contexts(function: s.Function) -> Iterator[Context]:
        for (launch, facts), dependences in zip(launches_with_facts(function.body, Facts()), each_alone, strict=True):
            with_scratch = replace(dependences, written=dependences.written.union(scratch_tensors(launch.body)))
            settings = architecture, variant, schedule, report, with_scratch, fits.get(launch.location, Fit())
            yield Context(function, launch, facts.counting(launch.counters), *settings)

    def over_launches(rewrite: LaunchPass) -> Pass:
        def run(function: s.Function) -> s.Function:
            bodies = {context.launch: rewrite(context.launch.body, context) for context in contexts(function)}
            return rewrite_launches(function, lambda launch: replace(launch, body=bodies[launch]))

        return named_after(rewrite, run)

    def arrange(function: s.Function) -> s.Function:
        launches = {context.launch: architecture.arrange(context) for context in contexts(function)}
        return rewrite_launches(function, launches.__getitem__)

    shaped = run_passes(shaped, [arrange])
    lowered = list(contexts(run_passes(shaped, map(over_launches, architecture.passes()))))
    module, messages = Module(), Messages()
    kernels: dict[s.Launch, Kernel] = {}
    starts: dict[s.Stmt, s.Stmt] = {}
    earlier = (launches_with_facts(form.body, Facts()) for form in (scheduled, shaped))
    for number, (context, (original, facts), (unlowered, _)) in enumerate(zip(lowered, *earlier, strict=True)):
        launch, name = context.launch, re.sub(r"\W|^(?=\d)", "_", function.name, flags=re.ASCII) + "_kernel"
        name += f"_{number}" if len(lowered) > 1 else ""
        check_arrays(launch, architecture)
        size = max(shared_bytes(launch.body), TICKET_BYTES if draws_tickets(launch) else 0)
        kernel = Kernel(name, launch.threads, size, (), scratch_tensors(launch.body), launch.progress)
        starts[original], started, first_block = start_grid(original, blocks_at_once(kernel, context), facts)
        parameters = [*_parameters(unlowered, launch.body, shaped), *kernel.workspace]
        parameters += [*first_block.variables, *architecture.extra_parameters(launch.body)]
        parameters += [TICKETS] if draws_tickets(launch) else []
        instructions = architecture.instructions(module, name, parameters, context)
        with timed("emitting LLVM IR"):
            emit_kernel(first_block, parameters, instructions, context, messages)
        kernels[started] = replace(kernel, parameters=tuple(parameters))
        report.measure(original, threads=launch.threads, shared_bytes=size)
        if schedule.instruction_order != "auto" and not architecture.orders_instructions:
            report.note(launch, "ignored", "`instruction_order`: this GPU's own assembler orders the instructions")
        if launch.progress == "serial":
            text = "one block of threads runs the blocks, one after another"
            report.warn(launch, "in order", text, "Avoid copies that overlap themselves.")
    assembly, llvm = architecture.generate(module, kernels, schedule, report)
    host = s.Block(replaced(stmt, starts) for stmt in scheduled.body)
    return Program(assembly, llvm, host, kernels, messages.assertions, messages.prints, report)


def _parameters(launch: s.Launch, lowered: s.Block, function: s.Function) -> list[Parameter]:
    """The tensors and scalars that a launch takes from outside, those of the function first and in its order."""
    buffers = dict.fromkeys(
        r.buffer for stmt in walk(launch.body) for r in regions_touched(stmt) if r.buffer.space == "global"
    )
    extents = (extent for buffer in buffers for extent in (*buffer.shape, *(buffer.strides or ())))
    scalars = used_variables([launch]).union(*(extent.variables for extent in extents)) - bound_variables([launch])
    own = set(allocated(launch.body))
    tensors = [buffer.memory for buffer in buffers if buffer.memory not in own]
    names: list[Buffer | Var] = [*tensors, *sorted(scalars, key=lambda var: (var.serial, var.name))]
    if any(isinstance(stmt, Fault | s.Print) for stmt in walk(lowered)):
        names.append(RECORDS)
    return [*dict.fromkeys([*(param for param in function.params if param in names), *names])]
