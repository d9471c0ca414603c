"""What a pass over a launch may ask: of the GPU that it compiles for, and of the launch's surroundings."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar

from tilewright.analysis.dependences import Dependences
from tilewright.analysis.facts import Facts
from tilewright.analysis.roles import has_roles
from tilewright.analysis.simplify import simplify
from tilewright.analysis.uniformity import Uniformity
from tilewright.caching import cached_property
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.concurrency import Role, SetMaxRegisters
from tilewright.ir.dtypes import DType
from tilewright.ir.expressions import Var
from tilewright.ir.report import Report
from tilewright.ir.schedule import MAX_STAGES, Schedule
from tilewright.ir.statements import Block, Function, Gemm, Launch, Region, Stmt
from tilewright.ir.traversal import walk
from tilewright.targets.gpu.alignment import Alignment, Variant
from tilewright.targets.gpu.nodes import TiledGemm
from tilewright.targets.gpu.program import MAX_BLOCKS, Kernel, Parameter, Program, Resources
from tilewright.targets.gpu.tilings import MatrixInstruction, Tiling
from tilewright.targets.llvm.backend import Compilation
from tilewright.targets.llvm.builder import Module
from tilewright.targets.llvm.machine import Machine

if TYPE_CHECKING:
    from tilewright.targets.gpu.instructions import Instructions

LaunchPass = Callable[[Block, "Context"], Block]
"""Rewrites the body of a launch."""


@dataclass(frozen=True)
class Architecture(ABC):
    """One kind of GPU. `lanes` is the size of the hardware's warp, a multiple of the language's 32."""

    name: str
    machine: Machine
    lanes: int
    max_threads: int
    max_shared_bytes: int
    async_copy_bytes: tuple[int, ...]
    """The sizes in which a thread can copy from a tensor to a shared tile without waiting."""
    multiprocessors: int
    """Those of its best-known GPU. They stand in where there is no device to ask."""
    max_array_bytes: ClassVar[int]
    """For all of a thread's own arrays. It leaves some room for spills."""
    block_registers: ClassVar[int]
    """For all of a block's threads."""
    orders_instructions: ClassVar[bool] = False
    """Whether it heeds `Schedule.instruction_order`."""
    named_barriers: ClassVar[int] = 0
    """How many a block has. One that has any has mbarriers too."""
    has_short_offsets: ClassVar[bool] = False
    """Whether it gains by knowing that a tensor spans less than 2 GB."""

    def whole_warps(self, threads: int) -> int:
        """The threads of a block that asks for so many."""
        return min(-(-threads // self.lanes) * self.lanes, self.max_threads)

    def most_blocks(self, threads: int) -> int:
        """In one launch."""
        return MAX_BLOCKS

    def for_tiles_in_scratch(self) -> Architecture:
        """The same GPU without the instructions that need a tile to be in shared memory, even outside a pipeline."""
        return self

    def arrange(self, context: Context) -> Launch:
        """The launch with other threads or blocks, where that pays. The passes then change only its body."""
        return context.launch

    @abstractmethod
    def passes(self) -> list[LaunchPass]:
        """The passes of `passes.py`, with the vendor's own between them."""

    @abstractmethod
    def matrix_instructions(self, gemm: Gemm, follows_gemm: bool, context: Context) -> Iterable[MatrixInstruction]:
        """The candidates for a GEMM, best first. The first whose types hold the operands is taken."""

    def accepts(self, gemm: Gemm, tiling: Tiling, context: Context) -> bool:
        """Whether a candidate can be used as it was tiled."""
        return True

    @abstractmethod
    def instructions(self, module: Module, name: str, parameters: list[Parameter], context: Context) -> Instructions:
        """Start a kernel's function in an LLVM module."""

    def extra_parameters(self, body: Block) -> list[Parameter]:
        """What the vendor's statements need from the host, besides tensors and scalars."""
        return []

    def widest_addition(self, dtype: DType) -> int:
        """The most bytes that `Instructions.add` takes; zero if it does not take this type."""
        return 0

    def lower(self, stmt: s.DistributedLoop | TiledGemm, facts: Facts, context: Context) -> list[Stmt] | None:
        """Other statements that do the same with special instructions, where there are such."""
        return None

    def generate(
        self, module: Module, kernels: dict[Launch, Kernel], schedule: Schedule, report: Report
    ) -> tuple[str, str]:
        """The assembly, and the LLVM IR that it is made from."""
        code = Compilation(module, self.machine, as_text=True)
        return self.finished(code.assembly), code.text

    def finished(self, assembly: str) -> str:
        """LLVM's text, as the driver should get it."""
        return assembly

    @abstractmethod
    def assemble(self, program: Program) -> bytes:
        """The binary that a driver loads."""

    @abstractmethod
    def blocks_by_memory(self, shared_bytes: int) -> int:
        """How many blocks a multiprocessor's shared memory holds."""

    @abstractmethod
    def blocks_per_multiprocessor(self, kernel: Kernel, registers: int = 1) -> int:
        """How many are resident at once, if each thread has so many registers."""

    @abstractmethod
    def resources(self, assembly: str, kernels: Iterable[Kernel]) -> dict[str, Resources]:
        """By kernel; empty where the tool that knows is missing."""


@dataclass(frozen=True)
class Fit:
    """What a launch gives up so that its tiles fit in shared memory. The default is nothing."""

    stages: int = MAX_STAGES
    """The most that a loop may have."""
    saves_shared_memory: bool = False
    """None is spent on speed alone."""
    part_bytes: int | None = None
    """Tiles that are copies of tensors are bypassed, and a GEMM loads so many bytes of its operands at a time."""
    rereads: bool = False
    """That holds even for the tiles that a loop would use many times."""
    room_for_tiles: int | None = None
    """Tiles get so many bytes of shared memory, and those that are left over go to global memory."""


@dataclass(frozen=True)
class Context:
    """A launch as one pass finds it. Whatever passes decide is in the IR, and the rest here is derived from that.

    `facts` hold at the top of the launch. Its `thread` counts the hardware's threads, whole warps of them.
    """

    function: Function
    launch: Launch
    facts: Facts
    architecture: Architecture
    variant: Variant
    schedule: Schedule
    report: Report
    dependences: Dependences
    fit: Fit
    role: Role | None = None
    """The role that `launch` stands for, if it is not a whole one."""
    whole_launch: Launch | None = None

    def in_role(self, role: Role, body: Block, facts: Facts) -> Context:
        assert role.thread
        launch = replace(self.launch, thread=role.thread, body=body, spare_threads=role.spare_threads)
        return replace(self, launch=launch, facts=facts, role=role, whole_launch=self.whole_launch or self.launch)

    def with_body(self, body: Block) -> Context:
        return replace(self, launch=replace(self.launch, body=body))

    @cached_property
    def alignment(self) -> Alignment:
        return Alignment(self.function, self.variant)

    @cached_property
    def all_loops(self) -> Facts:
        """With the extent of each loop in the launch."""
        return self.facts.counting(counter for stmt in walk(self.launch.body) for counter in stmt.counters)

    @cached_property
    def uniformity(self) -> Uniformity:
        return Uniformity(self.launch.body, [self.thread, *(self.role.varying if self.role else ())])

    @property
    def thread(self) -> Var:
        return self.launch.thread

    @property
    def threads(self) -> int:
        return self.launch.threads

    @property
    def has_only_counters(self) -> bool:
        """Whether a launch with roles can use none of the hardware's barriers but the block's.

        What one block leaves in them would upset the next, where the same threads run both.
        """
        is_unfit = self.launch.progress == "serial" or not self.architecture.named_barriers
        return is_unfit and has_roles(self.block_body)

    @property
    def block_body(self) -> Block:
        return (self.whole_launch or self.launch).body

    @property
    def block_threads(self) -> int:
        return (self.whole_launch or self.launch).threads

    @cached_property
    def thread_registers(self) -> int:
        """How many a thread can count on: what its role sets, or else the least that any has."""
        if own := [x.count for x in (self.role.body if self.role else ()) if isinstance(x, SetMaxRegisters)]:
            return min(255, *own)
        hints = (x.count for x in walk(self.block_body) if isinstance(x, SetMaxRegisters))
        return min(255, self.architecture.block_registers // self.block_threads, *hints)

    @property
    def warps(self) -> int:
        return self.threads // self.architecture.lanes

    def is_inside(self, region: Region) -> bool:
        """Whether a region is proved to lie within its buffer."""
        return simplify(region.in_range(), self.all_loops) is build.TRUE
