"""A kernel's entry: its parameters, and the position of each block in the grid."""

from __future__ import annotations

from dataclasses import replace

from tilewright.ir import build
from tilewright.ir.dtypes import BOOL, INDEX, UINT32
from tilewright.ir.expressions import Buffer, Expr, Var, static_value
from tilewright.ir.operators import Op
from tilewright.ir.statements import Launch
from tilewright.targets.gpu.context import Context
from tilewright.targets.gpu.emitter import Emitter, Messages
from tilewright.targets.gpu.evaluator import ThreadEvaluator
from tilewright.targets.gpu.instructions import Address, Instructions
from tilewright.targets.gpu.nodes import element
from tilewright.targets.gpu.program import MAX_BLOCKS, TICKETS, Parameter, scratch_bytes
from tilewright.targets.gpu.scratch import scratch_tensors
from tilewright.targets.llvm.values import Val

TICKET_BYTES = 4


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
        end = code.new_label()
        Emitter(launch.body, evaluator, messages, end).block(launch.body)
        code.continue_in(end)

    if launch.progress == "serial":
        with code.count(evaluator.short(build.product(launch.extents))) as number:
            run_block(number.to(UINT32))
            instructions.barrier("block")
    elif draws_tickets(launch):
        run_block(_draw_ticket(evaluator, evaluator.short(build.product(launch.extents)).to(UINT32)))
    else:
        run_block((instructions.block() + evaluator.short(first_block)).to(UINT32))
    code.finish()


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
