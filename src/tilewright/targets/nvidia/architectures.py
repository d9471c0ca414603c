"""The generations of NVIDIA's GPUs. The limits are from the CUDA programming guide's tables."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from tilewright.analysis.facts import Facts
from tilewright.ir import statements as s
from tilewright.ir.dtypes import DType
from tilewright.ir.statements import Block, Gemm, Stmt
from tilewright.ir.traversal import walk
from tilewright.targets.gpu import passes
from tilewright.targets.gpu.clamp_slots import clamp_slots
from tilewright.targets.gpu.context import Architecture, Context, LaunchPass
from tilewright.targets.gpu.gemms import allows_tf32, gemm_shape, is_stored_by_rows
from tilewright.targets.gpu.instructions import Instructions
from tilewright.targets.gpu.nodes import TiledGemm
from tilewright.targets.gpu.program import Kernel, Parameter, Program, Resources
from tilewright.targets.gpu.roles import in_each_entry, in_each_role
from tilewright.targets.gpu.tilings import MatrixInstruction, Tiling, interleaved
from tilewright.targets.llvm.builder import Module
from tilewright.targets.llvm.machine import Machine
from tilewright.targets.nvidia import memory, ptxas, wgmma
from tilewright.targets.nvidia.await_gemms import await_gemms, pin_accumulators
from tilewright.targets.nvidia.byte_operands import transpose_byte_operands
from tilewright.targets.nvidia.instructions import PtxInstructions
from tilewright.targets.nvidia.matrix_moves import load_matrices, store_matrices
from tilewright.targets.nvidia.mma import mma, type_choices, with_paired_rows
from tilewright.targets.nvidia.pipelines import lower_cp_async_pipelines, lower_hopper_pipelines
from tilewright.targets.nvidia.proxy_fences import fence_async_reads, fence_mbarriers, prune_tma_fences
from tilewright.targets.nvidia.registers import BLOCK_REGISTERS, registers_at_start, share_registers
from tilewright.targets.nvidia.specialize import specialize_warps
from tilewright.targets.nvidia.tma import TmaCopy, select_bulk_copies, select_tma_loads
from tilewright.targets.nvidia.tma_stores import finish_stores, select_tma_stores
from tilewright.targets.nvidia.warps import bind_warp, drop_unused_warp, elect_issuers

_RESERVED_SHARED = 1024
_LATER_VERSIONS = {
    r"mma\.sync\S*\.e[45]m[23]\.": 8.4,
    r"cvt\S*\.e[45]m[23]x2|\sred\.\S*\.v[24]\.": 8.1,
    r"cp\.async\.c.*\], \d+, %p": 7.5,
    "createpolicy": 7.4,
    r"mbarrier\.(test_wait\.parity|arrive\S* _)": 7.1,
}
"""The instructions that an architecture got only after its first PTX."""


@dataclass(frozen=True)
class NvidiaArchitecture(Architecture):
    generation: int
    resident_warps: int
    resident_blocks: int

    named_barriers = 16
    block_registers = BLOCK_REGISTERS
    max_array_bytes = 496 << 10  # A thread can have 512 kB of local memory.

    @property
    def is_hopper(self) -> bool:
        return self.name == "sm_90a"

    def for_tiles_in_scratch(self) -> Architecture:
        return replace(self, name="sm_90", machine=ARCHITECTURES["sm_90"].machine) if self.is_hopper else self

    def arrange(self, context: Context) -> s.Launch:
        launch = context.launch
        if not self.is_hopper:
            return launch
        launch = replace(launch, body=in_each_role(transpose_byte_operands)(launch.body, context))
        context = replace(context, launch=launch)
        return specialize_warps(context) or replace(launch, body=select_tma_loads(launch.body, context))

    def passes(self) -> list[LaunchPass]:
        if not self.is_hopper:
            opening = [clamp_slots, passes.finish_on_the_spot, passes.pin_tiles]
            return [
                *opening,
                *passes.EXPAND,
                *passes.LAY_OUT,
                lower_cp_async_pipelines,
                *passes.SYNCHRONIZE,
                *passes.DISTRIBUTE,
            ]
        return [
            clamp_slots,
            passes.pin_tiles,
            in_each_entry(select_bulk_copies),
            share_registers,
            *passes.EXPAND,
            *passes.LAY_OUT,
            wgmma.select_wgmma_operands,
            await_gemms,
            lower_hopper_pipelines,
            pin_accumulators,
            select_tma_stores,
            *passes.SYNCHRONIZE,
            fence_mbarriers,
            prune_tma_fences,
            fence_async_reads,
            in_each_entry(bind_warp),
            in_each_entry(elect_issuers),
            *passes.DISTRIBUTE,
            finish_stores,
            in_each_entry(drop_unused_warp),
        ]

    def extra_parameters(self, body: Block) -> list[Parameter]:
        return [*dict.fromkeys(stmt.map for stmt in walk(body) if isinstance(stmt, TmaCopy))]

    def matrix_instructions(self, gemm: Gemm, follows_gemm: bool, context: Context) -> Iterator[MatrixInstruction]:
        for types in type_choices(self.generation, allows_tf32(gemm, context)):
            if self.is_hopper and wgmma.has_warpgroups(context):
                wide = wgmma.wgmma(*types)
                if wide.a_type.bytes == 1 and is_stored_by_rows(gemm.a.permuted((1, 0))):
                    wide = replace(wide, a=with_paired_rows(wide.a), c=with_paired_rows(wide.c))
                yield wide
            if is_stored_by_rows(gemm.b) and gemm.b.buffer.dtype.bytes != 2:
                yield interleaved(mma(*types))
            yield mma(*types)

    def accepts(self, gemm: Gemm, tiling: Tiling, context: Context) -> bool:
        if wgmma.uses_warpgroups(tiling):
            return wgmma.suits(gemm, tiling, context)
        (rows, columns, _), is_interleaved = gemm_shape(gemm), tiling.instruction.shape[1] > 8
        return not is_interleaved or (tiling.c.span == (rows, columns) and tiling.copies == 1)

    def widest_addition(self, dtype: DType) -> int:
        return memory.widest_addition(dtype, self.generation)

    def lower(self, stmt: s.DistributedLoop | TiledGemm, facts: Facts, context: Context) -> list[Stmt] | None:
        if isinstance(stmt, TiledGemm):
            return wgmma.lower_warpgroup_gemm(stmt, context) if isinstance(stmt, wgmma.WarpgroupGemm) else None
        return load_matrices(stmt, facts, context) or (
            store_matrices(stmt, facts, context) if self.generation >= 90 else None
        )

    def instructions(self, module: Module, name: str, parameters: list[Parameter], context: Context) -> Instructions:
        registers = registers_at_start(context.launch.body, context.threads)
        return PtxInstructions(module, name, parameters, context.threads, registers, self.generation)

    def finished(self, assembly: str) -> str:
        """With the lowest version that serves, so that older drivers load it. LLVM cannot see into inline assembly."""
        assembly = re.sub(r"\t// (begin|end) inline asm\n", "", assembly)
        needed = [version for pattern, version in _LATER_VERSIONS.items() if re.search(pattern, assembly)]
        needed += (
            [8.1] if any(_parameter_bytes(entry) > 4096 for entry in re.findall(r"\.entry [^)]*", assembly)) else []
        )
        return re.sub(
            r"\.version (\S+)", lambda found: f".version {max([float(found[1]), *needed])}", assembly, count=1
        )

    def assemble(self, program: Program) -> bytes:
        return ptxas.assemble(program.assembly, self.name).cubin

    def resources(self, assembly: str, kernels: Iterable[Kernel]) -> dict[str, Resources]:
        if ptxas.find_ptxas() is None:
            return {}
        assembled = ptxas.assemble(assembly, self.name)
        return {kernel.name: self._resources(kernel, assembled) for kernel in kernels}

    def _resources(self, kernel: Kernel, assembled: ptxas.Assembled) -> Resources:
        registers, spilled = assembled.usage(kernel.name)
        blocks = self.blocks_per_multiprocessor(kernel, registers)
        occupancy = blocks * (kernel.threads // self.lanes) / self.resident_warps
        return Resources(registers, spilled, blocks, occupancy, assembled.complaint(kernel.name))

    def blocks_per_multiprocessor(self, kernel: Kernel, registers: int = 1) -> int:
        """Each of a multiprocessor's four parts has 16,384 registers, which it gives a warp 256 at a time."""
        warps, by_registers = kernel.threads // self.lanes, 4 * (16384 // (-(-registers // 8) * 256))
        by_memory = self.blocks_by_memory(kernel.shared_bytes)
        return min(self.resident_blocks, min(self.resident_warps, by_registers) // warps, by_memory)

    def blocks_by_memory(self, shared_bytes: int) -> int:
        return (self.max_shared_bytes + _RESERVED_SHARED) // (-(-shared_bytes // 128) * 128 + _RESERVED_SHARED)


def _parameter_bytes(entry: str) -> int:
    """At most: a tensor map has 128 on a boundary of 128, and no other parameter has more than 8."""
    size = 120  # The first parameter need not lie on such a boundary.
    for parameter in entry.split(".param ")[1:]:
        width = 128 if "[128]" in parameter else 8
        size += -size % width + width
    return size


def _architecture(
    name: str, ptx: str, version: int, shared_kb: int, warps: int, blocks: int, multiprocessors: int
) -> NvidiaArchitecture:
    machine = Machine("nvptx64-nvidia-cuda", ptx, f"+ptx{version}")
    generation = int(name.removeprefix("sm_").removesuffix("a"))
    return NvidiaArchitecture(
        name, machine, 32, 1024, shared_kb << 10, (4, 8, 16), multiprocessors, generation, warps, blocks
    )


# PTX for sm_90, without the "a", runs on every later GPU.
ARCHITECTURES = {
    row[0]: _architecture(*row)
    for row in [
        ("sm_80", "sm_80", 70, 163, 64, 32, 108),
        ("sm_86", "sm_86", 71, 99, 48, 16, 82),
        ("sm_87", "sm_87", 74, 163, 48, 16, 16),
        ("sm_89", "sm_89", 78, 99, 48, 24, 128),
        ("sm_90", "sm_90", 78, 227, 64, 32, 132),
        ("sm_90a", "sm_90a", 80, 227, 64, 32, 132),
        ("sm_100", "sm_90", 78, 227, 64, 32, 148),
        ("sm_103", "sm_90", 78, 227, 64, 32, 148),
        ("sm_110", "sm_90", 78, 227, 48, 24, 20),
        ("sm_120", "sm_90", 78, 99, 48, 24, 170),
        ("sm_121", "sm_90", 78, 99, 48, 24, 48),
    ]
}
