"""A compiled program: all that a runtime needs to launch it, whatever the vendor."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.errors import Location
from tilewright.ir import build
from tilewright.ir.dtypes import BOOL, INT64, UINT8, UINT32, DType
from tilewright.ir.expressions import Buffer, Expr, Var
from tilewright.ir.report import Report
from tilewright.ir.statements import Block, Launch, Print, Progress

MAP_ALIGNMENT = 128
MAX_BLOCKS = 2**31 - 1
_CACHE_LINE = 128

RECORD_WORDS = 1 << 17
RECORDS = Buffer("records", (build.index(RECORD_WORDS),), INT64, "global")
"""Where a kernel leaves word for the host, which zeroes it before a launch and reads it afterwards.

Word 0 is 1 plus the number of a failed assertion. Word 1 counts the words that prints have claimed, from word 2 on:
each has 1 plus its statement's number and then its values, widened to 64 bits. One that does not fit is dropped.
"""

TICKETS = Buffer("tickets", (build.ONE,), UINT32, "global")
"""Counts the blocks of an ordered launch as they start. The host zeroes it once in a call, and each launch's last block
does so again."""


@dataclass(frozen=True)
class TensorMap:
    """A recipe for the descriptor through which TMA reads boxes of a tensor. Axes come fastest first.

    `strides` are in bytes, and leave out the first axis. `swizzle` is in bytes too: 0, 32, 64 or 128.
    """

    tensor: Buffer
    element_bytes: int
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    box: tuple[int, ...]
    swizzle: int


Parameter = Buffer | Var | TensorMap
"""A tensor's 64-bit address, a scalar of `passed_as` its type, or a descriptor by value."""


def passed_as(dtype: DType) -> DType:
    return UINT8 if dtype is BOOL else dtype.working


def scratch_bytes(tensor: Buffer) -> Expr:
    """For one block. No two share a line of the cache."""
    return build.mul(build.ceildiv(build.product([*tensor.shape, tensor.dtype.bytes]), _CACHE_LINE), _CACHE_LINE)


@dataclass(frozen=True)
class Kernel:
    """One entry point. Its grid has one axis, with a block for each of the launch's, or one that runs them in order.

    `workspace` are the tensors among its parameters that the host provides for each launch, uninitialised: each block's
    `scratch_bytes`, one after another.
    """

    name: str
    threads: int
    shared_bytes: int
    parameters: tuple[Parameter, ...]
    workspace: tuple[Buffer, ...]
    progress: Progress


@dataclass(frozen=True)
class Resources:
    """What the vendor's assembler gave a kernel, and how many of its blocks one multiprocessor then holds."""

    registers: int
    spilled_bytes: int
    resident_blocks: int
    occupancy: float
    complaint: str = ""
    """What else it says will be slow."""


@dataclass(frozen=True)
class Program:
    """`host` is the function's body, in which each launch stands for its kernel."""

    assembly: str
    llvm: str
    host: Block
    kernels: dict[Launch, Kernel]
    assertions: list[tuple[str, Location | None]]
    prints: list[Print]
    report: Report | None
    """None once it has been stored."""
    object_code: bytes | None = None
    """For a driver that cannot compile the assembly itself, so that running it takes only a link."""

    @property
    def counters(self) -> tuple[Buffer, ...]:
        """The tensors that the host provides for each call, zeroed."""
        return (TICKETS,) if any(TICKETS in kernel.parameters for kernel in self.kernels.values()) else ()
