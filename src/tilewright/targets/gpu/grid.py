"""A kernel's entry: its parameters, and the position of each block in the grid."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from tilewright.analysis.facts import Facts
from tilewright.analysis.roles import is_concurrent
from tilewright.analysis.uniformity import uses_threads
from tilewright.errors import CompileError
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.dtypes import BOOL, INDEX, UINT32
from tilewright.ir.expressions import Buffer, Expr, Var, static_value
from tilewright.ir.operators import Op
from tilewright.ir.statements import Launch
from tilewright.ir.traversal import substitute
from tilewright.targets.gpu.context import Architecture, Context
from tilewright.targets.gpu.emitter import Emitter, Messages
from tilewright.targets.gpu.evaluator import ThreadEvaluator
from tilewright.targets.gpu.instructions import Address, Instructions
from tilewright.targets.gpu.nodes import element
from tilewright.targets.gpu.program import MAX_BLOCKS, TICKETS, Parameter, scratch_bytes
from tilewright.targets.gpu.roles import place_roles
from tilewright.targets.gpu.scratch import scratch_tensors
from tilewright.targets.llvm.values import Val


def emit_kernel(
    first_block: Expr,
    parameters: list[Parameter],
    instructions: Instructions,
    context: Context,
    messages: Messages,
) -> None:
    launch, code, evaluator = context.launch, instructions.code, ThreadEvaluator(instructions, context)
    scratch = scratch_tensors(launch.body)
    for parameter, argument in zip(parameters, instructions.arguments, strict=True):
        if isinstance(parameter, Buffer):
            if parameter in scratch:  # The sizes in its shape are earlier parameters.
                argument += instructions.block().to(UINT32).to(INDEX) * evaluator(scratch_bytes(parameter))
            evaluator.bind_tensor(parameter, argument)
        elif isinstance(parameter, Var):
            evaluator.values[parameter] = argument.ne(0) if parameter.dtype is BOOL else argument
    evaluator.values[context.thread] = instructions.thread().to(UINT32).to(INDEX)

    def run_block(number: Val) -> None:
        evaluator.values[counter := Var("number", limits=(0, MAX_BLOCKS))] = number.to(INDEX)
        evaluator.values.update(zip(launch.vars, map(evaluator, launch.position(counter)), strict=True))
        end = code.function.append_basic_block()
        Emitter(launch.body, evaluator, messages, end).block(launch.body)
        code.builder.branch(end)
        code.builder.position_at_end(end)

    if launch.progress == "serial":
        with code.count(evaluator.short(build.product(launch.extents))) as number:
            run_block(number.to(UINT32))
            instructions.barrier("block")
    elif draws_tickets(launch):
        run_block(_draw_ticket(evaluator, evaluator.short(build.product(launch.extents)).to(UINT32)))
    else:
        run_block((instructions.block() + evaluator.short(first_block)).to(UINT32))
    code.finish()


TICKET_BYTES = 4


def draws_tickets(launch: Launch) -> bool:
    """No GPU promises to start blocks in order, so those of an ordered launch are numbered as they start."""
    return launch.progress == "ordered" and static_value(build.product(launch.extents)) != 1


def _draw_ticket(evaluator: ThreadEvaluator, blocks: Val) -> Val:
    """It passes through the first word of shared memory, before any tile is there."""
    instructions, code = evaluator.instructions, evaluator.code
    counter, word = evaluator.address(element(TICKETS, 0)), Address("shared", instructions.shared_start(), 0)
    counter, zero = replace(counter, is_constant=False), code.const(0, UINT32)
    with code.when(instructions.thread().eq(0)):
        drawn = instructions.atomic(Op.ADD, counter, code.const(1, UINT32), UINT32, "relaxed")
        assert drawn is not None
        with code.when(drawn.eq(blocks - 1)):
            instructions.atomic("store", counter, zero, UINT32, "relaxed")
        instructions.store(word, [drawn], None)
    instructions.barrier("block")
    (ticket,) = instructions.load(word, [zero], None)
    instructions.fence_async_copies()
    instructions.barrier("block")
    return instructions.uniform(ticket)


# Starts a grid in portions, where it may have more blocks than the GPU takes in one launch.
#
#     launch(n, m)    →    for portion in range(ceildiv(n * m, most)):
#                              launch(min(n * m - portion * most, most))
#
# The kernel adds `portion * most` to its block's number, unless that is a ticket. This is legal for blocks that may run
# in any order, or wait only for earlier ones.


class Start(NamedTuple):
    """The host's statement, the launch in it, and the number of that launch's first block."""

    statement: s.Stmt
    launch: s.Launch
    first_block: Expr


def start_grid(launch: s.Launch, most: int, facts: Facts) -> Start:
    blocks: Expr = build.ONE
    for extent in launch.extents:  # The count saturates, so that it cannot wrap.
        blocks = build.minimum(build.mul(blocks, build.clamp(extent, 0, MAX_BLOCKS + 1)), MAX_BLOCKS + 1)
    if most >= MAX_BLOCKS or facts.interval(blocks)[1] <= most:
        return Start(launch, launch, build.ZERO)
    # A grid that no GPU can number is left whole, for the host to refuse.
    is_cut = build.all_of([build.less(most, blocks), build.at_most(blocks, MAX_BLOCKS)])
    portion = Var("portion", limits=(0, MAX_BLOCKS // most))
    first = build.mul(portion, most)
    cut = build.minimum(build.sub(blocks, first), most), *[build.ONE] * (len(launch.extents) - 1)
    extents = tuple(build.select(is_cut, *pair) for pair in zip(cut, launch.extents, strict=True))
    launch, count = replace(launch, extents=extents), build.select(is_cut, build.ceildiv(blocks, most), build.ONE)
    return Start(s.For(portion, count, s.Block([launch]), location=launch.location), launch, first)


def persist(launch: Launch, bodies: Iterable[s.Block]) -> tuple[Launch, list[s.Block]]:
    """A launch of `MAX_WORKERS` blocks, and each body in a loop over a worker's share of the old ones."""
    worker, blocks = Var("worker"), build.clamp(build.product(launch.extents), 0, MAX_BLOCKS)
    rounds = build.add(build.floordiv(build.maximum(build.sub(blocks, build.add(worker, 1)), 0), s.MAX_WORKERS), 1)

    def looped(body: s.Block) -> s.Block:
        count, number = Var("round"), Var("number", limits=(0, MAX_BLOCKS))
        names = [Var(x.name, limits=(0, min(Facts().interval(n)[1], MAX_BLOCKS) - 1)) for x, n in launch.counters]
        opening = map(
            s.Let, [number, *names], [build.add(worker, build.mul(count, s.MAX_WORKERS)), *launch.position(number)]
        )
        inner = s.Block([*opening, *substitute(body, dict(zip(launch.vars, names, strict=True)))])
        return s.Block([s.For(count, rounds, inner, location=launch.location)])

    return replace(launch, vars=(worker,), extents=(s.MAX_WORKERS,), order=None), list(map(looped, bodies))


def fill_warps(launch: s.Launch, architecture: Architecture) -> s.Launch:
    """Round a block up to whole warps. A program that never looks at its threads cannot tell how many it has."""
    if is_concurrent(launch.body):
        return place_roles(launch, architecture)
    count, counts_threads = architecture.whole_warps(launch.threads), uses_threads(launch)
    if launch.threads > count and counts_threads:
        raise CompileError(
            f"a block on {architecture.name} has at most {architecture.max_threads} threads, not {launch.threads}",
            "Give each thread several elements.",
            launch.location,
        )
    thread = replace(launch.thread, limits=(0, count - 1))
    spare = (range(launch.threads, count),) if counts_threads and launch.threads < count else ()
    return replace(launch, thread=thread, body=substitute(launch.body, {launch.thread: thread}), spare_threads=spare)
