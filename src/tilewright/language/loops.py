"""Launches and loops."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from tilewright.errors import CompileError
from tilewright.frontend import control
from tilewright.frontend.eager import only_in_kernels
from tilewright.frontend.limits import MAX_RANK, MAX_THREADS
from tilewright.frontend.loops import Grid, Loop, LoopNest, ParallelLoop, current_grid, only_if
from tilewright.frontend.tracer import tracer
from tilewright.frontend.values import as_condition, as_static_int, as_value
from tilewright.ir import build
from tilewright.ir import statements as s
from tilewright.ir.schedule import MAX_STAGES
from tilewright.language.layouts import Fragment
from tilewright.language.refusals import refuse_clusters


@only_in_kernels
def Kernel(
    *blocks: object,
    threads: object = None,
    is_cpu: bool = False,
    prelude: object = None,
    cluster_dims: object = None,
    name: object = None,
) -> Grid:
    """`with T.Kernel(nx, ny) as (bx, by)`: run the body once per block of a grid, in any order.

    With no extents there is one block. `prelude` and `name` are ignored.
    """
    sizes = cluster_dims if isinstance(cluster_dims, Sequence) else (1 if cluster_dims is None else cluster_dims,)
    refuse_clusters("T.Kernel", cluster_dims=any(as_static_int(size, "`cluster_dims`") != 1 for size in sizes))
    counts = threads if isinstance(threads, Sequence) else (128 if threads is None else threads,)
    shape = tuple(as_static_int(count, "`threads`") for count in counts)
    if math.prod(shape) > MAX_THREADS:
        raise CompileError(f"a block has at most {MAX_THREADS:,} threads, not {math.prod(shape):,}")
    if len(blocks) > 3:
        raise CompileError(f"T.Kernel takes up to three grid extents, not {len(blocks)}")
    if not 1 <= len(shape) <= 3 or min(shape) < 1:
        raise CompileError(f"`threads` takes one to three positive integers, not {threads!r}")
    return Grid(blocks or (1,), (1,) if is_cpu else shape)


def _grid_axis(dim: int) -> int:
    if dim not in range(len(current_grid().blocks)):
        raise CompileError(f"the grid has no axis {dim}")
    return dim


def get_block_binding(dim: int = 0) -> Any:
    """This block's index along an axis of the grid."""
    return current_grid().indices[_grid_axis(dim)]


def get_block_bindings() -> list[Any]:
    """This block's index along each axis of the grid."""
    return list(current_grid().indices)


def get_block_extent(dim: int = 0) -> Any:
    """The number of blocks along an axis of the grid."""
    return 1 if dim in range(len(current_grid().blocks), 3) else current_grid().blocks[_grid_axis(dim)]


def get_block_extents() -> list[Any]:
    """The number of blocks along each of the grid's three axes."""
    return [get_block_extent(dim) for dim in range(3)]


def _some(extents: tuple[object, ...]) -> tuple[object, ...]:
    if not 1 <= len(extents) <= MAX_RANK:
        raise CompileError(f"a loop takes from 1 to {MAX_RANK} extents, not {len(extents)}")
    return extents


def Parallel(
    *extents: object,
    coalesced_width: object = None,
    loop_layout: object = None,
    prefer_async: object = None,
    annotations: object = None,
) -> Loop:
    """Unordered iterations, with one index per extent. Those that update one element of a fragment run in order.

    The keywords are hints.
    """
    return ParallelLoop(_some(extents), loop_layout.holds if isinstance(loop_layout, Fragment) else None)


def serial(start: object, stop: object = None, step: object = None, *, annotations: object = None) -> Loop:
    """A loop like `range`, whose bounds and step may be run-time values."""
    return control.serial(start, stop, step)


def stage_count(num_stages: object) -> int:
    if (count := as_static_int(num_stages, "`num_stages`")) < 0:
        raise CompileError(f"`num_stages` cannot be negative: got {num_stages}")
    return min(count, MAX_STAGES)


def Pipelined(
    start: object,
    stop: object = None,
    num_stages: object = 0,
    order: object = None,
    stage: object = None,
    sync: object = None,
    group: object = None,
    annotations: object = None,
) -> Loop:
    """A serial loop whose copies and loads may start ahead of their use. The arguments after `stop` are hints."""
    loop = control.serial(start, stop)
    stages = stage_count(num_stages)
    loop.num_stages = None if tracer().inside("parallel") else stages  # An iteration has no copies to start early.
    return loop


def unroll(
    start: object,
    stop: object = None,
    step: object = None,
    *,
    explicit: bool = False,
    unroll_factor: object = None,
    annotations: object = None,
) -> Loop:
    """A serial loop that a GPU unrolls by `unroll_factor`, or else fully if its bounds are constants."""
    loop = control.serial(start, stop, step)
    if unroll_factor is not None:
        if (factor := as_static_int(unroll_factor, "`unroll_factor`")) < 0:
            raise CompileError(f"`unroll_factor` cannot be negative: got {factor}")
        loop.unroll_factor = min(max(factor, 1), s.FULLY)
    else:
        loop.unroll_factor = s.FULLY
    return loop


def vectorized(start: object, stop: object = None, *, annotations: object = None) -> Loop:
    """A serial loop."""
    return control.serial(start, stop)


def grid(*extents: object) -> Loop:
    """A nest of serial loops, last index fastest."""
    return LoopNest(_some(extents))


def loop_break(span: object = None) -> None:
    """Leave the innermost run-time loop."""
    control.jump(s.Break)


def continue_loop(span: object = None) -> None:
    """End this iteration of the innermost run-time loop."""
    control.jump(s.Continue)


@contextmanager
def While(condition: object) -> Iterator[None]:
    """A run-time `while`. What the condition reads is read again before each iteration."""
    active, test = tracer(), as_condition(condition)
    if not test.loads:
        raise CompileError("T.While's condition reads no variable or memory, so it cannot change", "Use T.alloc_var.")
    active.forget(as_value(condition))
    location, scope = active.here(), active.open("loop")
    yield
    active.emit(s.While(test, active.close(scope), location=location))


@contextmanager
def If(condition: object) -> Iterator[None]:
    """A run-time `if`, whose sides are `with T.Then():` and `with T.Else():`."""
    (test,) = tracer().freeze(as_condition(condition))
    made, sides = tracer().scopes[-1].statements, (test, build.negate(test))
    start = len(made)
    tracer().conditions.append(test)
    yield
    tracer().conditions.pop()
    for stmt in made[start:]:
        if not isinstance(stmt, s.Let | s.Declaration) and not (isinstance(stmt, s.If) and stmt.condition in sides):
            raise CompileError("a statement in T.If belongs under T.Then or T.Else", location=stmt.location)


def _side(taken: bool) -> AbstractContextManager[None]:
    if not tracer().conditions:
        raise CompileError("T.Then and T.Else belong inside `with T.If(...)`")
    test = tracer().conditions[-1]
    return only_if(test if taken else build.negate(test))


def Then() -> AbstractContextManager[None]:
    """The side of the enclosing `T.If` that runs where its condition holds."""
    return _side(True)


def Else() -> AbstractContextManager[None]:
    """The side of the enclosing `T.If` that runs where its condition does not hold."""
    return _side(False)
