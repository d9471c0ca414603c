"""From tile IR to a program for one architecture."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from tilewright.analysis.dependences import Dependences
from tilewright.analysis.facts import Facts, walk_with_facts
from tilewright.analysis.uniformity import uses_threads
from tilewright.errors import CompileError
from tilewright.ir import statements as s
from tilewright.ir.effects import regions_touched
from tilewright.ir.expressions import Buffer, Var
from tilewright.ir.report import Report
from tilewright.ir.schedule import MAX_STAGES, Schedule
from tilewright.ir.traversal import (
    allocated,
    bound_variables,
    map_blocks,
    rewrite_launches,
    rewrite_statements,
    substitute,
    used_variables,
    walk,
)
from tilewright.passes.fold_clears import fold_clears
from tilewright.passes.manager import Pass, on_launch, run_passes
from tilewright.passes.pipeline import drop_schedule_barriers, fast_variant, scheduling_passes
from tilewright.passes.separate_operands import separate_operands
from tilewright.targets.gpu.aliases import merge_aliases
from tilewright.targets.gpu.alignment import Alignment, Variant
from tilewright.targets.gpu.grid import emit_kernel, rasterize, start_grid
from tilewright.targets.gpu.nodes import Fault
from tilewright.targets.gpu.plan import Architecture, Plan
from tilewright.targets.gpu.program import MAX_BLOCKS, RECORDS, Kernel, Parameter, Program
from tilewright.targets.gpu.records import Messages
from tilewright.targets.gpu.shared_memory import tile_bytes
from tilewright.targets.llvm.builder import new_module

_LARGEST_TEMPORARY = 32 << 10
_LARGEST_IN_REGISTERS = 64


class SharedMemoryError(CompileError):
    pass


def compile_program(
    function: s.Function, architecture: Architecture, schedule: Schedule, variant: Variant, target: str
) -> Program:
    """Where shared memory runs out, the optional uses of it go first, and then one stage after another."""
    merged = merge_aliases(function, dict(variant.aliases)) if variant.aliases else None
    if variant.overlapping and not merged:
        function = rewrite_launches(function, lambda launch: replace(launch, in_order=True))
    else:
        function = fast_variant(merged or function)
    loops = [stmt for stmt in walk(function.body) if isinstance(stmt, s.For) and stmt.num_stages is not None]
    wishes = (loop.num_stages or 0 if schedule.num_stages is None else schedule.num_stages for loop in loops)
    asked = min(max(wishes, default=0), MAX_STAGES)
    attempts = [(stages, is_frugal) for stages in range(max(asked, 1), 0, -1) for is_frugal in (False, True)]
    for stages, is_frugal in attempts:
        report = Report(function.name, target)
        if stages < asked:
            text = f"{asked} stages do not fit in shared memory, so at most {stages} are used"
            report.warn(max(loops, key=lambda loop: loop.num_stages or 0), "stages", text, "Use smaller tiles.")
        try:
            limited = _with_stages(function, schedule.num_stages, stages)
            return _compile(limited, architecture, replace(schedule, num_stages=None), variant, report, is_frugal)
        except SharedMemoryError as error:
            failure = error
    raise CompileError(failure.problem, failure.remedy, failure.location)


def _with_stages(function: s.Function, asked: int | None, most: int) -> s.Function:
    def rule(stmt: s.Stmt) -> Iterator[s.Stmt]:
        if isinstance(stmt, s.For) and stmt.num_stages is not None:
            stmt = replace(stmt, num_stages=min(stmt.num_stages if asked is None else asked, most))
        yield stmt

    return replace(function, body=rewrite_statements(function.body, rule))


def _compile(
    function: s.Function,
    architecture: Architecture,
    schedule: Schedule,
    variant: Variant,
    report: Report,
    is_frugal: bool,
) -> Program:
    form = architecture.pipeline_form(Alignment(function, variant), report)
    opening = [] if architecture.orders_instructions else [partial(drop_schedule_barriers, report=report)]
    function = run_passes(
        function, [*opening, *scheduling_passes(schedule, report, form), fold_clears, separate_operands]
    )
    module, messages, alignment = new_module(), Messages(), Alignment(function, variant)
    launches = [
        (launch, facts) for launch, facts in walk_with_facts(function.body, Facts()) if isinstance(launch, s.Launch)
    ]
    kernels: dict[s.Launch, Kernel] = {}
    starts: dict[s.Stmt, s.Stmt] = {}
    among_tensors = Dependences.of(function)
    for number, (original, facts) in enumerate(launches):
        launch, workspace = _with_workspace(rasterize(original, report))
        most = MAX_BLOCKS if launch.in_order else architecture.most_blocks(_thread_count(launch, architecture))
        starts[original], started, first_block = start_grid(original, most, facts)
        thread = replace(launch.thread, limits=(0, _thread_count(launch, architecture) - 1))
        dependences = replace(among_tensors, written=among_tensors.written.union(workspace))
        present = launch.threads if uses_threads(launch) else _thread_count(launch, architecture)
        body, facts = substitute(launch.body, {launch.thread: thread}), facts.counting(launch.counters)
        loops = facts.counting(counter for stmt in walk(body) for counter in stmt.counters)
        plan = Plan(
            architecture,
            function,
            schedule,
            report,
            alignment,
            dependences,
            facts,
            loops,
            thread,
            present,
            launch.in_order,
            is_frugal,
        )
        lowered = _lowered(original, replace(launch, thread=thread, body=body), workspace, plan)
        _check_arrays(lowered.body, launch, architecture)
        name = re.sub(r"\W", "_", function.name, flags=re.ASCII) + "_kernel" + f"_{number}" * (len(launches) > 1)
        parameters = [*_parameters(launch, lowered.body, function), *first_block.variables, *plan.parameters]
        instructions = architecture.instructions(module, name, parameters, plan)
        emit_kernel(lowered, first_block, parameters, instructions, plan, messages)
        kernels[started] = Kernel(name, plan.threads, plan.shared_bytes, tuple(parameters), workspace, launch.in_order)
        report.measure(launch, threads=plan.threads, shared_bytes=plan.shared_bytes)
        if schedule.instruction_order != "auto" and not architecture.orders_instructions:
            report.note(launch, "ignored", "`instruction_order`: this GPU's own assembler orders the instructions")
        if launch.in_order:
            text = "one block of threads runs the blocks, one after another"
            report.warn(launch, "in order", text, "Avoid waits between blocks, and copies that overlap themselves.")
    assembly, llvm = architecture.generate(module, kernels, schedule, report)
    host = _replacing(function.body, starts)
    return Program(assembly, llvm, host, kernels, messages.assertions, messages.prints, report)


def _lowered(original: s.Launch, launch: s.Launch, workspace: tuple[Buffer, ...], plan: Plan) -> s.Launch:
    """Take a launch through the architecture's passes, in the place of the `original` in its function."""

    def is_chosen(stmt: s.Launch) -> bool:
        return stmt.thread is plan.thread  # Each plan has a variable of its own.

    def passes() -> Iterator[Pass]:
        for rewrite in plan.architecture.passes():
            yield on_launch(is_chosen, rewrite, plan)
            _check_shared_memory(launch, plan)  # Once that pass has run.

    host, scratch = _replacing(plan.function.body, {original: launch}), (*plan.function.scratch, *workspace)
    function = run_passes(replace(plan.function, body=host, scratch=scratch), passes())
    return next(stmt for stmt in walk(function.body) if isinstance(stmt, s.Launch) and is_chosen(stmt))


def _replacing(host: s.Block, launches: dict[s.Stmt, s.Stmt]) -> s.Block:
    return s.Block(launches.get(stmt) or map_blocks(stmt, lambda inner: _replacing(inner, launches)) for stmt in host)


def _thread_count(launch: s.Launch, architecture: Architecture) -> int:
    """Whole warps. A program that never looks at its threads cannot tell how many it has."""
    if launch.threads > architecture.max_threads and uses_threads(launch):
        raise CompileError(
            f"a block on {architecture.name} has at most {architecture.max_threads} threads, not {launch.threads}",
            "Give each thread several elements.",
            launch.location,
        )
    return architecture.whole_warps(launch.threads)


def _with_workspace(launch: s.Launch) -> tuple[s.Launch, tuple[Buffer, ...]]:
    """A temporary that is too large for a block becomes a tensor, which the blocks then use in turn."""
    large = [
        tile
        for tile in allocated(launch.setup)
        if (tile.static_size or 1 << 30) * tile.dtype.bytes > _LARGEST_TEMPORARY
    ]
    tensors = {tile: replace(tile, space="global") for tile in large}
    small = [s.Alloc(tile) for tile in allocated(launch.setup) if tile not in tensors]
    body = s.Block([*small, *(substitute(launch.body, {}, tensors) if tensors else launch.body)])
    return replace(launch, setup=s.Block(), body=body, in_order=launch.in_order or bool(large)), tuple(tensors.values())


def _check_shared_memory(launch: s.Launch, plan: Plan) -> None:
    name, limit = plan.architecture.name, plan.architecture.max_shared_bytes
    if plan.shared_bytes > limit:
        tiles = ", ".join(f"{tile.name} {tile_bytes(tile):,}" for tile in list(plan.offsets)[:4])
        raise SharedMemoryError(
            f"a block needs {plan.shared_bytes:,} bytes of shared memory, and on {name} it can have {limit:,}",
            f"Use smaller tiles. The largest, in bytes: {tiles}.",
            launch.location,
        )


def _check_arrays(lowered: s.Block, launch: s.Launch, architecture: Architecture) -> None:
    """The small ones are taken to be in registers."""
    sizes = {array: tile_bytes(array) for array in allocated(lowered) if array.space == "local"}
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
    records = [RECORDS] * any(isinstance(stmt, Fault | s.Print) for stmt in walk(lowered))
    return [*dict.fromkeys([*(param for param in function.params if param in names), *names, *records])]
