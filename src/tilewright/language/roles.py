"""Roles: sets of a block's warps that run concurrently, and the numbered barriers at which they meet."""

from __future__ import annotations

import math
from contextlib import AbstractContextManager

from tilewright.analysis.roles import is_among
from tilewright.errors import CompileError
from tilewright.frontend.loops import current_grid, only_if
from tilewright.frontend.tracer import tracer
from tilewright.frontend.values import Value, as_index, as_static_int
from tilewright.ir import build
from tilewright.ir.concurrency import NamedBarrier, SetMaxRegisters
from tilewright.ir.expressions import static_value
from tilewright.ir.statements import WARP, Barrier

_WARPGROUP = 4 * WARP


def ws(*warp_group_idx: object) -> AbstractContextManager[None]:
    """`with T.ws(1):` is a role of those warpgroups, of 128 threads each. -1 is every thread."""
    grid, groups = current_grid(), [as_static_int(group, "a warpgroup's number") for group in warp_group_idx]
    count = -(-math.prod(grid.threads) // _WARPGROUP)
    if not groups or not all(-1 <= group < count for group in groups):
        raise CompileError(f"T.ws takes this block's warpgroups, which are 0 to {count - 1}, not {groups}")
    tracer().annotations.specialized.add(grid.thread)
    runs = (range(group * _WARPGROUP, (group + 1) * _WARPGROUP) for group in groups)
    return only_if(build.TRUE if -1 in groups else is_among(grid.thread, runs))


WarpSpecialize = ws


def shuffle_elect(thread_extent: int) -> Value:
    """True in one thread of each `thread_extent`, counted in whole warps; for 0, in one thread of the block."""
    thread, extent = current_grid().thread, as_static_int(thread_extent, "`thread_extent`")
    return Value(build.equal(build.floormod(thread, -(-extent // WARP) * WARP) if extent > 0 else thread, 0))


def sync_threads(barrier_id: object = None, arrive_count: object = None) -> None:
    """Wait for the role's other threads or, given a count, until so many have arrived at the numbered barrier."""
    if arrive_count is None:
        tracer().emit(Barrier("block"))
    else:
        _arrive(0 if barrier_id is None else barrier_id, arrive_count, blocks=True)


def named_barrier_arrive(barrier_id: object, thread_count: object) -> None:
    """Count as arrived at a numbered barrier for `thread_count` threads, and go on without waiting."""
    _arrive(barrier_id, thread_count, blocks=False)


def _arrive(barrier_id: object, arrive_count: object, *, blocks: bool) -> None:
    count, threads = as_static_int(arrive_count, "a barrier's count"), math.prod(current_grid().threads)
    if not 0 < count <= threads:
        raise CompileError(f"a barrier for {count} threads cannot be met in a block of {threads}")
    (number,) = tracer().freeze(as_index(barrier_id, "a barrier's number"))
    if (static_value(number) or 0) < 0:
        raise CompileError(f"a barrier's number cannot be negative, as {barrier_id} is")
    tracer().emit(NamedBarrier(number, count, blocks))


def set_max_nreg(reg_count: int, is_inc: object) -> None:
    """Ask for more, or make do with fewer, registers in each thread of this role. Only sm_90a can move them."""
    tracer().emit(SetMaxRegisters(as_static_int(reg_count, "`reg_count`"), bool(is_inc)))


def inc_max_nreg(reg_count: int) -> None:
    """Ask for this many registers in each thread of this role."""
    set_max_nreg(reg_count, True)


def dec_max_nreg(reg_count: int) -> None:
    """Give up all but this many registers in each thread of this role."""
    set_max_nreg(reg_count, False)
