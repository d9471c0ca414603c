"""Copies and GEMMs that are started now and awaited later. A GPU with no such instruction does them on the spot."""

from __future__ import annotations

from collections.abc import Callable

from tilewright.errors import CompileError
from tilewright.frontend.buffers import WholeBuffer
from tilewright.frontend.loops import each_element
from tilewright.frontend.operands import Operand, region
from tilewright.frontend.pointers import as_pointer
from tilewright.frontend.tracer import tracer
from tilewright.frontend.values import as_condition, as_static_int, describe, select
from tilewright.ir import build
from tilewright.ir.concurrency import BulkLoad
from tilewright.ir.statements import Async, Block, Queue, Stmt, Wait
from tilewright.language.mbarriers import arrive_once, as_mbarrier
from tilewright.language.memory import alloc_shared
from tilewright.language.refusals import refuse_clusters
from tilewright.language.scalars import reinterpret
from tilewright.language.tiles import GemmWarpPolicy, copy, gemm


def _start(operation: Callable[[], object], wrap: Callable[[Block], Stmt]) -> None:
    """Record an operation with its last statement, which does the work, in a group."""
    tracer().settle()
    *preparation, work = tracer().aside(operation)[1]
    for stmt in (*preparation, wrap(Block([work]))):
        tracer().emit(stmt)


def _wait(queue: Queue, pending: object) -> None:
    if (count := as_static_int(pending, "the number of groups to leave unfinished")) < 0:
        raise CompileError(f"a wait cannot leave {count} groups unfinished")
    tracer().emit(Wait(count, queue=queue))


def _spaces(operation: str, *operands: object) -> tuple[str, ...]:
    return tuple(region(operation, operand, takes_steps=True).buffer.space for operand in operands)


# Copies by the threads


def async_copy(
    src: Operand,
    dst: Operand,
    *,
    coalesced_width: object = None,
    annotations: object = None,
    loop_layout: object = None,
) -> None:
    """Start a `T.copy` from a tensor to a shared tile, and close a group. `T.ptx_wait_group` waits for it."""
    if _spaces("T.async_copy", src, dst) == ("global", "shared"):
        _start(lambda: copy(src, dst), Async)
    else:
        copy(src, dst)
        ptx_commit_group()


def ptx_cp_async(dst_access_ptr: object, src_access_ptr: object, num_elems: object, predicate: object = None) -> None:
    """The thread starts to copy so many elements from a tensor to a shared tile, or zeros if `predicate` fails."""
    target, source = (as_pointer("T.ptx_cp_async", side) for side in (dst_access_ptr, src_access_ptr))
    count, kind = as_static_int(num_elems, "`num_elems`"), target.whole.dtype
    spaces = _spaces("T.ptx_cp_async", source.whole, target.whole)
    if spaces != ("global", "shared") or source.whole.dtype.bits != kind.bits:
        given = f"from {source.whole!r} to {target.whole!r}"
        raise CompileError(f"T.ptx_cp_async copies from a tensor to a shared tile of its type, not {given}")
    if count * kind.bits not in (32, 64, 128):
        raise CompileError(
            f"T.ptx_cp_async copies 4, 8 or 16 bytes, and {count} of {kind} are {count * kind.bits / 8:g}"
        )
    (wanted,) = tracer().freeze(build.TRUE if predicate is None else as_condition(predicate))

    def copy_elements() -> None:
        with each_element([build.index(count)], serial=True) as (position,):
            element = source.element(position, aligned_run=count)
            value = select(wanted, element, element.dtype(0))
            target.element(position, aligned_run=count).store(
                value if source.whole.dtype == kind else reinterpret(value, kind)
            )

    _start(copy_elements, lambda body: Async(body, commits=False))


def ptx_commit_group() -> None:
    """Close the thread's group of asynchronous copies, even an empty one."""
    tracer().emit(Async(Block()))


def ptx_wait_group(num: object = 0) -> None:
    """Wait until at most `num` of the thread's groups of copies are unfinished."""
    _wait("copies", num)


# Bulk copies


def tma_copy(
    src: Operand,
    dst: Operand,
    *,
    barrier: object = None,
    cluster_mask: object = None,
    leader_scope_threads: object = None,
    eviction_policy: object = None,
    annotations: object = None,
) -> None:
    """Start a `T.copy` between a tensor and a shared tile, once for the role.

    A load has landed when the present phase of `barrier` ends. It makes no arrival, so arrive after it. A store closes
    a group for `T.tma_store_wait`.
    """
    refuse_clusters("T.tma_copy", cluster_mask=cluster_mask)
    spaces = _spaces("T.tma_copy", src, dst)
    if spaces == ("shared", "global"):
        _start(lambda: copy(src, dst), lambda body: Async(body, "stores"))
    elif spaces != ("global", "shared"):
        raise CompileError(
            f"T.tma_copy moves between a tensor and a shared tile, not from {describe(src)} to {describe(dst)}"
        )
    elif barrier is None:
        raise CompileError("T.tma_copy needs a `barrier` to load", "Give it one from T.alloc_barrier, or use T.copy.")
    else:
        mbarrier = as_mbarrier("T.tma_copy's `barrier`", barrier)
        _start(lambda: copy(src, dst), lambda body: BulkLoad(body, mbarrier))


def tma_store_arrive() -> None:
    """Close a group of bulk stores, even an empty one."""
    tracer().emit(Async(Block(), "stores"))


def tma_store_wait(count: object = 0, read: bool = True) -> None:
    """Wait until at most `count` groups of bulk stores may still read their tiles."""
    _wait("stores", count)


def fence_proxy_async() -> None:
    """Nothing to do: the compiler places the proxy fences that its own code needs."""


# Warpgroups' GEMMs


def wgmma_gemm(
    A: Operand,
    B: Operand,
    C: Operand,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = GemmWarpPolicy.Square,
    clear_accum: object = False,
    annotations: object = None,
) -> None:
    """Start a `T.gemm`, as a group of its own. It reads its shared tiles until a wait covers it.

    Any other use of `C`, or a write to a fragment `A`, waits for it first.
    """
    _start(lambda: gemm(A, B, C, transpose_A, transpose_B, policy, clear_accum), lambda body: Async(body, "gemms"))


wgmma_mma = wgmma_gemm


def wait_wgmma(id: object) -> None:
    """Wait until at most `id` of the role's newest GEMMs are unfinished."""
    _wait("gemms", id)


def warpgroup_wait(num_mma: object) -> None:
    """Wait until at most `num_mma` of the role's newest GEMMs are unfinished."""
    _wait("gemms", num_mma)


def warpgroup_commit_batch() -> None:
    """Close a group of GEMMs, even an empty one."""
    tracer().emit(Async(Block(), "gemms"))


def warpgroup_arrive() -> None:
    """Nothing to do: each GEMM has its own fence."""


def warpgroup_fence_operand(
    buffer_or_ptr: object, offset: object = 0, num_regs: object = None, dtype: object = None
) -> None:
    """Nothing to do: the compiler knows which registers a GEMM is using."""


# Tensor memory


def alloc_tmem(shape: object, dtype: object) -> WholeBuffer:
    """An uninitialised tile in tensor memory, which is a shared tile."""
    return alloc_shared(shape, dtype)


def deallocate_tmem(tmem: object) -> None:
    """Nothing to do: a tile ends with its block."""


def tcgen05_gemm(
    A: Operand,
    B: Operand,
    C: Operand,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: GemmWarpPolicy = GemmWarpPolicy.Square,
    clear_accum: object = False,
    *,
    mbar: object,
    use_2cta: bool = False,
    annotations: object = None,
) -> None:
    """A `T.gemm` into tensor memory, and then one arrival on `mbar` for the whole role, unless that is None."""
    refuse_clusters("T.tcgen05_gemm", use_2cta=use_2cta)
    gemm(A, B, C, transpose_A, transpose_B, policy, clear_accum, mbar=mbar)


tcgen05_mma = tcgen05_gemm


def tcgen05_mma_arrive(mbar: object, arrive_2cta: bool = False) -> None:
    """One arrival for each warp that gets here, after its earlier GEMMs."""
    refuse_clusters("T.tcgen05_mma_arrive", arrive_2cta=arrive_2cta)
    arrive_once("warp", mbar)


def tcgen05_before_thread_sync() -> None:
    """Nothing to do: barriers order tensor memory as they do any shared tile."""


tcgen05_after_thread_sync = tcgen05_before_thread_sync
