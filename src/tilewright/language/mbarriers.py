"""Mbarriers. Each thread that runs one of these operations makes it for itself."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from tilewright.errors import CompileError
from tilewright.frontend.buffers import Slice, WholeBuffer
from tilewright.frontend.loops import only_if
from tilewright.frontend.operands import point
from tilewright.frontend.tracer import tracer
from tilewright.frontend.values import Value, as_index, as_static_int, as_value, describe
from tilewright.ir import build
from tilewright.ir.concurrency import MBarrierArrive, MBarrierExpect, MBarrierInit, MBarrierWait
from tilewright.ir.dtypes import BOOL, INDEX, UINT64
from tilewright.ir.expressions import Buffer, Expr, static_value
from tilewright.ir.statements import Alloc, Region
from tilewright.language.refusals import refuse_clusters

_MOST_ARRIVALS = (1 << 20) - 1


class MBarriers(WholeBuffer):
    """An array of mbarriers. An index gives a slice of one, which unlike an element is never read for a value."""

    def __repr__(self) -> str:
        return f"the mbarriers {self.name}"

    def __getitem__(self, subscript: object) -> Slice:
        element = point(f"indexing {self!r}", super().__getitem__(subscript))
        mbarrier = Region(self.storage, tracer().freeze(*element.origin))
        if mbarrier.in_range() is build.FALSE:
            raise CompileError(f"index {subscript} is outside the {self.storage.static_size} mbarriers {self.name}")
        return Slice(self, mbarrier, {})

    def __setitem__(self, subscript: object, value: object) -> None:
        raise CompileError(f"{self!r} hold no data", "Use T.barrier_arrive and T.barrier_wait.")


def alloc_barrier(arrive_count: int | Sequence[int]) -> MBarriers:
    """An array with an mbarrier for each count. A phase of one ends with that many arrivals, a thread making one."""
    given = arrive_count if isinstance(arrive_count, Sequence) else [arrive_count]
    counts = [as_static_int(count, "an mbarrier's count") for count in given]
    if not counts or not all(1 <= count <= _MOST_ARRIVALS for count in counts):
        raise CompileError(f"T.alloc_barrier takes counts from 1 to {_MOST_ARRIVALS:,}, not {arrive_count}")
    buffer = tracer().unnamed(Buffer("mbarriers", (build.index(len(counts)),), UINT64, "mbarrier"))
    tracer().emit(Alloc(buffer))
    for number, count in enumerate(counts):
        tracer().emit(MBarrierInit(Region(buffer, (build.index(number),)), count))
    return MBarriers(buffer)


def as_mbarrier(operation: str, operand: object) -> Region:
    """A whole array stands for its first."""
    if not isinstance(operand, WholeBuffer | Slice) or not isinstance(operand.whole, MBarriers):
        raise CompileError(f"{operation} takes an mbarrier from T.alloc_barrier, not {describe(operand)}")
    return Region(operand.whole.storage, operand.box.origin)


def mbarrier_arrive(mbarrier: object, cta_id: object = None) -> None:
    """Arrive, without waiting. What the thread has done is visible to any thread that sees this phase end."""
    refuse_clusters("T.mbarrier_arrive", cta_id=cta_id is not None)
    tracer().emit(MBarrierArrive(as_mbarrier("T.barrier_arrive", mbarrier)))


def barrier_arrive(mbarrier: object) -> None:
    """Arrive, without waiting. What the thread has done is visible to any thread that sees this phase end."""
    mbarrier_arrive(mbarrier)


def arrive_once(scope: Literal["warp", "role"], mbarrier: object) -> None:
    """Of the threads that get here, only the first arrives, or the first of each warp."""
    is_first = tracer().let(build.TRUE, "is_first")
    tracer().annotations.leaders[is_first] = scope
    with only_if(is_first):
        mbarrier_arrive(mbarrier)


def barrier_wait(mbarrier: object, parity: object) -> None:
    """Wait while the present phase has this parity. On a fresh mbarrier, a wait on parity 1 returns at once."""
    (given,) = tracer().freeze(
        build.cast(as_value(parity).expr, INDEX)
        if isinstance(parity, Value) and parity.expr.dtype is BOOL
        else as_index(parity, "a parity")
    )
    if static_value(given) not in (None, 0, 1):
        raise CompileError(f"a parity is 0 or 1, not {parity}")
    tracer().emit(MBarrierWait(as_mbarrier("T.barrier_wait", mbarrier), build.floormod(given, 2)))


mbarrier_wait_parity = barrier_wait


def mbarrier_expect_tx(mbarrier: object, tx: object) -> None:
    """Keep the phase open until `tx` more bytes have landed. `T.tma_copy` announces its own."""
    tracer().emit(MBarrierExpect(as_mbarrier("T.mbarrier_expect_tx", mbarrier), _bytes(tx)))


def mbarrier_arrive_expect_tx(mbarrier: object, tx: object) -> None:
    """`T.mbarrier_expect_tx`, and then an arrival."""
    tracer().emit(MBarrierArrive(as_mbarrier("T.mbarrier_arrive_expect_tx", mbarrier), _bytes(tx)))


def _bytes(tx: object) -> Expr:
    return tracer().freeze(as_index(tx, "a count of bytes"))[0]


def cp_async_barrier_noinc(barrier: object) -> None:
    """Arrive once the thread's asynchronous copies have landed, without waiting for them."""
    tracer().emit(MBarrierArrive(as_mbarrier("T.cp_async_barrier_noinc", barrier), after_copies=True))
