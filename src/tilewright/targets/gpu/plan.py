"""What the passes over one launch share, and what a vendor tells them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from tilewright.analysis.dependences import Dependences
from tilewright.analysis.facts import Facts
from tilewright.analysis.simplify import simplify
from tilewright.analysis.uniformity import Uniformity
from tilewright.ir import build
from tilewright.ir.affine import Affine
from tilewright.ir.dtypes import DType
from tilewright.ir.expressions import Buffer, Var
from tilewright.ir.report import Report
from tilewright.ir.schedule import Schedule
from tilewright.ir.statements import Block, Function, Gemm, Launch, Region, Stmt
from tilewright.passes.software_pipeline import Form, asynchronous
from tilewright.targets.gpu.alignment import Alignment
from tilewright.targets.gpu.layouts import Layout
from tilewright.targets.gpu.nodes import Product, Spread, thread_array
from tilewright.targets.gpu.program import MAX_BLOCKS, Kernel, Parameter, Program, Resources
from tilewright.targets.gpu.tilings import MatrixInstruction, Tiling
from tilewright.targets.llvm.backend import Compilation, Machine

if TYPE_CHECKING:
    from tilewright.targets.gpu.instructions import Instructions

LaunchPass = Callable[[Block, "Plan"], Block]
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
    max_array_bytes: ClassVar[int]
    """For all of a thread's own arrays. It leaves some room for spills."""
    orders_instructions: ClassVar[bool] = False
    """Whether it heeds `Schedule.instruction_order`."""
    has_short_offsets: ClassVar[bool] = False
    """Whether it gains by knowing that a tensor spans less than 2 GB."""

    def whole_warps(self, threads: int) -> int:
        """The threads of a block that asks for so many."""
        return min(-(-threads // self.lanes) * self.lanes, self.max_threads)

    def most_blocks(self, threads: int) -> int:
        """In one launch."""
        return MAX_BLOCKS

    def pipeline_form(self, alignment: Alignment, report: Report) -> Form:
        return asynchronous

    @abstractmethod
    def passes(self) -> list[LaunchPass]:
        """Those of `pipeline`, with the vendor's own between them."""

    @abstractmethod
    def matrix_instructions(self, gemm: Gemm, plan: Plan) -> Iterable[MatrixInstruction]:
        """The candidates for a product, best first. The first whose types hold the operands is taken."""

    def accepts(self, gemm: Gemm, tiling: Tiling, plan: Plan) -> bool:
        """Whether a candidate can be used as it was tiled."""
        return True

    @abstractmethod
    def instructions(self, module: Any, name: str, parameters: list[Parameter], plan: Plan) -> Instructions:
        """Start a kernel's function in an LLVM module."""

    def widest_addition(self, dtype: DType) -> int:
        """The most bytes that `Instructions.add` takes; zero if it does not take this type."""
        return 0

    def lower(self, stmt: Spread | Product, facts: Facts, plan: Plan) -> list[Stmt] | None:
        """Other statements that do the same with special instructions, where there are such."""
        return None

    def generate(
        self, module: Any, kernels: dict[Launch, Kernel], schedule: Schedule, report: Report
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
    def resources(self, assembly: str, kernels: Iterable[Kernel]) -> dict[str, Resources]:
        """By kernel; empty where the tool that knows is missing."""


@dataclass
class Plan:
    """`thread` counts the hardware's threads, whole warps of them. Only the first `program_threads` are the program's.

    `facts` hold at the top of the launch, and `all_loops` adds the extent of each loop in it.
    """

    architecture: Architecture
    function: Function
    schedule: Schedule
    report: Report
    alignment: Alignment
    dependences: Dependences
    facts: Facts
    all_loops: Facts
    thread: Var
    program_threads: int
    in_order: bool
    is_frugal: bool
    """Shared memory is short, so none is spent on speed alone."""
    layouts: dict[Buffer, Layout] = field(default_factory=dict)
    """Of the fragments that stay in registers."""
    arrays: dict[Buffer, Buffer] = field(default_factory=dict)
    offsets: dict[Buffer, int] = field(default_factory=dict)
    """Of the shared tiles, in bytes."""
    swizzles: dict[Buffer, Callable[[Affine, Facts], Affine]] = field(default_factory=dict)
    """For the tiles that do not have the usual one: from an element's offset with no swizzle to its true offset."""
    shared_bytes: int = 0
    skewed: set[Buffer] = field(default_factory=set)
    parameters: list[Parameter] = field(default_factory=list)
    """What the vendor's statements need from the host, besides tensors and scalars."""

    @property
    def threads(self) -> int:
        assert self.thread.limits
        return self.thread.limits[1] + 1

    @property
    def warps(self) -> int:
        return self.threads // self.architecture.lanes

    def uniformity(self, body: Block) -> Uniformity:
        return Uniformity(Launch((), (), self.thread, Block(), body))

    def is_inside(self, region: Region) -> bool:
        """Whether a region is proved to lie within its buffer."""
        return simplify(region.in_range(), self.all_loops) is build.TRUE

    def array(self, fragment: Buffer) -> Buffer:
        """A thread's part of a fragment, by register."""
        if fragment not in self.arrays:
            self.arrays[fragment] = thread_array(fragment.name, len(self.layouts[fragment].offsets), fragment.dtype)
        return self.arrays[fragment]
