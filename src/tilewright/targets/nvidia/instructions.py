"""A kernel's function in PTX."""

from __future__ import annotations

from typing import Literal

from tilewright.ir.concurrency import MBarrierOp, NamedBarrier, SetMaxRegisters
from tilewright.ir.dtypes import INDEX, INT32, UINT32, DType
from tilewright.ir.expressions import Buffer, Var
from tilewright.ir.operators import Op
from tilewright.ir.statements import MemoryOrder, Stmt, Wait
from tilewright.targets.gpu.evaluator import ThreadEvaluator
from tilewright.targets.gpu.instructions import Address, Instructions
from tilewright.targets.gpu.nodes import Commit, LoadsIssued, SyncThreadsCount
from tilewright.targets.gpu.program import Parameter, TensorMap, passed_as
from tilewright.targets.gpu.tilings import MatrixInstruction
from tilewright.targets.llvm import math
from tilewright.targets.llvm.builder import Code, Module
from tilewright.targets.llvm.values import POINTER, Val
from tilewright.targets.nvidia import memory, numbers, tma, wgmma
from tilewright.targets.nvidia.assembly import Assembly, statement
from tilewright.targets.nvidia.barriers import emit_mbarrier_op, emit_named_barrier
from tilewright.targets.nvidia.matrix_moves import MatrixMove, emit_matrix_move
from tilewright.targets.nvidia.mma import emit_mma
from tilewright.targets.nvidia.tma import ProxyFence
from tilewright.targets.nvidia.warps import Elect, emit_election

_SHARED = "shared_memory"


class PtxInstructions(Instructions):
    approximations = numbers.APPROXIMATIONS

    def __init__(
        self,
        module: Module,
        name: str,
        parameters: list[Parameter],
        threads: int,
        registers: int | None,
        generation: int,
    ) -> None:
        types = [
            passed_as(p.dtype) if isinstance(p, Var) else INDEX if isinstance(p, Buffer) else POINTER
            for p in parameters
        ]
        self.code, self._generation = Code(module, name, types, None, exported=True), generation
        math.specialize(module, numbers.FUNCTIONS)
        self.code.calling_convention = "ptx_kernel"
        self.code.add_attributes("convergent", f'"nvvm.maxntid"="{threads}"')
        if registers:
            self.code.add_attributes(f'"nvvm.maxnreg"="{registers}"', '"nvvm.minctasm"="1"')
        self.arguments = self.code.args
        self._maps: dict[TensorMap, Val] = {}
        for parameter, argument in zip(parameters, self.arguments, strict=True):
            if isinstance(parameter, TensorMap):
                self.code.add_attributes(
                    "readonly", "byval([128 x i8])", "align 128", '"nvvm.grid_constant"', to=argument
                )
                self._maps[parameter] = argument.to(INDEX)
        self._shared = self.code.shared_memory(_SHARED, alignment=1024)

    def thread(self) -> Val:
        return self.code.intrinsic("nvvm.read.ptx.sreg.tid.x", [], INT32)

    def opaque(self, word: Val) -> Val:
        asm = Assembly(self.code)
        return asm.emit(f"mov.b32 {asm.output(word.dtype)}, {asm.input(word)};")[0]

    def uniform(self, word: Val) -> Val:
        return self.shuffle(word, self.code.const(0, UINT32))

    def block(self) -> Val:
        return self.code.intrinsic("nvvm.read.ptx.sreg.ctaid.x", [], INT32)

    def shared_start(self) -> Val:
        return self._shared

    def load(self, address: Address, fill: list[Val], condition: Val | None) -> list[Val]:
        return memory.load(address, fill, condition)

    def store(self, address: Address, words: list[Val], condition: Val | None) -> None:
        memory.store(address, words, condition)

    def copy_async(self, source: Address, target: Address, size: int, reads: Val | None, runs: Val | None) -> None:
        memory.copy_async(source, target, size, reads, runs)

    def commit_copies(self) -> None:
        statement(self.code, "cp.async.commit_group;")

    def wait_for_copies(self, pending: int) -> None:
        statement(self.code, f"cp.async.wait_group {pending};")

    def barrier(self, among: Literal["warp", "block"]) -> None:
        statement(self.code, "bar.sync 0;" if among == "block" else "bar.warp.sync 0xffffffff;")

    def syncthreads_count(self, condition: Val, stmt: SyncThreadsCount) -> Val:
        asm = Assembly(self.code)
        result, test = asm.output(UINT32), asm.input(condition)
        if stmt.among == "block":
            return asm.emit(f"bar.red.popc.u32 {result}, 0, {test};", is_collective=True)[0]
        (votes,) = asm.emit(f"vote.sync.ballot.b32 {result}, {test}, 0xffffffff;", is_collective=True)
        return self.code.elementwise("ctpop", votes)

    def shuffle(self, word: Val, source: Val | int) -> Val:
        asm = Assembly(self.code)
        result, offered = asm.output(UINT32), asm.input(word)
        mode, lane = ("bfly", str(source)) if isinstance(source, int) else ("idx", asm.input(source))
        return asm.emit(f"shfl.sync.{mode}.b32 {result}, {offered}, {lane}, 31, 0xffffffff;", is_collective=True)[0]

    def atomic(
        self, op: Op | Literal["load", "store"], address: Address, value: Val, dtype: DType, order: MemoryOrder
    ) -> Val | None:
        return memory.atomic(op, address, value, dtype, order, self._generation)

    def compare_and_swap(self, address: Address, expected: Val, desired: Val, order: MemoryOrder) -> Val:
        return memory.compare_and_swap(address, expected, desired, order)

    def multiply(self, instruction: MatrixInstruction, a: list[Val], b: list[Val], c: list[Val]) -> list[Val]:
        return emit_mma(instruction, a, b, c)

    def add(self, address: Address, words: list[Val], dtype: DType, condition: Val | None) -> None:
        memory.add(address, words, dtype, condition)

    def fence_async_copies(self) -> None:
        if self._maps:
            Assembly(self.code).emit("fence.proxy.async.shared::cta;")

    def narrowed(self, value: Val, dtype: DType) -> Val | None:
        return numbers.narrowed(value, dtype, self._generation)

    def widened(self, stored: Val, dtype: DType) -> Val | None:
        return numbers.widened(stored, dtype, self._generation)

    def statement(self, stmt: Stmt, evaluator: ThreadEvaluator) -> None:
        match stmt:
            case MatrixMove():
                emit_matrix_move(stmt, evaluator)
            case wgmma.Wgmma():
                wgmma.emit_wgmma(stmt, evaluator)
            case wgmma.WgmmaFence() | wgmma.WgmmaCommit() | wgmma.WgmmaWait():
                wgmma.emit_wgmma_order(stmt, evaluator)
            case MBarrierOp():
                emit_mbarrier_op(stmt, evaluator, self._generation)
            case NamedBarrier():
                emit_named_barrier(stmt, evaluator)
            case SetMaxRegisters():
                statement(self.code, f"setmaxnreg.{'inc' if stmt.grows else 'dec'}.sync.aligned.u32 {stmt.count};")
            case tma.TmaCopy():
                tma.emit_tma_copy(stmt, self._maps[stmt.map], evaluator)
            case Commit(queue="stores"):
                Assembly(self.code).emit("cp.async.bulk.commit_group;")
            case Wait(queue="stores"):
                Assembly(self.code).emit(
                    f"cp.async.bulk.wait_group{'' if stmt.awaits_writes else '.read'} {stmt.pending};"
                )
            case LoadsIssued():  # PTX has no such barrier, but `ptxas` sinks loads only to fit more blocks.
                self.code.add_attributes('"nvvm.minctasm"="1"')
            case Elect():
                emit_election(stmt, evaluator)
            case ProxyFence():
                Assembly(self.code).emit("fence.proxy.async.shared::cta;")
            case _:
                super().statement(stmt, evaluator)
