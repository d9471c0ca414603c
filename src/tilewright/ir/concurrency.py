"""Concurrency within a block: roles, and the barriers by which they wait for each other.

The threads of one role run in step, as those of a block with no roles do, and `Barrier("block")` joins them alone. Only
the statements here order the accesses of one role with another's.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from tilewright.ir import build
from tilewright.ir.expressions import LOWERED, Buffer, Const, Expr, Var
from tilewright.ir.statements import Block, Group, Region, Stmt


@dataclass(frozen=True, eq=False)
class Role(Stmt):
    """What some of the block's warps run. They share its parallel loops and tile operations among themselves."""

    warps: tuple[int, ...]
    body: Block
    thread: Var | None = field(default=None, metadata=LOWERED)
    """A thread's number within the role, once the body uses that in place of its number in the block."""
    spare_threads: tuple[range, ...] = field(default=(), metadata=LOWERED)
    """As in a `Launch`."""
    varying: frozenset[Var | Buffer] = field(default=frozenset(), metadata=LOWERED)
    """The names from outside whose values differ between the role's threads."""
    is_reentered: bool = field(default=False, metadata=LOWERED)
    """Whether its warps may have been in this role before."""
    is_producer: bool = field(default=False, metadata=LOWERED)
    """Whether the compiler has added it to fill tiles for the next role, which waits for every one of them."""


@dataclass(frozen=True, eq=False)
class Roles(Stmt):
    """Disjoint `Role` statements, which run concurrently. No warp waits for another at their start or their end."""

    roles: Block

    def __iter__(self) -> Iterator[Role]:
        return (role for role in self.roles if isinstance(role, Role))


@dataclass(frozen=True, eq=False)
class Synchronization(Stmt):
    """An operation on a barrier, which each thread that gets here makes for itself."""

    @property
    def arrives(self) -> bool:
        """Whether it releases what the thread has done."""
        return False

    @property
    def waits(self) -> bool:
        """Whether it blocks, and then acquires what the arrivals released."""
        return False


@dataclass(frozen=True, eq=False)
class NamedBarrier(Synchronization):
    """The warp arrives at the barrier with this number, which opens and resets once `count` threads have.

    Negative numbers are the compiler's own. With no number it is a bare `T.sync_threads`, which `order_roles` resolves.
    """

    number: Expr | None
    count: int
    blocks: bool = True

    @property
    def is_implied(self) -> bool:
        """Whether the compiler has chosen its number. Any of a role's threads then arrives for all of its warps."""
        return isinstance(self.number, Const) and self.number.value < 0

    @property
    def arrives(self) -> bool:
        return True

    @property
    def waits(self) -> bool:
        return self.blocks


@dataclass(frozen=True, eq=False)
class MBarrierOp(Synchronization):
    """An mbarrier counts arrivals and bytes. When it has all of both, its phase ends and the next begins."""

    mbarrier: Region

    @property
    def reads(self) -> tuple[Region, ...]:
        return (self.mbarrier,)

    @property
    def writes(self) -> tuple[Region, ...]:
        return (self.mbarrier,)


@dataclass(frozen=True, eq=False)
class MBarrierInit(MBarrierOp):
    """Starts phase 0, and sets the arrivals that each phase takes. It counts once, however many threads get here."""

    count: int = 1


@dataclass(frozen=True, eq=False)
class MBarrierExpect(MBarrierOp):
    """So many more bytes must land before the phase can end."""

    size: Expr


@dataclass(frozen=True, eq=False)
class MBarrierArrive(MBarrierOp):
    """One arrival, which first announces `size` bytes. With `after_copies`, it follows the thread's copies."""

    size: Expr = build.ZERO
    after_copies: bool = False

    @property
    def arrives(self) -> bool:
        return True


@dataclass(frozen=True, eq=False)
class MBarrierWait(MBarrierOp):
    """Blocks while the present phase has this parity."""

    parity: Expr

    @property
    def waits(self) -> bool:
        return True


@dataclass(frozen=True, eq=False)
class BulkLoad(Group):
    """A copy into a shared tile, which has landed once the mbarrier's present phase ends. It makes no arrival."""

    mbarrier: Region

    is_asynchronous = True

    @property
    def writes(self) -> tuple[Region, ...]:
        return (self.mbarrier,)


@dataclass(frozen=True, eq=False)
class SetMaxRegisters(Stmt):
    """A hint that each of the role's threads should have this many registers, which is more or fewer than so far."""

    count: int
    grows: bool


@dataclass(frozen=True, eq=False)
class Yield(Stmt):
    """Lets other roles run. One that `is_blocked` can do nothing more until another has."""

    is_blocked: bool
