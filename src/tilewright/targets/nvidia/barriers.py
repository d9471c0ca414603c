"""Mbarriers and named barriers."""

from __future__ import annotations

from tilewright.ir import build
from tilewright.ir.concurrency import (
    MBarrierArrive,
    MBarrierExpect,
    MBarrierInit,
    MBarrierOp,
    MBarrierWait,
    NamedBarrier,
)
from tilewright.ir.expressions import Const, Expr
from tilewright.targets.gpu.evaluator import ThreadEvaluator
from tilewright.targets.nvidia.assembly import Assembly
from tilewright.targets.nvidia.memory import operand


def emit_mbarrier_op(stmt: MBarrierOp, evaluator: ThreadEvaluator, generation: int) -> None:
    """Only TMA delivers bytes, so a GPU that has none is not told of any."""
    asm = Assembly(evaluator.code)
    barrier = operand(asm, evaluator.address(stmt.mbarrier))

    def number(expr: Expr) -> str:
        return str(expr.value) if isinstance(expr, Const) else asm.input(evaluator.short(expr))

    match stmt:
        case MBarrierInit():
            asm.emit(f"mbarrier.init.shared.b64 {barrier}, {stmt.count};")
        case MBarrierExpect():
            asm.emit(f"mbarrier.expect_tx.relaxed.cta.shared.b64 {barrier}, {number(stmt.size)};")
        case MBarrierArrive(after_copies=True):
            # With .noinc the arrival would not release the thread's ordinary accesses, and this pair does.
            asm.emit(f"cp.async.mbarrier.arrive.shared.b64 {barrier}; mbarrier.arrive.shared.b64 _, {barrier};")
        case MBarrierArrive() if stmt.size is build.ZERO:
            asm.emit(f"mbarrier.arrive.shared.b64 _, {barrier};")
        case MBarrierArrive():
            asm.emit(f"mbarrier.arrive.expect_tx.shared.b64 _, {barrier}, {number(stmt.size)};")
        case MBarrierWait():
            name = f"mbarrier.{'try' if generation >= 90 else 'test'}_wait.parity.shared.b64"
            attempt = f"{name} done, {barrier}, {asm.input(evaluator.short(stmt.parity))};"
            asm.emit(f"{{ .reg .pred done; again: {attempt} @!done bra again; }}", is_collective=True)


def emit_named_barrier(stmt: NamedBarrier, evaluator: ThreadEvaluator) -> None:
    assert stmt.number is not None
    asm = Assembly(evaluator.code)
    number = str(stmt.number.value) if isinstance(stmt.number, Const) else asm.input(evaluator.short(stmt.number))
    asm.emit(f"bar.{'sync' if stmt.blocks else 'arrive'} {number}, {stmt.count};", is_collective=True)
