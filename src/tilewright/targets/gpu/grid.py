"""A kernel's entry: its parameters, and the position of each block in the grid."""

from __future__ import annotations

from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.dtypes import BOOL, INDEX, UINT32
from tilewright.ir.expressions import Buffer, Expr, Var
from tilewright.targets.gpu.emitter import Emitter
from tilewright.targets.gpu.evaluator import ThreadEvaluator
from tilewright.targets.gpu.instructions import Instructions
from tilewright.targets.gpu.plan import Plan
from tilewright.targets.gpu.program import Parameter
from tilewright.targets.gpu.records import Messages
from tilewright.targets.llvm.builder import Val


def emit_kernel(
    launch: s.Launch,
    first_block: Expr,
    parameters: list[Parameter],
    instructions: Instructions,
    plan: Plan,
    messages: Messages,
) -> None:
    code, evaluator = instructions.code, ThreadEvaluator(instructions, plan)
    for parameter, argument in zip(parameters, instructions.arguments, strict=True):
        if isinstance(parameter, Buffer):
            evaluator.bind_tensor(parameter, argument)
        elif isinstance(parameter, Var):
            evaluator.values[parameter] = argument.ne(0) if parameter.dtype is BOOL else argument
    evaluator.values[plan.thread] = instructions.thread().to(UINT32).to(INDEX)

    def run_block(number: Val) -> None:
        for var, index in zip(launch.vars, _block_indices(launch, number, evaluator), strict=True):
            evaluator.values[var] = index.to(INDEX)
        end = code.function.append_basic_block()
        Emitter(launch.body, evaluator, messages, end).block(launch.body)
        code.builder.branch(end)
        code.builder.position_at_end(end)

    if launch.in_order:
        with code.count(evaluator.short(build.product(launch.extents))) as number:
            run_block(number.to(UINT32))
            instructions.barrier("block")
    else:
        run_block((instructions.block() + evaluator.short(first_block)).to(UINT32))
    code.finish()


def _block_indices(launch: s.Launch, number: Val, evaluator: ThreadEvaluator) -> list[Val]:
    """The position in the grid of the block that is `number`-th in the launch's order."""
    extents, indices = [evaluator.short(extent).to(UINT32) for extent in launch.extents], {}
    rest = list(range(len(extents)))
    if order := launch.order:
        across, down, width = extents[order.across], extents[order.down], evaluator.short(order.width).to(UINT32)
        within, number, width = number % (across * down), number // (across * down), width.min(across)
        strip_start, within = within // (width * down) * width, within % (width * down)
        strip_width = width.min(across - strip_start)
        indices = {order.across: strip_start + within % strip_width, order.down: within // strip_width}
        rest = [axis for axis in rest if axis not in indices]
    for axis in rest:
        indices[axis], number = number if axis == rest[-1] else number % extents[axis], number // extents[axis]
    return [indices[axis] for axis in range(len(extents))]
