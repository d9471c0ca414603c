"""The generations of AMD's GPUs. The limits are from the CDNA 3 and CDNA 4 instruction set manuals."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from tilewright.analysis.facts import Facts
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.dtypes import UINT32, DType
from tilewright.ir.expressions import Buffer
from tilewright.ir.report import Report
from tilewright.ir.schedule import Schedule
from tilewright.ir.statements import Alloc, Block, Gemm, Launch, Region, Stmt
from tilewright.ir.traversal import replaced, walk
from tilewright.targets.amd import memory, mfma
from tilewright.targets.amd.buffers import use_buffers
from tilewright.targets.amd.direct_loads import expand_direct_copies, select_direct_copies
from tilewright.targets.amd.generate import NO_AGPRS, generate
from tilewright.targets.amd.instructions import LANES, GcnInstructions
from tilewright.targets.amd.linker import link
from tilewright.targets.amd.listing import Usage, usage
from tilewright.targets.amd.pack_bytes import pack_bytes
from tilewright.targets.amd.pipelines import lower_amd_pipelines, stage_in_registers
from tilewright.targets.amd.swizzles import Banks, choose_swizzles
from tilewright.targets.amd.transpose_operands import transpose_operands
from tilewright.targets.amd.transposed_reads import read_transposed
from tilewright.targets.gpu import passes
from tilewright.targets.gpu.clamp_slots import clamp_slots
from tilewright.targets.gpu.context import Architecture, Context, LaunchPass
from tilewright.targets.gpu.gemms import allows_tf32, gemm_shape, is_stored_by_rows
from tilewright.targets.gpu.instructions import Instructions
from tilewright.targets.gpu.nodes import SyncThreadsCount, TiledGemm
from tilewright.targets.gpu.program import Kernel, Parameter, Program, Resources
from tilewright.targets.gpu.roles import in_each_entry
from tilewright.targets.gpu.shared_memory import shared_bytes
from tilewright.targets.gpu.tilings import MatrixInstruction, Tiling, interleaved
from tilewright.targets.llvm.backend import object_code_of
from tilewright.targets.llvm.builder import Module
from tilewright.targets.llvm.machine import Machine

_TRIPLE = "amdgcn-amd-amdhsa"
_CODE_OBJECT = 500
"""Version 5, which every ROCm that knows these GPUs loads."""
_FEATURES = "-fma-mix-insts"
"""LLVM would make a product and its narrowing to float16 one v_fma_mix that adds +0, which turns -0 into +0."""


@dataclass(frozen=True)
class AmdArchitecture(Architecture):
    generation: int
    lds_granule: int
    banks: Banks

    orders_instructions = True
    has_short_offsets = True
    block_registers = 1 << 17
    max_array_bytes = 112 << 10  # A lane can have just under 128 kB, and past that LLVM ends the process.

    def most_blocks(self, threads: int) -> int:
        return (2**32 - 1) // threads  # A dispatch counts its threads in 32 bits.

    def passes(self) -> list[LaunchPass]:
        # CDNA 4 can load straight into the LDS, and transpose as it reads from there.
        opening: list[LaunchPass] = [stage_in_registers, transpose_operands]
        if self.generation >= 4:
            opening = [select_direct_copies, stage_in_registers]
        return [
            clamp_slots,
            passes.finish_on_the_spot,
            *opening,
            *passes.EXPAND,
            *passes.LAY_OUT,
            lower_amd_pipelines,
            *passes.SYNCHRONIZE,
            _allocate_count_scratch,
            *passes.DISTRIBUTE,
            partial(choose_swizzles, banks=self.banks),
            expand_direct_copies,
            in_each_entry(use_buffers),
            pack_bytes,
        ]

    def matrix_instructions(self, gemm: Gemm, follows_gemm: bool, context: Context) -> Iterator[MatrixInstruction]:
        is_chained = gemm.a.buffer.space == "fragment" and follows_gemm
        b, is_across = gemm.b.buffer, is_stored_by_rows(gemm.b)
        for candidate in mfma.candidates(self.name, gemm_shape(gemm)[2], allows_tf32(gemm, context), is_chained):
            if is_across and not (self.generation >= 4 and b.dtype is candidate.b_type and b.dtype.bytes <= 2):
                yield interleaved(candidate)
            yield candidate

    def accepts(self, gemm: Gemm, tiling: Tiling, context: Context) -> bool:
        is_exact = tiling.c.span == gemm_shape(gemm)[:2] and tiling.copies == 1
        return is_exact or tiling.instruction.shape[1] == mfma.SIDE

    def lower(self, stmt: s.DistributedLoop | TiledGemm, facts: Facts, context: Context) -> list[Stmt] | None:
        return (
            read_transposed(stmt, facts, context)
            if self.generation >= 4 and isinstance(stmt, s.DistributedLoop)
            else None
        )

    def widest_addition(self, dtype: DType) -> int:
        return memory.widest_addition(dtype)

    def instructions(self, module: Module, name: str, parameters: list[Parameter], context: Context) -> Instructions:
        # LLVM does not see the size of the LDS, and would save registers for waves that cannot be resident.
        least, most = (
            -(-blocks * context.warps // 4) for blocks in (1, self.blocks_by_memory(shared_bytes(context.launch.body)))
        )
        occupancy = f'"amdgpu-waves-per-eu"="{least},{min(most, 8)}"'
        return GcnInstructions(module, name, parameters, context, [occupancy, NO_AGPRS])

    def generate(
        self, module: Module, kernels: dict[Launch, Kernel], schedule: Schedule, report: Report
    ) -> tuple[str, str]:
        module.flags["amdhsa_code_object_version"] = _CODE_OBJECT
        return generate(module, kernels, schedule.instruction_order, report, self)

    def assemble(self, program: Program) -> bytes:
        return link(program.object_code or object_code_of(program.llvm, self.machine), self.name)

    def resources(self, assembly: str, kernels: Iterable[Kernel]) -> dict[str, Resources]:
        return {kernel.name: self._resources(kernel, usage(assembly, kernel.name)) for kernel in kernels}

    def _resources(self, kernel: Kernel, used: Usage) -> Resources:
        blocks = self.blocks_per_multiprocessor(kernel, used.registers)
        return Resources(used.registers, used.spilled_bytes, blocks, blocks * (kernel.threads // LANES) / 32)

    def blocks_per_multiprocessor(self, kernel: Kernel, registers: int = 1) -> int:
        """Each of a compute unit's four SIMDs has 512 vector registers for a lane, and holds up to 8 waves."""
        waves, by_registers = kernel.threads // LANES, min(8, 512 // max(8, -(-registers // 8) * 8))
        return min(4 * by_registers // waves, self.blocks_by_memory(kernel.shared_bytes), 32 if waves == 1 else 16)

    def blocks_by_memory(self, shared_bytes: int) -> int:
        return self.max_shared_bytes // max(1, -(-shared_bytes // self.lds_granule) * self.lds_granule)


def _allocate_count_scratch(body: Block, context: Context) -> Block:
    """`s_barrier` cannot count, so each wave posts its own count in a word at the end of the LDS."""
    counts = [stmt for stmt in walk(body) if isinstance(stmt, SyncThreadsCount) and stmt.among == "block"]
    if not counts:
        return body
    scratch = Buffer("counts", (build.index(context.warps),), UINT32, "shared", offset=shared_bytes(body, 16))
    given: dict[Stmt, Stmt] = {stmt: replace(stmt, scratch=(Region.whole(scratch),)) for stmt in counts}
    return Block([Alloc(scratch), *(replaced(stmt, given) for stmt in body)])


ARCHITECTURES = {
    name: AmdArchitecture(
        name, Machine(_TRIPLE, name, _FEATURES), LANES, 1024, lds_kb << 10, (), units, generation, granule, banks
    )
    for name, generation, lds_kb, units, granule, banks in (
        ("gfx942", 3, 64, 304, 512, Banks(128, (0, 1, 2, 3, 1, 0, 3, 2))),
        ("gfx950", 4, 160, 256, 1280, Banks(256, (0, 1, 1, 0, 1, 0, 0, 1))),
    )
}
