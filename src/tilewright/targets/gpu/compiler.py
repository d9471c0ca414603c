"""From tile IR to a program for one architecture."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import partial

from tilewright.analysis.dependences import Dependences
from tilewright.analysis.facts import Facts, launches_with_facts
from tilewright.errors import CompileError
from tilewright.ir import statements as s
from tilewright.ir.effects import regions_touched
from tilewright.ir.expressions import Buffer, Var
from tilewright.ir.report import Report
from tilewright.ir.schedule import MAX_STAGES, Schedule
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
from tilewright.passes.portable import drop_schedule_barriers, override_stages, scheduling_passes, unless_explicit
from tilewright.passes.separate_operands import separate_operands
from tilewright.targets.gpu.abandon_waits import abandon_waits
from tilewright.targets.gpu.alignment import Variant
from tilewright.targets.gpu.context import Architecture, Context, LaunchPass
from tilewright.targets.gpu.emitter import Messages
from tilewright.targets.gpu.grid import (
    TICKET_BYTES,
    allocate_workspace,
    draws_tickets,
    emit_kernel,
    fill_warps,
    rasterize,
    start_grid,
)
from tilewright.targets.gpu.nodes import Fault
from tilewright.targets.gpu.program import MAX_BLOCKS, RECORDS, TICKETS, Kernel, Parameter, Program
from tilewright.targets.gpu.shared_memory import SharedMemoryError, shared_bytes, tile_bytes
from tilewright.targets.llvm.builder import new_module

_LARGEST_IN_REGISTERS = 64


def compile_program(
    function: s.Function, architecture: Architecture, schedule: Schedule, variant: Variant, target: str
) -> Program:
    """Where shared memory runs out, the optional uses of it go first, and then one stage after another."""
    function = specialize(function, overlapping=variant.overlapping, aliases=variant.aliases)
    loops = [stmt for stmt in walk(function.body) if isinstance(stmt, s.For) and stmt.num_stages is not None]
    wishes = (loop.num_stages or 0 if schedule.num_stages is None else schedule.num_stages for loop in loops)
    asked = min(max(wishes, default=0), MAX_STAGES)
    attempts = [
        (stages, saves_shared_memory) for stages in range(max(asked, 1), 0, -1) for saves_shared_memory in (False, True)
    ]
    for stages, saves_shared_memory in attempts:
        report = Report(function.name, target)
        if stages < asked:
            text = f"{asked} stages do not fit in shared memory, so at most {stages} are used"
            report.warn(max(loops, key=lambda loop: loop.num_stages or 0), "stages", text, "Use smaller tiles.")
        try:
            limited = override_stages(function, schedule.num_stages, stages)
            return _compile(
                limited, architecture, replace(schedule, num_stages=None), variant, report, saves_shared_memory
            )
        except SharedMemoryError as error:
            failure = error
    raise CompileError(failure.problem, failure.remedy, failure.location)


def _compile(
    function: s.Function,
    architecture: Architecture,
    schedule: Schedule,
    variant: Variant,
    report: Report,
    saves_shared_memory: bool,
) -> Program:
    opening = [] if architecture.orders_instructions else [partial(drop_schedule_barriers, report=report)]
    scheduled = run_passes(
        function, [*opening, *scheduling_passes(schedule, report), unless_explicit(fold_clears), separate_operands]
    )
    shaping = [on_launches(rasterize, report), on_launches(allocate_workspace), on_launches(fill_warps, architecture)]
    shaped = run_passes(scheduled, [abandon_waits, *shaping])
    settings = architecture, variant, schedule, report, Dependences.of(shaped), saves_shared_memory

    def contexts(function: s.Function) -> list[Context]:
        launches = launches_with_facts(function.body, Facts())
        return [Context(function, launch, facts.counting(launch.counters), *settings) for launch, facts in launches]

    def over_launches(rewrite: LaunchPass) -> Pass:
        def run(function: s.Function) -> s.Function:
            bodies = {context.launch: rewrite(context.launch.body, context) for context in contexts(function)}
            return rewrite_launches(function, lambda launch: replace(launch, body=bodies[launch]))

        return named_after(rewrite, run)

    lowered = contexts(run_passes(shaped, map(over_launches, architecture.passes())))
    module, messages = new_module(), Messages()
    kernels: dict[s.Launch, Kernel] = {}
    starts: dict[s.Stmt, s.Stmt] = {}
    earlier = (launches_with_facts(form.body, Facts()) for form in (scheduled, shaped))
    for number, (context, (original, facts), (unlowered, _)) in enumerate(zip(lowered, *earlier, strict=True)):
        launch, name = context.launch, re.sub(r"\W", "_", function.name, flags=re.ASCII) + "_kernel"
        name += f"_{number}" if len(lowered) > 1 else ""
        _check_arrays(launch, architecture)
        most = MAX_BLOCKS if launch.progress in ("serial", "coresident") else architecture.most_blocks(launch.threads)
        starts[original], started, first_block = start_grid(original, most, facts)
        parameters = _parameters(unlowered, launch.body, shaped)
        parameters += [*first_block.variables, *architecture.extra_parameters(launch.body)]
        size, workspace = shared_bytes(launch.body), tuple(allocated(launch.setup))
        if draws_tickets(launch):
            parameters, size = [*parameters, TICKETS], max(size, TICKET_BYTES)
        instructions = architecture.instructions(module, name, parameters, context)
        emit_kernel(first_block, parameters, instructions, context, messages)
        kernels[started] = Kernel(name, launch.threads, size, tuple(parameters), workspace, launch.progress)
        report.measure(original, threads=launch.threads, shared_bytes=size)
        if schedule.instruction_order != "auto" and not architecture.orders_instructions:
            report.note(launch, "ignored", "`instruction_order`: this GPU's own assembler orders the instructions")
        if launch.progress == "serial":
            text = "one block of threads runs the blocks, one after another"
            report.warn(launch, "in order", text, "Avoid copies that overlap themselves.")
    assembly, llvm = architecture.generate(module, kernels, schedule, report)
    host = s.Block(replaced(stmt, starts) for stmt in scheduled.body)
    return Program(assembly, llvm, host, kernels, messages.assertions, messages.prints, report)


def _check_arrays(launch: s.Launch, architecture: Architecture) -> None:
    """The small ones are taken to be in registers."""
    sizes = {array: tile_bytes(array) for array in allocated(launch.body) if array.space == "local"}
    name, limit = architecture.name, architecture.max_array_bytes
    if (needed := sum(size for size in sizes.values() if size > _LARGEST_IN_REGISTERS)) > limit:
        raise CompileError(
            f"a thread's arrays take {needed:,} bytes, and on {name} they can take {limit:,}",
            f"Make {max(sizes, key=sizes.__getitem__).name} smaller, or keep it in a tensor.",
            launch.location,
        )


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
