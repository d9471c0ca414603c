"""The generations of AMD's GPUs. The limits are from the CDNA 3 and CDNA 4 instruction set manuals."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from llvmlite import ir

from tilewright.analysis.facts import Facts
from tilewright.ir.dtypes import DType
from tilewright.ir.report import Report
from tilewright.ir.schedule import Schedule
from tilewright.ir.statements import Block, Gemm, Launch, Stmt
from tilewright.ir.traversal import walk
from tilewright.passes.software_pipeline import Form, Pipeline
from tilewright.targets.amd import memory, mfma
from tilewright.targets.amd.buffers import use_buffers
from tilewright.targets.amd.direct_loads import can_load_directly, direct_pipeline, expand_direct_copies
from tilewright.targets.amd.generate import NO_AGPRS, generate
from tilewright.targets.amd.instructions import CENSUS_BYTES, LANES, GcnInstructions
from tilewright.targets.amd.linker import link
from tilewright.targets.amd.listing import Usage, usage
from tilewright.targets.amd.pack_bytes import pack_bytes
from tilewright.targets.amd.pipelines import sink_writes, through_registers
from tilewright.targets.amd.swizzles import Banks, choose_swizzles
from tilewright.targets.amd.transpose_operands import turn_operands
from tilewright.targets.amd.transposed_reads import read_transposed
from tilewright.targets.gpu import pipeline
from tilewright.targets.gpu.alignment import Alignment
from tilewright.targets.gpu.converge import converge
from tilewright.targets.gpu.distribute import distribute
from tilewright.targets.gpu.gemms import allows_tf32, is_stored_by_rows, product_shape
from tilewright.targets.gpu.instructions import Instructions
from tilewright.targets.gpu.nodes import Census, Product, Spread
from tilewright.targets.gpu.plan import Architecture, LaunchPass, Plan
from tilewright.targets.gpu.program import Kernel, Parameter, Program, Resources
from tilewright.targets.gpu.tilings import MatrixInstruction, Tiling, interleaved
from tilewright.targets.llvm.backend import Machine, object_code_of

_CODE_OBJECT = 500
"""Version 5, which every ROCm that knows these GPUs loads."""


@dataclass(frozen=True)
class AmdArchitecture(Architecture):
    generation: int
    lds_granule: int
    banks: Banks

    orders_instructions = True
    has_short_offsets = True
    max_array_bytes = 112 << 10  # A lane can have just under 128 kB, and past that LLVM ends the process.

    def most_blocks(self, threads: int) -> int:
        return (2**32 - 1) // threads  # A dispatch counts its threads in 32 bits.

    def pipeline_form(self, alignment: Alignment, report: Report) -> Form:
        def form(loop: Pipeline) -> Iterator[Stmt]:
            if self.generation >= 4 and can_load_directly(loop, alignment, self.whole_warps(loop.threads)):
                report.note(loop.loop, "stages", "all are in the LDS, and the loads go straight there")
                return direct_pipeline(loop)
            return through_registers(loop, report)

        return form

    def passes(self) -> list[LaunchPass]:
        return [
            *[turn_operands] * (self.generation < 4),
            *pipeline.EXPAND,
            *pipeline.LAY_OUT,
            *pipeline.SYNCHRONIZE,
            sink_writes,
            converge,
            _reserve_census,
            distribute,
            partial(choose_swizzles, banks=self.banks),
            expand_direct_copies,
            use_buffers,
            pack_bytes,
        ]

    def matrix_instructions(self, gemm: Gemm, plan: Plan) -> Iterator[MatrixInstruction]:
        is_chained = gemm.a.buffer.space == "fragment" and bool(plan.layouts)
        b, is_across = gemm.b.buffer, is_stored_by_rows(gemm.b)
        for candidate in mfma.candidates(self.name, product_shape(gemm)[2], allows_tf32(gemm, plan), is_chained):
            if is_across and not (self.generation >= 4 and b.dtype is candidate.b_type and b.dtype.bytes <= 2):
                yield interleaved(candidate)
            yield candidate

    def accepts(self, gemm: Gemm, tiling: Tiling, plan: Plan) -> bool:
        is_exact = tiling.c.span == product_shape(gemm)[:2] and tiling.copies == 1
        return is_exact or tiling.instruction.shape[1] == mfma.SIDE

    def lower(self, stmt: Spread | Product, facts: Facts, plan: Plan) -> list[Stmt] | None:
        return read_transposed(stmt, facts, plan) if self.generation >= 4 and isinstance(stmt, Spread) else None

    def widest_addition(self, dtype: DType) -> int:
        return memory.widest_addition(dtype)

    def instructions(self, module: Any, name: str, parameters: list[Parameter], plan: Plan) -> Instructions:
        # LLVM does not see the size of the LDS, and would save registers for waves that cannot be resident.
        least, most = (-(-blocks * plan.warps // 4) for blocks in (1, self._blocks_by_lds(plan.shared_bytes)))
        occupancy = f'"amdgpu-waves-per-eu"="{least},{min(most, 8)}"'
        return GcnInstructions(module, name, parameters, plan, [occupancy, NO_AGPRS])

    def generate(
        self, module: Any, kernels: dict[Launch, Kernel], schedule: Schedule, report: Report
    ) -> tuple[str, str]:
        number = ir.IntType(32)
        module.add_named_metadata("llvm.module.flags", [number(1), "amdhsa_code_object_version", number(_CODE_OBJECT)])
        return generate(module, kernels, schedule.instruction_order, report, self)

    def assemble(self, program: Program) -> bytes:
        return link(program.object_code or object_code_of(program.llvm, self.machine), self.name)

    def resources(self, assembly: str, kernels: Iterable[Kernel]) -> dict[str, Resources]:
        return {kernel.name: self._resources(kernel, usage(assembly, kernel.name)) for kernel in kernels}

    def _resources(self, kernel: Kernel, used: Usage) -> Resources:
        """Each of a compute unit's four SIMDs has 512 vector registers for a lane, and holds up to 8 waves."""
        waves, by_registers = kernel.threads // LANES, min(8, 512 // max(8, -(-used.registers // 8) * 8))
        blocks = min(4 * by_registers // waves, self._blocks_by_lds(kernel.shared_bytes), 32 if waves == 1 else 16)
        return Resources(used.registers, used.spilled_bytes, blocks, blocks * waves / 32)

    def _blocks_by_lds(self, shared_bytes: int) -> int:
        return self.max_shared_bytes // max(1, -(-shared_bytes // self.lds_granule) * self.lds_granule)


def _reserve_census(body: Block, plan: Plan) -> Block:
    if any(isinstance(stmt, Census) and stmt.among == "block" for stmt in walk(body)):
        plan.shared_bytes += -plan.shared_bytes % 16 + CENSUS_BYTES
    return body


ARCHITECTURES = {
    name: AmdArchitecture(
        name, Machine("amdgcn-amd-amdhsa", name, ""), LANES, 1024, lds_kb << 10, (), generation, granule, banks
    )
    for name, generation, lds_kb, granule, banks in (
        ("gfx942", 3, 64, 512, Banks(128, (0, 1, 2, 3, 1, 0, 3, 2))),
        ("gfx950", 4, 160, 1280, Banks(256, (0, 1, 1, 0, 1, 0, 0, 1))),
    )
}
