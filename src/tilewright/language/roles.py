"""Roles: ranges of a block's threads that run concurrently, and the barriers by which they wait for each other."""

from __future__ import annotations

import math

from tilewright.errors import CompileError
from tilewright.frontend.loops import current_grid
from tilewright.frontend.tracer import tracer
from tilewright.frontend.values import as_static_int
from tilewright.ir.statements import Barrier
from tilewright.language.hints import _hint

__all__ = ["dec_max_nreg", "inc_max_nreg", "set_max_nreg", "sync_threads"]


def sync_threads(barrier_id: object = None, arrive_count: object = None) -> None:
    """Wait for the block's other threads, or for `arrive_count` of them."""
    count = None if arrive_count is None else as_static_int(arrive_count, "`arrive_count`")
    if count is not None and not 0 < count <= math.prod(current_grid().threads):
        raise CompileError(
            f"a barrier for {count} threads cannot be met in a block of {math.prod(current_grid().threads)}"
        )
    tracer().emit(Barrier("block", count))


set_max_nreg = inc_max_nreg = dec_max_nreg = _hint
