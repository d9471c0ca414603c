"""The statements that a GPU's passes add to the IR."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.dtypes import DType
from tilewright.ir.expressions import Buffer, Const, Expr, Load, Var, static_value
from tilewright.targets.gpu.tilings import Tiling


@dataclass(frozen=True, eq=False, kw_only=True)
class Accumulate(s.Update):
    """A contribution to a fragment of accumulators, which are whole when the loop ends. Every thread begins from
    `start`.
    """

    start: Expr
    propagate_nan: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class TiledGemm(s.Gemm):
    """A GEMM into a whole fragment, which has the tiling's layout."""

    tiling: Tiling

    def reads_registers(self, operand: s.Region, k_axis: int) -> bool:
        """Whether an operand is a whole fragment, or a part of one along K that starts at a step of the instruction."""
        axis = operand.axes[k_axis]
        start, length, size = map(
            static_value, (operand.origin[axis], operand.shape[k_axis], operand.buffer.shape[axis])
        )
        if start is None or length is None or size is None or not 0 <= start <= size - length:
            return False
        return (
            start % self.tiling.instruction.shape[2] == 0 and operand.part(k_axis, build.index(-start), size).is_whole
        )


@dataclass(frozen=True, eq=False)
class Preload(s.Group):
    """Loads into fragments, whose other elements are undefined afterwards. So it needs no branch, and no waiting."""


@dataclass(frozen=True, eq=False)
class BlockWide(s.Stmt):
    """Every thread of the block runs it, even one that a predicate has turned off."""


@dataclass(frozen=True, eq=False)
class Sync(BlockWide):
    """The hardware's barrier."""


@dataclass(frozen=True, eq=False)
class SyncThreadsCount(s.Stmt):
    """The number of threads in the warp or the block for which a condition holds. All of them take part."""

    var: Var
    condition: Expr
    among: Literal["warp", "block"]
    scratch: tuple[s.Region, ...] = ()
    """Shared memory, for a GPU whose barrier cannot count."""

    @property
    def binds(self) -> Var:
        return self.var

    @property
    def writes(self) -> tuple[s.Region, ...]:
        return self.scratch


@dataclass(frozen=True, eq=False)
class Fault(s.Stmt):
    """Tell the host that an assertion has failed."""

    message: str


@dataclass(frozen=True, eq=False)
class Move(s.Transfer):
    """One aligned access to `count` neighbours, from the points `source` and `target` on, with no checks.

    It reads or writes a thread's array, or starts an asynchronous copy from a tensor to a shared tile. Unless
    `condition` holds, a store does nothing and the others give the source's safe value. A copy is skipped unless it
    is `wanted`. A store that `adds` does so atomically, element by element.
    """

    count: int
    condition: Expr = build.TRUE
    wanted: Expr = build.TRUE
    adds: bool = False


@dataclass(frozen=True, eq=False)
class EdgeBranch(s.If):
    """Accesses the elements of a vector one by one. Few threads take it, so nothing in it is worth hoisting."""


@dataclass(frozen=True, eq=False)
class Realign(s.Transfer):
    """Copies a vector of `count` elements between a thread's arrays, from `shift` elements into two at `source`."""

    count: int
    shift: Expr


@dataclass(frozen=True, eq=False)
class LoadsIssued(s.ScheduleBarrier):
    """Keeps the instruction scheduler from sinking the loads before it to their uses, as it would to save registers."""


@dataclass(frozen=True, eq=False)
class Commit(s.Stmt):
    """Close a group of asynchronous copies."""

    queue: s.Queue = "copies"


@dataclass(frozen=True, eq=False)
class HiddenRoles(s.Stmt):
    """Stands for the roles inside a role while a pass rewrites that. `inputs` are the values that they take from it."""

    number: int
    inputs: tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class Mma(s.Stmt):
    """One step along K of a GEMM, on arrays in the tiling's register order."""

    tiling: Tiling
    a: Buffer
    b: Buffer
    c: Buffer

    @property
    def reads(self) -> tuple[s.Region, ...]:
        return tuple(map(s.Region.whole, (self.a, self.b, self.c)))

    @property
    def writes(self) -> tuple[s.Region, ...]:
        return (s.Region.whole(self.c),)


@dataclass(frozen=True, eq=False)
class UnzeroedAlloc(s.Alloc):
    """A thread's memory with no padding, which therefore need not start as zeros."""


def thread_array(name: str, size: int, dtype: DType) -> Buffer:
    return Buffer(name, (build.index(size),), dtype, "local")


def element(array: Buffer, number: int) -> s.Region:
    return s.Region(array, (build.index(number),))


def when(condition: Expr, block: Iterable[s.Stmt]) -> list[s.Stmt]:
    if isinstance(condition, Const):
        return list(block) if condition.value else []
    return [s.If(condition, s.Block(block))]


def only_if(condition: Expr, stmt: s.Stmt) -> list[s.Stmt]:
    """A statement under a condition. What it binds stays in scope, and is zero where it did not run."""
    if not (var := stmt.binds):
        return when(condition, [stmt])
    kept, fresh = Buffer(var.name, (), var.dtype, "var"), replace(var)
    inner = [replace(stmt, var=fresh), s.Store(kept, (), fresh)]  # type: ignore[call-arg]
    return [s.Alloc(kept), *when(condition, inner), s.Let(var, Load(kept, ()))]


def has_only_gemms(block: s.Block) -> bool:
    return all(isinstance(stmt, TiledGemm) for stmt in block)
