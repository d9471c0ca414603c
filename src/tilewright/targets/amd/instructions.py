"""A kernel's function in LLVM's AMDGPU intrinsics. Inline assembly is never used: it would abort object emission."""

from __future__ import annotations

from typing import Literal

from tilewright.ir.dtypes import BOOL, INDEX, INT32, UINT32, UINT64, DType
from tilewright.ir.expressions import Var
from tilewright.ir.operators import Op
from tilewright.ir.statements import MemoryOrder, ScheduleBarrier, Stmt
from tilewright.targets.amd import numbers
from tilewright.targets.amd.buffers import BufferMove, emit_buffer_move
from tilewright.targets.amd.code import KernelCode
from tilewright.targets.amd.direct_loads import DirectLoad, LoadWait, emit_direct_load
from tilewright.targets.amd.memory import Memory
from tilewright.targets.amd.mfma import Mfma, emit_mfma
from tilewright.targets.amd.pack_bytes import Pack, emit_pack
from tilewright.targets.amd.transposed_reads import TransposedRead, emit_transposed_read
from tilewright.targets.gpu.context import Context
from tilewright.targets.gpu.evaluator import ThreadEvaluator
from tilewright.targets.gpu.instructions import Address, Instructions
from tilewright.targets.gpu.nodes import SyncThreadsCount
from tilewright.targets.gpu.program import Parameter, passed_as
from tilewright.targets.gpu.shared_memory import start_of
from tilewright.targets.gpu.tilings import MatrixInstruction
from tilewright.targets.llvm import math
from tilewright.targets.llvm.builder import Module
from tilewright.targets.llvm.values import Val

LANES = 64

_MOST_UNDER_WAY = 62
"""A count of 63 means no wait, yet LLVM takes it for one, and then leaves out its own for all earlier loads."""
_DPP_FLIPS = {1: [0xB1], 2: [0x4E], 4: [0x141, 0x1B], 8: [0x128]}
"""The moves within 16 lanes that flip a bit of the lane's number: quad_perm, row_half_mirror and row_ror."""
_UNUSED_INPUTS = (
    "dispatch-ptr queue-ptr dispatch-id implicitarg-ptr workitem-id-y workitem-id-z workgroup-id-y workgroup-id-z "
    "cluster-id-x cluster-id-y cluster-id-z lds-kernel-id hostcall-ptr heap-ptr multigrid-sync-arg default-queue "
    "completion-action flat-scratch-init"
)


class GcnInstructions(Instructions):
    approximations = numbers.APPROXIMATIONS
    code: KernelCode

    def __init__(
        self, module: Module, name: str, parameters: list[Parameter], context: Context, attributes: list[str]
    ) -> None:
        types = [passed_as(p.dtype) if isinstance(p, Var) else INDEX for p in parameters]
        self.code, self._context = KernelCode(module, name, types, None, exported=True), context
        math.specialize(module, numbers.FUNCTIONS)
        self.code.calling_convention = "amdgpu_kernel"
        size = f'"amdgpu-flat-work-group-size"="{context.threads},{context.threads}"'
        unused = (f'"amdgpu-no-{name}"' for name in _UNUSED_INPUTS.split())
        self.code.add_attributes("convergent", size, '"uniform-work-group-size"="true"', *unused, *attributes)
        for argument in self.code.args:  # As many as fit are in scalar registers when the wave starts.
            self.code.add_attributes("inreg", to=argument)
        self.arguments, self._memory = self.code.args, Memory(self.code)
        self._first_lane = self.code.amdgcn("readfirstlane.i32", [self.thread()], INT32)

    def thread(self) -> Val:
        return self.code.amdgcn("workitem.id.x", [], INT32)

    def sleep(self) -> None:
        self.code.amdgcn("s.sleep", [1])

    def block(self) -> Val:
        return self.code.amdgcn("workgroup.id.x", [], INT32)

    def shared_start(self) -> Val:
        return self.code.const(0, INT32)

    def load(self, address: Address, fill: list[Val], condition: Val | None) -> list[Val]:
        return self._memory.load(address, fill, condition)

    def store(self, address: Address, words: list[Val], condition: Val | None) -> None:
        self._memory.store(address, words, condition)

    def add(self, address: Address, words: list[Val], dtype: DType, condition: Val | None) -> None:
        self._memory.add(address, words, dtype, condition)

    def commit_copies(self) -> None:
        """Memory operations end in order, so a count of them says which groups have landed."""

    def wait_for_copies(self, pending: int) -> None:
        """For writes to the LDS, the barrier that follows does the waiting."""

    def barrier(self, among: Literal["warp", "block"]) -> None:
        """A block's waves share their L1, so only the LDS is waited for. A wider fence would wait for direct loads."""
        self.code.write('fence syncscope("wavefront") release')
        if among == "block":
            self._wait(_MOST_UNDER_WAY)
        self.code.amdgcn("s.barrier" if among == "block" else "wave.barrier", [])
        self.code.write('fence syncscope("wavefront") acquire')

    def _wait(self, under_way: int) -> None:
        """Wait for the LDS, and for all but so many accesses to tensors."""
        self.code.amdgcn("s.waitcnt", [under_way >> 4 << 14 | 0x70 | under_way & 15])

    def syncthreads_count(self, condition: Val, stmt: SyncThreadsCount) -> Val:
        """A wave counts as one warp, so that both of its halves leave a loop together."""
        code, memory, context = self.code, self._memory, self._context
        count = code.elementwise("ctpop", code.amdgcn("ballot.i64", [condition], UINT64)).to(UINT32)
        if stmt.among == "warp":
            return count
        scratch = start_of(stmt.scratch[0].buffer)
        memory.store(memory.shared((self.thread() >> 6 << 2) + scratch), [count], (self.thread() & LANES - 1).eq(0))
        self.barrier("block")
        counts = [memory.load(memory.shared(scratch + 4 * wave), [count], None)[0] for wave in range(context.warps)]
        self.barrier("block")
        return code.amdgcn("readfirstlane.i32", [sum(counts[1:], counts[0])], UINT32)

    def shuffle(self, word: Val, source: Val | int) -> Val:
        code = self.code
        if isinstance(source, Val):
            return code.amdgcn("ds.bpermute", [(source & LANES - 1) << 2, word], UINT32)
        if source in _DPP_FLIPS:
            for control in _DPP_FLIPS[source]:
                operands: list[Val | int] = [code.literal("poison", UINT32), word, control, 15, 15, code.const(1, BOOL)]
                word = code.amdgcn("update.dpp.i32", operands, UINT32)
            return word
        if 0 <= source < 32:
            return code.amdgcn("ds.swizzle", [word, source << 10 | 31], UINT32)
        return self.shuffle(word, self.thread() ^ source)

    def atomic(
        self, op: Op | Literal["load", "store"], address: Address, value: Val, dtype: DType, order: MemoryOrder
    ) -> Val | None:
        return self._memory.atomic(op, address, value, dtype, order)

    def compare_and_swap(self, address: Address, expected: Val, desired: Val, order: MemoryOrder) -> Val:
        return self._memory.compare_and_swap(address, expected, desired, order)

    def multiply(self, instruction: MatrixInstruction, a: list[Val], b: list[Val], c: list[Val]) -> list[Val]:
        assert isinstance(instruction, Mfma)
        return emit_mfma(instruction, a, b, c, self.code)

    def uniform(self, word: Val) -> Val:
        return self.code.amdgcn("readfirstlane.i32", [word], UINT32)

    def narrowed(self, value: Val, dtype: DType) -> Val | None:
        return numbers.narrowed(value, dtype, self._context.architecture.name)

    def widened(self, stored: Val, dtype: DType) -> Val | None:
        return numbers.widened(stored, dtype, self._context.architecture.name)

    def statement(self, stmt: Stmt, evaluator: ThreadEvaluator) -> None:
        match stmt:
            case BufferMove():
                emit_buffer_move(stmt, self.code, evaluator)
            case Pack():
                emit_pack(stmt, self.code, evaluator)
            case TransposedRead():
                emit_transposed_read(stmt, self._memory, evaluator)
            case DirectLoad():
                emit_direct_load(stmt, self._first_lane, self._memory, evaluator)
            case LoadWait():
                self._wait(min(stmt.count, _MOST_UNDER_WAY))
            case ScheduleBarrier():
                self.code.amdgcn("sched.barrier", [0])
            case _:
                super().statement(stmt, evaluator)
